"""The times at which risk curves are given."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.data.times import Times
from counterpoise.effects.durations import Clock
from counterpoise.errors import OptionError
from counterpoise.result import Array
from counterpoise.weighting.weights import Weights


class Grid(NamedTuple):
    """The times at which curves are given."""

    labels: pl.Series
    areas: Array  # the area under a risk curve up to each time, as a matrix on its risks
    horizons: Array  # the length of follow-up by each time
    asked: Array  # the positions of the times that the user named
    # The rest are for durations.
    reached: Array = np.empty(0)  # how many event times come at or before each
    marks: Array = np.empty(0)  # round times from 0, for an axis
    notes: Sequence[str] = ()


def visit_grid(study: Times, asked: Sequence[Any]) -> Grid:
    """Every time of long data."""
    if np.ndim(asked) != 1:
        raise OptionError("times= takes a list of the study's times.")
    steps = np.diff(study.numbers)[np.minimum(np.arange(len(study)), len(study) - 2)]
    # An event counts at the end of its interval, so each interval is lived at the risk of the one before.
    areas = np.tril(np.tile(np.append(steps[1:], 0), (len(steps), 1)), -1)
    positions = np.array(sorted({study.position(time) for time in asked}), dtype=int)
    return Grid(study.labels.alias(study.name or ""), areas, np.cumsum(steps), positions)


def duration_grid(clock: Clock, asked: Sequence[float], n_people: int) -> Grid:
    """The event times or an even choice of them, some round times, and any that are asked for."""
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
    marks = _round_times(clock)
    times = np.unique([*chosen, *asked, *marks[1:], clock.end])
    reached, widths = np.searchsorted(clock.times, times, side="right"), np.diff(times)
    # The curve is a step between neighbours, unless events lie between them; then a straight line stands in.
    sloped = np.searchsorted(clock.times, times[1:]) > reached[:-1]
    pieces = np.zeros((len(times), len(times)))
    pieces[np.arange(1, len(times)), np.arange(len(widths))] = widths * (1 - sloped / 2)
    pieces[np.arange(1, len(times)), np.arange(1, len(times))] = widths * sloped / 2
    note = (
        f"Risks are exact at {len(times)} times, of {len(clock.times):,} with events; restricted means join "
        "those by straight lines."
    )
    return Grid(
        pl.Series(clock.duration.text, times),
        np.cumsum(pieces, axis=0),
        times,
        np.searchsorted(times, np.unique(asked)),
        reached,
        marks,
        [note] if sloped.any() else [],
    )


def _round_times(clock: Clock) -> Array:
    least = max(clock.end / 8, 1e-9 if (clock.times % 1).any() else 1)
    steps = 10 ** np.floor(np.log10(least)) * np.array([1, 2, 5, 10])
    marks = np.round(steps[steps >= least][0] * np.arange(9), 12)
    return np.asarray(marks[marks <= clock.end])


def still_followed(weights: Weights, clock: Clock, arms: Sequence[Array], grid: Grid) -> Array:
    """For each arm, how many people are at risk at 0 and at each of the grid's times."""
    fitted = weights.model.fitted

    def at_risk(part: Partition) -> Array:
        observed = fitted.response.everywhere(fitted.sample.scope(part))[clock.sample.rows(part).index]
        durations = clock.sample.numbers(clock.duration, part)
        own = [np.sort(durations[observed == arm[0]]) for arm in arms]
        return np.array([len(d) - np.searchsorted(d, [0, *grid.horizons]) for d in own])

    return weights.cohort.total(at_risk)
