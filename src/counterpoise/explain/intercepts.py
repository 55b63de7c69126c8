"""The intercept at each time."""

from __future__ import annotations

import numpy as np
import polars as pl
from scipy import sparse

from counterpoise.data.partition import Partition
from counterpoise.entry import public
from counterpoise.errors import OptionError, listing
from counterpoise.models.model import Model, fit_of
from counterpoise.models.model_fit import ModelVariance
from counterpoise.result import Table, with_keys


@public
def intercepts(model: Model, *, variance: ModelVariance | None = None) -> Table:
    """The log odds and probability at each time, with every predictor at zero or its reference level.

    Parameters
    ----------
    model : Model
    variance : {"model", "robust"}, optional

    Returns
    -------
    Table

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ C(t) * l", cp.simulate(500, seed=1), id="id", time="t")
    >>> cp.intercepts(model).table.height
    5
    """
    fit = fit_of(model)
    fit.need_binary("intercepts")
    fit.need_coefficients("intercepts")
    design, fitted = fit.shown, fit.fitted
    own = [j for j, c in enumerate(design.coefficients) if not design.predictors[c.predictor]]
    if not own:
        raise OptionError("This model has no intercept. Remove `0` or `- 1` from its formula.")
    all_contrasts = fit.recentred[1] if fit.recentred else fitted.problem.to_coefficients()
    by_time = design.time_columns([design.coefficients[j].time_part for j in own])[design.active]
    contrasts = sparse.csr_array(by_time) @ all_contrasts[own]
    table = fit.estimates(["Intercept"] * len(by_time), contrasts, variance, ratio=False)
    table = table.with_columns(probability=1 / (1 + (-pl.col("estimate")).exp()))
    sample, nodes = fitted.sample, [v.node for v in fit.variables if not v.is_category]

    def extremes(part: Partition) -> list[list[float]]:
        columns = (sample.numbers(node, part) for node in nodes)
        return [[values.min(initial=np.inf), values.max(initial=-np.inf)] for values in columns]

    ends = np.reshape(list(fit.cohort.map(extremes)), (fit.cohort.store.n_partitions, len(nodes), 2))
    outside = [
        f"`{node.text}` ({low:g} to {high:g})"
        for node, low, high in zip(nodes, ends[..., 0].min(axis=0), ends[..., 1].max(axis=0), strict=True)
        if not low <= fit.centres.get(node, 0) <= high
        and node
        in {a for f in fitted.design.formula.factors if f.op not in ("center", "scale") for a in f.atoms}
    ]
    notes = [
        f"Zero lies outside the range of {listing(outside)}, so these describe nobody. cp.recenter moves it."
    ]
    table = with_keys(design.times.column(np.flatnonzero(design.active)), table)
    return Table(
        "Log odds with every predictor at zero or its reference level", table, notes if outside else []
    )
