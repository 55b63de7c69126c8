"""The part of a model that travels to the partitions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.families import IMPOSSIBLE, LIMIT, Gaussian
from counterpoise.engine.firth import solve_firth
from counterpoise.engine.problem import Problem
from counterpoise.engine.smooth import Smoothing, solve_smooth
from counterpoise.engine.solution import Solution
from counterpoise.engine.solve import solve
from counterpoise.formula.design import Design
from counterpoise.formula.expression import Node
from counterpoise.formula.matrix import Matrix
from counterpoise.formula.sample import Sample
from counterpoise.models.learners import Learners, cross_fit
from counterpoise.models.response import Response
from counterpoise.models.spreads import Spreads, find_spreads
from counterpoise.result import Array

Resample = Callable[[Partition], Array]  # how many times each of a partition's rows counts


@dataclass(frozen=True, eq=False)
class Fitted:
    """Linear predictors that were estimated (`solution`), given (`given`) or learned (`learners`)."""

    problem: Problem
    response: Response
    method: Any
    solution: Solution | None = None
    given: Array | None = None
    learners: Learners | None = None
    smoothing: Smoothing | None = None
    spreads: Spreads | None = None

    @property
    def dispersion(self) -> float:
        """The pooled residual variance of a dose; 1 for arms."""
        return self.spreads.pooled if self.spreads else 1.0

    def variances(self, part: Partition) -> Array:
        """A dose's residual variance on each row at risk."""
        assert self.spreads is not None
        return np.asarray(self.spreads.variances[self.spreads.of_rows(part, self.sample.rows(part))])

    @property
    def design(self) -> Design:
        return self.problem.design

    @property
    def sample(self) -> Sample:
        return self.problem.design.sample

    @property
    def parameters(self) -> Array:
        """The working parameters of an estimated or given model."""
        parameters = self.solution.parameters if self.solution else self.given
        assert parameters is not None
        return parameters

    def eta_on(self, part: Partition, matrix: Matrix) -> Array:
        """The linear predictors on any rows."""
        if self.learners:
            return self.learners.eta(part, matrix)
        return (
            self.solution.eta_on(matrix)
            if self.solution
            else matrix.combine(self.problem.space.expand(self.parameters))
        )

    def eta(self, part: Partition) -> Array:
        """The linear predictors on the rows at risk."""
        if self.solution:
            return self.solution.eta(part)
        return part.remember(self, "eta", lambda: self.eta_on(part, self.design.matrix(part)))

    def observed(self, part: Partition) -> Array:
        """The response on the rows at risk."""
        return self.problem.data(part)[0]

    def happens(self, part: Partition) -> Array:
        """Which rows of the partition are at risk and have a response of 1."""
        return self.sample.marks(part, self.observed(part) == 1)

    def numbers(self, node: Node, part: Partition) -> Array:
        """A variable on the rows at risk, from the model's own columns if they hold it as it is."""
        design = self.design
        if (
            ((node, 0),) in design.predictors
            and not design.state(node)
            and part.holds(self.sample, design.key)
        ):
            k = design.predictors.index(((node, 0),))
            if k not in (*design.sweeps, *design.shifts):
                return np.asarray(design.matrix(part).dense[k])
        return self.sample.numbers(node, part)

    def sampling(self, part: Partition) -> Array:
        """The sampling weights on the rows at risk."""
        y, weights = self.problem.data(part)
        return np.ones(len(y)) if weights is None else weights

    def shares(self, part: Partition) -> Array:
        """Each arm's probability on the rows at risk."""
        family, eta = self.problem.family, self.eta(part)
        return family.mean(eta) if family.k > 1 else np.array([family.mean(-eta), family.mean(eta)])

    def log_density(self, part: Partition) -> Array:
        """The log probability, or density, of what happened on each row at risk."""
        value = self.problem.family.terms(self.eta(part), self.observed(part)).value
        if self.response.arms:
            return (
                np.where(value > IMPOSSIBLE + 1, value, -LIMIT)
                if value.min(initial=0) <= IMPOSSIBLE + 1
                else value
            )
        variances = self.variances(part)
        return np.asarray(value / variances - np.log(2 * np.pi * variances) / 2)

    def refit(self, cohort: Cohort, resample: Resample) -> Fitted:
        """The same model with people counted more or fewer times."""
        if self.given is not None:
            return self
        return estimate(cohort, resampled(self.problem, resample), self.response, self.method, self)


def resampled(problem: Problem, resample: Resample) -> Problem:
    """The problem with people counted more or fewer times."""
    return replace(problem, weights=partial(_resampled, problem, resample))


def _resampled(problem: Problem, resample: Resample, part: Partition) -> Array:
    counts, weights = resample(part)[problem.design.sample.rows(part).index], problem.data(part)[1]
    return counts if weights is None else counts * weights


def estimate(
    cohort: Cohort, problem: Problem, response: Response, method: Any, near: Fitted | None = None
) -> Fitted:
    """Fit a problem by the chosen method."""
    if not isinstance(method, str):
        return Fitted(problem, response, method, learners=cross_fit(cohort, problem, method))
    smoothing, start = None, near.solution if near else None
    if method == "smooth":
        solution, smoothing = solve_smooth(cohort, problem, near.smoothing if near else None)
    else:
        solution = (solve_firth if method == "firth" else solve)(cohort, problem, start)
    spreads = find_spreads(cohort, solution) if isinstance(problem.family, Gaussian) else None
    return Fitted(solution.problem, response, method, solution, smoothing=smoothing, spreads=spreads)
