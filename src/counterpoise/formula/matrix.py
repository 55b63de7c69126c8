"""The predictor columns of a partition, in blocks of rows that share a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from counterpoise.data.partition import Rows
from counterpoise.result import Array

BLOCK_ROWS = 8192
_SMALL_RESULT = 500
_BLOCK_CELLS = 450_000  # small enough for the processor's cache, large enough that threads seldom wait


class Block(NamedTuple):
    """Predictors by rows. Many-level categories are kept sparse (rows by predictors), after the rest."""

    time: int
    rows: slice
    dense: Array
    sparse: Any

    def combine(self, slopes: Array, scale: Array | None = None) -> Array:
        """`slopes @ X`, for one vector of slopes or a stack of them, with each row times its `scale`."""
        split = len(self.dense)
        if self.sparse is None and scale is not None and split < len(slopes):
            return np.asarray(slopes @ (self.dense * scale))
        combined: Array = slopes[..., :split] @ self.dense
        if self.sparse is not None:
            combined += (self.sparse @ slopes[..., split:].T).T
        return combined if scale is None else combined * scale

    def project(self, values: Array, scale: Array | None = None) -> Array:
        """`values @ X'`, for one vector of values or a stack of them, with each row times its `scale`."""
        if self.sparse is None and scale is not None and len(self.dense) < len(values):
            return np.asarray(values @ (self.dense * scale).T)
        values = values if scale is None else values * scale
        sums = _row_products(values, self.dense)
        return sums if self.sparse is None else np.concatenate([sums, values @ self.sparse], axis=-1)

    def gram(self, weights: Array) -> Array:
        """`X W X'`, for weights that are not negative."""
        root = np.sqrt(weights)
        scaled = self.dense * root
        square = np.dot(scaled, scaled.T)  # unlike @, this lets other threads run when the result is small
        if self.sparse is None:
            return np.asarray(square)
        thin = self.sparse.copy()
        thin.data *= np.repeat(root, np.diff(thin.indptr))
        cross = thin.T @ scaled.T
        return np.block([[square, cross.T], [cross, (thin.T @ thin).toarray()]])

    def full(self) -> Array:
        """Every predictor, dense."""
        return self.dense if self.sparse is None else np.vstack([self.dense, self.sparse.T.toarray()])

    def head(self, share: float) -> Block:
        """The first rows."""
        n = int(np.ceil(share * self.dense.shape[1]))
        rows = slice(self.rows.start, self.rows.start + n)
        return Block(self.time, rows, self.dense[:, :n], None if self.sparse is None else self.sparse[:n])


def _row_products(values: Array, dense: Array) -> Array:
    """`values @ dense.T`. NumPy blocks other threads for a small result, so it is made in pieces."""
    n = dense.shape[1]
    if n < BLOCK_ROWS or values.ndim != 2 or len(values) * len(dense) > _SMALL_RESULT:
        return np.asarray(values @ dense.T)
    pieces = _SMALL_RESULT // max(len(values) * len(dense), 1) + 1
    length = n // pieces
    left, right = (own[:, : pieces * length].reshape(len(own), pieces, length) for own in (values, dense))
    sums = (left.transpose(1, 0, 2) @ right.transpose(1, 2, 0)).sum(axis=0)
    return np.asarray(sums + values[:, pieces * length :] @ dense[:, pieces * length :].T)


class Matrix:
    """All blocks of a partition."""

    def __init__(self, rows: Rows, dense: Array, sparse: Any) -> None:
        self.rows, self.dense, self.sparse = rows, dense, sparse
        self.blocks = [
            Block(time, piece, dense[:, piece], None if sparse is None else sparse[piece])
            for time, piece in pieces(
                rows, int(np.clip(_BLOCK_CELLS // max(len(dense), 1), BLOCK_ROWS, 4 * BLOCK_ROWS))
            )
        ]

    def combine(self, slopes: Array) -> Array:
        """Linear predictors, from slopes by time (first axis) and predictor (last axis)."""
        combined = np.empty((*slopes.shape[1:-1], len(self.rows)))
        for block in self.blocks:
            combined[..., block.rows] = block.combine(slopes[block.time])
        return combined

    def full(self) -> Array:
        """Every predictor on every row, dense."""
        return Block(0, slice(None), self.dense, self.sparse).full()


def pieces(rows: Rows, size: int = BLOCK_ROWS) -> Iterator[tuple[int, slice]]:
    """Cut each time's rows into even pieces."""
    for time, span, _ in rows.steps:
        length = span.stop - span.start
        n = -(-length // size)
        for i in range(n):
            yield time, slice(span.start + length * i // n, span.start + length * (i + 1) // n)
