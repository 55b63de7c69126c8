"""A design, a response and a family: the sums that one pass over a partition gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.engine.conditioning import mixing_of
from counterpoise.engine.families import Family
from counterpoise.engine.information import Information
from counterpoise.engine.space import Space
from counterpoise.formula.design import Design
from counterpoise.formula.matrix import Block, Matrix
from counterpoise.result import Array

RowValues = Callable[[Partition], Array]  # one value for each row of the design's sample
ON_BOUNDARY = 1e-7  # a row that a limit direction moves by less than this stays finite


class Sums(NamedTuple):
    """An objective, its gradient and, if asked for, its negative Hessian."""

    value: float
    score: Array
    information: Information | None


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything that defines a fit, apart from the cohort."""

    design: Design
    space: Space
    family: Family
    response: RowValues
    weights: RowValues | None = None
    limits: tuple[Array, ...] = ()  # directions in which the fit has gone to infinity, the earliest first

    def data(self, part: Partition) -> tuple[Array, Array | None]:
        """The response and the weights."""
        return part.remember(
            self, "data", lambda: (self.response(part), self.weights(part) if self.weights else None)
        )

    def to_coefficients(self) -> Any:
        """The sparse matrix that gives the design's own coefficients from the working parameters."""
        return self.space.to_coefficients(mixing_of(self.design), self.design.shifts)

    def offset(self, matrix: Matrix) -> Array | None:
        """What sends rows to their limits."""
        offset = None
        for direction in self.limits:
            offset = self.family.push(matrix.combine(self.space.expand(direction)), offset, ON_BOUNDARY)
        return offset

    def own_offset(self, part: Partition) -> Array | None:
        """The offset on the sample's rows."""
        return (
            part.remember(self, "offset", lambda: self.offset(self.design.matrix(part)))
            if self.limits
            else None
        )

    def sums(
        self,
        slopes: Array,
        informative: bool,
        part: Partition,
        *,
        share: float = 1,
        offset: Array | None = None,
    ) -> Sums:
        """One pass, over a `share` of the rows."""
        space, (y, weights) = self.space, self.data(part)
        offset = self.own_offset(part) if offset is None else offset
        total, score = 0.0, np.zeros_like(slopes)
        grams = Grams(space) if informative else None
        for block in self.blocks(part, share):
            eta = block.combine(slopes[block.time])
            if offset is not None:
                eta += offset[:, block.rows]
            if weights is None:
                value, residual, curvature = self.family.summed_terms(eta, y[block.rows])
            else:
                (value, residual, curvature), w = self.family.terms(eta, y[block.rows]), weights[block.rows]
                value, residual, curvature = np.where(w > 0, value, 0) * w, residual * w, curvature * w
            total += float(value.sum())
            score[block.time] += block.project(residual)
            if grams is not None:
                grams.add(block, curvature)
        return Sums(total, space.reduce(score), grams.finish() if grams else None)

    def blocks(self, part: Partition, share: float = 1) -> Iterator[Block]:
        """The blocks of predictors; or evenly spaced ones, or their first rows, that make up a share."""
        blocks = self.design.matrix(part).blocks
        if share == 1:
            yield from blocks
            return
        by_time: dict[int, list[Block]] = {}
        for block in blocks:
            by_time.setdefault(block.time, []).append(block)
        for group in by_time.values():
            chosen = group[:: max(1, min(int(0.5 / share), len(group)))]
            yield from (block.head(min(1, share * len(group) / len(chosen))) for block in chosen)


class Grams:
    """Collects X'WX from blocks that come in time order."""

    def __init__(self, space: Space) -> None:
        self.space, self.time = space, -1
        self.gram: Array | None = None
        self.information = Information.zeros(space.n_times, len(space.local), len(space.owner))

    def add(self, block: Block, curvature: Array) -> None:
        """Add one block's rows."""
        if len(curvature) == 1:
            gram = block.gram(curvature[0, 0])
        else:
            levels = range(len(curvature))
            upper = {(a, b): block.gram(np.abs(curvature[a, b])) for a in levels for b in levels[a:]}
            gram = np.block(
                [[upper[a, a] if a == b else -upper[min(a, b), max(a, b)] for b in levels] for a in levels]
            )
        if block.time == self.time and self.gram is not None:
            self.gram += gram
        else:
            self.finish()
            self.time, self.gram = block.time, gram

    def finish(self) -> Information:
        """The sum so far."""
        if self.gram is not None:
            space, (local, cross, shared) = self.space, self.information
            slot = space.slot[self.time]
            if len(space.local) == len(self.gram):
                local[slot] += self.gram
            else:
                of_local, basis = self.gram[space.local], space.basis[slot]
                local[slot] += of_local[:, space.local]
                cross[slot] += of_local[:, space.owner] * basis
                shared += self.gram[space.owner][:, space.owner] * basis * basis[:, None]
            self.gram = None
        return self.information
