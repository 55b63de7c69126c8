"""Who holds the partitions and who runs the map over them: the one seam for scale."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition, arrange, comes_in_runs, refuse_repeats
from counterpoise.data.times import ONE_TIME, Times, distinct, learn_times
from counterpoise.entry import check_number
from counterpoise.errors import DataError, count
from counterpoise.reading.labels import Meaning, Vocabulary, meanings_in
from counterpoise.reading.sources import DataSource
from counterpoise.reading.values import Levels, as_array, is_complete, is_text, labels_seen, order_levels
from counterpoise.result import Array

T = TypeVar("T")
U = TypeVar("U")

PARTITION_ROWS = 500_000
STREAM_ABOVE_ROWS = 4_000_000
_SPLIT_ABOVE_ROWS = 50_000


@dataclass(frozen=True)
class Local:
    """Settings for work on this machine. The defaults suit every size of input.

    Parameters
    ----------
    threads : int, optional
        How many partitions to work on at once. By default, one for each core, up to 16.
    temp_dir : str or path, optional
        Where to make the private folder that holds a streamed cohort. By default, the system's
        temporary folder (``TMPDIR``).
    stream : bool, optional
        Whether to keep the cohort on disk. By default, Parquet files and LazyFrames of more than
        4 million rows are streamed.
    partition_rows : int, optional
        About how many rows a partition holds.

    Examples
    --------
    >>> import counterpoise as cp
    >>> visits = cp.simulate(200, seed=1)
    >>> model = cp.fit("a ~ C(t) * l", visits, id="id", time="t", executor=cp.Local(threads=1))
    """

    threads: int | None = None
    temp_dir: str | os.PathLike[str] | None = None
    stream: bool | None = None
    partition_rows: int | None = None

    def __post_init__(self) -> None:
        for option in ("threads", "partition_rows"):
            if getattr(self, option) is not None:
                check_number(option, getattr(self, option), 1, 1e9, whole=True)

    def run(self, task: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """Results in order, with few enough under way that memory stays bounded."""
        threads = self.threads or default_threads()
        if threads == 1 or (isinstance(items, Sequence) and len(items) == 1):
            yield from map(task, items)
            return
        pending: deque[Future[U]] = deque()
        try:
            for item in items:
                pending.append(_pool(threads, os.getpid()).submit(task, item))
                if len(pending) > threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                if not future.cancel():
                    future.exception()  # wait, so that nothing writes after a clean-up


def default_threads() -> int:
    """The cores that this process may use."""
    return min(pl.thread_pool_size(), 16)


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="counterpoise")  # a forked process needs its own


def partition_count(n_rows: int, partition_rows: int | None) -> int:
    """How many partitions to make: enough for the cores, each large enough to keep BLAS busy."""
    if partition_rows is not None:
        return -(-n_rows // partition_rows)
    if n_rows < _SPLIT_ABOVE_ROWS:
        return 1
    cores = max(2, min(default_threads(), n_rows // 125_000))
    return cores * -(-n_rows // (cores * PARTITION_ROWS))


def assign(ids: pl.Series, n_partitions: int) -> Array:
    """Each row's partition, from its id alone. No result depends on it, so Polars' quick hash will do."""
    hashes = (ids.cast(pl.String) if is_text(ids.dtype) else ids).hash(0) // 2**32 * n_partitions // 2**32
    return hashes.cast(pl.UInt16 if n_partitions < 2**16 else pl.UInt32).to_numpy()


def hash_ids(ids: pl.Series) -> Array:
    """A well-mixed number for each id, the same whether a whole number is stored as text or not.

    Published results depend on these, so they are defined here: Polars' own hash changes between versions.
    """
    if is_text(ids.dtype) or ids.dtype in (pl.Decimal, pl.Int128):
        ids = ids.cast(pl.String)
        whole = ids.cast(pl.Int64, strict=False)
        spelt_plainly = (whole.cast(pl.String) == ids).fill_null(False)
        numbers = mix(whole.fill_null(0).to_numpy())
        return (
            numbers if spelt_plainly.all() else np.where(spelt_plainly.to_numpy(), numbers, _hash_texts(ids))
        )
    values = ids.to_physical().to_numpy()
    if values.dtype.kind != "f":
        return mix(values.astype(np.int64))
    values = values.astype(float)
    is_whole = (values == np.round(values)) & (np.abs(values) < 2**63)
    return mix(np.where(is_whole, np.where(is_whole, values, 0).astype(np.int64), values.view(np.int64)))


def _hash_texts(texts: pl.Series) -> Array:
    """Start from the length in UTF-8, and mix in the bytes eight at a time, as little-endian numbers."""
    lengths = texts.str.len_bytes().fill_null(0).to_numpy().astype(np.int64)
    content = texts.str.join("").item().encode() + bytes(8)
    words = np.ndarray(len(content) - 7, "<u8", content, strides=1)  # one begins at every byte
    starts, hashes = np.cumsum(lengths) - lengths, mix(lengths)
    for offset in range(0, lengths.max(initial=0), 8):
        rows = np.flatnonzero(lengths > offset)
        beyond = (8 * np.maximum(offset + 8 - lengths[rows], 0)).astype(np.uint64)
        hashes[rows] = mix(hashes[rows] ^ (words[starts[rows] + offset] << beyond >> beyond))
    return hashes


def mix(numbers: Array) -> Array:
    """Scramble 64-bit integers (the SplitMix64 finaliser)."""
    z = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ (z >> np.uint64(31)))


def check_keys(keys: pl.DataFrame, first_row: int = 0) -> None:
    """Refuse a missing id or time."""
    for column in keys:
        if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary):
            raise DataError(
                f"Column `{column.name}` has the type {column.dtype}. Use numbers, text or dates."
            )
        if column.null_count() or (column.dtype.is_float() and not column.is_finite().all()):
            absent = ~column.is_finite().fill_null(False) if column.dtype.is_float() else column.is_null()
            raise DataError(
                f"`{column.name}` is missing on {count(absent.sum(), 'row')}, for example data row "
                f"{first_row + absent.arg_true()[0] + 1:,}. Fill it in, or remove those rows."
            )


def checksum(frame: pl.DataFrame, first_row: int = 0) -> int:
    """A number that changes if any value or the order of the rows does."""
    rows = mix(np.arange(first_row, first_row + frame.height)) | np.uint64(1)
    columns = (column.cast(pl.String) if is_text(column.dtype) else column for column in frame)
    return sum(int(column.hash(0).to_numpy() @ rows) for column in columns) % 2**64


class Panel(NamedTuple):
    """A table, the columns that index it, and any times and levels imposed on it by another cohort."""

    source: DataSource
    id: str | None
    time: str | None
    times: Times | None
    levels: Mapping[str, Levels]


class Store:
    """The partitions of one cohort."""

    times: Times
    n_partitions: int
    remembers = False  # whether partitions keep what they compute from one pass to the next

    def __init__(self, panel: Panel) -> None:
        self.source, self.id, self.time, self._imposed, self._imposed_levels = panel
        self.keys = [name for name in (self.id, self.time) if name is not None]
        self.levels = Vocabulary()
        self.loaded: list[str] = []
        self.categories: set[str] = set()  # columns whose type says that they are categories
        self.complete: set[str] = set(self.keys)  # columns with nothing missing

    def settle_times(self, seen: pl.Series | None) -> None:
        """Learn the times, or check that they are among those of another cohort."""
        self.times = self._imposed or (ONE_TIME if seen is None else learn_times(seen))
        if self.time is not None:
            labels = self.source.value_labels.get(self.source.find(self.time), {})
            self.levels.meanings[self.time] = Meaning(
                self.time, labels, (), self.times.labels.dtype.is_temporal()
            )
        if self._imposed is not None and seen is not None:
            for label in seen:
                self._imposed.position(label)

    def settle_levels(self, name: str, labels: set[str], dtype: pl.DataType) -> None:
        """Put a text column's labels in order."""
        self.levels[name] = tuple(
            dict.fromkeys([*self._imposed_levels.get(name, ()), *order_levels(labels, dtype)])
        )
        if dtype != pl.String:
            self.categories.add(name)

    def settle_meaning(self, name: str, dtype: pl.DataType) -> None:
        """Note what a column's codes stand for. New rows without labels keep those of the model's data."""
        own, earlier = self.source.meaning(name, dtype), meanings_in(self._imposed_levels).get(name)
        self.levels.meanings[name] = (
            replace(own, labels=earlier.labels) if earlier and not own.labels else own
        )

    def load(self, names: Sequence[str]) -> None:
        """Make more columns available to the partitions."""
        raise NotImplementedError

    def key_pieces(self) -> Iterator[pl.DataFrame]:
        """The ids and times, in the row order that the partitions were made from."""
        raise NotImplementedError

    def run(self, task: Callable[[Partition], T], partitions: Sequence[int]) -> Iterator[T]:
        """Run a task on each partition, and yield the results in order."""
        raise NotImplementedError


class MemoryStore(Store):
    """Partitions that index into the caller's columns, mapped over by threads."""

    remembers = True

    def __init__(self, panel: Panel, names: Sequence[str], settings: Local) -> None:
        super().__init__(panel)
        source, id, time, *_ = panel
        self.settings = settings
        self.arrays: dict[str, Array] = {}
        self._anchors = self.keys or list(names)
        self._anchor = source.read(self._anchors)
        keys = self._anchor if self.keys else pl.DataFrame()
        check_keys(keys)
        self.settle_times(distinct(keys[time]) if time else None)
        groups = self._split(
            keys[id] if id else None, partition_count(source.n_rows, settings.partition_rows)
        )
        self.partitions = list(settings.run(partial(self._partition, keys), groups))
        self.n_partitions = len(self.partitions)
        self.load(names)

    def _split(self, ids: pl.Series | None, wanted: int) -> list[Array | slice]:
        n = self.source.n_rows
        cuts = np.linspace(0, n, wanted + 1).astype(int)
        if ids is not None and self.time is not None and wanted > 1:
            lengths, people = ids.rle().struct.unnest() if comes_in_runs(ids) else (None, ids)
            if lengths is None or people.n_unique() < len(people):
                assigned = assign(ids, wanted)
                sizes = np.bincount(assigned, minlength=wanted)
                groups = np.split(np.argsort(assigned, kind="stable"), np.cumsum(sizes)[:-1])
                return [group for group in groups if len(group)]
            starts = np.cumulative_sum(lengths.to_numpy(), dtype=int, include_initial=True)
            cuts = starts[np.searchsorted(starts, cuts)]
        elif ids is not None and wanted > 1:
            refuse_repeats(ids)
        return [slice(int(a), int(b)) for a, b in pairwise(cuts) if b > a]

    def _partition(self, keys: pl.DataFrame, rows: Array | slice) -> Partition:
        positions = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        ids, visits = (keys[name][rows] if name else None for name in (self.id, self.time))
        layout, order = arrange(positions, ids, visits, self.times)
        index = rows if isinstance(order, slice) else layout.source_rows
        return Partition(layout, self.times, self.levels, self.arrays.__getitem__, index)

    def load(self, names: Sequence[str]) -> None:
        # A lazy query may return its rows in another order each time that it runs.
        recheck = self._anchors if self.source.may_reorder else []
        frame = self.source.read(list(dict.fromkeys([*recheck, *names])))
        if (frame.width and frame.height != self.source.n_rows) or (
            recheck and not frame[recheck].equals(self._anchor)
        ):
            raise unstable_source()
        for name in names:
            column = frame[name]
            self.settle_meaning(name, column.dtype)
            if is_text(column.dtype):
                self.settle_levels(name, labels_seen(column), column.dtype)
            self.arrays[name] = as_array(column, self.levels.get(name))
            self.loaded.append(name)
        checked = (
            self.settings.run(is_complete, [frame[name] for name in names])
            if frame.height > _SPLIT_ABOVE_ROWS
            else (is_complete(frame[name]) for name in names)
        )
        self.complete |= {name for name, whole in zip(names, checked, strict=True) if whole}

    def key_pieces(self) -> Iterator[pl.DataFrame]:
        return self._anchor.iter_slices(4 * PARTITION_ROWS)

    def run(self, task: Callable[[Partition], T], partitions: Sequence[int]) -> Iterator[T]:
        return self.settings.run(task, [self.partitions[index] for index in partitions])


def unstable_source() -> DataError:
    """The error for input that differs between two readings."""
    return DataError(
        "The data gave different rows, or another row order, when it was read again. Sort the LazyFrame, "
        "pass maintain_order to its joins, or write it to Parquet first."
    )
