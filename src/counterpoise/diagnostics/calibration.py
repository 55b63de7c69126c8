"""Observed against fitted treatment, by time within strata of each predictor and of the score."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.special import rel_entr

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.quantiles import quantiles
from counterpoise.diagnostics.covariates import Covariates, covariates_of, read_factors
from counterpoise.diagnostics.doses import residual_shares
from counterpoise.diagnostics.imbalance import LARGE, critical_value
from counterpoise.entry import check_number, public
from counterpoise.errors import OptionError
from counterpoise.formula.matrix import pieces
from counterpoise.models.model import Model, observed_fit
from counterpoise.models.model_fit import ModelFit
from counterpoise.notes import Note
from counterpoise.reading.values import show
from counterpoise.result import Z_95, Array, Result, Table, with_keys

SCORE = "fitted score"
_FEW_ROWS = 3


class Strata(NamedTuple):
    """Sums of the count, weight, observed, fitted and variance (first axis), by arm, time and stratum."""

    sums: Array
    terms: list[str]
    levels: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Result):
    """A row for each time and stratum, with a 95% interval for the observed share.

    `flagged` marks a gap that is both large and beyond sampling noise, allowing for the size of the table.
    """

    _heading: str
    _rows: pl.DataFrame
    _remarks: Sequence[str]
    _pooled: pl.DataFrame
    _model: ModelFit

    @property
    def pooled(self) -> Table:
        """A row for each stratum, over all times together."""
        return Table(f"{self._heading}, over all times", self._pooled)

    @property
    def residuals(self) -> Table:
        """For a dose: the share of standardised residuals below each of some values, and the normal share."""
        if self._model.fitted.response.arms:
            raise OptionError("Only the model of a dose has residuals to compare with a normal curve.")
        return Table("The residuals against a normal curve", residual_shares(self._model))

    def summary(self) -> pl.DataFrame:
        return self._rows.sort(pl.col("flagged"), pl.col("z").abs(), descending=True, nulls_last=True).head(
            12
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw observed against fitted for every stratum, and name the worst."""
        from counterpoise import style

        usual, flagged = self._rows.filter(~pl.col("flagged")), self.summary().filter("flagged")
        usual = usual.gather_every(1 + usual.height // 1500)
        with style.canvas(ax, 4.2) as ax:
            sizes = 8 + 40 * usual["n"].to_numpy() / self._rows["n"].to_numpy().max()
            ax.scatter(
                usual["fitted"],
                usual["observed"],
                sizes,
                style.BLUE,
                alpha=0.55,
                linewidths=0,
                label="Stratum",
            )
            marked = self._rows.filter("flagged").head(500)
            if marked.height:
                ax.vlines(
                    marked["fitted"],
                    marked["conf_low"],
                    marked["conf_high"],
                    color=style.ORANGE,
                    linewidth=0.8,
                )
                ax.plot(
                    marked["fitted"],
                    marked["observed"],
                    "D",
                    color=style.ORANGE,
                    markersize=4,
                    label="Flagged",
                )
            keys = flagged.columns[: flagged.columns.index("term")]
            for rank, row in enumerate(flagged.head(4).iter_rows(named=True), 1):
                ax.annotate(str(rank), (row["fitted"], row["observed"]), (4, 2), textcoords="offset points")
                where = "".join(f", {key} = {show(row[key])}" for key in keys)
                ax.plot([], [], " ", label=style.label(f"{rank}: {row['term']} {row['level']}{where}", 26))
            centre = float(self._rows["fitted"].to_numpy().mean())
            ax.axline((centre, centre), slope=1, color=style.GREY, linewidth=0.8)
            ax.set(xlabel="Fitted", ylabel="Observed", title=style.label(self._heading, 60))
            style.legend(ax)
            return ax.figure


def stratify(cohort: Cohort, covariates: Covariates, groups: int, with_score: bool) -> Strata:
    """Add up observed and fitted values within each variable's levels or quantile groups."""
    fitted, variables = covariates.fitted, covariates.variables
    arms = fitted.response.arms
    continuous = [v for v, variable in enumerate(variables) if variable.levels is None]

    def observed_and_fitted(part: Partition) -> tuple[Array, Array]:
        if not arms:
            return fitted.observed(part)[None], fitted.eta(part)
        shown = slice(len(arms) == 2, None)
        return fitted.observed(part) == np.arange(len(arms))[shown, None], part.remember(
            covariates, "shares", lambda: fitted.shares(part)[shown]
        )

    def numbers(part: Partition) -> list[Array]:
        return [covariates.values(part)[v] for v in continuous] + (
            [observed_and_fitted(part)[1][-1]] if with_score else []
        )

    # Cuts are rounded, so that they can be printed as they are and do not split tied scores.
    found: Any = quantiles(cohort, numbers, np.arange(1, groups) / groups) if continuous or with_score else []
    cuts = [_rounded(row) for row in found]
    cut_names = [
        [
            f"≤ {own[0]:.12g}",
            *(f"> {a:.12g} to {b:.12g}" for a, b in pairwise(own)),
            f"> {own[-1]:.12g}",
        ]
        for own in cuts
    ]
    discrete = [variable for variable in variables if variable.levels]
    names = [*(list(v.levels.names) for v in discrete if v.levels), *cut_names]
    terms = [*(v.node.text for v in discrete), *(variables[v].node.text for v in continuous), SCORE][
        : len(names)
    ]

    def arm_totals(part: Partition) -> Array:
        arm = fitted.observed(part).astype(int)
        return np.array([np.bincount(arm, own, len(arms)) for own in (fitted.sampling(part), None)])

    # Where sampling depends on the arm, a row would have had another weight in another arm.
    arm_weights = np.divide(*cohort.total(arm_totals)) if arms and fitted.problem.weights else None

    def sums(part: Partition) -> Array:
        (observed, expected), base = observed_and_fitted(part), fitted.sampling(part)
        variance = expected * (1 - expected) if arms else fitted.variances(part)[None]
        if arm_weights is not None:
            own_arm = arm_weights[len(arms) == 2 :, None] * expected
            other_arms = arm_weights @ fitted.shares(part) - own_arm
            variance = (own_arm * (1 - expected) ** 2 + other_arms * expected**2) / arm_weights[
                fitted.observed(part).astype(int)
            ]
        values = np.vstack([np.ones(len(base)), base, observed * base, expected * base, variance * base**2])
        codes, totals = (
            [v.codes(covariates.sample, part) for v in discrete],
            np.zeros((len(values), covariates.n_groups, sum(map(len, names)))),
        )
        columns, starts = numbers(part), np.cumsum([0, *map(len, names)])
        for time, rows in pieces(fitted.sample.rows(part)):
            own = [c[rows] for c in codes] + [
                (x[rows] > c[:, None]).sum(axis=0, dtype=np.uint8) for x, c in zip(columns, cuts, strict=True)
            ]
            for start, stop, code in zip(starts, starts[1:], own, strict=False):
                block = totals[:, 0 if covariates.pooled else time, start:stop]
                if stop - start <= 16:
                    block += values[:, rows] @ (
                        code == np.arange(stop - start, dtype=code.dtype)[:, None]
                    ).T.astype(float)
                else:
                    block += [np.bincount(code, row, stop - start) for row in values[:, rows]]
        by_arm = totals[2:].reshape(3, len(observed), *totals.shape[1:])
        return np.concatenate([np.broadcast_to(totals[:2, None], (2, *by_arm.shape[1:])), by_arm])

    return Strata(
        cohort.total(sums),
        np.repeat(terms, list(map(len, names))).tolist(),
        [name for own in names for name in own],
    )


def _rounded(cuts: Array) -> Array:
    span = np.ptp(cuts) or np.abs(cuts).max() or 1
    return np.unique(np.round(cuts, 2 - int(np.floor(np.log10(span)))))


@np.errstate(all="ignore")
def judge(sums: Array, dispersion: float | None) -> dict[str, Array]:
    """Observed and fitted means, an interval, a z value and a flag. Only a dose has a `dispersion`."""
    n, size, observed, expected, variance = sums
    observed, expected, error = observed / size, expected / size, np.sqrt(variance) / size
    gap = np.abs(observed - expected)
    if dispersion is not None:
        z, low, high, large = (
            (observed - expected) / error,
            observed - Z_95 * error,
            observed + Z_95 * error,
            gap > LARGE * dispersion**0.5,
        )
    else:
        observed, expected = np.clip(observed, 0, 1), np.clip(expected, 0, 1)
        effective = np.where(error > 0, expected * (1 - expected) / error**2, n)
        # The signed root of the deviance stays accurate where few events are expected.
        z = np.sign(observed - expected) * np.sqrt(
            2 * effective * np.abs(rel_entr(observed, expected) + rel_entr(1 - observed, 1 - expected))
        )
        z, trials = np.where(gap > 1e-12, np.clip(z, -99, 99), 0), np.minimum(effective, n)
        half = Z_95 * np.sqrt(observed * (1 - observed) * trials + Z_95**2 / 4)
        low, high = ((observed * trials + Z_95**2 / 2 + sign * half) / (trials + Z_95**2) for sign in (-1, 1))
        large = (gap > LARGE / 2) | (gap > np.minimum(expected, 1 - expected) / 2)
        # One or two surprising rows, as at a late time with few people at risk, show nothing.
        large &= gap * n > _FEW_ROWS
    flagged = large & (np.abs(z) > critical_value(np.count_nonzero(n)))
    return {
        "n": n.astype(int),
        "observed": observed,
        "fitted": expected,
        "conf_low": low,
        "conf_high": high,
        "z": z,
        "flagged": flagged,
    }


@public
def calibration(model: Model, *, by: str | Sequence[str] | None = None, groups: int = 5) -> Calibration:
    """Compare observed with fitted treatment at each time, within strata.

    Parameters
    ----------
    model : Model
    by : str or list of str, optional
        The variables whose levels, or quantile groups, are the strata. By default each of the model's
        variables in turn, and the fitted score.
    groups : int
        The number of quantile groups.

    Returns
    -------
    Calibration

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ C(t) + l + lag(a)", cp.simulate(3000, seed=1), id="id", time="t")
    >>> cp.calibration(model, by="l").table["flagged"].any()
    True
    """
    fit = observed_fit(model)
    check_number("groups", groups, 2, 100, whole=True)
    factors = None if by is None else read_factors(fit.cohort, by)
    covariates, response = covariates_of(fit, fit.cohort, factors), fit.fitted.response
    strata = stratify(fit.cohort, covariates, groups, by is None or not covariates.variables)

    def tabulate(sums: Array, by_time: bool) -> pl.DataFrame:
        columns = judge(sums, None if response.arms else fit.fitted.dispersion)
        arm, group, stratum = np.indices(sums.shape[1:]).reshape(3, -1)
        named = {"term": np.array(strata.terms)[stratum], "level": np.array(strata.levels)[stratum]}
        table = pl.DataFrame(named | {name: v.ravel() for name, v in columns.items()}, nan_to_null=True)
        if len(response.arms) > 2:
            table.insert_column(0, pl.Series("arm", response.arms).gather(arm))
        return with_keys(covariates.group_keys(group) if by_time else [], table).filter(pl.col("n") > 0)

    table, pooled = tabulate(strata.sums, True), tabulate(strata.sums.sum(axis=2, keepdims=True), False)
    note = Note(
        f"The strata that fit worst are printed; .table has all {table.height:,}, of which "
        f"{table['flagged'].sum():,} are flagged.",
        "table",
    )
    return Calibration(f"Calibration of the model of `{response.node.text}`", table, [note], pooled, fit)
