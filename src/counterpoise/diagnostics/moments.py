"""Weighted moments of covariates, and of all their products, by group and arm."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.diagnostics.covariates import Covariates
from counterpoise.models.variables import Variable
from counterpoise.result import Array

BASE, WEIGHT, BASE_SQUARED, WEIGHT_SQUARED = range(4)


class Moments(NamedTuple):
    """Sums of 1, z and z², by kind of weight, group, arm and term. z is measured from `origin`.

    The sums of 1 are the same for every term, and are kept once, unless a covariate has gaps.
    """

    size: Array
    first: Array
    second: Array
    origin: Array
    binary: Array

    def mean(self, kind: int) -> Array:
        """The mean, from the origin."""
        return np.asarray(self.first[kind] / self.size[kind])

    def variance(self, kind: int) -> Array:
        """The variance: p(1 - p) for an indicator, and otherwise corrected for the weights' concentration."""
        square = self.second[kind] / self.size[kind]
        spread = square - self.mean(kind) ** 2
        spread = np.where(spread > 1e-12 * (square + 1e-12 * self.origin**2), spread, 0 * spread)
        return np.asarray(np.where(self.binary, spread, spread / (1 - 1 / self.ess(kind))))

    def ess(self, kind: int) -> Array:
        """The effective sample size."""
        return np.asarray(self.size[kind] ** 2 / self.size[kind + 2])

    def noise(self) -> Array:
        """The sampling variance of the weighted mean."""
        mean, (size, first, second) = self.mean(WEIGHT), (sums[WEIGHT_SQUARED] for sums in self[:3])
        return np.asarray((second - 2 * mean * first + mean**2 * size) / self.size[WEIGHT] ** 2)

    def arms(self, chosen: slice) -> Moments:
        """Some arms, pooled."""
        size, first, second = (sums[:, :, chosen].sum(axis=2, keepdims=True) for sums in self[:3])
        return Moments(size, first, second, self.origin, self.binary)

    @np.errstate(all="ignore")
    def over_times(self, n_levels: int, is_dose: bool) -> Moments:
        """The sums of all times together, for each subgroup.

        Sums are added before any mean is taken, since weights cannot balance the mean of one or two rows.
        Each term is measured from its mean at each time, so that a trend is not taken for imbalance.
        """
        people = self.arms(slice(0, 1) if is_dose else slice(None))
        centre = np.nan_to_num(people.mean(BASE))
        first = self.first - centre * self.size
        second = self.second - 2 * centre * self.first + centre**2 * self.size
        # Weights may grow with time. Each time counts by the effective size of its largest arm.
        counts = self.size[BASE, :, : 1 if is_dose else None].max(axis=-1)
        largest = (np.arange(len(counts)), counts.argmax(axis=1))
        scale = np.nan_to_num(self.size[WEIGHT][largest] / self.size[WEIGHT_SQUARED][largest], posinf=0)
        compared = ((counts > 0).sum(axis=1) >= (1 if is_dose else 2))[:, None]
        ones = np.ones_like(scale)
        shares = (np.array([ones, scale, ones, scale**2]) * compared)[:, :, None]

        def added(sums: Array) -> Array:
            return np.asarray((sums * shares).reshape(4, -1, n_levels, *sums.shape[2:]).sum(axis=1))

        mean = added(people.first + self.origin * people.size)[BASE] / added(people.size)[BASE]
        return Moments(added(self.size), added(first), added(second), np.nan_to_num(mean), self.binary)


@dataclass(frozen=True, eq=False)
class Cells:
    """How rows are divided: by time, then by any subgroup, and then by arm.

    A dose has no arms. It gets two channels in their place: all rows, and all rows times the dose.
    """

    covariates: Covariates
    weights: Callable[[Partition], Array]
    by: Variable | None = None

    @property
    def n_levels(self) -> int:
        return len(self.by.levels.names) if self.by and self.by.levels else 1

    @property
    def n_arms(self) -> int:
        return len(self.covariates.fitted.response.arms) or 2

    def of_rows(self, part: Partition) -> Array:
        """Each row's subgroup and arm, as one code."""
        fitted = self.covariates.fitted
        arm: Array = fitted.observed(part).astype(int) * bool(fitted.response.arms)
        return arm + self.n_arms * self.by.codes(self.covariates.sample, part) if self.by else arm


def moments(cohort: Cohort, cells: Cells, products: bool, center: bool = True) -> Moments:
    """Moments of the columns and, from Gram matrices alone, of their squares and products."""
    covariates, n_cells = cells.covariates, cells.n_levels * cells.n_arms
    fitted, crossed, (left, right) = covariates.fitted, covariates.crossed, covariates.pairs
    sizes, totals = covariates.totals(cohort)
    origin = totals / np.maximum(sizes, 1e-300)[:, None]
    shift = (origin * (covariates.binary | (not center)))[:, crossed]  # back from the mean to zero
    n_columns, is_dose = len(covariates.columns), not fitted.response.arms
    width = 1 + n_columns + products * len(left)
    gaps = [j for j, node in enumerate(covariates.nodes) if node in covariates.gaps]

    def sums(part: Partition) -> Array:
        found = np.zeros((3 if gaps else 2, 4, covariates.n_groups, n_cells, width))
        codes, base, weights = cells.of_rows(part), fitted.sampling(part), cells.weights(part)
        for group, rows, z in covariates.blocks(part):
            z -= origin[group, :, None]
            flags = (codes[rows] == np.arange(n_cells)[:, None]).astype(float)
            if is_dose:  # the dose is the first column
                flags[1::2] = flags[::2] * z[0]
            kinds = np.array([base[rows], weights[rows]])[:, None] * flags
            kinds = np.concatenate([kinds, kinds**2])
            own, stacked = found[:, :, group], kinds.reshape(4 * n_cells, -1)
            for j in gaps:
                present = covariates.present(part, covariates.nodes[j])[rows]
                z[j] *= present
                own[2, :, :, 1 + j] += kinds @ ~present
            own[0, :, :, 0] += kinds.sum(axis=2)
            own[0, :, :, 1 : 1 + n_columns] += (stacked @ z.T).reshape(4, n_cells, -1)
            own[1, :, :, 1 : 1 + n_columns] += (stacked @ (z * z).T).reshape(4, n_cells, -1)
            for cell in np.flatnonzero(flags.any(axis=1)) if products else ():
                inside = np.flatnonzero(flags[cell])
                factors = (z if len(crossed) == len(z) else z[crossed]).take(inside, axis=1)
                factors += shift[group, :, None]
                counts = kinds[:, cell].take(inside, axis=1)
                is_plain = bool((counts[BASE] == 1).all())
                for power, columns in enumerate((factors, factors * factors)):
                    for kind in (BASE, WEIGHT, WEIGHT_SQUARED):
                        scaled = columns if is_plain and kind == BASE else columns * counts[kind]
                        gram = scaled @ columns.T
                        own[power, kind, cell, 1 + n_columns :] += gram[left, right]
        return found

    first, second, *absent = cohort.total(sums).reshape(3 if gaps else 2, 4, -1, cells.n_arms, width)
    origins = np.repeat(np.pad(origin, ((0, 0), (0, width - 1 - n_columns))), cells.n_levels, axis=0)[:, None]
    both = covariates.binary[crossed][left] & covariates.binary[crossed][right]
    return Moments(
        first[..., :1] - absent[0][..., 1:] if gaps else first[..., :1],
        first[..., 1:],
        second[..., 1:],
        origins,
        np.append(covariates.binary, both)[: width - 1],
    )
