"""Fit a generalised linear model to predictors that are already in memory."""

from __future__ import annotations

from counterpoise.engine.families import Family
from counterpoise.engine.information import Information
from counterpoise.engine.newton import maximise
from counterpoise.engine.problem import Sums
from counterpoise.result import Array


def solve_dense(
    family: Family, x: Array, y: Array, weights: Array, start: Array, offset: Array | float = 0
) -> Array:
    """The coefficients of the predictors (rows of x), to the precision that a prediction needs."""

    def objective(parameters: Array, _: bool) -> Sums:
        value, residual, curvature = family.terms((parameters @ x + offset)[None], y)
        weighted = x * weights
        return Sums(
            float(value @ weights), weighted @ residual[0], Information.of((weighted * curvature[0, 0]) @ x.T)
        )

    return maximise(objective, start, quadratic=family.is_quadratic, tolerance=1e-7).parameters
