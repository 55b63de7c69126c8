"""Fit a generalised linear model to predictors that are already in memory."""

from __future__ import annotations

import numpy as np

from counterpoise.engine.families import Family
from counterpoise.engine.information import Information
from counterpoise.engine.newton import Optimum, maximise
from counterpoise.engine.problem import Sums
from counterpoise.result import Array


def solve_dense(
    family: Family,
    x: Array,
    y: Array,
    weights: Array,
    start: Array,
    offset: Array | float = 0,
    *,
    ridge: float = 0,
) -> Optimum:
    """Fit the rows of x as closely as a prediction needs. `ridge` is the precision of a normal prior."""
    levels, weighted = range(family.k), x * weights

    def objective(parameters: Array, _: bool) -> Sums:
        value, residual, curvature = family.terms(parameters.reshape(family.k, -1) @ x + offset, y)
        information = np.vstack(
            [np.hstack([(weighted * curvature[a, b]) @ x.T for b in levels]) for a in levels]
        )
        return Sums(
            float(value @ weights - ridge * parameters @ parameters / 2),
            (residual @ weighted.T).ravel() - ridge * parameters,
            Information.of(information + ridge * np.eye(len(parameters))),
        )

    return maximise(objective, start, quadratic=family.is_quadratic, tolerance=1e-7)
