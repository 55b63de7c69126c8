"""Covariate cells in which an arm never occurs, and whether chance can explain it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.times import Times
from counterpoise.engine.families import with_reference
from counterpoise.engine.problem import RowValues
from counterpoise.errors import count, listing
from counterpoise.formula.matrix import pieces
from counterpoise.models.fitted import Fitted
from counterpoise.models.roles import Role, find_roles
from counterpoise.models.variables import Variable
from counterpoise.result import Array

FALSE_ALARM = 1e-3  # over all cells together
_MOST_PAIRED_LEVELS = 12
_MOST_INDICATORS = 200
_MOST_PATTERNS = 64
_RARE = 0.01


class Cell(NamedTuple):
    """A cell that an arm never or hardly ever reaches.

    `status` is "never" (too well filled for chance), "thin" (chance could explain it), "rare", or
    "history" (fixed by time and past treatment alone).
    """

    label: str
    time: int | None
    arm: int
    n: int
    n_arm: int
    status: str
    holds: RowValues | None = None  # which rows at risk are in a cell that is never reached


@dataclass(frozen=True)
class Cells:
    """The cells worth showing, the best filled first."""

    times: Times
    found: list[Cell]
    # By arm, the rows in any cell that lacks it, and the arm's rate among those with the same time and
    # history.
    barred: Callable[[Partition], tuple[Array, Array]] | None = None

    def describe(self, cells: Sequence[Cell]) -> str:
        """Cells in words, with those that differ only in time named together."""
        grouped: dict[str, list[Cell]] = {}
        for cell in cells:
            grouped.setdefault(cell.label, []).append(cell)
        texts = []
        for label, same in grouped.items():
            times = [cell.time for cell in same if cell.time is not None]
            where = f" at {self.times.describe(times)}" if times else ""
            texts.append(f"{label}{where} ({count(sum(cell.n for cell in same), 'row')})")
        return listing(texts, 5)

    def at_limit(self) -> str:
        """The cells with no row of some arm."""
        return self.describe([cell for cell in self.found if not cell.n_arm]) or "a region of the predictors"


class _Tally(NamedTuple):
    """Sums for each arm (first axis): by time and history, by time and level, and by pair of levels."""

    strata: Array
    singles: Array
    pairs: Array


@dataclass(frozen=True)
class _Plan:
    fitted: Fitted
    variables: list[Variable]
    sizes: list[int]
    paired: list[int]
    history: list[int]
    n_times: int

    def codes(self, part: Partition) -> tuple[Array, Array, list[Array]]:
        """Each row's time, stratum of time and history, and levels."""
        sample = self.fitted.sample
        levels = [variable.codes(sample, part) for variable in self.variables]
        time = stratum = sample.rows(part).time * (self.n_times > 1)
        for v in self.history:
            stratum = stratum * self.sizes[v] + levels[v]
        return time, stratum, levels

    def tally(self, surprise: Array | None, part: Partition) -> _Tally:
        """Count each arm's rows, or add up how surprising each row's not being in the arm is."""
        time, stratum, levels = self.codes(part)
        arms = np.arange(len(self.fitted.response.arms))[:, None]
        values = (
            (self.fitted.observed(part) == arms).astype(float) if surprise is None else surprise[:, stratum]
        )
        values = values * (self.fitted.sampling(part) > 0)

        def by(key: Array, size: int) -> Array:
            return np.array([np.bincount(key, row, self.n_times * size) for row in values]).reshape(
                len(arms), self.n_times, size
            )

        singles = [by(time * size + codes, size) for size, codes in zip(self.sizes, levels, strict=True)]
        width = sum(self.sizes[v] for v in self.paired)
        pairs = np.zeros((len(arms), width, width))
        for _, rows in pieces(self.fitted.sample.rows(part)) if len(self.paired) > 1 else ():
            flags = np.vstack(
                [levels[v][rows] == np.arange(self.sizes[v])[:, None] for v in self.paired]
            ).astype(float)
            pairs += [(flags * row[rows]) @ flags.T for row in values]
        strata = by(stratum, math.prod(self.sizes[v] for v in self.history))
        return _Tally(strata, np.concatenate([strata.sum(axis=2, keepdims=True), *singles], axis=2), pairs)

    def holds(self, positions: Sequence[int], time: int | None, part: Partition) -> Array:
        """Which rows have all these levels, at one time or at any. Position 0 is everyone."""
        inside, starts = self.fitted.sampling(part) > 0, np.cumsum([1, *self.sizes])
        for position in filter(None, positions):
            v = int(np.searchsorted(starts, position, side="right")) - 1
            inside &= self.variables[v].codes(self.fitted.sample, part) == position - starts[v]
        return (
            inside
            if time is None or self.n_times == 1
            else inside & (self.fitted.sample.rows(part).time == time)
        )

    def at_limit(self, part: Partition) -> Array:
        """For each arm, the rows to which the fit gives no chance of it."""
        offset = self.fitted.problem.own_offset(part)
        if offset is None:
            return np.zeros((len(self.fitted.response.arms), len(self.fitted.observed(part))), dtype=bool)
        return np.asarray((scores := with_reference(offset)) < scores.max(axis=0))

    def barred(self, rates: Array, empty: Array, part: Partition) -> tuple[Array, Array]:
        """For each arm, the rows at a limit or at a level that lacks it; and the arm's usual rate."""
        _, stratum, levels = self.codes(part)
        barred = self.at_limit(part)
        for start, codes in zip(np.cumsum([1, *self.sizes]), levels, strict=False):
            barred |= empty[:, start + codes]
        return barred, rates[:, stratum]

    def unexplained(self, surprise: Array, counts: _Tally, part: Partition) -> Array:
        """For each arm, the surprise of each row that a limit bars from it outside the cells counted."""
        time, stratum, levels = self.codes(part)
        barred = self.at_limit(part)
        for start, codes in zip(np.cumsum([1, *self.sizes]), levels, strict=False):
            barred &= counts.singles[:, time, start + codes] > 0
        return np.asarray(barred * surprise[:, stratum])


def find_cells(cohort: Cohort, fitted: Fitted, variables: Sequence[Variable], one_decision: bool) -> Cells:
    """Look at each level of each discrete variable, overall and at each time, and at each pair of levels."""
    if not fitted.response.arms:
        return Cells(cohort.times, [])
    discrete = [variable for variable in variables if variable.levels and len(variable.levels.names) > 1]
    names = [variable.levels.names for variable in discrete if variable.levels]
    sizes = [len(own) for own in names]
    small = [v for v, size in enumerate(sizes) if size <= _MOST_PAIRED_LEVELS]
    paired = [
        v
        for v, total in zip(small, np.cumsum([sizes[v] for v in small]), strict=True)
        if total <= _MOST_INDICATORS
    ]
    plan = _Plan(fitted, discrete, sizes, paired, [], 1 if one_decision else len(cohort.times))
    counts = cohort.total(partial(plan.tally, None))
    owner = np.repeat(np.arange(-1, len(sizes)), [1, *sizes])
    in_pairs = np.flatnonzero(np.isin(owner, paired))
    labels = [
        "everyone",
        *(f"{v.node.text} = {name}" for v, own in zip(discrete, names, strict=True) for name in own),
    ]

    pooled, by_time = counts.singles.sum(axis=1), counts.singles.sum(axis=0)
    overall = pooled[:, :1] / pooled[:, 0].sum()
    rates = pooled / np.maximum(pooled.sum(axis=0), 1)
    in_both = np.triu(counts.pairs.sum(axis=0), 1)
    rare = (pooled > 0) & (rates < _RARE) & (rates < overall / 5)
    open_levels = pooled[:, in_pairs] > 0
    empty_pooled = (pooled == 0) & (pooled.sum(axis=0) > 0)
    empty_then = (counts.singles == 0) & (by_time > 0) & (pooled > 0)[:, None]
    empty_then[:, :, 1:] &= counts.singles[:, :, :1] > 0
    empty_pairs = (counts.pairs == 0) & (in_both > 0) & open_levels[:, :, None] & open_levels[:, None]
    found = [
        Cell(labels[j], None, arm, int(pooled[:, j].sum()), int(pooled[arm, j]), "rare")
        for arm, j in np.argwhere(rare)
    ]
    if not (empty_pooled.any() or empty_then.any() or empty_pairs.any() or fitted.problem.limits):
        return Cells(cohort.times, found)

    # How surprising a cell is depends on the arm's rate among people with the same time and history.
    roles = find_roles(cohort, fitted.sample, [v.node for v in discrete], fitted.response.node)
    fixed = [
        v
        for v, variable in enumerate(discrete)
        if not one_decision and roles[variable.node] in (Role.PAST, Role.INHERITED, Role.TIME)
    ]
    history = [
        v
        for v, total in zip(fixed, np.cumprod([float(sizes[v]) for v in fixed]), strict=True)
        if total <= _MOST_PATTERNS
    ]
    plan = _Plan(fitted, discrete, sizes, paired, history, plan.n_times)
    strata = (cohort.total(partial(plan.tally, None)) if history else counts).strata.reshape(len(pooled), -1)
    usual = strata / np.maximum(strata.sum(axis=0), 1)
    surprise = surprise_of(usual)
    evidence, own_rate = cohort.total(partial(plan.tally, surprise)), surprise_of(rates)
    threshold = np.log((np.count_nonzero(by_time) + np.count_nonzero(in_both)) / FALSE_ALARM)

    def add(levels: list[int], time: int | None, arm: int, n: float, *surprises: float) -> None:
        status = (
            "history"
            if set(owner[levels]) <= {-1, *fixed}
            else "never"
            if min(surprises) > threshold
            else "thin"
        )
        label = " and ".join(labels[j] for j in levels)
        found.append(Cell(label, time, int(arm), int(n), 0, status, partial(plan.holds, levels, time)))

    for arm, j in np.argwhere(empty_pooled):
        add([j], None, arm, pooled[:, j].sum(), evidence.singles[arm, :, j].sum())
    # A cell must also be surprising given how rare the arm is at its levels anyway.
    for arm, time, j in np.argwhere(empty_then):
        add(
            [j],
            int(time),
            arm,
            by_time[time, j],
            evidence.singles[arm, time, j],
            by_time[time, j] * own_rate[arm, j],
        )
    for arm, i, j in np.argwhere(empty_pairs):
        levels = in_pairs[[i, j]]
        add(
            levels.tolist(),
            None,
            arm,
            in_both[i, j],
            evidence.pairs[arm, i, j],
            *(in_both[i, j] * own_rate[arm, levels]),
        )
    if fitted.solution and fitted.problem.limits:
        # The fit chose this region, so each parameter that it spent on it must be paid for.
        spent = 4 * (fitted.solution.aliasing.rank - fitted.solution.inverse.rank)
        unexplained = partial(plan.unexplained, surprise, counts)
        totals = cohort.total(lambda part: np.sum([(own := unexplained(part)) > 0, own], axis=-1))
        for arm, (n, total) in enumerate(totals.T):
            if n > sum(in_both[empty_pairs[arm]]):
                status = "never" if total > threshold + spent else "thin"
                label, holds = (
                    "a region that the predictors set apart",
                    partial(_surprising, unexplained, arm),
                )
                found.append(Cell(label, None, arm, int(n), 0, status, holds))
    return Cells(cohort.times, found, partial(plan.barred, usual, empty_pooled))


def _surprising(surprise: RowValues, arm: int, part: Partition) -> Array:
    return np.asarray(surprise(part)[arm] > 0)


def surprise_of(rate: Array) -> Array:
    """Minus the log of the chance that one row misses an arm."""
    return np.asarray(-np.log1p(-np.minimum(rate, 1 - 1e-9)))
