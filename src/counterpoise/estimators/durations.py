"""One row per person, with a duration and an event: the times of the events, and who is at risk at each."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.errors import EXAMPLE, DataError, count
from counterpoise.formula.expression import Node
from counterpoise.formula.sample import Sample
from counterpoise.result import Array


class Clock(NamedTuple):
    """The distinct times of events, and the longest follow-up."""

    sample: Sample
    duration: Node
    times: Array
    end: float

    def reached(self, part: Partition) -> Array:
        """For each row, how many of the event times it was at risk for."""
        durations = partial(self.sample.numbers, self.duration)
        return part.remember(
            self.sample, self.duration, lambda: np.searchsorted(self.times, durations(part), side="right")
        )

    def still_at_risk(self, part: Partition, rows: Array, times: Array) -> Array:
        """How many of some rows of the partition are at risk at each of some times."""
        durations = np.sort(self.sample.numbers(self.duration, part)[rows[self.sample.rows(part).index]])
        return np.asarray(len(durations) - np.searchsorted(durations, times))

    def at(self, part: Partition, values: Array) -> Array:
        """Sums of each row of `values`, by the last event time that each person was at risk for."""
        return np.array([np.bincount(self.reached(part), row, len(self.times) + 1)[1:] for row in values])


def from_then_on(sums: Array) -> Array:
    """Risk-set totals from sums by time of exit."""
    return np.cumsum(sums[..., ::-1], axis=-1)[..., ::-1]


def so_far(steps: Array) -> Array:
    """Running totals, starting with 0 before the first event time."""
    return np.cumulative_sum(steps, axis=-1, include_initial=True)


def make_clock(cohort: Cohort, sample: Sample, duration: Node, event: Callable[[Partition], Array]) -> Clock:
    """Find the event times."""
    n, example = cohort.find(lambda part: sample.uses(part) & (sample.scope(part).number(duration) < 0))
    if n:
        raise DataError(
            f"`{duration.text}` is negative on {count(n, 'row')}{EXAMPLE}. Correct those cells.", example
        )
    found = list(
        cohort.map(
            lambda part: (
                np.unique((d := sample.numbers(duration, part))[event(part) == 1]),
                d.max(initial=0),
            )
        )
    )
    times = np.unique(np.concatenate([own for own, _ in found]))
    if not len(times):
        raise DataError("Nobody with a positive weight has the event. Check the event column.")
    return Clock(sample, duration, times, float(max(end for _, end in found)))
