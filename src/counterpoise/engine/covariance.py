"""Covariances of working parameters, and sums of squares over independent units."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.information import Inverse
from counterpoise.engine.space import Space
from counterpoise.errors import OptionError
from counterpoise.result import Array

MAX_SANDWICH = 6_000


class ModelBased(NamedTuple):
    """The inverse information, times a dispersion."""

    inverse: Inverse
    dispersion: float

    def std_errors(self, contrasts: Any) -> Array:
        """The standard error of each row's contrast."""
        return np.sqrt(self.dispersion * self.inverse.variances(sparse.csr_array(contrasts)))


class Covariance(NamedTuple):
    """A covariance matrix held whole."""

    matrix: Array

    def std_errors(self, contrasts: Any) -> Array:
        """The standard error of each row's contrast."""
        rows = sparse.csr_array(contrasts)
        variances: Array = rows.multiply(rows @ self.matrix).sum(axis=1)
        return np.sqrt(np.maximum(variances, 0))


def sandwich(inverse: Inverse, meat: Array) -> Covariance:
    """H⁻ meat H⁻."""
    return Covariance(inverse.solve(inverse.solve(meat).T))


def check_sandwich(size: int) -> None:
    """Refuse a sandwich whose matrices would not fit in memory."""
    if size > MAX_SANDWICH:
        raise OptionError(
            f"A sandwich variance takes up to {MAX_SANDWICH:,} parameters, and this model has {size:,}. "
            "Use fewer."
        )


def outer_sum(cohort: Cohort, scores: Callable[[Partition], Array]) -> Array:
    """The sum of u u' over people. `scores` has a column for each person."""
    return cohort.total(lambda part: (u := scores(part)) @ u.T)


def slope_covariances(space: Space, inverse: Inverse) -> dict[int, Array]:
    """At each time that has rows, the inverse information of the slopes."""
    times, width = np.flatnonzero(space.active).tolist(), space.k * space.q
    slopes = np.zeros((len(times), width, space.size))
    for own, time in zip(slopes, times, strict=True):
        touched, values = space.at_time(time, np.eye(width))
        own[:, touched] = values.T
    whitened = inverse.whiten(slopes.reshape(-1, space.size)).reshape(slopes.shape)
    return dict(zip(times, whitened @ whitened.transpose(0, 2, 1), strict=True))
