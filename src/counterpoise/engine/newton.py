"""Newton's method with step halving: the one solver."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from counterpoise.engine.information import Inverse
from counterpoise.engine.problem import Sums
from counterpoise.result import Array

Objective = Callable[[Array, bool], Sums]  # the flag asks for the information too
Escape = Callable[[Array], bool]

TOLERANCE = 1e-18  # on the Newton decrement, relative to the objective
_ROUNDING = 1e-12


class Optimum(NamedTuple):
    """Where the search ended."""

    parameters: Array
    value: float
    inverse: Inverse
    converged: bool
    step: Array


def maximise(
    objective: Objective,
    start: Array,
    *,
    guide: Inverse | None = None,
    price: float = 0,
    quadratic: bool = False,
    tolerance: float = TOLERANCE,
    most: int = 100,
    escape: Escape | None = None,
) -> Optimum:
    """Maximise a concave objective.

    `price` is what the information costs, in passes without it. The information, starting with `guide`,
    is reused while that is the cheaper way to converge; the one returned is always that of the optimum.
    `escape` sees each step that converges slowly, and may end the search.
    """
    parameters, sums = start, objective(start, guide is None)
    inverse = guide or _inverse(sums)
    age, scale, previous = 0 if guide is None else 1, abs(sums.value), np.inf
    step = np.zeros_like(start)
    for iteration in range(most if np.isfinite(sums.value) else 0):
        step = inverse.solve(sums.score)
        decrement = float(sums.score @ step)
        ratio = decrement / previous
        stuck = ratio > 0.999 and decrement < _ROUNDING * scale
        if age == 0 and (decrement <= tolerance * scale or stuck):
            return Optimum(parameters + step, sums.value, inverse, True, step)
        if age == 0 and iteration > 2 and ratio > 0.2 and escape is not None and escape(step):
            break
        # What the next decrement will be if the information is kept.
        expected = decrement * (min(ratio, decrement / max(scale, 1e-300)) if age == 0 else ratio or 0.01)
        nearly_there = expected <= tolerance * scale
        slow = ratio > 0.05 or decrement > 1e-2 * scale
        slow = slow or (age > 1 and decrement * ratio ** (price + 2) > tolerance * scale)
        refresh = age > 0 if quadratic else not price or nearly_there or slow
        for halving in range(40):
            moved = parameters + step / 2**halving
            trial = objective(moved, refresh)
            if trial.value >= sums.value - _ROUNDING * scale:
                break
        else:
            break
        parameters, sums, previous = moved, trial, max(decrement, 1e-300)
        inverse, age = (_inverse(sums), 0) if refresh else (inverse, age + (not quadratic))
    return Optimum(parameters, sums.value, inverse, False, step)


def _inverse(sums: Sums) -> Inverse:
    assert sums.information is not None
    return Inverse(sums.information)
