"""How an outcome runs over time, and whether that fits the analysis."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort, Examples, examples, tally
from counterpoise.data.partition import Partition
from counterpoise.errors import DataError, DesignError, count
from counterpoise.formula.expression import Node
from counterpoise.formula.sample import Sample
from counterpoise.result import Array
from counterpoise.weighting.recipes import LOSS_AFTER
from counterpoise.weighting.weights import Weights

_ENOUGH_TO_TELL = 10


class Course(NamedTuple):
    """How a repeated outcome runs over each person's rows."""

    changes: int
    falls: int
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
        y = np.where(sample.uses(part), sample.scope(part).number(outcome), np.nan)
        used, before = np.isfinite(y), part.lag(y, np.nan)
        falls = int(np.count_nonzero(y < before))
        changes, copies = np.count_nonzero(np.abs(y - before) > 0), np.count_nonzero((y == before) & (y != 0))
        if not_binary := np.count_nonzero(used & (y != 0) & (y != 1)):
            return Course(int(changes), falls, int(copies), int(not_binary), 0, 0, 0, 0, [])
        event = y == 1
        after = (part.cum(event) > event) & used
        endings = event & part.is_last() & (part.rows.time < len(part.times) - 1)
        continuing = len(np.unique(part.rows.person[after]))
        sums = int(event.sum()), int(endings.sum()), int((event & after).sum()), continuing
        return Course(int(changes), falls, int(copies), 0, *sums, examples(part, after))

    return cohort.total(survey)


def check_course(weights: Weights, outcome: Node, sample: Sample, course: Course, family: str) -> None:
    """Refuse a repeated outcome that is really one outcome, or an event with rows after it."""
    if course.copies and not course.changes:
        raise DesignError(
            f"`{outcome.text}` never changes within anyone, so it looks like one outcome copied onto every "
            "row, where it "
            'would be paired with unfinished histories. Pass rows="last".'
        )
    carried_forward = family == "binomial" and course.copies >= _ENOUGH_TO_TELL and not course.falls
    if family == "cox" or course.is_survival or carried_forward:
        check_survival(weights, outcome, sample, course)


def check_final_outcome(outcome: Node, course: Course) -> None:
    """Refuse to take an event that ends follow-up from the last time alone."""
    copied = not course.changes and not course.not_binary and course.early_endings >= _ENOUGH_TO_TELL
    if course.is_survival or copied:
        raise DesignError(
            f"{count(course.early_endings, 'person has', 'people have')} `{outcome.text}` and no rows "
            "after it, so the last time would describe survivors only. With the event on each person's "
            "last row alone, fit cp.msm(..., "
            'family="binomial") on all rows, and use cp.risk_curves. If it is measured only at the end, '
            "leave it empty for people who leave."
        )


def check_survival(weights: Weights, outcome: Node, sample: Sample, course: Course) -> None:
    """Refuse rows after an event, and a model of loss that counts events as chances to be lost."""
    if course.after_event:
        n, example = tally(course.after_event)
        raise DataError(
            f"{count(n, 'row comes', 'rows come')} after the person's `{outcome.text}` event, for example "
            f"{example}. In a survival analysis, end each person's rows at their event. For the risk by "
            "the end, pass rows='last'."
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
