"""Compare the mean outcome under two strategies, from a marginal structural model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import numpy as np

from counterpoise.effects.analysis import analysis_of
from counterpoise.effects.means import Effect, Scale, effect_table
from counterpoise.effects.msm import Msm
from counterpoise.effects.panels import as_risks, count_followers, make_panels, read_strategies
from counterpoise.effects.pooling import pool
from counterpoise.effects.standardise import check_subgroups, standardiser
from counterpoise.entry import expect, public, recorded
from counterpoise.errors import OptionError
from counterpoise.inference.options import Interval
from counterpoise.protocol.strategies import Given
from counterpoise.protocol.timing import check_entry


@recorded
@public
def contrast(
    result: Msm,
    a: Given | None = None,
    b: Given | None = None,
    *,
    time: Any = None,
    scale: Scale = "difference",
    by: str | None = None,
    interval: Interval | None = None,
) -> Effect:
    """Compare the mean outcome under two treatment strategies.

    The means are standardised over the model's baseline covariates.

    Parameters
    ----------
    result : Msm
    a, b : strategy, optional
        ``"always"``, ``"never"``, one arm or dose, or a sequence with a value for each time. By default,
        always against never. For clones and trials, name their strategies; by default each is compared with
        the last.
    time : optional
        The time of the outcome. By default, the last.
    scale : {"difference", "ratio", "odds_ratio"}
    by : str, optional
        A baseline column of the model, whose levels are the subgroups.
    interval : {"corrected", "wald"}, optional
        By default, the model's own.

    Returns
    -------
    Effect
        `n` is how many people followed each strategy up to that time.

    Examples
    --------
    >>> import counterpoise as cp
    >>> visits = cp.simulate(2000, seed=1)
    >>> model = cp.fit("a ~ C(t) * l + lag(a) + age * sex", visits, id="id", time="t")
    >>> result = cp.msm("y ~ C(t) + cum(a)", cp.weigh(model))
    >>> cp.contrast(result, "always", [0, 0, 0, 1, 1]).table["term"].to_list()
    ['always', '0,0,0,1,1', 'difference']
    """
    expect(result, Msm, "a result from cp.msm")
    if result._imputations:
        return cast(
            Effect,
            pool(
                [
                    contrast(own, a, b, time=time, scale=scale, by=by, interval=interval)
                    for own in result._imputations
                ]
            ),
        )
    analysis, design = analysis_of(result).with_interval(interval), result._regression.problem.design
    protocol, outcome, times = analysis.protocol, analysis.outcome, analysis.cohort.times
    if outcome.is_hazard:
        raise OptionError("This model is of a hazard, whose mean is not a risk. Use cp.risk_curves.")
    if time is not None and times.name is None:
        raise OptionError("This study has no times. Leave time= out.")
    when = int(np.flatnonzero(design.active)[-1]) if time is None else times.position(time)
    if not design.active[when]:
        raise OptionError(
            f"The outcome model has no rows at {times.describe([when])}. Choose a time that it was fitted to."
        )
    copies = analysis.scheme.copies
    late = [] if copies else check_entry(protocol, "the outcome under a strategy")
    first, last = (
        (copies.names[copies.shown[0]], copies.names[copies.shown[-1]]) if copies else ("always", "never")
    )
    given = (
        None
        if a is None and b is None
        else [(None, first if a is None else a), (None, last if b is None else b)]
    )
    strategies = read_strategies(analysis, given, when)
    analysis = analysis.noting(
        [*late, *check_subgroups(analysis, by), *(note for own in strategies for note in own.cautions)]
    )
    panels = make_panels(analysis, strategies, by)
    means = analysis.inference.infer(standardiser(analysis, result._outcome_model, panels, np.array([when])))
    means = as_risks(analysis, panels, means)
    table = effect_table(means, panels, count_followers(analysis, panels)[:, when], panels.pairs, scale)
    at = f" at {times.describe([when])}" if times.name else ""
    versus = f": {strategies[0].name} against {strategies[1].name}" if len(strategies) == 2 else ""
    heading = f"Mean `{outcome.node.text}`{at}{versus} {analysis.scheme.among}".strip()
    at_that_time = replace(outcome, sample=outcome.sample.at_time(when))
    return Effect(
        replace(analysis, outcome=at_that_time),
        heading,
        table,
        scale,
        means,
        panels.pairs,
        panels,
        result,
        when,
    )
