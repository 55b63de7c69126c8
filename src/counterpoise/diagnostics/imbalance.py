"""Standardised differences and correlations from moments, with their sampling noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, SupportsInt

import numpy as np
from scipy.special import ndtri

from counterpoise.diagnostics.moments import BASE, WEIGHT, WEIGHT_SQUARED, Moments
from counterpoise.result import Array

LARGE = 0.1
FALSE_ALARM = 0.01  # over all looks in one table
Denominator = Literal["pooled", "treated", "control", "all", "weighted", "hedges"]


class Imbalance(NamedTuple):
    """Arrays with axes (group, comparison, term). `noise` is the standard error of `after`."""

    before: Array
    after: Array
    noise: Array

    def flagged(self, large: float = LARGE) -> Array:
        """What is large, and also beyond what this many looks would give by chance."""
        size = np.nan_to_num(np.abs(self.after))
        return np.asarray(
            (size > large) & (size > critical_value(np.isfinite(self.after).sum()) * self.noise)
        )

    def over_groups(self) -> Imbalance:
        """The precision-weighted mean over the groups."""
        known = np.isfinite(self.after) & (self.noise > 0)
        with np.errstate(all="ignore"):
            precision = np.where(known, self.noise**-2, 0)
            total = precision.sum(axis=0, keepdims=True)
            before, after = (
                (np.nan_to_num(v) * precision).sum(axis=0, keepdims=True) / total for v in self[:2]
            )
            return Imbalance(before, after, total**-0.5)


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
    return Imbalance(before, after, np.sqrt(noise[:, first] + noise[:, second]) / scale)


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
    return Imbalance(correlation(BASE), correlation(WEIGHT), np.maximum(noise, everyone.ess(WEIGHT) ** -0.5))
