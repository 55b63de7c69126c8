"""The Cox model on durations, with Breslow's method for ties."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.information import ALIASED_BELOW
from counterpoise.engine.newton import maximise
from counterpoise.engine.problem import Problem, Sums
from counterpoise.engine.solution import RowScores, Solution
from counterpoise.engine.solve import solve
from counterpoise.errors import FitError
from counterpoise.estimators.durations import Clock, from_then_on, so_far
from counterpoise.estimators.regression import Regression
from counterpoise.inference.estimator import Draw, Equations
from counterpoise.inference.leverage import Curvature, predictors_of
from counterpoise.inference.stacked import Equation
from counterpoise.result import Array


class RiskSets(NamedTuple):
    """At each event time: the weighted events, the total relative hazard, and the mean predictors."""

    clock: Clock
    events: Array
    exposure: Array
    means: Array

    @property
    def hazard(self) -> Array:
        """Breslow's baseline hazard."""
        return np.asarray(self.events / self.exposure)


def _risk_sets(cohort: Cohort, problem: Problem, clock: Clock, parameters: Array) -> RiskSets:
    slopes = problem.space.expand(parameters)

    def sums(part: Partition) -> Array:
        matrix, (event, weights) = problem.design.matrix(part), problem.data(part)
        eta, offset = matrix.combine(slopes), problem.own_offset(part)
        exposure = weights * problem.family.mean(eta if offset is None else eta + offset)
        return clock.at(part, np.vstack([weights * event, matrix.full() * exposure]))

    totals = cohort.total(sums)
    at_risk = from_then_on(totals[1:])
    exposure = np.maximum(at_risk[0], 1e-300)  # the first predictor is the intercept
    return RiskSets(clock, totals[0], exposure, at_risk / exposure)


@dataclass(frozen=True, eq=False)
class CoxOnDurations(Regression):
    """The partial likelihood, which is the Poisson likelihood with the baseline hazard profiled out."""

    clock: Clock

    def risk_sets(self, draw: Draw) -> RiskSets:
        """The risk sets of one draw's fit."""
        solution = self.fit(draw)
        return _risk_sets(draw.cohort, self.weighted(solution.problem, draw), self.clock, solution.parameters)

    def make_equations(self, draw: Draw, stops: Array | None = None) -> Equations:
        """The weighted score residuals; and the cumulative hazard's, after each of `stops` event times."""
        solution, sets = self.fit(draw), self.risk_sets(draw)
        size = solution.problem.space.size + (0 if stops is None else len(stops))
        leverage = Curvature(solution.inverse, partial(_centred_predictors, sets, solution))
        return Equations(_scores(sets, solution, stops), size, draw.weighing, leverage)

    def maximise(self, cohort: Cohort, problem: Problem, near: Solution | None) -> Solution:
        start = near.parameters if near else np.zeros(problem.space.size)
        optimum = maximise(partial(self._profile, cohort, problem), start, most=18)
        aliasing = optimum.inverse
        if not optimum.converged:
            # A level without events has no hazard at all, whatever the baseline. A Poisson fit finds those.
            poisson = solve(cohort, problem)
            problem, aliasing = poisson.problem, poisson.aliasing
            optimum = maximise(partial(self._profile, cohort, problem), start, most=18)
        if not optimum.converged:
            raise FitError(
                "The Cox model has no finite fit: some group has all its events first. Use fewer terms."
            )
        return Solution(problem, optimum.parameters, optimum.value, optimum.inverse, aliasing)

    def _profile(self, cohort: Cohort, problem: Problem, parameters: Array, informative: bool) -> Sums:
        sets, clock = _risk_sets(cohort, problem, self.clock, parameters), self.clock
        cumulative, slopes = np.maximum(so_far(sets.hazard), 1e-300), problem.space.expand(parameters)

        def sums(part: Partition) -> Sums:
            baseline, limits = np.log(cumulative[clock.reached(part)])[None], problem.own_offset(part)
            return problem.sums(slopes, True, part, offset=baseline if limits is None else baseline + limits)

        value, score, information = cohort.total(sums)
        assert information is not None
        # Events add the log of the hazard's step, not of its running total.
        value += float(sets.events @ np.log(np.maximum(sets.hazard, 1e-300) / cumulative[1:]))
        within = information.local[0] - (sets.means * sets.events) @ sets.means.T
        varies = np.diag(within) > 100 * ALIASED_BELOW * np.diag(information.local[0])
        return Sums(
            value, score * varies, information._replace(local=(within * np.outer(varies, varies))[None])
        )


def _centred_predictors(
    sets: RiskSets, solution: Solution, part: Partition
) -> Iterator[tuple[RowScores, Array]]:
    """Each person's predictors less the mean of their risk sets, and their expected number of events."""
    cumulative, drift = so_far(sets.hazard), so_far(sets.means * sets.hazard)
    blocks = solution.problem.design.matrix(part).blocks
    for block, (predictors, curvature) in zip(blocks, predictors_of(solution, part), strict=True):
        reached = sets.clock.reached(part)[block.rows]
        means = drift[:, reached] / np.maximum(cumulative[reached], 1e-300)
        yield predictors._replace(values=predictors.values - means), curvature * cumulative[reached]


def _scores(sets: RiskSets, solution: Solution, grid: Array | None) -> Equation:
    cumulative, drift, noise = (
        so_far(sets.hazard),
        so_far(sets.means * sets.hazard),
        so_far(sets.hazard / sets.exposure),
    )

    def equation(part: Partition) -> Iterator[RowScores]:
        matrix, (events, weights) = solution.problem.design.matrix(part), solution.problem.data(part)
        assert weights is not None
        for block in matrix.blocks:
            x, reached, event = block.full(), sets.clock.reached(part)[block.rows], events[block.rows]
            relative = solution.problem.family.mean(solution.eta(part)[:, block.rows])
            values = event * (x - sets.means[:, reached - 1]) - relative * (
                x * cumulative[reached] - drift[:, reached]
            )
            if grid is not None:
                jumps = event / sets.exposure[reached - 1] * (reached <= grid[:, None])
                values = np.vstack([values, jumps - relative * noise[np.minimum(reached, grid[:, None])]])
            where = matrix.rows.positions(block.rows), matrix.rows.people(block.rows)
            yield RowScores(0, *where, np.arange(len(values)), values * weights[block.rows])

    return equation
