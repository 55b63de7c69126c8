"""Average a fitted model's predictions under strategies over the target population."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.effects.arms import weighted_rows
from counterpoise.effects.inference import Estimates
from counterpoise.effects.msm import Msm
from counterpoise.effects.stacked import Influence, stacked_influence
from counterpoise.effects.strategies import World, target_of
from counterpoise.engine.solution import Solution
from counterpoise.models.fitted import Resample
from counterpoise.result import Array
from counterpoise.weighting.factors import Tilted

_PEOPLE_TIMES_AT_ONCE = 500_000


class Prediction(NamedTuple):
    """Quantities (rows) for some people (columns), and the weighted sum of their gradients."""

    values: Array
    gradient: Array | None


Predict = Callable[
    [Partition, Array, Array | None], Prediction
]  # for these people; a gradient if given their weights


def standardise(
    result: Msm,
    world: World,
    predictor: Callable[[Solution], Predict],
    influence: Influence | None = None,
    solve: Callable[[Array], Array] | None = None,
) -> Estimates:
    """The population means of the predictions, allowing for both the fit and the sample of people.

    `influence` and `solve` stand in for the model's own when the predictions have further parameters.
    """
    cohort, inference = result.weights.cohort, result.inference
    chunk = max(1, _PEOPLE_TIMES_AT_ONCE // len(cohort.times))

    # The ATO's and ATM's population is defined by the score, and so moves with the treatment model.
    weights = result.weights
    tilts = [
        own
        for own in weights.weighing.recipe.dependences()
        if isinstance(own.factor, Tilted) and weights.estimand in ("ATO", "ATM") and world.has_covariates
    ]

    def predictions(
        world: World, predict: Predict, part: Partition, resample: Resample | None, graded: bool
    ) -> list[tuple[Array, Array, Prediction]]:
        people, counts = world.people(part, resample)
        if not world.has_covariates and len(people):  # everyone is alike
            people, counts = people[:1], counts.sum(keepdims=True)
        spans = [slice(start, start + chunk) for start in range(0, len(people), chunk)]
        return [
            (people[s], counts[s], predict(part, people[s], counts[s] if graded else None)) for s in spans
        ]

    def means(solution: Solution, resample: Resample | None, graded: bool) -> tuple[float, Array, Array]:
        predict, seen = predictor(solution), world
        if resample and tilts:
            again = replace(weights, weighing=weights.weighing.refit(cohort, resample))
            seen = replace(world, target=target_of(again))

        def sums(part: Partition) -> list[tuple[float, Array, Array | None]]:
            return [
                (n.sum(), own.values @ n, own.gradient)
                for _, n, own in predictions(seen, predict, part, resample, graded)
            ]

        sizes, totals, gradients = zip(*cohort.total(sums), strict=True)
        size = sum(sizes)
        return (
            size,
            np.sum(totals, axis=0) / size,
            np.sum(gradients, axis=0) / size if graded else np.empty(0),
        )

    solution = result.solution
    size, values, gradient = means(solution, None, True)
    known = np.where(
        solution.aliasing.estimable(gradient[:, : solution.problem.space.size]) if solve is None else True,
        values,
        np.nan,
    )
    if inference.kind == "bootstrap":
        return Estimates(
            known, draws=np.array([means(own, resample, False)[1] for resample, own in result.replicates])
        )
    if not world.has_covariates and solve is None:
        return Estimates(known, gradient @ result.covariance @ gradient.T)
    through_fit, directions = influence or result.influence, (solve or solution.inverse.solve)(gradient)
    predict = predictor(solution)
    assert through_fit is not None

    def through_covariates(part: Partition) -> Array:
        direct = np.zeros((len(values), part.n_people))
        for people, counts, own in (
            predictions(world, predict, part, None, False) if world.has_covariates else ()
        ):
            direct[:, people] = (own.values - values[:, None]) * counts / size
        return direct

    through_people: Callable[[Partition], Array] = through_covariates
    if tilts and world.decisions and inference.kind == "stacked":
        equation = partial(
            weighted_rows, world.decisions, lambda part: through_covariates(part)[:, part.rows.person]
        )
        through_people = stacked_influence(cohort, tilts, equation, len(values)).of
    return Estimates(known, inference.covariance(through_fit.through(directions, through_people)))
