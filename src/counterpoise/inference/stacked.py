"""Each person's influence on a weighted estimating equation, through their rows and through the weights.

With U their own score, s their score in a weight model with information H, and D the derivative of the
summed equation in that model's parameters, the influence is U + D H⁻¹ s. A factor multiplies the weight
of its own row and all later ones, so D sums, over rows, the person's scores from that row on times the
gradient of the row's log factor.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.copies import CopyCohort, as_copies
from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.engine.solution import RowScores
from counterpoise.formula.matrix import Block
from counterpoise.inference.folding import add_scores, derivatives_on_copies, people_of
from counterpoise.inference.leverage import Reach, reach_of
from counterpoise.models.spreads import slopes_of_log_variances
from counterpoise.result import Array
from counterpoise.weighting.recipes import Dependence

Equation = Callable[[Partition], Iterator[RowScores]]  # weighted scores, from the last time to the first


class _Path(NamedTuple):
    """How one weight model passes each person's influence on to the equations."""

    dependences: list[Dependence]  # several, where copies take different factors from the one model
    directions: Array
    in_spread: Array
    reach: Reach | None


@dataclass(frozen=True, eq=False)
class Influence:
    """Each person's influence on some equations, and what smoothing costs in variance."""

    equation: Equation
    size: int
    paths: list[_Path]
    smoothing: Array
    inflation: float
    left_out: bool
    gains: RowValues | None

    def of(self, part: Partition, parts: Iterable[Partition] | None = None) -> Array:
        """Equations by people: plainly, and perhaps with each person left out of the weight models.

        `parts` are the people's copies, if they have any.
        """
        totals = np.zeros((1 + self.left_out, self.size, part.n_people))
        lifts = [lift for path in self.paths for lift in _through_model(path, part, totals)]
        for own in parts or [part]:
            rises = [_rise(dependence, lift, own) for dependence, lift in lifts]
            if self.gains is not None:
                rises.append(self.gains(own) - 1)
            rise = reduce(np.add, rises) if rises else None
            for scores in self.equation(own):
                add_scores(totals[0], own, scores)
                if rise is not None:
                    add_scores(totals[1], own, scores, rise)
        totals[1:] += totals[0]
        return totals


def stacked_influence(
    cohort: Cohort,
    dependences: list[Dependence],
    equation: Equation,
    size: int,
    *,
    left_out: bool = False,
    gains: RowValues | None = None,
) -> Influence:
    """The influence function of `size` equations. Without dependences, the weights count as known."""
    paths, smoothing, inflation = [], np.zeros((size, size)), 1.0
    models, task = [[own] for own in dependences], partial(_derivatives, dependences, equation, size)
    if isinstance(cohort, CopyCohort):
        fits = dict.fromkeys(own.factor.fitted for own in dependences)
        models = [[own for own in dependences if own.factor.fitted is fitted] for fitted in fits]
        task = partial(derivatives_on_copies, models, equation, size)
    derivatives, (cohort, _) = cohort.total(task) if dependences else (), people_of(cohort)
    numerators = {own.factor.fitted for own in dependences if own.factor.power > 0}
    for model, (derivative, in_spread) in zip(models, derivatives, strict=True):
        fitted = model[0].factor.fitted
        assert fitted.solution is not None
        if fitted.spreads:
            derivative = derivative + in_spread @ slopes_of_log_variances(
                cohort, fitted.solution, fitted.spreads
            )
        directions = fitted.solution.inverse.solve(derivative)
        # A numerator moves all weights of a kind alike, which changes no estimate much.
        reach = reach_of(cohort, fitted.solution) if left_out and fitted not in numerators else None
        paths.append(_Path(model, directions, in_spread, reach))
        if penalised := fitted.smoothing:
            # A penalty steadies the slopes by biasing them. Read as a prior, it says how large that bias is.
            smoothing += directions @ penalised.penalty @ directions.T
            # Smoothing is used where people are few. D then fits their scores partly by chance, as a
            # regression does, and takes too much off the variance.
            inflation += penalised.total_degrees / cohort.n_people
    return Influence(equation, size, paths, smoothing, inflation, left_out, gains if left_out else None)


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


def _through_model(path: _Path, part: Partition, totals: Array) -> list[tuple[Dependence, Array]]:
    """Add each person's influence through a model. Return how each log factor rises if it leaves them out."""
    factor = path.dependences[0].factor
    solution = factor.fitted.solution
    assert solution is not None
    matrix, slopes = solution.problem.design.matrix(part), solution.problem.space.expand(path.directions)
    (residuals, curvature), spread = solution.derivatives(part), factor.spread_terms(part)
    gain, moved = path.reach.gains(part, curvature) if path.reach else (None, None)
    for block in matrix.blocks:
        people = matrix.rows.people(block.rows)
        for k, residual in enumerate(residuals[:, block.rows]):
            own = block.combine(slopes[block.time, :, k], residual)
            totals[0][:, people] += own
            if gain is not None:
                own *= gain[block.rows] - 1
                totals[1][:, people] += own
        if spread:
            totals[0][:, people] += (
                path.in_spread[:, spread.groups[block.rows]] * spread.influence[block.rows]
            )
    if moved is None:
        return []
    return [
        (own, part.spread(matrix.rows, -(own.factor.slope(part) * residuals).sum(axis=0) * moved))
        for own in path.dependences
    ]


def _rise(dependence: Dependence, lift: Array, part: Partition) -> Array:
    """How each log weight rises, from the factors so far."""
    if dependence.applies is not None:
        lift = lift[as_copies(part).made.origin] * dependence.applies(part)
    rise = part.cum(lift)
    for truncation in dependence.truncations:
        rise[truncation.clipped(part)] = 0
    return part.lag(rise) if dependence.delayed else rise
