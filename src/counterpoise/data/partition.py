"""A group of people with all their rows, stored time by time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from counterpoise.data.times import Times
from counterpoise.errors import EXAMPLE, DataError
from counterpoise.reading.values import Labels, Levels, Values, is_text
from counterpoise.result import Array

T = TypeVar("T")


class Step(NamedTuple):
    """The rows that share one time, and whose they are."""

    time: int
    rows: slice
    people: Array | slice


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each row of a partition came from, and to whom and which time it belongs."""

    source_rows: Array  # positions in the caller's table
    bounds: Array  # the rows of time t are bounds[t]:bounds[t + 1]
    person: Array
    ids: pl.Series  # one for each person
    gaps: int | None = None  # how many people skip a time, if that was counted


@dataclass(frozen=True, eq=False)
class Rows:
    """Some of a partition's rows, still in time order."""

    index: Array | slice
    bounds: Array
    person: Array

    def __len__(self) -> int:
        return len(self.person)

    @cached_property
    def steps(self) -> list[Step]:
        """The times that have rows."""
        steps = []
        for time in np.flatnonzero(np.diff(self.bounds)).tolist():
            rows = slice(int(self.bounds[time]), int(self.bounds[time + 1]))
            steps.append(Step(time, rows, self.people(rows)))
        return steps

    def people(self, rows: slice) -> Array | slice:
        """Whose rows these are, for rows that share a time."""
        people = self.person[rows]
        first, last = int(people[0]), int(people[-1])
        # People rise within a time, so equal counts mean a run, which NumPy reads without copying.
        return slice(first, last + 1) if last - first + 1 == len(people) else people

    @property
    def time(self) -> Array:
        """Each row's position among the times."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    def where(self, keep: Array) -> Rows:
        """The rows for which `keep` is true."""
        if keep.all():
            return self
        chosen = np.flatnonzero(keep)
        index = chosen if isinstance(self.index, slice) else self.index[chosen]
        return Rows(index, np.searchsorted(chosen, self.bounds), self.person[chosen])

    def positions(self, rows: slice) -> Array | slice:
        """Where some of these rows are in the partition."""
        return rows if isinstance(self.index, slice) else self.index[rows]

    def sum_by_time(self, values: Array) -> Array:
        """Add up the last axis of `values` within each time."""
        sums = np.zeros((len(self.bounds) - 1, *values.shape[:-1]))
        for step in self.steps:
            sums[step.time] = values[..., step.rows].sum(axis=-1)
        return sums


class Partition:
    """Whole people, so that lags, running sums and cluster sums need no other partition."""

    def __init__(
        self,
        layout: Layout,
        times: Times,
        levels: Mapping[str, Levels],
        stored: Callable[[str], Array],
        order: Array | slice = slice(None),
    ) -> None:
        self.layout, self.times, self.levels = layout, times, levels
        self.stored, self.order = stored, order  # the columns, and which of their rows are these
        self.rows = Rows(slice(None), layout.bounds, layout.person)
        self.n_people = len(layout.ids)
        self._memo: WeakKeyDictionary[object, dict[Hashable, Any]] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> Values:
        """A column in this partition's row order: Float64, or labels."""
        if name == self.times.name:
            return self.times.values[self.rows.time]
        values = self.fetch(name)
        return Labels(values, self.levels[name]) if name in self.levels else values.astype(float, copy=False)

    def fetch(self, name: str) -> Array:
        """A column as it is stored, in this partition's row order."""
        stored = self.stored(name)
        if isinstance(self.order, slice):
            return stored[self.order]
        gather = partial(stored.take, self.order, mode="clip")
        if stored.dtype.kind == "f":
            return np.asarray(gather())
        # Treatments and events are read on most passes, and are cheap to keep.
        return self.remember(self, name, lambda: _narrowed(gather()))

    def copy_column(self, name: str, into: Array) -> None:
        """Write a numeric column into an array, with no copy in between."""
        stored = self.stored(name)
        if isinstance(self.order, slice) or stored.dtype != into.dtype:
            into[:] = self.fetch(name)
        else:
            stored.take(self.order, mode="clip", out=into)

    def remember(self, owner: object, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute once, and keep the value for as long as both `owner` and this partition live."""
        memo = self._memo.setdefault(owner, {})
        if key not in memo:
            memo[key] = compute()
        return cast(T, memo[key])

    def forget(self) -> None:
        """Drop all that is remembered."""
        self._memo.clear()

    def holds(self, owner: object, key: Hashable) -> bool:
        """Whether a value is remembered already."""
        return key in self._memo.get(owner, ())

    def spread(self, rows: Rows, values: Array, fill: float = 0.0) -> Array:
        """Values on some rows, laid out on all of them."""
        if isinstance(rows.index, slice):
            return values
        everywhere = np.full(len(self), fill, dtype=values.dtype)
        everywhere[rows.index] = values
        return everywhere

    def lag(self, values: Array, fill: float = 0) -> Array:
        """Each person's value on their previous row."""
        held = np.full(self.n_people, fill, dtype=values.dtype)
        lagged = np.empty_like(values)
        for step in self.rows.steps:
            lagged[step.rows] = held[step.people]
            held[step.people] = values[step.rows]
        return lagged

    def cum(self, values: Array) -> Array:
        """Each person's running sum, this row included."""
        if len(self) == self.n_people:
            return values.astype(float)
        held, running = np.zeros(self.n_people), np.empty(len(self))
        for step in self.rows.steps:
            held[step.people] += values[step.rows]
            running[step.rows] = held[step.people]
        return running

    def sum_by_person(self, rows: Rows, values: Array) -> Array:
        """Each person's total over some rows."""
        return np.bincount(rows.person, values, self.n_people)

    @cached_property
    def first_rows(self) -> Array:
        """Each person's first row."""
        first = np.empty(self.n_people, dtype=np.intp)
        for step in reversed(self.rows.steps):
            first[step.people] = np.arange(step.rows.start, step.rows.stop)
        return first

    @cached_property
    def baseline_rows(self) -> Array:
        """For each row, its person's first row."""
        return self.first_rows[self.rows.person]

    @cached_property
    def planned_ends(self) -> Array:
        """Which rows were not meant to have another after them."""
        return np.asarray(np.arange(len(self)) >= self.rows.bounds[-2])

    @property
    def gaps(self) -> int:
        """How many people skip a time."""
        counted = self.layout.gaps
        return len(np.unique(self.rows.person[self.after_gap()])) if counted is None else counted

    def lead(self, values: Array, fill: float = 0) -> Array:
        """Each person's value on their next row."""
        held = np.full(self.n_people, fill, dtype=values.dtype)
        led = np.empty_like(values)
        for step in reversed(self.rows.steps):
            led[step.rows] = held[step.people]
            held[step.people] = values[step.rows]
        return led

    def last_known(self, known: Array) -> Array:
        """For each row, its person's latest row so far that is known; failing that, their first."""
        held, latest = self.first_rows.copy(), np.empty(len(self), dtype=np.intp)
        for step in self.rows.steps:
            own = np.where(known[step.rows], np.arange(step.rows.start, step.rows.stop), held[step.people])
            held[step.people] = latest[step.rows] = own
        return latest

    def per_person(self, values: Array) -> Array:
        """On each row, its person's total over all their rows."""
        return np.asarray(self.sum_by_person(self.rows, values)[self.rows.person])

    def is_first(self) -> Array:
        """Which rows are a person's first."""
        first = np.zeros(len(self), dtype=bool)
        first[self.first_rows] = True
        return first

    def after_gap(self) -> Array:
        """Which rows come after their person skipped a time."""
        time = self.rows.time
        return np.asarray(time - time[self.baseline_rows] >= self.cum(np.ones(len(self))))

    def is_last(self, kept: Array | None = None) -> Array:
        """Which rows are a person's last, or the last of those kept."""
        if kept is None:
            return ~self.lead(np.ones(len(self), dtype=bool))
        return np.asarray(kept & (self.cum(kept) == self.per_person(kept)))

    def describe_row(self, row: int) -> str:
        """A row as an error message names it."""
        if not self.layout.ids.name:  # made up for a strategy or a contrast
            return "a hypothetical row"
        where = f"data row {self.layout.source_rows[row] + 1:,}"
        if self.times.name is None:
            return where
        person = self.layout.ids[int(self.rows.person[row])]
        return f"{where} (person {person}, time {self.times.names[self.rows.time[row]]})"


def _narrowed(values: Array) -> Array:
    return (
        values.astype(np.int8) if values.min(initial=0) >= -128 and values.max(initial=0) <= 127 else values
    )


def made_up(
    times: Times, sizes: Array, levels: Mapping[str, Levels], fetch: Callable[[str], Array]
) -> Partition:
    """A partition of hypothetical rows: the first `sizes[t]` people appear at time t."""
    person = np.concatenate([np.arange(size) for size in sizes])
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    layout = Layout(np.arange(len(person)), bounds, person, pl.Series(np.arange(sizes.max())))
    return Partition(layout, times, levels, fetch)


def arrange(
    source_rows: Array, ids: pl.Series | None, visits: pl.Series | None, times: Times
) -> tuple[Layout, Array | slice]:
    """Order a partition's rows by time and then by person; also return that order."""
    n = len(source_rows)
    if visits is None:
        if ids is not None:
            refuse_repeats(ids)
        names = pl.Series("row", source_rows) if ids is None else ids
        return Layout(source_rows, np.array([0, n]), np.arange(n), names, 0), slice(None)

    ids = pl.Series("row", source_rows) if ids is None else ids
    person, names = _number_people(ids)
    ragged = n < len(names) * len(times)
    if ragged:
        # With those who stay longest first, the people present at a time are usually one run.
        ranking = np.argsort(-np.bincount(person), kind="stable")
        person, names = np.argsort(ranking).astype(np.int32)[person], names.gather(ranking)
    slots, n_slots = times.codes(visits) * len(names) + person, len(times) * len(names)
    if n_slots <= 4 * n:  # dropping each row into its slot is several times faster than sorting
        order = np.full(n_slots, -1)
        order[slots] = np.arange(n)
        slots = np.flatnonzero(order >= 0)
        order = order if len(slots) == n_slots else order.take(slots)
    else:
        slots, order = np.unique(slots, return_index=True)
    if len(slots) < n:
        raise _duplicate_error(ids, visits)
    starts = np.arange(len(times) + 1) * len(names)
    bounds = np.searchsorted(slots, starts)
    rows = Rows(slice(None), bounds, person.take(order))
    seen, skipped = np.full(len(names), -1), np.zeros(len(names), dtype=bool)
    for time, _, people in rows.steps if ragged else ():
        skipped[people] |= (seen[people] >= 0) & (seen[people] < time - 1)
        seen[people] = time
    return Layout(source_rows.take(order), bounds, rows.person, names, int(skipped.sum())), order


def _number_people(ids: pl.Series) -> tuple[Array, pl.Series]:
    """Number people from 0 in the order of their ids; also return those ids."""
    ids = ids.cast(pl.String) if is_text(ids.dtype) else ids
    lengths, values = ids.rle().struct.unnest() if comes_in_runs(ids) else (None, ids)
    names = values.unique().sort().alias(ids.name)
    numbers = values.replace_strict(names, np.arange(len(names), dtype=np.int32)).to_numpy()
    return numbers if lengths is None else np.repeat(numbers, lengths.to_numpy()), names


def comes_in_runs(ids: pl.Series) -> bool:
    """Whether the first rows suggest that each person's rows are together."""
    return len(ids.head(1000).rle()) < 700


def refuse_repeats(ids: pl.Series) -> None:
    """Refuse an id that occurs twice in data without times."""
    if ids.n_unique() < len(ids):
        repeated = ids.filter(ids.is_duplicated())
        raise DataError(
            f"`{ids.name}` repeats on at least {len(repeated):,} rows{EXAMPLE}. "
            "Give time= for long data, or keep one row per person.",
            str(repeated[0]),
        )


def _duplicate_error(ids: pl.Series, visits: pl.Series) -> DataError:
    keys = pl.DataFrame({"id": ids, "time": visits})
    repeated = keys.filter(keys.is_duplicated())
    person, time = repeated.row(0)
    return DataError(
        f"At least {repeated.height:,} rows share their `{ids.name}` and `{visits.name}` with another row"
        f"{EXAMPLE}. Keep one row per person and time.",
        f"person {person} at time {time}",
    )
