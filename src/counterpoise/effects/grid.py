"""The times at which risk curves are given."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.effects.durations import Clock
from counterpoise.errors import OptionError
from counterpoise.result import Array
from counterpoise.weighting.weights import Weights


class Grid(NamedTuple):
    """The times at which curves are given."""

    labels: pl.Series
    reached: Array  # how many event times come at or before each
    areas: Array
    horizons: Array
    notes: list[str]


def make_grid(clock: Clock, asked: Sequence[float], n_people: int) -> Grid:
    if (
        np.ndim(asked) != 1
        or len(asked) > 200
        or not all(isinstance(t, numbers.Real) and 0 <= t <= clock.end for t in asked)
    ):
        raise OptionError(
            f"times= takes a list of up to 200 numbers from 0 to {clock.end:g}, the longest follow-up."
        )
    most = 200 if n_people <= 100_000 else 50
    chosen = clock.times[np.unique(np.linspace(0, len(clock.times) - 1, most).round().astype(int))]
    times = np.unique([*chosen, *asked, clock.end])
    reached, widths = np.searchsorted(clock.times, times, side="right"), np.diff(times)
    # The curve is a step between neighbours, unless events lie between them; then a straight line stands in.
    sloped = np.searchsorted(clock.times, times[1:]) > reached[:-1]
    pieces = np.zeros((len(times), len(times)))
    pieces[np.arange(1, len(times)), np.arange(len(widths))] = widths * (1 - sloped / 2)
    pieces[np.arange(1, len(times)), np.arange(1, len(times))] = widths * sloped / 2
    note = (
        f"Risks are exact at {len(times)} of {len(clock.times):,} event times; restricted means join those "
        "by straight lines."
    )
    return Grid(
        pl.Series(clock.duration.text, times),
        reached,
        np.cumsum(pieces, axis=0),
        times,
        [note] if sloped.any() else [],
    )


def still_followed(weights: Weights, clock: Clock, arms: Sequence[Array], grid: Grid) -> Array:
    fitted = weights.model.fitted

    def at_risk(part: Partition) -> Array:
        observed = fitted.response.everywhere(fitted.sample.scope(part))[clock.sample.rows(part).index]
        durations = clock.sample.numbers(clock.duration, part)
        own = [np.sort(durations[observed == arm[0]]) for arm in arms]
        return np.concatenate([len(d) - np.searchsorted(d, grid.horizons) for d in own])

    return weights.cohort.total(at_risk)
