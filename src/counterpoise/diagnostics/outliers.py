"""One or two values of a covariate that lie far from all the others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.diagnostics.covariates import Covariates
from counterpoise.diagnostics.screen import channels
from counterpoise.formula.expression import Node
from counterpoise.result import Array

_MOST_PEOPLE = 2
_FAR = 6  # standard deviations of the other values
_GAP = 1.5  # times as far out as the next value
_LEAST_ROWS = 30
_STRONG_PULL = 1.5  # standard errors of the slope


class Outliers(NamedTuple):
    """A covariate's outlying values. The others lie within `reach` of `centre`."""

    node: Node
    values: list[float]
    centre: float
    reach: float
    distorts: bool  # whether they pull the model away from the other rows


def find_outliers(cohort: Cohort, covariates: Covariates) -> list[Outliers]:
    """The outliers of each continuous covariate that has any."""
    columns = [
        j
        for j, own in enumerate(covariates.columns)
        if covariates.variables[own.variable].levels is None
        and covariates.nodes[j] not in covariates.uncrossed
    ]
    if not columns:
        return []
    sizes, totals = covariates.totals(cohort)
    means = totals.sum(axis=0) / sizes.sum()

    def extremes(part: Partition) -> dict[int, tuple[Array, list[tuple[float, int, int]]]]:
        people = covariates.fitted.sample.rows(part).person
        return {j: _extremes(covariates.column(part, j, slice(None)), means[j], people) for j in columns}

    return [
        outliers
        for j, (sums, furthest) in cohort.total(extremes).items()
        for outliers in _apart(cohort, covariates, j, means[j], sums, furthest)
    ]


def _extremes(x: Array, mean: float, people: Array) -> tuple[Array, list[tuple[float, int, int]]]:
    """Sums of powers about the mean, and the values furthest from it with their rows and people."""
    away, n = x - mean, _MOST_PEOPLE + 1
    sums, distance = np.array([len(x), away.sum(), away @ away]), np.abs(away, out=away)
    # The furthest values of a subsample bound those of all rows, so few rows need sorting.
    some = np.unique(distance[:: 1 + len(x) // 500])
    far = np.flatnonzero(distance >= (some[-n] if len(some) >= n else 0))
    values = np.unique(x[far])
    holders = {value: far[x[far] == value] for value in values[np.argsort(np.abs(values - mean))[-n:]]}
    return sums, [(float(v), len(rows), len(np.unique(people[rows]))) for v, rows in holders.items()]


def _apart(
    cohort: Cohort,
    covariates: Covariates,
    j: int,
    mean: float,
    sums: Array,
    furthest: list[tuple[float, int, int]],
) -> Iterator[Outliers]:
    """The furthest two values, or else the furthest one, if they stand apart from the rest."""
    counts: dict[float, Array] = {}
    for value, rows, people in furthest:
        counts[value] = counts.get(value, 0) + np.array([rows, people])
    values = np.array(sorted(counts, key=lambda value: (-abs(value - mean), value)))
    for k in range(min(_MOST_PEOPLE, len(values) - 1), 0, -1):
        held, holders = np.array([counts[value] for value in values[:k]]).T
        n, first, second = sums - [held @ (values[:k] - mean) ** power for power in range(3)]
        if holders.sum() > _MOST_PEOPLE or n < _LEAST_ROWS:
            continue
        centre, spread = mean + first / n, np.sqrt(max(second / n - (first / n) ** 2, 0))
        nearest = np.abs(values[:k] - centre).min()
        if nearest > max(_FAR * spread, _GAP * abs(values[k] - centre)):
            reach = nearest / np.sqrt(_GAP)
            pull = _pull(cohort, covariates, j, centre, reach)
            yield Outliers(covariates.nodes[j], values[:k].tolist(), centre, reach, pull > _STRONG_PULL)
            return


def _pull(cohort: Cohort, covariates: Covariates, j: int, centre: float, reach: float) -> float:
    """How many standard errors the other rows would move the covariate's slope, were they alone."""

    def sums(part: Partition) -> Array:
        x = covariates.column(part, j, slice(None)) - centre
        residuals, variances = channels(covariates.fitted, part)
        outside = np.abs(x) > reach
        return np.array([residuals @ (x * outside), variances @ (x * ~outside) ** 2])

    score, information = cohort.total(sums)
    return float((np.abs(score) / np.sqrt(np.maximum(information, 1e-300))).max())
