"""Model-free risks on long data, from the weighted hazard in each cell at each time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from counterpoise.data.partition import Partition
from counterpoise.engine.solution import RowScores
from counterpoise.estimators.means import ArmCells
from counterpoise.inference.estimator import Draw, Equations, Linear, Solved
from counterpoise.inference.leverage import RowShares
from counterpoise.protocol.outcomes import Outcome
from counterpoise.result import Array
from counterpoise.weighting.recipes import Weighing


@dataclass(frozen=True, eq=False)
class LifeTable:
    """For each cell, the risk of the event by each of a run of times, beside any competing event."""

    outcome: Outcome
    cells: ArmCells
    times: Array

    def _rows(self, weighing: Weighing, part: Partition) -> tuple[Array, Array, Array]:
        """On the outcome's rows: the cell, the weight, and whether each kind of event happens."""
        outcome = self.outcome
        events = [
            outcome.values(part),
            *([outcome.competing_values(part)] if outcome.request.competing else []),
        ]
        cells = self.cells.index(part)[outcome.sample.rows(part).index].astype(np.intp)
        return cells, weighing.on(outcome.sample, part), np.array(events)

    def solve(self, draw: Draw) -> Solved:
        weighing, sample, n_cells, n_times = (
            draw.weighing,
            self.outcome.sample,
            self.cells.size,
            len(draw.cohort.times),
        )

        def sums(part: Partition) -> Array:
            cells, weights, events = self._rows(weighing, part)
            slots = cells * n_times + sample.rows(part).time
            return np.array(
                [np.bincount(slots, own, n_cells * n_times) for own in (weights, *(weights * events))]
            )

        totals = draw.cohort.total(sums).reshape(-1, n_cells, n_times)[:, :, self.times]
        at_risk = np.maximum(totals[0], 1e-300)
        hazards = totals[1:] / at_risk
        passes = np.maximum(1 - hazards.sum(axis=0), 0)
        before = np.cumulative_prod(passes, axis=1, include_initial=True)[:, :-1]
        risks = np.cumsum(before * hazards[0], axis=1)
        known = np.cumsum((totals[0] == 0) & (before > 1e-12), axis=1) == 0
        equations = np.arange(hazards.size).reshape(hazards.shape)

        def scores(as_shares: bool, part: Partition) -> Iterator[RowScores]:
            rows, (cells, weights, events) = sample.rows(part), self._rows(weighing, part)
            for time, span, people in reversed(rows.steps):
                if not 0 <= (j := time - self.times[0]) < len(self.times):
                    continue
                own, present = cells[span], np.flatnonzero(np.bincount(cells[span]))
                shares = (own == present[:, None]) * (weights[span] / at_risk[own, j])
                residuals = (
                    np.ones_like(events[:, span]) if as_shares else events[:, span] - hazards[:, own, j]
                )
                values = (residuals[:, None] * shares).reshape(-1, len(own))
                yield RowScores(time, rows.positions(span), people, equations[:, present, j].ravel(), values)

        def linearise() -> Linear:
            # A higher hazard of either kind leaves fewer people to have the event later.
            later = (
                np.tril(risks[:, :, None] - risks[:, None, :])
                / np.where(passes > 1e-12, passes, np.inf)[:, None]
            )
            slopes = [np.tri(len(self.times)) * before[:, None] - later, -later][: len(hazards)]
            directions = sparse.hstack([sparse.block_diag(own) for own in slopes], format="csr")
            return Linear(
                Equations(partial(scores, False), hazards.size, weighing, RowShares(partial(scores, True))),
                directions,
            )

        return Solved(np.where(known, risks, np.nan).ravel(), linearise)
