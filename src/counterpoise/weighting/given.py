"""Weights that were made elsewhere."""

from __future__ import annotations

from typing import Any

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.entry import public
from counterpoise.errors import DataError, OptionError, count
from counterpoise.formula.expression import column
from counterpoise.models.model import Model
from counterpoise.result import Array
from counterpoise.weighting.recipes import (
    TREATMENT,
    Fixed,
)
from counterpoise.weighting.weigh import from_recipe, need_response
from counterpoise.weighting.weights import Source, Weights


@public
def from_values(model: Model, values: Any) -> Weights:
    """Take weights that were made elsewhere, so as to judge or use them.

    Parameters
    ----------
    model : Model
        It says what the treatment, the covariates and the rows at risk are.
    values : str or array
        A column of the data, or one weight for each row. Sampling weights are applied on top.

    Returns
    -------
    Weights
        Standard errors treat them as known.

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ l", cp.simulate(500, times=1, seed=1))
    >>> cp.from_values(model, [1.0] * 500).ess
    500.0
    """
    need_response(model)
    cohort, sample = model.cohort, model.fitted.sample
    if isinstance(values, str):
        cohort.require([values])
    else:
        try:
            values = np.array(values, dtype=float)
        except (TypeError, ValueError):
            raise OptionError("Give the weights as numbers, or as the name of a column.") from None
        if values.shape != (cohort.n_rows,):
            raise OptionError(
                f"Got {values.size:,} weights for {count(cohort.n_rows, 'row')}. Give one for each row."
            )

    def given(part: Partition) -> Array:
        own = (
            sample.scope(part).number(column(values))
            if isinstance(values, str)
            else values[part.layout.source_rows]
        )
        return np.where(sample.kept(part), own, 0)

    n, example = cohort.find(lambda part: ~(np.isfinite(given(part)) & (given(part) >= 0)))
    if n or not cohort.total(lambda part: given(part).sum()):
        where = f"missing or negative on {count(n, 'row')}, for example {example}" if n else "all 0"
        raise DataError(f"The weights are {where}. Give finite weights of 0 or more.")
    name = f"Given weights for `{model.fitted.response.node.text}`"
    return from_recipe(Source(model, TREATMENT), Fixed(given, "elsewhere"), name, "weights made elsewhere")
