"""Firth's penalised logistic regression, whose estimates are finite even under separation."""

from __future__ import annotations

from functools import partial

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.covariance import slope_covariances
from counterpoise.engine.information import Inverse
from counterpoise.engine.limits import structure
from counterpoise.engine.newton import maximise
from counterpoise.engine.problem import Grams, Problem, Sums
from counterpoise.engine.solution import Solution
from counterpoise.engine.solve import objective
from counterpoise.errors import FitError
from counterpoise.result import Array


def solve_firth(cohort: Cohort, problem: Problem, near: Solution | None = None) -> Solution:
    """Maximise the log-likelihood plus half the log determinant of the information."""
    likelihood, space, rank = (
        objective(cohort, problem),
        problem.space,
        structure(cohort, problem, False).rank,
    )

    def plain(parameters: Array) -> tuple[Sums, Inverse]:
        sums = likelihood(parameters, True)
        assert sums.information is not None
        return sums, Inverse(sums.information)

    def penalised(parameters: Array, informative: bool) -> Sums:
        sums, inverse = plain(parameters)
        if inverse.rank < rank:  # a step so long that some rows lost all weight
            return sums._replace(value=-np.inf)
        roots = slope_covariances(space, inverse)
        extra = cohort.total(partial(_leverage_terms, problem, space.expand(parameters), roots))
        return Sums(sums.value + inverse.log_determinant() / 2, sums.score + extra.score, extra.information)

    optimum = maximise(penalised, np.zeros(space.size) if near is None else near.parameters, most=2000)
    if not optimum.converged:
        raise FitError(f"Firth's fit of `{problem.design.formula.text}` did not converge. Use fewer terms.")
    sums, inverse = plain(optimum.parameters)
    return Solution(problem, optimum.parameters, sums.value, inverse, inverse)


def _leverage_terms(problem: Problem, slopes: Array, covariances: dict[int, Array], part: Partition) -> Sums:
    """The penalty's gradient, and the information with each row counted 1 + leverage times.

    That information is larger than the likelihood's, which keeps steps short where cells are sparse.
    """
    weights, score, grams = problem.data(part)[1], np.zeros_like(slopes), Grams(problem.space)
    for block in problem.blocks(part):
        eta, x = block.combine(slopes[block.time]), block.full()
        variance = problem.family.slope(eta)
        w = 1 if weights is None else weights[block.rows]
        leverage = w * variance * ((covariances[block.time] @ x) * x).sum(axis=0)
        score[block.time] += block.project(leverage * (0.5 - problem.family.mean(eta)))
        grams.add(block, ((w + leverage) * variance)[None, None])
    return Sums(0.0, problem.space.reduce(score), grams.finish())
