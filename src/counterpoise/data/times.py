"""The ordered times of a study."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import polars as pl

from counterpoise.errors import DataError, OptionError, count, listing
from counterpoise.reading.values import (
    DAY,
    Labels,
    Values,
    as_array,
    is_text,
    order_levels,
    show,
    spells_number,
)
from counterpoise.result import Array

MAX_TIMES = 10_000
_DAY_OR_MONTH_FIRST = ("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y")
_OFFSET = r"(Z|[+-]\d\d(:?\d\d)?)$"
_UNAMBIGUOUS = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S",
    "%d%b%Y",
    "%d-%b-%Y",
    "%d %b %Y",
)


@dataclass(frozen=True, eq=False)
class Times:
    """The distinct values of the time column, in order. One decision has one nameless time."""

    name: str | None
    labels: pl.Series
    values: Values  # what the column means in a formula

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def names(self) -> list[str]:
        """Each time as text."""
        return [show(label) for label in self.labels]

    @property
    def is_numeric(self) -> bool:
        """Whether a formula can use the time as a number."""
        return not isinstance(self.values, Labels)

    @property
    def numbers(self) -> Array:
        """The times as numbers, or else their positions."""
        return self.values.codes.astype(float) if isinstance(self.values, Labels) else self.values

    def codes(self, column: pl.Series) -> Array:
        """Each row's position among the times."""
        if is_text(self.labels.dtype) and is_text(column.dtype):
            return as_array(column, tuple(self.labels)).astype(np.intp)
        if column.dtype != self.labels.dtype or column.dtype in (pl.Decimal, pl.Int128):
            labels = column.unique()
            return column.replace_strict(
                labels, list(map(self.position, labels)), return_dtype=pl.Int64
            ).to_numpy()
        known, seen = self.labels.to_physical().to_numpy(), column.to_physical().to_numpy()
        if known.dtype.kind in "iu" and int(known[-1]) - int(known[0]) == len(known) - 1:
            return seen.astype(np.int64, copy=False) - int(known[0])
        return np.searchsorted(known, seen)

    def position(self, label: object) -> int:
        """The position of a time that the user names."""
        if show(label) not in self.names:
            raise OptionError(f"{label!r} is not a time of the study. Choose from {listing(self.names)}.")
        return self.names.index(show(label))

    def at_date(self, days: float) -> float:
        """Where a midnight, in days since 1970, falls among dated times."""
        clock = as_array(self.labels, None)
        nearest = int(np.argmin(np.abs(clock - days)))  # the clocks may have changed since the first
        return float(self.numbers[nearest] + (days - clock[nearest]))

    def column(self, positions: Array | Sequence[int]) -> list[pl.Series]:
        """The time column of a result table; none for one decision."""
        return [self.labels.gather(np.asarray(positions, dtype=int)).alias(self.name)] if self.name else []

    def describe(self, positions: Array | Sequence[int]) -> str:
        """`time 3`, or `times 0 to 2, 5`."""
        ordered = np.unique(positions)
        runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
        spans = [" to ".join(dict.fromkeys((self.names[run[0]], self.names[run[-1]]))) for run in runs]
        return f"time{'s' if len(ordered) > 1 else ''} {listing(spans)}"


ONE_TIME = Times(None, pl.Series([0]), np.zeros(1))


def distinct(column: pl.Series) -> pl.Series:
    """A column's distinct values. A long column seldom has any that its first rows lack."""
    first = column.head(10_000).unique()
    if column.dtype.is_integer():
        low, high = cast(int, column.min()), cast(int, column.max())
        if high - low + 1 == len(first):
            return first
    return column.unique()


def learn_times(seen: pl.Series) -> Times:
    """Order the distinct values of a time column."""
    name = seen.name
    if len(seen) > MAX_TIMES:
        raise DataError(
            f"Time column `{name}` has {count(len(seen), 'distinct value')}; the limit is {MAX_TIMES:,}. "
            "Round the times to visits, weeks or months."
        )
    if not is_text(seen.dtype):
        labels = seen.sort()
        values = as_array(labels, None).astype(float)
        if labels.dtype == pl.Datetime:
            values = _elapsed(values, labels.dt.epoch("ms").to_numpy() / DAY)
        return Times(name, labels, values - values[0] if labels.dtype.is_temporal() else values)
    texts = pl.Series(name, order_levels(seen.cast(pl.String), seen.dtype), dtype=pl.String)
    numbers = _numbers_behind(texts)
    if isinstance(seen.dtype, pl.Enum):
        rising = numbers is not None and (np.diff(numbers) > 0).all()
        return Times(name, texts, numbers if rising else Labels(np.arange(len(texts)), tuple(texts)))  # type: ignore[arg-type]
    if numbers is None or len(set(numbers)) < len(numbers):
        raise DataError(
            f"The order of the times in `{name}` is not clear: {listing(map(repr, texts))}. Use numbers, "
            "dates written as 2024-01-31, or an ordered category (in a file, a Polars Enum), with "
            "one spelling for each time."
        )
    return Times(name, texts.gather(np.argsort(numbers)), np.sort(numbers))


def _elapsed(clock: Array, instants: Array) -> Array:
    """Days on a scale that a change of the clocks leaves even: whole days stay whole, and so do hours."""
    days = np.sort(clock - clock[0])
    is_daily = np.allclose(days, np.round(days), rtol=0, atol=1e-8) and np.diff(days).all()
    return clock if is_daily else instants


def dates_in_text(texts: pl.Series) -> pl.Series | None:
    """Text as dates and times, if it all has one of the usual forms. One that reads two ways is refused."""
    readings = []
    for form in (*_UNAMBIGUOUS, *_DAY_OR_MONTH_FIRST):
        dates = texts.str.to_datetime(form, strict=False)
        if dates.null_count() == texts.null_count() and (dates.dt.year() > 1000).all():
            readings.append(dates)
    if any((reading != readings[0]).any() for reading in readings):
        raise DataError(
            f"The dates in `{texts.name}`, such as {texts[-1]!r}, could have the day or the month first. "
            "Write them as 2024-01-31."
        )
    return next(iter(readings), None)


def _numbers_behind(texts: pl.Series) -> Array | None:
    """Read labels as numbers, as days since the first date, or as a numbered series such as V1, V2."""
    if all(map(spells_number, texts)):
        return np.array([float(text) for text in texts])
    if texts.str.contains(rf"^\d{{4}}-\d\d-\d\d[T ][\d:.]+{_OFFSET}").all():
        spaced = texts.str.replace(" ", "T").str.replace("Z$", "+00:00")
        instants = spaced.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", strict=False)
        clock = spaced.str.replace(_OFFSET, "").str.to_datetime("%Y-%m-%dT%H:%M:%S%.f", strict=False)
        if not instants.null_count():
            days = _elapsed(as_array(clock, None), as_array(instants, None))
            return np.asarray(days - days.min())
    if (dates := dates_in_text(texts)) is not None:
        days = as_array(dates, None)
        return np.asarray(days - days.min())
    if all(re.fullmatch(r"\d{4}-\d\d", text) for text in texts):
        months = np.array([12.0 * int(text[:4]) + int(text[5:]) for text in texts])
        return np.asarray(months - months.min())
    matches = [re.fullmatch(r"([^\d-]*)(\d+)(\D*)", text) for text in texts]
    if all(matches) and len({(match[1], match[3]) for match in matches if match}) == 1:
        return np.array([float(match[2]) for match in matches if match])
    return None
