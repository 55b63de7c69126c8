"""Scores from a scikit-learn classifier, cross-fitted so that nobody's own rows inform their score."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.stores import hash_ids, mix
from counterpoise.engine.families import LIMIT
from counterpoise.engine.problem import Problem
from counterpoise.errors import FitError
from counterpoise.formula.matrix import Matrix
from counterpoise.result import Array

FOLDS = 5


def folds_of(part: Partition) -> Array:
    """Each person's fold, from their id alone."""
    return (mix(hash_ids(part.layout.ids)) % np.uint64(FOLDS)).astype(int)


@dataclass(frozen=True, eq=False)
class Learners:
    """One classifier for each fold, trained on the others."""

    time_parts: Array  # times by coefficients
    predictors: Array
    classifiers: list[Any]

    def features(self, matrix: Matrix) -> Array:
        """The formula's columns, without the intercept."""
        return np.asarray(matrix.full()[self.predictors].T * self.time_parts[matrix.rows.time])

    def eta(self, part: Partition, matrix: Matrix) -> Array:
        """Log odds of each arm against the first. Probabilities of 0 and 1 stay so."""
        features, folds = self.features(matrix), folds_of(part)[matrix.rows.person]
        logs = np.empty((len(self.classifiers[0].classes_), len(features)))
        for fold in np.unique(folds):
            logs[:, folds == fold] = np.log(self.classifiers[fold].predict_proba(features[folds == fold])).T
        logs = np.maximum(logs, -LIMIT)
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
    return learners
