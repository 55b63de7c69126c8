"""Mistakes in pairing weights with an outcome model that would bias the estimate without any sign."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort, Examples, examples, tally
from counterpoise.data.partition import Partition
from counterpoise.diagnostics.positivity import failures
from counterpoise.errors import DataError, DesignError, count, warn
from counterpoise.formula.expression import Node
from counterpoise.formula.sample import Sample
from counterpoise.formula.terms import Formula
from counterpoise.models.variables import Role, as_numbers, find_roles
from counterpoise.result import Array
from counterpoise.weighting.recipes import LOSS_AFTER, TREATMENT
from counterpoise.weighting.weights import Source, Weights


def check_design(weights: Weights, formula: Formula, sample: Sample, last_only: bool) -> list[str]:
    """Refuse what would be biased. Warn of what may be, and return those warnings."""
    outcome, cohort = formula.response, weights.cohort
    assert outcome is not None
    treatment = weights.treatment.model.fitted.response.node if weights.treatment else None
    roles = find_roles(cohort, sample, formula.atoms, treatment)
    cautions = []
    for source in weights.sources:
        if problem := failures(source.model, weights.estimand if source.stage == TREATMENT else None):
            raise DesignError(problem)
        _check_outcome_timing(cohort, source, outcome, sample)
        if source.numerator:
            cautions += _check_numerator(weights, source, roles, treatment)
    if weights.treatment:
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


def _check_outcome_timing(cohort: Cohort, source: Source, outcome: Node, sample: Sample) -> None:
    fitted = source.model.fitted
    name = fitted.response.node.text
    used = {column for factor in fitted.design.formula.factors for column in factor.current_columns}
    if source.stage != LOSS_AFTER and (
        shared := (used | fitted.response.node.current_columns) & outcome.current_columns
    ):
        # A change score may hold a baseline covariate, as long as it holds something later too.
        whole = shared == outcome.current_columns
        if whole and cohort.find(lambda part: fitted.sample.uses(part) & sample.uses(part))[0]:
            raise DesignError(
                f"The outcome `{outcome.text}` is in the model of `{name}` on the same row, but comes "
                f"after it. Use lag({outcome.source}) there"
                + ("." if source.stage == TREATMENT else ', or when="after_outcome".')
            )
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


def _check_numerator(
    weights: Weights, source: Source, in_msm: Mapping[Node, Role], treatment: Node | None
) -> list[str]:
    """What the numerator holds is not adjusted for by the weights."""
    assert source.numerator is not None
    cohort, fitted, once = weights.cohort, source.numerator.fitted, source.model.one_decision
    design = fitted.design
    aliased = set(source.numerator.aliased) if not fitted.learners and design.formula.atoms else set()
    atoms = [a for c in design.coefficients if c.name not in aliased for f in c.term for a in f.atoms]
    roles = find_roles(cohort, fitted.sample, list(dict.fromkeys(atoms)), treatment)
    baselines = [node for node, role in in_msm.items() if role.kind == "baseline"]
    for node, role in roles.items():
        if treatment is None and set(node.columns) <= {name for atom in in_msm for name in atom.columns}:
            continue  # with censoring weights alone, the treatment is whatever the outcome model holds
        at_baseline = role.kind == "baseline" or role.has_start or (once and role.kind == "varying")
        if not at_baseline and (
            role.kind == "varying" or (source.stage == TREATMENT and role.kind in ("treatment", "running"))
        ):
            raise DesignError(
                f"The numerator holds `{node.text}`, which changes over time, so the weights do not adjust "
                "for it. Keep only time, treatment history and baseline covariates in stabilize=."
            )
        if at_baseline and not any(
            _same_at_baseline(cohort, fitted.sample, node, other) for other in baselines
        ):
            term = node.source if role.kind == "baseline" else f"baseline({node.source})"
            raise DesignError(
                f"The numerator holds `{term}`, so the weights do not adjust for it. Add it to the outcome "
                "model, or take it out of stabilize=."
            )
    past = [node for node, role in roles.items() if role.kind in ("past", "running")]
    if not past or once or any(role.kind in ("past", "running", "varying") for role in in_msm.values()):
        return []
    assert treatment is not None
    message = (
        f"The numerator holds past treatment (`{past[0].text}`) and the outcome model holds none, so any "
        f"carry-over biases the estimate. Add lag({treatment.source}) or cum({treatment.source}) to the "
        "outcome model, or "
        f'pass stabilize="~ C({cohort.time})".'
    )
    if not source.own_numerator:
        raise DesignError(message)
    return [message]


def _same_at_baseline(cohort: Cohort, sample: Sample, a: Node, b: Node) -> bool:
    def differ(part: Partition) -> int:
        first, second = (as_numbers(sample.scope(part).value(node))[part.first_rows] for node in (a, b))
        return int(np.count_nonzero(np.abs(first - second) > 0))

    return a == b or not cohort.total(differ)


class Course(NamedTuple):
    """How a repeated outcome runs over each person's rows."""

    changes: int
    copies: int
    not_binary: int
    events: int
    early_endings: int  # events that end a history before the last time
    recurrences: int
    continuing: int  # people with rows after an event
    after_event: Examples

    @property
    def is_survival(self) -> bool:
        """Whether it looks like an event that ends follow-up."""
        return not self.not_binary and self.early_endings > 10 * (self.continuing + self.recurrences)


def course_of(cohort: Cohort, sample: Sample, outcome: Node) -> Course:
    """Survey an outcome over the rows of positive weight."""

    def survey(part: Partition) -> Course:
        used = sample.uses(part)
        y = np.where(used, sample.scope(part).number(outcome), np.nan)
        before = part.lag(y, np.nan)
        changes, copies = np.count_nonzero(np.abs(y - before) > 0), np.count_nonzero((y == before) & (y != 0))
        if not_binary := np.count_nonzero(used & (y != 0) & (y != 1)):
            return Course(int(changes), int(copies), int(not_binary), 0, 0, 0, 0, [])
        event = y == 1
        after = (part.cum(event) > event) & used
        endings = event & part.is_last() & (part.rows.time < len(part.times) - 1)
        continuing = len(np.unique(part.rows.person[after]))
        sums = int(event.sum()), int(endings.sum()), int((event & after).sum()), continuing
        return Course(int(changes), int(copies), 0, *sums, examples(part, after))

    return cohort.total(survey)


def check_survival(weights: Weights, outcome: Node, sample: Sample, course: Course) -> None:
    """Refuse rows after an event, and a model of loss that counts events as chances to be lost."""
    if course.after_event:
        n, example = tally(course.after_event)
        raise DataError(
            f"{count(n, 'row comes', 'rows come')} after the person's `{outcome.text}` event, for example "
            f"{example}. In a survival analysis, end each person's rows at their event."
        )
    for source in (source for source in weights.sources if source.stage == LOSS_AFTER):
        fitted = source.model.fitted

        def informs(part: Partition, at_risk: Sample = fitted.sample) -> Array:
            return np.asarray(at_risk.uses(part) & (sample.scope(part).number(outcome) == 1))

        n, example = weights.cohort.find(informs)
        if n:
            remedy = (
                f"dropout({outcome.source})"
                if fitted.response.node.op == "dropout"
                else f'at_risk="{outcome.source} == 0"'
            )
            raise DesignError(
                f"The model of `{fitted.response.node.text}` includes {count(n, 'row')} with the event, "
                f"for example {example}. Nobody is lost after their event: fit it with {remedy}."
            )
