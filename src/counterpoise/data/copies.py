"""A cohort in which each person appears several times. The copies are views, made a batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Layout, Partition
from counterpoise.data.stores import Store
from counterpoise.data.times import Times
from counterpoise.reading.labels import meanings_in
from counterpoise.reading.values import Levels
from counterpoise.result import Array

T = TypeVar("T")

# Below these numbers of rows, it pays to keep the copies with all that is computed on them, or just their
# rows.
_KEEP_PARTITIONS, _KEEP_ROWS = 5_000_000, 40_000_000


class CopyRows(NamedTuple):
    """A batch of copies. Its rows are in time order, and each copy's rows have no gaps."""

    origin: Array  # for each row, the row of the original partition that it repeats
    bounds: Array
    copy: Array  # for each row, its copy
    prescribed: Array  # for each row, the arm that it must get; -1 if any will do
    off: Array  # whether it gets another, which ends the copy
    owners: Array  # for each copy, its person
    arms: Array  # for each copy, its strategy


@dataclass(frozen=True, eq=False)
class Copier:
    """How to copy people. It travels to the partitions."""

    times: Times
    levels: Mapping[str, Levels]  # of the copies' own columns
    names: tuple[str, ...]  # those columns

    def sizes(self, part: Partition) -> list[int]:
        """At most how many rows each batch has. None is empty."""
        raise NotImplementedError

    def rows(self, part: Partition, batch: int) -> CopyRows:
        """Make one batch."""
        raise NotImplementedError

    def column(self, part: CopyPartition, name: str) -> Array:
        """One of the copies' own columns."""
        raise NotImplementedError


class _Levels(Mapping[str, Levels]):
    """The labels of the copies' own columns and of the originals, which may be loaded later."""

    def __init__(self, copier: Copier, original: Mapping[str, Levels]) -> None:
        self.copier, self.original, self.meanings = copier, original, meanings_in(original)

    def __getitem__(self, name: str) -> Levels:
        return (self.copier.levels if name in self.copier.names else self.original)[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.copier.levels, *(name for name in self.original if name not in self.copier.names)])

    def __len__(self) -> int:
        return len(list(iter(self)))


class CopyPartition(Partition):
    """A batch of copies, which formulas and estimators see as people."""

    def __init__(self, original: Partition, made: CopyRows, copier: Copier) -> None:
        origin, order = made.origin, original.order
        layout = Layout(
            original.layout.source_rows[origin],
            made.bounds,
            made.copy,
            original.layout.ids.gather(made.owners),
            0,
        )
        stored = origin + (order.start or 0) if isinstance(order, slice) else order[origin]
        super().__init__(layout, copier.times, _Levels(copier, original.levels), original.stored, stored)
        self.original, self.made, self.copier = original, made, copier

    def fetch(self, name: str) -> Array:
        return self.copier.column(self, name) if name in self.copier.names else super().fetch(name)

    def copy_column(self, name: str, into: Array) -> None:
        into[:] = self.fetch(name)

    @cached_property
    def arms(self) -> Array:
        """Each row's strategy."""
        return np.asarray(self.made.arms[self.made.copy])


def as_copies(part: Partition) -> CopyPartition:
    """A partition that is known to hold copies."""
    assert isinstance(part, CopyPartition)
    return part


@dataclass(frozen=True, eq=False)
class Batches:
    """A partition's copies, kept between passes as far as memory allows."""

    copier: Copier
    n_rows: float

    def one(self, part: Partition, batch: int) -> CopyPartition:
        """One batch."""
        rows = partial(self.copier.rows, part, batch)
        if self.n_rows <= _KEEP_PARTITIONS:
            return part.remember(self, batch, lambda: CopyPartition(part, rows(), self.copier))
        return CopyPartition(
            part, part.remember(self, batch, rows) if self.n_rows <= _KEEP_ROWS else rows(), self.copier
        )

    def __call__(self, part: Partition) -> Iterator[CopyPartition]:
        return (self.one(part, batch) for batch in range(len(self.copier.sizes(part))))


class _CopyStore(Store):
    """A partition for each batch of each of another store's partitions."""

    def __init__(self, original: Cohort, copier: Copier) -> None:
        vars(self).update(vars(original.store))  # columns that either one loads are there for both
        sizes = list(original.map(copier.sizes))
        self.original, self.time, self.times = original.store, copier.times.name, copier.times
        self.levels = _Levels(copier, original.store.levels)  # type: ignore[assignment]
        self.places = [(index, batch) for index, own in enumerate(sizes) for batch in range(len(own))]
        self.batches = Batches(copier, sum(map(sum, sizes)) if original.store.remembers else np.inf)
        self.n_partitions, self.remembers = len(self.places), self.batches.n_rows <= _KEEP_PARTITIONS

    def load(self, names: Sequence[str]) -> None:
        if wanted := [name for name in names if name not in (*self.batches.copier.names, self.original.time)]:
            self.original.load(wanted)

    def run(self, task: Callable[[Partition], T], partitions: Sequence[int]) -> Iterator[T]:
        if len(partitions) == self.n_partitions:
            filled = list(dict.fromkeys(index for index, _ in self.places))
            runs = [self.original.run(partial(_on_batches, task, self.batches, None), filled)]
        else:
            runs = [
                self.original.run(
                    partial(_on_batches, task, self.batches, [batch for _, batch in own]), [index]
                )
                for index, own in groupby((self.places[i] for i in partitions), key=lambda place: place[0])
            ]
        return (result for run in runs for results in run for result in results)


def _on_batches(
    task: Callable[[Partition], T], batches: Batches, chosen: list[int] | None, part: Partition
) -> list[T]:
    with np.errstate(all="ignore"):
        return [
            task(own)
            for own in (batches(part) if chosen is None else map(partial(batches.one, part), chosen))
        ]


class CopyCohort(Cohort):
    """The copies of a cohort's people."""

    def __init__(self, original: Cohort, copier: Copier) -> None:
        store = _CopyStore(original, copier)
        self.original, self.batches = original, store.batches
        super().__init__(store, original.executor, original.enrolment)
