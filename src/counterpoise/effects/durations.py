"""Risk sets for one row per person with a duration and an event: the Cox model's sums and scores."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.effects.stacked import Equation
from counterpoise.engine.information import ALIASED_BELOW
from counterpoise.engine.newton import maximise
from counterpoise.engine.problem import Problem, Sums
from counterpoise.engine.solution import RowScores, Solution
from counterpoise.errors import DataError, FitError, count
from counterpoise.formula.expression import Node
from counterpoise.formula.sample import Sample
from counterpoise.result import Array


class Clock(NamedTuple):
    """The distinct times of events, and the longest follow-up."""

    sample: Sample
    duration: Node
    times: Array
    end: float

    def reached(self, part: Partition) -> Array:
        """For each row, how many of the event times it was at risk for."""
        durations = partial(self.sample.numbers, self.duration)
        return part.remember(
            self.sample, self.duration, lambda: np.searchsorted(self.times, durations(part), side="right")
        )

    def at(self, part: Partition, values: Array) -> Array:
        """Sums of each row of `values`, by the last event time that each person was at risk for."""
        return np.array([np.bincount(self.reached(part), row, len(self.times) + 1)[1:] for row in values])


def from_then_on(sums: Array) -> Array:
    """Risk-set totals from sums by time of exit."""
    return np.cumsum(sums[..., ::-1], axis=-1)[..., ::-1]


def so_far(steps: Array) -> Array:
    """Running totals, starting with 0 before the first event time."""
    return np.cumulative_sum(steps, axis=-1, include_initial=True)


def make_clock(cohort: Cohort, sample: Sample, duration: Node, event: Callable[[Partition], Array]) -> Clock:
    """Find the event times."""
    n, example = cohort.find(lambda part: sample.uses(part) & (sample.scope(part).number(duration) < 0))
    if n:
        raise DataError(
            f"`{duration.text}` is negative on {count(n, 'row')}, for example {example}. Correct those cells."
        )
    found = list(
        cohort.map(
            lambda part: (
                np.unique((d := sample.numbers(duration, part))[event(part) == 1]),
                d.max(initial=0),
            )
        )
    )
    times = np.unique(np.concatenate([own for own, _ in found]))
    if not len(times):
        raise DataError("Nobody with a positive weight has the event. Check the event column.")
    return Clock(sample, duration, times, float(max(end for _, end in found)))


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
        exposure = weights * problem.family.mean(matrix.combine(slopes))
        return clock.at(part, np.vstack([weights * event, matrix.full() * exposure]))

    totals = cohort.total(sums)
    at_risk = from_then_on(totals[1:])
    exposure = np.maximum(at_risk[0], 1e-300)  # the first predictor is the intercept
    return RiskSets(clock, totals[0], exposure, at_risk / exposure)


def read_durations(cohort: Cohort, solution: Solution, duration: Node) -> RiskSets:
    """The risk sets of a fitted Cox model."""
    problem = solution.problem
    return _risk_sets(
        cohort,
        problem,
        make_clock(cohort, problem.design.sample, duration, problem.response),
        solution.parameters,
    )


def solve_cox(cohort: Cohort, problem: Problem, duration: Node, near: Solution | None) -> Solution:
    """Maximise the partial likelihood: the Poisson likelihood with the baseline hazard profiled out."""
    clock = make_clock(cohort, problem.design.sample, duration, problem.response)

    def profile(parameters: Array, informative: bool) -> Sums:
        sets = _risk_sets(cohort, problem, clock, parameters)
        cumulative, slopes = np.maximum(so_far(sets.hazard), 1e-300), problem.space.expand(parameters)
        value, score, information = cohort.total(
            lambda part: problem.sums(
                slopes, True, part, offset=np.log(cumulative[clock.reached(part)])[None]
            )
        )
        assert information is not None
        # Events add the log of the hazard's step, not of its running total.
        value += float(sets.events @ np.log(np.maximum(sets.hazard, 1e-300) / cumulative[1:]))
        within = information.local[0] - (sets.means * sets.events) @ sets.means.T
        varies = np.diag(within) > 100 * ALIASED_BELOW * np.diag(information.local[0])
        return Sums(
            value, score * varies, information._replace(local=(within * np.outer(varies, varies))[None])
        )

    optimum = maximise(profile, near.parameters if near else np.zeros(problem.space.size), most=18)
    if not optimum.converged:
        raise FitError(
            "The Cox model has no finite fit: some group has no events, or has them all first. Use fewer "
            "terms."
        )
    return Solution(problem, optimum.parameters, optimum.value, optimum.inverse, optimum.inverse)


def cox_equation(sets: RiskSets, solution: Solution, grid: Array | None = None) -> Equation:
    """The weighted score residuals; with `grid`, also the cumulative hazard's at those event times."""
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
