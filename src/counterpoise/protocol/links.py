"""Whether those who exit differ from those who stay, largely and beyond noise."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.stores import hash_ids, mix
from counterpoise.formula.expression import Node, call
from counterpoise.models.variables import Variable, describe_variables
from counterpoise.protocol.outcomes import Outcome
from counterpoise.protocol.protocol import Protocol
from counterpoise.reading.values import as_numbers
from counterpoise.result import Array

_LARGE = 0.1  # a standardised difference between those who exit and those who stay
_LEAST_SHIFT = 0.01  # that difference times the share of people who exit: how far it moves those who remain
_FALSE_ALARM = 0.01  # over all variables, by a bound that errs on the safe side
_MOST_ROWS = np.array([100_000, 30_000])  # of stays and of exits; beyond that a sample says as much
_MOST_LEVELS = 50


class Exits(NamedTuple):
    """The rows that could be an exit, those that are, and strata within which to compare them."""

    possible: Array
    happens: Array
    strata: Array


def count_exits(cohort: Cohort, exits: Callable[[Partition], Exits]) -> tuple[int, int]:
    """How many exits there are, and how many rows could have been one."""
    return cohort.total(lambda part: (int((own := exits(part)).happens.sum()), int(own.possible.sum())))


def strongest_link(
    protocol: Protocol,
    outcome: Outcome,
    exits: Callable[[Partition], Exits],
    sizes: tuple[int, int],
    ignored: Collection[Node | None] = (),
) -> str | None:
    """In words, the variable on which exits depend most clearly; None if they depend largely on none."""
    n_exits, n_rows = sizes
    variables, sample = compared_variables(protocol, outcome), outcome.counted
    kept = _MOST_ROWS / np.maximum([n_rows - n_exits, n_exits], 1)

    def sampled(part: Partition) -> Array:
        possible, happens, strata = exits(part)
        rows = np.flatnonzero(possible)
        if kept.min() < 1:
            keys = hash_ids(part.layout.ids)[part.rows.person[rows]] + part.rows.time[rows].astype(np.uint64)
            rows = rows[mix(keys) / 2.0**64 < kept[happens[rows].astype(int)]]
        scope = sample.scope(part)
        values = (scope.value(variable.node)[rows] for variable in variables)
        coded = (
            v.levels.codes(x) if v.is_category and v.levels else as_numbers(x)
            for v, x in zip(variables, values, strict=True)
        )
        return np.array([happens[rows], strata[rows], *coded], dtype=float)

    left, strata, *columns = np.hstack(list(protocol.cohort.map(sampled)))
    strata = np.unique(strata, return_inverse=True)[1]
    groups: list[tuple[str, Array | slice]] = [("", slice(None))]
    if (
        protocol.decisions
    ):  # an exit may depend on a covariate one way in one arm, and the other way in another
        high = columns[0] > np.nanmean(columns[0]) if np.isfinite(columns[0]).any() else columns[0] > 0
        groups += [(f" together with `{variables[0].node.text}`", own) for own in (high, ~high)]
    looks = [
        (*_difference(x[rows], left[rows], strata[rows]), name + words)
        for variable, values in zip(variables, columns, strict=True)
        if variable.node not in ignored
        for name, x in _features(variable, values)
        for words, rows in groups
    ]
    least = max(_LARGE, _LEAST_SHIFT * protocol.cohort.n_people / n_exits)
    clear = [look for look in looks if look[0] > np.log(2 * len(looks) / _FALSE_ALARM) and look[1] > least]
    if not clear:
        return None
    _, size, name = max(clear)
    return f"{name} (a standardised difference of {size:.2f})"


def compared_variables(protocol: Protocol, outcome: Outcome) -> list[Variable]:
    """The treatment first, then its history, the outcome, and the variables of every model."""
    cohort, treatment, found = protocol.cohort, protocol.treatment, []
    if treatment is not None:
        categories = protocol.response.categories
        found.append(Variable(treatment, categories, categories is not None))
        if cohort.time and categories is None and not protocol.one_decision:
            found.append(Variable(call("cum", treatment), None, False))
    found.append(Variable(outcome.node, None, False))
    found += [v for source in protocol.sources for v in source.model.variables if v.node.atoms == [v.node]]
    known = {variable.node for variable in found}
    if others := [atom for atom in outcome.formula.atoms if atom not in known]:
        found += describe_variables(cohort, outcome.sample, others)
    return list({variable.node: variable for variable in reversed(found)}.values())[::-1]


def _features(variable: Variable, values: Array) -> Iterator[tuple[str, Array]]:
    name = f"`{variable.node.text}`"
    if variable.is_category and variable.levels:
        for level in range(len(variable.levels.names))[:_MOST_LEVELS]:
            yield name, np.where(values < 0, np.nan, values == level)
    elif np.isfinite(values).any():
        yield name, values
        if variable.levels is None:
            yield f"how extreme {name} is", np.abs(values - np.nanmean(values))


def _difference(x: Array, left: Array, strata: Array) -> tuple[float, float]:
    """Minus the log of a bound on the p-value, and the standardised difference, within strata."""
    known = np.isfinite(x)
    if not known.all():
        x, left, strata = x[known], left[known], strata[known]
    if not left.any():
        return 0.0, 0.0
    n = np.maximum(np.bincount(strata), 1)
    rate = np.bincount(strata, left) / n
    deviation = x - (np.bincount(strata, x) / n)[strata]
    squares, chance = np.bincount(strata, deviation**2), rate * (1 - rate)
    score, variance = abs(float(deviation @ left)), float(squares @ chance)
    if variance <= 1e-20 * float(x @ x):
        return 0.0, 0.0
    # Bernstein's bound, which holds even where one exit with a rare value would fool a normal test.
    surprise = score**2 / (2 * (variance + np.abs(deviation).max() * score / 3))
    return float(surprise), float(score / np.sqrt(variance * (n @ chance)))
