"""Turn whatever the user passes as data into a source."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import polars as pl

from counterpoise.entry import check_number
from counterpoise.errors import DataError, OptionError, check_choice, count
from counterpoise.reading.annotated import AnnotatedSource
from counterpoise.reading.delimited import read_delimited
from counterpoise.reading.sources import (
    ArrowSource,
    DaskSource,
    DataSource,
    LazySource,
    PandasSource,
    PolarsSource,
    reading,
)
from counterpoise.reading.statistical import READERS, StatisticalSource
from counterpoise.reading.values import Value
from counterpoise.reading.workbooks import read_workbook

_PARQUET = (".parquet", ".pq", ".parq")
_PART_SUFFIX = re.compile(
    r"|\.(c?\d+|gz|gzip|snappy|zstd?|lz4|brotli)"
)  # as Hive, Spark and pandas name parts
_ARROW = (".arrow", ".feather", ".ipc")
_EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


@dataclass(frozen=True)
class DataFile:
    """A data file, with any setting that should not be guessed.

    Parameters
    ----------
    path : str or path
    separator : str, optional
        The character between the cells of a text file.
    decimal : {".", ","}, optional
        The decimal mark.
    header_row : int, optional
        The line or row that holds the column names, counted from 1.
    sheet : str, optional
        The sheet of a workbook.
    variable_labels : dict, optional
        What each column is called in words, as in ``{"sbp": "Systolic blood pressure"}``.
    value_labels : dict, optional
        What each column's codes stand for, as in ``{"sex": {1: "Male", 2: "Female"}}``. They are added to
        the file's own.
    missing_codes : dict, optional
        For each column, the codes or labels that mean missing, as in ``{"income": [98, 99]}``. An empty
        list says that all its labelled codes are amounts.

    Examples
    --------
    >>> import counterpoise as cp
    >>> cp.DataFile("visits.csv", separator=";", decimal=",").decimal
    ','
    """

    path: str | os.PathLike[str]
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    header_row: int | None = None
    sheet: str | None = None
    variable_labels: Mapping[str, str] | None = None
    value_labels: Mapping[str, Mapping[Any, str]] | None = None
    missing_codes: Mapping[str, Sequence[Value]] | None = None

    def __post_init__(self) -> None:
        mark = self.separator
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0'):
            raise OptionError(f'separator={mark!r} is not usable. Give one character, such as ";".')
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))
        if self.header_row is not None:
            check_number("header_row", self.header_row, 1, 1e6, whole=True)
        for option, kind, example in (
            ("variable_labels", str, '"Age in years"'),
            ("value_labels", Mapping, '{1: "Yes"}'),
            ("missing_codes", (list, tuple, range), "[99]"),
        ):
            given = getattr(self, option) or {}
            if not isinstance(given, Mapping) or not all(isinstance(own, kind) for own in given.values()):
                raise OptionError(f'{option}= takes a dict by column, such as {{"x": {example}}}.')


def open_source(data: Any, wanted: Collection[str] = (), text: Collection[str] = ()) -> DataSource:
    """Open a table or a path. `wanted` columns locate a header; `text` columns are never read as numbers."""
    if isinstance(data, DataSource):
        return data
    if isinstance(data, str | os.PathLike):
        data = DataFile(data)
    if isinstance(data, DataFile):
        return _open_file(data, wanted, text)
    if isinstance(data, pl.DataFrame):
        return PolarsSource(data)
    if isinstance(data, pl.LazyFrame):
        return LazySource(data)
    if hasattr(data, "npartitions") and hasattr(data, "columns"):
        return DaskSource(data)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return PandasSource(data)
    if hasattr(data, "column_names") and hasattr(data, "__arrow_c_stream__"):
        return ArrowSource(data)
    if hasattr(data, "__arrow_c_stream__"):
        with reading("the Arrow table"):
            return PolarsSource(pl.DataFrame(data))
    raise DataError(
        f"Cannot use a {type(data).__name__} as data. Give a pandas, Polars, Arrow or Dask table, or a "
        "file's path."
    )


def data_paths(location: str | os.PathLike[str]) -> list[Path]:
    """The files that a path, folder or glob stands for."""
    path = Path(location).expanduser()
    with reading(path, [ValueError]):
        if path.is_file():
            return [path]
        if path.is_dir():
            visible = (p for p in path.rglob("*") if not any(s[0] in "._" for s in p.relative_to(path).parts))
            found = [p for p in visible if p.is_file() and _is_parquet(p)]
        else:
            found = [Path(p) for p in glob.glob(str(path), recursive=True) if Path(p).is_file()]  # noqa: PTH207
    if not found:
        raise DataError(f"No {'Parquet file in' if path.is_dir() else 'file at'} {path}. Check the path.")
    return sorted(found)


def _is_parquet(path: Path) -> bool:
    if path.suffix.lower() in _PARQUET:
        return True
    with reading(path), path.open("rb") as file:
        start = file.read(5)
    return start == b"PAR1\x15"  # a page follows the signature, where a header named PAR1 has text


def _open_file(file: DataFile, wanted: Collection[str], text: Collection[str]) -> DataSource:
    paths = data_paths(file.path)
    source = _read(file, paths, wanted, text)
    source.in_memory, source.paths = False, [path.resolve() for path in paths]
    origin = paths[0].name if len(paths) == 1 else count(len(paths), "file")
    source.notes = source.notes or (f"Read {count(source.n_rows, 'row')} from {origin}.",)
    if file.variable_labels or file.value_labels or file.missing_codes:
        return AnnotatedSource(
            source, file.variable_labels or {}, file.value_labels or {}, file.missing_codes or {}
        )
    return source


def _read(file: DataFile, paths: list[Path], wanted: Collection[str], text: Collection[str]) -> DataSource:
    path, is_parquet = paths[0], all(map(_is_parquet, paths))
    suffix = path.suffix.lower()
    if len(paths) > 1 and not is_parquet:
        raise DataError(
            f"{file.path} matches {len(paths)} files, and only Parquet files are combined. Name one."
        )
    typed = is_parquet or suffix in (*_ARROW, *READERS)
    usable = () if typed else ("decimal", "header_row", "sheet" if suffix in _EXCEL else "separator")
    for option in ("separator", "decimal", "header_row", "sheet"):
        if getattr(file, option) is not None and option not in usable:
            raise OptionError(f"{option}= does not apply to {path.name}. Leave it out.")
    if is_parquet:
        return _read_parquet(Path(file.path).expanduser(), paths)
    if suffix in _ARROW:
        return _read_arrow(path)
    if suffix in READERS:
        return StatisticalSource(path, wanted, text)
    if suffix in _EXCEL:
        return read_workbook(path, wanted, text, file.sheet, file.decimal, file.header_row)
    return read_delimited(path, wanted, text, file.separator, file.decimal, file.header_row)


def _read_parquet(location: Path, paths: list[Path]) -> DataSource:
    from counterpoise.reading.parquet import ParquetSource  # Arrow is slow to import

    for path in paths if location.is_dir() else ():
        if path.suffix.lower() not in _PARQUET and not _PART_SUFFIX.fullmatch(path.suffix.lower()):
            raise DataError(
                f"{path} is Parquet under another name, so it may be a backup. Move it out of the folder, or "
                "end its name with .parquet."
            )
    root = location if location.is_dir() else Path(os.path.commonpath([path.parent for path in paths]))
    return ParquetSource(paths, root)


def _read_arrow(path: Path) -> DataSource:
    import pyarrow as pa

    with reading(path, [pa.ArrowException]):
        try:
            return ArrowSource(pa.ipc.open_file(path.read_bytes()).read_all())
        except TypeError:  # pandas fails on these while Arrow is reading the file's schema
            raise DataError(
                f"Cannot read {path}: it seems to hold a category of intervals. Give pandas.cut labels=, and "
                "save it again."
            ) from None
