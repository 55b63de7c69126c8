"""Each person's influence on a weighted estimating equation, through their rows and through the weights.

With U their own score, s their score in a weight model with information H, and D the derivative of the
summed equation in that model's parameters, the influence is U + D H⁻¹ s. A factor multiplies the weight
of its own row and all later ones, so D sums, over rows, the person's scores from that row on times the
gradient of the row's log factor.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.solution import RowScores
from counterpoise.formula.matrix import Block
from counterpoise.models.spreads import slopes_of_log_variances
from counterpoise.result import Array
from counterpoise.weighting.recipes import Dependence

Equation = Callable[[Partition], Iterator[RowScores]]  # weighted scores, from the last time to the first


class Influence(NamedTuple):
    """Each person's (columns) influence on some quantities (rows), and what smoothing costs in variance."""

    of: Callable[[Partition], Array]
    smoothing: Array
    inflation: float

    def through(self, directions: Array, direct: Callable[[Partition], Array | float]) -> Influence:
        """The influence on linear combinations of the quantities, with each person's direct part added."""
        own = self.of
        return self._replace(
            of=lambda part: directions @ own(part) + direct(part),
            smoothing=directions @ self.smoothing @ directions.T,
        )


def stacked_influence(
    cohort: Cohort, dependences: list[Dependence], equation: Equation, size: int
) -> Influence:
    """The influence function of `size` equations. Without dependences, the weights count as known."""
    corrections, smoothing, inflation = [], np.zeros((size, size)), 1.0
    derivatives = cohort.total(partial(_derivatives, dependences, equation, size)) if dependences else ()
    for dependence, (derivative, in_spread) in zip(dependences, derivatives, strict=True):
        solution = dependence.factor.fitted.solution
        assert solution is not None
        if spreads := dependence.factor.fitted.spreads:
            derivative = derivative + in_spread @ slopes_of_log_variances(cohort, solution, spreads)
        directions = solution.inverse.solve(derivative)
        corrections.append((dependence, directions, in_spread))
        if penalised := dependence.factor.fitted.smoothing:
            # A penalty steadies the slopes by biasing them. Read as a prior, it says how large that bias is.
            smoothing += directions @ penalised.penalty @ directions.T
            # Smoothing is used where people are few. D then fits their scores partly by chance, as a
            # regression does, and takes too much off the variance.
            inflation += penalised.total_degrees / cohort.n_people
    return Influence(partial(_influence, corrections, equation, size), smoothing, inflation)


def _derivatives(
    dependences: list[Dependence], equation: Equation, size: int, part: Partition
) -> tuple[tuple[Array, Array], ...]:
    """For each model, the equations' derivative in its parameters, and in a dose's log variance."""
    tails = {d.truncations: np.zeros((size, part.n_people)) for d in dependences}
    moving = {key: ~np.any([t.clipped(part) for t in key], axis=0) if key else None for key in tails}
    models = [_Accumulator(dependence, size, part) for dependence in dependences]
    by_time = itertools.groupby(equation(part), key=lambda scores: scores.time)
    next_time, group = next(by_time, (-1, iter(())))
    for time in reversed(range(len(part.times))):
        for model in models:
            if model.dependence.delayed:
                model.add(time, tails[model.dependence.truncations])
        if time == next_time:
            for scores in group:
                for key, tail in tails.items():
                    scores.add_to(tail, moving[key])
            next_time, group = next(by_time, (-1, iter(())))
        for model in models:
            if not model.dependence.delayed:
                model.add(time, tails[model.dependence.truncations])
    return tuple((model.space.reduce(model.in_slopes), model.in_spread) for model in models)


class _Accumulator:
    """One model's share of the derivative, on one partition."""

    def __init__(self, dependence: Dependence, size: int, part: Partition) -> None:
        factor = dependence.factor
        self.dependence, self.space = dependence, factor.fitted.problem.space
        self.matrix, self.slope, self.spread = (
            factor.fitted.design.matrix(part),
            factor.slope(part),
            factor.spread_terms(part),
        )
        self.in_slopes, self.in_spread = (
            np.zeros((len(part.times), size, self.space.k, self.space.q)),
            np.zeros((size, len(factor.fitted.spreads.sizes) if factor.fitted.spreads else 0)),
        )
        self.blocks: dict[int, list[Block]] = {}
        for block in self.matrix.blocks:
            self.blocks.setdefault(block.time, []).append(block)

    def add(self, time: int, tails: Array) -> None:
        for block in self.blocks.get(time, ()):
            own = tails[:, self.matrix.rows.people(block.rows)]
            for k, slope in enumerate(self.slope[:, block.rows]):
                self.in_slopes[time, :, k] += block.project(own, slope)
            if self.spread:
                groups, slope = self.spread.groups[block.rows], self.spread.slope[block.rows]
                for group in np.unique(groups):
                    self.in_spread[:, group] += own @ (slope * (groups == group))


def _influence(
    corrections: list[tuple[Dependence, Array, Array]], equation: Equation, size: int, part: Partition
) -> Array:
    totals = np.zeros((size, part.n_people))
    for scores in equation(part):
        scores.add_to(totals)
    for dependence, directions, in_spread in corrections:
        solution = dependence.factor.fitted.solution
        assert solution is not None
        matrix, slopes = solution.problem.design.matrix(part), solution.problem.space.expand(directions)
        residuals, spread = solution.residuals(part), dependence.factor.spread_terms(part)
        for block in matrix.blocks:
            people = matrix.rows.people(block.rows)
            for k, residual in enumerate(residuals[:, block.rows]):
                totals[:, people] += block.combine(slopes[block.time, :, k], residual)
            if spread:
                totals[:, people] += in_spread[:, spread.groups[block.rows]] * spread.influence[block.rows]
    return totals
