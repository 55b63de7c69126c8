"""Set up the sequential regressions of a doubly robust estimate on clones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from counterpoise.effects.analysis import Analysis
from counterpoise.errors import DesignError, OptionError
from counterpoise.estimators.sequential import Sequential
from counterpoise.formula.design import make_design
from counterpoise.formula.expression import call, check_history, quote
from counterpoise.formula.learn import is_time_only
from counterpoise.formula.sample import Sample, refuse_missing, take_census
from counterpoise.formula.terms import Formula, Term
from counterpoise.protocol.copies import Clones


def sequential(analysis: Analysis, terms: Sequence[Term], learner: Any, has_subgroups: bool) -> Sequential:
    """The estimator, once it is shown that its regressions read only what precedes each row's outcome."""
    protocol, outcome, copies = analysis.protocol, analysis.outcome, analysis.scheme.copies
    assert copies is not None
    cohort, clones, ledger, request = protocol.cohort, copies.copier, protocol.ledger, outcome.request
    if not isinstance(clones, Clones) or not all(rule.is_deterministic for rule in clones.rules):
        raise OptionError(
            "adjust= is for clones whose strategies have no grace period and no shift. Leave it out."
        )
    if has_subgroups or protocol.late_entrants or cohort.gaps:
        raise OptionError(
            "On clones, adjust= needs everyone to start together and to skip no time, and takes no by=. "
            "Leave it out, or choose the people with subset=."
        )
    if learner is not None and (
        hasattr(learner, "predict_proba") or not (hasattr(learner, "fit") and hasattr(learner, "predict"))
    ):
        raise OptionError(
            "learner= must predict a mean, even for an event. Give a regressor, with fit and predict."
        )
    # Each time has a regression of its own, so functions of time add nothing.
    terms = [
        (),
        *(tuple(factor for factor in term if not is_time_only(factor, cohort.time)) for term in terms),
    ]
    treatment = protocol.main.response
    if not any(factor.current_columns & treatment.current_columns for term in terms for factor in term):
        terms.append((call("C", treatment) if protocol.response.categories else treatment,))
    formula, when = Formula(outcome.node, (), "").only(terms), request.when(cohort.times)
    later = {
        *request.ending.columns,
        *(name for source in protocol.losses for name in source.response.columns),
    }
    for factor in formula.factors:
        check_history(factor, cohort.time)
        firsts = factor.baseline_columns
        if used := later & (factor.current_columns | firsts) or set(treatment.columns) & firsts:
            raise DesignError(
                f"adjust= reads `{min(used)}` before it is known. Use lag({quote(min(used))}), or leave it "
                "out."
            )
    cohort.require(formula.columns)
    context = replace(protocol.sample.context, states={})
    sample = Sample(context).within(lambda part: ledger.reached(part) & (part.rows.time <= when))
    census = take_census(cohort, sample, [*formula.atoms, treatment])
    refuse_missing(census, "Fill in those cells, or leave the variable out of adjust=.")
    measured = sample.within(
        lambda part: ledger.analysed(part) & (outcome.is_hazard | (part.rows.time == when))
    )
    refuse_missing(
        take_census(cohort, measured, request.ending.atoms), "Fill it in, or model that with missing()."
    )
    is_binary = not cohort.total(
        lambda part: int((~np.isin(measured.numbers(outcome.node, part), (0, 1))).sum())
    )
    design = make_design(cohort, formula, sample, census.by_time > 0)
    return Sequential(outcome, design, copies.cohort.batches, when, is_binary, learner)
