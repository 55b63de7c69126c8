"""Weighted Kaplan-Meier curves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from counterpoise.effects.analysis import Leaving, open_analysis
from counterpoise.effects.curves import RiskCurves, numbers_at_risk
from counterpoise.effects.grid import areas_of_periods, areas_of_steps, duration_grid, visit_grid
from counterpoise.effects.panels import (
    arms_as_strategies,
    as_life_table_risks,
    as_risks,
    count_followers,
    make_panels,
    need_arms,
    outcome_within,
    times_followed,
)
from counterpoise.entry import public, recorded
from counterpoise.errors import DesignError, OptionError
from counterpoise.estimators.durations import make_clock
from counterpoise.estimators.life_table import LifeTable
from counterpoise.estimators.product_limit import ProductLimit
from counterpoise.formula.expression import column, outcome_named
from counterpoise.inference.estimates import Estimates
from counterpoise.inference.estimator import Estimator
from counterpoise.inference.options import Interval, Options, Variance
from counterpoise.notes import setting
from counterpoise.protocol.kinds import Kind
from counterpoise.protocol.outcomes import Request
from counterpoise.weighting.weights import Weights, scheme_of


@recorded
@public
def kaplan_meier(
    weights: Weights,
    duration: str | None = None,
    event: str | None = None,
    *,
    times: Sequence[Any] = (),
    competing: str | None = None,
    by: str | None = None,
    kind: Kind | None = None,
    leaving: Leaving | None = None,
    interval: Interval = "corrected",
    variance: Variance = "stacked",
    cluster: str | None = None,
    strata: str | None = None,
    replicates: int | None = None,
    seed: int | None = None,
) -> RiskCurves:
    """Weighted Kaplan-Meier curves of risk (one minus survival), which need no outcome model.

    Parameters
    ----------
    weights : Weights
        Those of one decision, of clones, or of trials.
    duration : str, optional
        With one row per person, the column of follow-up times. Long data needs none.
    event : str
        The column that is 1 for the event, or a comparison such as ``"status == 2"``.
    times : list, optional
        Times to print. The last is the one for `.at()`, reports, `sensitivity` and `e_value`.
    competing : str, optional
        Another event that ends follow-up. The curves are then the cumulative incidence.
    by : str, optional
        A baseline column whose levels are the subgroups.
    kind, leaving, interval, variance, cluster, strata, replicates, seed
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
    scheme = scheme_of(weights)
    cohort, names = scheme.cohort, scheme.cohort.source.names
    need_arms(scheme, "cp.kaplan_meier")
    if event is None or (duration is None) != (cohort.time is not None):
        raise OptionError(
            "Give cp.kaplan_meier event=, and also duration= if, and only if, there is one row per person."
        )
    request = Request(
        "kaplan_meier",
        outcome_within(event, by, cohort),
        "binomial",
        duration=column(duration) if duration else None,
        kind=kind,
        leaving=leaving,
        competing=outcome_named(competing, names) if competing else None,
    )
    analysis = open_analysis(weights, request, Options(variance, cluster, replicates, seed, interval, strata))
    analysis.check_positivity()
    scheme, outcome = analysis.scheme, analysis.outcome
    order = scheme.copies.shown if scheme.copies else [*range(1, len(scheme.response.arms)), 0]
    panels = make_panels(analysis, arms_as_strategies(scheme, order), by)
    cells, places = panels.cells(scheme.ledger)

    def in_order(estimator: Estimator) -> Estimates:
        found = analysis.inference.infer(estimator)
        return found.take(np.arange(len(found.values)).reshape(cells.size, -1)[places].ravel())

    if request.duration is not None:
        clock = make_clock(
            analysis.cohort, outcome.sample, request.duration, partial(outcome.sample.numbers, request.ending)
        )
        grid = duration_grid(clock, times, scheme.protocol.cohort.n_people)
        estimator, sizes = (
            ProductLimit(outcome, clock, cells, grid.reached),
            numbers_at_risk(analysis, clock, panels, grid),
        )
        curve, hazard, _ = estimator.hazards(analysis.inference.original)
        all_ended = (
            np.cumulative_prod(1 - hazard, axis=1, include_initial=True)[places][:, grid.reached] < 1e-12
        )
        risks = as_risks(analysis, panels, in_order(estimator)).only_where(
            ((sizes[:, 1:] > 0) | all_ended).ravel()
        )
        areas = areas_of_steps(1 - curve[places], clock, grid)
    elif outcome.is_hazard:
        shown = times_followed(outcome)
        grid, risks = (
            visit_grid(analysis.cohort.times, shown, times),
            as_life_table_risks(analysis, panels, in_order(LifeTable(outcome, cells, shown)), shown),
        )
        areas, sizes = (
            areas_of_periods(risks.values, grid),
            count_followers(analysis, panels)[:, [shown[0], *shown]],
        )
    else:
        raise DesignError(
            f"Rows come after the person's `{event}`, so it does not end follow-up. To study the first "
            f"event, {setting('kaplan_meier', kind='event')}."
        )
    method = "cumulative incidence" if competing else "Kaplan-Meier risk"
    return RiskCurves(
        analysis, f"Weighted {method} of `{event}` {scheme.among}".strip(), panels, grid, risks, areas, sizes
    )
