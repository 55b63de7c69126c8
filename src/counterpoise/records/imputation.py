"""Multiple imputation of baseline covariates."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.cohort import open_cohort
from counterpoise.data.partition import Partition
from counterpoise.entry import check_number, public
from counterpoise.errors import DataError, OptionError
from counterpoise.formula.evaluate import Context, Scope
from counterpoise.formula.expression import Node, column, outcome_named
from counterpoise.formula.terms import parse_formula
from counterpoise.reading.sources import DataSource
from counterpoise.reading.values import as_numbers, is_text
from counterpoise.records.chains import Variable, draw_donors
from counterpoise.records.tables import person_numbers, read_table
from counterpoise.result import Array

_MOST_LEVELS = 50
_MOSTLY = 0.8


@public
def impute(
    data: Any,
    formula: str,
    *,
    id: str | None = None,
    time: str | None = None,
    duration: str | None = None,
    event: str | None = None,
    m: int = 20,
    seed: int = 0,
) -> list[pl.DataFrame]:
    """Fill in missing baseline covariates several times over, by chained equations.

    Analyse each table alike, and give the results to `pool`. Values are taken to be missing at random, given
    the variables in the formula.

    Parameters
    ----------
    data : table, path or DataFile
        It is read into memory.
    formula : str
        Every variable of the analysis, the treatment and the outcome among them, as in ``"x + z + a + y"``.
        Write ``C(x)`` for a category that is coded by numbers, and ``a * x`` if the effect of `a` may vary
        with `x`. Those that do not change over time are filled in. The others only help to predict them.
    id, time : str, optional
        As in `fit`.
    duration, event : str, optional
        With one row per person, a time to an event. It predicts through the event and its cumulative hazard.
        In long data, an event in the formula is recognised, and used in the same way.
    m : int
        How many tables to make.
    seed : int

    Returns
    -------
    list of polars.DataFrame

    Examples
    --------
    >>> import counterpoise as cp, polars as pl
    >>> people = cp.simulate(500, times=1, seed=1).with_columns(l=pl.when(pl.col("id") % 5 > 0).then("l"))
    >>> [table["l"].null_count() for table in cp.impute(people, "l + age + sex + a + y", m=2)]
    [0, 0]
    """
    check_number("m", m, 2, 1000, whole=True)
    check_number("seed", seed, 0, 2**62, whole=True)
    if (time and not id) or (duration is None) != (event is None) or (duration and time):
        raise OptionError(
            "Give id= and time= for long data, or both duration= and event= for a time to an event in one "
            "row."
        )
    parsed = parse_formula(formula, response=False)
    factors = {own: own.args[0] if own.op == "C" else own for own in parsed.factors}
    if other := next((own for own in factors.values() if own.op != "column"), None):
        raise OptionError(
            f"cp.impute takes columns, C(...) and their products, and not `{other.text}`. Name the column "
            "itself."
        )
    ending = None if event is None else outcome_named(event, [])
    keys = [name for name in (id, time) if name]
    names = [*parsed.columns, *([duration, *ending.columns] if duration and ending else [])]
    table = read_table(data, [*keys, *names], id)
    cohort = open_cohort(table, id, time, names, None)
    people = _People(table[id] if id else None, cohort.gather(lambda part: part.rows.time))

    categories = {own.columns[0] for own in factors if own.op == "C"}
    variables, sources, helpers = dict[str, Variable](), dict[str, Array](), dict[str, Array]()
    for name in (name for name in parsed.columns if name not in (*keys, duration)):
        values = cohort.gather(partial(_numbers, column(name)))
        if not np.isfinite(values).any():
            raise DataError(f"`{name}` is missing on every row. Take it out of the formula.")
        if isinstance(data, DataSource) and name not in categories:
            data.meaning(name, table[name].dtype).check_quantity()
        variable = _described(name, values, name in categories or is_text(table[name].dtype))
        if (rows := people.baseline_rows(variable.values)) is not None:
            variables[name], sources[name] = variable._replace(values=variable.values[rows]), rows
        else:
            helpers[name] = np.array(people.summaries(variable), dtype=float)
    if duration and ending:
        lengths, events = (
            cohort.gather(partial(_numbers, own))[people.first] for own in (column(duration), ending)
        )
        if not (np.isfinite(lengths).all() and np.isin(events, (0, 1)).all()):
            raise DataError(
                f"`{duration}` must be known, and `{event}` be 0 or 1, for everyone. Correct those cells."
            )
        helpers[duration] = np.array([events, _cumulative_hazard(lengths, events)])
    if not any(np.isnan(own.values).any() for own in variables.values()):
        raise DataError(
            "No baseline variable of the formula is missing for anyone. For a covariate that changes over "
            'time, pass missing="carry" to cp.fit.'
        )
    named = [[factor.columns[0] for factor in term] for term in parsed.terms if term]
    products = [term for term in named if len(term) > 1]
    if unused := {name for term in products for name in term} - {*variables, *helpers}:
        raise OptionError(
            f"`{min(unused)}` cannot be in a product, since imputation works with whole people. Take it out."
        )
    # A value that only some rows record holds on the others too.
    table = table.with_columns(table[name].gather(rows[people.of_rows]) for name, rows in sources.items())
    tables = []
    for random in np.random.default_rng(seed).spawn(m):
        donors = draw_donors(variables, helpers, products, random)
        tables.append(
            table.with_columns(
                table[name].gather(people.first[own][people.of_rows]) for name, own in donors.items()
            )
        )
    return tables


def _numbers(node: Node, part: Partition) -> Array:
    values = as_numbers(Scope(part, Context()).value(node))
    return np.where(np.isfinite(values), values, np.nan)


def _described(name: str, values: Array, is_category: bool) -> Variable:
    """A column as a category if it is one or has two values, and otherwise as a number."""
    levels = np.unique(values[np.isfinite(values)])
    if len(levels) < 2 or not (is_category or len(levels) == 2):
        return Variable(values)
    if len(levels) > _MOST_LEVELS:
        raise DataError(
            f"`{name}` has {len(levels):,} levels, and imputation takes up to {_MOST_LEVELS}. Group them."
        )
    return Variable(np.searchsorted(levels, values) + 0 * values, len(levels))


def _cumulative_hazard(lengths: Array, events: Array) -> Array:
    """Nelson and Aalen's estimate, at each person's own end."""
    _, place, leaving = np.unique(lengths, return_inverse=True, return_counts=True)
    return np.asarray(np.cumsum(np.bincount(place, events) / np.cumsum(leaving[::-1])[::-1])[place])


class _People:
    """Whose each row is. People go by their ids, so that the order of the rows changes nothing."""

    def __init__(self, ids: pl.Series | None, time: Array) -> None:
        self.of_rows, self.time = np.arange(len(time)) if ids is None else person_numbers(ids), time
        self.order = np.lexsort((time, self.of_rows))
        self.starts = np.flatnonzero(np.diff(self.of_rows[self.order], prepend=-1))
        self.first, self.last = self.order[self.starts], self.order[np.append(self.starts[1:], len(time)) - 1]

    def baseline_rows(self, values: Array) -> Array | None:
        """Each person's first record of a variable, if it never changes and most have it from the start."""
        places = np.where(np.isnan(values[self.order]), len(values), np.arange(len(values)))
        earliest = np.minimum.reduceat(places, self.starts)
        recorded = earliest < len(values)
        rows = self.order[np.where(recorded, earliest, self.starts)]
        # A value that is recorded once, at the end, is an outcome.
        is_early = (rows == self.first)[recorded].mean() > _MOSTLY
        return (
            rows if is_early and (np.isnan(values) | (values == values[rows][self.of_rows])).all() else None
        )

    def summaries(self, variable: Variable) -> list[Array]:
        """What a variable that changes over time says of each person."""
        values, known = variable.values, np.isfinite(variable.values)
        if variable.n_levels == 2 and np.nansum(values) == np.nansum(values[self.last]):
            events = np.nan_to_num(values[self.last])
            return [events, _cumulative_hazard(self.time[self.last], events)]
        found, sizes = [], np.bincount(self.of_rows, known)
        latest = self.order[
            np.maximum.reduceat(np.where(known[self.order], np.arange(len(known)), 0), self.starts)
        ]
        for own in variable.columns(np.nan_to_num(values)) * known:
            found += [
                own[self.first],
                np.bincount(self.of_rows, own) / np.maximum(sizes, 1),
                own[latest] * (sizes > 0),
            ]
        return [*found, known[self.first], sizes > 0, sizes]
