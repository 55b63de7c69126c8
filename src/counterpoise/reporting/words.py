"""The report's sentences, written from what was run."""

from __future__ import annotations

import hashlib
import importlib.metadata
import platform
from collections.abc import Iterator

import numpy as np

import counterpoise
from counterpoise.data.cohort import Cohort
from counterpoise.data.status import Status
from counterpoise.diagnostics.balance import measure_in
from counterpoise.effects.analysis import Estimated, analysis_of
from counterpoise.effects.curves import FEW_AT_RISK, RiskCurves
from counterpoise.effects.means import Effect
from counterpoise.effects.msm import Msm
from counterpoise.effects.sensitivity import headline
from counterpoise.effects.verdict import describe_pooling
from counterpoise.errors import code, count
from counterpoise.notes import about, apart_from
from counterpoise.protocol.copies import Trials
from counterpoise.protocol.ledger import LOSS_AFTER, TREATMENT
from counterpoise.protocol.protocol import Source
from counterpoise.protocol.questions import count_statuses
from counterpoise.reading.sources import reading
from counterpoise.reporting.contents import Contents, coefficient_caveat
from counterpoise.weighting.scheme import Scheme

POPULATIONS = {
    "ATE": "everyone in the study",
    "ATT": "the treated",
    "ATC": "the untreated",
    "ATO": "those whose treatment could most easily have gone either way",
    "ATM": "those who could be matched",
}
_MOST_LINES = 6
_METHODS = {
    "ml": "maximum likelihood",
    "firth": "Firth's penalised likelihood",
    "smooth": "penalised likelihood, with a first-difference penalty on each time-specific slope",
}


def figure(value: float | None) -> str:
    """Three significant digits, or a whole number."""
    if value is None or not np.isfinite(value):
        return "not estimable"
    return (f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}").replace("-", "−")


def estimate_lines(main: Estimated, withheld: str = "") -> tuple[list[tuple[str, str, str]], str]:
    """Each main estimate's name, value and interval; and some sentences on what they are."""
    rows, is_ratio = headline(main), isinstance(main, Msm) and main._link != "identity"
    withheld = withheld if rows["estimate"].has_nulls() else ""
    lines = []
    for term, *values in (
        rows.head(_MOST_LINES).select("term", "estimate", "conf_low", "conf_high").iter_rows()
    ):
        with np.errstate(over="ignore"):
            value, low, high = (figure(np.exp(v) if is_ratio and v is not None else v) for v in values)
        value = "not shown" if withheld and values[0] is None else value
        lines.append(
            (term, value, f"95% interval {low} to {high}" if values[1] is not None else "no interval")
        )
    more = f"The other {rows.height - _MOST_LINES:,} are under Effect." * (rows.height > _MOST_LINES)
    return lines, " ".join(filter(None, [*_meaning(main), more, withheld]))


def _meaning(main: Estimated) -> Iterator[str]:
    """What the main estimates are. Only a marginal contrast is given the name of an estimand."""
    analysis = analysis_of(main)
    if isinstance(main, Msm):
        scale, caveat = main._scale.removeprefix("log "), coefficient_caveat(main)
        yield (
            f"{scale.capitalize()} for `{analysis.outcome.node.text}`, for each unit of the term, "
            f"from the model {code(main.formula)}."
        )
        yield caveat or _population(analysis.scheme)
        return
    assert isinstance(main, Effect | RiskCurves)
    if isinstance(main, RiskCurves):
        yield f"{main.at().title}."
        yield from main._support(main._main_time)
    else:
        yield f"{main.title}."
        if analysis.outcome.is_hazard and (main.table["n"] < FEW_AT_RISK).any():
            yield f"At this time, an arm has fewer than {FEW_AT_RISK} people at risk. Choose an earlier time."
    groups = main._panels.groups
    if main._model is not None:
        whom = "the target population" if groups is None else "the subgroup"
        yield (
            f"This is what the model {code(main._model.formula)} predicts on average, had everyone in "
            f"{whom} been given each course of `{analysis.protocol.main.response.text}` in turn."
        )
    yield _population(analysis.scheme)
    if groups is not None:
        yield f"Each estimate is for the part of it with one level of `{groups.name}`."


def _population(scheme: Scheme) -> str:
    model, estimand = scheme.model, scheme.estimand
    sample, response = model.fitted.sample, model.fitted.response
    limits = [f"for whom {code(subset)}"] if (subset := scheme.cohort.enrolment.subset) else []
    if scheme.protocol.one_decision:
        if sample.condition and sample.condition.op != "first":
            limits.append(f"for whom {code(sample.condition.text)}")
        if count_statuses(scheme.protocol)[1, [Status.TRIMMED, Status.MISSING_VALUE, Status.GAP]].any():
            limits.append("who were not trimmed or dropped")
        if scheme.among:
            limits.append("who found a match")
    whom = POPULATIONS[estimand]
    if estimand == "ATT" and response.categories and response.focal is not None:
        whom = f"those with `{response.node.text}` = {response.arms[response.focal]}"
    if scheme.copies and isinstance(scheme.copies.copier, Trials):
        whom = "the eligible rows" + (" on which treatment was started" if estimand == "ATT" else "")
    among = f", among those {' and '.join(limits)}" if limits else ""
    return f"The target population is {whom} ({estimand}){among}."


def analysed(contents: Contents) -> list[tuple[str, str]]:
    """Who was analysed, from the file to the outcome model."""
    scheme = contents.scheme
    cohort = scheme.protocol.cohort
    lines = [("People", f"{cohort.n_people:,}")]
    if cohort.time:
        lines += [
            ("Rows", f"{cohort.n_rows:,}"),
            (
                f"Times (`{cohort.time}`)",
                f"{len(cohort.times):,}, from {cohort.times.names[0]} to {cohort.times.names[-1]}",
            ),
        ]
    if cut := max(source.model.census.cut_rows for source in scheme.protocol.sources):
        lines.append(("Rows left out", f"{cut:,}"))
    for source in scheme.protocol.sources:
        fitted, response = source.fitted, source.fitted.response
        if response.arms:
            sizes = source.model.arm_sizes
            unit = "Rows at risk" if cohort.time else "People"
            arms = range(len(sizes)) if source.stage == TREATMENT else [1]
            lines += [
                (
                    f"{unit} with `{response.node.text}` = {fitted.response.arms[a]}",
                    f"{sizes[a]:,} ({sizes[a] / sizes.sum():.1%})",
                )
                for a in arms
            ]
    if scheme.copies:
        lines.append((scheme.copies.unit[1].capitalize(), f"{scheme.cohort.n_people:,}"))
    lines += [
        ("Rows with a positive weight", f"{scheme.table['n'].sum():,}"),
        ("Effective sample size", f"{scheme.ess:,.0f}"),
    ]
    lines += [
        ("Rows in the outcome model", f"{analysis_of(result).outcome.census.by_time.sum():,}")
        for result in contents.results.get("msm", [])[:1]
    ]
    return lines


def _model_sentence(source: Source, is_copied: bool) -> str:
    model, fitted = source.model, source.fitted
    kind = {"binomial": "logistic", "multinomial": "multinomial logistic", "gaussian": "normal linear"}[
        model.family
    ]
    how = f"{'' if model.one_decision else 'pooled '}{kind} regression"
    if fitted.learners:
        how = f"a {type(fitted.method).__name__}, cross-fitted over five folds of people"
    else:
        how += f", fitted by {_METHODS[fitted.method]}" if fitted.solution else " with given coefficients"
    what = (
        "Treatment"
        if source.stage == TREATMENT
        else (
            f"Loss to follow-up, taken to come {'after' if source.stage == LOSS_AFTER else 'before'} a "
            "row's outcome,"
        )
    )
    rows = f" on rows where `{fitted.sample.condition.text}`" if fitted.sample.condition else ""
    numerator = (
        f", and its weights were stabilised by {code(source.numerator.formula)}"
        if source.numerator and not is_copied
        else ""
    )
    if source.method == "balancing":
        return (
            f"Weights were chosen{rows} to balance the terms of {code(model.formula)} exactly{numerator}. "
            "The logistic fit of that formula served only to describe who was treated."
        )
    given = ", for the diagnostics alone" if source.method == "given" else ""
    return f"{what} was modelled{rows} by {how} ({code(model.formula)}){numerator}{given}."


def _sentences(contents: Contents) -> Iterator[str]:
    scheme, results, cohort = contents.scheme, contents.results, contents.scheme.protocol.cohort
    seen = (
        f", seen on {count(cohort.n_rows, 'row')} over {count(len(cohort.times), 'time')}"
        if cohort.time
        else ""
    )
    yield f"The data held {count(cohort.n_people, 'person', 'people')}{seen}."
    yield from about(analysis_of(contents.main).remarks, "follow-up") if contents.main else ()
    if contents.main and contents.main._imputations:
        yield describe_pooling(len(contents.main._imputations))
    for found in results.get("search", []):
        yield (
            "A search on balance, blind to the outcome, added "
            f"{', '.join(f'`{term}`' for term in found.added) or 'no term'}; the intervals do not allow "
            "for it."
        )
    for source in scheme.protocol.sources:
        yield _model_sentence(source, scheme.copies is not None)
        yield from apart_from(source.model.remarks, "not at risk")
    if scheme.weighing.sampling:
        yield f"The sampling weights `{scheme.weighing.sampling.text}` entered the weights once."
    cumulative = (
        ", multiplied over each person's rows so far" if cohort.time and scheme.protocol.main.by_score else ""
    )
    yield f"We used {scheme.method[0].lower()}{scheme.method[1:]}{cumulative}."
    yield from apart_from(scheme.remarks, "numerator")
    for found in results.get("balance", [])[:1]:
        name = measure_in(found.table)
        measure = "standardised mean differences" if name == "smd" else "correlations with the dose"
        yield (
            f"Balance was judged by {measure}; the "
            f"largest after weighting was {figure(found.summary()[name].abs().max())}."
        )
    for result in results.get("msm", []):
        kind = (
            "Cox model with Breslow's method for ties"
            if result._family == "cox"
            else f"{result._family} regression with the {result._link} link"
        )
        yield (
            f"The marginal structural model {code(result.formula)} was a weighted "
            f"{kind}{', at the final time' if analysis_of(result).outcome.request.last_only else ''}."
        )
    for result in results.get("effect", []):
        assert isinstance(result, Effect)
        yield (
            f"We estimated the {result.title[0].lower()}{result.title[1:]} as the "
            f"{result._scale.replace('_', ' ')} of the arms' means."
        )
        yield from about(result.notes, "adjustment")
    if "contrast" in results or "risk_curves" in results:
        yield (
            "Predictions under each strategy were averaged over the target population's baseline covariates."
        )
    if "kaplan_meier" in results:
        method = (
            "Aalen-Johansen"
            if analysis_of(results["kaplan_meier"][0]).outcome.request.competing
            else "Kaplan-Meier"
        )
        yield f"Risks were estimated by the weighted {method} method."
    analyses = {"msm": "the outcome model", "effect": "the arms' means", "kaplan_meier": "Kaplan-Meier risks"}
    errors = {
        what: analysis_of(own).inference.plan.description
        for name, what in analyses.items()
        for own in results.get(name, [])
    }
    if len(set(errors.values())) > 1:
        yield from (f"For {what}, s{text[1:]}" for what, text in errors.items())
    else:
        yield from set(errors.values())
    yield f"The analysis used Counterpoise {counterpoise.__version__}."


def methods(contents: Contents) -> str:
    """A paragraph for a paper."""
    return " ".join(dict.fromkeys(_sentences(contents)))


def provenance(scheme: Scheme) -> dict[str, str]:
    """The versions and the data's hash."""
    versions = {name: importlib.metadata.version(name) for name in ("numpy", "scipy", "polars")}
    return {
        "counterpoise": counterpoise.__version__,
        "python": platform.python_version(),
        **versions,
        **_data_hash(scheme.protocol.cohort),
    }


def _data_hash(cohort: Cohort) -> dict[str, str]:
    paths = cohort.source.paths
    if not paths:
        return {"data_checksum": f"{cohort.fingerprint(sorted(cohort.store.loaded)):016x}"}
    digests = []
    for path in paths:
        with reading(path), path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    if len(paths) == 1:
        return {"data": paths[0].name, "data_sha256": digests[0]}
    return {
        "data": count(len(paths), "file"),
        "data_sha256": hashlib.sha256("".join(digests).encode()).hexdigest(),
    }
