"""Covariate balance between the arms, before and after weighting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.diagnostics import balance_plots
from counterpoise.diagnostics.covariates import MOST_CROSSED_LEVELS, Covariates, covariates_of, read_factors
from counterpoise.diagnostics.distributions import distributions, merged
from counterpoise.diagnostics.followers import FollowerBalance, follower_balance
from counterpoise.diagnostics.imbalance import LARGE, Denominator, arm_pairs
from counterpoise.diagnostics.judged import Weighting, source_of
from counterpoise.diagnostics.measure import (
    Measured,
    arm_columns,
    measure,
)
from counterpoise.diagnostics.moments import BASE, Cells
from counterpoise.diagnostics.review import Review
from counterpoise.diagnostics.terms import default_terms, named_terms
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

    `large` marks every difference above the threshold. `flagged` marks those that chance does not
    explain, which are the ones that `diagnose` reports as problems.
    """

    _heading: str
    _rows: pl.DataFrame
    _remarks: Sequence[str]
    _cohort: Cohort
    _cells: Cells
    _threshold: float
    _pooled: pl.DataFrame
    _thin: bool  # whether the times have too few rows in an arm to be shown one by one

    @property
    def _measure(self) -> str:
        """The column that holds the imbalance: "smd", or "correlation" for a dose."""
        return measure_in(self._rows)

    @property
    def pooled(self) -> Table:
        """A row for each term and subgroup, over all times together."""
        return Table(f"{self._heading}, over all times", self._pooled)

    @cached_property
    def worst(self) -> Table:
        """For each term, the row with the largest imbalance after weighting, and its largest before."""
        return Table("The worst imbalance of each term", self._worst_of(self._rows))

    def _worst_of(self, table: pl.DataFrame) -> pl.DataFrame:
        after, before = pl.col(self._measure).abs().fill_null(-1), pl.col(f"{self._measure}_unweighted")
        flagged = {term for own in (self._rows, self._pooled) for term in own.filter("flagged")["term"]}
        rows = table.with_columns(
            before.get(before.abs().fill_null(-1).arg_max()).over("term"),
            flagged=pl.col("term").is_in(list(flagged)),
        ).filter(pl.int_range(pl.len()).over("term") == after.arg_max().over("term"))
        order = {term: i for i, term in enumerate(table["term"].unique(maintain_order=True))}
        return rows.sort(pl.col("term").replace_strict(order)).drop(
            pl.selectors.starts_with("mean_") & pl.selectors.float()
        )

    def summary(self) -> pl.DataFrame:
        return self._worst_of(self._pooled) if self._thin else self.worst.table

    def plot(self, ax: Any = None) -> Any:
        """Draw a Love plot for one decision or for thin times, and otherwise a heat map."""
        return self.plot_love(ax) if self._cells.covariates.pooled or self._thin else self.plot_heatmap(ax)

    def plot_love(self, ax: Any = None) -> Any:
        """Draw each term's imbalance before and after weighting: its worst, or pooled if times are thin."""
        shown = self.summary()
        is_summary = (self._pooled if self._thin else self._rows).height > shown.height
        return balance_plots.love(shown, self._measure, self._threshold, is_summary, self._thin, ax)

    def plot_heatmap(self, ax: Any = None) -> Any:
        """Draw the imbalance of each term at each time."""
        if self._cells.covariates.pooled:
            raise OptionError("A heat map needs repeated decisions. Use .plot().")
        return balance_plots.heatmap(self._rows, self._measure, self._cohort.times, self._threshold, ax)

    def plot_distribution(self, term: str, *, time: Any = None, ax: Any = None) -> Any:
        """Draw a covariate's distribution by arm, before and after weighting, at one time or over all."""
        covariates, cohort = self._cells.covariates, self._cohort
        names, arms = [own.name for own in covariates.columns], covariates.fitted.response.arms
        check_choice("term", term, names)
        if not arms:
            raise OptionError("A dose has no arms to draw. Use .plot().")
        when = None if time is None or covariates.pooled else cohort.times.position(time)

        def values(part: Partition, group: int, rows: Array | slice) -> Iterator[Array]:
            if when in (None, group):
                yield covariates.column(part, names.index(term), rows)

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
) -> Balance | FollowerBalance:
    """Compare covariates between the arms, before and after weighting, at every time.

    Parameters
    ----------
    weights : Weights
    covariates : str or list of str, optional
        Columns, expressions or interactions, which may have gaps. By default: the model's variables and
        products, the variables of the other weight models, and for a censoring model the treatment.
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
        The smallest imbalance that is marked as large.

    Returns
    -------
    Balance
        Several arms are compared in pairs. A dose has `correlation` in place of `smd`.
        `.table` is by time, and `.pooled` is over all times. For clones and trials, each strategy's followers
        are compared with all who could have followed it, and only `covariates` and `threshold` apply.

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
    if scheme.original is not None:
        if model is None and (
            interactions
            or by
            or history
            or denominator
            or not center
            or (weighting, binary) != ("decision", "standardized")
        ):
            raise OptionError(
                "Clones and trials take only covariates= and threshold=. For the rest, give the original "
                "weights."
            )
        if model is None:
            return follower_balance(scheme, covariates, threshold)
        scheme = scheme.original
    cohort, source = scheme.cohort, source_of(scheme, model)
    response = source.fitted.response
    if not response.arms and (denominator or binary == "raw"):
        raise OptionError(
            "A dose is judged by correlations, so denominator= and binary= do not apply. Leave them out."
        )

    def choose(extra: Sequence[Node] = ()) -> Covariates:
        if covariates is None:
            return default_terms(scheme.protocol, source, extra)
        return named_terms(source.model, covariates, extra)

    chosen = choose()
    if history:
        chosen = choose(_earlier(source.model, chosen, history))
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

    # Missing terms are sought as `diagnose` seeks them, but only if that could change a flag.
    review = Review(source, found, None, len(scheme.protocol.sources), threshold)
    undecided = (found.imbalance.size > threshold).any() or (found.pooled.size > threshold).any()
    if undecided and subgroup is None and weighting == "decision":
        is_default = covariates is None and not history
        review = replace(review, screened=chosen if is_default else default_terms(scheme.protocol, source))

    notes: list[str] = [
        f"large marks an imbalance above {threshold:g}; flagged marks one that is also beyond sampling noise."
    ]
    details = arm_columns(scheme, found, center, notes) if response.arms else {}
    table = _tabulate(found, review.by_time, details, threshold, pooled=False)
    pooled = table if chosen.pooled else _tabulate(found, review.pooled, {}, threshold, pooled=True)
    sizes = found.moments.size[BASE].max(axis=-1)
    if response.arms and (one_arm := int(((sizes.min(axis=1) == 0) & (sizes.max(axis=1) > 0)).sum())):
        notes.append(
            f"{count(one_arm, 'stratum lacks', 'strata lack')} an arm, so there is nothing to compare there."
        )
    if interactions and np.bincount([own.variable for own in chosen.columns]).max() > MOST_CROSSED_LEVELS:
        notes.append(f"Categories with more than {MOST_CROSSED_LEVELS} levels are left out of the products.")
    if chosen.gaps:
        notes.append("A covariate with gaps is compared on the rows that have a value.")
    if found.thin:
        notes.append(
            "Each time has few rows in an arm, so the times are pooled. A term is flagged if it is "
            "imbalanced over all times or at any one."
        )
        notes.append(Note(".table has a row for each time.", "table"))
    elif len(sizes) > 1 or found.imbalance.after.shape[1] > 1:
        notes.append(Note("Each term is printed where it is worst; .table has every row.", "table"))
    heading = f"Balance for `{response.node.text}`"
    return Balance(heading, table, notes, cohort, found.cells, threshold, pooled, found.thin)


def _tabulate(
    found: Measured, flagged: Array, details: dict[str, Array], threshold: float, *, pooled: bool
) -> pl.DataFrame:
    """A row for each term, comparison and subgroup, and unless `pooled` for each time."""
    imbalance, sums = (found.pooled, found.pooled_moments) if pooled else (found.imbalance, found.moments)
    cells, arms = found.cells, found.plain.fitted.response.arms
    name = "smd" if arms else "correlation"
    means = {key: values for key, values in details.items() if key.startswith("mean_")}
    columns = {
        f"{name}_unweighted": imbalance.before,
        name: imbalance.after,
        **{key: values for key, values in details.items() if key not in means},
        "flagged": flagged,
        **means,
        "large": imbalance.size > threshold,
    }
    group, pair, term = np.indices(imbalance.after.shape).reshape(3, -1)
    table = pl.DataFrame(
        {"term": np.array(found.names)[term], **{key: v.ravel() for key, v in columns.items()}},
        nan_to_null=True,
    )
    if len(arms) > 2:
        comparisons = [f"{arms[a]} against {arms[b]}" for a, b in arm_pairs(cells.n_arms)]
        table.insert_column(0, pl.Series("comparison", comparisons).gather(pair))
    keys = [] if pooled else found.plain.group_keys(group // cells.n_levels)
    if cells.by and cells.by.levels:
        keys.append(cells.by.levels.series(cells.by.node.text).gather(group % cells.n_levels))
    sizes = sums.size[BASE].max(axis=-1)
    shown = (sizes.sum(axis=1) > 0 if arms else sizes[:, 0] != 0)[group]
    if not arms:
        shown &= np.isin(found.names, found.plain_names)[term]
    return with_keys(keys, table).filter(shown)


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
        if roles[v.node] not in (*FIXED, Role.TIME)
        and v.node.op != "missing"
        and v.node not in covariates.uncrossed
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


def measure_in(table: pl.DataFrame) -> str:
    """The column of a balance table that holds the imbalance after weighting."""
    return "smd" if "smd" in table.columns else "correlation"
