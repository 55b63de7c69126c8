"""Lay dated records, or start-stop rows, on periods of equal length."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.stores import check_keys
from counterpoise.data.times import MAX_TIMES, dates_in_text
from counterpoise.entry import check_number, public
from counterpoise.errors import DataError, OptionError
from counterpoise.reading.values import as_array, is_text
from counterpoise.records.tables import person_numbers, read_table, refuse_people
from counterpoise.result import Array

_MOST_ROWS = 200_000_000
_ROUNDING = 1e-9
_UNITS = {
    "d": (1, 0),
    "day": (1, 0),
    "w": (7, 0),
    "week": (7, 0),
    "mo": (0, 1),
    "month": (0, 1),
    "q": (0, 3),
    "quarter": (0, 3),
    "y": (0, 12),
    "year": (0, 12),
}  # days, months


@public
def periods(
    records: Any,
    *,
    id: str,
    time: str,
    every: float | str,
    stop: str,
    outcomes: str | Sequence[str] = (),
    carry: Mapping[str, float] | None = None,
    columns: Sequence[str] | None = None,
) -> pl.DataFrame:
    """Turn irregular visits into a row for each person and period.

    A period holds each column's last known value at its start, so nothing that was measured later reaches it.

    Parameters
    ----------
    records : table, path or DataFile
        A row for each visit, or for each stretch of time. It is read into memory.
    id, time : str
        The columns of the person, and of when the visit was or the stretch began, as a number or a date.
    every : float or str
        The length of a period, in the units of `time`. For dates it is in days, or is text such as
        ``"2 weeks"``, ``"3 months"`` or ``"1 year"``.
    stop : str
        The column of when follow-up ended, or of when each stretch did. A period includes its own end.
    outcomes : str or list of str
        Columns that say how follow-up ended. Each is 0, except in the period that holds the stop.
    carry : dict, optional
        For some columns, how long a value stays valid, in the units of `time` or in days. It is then missing.
    columns : list of str, optional
        The other columns to keep. By default, all.

    Returns
    -------
    polars.DataFrame
        With `period`, counted from 0 at each person's first record. `time` is now the period's start.

    Examples
    --------
    >>> import counterpoise as cp, polars as pl
    >>> visits = pl.DataFrame({"id": 1, "day": [0, 40], "cd4": [500, 300], "end": 75, "died": 1})
    >>> table = cp.periods(visits, id="id", time="day", every=30, stop="end", outcomes="died")
    >>> table["period", "cd4", "died"].rows()
    [(0, 500, 0), (1, 500, 0), (2, 300, 1)]
    """
    ends, limits = [outcomes] if isinstance(outcomes, str) else list(outcomes), dict(carry or {})
    if len({id, time, stop, *ends}) < 3 + len(ends) or set(limits) & {id, time, stop, *ends}:
        raise OptionError("id=, time=, stop=, outcomes= and carry= must name different columns.")
    table = read_table(
        records, [id, time, stop, *ends, *limits], id, [columns] if isinstance(columns, str) else columns
    )
    if "period" in table.columns:
        raise DataError(
            "The records already have a column `period`. Rename it, or leave it out with columns=."
        )
    check_keys(table[id, time])
    zone = getattr(table[time].dtype, "time_zone", None)
    clocks = [_clock(table[name], zone) for name in (time, stop)]
    is_dated = clocks[0].dtype.is_temporal()
    if is_dated != clocks[1].dtype.is_temporal():
        raise DataError(
            f"One of `{time}` and `{stop}` is a date, and the other a number. Give both on one clock."
        )
    person, (when, until) = person_numbers(table[id]), (as_array(own, None).astype(float) for own in clocks)
    order = np.lexsort((until, when, person))
    table, person, when, until = table[order], person[order], when[order], until[order]
    first = np.flatnonzero(np.diff(person, prepend=-1))
    last_stop = np.fmax.reduceat(until, first)
    refuse_people(table[id].gather(first[~np.isfinite(last_stop)]), f"`{stop}` is missing", "Fill it in")
    refuse_people(
        table[id].gather(
            first[last_stop < (np.floor(when[first]) if clocks[1].dtype == pl.Date else when[first])]
        ),
        f"`{stop}` comes before the first record",
        f"Give it on the clock of `{time}`, and not as a length of follow-up",
    )
    is_stretches = bool((until < last_stop[person]).any())
    follows = np.diff(person) == 0
    if is_stretches:
        refuse_people(
            table[id].filter(~(until >= when)),
            f"a row's `{stop}` is missing, or comes before its `{time}`",
            "Correct it",
        )
        refuse_people(
            table[id][1:].filter(follows & (when[1:] > until[:-1] + _ROUNDING)),
            f"a row starts after the one before it has stopped (`{stop}`), so what happened in between is "
            "unknown",
            "Add rows for those gaps, or give every row the end of follow-up",
        )

    owner, period, starts = _lay_out(
        when[first], last_stop, every, is_dated or table[time].dtype == pl.Duration
    )
    known = _last_records(person, when, owner, starts + _ROUNDING)
    is_last = np.diff(owner, append=-1) != 0
    made = {
        id: table[id].gather(first[owner]),
        "period": pl.Series(period),
        time: _like(clocks[0], starts),
        stop: _like(clocks[1], last_stop[owner]),
    }
    for values in (own for own in table if own.name not in made):
        source = np.maximum.accumulate(np.where(values.is_not_null(), np.arange(len(values)), -1))
        source[source < first[person]] = -1
        if values.name in ends:
            made[values.name] = _outcome(table[id], values, source, first).gather(owner) * is_last
            continue
        _refuse_ties(table[id], values, source, follows, when, time)
        rows = source[known]
        if values.name in limits:
            check_number("carry", limits[values.name], 0, 1e15)
            rows[starts - when[rows] > limits[values.name] + _ROUNDING] = -1
        made[values.name] = values.gather(pl.Series(rows).replace(-1, None))
    return pl.DataFrame(made)


def _clock(values: pl.Series, zone: str | None) -> pl.Series:
    """A column as numbers, or as dates and times as they read on the wall of one time zone."""
    if is_text(values.dtype):
        if (dates := dates_in_text(values.cast(pl.String))) is not None:
            return dates.cast(pl.Date) if (dates == dates.dt.truncate("1d")).all() else dates
        raise DataError(
            f"`{values.name}` holds text that is no date. Give numbers, or dates written as 2024-01-31."
        )
    if isinstance(values.dtype, pl.Datetime):
        local = values.dt.convert_time_zone(zone) if zone and values.dtype.time_zone else values
        return local.dt.replace_time_zone(None)
    if values.dtype.is_float() and (values.cast(pl.Float32) == values).all() and (values % 1 != 0).any():
        return (
            values.cast(pl.Float32).cast(pl.String).cast(pl.Float64)
        )  # a 0.1 in single precision is 0.1 again
    return (
        pl.Series(values.name, as_array(values, None), nan_to_null=True)
        if values.dtype == pl.Duration
        else values
    )


def _like(clock: pl.Series, readings: Array) -> pl.Series:
    """Readings in the type of their clock, where that can hold them."""
    whole = not (readings % 1).any()
    if clock.dtype.is_temporal():
        moments = pl.Series(np.round(readings * 86_400_000).astype(np.int64)).cast(pl.Datetime("ms"))
        return moments.cast(pl.Date) if whole and clock.dtype == pl.Date else moments
    return pl.Series(readings.astype(np.int64) if whole and clock.dtype.is_integer() else readings)


def _length(every: float | str, is_dated: bool) -> tuple[float, int]:
    """A period's length, as units or days; or else as months."""
    if not isinstance(every, str):
        check_number("every", every, 1e-6, 1e15)
        return every, 0
    match = re.fullmatch(r"([1-9]\d{0,4})? *([a-z]+?)s?", every.strip().lower())
    if not (match and match[2] in _UNITS and is_dated):
        raise OptionError(
            f'every={every!r} is not usable. Give a number or, for dates, text such as "30 days" or "3 '
            'months".'
        )
    days, months = _UNITS[match[2]]
    return days * int(match[1] or 1), months * int(match[1] or 1)


def _lay_out(origins: Array, stops: Array, every: float | str, is_dated: bool) -> tuple[Array, Array, Array]:
    """Each period's person, number and start. Everyone has at least one."""
    length, months = _length(every, is_dated)
    sizes = np.maximum(np.ceil((stops - origins) / (length or 28 * months) - _ROUNDING), 1)
    if sizes.max() > MAX_TIMES or sizes.sum() > _MOST_ROWS:
        raise DataError(
            f"That would make up to {sizes.max():,.0f} periods each and {sizes.sum():,.0f} rows; the limits "
            f"are {MAX_TIMES:,} and {_MOST_ROWS:,}. Choose a longer every=."
        )
    owner = np.repeat(np.arange(len(sizes)), sizes.astype(int))
    period = np.arange(len(owner)) - np.cumulative_sum(sizes.astype(int), include_initial=True)[owner]
    if not months:
        return owner, period, origins[owner] + period * length
    # Each start is counted from the first, so that the 31st does not drift to the 28th.
    moments = _like(pl.Series(dtype=pl.Datetime), origins[owner]).dt.offset_by(
        pl.Series(period * months).cast(pl.String) + "mo"
    )
    starts = as_array(moments, None)
    kept = (starts < stops[owner] - _ROUNDING) | (period == 0)
    return owner[kept], period[kept], starts[kept]


def _last_records(person: Array, when: Array, owner: Array, starts: Array) -> Array:
    """For each period, the last of its person's records at or before its start."""
    records = pl.DataFrame({"person": person, "when": when}).with_row_index()
    wanted = pl.DataFrame({"person": owner, "when": starts})
    return wanted.join_asof(records, on="when", by="person", check_sortedness=False)["index"].to_numpy()


def _refuse_ties(
    ids: pl.Series, values: pl.Series, source: Array, follows: Array, when: Array, time: str
) -> None:
    """Two values at one time would leave the order of the rows to choose."""
    later = np.flatnonzero(follows & (source[1:] > source[:-1]) & (source[:-1] >= 0)) + 1
    later = later[when[later] == when[source[later - 1]]]
    refuse_people(
        ids.gather(later).filter(values.gather(later) != values.gather(source[later - 1])),
        f"`{values.name}` has two values at one `{time}`",
        "Keep one, or leave the column out with columns=",
    )


def _outcome(ids: pl.Series, values: pl.Series, source: Array, first: Array) -> pl.Series:
    """How each person's follow-up ended. An earlier outcome would be lost, and is refused."""
    name, last = values.name, np.append(first[1:], len(values)) - 1
    if is_text(values.dtype) or values.dtype.is_temporal():
        raise DataError(
            f"The outcome `{name}` is not a number. Code it as 0 for no event, and as 1, 2 and so on for "
            "the events."
        )
    values = values.cast(pl.Int8) if values.dtype == pl.Boolean else values
    known, numbers = values.is_not_null().to_numpy(), values.fill_null(0).to_numpy()
    own_last = np.repeat(last, last - first + 1)
    # It is either a fact about the person, on any of their records, or else says what ended each record.
    is_by_record = bool((known & (numbers != numbers[source[own_last]])).any())
    unknown = ~known[last] if is_by_record else source[last] < 0
    refuse_people(
        ids.gather(first[unknown]), f"`{name}` is missing at the end", "Fill it in, with 0 for no event"
    )
    early = (numbers != 0) & (np.arange(len(numbers)) < own_last) & is_by_record
    refuse_people(
        ids.filter(early),
        f"`{name}` happens before follow-up ends",
        "End their records, and their stop, at that event",
    )
    return values.gather(source[last])
