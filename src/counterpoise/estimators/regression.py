"""A weighted regression of the outcome: the marginal structural model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.engine.covariance import check_sandwich
from counterpoise.engine.problem import Problem
from counterpoise.engine.solution import Reported, Solution
from counterpoise.engine.solve import solve
from counterpoise.inference.estimator import Draw, Equations, Linear, Solved
from counterpoise.inference.leverage import Curvature, predictors_of
from counterpoise.models.checks import refuse_separation
from counterpoise.result import Array


@dataclass(frozen=True, eq=False)
class Regression:
    """The coefficients of a generalised linear model, of which those `shown` are the estimates."""

    problem: Problem
    shown: Array

    def fit(self, draw: Draw) -> Solution:
        """The solution under one draw's weights."""
        return draw.remember(self, partial(self._fit, draw))

    def _fit(self, draw: Draw) -> Solution:
        if draw.original is None:
            solution = self.maximise(draw.cohort, self.weighted(self.problem, draw), None)
            refuse_separation(draw.cohort, solution.problem, "Check the outcome, or use fewer terms.")
            return solution
        near = self.fit(draw.original)
        solution = self.maximise(draw.cohort, self.weighted(near.problem, draw), near)
        return replace(solution, problem=near.problem)  # which frees the refitted weight models

    @staticmethod
    def weighted(problem: Problem, draw: Draw) -> Problem:
        """A problem under one draw's weights."""
        return replace(problem, weights=partial(draw.weighing.on, problem.design.sample))

    def maximise(self, cohort: Cohort, problem: Problem, near: Solution | None) -> Solution:
        """Solve the model's own equations."""
        return solve(cohort, problem, near)

    def make_equations(self, draw: Draw) -> Equations:
        """The model's weighted scores."""
        solution = self.fit(draw)
        leverage = Curvature(solution.inverse, partial(predictors_of, solution))
        return Equations(solution.row_scores, self.problem.space.size, draw.weighing, leverage)

    def equations(self, draw: Draw) -> Equations:
        """Those equations, which whatever is computed from this fit shares."""
        return draw.remember((self, "equations"), partial(self.make_equations, draw))

    def reported(self, draw: Draw) -> Reported:
        """The coefficients as contrasts of the working parameters."""
        return draw.remember((self, "reported"), self.fit(draw).report)

    def solve(self, draw: Draw) -> Solved:
        solution, reported = self.fit(draw), self.reported(draw.original or draw)
        values = reported.contrasts @ solution.parameters
        if draw.original is not None:
            known = solution.inverse.estimable(reported.contrasts)
            if reported.aliased.any() and not known.all():
                # A coefficient means the same in a resample only if the same columns are left out.
                own = solution.report()
                same = (own.aliased == reported.aliased).all()
                values = np.where(
                    known, values, own.blank(own.contrasts @ solution.parameters) if same else np.nan
                )
            else:
                values = np.where(known, values, np.nan)

        def linearise() -> Linear:
            equations = self.equations(draw)
            check_sandwich(equations.size)
            return Linear(equations, solution.inverse.solve(reported.contrasts[self.shown].toarray()))

        return Solved(reported.blank(values)[self.shown], linearise)
