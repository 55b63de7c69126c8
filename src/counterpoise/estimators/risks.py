"""Standardised risks from a hazard model, as product limits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.engine.families import Logistic
from counterpoise.engine.solution import Solution
from counterpoise.estimators.cox import CoxOnDurations
from counterpoise.estimators.durations import so_far
from counterpoise.estimators.standardised import Predict, Prediction, Standardised
from counterpoise.formula.matrix import Matrix
from counterpoise.inference.estimator import Draw, Linear
from counterpoise.result import Array

_IN_CACHE = 1500  # people
_LAST_STEPS = 30  # with few left at risk the hazard's steps are large, so each is taken on its own


@dataclass(frozen=True, eq=False)
class RisksByVisit(Standardised):
    """The risk by each of the times, from a model of the hazard on long data."""

    def predictor(self, draw: Draw) -> Predict:
        solution, n = self.regression.fit(draw), len(self.times)
        family, space = solution.problem.family, solution.problem.space
        if self.world.is_steady(solution.problem.design, self.courses) and not solution.problem.limits:
            return partial(self._predict_steady, solution)

        def predict(part: Partition, people: Array, counts: Array | None) -> Prediction:
            risks, sums = [], np.zeros((len(part.times), len(self.courses), n, 1, space.q))
            for i, matrix in enumerate(self.under_courses(part, people)):
                eta = solution.eta_on(matrix)
                hazard = np.clip(family.mean(eta), 0, 1)
                survival = np.cumprod(1 - hazard.reshape(n, -1), axis=0)
                risks.append(1 - survival)
                if counts is None:
                    continue
                slope = np.where(hazard < 1, family.slope(eta) / (1 - hazard), 0)
                for block in matrix.blocks:
                    own, since = matrix.rows.people(block.rows), block.time - self.times[0]
                    sums[block.time, i, since:, 0] += block.project(
                        survival[since:, own], counts[own] * slope[block.rows]
                    )
            gradient = None if counts is None else space.reduce(sums.reshape(len(sums), -1, 1, space.q))
            return Prediction(np.vstack(risks), gradient)

        return predict

    def _predict_steady(
        self, solution: Solution, part: Partition, people: Array, counts: Array | None
    ) -> Prediction:
        """The same from one row for each person, which is several times faster."""
        problem, n = solution.problem, len(self.times)
        risks = np.empty((len(self.courses), n, len(people)))
        sums = np.zeros((len(part.times), len(self.courses), n, 1, problem.space.q))
        for i, course in enumerate(self.courses):
            every = self.world.rows(problem.design, part, people, course, self.times[:1]).full()
            for start in range(0, len(people), _IN_CACHE):
                x, span = every[:, start : start + _IN_CACHE], slice(start, start + _IN_CACHE)
                eta = (solution.slopes[self.times, 0] @ x)[None]
                hazard = np.minimum(np.maximum(problem.family.mean(eta), 0), 1)
                survival = 1 - hazard
                if counts is not None:
                    slope = counts[span] * (
                        hazard
                        if type(problem.family) is Logistic
                        else np.where(hazard < 1, problem.family.slope(eta) / survival, 0)
                    )
                for time in range(1, n):
                    survival[time] *= survival[time - 1]
                np.subtract(1, survival, out=risks[i, :, span])
                for k, values in enumerate(x if counts is not None else ()):
                    sums[self.times, i, :, 0, k] += np.triu((slope * values) @ survival.T)
        gradient = (
            None if counts is None else problem.space.reduce(sums.reshape(len(sums), -1, 1, problem.space.q))
        )
        return Prediction(risks.reshape(-1, len(people)), gradient)


@dataclass(frozen=True, eq=False)
class RisksByDuration(Standardised):
    """The risk after some numbers of event times, which `times` holds, from a Cox model on durations.

    Between two of those, the hazard's many small steps are taken as equal ones with the same sum and the same
    sum of squares. That is exact for one step, and otherwise to the second order.
    """

    regression: CoxOnDurations

    @cached_property
    def _stops(self) -> Array:
        n = len(self.regression.clock.times)
        return np.unique([0, *self.times, *range(max(n - _LAST_STEPS, 0), n)])

    def under_courses(self, part: Partition, people: Array) -> Iterator[Matrix]:
        return (
            self.world.rows(self.regression.problem.design, part, people, own, np.zeros(1))
            for own in self.courses
        )

    def predictor(self, draw: Draw) -> Predict:
        solution, steps = self.regression.fit(draw), self.regression.risk_sets(draw).hazard
        total, squares = (np.diff(so_far(own)[self._stops], prepend=0)[:, None] for own in (steps, steps**2))
        step, shown = squares / np.maximum(total, 1e-300), np.searchsorted(self._stops, self.times)
        before = np.arange(len(self._stops)) <= shown[:, None]

        def predict(part: Partition, people: Array, counts: Array | None) -> Prediction:
            risks, gradients = [], []
            for matrix in self.under_courses(part, people):
                relative = solution.problem.family.mean(solution.eta_on(matrix))
                passes = np.maximum(1 - step * relative, 1e-300)
                survival = np.exp(np.cumsum(total / np.maximum(step, 1e-300) * np.log(passes), axis=0)[shown])
                risks.append(1 - survival)
                if counts is not None:
                    slope, survival = np.where(passes > 1e-300, relative / passes, 0), survival * counts
                    in_slopes = (survival * np.cumsum(total * slope, axis=0)[shown]) @ matrix.full().T
                    in_totals = -np.diff(before * (survival @ slope.T), axis=1, append=0)
                    gradients.append(np.hstack([in_slopes, in_totals]))
            return Prediction(np.vstack(risks), np.vstack(gradients) if gradients else None)

        return predict

    def is_determined(self, draw: Draw, gradient: Array) -> Array:
        return np.ones(len(gradient), dtype=bool)

    def through_fit(self, draw: Draw, gradient: Array) -> Linear:
        """The cumulative hazard moves with the coefficients, as well as with the events."""
        solution, sets = self.regression.fit(draw), self.regression.risk_sets(draw)
        in_slopes, in_hazard = np.hsplit(gradient, [solution.problem.space.size])
        drift = so_far(sets.means * sets.hazard)[:, self._stops].T
        equations = self.regression.make_equations(draw, self._stops)
        return Linear(
            equations, np.hstack([solution.inverse.solve(in_slopes - in_hazard @ drift), in_hazard])
        )
