"""Regroup batches of rows, in any order, into partitions of whole people."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.partition import Layout, Partition, arrange
from counterpoise.data.stores import (
    PARTITION_ROWS,
    Panel,
    Store,
    assign,
    check_keys,
    checksum,
    unstable_source,
)
from counterpoise.data.times import MAX_TIMES, Times, distinct
from counterpoise.reading.sources import Batch
from counterpoise.reading.values import Levels, as_array, is_complete, is_text, labels_seen
from counterpoise.result import Array

_ROW = "\0row"


class Summary(NamedTuple):
    """What the coordinator needs to know about one batch."""

    schema: pl.Schema
    labels: dict[str, set[str]]
    complete: set[str]
    times: pl.Series | None
    sizes: Array
    checksum: int


@dataclass(frozen=True)
class Plan:
    """How to split batches. It travels to the workers."""

    id: str | None
    time: str | None
    anchors: Sequence[str]  # columns that are read again, to prove that rows come in the same order
    names: Sequence[str]
    n_rows: int
    n_partitions: int
    with_keys: bool

    def split(self, batch: Batch, first_row: int) -> tuple[Summary, list[pl.DataFrame]]:
        """Read a batch and cut it into one piece for each partition."""
        frame = batch()
        keys = [name for name in (self.id, self.time) if name is not None]
        check_keys(frame[keys], first_row)
        rows = np.arange(first_row, first_row + frame.height)
        assigned = (
            assign(frame[self.id], self.n_partitions) if self.id else rows * self.n_partitions // self.n_rows
        )
        sizes = np.bincount(assigned, minlength=self.n_partitions)
        summary = Summary(
            frame.schema,
            {name: labels_seen(frame[name]) for name in self.names},
            {name for name in self.names if is_complete(frame[name])},
            distinct(frame[self.time]).head(MAX_TIMES + 1) if self.time else None,
            sizes,
            checksum(frame[list(self.anchors)], first_row),
        )
        kept = frame[list(dict.fromkeys([*(keys if self.with_keys else []), *self.names]))]
        kept = kept.with_columns(pl.col(pl.Categorical).cast(pl.String), pl.Series(_ROW, rows))
        grouped = kept[np.argsort(assigned, kind="stable")]
        return summary, [
            grouped.slice(end - size, size) for end, size in zip(np.cumsum(sizes), sizes, strict=True)
        ]


class Holding(NamedTuple):
    """A partition's columns at rest."""

    layout: Layout
    order: Array | slice
    arrays: dict[str, Array]

    def partition(self, times: Times, levels: Mapping[str, Levels]) -> Partition:
        """A fresh partition, whose remembered values last for one task."""
        return Partition(self.layout, times, levels, self.arrays.__getitem__)


def assemble(
    plan: Plan,
    times: Times,
    levels: Mapping[str, Levels],
    earlier: Holding | None,
    pieces: Sequence[pl.DataFrame],
) -> Holding:
    """Join a partition's pieces in time order, adding their columns to any that it holds."""
    frame = pl.concat(pieces, rechunk=True)
    if earlier is None:
        ids, visits = (frame[name] if name else None for name in (plan.id, plan.time))
        earlier = Holding(*arrange(frame[_ROW].to_numpy(), ids, visits, times), {})
    arrays = {name: as_array(frame[name], levels.get(name))[earlier.order] for name in plan.names}
    return earlier._replace(arrays={**earlier.arrays, **arrays})


class RegroupedStore(Store):
    """Partitions that are made in two steps: split every batch, then assemble every partition."""

    def __init__(self, panel: Panel, names: Sequence[str], wanted: int) -> None:
        super().__init__(panel)
        self._wanted, self._anchors = wanted, self.keys or list(names)
        self._checksum: int | None = None
        self.load(names)

    def load(self, names: Sequence[str]) -> None:
        first = self._checksum is None
        plan = Plan(self.id, self.time, self._anchors, list(names), self.source.n_rows, self._wanted, first)
        summaries, pieces = self._split(plan, list(dict.fromkeys([*self._anchors, *names])))
        sizes, total = sum(s.sizes for s in summaries), sum(s.checksum for s in summaries) % 2**64
        if np.sum(sizes) != self.source.n_rows or self._checksum not in (None, total):
            raise unstable_source()
        if first:
            seen = [s.times for s in summaries if s.times is not None]
            self.settle_times(pl.concat(seen).unique() if seen else None)
            self.filled = np.flatnonzero(sizes).tolist()
            self.n_partitions = len(self.filled)
        for name in names:
            self.settle_meaning(name, summaries[0].schema[name])
            if is_text(summaries[0].schema[name]):
                labels = set().union(*(s.labels[name] for s in summaries))
                self.settle_levels(name, labels, summaries[0].schema[name])
        self._assemble(plan, pieces)
        self._checksum = total
        self.complete |= set.intersection(*(s.complete for s in summaries))
        self.loaded.extend(names)

    def key_pieces(self) -> Iterator[pl.DataFrame]:
        total = 0
        for batch, first_row in self._batches(self.keys, 4 * PARTITION_ROWS, remote=False):
            total += checksum(piece := batch(), first_row)
            yield piece
        if total % 2**64 != self._checksum:
            raise unstable_source()

    def _batches(self, names: Sequence[str], size: int, *, remote: bool) -> Iterator[tuple[Batch, int]]:
        first_row = 0
        for batch, height in self.source.batches(names, size, remote=remote):
            yield batch, first_row
            first_row += height

    def _split(self, plan: Plan, names: Sequence[str]) -> tuple[list[Summary], Any]:
        raise NotImplementedError

    def _assemble(self, plan: Plan, pieces: Any) -> None:
        raise NotImplementedError
