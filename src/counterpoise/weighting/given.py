"""Weights that were made elsewhere."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from counterpoise.data.cohort import Examples, examples, tally
from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.entry import public, recorded
from counterpoise.errors import EXAMPLE, DataError, OptionError, count
from counterpoise.formula.evaluate import Context, Scope
from counterpoise.formula.expression import Node, column
from counterpoise.models.model import Model, fit_of, observed_fit
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Protocol, Source
from counterpoise.reading.sources import DataSource, PandasSource
from counterpoise.result import Array
from counterpoise.weighting.recipes import Fixed
from counterpoise.weighting.weigh import When, loss_source
from counterpoise.weighting.weights import Weights, weights_from


@recorded
@public
def from_values(model: Model, values: str | Any, *, when: When | None = None) -> Weights:
    """Take weights that were made elsewhere, so as to judge or use them.

    Parameters
    ----------
    model : Model
        It says what the treatment or the loss is, and what the covariates and the rows at risk are.
    values : str or array
        A column of the data, or one weight for each row. Sampling weights are applied on top.
    when : {"before_outcome", "after_outcome"}, optional
        For censoring weights, as in `weigh_censoring`.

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
    fit = observed_fit(model)
    cohort, fitted = fit.cohort, fit.fitted
    if isinstance(values, str):
        cohort.require([values])
        given: RowValues = partial(_from_column, column(values))
    else:
        given = partial(_from_array, _in_row_order(values, cohort.source))

    def weighed_ones(part: Partition) -> bool:
        return bool(np.dot(fitted.observed(part), given(part)[fitted.sample.rows(part).index] > 0))

    # No treatment's weights are 0 for a whole arm.
    if when or fitted.response.is_loss or (fit.family == "binomial" and not cohort.total(weighed_ones)):
        return _of_loss(model, given, when)
    return replace(_weights(Source(fit, TREATMENT), given), _as_loss=partial(_of_loss, model, given, None))


def _from_column(node: Node, part: Partition) -> Array:
    return Scope(part, Context()).number(node)


def _from_array(values: Array, part: Partition) -> Array:
    return np.asarray(values[part.layout.source_rows])


@recorded
def _of_loss(model: Model, given: RowValues, when: When | None) -> Weights:
    return _weights(loss_source(fit_of(model), when), given)


def _weights(source: Source, given: RowValues) -> Weights:
    cohort = source.model.cohort
    ledger = Protocol(cohort, (source,)).ledger

    def usable(part: Partition) -> Array:
        return given(part) if ledger.takes_all else np.where(ledger.analysed(part), given(part), 0)

    def survey(part: Partition) -> tuple[Examples, float]:
        values = usable(part)
        return examples(part, ~(np.isfinite(values) & (values >= 0))), values.sum()

    unusable, total = cohort.total(survey)
    n, example = tally(unusable)
    if n or not total:
        where = f"missing or negative on {count(n, 'row')}{EXAMPLE}" if n else "all 0"
        raise DataError(f"The weights are {where}. Give finite weights of 0 or more.", example)
    return weights_from(
        source._replace(method="given"),
        Fixed(usable, "elsewhere", source.stage),
        f"Given weights for `{source.response.text}`",
        unstackable="weights made elsewhere",
    )


def _in_row_order(values: Any, source: DataSource) -> Array:
    """An array with a weight for each row of the table."""
    if hasattr(values, "iloc"):  # pandas would match these to the rows by label, and an array by position
        index = values.index
        fits = (
            index.equals(source.frame.index)
            if isinstance(source, PandasSource)
            else index.is_monotonic_increasing
        )
        if not fits:
            raise DataError(
                "The weights' index differs from the table's, so it is not clear which row each belongs to. "
                "Make them a column of the table and give its name, or pass .to_numpy() if they are in the "
                "table's row order."
            )
    try:
        array = np.array(values, dtype=float)
    except (TypeError, ValueError):
        raise OptionError("Give the weights as numbers, or as the name of a column.") from None
    if array.shape != (source.n_rows,):
        raise OptionError(
            f"Got {array.size:,} weights for {count(source.n_rows, 'row')}. Give one for each row."
        )
    return array
