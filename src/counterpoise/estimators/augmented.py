"""Augmented inverse probability weighting, which is right if either model is."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.engine.problem import Problem
from counterpoise.engine.solution import Solution
from counterpoise.engine.solve import solve
from counterpoise.errors import DesignError
from counterpoise.estimators.means import ArmCells
from counterpoise.formula.evaluate import Scope
from counterpoise.formula.matrix import Matrix
from counterpoise.inference.estimator import Draw, Equations, Linear, Solved, on_rows
from counterpoise.inference.leverage import Reach, reach_of
from counterpoise.result import Array
from counterpoise.weighting.recipes import Weighing
from counterpoise.weighting.scheme import Target


@dataclass(frozen=True, eq=False)
class Augmented:
    """The outcome model's mean in the target population, plus its weighted residuals."""

    problem: Problem  # the outcome model, without weights
    cells: ArmCells
    target: Target

    def _fit(self, draw: Draw) -> Solution:
        near = draw.original.remember(self, partial(self._fit, draw.original)) if draw.original else None
        counts, sample = draw.counts, self.problem.design.sample
        problem = replace(
            near.problem if near else self.problem,
            weights=lambda part: counts.base(part)[sample.rows(part).index],
        )
        return solve(draw.cohort, problem, near)

    def solve(self, draw: Draw) -> Solved:
        solution = self._fit(draw) if draw.original else draw.remember(self, partial(self._fit, draw))
        halves = _Halves(solution, draw.weighing.unstabilised, self.cells, self.target)
        totals, sizes = draw.cohort.total(halves.sums)
        with np.errstate(invalid="ignore"):
            means = totals / sizes
        if draw.original is None and draw.cohort.total(halves.undetermined):
            raise DesignError(
                "The outcome model cannot predict for everyone in the target under each arm: an arm lacks "
                "some level. Use fewer covariates in adjust=."
            )

        def linearise() -> Linear:
            directions, scale = (
                solution.inverse.solve(draw.cohort.total(halves.gradient)),
                1 / np.maximum(sizes, 1e-300),
            )

            def direct(part: Partition) -> Array:
                spread = halves.members(part) * (halves.predictions(part) - np.nan_to_num(means)[:, None])
                return np.asarray((spread + directions @ solution.person_scores(part)) * scale[:, None])

            scores = partial(on_rows, solution.problem.design.sample, halves.residuals)
            # It is the outcome model that fits the residuals, and it is not weighted.
            in_model = draw.cohort.total(lambda part: halves.cells.flags(part) @ halves.counts(part))
            shares, reach = self.cells.shares(halves.counts, in_model), reach_of(draw.cohort, solution)
            gains = partial(halves.gains, reach) if reach else None
            return Linear(
                Equations(scores, len(means), halves.weighing, shares, gains), np.diag(scale), direct
            )

        return Solved(means, linearise)


@dataclass(frozen=True, eq=False)
class _Halves:
    """The two halves of the estimate, for each cell."""

    solution: Solution
    weighing: Weighing
    cells: ArmCells
    target: Target

    def _under(self, arm: int, part: Partition) -> Matrix:
        """The outcome model's predictors, on the rows that need them, if everyone had this arm."""
        design, response = self.solution.problem.design, self.cells.ledger.decisions[0].response
        needed = self.members(part).any(axis=0) | design.sample.uses(part)
        scope = Scope(part, design.sample.context, response.set_to(np.full(len(part), float(arm))))
        return design.build(scope, part.rows.where(needed))

    def members(self, part: Partition) -> Array:
        """By cell, each row's weight in the target."""

        def compute() -> Array:
            groups = self.cells.groups(part) == np.arange(self.cells.size)[:, None] // self.cells.n_arms
            return np.asarray(groups * self.target.counts(self.weighing, part))

        return part.remember(self, "members", compute)

    def predictions(self, part: Partition) -> Array:
        """By cell, each row's predicted outcome."""

        def predict(arm: int) -> Array:
            matrix = self._under(arm, part)
            return part.spread(matrix.rows, self.solution.problem.family.mean(self.solution.eta_on(matrix)))

        by_arm = part.remember(
            self, "predictions", lambda: [predict(arm) for arm in range(self.cells.n_arms)]
        )
        return np.tile(by_arm, (self.cells.n_groups, 1))

    def residuals(self, part: Partition) -> Array:
        """The weighted residuals, by cell."""
        problem = self.solution.problem
        y = part.spread(problem.design.sample.rows(part), problem.data(part)[0])
        return np.asarray(self.cells.flags(part) * self.weighing.values(part) * (y - self.predictions(part)))

    def counts(self, part: Partition) -> Array:
        """How much each row counts in the outcome model."""
        return np.where(self.solution.problem.design.sample.uses(part), self.weighing.base(part), 0)

    def gains(self, reach: Reach, part: Partition) -> Array:
        """How much larger each residual would be if the outcome model had not seen its row."""
        gain, _ = reach.gains(part, self.solution.derivatives(part)[1])
        return part.spread(self.solution.problem.design.sample.rows(part), gain, 1)

    def sums(self, part: Partition) -> tuple[Array, Array]:
        """The totals, and the targets' sizes."""
        members = self.members(part)
        return (members * self.predictions(part) + self.residuals(part)).sum(axis=1), members.sum(axis=1)

    def undetermined(self, part: Partition) -> int:
        """How many of the target's predictions the outcome model does not determine."""
        aliasing, members = self.solution.aliasing, self.members(part).sum(axis=0) > 0
        matrices = () if aliasing.kept.all() else (self._under(arm, part) for arm in range(self.cells.n_arms))
        return sum(
            int((~aliasing.estimable(block.full().T[members[matrix.rows.positions(block.rows)]])).sum())
            for matrix in matrices
            for block in matrix.blocks
        )

    def gradient(self, part: Partition) -> Array:
        """The totals' gradient in the outcome model."""
        solution, n_arms = self.solution, self.cells.n_arms
        excess = self.members(part) - self.cells.flags(part) * self.weighing.values(part)
        gradient = np.zeros((len(excess), solution.problem.space.size))
        for arm in range(n_arms):
            matrix = self._under(arm, part)
            slope, own = (
                solution.problem.family.slope(solution.eta_on(matrix)),
                excess[arm::n_arms, matrix.rows.index],
            )
            for block in matrix.blocks:
                gradient[arm::n_arms] += block.project(own[:, block.rows], slope[block.rows])
        return gradient
