"""What one model contributes to the weight on each of its rows, and how that moves with the model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.models.fitted import Fitted, Resample
from counterpoise.result import Array

_LEAST = 1e-300


class SpreadTerms(NamedTuple):
    """Each row's group, its log factor's slope in that group's log variance, and its influence on that."""

    groups: Array
    slope: Array
    influence: Array


@dataclass(frozen=True, eq=False)
class Factor:
    """The probability, or density, of what happened, to the power 1 (a numerator) or -1."""

    fitted: Fitted
    power: int = -1

    def log(self, part: Partition) -> Array:
        """The log of the factor, on the model's rows at risk."""
        return self.power * self.fitted.log_density(part)

    def slope(self, part: Partition) -> Array:
        """Its derivative in the model's linear predictors."""
        fitted = self.fitted
        residual = fitted.problem.family.terms(fitted.eta(part), fitted.observed(part)).residual
        return np.asarray(self.power * (residual / fitted.variances(part) if fitted.spreads else residual))

    def spread_terms(self, part: Partition) -> SpreadTerms | None:
        """For a dose, how the factor moves with the residual variances."""
        fitted, spreads = self.fitted, self.fitted.spreads
        if spreads is None:
            return None
        groups = spreads.of_rows(part, fitted.sample.rows(part))
        squares = (fitted.observed(part) - fitted.eta(part)[0]) ** 2
        influence = fitted.sampling(part) * (squares / spreads.squares[groups] - 1 / spreads.sizes[groups])
        return SpreadTerms(groups, self.power * (squares / spreads.variances[groups] - 1) / 2, influence)

    def refit(self, cohort: Cohort, resample: Resample) -> Self:
        """The factor from a resample."""
        return replace(self, fitted=self.fitted.refit(cohort, resample))


@dataclass(frozen=True, eq=False)
class Staying(Factor):
    """One over the probability of staying in the study; zero for a row that is lost."""

    def log(self, part: Partition) -> Array:
        return np.where(self.fitted.observed(part) == 1, -np.inf, super().log(part))


@dataclass(frozen=True, eq=False)
class Tilted(Factor):
    """The inverse probability, times the tilt that defines a target population."""

    estimand: str = "ATT"
    focal: int = 1

    def _tilt(self, shares: Array) -> tuple[Array, Array]:
        """The tilt, and how much each arm's log probability counts in its log."""
        if self.estimand == "ATO":
            inverses = 1 / np.maximum(shares, _LEAST)
            return 1 / inverses.sum(axis=0), inverses / inverses.sum(axis=0)
        arm = np.argmin(shares, axis=0) if self.estimand == "ATM" else self.focal
        chosen = np.arange(len(shares))[:, None] == arm
        return (shares * chosen).sum(axis=0), chosen

    def log(self, part: Partition) -> Array:
        # A score of exactly 0 is taken as tiny, so that it cancels where it stands above and below.
        shares, observed = (
            np.maximum(self.fitted.shares(part), _LEAST),
            self.fitted.observed(part).astype(int),
        )
        logs = np.log(self._tilt(shares)[0] / np.take_along_axis(shares, observed[None], axis=0)[0])
        return np.asarray(np.where(np.abs(logs) > -np.log(_LEAST) / 2, np.copysign(np.inf, logs), logs))

    def slope(self, part: Partition) -> Array:
        shares = self.fitted.shares(part)
        return np.asarray((self._tilt(shares)[1] - shares)[1:] + super().slope(part))


@dataclass(frozen=True, eq=False)
class Shifted(Factor):
    """The chance of what happened if the odds of treatment were multiplied, over its chance as it was."""

    multiplier: float = 1.0

    def log(self, part: Partition) -> Array:
        untreated, treated = self.fitted.shares(part)
        return np.asarray(
            self.fitted.observed(part) * np.log(self.multiplier)
            - np.log(self.multiplier * treated + untreated)
        )

    def slope(self, part: Partition) -> Array:
        untreated, treated = self.fitted.shares(part)
        return np.asarray(
            (1 - self.multiplier) * treated * untreated / (self.multiplier * treated + untreated)
        )[None]
