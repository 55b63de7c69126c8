"""Emulate a trial from every eligible row."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import polars as pl

from counterpoise.data.cohort import Examples, examples, tally
from counterpoise.data.copies import CopyCohort
from counterpoise.data.partition import Partition
from counterpoise.data.times import MAX_TIMES, Times
from counterpoise.entry import check_number, public, recorded
from counterpoise.errors import EXAMPLE, DesignError, OptionError, code, count
from counterpoise.formula.expression import column, parse_expression
from counterpoise.formula.sample import Sample
from counterpoise.models.response import Response
from counterpoise.notes import Note, caution
from counterpoise.protocol.copies import Copies, Trials, ledger_of_copies
from counterpoise.protocol.copy_questions import check_conditions
from counterpoise.protocol.decisions import check_later_decisions
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Protocol
from counterpoise.protocol.rules import truth_of
from counterpoise.result import Array
from counterpoise.weighting.copied import CopiedFactor, denominators_of, scheme_on, where_prescribed
from counterpoise.weighting.copied_weights import CopiedWeights
from counterpoise.weighting.factors import Tilted
from counterpoise.weighting.weights import Weights, scheme_of


@recorded
@public
def trials(
    weights: Weights,
    eligible: str | None = None,
    *,
    analysis: Literal["per_protocol", "intention_to_treat"] = "per_protocol",
    follow: int | None = None,
    baseline: Literal["weights", "outcome"] = "weights",
    estimand: Literal["ATE", "ATT"] = "ATE",
    grace: int = 0,
    excused: str | None = None,
) -> CopiedWeights:
    """Weights for a sequence of target trials, one of which starts on every eligible row.

    A person may be in many trials. Standard errors add those up into one influence.

    Parameters
    ----------
    weights : Weights
        From `weigh`, times any from `weigh_censoring`. Their numerators are replaced.
    eligible : str, optional
        A condition on what is known before the row's treatment. By default, no treatment so far.
    analysis : {"per_protocol", "intention_to_treat"}
        Whether people must stay in their arm, or only start in it.
    follow : int, optional
        How many rows of each trial to keep. By default, all.
    baseline : {"weights", "outcome"}
        What adjusts for who starts. With ``"outcome"``, the model in `msm` must hold the confounders.
    estimand : {"ATE", "ATT"}
        The target: every eligible row, or those on which treatment was started.
    grace : int
        Per protocol, for how many rows the treated arm may wait, as in `start_when`. Each eligible row then
        enters both arms.
    excused : str, optional
        Per protocol, a condition under which a deviation does not censor. Someone who deviates while it
        holds is free for the rest of that trial.

    Returns
    -------
    CopiedWeights
        For any estimator. Formulas may use `arm`, `trial` (the time of its start), `followup` (rows since
        then) and ``baseline(x)``, which is the value at that start.

    Examples
    --------
    >>> import counterpoise as cp
    >>> visits = cp.simulate(2000, outcome="event", seed=1)
    >>> weights = cp.weigh(cp.fit("a ~ C(t) * l + lag(a) + age * sex", visits, id="id", time="t"))
    >>> cp.effect(cp.trials(weights, "lag(a) == 0", follow=3), "event").table["term"].to_list()
    ['arm = 1', 'arm = 0', 'difference']
    """
    scheme = scheme_of(weights)
    protocol, cohort = scheme.protocol, scheme.cohort
    treatments, losses = denominators_of(scheme, "cp.trials")
    protocol.main.model.need_binary("cp.trials")
    if len(cohort.times) < 2:
        raise OptionError("cp.trials needs a row for each person and time. Give cp.fit id= and time=.")
    check_number("grace", grace, 0, MAX_TIMES, whole=True)
    check_number(
        "follow", length := len(cohort.times) if follow is None else follow, 1, MAX_TIMES, whole=True
    )
    if (grace or excused) and analysis != "per_protocol":
        raise OptionError(
            "grace= and excused= say what counts as a deviation, so they are for a per-protocol analysis. "
            "Leave them out."
        )
    if grace and (estimand, baseline) != ("ATE", "weights"):
        raise OptionError(
            "With grace=, everyone who is eligible enters both arms. Leave estimand= and baseline= out."
        )
    eligibility = parse_expression(eligible or f"lag(cum({protocol.main.response.source})) == 0")
    excuse = parse_expression(excused) if excused else None
    conditions = tuple(filter(None, (eligibility, excuse)))
    check_conditions(protocol, conditions)

    clock = pl.Series("followup", np.arange(min(length, len(cohort.times))))
    copier = Trials(
        Times("followup", clock, clock.to_numpy().astype(float)),
        {},
        ("arm", "trial", *({cohort.time or ""} - {"arm", "trial", "followup"})),
        ledger=protocol.ledger,
        eligible=eligibility,
        per_protocol=analysis == "per_protocol",
        grace=grace,
        excused=excuse,
    )
    remarks = _check_starts(protocol, copier)
    copies = Copies(
        CopyCohort(cohort, copier),
        ledger_of_copies(protocol.ledger, Response(column("arm"))),
        names=("arm = 0", "arm = 1"),
        shown=(1, 0),
        focal=1 if estimand == "ATT" else 0 if grace else None,
        conditions=conditions,
        first_weighted=baseline == "weights",
    )
    method = f"Weights of sequential trials of `{protocol.main.response.text}` ({analysis.replace('_', ' ')})"
    later = [CopiedFactor(factor, TREATMENT, _where_prescribed_later) for factor in treatments]
    factors = [CopiedFactor(factor, TREATMENT, where_prescribed) for factor in treatments]
    if estimand == "ATT":
        factors = [
            *later,
            *(CopiedFactor(Tilted(own.fitted), TREATMENT, Partition.is_first) for own in treatments),
        ]
    weighted = partial(
        scheme_on, scheme, replace(copies, first_weighted=True), [*factors, *losses], method, remarks
    )
    if baseline == "weights":
        return CopiedWeights(weighted())
    return CopiedWeights(
        replace(scheme_on(scheme, copies, [*later, *losses], method, remarks), fully_weighted=weighted)
    )


def _where_prescribed_later(part: Partition) -> Array:
    return np.asarray(where_prescribed(part) & ~part.is_first())


def _check_starts(protocol: Protocol, copier: Trials) -> list[Note]:
    """Every trial must start with a modelled decision, and be followed on a steady clock."""
    cohort, ledger, text = protocol.cohort, protocol.ledger, code(copier.eligible.text)

    def survey(part: Partition) -> tuple[Array, Examples, Examples, Examples]:
        starts, reached = copier.starts(part), ledger.reached(part)
        return (
            np.array([np.count_nonzero(starts & (ledger.treatment(part) == arm)) for arm in (0, 1)]),
            examples(part, reached & np.isnan(truth_of(copier.eligible, ledger, part))),
            examples(part, starts & ~ledger.decides(part)),
            examples(part, reached & part.after_gap()) if part.gaps else [],
        )

    sizes, *found = cohort.total(survey)
    faults = (
        f"{text} is missing on {{}}. Fill in those cells, or say what they mean with missing(). A lag has "
        "no value on a first row: add `and not first()`, or give it fill=.",
        f"{text} holds on {{}}, where no decision is modelled, so no trial can start there. Exclude them, "
        f"as with `lag({protocol.main.response.source}) == 0`.",
        "Some people skip a time before {}, so `followup` would not count time. Add the missing rows, or "
        'pass gaps="censor" to cp.fit.',
    )
    for fault, (n, example) in zip(faults, map(tally, found), strict=True):
        if n:
            raise DesignError(fault.replace("{}", f"{count(n, 'row')}{EXAMPLE}"), example)
    if not sizes.all():
        raise DesignError(
            f"{text} holds on {count(sizes[1], 'treated row')} and {sizes[0]:,} untreated, and a trial "
            "needs both. Widen it."
        )
    if copier.per_protocol:
        check_later_decisions(protocol, Sample(protocol.sample.context).within(ledger.analysed))
    steps = np.diff(cohort.times.numbers)
    uneven = (
        "The times are unevenly spaced, and `followup` counts rows, so it means different lengths in "
        "different trials."
    )
    return [
        Note(f"A trial starts wherever {text}.", "strategy"),
        *([caution(uneven, "follow-up")] if np.ptp(steps) > 0.15 * steps.mean() else []),
    ]
