"""Add the copies of a person up into one influence. Without copies, each person is their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from counterpoise.data.cohort import Cohort
from counterpoise.data.copies import CopyCohort, CopyPartition, as_copies
from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.engine.solution import RowScores
from counterpoise.result import Array
from counterpoise.weighting.recipes import Dependence

Parts = Callable[[], Iterable[Partition]]  # the partitions that are weighted, for one partition of people
_EQUATIONS_AT_ONCE = 12


def people_of(cohort: Cohort) -> tuple[Cohort, Callable[[Partition], Iterable[Partition]]]:
    """The cohort of people, and a way from each of its partitions to those that are weighted."""
    return (cohort.original, cohort.batches) if isinstance(cohort, CopyCohort) else (cohort, _itself)


def _itself(part: Partition) -> list[Partition]:
    return [part]


def owners(part: Partition, scores: RowScores) -> Array | slice:
    """The people behind some scores. With copies, one may come several times."""
    return part.made.owners[scores.people] if isinstance(part, CopyPartition) else scores.people


def add_scores(totals: Array, part: Partition, scores: RowScores, factor: Array | None = None) -> None:
    """Add scores to their people's totals."""
    if not isinstance(part, CopyPartition):
        scores.add_to(totals, factor)
        return
    people = part.made.owners[scores.people].astype(np.intp)
    values = scores.values if factor is None else scores.values * factor[scores.rows]
    for equation, own in zip(scores.equations, values, strict=True):
        np.add.at(totals[equation], people, own)


def folded(parts: Iterable[Partition], values: RowValues) -> Array:
    """Values whose last axis is copies, added up by person."""
    total = None
    for part in parts:
        own = values(part)
        if isinstance(part, CopyPartition):
            sums = np.zeros((*own.shape[:-1], part.original.n_people))
            for into, row in zip(
                sums.reshape(-1, sums.shape[-1]), own.reshape(-1, own.shape[-1]), strict=True
            ):
                if row.any():
                    into[:] = np.bincount(part.made.owners, row, len(into))
            own = sums
        total = own if total is None else total + own
    return np.asarray(0 if total is None else total)


def derivatives_on_copies(
    models: Sequence[Sequence[Dependence]],
    scores: Callable[[Partition], Iterator[RowScores]],
    size: int,
    part: Partition,
) -> tuple[tuple[Array, Array], ...]:
    """For each model, the equations' derivative in its parameters, from one batch of copies."""
    copies, every = as_copies(part), list(scores(part))
    truncations = models[0][0].truncations
    moving = ~np.any([own.clipped(part) for own in truncations], axis=0) if truncations else None
    fits = [own[0].factor.fitted for own in models]
    links = [_links(own, copies) for own in models]
    in_slopes = [
        np.zeros((len(copies.original.times), size, own.problem.space.k, own.problem.space.q)) for own in fits
    ]
    active = np.unique(
        [equation for own in every for equation in own.equations[own.values.any(axis=1)]]
    ).astype(int)
    for start in range(0, len(active), _EQUATIONS_AT_ONCE):
        chosen = active[start : start + _EQUATIONS_AT_ONCE]
        tails = _tails(copies, every, chosen, moving)
        for fitted, own, sums in zip(fits, links, in_slopes, strict=True):
            for k, link in enumerate(own):
                gathered = link @ tails
                for block in fitted.design.matrix(copies.original).blocks:
                    sums[block.time, chosen, k] += block.project(gathered[block.rows].T)
    return tuple(
        (own.problem.space.reduce(sums), np.zeros((size, 0)))
        for own, sums in zip(fits, in_slopes, strict=True)
    )


def _tails(part: CopyPartition, every: Sequence[RowScores], chosen: Array, moving: Array | None) -> Array:
    """For each row, its copy's scores in some equations from that row on."""
    tails, held = np.empty((len(part), len(chosen))), np.zeros((len(chosen), part.n_people))
    waiting = sorted(every, key=lambda own: own.time)
    for step in reversed(part.rows.steps):
        while waiting and waiting[-1].time == step.time:
            own = waiting.pop()
            places, positions = np.nonzero(own.equations[:, None] == chosen)
            own._replace(equations=positions, values=own.values[places]).add_to(held, moving)
        tails[step.rows] = held[:, step.people].T
    return tails


def _links(dependences: Sequence[Dependence], part: CopyPartition) -> list[Any]:
    """By linear predictor, the slopes of the factors: model rows, by the copied rows that first take them."""
    original, fitted = part.original, dependences[0].factor.fitted
    rows = fitted.sample.rows(original)
    places = original.spread(rows, np.arange(len(rows)), -1)[part.made.origin]
    slopes = np.zeros((fitted.problem.space.k, len(part)))
    for own in dependences if len(rows) else ():
        assert own.applies is not None
        if (takes := own.applies(part) & (places >= 0)).any():
            slopes += (
                original.remember(own.factor, "slope", partial(own.factor.slope, original))[:, places] * takes
            )
    if dependences[0].delayed:
        places, slopes = part.lag(places), np.array([part.lag(own) for own in slopes])
    layout = np.maximum(places, 0), np.arange(len(part) + 1)
    return [sparse.csc_array((own, *layout), shape=(max(len(rows), 1), len(part))) for own in slopes]
