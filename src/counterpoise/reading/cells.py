"""What cells of text mean: numbers under either decimal mark, dates, labels, or nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import cast

import polars as pl

from counterpoise.errors import DataError

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", ".")
_SPACES = " \u00a0\u202f'’"  # what groups digits under either decimal mark


def is_plain(cells: pl.Series) -> bool:
    """Whether cells hold only visible ASCII, with no space. Joined, they take one quick search."""
    return not cells.str.join("").str.contains("[^!-~]").item()


def tidy(cells: pl.Series, missing: Collection[str] = ("",)) -> pl.Series:
    """Cells without their padding, with one spelling of each accent, and null where they are missing."""
    if not is_plain(cells):
        cells = cells.str.strip_chars().str.normalize("NFC")
        cells = cells.str.replace(r"^\u2212(\d)", "-${1}")  # a typeset minus sign
    absent = cells.is_in(list(missing)).fill_null(False)
    return cells.set(absent, None) if absent.any() else cells


def read_numbers(
    cells: pl.Series, decimal: str | None, settle: Callable[[str], str | None], path: Path
) -> pl.Series | None:
    """Tidy cells as numbers, if one decimal mark fits all. `settle` picks the mark for a cell like 1,234."""
    first = cells.drop_nulls().head(100)  # enough to rule out most readings
    marks = [mark for mark in decimal or ".," if not _under(first, mark).null_count()]
    readings = {
        mark: own for mark in marks if (own := _under(cells, mark)).null_count() == cells.null_count()
    }
    if len(readings) < 2 or readings["."].equals(readings[","]):
        return next(iter(readings.values()), None)
    example = cells.filter(readings["."] != readings[","])[0]
    if (agreed := settle(example)) is None:
        raise DataError(
            f"In {path}, {example!r} in column `{cells.name}` could hold a decimal mark or a "
            'thousands separator. Set decimal="." or decimal=",".'
        )
    return readings[agreed]


def _under(cells: pl.Series, mark: str) -> pl.Series:
    """The numbers that cells spell under a decimal mark; null where they spell none."""
    other = "," if mark == "." else "."
    if cells.str.join("").str.contains(f"[{other}{_SPACES}]").item():
        grouped = cells.str.contains(rf"^[+-]?[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+([{mark}]\d*)?$")
        cells = cells.str.replace_all(f"[{other}{_SPACES}]", "").zip_with(grouped, cells)
        cells = cells.set(cells.str.contains(other, literal=True).fill_null(False), None)
    plain = cells.str.replace(",", ".", literal=True) if mark == "," else cells
    return plain.cast(pl.Float64, strict=False)


def decimal_mark(columns: Iterable[pl.Series]) -> str | None:
    """The decimal mark that the unambiguous numbers among these cells agree on."""
    marks = {
        mark
        for cells in columns
        for mark in ".,"
        if cells.str.contains(rf"^\s*[+-]?(\d*[{mark}](\d\d?|\d{{4,}})|0[{mark}]\d+)\s*$").any()
    }
    return marks.pop() if len(marks) == 1 else None


def read_dates(cells: pl.Series) -> pl.Series | None:
    """Tidy cells as dates, if all are written like 2024-01-31."""
    if not (cells.str.len_bytes() == 10).all():
        return None
    dates = cells.str.to_date("%Y-%m-%d", strict=False)
    return dates if dates.null_count() == cells.null_count() else None


def is_exact(numbers: pl.Series) -> bool:
    """Whether numbers are small enough to have kept every digit of a whole number."""
    return not any(2**53 <= abs(cast(float, end or 0)) < math.inf for end in (numbers.min(), numbers.max()))


def narrowed(numbers: pl.Series) -> pl.Series:
    """Decimals as whole numbers, if they all are."""
    if all((own == own.floor()).all() for own in (numbers.head(100), numbers)):
        return numbers.cast(pl.Int64) if (numbers.abs() < 2**53).all() else numbers
    return numbers
