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


def conditioned(cohort: Cohort, design: Design, space: Space, partition: int) -> Design:
    """The design, with nearly dependent predictors swept of the earlier ones. The model is the same."""

    def sample(part: Partition) -> Array:
        dense = design.matrix(part).dense
        n, wanted = dense.shape[1], max(_PILOT_ROWS, 4 * len(dense))
        return dense[:, np.linspace(0, n - 1, min(n, wanted)).astype(int)]

    if cohort.store.remembers:  # the columns are needed next, so build them all side by side
        pilot = list(cohort.map(sample))[partition]
    else:
        pilot = cohort.total(sample, range(partition, partition + 1))
    largest = np.abs(pilot).max(axis=1, initial=0)
    for k in np.flatnonzero((largest > 1e100) | ((largest > 0) & (largest < 1e-100))).tolist():
        raise DataError(
            f"`{design.predictor_name(k)}` reaches {largest[k]:.3g}, beyond safe arithmetic. Rescale it."
        )
    gram = pilot @ pilot.T
    if (inverse_root(gram[None], np.diag(gram)[None], _NEARLY_DEPENDENT)[1][0] | (largest == 0)).all():
        return design
    sweeps: dict[int, Array] = {}
    independent: list[int] = []
    for k in np.flatnonzero(largest).tolist():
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
    return replace(design, sweeps=sweeps) if sweeps else design


def mixing_of(design: Design) -> Array | None:
    """How much of each raw predictor (rows) each swept one (columns) holds."""
    if not design.sweeps:
        return None
    mixing = np.eye(len(design.predictors))
    for k, sweep in design.sweeps.items():
        mixing[:, k] -= mixing[:, :k] @ sweep
    return mixing
