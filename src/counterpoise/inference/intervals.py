"""95% intervals and p-values that agree with each other, and that hold in small samples."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.special import chdtrc, fdtrc, logit, stdtr, stdtrit

from counterpoise.inference.estimates import STEADINESS, Estimates
from counterpoise.result import Array, estimates, estimates_table

_HALVINGS = 44
_LARGEST_QUANTILE = 1e3


def table_of(names: Sequence[str], found: Estimates, *, ratio: bool = False) -> pl.DataFrame:
    """The standard table. With `ratio`, the values are logarithms."""
    if found.small_sample is None:
        return estimates(names, found.values, found.std_errors, ratio=ratio)
    if found.trials is not None:
        proportions = _Proportions.of(found)
        return _table(
            names,
            found,
            ratio,
            proportions.limits(stdtrit(proportions.degrees, 0.975)),
            np.full(len(names), np.nan),
        )
    errors, degrees = _errors(found), found.small_sample.degrees_of_freedom()
    quantile, (below, above) = stdtrit(degrees, 0.975), errors * np.array(found.small_sample.stretches())
    with np.errstate(all="ignore"):
        p_values = 2 * stdtr(degrees, -np.abs(found.values / np.where(found.values > 0, below, above)))
    return _table(
        names, found, ratio, (found.values - quantile * below, found.values + quantile * above), p_values
    )


def comparison_of(
    names: Sequence[str], found: Estimates, pairs: Sequence[tuple[int, int]], scale: str
) -> pl.DataFrame:
    """The table of differences, ratios or odds ratios of pairs of values."""
    compared, ratio = found.compared(pairs, scale), scale != "difference"
    if found.trials is None or compared.small_sample is None:
        return table_of(names, compared, ratio=ratio)
    first, second = map(list, zip(*pairs, strict=True))
    sides = [_Proportions.of(found.take(own)) for own in (first, second)]
    limits = partial(_recovered, sides[0], sides[1], _correlations(found, first, second), scale)
    # Each side's degrees of freedom count by its share of the variance, as in Welch's test.
    parts = np.array([side.variance_on(scale) for side in sides])
    with np.errstate(all="ignore"):
        degrees = parts.sum(axis=0) ** 2 / (parts**2 / [side.degrees for side in sides]).sum(axis=0)
    degrees = np.minimum(np.nan_to_num(degrees, nan=np.inf), compared.small_sample.units - 1)
    # The p-value is that of the widest interval that leaves out no effect.
    low, high = np.zeros(len(pairs)), np.full(len(pairs), _LARGEST_QUANTILE)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        lower, upper = limits(middle)
        excludes = (lower > 0) | (upper < 0)
        low, high = np.where(excludes, middle, low), np.where(excludes, high, middle)
    return _table(names, compared, ratio, limits(stdtrit(degrees, 0.975)), 2 * stdtr(degrees, -low))


def _errors(found: Estimates) -> Array:
    """The standard errors behind the intervals, which are never less than those in the table."""
    assert found.small_sample is not None
    return np.asarray(
        np.maximum(found.std_errors, np.sqrt(np.maximum(np.diag(found.small_sample.covariance), 0)))
    )


def _table(
    names: Sequence[str], found: Estimates, ratio: bool, limits: tuple[Array, Array], p_values: Array
) -> pl.DataFrame:
    blank, scale = 0 * found.std_errors, np.exp if ratio else np.asarray
    with np.errstate(all="ignore"):
        columns = {
            "conf_low": scale(limits[0] + blank),
            "conf_high": scale(limits[1] + blank),
            "p_value": p_values + blank,
        }
        return estimates_table(names, scale(found.values), found.std_errors, **columns)


class _Proportions(NamedTuple):
    """Proportions, each as if it were of some number of equally weighted people."""

    values: Array
    sizes: Array
    degrees: Array

    @classmethod
    def of(cls, found: Estimates) -> _Proportions:
        assert found.trials is not None and found.small_sample is not None
        values, trials = np.clip(found.values, 0, 1), np.maximum(found.trials, 1)
        # Half an event of typical weight stands for those that chance kept out of the sample.
        centre = (values * trials + 0.5) / (trials + 1)
        sizes = centre * (1 - centre) / (_errors(found) ** 2 + 0.5 / (trials + 1) ** 2)
        # A score interval already allows for the variance of a binomial being uncertain.
        binomial = (1 - 2 * centre) ** 2 / (STEADINESS * sizes * centre * (1 - centre))
        excess = 1 / found.small_sample.degrees_of_freedom() - binomial
        return cls(values, sizes, 1 / np.fmax(excess, 1 / max(found.small_sample.units - 1, 1)))

    def limits(self, quantile: Array) -> tuple[Array, Array]:
        """Wilson's score interval."""
        pull = quantile**2 / self.sizes
        centre = (self.values + pull / 2) / (1 + pull)
        half = np.sqrt(pull * (self.values * (1 - self.values) + pull / 4)) / (1 + pull)
        return np.clip(centre - half, 0, self.values), np.clip(centre + half, self.values, 1)

    def variance_on(self, scale: str) -> Array:
        """The variance, on the scale of a comparison."""
        centre = np.mean(self.limits(np.ones(1)), axis=0)
        slope = {"difference": 1, "ratio": centre, "odds_ratio": centre * (1 - centre)}[scale]
        return np.asarray(centre * (1 - centre) / self.sizes / slope**2)


def _correlations(found: Estimates, first: list[int], second: list[int]) -> Array:
    assert found.small_sample is not None
    covariance, errors = found.small_sample.covariance, _errors(found)
    with np.errstate(all="ignore"):
        return np.asarray(
            np.clip(np.nan_to_num(covariance[first, second] / (errors[first] * errors[second])), -1, 1)
        )


@np.errstate(all="ignore")
def _recovered(
    first: _Proportions, second: _Proportions, correlation: Array, scale: str, quantile: Array
) -> tuple[Array, Array]:
    """The limits of a comparison, from those of its two sides (Newcombe's method, with their correlation)."""
    link = {"difference": np.asarray, "ratio": np.log, "odds_ratio": logit}[scale]
    a, a_low, a_high = map(link, (first.values, *first.limits(quantile)))
    b, b_low, b_high = map(link, (second.values, *second.limits(quantile)))

    def joint(one: Array, other: Array) -> Array:
        return np.asarray(np.sqrt(np.maximum(one**2 + other**2 - 2 * correlation * one * other, 0)))

    return a - b - joint(a - a_low, b_high - b), a - b + joint(a_high - a, b - b_low)


def wald_test(found: Estimates) -> dict[str, Any]:
    """Wald's test that all the values with an estimate are 0, corrected as their intervals are."""
    found = found.take(np.flatnonzero(np.isfinite(found.std_errors) & (found.std_errors > 0)))
    small = found.small_sample
    if not len(found.values):
        return {"statistic": None, "df": 0, "p_value": None}
    covariance = found.vcov if small is None else small.covariance
    scale = np.sqrt(np.diag(covariance))
    correlation, distances = covariance / np.outer(scale, scale), found.values / scale
    df = int(np.linalg.matrix_rank(correlation, 1e-9, hermitian=True))
    statistic = float(distances @ np.linalg.pinv(correlation, 1e-9, hermitian=True) @ distances)
    if small is None:
        return {"statistic": statistic, "df": df, "p_value": float(chdtrc(df, statistic))}
    degrees = min(small.degrees_of_freedom().sum(), max(small.units - df, 1))
    return {"statistic": statistic, "df": df, "p_value": float(fdtrc(df, degrees, statistic / df))}
