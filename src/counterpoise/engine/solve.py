"""Fit a problem over a cohort: choose a start, run Newton's method, and go to any limits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.conditioning import conditioned
from counterpoise.engine.families import Family, Logistic, Poisson
from counterpoise.engine.information import Information, Inverse
from counterpoise.engine.limits import limit_direction, structure
from counterpoise.engine.newton import Escape, Objective, Optimum, maximise
from counterpoise.engine.problem import Problem, RowValues, Sums
from counterpoise.engine.solution import Solution
from counterpoise.engine.space import Space
from counterpoise.errors import FitError
from counterpoise.formula.design import make_design
from counterpoise.formula.sample import Census, Sample
from counterpoise.formula.terms import Formula
from counterpoise.result import Array

_THRIFTY_ABOVE_ROWS = 30_000


def pose(
    cohort: Cohort,
    formula: Formula,
    sample: Sample,
    census: Census,
    family: Family,
    response: RowValues,
    weights: RowValues | None,
    sweep: bool = True,
) -> Problem:
    """Learn a formula's design from the sample, and make it ready to solve."""
    design = make_design(cohort, formula, sample, census.by_time > 0)
    space = Space(design, family.k)
    if sweep:
        design = conditioned(cohort, design, space, int(np.argmax(census.by_partition)))
    return Problem(design, space, family, response, weights)


def objective(cohort: Cohort, problem: Problem, share: float = 1, only: range | None = None) -> Objective:
    """The problem's sums as a function of its parameters."""

    def sums(parameters: Array, informative: bool) -> Sums:
        return cohort.total(
            partial(problem.sums, problem.space.expand(parameters), informative, share=share), only
        )

    return sums


def information_price(cohort: Cohort, problem: Problem) -> float:
    """About how many plain passes the information costs. On few rows it is never worth saving."""
    return (
        (cohort.n_rows > _THRIFTY_ABOVE_ROWS)
        * problem.space.k
        * max(problem.space.q / 20, 0.5) ** cohort.store.remembers
    )


def solve(cohort: Cohort, problem: Problem, near: Solution | None = None) -> Solution:
    """Maximise the likelihood. `near` is a solution of the same design to start from."""
    guide = None
    if near is not None:
        start = near.parameters
    else:
        problem, start, n_rows = first_guess(cohort, problem)
        start, guide = from_subsample(cohort, problem, start, n_rows)

    def search(current: Problem, start: Array, escape: Escape | None) -> Optimum:
        return maximise(
            objective(cohort, current),
            start,
            guide=guide if current is problem else None,
            price=information_price(cohort, problem),
            quadratic=problem.family.is_quadratic,
            escape=escape,
        )

    limited, optimum = maximise_to_limits(cohort, problem, start, search)
    aliasing = structure(cohort, limited, False) if limited.limits and near is None else optimum.inverse
    return Solution(limited, optimum.parameters, optimum.value, optimum.inverse, aliasing)


def maximise_to_limits(
    cohort: Cohort,
    problem: Problem,
    start: Array,
    search: Callable[[Problem, Array, Escape | None], Optimum],
    allowed: Callable[[Array], bool] = lambda _: True,
) -> tuple[Problem, Optimum]:
    """Search, and start again with a further limit whenever separation is proven."""
    suspected, found = False, []

    def escape(step: Array) -> bool:
        nonlocal suspected
        suspected, direction = True, limit_direction(cohort, problem, step)
        if direction is not None and allowed(direction):
            found.append(direction)
        return bool(found)

    optimum = search(problem, start, escape if problem.family.has_limits else None)
    while found:
        problem = replace(problem, limits=(*problem.limits, found.pop()))
        optimum = search(problem, optimum.parameters, escape)
    # Weights that have merely become tiny must not pass for aliasing.
    inverse = optimum.inverse
    if not optimum.converged or (
        suspected and not inverse.kept.all() and structure(cohort, problem, True).rank > inverse.rank
    ):
        raise FitError(
            f"The fit of `{problem.design.formula.text}` did not converge. Some fitted values are at the "
            "edge of their range: drop interactions, group rare levels, or check for extreme values."
        )
    return problem, optimum


def first_guess(cohort: Cohort, problem: Problem) -> tuple[Problem, Array, int]:
    """Start from the mean response, and send any time with only one response straight to its limit."""

    def totals(part: Partition) -> tuple[Array, int]:
        rows, (y, weights) = problem.design.sample.rows(part), problem.data(part)
        if weights is None:
            sizes, events = np.diff(rows.bounds), rows.sum_by_time(y)
            return np.column_stack([events, sizes - events]), len(rows)
        return rows.sum_by_time(np.array([y, 1 - y]) * weights), len(rows)

    sums, n_rows = cohort.total(totals)
    space, family = problem.space, problem.family
    slopes = np.zeros((len(sums), family.k, space.q))
    if problem.design.predictors[0] == ():
        slopes[:, :, 0] = family.start(float(sums[:, 0].sum() / sums.sum()))
        if space.shapes[0].is_free and isinstance(family, Logistic | Poisson):
            push = np.zeros_like(slopes)
            if space.q == 1:  # as in most numerators, each time's own mean is the answer
                for time in np.flatnonzero((sums > 0).all(axis=1)):
                    slopes[time] = family.start(float(sums[time, 0] / sums[time].sum()))
            push[:, 0, 0] = ((sums[:, 1] == 0) & isinstance(family, Logistic)) * 1.0 - (sums[:, 0] == 0)
            if push[space.active].any():
                problem = replace(problem, limits=(*problem.limits, space.reduce(push)))
    return problem, space.reduce(slopes), n_rows


def from_subsample(
    cohort: Cohort, problem: Problem, start: Array, n_rows: int
) -> tuple[Array, Inverse | None]:
    """A better start and an approximate information, from a fraction of a large cohort."""
    wanted = max(20_000, 200 * problem.space.size, min(n_rows // 20, 1_000_000))
    if 3 * wanted > n_rows or problem.family.is_quadratic or problem.space.q == 1:
        return start, None
    total = cohort.store.n_partitions
    used = min(total, max(2, -(-total * wanted // n_rows)))
    sampled = objective(cohort, problem, min(1, wanted * total / (n_rows * used)), range(used))
    rough = maximise(sampled, start, tolerance=1e-4, most=8, escape=lambda _: True)
    if not rough.converged:
        return start, None
    return rough.parameters, Inverse(
        Information(*(block * n_rows / wanted for block in rough.inverse.information))
    )
