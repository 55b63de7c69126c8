"""The effect of one decision or of some strategies: each arm's mean outcome, weighted or doubly robust."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from counterpoise.diagnostics.imbalance import arm_pairs
from counterpoise.effects.adjustment import sequential
from counterpoise.effects.analysis import Analysis, Leaving, open_analysis
from counterpoise.effects.means import Effect, Scale, effect_table
from counterpoise.effects.panels import (
    arms_as_strategies,
    as_life_table_risks,
    count_followers,
    make_panels,
    need_arms,
    outcome_within,
    times_followed,
    times_until,
)
from counterpoise.effects.standardise import model_free
from counterpoise.engine.families import Gaussian, Logistic
from counterpoise.engine.problem import Problem
from counterpoise.engine.solve import pose
from counterpoise.entry import expect, public, recorded
from counterpoise.errors import DesignError, OptionError, code
from counterpoise.estimators.augmented import Augmented
from counterpoise.estimators.means import ArmCells
from counterpoise.formula.expression import call, outcome_named
from counterpoise.formula.sample import Sample, refuse_missing, take_census
from counterpoise.formula.terms import Formula, Term, parse_formula
from counterpoise.inference.estimator import Estimator
from counterpoise.inference.options import Interval, Options, Variance
from counterpoise.notes import Note
from counterpoise.protocol.columns import check_held_fixed, name_held_columns
from counterpoise.protocol.kinds import Kind
from counterpoise.protocol.outcomes import Request
from counterpoise.weighting.weights import Weights, scheme_of


@recorded
@public
def effect(
    weights: Weights,
    outcome: str,
    *,
    scale: Scale = "difference",
    by: str | None = None,
    adjust: bool | str | None = None,
    learner: Any = None,
    time: Any = None,
    competing: str | None = None,
    kind: Kind | None = None,
    leaving: Leaving | None = None,
    interval: Interval = "corrected",
    variance: Variance = "stacked",
    cluster: str | None = None,
    strata: str | None = None,
    replicates: int | None = None,
    seed: int | None = None,
) -> Effect:
    """The mean outcome under each arm or strategy, and their difference or ratio.

    Parameters
    ----------
    weights : Weights
        Those of one decision, of clones, or of trials.
    outcome : str
        A column, or a comparison such as ``"status == 2"``. With long data, its value at `time` is used.
        For an event that ends follow-up, the result is its risk by then.
    scale : {"difference", "ratio", "odds_ratio"}
    by : str, optional
        A baseline column whose levels are the subgroups.
    adjust : str or True, optional
        Covariates for an outcome model, which makes the estimate doubly robust (AIPW). They are crossed
        with the treatment unless they already hold it. ``True`` takes the treatment model's terms. The
        model is logistic for a 0/1 outcome, and linear otherwise. For clones there is one for each time
        (TMLE), which may hold covariates that change, and to which the treatment is added as a term of its
        own.
    learner : regressor, optional
        For clones with `adjust`: any object with ``fit`` and ``predict``, cross-fitted in place of the
        regressions.
    time : optional
        By default, the last.
    competing : str, optional
        Another event that ends follow-up. The risk is then the cumulative incidence.
    kind, leaving, interval, variance, cluster, strata, replicates, seed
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
    scheme = scheme_of(weights)
    need_arms(scheme, "cp.effect")
    if learner is not None and not (adjust and scheme.copies):
        raise OptionError(
            "learner= replaces the regressions of adjust= on clones. Give both of those, or leave it out."
        )
    request = Request(
        "effect",
        outcome_within(outcome, by, scheme.cohort),
        last_only=True,
        kind=kind,
        leaving=leaving,
        stabilised=not adjust,
        competing=outcome_named(competing, scheme.cohort.source.names) if competing else None,
        time=time,
    )
    options = Options(
        variance, cluster, replicates, seed, interval, strata, sequential=bool(adjust and scheme.copies)
    )
    analysis = open_analysis(weights, request, options)
    analysis.check_positivity()
    scheme, times, arms = analysis.scheme, analysis.cohort.times, analysis.scheme.response.arms
    order = scheme.copies.shown if scheme.copies else (1, 0) if len(arms) == 2 else range(len(arms))
    panels, when = make_panels(analysis, arms_as_strategies(scheme, order), by), request.when(times)
    if time is None and analysis.outcome.is_hazard and not adjust:
        when = int(times_followed(analysis.outcome)[-1])
    cells, places = panels.cells(scheme.ledger)
    span = times_until(analysis.outcome, when)
    if not len(span):
        raise OptionError(f"Follow-up starts after {times.describe([when])}. Choose a later time=.")
    estimator, notes = (
        _doubly_robust(analysis, cells, adjust, learner)
        if adjust
        else (model_free(analysis.outcome, cells, span), [])
    )
    analysis, sizes = analysis.noting(notes), count_followers(analysis, panels)[:, when]
    means = analysis.inference.infer(estimator)
    means = means.take((places + 1) * (len(means.values) // cells.size) - 1)
    if analysis.outcome.is_hazard:
        means = as_life_table_risks(analysis, panels, means, span)
    else:
        sample = analysis.outcome.sample
        means = analysis.as_proportions(
            means.only_where(sizes > 0), lambda part: panels.followers(part) & sample.uses(part)
        )

    pairs, labels = panels.pairs, []
    if len(arms) > 2 and not scheme.copies:
        pairs = [
            (start + a, start + b)
            for start in range(0, cells.size, len(arms))
            for a, b in arm_pairs(len(arms))
        ]
        labels = [f"{scale}: {arms[a % len(arms)]} against {arms[b % len(arms)]}" for a, b in pairs]
    how = "Doubly robust" if adjust else "Weighted"
    at = f" {'by' if analysis.outcome.is_hazard else 'at'} {times.describe([when])}" if times.name else ""
    heading = (
        f"{how} effect of `{scheme.protocol.main.response.text}` on `{outcome}`{at} ({scheme.population})"
    )
    return Effect(
        analysis,
        heading,
        effect_table(means, panels, sizes, pairs, scale, labels),
        scale,
        means,
        pairs,
        panels,
        _when=when,
    )


def _doubly_robust(
    analysis: Analysis, cells: ArmCells, adjust: bool | str, learner: Any
) -> tuple[Estimator, list[Note]]:
    expect(adjust, (bool, str), "covariates as text, or True, for adjust=")
    if analysis.scheme.copies:
        estimator = sequential(
            analysis, _covariates(analysis, adjust), learner, has_subgroups=cells.n_groups > 1
        )
        how = "regressions" if learner is None else f"cross-fitted {type(learner).__name__}"
        return estimator, [
            Note(
                f"At each time, the outcome model ({how}) is {code(estimator.design.formula.text)}.",
                "adjustment",
            )
        ]
    problem = _outcome_model(analysis, adjust)
    formula = problem.design.formula
    notes = [
        Note(f"The outcome model is {code(formula.text)}.", "adjustment"),
        *name_held_columns(analysis.protocol, formula),
    ]
    return Augmented(problem, cells, analysis.target), notes


def _covariates(analysis: Analysis, adjust: bool | str) -> tuple[Term, ...]:
    if not isinstance(adjust, str):
        return analysis.protocol.main.fitted.design.formula.terms
    stated, node = (
        parse_formula(adjust, response="~" in adjust and not adjust.lstrip().startswith("~")),
        analysis.outcome.node,
    )
    if stated.response not in (None, node):
        raise OptionError(f"adjust= must model `{node.text}`. Give only the covariates.")
    return stated.terms


def _outcome_model(analysis: Analysis, adjust: bool | str) -> Problem:
    """The regression of a doubly robust estimate, crossed with the treatment unless it holds that already."""
    cohort, protocol, outcome = analysis.cohort, analysis.protocol, analysis.outcome
    if cohort.time or analysis.target.moves or protocol.main.method not in ("score", "balancing"):
        raise OptionError(
            "adjust= needs one row per person, and the ATE, ATT or ATC from cp.weigh. For long data, give "
            "it cp.clone(weights). Otherwise put the covariates in cp.msm, and use cp.contrast."
        )
    arm, node, terms = protocol.main.response, outcome.node, _covariates(analysis, adjust)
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
