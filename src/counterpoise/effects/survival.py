"""Risk curves from a hazard model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.effects.courses import check_survival
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.durations import (
    cox_equation,
    read_durations,
    so_far,
)
from counterpoise.effects.grid import Grid, duration_grid, still_followed, visit_grid
from counterpoise.effects.inference import Estimates
from counterpoise.effects.msm import Msm
from counterpoise.effects.standardise import Predict, Prediction, standardise
from counterpoise.effects.strategies import World, make_world, read_strategy
from counterpoise.engine.solution import Solution
from counterpoise.entry import expect, public
from counterpoise.errors import OptionError
from counterpoise.result import Array
from counterpoise.weighting.weights import Weights


@public
def risk_curves(
    result: Msm,
    strategies: Sequence[Any] | Mapping[str, Any] = ("always", "never"),
    *,
    times: Sequence[Any] = (),
) -> RiskCurves:
    """The risk of the event over time under each strategy, standardised over baseline covariates.

    Parameters
    ----------
    result : Msm
        A pooled logistic or Cox model.
    strategies : list or dict
        Each is ``"always"``, ``"never"``, one arm or dose, or a sequence with a value for each time.
        A dict names them. The last is the reference for comparisons.
    times : list, optional
        Times to print. The last is the one for `.at()`, reports, `sensitivity` and `e_value`.

    Returns
    -------
    RiskCurves
        `n` is how many people still followed the strategy.

    Examples
    --------
    >>> import counterpoise as cp
    >>> visits = cp.simulate(2000, outcome="event", seed=1)
    >>> model = cp.fit("a ~ C(t) * l + lag(a) + age * sex", visits, id="id", time="t")
    >>> result = cp.msm("event ~ cum(a)", cp.weigh(model), family="cox")
    >>> cp.risk_curves(result, {"early": [1, 1, 0, 0, 0], "never": "never"}).table.height
    10
    """
    expect(result, Msm, "a result from cp.msm")
    weights, design = result.weights, result.solution.problem.design
    outcome, study = design.formula.response, weights.cohort.times
    assert outcome is not None
    if not result.duration:
        if (
            result.family == "gaussian"
            or result.course is None
            or result.course.not_binary
            or not design.active.all()
        ):
            raise OptionError(
                'Risk curves need a hazard model of an event at every time: family="binomial" or "cox", '
                "on all rows."
            )
        check_survival(weights, outcome, design.sample, result.course)
    given = (
        strategies.items()
        if isinstance(strategies, Mapping)
        else [(None, s) for s in ([strategies] if isinstance(strategies, str) else strategies)]
    )
    followed = [
        read_strategy(weights, strategy, len(study) - 1, name and str(name)) for name, strategy in given
    ]
    names, courses = [strategy.name for strategy in followed], [strategy.course for strategy in followed]
    if not 0 < len(names) == len(set(names)):
        raise OptionError("Give at least one strategy, and each only once.")
    world = make_world(result)
    if result.duration:
        sets = read_durations(weights.cohort, result.solution, result.duration)
        grid = duration_grid(sets.clock, times, weights.cohort.n_people)
        risks, sizes = (
            _cox_risks(result, world, courses, grid),
            still_followed(weights, sets.clock, courses, grid),
        )
    else:
        grid = visit_grid(study, times)
        risks, sizes = (
            standardise(result, world, partial(_discrete_risks, world, courses, result.family)),
            np.array([[s.followers[0], *s.followers] for s in followed]),
        )

    def redo(other: Weights) -> RiskCurves:
        return risk_curves(result.redo(other), strategies, times=times)

    return RiskCurves(
        f"Risk of `{outcome.text}`",
        outcome.text,
        (*result.remarks, *grid.notes, *(caution for strategy in followed for caution in strategy.cautions)),
        result.inference,
        names,
        grid,
        risks,
        sizes,
        redo,
        result,
    )


def _discrete_risks(world: World, courses: list[Array], family_name: str, solution: Solution) -> Predict:
    family, space = solution.problem.family, solution.problem.space

    def predict(part: Partition, people: Array, counts: Array | None) -> Prediction:
        n_times, risks = len(part.times), []
        sums = np.zeros((n_times, len(courses), n_times, 1, space.q))
        for i, course in enumerate(courses):
            matrix = world.rows(part, people, course, np.arange(n_times))
            eta = solution.eta_on(matrix)
            hazard, slope = family.mean(eta), family.slope(eta)
            if family_name == "binomial":
                hazard, slope = (
                    -np.log1p(-np.minimum(hazard, 1)),
                    np.where(hazard < 1, slope / (1 - hazard), 0),
                )
            survival = np.exp(-np.cumsum(hazard.reshape(n_times, -1), axis=0))
            risks.append(1 - survival)
            if counts is None:
                continue
            for block in matrix.blocks:
                own = matrix.rows.people(block.rows)
                sums[block.time, i, block.time :, 0] += block.project(
                    survival[block.time :, own], counts[own] * slope[block.rows]
                )
        return Prediction(
            np.vstack(risks), None if counts is None else space.reduce(sums.reshape(n_times, -1, 1, space.q))
        )

    return predict


def _cox_risks(result: Msm, world: World, courses: list[Array], grid: Grid) -> Estimates:
    cohort, duration, size = result.weights.cohort, result.duration, result.solution.problem.space.size
    assert duration is not None

    def predictor(solution: Solution) -> Predict:
        cumulative = so_far(read_durations(cohort, solution, duration).hazard)[grid.reached, None]

        def predict(part: Partition, people: Array, counts: Array | None) -> Prediction:
            risks, gradients = [], []
            for course in courses:
                matrix = world.rows(part, people, course, np.zeros(1))
                relative = solution.problem.family.mean(solution.eta_on(matrix))
                risks.append(-np.expm1(-cumulative * relative))
                if counts is not None:
                    slope = (1 - risks[-1]) * relative * counts
                    gradients.append(
                        np.hstack([(slope * cumulative) @ matrix.full().T, np.diag(slope.sum(axis=1))])
                    )
            return Prediction(np.vstack(risks), np.vstack(gradients) if gradients else None)

        return predict

    sets, inverse = read_durations(cohort, result.solution, duration), result.solution.inverse
    drift = so_far(sets.means * sets.hazard)[:, grid.reached].T

    def solve(gradient: Array) -> Array:
        """The cumulative hazard moves with the coefficients, as well as with the events."""
        in_hazard = gradient[:, size:]
        return np.hstack([inverse.solve(gradient[:, :size] - in_hazard @ drift), in_hazard])

    equation, inference = cox_equation(sets, result.solution, grid.reached), result.inference
    influence = (
        None if inference.kind == "bootstrap" else inference.influence(equation, size + len(grid.reached))
    )
    return standardise(result, world, predictor, influence, solve)
