"""The one reason why a row is, or is not, analysed."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from counterpoise.result import Array


class Status(IntEnum):
    """Where several reasons apply to a row, the first of them is its status."""

    ANALYSED = 0
    OUTSIDE_SUBSET = 1
    NEVER_ELIGIBLE = 2
    BEFORE_TIME_ZERO = 3
    AFTER_EVENT = 4
    GAP = 5
    MISSING_VALUE = 6
    TRIMMED = 7
    UNMATCHED = 8
    LOST = 9
    NO_WEIGHT = 10
    OFF_STRATEGY = 11

    def where(self, rows: Array) -> Array:
        """This status on the chosen rows, and `ANALYSED` on the others."""
        return np.asarray(rows * np.int8(self))


def first_reason(statuses: Sequence[Array]) -> Array:
    """For each row, the first of several reasons to leave it out."""
    # Unsigned, 0 less 1 is the largest number, so any reason comes before `ANALYSED`.
    shifted = np.array(statuses, dtype=np.uint8) - np.uint8(1)
    return np.asarray(shifted.min(axis=0) + np.uint8(1))
