"""Columns that were computed from the one treatment, and so cannot be held fixed while it is changed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.values import as_numbers
from counterpoise.errors import DesignError
from counterpoise.formula.expression import Node
from counterpoise.result import Array
from counterpoise.weighting.weights import Weights

_BEYOND_CHANCE = 12  # minus the log of a probability
_SMOOTH = 0.02  # the share of a variance that is left between neighbouring doses


def refuse_ready_made(weights: Weights, nodes: Sequence[Node]) -> None:
    """Refuse a column such as `a * x` or `dose ** 2` that passes for a baseline covariate."""
    model, fitted = weights.model, weights.model.fitted
    treatment, confounders = fitted.response.node, fitted.design.formula.atoms
    nodes = [node for node in nodes if node.op == "column" and node.options[0] not in treatment.columns]

    def computed(part: Partition) -> list[str]:
        scope, index, a = fitted.sample.scope(part), fitted.sample.rows(part).index, fitted.observed(part)
        columns = {node: as_numbers(scope.value(node))[index] for node in nodes}
        return [
            node.text
            for node, x in columns.items()
            if node not in confounders
            and (
                _only_when_treated(x, a) if fitted.response.arms else _from_dose(x, a, list(columns.values()))
            )
        ]

    largest = int(np.argmax(model.census.by_partition))
    for name in weights.cohort.total(computed, range(largest, largest + 1)) if model.one_decision else ():
        raise DesignError(
            f"`{name}` looks computed from `{treatment.text}`, and cannot be recomputed when that "
            "is changed. "
            f"Write it in the formula, as in {treatment.source} * x or I({treatment.source} ** 2)."
        )


def _only_when_treated(x: Array, arm: Array) -> bool:
    """Whether the first arm has one value, which too many others lack for that to be chance."""
    first = x[(arm == 0) & np.isfinite(x)]
    if not len(first) or np.ptp(first):
        return False
    return bool(np.count_nonzero(np.abs(x - first[0]) > 0) * -np.log(np.mean(arm != 0)) > _BEYOND_CHANCE)


def _from_dose(x: Array, dose: Array, others: Sequence[Array]) -> bool:
    """Whether a column is a smooth function of the dose, or its product with another column."""
    steps = np.diff(x[np.argsort(dose)])
    is_smooth = np.nanmean(steps**2) < _SMOOTH * 2 * np.nanvar(x)
    return bool(is_smooth or any(np.allclose(x, dose * other, 1e-4) for other in others if other is not x))
