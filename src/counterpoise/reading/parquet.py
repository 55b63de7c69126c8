"""Parquet input: one file, a folder or a glob."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from counterpoise.errors import DataError
from counterpoise.reading.columns import as_category, from_arrow
from counterpoise.reading.sources import Batch, DataSource, check_unchanged, reading, stamp
from counterpoise.reading.values import is_text


@dataclass(frozen=True)
class Part:
    """One file. Arrow reads it, since Polars forgets a category's order and stops at types that it lacks."""

    path: Path
    stamp: tuple[int, int]
    schema: Any
    groups: list[int]  # the lengths of its row groups
    keys: Mapping[str, pl.Series]  # the columns that its folders' names hold

    @property
    def names(self) -> list[str]:
        """Its columns."""
        return [*self.schema.names, *self.keys]

    def runs(self, size: int) -> Iterator[tuple[range, int, int]]:
        """Pieces of at most `size` rows: their row groups, how many rows to skip, and how many to take."""
        first, rows = 0, 0
        for number, length in enumerate([*self.groups, size + 1]):
            if rows and rows + length > size:
                yield from ((range(first, number), at, min(size, rows - at)) for at in range(0, rows, size))
                first, rows = number, 0
            rows += length

    def read(self, names: Sequence[str], groups: range, skip: int, take: int) -> list[pl.Series]:
        """Some rows of some columns."""
        stored = [name for name in dict.fromkeys(names) if name not in self.keys]
        with reading(self.path, [pa.ArrowException]), pq.ParquetFile(self.path) as file:
            if take == sum(self.groups[group] for group in groups):
                table = file.read_row_groups(groups, stored)
            else:  # a long row group is never held whole
                pieces = []
                for piece in file.iter_batches(take, groups, stored):
                    pieces += [piece.slice(max(skip, 0))] if skip < len(piece) else []
                    skip -= len(piece)
                    if skip <= -take:
                        break
                table = pa.Table.from_batches(pieces).slice(0, take)
            return [
                self.keys[name].new_from_index(0, take) if name in self.keys else self._column(table, name)
                for name in names
            ]

    def _column(self, table: Any, name: str) -> pl.Series:
        column = from_arrow(table.select([name]))
        # Parquet itself keeps only categories of text.
        described = (self.schema.pandas_metadata or {}).get("columns", [])
        is_category = any(
            c.get("field_name") == name and c["pandas_type"] == "categorical" for c in described
        )
        return as_category(column) if is_category and not is_text(column.dtype) else column

    def types(self, name: str) -> Iterator[pl.DataType]:
        """A column's type; for a category, as each piece has it."""
        if name in self.keys:
            yield self.keys[name].dtype
        elif pa.types.is_dictionary(self.schema.field(name).type):
            yield from (self.read([name], *run)[0].dtype for run in self.runs(max(self.groups)))
        else:
            with reading(self.path, [pa.ArrowException]):
                yield self._column(pa.schema([self.schema.field(name)]).empty_table(), name).dtype


class ParquetSource(DataSource):
    """Parquet files read as one table, in the order of their names."""

    in_memory = False
    streams = True

    def __init__(self, paths: Sequence[Path], root: Path | None = None) -> None:
        self.paths, self.parts, self._types = [path.resolve() for path in paths], [], dict[str, pl.DataType]()
        keys = _folder_keys(paths, root) if root else pl.DataFrame()
        for number, path in enumerate(self.paths):
            with reading(path, [pa.ArrowException]), pq.ParquetFile(path) as file:
                schema = file.schema_arrow
                groups = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            own = {c.name: c.slice(number, 1) for c in keys if schema.names and c.name not in schema.names}
            self.parts.append(Part(path, stamp(path), schema, groups, own))
        first = self.parts[0].names  # with any name that repeats, so that it is refused
        self.names = first + list(
            dict.fromkeys(n for part in self.parts for n in part.names if n not in first)
        )
        self.n_rows = sum(sum(part.groups) for part in self.parts)

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        return pl.concat([batch() for batch, _ in self.batches(names, self.n_rows, remote=False)])

    def batches(self, names: Sequence[str], size: int, *, remote: bool) -> Iterator[tuple[Batch, int]]:
        stored = [self.find(name) for name in names]
        for part in self.parts:
            check_unchanged(part.path, part.stamp)
        self._types |= {name: self._common_type(name) for name in stored if name not in self._types}
        types = {name: self._types[own] for name, own in zip(names, stored, strict=True)}
        for part in self.parts:
            for run in part.runs(size):
                yield partial(_batch, part, stored, run, types), run[2]

    def _common_type(self, name: str) -> pl.DataType:
        """One type for a column in every file. Whole numbers in one and decimals in another agree."""
        kinds: dict[pl.DataType, Path] = {}
        for part in (part for part in self.parts if sum(part.groups)):
            if name not in part.names:
                raise DataError(
                    f"{part.path} has no column `{name}`, but other files do. Give all files one schema."
                )
            kinds = {kind: part.path for kind in part.types(name) if kind != pl.Null} | kinds
        if len(kinds) <= 1:
            return next(iter(kinds), pl.Float64())
        if all(kind.is_integer() for kind in kinds):
            return pl.Int64()
        if all(kind.is_numeric() for kind in kinds):
            return pl.Float64()
        if all(map(is_text, kinds)):  # where they disagree, no order is the user's
            return pl.String() if pl.String() in kinds else pl.Categorical()
        found = ", but ".join(f"{kind} in {path}" for kind, path in kinds.items())
        raise DataError(f"Column `{name}` is {found}. Give all files one schema.")


def _batch(
    part: Part, stored: Sequence[str], run: tuple[range, int, int], types: Mapping[str, pl.DataType]
) -> pl.DataFrame:
    columns = zip(part.read(stored, *run), types.items(), strict=True)
    with reading(part.path):
        return pl.DataFrame([column.alias(name).cast(kind) for column, (name, kind) in columns])


def _folder_keys(paths: Sequence[Path], root: Path) -> pl.DataFrame:
    """The columns that folders named like `month=3` hold, with a row for each file and one type for all."""
    rows = [
        dict(unquote(name).split("=", 1) for name in path.parent.relative_to(root).parts if "=" in name)
        for path in paths
    ]
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        texts = pl.Series(name, [row.get(name) for row in rows]).replace("__HIVE_DEFAULT_PARTITION__", None)
        readings = (
            texts.cast(pl.Int64, strict=False),
            texts.cast(pl.Float64, strict=False),
            texts.str.to_date("%Y-%m-%d", strict=False),
        )
        padded = texts.str.contains(r"^0\d").any()  # as codes are
        columns.append(
            next((own for own in readings if own.null_count() == texts.null_count() and not padded), texts)
        )
    return pl.DataFrame(columns)
