"""The effect of one decision: each arm's mean outcome, weighted or doubly robust."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from counterpoise.diagnostics.imbalance import arm_pairs
from counterpoise.effects.analysis import Analysis, Leaving, open_analysis
from counterpoise.effects.means import Effect, Scale, effect_table
from counterpoise.engine.families import Gaussian, Logistic
from counterpoise.engine.problem import Problem
from counterpoise.engine.solve import pose
from counterpoise.entry import expect, public, recorded
from counterpoise.errors import DesignError, OptionError, code, count
from counterpoise.estimators.augmented import Augmented
from counterpoise.estimators.means import ArmCells, Means
from counterpoise.formula.expression import Node, call, column, outcome_named
from counterpoise.formula.learn import Categories, learn
from counterpoise.formula.sample import Sample, refuse_missing, take_census
from counterpoise.formula.terms import Formula, parse_formula
from counterpoise.inference.estimator import Estimator
from counterpoise.inference.options import Interval, Options, Variance
from counterpoise.notes import Note
from counterpoise.protocol.columns import check_held_fixed, name_held_columns
from counterpoise.protocol.kinds import Kind
from counterpoise.protocol.outcomes import Request
from counterpoise.protocol.positivity import check_positivity
from counterpoise.protocol.protocol import Protocol
from counterpoise.result import with_keys
from counterpoise.weighting.weights import Weights, scheme_of

_MOST_CELLS = 200


@recorded
@public
def effect(
    weights: Weights,
    outcome: str,
    *,
    scale: Scale = "difference",
    by: str | None = None,
    adjust: bool | str | None = None,
    kind: Kind | None = None,
    leaving: Leaving | None = None,
    interval: Interval = "corrected",
    variance: Variance = "stacked",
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
    kind, leaving, interval, variance, cluster, replicates, seed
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
    expect(outcome, str, "the name of the outcome's column")
    protocol = scheme_of(weights).protocol
    need_arms(protocol, "cp.effect")
    cohort, response = protocol.cohort, protocol.response
    subgroup = None if by is None else call("C", call("baseline", column(by)) if cohort.time else column(by))
    formula = Formula(
        outcome_named(outcome, cohort.source.names), ((), *([(subgroup,)] if subgroup else [])), outcome
    )
    request = Request("effect", formula, last_only=True, kind=kind, leaving=leaving, stabilised=not adjust)
    analysis = open_analysis(weights, request, Options(variance, cluster, replicates, seed, interval))
    check_positivity(analysis.protocol)
    cells, levels = _cells(analysis, subgroup)
    estimator: Estimator = Means(analysis.outcome, cells)
    if adjust:
        problem = _outcome_model(analysis, adjust)
        estimator = Augmented(problem, cells, analysis.target)
        analysis = analysis.noting(
            [
                Note(f"The outcome model is {code(problem.design.formula.text)}.", "adjustment"),
                *name_held_columns(protocol, problem.design.formula),
            ]
        )
    sample, arms = analysis.outcome.sample, response.arms
    sizes = cohort.total(lambda part: (cells.flags(part) & sample.uses(part)).sum(axis=1))
    means = analysis.inference.infer(estimator).only_where(sizes > 0)
    means = analysis.as_proportions(means, lambda part: cells.flags(part) & sample.uses(part))

    starts, binary = range(0, cells.size, len(arms)), len(arms) == 2
    shown = [start + arm for start in starts for arm in ((1, 0) if binary else range(len(arms)))]
    means, versus = means.take(shown), [(0, 1)] if binary else arm_pairs(len(arms))
    pairs = [(start + a, start + b) for start in starts for a, b in versus]
    labels = [scale if binary else f"{scale}: {arms[a]} against {arms[b]}" for _ in starts for a, b in versus]
    names = [f"{response.node.text} = {arms[j % len(arms)]}" for j in shown]
    table = effect_table(means, names, sizes[shown], pairs, labels, scale)
    if by is not None and levels is not None:
        group = np.array([*range(cells.size), *(a for a, _ in pairs)]) // len(arms)
        table = with_keys([levels.series(by).gather(group)], table)[np.argsort(group, kind="stable")]
    how = "Doubly robust" if adjust else "Weighted"
    heading = f"{how} effect of `{response.node.text}` on `{outcome}` ({analysis.scheme.population})"
    return Effect(analysis, heading, table, scale, means, pairs)


def need_arms(protocol: Protocol, what: str) -> None:
    """Refuse weights that are not of one decision between arms."""
    if not (protocol.one_decision and protocol.response.arms):
        raise OptionError(
            f"{what} compares the arms of one decision. Use cp.msm, and then cp.contrast or cp.risk_curves."
        )


def _cells(analysis: Analysis, subgroup: Node | None) -> tuple[ArmCells, Categories | None]:
    protocol, outcome = analysis.protocol, analysis.outcome
    cells = ArmCells(protocol.ledger, len(protocol.response.arms))
    if subgroup is None:
        return cells, None
    check_held_fixed(protocol, outcome.formula, declared=True)
    sample = learn(analysis.cohort, outcome.sample, [subgroup], outcome.census.by_time > 0)
    levels = sample.context.states[subgroup]
    if len(levels.names) * cells.n_arms > _MOST_CELLS:
        raise OptionError(
            f"`{subgroup.columns[0]}` has {count(len(levels.names), 'level')}, too many for subgroups. "
            "Group them, or use cp.msm."
        )
    return replace(
        cells,
        n_groups=len(levels.names),
        subgroups=lambda part: levels.codes(sample.scope(part).value(subgroup)),
    ), levels


def _outcome_model(analysis: Analysis, adjust: bool | str) -> Problem:
    """The regression of a doubly robust estimate, crossed with the treatment unless it holds that already."""
    expect(adjust, (bool, str), "covariates as text, or True, for adjust=")
    cohort, protocol, outcome = analysis.cohort, analysis.protocol, analysis.outcome
    if cohort.time or analysis.target.moves or protocol.main.method not in ("score", "balancing"):
        raise OptionError(
            "adjust= needs one row per person, and the ATE, ATT or ATC from cp.weigh. Otherwise put the "
            "covariates in cp.msm, and use cp.contrast."
        )
    arm, node, terms = protocol.main.response, outcome.node, protocol.main.fitted.design.formula.terms
    if isinstance(adjust, str):
        stated = parse_formula(adjust, response="~" in adjust and not adjust.lstrip().startswith("~"))
        if stated.response not in (None, node):
            raise OptionError(f"adjust= must model `{node.text}`. Give only the covariates.")
        terms = stated.terms
    if not any(arm in factor.walk() for term in terms for factor in term):
        factor = call("C", arm) if protocol.response.categories else arm
        terms = (*terms, (factor,), *((factor, *term) for term in terms if term))
    formula = Formula(node, (), "").only(terms)
    if any(node in factor.walk() for factor in formula.factors):
        raise DesignError(f"adjust= holds the outcome `{node.text}`. Give only baseline covariates.")
    cohort.require(formula.columns)
    context = replace(outcome.sample.context, fills=protocol.sample.context.fills)
    followed = take_census(cohort, Sample(context).within(protocol.ledger.followed), formula.atoms)
    refuse_missing(followed, "Fill in those cells, or leave the variable out of adjust=.")
    check_held_fixed(protocol, formula, declared=True)
    binary = not cohort.total(lambda part: int((~np.isin(outcome.values(part), (0, 1))).sum()))
    sample = replace(outcome.sample, context=context)
    return pose(
        cohort, formula, sample, outcome.census, Logistic() if binary else Gaussian(), outcome.values, None
    )
