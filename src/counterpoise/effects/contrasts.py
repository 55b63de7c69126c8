"""Compare the mean outcome under two strategies, from a marginal structural model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from counterpoise.effects.analysis import analysis_of
from counterpoise.effects.means import Effect, Scale, effect_table
from counterpoise.effects.msm import Msm
from counterpoise.entry import expect, public, recorded
from counterpoise.errors import OptionError
from counterpoise.estimators.standardised import Standardised
from counterpoise.inference.options import Interval
from counterpoise.protocol.strategies import Given, read_strategy
from counterpoise.protocol.timing import check_entry
from counterpoise.protocol.world import make_world


@recorded
@public
def contrast(
    result: Msm,
    a: Given = "always",
    b: Given = "never",
    *,
    time: Any = None,
    scale: Scale = "difference",
    interval: Interval | None = None,
) -> Effect:
    """Compare the mean outcome under two treatment strategies.

    The means are standardised over the model's baseline covariates.

    Parameters
    ----------
    result : Msm
    a, b : strategy
        ``"always"``, ``"never"``, one arm or dose, or a sequence with a value for each time.
    time : optional
        The time of the outcome. By default, the last.
    scale : {"difference", "ratio", "odds_ratio"}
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
    late = check_entry(protocol, "the outcome under a strategy")
    strategies = [read_strategy(protocol, outcome.counted, given, when) for given in (a, b)]
    world = make_world(protocol, outcome)
    analysis = analysis.noting([*late, *(note for strategy in strategies for note in strategy.cautions)])
    courses, names = [strategy.course for strategy in strategies], [strategy.name for strategy in strategies]
    means = analysis.inference.infer(
        Standardised(result._regression, world, analysis.target, courses, np.array([when]))
    )
    means = analysis.as_proportions(means, analysis.starting(courses))
    table = effect_table(
        means, names, np.array([own.followers[when] for own in strategies]), [(0, 1)], [scale], scale
    )
    at = f" at {times.describe([when])}" if times.name else ""
    heading = f"Mean `{outcome.node.text}`{at}: {names[0]} against {names[1]} {analysis.scheme.among}".strip()
    at_that_time = replace(outcome, sample=outcome.sample.within(lambda part: part.rows.time == when))
    return Effect(replace(analysis, outcome=at_that_time), heading, table, scale, means, [(0, 1)], result)
