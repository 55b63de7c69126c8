"""Estimates with their uncertainty, which follows them through any smooth function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from counterpoise.errors import count
from counterpoise.result import Array

MOST_FAILURES = 0.1  # the share of bootstrap replicates that may give no value


class Estimates(NamedTuple):
    """Values with either their covariance or their bootstrap draws (a row for each replicate)."""

    values: Array
    covariance: Array | None = None
    draws: Array | None = None
    remarks: tuple[str, ...] = ()

    def linear(self, matrix: Any, shift: Array | float = 0) -> Estimates:
        """Linear combinations plus constants, which are NaN only if a value that they use is."""
        rows = sparse.csr_array(matrix, copy=True)
        rows.eliminate_zeros()
        return self._replace(
            values=rows @ self.values + shift,
            covariance=None if self.covariance is None else rows @ (rows @ self.covariance).T,
            draws=None if self.draws is None else (rows @ self.draws.T).T + shift,
        )

    def log(self, odds: bool = False) -> Estimates:
        """Logarithms or log odds; NaN where there is none."""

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
