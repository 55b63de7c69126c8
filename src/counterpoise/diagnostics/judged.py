"""The weights by which one model's balance is judged."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.errors import OptionError
from counterpoise.models.model import Model, fit_of
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Source
from counterpoise.result import Array
from counterpoise.weighting.scheme import Scheme

Weighting = Literal["decision", "cumulative", "final"]


def source_of(scheme: Scheme, model: Model | None) -> Source:
    """The main model, or whichever of the weights' models is named."""
    if model is None:
        return scheme.protocol.main
    named = fit_of(model).fitted
    for source in scheme.protocol.sources:
        if (source.response, source.fitted.sample.condition) == (named.response.node, named.sample.condition):
            return source
    raise OptionError(
        "model= must be one of the models behind these weights. Leave it out to judge the treatment."
    )


def judged_weights(
    scheme: Scheme, source: Source, weighting: str = "decision"
) -> Callable[[Partition], Array]:
    """Weights on the model's rows at risk.

    "decision" is the weight so far times this row's unstabilised factor. Under a correct model it makes
    this row's treatment independent of the whole past, whatever the numerator.
    """
    weighing, fitted, stage = scheme.weighing, source.fitted, source.stage
    numerator = source.numerator.fitted if source.numerator else None
    if weighting != "decision" and stage != TREATMENT:
        raise OptionError('Those who are lost weigh 0, so a censoring model needs weighting="decision".')
    marginal = _marginal_dose(source) if numerator and not fitted.response.arms else None

    def judged(part: Partition) -> Array:
        rows = fitted.sample.rows(part)
        if weighting != "decision":
            values = weighing.values(part)
            return (
                values[rows.index]
                if weighting == "cumulative"
                else part.sum_by_person(part.rows, values * part.is_last())[rows.person]
            )
        if stage != TREATMENT:
            own, logs = -fitted.log_density(part), weighing.recipe.log(part, stage - 1)
        else:
            own, logs = (
                -numerator.log_density(part) if numerator else np.zeros(len(rows)),
                weighing.recipe.log(part, stage),
            )
        if marginal is not None:  # a dose needs some numerator; this one depends on time alone
            mean, variance = marginal[:, rows.time]
            own = (
                own - (fitted.observed(part) - mean) ** 2 / (2 * variance) - np.log(2 * np.pi * variance) / 2
            )
        return weighing.scaled(part, logs + part.spread(rows, own))[rows.index]

    is_given = stage == TREATMENT and weighting == "decision" and not source.by_score
    final = (
        _without_numerator(scheme, source, judged)
        if is_given and not source.model.one_decision and fitted.response.arms
        else judged
    )
    return lambda part: part.remember(final, "values", lambda: final(part))


def _without_numerator(
    scheme: Scheme, source: Source, given: Callable[[Partition], Array]
) -> Callable[[Partition], Array]:
    """Weights made elsewhere, over the usual numerator: each arm's share by time and previous treatment."""
    fitted, n_arms = source.fitted, len(source.fitted.response.arms)

    def cells(part: Partition) -> Array:
        rows = fitted.sample.rows(part)
        before = np.nan_to_num(part.lag(fitted.response.everywhere(fitted.sample.scope(part))))[rows.index]
        return np.asarray(((rows.time * n_arms + before) * n_arms + fitted.observed(part)).astype(int))

    totals = scheme.cohort.total(
        lambda part: np.bincount(cells(part), given(part), len(part.times) * n_arms**2)
    ).reshape(-1, n_arms)
    shares = (totals / np.maximum(totals.sum(axis=1, keepdims=True), 1e-300)).ravel()
    return lambda part: given(part) / np.maximum(shares[cells(part)], 1e-300)


def _marginal_dose(source: Source) -> Array:
    """The dose's mean and variance at each time."""
    fitted, sizes = source.fitted, source.model.census.by_time

    def moments(part: Partition) -> Array:
        y = fitted.observed(part)
        return fitted.sample.rows(part).sum_by_time(
            fitted.sampling(part) * np.array([np.ones(len(y)), y, y**2])
        )

    sums = source.model.cohort.total(moments)
    if source.model.one_decision:
        sums, sizes = np.tile(sums.sum(axis=0), (len(sums), 1)), np.full(len(sums), sizes.sum())
    with np.errstate(all="ignore"):
        mean = sums[:, 1] / sums[:, 0]
        variance = (sums[:, 2] / sums[:, 0] - mean**2) * sizes / (sizes - 1)
    return np.array([mean, np.where(variance > 0, variance, 1)])
