"""What kind of outcome it is: an event that ends follow-up, or something that is measured again and again."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import bdtrc

from counterpoise.data.cohort import Cohort, Examples, examples, tally
from counterpoise.data.partition import Partition
from counterpoise.data.status import Status
from counterpoise.errors import EXAMPLE, DataError, DesignError, count
from counterpoise.formula.expression import Node
from counterpoise.formula.sample import Sample
from counterpoise.notes import setting
from counterpoise.result import Array

Kind = Literal["event", "repeated"]

_CHANCE = 1e-3
_LEAST_RETURN = 0.25  # how often a 1 comes back after a 0, beside how often it comes for the first time


class Pattern(NamedTuple):
    """How an outcome runs over each person's rows. The counts after `not_binary` are for a 0/1 outcome."""

    changes: int
    copies: int  # rows that repeat a value other than 0
    not_binary: int
    falls: int = 0
    exits: Array | None = None  # after a 0 and after a 1: rows that could be followed, and those that are not
    onsets: Array | None = None  # after a 0, for those with no 1 so far and for the others: rows, and 1s
    after_event: Examples | None = None

    @property
    def has_early_events(self) -> bool:
        """Whether anyone has a 1 before their planned end."""
        return self.exits is not None and bool(self.exits[1, 0])

    @property
    def ends_follow_up(self) -> bool:
        """Whether people leave after a 1 far more often than after a 0."""
        assert self.exits is not None
        (zeros, left), (ones, ended) = self.exits
        usual = (left + 0.5) / (zeros + 1)
        return bool(ended > 1.5 * usual * ones and bdtrc(ended - 1, ones, usual) < _CHANCE)

    @property
    def recurs(self) -> bool:
        """Whether a 1 comes and goes, about as a first one comes."""
        assert self.onsets is not None
        (fresh, first), (recovered, again) = self.onsets
        if not recovered:  # too few times for a 1 to come back
            return bool(self.falls and self.copies)
        return bool(again and again / recovered >= _LEAST_RETURN * first / max(fresh, 1))


def pattern_of(cohort: Cohort, sample: Sample, outcome: Node) -> Pattern:
    """Survey an outcome over the analysed rows."""

    def survey(part: Partition) -> Pattern:
        used = sample.uses(part)
        y = np.where(used, sample.scope(part).number(outcome), np.nan)
        before = part.lag(y, np.nan)
        changes, copies = int(np.sum(np.abs(y - before) > 0)), int(np.sum((y == before) & (y != 0)))
        if not_binary := int(np.sum(np.isfinite(y) & (y != 0) & (y != 1))):
            return Pattern(changes, copies, not_binary)
        after, goes_on, last = part.cum(y == 1) > (y == 1), ~part.planned_ends, part.is_last()
        exits = [[np.sum(own := goes_on & (y == value)), np.sum(own & last)] for value in (0, 1)]
        onsets = [[np.sum(own := (before == 0) & rows), np.sum(own & (y == 1))] for rows in (~after, after)]
        return Pattern(
            changes,
            copies,
            0,
            int(np.sum(y < before)),
            np.array(exits),
            np.array(onsets),
            examples(part, after & used),
        )

    return cohort.total(survey)


def settle_kind(outcome: Node, pattern: Pattern, stated: Kind | None, last_only: bool, function: str) -> Kind:
    """The kind that was stated, or the one that the data show. Where it could be either, ask."""
    name = outcome.text
    if (stated == "event" or not last_only) and pattern.copies and not pattern.changes:
        raise DesignError(
            f"`{name}` never changes within anyone, so it looks like one outcome copied onto every row, "
            "where it would be paired with unfinished histories. An event is 1 only on the row where it "
            f"happens. For an outcome at the end, {setting('msm', rows='last')}; it has no earlier time=, "
            "and suits no trials."
        )
    if stated == "event" and pattern.not_binary:
        raise DataError(
            f"An event is 0 or 1, and `{name}` has other values. Say what the event is, as in "
            f"I({outcome.source} == 2)."
        )
    if stated or pattern.not_binary:
        return stated or "repeated"
    if not pattern.after_event:
        return "event"
    # At the last time, an event that is carried forward says the same as a state that lasts.
    if not pattern.ends_follow_up and (pattern.recurs or (last_only and not pattern.falls)):
        return "repeated"
    n, example = tally(pattern.after_event)
    sign = (
        "follow-up often ends there"
        if pattern.ends_follow_up
        else "it does not come and go as a repeated outcome does"
    )
    raise DesignError(
        f"{count(n, 'row comes', 'rows come')} after the person's `{name}` is 1{EXAMPLE}, yet {sign}. "
        "If it is an event that ends follow-up, "
        f"{setting(function, kind='event')}, and those rows are left out. If it is measured afresh at each "
        f"time, {setting(function, kind='repeated')}.",
        example,
    )


def after_event(sample: Sample, outcome: Node, part: Partition) -> Array:
    """The status of rows that follow a person's first analysed event."""
    event = sample.uses(part) & (sample.scope(part).number(outcome) == 1)
    return Status.AFTER_EVENT.where(part.cum(event) > event)
