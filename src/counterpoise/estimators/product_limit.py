"""The weighted Kaplan-Meier estimator on durations; with a competing event, Aalen and Johansen's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.engine.solution import RowScores
from counterpoise.estimators.durations import Clock, from_then_on, so_far
from counterpoise.estimators.means import ArmCells
from counterpoise.formula.matrix import pieces
from counterpoise.inference.estimator import Draw, Equations, Linear, Solved
from counterpoise.inference.leverage import Shares
from counterpoise.protocol.outcomes import Outcome
from counterpoise.result import Array
from counterpoise.weighting.recipes import Weighing


@dataclass(frozen=True, eq=False)
class ProductLimit:
    """For each cell, the risk after some numbers of event times."""

    outcome: Outcome
    clock: Clock
    cells: ArmCells
    reached: Array

    def _by_arm(self, weighing: Weighing, part: Partition) -> Array:
        flags = self.cells.flags(part)[:, self.clock.sample.rows(part).index]
        return np.asarray(flags * weighing.on(self.clock.sample, part))

    def _events(self, part: Partition) -> tuple[Array, Array]:
        """Who has the event, and who has it or the competing one."""
        events = self.outcome.values(part)
        return events, events + self.outcome.competing_values(
            part
        ) if self.outcome.request.competing else events

    def hazards(self, draw: Draw) -> tuple[Array, Array, Array]:
        """By cell and event time: the risk (from 0 on), any event's hazard, and the weight at risk."""
        weighing, clock = draw.weighing, self.clock

        def sums(part: Partition) -> Array:
            weights = self._by_arm(weighing, part)
            return np.array([clock.at(part, weights * own) for own in (*self._events(part), 1)])

        events, ends, exits = draw.cohort.total(sums)
        at_risk = np.maximum(from_then_on(exits), 1e-300)
        hazard = np.minimum(ends / at_risk, 1)
        before = np.cumulative_prod(1 - hazard, axis=1, include_initial=True)[:, :-1]
        return np.minimum(so_far(before * events / at_risk), 1), hazard, at_risk

    def solve(self, draw: Draw) -> Solved:
        (curve, hazard, at_risk), weighing = self.hazards(draw), draw.weighing
        risks, n_times = curve[:, self.reached], len(self.reached)
        before = np.cumulative_prod(1 - hazard, axis=1, include_initial=True)[:, :-1]
        survivors = np.where(hazard < 1 - 1e-12, at_risk * (1 - hazard), np.inf)
        # A residual has a part that stays as it is, and a part that is multiplied by the risk.
        noise, steady = (
            so_far(hazard / survivors),
            so_far(np.diff(curve) / at_risk + curve[:, 1:] * hazard / survivors),
        )

        def scores(part: Partition) -> Iterator[RowScores]:
            rows, (events, ends) = self.clock.sample.rows(part), self._events(part)
            for i, w in enumerate(self._by_arm(weighing, part)):
                risk, asked = risks[i, :, None], self.reached[:, None]
                for _, piece in pieces(rows):
                    reached, counts = self.clock.reached(part)[piece], w[piece] > 0
                    jumps = np.where(counts, ends[piece] / survivors[i, reached - 1], 0)
                    own = np.where(
                        counts, events[piece] * before[i, reached - 1] / at_risk[i, reached - 1], 0
                    )
                    own += curve[i, reached] * jumps - steady[i, reached]
                    # Until a person leaves, their residual is that of everyone at risk.
                    residual = np.where(
                        reached <= asked,
                        own - risk * (jumps - noise[i, reached]),
                        risk * noise[i, asked] - steady[i, asked],
                    )
                    residual *= w[piece]
                    yield RowScores(
                        0,
                        rows.positions(piece),
                        rows.people(piece),
                        i * n_times + np.arange(n_times),
                        residual,
                    )

        # A person's share of each risk set counts by how much that set adds to the variance.
        held = so_far(hazard / survivors / at_risk)

        def shares(part: Partition) -> Array:
            rows, found = self.clock.sample.rows(part), np.zeros((self.cells.size, n_times, part.n_people))
            for i, w in enumerate(self._by_arm(weighing, part)):
                weights, until = np.zeros((2, part.n_people))
                weights[rows.person], until[rows.person] = w, held[i, self.clock.reached(part)]
                for row, stop in zip(found[i], self.reached, strict=True):
                    np.multiply(
                        np.minimum(until, held[i, stop]) / max(noise[i, stop], 1e-300), weights, out=row
                    )
            return found.reshape(risks.size, -1)

        return Solved(risks.ravel(), lambda: Linear(Equations(scores, risks.size, weighing, Shares(shares))))
