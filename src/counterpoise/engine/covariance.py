"""Covariances of working parameters, and sums of squares over independent units."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.information import Inverse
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


def outer_sum(
    cohort: Cohort, scores: Callable[[Partition], Array], clusters: Callable[[Partition], Array] | None = None
) -> Array:
    """The sum of u u' over people or their clusters. `scores` has a column for each person."""
    if clusters is None:
        return cohort.total(lambda part: (u := scores(part)) @ u.T)
    keys, sums = np.empty(0, dtype=np.uint64), None
    for own_keys, own_sums in cohort.map(lambda part: _sum_by(clusters(part), scores(part))):
        keys, sums = _sum_by(
            np.append(keys, own_keys), own_sums if sums is None else np.hstack([sums, own_sums])
        )
    assert sums is not None
    return sums @ sums.T


def _sum_by(keys: Array, values: Array) -> tuple[Array, Array]:
    distinct, position = np.unique(keys, return_inverse=True)
    return distinct, np.array([np.bincount(position, row, len(distinct)) for row in values])
