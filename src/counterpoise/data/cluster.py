"""Partitions held by the workers of a Dask cluster."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.data.regroup import Holding, Plan, RegroupedStore, Summary, assemble
from counterpoise.data.stores import PARTITION_ROWS, Panel, checksum, partition_count
from counterpoise.data.times import Times
from counterpoise.errors import DataError
from counterpoise.reading.sources import Batch
from counterpoise.reading.values import Levels

T = TypeVar("T")

_MOST_BATCHES = 64  # the shuffle has a task for each batch and partition


class _Split(NamedTuple):
    """A batch as one task read it, with a checksum of every value in its pieces."""

    summary: Summary
    checksum: int
    pieces: list[pl.DataFrame]


class ClusterStore(RegroupedStore):
    """Every partition is the result of a task, so the scheduler can remake it if a worker dies.

    Remaking it reads the data again, so each piece is checked against the first reading.
    """

    def __init__(self, panel: Panel, names: Sequence[str], client: Any) -> None:
        self.client, self.threads = client, max(2, sum(client.nthreads().values()))
        self.holdings: list[Any] = []
        wanted = max(
            partition_count(panel.source.n_rows, None), min(self.threads, panel.source.n_rows // 100 + 1)
        )
        super().__init__(panel, names, wanted)

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.client.submit(function, *arguments, pure=False)

    def _split(self, plan: Plan, names: Sequence[str]) -> tuple[list[Summary], list[Any]]:
        size = min(max(PARTITION_ROWS, plan.n_rows // _MOST_BATCHES), 8 * PARTITION_ROWS)
        splits = [self._submit(partial(_read, plan, *job)) for job in self._batches(names, size, remote=True)]
        summaries, checksums = zip(
            *self.client.gather(self.client.map(_about, splits, pure=False)), strict=True
        )
        return list(summaries), list(zip(splits, checksums, strict=True))

    def _assemble(self, plan: Plan, pieces: list[Any]) -> None:
        join = partial(assemble, plan, self.times, dict(self.levels))
        splits, checksums = zip(*pieces, strict=True)
        holdings = [
            self._submit(
                join, earlier, self.client.map(partial(_piece, index), splits, checksums, pure=False)
            )
            for index, earlier in zip(self.filled, self.holdings or [None] * self.n_partitions, strict=True)
        ]
        self.client.gather(self.client.map(len, holdings, pure=False))  # raises any worker's error here
        self.holdings = holdings

    def run(self, task: Callable[[Partition], T], partitions: Sequence[int]) -> Iterator[T]:
        visit = partial(_visit, task, self.times, self.levels)
        pending = deque(self.client.map(visit, [self.holdings[index] for index in partitions], pure=False))
        while pending:
            yield pending.popleft().result()


def _read(plan: Plan, batch: Batch, first_row: int) -> _Split:
    summary, pieces = plan.split(batch, first_row)
    return _Split(summary, checksum(pl.concat(pieces)), pieces)


def _about(split: _Split) -> tuple[Summary, int]:
    return split.summary, split.checksum


def _piece(index: int, split: _Split, expected: int) -> pl.DataFrame:
    if split.checksum != expected:
        raise DataError(
            "The data changed after the analysis began: a worker had to read it again, and found other "
            "values. Fit the models again."
        )
    return split.pieces[index]


def _visit(task: Callable[[Partition], T], times: Times, levels: Mapping[str, Levels], holding: Holding) -> T:
    return task(holding.partition(times, levels))
