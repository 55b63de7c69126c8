"""The three variances, behind one interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl
from scipy import sparse
from scipy.special import pdtr

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.progress import tracked
from counterpoise.data.stores import Local, hash_ids, mix
from counterpoise.effects.stacked import Equation, Influence, stacked_influence
from counterpoise.engine.covariance import check_sandwich, outer_sum
from counterpoise.entry import check_number, expect
from counterpoise.errors import DataError, FitError, OptionError, check_choice, count, warn
from counterpoise.formula.expression import column
from counterpoise.reading.values import as_numbers
from counterpoise.result import Array
from counterpoise.weighting.recipes import Weighing
from counterpoise.weighting.weights import Weights

T = TypeVar("T")

_MOST_FAILURES = 0.1
_FEW_CLUSTERS = 30
_POISSON_STEPS = (pdtr(np.arange(16), 1) * 2.0**53).astype(np.uint64)


class Estimates(NamedTuple):
    """Values with either their covariance or their bootstrap draws (a row for each replicate)."""

    values: Array
    covariance: Array | None = None
    draws: Array | None = None

    def linear(self, matrix: Any) -> Estimates:
        """Linear combinations, which are NaN only if a value that they use is."""
        rows = sparse.csr_array(matrix)
        covariance = None if self.covariance is None else rows @ (rows @ self.covariance).T
        return Estimates(
            rows @ self.values, covariance, None if self.draws is None else (rows @ self.draws.T).T
        )

    def log(self, odds: bool = False) -> Estimates:
        """Logarithms or log odds; NaN where there is none."""

        def transform(values: Array) -> Array:
            logs = np.log(values / (1 - values) if odds else values)
            return np.where(np.isfinite(logs), logs, np.nan)

        with np.errstate(all="ignore"):
            slope = 1 / (self.values * (1 - self.values) if odds else self.values)
            covariance = None if self.covariance is None else self.covariance * np.outer(slope, slope)
            return Estimates(
                transform(self.values), covariance, None if self.draws is None else transform(self.draws)
            )

    @property
    def std_errors(self) -> Array:
        """NaN where the value is, or where too many replicates gave none."""
        if self.covariance is not None:
            return np.asarray(np.sqrt(np.maximum(np.diag(self.covariance), 0)) + 0 * self.values)
        assert self.draws is not None
        enough = np.isnan(self.draws).mean(axis=0) <= _MOST_FAILURES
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
        return [note] if lost else []


@dataclass(frozen=True, eq=False)
class Inference:
    """How the uncertainty of an analysis is measured."""

    weights: Weights
    kind: str  # what is used: "stacked", "robust" or "bootstrap"
    cluster: str | None
    replicates: int
    seed: int
    by_set: bool
    description: str

    @property
    def cohort(self) -> Cohort:
        return self.weights.cohort

    def influence(self, equation: Equation, size: int, weighing: Weighing | None = None) -> Influence:
        """Each person's influence on some weighted equations."""
        check_sandwich(size)
        recipe = (weighing or self.weights.weighing).recipe
        return stacked_influence(
            self.cohort, list(recipe.dependences()) if self.kind == "stacked" else [], equation, size
        )

    def covariance(self, influence: Influence) -> Array:
        """The covariance of estimates with this influence function."""
        clusters = partial(_cluster_keys, self.cluster) if self.cluster else None
        matched = self.weights.matched
        if matched is None or not self.by_set:
            total: Array = outer_sum(self.cohort, influence.of, clusters) + influence.smoothing
            return influence.inflation * total
        # Two-way clustering: by matched set, plus by person, less what both count.
        by_row = self.cohort.gather(lambda part: influence.of(part)[:, part.rows.person])
        members = by_row[:, matched.rows] * matched.shares
        sets = np.array([np.bincount(matched.sets, row) for row in members])
        return np.asarray(sets @ sets.T + outer_sum(self.cohort, influence.of) - members @ members.T)

    def bootstrap(self, estimate: Callable[[Weighing], T]) -> tuple[list[T], list[str]]:
        """An estimate from each resample that fits, and a note on those that do not."""
        cohort, weighing = self.cohort, self.weights.weighing

        def replicate(number: int) -> T | FitError:
            try:
                return estimate(weighing.refit(cohort, PoissonResample(self.cluster, self.seed, number)))
            except FitError as error:
                return error

        # Several partitions already fill the cores, and tiny arrays gain nothing from threads.
        spare = (
            cohort.store.n_partitions == 1
            and cohort.n_rows > 10_000
            and isinstance(cohort.executor, Local | None)
        )
        run = (cohort.executor or Local()).run if spare else map
        results = list(tracked(run(replicate, range(self.replicates)), self.replicates, "Bootstrap"))
        failures = [result for result in results if isinstance(result, FitError)]
        if len(failures) > _MOST_FAILURES * self.replicates:
            raise FitError(
                f"{len(failures):,} of {self.replicates:,} bootstrap replicates failed, too many to trust "
                "the rest. Simplify the models, or use the stacked variance. The first failure: "
                f"{failures[0]}"
            )
        note = f"{len(failures):,} of {self.replicates:,} replicates failed to fit" + (
            ", and were left out." if failures else "."
        )
        return [result for result in results if not isinstance(result, FitError)], [note]


@dataclass(frozen=True, eq=False)
class PoissonResample:
    """The Poisson bootstrap: each unit counts a number of times that its key and the seed alone decide."""

    cluster: str | None
    seed: int
    number: int

    def __call__(self, part: Partition) -> Array:
        def counts() -> Array:
            keys = part.remember(part, ("keys", self.cluster), lambda: mix(_cluster_keys(self.cluster, part)))
            salt = mix(mix(np.array([self.seed])) + np.uint64(self.number))
            return np.searchsorted(_POISSON_STEPS, mix(keys + salt) >> np.uint64(11)).astype(float)[
                part.rows.person
            ]

        return part.remember(self, "counts", counts)


def _cluster_keys(cluster: str | None, part: Partition) -> Array:
    if cluster is None:
        return hash_ids(part.layout.ids)
    values = part.fetch(cluster)[part.first_rows]
    return hash_ids(pl.Series(values))


def choose_inference(
    weights: Weights, variance: str, cluster: str | None, replicates: int | None, seed: int | None
) -> Inference:
    """Check the variance options, and settle what will be used."""
    expect(weights, Weights, "weights from cp.weigh")
    check_choice("variance", variance, ("stacked", "robust", "bootstrap"))
    if variance != "bootstrap" and (replicates is not None or seed is not None):
        raise OptionError('replicates= and seed= apply only to variance="bootstrap". Leave them out.')
    replicates, seed = 500 if replicates is None else replicates, seed or 0
    check_number("replicates", replicates, 10, 1e6, whole=True)
    check_number("seed", seed, 0, 2**62, whole=True)
    matched = weights.matched
    by_set = matched is not None and (variance == "stacked" or bool((matched.shares == 1).all()))
    unit = (
        "matched set" + ("" if matched is None or (matched.shares == 1).all() else " and person")
        if by_set
        else "person"
    )
    if cluster is not None:
        unit, by_set = _check_cluster(weights, cluster), False
    kind = "robust" if variance == "stacked" and weights.unstackable else variance
    description = {
        "stacked": (
            "Standard errors are stacked: they allow for fitting the weight models, and are clustered by "
            f"{unit}."
        ),
        "robust": (
            f"Standard errors are robust: they treat the weights as known, and are clustered by {unit}."
        ),
        "bootstrap": (
            f"Standard errors are from {replicates:,} bootstrap resamples by {unit} (seed {seed}), "
            "refitting every model."
        ),
    }[kind]
    if kind != variance:
        description += f" The stacked variance has no meaning for {weights.unstackable}."
    if kind == "robust" and weights.model.fitted.learners:
        description += " They cover neither the learner's own variability nor its bias."
    return Inference(weights, kind, cluster, replicates, seed, by_set, description)


def _check_cluster(weights: Weights, name: str) -> str:
    expect(name, str, "the name of a column for cluster=")
    cohort, sample, matched = weights.cohort, weights.weighing.sample, weights.matched
    if name == cohort.time:
        raise OptionError(
            "A cluster must hold whole people, and the time does not. Name a column such as the hospital."
        )
    cohort.require([name])

    def unusable(part: Partition) -> Array:
        values = as_numbers(sample.scope(part).value(column(name)))
        return np.asarray(~(values == values[part.baseline_rows]))

    n, example = cohort.find(unusable)
    if n:
        raise DataError(
            f"`{name}` is missing, or differs from the person's first row, on {count(n, 'row')}, for "
            f"example {example}. Give each person one cluster."
        )
    if matched is not None:
        keys = cohort.gather(lambda part: _cluster_keys(name, part)[part.rows.person])[matched.rows]
        if ((keys[1:] != keys[:-1]) & (matched.sets[1:] == matched.sets[:-1])).any():
            raise OptionError(f'Some matched sets span two values of `{name}`. Match with exact="{name}".')
    n = len(cohort.total(lambda part: set(np.unique(_cluster_keys(name, part))[:_FEW_CLUSTERS].tolist())))
    if n < 2:
        raise DataError(f"`{name}` has one value, and a variance needs several clusters. Leave cluster= out.")
    if n < _FEW_CLUSTERS:
        warn(f"`{name}` has only {n} clusters, so the standard errors are likely to be too small.")
    return f"`{name}`"


def differences(n: int, pairs: Sequence[tuple[int, int]]) -> Any:
    """The matrix that subtracts the second of each pair of n values from the first."""
    identity = sparse.eye_array(n, format="csr")
    return identity[[a for a, _ in pairs]] - identity[[b for _, b in pairs]]
