"""The times at which risk curves are given, and the areas under those curves."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy import sparse
from scipy.special import exprel

from counterpoise.data.times import Times
from counterpoise.errors import OptionError
from counterpoise.estimators.durations import Clock, so_far
from counterpoise.inference.estimates import Estimates, pooled
from counterpoise.result import Array


class Grid(NamedTuple):
    """The times at which curves are given."""

    labels: pl.Series
    horizons: Array  # the length of follow-up by each time
    asked: Array  # the positions of the times that the user named
    # The rest are for durations.
    reached: Array = np.empty(0)  # how many event times come at or before each
    marks: Array = np.empty(0)  # round times from 0, for an axis

    @property
    def widths(self) -> Array:
        return np.diff(self.horizons, prepend=0)


def visit_grid(study: Times, shown: Array, asked: Sequence[Any]) -> Grid:
    """A run of the times of long data. The study's last period is taken to be as long as the one before."""
    if np.ndim(asked) != 1:
        raise OptionError("times= takes a list of the study's times.")
    positions = np.array(sorted({study.position(time) for time in asked}), dtype=int)
    if not np.isin(positions, shown).all():
        raise OptionError(f"The curves cover only {study.describe(shown)}. Choose times= from those.")
    lengths = np.diff(study.numbers) if len(study) > 1 else np.ones(1)  # trials may keep only one row
    steps = lengths[np.minimum(shown, len(study) - 2)]
    return Grid(study.labels.gather(shown).alias(study.name or ""), np.cumsum(steps), positions - shown[0])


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
    reached = np.searchsorted(clock.times, times, side="right")
    return Grid(
        pl.Series(clock.duration.text, times), times, np.searchsorted(times, np.unique(asked)), reached, marks
    )


def _round_times(clock: Clock) -> Array:
    least = max(clock.end / 8, 1e-9 if (clock.times % 1).any() else 1)
    steps = 10 ** np.floor(np.log10(least)) * np.array([1, 2, 5, 10])
    marks = np.round(steps[steps >= least][0] * np.arange(9), 12)
    return np.asarray(marks[marks <= clock.end])


class Areas(NamedTuple):
    """By curve and period, what the survival at the period's start and at its end each add to its area."""

    early: Array
    late: Array


def _ends(risks: Array, grid: Grid) -> tuple[Array, Array]:
    """By curve, the survival at the start and at the end of each period."""
    survival = np.nan_to_num(1 - risks.reshape(-1, len(grid.horizons)))
    return np.pad(survival[:, :-1], ((0, 0), (1, 0)), constant_values=1), survival


def areas_of_periods(risks: Array, grid: Grid) -> Areas:
    """The exact areas, and their exact slopes, if the hazard is constant within each period."""
    start, end = _ends(risks, grid)
    ratio = np.clip(end / np.maximum(start, 1e-300), 1e-12, 1 - 1e-7)
    mean = exprel(np.log(ratio))  # of the survival within the period, over that at its start
    late = (1 - mean / ratio) / np.log(ratio)
    return Areas(grid.widths * (mean - ratio * late), grid.widths * late)


def areas_of_steps(survival: Array, clock: Clock, grid: Grid) -> Areas:
    """The exact areas under curves that are given after every event time, and before the first."""
    edges = np.append(0, clock.times)
    lived = so_far(survival[:, :-1] * np.diff(edges))[:, grid.reached]
    lived += survival[:, grid.reached] * (grid.horizons - edges[grid.reached])
    return areas_from(lived, 1 - survival[:, grid.reached], grid)


def areas_from(lived: Array, risks: Array, grid: Grid) -> Areas:
    """The areas that give each curve's restricted means from its risks."""
    start, end = _ends(risks, grid)
    above_end = np.diff(lived, prepend=0) - grid.widths * end
    early = np.where(start - end > 1e-12, above_end / np.maximum(start - end, 1e-12), grid.widths)
    return Areas(early, grid.widths - early)


def restricted_means(risks: Estimates, areas: Areas) -> Estimates:
    """The area under each survival curve up to each time."""
    if risks.imputations:
        return pooled([restricted_means(own, areas) for own in risks.imputations])
    n_curves, n = areas.early.shape
    early, late = areas.early.ravel(), areas.late.ravel()
    starts_later = np.arange(n_curves * n) % n > 0
    periods = risks.linear(
        -sparse.diags_array([late, (early * starts_later)[1:]], offsets=[0, -1]), early + late
    )
    totals = periods.linear(sparse.block_diag([np.tri(n)] * n_curves))
    if risks.trials is not None and (small := totals.small_sample):
        # As for a risk, events that chance kept out of the sample could have taken away some of the area.
        unseen = np.cumsum(areas.early + areas.late, axis=1).ravel() / (risks.trials + 1)
        totals = totals._replace(
            small_sample=small._replace(covariance=small.covariance + np.diag(unseen**2))
        )
    return totals.only_where(np.isfinite(risks.values))
