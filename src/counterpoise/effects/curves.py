"""Risk over time under several strategies, and their comparisons."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse
from scipy.special import expit

from counterpoise.data.values import show
from counterpoise.effects.contrasts import compared
from counterpoise.effects.inference import Estimates, Inference
from counterpoise.effects.msm import Msm
from counterpoise.errors import OptionError, listing
from counterpoise.result import Z_95, Array, Result, Table, estimates, with_keys
from counterpoise.weighting.weights import Weights

COMPETING = "If a competing event was treated as censoring, these are the risks with that event removed."


@dataclass(frozen=True, eq=False, repr=False)
class RiskCurves(Result):
    """The risk of the event by the end of each time, under each strategy.

    Attributes
    ----------
    comparisons : polars.DataFrame
        At every time: restricted mean survival, and each strategy against the last.
    """

    heading: str
    outcome_name: str
    remarks: Sequence[str]
    inference: Inference
    names: Sequence[str]
    times: pl.Series
    risks: Estimates  # strategy by strategy
    sizes: Array  # in the same order
    areas: Array  # the area under one strategy's risk curve up to each time, as a matrix on its risks
    horizons: Array  # the length of follow-up by each time
    is_continuous: bool
    redo: Callable[[Weights], RiskCurves]
    result: Msm | None = None

    @property
    def weights(self) -> Weights:
        return self.inference.weights

    @property
    def notes(self) -> tuple[str, ...]:
        return (self.inference.description, *self.remarks, *self.risks.notes, COMPETING)

    def _keyed(self, table: pl.DataFrame) -> pl.DataFrame:
        return with_keys([self.times.gather(np.arange(table.height) % len(self.times))], table)

    @cached_property
    def _table(self) -> pl.DataFrame:
        risk, error = self.risks.values, self.risks.std_errors
        with np.errstate(all="ignore"):  # intervals are on the logit scale, so they stay between 0 and 1
            centre, half = (
                np.log(risk / (1 - risk)),
                np.where(error > 0, Z_95 * error / (risk * (1 - risk)), error),
            )
            low, high = expit(centre - half), expit(centre + half)
        table = estimates(np.repeat(self.names, len(self.times)).tolist(), risk, error).with_columns(
            conf_low=pl.Series(low, nan_to_null=True),
            conf_high=pl.Series(high, nan_to_null=True),
            p_value=pl.lit(None, pl.Float64),
            n=self.sizes,
        )
        return self._keyed(table)

    def summary(self) -> pl.DataFrame:
        positions = np.unique(np.linspace(0, len(self.times) - 1, 8).round()).astype(int)
        return self._table.filter(np.isin(np.arange(self._table.height) % len(self.times), positions)).drop(
            "p_value"
        )

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """At every time, each strategy with the last."""
        n, last = len(self.times), len(self.names) - 1
        return [(i * n + t, last * n + t) for i in range(last) for t in range(n)]

    @cached_property
    def comparisons(self) -> pl.DataFrame:
        n, last = len(self.times), self.names[-1]
        lost = self.risks.linear(sparse.block_diag([sparse.csr_array(-self.areas)] * len(self.names)))
        survival = lost._replace(values=lost.values + np.tile(self.horizons, len(self.names)))
        versus = [f"{name} against {last}" for name in self.names[:-1]]
        measures = [("restricted_mean", self.names, survival)]
        if versus:
            measures = [
                ("difference", versus, compared(self.risks, self.pairs, "difference")),
                ("ratio", versus, compared(self.risks, self.pairs, "ratio")),
                *measures,
                ("restricted_mean_difference", versus, compared(survival, self.pairs, "difference")),
            ]
        tables = [
            estimates(np.repeat(terms, n).tolist(), found.values, found.std_errors, ratio=measure == "ratio")
            .select(pl.lit(measure).alias("measure"), pl.all())
            .with_columns(p_value=pl.when(measure != "restricted_mean").then("p_value"))
            for measure, terms, found in measures
        ]
        return self._keyed(pl.concat(tables))

    def at(self, time: Any = None) -> Table:
        """Risks, differences, ratios and restricted mean survival at one time; by default the last.

        Examples
        --------
        >>> import counterpoise as cp
        >>> visits = cp.simulate(2000, outcome="event", seed=1)
        >>> model = cp.fit("a ~ C(t) * l + lag(a) + age * sex", visits, id="id", time="t")
        >>> result = cp.msm("event ~ C(t) + cum(a)", cp.weigh(model), family="binomial")
        >>> cp.risk_curves(result).at(3).table["measure"].unique(maintain_order=True).to_list()
        ['risk', 'difference', 'ratio', 'restricted_mean', 'restricted_mean_difference']
        """
        names = [show(label) for label in self.times]
        label = names[-1] if time is None else show(time)
        if label not in names:
            more = "Ask for it with times=" if self.is_continuous else f"Choose from {listing(names)}"
            raise OptionError(f"The curves have no time {label}. {more}.")
        risks = self._table.drop("n").insert_column(1, pl.lit("risk").alias("measure"))
        both = pl.concat([risks, self.comparisons.rename({self.comparisons.columns[0]: risks.columns[0]})])
        rows = both.filter(np.arange(both.height) % len(names) == names.index(label))
        return Table(
            f"{self.heading}, by {self.times.name} = {label}",
            rows,
            ["A ratio's std_error is on the log scale.", *self.notes],
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw the curves with pointwise 95% bands."""
        from counterpoise import style

        x = self.times.to_numpy() if self.is_continuous else np.arange(len(self.times))
        with style.canvas(ax) as ax:
            for i, name in enumerate(self.names):
                own = self._table.slice(i * len(x), len(x))
                risk, low, high = (own[column].to_numpy() for column in ("estimate", "conf_low", "conf_high"))
                if self.is_continuous:
                    ax.fill_between(x, low, high, step="post", color=style.colour(i), alpha=0.15, linewidth=0)
                    ax.step(
                        [0, *x], [0, *risk], where="post", color=style.colour(i), label=style.label(name, 20)
                    )
                else:
                    ax.fill_between(x, low, high, color=style.colour(i), alpha=0.15, linewidth=0)
                    ax.plot(
                        x,
                        risk,
                        "o-" if len(x) <= 20 else "-",
                        markersize=3,
                        color=style.colour(i),
                        label=style.label(name, 20),
                    )
            ax.set(
                xlabel=style.label(self.times.name),
                ylabel="Risk (95% interval)",
                title=style.label(self.heading, 70),
                ylim=(0, None),
            )
            if not self.is_continuous:
                style.time_ticks(ax.xaxis, [show(label) for label in self.times], self.times.name)
            style.legend(ax)
            return ax.figure
