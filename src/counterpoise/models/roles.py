"""What a variable is to a study: fixed at the start, a function of time or of treatment, or none of these."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from functools import partial, reduce

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.stores import mix
from counterpoise.engine.problem import RowValues
from counterpoise.formula.evaluate import coded
from counterpoise.formula.expression import Node
from counterpoise.formula.sample import Sample
from counterpoise.reading.values import as_numbers
from counterpoise.result import Array

_MOST_KEYS = 100_000
_BEYOND_CHANCE = 12  # how many disagreements chance would give, where none is seen


class Role(Enum):
    """What determines a variable."""

    TIME = auto()  # on the study's clock, or since the person entered
    BASELINE = auto()
    AGEING = auto()  # a baseline value plus a function of time, as attained age is
    TREATMENT = auto()  # this row's treatment
    PAST = auto()  # earlier treatment
    INHERITED = auto()  # earlier treatment, some of it from before the first row
    RUNNING = auto()  # earlier treatment, and this row's too
    VARYING = auto()  # changes over time in some other way


FIXED = (Role.BASELINE, Role.AGEING)
HISTORIES = (Role.PAST, Role.INHERITED, Role.RUNNING)
FROM_TREATMENT = (Role.TREATMENT, *HISTORIES)


def find_roles(
    cohort: Cohort, sample: Sample, nodes: Sequence[Node], treatment: Node | None
) -> dict[Node, Role]:
    """Tell roles from the formula where it says, and otherwise from the data."""
    own, roles = set(treatment.columns if treatment else []), {}
    for node in nodes:
        columns = set(node.columns) - {cohort.time}
        if not columns:
            roles[node] = Role.TIME
        elif columns <= own and own & node.current_columns:
            roles[node] = Role.RUNNING if any(n.op == "cum" for n in node.walk()) else Role.TREATMENT
        elif columns <= own:
            roles[node] = Role.PAST if cohort.time else Role.TREATMENT
        elif cohort.time is None or node.op == "baseline":
            roles[node] = Role.BASELINE
        else:
            roles[node] = _from_data(cohort, sample, node, treatment)
    return roles


def _values(sample: Sample, node: Node, part: Partition) -> Array:
    values, cut = as_numbers(sample.scope(part).value(node)), sample.cut(part)
    return values if cut is None else np.where(cut, np.nan, values)


def _from_data(cohort: Cohort, sample: Sample, node: Node, treatment: Node | None) -> Role:
    values = partial(_values, sample, node)

    def change(part: Partition) -> Array:
        x = values(part)
        return np.asarray(x - x[part.baseline_rows])

    def elapsed(part: Partition) -> Array:
        return np.asarray(part.rows.time - part.rows.time[part.baseline_rows])

    def varies_within(clock: RowValues, measured: RowValues) -> Array:
        def ranges(part: Partition) -> Array:
            ends, time, x = np.full((2, len(part.times)), np.nan), clock(part), measured(part)
            np.fmin.at(ends[0], time, x)
            np.fmax.at(ends[1], time, x)
            return ends

        ends = np.array(list(cohort.map(ranges)))
        low, high = np.fmin.reduce(ends[:, 0]), np.fmax.reduce(ends[:, 1])
        # Single precision must not make a function of time look like something else.
        return np.asarray(high - low > 1e-5 * np.fmax.reduce(high - np.fmin.reduce(low)))

    if not cohort.total(lambda part: _changes(part, values(part))):
        is_copy = treatment is not None and cohort.total(partial(_misses, sample, node, treatment))[0] == 0
        return Role.TREATMENT if is_copy else Role.BASELINE
    varies = varies_within(lambda part: part.rows.time, values)
    if not varies.any() or not varies_within(elapsed, values).any():
        return Role.TIME
    if treatment is not None and (role := _history_role(cohort, sample, node, treatment, varies)):
        return role
    return Role.VARYING if varies_within(elapsed, change).any() else Role.AGEING


def _changes(part: Partition, values: Array) -> int:
    """How many rows differ from their person's first, or from any other if the first is missing."""
    first = values[part.baseline_rows]
    if np.isnan(first).any():
        highest = np.full(part.n_people, np.nan)
        np.fmax.at(highest, part.rows.person, values)
        first = highest[part.rows.person]
    return int(np.count_nonzero(np.abs(values - first) > 0))


_USUAL = (Role.TREATMENT, Role.PAST, Role.PAST, Role.PAST, Role.PAST, Role.RUNNING, Role.RUNNING)


def _misses(sample: Sample, node: Node, treatment: Node, part: Partition) -> Array:
    """How often a variable departs from each of the usual summaries of treatment."""
    x, a = _values(sample, node, part), _values(sample, treatment, part)
    if coding := sample.context.coding(treatment):
        alike = coded(sample.scope(part).value(node), coding)  # a ready-made lag holds the treatment's labels
        x = np.where(np.isnan(alike + x), x, alike) if np.isfinite(alike[np.isfinite(x)]).all() else x
    if not _changes(part, x):
        return np.array([np.count_nonzero(np.abs(x - a) > 1e-6), *[1] * (len(_USUAL) - 1)])
    start, lag, total = x[part.baseline_rows], part.lag(a, np.nan), part.cum(a)
    past = [lag, part.lag(lag, np.nan), start + total - a, np.maximum(start, total > a)]
    running = [start + total - a[part.baseline_rows], total / part.cum(np.ones(len(part)))]
    return np.array(
        [np.count_nonzero(np.abs(x - h) > 1e-6) if np.isfinite(h).any() else 1 for h in (a, *past, *running)]
    )


def _history_role(cohort: Cohort, sample: Sample, node: Node, treatment: Node, varies: Array) -> Role | None:
    """The role of a ready-made summary of treatment; None if the variable is not one."""

    def tested(part: Partition) -> Array:
        return np.where(varies[part.rows.time], _values(sample, node, part), np.nan)

    def starts(part: Partition) -> set[float]:
        first = _values(sample, node, part)[part.first_rows]
        return set(np.unique(first[np.isfinite(first)])[:2].tolist())

    misses = cohort.total(partial(_misses, sample, node, treatment))
    role = next((role for role, missed in zip(_USUAL, misses, strict=True) if not missed), None)
    so_far = partial(history_keys, sample, treatment)
    if role is None and follows_from(cohort, so_far, tested):
        is_past = follows_from(cohort, lambda part: part.lag(so_far(part)) + part.rows.time, tested)
        role = Role.PAST if is_past else Role.RUNNING
    return Role.INHERITED if role is Role.PAST and len(cohort.total(starts)) > 1 else role


def history_keys(sample: Sample, treatment: Node, part: Partition) -> Array:
    """A number for each row that is equal only where the treatments so far, and their times, are."""
    a = np.nan_to_num(as_numbers(sample.scope(part).value(treatment)), nan=np.inf) + 0.0
    # Sums of 40-bit numbers are exact in floating point.
    return part.cum(mix(mix(a.view(np.uint64)) + part.rows.time.astype(np.uint64)) >> np.uint64(24))


def follows_from(cohort: Cohort, keys: RowValues, values: RowValues) -> bool:
    """Whether rows with one key always have one value, and enough keys repeat for that to be no chance."""

    def groups(part: Partition) -> pl.DataFrame:
        rows = pl.DataFrame({"key": keys(part), "low": values(part)}).drop_nans()
        return _merged(rows.with_columns(high="low", n=1))

    table = reduce(lambda first, second: _merged(pl.concat([first, second])), cohort.map(groups))
    if (table["high"] - table["low"] > 1e-6 * table["high"].abs()).any():
        return False
    shares = table.group_by("low").agg(pl.sum("n"))["n"].to_numpy() / max(table["n"].sum(), 1)
    return bool((table["n"].sum() - table.height) * (1 - shares @ shares) > _BEYOND_CHANCE)


def _merged(groups: pl.DataFrame) -> pl.DataFrame:
    """One row for each key. Those that disagree are always kept, and then the best filled."""
    table = groups.group_by("key").agg(pl.min("low"), pl.max("high"), pl.sum("n"))
    return table.top_k(_MOST_KEYS, by=[pl.col("high") - pl.col("low"), "n", "key"])
