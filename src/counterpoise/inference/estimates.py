"""Estimates with their uncertainty, which follows them through any smooth function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from counterpoise.errors import count
from counterpoise.result import Array

MOST_FAILURES = 0.1  # the share of bootstrap replicates that may give no value
# Satterthwaite has 2. A sample's tails are on average lighter than its population's, so fewer degrees are
# due.
STEADINESS = 1.25
_MANY = 10**9  # degrees of freedom, for a normal quantile


class SmallSample(NamedTuple):
    """The covariance with each unit left out in turn, and the influences (columns) of the heaviest units."""

    covariance: Array
    heaviest: Array
    units: int
    degrees: Array | None = None  # after pooling, when the influences no longer say

    def stretches(self) -> tuple[Array, Array]:
        """How much further an interval must reach below and above, where the influences are skewed.

        A sample that lacks the long tail has both a short estimate and a small standard error. The shift
        is the first term of the Edgeworth expansion, and the other side gives up only a little.
        """
        with np.errstate(all="ignore"):
            skewness = np.nan_to_num((self.heaviest**3).sum(axis=1) / np.diag(self.covariance) ** 1.5)
        shift = 0.75 * np.clip(skewness, -1, 1)
        return np.maximum(1 - shift, 0.95), np.maximum(1 + shift, 0.95)

    def degrees_of_freedom(self) -> Array:
        """After Satterthwaite: in proportion to a variance's square, over its own variance."""
        if self.degrees is not None:
            return self.degrees
        variance, squares = np.diag(self.covariance), self.heaviest**2
        rest = np.maximum(variance - squares.sum(axis=1), 0)
        # The other units are many and light, and are taken to be normal.
        fourth = (squares**2).sum(axis=1) + 3 * rest**2 / max(self.units - squares.shape[1], 3)
        with np.errstate(all="ignore"):
            degrees = np.nan_to_num(
                STEADINESS * variance**2 / np.maximum(fourth - variance**2 / self.units, 0), nan=np.inf
            )
        return np.asarray(np.clip(degrees, 1, max(self.units - 1, 1)))


class Estimates(NamedTuple):
    """Values with either their covariance or their bootstrap draws (a row for each replicate)."""

    values: Array
    covariance: Array | None = None
    draws: Array | None = None
    remarks: tuple[str, ...] = ()
    small_sample: SmallSample | None = None  # None for Wald intervals
    trials: Array | None = None  # if the values are proportions: the effective number of people behind each
    imputations: tuple[
        Estimates, ...
    ] = ()  # if these are pooled. Each is transformed, and they are pooled again

    def linear(self, matrix: Any, shift: Array | float = 0) -> Estimates:
        """Linear combinations plus constants, which are NaN only if a value that they use is."""
        if self.imputations:
            return pooled([own.linear(matrix, shift) for own in self.imputations])
        rows = sparse.csr_array(matrix, copy=True)
        rows.eliminate_zeros()
        small = self.small_sample
        return self._replace(
            small_sample=small
            and SmallSample(rows @ (rows @ small.covariance).T, rows @ small.heaviest, small.units),
            trials=None,
            values=rows @ self.values + shift,
            covariance=None if self.covariance is None else rows @ (rows @ self.covariance).T,
            draws=None if self.draws is None else (rows @ self.draws.T).T + shift,
        )

    def take(self, positions: Sequence[int] | Array) -> Estimates:
        """Some of the values."""
        chosen = self.linear(sparse.eye_array(len(self.values), format="csr")[positions])
        return chosen._replace(trials=None if self.trials is None else self.trials[positions])

    def log(self, odds: bool = False) -> Estimates:
        """Logarithms or log odds; NaN where there is none."""

        if self.imputations:
            return pooled([own.log(odds) for own in self.imputations])

        def transform(values: Array) -> Array:
            logs = np.log(values / (1 - values) if odds else values)
            return np.where(np.isfinite(logs), logs, np.nan)

        with np.errstate(all="ignore"):
            slope = 1 / (self.values * (1 - self.values) if odds else self.values)
            return self.linear(sparse.diags_array(slope))._replace(
                values=transform(self.values), draws=None if self.draws is None else transform(self.draws)
            )

    def compared(self, pairs: Sequence[tuple[int, int]], scale: str) -> Estimates:
        """Differences, log ratios or log odds ratios of pairs of values."""
        identity = sparse.eye_array(len(self.values), format="csr")
        differences = identity[[a for a, _ in pairs]] - identity[[b for _, b in pairs]]
        return (self if scale == "difference" else self.log(scale == "odds_ratio")).linear(differences)

    def only_where(self, known: Array) -> Estimates:
        """NaN in place of the values that are not known."""
        if self.imputations:
            return pooled([own.only_where(known) for own in self.imputations])
        return self._replace(values=np.where(known, self.values, np.nan))

    @property
    def vcov(self) -> Array:
        """The covariance matrix; NaN where a value has no standard error."""
        covariance = self.covariance
        if covariance is None:
            assert self.draws is not None
            known = np.isfinite(self.draws).astype(float)
            deviations = np.nan_to_num(
                self.draws - np.nansum(self.draws, axis=0) / np.maximum(known.sum(axis=0), 1)
            )
            covariance = deviations.T @ deviations / np.maximum(known.T @ known - 1, 1)
        return np.asarray(covariance + 0 * np.outer(self.std_errors, self.std_errors))

    @property
    def std_errors(self) -> Array:
        """NaN where the value is, or where too many replicates gave none."""
        if self.covariance is not None:
            return np.asarray(np.sqrt(np.maximum(np.diag(self.covariance), 0)) + 0 * self.values)
        assert self.draws is not None
        enough = np.isnan(self.draws).mean(axis=0) <= MOST_FAILURES
        errors = np.full(len(self.values), np.nan)
        errors[enough] = np.nanstd(self.draws[:, enough], axis=0, ddof=1)
        return np.asarray(errors + 0 * self.values)

    @property
    def notes(self) -> list[str]:
        """What the bootstrap could not compute."""
        lost = (
            0 if self.draws is None else np.isnan(self.draws[:, np.isfinite(self.values)]).any(axis=1).sum()
        )
        note = (
            f"In {count(lost, 'replicate')}, some value had no finite estimate. A standard error is blank "
            "if that is over 10% of them."
        )
        return [*self.remarks, note] if lost else list(self.remarks)


def pooled(found: Sequence[Estimates]) -> Estimates:
    """Rubin's rules, with Barnard and Rubin's degrees of freedom. What any imputation lacks is NaN."""
    m, values = len(found), np.array([own.values for own in found])
    between = (1 + 1 / m) * np.atleast_2d(np.cov(values, rowvar=False))
    total = np.mean([own.vcov for own in found], axis=0) + between
    corrected = [own.small_sample for own in found if own.small_sample]
    widest = np.mean([own.covariance for own in corrected], axis=0) + between if corrected else total
    complete = np.mean([own.degrees_of_freedom() for own in corrected], axis=0) if corrected else _MANY
    with np.errstate(all="ignore"):
        lost = np.nan_to_num(
            np.diag(between) / np.diag(widest)
        )  # the share that is due to the missing values
        degrees = 1 / (lost**2 / (m - 1) + (complete + 3) / ((complete + 1) * complete * (1 - lost)))
    units = min((own.units for own in corrected), default=_MANY)
    trials = [own.trials for own in found if own.trials is not None]
    return Estimates(
        values.mean(axis=0),
        total,
        remarks=tuple(dict.fromkeys(note for own in found for note in own.notes)),
        small_sample=SmallSample(widest, np.empty((values.shape[1], 0)), units, np.maximum(degrees, 1)),
        trials=np.mean(trials, axis=0) if len(trials) == m else None,
        imputations=tuple(found),
    )
