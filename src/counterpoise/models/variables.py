"""The variables behind a formula: their levels, and how they relate to time and treatment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.quantiles import quantiles
from counterpoise.formula.expression import BASES, Node
from counterpoise.formula.learn import MAX_LEVELS, Categories, is_time_only
from counterpoise.formula.sample import Sample
from counterpoise.reading.values import Labels, Values, show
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
