"""Partitions held by the workers of a Dask cluster."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from counterpoise.data.partition import Partition
from counterpoise.data.regroup import Holding, Plan, RegroupedStore, Summary, assemble
from counterpoise.data.stores import PARTITION_ROWS, Panel, partition_count
from counterpoise.data.times import Times
from counterpoise.reading.values import Levels

T = TypeVar("T")

_MOST_BATCHES = 64  # the shuffle has a task for each batch and partition


class ClusterStore(RegroupedStore):
    """Every partition is the result of a task, so the scheduler can remake it if a worker dies."""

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
        splits = [self._submit(partial(plan.split, *job)) for job in self._batches(names, size, remote=True)]
        return self.client.gather([self._submit(operator.getitem, split, 0) for split in splits]), splits

    def _assemble(self, plan: Plan, pieces: list[Any]) -> None:
        join = partial(assemble, plan, self.times, dict(self.levels))
        holdings = [
            self._submit(join, earlier, self.client.map(partial(_piece, index), pieces, pure=False))
            for index, earlier in zip(self.filled, self.holdings or [None] * self.n_partitions, strict=True)
        ]
        self.client.gather(self.client.map(len, holdings, pure=False))  # raises any worker's error here
        self.holdings = holdings

    def run(self, task: Callable[[Partition], T], partitions: Sequence[int]) -> Iterator[T]:
        visit = partial(_visit, task, self.times, self.levels)
        pending = deque(self.client.map(visit, [self.holdings[index] for index in partitions], pure=False))
        while pending:
            yield pending.popleft().result()


def _piece(index: int, split: tuple[Summary, list[Any]]) -> Any:
    return split[1][index]


def _visit(task: Callable[[Partition], T], times: Times, levels: Mapping[str, Levels], holding: Holding) -> T:
    return task(holding.partition(times, levels))
