"""Risk curves from a hazard model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from counterpoise.effects.analysis import Analysis, analysis_of
from counterpoise.effects.curves import RiskCurves, numbers_at_risk
from counterpoise.effects.grid import Grid, areas_of_periods, areas_of_steps, duration_grid, visit_grid
from counterpoise.effects.msm import Msm, outcome_model
from counterpoise.effects.panels import as_risks, count_followers, make_panels, read_strategies
from counterpoise.effects.pooling import pool
from counterpoise.effects.standardise import OutcomeModel, check_subgroups, standardiser
from counterpoise.entry import expect, public, recorded
from counterpoise.errors import DesignError, OptionError
from counterpoise.estimators.cox import CoxOnDurations
from counterpoise.estimators.durations import so_far
from counterpoise.formula.sample import take_census
from counterpoise.inference.options import Interval
from counterpoise.notes import Note
from counterpoise.protocol.positivity import check_positivity
from counterpoise.protocol.strategies import Given, follows_any, needs_of
from counterpoise.protocol.timing import check_entry
from counterpoise.result import Array


@recorded
@public
def risk_curves(
    result: Msm,
    strategies: Sequence[Given] | Mapping[str, Given] | None = None,
    *,
    times: Sequence[Any] = (),
    by: str | None = None,
    interval: Interval | None = None,
) -> RiskCurves:
    """The risk of the event over time under each strategy, standardised over baseline covariates.

    Parameters
    ----------
    result : Msm
        A pooled logistic or Cox model.
    strategies : list or dict, optional
        Each is ``"always"``, ``"never"``, one arm or dose, or a sequence with a value for each time.
        A dict names them. The last is the reference for comparisons. By default, always and never. For clones
        and trials, name their strategies; by default, all of them.
    times : list, optional
        Times to print. The last is the one for `.at()`, reports, `sensitivity` and `e_value`.
    by : str, optional
        A baseline column of the model, whose levels are the subgroups.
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
    if result._imputations:
        return cast(
            RiskCurves,
            pool(
                [
                    risk_curves(own, strategies, times=times, by=by, interval=interval)
                    for own in result._imputations
                ]
            ),
        )
    analysis = analysis_of(result).with_interval(interval)
    protocol, outcome = analysis.protocol, analysis.outcome
    shown = np.flatnonzero(outcome.census.by_time)
    if not outcome.is_hazard or outcome.request.family == "gaussian" or (np.diff(shown) > 1).any():
        raise OptionError(
            'Risk curves need a hazard model of an event that ends follow-up: family="binomial" or "cox", '
            "on all rows."
        )
    late = [] if analysis.scheme.copies else check_entry(protocol, "a risk")
    followed, model = read_strategies(analysis, _named(strategies), shown[-1]), result._outcome_model
    if not 0 < len(followed) == len({own.name for own in followed}):
        raise OptionError("Give at least one strategy, and each only once.")
    if isinstance(result._found, DesignError):
        analysis, model = _among_followers(analysis, result, [own.course for own in followed])
    analysis = analysis.noting(
        [*late, *check_subgroups(analysis, by), *(note for own in followed for note in own.cautions)]
    )
    inference, panels = analysis.inference, make_panels(analysis, followed, by)
    if isinstance(model.event, CoxOnDurations):
        clock = model.event.clock
        grid = duration_grid(clock, times, analysis.cohort.n_people)
        risks = inference.infer(standardiser(analysis, model, panels, grid.reached))
        survival = _between(risks.values, so_far(model.event.risk_sets(inference.original).hazard), grid)
        areas, sizes = areas_of_steps(survival, clock, grid), numbers_at_risk(analysis, clock, panels, grid)
    else:
        grid = visit_grid(analysis.cohort.times, shown, times)
        risks = inference.infer(standardiser(analysis, model, panels, shown))
        areas, sizes = (
            areas_of_periods(risks.values, grid),
            count_followers(analysis, panels)[:, [shown[0], *shown]],
        )
    heading = f"Risk of `{outcome.node.text}` {analysis.scheme.among}".strip()
    return RiskCurves(
        analysis, heading, panels, grid, as_risks(analysis, panels, risks), areas, sizes, result
    )


def _named(strategies: Sequence[Given] | Mapping[str, Given] | None) -> list[tuple[str | None, Given]] | None:
    if isinstance(strategies, Mapping):
        return [(str(name), own) for name, own in strategies.items()]
    return (
        None
        if strategies is None
        else [(None, own) for own in ([strategies] if isinstance(strategies, str) else strategies)]
    )


def _among_followers(
    analysis: Analysis, result: Msm, courses: Sequence[Array]
) -> tuple[Analysis, OutcomeModel]:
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
    return analysis.noting([note]), outcome_model(
        analysis, replace(outcome, sample=sample, census=census), result._link
    )


def _between(risks: Array, cumulative: Array, grid: Grid) -> Array:
    """Each curve's survival after every event time, filled in along the baseline hazard."""
    logs = np.log(np.maximum(1 - risks.reshape(-1, len(grid.reached)), 1e-300))
    return np.exp([np.interp(cumulative, [0, *cumulative[grid.reached]], [0, *own]) for own in logs])
