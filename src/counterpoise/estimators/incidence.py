"""Standardised cumulative incidence, from one hazard model for the event and one for a competing event."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.engine.solution import Solution
from counterpoise.estimators.cox import CoxOnDurations
from counterpoise.estimators.durations import so_far
from counterpoise.estimators.regression import Regression
from counterpoise.estimators.risks import RisksByDuration
from counterpoise.estimators.standardised import Predict, Prediction, Standardised
from counterpoise.inference.estimator import Draw, Linear
from counterpoise.result import Array


def _incidence(hazard: Array, passes: Array) -> tuple[Array, Array]:
    """By step (rows): the chance of being free of both events before it, and the risk after it."""
    before = np.cumulative_prod(passes, axis=0, include_initial=True)[:-1]
    return before, np.cumsum(before * hazard, axis=0)


@dataclass(frozen=True, eq=False)
class IncidenceByVisit(Standardised):
    """On long data. The competing event's model is of those who did not have the event on that row."""

    competing: Regression

    def predictor(self, draw: Draw) -> Predict:
        fits, n = (self.regression.fit(draw), self.competing.fit(draw)), len(self.times)

        def predict(part: Partition, people: Array, counts: Array | None) -> Prediction:
            risks, gradients = [], []
            for course in self.courses:
                matrices = [
                    self.world.rows(own.problem.design, part, people, course, self.times) for own in fits
                ]
                etas = [own.eta_on(matrix) for own, matrix in zip(fits, matrices, strict=True)]
                hazards = [
                    np.clip(own.problem.family.mean(eta), 0, 1).reshape(n, -1)
                    for own, eta in zip(fits, etas, strict=True)
                ]
                before, risk = _incidence(hazards[0], (1 - hazards[0]) * (1 - hazards[1]))
                risks.append(risk)
                if counts is None:
                    continue
                reduced = []
                for own, matrix, eta, hazard in zip(fits, matrices, etas, hazards, strict=True):
                    slope, sums = (
                        own.problem.family.slope(eta),
                        np.zeros((len(part.times), n, 1, own.problem.space.q)),
                    )
                    for block in matrix.blocks:
                        who, j = matrix.rows.people(block.rows), block.time - self.times[0]
                        moves = (risk[j, who] - risk[j:, who]) / np.maximum(1 - hazard[j, who], 1e-12)
                        moves += before[j, who] if own is fits[0] else 0
                        sums[block.time, j:, 0] += block.project(
                            moves, counts[who] * slope[block.rows] * (hazard[j, who] < 1)
                        )
                    reduced.append(own.problem.space.reduce(sums))
                gradients.append(np.hstack(reduced))
            return Prediction(np.vstack(risks), np.vstack(gradients) if gradients else None)

        return predict

    def _split(self, draw: Draw, gradient: Array) -> list[tuple[Solution, Array]]:
        fits = self.regression.fit(draw), self.competing.fit(draw)
        return list(zip(fits, np.hsplit(gradient, [fits[0].problem.space.size]), strict=True))

    def is_determined(self, draw: Draw, gradient: Array) -> Array:
        return np.asarray(
            np.all([fit.aliasing.estimable(own) for fit, own in self._split(draw, gradient)], axis=0)
        )

    def through_fit(self, draw: Draw, gradient: Array) -> Linear:
        equations = self.regression.equations(draw).beside(self.competing.equations(draw))
        return Linear(
            equations, np.hstack([fit.inverse.solve(own) for fit, own in self._split(draw, gradient)])
        )


@dataclass(frozen=True, eq=False)
class IncidenceByDuration(RisksByDuration):
    """From two Cox models on one clock, which has the times of both events."""

    competing: CoxOnDurations

    def predictor(self, draw: Draw) -> Predict:
        models, stops = (self.regression, self.competing), self._stops
        fits, steps = (
            [own.fit(draw) for own in models],
            np.array([own.risk_sets(draw).hazard for own in models]),
        )
        totals = np.diff(so_far(steps)[:, stops], prepend=0)[:, :, None]
        squares = np.diff(so_far(steps.sum(axis=0) ** 2)[stops], prepend=0)[:, None]
        n_steps, shown = (
            np.maximum(totals.sum(axis=0) ** 2 / np.maximum(squares, 1e-300), 1),
            np.searchsorted(stops, self.times),
        )
        counted = np.arange(len(stops)) <= shown[:, None]

        def predict(part: Partition, people: Array, counts: Array | None) -> Prediction:
            risks, gradients = [], []
            for course in self.courses:
                matrices = [
                    self.world.rows(own.problem.design, part, people, course, np.zeros(1)) for own in fits
                ]
                relative = np.array(
                    [
                        own.problem.family.mean(own.eta_on(matrix))
                        for own, matrix in zip(fits, matrices, strict=True)
                    ]
                )
                hazards = totals * relative[:, None]
                both = np.maximum(hazards.sum(axis=0), 1e-300)
                each = np.maximum(1 - both / n_steps, 1e-300)
                passes, share = each**n_steps, hazards[0] / both
                before, risk = _incidence((1 - passes) * share, passes)
                risks.append(risk[shown])
                if counts is None:
                    continue
                decay = np.where(each > 1e-300, 1 / each, 0)  # minus the slope of the log of `passes`
                common, ends = (before * passes * share + risk) * decay, before * (1 - passes) / both
                pieces = []
                for cause, matrix in enumerate(matrices):
                    steady, scale = common + ends * ((cause == 0) - share), relative[cause] * counts
                    in_steps = counted * (steady @ scale - (risk[shown] * scale) @ decay.T)
                    moves = np.cumsum(steady * totals[cause], axis=0) - risk * np.cumsum(
                        decay * totals[cause], axis=0
                    )
                    pieces += [(moves[shown] * scale) @ matrix.full().T, -np.diff(in_steps, axis=1, append=0)]
                gradients.append(np.hstack(pieces))
            return Prediction(np.vstack(risks), np.vstack(gradients) if gradients else None)

        return predict

    def through_fit(self, draw: Draw, gradient: Array) -> Linear:
        split = self.regression.fit(draw).problem.space.size + len(self._stops)
        first = super().through_fit(draw, gradient[:, :split])
        second = RisksByDuration.through_fit(
            replace(self, regression=self.competing), draw, gradient[:, split:]
        )
        assert first.directions is not None and second.directions is not None
        return Linear(
            first.equations.beside(second.equations), np.hstack([first.directions, second.directions])
        )
