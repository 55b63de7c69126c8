"""Partitions kept in a private folder, and read one at a time."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.data.progress import tracked
from counterpoise.data.regroup import Holding, Plan, RegroupedStore, Summary, assemble
from counterpoise.data.scratch import private_folder, writing
from counterpoise.data.stores import PARTITION_ROWS, Local, Panel, partition_count
from counterpoise.reading.sources import Batch
from counterpoise.result import Array

T = TypeVar("T")
Spill = tuple[Path, list[int]]  # a batch's file, and where each partition's piece starts in it


class DiskStore(RegroupedStore):
    """One file for each partition and column."""

    def __init__(self, panel: Panel, names: Sequence[str], settings: Local) -> None:
        self.settings, self._folder = settings, private_folder(settings.temp_dir)
        self.folder = Path(self._folder.name)
        self._types: dict[tuple[int, str], np.dtype[Any]] = {}
        try:
            super().__init__(panel, names, partition_count(panel.source.n_rows, settings.partition_rows))
        except BaseException:
            self._folder.cleanup()
            raise

    def load(self, names: Sequence[str]) -> None:
        try:
            with writing(self.folder):
                super().load(names)
        finally:
            for spill in self.folder.glob("batch-*"):
                spill.unlink()

    def _split(self, plan: Plan, names: Sequence[str]) -> tuple[list[Summary], list[Spill]]:
        def spill(job: tuple[Batch, int]) -> tuple[Summary, Spill]:
            summary, pieces = plan.split(*job)
            path, starts = self.folder / f"batch-{job[1]}", [0]
            with path.open("wb") as file:
                for piece in pieces:
                    starts.append(starts[-1] + file.write(piece.write_ipc_stream(None).getbuffer()))
            return summary, (path, starts)

        size = 2 * (self.settings.partition_rows or PARTITION_ROWS)
        done = self.settings.run(spill, self._batches(names, size, remote=False))
        results = list(tracked(done, -(-plan.n_rows // size), "Reading the data"))
        return [summary for summary, _ in results], [spill for _, spill in results]

    def _assemble(self, plan: Plan, pieces: list[Spill]) -> None:
        def piece(index: int, path: Path, starts: list[int]) -> pl.DataFrame:
            with path.open("rb") as file:
                file.seek(starts[index])
                return pl.read_ipc_stream(io.BytesIO(file.read(starts[index + 1] - starts[index])))

        def write(index: int) -> None:
            earlier = (
                None
                if plan.with_keys
                else Holding(self._read(index, "layout"), self._read(index, "order"), {})
            )
            held = assemble(
                plan, self.times, self.levels, earlier, [piece(index, *spill) for spill in pieces]
            )
            files = {"layout": held.layout, "order": held.order} if plan.with_keys else {}
            for name, value in files.items():
                (self.folder / f"{index}-{name}").write_bytes(pickle.dumps(value))
            for position, name in enumerate(plan.names, len(self.loaded)):
                self._types[index, name] = held.arrays[name].dtype
                (self.folder / f"{index}-{position}").write_bytes(
                    np.ascontiguousarray(held.arrays[name]).data
                )

        list(tracked(self.settings.run(write, self.filled), self.n_partitions, "Grouping rows by person"))

    def _read(self, index: int, name: str) -> Any:
        return pickle.loads((self.folder / f"{index}-{name}").read_bytes())

    def _column(self, index: int, name: str) -> Array:
        return np.asarray(
            np.memmap(self.folder / f"{index}-{self.loaded.index(name)}", self._types[index, name], "r")
        )

    def run(self, task: Callable[[Partition], T], partitions: Sequence[int]) -> Iterator[T]:
        def visit(index: int) -> T:
            return task(
                Partition(self._read(index, "layout"), self.times, self.levels, partial(self._column, index))
            )

        return self.settings.run(visit, [self.filled[position] for position in partitions])
