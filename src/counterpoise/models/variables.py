"""The variables behind a formula: their levels, and how they relate to time and treatment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.quantiles import quantiles
from counterpoise.formula.evaluate import coded
from counterpoise.formula.expression import BASES, Node
from counterpoise.formula.learn import MAX_LEVELS, Categories, is_time_only
from counterpoise.formula.sample import Sample
from counterpoise.reading.values import Labels, Values, as_numbers, show
from counterpoise.result import Array

_FEW = 6


class Variable(NamedTuple):
    """A column or history. `levels` is given if it is a category, or a number with few values."""

    node: Node
    levels: Categories | None
    is_category: bool

    def codes(self, sample: Sample, part: Partition) -> Array:
        """Each level's position on the sample's rows."""
        assert self.levels is not None
        return self.levels.codes(sample.scope(part).value(self.node)[sample.rows(part).index])


def describe_variables(
    cohort: Cohort, sample: Sample, factors: Sequence[Node], *, whole: bool = False
) -> list[Variable]:
    """The variables behind the factors, or with `whole` the factors themselves, apart from time."""
    declared = {factor.args[0] for factor in factors if factor.op == "C"}
    nodes = [
        node
        for factor in factors
        # A threshold or a missing-value indicator makes a cell of its own.
        for node in (
            [factor.args[0] if factor.op == "C" else factor] if whole or _is_condition(factor) else []
        )
        + ([] if whole else factor.atoms)
        if node.op not in BASES and not is_time_only(node, cohort.time)
    ]
    nodes = list(dict.fromkeys(nodes))

    def distinct(part: Partition) -> tuple[tuple[set[float], set[tuple[str, ...]]], ...]:
        scope, index = sample.scope(part), sample.rows(part).index
        return tuple(_distinct(scope.value(n)[index], MAX_LEVELS if n in declared else _FEW) for n in nodes)

    variables = []
    for node, (seen, labels) in zip(nodes, cohort.total(distinct), strict=True):
        values, levels = sorted(seen), None
        if labels:
            levels = Categories(tuple(next(iter(labels))[int(code)] for code in values))
        elif node in declared or len(values) <= _FEW:
            levels = Categories(tuple(map(show, values)), np.array(values, dtype=float))
        variables.append(Variable(node, levels, bool(labels) or node in declared))
    return variables


def typical_values(
    cohort: Cohort, sample: Sample, variables: Sequence[Variable]
) -> dict[Node, tuple[Any, list[Any]]]:
    """Each variable's central value, and the values to show it at."""
    continuous = [v.node for v in variables if v.levels is None]
    discrete = [(v, v.levels) for v in variables if v.levels is not None]
    quartiles = quantiles(
        cohort, lambda part: [sample.numbers(n, part) for n in continuous], [0.25, 0.5, 0.75]
    )
    typical: dict[Node, tuple[Any, list[Any]]] = {
        node: (float(row[1]), np.unique(row).tolist())
        for node, row in zip(continuous, quartiles, strict=True)
    }

    def sizes(part: Partition) -> tuple[Array, ...]:
        return tuple(
            np.bincount(v.codes(sample, part), minlength=len(levels.names)) for v, levels in discrete
        )

    for (variable, levels), n in zip(discrete, cohort.total(sizes), strict=True):
        typical[variable.node] = levels.values[int(np.argmax(n))], levels.values
    return typical


def _is_condition(factor: Node) -> bool:
    inner = factor.args[0] if factor.op in ("I", "C") else factor
    return inner.op in ("<", "<=", ">", ">=", "==", "!=", "and", "or", "not", "missing")


def _distinct(values: Values, most: int) -> tuple[set[float], set[tuple[str, ...]]]:
    if isinstance(values, Labels):
        return set(np.flatnonzero(values.counts()).tolist()), {values.levels}
    seen = np.unique(values[:: max(1, len(values) // 200)])
    if len(seen) <= most:
        seen = np.union1d(seen, values[~np.isin(values, seen)])
    return set(seen[np.isfinite(seen)][: most + 1].tolist()), set()


class Role(NamedTuple):
    """What a variable is to a study.

    `kind` is "time", "baseline", "treatment", "past" (a function of earlier treatment), "running" (of this
    row's too) or "varying". `has_start` marks a ready-made history that varies on first rows.
    """

    kind: str
    has_start: bool = False


def find_roles(
    cohort: Cohort, sample: Sample, nodes: Sequence[Node], treatment: Node | None
) -> dict[Node, Role]:
    """Tell roles from the formula where it says, and otherwise from the data."""
    own, roles = set(treatment.columns if treatment else []), {}
    for node in nodes:
        columns = set(node.columns) - {cohort.time}
        if not columns:
            roles[node] = Role("time")
        elif columns <= own:
            roles[node] = Role(
                "past" if not own & node.current_columns else "running" if node.op == "cum" else "treatment"
            )
        elif cohort.time is None or node.op == "baseline":
            roles[node] = Role("baseline")
    unknown = [node for node in nodes if node not in roles]
    if unknown:
        evidence = cohort.total(
            lambda part: tuple(_evidence(sample, node, treatment, part) for node in unknown)
        )
        roles |= {node: _role(*found) for node, found in zip(unknown, evidence, strict=True)}
    return roles


_HISTORIES = ("past", "past", "past", "past", "past", "treatment", "running", "running", "running")


def _evidence(
    sample: Sample, node: Node, treatment: Node | None, part: Partition
) -> tuple[int, list[Array], Array, set[float]]:
    """How often a variable departs from each thing that it might be."""
    scope = sample.scope(part)
    x = as_numbers(scope.value(node))
    if scope.cut is not None:
        x = np.where(scope.cut, np.nan, x)
    start = x[part.baseline_rows]
    changes = int(np.count_nonzero(np.abs(x - start) > 0))
    # The lowest and highest value at each time, on the study's clock and on the time since entry.
    ranges = np.full((2, 2, len(part.times)), np.nan)
    for step in part.rows.steps:
        ranges[..., step.time] = [[np.fmin.reduce(x[step.rows])], [np.fmax.reduce(x[step.rows])]]
    if (entry := part.rows.time[part.baseline_rows]).any():
        ranges[:, 1] = np.nan
        for extreme, own in zip((np.fmin, np.fmax), ranges[:, 1], strict=True):
            extreme.at(own, part.rows.time - entry, x)
    misses = np.ones(len(_HISTORIES))
    if treatment is not None:
        a = as_numbers(scope.value(treatment))
        if not changes and np.count_nonzero(np.abs(a - a[part.baseline_rows]) > 0):
            return changes, [ranges], misses, set()
        lag, total = part.lag(a, np.nan), part.cum(a)
        lag2 = part.lag(lag, np.nan)
        past = [lag, lag2, part.lag(lag2, np.nan), start + total - a, np.maximum(start, total > a)]
        current = [a, start + total - a[part.baseline_rows], total > 0, total / part.cum(np.ones(len(part)))]
        if coding := sample.context.coding(treatment):
            alike = coded(scope.value(node), coding)  # a ready-made lag holds the treatment's own labels
            if np.isfinite(alike[np.isfinite(x + lag)]).all():
                x = np.where(np.isnan(alike + x), x, alike)
        misses = np.array(
            [np.count_nonzero(np.abs(x - h) > 1e-6) if np.isfinite(h).any() else 1 for h in past + current]
        )
    starts = x[part.first_rows]
    return changes, [ranges], misses, set(np.unique(starts[np.isfinite(starts)])[:2].tolist())


def _role(changes: int, ranges: list[Array], misses: Array, starts: set[float]) -> Role:
    if not changes:
        return Role("baseline" if misses[_HISTORIES.index("treatment")] else "treatment")
    if not (np.fmax.reduce(ranges)[1] > np.fmin.reduce(ranges)[0]).any(axis=1).all():
        return Role("time")
    kinds = [kind for kind, missed in zip(_HISTORIES, misses, strict=True) if not missed]
    return Role(kinds[0], kinds[0] == "past" and len(starts) > 1) if kinds else Role("varying")
