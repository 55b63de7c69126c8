"""How far a unit pulls a fit towards itself, and so hides its own influence.

Leaving unit i out changes the solution of some equations by about (B - Bᵢ)⁻¹ Uᵢ, where Uᵢ is its sum in them
and Bᵢ its part of their slope B. The plain sandwich has B⁻¹ Uᵢ. The two differ by a geometric series in Bᵢ
B⁻¹, which is summed here from its first term and its ratio.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.covariance import slope_covariances
from counterpoise.engine.information import Inverse
from counterpoise.engine.problem import RowValues
from counterpoise.engine.solution import RowScores, Solution
from counterpoise.inference.folding import Parts, add_scores, folded, owners
from counterpoise.result import Array

_IN_CACHE = 16_000  # units
_MOST = 0.9  # a unit that alone determines an estimate has a leverage of 1, and leaving it out gives nothing
_EXACT_UP_TO = 2e8  # operations; beyond that, every row of a weight model is given the average leverage
_MANY_PEOPLE, _NEGLIGIBLE = 10_000, 5e-3  # and parameters for each of them


@dataclass(frozen=True, eq=False)
class Shares:
    """For equations that are each a weighted mean: each person's (columns) share of each one's weight."""

    of: RowValues

    def own(self, parts: Parts, sums: Array) -> Array:
        """Bᵢ B⁻¹ times the sums of each person's unit."""
        return np.asarray(folded(parts(), self.of) * sums)

    def left_out(self, sums: Array, own: Array) -> tuple[Array, Array]:
        """Units' sums changed in place to how they look from outside; and how influential each is."""
        with np.errstate(all="ignore"):
            for row, part in zip(sums, own, strict=True):
                row /= 1 - np.fmin(np.fmax(part / row, 0), _MOST)
        return sums, np.einsum("ij,ij->j", sums, sums)


@dataclass(frozen=True, eq=False)
class RowShares(Shares):
    """The same, where each row has a share in only a few of many means."""

    of: Any  # a partition's shares, in the form of its scores

    def own(self, parts: Parts, sums: Array) -> Array:
        shares = np.zeros_like(sums)
        for part in parts():
            for scores in self.of(part):
                add_scores(shares, part, scores)
        return np.asarray(shares * sums)


@dataclass(frozen=True, eq=False)
class Curvature:
    """For a regression, whose equations come first: each row's predictors and its weighted curvature."""

    inverse: Inverse
    rows: Callable[[Partition], Iterator[tuple[RowScores, Array]]]

    def own(self, parts: Parts, sums: Array) -> Array:
        """Bᵢ B⁻¹ times the sums of each person's unit."""
        steps, totals = self.inverse.solve(sums[: len(self.inverse.kept)].T).T, np.zeros_like(sums)
        for part in parts():
            for predictors, curvature in self.rows(part):
                own = steps[predictors._replace(people=owners(part, predictors)).place]
                moves = np.einsum("ij,ij->j", predictors.values, own) * curvature
                add_scores(totals, part, predictors._replace(values=predictors.values * moves))
        return totals

    def left_out(self, sums: Array, own: Array) -> tuple[Array, Array]:
        """Units' sums, changed in place to how they look from outside; and Cook's distance of each."""
        sizes = np.empty(sums.shape[1])
        for start in range(0, len(sizes), _IN_CACHE):
            units = slice(start, start + _IN_CACHE)
            first, second = (
                self.inverse.whiten(values[: len(self.inverse.kept), units].T).T for values in (sums, own)
            )
            overlap = np.maximum(np.einsum("ij,ij->j", first, second), 1e-300)
            gain = 1 / (1 - np.minimum(np.einsum("ij,ij->j", second, second) / overlap, _MOST))
            first += second * gain
            sizes[units] = np.einsum("ij,ij->j", first, first)
            sums[:, units] += own[:, units] * gain
        return sums, sizes


@dataclass(frozen=True, eq=False)
class Separate:
    """For two models that share no parameter. The equations of the second start at `split`."""

    first: Leverage
    second: Leverage
    split: int

    def own(self, parts: Parts, sums: Array) -> Array:
        """Bᵢ B⁻¹ times the sums of each person's unit."""
        return np.vstack(
            [self.first.own(parts, sums[: self.split]), self.second.own(parts, sums[self.split :])]
        )

    def left_out(self, sums: Array, own: Array) -> tuple[Array, Array]:
        """Units' sums as they would be seen from outside; and how influential each unit is."""
        first = self.first.left_out(sums[: self.split], own[: self.split])
        second = self.second.left_out(sums[self.split :], own[self.split :])
        return np.vstack([first[0], second[0]]), first[1] + second[1]


Leverage = Shares | Curvature | Separate


def predictors_of(solution: Solution, part: Partition) -> Iterator[tuple[RowScores, Array]]:
    """A generalised linear model's rows, as `Curvature` takes them."""
    matrix, curvature = solution.problem.design.matrix(part), solution.derivatives(part)[1][0, 0]
    for block in matrix.blocks:
        where = matrix.rows.positions(block.rows), matrix.rows.people(block.rows)
        predictors = solution.problem.space.at_time(block.time, block.full())
        yield RowScores(block.time, *where, *predictors), curvature[block.rows]


@dataclass(frozen=True, eq=False)
class Reach:
    """How far each row of a model moves its own linear predictor, for each unit of its residual: x' H⁻¹ x."""

    solution: Solution
    covariances: Mapping[int, Array] | None
    average: float

    def of_rows(self, part: Partition) -> Array:
        matrix = self.solution.problem.design.matrix(part)
        reach = np.full(len(matrix.rows), self.average)
        for block in matrix.blocks if self.covariances else ():
            assert self.covariances is not None
            x = block.full()
            reach[block.rows] = np.einsum("ij,ij->j", self.covariances[block.time] @ x, x)
        return reach

    def gains(self, part: Partition, curvature: Array) -> tuple[Array, Array]:
        """1 / (1 - leverage) on each row; and how far leaving the row out moves its predictor."""
        reach = self.of_rows(part)
        gain = 1 / (1 - np.minimum(reach * np.trace(curvature), _MOST))
        return gain, reach * gain


def reach_of(cohort: Cohort, solution: Solution) -> Reach | None:
    """A model's reach; None if it has so few parameters that no row can matter."""
    space, inverse = solution.problem.space, solution.inverse
    if cohort.n_people >= _MANY_PEOPLE and inverse.rank < _NEGLIGIBLE * cohort.n_people:
        return None
    level = np.zeros((len(space.active), space.k, space.k, space.q))
    level[:, range(space.k), range(space.k), 0] = 1  # parameters that add 1 to every linear predictor
    curvature = max(float(np.sum((ones := space.reduce(level)) * inverse.information.multiply(ones))), 1e-300)
    if max(cohort.n_rows * space.q**2, 10 * space.n_times * space.k * space.q * space.size) > _EXACT_UP_TO:
        return Reach(solution, None, inverse.rank / curvature)
    covariances = {
        time: np.einsum("aiaj->ij", own.reshape(space.k, space.q, space.k, space.q)) / space.k
        for time, own in slope_covariances(space, inverse).items()
    }
    return Reach(solution, covariances, 0.0)
