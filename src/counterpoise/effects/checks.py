"""Mistakes in pairing weights with an outcome model that would bias the estimate without any sign."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort, Examples, examples, tally
from counterpoise.data.partition import Partition
from counterpoise.diagnostics.positivity import failures
from counterpoise.effects.numerators import check_numerator, same_at_baseline
from counterpoise.errors import DesignError, count, warn
from counterpoise.formula.expression import Node, column, quote
from counterpoise.formula.sample import Sample
from counterpoise.formula.terms import Formula
from counterpoise.models.checks import labelled_numbers
from counterpoise.models.variables import Role, find_roles
from counterpoise.reading.values import as_numbers
from counterpoise.result import Array
from counterpoise.weighting.recipes import LOSS_AFTER, LOSS_BEFORE, TREATMENT
from counterpoise.weighting.weights import Source, Weights


def check_design(
    weights: Weights, formula: Formula, sample: Sample, last_only: bool, *, stabilised: bool = True
) -> list[str]:
    """Refuse what would be biased. Warn of what may be, and return those warnings.

    An estimator that divides the numerators out again is not `stabilised`.
    """
    outcome, cohort = formula.response, weights.cohort
    assert outcome is not None
    treatment = weights.treatment.model.fitted.response.node if weights.treatment else None
    roles = find_roles(cohort, sample, formula.atoms, treatment)
    cautions = labelled_numbers(cohort, formula)
    arms = weights.model.fitted.response.categories
    if treatment and treatment in formula.factors and arms and arms.numbers is not None and not cautions:
        cautions.append(
            f"`{treatment.text}` has {len(arms.names)} arms, but enters as one straight line. Write "
            f"C({treatment.source}) to compare the arms, or I({treatment.source}) if a trend is meant."
        )
    for source in weights.sources:
        if problem := failures(source.model, weights.estimand if source.stage == TREATMENT else None):
            raise DesignError(problem)
        _check_outcome_timing(cohort, source, outcome, sample)
        if source.numerator and stabilised:
            cautions += check_numerator(weights, source, formula, roles, treatment)
    if weights.treatment:
        cautions += _check_rows_not_at_risk(weights, roles)
        cautions += [
            f"`{node.text}` changes over time and is not a function of the treatment. If treatment affects "
            f"it, adjusting for it biases the estimate. Use baseline({node.source}), or leave it to the "
            "weights."
            for node, role in roles.items()
            if role.kind == "varying"
        ]
        if not (
            last_only or weights.model.one_decision or any(role.kind == "time" for role in roles.values())
        ):
            cautions.append(
                "The outcome is repeated, but the model has no time term, so a trend over time could pass "
                f"for an effect. Add C({cohort.time})."
            )
    for caution in cautions:
        warn(caution)
    return cautions


def _check_rows_not_at_risk(weights: Weights, roles: Mapping[Node, Role]) -> list[str]:
    """The weights cover decisions made at risk. Elsewhere, treatment must follow from time and history."""
    cohort, model, weighing = weights.cohort, weights.model, weights.weighing
    sample, response, condition = model.fitted.sample, model.fitted.response, model.fitted.sample.condition
    followed = any(
        role.kind in ("treatment", "past", "running") and node.op != "baseline"
        for node, role in roles.items()
    )
    if condition is None or cohort.time is None or not followed:
        return []

    baselines = [node for node, role in roles.items() if "baseline" in (role.kind, node.op)]
    if (start := unweighted_start(weights)) and not any(
        same_at_baseline(cohort, sample, response.node, own) for own in baselines
    ):
        raise DesignError(f"{start}, or add baseline({response.node.source}) to the outcome model.")

    def survey(part: Partition) -> tuple[Examples, Examples, set[tuple[float, ...]]]:
        a = response.everywhere(sample.scope(part))
        before = part.lag(a, np.nan)
        idle = ~sample.uses(part) & (weighing.values(part) > 0) & np.isfinite(before + a)
        changed = idle & (a != before)
        courses = pl.DataFrame(
            [v[idle].astype(float) for v in (part.rows.time, before, part.cum(a) - a, a)]
        ).unique()
        return examples(part, idle), examples(part, changed), set(courses.head(100_000).rows())

    idle, changed, courses = cohort.total(survey)
    kinds = find_roles(cohort, sample, condition.atoms, response.node)
    for node in (node for node, role in kinds.items() if role.has_start and not model.one_decision):
        if not any(same_at_baseline(cohort, sample, node, own) for own in baselines):
            raise DesignError(
                f"By `{node.text}`, some people were treated before their first row, and no weight makes "
                f"them like the others. Restrict the study to new users, or add baseline({node.source}) to "
                "the outcome model."
            )
    covariates = (
        []
        if model.one_decision
        else [node.text for node, role in kinds.items() if role.kind in ("baseline", "varying")]
    )
    name, (n, example) = response.node.source, tally(changed)
    if changed and covariates:
        raise DesignError(
            f"`{name}` is changed without a decision on {count(n, 'row')}, for example {example}, "
            f"depending on `{covariates[0]}`. No weights can stand in for the other arm there, so the "
            "estimate would be confounded. Restrict the study to people who are always eligible, or "
            "censor them when they stop being so."
        )
    if changed and len({course[:-1] for course in courses}) < len(courses):
        raise DesignError(
            f"`{name}` changes on {count(n, 'row')} outside at_risk, for example {example}, and the "
            f"weights do not cover those decisions. Model them too, or use baseline({name}) for the effect "
            "of the first one."
        )
    caution = (
        f"Whether a decision is made depends on `{''.join(covariates[:1])}`, so not everyone could follow "
        "every strategy. If that also affects the outcome, the estimate is confounded."
    )
    return [caution] if idle and covariates else []


def unweighted_start(weights: Weights) -> str | None:
    """In words, the first rows whose treatment differs although no model covers it."""
    cohort, weighing = weights.cohort, weights.weighing
    sample, response = weights.model.fitted.sample, weights.model.fitted.response
    if sample.condition is None or weights.model.one_decision:
        return None

    def unmodelled(part: Partition) -> tuple[Examples, set[float]]:
        a = response.everywhere(sample.scope(part))
        idle = part.is_first() & ~sample.uses(part) & (weighing.values(part) > 0) & np.isfinite(a)
        return examples(part, idle), set(np.unique(a[idle])[:2].tolist())

    rows, arms = cohort.total(unmodelled)
    n, example = tally(rows)
    message = (
        f"`{response.node.source}` differs among {count(n, 'first row')} outside at_risk, for "
        f"example {example}, "
        'and the weights do not cover that decision. Model it too, with at_risk="first() or ..."'
    )
    return message if len(arms) > 1 else None


def _check_outcome_timing(cohort: Cohort, source: Source, outcome: Node, sample: Sample) -> None:
    fitted = source.model.fitted
    name = fitted.response.node.text
    used = {own for factor in fitted.design.formula.factors for own in factor.current_columns}
    response = fitted.response.node
    if source.stage == TREATMENT or response.op == "column" or response == outcome:
        used |= response.current_columns  # one status column may well tell both loss and the event
    if source.stage != LOSS_AFTER and used & outcome.current_columns:
        # A change score may hold a covariate, as long as it holds something later too.
        roles = find_roles(cohort, sample, [column(own) for own in outcome.current_columns], None)
        varying = {node.options[0] for node, role in roles.items() if role.kind == "varying"}
        # An incomplete column may be one that is recorded only at the end.
        varying |= outcome.current_columns - used - cohort.store.complete
        if (varying or outcome.current_columns) <= used and cohort.find(
            lambda part: fitted.sample.uses(part) & sample.uses(part)
        )[0]:
            raise DesignError(
                f"The outcome `{outcome.text}` is in the model of `{name}` on the same row, but comes "
                f"after it. Use lag({quote(min(used & outcome.current_columns))}) there"
                + ("." if source.stage == TREATMENT else ', or when="after_outcome".')
            )
    _check_loss_ignores_outcome(cohort, source, outcome, sample)
    if not source.timing_stated:

        def lost_but_seen(part: Partition) -> Array:
            lost = part.spread(fitted.sample.rows(part), fitted.observed(part) == 1)
            return np.asarray(lost & np.isfinite(as_numbers(sample.scope(part).value(outcome))))

        n, example = cohort.find(lost_but_seen)
        if n:
            raise DesignError(
                f"`{outcome.text}` is recorded on {count(n, 'row')} where `{name}` is 1, for example "
                f"{example}. Say which "
                'comes first: pass when="after_outcome" to weigh_censoring to use those outcomes, or '
                '"before_outcome".'
            )


def _check_loss_ignores_outcome(cohort: Cohort, source: Source, outcome: Node, sample: Sample) -> None:
    """A loss that comes before the outcome cannot have its rows at risk chosen by that outcome."""
    fitted = source.model.fitted
    condition = fitted.sample.condition
    if not (
        source.stage == LOSS_BEFORE and condition and condition.current_columns & outcome.current_columns
    ):
        return

    def events(part: Partition) -> Array:
        happened = sample.scope(part).number(outcome) != 0
        return np.asarray(fitted.sample.uses(part) & sample.uses(part) & happened)

    if not cohort.find(events)[0]:
        raise DesignError(
            f"The model of `{fitted.response.node.text}` leaves out rows by their `{outcome.text}`, but the "
            'loss comes before the outcome. Take that out of at_risk, or pass when="after_outcome".'
        )
