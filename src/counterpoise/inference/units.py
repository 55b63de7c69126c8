"""The independent units of a variance: people, clusters of them, or matched sets."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import pdtr

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.stores import hash_ids, mix
from counterpoise.engine.problem import RowValues
from counterpoise.errors import EXAMPLE, DataError, OptionError, count
from counterpoise.reading.values import as_numbers
from counterpoise.result import Array
from counterpoise.weighting.scheme import Scheme

FEW_CLUSTERS = 30
_POISSON_STEPS = (pdtr(np.arange(16), 1) * 2.0**53).astype(np.uint64)


@dataclass(frozen=True, eq=False)
class PoissonResample:
    """The Poisson bootstrap: each unit counts a number of times that its key and the seed alone decide."""

    cluster: str | None
    seed: int
    number: int

    def __call__(self, part: Partition) -> Array:
        def counts() -> Array:
            keys = part.remember(part, ("keys", self.cluster), lambda: mix(cluster_keys(self.cluster, part)))
            salt = mix(mix(np.array([self.seed])) + np.uint64(self.number))
            return np.searchsorted(_POISSON_STEPS, mix(keys + salt) >> np.uint64(11)).astype(float)[
                part.rows.person
            ]

        return part.remember(self, "counts", counts)


class Nested(NamedTuple):
    """A survey's units, or else its people, within its strata."""

    strata: str
    cluster: str | None


def cluster_keys(cluster: str | Nested | None, part: Partition) -> Array:
    """For each person, a number that stands for their unit."""
    if isinstance(cluster, Nested):
        return mix(mix(cluster_keys(cluster.strata, part)) + cluster_keys(cluster.cluster, part))
    if cluster is None:
        return hash_ids(part.layout.ids)
    values = part.fetch(cluster)[part.first_rows]
    return hash_ids(pl.Series(values))


def check_grouping(cohort: Cohort, name: str) -> None:
    """Refuse a column that cannot group people."""
    if name == cohort.time:
        raise OptionError(
            "A cluster must hold whole people, and the time does not. Name a column such as the hospital."
        )
    cohort.require([name])

    def unusable(part: Partition) -> Array:
        values = as_numbers(part.column(name))
        return np.asarray(~(values == values[part.baseline_rows]))

    n, example = cohort.find(unusable)
    if n:
        raise DataError(
            f"`{name}` is missing, or differs from the person's first row, on {count(n, 'row')}{EXAMPLE}. "
            "Give each person one value.",
            example,
        )


def check_cluster(scheme: Scheme, name: str) -> int:
    """Refuse a column that cannot be a variance's unit. Return how many clusters it makes, if few."""
    cohort, matched, weighing = scheme.cohort, scheme.matched, scheme.weighing
    check_grouping(scheme.protocol.cohort, name)

    def some_keys(part: Partition) -> set[int]:
        counted = part.sum_by_person(part.rows, weighing.values(part)) > 0
        return set(np.unique(cluster_keys(name, part)[counted])[:FEW_CLUSTERS].tolist())

    if matched is not None:
        keys = cohort.gather(lambda part: cluster_keys(name, part)[part.rows.person])[matched.rows]
        if ((keys[1:] != keys[:-1]) & (matched.sets[1:] == matched.sets[:-1])).any():
            raise OptionError(f'Some matched sets span two values of `{name}`. Match with exact="{name}".')
    n = len(cohort.total(some_keys))
    if n < 2:
        raise DataError(f"`{name}` has one value, and a variance needs several clusters. Leave cluster= out.")
    return n


def sum_by_cluster(cohort: Cohort, cluster: str | Nested, values: RowValues) -> tuple[Array, Array]:
    """The clusters' keys in order, and their sums of some values whose last axis is people."""

    def summed(keys: Array, values: Array) -> tuple[Array, Array]:
        distinct, position = np.unique(keys, return_inverse=True)
        sums = [np.bincount(position, row, len(distinct)) for row in values.reshape(-1, len(keys))]
        return distinct, np.reshape(sums, (*values.shape[:-1], len(distinct)))

    return reduce(
        lambda first, second: summed(
            np.append(first[0], second[0]), np.concatenate([first[1], second[1]], axis=-1)
        ),
        cohort.map(lambda part: summed(cluster_keys(cluster, part), values(part))),
    )


class Survey(NamedTuple):
    """Every unit of a stratified sample, those outside the subset too."""

    nested: Nested
    keys: Array  # in order
    strata: Array  # each one's stratum, from 0

    @property
    def degrees(self) -> int:
        return int(len(self.keys) - self.strata.max() - 1)

    def centred(self, keys: Array, sums: Array) -> Array:
        """Some units' sums (the last axis), less their strata's means, and scaled for estimating those."""
        every, sizes = np.zeros((*sums.shape[:-1], len(self.keys))), np.bincount(self.strata)
        every[..., np.searchsorted(self.keys, keys)] = sums
        for row in every.reshape(-1, len(self.keys)):
            row -= (np.bincount(self.strata, row) / sizes)[self.strata]
        return np.asarray(every * np.sqrt(sizes / (sizes - 1))[self.strata])


def survey_of(scheme: Scheme, nested: Nested) -> Survey:
    """The design. Refuse strata that cannot show how their units vary."""
    whole = scheme.protocol.cohort.whole
    for name in filter(None, nested):
        check_grouping(whole, name)
    found = np.hstack(
        list(whole.map(lambda part: np.array([cluster_keys(own, part) for own in (nested, nested.strata)])))
    )
    keys, first = np.unique(found[0], return_index=True)
    _, strata, sizes = np.unique(found[1, first], return_inverse=True, return_counts=True)
    if lonely := np.count_nonzero(sizes == 1):
        raise DataError(
            f"`{nested.strata}` has {count(lonely, 'stratum', 'strata')} with only one unit, whose variance "
            "is unknown. Join each to a neighbour; and keep every row of the survey, choosing people with "
            "subset=."
        )
    return Survey(nested, keys, strata)
