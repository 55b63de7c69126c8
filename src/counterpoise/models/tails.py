"""Ends of a continuous predictor's range at which an arm never occurs, although the model expects it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.formula.expression import Node
from counterpoise.models.cells import FALSE_ALARM, Cell, surprise_of
from counterpoise.models.fitted import Fitted
from counterpoise.models.variables import Variable, find_roles
from counterpoise.reading.values import show
from counterpoise.result import Array

_LEAST_SHARE = 0.05  # of the rows at risk; a smaller tail is left to the checks of overlap and calibration
_NEAREST = 10  # rows of an arm, from which its rate at the edge is judged
_SHARP = 3  # the rate inside overstates that in the tail, so it must make the stronger case
_NEGLIGIBLE = 0.01


def find_tails(cohort: Cohort, fitted: Fitted, variables: Sequence[Variable]) -> list[Cell]:
    """The well-filled stretches below an arm's lowest value of a predictor, or above its highest.

    Under a correct model a tail's surprise is about a unit exponential, however poor the overlap.
    """
    nodes, n_arms = [v.node for v in variables if v.levels is None], len(fitted.response.arms)
    if not nodes or not n_arms:
        return []

    def ranges(part: Partition) -> tuple[list[Array], int, int]:
        """Each variable's range in each arm, the rows, and how many of them lie in the longest tail."""
        counted = fitted.sampling(part) > 0
        arms = [np.flatnonzero((fitted.observed(part) == arm) & counted) for arm in range(n_arms)]
        ends, longest = np.empty((len(nodes), n_arms, 2)), 0
        for node, own in zip(nodes, ends, strict=True):
            x = fitted.numbers(node, part)
            own[:] = [(v.min(initial=np.inf), v.max(initial=-np.inf)) for v in map(x.take, arms)]
            for beyond in (x < own[:, 0].max(), x > own[:, 1].min()):
                longest = max(longest, int(np.count_nonzero(beyond)))
        return [ends], int(counted.sum()), longest

    pieces, n_rows, at_most = cohort.total(ranges)
    if at_most < _LEAST_SHARE * n_rows:
        return []
    lows, highs = np.min(pieces, axis=0)[..., 0], np.max(pieces, axis=0)[..., 1]

    def tails(part: Partition) -> Array:
        """By variable, side and arm: the rows in the tail, and their surprise."""
        counted, surprise = fitted.sampling(part) > 0, surprise_of(fitted.shares(part))
        sums = []
        for node, low, high in zip(nodes, lows, highs, strict=True):
            x = fitted.numbers(node, part)
            beyond = np.array([x < low[:, None], x > high[:, None]]) & counted
            sums.append([beyond.sum(axis=-1), (beyond * surprise).sum(axis=-1)])
        return np.swapaxes(sums, 0, 1)

    sizes, evidence = cohort.total(tails)
    threshold, cells = np.log(sizes.size / FALSE_ALARM), []
    for j, side, arm in np.argwhere((sizes >= _LEAST_SHARE * n_rows) & (evidence > threshold)).tolist():
        node, edge, n = nodes[j], (lows, highs)[side][j, arm], int(sizes[j, side, arm])
        rate, shares = _at_the_edge(cohort, fitted, node, edge, 1 - 2 * side, arm)
        # A rate that has already faded at the edge points to a wrong curve, and not to a rule.
        if n * surprise_of(rate) > _SHARP * threshold:
            kind = find_roles(cohort, fitted.sample, [node], fitted.response.node)[node].kind
            status = "history" if cohort.time and kind in ("past", "time") else "never"
            lacking = tuple(np.flatnonzero(shares < _NEGLIGIBLE).tolist())
            cells.append(Cell(f"{node.text} {'<>'[side]} {show(edge, 6)}", None, arm, n, 0, status, lacking))
    return cells


def _at_the_edge(
    cohort: Cohort, fitted: Fitted, node: Node, edge: float, inward: int, arm: int
) -> tuple[Array, Array]:
    """The arm's rate just inside its range, and the share of each arm's rows that lie beyond it."""

    def depths(part: Partition) -> list[Array]:
        depth, counted = inward * (fitted.numbers(node, part) - edge), fitted.sampling(part) > 0
        return [depth[counted & (fitted.observed(part) == own)] for own in range(len(fitted.response.arms))]

    nearest = np.concatenate(list(cohort.map(lambda part: np.sort(depths(part)[arm])[:_NEAREST])))
    reach = np.sort(nearest)[:_NEAREST][-1]
    beyond, near, total = cohort.total(
        lambda part: np.array(
            [[(d < 0).sum(), ((d >= 0) & (d <= reach)).sum(), len(d)] for d in depths(part)]
        )
    ).T
    return near[arm] / near.sum(), beyond / total
