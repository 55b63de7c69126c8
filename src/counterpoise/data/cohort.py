"""A validated table, and the two things done with it: map over partitions, and add up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.progress import tracked
from counterpoise.data.stores import STREAM_ABOVE_ROWS, Local, MemoryStore, Panel, Store, hash_ids, mix
from counterpoise.data.times import Times
from counterpoise.entry import serial_blas
from counterpoise.errors import DataError, OptionError
from counterpoise.reading.files import open_source
from counterpoise.reading.sources import JoinedSource, has
from counterpoise.reading.values import Levels
from counterpoise.result import Array

T = TypeVar("T")


class Enrolment(NamedTuple):
    """Who is in the study and on which clock, as `fit` was told."""

    subset: str | None = None
    entry: str | None = None
    end: str | None = None


EVERYONE = Enrolment()


class Cohort:
    """People split into partitions. Tasks are sent to the partitions, so they must not hold the cohort."""

    def __init__(
        self, store: Store, executor: Any, enrolment: Enrolment = EVERYONE, whole: Cohort | None = None
    ) -> None:
        self.store, self.executor, self.enrolment, self._whole = store, executor, enrolment, whole
        self.source, self.id, self.time, self.times = store.source, store.id, store.time, store.times
        self.n_rows, self.n_people, self.gaps = self.total(lambda part: (len(part), part.n_people, part.gaps))

    @property
    def whole(self) -> Cohort:
        """The table as it was read, before enrolment."""
        return self._whole or self

    def require(self, names: Iterable[str]) -> None:
        """Load whichever of these columns the partitions lack."""
        wanted = [
            name for name in dict.fromkeys(names) if name not in self.store.loaded and name != self.time
        ]
        if wanted:
            self.store.load(wanted)

    def map(self, task: Callable[[Partition], T], only: range | None = None) -> Iterator[T]:
        """Each partition's result, in a fixed order."""
        partitions = range(self.store.n_partitions) if only is None else only
        return tracked(self.store.run(partial(_run, task), partitions), len(partitions), "Reading the cohort")

    def total(self, task: Callable[[Partition], T], only: range | None = None) -> T:
        """The sum of the partitions' results."""
        with serial_blas():
            return reduce(add, self.map(task, only))

    def gather(self, task: Callable[[Partition], Array], into: Array | None = None, fill: float = 0) -> Array:
        """Values on every row (the last axis), in the caller's order; `fill` outside the subset."""
        gathered = np.empty(0) if into is None else into
        for rows, values in self.map(lambda part: (part.layout.source_rows, task(part))):
            if not gathered.size:
                gathered = np.full((*values.shape[:-1], self.source.n_rows), fill, dtype=values.dtype)
            gathered[..., rows] = values
        return gathered

    def find(self, task: Callable[[Partition], Array]) -> tuple[int, str]:
        """How many rows a test picks out, and a description of the first."""
        found = self.total(lambda part: examples(part, task(part)))
        return tally(found)

    def fingerprint(self, names: Sequence[str]) -> int:
        """A checksum of the ids, times and some columns."""
        return self.total(partial(_fingerprint, names)) % 2**64

    def joined(self, other: Cohort) -> Cohort:
        """A cohort that has the columns of both, if they hold the same rows."""
        if other is self:
            return self
        shared = [name for name in self.store.loaded if name in other.store.loaded]
        if (self.n_rows, self.id, self.time) != (other.n_rows, other.id, other.time):
            raise _mismatch()
        both = self
        if not all(has(self.source, name) for name in other.store.loaded):
            source = JoinedSource(self.source, other.source)
            both = open_cohort(source, self.id, self.time, self.store.loaded, self.executor)
        shared += [name for name in other.store.loaded if has(self.source, name) and name not in shared]
        both.require(other.store.loaded)
        if both.fingerprint(shared) != other.fingerprint(shared):
            raise _mismatch()
        return both


def open_cohort(
    data: Any,
    id: str | None,
    time: str | None,
    names: Sequence[str],
    executor: Any,
    like: tuple[Times | None, Mapping[str, Levels]] | None = None,
) -> Cohort:
    """Read, validate and partition the user's table. `like` imposes a cohort's times and levels."""
    for option, name in (("id", id), ("time", time)):
        if name is not None and not isinstance(name, str):
            raise OptionError(f"{option}= takes the name of a column, not a {type(name).__name__}.")
    if id is not None and id == time:
        raise OptionError(f"id= and time= both name `{id}`. Give two different columns.")
    names = [name for name in dict.fromkeys(names) if name != time]
    keys = [name for name in (id, time) if name is not None]
    if isinstance(data, Cohort):
        if (id, time) != (data.id, data.time) or executor not in (None, data.executor):
            raise OptionError(
                "A model brings its own id, time and executor. Leave them out, or give the table itself."
            )
        data.require(names)
        return data
    source = open_source(data, [*keys, *names], [id] if id else [])
    for name in (*keys, *names):
        source.find(name)
    if source.n_rows == 0:
        raise DataError("The data has no rows. Check the file, and any filter applied to it.")
    imposed = like or (None, {})
    return Cohort(_store(Panel(source, id, time, *imposed), names, executor), executor)


def _store(panel: Panel, names: list[str], executor: Any) -> Store:
    if executor is None or isinstance(executor, Local):
        settings = executor or Local()
        large = panel.source.streams and panel.source.n_rows > STREAM_ABOVE_ROWS
        if not (large if settings.stream is None else settings.stream):
            return MemoryStore(panel, names, settings)
        from counterpoise.data.disk import DiskStore

        return DiskStore(panel, names, settings)
    if not hasattr(executor, "scheduler_info"):
        raise OptionError(f"executor= takes cp.Local(...) or a Dask Client, not a {type(executor).__name__}.")
    from counterpoise.data.cluster import ClusterStore

    return ClusterStore(panel, names, executor)


def _run(task: Callable[[Partition], T], part: Partition) -> T:
    # Missing values and limits pass through as NaN and infinity, and are checked where they matter.
    with serial_blas(), np.errstate(all="ignore"):
        return task(part)


def add(first: Any, second: Any) -> Any:
    """Add two results of the same shape. Lists are joined and sets united."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, tuple):
        sums = map(add, first, second)
        return type(first)(*sums) if hasattr(first, "_fields") else tuple(sums)
    if isinstance(first, dict):
        return {key: add(first.get(key), second.get(key)) for key in {**first, **second}}
    return first | second if isinstance(first, set) else first + second


Examples = list[tuple[int, int, str]]


def examples(part: Partition, chosen: Array) -> Examples:
    """A partition's share of the answer to "how many rows, and which comes first?"."""
    rows = np.flatnonzero(chosen)
    if not len(rows):
        return []
    first = int(rows[np.argmin(part.layout.source_rows[rows])])
    return [(int(part.layout.source_rows[first]), len(rows), part.describe_row(first))]


def tally(found: Examples) -> tuple[int, str]:
    """The count and the first example."""
    return sum(n for _, n, _ in found), min(found)[2] if found else ""


def _fingerprint(names: Sequence[str], part: Partition) -> int:
    """A sum over rows that does not depend on how they are partitioned."""
    rows = mix(part.layout.source_rows) | np.uint64(1)
    total = int((hash_ids(part.layout.ids)[part.rows.person] + mix(part.rows.time)) @ rows)
    for name in names:
        values = np.nan_to_num(part.fetch(name).astype(float), nan=np.inf)
        total += int(mix(values.view(np.uint64)) @ rows)
    return total


def _mismatch() -> DataError:
    return DataError(
        "These models were fitted to different tables. Fit them to the same rows, in the same order and with "
        "the same id and time, and use at_risk= to limit a model to some rows."
    )
