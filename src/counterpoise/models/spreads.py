"""The residual variance of a dose: one for each time, and apart on people's first rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition, Rows
from counterpoise.engine.solution import Solution
from counterpoise.errors import FitError
from counterpoise.result import Array

_LEAST_ROWS = 30  # a time with fewer shares its variance with the next


class Spreads(NamedTuple):
    """Groups of rows that share a variance, with each group's total weight and sum of squares."""

    groups: Array  # by whether a row is a first, and by time
    sizes: Array
    squares: Array
    correction: float  # n / (n - p), for the whole model

    @property
    def variances(self) -> Array:
        return np.asarray(self.squares / self.sizes * self.correction)

    @property
    def pooled(self) -> float:
        """The one variance of all rows together."""
        return float(self.squares.sum() / self.sizes.sum() * self.correction)

    def of_rows(self, part: Partition, rows: Rows) -> Array:
        """Each row's group."""
        return np.asarray(self.groups.ravel()[_cells(part, rows)])


def _cells(part: Partition, rows: Rows) -> Array:
    return np.asarray(part.is_first()[rows.index] * len(part.times) + rows.time)


def find_spreads(cohort: Cohort, solution: Solution) -> Spreads:
    """Group the rows of a linear model, and add up their squared residuals."""
    problem = solution.problem

    def sums(part: Partition) -> tuple[Array, float, int]:
        rows, (dose, weights) = problem.design.sample.rows(part), problem.data(part)
        weights = np.ones(len(dose)) if weights is None else weights
        cells, squares = _cells(part, rows), weights * (dose - solution.eta(part)[0]) ** 2
        totals = [np.bincount(cells, own, 2 * len(part.times)) for own in (None, weights, squares)]
        return np.array(totals), weights @ dose**2, int(np.count_nonzero(np.bincount(rows.person)))

    (counts, sizes, squares), scale, people = cohort.total(sums)
    n = counts.sum()
    groups = _grouped(counts.reshape(2, -1) * (n > people))  # one decision has one variance
    sizes, squares = (np.bincount(groups.ravel(), own) for own in (sizes, squares))
    if n <= solution.inverse.rank or (squares <= 1e-24 * scale).any():
        response = problem.design.formula.response
        assert response is not None
        raise FitError(
            f"The model fits `{response.text}` exactly at some time, so no dose is left to chance there. "
            "Drop predictors, or leave that time out with at_risk=."
        )
    return Spreads(groups, sizes, squares, n / (n - solution.inverse.rank))


def slopes_of_log_variances(cohort: Cohort, solution: Solution, spreads: Spreads) -> Array:
    """How each group's log variance moves with the model's parameters. Only their total is at its least."""
    space = solution.problem.space

    def sums(part: Partition) -> Array:
        matrix, found = solution.problem.design.matrix(part), np.zeros((len(spreads.sizes), space.size))
        groups, residuals = spreads.of_rows(part, matrix.rows), solution.residuals(part)[0]
        for block in matrix.blocks:
            for group in np.unique(groups[block.rows]):
                touched, values = space.at_time(
                    block.time, block.project(residuals[block.rows] * (groups[block.rows] == group))
                )
                found[group, touched] += values
        return found

    return np.asarray(-2 * cohort.total(sums) / spreads.squares[:, None])


def _grouped(counts: Array) -> Array:
    """Join neighbouring times until each group is large enough. What is left over joins the last."""
    groups, n_groups = np.zeros(counts.shape, dtype=int), 0
    for own, sizes in zip(groups, counts, strict=True):
        held = 0
        for time, size in enumerate(sizes):
            own[time], held = n_groups, held + size
            if held >= _LEAST_ROWS:
                n_groups, held = n_groups + 1, 0
        np.minimum(own, max(n_groups - 1, 0), out=own)
    return groups
