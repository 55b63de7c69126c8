"""Weighted distribution functions by arm, and the largest gap between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.diagnostics.moments import Cells
from counterpoise.result import Array

EXACT_UP_TO_ROWS = 500_000

Columns = Callable[
    [Partition, int, Array | slice], Iterator[Array]
]  # given the time group and some of its rows


class Steps(NamedTuple):
    """Distinct values in order, and each arm's weight at or below them."""

    values: Array
    running: Array


def steps_of(values: Array, weights: Array, most: int | None = None, presorted: bool = False) -> Steps:
    """The steps of each arm's distribution function, thinned to about `most` for each arm."""
    order = np.argsort(values, kind="stable" if presorted else None)
    values, running = values[order], np.cumsum(weights.take(order, axis=1), axis=1)
    ends = np.append(values[1:] != values[:-1], True)
    if not ends.all():
        values, running = values[ends], running.compress(ends, axis=1)
    if most is not None and len(values) > 2 * most * len(running):
        # Keeping the points on both sides of each crossing bounds the error even at a large jump.
        crossings = np.concatenate(
            [np.searchsorted(own, np.linspace(0, own[-1], most + 1)) for own in running]
        )
        kept = np.unique(np.clip([*crossings, *(crossings - 1), len(values)], 0, len(values) - 1))
        values, running = values[kept], running[:, kept]
    return Steps(values, running)


def merged(pieces: Sequence[Steps]) -> Steps:
    """The steps of several partitions together."""
    if len(pieces) == 1:
        return pieces[0]
    weights = np.hstack([np.diff(piece.running, prepend=0) for piece in pieces])
    return steps_of(np.concatenate([piece.values for piece in pieces]), weights, presorted=True)


def resolution(cohort: Cohort, n_curves: int) -> int | None:
    """How many points a partition may send for each curve; None if it sends all."""
    if cohort.n_rows <= EXACT_UP_TO_ROWS:
        return None
    return int(np.clip(5e6 // (cohort.store.n_partitions * max(n_curves, 1)), 100, 1000))


def distributions(
    cohort: Cohort, cells: Cells, columns: Columns, most: int | None
) -> dict[tuple[int, int], list[Steps]]:
    """For each group and column, every partition's steps."""
    covariates = cells.covariates

    def pieces(part: Partition) -> dict[tuple[int, int], list[Steps]]:
        rows, codes, weights = covariates.fitted.sample.rows(part), cells.of_rows(part), cells.weights(part)
        spans = (
            [(0, slice(0, len(rows)))]
            if covariates.pooled
            else [(step.time, step.rows) for step in rows.steps]
        )
        found = {}
        for time, span in spans:
            for level in range(cells.n_levels):
                chosen = (
                    span
                    if cells.n_levels == 1
                    else span.start + np.flatnonzero(codes[span] // cells.n_arms == level)
                )
                by_arm = (codes[chosen] % cells.n_arms == np.arange(cells.n_arms)[:, None]) * weights[chosen]
                for j, values in enumerate(columns(part, time, chosen) if by_arm.size else ()):
                    gaps = np.isnan(values)
                    if not gaps.any():
                        found[time * cells.n_levels + level, j] = [steps_of(values, by_arm, most)]
                    elif not gaps.all():
                        steps = steps_of(values[~gaps], by_arm[:, ~gaps], most)
                        found[time * cells.n_levels + level, j] = [steps]
        return found

    return cohort.total(pieces)


def largest_gaps(steps: Steps, pairs: Sequence[tuple[int, int]]) -> list[float]:
    """The Kolmogorov-Smirnov distance for each pair of arms."""
    with np.errstate(invalid="ignore"):
        shares = steps.running / steps.running[:, -1:]
    return [float(np.abs(shares[a] - shares[b]).max()) for a, b in pairs]
