"""The weighted mean outcome in each arm and subgroup (the Hájek estimator)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.inference.estimator import Draw, Equations, Linear, Solved, on_rows
from counterpoise.inference.leverage import Shares
from counterpoise.protocol.ledger import Ledger
from counterpoise.protocol.outcomes import Outcome
from counterpoise.result import Array


@dataclass(frozen=True, eq=False)
class ArmCells:
    """Subgroups crossed with the arms of one decision; the arm varies fastest."""

    ledger: Ledger
    n_arms: int
    n_groups: int = 1
    subgroups: RowValues | None = None

    @property
    def size(self) -> int:
        return self.n_groups * self.n_arms

    def groups(self, part: Partition) -> Array:
        """Each row's subgroup."""
        return np.zeros(len(part), dtype=int) if self.subgroups is None else self.subgroups(part)

    def index(self, part: Partition) -> Array:
        """Each row's cell."""
        return np.asarray(self.groups(part) * self.n_arms + self.ledger.arms(part))

    def flags(self, part: Partition) -> Array:
        """Whether each row (columns) is in each cell."""
        return np.asarray(self.index(part) == np.arange(self.size)[:, None])

    def shares(self, weights: RowValues, sizes: Array) -> Shares:
        """Each person's share of each cell, given the cells' total weights."""

        def of(part: Partition) -> Array:
            share = part.sum_by_person(part.rows, weights(part)) / np.maximum(sizes, 1e-300)[:, None]
            return np.asarray(self.flags(part)[:, part.first_rows] * share)

        return Shares(of)


@dataclass(frozen=True, eq=False)
class Means:
    """Each cell's mean solves the sum of w (y - mean) = 0."""

    outcome: Outcome
    cells: ArmCells

    def _values(self, part: Partition) -> Array:
        return part.spread(self.outcome.sample.rows(part), self.outcome.values(part))

    def solve(self, draw: Draw) -> Solved:
        weighing, sample = draw.weighing, self.outcome.sample

        def sums(part: Partition) -> Array:
            w = weighing.values(part) * sample.uses(part)
            return np.asarray(np.array([w * self._values(part), w]) @ self.cells.flags(part).T)

        totals, sizes = draw.cohort.total(sums)
        with np.errstate(invalid="ignore"):
            means = totals / sizes

        def scores(part: Partition) -> Array:
            deviations = (self._values(part) - means[:, None]) / sizes[:, None]
            return np.where(self.cells.flags(part), deviations * weighing.values(part), 0)

        def linearise() -> Linear:
            shares = self.cells.shares(lambda part: weighing.values(part) * sample.uses(part), sizes)
            return Linear(Equations(partial(on_rows, sample, scores), len(means), weighing, shares))

        return Solved(means, linearise)
