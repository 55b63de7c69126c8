"""Pull in the most extreme weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.quantiles import quantiles as exact_quantiles
from counterpoise.entry import check_number, expect, public
from counterpoise.errors import OptionError, count
from counterpoise.result import Array
from counterpoise.weighting.recipes import (
    Truncated,
)
from counterpoise.weighting.weights import Weights


@public
def truncate(weights: Weights, quantiles: Sequence[float] = (0.01, 0.99)) -> Weights:
    """Pull the most extreme positive weights in to two quantiles, taken over all times.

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
    expect(weights, Weights, "weights from cp.weigh")
    shares = check_range("quantiles", quantiles)
    inner = weights.weighing
    analysed = weights.analysed

    def counted(part: Partition) -> Array:
        return np.asarray(analysed.values(part) > 0)

    low, high = exact_quantiles(
        weights.cohort, lambda part: [np.exp(inner.recipe.log(part)[counted(part)])], shares
    )[0]
    recipe = Truncated(inner.recipe, low, high)
    n = weights.cohort.total(lambda part: int((recipe.clipped(part) & counted(part)).sum()))
    note = (
        f"Truncated at quantiles {shares[0]:g} and {shares[1]:g} ({low:.4g} and {high:.4g}), which clipped "
        f"{count(n, 'row')}."
    )
    return replace(
        weights,
        weighing=replace(inner, recipe=recipe),
        truncations=(*weights.truncations, recipe),
        remarks=(*weights.remarks, note),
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
