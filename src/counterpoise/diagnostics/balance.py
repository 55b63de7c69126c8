"""Covariate balance between the arms, before and after weighting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.diagnostics import balance_plots
from counterpoise.diagnostics.covariates import MOST_CROSSED_LEVELS, Covariates, covariates_of, read_factors
from counterpoise.diagnostics.distributions import distributions, merged
from counterpoise.diagnostics.imbalance import LARGE, Denominator, arm_pairs
from counterpoise.diagnostics.judged import Weighting, source_of
from counterpoise.diagnostics.measure import (
    arm_columns,
    measure,
)
from counterpoise.diagnostics.moments import BASE, Cells
from counterpoise.entry import check_number, public
from counterpoise.errors import OptionError, check_choice, count
from counterpoise.formula.expression import Node, call, parse_expression
from counterpoise.models.model import Model
from counterpoise.models.model_fit import ModelFit
from counterpoise.models.roles import FIXED, Role, find_roles
from counterpoise.models.variables import Variable
from counterpoise.notes import Note
from counterpoise.result import Array, Result, Table, with_keys
from counterpoise.weighting.scheme import Scheme
from counterpoise.weighting.weights import Weights, scheme_of


@dataclass(frozen=True, eq=False, repr=False)
class Balance(Result):
    """A row for each term, at each time and in each subgroup.

    `flagged` marks a difference that is large, and beyond the sampling noise of a table this size.
    """

    _heading: str
    _rows: pl.DataFrame
    _remarks: Sequence[str]
    _cohort: Cohort
    _cells: Cells
    _threshold: float

    @property
    def _measure(self) -> str:
        """The column that holds the imbalance: "smd", or "correlation" for a dose."""
        return "smd" if "smd" in self._rows.columns else "correlation"

    @cached_property
    def worst(self) -> Table:
        """For each term, the row with the largest imbalance after weighting, and its largest before."""
        after, before = pl.col(self._measure).abs().fill_null(-1), pl.col(f"{self._measure}_unweighted")
        rows = self._rows.with_columns(
            before.get(before.abs().fill_null(-1).arg_max()).over("term"),
            pl.col("flagged").any().over("term"),
        ).filter(pl.int_range(pl.len()).over("term") == after.arg_max().over("term"))
        order = {term: i for i, term in enumerate(self._rows["term"].unique(maintain_order=True))}
        rows = rows.sort(pl.col("term").replace_strict(order)).drop(
            pl.selectors.starts_with("mean_") & pl.selectors.float()
        )
        return Table("The worst imbalance of each term", rows)

    def summary(self) -> pl.DataFrame:
        return self.worst.table

    def plot(self, ax: Any = None) -> Any:
        """Draw a Love plot for one decision, and a heat map for many."""
        return self.plot_love(ax) if self._cells.covariates.pooled else self.plot_heatmap(ax)

    def plot_love(self, ax: Any = None) -> Any:
        """Draw each term's worst imbalance, before and after weighting."""
        return balance_plots.love(
            self.worst.table, self._measure, self._threshold, self._rows.height > self.worst.table.height, ax
        )

    def plot_heatmap(self, ax: Any = None) -> Any:
        """Draw the imbalance of each term at each time."""
        if self._cells.covariates.pooled:
            raise OptionError("A heat map needs repeated decisions. Use .plot().")
        return balance_plots.heatmap(self._rows, self._measure, self._cohort.times, ax)

    def plot_distribution(self, term: str, *, time: Any = None, ax: Any = None) -> Any:
        """Draw a covariate's distribution by arm, before and after weighting, at one time or over all."""
        covariates, cohort = self._cells.covariates, self._cohort
        names, arms = [own.name for own in covariates.columns], covariates.fitted.response.arms
        check_choice("term", term, names)
        if not arms:
            raise OptionError("A dose has no arms to draw. Use .plot().")
        _, variable, level = covariates.columns[names.index(term)]
        when = None if time is None or covariates.pooled else cohort.times.position(time)

        def values(part: Partition, group: int, rows: Array | slice) -> Iterator[Array]:
            if when in (None, group):
                own = covariates.values(part)[variable][rows]
                yield own if level is None else (own == level).astype(float)

        curves = []
        for weights in (covariates.fitted.sampling, self._cells.weights):
            found = distributions(cohort, Cells(covariates, weights), values, 200)
            if not found:
                raise OptionError(f"Nobody is at risk at time {time}. Choose another.")
            curves.append(merged([piece for pieces in found.values() for piece in pieces]))
        return balance_plots.distribution(curves, term, arms, ax)


@public
def balance(
    weights: Weights,
    *,
    covariates: str | Sequence[str] | None = None,
    interactions: bool = False,
    by: str | None = None,
    history: int = 0,
    model: Model | None = None,
    weighting: Weighting = "decision",
    denominator: Denominator | None = None,
    binary: Literal["standardized", "raw"] = "standardized",
    center: bool = True,
    threshold: float = LARGE,
) -> Balance:
    """Compare covariates between the arms, before and after weighting, at every time.

    Parameters
    ----------
    weights : Weights
    covariates : str or list of str, optional
        Columns or expressions to use in place of the model's own variables.
    interactions : bool
        Add all squares and pairwise products.
    by : str, optional
        A column whose levels are subgroups.
    history : int
        Add this many earlier values of each covariate that changes over time.
    model : Model, optional
        A censoring model, or a second treatment model, to judge in place of the main one.
    weighting : {"decision", "cumulative", "final"}
        ``"decision"`` is the weight through the previous row times this row's unstabilised factor.
    denominator : {"pooled", "treated", "control", "all", "weighted", "hedges"}, optional
        Whose standard deviation divides a difference. By default it follows the estimand.
    binary : {"standardized", "raw"}
        ``"raw"`` gives an indicator's difference in proportions.
    center : bool
        Whether continuous variables are centred before products are formed.
    threshold : float
        The smallest imbalance that is flagged.

    Returns
    -------
    Balance
        Several arms are compared in pairs. A dose has `correlation` in place of `smd`.

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ C(t) + l + lag(a)", cp.simulate(3000, seed=1), id="id", time="t")
    >>> cp.balance(cp.weigh(model)).worst.table["term", "flagged"].row(0)
    ('l', True)
    """
    scheme = scheme_of(weights)
    check_number("history", history, 0, 100, whole=True)
    check_number("threshold", threshold, 0, 1e6)
    cohort, source = scheme.cohort, source_of(scheme, model)
    response = source.fitted.response
    if not response.arms and (denominator or binary == "raw"):
        raise OptionError(
            "A dose is judged by correlations, so denominator= and binary= do not apply. Leave them out."
        )
    factors = None if covariates is None else read_factors(cohort, covariates)
    chosen = covariates_of(source.model, cohort, factors)
    if history:
        chosen = covariates_of(source.model, cohort, factors, _earlier(source.model, chosen, history))
    if not chosen.columns:
        raise OptionError("There is no covariate to compare. Name some with covariates=.")
    subgroup = _subgroup(source.model, scheme, by)
    found = measure(
        scheme,
        source,
        chosen,
        interactions,
        by=subgroup,
        weighting=weighting,
        denominator=denominator,
        raw=binary == "raw",
        center=center,
    )

    notes: list[str] = [f"flagged marks an imbalance above {threshold:g} that is also beyond sampling noise."]
    imbalance, cells = found.imbalance, found.cells
    name = "smd" if response.arms else "correlation"
    columns = {f"{name}_unweighted": imbalance.before, name: imbalance.after}
    if response.arms:
        columns |= arm_columns(scheme, found, center, notes)
    group, pair, term = np.indices(imbalance.after.shape).reshape(3, -1)
    table = pl.DataFrame(
        {"term": np.array(found.names)[term], **{key: v.ravel() for key, v in columns.items()}},
        nan_to_null=True,
    )
    table.insert_column(
        table.width - 4 * bool(response.arms), pl.Series("flagged", imbalance.flagged(threshold).ravel())
    )
    if len(response.arms) > 2:
        table.insert_column(
            0,
            pl.Series(
                "comparison",
                [f"{response.arms[a]} against {response.arms[b]}" for a, b in arm_pairs(cells.n_arms)],
            ).gather(pair),
        )
    keys = chosen.group_keys(group // cells.n_levels)
    if subgroup and subgroup.levels:
        keys.append(subgroup.levels.series(subgroup.node.text).gather(group % cells.n_levels))
    sizes = found.moments.size[BASE, :, :, 0]
    shown = (sizes[:, 0] != 0 if not response.arms else sizes.sum(axis=1) > 0)[group]
    if not response.arms:
        shown &= np.isin(found.names, found.plain_names)[term]
    elif one_arm := int(((sizes.min(axis=1) == 0) & (sizes.max(axis=1) > 0)).sum()):
        notes.append(
            f"{count(one_arm, 'stratum lacks', 'strata lack')} an arm, so there is nothing to compare there."
        )
    if interactions and len(cells.covariates.crossed) < len(cells.covariates.columns):
        notes.append(f"Categories with more than {MOST_CROSSED_LEVELS} levels are left out of the products.")
    if len(sizes) > 1 or imbalance.after.shape[1] > 1:
        notes.append(Note("Each term is printed where it is worst; .table has every row.", "table"))
    return Balance(
        f"Balance for `{response.node.text}`",
        with_keys(keys, table).filter(shown),
        notes,
        cohort,
        cells,
        threshold,
    )


def _earlier(model: ModelFit, covariates: Covariates, depth: int) -> list[Node]:
    cohort = model.cohort
    if cohort.time is None:
        raise OptionError("history= needs long data. Leave it out.")
    roles = find_roles(
        cohort, covariates.sample, [v.node for v in covariates.variables], model.fitted.response.node
    )
    lags = [
        (parse_expression(f"lag({v.node.source}{f', {k}' if k > 1 else ''})"), v.is_category)
        for v in covariates.variables
        for k in range(1, depth + 1)
        if roles[v.node] not in (*FIXED, Role.TIME) and v.node.op != "missing"
    ]
    return [call("C", lag) if is_category else lag for lag, is_category in lags]


def _subgroup(model: ModelFit, scheme: Scheme, by: str | None) -> Variable | None:
    if by is None:
        return None
    factors = read_factors(scheme.cohort, by)
    if len(factors) != 1 or factors[0].columns == [scheme.cohort.time]:
        raise OptionError("by= takes one column other than the time, by which the table is always split.")
    (variable,) = covariates_of(
        model, scheme.cohort, [factors[0] if factors[0].op == "C" else call("C", factors[0])]
    ).variables
    if variable.levels and len(variable.levels.names) > 50:
        raise OptionError(f'`{by}` has more than 50 levels. Group them, as in by="I({by} > 0)".')
    return variable
