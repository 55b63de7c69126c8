"""Exact quantiles of values that are spread over partitions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.result import Array

_SKETCH = 256


def quantiles(
    cohort: Cohort, groups: Callable[[Partition], Sequence[Array]], probabilities: Sequence[float] | Array
) -> Array:
    """Quantiles (R's type 7) of each group of values: a row for each group, NaN where it is empty.

    One pass brackets each quantile from a sketch, and a second fetches only what lies in the brackets.
    """
    shares = np.asarray(probabilities, dtype=float)
    if cohort.store.n_partitions == 1:
        return next(cohort.map(lambda part: np.array([_direct(values, shares) for values in groups(part)])))
    sketches = cohort.total(lambda part: tuple([_sketch(values)] for values in groups(part)))
    sizes = [sum(int(counts.sum()) for _, counts in sketch) for sketch in sketches]
    ranks = [shares * (size - 1) for size in sizes]
    brackets = [_brackets(sketch, rank) for sketch, rank in zip(sketches, ranks, strict=True)]
    contents = cohort.total(lambda part: tuple(map(_inside, groups(part), brackets)))
    found = np.full((len(sizes), len(shares)), np.nan)
    for group in np.flatnonzero(sizes):
        for column, (below, pieces) in enumerate(contents[group]):
            values, running = _merge(pieces)
            rank = ranks[group][column]
            low, high = values[
                np.searchsorted(below + running, [np.floor(rank), np.ceil(rank)], side="right")
            ]
            found[group, column] = low + (rank % 1) * (high - low) if high > low else low
    return found


def _direct(values: Array, shares: Array) -> Array:
    return np.quantile(values, shares) if len(values) else np.full(len(shares), np.nan)


def _sketch(values: Array) -> tuple[Array, Array]:
    """Evenly spaced order statistics, and how many values each one stands for."""
    ends = np.unique(np.linspace(0, len(values), _SKETCH + 1).astype(int))
    return np.sort(values)[ends[1:] - 1], np.diff(ends)


def _merge(pieces: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    values, counts = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(values)
    return values[order], np.cumsum(counts[order])


def _brackets(sketch: list[tuple[Array, Array]], ranks: Array) -> Array:
    values, running = _merge(sketch)
    slack = sum(counts.max(initial=0) for _, counts in sketch)
    padded = np.concatenate([[-np.inf], values, [np.inf]])
    low = padded[np.searchsorted(running + slack, np.floor(ranks), side="right")]
    return np.column_stack([low, padded[1 + np.searchsorted(running, np.ceil(ranks) + 1)]])


def _inside(values: Array, brackets: Array) -> tuple[tuple[int, list[tuple[Array, Array]]], ...]:
    ordered = np.sort(values)
    starts, stops = (
        np.searchsorted(ordered, brackets[:, 0]),
        np.searchsorted(ordered, brackets[:, 1], side="right"),
    )
    return tuple(
        (int(start), [np.unique(ordered[start:stop], return_counts=True)])
        for start, stop in zip(starts, stops, strict=True)
    )
