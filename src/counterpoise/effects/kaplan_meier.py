"""Weighted Kaplan-Meier curves."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from counterpoise.effects.analysis import Leaving, open_analysis
from counterpoise.effects.curves import RiskCurves, numbers_at_risk
from counterpoise.effects.effect import need_arms
from counterpoise.effects.grid import areas_of_steps, duration_grid
from counterpoise.entry import expect, public, recorded
from counterpoise.errors import OptionError
from counterpoise.estimators.durations import make_clock
from counterpoise.estimators.product_limit import ProductLimit
from counterpoise.formula.expression import column, outcome_named
from counterpoise.formula.terms import Formula
from counterpoise.inference.options import Interval, Options, Variance
from counterpoise.protocol.outcomes import Request
from counterpoise.protocol.positivity import check_positivity
from counterpoise.weighting.weights import Weights, scheme_of


@recorded
@public
def kaplan_meier(
    weights: Weights,
    duration: str,
    event: str,
    *,
    times: Sequence[float] = (),
    leaving: Leaving | None = None,
    interval: Interval = "corrected",
    variance: Variance = "stacked",
    cluster: str | None = None,
    replicates: int | None = None,
    seed: int | None = None,
) -> RiskCurves:
    """Weighted Kaplan-Meier curves of risk (one minus survival), for one row per person.

    Parameters
    ----------
    weights : Weights
    duration, event : str
        The columns of follow-up times, and of whether they ended in the event. The event may be a
        comparison, such as ``"status == 2"``.
    times : list of float, optional
        Times to print. The last is the one for `.at()`, reports, `sensitivity` and `e_value`.
    leaving, interval, variance, cluster, replicates, seed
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
    protocol = scheme_of(weights).protocol
    cohort, response = protocol.cohort, protocol.response
    need_arms(protocol, "cp.kaplan_meier")
    if cohort.time:
        raise OptionError(
            'cp.kaplan_meier takes one row per person. For long data use cp.msm with family="binomial".'
        )
    formula = Formula(outcome_named(event, cohort.source.names), ((),), event)
    request = Request("kaplan_meier", formula, "binomial", duration=column(duration), leaving=leaving)
    analysis = open_analysis(weights, request, Options(variance, cluster, replicates, seed, interval))
    check_positivity(protocol)
    clock = make_clock(cohort, analysis.outcome.sample, column(duration), analysis.outcome.values)
    grid, arms = duration_grid(clock, times, cohort.n_people), [*range(1, len(response.arms)), 0]
    estimator = ProductLimit(analysis.outcome, clock, protocol.ledger, arms, grid.reached)
    risks, sizes = analysis.inference.infer(estimator), numbers_at_risk(analysis, clock, arms, grid)
    risks = analysis.as_proportions(risks, analysis.starting([np.array([arm]) for arm in arms]))
    hazards, _ = estimator.hazards(analysis.inference.original)
    return RiskCurves(
        analysis,
        _heading=f"Weighted Kaplan-Meier risk of `{event}` {analysis.scheme.among}".strip(),
        _names=[f"{response.node.text} = {response.arms[arm]}" for arm in arms],
        _grid=grid,
        _risks=risks.only_where((sizes[:, 1:].ravel() > 0) | (risks.values > 1 - 1e-12)),
        _areas=areas_of_steps(np.cumulative_prod(1 - hazards, axis=1, include_initial=True), clock, grid),
        _sizes=sizes,
    )
