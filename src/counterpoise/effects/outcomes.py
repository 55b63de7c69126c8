"""The rows that an outcome model uses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.effects.courses import check_final_outcome, course_of
from counterpoise.errors import (
    DataError,
    count,
)
from counterpoise.formula.evaluate import Context
from counterpoise.formula.expression import Node, check_history
from counterpoise.formula.sample import Census, Sample, refuse_missing, take_census
from counterpoise.formula.terms import Formula
from counterpoise.result import Array
from counterpoise.weighting.weights import Weights


def outcome_rows(
    weights: Weights,
    formula: Formula,
    last_only: bool,
    also: Sequence[Node] = (),
    fills: Mapping[Node, float] | None = None,
) -> tuple[Sample, Census]:
    """The rows of positive weight, once it is known that nothing needed is missing on them."""
    cohort, weighing, outcome = weights.cohort, weights.weighing, formula.response
    assert outcome is not None
    for node in (outcome, *formula.factors):
        check_history(node, cohort.time)
    cohort.require([*formula.columns, *(name for node in also for name in node.columns)])
    codings = {
        name: own
        for source in weights.sources
        for name, own in source.model.fitted.sample.context.codings.items()
    }
    sample = Sample(Context(codings, fills=fills or {})).within(lambda part: weighing.values(part) > 0)
    if undecided(weights):
        sample = sample.within(weights.model.fitted.sample.ever_uses)
    if last_only and len(cohort.times) > 1:
        check_final_outcome(outcome, course_of(cohort, sample, outcome))
        sample = sample.within(lambda part: part.rows.time == len(part.times) - 1)
    census = take_census(cohort, sample, [*outcome.atoms, *formula.atoms, *also])
    if census.people < 2:
        raise DataError(
            f"Only {count(census.people, 'person has', 'people have')} an outcome with a positive weight. "
            "Check the data."
        )
    refuse_missing(
        census._replace(missing={a: census.missing.get(a, []) for a in formula.atoms}),
        "Fill in those cells, or leave it out.",
    )
    remedy = "Model the loss with cp.weigh_censoring, so that those rows weigh 0"
    refuse_missing(
        census,
        remedy
        + ('; for an end-of-study outcome, pass rows="last".' if cohort.time and not last_only else "."),
    )
    return sample, census


def undecided(weights: Weights) -> list[str]:
    """A note on those who never face the one decision. They belong to neither arm, and are left out."""
    if weights.analysed is weights.weighing:
        return []
    sample = weights.model.fitted.sample
    n = weights.cohort.total(
        lambda part: np.count_nonzero((sample.kept(part) & ~sample.ever_uses(part))[part.first_rows])
    )
    return (
        [(f"Left out, because they are never at risk of the decision: {count(n, 'person', 'people')}.")]
        if n
        else []
    )


def check_range(weights: Weights, sample: Sample, outcome: Node, family: str) -> None:
    """Refuse an outcome that the family cannot have."""

    def outside(part: Partition) -> Array:
        y = sample.scope(part).number(outcome)
        allowed = (
            np.abs(y) < 1e100
            if family == "gaussian"
            else (y >= 0) & (y < 1e100)
            if family == "poisson"
            else (y == 0) | (y == 1)
        )
        return np.asarray(sample.uses(part) & ~allowed)

    n, example = weights.cohort.find(outside)
    if n:
        wanted = {"gaussian": "a finite number", "poisson": "0 or more"}.get(family, "0 or 1")
        remedy = (
            f"say what the event is, as in ({outcome.source} == 2)"
            if wanted == "0 or 1"
            else "choose another family"
        )
        raise DataError(
            f"As a {family} outcome, `{outcome.text}` must be {wanted}, and is not on {count(n, 'row')}, "
            f"for example {example}. Recode it, or {remedy}."
        )
