"""What an estimator is. It knows nothing of kinds of variance, of executors, or of reports."""

from __future__ import annotations

import heapq
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.engine.solution import RowScores
from counterpoise.formula.sample import Sample
from counterpoise.inference.leverage import Leverage, Separate
from counterpoise.inference.stacked import Equation
from counterpoise.models.fitted import Resample
from counterpoise.result import Array
from counterpoise.weighting.recipes import Weighing
from counterpoise.weighting.scheme import Scheme

T = TypeVar("T")


class Draw:
    """The study as it was observed, or as one resample sees it."""

    def __init__(
        self, scheme: Scheme, resample: Callable[[], Resample] | None = None, original: Draw | None = None
    ) -> None:
        self.cohort, self.original = scheme.cohort, original
        self._scheme, self._resample = scheme, resample
        self._fits: dict[object, Any] = {}

    @cached_property
    def counts(self) -> Weighing:
        """How much each person counts, without refitting anything. Only its `base` is this draw's."""
        return (
            replace(self._scheme.weighing, resample=self._resample())
            if self._resample
            else self._scheme.weighing
        )

    @cached_property
    def weighing(self) -> Weighing:
        """The weights, with every model behind them refitted."""
        resample = self.counts.resample
        return (
            self._scheme.weighing.refit(self._scheme.protocol.cohort, resample) if resample else self.counts
        )

    def remember(self, owner: object, compute: Callable[[], T]) -> T:
        """Compute once, so that estimators which share a fit do not each repeat it."""
        if owner not in self._fits:
            self._fits[owner] = compute()
        return cast(T, self._fits[owner])

    def release(self) -> None:
        """Drop what is as large as the cohort."""
        for name in ("counts", "weighing"):
            vars(self).pop(name, None)


@dataclass(frozen=True, eq=False)
class Equations:
    """Estimating equations: sums over rows, each row's share of which is proportional to its weight."""

    scores: Equation
    size: int
    weighing: Weighing
    leverage: Leverage
    gains: RowValues | None = None  # how each row's score would grow if a further model had not seen it

    def beside(self, other: Equations) -> Equations:
        """These equations followed by another model's, under the same weights."""

        def scores(part: Partition) -> Iterator[RowScores]:
            later = (own._replace(equations=own.equations + self.size) for own in other.scores(part))
            return heapq.merge(self.scores(part), later, key=lambda own: -own.time)

        return Equations(
            scores, self.size + other.size, self.weighing, Separate(self.leverage, other.leverage, self.size)
        )


class Linear(NamedTuple):
    """How estimates move with each person: through equations, and directly."""

    equations: Equations
    directions: Array | None = (
        None  # the estimates' (rows) slopes in the equations' sums, unless those are they
    )
    # Each person's (columns) further influence, which no weight multiplies; or a plain and a left-out one.
    direct: RowValues | None = None
    moving_target: bool = False  # whether the treatment model's tilt multiplies that after all


class Solved(NamedTuple):
    """Estimates, and a way to their influence function."""

    values: Array
    linearise: Callable[[], Linear]


class Estimator(typing.Protocol):
    """Anything that solves for given weights."""

    def solve(self, draw: Draw) -> Solved:
        """The estimates under one draw's weights."""


def on_rows(sample: Sample, values: RowValues, part: Partition) -> Iterator[RowScores]:
    """Scores that are given on every row of a partition, in the form that `Equations` takes."""
    rows, every = sample.rows(part), values(part)
    for time, span, people in reversed(rows.steps):
        yield RowScores(
            time, rows.positions(span), people, np.arange(len(every)), every[:, rows.positions(span)]
        )


@dataclass(frozen=True, eq=False)
class Together:
    """Several estimators that rest on the same equations, one after another."""

    estimators: Sequence[Estimator]

    def solve(self, draw: Draw) -> Solved:
        solved = [own.solve(draw) for own in self.estimators]

        def linearise() -> Linear:
            first, *_ = every = [own.linearise() for own in solved]
            directs = [own.direct for own in every if own.direct]
            return first._replace(
                directions=np.vstack([own.directions for own in every if own.directions is not None]),
                direct=(lambda part: np.vstack([own(part) for own in directs])) if directs else None,
            )

        return Solved(np.concatenate([own.values for own in solved]), linearise)
