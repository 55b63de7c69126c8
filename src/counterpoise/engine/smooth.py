"""Penalise the change in each free slope from one time to the next."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.engine.information import Information, Inverse
from counterpoise.engine.limits import structure
from counterpoise.engine.newton import Escape, Optimum, maximise
from counterpoise.engine.problem import Problem, Sums
from counterpoise.engine.solution import Solution
from counterpoise.engine.solve import first_guess, maximise_to_limits, objective
from counterpoise.errors import OptionError
from counterpoise.result import Array

MAX_PARAMETERS = 4_000
_STIFFEST = 1e7  # relative to a slope's information: the slope is common in all but name
_ROUNDS = 60


class Smoothing(NamedTuple):
    """For each smoothed predictor, the penalty's strength and the slope's effective degrees of freedom."""

    predictors: list[int]
    strengths: Array
    degrees: Array
    total_degrees: float
    penalty: Array


def solve_smooth(
    cohort: Cohort, problem: Problem, fixed: Smoothing | None = None
) -> tuple[Solution, Smoothing]:
    """Fit with each strength chosen by the Laplace approximation to the marginal likelihood."""
    space = problem.space
    predictors = [
        j for j in space.local.tolist() if problem.design.predictors[j % space.q] and space.n_times > 1
    ]
    if not predictors:
        raise OptionError(
            'method="smooth" needs slopes to smooth. Write them as C(t) * x, with the time column as t.'
        )
    if space.size > MAX_PARAMETERS:
        raise OptionError(
            f'method="smooth" takes up to {MAX_PARAMETERS:,} parameters, and this model has {space.size:,}. '
            "Use a spline such as bs(t, df=5) * x."
        )
    members = [space.of_predictor(j) for j in predictors]
    differences = np.diff(np.eye(space.n_times), axis=0)
    roughness = differences.T @ differences
    problem, start, _ = first_guess(cohort, problem)
    diagonal = structure(cohort, problem, True).information.diagonal()
    scales = np.array([diagonal[own].mean() or 1 for own in members])
    strengths = 10 * scales if fixed is None else fixed.strengths

    def penalty(strengths: Array) -> Array:
        matrix = np.zeros((space.size, space.size))
        for own, strength in zip(members, strengths, strict=True):
            matrix[np.ix_(own, own)] = strength * roughness
        return matrix

    def fit(problem: Problem, start: Array, escape: Escape | None) -> Optimum:
        likelihood, matrix = objective(cohort, problem), penalty(strengths)

        def penalised(parameters: Array, informative: bool) -> Sums:
            value, score, information = likelihood(parameters, True)
            assert information is not None
            steps = np.array([(np.diff(parameters[own]) ** 2).sum() for own in members])
            return Sums(
                value - strengths @ steps / 2,
                score - matrix @ parameters,
                Information.of(information.dense() + matrix),
            )

        return maximise(penalised, start, tolerance=1e-16, escape=escape)

    def keeps_slopes_level(direction: Array) -> bool:
        return all(np.ptp(direction[own]) <= 1e-6 * np.abs(direction).max() for own in members)

    for rounds in range(1, _ROUNDS + 1):
        problem, optimum = maximise_to_limits(cohort, problem, start, fit, keeps_slopes_level)
        start, covariance = optimum.parameters, optimum.inverse.solve(np.eye(space.size))
        shrunk = strengths * np.array([(covariance[np.ix_(own, own)] * roughness).sum() for own in members])
        if fixed is not None or rounds == _ROUNDS:
            break
        # The Fellner-Schall update: the degrees of freedom that a slope's changes use, over their size.
        steps = np.array([(np.diff(start[own]) ** 2).sum() for own in members])
        used = np.maximum(space.n_times - 1 - shrunk, 1e-12)
        updated = np.where(used < 0.01, np.inf, used / np.maximum(steps, 1e-300))
        updated = np.clip(updated, 1e-3 * scales, _STIFFEST * scales)
        moves = np.abs(np.log(updated / strengths))
        if (moves * used).max() < 1e-4 and moves.max() < 1:
            break
        strengths = updated
    value = objective(cohort, problem)(start, False).value
    aliasing = optimum.inverse
    if problem.limits:
        aliasing = Inverse(
            Information.of(structure(cohort, problem, False).information.dense() + penalty(strengths))
        )
    smoothing = Smoothing(
        predictors,
        strengths,
        space.n_times - shrunk,
        float(optimum.inverse.rank - shrunk.sum()),
        penalty(strengths),
    )
    return Solution(problem, start, value, optimum.inverse, aliasing), smoothing
