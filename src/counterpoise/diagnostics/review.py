"""Which rows of a balance table are flagged. `balance` shows them, and `diagnose` words them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtrc

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.diagnostics.covariates import Covariates
from counterpoise.diagnostics.imbalance import FALSE_ALARM, LARGE, Imbalance
from counterpoise.diagnostics.measure import Measured
from counterpoise.diagnostics.outliers import Outliers, find_outliers
from counterpoise.diagnostics.screen import Candidate, screen
from counterpoise.protocol.protocol import Source
from counterpoise.result import Array

SEARCH_ALARM = 0.05  # the chance that a search adds any needless term
_MOST_TERMS = 6
_MOST_PRODUCTS = 2e6
_JOINT_ALARM_IF_FITTED = 0.05
_CLEAR = 0.05  # the chance below which one time is pointed to, once its term is known to be imbalanced


def can_cross(covariates: Covariates) -> bool:
    """Whether there are few enough covariates and times to look at every product."""
    return len(covariates.crossed) ** 2 * covariates.n_groups < _MOST_PRODUCTS


def size_of(candidate: Candidate, measured: Measured) -> Imbalance:
    """A candidate's imbalance: at each time if it is a time interaction, and otherwise over all times."""
    own = measured.imbalance if candidate.shapes else measured.pooled
    return own.of([measured.names.index(candidate.name)])


def candidates_of(
    cohort: Cohort, covariates: Covariates, outliers: list[Outliers]
) -> tuple[list[Candidate], int]:
    """The screen's candidates and looks, less any term that would only bend the model round an outlier."""
    distorted = {atom for own in outliers if own.distorts for atom in own.node.atoms}
    candidates, looks = screen(cohort, covariates)
    return [c for c in candidates if not any(distorted & set(factor.atoms) for factor in c.term)], looks


@dataclass(frozen=True, eq=False)
class Review:
    """The evidence on one table. `screened` are the covariates among which missing terms are sought."""

    source: Source
    measured: Measured
    screened: Covariates | None
    n_models: int
    large: float = LARGE

    @property
    def alarm(self) -> float:
        """The chance of a false flag, which the models behind the weights share."""
        return FALSE_ALARM / self.n_models

    @cached_property
    def outliers(self) -> list[Outliers]:
        return find_outliers(self.source.model.cohort, self.screened) if self.screened else []

    @cached_property
    def _screen(self) -> tuple[list[Candidate], int]:
        if self.screened is None or not can_cross(self.screened):
            return [], 1
        return candidates_of(self.source.model.cohort, self.screened, self.outliers)

    def _beyond(self, alarm: float) -> list[Candidate]:
        candidates, looks = self._screen
        if not candidates:
            return []
        # One missing term makes its relatives look needed too, though far less so.
        least = max(np.log(looks / alarm), candidates[0].surprise / 10)
        return [c for c in candidates[:_MOST_TERMS] if c.surprise > least and c.name in self.measured.names]

    @cached_property
    def called_for(self) -> list[Candidate]:
        """The table's terms that the model lacks and the data call for, beyond chance."""
        return self._beyond(self.alarm)

    @cached_property
    def suggested(self) -> list[Candidate]:
        """The terms that `search` would try. They raise no finding, but may be the remedy for one."""
        return [
            c for c in self._beyond(SEARCH_ALARM) if size_of(c, self.measured).size.max() > self.large / 2
        ]

    @cached_property
    def needed(self) -> list[Candidate]:
        """Those of them whose imbalance is large."""
        return [c for c in self.called_for if size_of(c, self.measured).size.max() > self.large]

    @cached_property
    def together(self) -> list[int]:
        """The covariates with a large imbalance, if all covariates together are beyond chance."""
        pooled, covariates = self.measured.pooled, self.measured.cells.covariates
        if len(pooled.after) > 1:  # subgroups
            return []
        columns = [
            j
            for j, node in enumerate(covariates.nodes)
            if node not in covariates.uncrossed and np.isfinite(pooled.after[..., j]).all()
        ]
        own = pooled.of(columns)
        large = own.size.max(axis=(0, 1), initial=0) > self.large
        # Weights that were fitted to these covariates leave far less than the noise of a trial.
        model = self.source.model
        is_fitted = model.fitted.solution and self.source.method != "given"
        is_own = set(covariates.nodes) <= {variable.node for variable in model.variables}
        alarm = (_JOINT_ALARM_IF_FITTED if is_fitted and is_own else FALSE_ALARM) / self.n_models
        alarm /= own.after.shape[1]
        rows = np.maximum(np.nan_to_num(own.rows), 1)
        # Each square counts for less where its arm is small, as Student's t has it.
        statistic = (np.maximum(rows - 1.5, 0) * np.log1p(own.z**2 / rows)).sum(axis=-1).max()
        if large.sum() < 2 or chdtrc(len(columns), statistic) > alarm:
            return []
        repeats = _redundancy(model.cohort, covariates, columns)
        if chdtrc(len(columns) / repeats, statistic / repeats) > alarm:
            return []
        return [j for j, is_large in zip(columns, large, strict=True) if is_large]

    @cached_property
    def pooled(self) -> Array:
        """Which rows are flagged over all times together."""
        measured = self.measured
        flags = measured.pooled.flagged(measured.requested, self.large, self.alarm)
        for j in [*self.together, *(measured.names.index(c.name) for c in self.needed if not c.shapes)]:
            flags[..., j] |= measured.pooled.size[..., j] > self.large
        return flags

    @cached_property
    def by_time(self) -> Array:
        """Which rows are flagged at each time. A term that is imbalanced is flagged where that shows best."""
        measured = self.measured
        if measured.plain.pooled:
            return self.pooled
        flags = measured.imbalance.flagged(measured.requested, self.large, self.alarm)
        known = {measured.names.index(c.name) for c in self.needed if c.shapes}
        if measured.cells.n_levels == 1:
            known |= set(np.flatnonzero(self.pooled.any(axis=(0, 1))).tolist())
        for j in known:
            own = measured.imbalance.of([j])
            clear = own.beyond(_CLEAR, self.large)
            if not clear.any():
                evidence = np.nan_to_num(own.z * (1 - 0.99 / own.rows)) * (own.size > self.large)
                clear = (evidence > 0) & (evidence == evidence.max())
            flags[..., [j]] |= clear
        return flags


def _redundancy(cohort: Cohort, covariates: Covariates, columns: list[int]) -> float:
    """How many times over some columns say the same thing: Satterthwaite's scale for their sum of squares."""
    sizes, totals = covariates.totals(cohort)
    means = totals[:, columns] / np.maximum(sizes, 1e-300)[:, None]

    def sums(part: Partition) -> Array:
        gram = np.zeros((len(columns), len(columns)))
        for group, _, block in covariates.blocks(part):
            centred = block[columns] - means[group, :, None]
            gram += centred @ centred.T
        return gram

    gram = cohort.total(sums)
    spreads = np.sqrt(np.maximum(np.diag(gram), 1e-300))
    return max(float(((gram / spreads / spreads[:, None]) ** 2).sum() / len(columns)), 1)
