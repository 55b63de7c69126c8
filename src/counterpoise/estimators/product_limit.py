"""The weighted Kaplan-Meier estimator, on durations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.engine.solution import RowScores
from counterpoise.estimators.durations import Clock, from_then_on, so_far
from counterpoise.formula.matrix import pieces
from counterpoise.inference.estimator import Draw, Equations, Linear, Solved
from counterpoise.inference.leverage import Shares
from counterpoise.protocol.ledger import Ledger
from counterpoise.protocol.outcomes import Outcome
from counterpoise.result import Array
from counterpoise.weighting.recipes import Weighing


@dataclass(frozen=True, eq=False)
class ProductLimit:
    """For each of some arms, the risk after some numbers of event times."""

    outcome: Outcome
    clock: Clock
    ledger: Ledger
    arms: Sequence[int]
    reached: Array

    def _by_arm(self, weighing: Weighing, part: Partition) -> Array:
        flags = self.ledger.arms(part)[self.clock.sample.rows(part).index] == np.array(self.arms)[:, None]
        return np.asarray(flags * weighing.on(self.clock.sample, part))

    def hazards(self, draw: Draw) -> tuple[Array, Array]:
        """By arm and event time: the hazard, and the weight at risk."""
        weighing, clock = draw.weighing, self.clock

        def sums(part: Partition) -> tuple[Array, Array]:
            weights = self._by_arm(weighing, part)
            return clock.at(part, weights * self.outcome.values(part)), clock.at(part, weights)

        events, exits = draw.cohort.total(sums)
        at_risk = np.maximum(from_then_on(exits), 1e-300)
        return np.minimum(events / at_risk, 1), at_risk

    def solve(self, draw: Draw) -> Solved:
        (hazard, at_risk), weighing = self.hazards(draw), draw.weighing
        survival = np.cumulative_prod(1 - hazard, axis=1, include_initial=True)[:, self.reached]
        survivors = np.where(hazard < 1 - 1e-12, at_risk * (1 - hazard), np.inf)
        noise, n_times = so_far(hazard / survivors), len(self.reached)

        def scores(part: Partition) -> Iterator[RowScores]:
            rows, events = self.clock.sample.rows(part), self.outcome.values(part)
            for i, w in enumerate(self._by_arm(weighing, part)):
                for _, piece in pieces(rows):
                    reached = self.clock.reached(part)[piece]
                    jumps = np.where(w[piece] > 0, events[piece] / survivors[i, reached - 1], 0)
                    # Until a person leaves, their residual is that of everyone at risk.
                    left = reached <= self.reached[:, None]
                    residual = np.where(left, jumps - noise[i, reached], -noise[i, self.reached, None])
                    residual *= survival[i, :, None] * w[piece]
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
            rows, found = self.clock.sample.rows(part), np.zeros((len(self.arms), n_times, part.n_people))
            for i, w in enumerate(self._by_arm(weighing, part)):
                own = np.flatnonzero(w)
                until = np.minimum(held[i, self.clock.reached(part)[own]], held[i, self.reached, None])
                found[i][:, rows.person[own]] = (
                    until * w[own] / np.maximum(noise[i, self.reached, None], 1e-300)
                )
            return found.reshape(survival.size, -1)

        return Solved(
            1 - survival.ravel(), lambda: Linear(Equations(scores, survival.size, weighing, Shares(shares)))
        )
