"""Find directions in which the likelihood rises for ever, so that the fit can be taken to its limit."""

from __future__ import annotations

from functools import partial

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.families import IMPOSSIBLE
from counterpoise.engine.information import Information, Inverse
from counterpoise.engine.problem import ON_BOUNDARY, Problem
from counterpoise.result import Array

_MOVING = 0.02  # on the link scale; Newton moves a separated row by about 1 at each step
_INSIDE = -1.0  # a linear predictor that every link allows; 0 is a risk of 1 under the log link


def limit_direction(cohort: Cohort, problem: Problem, step: Array) -> Array | None:
    """A proven direction of separation near a Newton step, if there is one.

    The rows that the step still moves are the guess. The direction must leave all others exactly as
    they are, and move none against its response.
    """
    wrong, moved, information = cohort.total(partial(_push, problem, step, _MOVING, True))
    if wrong or not moved or information is None:
        return None
    rest = Inverse(information)
    direction: Array = step[~rest.kept] @ rest.null
    wrong, moved, _ = cohort.total(partial(_push, problem, direction, ON_BOUNDARY, False))
    return direction if moved and not wrong else None


def _push(
    problem: Problem, direction: Array, least: float, informative: bool, part: Partition
) -> tuple[int, int, Information | None]:
    slopes, earlier = problem.space.expand(direction), problem.own_offset(part)
    offset = problem.family.push(problem.design.matrix(part).combine(slopes), earlier, least)
    y, weights = problem.data(part)
    counted = True if weights is None else weights > 0
    moved = (offset != (0 if earlier is None else earlier)).any(axis=0) & counted
    wrong = int((moved & ~(problem.family.terms(offset, y).value > IMPOSSIBLE / 2)).sum())
    if wrong or not informative:
        return wrong, int(moved.sum()), None
    return wrong, int(moved.sum()), problem.sums(0 * slopes, True, part, offset=offset + _INSIDE).information


def structure(cohort: Cohort, problem: Problem, limited: bool) -> Inverse:
    """The information with every row at the same point, which shows only what the design can determine."""
    slopes = problem.space.expand(np.zeros(problem.space.size))

    def task(part: Partition) -> Information | None:
        flat = np.full((problem.family.k, len(problem.design.sample.rows(part))), _INSIDE)
        offset = problem.own_offset(part) if limited else None
        return problem.sums(slopes, True, part, offset=flat if offset is None else flat + offset).information

    information = cohort.total(task)
    assert information is not None
    return Inverse(information)
