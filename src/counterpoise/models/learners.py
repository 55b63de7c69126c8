"""Scores from a scikit-learn classifier, cross-fitted so that nobody's own rows inform their score."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.stores import hash_ids, mix
from counterpoise.engine.families import LIMIT
from counterpoise.engine.problem import Problem
from counterpoise.errors import FitError
from counterpoise.formula.matrix import Matrix
from counterpoise.result import Array

FOLDS = 5
_STEEPEST = 3  # the most that timid scores are stretched


def folds_of(part: Partition) -> Array:
    """Each person's fold, from their id alone."""
    return (mix(hash_ids(part.layout.ids)) % np.uint64(FOLDS)).astype(int)


class Scaling(NamedTuple):
    """Platt's calibration: one slope on the log probabilities, and an intercept for each arm.

    A probability of 0 is first raised to `floor`, unless no arm ever occurred at such a score.
    """

    slope: float
    intercepts: Array
    floor: float
    keeps_zeros: bool

    def logs(self, shares: Array) -> Array:
        """Calibrated log probabilities, up to a constant for each row, from rows by arms."""
        logs = self.slope * np.log(np.maximum(shares, self.floor)) + self.intercepts
        return np.where((shares == 0) & self.keeps_zeros, -LIMIT, np.maximum(logs, -LIMIT))


def _scaling(shares: Array, y: Array, weights: Array, floor: float, keeps_zeros: bool) -> Scaling:
    """The scaling that best predicts these rows."""
    from scipy.optimize import minimize

    logs, observed = np.log(np.maximum(shares, floor)), y[:, None] == np.arange(shares.shape[1])
    weights = weights / weights.sum()

    def scaling(values: Array) -> Scaling:
        return Scaling(values[0], np.append(0, values[1:]), floor, keeps_zeros)

    def loss(values: Array) -> tuple[float, Array]:
        fitted = log_softmax(scaling(values).logs(shares), axis=1)
        residuals = (np.exp(fitted) - observed) * weights[:, None]
        return -weights @ fitted[observed], np.append((residuals * logs).sum(), residuals.sum(axis=0)[1:])

    others = shares.shape[1] - 1
    bounds = [(0, _STEEPEST), *[(None, None)] * others]
    return scaling(minimize(loss, np.append(1.0, np.zeros(others)), jac=True, bounds=bounds, tol=1e-12).x)


@dataclass(frozen=True, eq=False)
class Learners:
    """One classifier for each fold, trained and calibrated on the others."""

    time_parts: Array  # times by coefficients
    predictors: Array
    classifiers: list[Any]
    scalings: tuple[Scaling, ...] = ()

    def features(self, matrix: Matrix) -> Array:
        """The formula's columns, without the intercept."""
        return np.asarray(matrix.full()[self.predictors].T * self.time_parts[matrix.rows.time])

    def eta(self, part: Partition, matrix: Matrix) -> Array:
        """Log odds of each arm against the first."""
        features, folds = self.features(matrix), folds_of(part)[matrix.rows.person]
        logs = np.empty((len(self.classifiers[0].classes_), len(features)))
        for fold in np.unique(folds):
            shares = self.classifiers[fold].predict_proba(features[folds == fold])
            logs[:, folds == fold] = self.scalings[fold].logs(shares).T
        return np.asarray(logs[1:] - logs[0])


def cross_fit(cohort: Cohort, problem: Problem, classifier: Any) -> Learners:
    """Train copies of a classifier. The rows at risk are gathered in memory for it."""
    from sklearn.base import clone

    design = problem.design
    columns = [c for c in design.coefficients if c.term]
    learners = Learners(
        design.time_columns([c.time_part for c in columns]),
        np.array([c.predictor for c in columns], dtype=int),
        [],
    )

    def rows(part: Partition) -> tuple[Array, ...]:
        matrix, (y, weights) = design.matrix(part), problem.data(part)
        people = matrix.rows.person
        keys = hash_ids(part.layout.ids)[people]
        return (
            learners.features(matrix),
            y.astype(int),
            np.ones(len(y)) if weights is None else weights,
            folds_of(part)[people],
            keys,
        )

    *gathered, keys = map(np.concatenate, zip(*cohort.map(rows), strict=True))
    order = np.argsort(keys, kind="stable")  # one order, however the rows were partitioned
    features, y, weights, folds = (values[order] for values in gathered)
    for fold in range(FOLDS):
        train = (folds != fold) & (weights > 0)
        if len(np.unique(y[train])) <= problem.family.k:
            raise FitError(
                "An arm is too small to cross-fit: some folds would never see it. Use a logistic model."
            )
        copy = clone(classifier)
        unseeded = [
            key for key, value in copy.get_params().items() if key.endswith("random_state") and value is None
        ]
        copy.set_params(**dict.fromkeys(unseeded, 0))
        options = {} if problem.weights is None else {"sample_weight": weights[train]}
        try:
            learners.classifiers.append(copy.fit(features[train], y[train], **options))
        except (TypeError, ValueError) as error:
            raise FitError(f"{type(classifier).__name__} could not be trained: {error}") from error
    return replace(learners, scalings=_calibrate(learners.classifiers, features, y, weights, folds))


def _calibrate(
    classifiers: list[Any], features: Array, y: Array, weights: Array, folds: Array
) -> tuple[Scaling, ...]:
    """A scaling for each fold, from the held-out scores of the others."""
    shares = np.empty((len(y), len(classifiers[0].classes_)))
    for fold in np.unique(folds):
        shares[folds == fold] = classifiers[fold].predict_proba(features[folds == fold])
    floor = max(shares[shares > 0].min() / 2, 1e-12)
    surprised = (shares[np.arange(len(y)), y] == 0) & (weights > 0)
    # Zeros are believed only if none was ever wrong.
    keeps_zeros = not surprised.any()
    others = [(folds != fold) & (weights > 0) for fold in range(FOLDS)]
    return tuple(_scaling(shares[own], y[own], weights[own], floor, keeps_zeros) for own in others)
