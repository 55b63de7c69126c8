"""Ends of a continuous predictor's range at which an arm never occurs, although the model expects it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.formula.expression import Node
from counterpoise.models.cells import FALSE_ALARM, Cell, surprise_of
from counterpoise.models.fitted import Fitted
from counterpoise.models.roles import Role, find_roles
from counterpoise.models.variables import Variable
from counterpoise.reading.values import show
from counterpoise.result import Array

_LEAST_SHARE = 0.05  # of the rows at risk; a smaller tail is left to the checks of overlap and calibration
_NEAREST = 10  # rows of an arm, from which its rate at the edge is judged
_SHARP = 3  # the rate inside overstates that in the tail, so it must make the stronger case


def find_tails(
    cohort: Cohort, fitted: Fitted, variables: Sequence[Variable], previous: Variable | None
) -> list[Cell]:
    """The well-filled stretches below an arm's lowest value of a predictor, or above its highest.

    They are sought among all rows, and within each level of the `previous` treatment. Under a correct model a
    tail's surprise is about a unit exponential, however poor the overlap.
    """
    nodes, n_arms = [v.node for v in variables if v.levels is None], len(fitted.response.arms)
    if not nodes or not n_arms:
        return []
    levels = previous.levels.names if previous and previous.levels else ("",)

    def strata(part: Partition) -> Array:
        """Each row's previous treatment, or -1 if it does not count."""
        return np.where(fitted.sampling(part) > 0, previous.codes(fitted.sample, part) if previous else 0, -1)

    def ranges(part: Partition) -> tuple[list[Array], Array, Array]:
        """By stratum: each variable's range in each arm, the rows, and how many lie in the longest tail."""
        cells = strata(part) * n_arms + fitted.observed(part)
        rows = [
            [np.flatnonzero(cells == s * n_arms + arm) for arm in range(n_arms)] for s in range(len(levels))
        ]
        ends, longest = np.empty((len(levels), len(nodes), n_arms, 2)), np.zeros(len(levels))
        for j, node in enumerate(nodes):
            x = fitted.numbers(node, part)
            for s, arms in enumerate(rows):
                pieces = [x.take(own) for own in arms]
                ends[s, j] = [(own.min(initial=np.inf), own.max(initial=-np.inf)) for own in pieces]
                below = sum(np.count_nonzero(own < ends[s, j, :, 0].max()) for own in pieces)
                above = sum(np.count_nonzero(own > ends[s, j, :, 1].min()) for own in pieces)
                longest[s] = max(longest[s], below, above)
        return [ends], np.array([sum(map(len, arms)) for arms in rows]), longest

    pieces, sizes, at_most = cohort.total(ranges)
    lows, highs = np.min(pieces, axis=0)[..., 0], np.max(pieces, axis=0)[..., 1]
    groups = [("", list(range(len(levels))))]
    if previous and len(levels) > 1:
        groups += [(f" and {previous.node.text} = {name}", [s]) for s, name in enumerate(levels)]
    found: dict[tuple[int, ...], Cell] = {}
    for label, own in groups:
        if at_most[own].sum() >= max(_LEAST_SHARE * sizes[own].sum(), 1):
            edges = np.array([lows[own].min(axis=0), highs[own].max(axis=0)])
            search = _Search(fitted, nodes, partial(_among, strata, own), edges)
            for key, cell in search.cells(cohort, int(sizes[own].sum()), len(groups)):
                if key not in found:  # a tail of all rows is one of each stratum too
                    found[(*key, *own) if label else key] = cell._replace(label=cell.label + label)
    return list(found.values())


def _among(strata: RowValues, chosen: list[int], part: Partition) -> Array:
    return np.isin(strata(part), chosen)


@dataclass(frozen=True, eq=False)
class _Search:
    """The tails among some rows."""

    fitted: Fitted
    nodes: list[Node]
    counted: RowValues
    edges: Array  # by side, variable and arm

    def depth(self, side: int, j: int, arm: int, part: Partition) -> Array:
        """How far each row lies inside the arm's range; NaN if it does not count."""
        inside = (1 - 2 * side) * (self.fitted.numbers(self.nodes[j], part) - self.edges[side, j, arm])
        return np.where(self.counted(part), inside, np.nan)

    def holds(self, side: int, j: int, arm: int, part: Partition) -> Array:
        return self.depth(side, j, arm, part) < 0

    def sums(self, part: Partition) -> Array:
        """By side, variable and arm: the rows in the tail, and their surprise."""
        counted, surprise = self.counted(part), surprise_of(self.fitted.shares(part))
        sums = np.zeros((2, *self.edges.shape))
        for j, node in enumerate(self.nodes):
            x, (low, high) = self.fitted.numbers(node, part), self.edges[:, j, :, None]
            beyond = np.array([x < low, x > high]) & counted
            sums[:, :, j] = beyond.sum(axis=-1), (beyond * surprise).sum(axis=-1)
        return sums

    def cells(self, cohort: Cohort, n_rows: int, searches: int) -> Iterator[tuple[tuple[int, ...], Cell]]:
        sizes, evidence = cohort.total(self.sums)
        threshold, fitted = np.log(searches * sizes.size / FALSE_ALARM), self.fitted
        large = (sizes >= _LEAST_SHARE * n_rows) & (evidence > threshold) & np.isfinite(self.edges)
        for side, j, arm in np.argwhere(large).tolist():
            node, n = self.nodes[j], int(sizes[side, j, arm])
            # A rate that has already faded at the edge points to a wrong curve, and not to a rule.
            if n * surprise_of(self._rate_at_edge(cohort, side, j, arm)) > _SHARP * threshold:
                role = find_roles(cohort, fitted.sample, [node], fitted.response.node)[node]
                status = "history" if role in (Role.PAST, Role.INHERITED, Role.TIME) else "never"
                label = f"{node.text} {'<>'[side]} {show(self.edges[side, j, arm], 6)}"
                yield (side, j, arm), Cell(label, None, arm, n, 0, status, partial(self.holds, side, j, arm))

    def _rate_at_edge(self, cohort: Cohort, side: int, j: int, arm: int) -> Array:
        """The arm's rate just inside its range."""
        depth, observed = partial(self.depth, side, j, arm), self.fitted.observed
        nearest = cohort.map(lambda part: np.sort(depth(part)[observed(part) == arm])[:_NEAREST])
        reach = np.nanmax(np.sort(np.concatenate(list(nearest)))[:_NEAREST])

        def counts(part: Partition) -> Array:
            near = (depth(part) >= 0) & (depth(part) <= reach)
            return np.array([np.count_nonzero(near & (observed(part) == arm)), np.count_nonzero(near)])

        return np.asarray(np.divide(*cohort.total(counts)))
