"""Pull in the most extreme weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.quantiles import quantiles as exact_quantiles
from counterpoise.entry import check_number, public, recorded
from counterpoise.errors import OptionError, count
from counterpoise.notes import Note
from counterpoise.result import Array
from counterpoise.weighting.recipes import (
    Truncated,
)
from counterpoise.weighting.weights import Weights, scheme_of


@recorded
@public
def truncate(weights: Weights, quantiles: Sequence[float] = (0.01, 0.99)) -> Weights:
    """Pull the most extreme positive weights in to two quantiles, taken over all times.

    For the ATT and ATC, only the weighted arms count and are clipped: the target arm keeps its weights.
    Sampling weights are applied afterwards. The table gives the share clipped at each time.

    Parameters
    ----------
    weights : Weights
    quantiles : pair of float

    Returns
    -------
    Weights

    Examples
    --------
    >>> import counterpoise as cp
    >>> weights = cp.weigh(cp.fit("a ~ l", cp.simulate(500, times=1, seed=1)))
    >>> bool(cp.truncate(weights, (0.05, 0.95)).values.max() < weights.values.max())
    True
    """
    scheme = scheme_of(weights)
    shares, weighing, focal = check_range("quantiles", quantiles), scheme.weighing, scheme.protocol.focal
    if scheme.copies and scheme.estimand == "ATT":
        focal = scheme.copies.focal

    def among(part: Partition) -> Array:
        return (
            np.ones(len(part), dtype=bool)
            if focal is None
            else np.asarray(weighing.ledger.arms(part) != focal)
        )

    def counted(part: Partition) -> Array:
        return np.asarray((weighing.values(part) > 0) & among(part))

    low, high = exact_quantiles(
        scheme.cohort, lambda part: [np.exp(weighing.recipe.log(part)[counted(part)])], shares
    )[0]
    recipe = Truncated(scheme.recipe, low, high, among)
    n = scheme.cohort.total(lambda part: int((recipe.clipped(part) & counted(part)).sum()))
    text = (
        f"Truncated at quantiles {shares[0]:g} and {shares[1]:g} ({low:.4g} and {high:.4g}), which clipped "
        f"{count(n, 'row')}."
    )
    remarks = (*scheme.remarks, Note(text, "weights"))
    return type(weights)(
        replace(scheme, recipe=recipe, truncations=(*scheme.truncations, recipe), remarks=remarks)
    )


def check_range(option: str, pair: Any) -> tuple[float, float]:
    """Refuse anything but two rising numbers from 0 to 1."""
    if np.shape(pair) != (2,):
        raise OptionError(f"{option}= takes two numbers, such as (0.01, 0.99).")
    for value in pair:
        check_number(option, value, 0, 1)
    if pair[0] >= pair[1]:
        raise OptionError(f"{option}={pair!r} must rise. Give the lower one first.")
    return float(pair[0]), float(pair[1])
