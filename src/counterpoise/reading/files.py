"""Turn whatever the user passes as data into a source."""

from __future__ import annotations

import glob
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import polars as pl

from counterpoise.entry import check_number
from counterpoise.errors import DataError, OptionError, check_choice, count
from counterpoise.reading.parquet import ParquetSource
from counterpoise.reading.sheets import read_delimited, read_excel
from counterpoise.reading.sources import (
    ArrowSource,
    DataSource,
    LazySource,
    PandasSource,
    PolarsSource,
    fold,
    reading,
)

_PARQUET = (".parquet", ".pq", ".parq")
_ARROW = (".arrow", ".feather", ".ipc")
_EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_STATISTICAL = {
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".sav": "read_sav",
    ".zsav": "read_sav",
}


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

    def __post_init__(self) -> None:
        mark = self.separator
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0'):
            raise OptionError(f'separator={mark!r} is not usable. Give one character, such as ";".')
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))
        if self.header_row is not None:
            check_number("header_row", self.header_row, 1, 1e6, whole=True)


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
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return PandasSource(data)
    if hasattr(data, "column_names") and hasattr(data, "__arrow_c_stream__"):
        return ArrowSource(data)
    if hasattr(data, "__arrow_c_stream__"):
        with reading("the Arrow table"):
            return PolarsSource(pl.DataFrame(data))
    raise DataError(
        f"Cannot use a {type(data).__name__} as data. Give a pandas, Polars or Arrow table, or a file's path."
    )


def data_paths(location: str | os.PathLike[str]) -> list[Path]:
    """The files that a path, folder or glob stands for."""
    path = Path(location).expanduser()
    with reading(path, [ValueError]):
        if path.is_file():
            return [path]
        if path.is_dir():
            visible = (p for p in path.rglob("*") if not any(s[0] in "._" for s in p.relative_to(path).parts))
            found = [p for p in visible if p.suffix.lower() in _PARQUET and p.is_file()]
        else:
            found = [Path(p) for p in glob.glob(str(path), recursive=True) if Path(p).is_file()]  # noqa: PTH207
    if not found:
        raise DataError(f"No {'Parquet file in' if path.is_dir() else 'file at'} {path}. Check the path.")
    return sorted(found)


def _open_file(file: DataFile, wanted: Collection[str], text: Collection[str]) -> DataSource:
    paths = data_paths(file.path)
    path, suffix = paths[0], paths[0].suffix.lower()
    if len(paths) > 1 and any(p.suffix.lower() not in _PARQUET for p in paths):
        raise DataError(
            f"{file.path} matches {len(paths)} files, and only Parquet files are combined. Name one."
        )
    typed = suffix in (*_PARQUET, *_ARROW, *_STATISTICAL)
    usable = () if typed else ("decimal", "header_row", "sheet" if suffix in _EXCEL else "separator")
    for option in ("separator", "decimal", "header_row", "sheet"):
        if getattr(file, option) is not None and option not in usable:
            raise OptionError(f"{option}= does not apply to {path.name}. Leave it out.")
    if suffix in _PARQUET:
        root = Path(file.path).expanduser()
        source: DataSource = ParquetSource(
            paths, root if root.is_dir() else Path(os.path.commonpath([p.parent for p in paths]))
        )
    elif suffix in _ARROW:
        with reading(path):
            source = PolarsSource(pl.read_ipc(path.read_bytes()))
    elif suffix in _STATISTICAL:
        source = _read_statistical(path, _STATISTICAL[suffix], text)
    elif suffix in _EXCEL:
        source = read_excel(path, wanted, text, file.sheet, file.decimal, file.header_row)
    else:
        source = read_delimited(path, wanted, text, file.separator, file.decimal, file.header_row)
    source.in_memory, source.paths = False, [path.resolve() for path in paths]
    origin = path.name if len(paths) == 1 else count(len(paths), "file")
    source.notes = source.notes or (f"Read {count(source.n_rows, 'row')} from {origin}.",)
    return source


def _read_statistical(path: Path, reader: str, ids: Collection[str]) -> DataSource:
    """Stata, SAS and SPSS. Value labels are not applied: they would turn a 0/1 treatment into text."""
    import pyreadstat

    with reading(path, [pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError]):
        frame, metadata = getattr(pyreadstat, reader)(str(path), output_format="polars")
    for own in frame:  # these formats store whole numbers as decimals
        if (
            fold(own.name) in map(fold, ids)
            and own.dtype.is_float()
            and ((own % 1 == 0) & (own.abs() < 2**63)).all()
        ):
            frame = frame.with_columns(own.cast(pl.Int64))
    source = PolarsSource(frame.with_columns(pl.col(pl.String).str.strip_chars().replace("", None)))
    source.value_labels = metadata.variable_value_labels
    return source
