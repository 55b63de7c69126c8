"""Risk curves from a hazard model, and weighted Kaplan-Meier curves."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.effects.checks import check_design, check_survival
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.durations import (
    Clock,
    cox_equation,
    from_then_on,
    make_clock,
    read_durations,
    so_far,
)
from counterpoise.effects.effect import Cells, one_decision_model, weighted_rows
from counterpoise.effects.inference import Estimates, Inference, choose_inference
from counterpoise.effects.msm import Msm, check_range, outcome_rows
from counterpoise.effects.standardise import Predict, Prediction, standardise
from counterpoise.effects.strategies import World, make_world, read_strategy
from counterpoise.engine.solution import Solution
from counterpoise.entry import expect, public
from counterpoise.errors import OptionError
from counterpoise.formula.expression import column
from counterpoise.formula.learn import Categories
from counterpoise.formula.terms import Formula
from counterpoise.result import Array
from counterpoise.weighting.recipes import Weighing
from counterpoise.weighting.weights import Weights


@public
def risk_curves(
    result: Msm,
    strategies: Sequence[Any] | Mapping[str, Any] = ("always", "never"),
    *,
    times: Sequence[float] = (),
) -> RiskCurves:
    """The risk of the event over time under each strategy, standardised over baseline covariates.

    Parameters
    ----------
    result : Msm
        A pooled logistic or Cox model.
    strategies : list or dict
        Each is ``"always"``, ``"never"``, one arm or dose, or a sequence with a value for each time.
        A dict names them. The last is the reference for comparisons.
    times : list of float, optional
        With `duration`, further times at which to give the risk.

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
        if len(times):
            raise OptionError(
                "With long data the curves have every time. Leave times= out, and use .at(time)."
            )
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
        grid = _grid(sets.clock, times, weights.cohort.n_people)
        risks, sizes = (
            _cox_risks(result, world, courses, grid),
            _still_followed(weights, sets.clock, courses, grid),
        )
    else:
        steps = np.diff(study.numbers)[np.minimum(np.arange(len(study)), len(study) - 2)]
        # An event counts at the end of its interval, so each interval is lived at the risk of the one before.
        grid = _Grid(
            study.labels.alias(study.name or ""),
            np.empty(0),
            np.tril(np.tile(np.append(steps[1:], 0), (len(steps), 1)), -1),
            np.cumsum(steps),
            [],
        )
        risks, sizes = (
            standardise(result, world, partial(_discrete_risks, world, courses, result.family)),
            np.concatenate([s.followers for s in followed]),
        )

    def redo(other: Weights) -> RiskCurves:
        return risk_curves(result.redo(other), strategies, times=times)

    shape = grid.labels, risks, sizes, grid.areas, grid.horizons, result.duration is not None
    return RiskCurves(
        f"Risk of `{outcome.text}`",
        outcome.text,
        (*result.remarks, *grid.notes),
        result.inference,
        names,
        *shape,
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


class _Grid(NamedTuple):
    """The times at which curves are given."""

    labels: pl.Series
    reached: Array  # how many event times come at or before each
    areas: Array
    horizons: Array
    notes: list[str]


def _grid(clock: Clock, asked: Sequence[float], n_people: int) -> _Grid:
    if (
        np.ndim(asked) != 1
        or len(asked) > 200
        or not all(isinstance(t, numbers.Real) and 0 <= t <= clock.end for t in asked)
    ):
        raise OptionError(
            f"times= takes a list of up to 200 numbers from 0 to {clock.end:g}, the longest follow-up."
        )
    most = 200 if n_people <= 100_000 else 50
    chosen = clock.times[np.unique(np.linspace(0, len(clock.times) - 1, most).round().astype(int))]
    times = np.unique([*chosen, *asked, clock.end])
    reached, widths = np.searchsorted(clock.times, times, side="right"), np.diff(times)
    # The curve is a step between neighbours, unless events lie between them; then a straight line stands in.
    sloped = np.searchsorted(clock.times, times[1:]) > reached[:-1]
    pieces = np.zeros((len(times), len(times)))
    pieces[np.arange(1, len(times)), np.arange(len(widths))] = widths * (1 - sloped / 2)
    pieces[np.arange(1, len(times)), np.arange(1, len(times))] = widths * sloped / 2
    note = (
        f"Risks are exact at {len(times)} of {len(clock.times):,} event times; restricted means join those "
        "by straight lines."
    )
    return _Grid(
        pl.Series(clock.duration.text, times),
        reached,
        np.cumsum(pieces, axis=0),
        times,
        [note] if sloped.any() else [],
    )


def _still_followed(weights: Weights, clock: Clock, arms: Sequence[Array], grid: _Grid) -> Array:
    fitted = weights.model.fitted

    def at_risk(part: Partition) -> Array:
        observed = fitted.response.everywhere(fitted.sample.scope(part))[clock.sample.rows(part).index]
        durations = clock.sample.numbers(clock.duration, part)
        own = [np.sort(durations[observed == arm[0]]) for arm in arms]
        return np.concatenate([len(d) - np.searchsorted(d, grid.horizons) for d in own])

    return weights.cohort.total(at_risk)


def _cox_risks(result: Msm, world: World, courses: list[Array], grid: _Grid) -> Estimates:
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


@public
def kaplan_meier(
    weights: Weights,
    duration: str,
    event: str,
    *,
    times: Sequence[float] = (),
    variance: str = "stacked",
    cluster: str | None = None,
    replicates: int | None = None,
    seed: int | None = None,
) -> RiskCurves:
    """Weighted Kaplan-Meier curves of risk (one minus survival), for one row per person.

    Parameters
    ----------
    weights : Weights
    duration, event : str
        The columns of follow-up times, and of whether they ended in the event.
    times : list of float, optional
        Further times at which to give the risk.
    variance, cluster, replicates, seed
        As in `msm`.

    Returns
    -------
    RiskCurves
        `n` is how many people were still at risk. A curve is null once its arm has nobody left.

    Examples
    --------
    >>> import counterpoise as cp, polars as pl
    >>> visits = cp.simulate(1000, outcome="event", seed=1)
    >>> people = visits.group_by("id").agg(pl.first("a", "l"), pl.last("event"), years=pl.len())
    >>> cp.kaplan_meier(cp.weigh(cp.fit("a ~ l", people)), "years", "event").table.height
    10
    """
    for name in (duration, event):
        expect(name, str, "the name of a column")
    return _kaplan_meier(
        choose_inference(weights, variance, cluster, replicates, seed), duration, event, times
    )


def _kaplan_meier(inference: Inference, duration: str, event: str, times: Sequence[float]) -> RiskCurves:
    weights, cohort, node = inference.weights, inference.cohort, column(event)
    fitted = one_decision_model(weights, "cp.kaplan_meier").fitted
    if cohort.time:
        raise OptionError(
            'cp.kaplan_meier takes one row per person. For long data use cp.msm with family="binomial".'
        )
    formula = Formula(node, ((),), event)
    sample, _ = outcome_rows(weights, formula, False, [column(duration)])
    check_range(weights, sample, node, "binomial")
    cautions = check_design(weights, formula, sample, True)
    clock = make_clock(cohort, sample, column(duration), partial(sample.numbers, node))
    grid, cells = _grid(clock, times, cohort.n_people), Cells(fitted, None, Categories(("",)))
    order = [1, 0] if cells.size == 2 else [*range(1, cells.size), 0]

    def by_arm(weighing: Weighing, part: Partition) -> Array:
        return np.asarray((cells.flags(part)[order] * weighing.values(part))[:, sample.rows(part).index])

    def curves(weighing: Weighing) -> tuple[Array, Array, Array]:
        events, exits = cohort.total(
            lambda part: (
                clock.at(part, (w := by_arm(weighing, part)) * sample.numbers(node, part)),
                clock.at(part, w),
            )
        )
        at_risk = from_then_on(exits)
        hazard = np.minimum(events / np.maximum(at_risk, 1e-300), 1)
        survival = np.cumulative_prod(1 - hazard, axis=1, include_initial=True)[:, grid.reached]
        return survival, hazard, np.where(hazard < 1 - 1e-12, at_risk - events, np.inf) + 1e-300

    weighing = weights.weighing
    survival, hazard, survivors = curves(weighing)
    sizes = _still_followed(weights, clock, [np.array([arm]) for arm in order], grid)
    values, notes = (
        np.where((sizes > 0) | (survival.ravel() < 1e-12), 1 - survival.ravel(), np.nan),
        list[str](),
    )
    if inference.kind == "bootstrap":
        draws, notes = inference.bootstrap(lambda own: 1 - curves(own)[0].ravel())
        risks = Estimates(values, draws=np.array(draws))
    else:
        noise = so_far(hazard / survivors)

        def scores(part: Partition) -> Array:
            reached, every = clock.reached(part), np.zeros((len(values), len(part)))
            ended = sample.numbers(node, part) * (reached <= grid.reached[:, None])
            for i, w in enumerate(by_arm(weighing, part)):
                residual = (
                    ended / survivors[i, reached - 1] - noise[i, np.minimum(reached, grid.reached[:, None])]
                )
                every[i * len(ended) : (i + 1) * len(ended), sample.rows(part).index] = np.where(
                    w > 0, survival[i, :, None] * residual * w, 0
                )
            return every

        risks = Estimates(
            values,
            inference.covariance(inference.influence(partial(weighted_rows, sample, scores), len(values))),
        )

    def redo(other: Weights) -> RiskCurves:
        return _kaplan_meier(replace(inference, weights=other), duration, event, times)

    names = [f"{fitted.response.node.text} = {fitted.response.arms[arm]}" for arm in order]
    shape = grid.labels, risks, sizes, grid.areas, grid.horizons, True
    return RiskCurves(
        f"Weighted Kaplan-Meier risk of `{event}`",
        event,
        (*notes, *cautions, *grid.notes),
        inference,
        names,
        *shape,
        redo,
    )
