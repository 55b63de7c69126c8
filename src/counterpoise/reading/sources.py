"""Where the user's columns come from. A source hands over only the columns asked for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from counterpoise.errors import DataError, suggest
from counterpoise.reading.values import show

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
    value_labels: Mapping[str, Mapping[Any, str]] = {}  # from Stata and SPSS, for display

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
        return found[0]

    def select(self, names: Sequence[str]) -> list[pl.Expr]:
        """Expressions that pick columns under the names that the user wrote."""
        return [pl.nth(list(self.names).index(self.find(name))).alias(name) for name in names]


def fold(name: str) -> str:
    """A header without the case and padding that files add."""
    return " ".join(name.casefold().split())


class PolarsSource(DataSource):
    """A Polars table."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame, self.names, self.n_rows = frame.clone(), frame.columns, frame.height

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame([self.frame.get_column(self.find(name)).alias(name) for name in names])


class PandasSource(DataSource):
    """A pandas table. Numbers are not copied, and text needs no Arrow library."""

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
        return pl.DataFrame(
            [_from_pandas(self.frame[c]).alias(n) for n, c in zip(names, labels, strict=True)]
        )


class ArrowSource(DataSource):
    """A PyArrow table."""

    def __init__(self, table: Any) -> None:
        self.table, self.names, self.n_rows = table, table.column_names, table.num_rows

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        with reading("the Arrow table"):
            return pl.DataFrame([_from_arrow(self.table[self.find(name)]).alias(name) for name in names])


def _from_arrow(column: Any) -> pl.Series:
    series = pl.Series(column)
    if getattr(column.type, "ordered", False):  # Polars forgets the order of an Arrow dictionary
        pieces = getattr(column, "chunks", [column])
        levels = [level for piece in pieces for level in pl.Series(piece.dictionary).cast(pl.String)]
        return series.cast(pl.String).cast(pl.Enum(list(dict.fromkeys(levels))))
    return series.dt.replace_time_zone(None) if series.dtype == pl.Datetime else series


def _from_pandas(column: Any) -> pl.Series:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy())
    if getattr(column.dtype, "storage", None) == "pyarrow":
        return _from_arrow(column.array.__arrow_array__())
    if str(column.dtype).startswith(("period[Q", "period[W")):  # their labels do not say their order
        column = column.dt.start_time
    if column.dtype.kind in "mM":
        naive = column.dt.tz_localize(None) if column.dtype.kind == "M" else column
        return pl.Series(naive.dt.as_unit("us").to_numpy())
    if column.dtype == "category":
        codes, levels = column.cat.codes.to_numpy(), list(column.cat.categories)
        texts = [show(level) for level in levels]
        # pandas sorts categories unless told otherwise, and that order is not the user's choice.
        chosen = column.cat.ordered or texts != sorted(texts)
        distinct = pl.Series(texts, dtype=pl.Enum(list(dict.fromkeys(texts))) if chosen else pl.Categorical)
    else:
        try:
            codes, uniques = column.factorize()
        except TypeError:
            raise DataError(
                f"Column `{column.name}` holds lists or objects. Give one value a cell."
            ) from None
        levels = [level.item() if isinstance(level, np.generic) else level for level in uniques]
        kinds = {type(level) for level in levels}
        plain = kinds <= {int, float} or (
            len(kinds) == 1 and kinds.pop().__module__ in ("builtins", "datetime", "decimal")
        )
        distinct = pl.Series(levels if plain else [show(level) for level in levels], strict=False)
    return distinct.extend_constant(None, 1).gather(np.where(codes < 0, len(distinct), codes.astype(np.intp)))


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
