"""Average a fitted model's predictions under strategies over the target population."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import add
from counterpoise.data.partition import Partition
from counterpoise.estimators.regression import Regression
from counterpoise.formula.matrix import Matrix
from counterpoise.inference.estimator import Draw, Linear, Solved
from counterpoise.protocol.world import World
from counterpoise.result import Array
from counterpoise.weighting.recipes import Weighing
from counterpoise.weighting.scheme import Target

_VALUES_AT_ONCE = 500_000


class Prediction(NamedTuple):
    """Quantities (rows) for some people (columns), and the weighted sum of their gradients."""

    values: Array
    gradient: Array | None


Predict = Callable[
    [Partition, Array, Array | None], Prediction
]  # for these people; a gradient if given counts


@dataclass(frozen=True, eq=False)
class Standardised:
    """The population's mean predictions. Their influence allows for the fit, and for the sample of people."""

    regression: Regression
    world: World
    target: Target
    courses: Sequence[Array]
    times: Array  # positions among the study's times

    def predictor(self, draw: Draw) -> Predict:
        """Each person's mean outcome under each course, at the one time."""
        solution, (when,) = self.regression.fit(draw), self.times
        family, space = solution.problem.family, solution.problem.space

        def predict(part: Partition, people: Array, counts: Array | None) -> Prediction:
            values, sums = [], np.zeros((len(part.times), len(self.courses), 1, space.q))
            for i, matrix in enumerate(self.under_courses(part, people)):
                values.append(family.mean(eta := solution.eta_on(matrix)))
                for block in matrix.blocks if counts is not None else ():
                    sums[when, i, 0] += block.project((counts * family.slope(eta))[block.rows])
            return Prediction(np.array(values), None if counts is None else space.reduce(sums))

        return predict

    def through_fit(self, draw: Draw, gradient: Array) -> Linear:
        """How the means move with the model's equations."""
        return Linear(self.regression.equations(draw), self.regression.fit(draw).inverse.solve(gradient))

    def is_determined(self, draw: Draw, gradient: Array) -> Array:
        """Which of the means the data determine."""
        return self.regression.fit(draw).aliasing.estimable(gradient)

    def under_courses(self, part: Partition, people: Array) -> Iterator[Matrix]:
        """The model's predictors, had these people followed each course."""
        return (
            self.world.rows(self.regression.problem.design, part, people, own, self.times)
            for own in self.courses
        )

    def _chunks(self, weighing: Weighing, part: Partition) -> Iterator[tuple[Array, Array]]:
        """The people in the target population and how much each counts, a few at a time."""
        counts = part.sum_by_person(part.rows, self.target.counts(weighing, part))
        people = np.flatnonzero(counts)
        if not self.world.has_covariates and len(people):  # everyone is alike
            yield people[:1], counts.sum(keepdims=True)
            return
        for start in range(
            0, len(people), chunk := max(1, _VALUES_AT_ONCE // max(len(part.times), len(self.times)))
        ):
            yield people[start : start + chunk], counts[people[start : start + chunk]]

    def solve(self, draw: Draw) -> Solved:
        predict, graded = self.predictor(draw), draw.original is None
        moves = self.target.moves and self.world.has_covariates
        weighing = draw.weighing if moves else draw.counts

        def sums(part: Partition) -> tuple[float, Array, Array | None] | None:
            total = None
            for people, counts in self._chunks(weighing, part):
                values, gradient = predict(part, people, counts if graded else None)
                total = add(total, (counts.sum(), values @ counts, gradient))
            return total

        found = draw.cohort.total(sums)
        assert found is not None
        size, means = found[0], found[1] / found[0]
        gradient = np.empty(0) if found[2] is None else found[2] / size

        def through_covariates(part: Partition) -> Array:
            direct = np.zeros((len(means), part.n_people))
            for people, counts in self._chunks(weighing, part):
                run = slice(people[0], people[-1] + 1) if people[-1] - people[0] < len(people) else people
                values = predict(part, people, None).values
                values -= means[:, None]
                values *= counts / size
                direct[:, run] = values
            return direct

        def linearise() -> Linear:
            linear = self.through_fit(draw, gradient)
            return (
                linear._replace(direct=through_covariates, moving_target=moves)
                if self.world.has_covariates
                else linear
            )

        return Solved(
            np.where(self.is_determined(draw, gradient), means, np.nan) if graded else means, linearise
        )
