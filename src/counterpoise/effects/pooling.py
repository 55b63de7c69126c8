"""Pool the results of several imputations by Rubin's rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar, cast

import numpy as np
import polars as pl

from counterpoise.effects.analysis import Estimated, analysis_of
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.grid import Areas, Grid, areas_from, restricted_means
from counterpoise.effects.means import LOG_SCALE, Effect, effect_table
from counterpoise.effects.msm import Msm
from counterpoise.effects.sensitivity import Sensitivity
from counterpoise.effects.verdict import describe_pooling
from counterpoise.entry import expect, public, recorded
from counterpoise.errors import DesignError, OptionError
from counterpoise.explain.odds_result import OddsRatios
from counterpoise.inference.estimates import Estimates, pooled
from counterpoise.inference.intervals import table_of
from counterpoise.result import Result, Table

R = TypeVar("R", bound=Result)


@recorded
@public
def pool(results: Sequence[R]) -> R | Table:
    """Pool like results, one from each imputed table, by Rubin's rules.

    Parameters
    ----------
    results : list
        Results of `msm`, `effect`, `contrast`, `risk_curves` or `kaplan_meier`; or models, odds ratios, or
        any other results that have estimates and standard errors. Ratios are pooled on the log scale.

    Returns
    -------
    result
        With the same columns. An effect stays an effect, for `report`, `contrast` and the rest; anything else
        becomes a `Table`. Intervals use Barnard and Rubin's degrees of freedom.

    Examples
    --------
    >>> import counterpoise as cp, polars as pl
    >>> people = cp.simulate(500, times=1, seed=1).with_columns(l=pl.when(pl.col("id") % 5 > 0).then("l"))
    >>> tables = cp.impute(people, "l + age + sex + a + y", m=5)
    >>> results = [cp.effect(cp.weigh(cp.fit("a ~ l + age * sex", table)), "y") for table in tables]
    >>> cp.pool(results).table["term"].to_list()
    ['a = 1', 'a = 0', 'difference']
    """
    expect(results, (list, tuple), "a list of results, one from each imputation")
    if len(results) < 2:
        raise OptionError("Pooling needs at least two results. Give one from each imputation.")
    if all(isinstance(own, RiskCurves) and own._is_continuous for own in results):
        results = cast(Any, _on_shared_times(cast(Any, results)))
    first = results[0]
    if isinstance(first, Sensitivity):
        raise OptionError("Pool the estimates first, and give the pooled one to cp.sensitivity.")
    for own in results:
        expect(own, Result, "results such as those of cp.effect")
        if getattr(own, "_imputations", ()):
            raise OptionError("One of these results is pooled already. Give those of the single imputations.")
        if type(own) is not type(first) or _identity(own) != _identity(first):
            raise OptionError(
                "These results differ in their kind, model or rows. Analyse every imputation alike."
            )
    every: Any = tuple(results)
    if isinstance(first, Msm):
        found = (
            first._found
            if isinstance(first._found, DesignError)
            else pooled([own._coefficients for own in every])
        )
        return replace(first, _found=found, _imputations=every)
    if not isinstance(first, Effect | RiskCurves):
        return _pool_tables(results)
    shared: dict[str, Any] = {
        "_imputations": every,
        "_model": first._model and pool([own._model for own in every]),
    }
    if isinstance(first, RiskCurves):
        areas = Areas(*np.mean([own._areas for own in every], axis=0))
        sizes = np.min([own._sizes for own in every], axis=0)
        return replace(
            first, _risks=pooled([own._risks for own in every]), _areas=areas, _sizes=sizes, **shared
        )
    means, sizes = (
        pooled([own._means for own in every]),
        np.min([own.table["n"].drop_nulls() for own in every], axis=0),
    )
    rows = effect_table(
        means, first._panels, sizes, first._pairs, first._scale, first.comparisons["term"].to_list()
    )
    return replace(first, _means=means, _rows=rows, **shared)


def _on_shared_times(every: Sequence[RiskCurves]) -> list[RiskCurves]:
    """Curves at the times that all have. Matching or trimming leaves each imputation its own event times."""
    shared = reduce(np.intersect1d, (own._grid.horizons for own in every))
    if not len(shared):
        raise OptionError("These curves have no time in common. Give each the same times=.")
    narrowed = []
    for own in every:
        grid, kept = own._grid, np.searchsorted(own._grid.horizons, shared)
        if len(kept) == len(grid.horizons):
            narrowed.append(own)
            continue
        places = np.arange(len(own._risks.values)).reshape(-1, len(grid.horizons))[:, kept]
        asked, marks = np.flatnonzero(np.isin(kept, grid.asked)), np.intersect1d(grid.marks, [0, *shared])
        grid, risks = (
            Grid(grid.labels.gather(kept), shared, asked, grid.reached[kept], marks),
            own._risks.take(places.ravel()),
        )
        lived = np.nan_to_num(restricted_means(own._risks, own._areas).values[places])
        narrowed.append(
            replace(
                own,
                _grid=grid,
                _risks=risks,
                _areas=areas_from(lived, risks.values, grid),
                _sizes=own._sizes[:, [0, *(kept + 1)]],
            )
        )
    return narrowed


def _identity(result: Result) -> list[Any]:
    """What like results share: what they estimate, and the labels of their rows."""
    what = []
    if isinstance(result, Estimated):
        analysis = analysis_of(result)
        request, formula = analysis.outcome.request, analysis.outcome.formula
        what = [
            request._replace(formula=formula.only(formula.terms)),
            analysis.scheme.estimand,
            analysis.inference.plan.corrected,
        ]
        what.append(getattr(result, "_when", None))
        if isinstance(result, Msm):
            return [*what, result._link, [own.name for own in result._shown]]
    table = result.table
    if not {"term", "estimate", "std_error"} <= set(table.columns):
        raise OptionError(
            "These results have no estimates with standard errors, so Rubin's rules do not apply to them."
        )
    return [*what, table.columns, table[:, : table.columns.index("term") + 1].rows()]


def _pool_tables(results: Sequence[Result]) -> Table:
    first, tables = results[0], [own.table for own in results]
    is_ratio = np.full(tables[0].height, isinstance(first, OddsRatios))
    if "measure" in tables[0].columns:
        is_ratio = (tables[0]["measure"] == "ratio").to_numpy()
    rows = []
    for j, ratio in enumerate(is_ratio):
        each = np.array([own["estimate", "std_error"].row(j) for own in tables], dtype=float)
        with np.errstate(all="ignore"):
            found = pooled(
                [
                    Estimates(np.array([np.log(value) if ratio else value]), np.array([[error**2]]))
                    for value, error in each
                ]
            )
        rows.append(table_of([""], found, ratio=ratio).drop("term"))
    averaged = [
        pl.Series(
            own.name, np.mean([table[own.name].to_numpy() for table in tables], axis=0), nan_to_null=True
        )
        for own in tables[0]
        if own.dtype.is_float()
    ]
    table = tables[0].with_columns(averaged).with_columns(pl.concat(rows).get_columns())
    table = table.with_columns(pl.when(tables[0]["p_value"].is_not_null()).then("p_value"))
    return Table(
        first.title, table, [describe_pooling(len(results)), *([LOG_SCALE] if is_ratio.any() else [])]
    )
