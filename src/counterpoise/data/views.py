"""A cohort seen through a choice of its rows, or on another clock. No column is copied."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import polars as pl

from counterpoise.data.partition import Layout, Partition
from counterpoise.data.stores import Store
from counterpoise.data.times import Times
from counterpoise.result import Array

T = TypeVar("T")


def view(part: Partition, rows: Array, time: Array, times: Times) -> tuple[Partition, Array]:
    """Some rows as a partition of their own, at these positions among `times`; and their origins."""
    present = np.bincount(part.rows.person[rows], minlength=part.n_people) > 0
    person = (np.cumsum(present) - 1)[part.rows.person[rows]]
    slots = time * part.n_people + person
    if (np.diff(slots) < 0).any():
        order = np.argsort(slots, kind="stable")
        rows, time, person = rows[order], time[order], person[order]
    layout = Layout(
        part.layout.source_rows[rows],
        np.searchsorted(time, np.arange(len(times) + 1)),
        person,
        part.layout.ids.filter(present),
    )
    stored = rows + (part.order.start or 0) if isinstance(part.order, slice) else part.order[rows]
    return Partition(layout, times, part.levels, part.stored, stored), rows


class ViewStore(Store):
    """Another store's partitions, each seen through a function. Those that it leaves empty are skipped."""

    def __init__(
        self, whole: Store, see: Callable[[Partition], Partition], times: Times, filled: Sequence[int]
    ) -> None:
        vars(self).update(vars(whole))  # columns that either one loads are there for both
        self.whole, self.see, self.times, self.filled = whole, see, times, filled
        self.n_partitions, self.remembers = len(filled), whole.remembers

    def load(self, names: Sequence[str]) -> None:
        self.whole.load(names)

    def key_pieces(self) -> Iterator[pl.DataFrame]:
        return self.whole.key_pieces()

    def run(self, task: Callable[[Partition], T], partitions: Sequence[int]) -> Iterator[T]:
        return self.whole.run(partial(_seen, task, self.see), [self.filled[index] for index in partitions])


def _seen(task: Callable[[Partition], T], see: Callable[[Partition], Partition], part: Partition) -> T:
    with np.errstate(all="ignore"):
        seen = part.remember(see, "view", lambda: see(part))
    return task(seen)


def in_pieces(part: Partition, n_people: int) -> Iterator[Partition]:
    """A partition as smaller ones, each of at most so many people."""
    if part.n_people <= n_people:
        yield part
        return
    piece, time = part.rows.person // n_people, part.rows.time
    for number in range(-(-part.n_people // n_people)):
        rows = np.flatnonzero(piece == number)
        own, _ = view(part, rows, time[rows], part.times)
        own.planned_ends = part.planned_ends[rows]
        yield own
        own.forget()
