"""A solved problem: fitted values, each person's score, and the coefficients to report."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from counterpoise.data.partition import Partition
from counterpoise.engine.information import Inverse, exact_product
from counterpoise.engine.problem import Problem
from counterpoise.formula.matrix import Matrix
from counterpoise.result import Array


class RowScores(NamedTuple):
    """What some rows of one time (columns) add to some estimating equations (rows)."""

    time: int
    rows: Array | slice
    people: Array | slice
    equations: Array
    values: Array

    @property
    def place(self) -> tuple[Array, Array | slice]:
        """Where the values belong in an array of equations by people."""
        return self.equations if isinstance(self.people, slice) else self.equations[:, None], self.people

    def add_to(self, totals: Array, factor: Array | None = None) -> None:
        """Add the values to their people's totals."""
        totals[self.place] += self.values if factor is None else self.values * factor[self.rows]


class Reported(NamedTuple):
    """Coefficients as contrasts of the working parameters."""

    contrasts: Any
    aliased: Array  # explained by earlier columns, and left out
    infinite: Array  # fitted to the limit

    def blank(self, values: Array) -> Array:
        """NaN in place of values that have no finite estimate."""
        return np.where(self.aliased | self.infinite, np.nan, values)


@dataclass(frozen=True, eq=False)
class Solution:
    """The maximum of a problem."""

    problem: Problem
    parameters: Array
    value: float
    inverse: Inverse  # of the information at the maximum
    aliasing: Inverse  # of an information in which no row is at a limit

    @cached_property
    def slopes(self) -> Array:
        """The slopes, by time, linear predictor and predictor."""
        return self.problem.space.expand(self.parameters)

    def eta_on(self, matrix: Matrix) -> Array:
        """The linear predictors on any rows."""
        eta, offset = matrix.combine(self.slopes), self.problem.offset(matrix)
        return eta if offset is None else eta + offset

    def eta(self, part: Partition) -> Array:
        """The linear predictors on the sample's rows."""
        return part.remember(self, "eta", lambda: self.eta_on(self.problem.design.matrix(part)))

    def residuals(self, part: Partition) -> Array:
        """Each row's weighted gradient in its linear predictors."""
        return self.derivatives(part)[0]

    def derivatives(self, part: Partition) -> tuple[Array, Array]:
        """That gradient, and each row's weighted curvature."""
        y, weights = self.problem.data(part)
        _, residual, curvature = self.problem.family.terms(self.eta(part), y)
        return (residual, curvature) if weights is None else (residual * weights, curvature * weights)

    def row_scores(self, part: Partition) -> Iterator[RowScores]:
        """The rows' gradients, from the last time to the first."""
        space, matrix, residuals = self.problem.space, self.problem.design.matrix(part), self.residuals(part)
        for block in reversed(matrix.blocks):
            by_row = (residuals[:, None, block.rows] * block.full()).reshape(space.k * space.q, -1)
            where = matrix.rows.positions(block.rows), matrix.rows.people(block.rows)
            yield RowScores(block.time, *where, *space.at_time(block.time, by_row))

    def person_scores(self, part: Partition) -> Array:
        """Each person's gradient: parameters by people."""
        totals = np.zeros((self.problem.space.size, part.n_people))
        for scores in self.row_scores(part):
            scores.add_to(totals)
        return totals

    def report(self, to_coefficients: Any = None) -> Reported:
        """The coefficients, with later columns left out where earlier ones explain them."""
        if to_coefficients is None:
            to_coefficients = self.problem.to_coefficients()
        aliased = np.diff(to_coefficients.indptr) == 0
        if not self.aliasing.kept.all():
            pivots, echelon = _echelon(exact_product(to_coefficients, self.aliasing.null.T).T)
            # Move along the null directions until the aliased coefficients are zero.
            correction = sparse.csr_array(echelon.T) @ to_coefficients[pivots]
            difference = to_coefficients - correction
            to_coefficients = difference.multiply(abs(difference) > 1e-12 * abs(correction)).tocsr()
            aliased[pivots] = True
        infinite = (
            np.zeros_like(aliased)
            if self.aliasing is self.inverse
            else ~self.inverse.estimable(to_coefficients)
        )
        return Reported(to_coefficients, aliased, infinite & ~aliased)


def _echelon(null: Array) -> tuple[Array, Array]:
    """Combine null vectors so that each ends in a 1, in a column where the others are 0."""
    null, pivots = null.copy(), []
    for row in null:
        pivots.append(int(np.flatnonzero(row)[-1]) if row.any() else -1)
        if row.any():
            row /= row[pivots[-1]]
            own = len(pivots) - 1
            others = np.setdiff1d(np.flatnonzero(null[:, pivots[-1]]), [own])
            reduced = null[others] - np.outer(null[others, pivots[-1]], row)
            null[others] = reduced * (np.abs(reduced) > 1e-7 * np.abs(null[others]))
    found = np.array(pivots) >= 0
    return np.array(pivots)[found], null[found]
