"""Who is in the study, on which clock, and until when: `subset=`, `entry=` and `end=`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort, Enrolment
from counterpoise.data.partition import Partition
from counterpoise.data.times import Times, learn_times
from counterpoise.data.views import ViewStore, view
from counterpoise.errors import EXAMPLE, DataError, DesignError, OptionError, code, count
from counterpoise.formula.evaluate import Context, Scope
from counterpoise.formula.expression import Node, check_history, parse_expression, quote
from counterpoise.reading.values import Labels, as_array, spells_number
from counterpoise.result import Array

_NEARLY_EVEN = 1.15  # the longest step over the shortest; calendar months give 31 / 28


def columns_of(enrolment: Enrolment) -> list[str]:
    """The columns that enrolment reads."""
    names = parse_expression(enrolment.subset).columns if enrolment.subset is not None else []
    return names if enrolment.end is None else [*names, enrolment.end]


def enrol(cohort: Cohort, enrolment: Enrolment, like: Times | None = None) -> Cohort:
    """The cohort as if it held only the subset, on the chosen clock. `like` imposes a model's times."""
    if enrolment == cohort.enrolment:
        return cohort
    whole = cohort.whole
    if whole.time is None and (enrolment.entry or enrolment.end):
        raise OptionError("entry= and end= are for data with several rows per person. Give id= and time=.")
    whole.require(columns_of(enrolment))
    condition = _subset(whole, enrolment.subset)
    if enrolment.end is not None:
        _check_end(whole, enrolment.end)
    plan = _Plan(condition, enrolment.end, whole.times.numbers, enrolment.entry == "reset")
    seen = list(whole.map(plan.positions_seen))
    filled = [index for index, own in enumerate(seen) if len(own)]
    if not filled:
        raise DataError(f"Nobody's first row meets the subset `{enrolment.subset}`. Check the condition.")
    positions = np.unique(np.concatenate(seen))
    if plan.reset:
        plan, times = _own_clock(whole, plan, positions)
    else:
        own = whole.times
        times = Times(own.name, own.labels.gather(positions), own.values[positions])
        plan = replace(plan, clock=own.numbers, ticks=own.numbers[positions])
    if like is not None:
        for label in times.labels:
            like.position(label)
        plan, times = replace(plan, ticks=like.numbers), like
    store = ViewStore(whole.store, partial(plan.see, times), times, filled)
    return Cohort(store, whole.executor, enrolment, whole)


@dataclass(frozen=True, eq=False)
class _Plan:
    """How to see one partition. It travels to the workers."""

    condition: Node | None
    end: str | None
    clock: Array  # what each of the table's times reads on the clock
    reset: bool
    ticks: Array | None = None  # the readings that occur

    def rows(self, part: Partition) -> Array:
        if self.condition is None:
            return np.arange(len(part))
        return np.flatnonzero((Scope(part, Context()).truth(self.condition) == 1)[part.baseline_rows])

    def positions_seen(self, part: Partition) -> Array:
        return np.unique(part.rows.time[self.rows(part)])

    def readings(self, part: Partition) -> Array:
        """Each row's time on the clock."""
        now = self.clock[part.rows.time]
        return np.round(now - now[part.baseline_rows], 9) if self.reset else now

    def see(self, times: Times, part: Partition) -> Partition:
        assert self.ticks is not None
        rows = self.rows(part)
        seen, origin = view(part, rows, np.searchsorted(self.ticks, self.readings(part)[rows]), times)
        # A row is the last that was planned if the next visit would fall after the end.
        step = np.append(np.diff(self.ticks), np.inf)[seen.rows.time]
        following = self.clock[part.rows.time[origin]] + step
        last = self.clock[-1]
        if self.end is not None:
            ends = np.nan_to_num(_planned_ends(part, self.end)[origin], nan=np.inf)
            position = np.searchsorted(part.times.numbers, ends + 1e-9, side="right") - 1
            last = self.clock[np.maximum(position, 0)]
        seen.planned_ends = following > last + 1e-8
        return seen


def _subset(cohort: Cohort, text: str | None) -> Node | None:
    if text is None:
        return None
    condition = parse_expression(text)
    check_history(condition, cohort.time)
    if any(node.op == "dropout" for node in condition.walk()):
        raise DesignError("A subset is chosen at the start, and dropout() comes later. Leave it out.")
    n, example = cohort.find(lambda part: part.is_first() & np.isnan(Scope(part, Context()).truth(condition)))
    if n:
        raise DataError(
            f"The subset `{text}` is unknown for {count(n, 'person', 'people')}{EXAMPLE}. Fill in those "
            f"cells, or add `and not missing({quote(condition.columns[0])})` to it.",
            example,
        )
    return condition


def _own_clock(cohort: Cohort, plan: _Plan, positions: Array) -> tuple[_Plan, Times]:
    """Time since each person's first row. Periods of slightly unequal length, such as months, are counted."""
    steps = np.diff(cohort.times.numbers[positions])
    if len(steps) and 1 + 1e-9 < steps.max() / steps.min() < _NEARLY_EVEN:
        plan = replace(plan, clock=np.arange(len(cohort.times), dtype=float))
    counting = plan
    ticks = np.unique(
        np.concatenate(list(cohort.map(lambda part: np.unique(counting.readings(part)[counting.rows(part)]))))
    )
    labels = pl.Series(cohort.time, ticks if (ticks % 1).any() else ticks.astype(int))
    clock = plan.clock.copy()
    clock[positions[-1] :] = clock[positions[-1]]  # follow-up ends with the subset's last time
    return replace(plan, clock=clock, ticks=ticks), learn_times(labels)


def _planned_ends(part: Partition, name: str) -> Array:
    """Each row's last planned time, in the units of `Times.numbers`."""
    values, times = part.column(name), part.times
    origin = 0.0  # dates in a time column count from the first, and those in any other from 1970
    if times.labels.dtype.is_temporal():
        origin = float(as_array(times.labels, None)[0])
    elif (first := _days(times.names[0])) is not None:
        origin = first
    if not isinstance(values, Labels):
        return np.asarray(values - origin)

    def number(label: str) -> float:
        if label in times.names:
            return float(times.numbers[times.position(label)])
        found = _days(label) if origin else float(label) if spells_number(label) else None
        if found is None:
            raise DataError(
                f"`{name}` holds {label!r}, which is not a time like those in `{times.name}`. Correct it."
            )
        return found - origin

    return values.recode([number(label) for label in values.levels])


def _days(text: str) -> float | None:
    with suppress(ValueError):
        return float((date.fromisoformat(text) - date(1970, 1, 1)).days) if "-" in text else None
    return None


def _check_end(cohort: Cohort, name: str) -> None:
    def changes(part: Partition) -> Array:
        ends = np.nan_to_num(_planned_ends(part, name), nan=np.inf)
        return np.asarray(ends != ends[part.baseline_rows])

    def before_entry(part: Partition) -> Array:
        return np.asarray(part.is_first() & (_planned_ends(part, name) < part.times.numbers[part.rows.time]))

    n, example = cohort.find(changes)
    if n:
        raise DataError(
            f"`{name}` differs from the person's first row on {count(n, 'row')}{EXAMPLE}. Give each person "
            "one last planned time.",
            example,
        )
    n, example = cohort.find(before_entry)
    if n:
        raise DataError(
            f"`{name}` comes before the first row of {count(n, 'person', 'people')}{EXAMPLE}. Give the last "
            f"planned time on the clock of `{cohort.time}`, and not a length of follow-up.",
            example,
        )


def enrolment_notes(cohort: Cohort) -> list[str]:
    """What enrolment did, in words."""
    subset, entry, end = cohort.enrolment
    notes = []
    if subset is not None:
        people = count(cohort.n_people, "person", "people")
        notes.append(f"The subset {code(subset)} keeps {people} of {cohort.whole.n_people:,}.")
    if entry == "reset":
        notes.append(f"`{cohort.time}` is counted from each person's first row.")
    if end is not None:
        notes.append(f"Follow-up was planned to end at `{end}`.")
    return notes


def joined(first: Cohort, second: Cohort) -> Cohort:
    """A cohort that has the columns of both, if they hold the same people on the same clock."""
    if first is second:
        return first
    # Keeping the shared clock changes no row, so it is enough for one model to state it.
    plain = {
        own.enrolment._replace(entry=None) if own.enrolment.entry == "delayed" else own.enrolment
        for own in (first, second)
    }
    if len(plain) > 1:
        raise OptionError(
            "These models differ in subset=, entry= or end=. Give all of them the same, which is easiest "
            "done by passing the first model as the data of the next."
        )
    enrolment = first.enrolment._replace(entry=first.enrolment.entry or second.enrolment.entry)
    both = first.whole.joined(second.whole)
    return enrol(first if both is first.whole else both, enrolment)
