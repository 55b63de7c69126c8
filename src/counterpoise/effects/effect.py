"""The effect of one decision: each arm's mean outcome, weighted or doubly robust."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.effects.arms import ArmCells, one_decision_model, weighted_rows
from counterpoise.effects.checks import check_design
from counterpoise.effects.contrasts import SCALES, Effect, compared, effect_table
from counterpoise.effects.doubly_robust import doubly_robust
from counterpoise.effects.inference import Estimates, Inference, choose_inference
from counterpoise.effects.outcomes import outcome_rows, undecided
from counterpoise.entry import expect, public
from counterpoise.errors import OptionError, check_choice, count
from counterpoise.formula.expression import Node, call, column, outcome_named
from counterpoise.formula.learn import Categories, learn
from counterpoise.formula.sample import Sample
from counterpoise.formula.terms import Formula
from counterpoise.result import Array, with_keys
from counterpoise.weighting.recipes import Weighing
from counterpoise.weighting.weights import Weights


@public
def effect(
    weights: Weights,
    outcome: str,
    *,
    scale: str = "difference",
    by: str | None = None,
    adjust: bool | str | None = None,
    variance: str = "stacked",
    cluster: str | None = None,
    replicates: int | None = None,
    seed: int | None = None,
) -> Effect:
    """Each arm's mean outcome, and their difference or ratio, for one decision.

    Parameters
    ----------
    weights : Weights
    outcome : str
        A column, or a comparison such as ``"status == 2"``. With long data, its value at the study's final
        time is used.
    scale : {"difference", "ratio", "odds_ratio"}
    by : str, optional
        A baseline column whose levels are the subgroups.
    adjust : str or True, optional
        Covariates for an outcome model, which makes the estimate doubly robust (AIPW). They are crossed
        with the treatment unless they already hold it. ``True`` takes the treatment model's terms. The
        model is logistic for a 0/1 outcome, and linear otherwise.
    variance, cluster, replicates, seed
        As in `msm`.

    Returns
    -------
    Effect

    Examples
    --------
    >>> import counterpoise as cp
    >>> weights = cp.weigh(cp.fit("a ~ l + age * sex", cp.simulate(2000, times=1, seed=1)))
    >>> cp.effect(weights, "y", adjust="l + age").table["term"].to_list()
    ['a = 1', 'a = 0', 'difference']
    """
    check_choice("scale", scale, SCALES)
    expect(outcome, str, "the name of the outcome's column")
    return _effect(choose_inference(weights, variance, cluster, replicates, seed), outcome, scale, by, adjust)


def _effect(
    inference: Inference, outcome: str, scale: str, by: str | None, adjust: bool | str | None
) -> Effect:
    weights, cohort = inference.weights, inference.cohort
    node = outcome_named(outcome, cohort.source.names)
    fitted = one_decision_model(weights, "cp.effect").fitted
    if by is not None:
        expect(by, str, "the name of a column for by=")
    subgroup = None if by is None else call("C", column(by))
    formula = Formula(node, ((), *([(subgroup,)] if subgroup else [])), outcome)
    sample, census = outcome_rows(weights, formula, True)
    cautions = check_design(weights, formula, sample, True, stabilised=not adjust)
    levels = (
        learn(cohort, sample, [subgroup], census.by_time > 0).context.states[subgroup]
        if subgroup
        else Categories(("",))
    )
    cells, arms, name = ArmCells(fitted, subgroup, levels), fitted.response.arms, fitted.response.node.text
    if cells.size > 200:
        raise OptionError(
            f"`{by}` has {count(len(levels.names), 'level')}, too many for subgroups. Group them, or use "
            "cp.msm."
        )
    sizes = cohort.total(lambda part: (cells.flags(part) & sample.uses(part)).sum(axis=1))
    if adjust:
        means, notes = doubly_robust(inference, cells, sample, census, node, adjust)
    else:
        means, notes = _weighted(inference, cells, sample, node)
    means = means._replace(values=np.where(sizes > 0, means.values, np.nan))

    binary = len(arms) == 2
    shown = [
        group + arm
        for group in range(0, cells.size, len(arms))
        for arm in ((1, 0) if binary else range(len(arms)))
    ]
    means, sizes = means.linear(np.eye(cells.size)[shown]), sizes[shown]
    versus = [(0, 1)] if binary else [(b, a) for a in range(len(arms)) for b in range(a + 1, len(arms))]
    pairs = [(group + a, group + b) for group in range(0, cells.size, len(arms)) for a, b in versus]
    labels = [scale if binary else f"{scale}: {arms[a]} against {arms[b]}" for a, b in versus] * len(
        levels.names
    )
    table = effect_table(
        means, [f"{name} = {arms[j % len(arms)]}" for j in shown], sizes, pairs, labels, scale
    )
    if by is not None:
        group = np.array([*range(cells.size), *(a for a, _ in pairs)]) // len(arms)
        table = with_keys([levels.series(by).gather(group)], table)[np.argsort(group, kind="stable")]

    def redo(other: Weights) -> Effect:
        return _effect(replace(inference, weights=other), outcome, scale, by, adjust)

    heading = (
        f"{'Doubly robust' if adjust else 'Weighted'} effect of `{name}` on `{outcome}` ({weights.estimand})"
    )
    return Effect(
        heading,
        table,
        [inference.description, *undecided(weights), *notes, *cautions, *compared(means, pairs, scale).notes],
        inference,
        scale,
        means,
        pairs,
        (sample, node),
        redo,
    )


def _outcome(sample: Sample, node: Node, part: Partition) -> Array:
    return part.spread(sample.rows(part), sample.numbers(node, part))


def _weighted(
    inference: Inference, cells: ArmCells, sample: Sample, node: Node
) -> tuple[Estimates, list[str]]:
    def means(weighing: Weighing) -> tuple[Array, Array]:
        def sums(part: Partition) -> Array:
            w = weighing.values(part) * sample.uses(part)
            return np.asarray(np.array([w * _outcome(sample, node, part), w]) @ cells.flags(part).T)

        totals, sizes = inference.cohort.total(sums)
        with np.errstate(invalid="ignore"):
            return np.asarray(totals / sizes), sizes

    weighing = inference.weights.weighing
    values, sizes = means(weighing)
    if inference.kind == "bootstrap":
        draws, notes = inference.bootstrap(lambda own: means(own)[0])
        return Estimates(values, draws=np.array(draws)), notes

    def scores(part: Partition) -> Array:
        deviations = (_outcome(sample, node, part) - values[:, None]) / sizes[:, None]
        return np.where(cells.flags(part), deviations * weighing.values(part), 0)

    return Estimates(
        values, inference.covariance(inference.influence(partial(weighted_rows, sample, scores), cells.size))
    ), []
