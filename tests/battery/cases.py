"""Which combinations are tried, and how each is judged."""

import warnings
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from battery.analysis import ESTIMATORS, Analysis
from battery.invariance import REWRITES, estimates, swap, swapped_arms, unswap
from battery.studies import FACTORS, Study, observe, truth

import counterpoise as cp

PINNED = Path(__file__).with_name("refused.txt")
PEOPLE, PEOPLE_FOR_REWRITES = 10_000, 1500
Z_LIMIT, TOLERANCE = 4, 1e-6
CUT_POINT_TOLERANCE = 2e-3  # swapping the arms moves a person who is on a cut point to the next subclass
CORE = [Study(*levels) for levels in product(FACTORS["layout"], FACTORS["outcome"]) if Study(*levels).exists]
ON_ROWS = [name for name, estimator in ESTIMATORS.items() if not estimator.copies]
ON_COPIES = [name for name, estimator in ESTIMATORS.items() if estimator.copies]
COMPLICATIONS = [(name, level) for name in list(FACTORS)[2:] for level in FACTORS[name][1:]]


class Case(NamedTuple):
    study: Study
    estimator: str

    def __str__(self):
        return f"{self.estimator}: {self.study}"


# Cases that the haphazard choices below might pass over.
AWKWARD = [
    Case(Study("later_row", "continuous", missing="informative"), "effect"),
    Case(Study("one_row", "duration", exit="informative"), "kaplan_meier"),
    Case(Study("one_row", "continuous", missing="random", design="match"), "effect"),
    Case(Study("absorbing", "binary", exit="dropout"), "contrast"),
]


def grounds_for_refusal(case):
    """Why a refusal would be justified, from how the study was made. With no grounds, a case must run."""
    study, is_adjusted = case.study, case.estimator == "doubly_robust"
    grounds = {
        "The estimator is not meant for this layout or outcome": not ESTIMATORS[case.estimator].suits(study),
        "Repeated decisions have only the ATE, by weighting": not study.decides_once
        and study.design != "ATE",
        "adjust= is limited to one row per person, and to the ATE, ATT or ATC from cp.weigh": is_adjusted
        and (study.is_long or study.design in ("ATO", "match", "subclasses")),
        "Clones and trials need the default weights of cp.weigh": ESTIMATORS[case.estimator].copies
        and study.design not in ("ATE", "trim"),
        "On clones, adjust= needs everyone to start together": case.estimator == "clones_doubly_robust"
        and study.entry == "delayed",
        "A clone must be treated on entry, where there is no decision": case.estimator.startswith("clones")
        and (study.who, study.entry) == ("schedule", "delayed"),
        "Matching and subclasses take no sampling weights": study.sampling == "weighted"
        and study.design in ("match", "subclasses"),
        "Rows follow an event, and its kind is not stated": study.outcome == "kept_unstated",
        "People enter late, and the clock is not stated": study.entry == "unstated",
        "The marker decides who has a decision": study.who == "visits",
        "Informative exits have no model": study.exit == "informative",
        "Dropping incomplete rows is informative": study.missing == "informative",
        "One weight cannot stand for a loss during a duration": study.outcome == "duration"
        and study.exit == "before",
    }
    return [reason for reason, holds in grounds.items() if holds]


def _cases(*complications, estimators=ON_ROWS):
    """Every layout and outcome with these complications, under each of the estimators that suits it."""
    studies = [Study(core.layout, core.outcome, **dict(complications)) for core in CORE]
    return [
        Case(study, name)
        for study in studies
        for name in estimators
        if study.exists and ESTIMATORS[name].suits(study)
    ]


def _some(cases, n):
    """A fixed, haphazard choice that prefers the cases that must run."""
    return sorted(cases, key=lambda c: (len(grounds_for_refusal(c)), zlib.crc32(str(c).encode())))[:n]


def _plain():
    """Each study without complications under every estimator that can be written for it, suited or not."""
    return [
        Case(study, name)
        for study, name in product(CORE, ESTIMATORS)
        if ESTIMATORS[name].suits(study) or (study.is_long and name != "kaplan_meier")
    ]


def full_cross():
    """Layout, outcome and estimator crossed with each complication, and some cases for each pair of them.

    Each estimator on copies meets each complication in four of the layouts and outcomes.
    """
    pairs = [pair for pair in combinations(COMPLICATIONS, 2) if pair[0][0] != pair[1][0]]
    cases = [
        *_plain(),
        *(case for complication in COMPLICATIONS for case in _cases(complication)),
        *(case for pair in pairs for case in _some(_cases(*pair), 2)),
        *(
            case
            for complication, name in product(COMPLICATIONS, ON_COPIES)
            for case in _some(_cases(complication, estimators=[name]), 4)
        ),
        *(case for pair in pairs for case in _some(_cases(*pair, estimators=ON_COPIES), 1)),
    ]
    return list(dict.fromkeys(cases + AWKWARD))


def quick_sample():
    """Part of the full cross, with every level of every factor."""
    some = [case for complication in COMPLICATIONS for case in _some(_cases(complication), 3)]
    copied = [
        *(case for name in ON_COPIES for case in _some(_cases(estimators=[name]), 1)),
        *(case for own in COMPLICATIONS for case in _some(_cases(own, estimators=ON_COPIES), 1)),
    ]
    return list(dict.fromkeys([*_cases(), *some, *copied, *AWKWARD]))


@cache
def pinned_refusals():
    """The file has a line for each study: the estimators that refuse it, a colon, and the study."""
    lines = [line.split(": ") for line in PINNED.read_text().splitlines() if line and line[0] != "#"]
    return {f"{name}: {study}" for names, study in lines for name in names.split()}


def pin(refused):
    """Write the justified refusals under their grounds. Any other stays a failure."""
    sections = {}
    for case in filter(grounds_for_refusal, refused):
        section = sections.setdefault(grounds_for_refusal(case)[0], {})
        section.setdefault(case.study, []).append(case.estimator)
    lines = ["# Every case that is not listed must run. Rewrite with `python validation/battery.py --pin`."]
    for grounds, studies in sections.items():
        lines += ["", f"# {grounds}", *(f"{' '.join(names)}: {study}" for study, names in studies.items())]
    PINNED.write_text("\n".join(lines) + "\n")
    pinned_refusals.cache_clear()


@dataclass
class Verdict:
    case: Case
    refusal: str | None = None
    z: float = 0.0  # the largest error of the three estimates, in standard errors
    wrong: list[str] = field(default_factory=list)
    agreed: list[str] = field(default_factory=list)  # the rewrites that gave the same estimates
    declined: list[str] = field(default_factory=list)  # and those that were refused

    @property
    def failures(self):
        is_pinned = str(self.case) in pinned_refusals()
        if self.refusal and not is_pinned:
            return [f"refused: {self.refusal}", *self.wrong]
        return self.wrong + (["ran, but is pinned as refused"] if is_pinned and not self.refusal else [])


def judge(case):
    """Run one case. An error that is not a refusal is left to propagate."""
    verdict = Verdict(case)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cp.CounterpoiseWarning)
        try:
            _check_truth(verdict, Analysis(case.study, observe(case.study, PEOPLE)))
        except cp.CounterpoiseError as error:
            verdict.refusal = str(error)
            _check_mirror_image(verdict)
        else:
            _check_rewrites(verdict)
    return verdict


def _check_truth(verdict, analysis):
    study, name = verdict.case
    table = ESTIMATORS[name].run(study, analysis.weights())
    found, true = table["estimate"].to_numpy(), unswap(truth(study)) if analysis.swapped else truth(study)
    z = np.abs(found - true) / table["std_error"].to_numpy()
    # Trimming's standard errors take the people kept as given. Who they are moves both arms' means alike.
    verdict.z = z[-1] if study.design == "trim" else z.max()
    if not verdict.z <= Z_LIMIT:
        verdict.wrong.append(f"gave {found.round(3)} for {true.round(3)}, z = {verdict.z:.1f}")


def _check_mirror_image(verdict):
    """A refused study must not give a wrong answer once its arms are swapped."""
    study = verdict.case.study
    if mirrored := swap(Analysis(study, observe(study, PEOPLE))):
        with suppress(cp.CounterpoiseError):
            _check_truth(verdict, mirrored)


def _check_rewrites(verdict):
    study, estimator = verdict.case.study, ESTIMATORS[verdict.case.estimator]
    analysis = Analysis(study, observe(study, PEOPLE_FOR_REWRITES))
    try:
        expected = estimates(analysis, estimator)
    except cp.CounterpoiseError:
        verdict.declined.append("smaller_study")
        return
    for rewrite in REWRITES:
        try:
            found = rewrite(analysis, estimator)
        except cp.CounterpoiseError:
            verdict.declined.append(rewrite.__name__)
            continue
        if found is None:
            continue
        gap = np.abs(found - expected).max()
        moves_cuts = study.design == "subclasses" and rewrite is swapped_arms
        if gap <= (CUT_POINT_TOLERANCE if moves_cuts else TOLERANCE):
            verdict.agreed.append(rewrite.__name__)
        else:
            verdict.wrong.append(f"{rewrite.__name__} moved the estimate by {gap:.2g}")
