"""Where the user's columns come from. A source hands over only the columns asked for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from counterpoise.errors import DataError, suggest
from counterpoise.reading.columns import from_arrow, from_pandas
from counterpoise.reading.labels import Meaning, doubtful_codes
from counterpoise.reading.values import Value, fold

Batch = Callable[[], pl.DataFrame]


class DataSource:
    """A table whose columns can be read by name."""

    names: Sequence[str] = ()
    n_rows: int = 0
    in_memory = True
    streams = False  # whether it can be read piece by piece
    may_reorder = False
    notes: tuple[str, ...] = ()
    paths: Sequence[Path] = ()
    # These three go by the source's own spelling of a column.
    variable_labels: Mapping[str, str] = {}
    value_labels: Mapping[str, Mapping[Any, str]] = {}
    missing_codes: Mapping[str, Sequence[Value]] = {}  # already read as null; listing them settles a doubt

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        """The named columns, whole."""
        raise NotImplementedError

    def batches(self, names: Sequence[str], size: int, *, remote: bool) -> Iterator[tuple[Batch, int]]:
        """Calls that each read the next rows, and how many; `remote` ones can be sent to another machine."""
        for piece in self.read(names).iter_slices(size):
            yield partial(pl.DataFrame, piece), piece.height

    def find(self, name: str) -> str:
        """The source's own spelling of a column."""
        found = [known for known in self.names if known == name]
        if not found and not self.in_memory:
            found = [known for known in self.names if fold(known) == fold(name)]
        if not found:
            raise DataError(f"The data has no column `{name}`. {suggest(name, self.names)}")
        if len(found) > 1:
            raise DataError(f"The data has {len(found)} columns named `{name}`. Rename all but one.")
        if _is_pattern(name):
            raise DataError(f"Polars takes the column name `{name}` for a pattern. Rename that column.")
        return found[0]

    def meaning(self, name: str, dtype: pl.DataType) -> Meaning:
        """A column's value labels, and which of its codes may be no quantity."""
        labels = self.value_labels.get(self.find(name), {})
        seen: set[float] = set()
        if labels and dtype.is_numeric() and self.find(name) not in self.missing_codes:
            for batch, _ in self.batches([name], 1_000_000, remote=False):
                values = batch().to_series().cast(pl.Float64).drop_nulls().drop_nans().unique()
                is_labelled = values.is_in([float(code) for code in labels if not isinstance(code, str)])
                seen |= {*values.filter(is_labelled), *values.filter(~is_labelled).head(3)}
        return Meaning(name, labels, doubtful_codes(labels, seen), dtype in (pl.Date, pl.Datetime))

    def select(self, names: Sequence[str]) -> list[pl.Expr]:
        """Expressions that pick columns under the names that the user wrote."""
        return [pl.nth(list(self.names).index(self.find(name))).alias(name) for name in names]


class PolarsSource(DataSource):
    """A Polars table."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame, self.names, self.n_rows = frame.clone(), frame.columns, frame.height

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        columns = (self.frame.get_column(self.find(name)).alias(name) for name in names)
        return pl.DataFrame([c.ext.storage() if isinstance(c.dtype, pl.Extension) else c for c in columns])


class PandasSource(DataSource):
    """A pandas table."""

    def __init__(self, frame: Any) -> None:
        import pandas

        # From pandas 3, a shallow copy is safe from the caller's later edits.
        self.frame = frame.copy(deep=int(pandas.__version__.split(".")[0]) < 3)
        self.names, self.n_rows = [str(name) for name in frame.columns], len(frame)

    def find(self, name: str) -> str:
        if name not in self.names and name in self.frame.index.names:
            raise DataError(f"`{name}` is in the table's index. Make it a column, with reset_index().")
        return super().find(name)

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        labels = [self.frame.columns[list(self.names).index(self.find(name))] for name in names]
        return pl.DataFrame([from_pandas(self.frame[c]).alias(n) for n, c in zip(names, labels, strict=True)])


class ArrowSource(DataSource):
    """A PyArrow table."""

    def __init__(self, table: Any) -> None:
        self.table, self.names, self.n_rows = table, table.column_names, table.num_rows

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        import pyarrow as pa

        with reading("the Arrow table", [pa.ArrowException]):
            columns = (pa.table(self.table.select([self.find(name)])) for name in names)
            return pl.DataFrame(
                [from_arrow(own).alias(name) for name, own in zip(names, columns, strict=True)]
            )


class DaskSource(DataSource):
    """A Dask DataFrame. The columns that are used are computed, and held in memory."""

    in_memory = False
    may_reorder = True

    def __init__(self, frame: Any) -> None:
        self.frame, self.names, self.n_rows = frame, [str(name) for name in frame.columns], len(frame)

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        labels = [self.frame.columns[list(self.names).index(self.find(name))] for name in names]
        table = self.frame[list(dict.fromkeys(labels))].compute()
        return pl.DataFrame([from_pandas(table[c]).alias(n) for n, c in zip(names, labels, strict=True)])


class LazySource(DataSource):
    """A Polars LazyFrame."""

    in_memory = False
    streams = may_reorder = True

    def __init__(self, frame: pl.LazyFrame) -> None:
        self.frame = frame
        with reading("the LazyFrame"):
            self.names = frame.collect_schema().names()
            self.n_rows = frame.select(pl.len()).collect(engine="streaming").item()

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        return collect(self.frame.select(self.select(names)), "the LazyFrame")

    def batches(self, names: Sequence[str], size: int, *, remote: bool) -> Iterator[tuple[Batch, int]]:
        query = self.frame.select(self.select(names))
        if remote:
            for start in range(0, self.n_rows, size):
                yield (
                    partial(collect, query.slice(start, size), "the LazyFrame"),
                    min(size, self.n_rows - start),
                )
            return
        with reading("the LazyFrame"):
            for piece in query.collect_batches(chunk_size=size):
                yield partial(pl.DataFrame, piece), piece.height


class JoinedSource(DataSource):
    """Two sources with the same rows, side by side. The first wins where both have a column."""

    def __init__(self, first: DataSource, second: DataSource) -> None:
        self.first, self.second = first, second
        self.names = list(dict.fromkeys([*first.names, *second.names]))
        self.n_rows, self.in_memory = first.n_rows, first.in_memory and second.in_memory
        self.variable_labels = {**second.variable_labels, **first.variable_labels}
        self.value_labels = {**second.value_labels, **first.value_labels}
        self.missing_codes = {**second.missing_codes, **first.missing_codes}

    def _sides(self, names: Sequence[str]) -> Mapping[DataSource, list[str]]:
        sides: dict[DataSource, list[str]] = {}
        for name in names:
            sides.setdefault(self.first if has(self.first, name) else self.second, []).append(name)
        return sides

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame([c for side, own in self._sides(names).items() for c in side.read(own)])


def has(source: DataSource, name: str) -> bool:
    """Whether a source can supply a column."""
    return name in source.names or (not source.in_memory and fold(name) in map(fold, source.names))


def readable(source: DataSource, names: Sequence[str]) -> list[str]:
    """Those of some columns whose first rows can be read. The others do no harm until they are used."""
    try:
        for batch, _ in islice(source.batches(names, 10_000, remote=False), 1):
            batch()
    except DataError:
        half = len(names) // 2
        return readable(source, names[:half]) + readable(source, names[half:]) if half else []
    return list(names)


def _is_pattern(name: str) -> bool:
    """Whether Polars would read a column's name as a choice of columns."""
    return name == "*" or (name.startswith("^") and name.endswith("$"))


def stamp(path: Path) -> tuple[int, int]:
    """A file's size and the time of its last change."""
    with reading(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


def check_unchanged(path: Path, earlier: tuple[int, int]) -> None:
    """Refuse to take more columns from a file that has changed."""
    if stamp(path) != earlier:
        raise DataError(f"{path} changed after the analysis began. Fit the models again.")


def collect(query: pl.LazyFrame, what: str) -> pl.DataFrame:
    """Run a query, naming the input if it fails."""
    with reading(what):
        return query.collect()


@contextmanager
def reading(what: object, also: Collection[type[BaseException]] = ()) -> Iterator[None]:
    """Turn a reader's failure into an error that names the input."""
    failures: tuple[type[BaseException], ...] = (
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
        OSError,
        *also,
    )
    try:
        yield
    except failures as error:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise DataError(f"Cannot read {what}: {reason}. Check that it is whole, or save it again.") from None
