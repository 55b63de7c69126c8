"""Columns as the engine holds them: numbers, or codes with their labels."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from counterpoise.errors import DataError, listing
from counterpoise.result import Array

Levels = tuple[str, ...]
Value = bool | int | float | str  # one cell, as a user names it

DAY = 86_400_000  # in milliseconds
_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*")
_TRUTH = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}


@dataclass(frozen=True)
class Labels:
    """A text column: each row's position among the levels, or -1 where it is missing."""

    codes: Array
    levels: Levels

    def __getitem__(self, rows: Array | slice) -> Labels:
        return Labels(self.codes[rows], self.levels)

    def counts(self) -> Array:
        """How many rows have each level."""
        return np.bincount(self.codes.astype(np.intp) + 1, minlength=len(self.levels) + 1)[1:]

    def recode(self, numbers: Sequence[float]) -> Array:
        """Give each level a number; missing rows get NaN."""
        return np.append(np.asarray(numbers, dtype=float), np.nan)[self.codes]


Values = Array | Labels


def fold(text: str) -> str:
    """A name or label without the differences of case, padding and spelling of accents that files add."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def is_text(dtype: pl.DataType) -> bool:
    """Whether a Polars type holds labels."""
    return dtype in (pl.String, pl.Categorical, pl.Enum)


def is_missing(values: Values) -> Array:
    """Which rows are null, NaN or infinite."""
    return values.codes < 0 if isinstance(values, Labels) else ~np.isfinite(values)


def as_numbers(values: Values) -> Array:
    """Numbers that are equal where the values are."""
    return values.recode(range(len(values.levels))) if isinstance(values, Labels) else values


def is_complete(series: pl.Series) -> bool:
    """Whether a column is free of null, NaN and infinity."""
    return not series.null_count() and (not series.dtype.is_float() or bool(math.isfinite(series.sum())))


def label_number(label: str) -> float | None:
    """The number that a label spells (`"2"`, `"yes"`, `"False"`), if it spells one."""
    return float(label) if _NUMBER.fullmatch(label) else _TRUTH.get(label.strip().casefold())


def spells_number(label: str) -> bool:
    """Whether a label is a number written in digits."""
    return _NUMBER.fullmatch(label) is not None


def show(value: Any, digits: int = 12) -> str:
    """A level or time as users write it: `2`, not `2.0`, and a date without its midnight."""
    if isinstance(value, float | np.floating):
        return (
            str(int(value))
            if float(value).is_integer() and abs(float(value)) < 1e15
            else f"{value:.{digits}g}"
        )
    if isinstance(value, datetime) and value.time() == datetime.min.time():
        return str(value.date())
    return str(value)


def order_levels(labels: Iterable[str], dtype: pl.DataType) -> Levels:
    """Put the labels seen in the user's order, or else by number, or else alphabetically."""
    seen = set(labels)
    if isinstance(dtype, pl.Enum):
        return tuple(label for label in dtype.categories if label in seen)
    if all(map(spells_number, seen)):
        return tuple(sorted(seen, key=lambda label: (float(label), label)))
    return tuple(sorted(seen))


def labels_seen(series: pl.Series) -> set[str]:
    """The distinct labels of a text column; none for any other."""
    return set(series.unique().drop_nulls().cast(pl.String)) if is_text(series.dtype) else set()


def as_array(series: pl.Series, levels: Levels | None) -> Array:
    """A column as NumPy: codes for text, days for dates and times, and NaN for null."""
    if levels is not None:
        codes = series.cast(pl.String).cast(pl.Enum(levels)).to_physical()
        return codes.cast(pl.Int32).fill_null(-1).to_numpy()
    if series.dtype == pl.Datetime:  # by its own clock, so that a date begins at its own midnight
        series = series.dt.replace_time_zone(None)
    if series.dtype in (pl.Date, pl.Datetime):
        return np.asarray(series.dt.epoch("ms").to_numpy() / DAY)
    if series.dtype in (pl.Duration, pl.Time):
        spans = series.cast(pl.Duration("ns")) if series.dtype == pl.Time else series
        return np.asarray(spans.dt.total_milliseconds().to_numpy() / DAY)
    if not (series.dtype.is_numeric() or series.dtype in (pl.Boolean, pl.Null)):
        raise DataError(
            f"Column `{series.name}` has the type {series.dtype}. Convert it to numbers, text or dates."
        )
    if series.null_count() or series.dtype in (pl.Decimal, pl.Int128, pl.Null):
        series = series.cast(pl.Float64)
    return series.to_numpy()


def check_spellings(name: str, levels: Sequence[str]) -> None:
    """Refuse levels that differ only in letter case, spaces or how an accent is stored."""
    spellings = defaultdict(list)
    for level in levels:
        is_composed = unicodedata.is_normalized("NFC", level)  # otherwise the two would look the same
        spellings[fold(level)].append(repr(level) if is_composed else ascii(level))
    for variants in spellings.values():
        if len(variants) > 1:
            raise DataError(
                f"Column `{name}` spells one level in several ways: {listing(variants)}. "
                "Use one spelling for each level."
            )
