"""Risk curves from a hazard model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from counterpoise.effects.analysis import Analysis, analysis_of
from counterpoise.effects.curves import RiskCurves, numbers_at_risk
from counterpoise.effects.grid import Grid, areas_of_periods, areas_of_steps, duration_grid, visit_grid
from counterpoise.effects.msm import Msm, regression_on
from counterpoise.entry import expect, public, recorded
from counterpoise.errors import DesignError, OptionError
from counterpoise.estimators.cox import CoxOnDurations
from counterpoise.estimators.durations import so_far
from counterpoise.estimators.regression import Regression
from counterpoise.estimators.risks import RisksByDuration, RisksByVisit
from counterpoise.formula.sample import take_census
from counterpoise.inference.options import Interval
from counterpoise.notes import Note
from counterpoise.protocol.positivity import check_positivity
from counterpoise.protocol.strategies import Given, follows_any, needs_of, read_strategy
from counterpoise.protocol.timing import check_entry
from counterpoise.protocol.world import make_world
from counterpoise.result import Array


@recorded
@public
def risk_curves(
    result: Msm,
    strategies: Sequence[Given] | Mapping[str, Given] = ("always", "never"),
    *,
    times: Sequence[Any] = (),
    interval: Interval | None = None,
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
    interval : {"corrected", "wald"}, optional
        By default, the model's own.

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
    analysis = analysis_of(result).with_interval(interval)
    protocol, outcome = analysis.protocol, analysis.outcome
    shown = np.flatnonzero(outcome.census.by_time)
    if not outcome.is_hazard or outcome.request.family == "gaussian" or (np.diff(shown) > 1).any():
        raise OptionError(
            'Risk curves need a hazard model of an event that ends follow-up: family="binomial" or "cox", '
            "on all rows."
        )
    late = check_entry(protocol, "a risk")
    given = (
        strategies.items()
        if isinstance(strategies, Mapping)
        else [(None, own) for own in ([strategies] if isinstance(strategies, str) else strategies)]
    )
    followed = [
        read_strategy(protocol, outcome.counted, own, shown[-1], name and str(name)) for name, own in given
    ]
    names, courses = [strategy.name for strategy in followed], [strategy.course for strategy in followed]
    if not 0 < len(names) == len(set(names)):
        raise OptionError("Give at least one strategy, and each only once.")
    world, regression = make_world(protocol, outcome), result._regression
    if isinstance(result._found, DesignError):
        analysis, regression = _among_followers(analysis, result, courses)
    analysis = analysis.noting([*late, *(note for strategy in followed for note in strategy.cautions)])
    inference, target = analysis.inference, analysis.target
    if isinstance(regression, CoxOnDurations):
        clock = regression.clock
        grid = duration_grid(clock, times, analysis.cohort.n_people)
        risks = inference.infer(RisksByDuration(regression, world, target, courses, grid.reached))
        survival = _between(risks.values, so_far(regression.risk_sets(inference.original).hazard), grid)
        areas, sizes = (
            areas_of_steps(survival, clock, grid),
            numbers_at_risk(analysis, clock, [own[0] for own in courses], grid),
        )
    else:
        grid = visit_grid(analysis.cohort.times, shown, times)
        risks = inference.infer(RisksByVisit(regression, world, target, courses, shown))
        areas, sizes = (
            areas_of_periods(risks.values, grid),
            np.array([own.followers[[shown[0], *shown]] for own in followed]),
        )
    risks = analysis.as_proportions(risks, analysis.starting(courses))
    heading = f"Risk of `{outcome.node.text}` {analysis.scheme.among}".strip()
    return RiskCurves(analysis, heading, names, grid, risks, areas, sizes, result)


def _among_followers(
    analysis: Analysis, result: Msm, courses: Sequence[Array]
) -> tuple[Analysis, Regression]:
    """Where another strategy lacks positivity, its rows must not inform the risks under these."""
    ledger, outcome = analysis.protocol.ledger, analysis.outcome
    check_positivity(analysis.protocol, partial(needs_of, ledger, courses))
    sample = outcome.sample.within(partial(follows_any, ledger, courses))
    census = take_census(analysis.cohort, sample, [])
    if ((census.by_time > 0) != (outcome.census.by_time > 0)).any():
        check_positivity(analysis.protocol)
    # The levels of a category stay those of all rows, so that the treatment keeps its meaning.
    sample = replace(sample, context=result._regression.problem.design.sample.context)
    note = Note(
        "Other strategies lack positivity, so the model was fitted only to those who follow these.",
        "strategy",
    )
    return analysis.noting([note]), regression_on(
        analysis, replace(outcome, sample=sample, census=census), result._link
    )


def _between(risks: Array, cumulative: Array, grid: Grid) -> Array:
    """Each curve's survival after every event time, filled in along the baseline hazard."""
    logs = np.log(np.maximum(1 - risks.reshape(-1, len(grid.reached)), 1e-300))
    return np.exp([np.interp(cumulative, [0, *cumulative[grid.reached]], [0, *own]) for own in logs])
