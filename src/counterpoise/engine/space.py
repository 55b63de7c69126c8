"""The working parameters that Newton's method moves, and how reported coefficients follow from them.

A predictor whose slope is free at every time gets one *local* parameter for each time. Any other gets
*shared* parameters on an orthonormal basis over time. Local parameters of different times never meet in
the information matrix, which is what makes a pass and a solve linear in the number of times.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from counterpoise.errors import FormulaError
from counterpoise.formula.design import Design, Product
from counterpoise.formula.matrix import Matrix
from counterpoise.result import Array

_MAX_SHARED = 5_000
_MAX_INFORMATION = 2e8


class Shape(NamedTuple):
    """How one predictor's slope may vary over the times that have rows."""

    columns: Array  # the independent time parts
    kept: Array  # which of the predictor's coefficients those are
    basis: Array  # orthonormal, with the same span
    to_coefficients: Array  # from slopes by time

    @property
    def is_free(self) -> bool:
        return bool(self.basis.shape[0] == self.basis.shape[1])

    def spans(self, other: Shape) -> bool:
        """Whether every slope that `other` allows is allowed here."""
        if self is other or self.is_free:
            return True
        return bool(np.abs(other.basis - self.basis @ (self.basis.T @ other.basis)).max(initial=0) < 1e-9)


def _shape(columns: Array) -> Shape:
    kept = np.flatnonzero(columns.any(axis=0))
    while True:
        basis, triangle = np.linalg.qr(columns[:, kept])
        lengths = np.linalg.norm(columns[:, kept[: len(triangle)]], axis=0)
        dependent = np.flatnonzero(np.abs(np.diag(triangle)) < 1e-12 * lengths)
        if not len(dependent):
            break
        kept = np.delete(kept, dependent[0])
    kept = kept[: len(triangle)]
    if len(kept) == len(columns):
        return Shape(columns[:, kept], kept, np.eye(len(kept)), np.linalg.inv(columns[:, kept]))
    return Shape(columns[:, kept], kept, basis, np.linalg.solve(triangle, basis.T))


def shapes_of(design: Design) -> tuple[list[Shape], list[Array]]:
    """Each predictor's shape over time, and the positions of the coefficients that it keeps."""
    members = defaultdict(list)
    for position, coefficient in enumerate(design.coefficients):
        members[coefficient.predictor].append(position)
    known: dict[tuple[Product, ...], Shape] = {}
    shapes, positions = [], []
    for predictor in range(len(design.predictors)):
        parts = tuple(design.coefficients[j].time_part for j in members[predictor])
        if parts not in known:
            known[parts] = _shape(design.time_columns(parts)[design.active])
        shapes.append(known[parts])
        positions.append(np.array(members[predictor], dtype=int)[shapes[-1].kept])
    return shapes, positions


class Space:
    """Working parameters: the local ones, time by time, and then the shared ones."""

    def __init__(self, design: Design, k: int = 1) -> None:
        self.k, self.q, self.active = k, len(design.predictors), design.active
        self.n_times, self.n_coefficients = int(design.active.sum()), k * len(design.coefficients)
        self.slot = np.cumsum(design.active) - 1
        shapes, positions = shapes_of(design)
        self.shapes = shapes * k
        self.positions = [p + level * len(design.coefficients) for level in range(k) for p in positions]
        self.local = np.flatnonzero([shape.is_free for shape in self.shapes])
        widths = [0 if shape.is_free else shape.basis.shape[1] for shape in self.shapes]
        self.owner = np.repeat(np.arange(k * self.q), widths)
        self.basis = np.hstack(
            [shape.basis[:, :width] for shape, width in zip(self.shapes, widths, strict=True)]
        )
        self.n_local = self.n_times * len(self.local)
        self.size = self.n_local + len(self.owner)
        if (
            len(self.owner) > _MAX_SHARED
            or self.n_local * (len(self.local) + len(self.owner)) > _MAX_INFORMATION
        ):
            raise FormulaError(
                f"The model has {self.size:,} parameters, too many to fit together. Use fewer "
                "interactions, or a trend or spline over time in place of a slope for each time."
            )

    def expand(self, parameters: Array) -> Array:
        """Slopes (time, ..., k, predictor) from parameters (..., size)."""
        stack = parameters.shape[:-1]
        slopes = np.zeros((*stack, self.n_times, self.k * self.q))
        slopes[..., self.local] = parameters[..., : self.n_local].reshape(
            *stack, self.n_times, len(self.local)
        )
        if len(self.owner):
            owners, starts = self._runs
            slopes[..., owners] = np.add.reduceat(
                parameters[..., None, self.n_local :] * self.basis, starts, axis=-1
            )
        by_time = np.zeros((len(self.active), *stack, self.k * self.q))
        by_time[self.active] = np.moveaxis(slopes, -2, 0)
        return by_time.reshape(len(self.active), *stack, self.k, self.q)

    def reduce(self, sums: Array) -> Array:
        """The transpose of `expand`: gradients in the parameters from gradients in the slopes."""
        by_time = np.moveaxis(sums[self.active].reshape(self.n_times, *sums.shape[1:-2], -1), 0, -2)
        local = by_time[..., self.local].reshape(*by_time.shape[:-2], self.n_local)
        return np.concatenate([local, (by_time[..., self.owner] * self.basis).sum(axis=-2)], axis=-1)

    def at_time(self, time: int, sums: Array) -> tuple[Array, Array]:
        """For gradients (k × predictor, ...) at one time: which parameters they touch, and by how much."""
        slot, n = self.slot[time], len(self.local)
        touched = np.concatenate([np.arange(slot * n, (slot + 1) * n), np.arange(self.n_local, self.size)])
        return touched, np.concatenate([sums[self.local], (sums[self.owner].T * self.basis[slot]).T])

    def contrasts(self, matrix: Matrix) -> Any:
        """The sparse matrix that gives the rows' linear predictors from the parameters, when k = 1."""
        pieces = []
        for block in matrix.blocks:
            touched, values = self.at_time(block.time, block.full())
            rows, columns = np.nonzero(values.T)
            pieces.append((values[columns, rows], rows + block.rows.start, touched[columns]))
        values, rows, columns = map(np.concatenate, zip(*pieces, strict=True))
        return sparse.csr_array((values, (rows, columns)), shape=(len(matrix.rows), self.size))

    def of_predictor(self, predictor: int) -> Array:
        """The positions of one predictor's parameters."""
        if self.shapes[predictor].is_free:
            return np.arange(int(np.searchsorted(self.local, predictor)), self.n_local, len(self.local))
        return self.n_local + np.arange(*np.searchsorted(self.owner, [predictor, predictor + 1]))

    @cached_property
    def _runs(self) -> tuple[Array, Array]:
        return np.unique(self.owner, return_index=True)

    def to_coefficients(
        self, mixing: Array | None, shifts: Mapping[int, Array], target: Space | None = None
    ) -> Any:
        """The sparse matrix that gives coefficients from parameters.

        `mixing[j, i]` is how much of the target's predictor j this space's predictor i holds. `shifts` are
        what was taken from some predictors at each time, and so is owed to the intercepts.
        """
        target = target or self
        pairs = (
            zip(range(self.q), range(self.q), strict=True)
            if mixing is None
            else zip(*np.nonzero(mixing), strict=True)
        )
        blocks: dict[tuple[int, int], tuple[Array, Array, Array]] = {}
        entries = []
        for j, i in pairs:
            into, out_of = target.shapes[j], self.shapes[i]
            if (key := (id(into), id(out_of))) not in blocks:
                block = into.to_coefficients if out_of.is_free else into.to_coefficients @ out_of.basis
                rows, columns = np.nonzero(
                    np.abs(block) > 1e-14 * np.abs(into.to_coefficients).max(axis=1)[:, None]
                )
                blocks[key] = rows, columns, block[rows, columns]
            rows, columns, values = blocks[key]
            for shift in range(0, self.k * self.q, self.q):
                scaled = values if mixing is None else values * mixing[j, i]
                entries.append(
                    (scaled, target.positions[j + shift][rows], self.of_predictor(i + shift)[columns])
                )
        for i, taken in shifts.items():
            owed = -(target.shapes[0].to_coefficients * taken[self.active]) @ self.shapes[i].basis
            rows, columns = np.nonzero(owed)
            entries += [
                (owed[rows, columns], target.positions[shift][rows], self.of_predictor(i + shift)[columns])
                for shift in range(0, self.k * self.q, self.q)
            ]
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        return sparse.csr_array((values, (rows, columns)), shape=(target.n_coefficients, self.size))
