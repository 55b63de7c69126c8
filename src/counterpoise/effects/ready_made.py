"""Columns that were computed from the one treatment, and so cannot be held fixed while it is changed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.errors import DesignError
from counterpoise.formula.expression import Node
from counterpoise.models.fitted import Fitted
from counterpoise.reading.values import as_numbers
from counterpoise.result import Array
from counterpoise.weighting.weights import Weights

_BEYOND_CHANCE = 12  # minus the log of a probability
_EXPLAINED = 0.97  # the share of a variance that a quartic in the dose explains
_ENOUGH_ROWS = 50


def refuse_ready_made(weights: Weights, nodes: Sequence[Node]) -> None:
    """Refuse a column such as `a * x` or `dose ** 2` that passes for a baseline covariate."""
    cohort, fitted = weights.cohort, weights.model.fitted
    treatment, confounders = fitted.response.node, fitted.design.formula.atoms
    nodes = [node for node in nodes if node.op == "column" and node.options[0] not in treatment.columns]
    for node in (node for node in nodes if node not in confounders and weights.model.one_decision):
        if (
            _only_when_treated(cohort, fitted, node)
            if fitted.response.arms
            else _from_dose(cohort, fitted, node, nodes)
        ):
            raise DesignError(
                f"`{node.text}` looks computed from `{treatment.text}`, and cannot be recomputed when that "
                f"is changed. Write it in the formula, as in {treatment.source} * x or I({treatment.source} "
                "** 2)."
            )


def _values(fitted: Fitted, node: Node, part: Partition) -> Array:
    return np.asarray(as_numbers(fitted.sample.scope(part).value(node))[fitted.sample.rows(part).index])


def _only_when_treated(cohort: Cohort, fitted: Fitted, node: Node) -> bool:
    """Whether the first arm has one value, which too many others lack for that to be chance."""

    def in_first_arm(part: Partition) -> set[float]:
        x = _values(fitted, node, part)
        x = x[(fitted.observed(part) == 0) & np.isfinite(x)]
        return {x.min(), x.max()} if len(x) else set()

    if len(seen := cohort.total(in_first_arm)) != 1:
        return False
    (value,) = seen

    def sizes(part: Partition) -> Array:
        arm = fitted.observed(part)
        return np.array([np.sum(np.abs(_values(fitted, node, part) - value) > 0), np.sum(arm != 0), len(arm)])

    differing, treated, n = cohort.total(sizes)
    return bool(differing * np.log(n / treated) > _BEYOND_CHANCE)


def _from_dose(cohort: Cohort, fitted: Fitted, node: Node, others: Sequence[Node]) -> bool:
    """Whether a column is a smooth function of the dose, or its product with another column."""

    def totals(part: Partition) -> Array:
        x = _values(fitted, node, part)
        return np.array([np.isfinite(x).sum(), np.nansum(x), fitted.observed(part) @ np.isfinite(x)])

    n, *sums = cohort.total(totals)
    centre, usual_dose = np.array(sums) / max(n, 1)

    def products(part: Partition) -> tuple[Array, Array]:
        x, dose = _values(fitted, node, part), fitted.observed(part)
        misses = [np.sum(np.abs(x - dose * _values(fitted, own, part)) > 1e-4 * np.abs(x)) for own in others]
        powers = np.vander((dose - usual_dose) / fitted.dispersion**0.5, 5)
        columns = np.column_stack([powers, x - centre])[np.isfinite(x)]
        return columns.T @ columns, np.array(misses)

    gram, misses = cohort.total(products)
    explained = gram[-1, :-1] @ np.linalg.lstsq(gram[:-1, :-1], gram[-1, :-1])[0]
    return bool(
        n >= _ENOUGH_ROWS and gram[-1, -1] > 0 and (explained > _EXPLAINED * gram[-1, -1] or not misses.all())
    )
