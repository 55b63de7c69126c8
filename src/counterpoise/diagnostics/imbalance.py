"""Standardised differences and correlations from moments, with their sampling noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, SupportsInt

import numpy as np
from scipy.special import ndtri, stdtr

from counterpoise.diagnostics.moments import BASE, WEIGHT, WEIGHT_SQUARED, Moments
from counterpoise.result import Array

LARGE = 0.1
FALSE_ALARM = 0.01  # over all looks in one table
Denominator = Literal["pooled", "treated", "control", "all", "weighted", "hedges"]


class Imbalance(NamedTuple):
    """Arrays with axes (group, comparison, term).

    `noise` is the standard error of `after`, and `rows` is the effective size of the smaller arm.
    """

    before: Array
    after: Array
    noise: Array
    rows: Array

    @property
    def size(self) -> Array:
        """The absolute imbalance; 0 where there is nothing to compare."""
        return np.asarray(np.nan_to_num(np.abs(self.after)))

    @property
    def z(self) -> Array:
        """The absolute imbalance in standard errors."""
        return np.asarray(np.divide(self.size, self.noise, np.zeros(self.after.shape), where=self.noise > 0))

    def of(self, terms: Sequence[int] | Array) -> Imbalance:
        """Some of the terms."""
        return Imbalance(*(values[..., terms] for values in self))

    def beyond(self, chance: float, large: float) -> Array:
        """What is large, and has less than this chance of arising from noise."""
        z = self.z
        found = (self.size > large) & (z > critical_value(1, chance)) & (self.rows > 1)
        # The mean of a few rows is far from normal, so it is held to Student's t.
        found[found] = 2 * stdtr(self.rows[found] - 1, -z[found]) < chance
        return np.asarray(found)

    def flagged(self, requested: Array, large: float = LARGE, alarm: float = FALSE_ALARM) -> Array:
        """What is large, and also beyond what this many looks would give by chance.

        A term that was asked for is not held to a higher bar because unrequested products are shown too.
        """
        looks = np.isfinite(self.after).sum(axis=(0, 1))
        found = np.zeros(self.after.shape, dtype=bool)
        for family, n in ((requested, looks[requested].sum()), (~requested, looks.sum())):
            found[..., family] = self.of(family).beyond(alarm / max(n, 1), large)
        return found


def critical_value(looks: SupportsInt, alarm: float = FALSE_ALARM) -> float:
    """The z value that any of this many looks passes with the given chance."""
    return float(-ndtri(alarm / (2 * max(int(looks), 1))))


def arm_pairs(n_arms: int) -> list[tuple[int, int]]:
    """Each arm with each earlier one."""
    return [(b, a) for a in range(n_arms) for b in range(a + 1, n_arms)]


def default_denominator(estimand: str) -> str:
    """Whose standard deviation suits an estimand."""
    return {"ATE": "pooled", "ATT": "treated", "ATC": "control"}.get(estimand, "weighted")


@np.errstate(all="ignore")
def differences(
    found: Moments, pairs: Sequence[tuple[int, int]], denominator: str, focal: int, raw: bool = False
) -> Imbalance:
    """Standardised differences in means between arms. With `raw`, an indicator's is not standardised."""
    variances, everyone, n = found.variance(BASE), found.arms(slice(None)), found.ess(BASE)
    df = n.sum(axis=1, keepdims=True) - n.shape[1]
    variance = {
        "pooled": variances.mean(axis=1, keepdims=True),
        "treated": variances[:, [focal]],
        "control": variances[:, :1],
        "all": everyone.variance(BASE),
        "weighted": everyone.variance(WEIGHT),
        "hedges": ((n - 1) * variances).sum(axis=1, keepdims=True) / df / (1 - 3 / (4 * df - 1)) ** 2,
    }[denominator]
    # An arm without spread must not hide a difference.
    variance = np.where(variance > 0, variance, everyone.variance(BASE))
    scale = np.where(found.binary & raw, 1, np.where(variance > 0, np.sqrt(variance), np.nan))
    first, second = map(list, zip(*pairs, strict=True))
    before, after = (
        (found.mean(kind)[:, first] - found.mean(kind)[:, second]) / scale for kind in (BASE, WEIGHT)
    )
    # An arm's own spread is unreliable when it is small, so the noise is never taken as less than is usual.
    noise = np.maximum(
        found.noise(), np.fmax(everyone.variance(BASE), everyone.variance(WEIGHT)) / found.ess(WEIGHT)
    )
    rows = np.minimum(found.ess(WEIGHT)[:, first], found.ess(WEIGHT)[:, second])
    return Imbalance(
        before, after, np.sqrt(noise[:, first] + noise[:, second]) / scale, np.broadcast_to(rows, after.shape)
    )


@np.errstate(all="ignore")
def correlations(found: Moments) -> Imbalance:
    """Weighted covariances with the dose (the first term), over unweighted standard deviations."""
    everyone = found.arms(slice(0, 1))
    plain = everyone._replace(binary=np.zeros_like(found.binary)).variance(BASE)
    scale = np.sqrt(everyone.variance(BASE) * plain[..., :1])
    scale = np.where(scale > 0, scale, np.nan)

    def correlation(kind: int) -> Array:
        means = everyone.mean(kind)
        covariance = found.first[kind][:, 1:] / everyone.size[kind] - means * means[..., :1]
        return np.asarray(covariance / (1 - 1 / everyone.ess(kind)) / scale)

    mean, (size, first, second) = everyone.mean(WEIGHT), (sums[WEIGHT_SQUARED][:, 1:] for sums in found[:3])
    noise = np.sqrt(np.maximum(second - 2 * mean * first + mean**2 * size, 0)) / everyone.size[WEIGHT] / scale
    rows = np.broadcast_to(everyone.ess(WEIGHT), noise.shape)
    return Imbalance(correlation(BASE), correlation(WEIGHT), np.maximum(noise, rows**-0.5), rows)
