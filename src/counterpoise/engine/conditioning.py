"""Keep precision when a predictor is nearly a combination of earlier ones, as a calendar year is of 1."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.information import inverse_root
from counterpoise.engine.space import Space
from counterpoise.errors import DataError
from counterpoise.formula.design import Design
from counterpoise.result import Array

_PILOT_ROWS = 1000
_NEARLY_DEPENDENT = 1e-4  # one minus R squared
_ROUNDING = 1e-28
# The share of a sum of squares that varies within times; under the second, that is only rounding.
_NEARLY_TIME, _ONLY_TIME = 1e-6, 1e-21


def conditioned(cohort: Cohort, design: Design, space: Space, partition: int) -> Design:
    """The design, with nearly dependent predictors swept of the earlier ones. The model is the same."""

    def sample(part: Partition) -> tuple[Array, Array, int]:
        """Evenly spaced rows and then each time's first, with their times, and how many are evenly spaced."""
        matrix = design.matrix(part)
        n, wanted = len(matrix.rows), max(_PILOT_ROWS, 4 * len(matrix.dense))
        spaced = np.linspace(0, n - 1, min(n, wanted)).astype(int)
        rows = np.append(spaced, [step.rows.start for step in matrix.rows.steps]).astype(int)
        return matrix.dense[:, rows], np.searchsorted(matrix.rows.bounds, rows, side="right") - 1, len(spaced)

    if cohort.store.remembers:  # the columns are needed next, so build them all side by side
        pilot, times, n_spaced = list(cohort.map(sample))[partition]
    else:
        pilot, times, n_spaced = cohort.total(sample, range(partition, partition + 1))
    largest = np.abs(pilot).max(axis=1, initial=0)
    for k in np.flatnonzero((largest > 1e100) | ((largest > 0) & (largest < 1e-100))).tolist():
        raise DataError(
            f"`{design.predictor_name(k)}` reaches {largest[k]:.3g}, beyond safe arithmetic. Rescale it."
        )
    sweeps = _sweep(pilot, space)
    shifts = _shifts(pilot, times, n_spaced, space) if design.predictors[0] == () else {}
    return replace(design, sweeps=sweeps, shifts=shifts) if sweeps or shifts else design


def _sweep(pilot: Array, space: Space) -> dict[int, Array]:
    """Take out of each nearly dependent predictor, in place, what the earlier ones explain."""
    gram = pilot @ pilot.T
    filled = np.diag(gram) > 0
    if (inverse_root(gram[None], np.diag(gram)[None], _NEARLY_DEPENDENT)[1][0] | ~filled).all():
        return {}
    sweeps: dict[int, Array] = {}
    independent: list[int] = []
    for k in np.flatnonzero(filled).tolist():
        # Only a predictor whose slope can vary as freely over time may be taken out.
        earlier = [j for j in independent if space.shapes[j].spans(space.shapes[k])]
        lengths = np.linalg.norm(pilot[earlier], axis=1)
        sweep, left = np.zeros(k), pilot[k]
        for _ in range(2 if earlier else 0):  # the second round recovers what rounding lost
            sweep[earlier] += np.linalg.lstsq((pilot[earlier] / lengths[:, None]).T, left)[0] / lengths
            left = pilot[k] - sweep @ pilot[:k]
        noise = max(gram[k, k], float(np.sum((np.abs(sweep) @ np.abs(pilot[:k])) ** 2)))
        if left @ left < _ROUNDING * noise * 100:
            continue  # aliased: sweeping would leave rounding error that passes for a predictor
        independent.append(k)
        if left @ left < _NEARLY_DEPENDENT * gram[k, k]:
            sweeps[k], pilot[k] = sweep, left
    return sweeps


def _shifts(pilot: Array, times: Array, n_spaced: int, space: Space) -> dict[int, Array]:
    """A value at each time for predictors that are nearly functions of time, such as a large lag."""
    intercept, shifts = space.shapes[0], {}
    if space.n_times == 1:
        return {}
    typical = np.array(
        [np.interp(np.flatnonzero(space.active), times[n_spaced:], x[n_spaced:]) for x in pilot]
    )
    by_time = np.zeros((len(pilot), len(space.active)))
    by_time[:, space.active] = typical if intercept.is_free else typical @ intercept.basis @ intercept.basis.T
    left = np.sum((pilot - by_time[:, times]) ** 2, axis=1) / np.maximum(np.sum(pilot**2, axis=1), 1e-300)
    for k in np.flatnonzero((left < _NEARLY_TIME) & (left > _ONLY_TIME)).tolist():
        if intercept.is_free or np.ptp(space.shapes[k].basis, axis=0).max(initial=0) < 1e-12:
            shifts[k] = by_time[k]
    return shifts


def mixing_of(design: Design) -> Array | None:
    """How much of each raw predictor (rows) each swept one (columns) holds."""
    if not design.sweeps:
        return None
    mixing = np.eye(len(design.predictors))
    for k, sweep in design.sweeps.items():
        mixing[:, k] -= mixing[:, :k] @ sweep
    return mixing


def raw_slopes(design: Design, slopes: Array) -> Array:
    """Slopes (time, ..., predictor) on the predictors as they are, from those on the conditioned ones."""
    mixing = mixing_of(design)
    moved = _with_shifts(design, slopes, -1)
    return moved if mixing is None else moved @ mixing.T


def working_slopes(design: Design, slopes: Array) -> Array:
    """The inverse of `raw_slopes`."""
    mixing = mixing_of(design)
    return _with_shifts(design, slopes if mixing is None else slopes @ np.linalg.inv(mixing).T, 1)


def _with_shifts(design: Design, slopes: Array, sign: int) -> Array:
    moved = slopes.copy()
    for k, shift in design.shifts.items():
        moved[..., 0] += sign * (slopes[..., k].T * shift).T
    return moved
