"""Weighted Kaplan-Meier curves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.effects.arms import ArmCells, one_decision_model
from counterpoise.effects.checks import check_design
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.durations import from_then_on, make_clock, so_far
from counterpoise.effects.grid import duration_grid, still_followed
from counterpoise.effects.inference import Estimates, Inference, choose_inference
from counterpoise.effects.outcomes import check_range, outcome_rows, undecided
from counterpoise.engine.solution import RowScores
from counterpoise.entry import expect, public
from counterpoise.errors import OptionError
from counterpoise.formula.expression import column, outcome_named
from counterpoise.formula.learn import Categories
from counterpoise.formula.matrix import pieces
from counterpoise.formula.terms import Formula
from counterpoise.result import Array
from counterpoise.weighting.recipes import Weighing
from counterpoise.weighting.weights import Weights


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
        The columns of follow-up times, and of whether they ended in the event. The event may be a
        comparison, such as ``"status == 2"``.
    times : list of float, optional
        Times to print. The last is the one for `.at()`, reports, `sensitivity` and `e_value`.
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
    weights, cohort = inference.weights, inference.cohort
    node = outcome_named(event, cohort.source.names)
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
    grid, cells = duration_grid(clock, times, cohort.n_people), ArmCells(fitted, None, Categories(("",)))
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
    sizes = still_followed(weights, clock, [np.array([arm]) for arm in order], grid)
    values, notes = (
        np.where((sizes[:, 1:].ravel() > 0) | (survival.ravel() < 1e-12), 1 - survival.ravel(), np.nan),
        list[str](),
    )
    if inference.kind == "bootstrap":
        draws, notes = inference.bootstrap(lambda own: 1 - curves(own)[0].ravel())
        risks = Estimates(values, draws=np.array(draws))
    else:
        noise = so_far(hazard / survivors)

        def equation(part: Partition) -> Iterator[RowScores]:
            rows, events, n_times = sample.rows(part), sample.numbers(node, part), len(grid.reached)
            for i, w in enumerate(by_arm(weighing, part)):
                for _, piece in pieces(rows):
                    reached = clock.reached(part)[piece]
                    jumps = np.where(w[piece] > 0, events[piece] / survivors[i, reached - 1], 0)
                    # Until a person leaves, their residual is that of everyone at risk.
                    left = reached <= grid.reached[:, None]
                    residual = np.where(left, jumps - noise[i, reached], -noise[i, grid.reached, None])
                    residual *= survival[i, :, None] * w[piece]
                    where = rows.positions(piece), rows.people(piece)
                    yield RowScores(0, *where, i * n_times + np.arange(n_times), residual)

        risks = Estimates(values, inference.covariance(inference.influence(equation, len(values))))

    def redo(other: Weights) -> RiskCurves:
        return _kaplan_meier(replace(inference, weights=other), duration, event, times)

    names = [f"{fitted.response.node.text} = {fitted.response.arms[arm]}" for arm in order]
    return RiskCurves(
        f"Weighted Kaplan-Meier risk of `{event}`",
        event,
        (*undecided(weights), *notes, *cautions, *grid.notes),
        inference,
        names,
        grid,
        risks,
        sizes,
        redo,
    )
