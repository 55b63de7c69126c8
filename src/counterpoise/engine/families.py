"""What each row adds to an objective, and its derivatives in the row's linear predictors.

A linear predictor `eta` has a row for each of the family's k predictors (one, except for multinomial).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, xlogy

from counterpoise.result import Array

LIMIT = 1e4  # a linear predictor that gives a probability of exactly 0 or 1
IMPOSSIBLE = -170.0  # the lowest log probability that is computed; it stands for a probability of 0


class Terms(NamedTuple):
    """Each row's objective, its gradient (k, rows), and its negative Hessian (k, k, rows)."""

    value: Array
    residual: Array
    curvature: Array


def one_predictor(value: Array, residual: Array, curvature: Array) -> Terms:
    """The terms of a family with k = 1."""
    return Terms(value, residual[None], curvature[None, None])


class Family:
    """A concave objective that is a sum over rows."""

    k = 1
    has_limits = False  # whether the maximum can lie at infinity
    is_quadratic = False

    def terms(self, eta: Array, y: Array) -> Terms:
        """The rows' terms."""
        raise NotImplementedError

    def summed_terms(self, eta: Array, y: Array) -> Terms:
        """The same, except that the values need only have the right sum."""
        return self.terms(eta, y)

    def start(self, mean: float) -> float:
        """An intercept to start from, given the mean response."""
        return 0.0

    def mean(self, eta: Array) -> Array:
        """The fitted values."""
        return np.asarray(eta[0])

    def slope(self, eta: Array) -> Array:
        """The derivative of the fitted values."""
        return np.ones(eta.shape[1])

    def push(self, moves: Array, earlier: Array | None, least: float) -> Array:
        """The offset that sends rows to the limit along a direction, unless they are there already."""
        offset = LIMIT * np.sign(moves) * (np.abs(moves) > least)
        return np.asarray(offset) if earlier is None else np.where(earlier == 0, offset, earlier)


class Gaussian(Family):
    """Least squares."""

    is_quadratic = True

    def terms(self, eta: Array, y: Array) -> Terms:
        residual = y - eta[0]
        return one_predictor(-0.5 * residual**2, residual, np.ones_like(y))

    def start(self, mean: float) -> float:
        return mean


class Logistic(Family):
    """A 0/1 response with the logit link."""

    has_limits = True

    def terms(self, eta: Array, y: Array) -> Terms:
        observed, residual, curvature = self._parts(eta, y)
        return one_predictor(np.log(observed), residual, curvature)

    def summed_terms(self, eta: Array, y: Array) -> Terms:
        observed, residual, curvature = self._parts(eta, y)
        whole = len(y) // 4 * 4  # one logarithm serves four rows
        products = np.append(observed[:whole].reshape(4, -1).prod(axis=0), observed[whole:])
        return one_predictor(np.log(products), residual, curvature)

    def _parts(self, eta: Array, y: Array) -> tuple[Array, Array, Array]:
        """The probability of what happened, the residual and the variance."""
        sign = 1 - 2 * y
        other = np.exp(np.minimum(sign * eta[0], -IMPOSSIBLE))
        observed = 1 / (1 + other)
        other *= observed
        return observed, -sign * other, observed * other

    def start(self, mean: float) -> float:
        return float(logit(np.clip(mean, 1e-9, 1 - 1e-9)))

    def mean(self, eta: Array) -> Array:
        return np.asarray(expit(eta[0]))

    def slope(self, eta: Array) -> Array:
        return np.asarray(expit(eta[0]) * expit(-eta[0]))


class Fractional(Logistic):
    """The logit link for a response between 0 and 1."""

    def terms(self, eta: Array, y: Array) -> Terms:
        small = np.exp(-np.abs(eta[0]))
        mean = np.where(eta[0] > 0, 1, small) / (1 + small)
        return one_predictor(
            y * eta[0] - np.maximum(eta[0], 0) - np.log1p(small), y - mean, mean * (1 - mean)
        )


class Poisson(Family):
    """Counts with the log link."""

    has_limits = True

    def terms(self, eta: Array, y: Array) -> Terms:
        mean = self.mean(eta)
        return one_predictor(y * eta[0] - xlogy(y, y) + y - mean, y - mean, mean)

    def start(self, mean: float) -> float:
        return float(np.log(max(mean, 1e-300)))

    def mean(self, eta: Array) -> Array:
        return np.asarray(np.exp(np.minimum(eta[0], 300)))

    def slope(self, eta: Array) -> Array:
        return self.mean(eta)


class LogBinomial(Poisson):
    """A 0/1 response with the log link, whose coefficients are log risk ratios."""

    def terms(self, eta: Array, y: Array) -> Terms:
        risk = self.mean(eta)
        odds = np.where(y == 1, 0, risk / (1 - risk))
        value = np.where(risk < 1, np.where(y == 1, eta[0], np.log1p(-risk)), -np.inf)
        return one_predictor(value, y - odds, odds * (1 + odds))


class LinearBinomial(Family):
    """A 0/1 response with the identity link, whose coefficients are risk differences."""

    def terms(self, eta: Array, y: Array) -> Terms:
        risk = eta[0]
        residual = 1 / (risk + y - 1)
        value = np.where((risk > 0) & (risk < 1), -np.log(np.abs(residual)), -np.inf)
        return one_predictor(value, residual, residual**2)

    def start(self, mean: float) -> float:
        return mean


@dataclass(frozen=True)
class Multinomial(Family):
    """A response coded 0 to k, with a predictor for each level against level 0."""

    k: int = 2
    has_limits = True

    def mean(self, eta: Array) -> Array:
        """The probability of each level, level 0 included."""
        scores = with_reference(eta)
        odds = np.exp(scores - scores.max(axis=0))
        return np.asarray(odds / odds.sum(axis=0))

    def terms(self, eta: Array, y: Array) -> Terms:
        shares = self.mean(eta)
        observed = y == np.arange(self.k + 1)[:, None]
        curvature = -shares[1:, None] * shares[None, 1:]
        for level in range(self.k):
            curvature[level, level] = shares[level + 1] * np.delete(shares, level + 1, axis=0).sum(axis=0)
        value = np.log(np.maximum((shares * observed).sum(axis=0), 1e-300))
        return Terms(value, observed[1:] - shares[1:], curvature)

    def push(self, moves: Array, earlier: Array | None, least: float) -> Array:
        scores = with_reference(moves)
        if earlier is not None:
            before = with_reference(earlier)
            scores[before < before.max(axis=0)] = -np.inf
        impossible = (scores < scores.max(axis=0) - least).astype(float)
        return np.asarray(LIMIT * (impossible[0] - impossible[1:]))


def with_reference(eta: Array) -> Array:
    """Linear predictors with the reference level's zeros on top."""
    return np.vstack([np.zeros_like(eta[:1]), eta])
