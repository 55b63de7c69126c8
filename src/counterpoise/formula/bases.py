"""Polynomial and spline bases. Each returns a row for every column of the basis."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from counterpoise.result import Array


class Polynomial(NamedTuple):
    """Orthonormal polynomials, by their three-term recurrence."""

    centres: tuple[float, ...]
    norms: tuple[float, ...]  # squared, from degree 0

    def unscaled(self, x: Array) -> list[Array]:
        """The monic polynomials, from degree 0."""
        columns = [np.ones_like(x)]
        for k, centre in enumerate(self.centres):
            earlier = self.norms[k] / self.norms[k - 1] * columns[k - 1] if k else 0
            columns.append((x - centre) * columns[k] - earlier)
        return columns

    def __call__(self, x: Array) -> Array:
        return np.asarray(np.array(self.unscaled(x)[1:]) / np.sqrt(self.norms[1:])[:, None])

    @property
    def width(self) -> int:
        return len(self.centres)


class Powers(NamedTuple):
    """Raw powers."""

    width: int

    def __call__(self, x: Array) -> Array:
        return np.array([x**k for k in range(1, self.width + 1)])


class BSpline(NamedTuple):
    """B-splines without the first, which the intercept replaces. NaN outside the outer knots."""

    knots: Array  # the outer ones included
    degree: int

    def __call__(self, x: Array) -> Array:
        from scipy import interpolate

        padded = np.pad(self.knots, self.degree, mode="edge")
        spline = interpolate.BSpline(padded, np.eye(self.width + 1)[:, 1:], self.degree, extrapolate=False)
        return np.asarray(spline(x).T)

    @property
    def width(self) -> int:
        return len(self.knots) + self.degree - 2


class NaturalSpline(NamedTuple):
    """Natural cubic splines, each 1 at its own knot and 0 at the others, and linear beyond the ends."""

    knots: Array

    def __call__(self, x: Array) -> Array:
        from scipy import interpolate

        spline = interpolate.CubicSpline(self.knots, np.eye(self.width), bc_type="natural")
        inside = np.clip(x, self.knots[0], self.knots[-1])
        return np.asarray(spline(inside).T + spline(inside, 1).T * (x - inside))

    @property
    def width(self) -> int:
        return len(self.knots)
