"""Risk over time under several strategies, and their comparisons."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit

from counterpoise.effects.analysis import Analysis, Derived, Estimated
from counterpoise.effects.grid import Areas, Grid, restricted_means
from counterpoise.effects.means import LOG_SCALE, competing_note
from counterpoise.effects.msm import Msm
from counterpoise.effects.panels import Panels, describe_test, subgroup_test, times_followed
from counterpoise.effects.standardise import doubt_model
from counterpoise.errors import DesignError, OptionError, listing
from counterpoise.estimators.durations import Clock
from counterpoise.explain.hypotheses import Test
from counterpoise.inference.estimates import Estimates
from counterpoise.inference.intervals import comparison_of, table_of
from counterpoise.notes import Note
from counterpoise.reading.values import show
from counterpoise.result import Z_95, Array, with_keys

FEW_AT_RISK = 10


@dataclass(frozen=True, eq=False, repr=False)
class RiskCurves(Estimated):
    """The risk of the event by the end of each time, under each strategy."""

    _heading: str
    _panels: Panels
    _grid: Grid
    _risks: Estimates  # strategy by strategy
    _areas: Areas
    _sizes: Array  # for each strategy, the people at the start and then at each time
    _model: Msm | None = None

    @property
    def _names(self) -> list[str]:
        """Each curve's strategy."""
        return self._panels.names

    @property
    def _times(self) -> pl.Series:
        return self._grid.labels

    @property
    def _is_continuous(self) -> bool:
        """Whether the times are durations, and not visits."""
        return len(self._grid.marks) > 0

    @property
    def _main_time(self) -> int:
        """The position of the last time that was asked for, or else of the last that the data support."""
        known = np.isfinite(self._risks.values).reshape(len(self._names), -1).all(axis=0)
        enough = self._sizes[:, 1:] >= FEW_AT_RISK
        # A curve that never has enough people cannot choose among the times.
        steady = known & enough[enough.any(axis=1)].all(axis=0)
        if not enough.any() and not self._is_continuous:
            outcome = self._analysis.outcome
            steady &= outcome.census.by_time[times_followed(outcome)] >= FEW_AT_RISK
        return int(
            [len(self._times) - 1, *np.flatnonzero(known), *np.flatnonzero(steady), *self._grid.asked][-1]
        )

    def _support(self, position: int) -> list[str]:
        """A sentence if few are at risk at a time, or if that is why no later time is the main one."""
        few = f"fewer than {FEW_AT_RISK} people at risk who follow its strategy"
        is_thin = self._sizes[:, 1:].min(axis=0) < FEW_AT_RISK
        if is_thin[position]:
            return [f"At this time, a curve has {few}."]
        is_cut = position == self._main_time and not len(self._grid.asked) and is_thin[position:].any()
        return [f"Later times are passed over, because a curve then has {few}."] * bool(is_cut)

    @property
    def notes(self) -> tuple[str, ...]:
        own = competing_note(self._analysis.outcome)
        if self._panels.groups is not None:
            own += describe_test(
                self.subgroup_test, f"risk difference by {show(self._times[self._main_time], 6)}"
            )
        return self._notes_with(*self._risks.notes, *own)

    @property
    def subgroup_test(self) -> Test:
        """With ``by=``, the test that the risk difference in `.at()` is the same in every subgroup."""
        pairs = self._pairs[self._main_time :: len(self._times)]
        return subgroup_test(self._panels, self._risks.compared(pairs, "difference"), "risk difference")

    def _doubts(self) -> list[Note]:
        if self._model is None or self._is_continuous or isinstance(self._model._found, DesignError):
            return super()._doubts()
        when = int(times_followed(self._analysis.outcome)[self._main_time])
        return [
            *super()._doubts(),
            *doubt_model(self._analysis, self._model._outcome_model, self._panels.strategies, when),
        ]

    def _keyed(self, table: pl.DataFrame, curves: Sequence[int]) -> pl.DataFrame:
        """A table with a row for each time of some curves, with its time and subgroup in front."""
        times = self._times.gather(np.arange(table.height) % len(self._times))
        return with_keys([times, *self._panels.keys(np.repeat(curves, len(self._times)))], table)

    @cached_property
    def _table(self) -> pl.DataFrame:
        table = table_of(np.repeat(self._names, len(self._times)).tolist(), self._risks)
        if self._risks.trials is None:
            # Wald intervals are on the logit scale, so that they stay between 0 and 1.
            logits, risks = self._risks.log(odds=True), self._risks.values
            half = Z_95 * logits.std_errors
            table = table.with_columns(
                pl.Series(name, np.where(self._risks.std_errors == 0, risks, expit(limit)), nan_to_null=True)
                for name, limit in (("conf_low", logits.values - half), ("conf_high", logits.values + half))
            )
        return self._keyed(
            table.with_columns(p_value=pl.lit(None, pl.Float64), n=self._sizes[:, 1:].ravel()),
            range(self._panels.size),
        )

    def summary(self) -> pl.DataFrame:
        positions = np.linspace(0, len(self._times) - 1, 8).round()
        if len(self._grid.asked):
            positions = self._grid.asked
        elif self._is_continuous:
            positions = np.append(np.searchsorted(self._grid.horizons, self._grid.marks[1:]), self._main_time)
        return self._table.filter(np.isin(np.arange(self._table.height) % len(self._times), positions)).drop(
            "p_value"
        )

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        """At every time, each strategy with the last."""
        n = len(self._times)
        return [(a * n + t, b * n + t) for a, b in self._panels.pairs for t in range(n)]

    @cached_property
    def comparisons(self) -> pl.DataFrame:
        """At every time: restricted mean survival, and each strategy against the last."""
        n, survival = len(self._times), restricted_means(self._risks, self._areas)
        means = table_of(np.repeat(self._names, n).tolist(), survival).with_columns(
            p_value=pl.lit(None, pl.Float64)
        )
        measures = {"restricted_mean": means}
        if versus := [
            f"{self._names[a]} against {self._names[b]}" for a, b in self._panels.pairs for _ in range(n)
        ]:
            measures = {
                "difference": comparison_of(versus, self._risks, self._pairs, "difference"),
                "ratio": comparison_of(versus, self._risks, self._pairs, "ratio"),
                **measures,
                "restricted_mean_difference": comparison_of(versus, survival, self._pairs, "difference"),
            }
        tables = [
            table.select(pl.lit(measure).alias("measure"), pl.all()) for measure, table in measures.items()
        ]
        firsts = [a for a, _ in self._panels.pairs]
        curves = [
            own
            for measure in measures
            for own in (range(self._panels.size) if measure == "restricted_mean" else firsts)
        ]
        return self._keyed(pl.concat(tables), curves)

    def at(self, time: Any = None) -> Derived:
        """Risks, differences, ratios and restricted mean survival at one time.

        By default that is the last of ``times=``, or else the last time at which each curve has 10 people at
        risk who follow its strategy.

        Examples
        --------
        >>> import counterpoise as cp
        >>> visits = cp.simulate(2000, outcome="event", seed=1)
        >>> model = cp.fit("a ~ C(t) * l + lag(a) + age * sex", visits, id="id", time="t")
        >>> result = cp.msm("event ~ C(t) + cum(a)", cp.weigh(model), family="binomial")
        >>> cp.risk_curves(result).at(3).table["measure"].unique(maintain_order=True).to_list()
        ['risk', 'difference', 'ratio', 'restricted_mean', 'restricted_mean_difference']
        """
        names = [show(label) for label in self._times]
        label = names[self._main_time] if time is None else show(time)
        if label not in names:
            more = "Ask for it with times=" if self._is_continuous else f"Choose from {listing(names)}"
            raise OptionError(f"The curves have no time {label}. {more}.")
        risks = self._table.drop("n").insert_column(
            1 + (self._panels.groups is not None), pl.lit("risk").alias("measure")
        )
        both = pl.concat(
            [risks, self.comparisons.rename(dict(zip(self.comparisons.columns, risks.columns, strict=True)))]
        )
        rows = both.filter(np.arange(both.height) % len(names) == names.index(label))
        notes = [*self._support(names.index(label)), LOG_SCALE]
        if not self._is_continuous:
            notes.append(
                f"Restricted means cover {self._grid.horizons[names.index(label)]:g} units of time, from "
                "the first visit to the end of this one's period, with a constant hazard within each period."
            )
        return Derived(
            self,
            f"{self._heading}, by {self._times.name} = {show(self._times[names.index(label)], 6)}",
            rows,
            [*notes, *self.notes],
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw the curves with pointwise 95% bands."""
        from counterpoise import style

        x = self._times.to_numpy() if self._is_continuous else np.arange(len(self._times))
        as_steps = self._is_continuous or self._analysis.outcome.request.family == "cox"
        with style.canvas(ax, 3.6 + (0.2 * len(self._names) if self._is_continuous else 0)) as ax:
            for i, name in enumerate(self._names):
                for key in self._panels.keys([i]):
                    name = f"{name}, {key.name} = {show(key[0])}"
                own = self._table.slice(i * len(x), len(x))
                risk, low, high = (own[column].to_numpy() for column in ("estimate", "conf_low", "conf_high"))
                # The reference comes last, and takes the colour that the first arm has in other plots.
                colour, text, known = (
                    style.colour((i + 1) % len(self._names)),
                    style.label(name, 28),
                    np.isfinite(risk),
                )
                # The last step needs some width, or its interval would not show.
                band = (
                    [np.append(x, x[-1] + 0.25), np.append(low, low[-1]), np.append(high, high[-1])]
                    if as_steps and not self._is_continuous
                    else [x, low, high]
                )
                ax.fill_between(
                    *band, step="post" if as_steps else None, color=colour, alpha=0.15, linewidth=0
                )
                if self._is_continuous:
                    ax.step([0, *x[known]], [0, *risk[known]], where="post", color=colour, label=text)
                    self._numbers_at_risk(ax, i, colour)
                else:
                    marks = "o-" if len(x) <= 20 else "-"
                    drawstyle = "steps-post" if as_steps else "default"
                    ax.plot(x, risk, marks, drawstyle=drawstyle, markersize=3, color=colour, label=text)
            ax.set(
                xlabel=style.label(self._times.name),
                ylabel="Risk (95% interval)",
                title=self._titled(style.label(self._heading, 70)),
                ylim=(0, None),
            )
            if not self._is_continuous:
                style.time_ticks(ax.xaxis, [show(label) for label in self._times], self._times.name)
            style.legend(ax)
            return ax.figure

    def _numbers_at_risk(self, ax: Any, curve: int, colour: str) -> None:
        marks, below = (
            self._grid.marks,
            {"xytext": (0, -42 - 12 * curve), "textcoords": "offset points", "color": colour},
        )
        ax.set_xticks(marks)
        for mark, n in zip(
            marks, self._sizes[curve, np.searchsorted([0, *self._grid.horizons], marks)], strict=True
        ):
            ax.annotate(f"{n:,}", (mark, 0), xycoords=("data", "axes fraction"), ha="center", **below)
        ax.annotate("at risk", (1.03, 0), xycoords="axes fraction", **below)


def numbers_at_risk(analysis: Analysis, clock: Clock, panels: Panels, grid: Grid) -> Array:
    """For each cell, how many people are at risk at 0 and at each of the grid's times."""
    times = np.append(0, grid.horizons)
    return analysis.cohort.total(
        lambda part: np.array([clock.still_at_risk(part, own, times) for own in panels.followers(part)])
    )
