"""The block-arrow information matrix, and its generalised inverse."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from counterpoise.result import Array

ALIASED_BELOW = 1e-11  # the share of a column's sum of squares that earlier columns leave unexplained


class Information(NamedTuple):
    """One block for each time's local parameters, their cross terms with the shared ones, and those."""

    local: Array
    cross: Array
    shared: Array

    @classmethod
    def zeros(cls, n_times: int, n_local: int, n_shared: int) -> Information:
        """An empty sum."""
        return cls(
            np.zeros((n_times, n_local, n_local)),
            np.zeros((n_times, n_local, n_shared)),
            np.zeros((n_shared,) * 2),
        )

    @classmethod
    def of(cls, matrix: Array) -> Information:
        """A plain matrix, with no local blocks."""
        return cls.zeros(1, 0, len(matrix))._replace(shared=matrix)

    @property
    def n_local(self) -> int:
        return int(self.local.shape[0] * self.local.shape[1])

    def diagonal(self) -> Array:
        """The diagonal."""
        return np.concatenate([np.diagonal(self.local, axis1=1, axis2=2).ravel(), np.diag(self.shared)])

    def multiply(self, vectors: Array) -> Array:
        """The product with each row of `vectors`."""
        local, shared = _split(self, vectors)
        cross = self.cross.reshape(self.n_local, len(self.shared))
        below = cross.T @ vectors[:, : self.n_local].T + self.shared @ shared
        return _join(self.local @ local + self.cross @ shared, below)

    def dense(self) -> Array:
        """The whole matrix."""
        return self.multiply(np.eye(self.n_local + len(self.shared)))


def _split(information: Information, vectors: Array) -> tuple[Array, Array]:
    n = information.n_local
    return vectors[:, :n].T.reshape(*information.local.shape[:2], len(vectors)), vectors[:, n:].T


def _join(local: Array, shared: Array) -> Array:
    return np.concatenate([local.reshape(local.shape[0] * local.shape[1], shared.shape[1]), shared]).T


def inverse_root(matrices: Array, diagonals: Array, least: float = ALIASED_BELOW) -> tuple[Array, Array]:
    """For a stack of matrices, R with R'R a generalised inverse; and which columns are not aliased."""
    n = matrices.shape[-1]
    if n == 0:
        return matrices, np.zeros(diagonals.shape, dtype=bool)
    filled = diagonals > 1e-290
    scale = np.where(filled, 1 / np.sqrt(np.where(filled, diagonals, 1)), 0)
    unit = matrices * scale[:, :, None] * scale[:, None, :] + np.eye(n) * ~filled[:, None]
    lower, kept = None, filled.copy()
    with suppress(np.linalg.LinAlgError):
        lower = np.linalg.cholesky(unit)
    if lower is None or np.diagonal(lower, axis1=1, axis2=2).min() ** 2 <= least:
        lower = np.zeros_like(unit)
        for j in range(n):  # Cholesky's method, skipping each column that the earlier ones explain
            rest = unit[:, j:, j] - (lower[:, j:, :j] @ lower[:, j, :j, None])[..., 0]
            kept[:, j] &= rest[:, 0] > least
            lower[:, j:, j] = rest * kept[:, j, None] / np.sqrt(np.maximum(rest[:, :1], least))
        lower = lower * kept[:, :, None] + np.eye(n) * ~kept[:, None]
    return _triangular_inverse(lower) * (scale * kept)[:, None, :], kept


def _triangular_inverse(lower: Array) -> Array:
    half = lower.shape[-1] // 2
    if half < 32:
        return np.linalg.inv(lower)
    inverse = np.zeros_like(lower)  # by halves, which costs a sixth of a general inverse
    inverse[:, :half, :half] = _triangular_inverse(lower[:, :half, :half])
    inverse[:, half:, half:] = _triangular_inverse(lower[:, half:, half:])
    inverse[:, half:, :half] = -inverse[:, half:, half:] @ lower[:, half:, :half] @ inverse[:, :half, :half]
    return inverse


class Inverse:
    """A generalised inverse of the information, by the Schur complement of its local blocks."""

    def __init__(self, information: Information) -> None:
        self.information = information
        local, cross, shared = information
        self._local, kept_local = inverse_root(local, np.diagonal(local, axis1=1, axis2=2))
        self._cross = (self._local @ cross).reshape(information.n_local, len(shared))
        roots, kept_shared = inverse_root((shared - self._cross.T @ self._cross)[None], np.diag(shared)[None])
        self._shared = roots[0]
        self.kept = np.concatenate([kept_local.ravel(), kept_shared[0]])
        self.rank = int(self.kept.sum())

    def whiten(self, vectors: Array) -> Array:
        """Rows u such that u u' is the rows' covariance."""
        local, shared = _split(self.information, vectors)
        local = self._local @ local
        return _join(
            local, self._shared @ (shared - self._cross.T @ local.reshape(len(self._cross), len(vectors)))
        )

    def solve(self, vectors: Array) -> Array:
        """The inverse times a vector, or times each row of a matrix."""
        local, shared = _split(self.information, self.whiten(np.atleast_2d(vectors)))
        shared = self._shared.T @ shared
        local = self._local.transpose(0, 2, 1) @ (local - (self._cross @ shared).reshape(local.shape))
        return _join(local, shared).reshape(vectors.shape)

    def variances(self, contrasts: Any) -> Array:
        """The diagonal of C H⁻ C', for sparse contrasts C, without forming any square matrix."""
        if contrasts.shape[0] * contrasts.shape[1] < 1_000_000 or not len(self._cross):
            return np.asarray((self.whiten(contrasts.toarray()) ** 2).sum(axis=1))
        n, steps = len(self._cross), np.arange(len(self._local) + 1)
        roots = sparse.bsr_array((self._local.transpose(0, 2, 1), steps[:-1], steps), shape=(n, n))
        local = contrasts[:, :n] @ roots.tocsr()
        shared = (contrasts[:, n:].toarray() - local @ self._cross) @ self._shared.T
        return np.asarray(local.power(2).sum(axis=1) + (shared**2).sum(axis=1))

    def log_determinant(self) -> float:
        """The log determinant of the information, over the columns that are not aliased."""
        roots = Information(self._local, self._cross, self._shared).diagonal()
        return float(-2 * np.log(np.abs(roots[self.kept])).sum())

    @cached_property
    def null(self) -> Array:
        """Rows that span the directions about which the data say nothing."""
        dropped = np.flatnonzero(~self.kept)
        null = np.zeros((len(dropped), len(self.kept)))
        null[np.arange(len(dropped)), dropped] = 1
        if len(dropped):
            explained = self.solve(self.information.multiply(null))
            lengths = np.sqrt(self.information.diagonal())
            null -= explained * (np.abs(explained) * lengths > 1e-7 * lengths[dropped, None])
        return null

    def estimable(self, contrasts: Any) -> Array:
        """Which contrasts (rows) the data determine."""
        if self.kept.all():
            return np.ones(contrasts.shape[0], dtype=bool)
        return np.asarray(~exact_product(contrasts, self.null.T).any(axis=1))


def exact_product(left: Any, right: Array) -> Array:
    """A matrix product in which terms that cancel give exactly zero."""
    product = left @ right
    return np.asarray(product * (np.abs(product) > 1e-6 * (abs(left) @ np.abs(right))))
