"""The score's distribution in each arm, and who lies outside the common support."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.data.quantiles import quantiles
from counterpoise.entry import public
from counterpoise.errors import OptionError
from counterpoise.models.model import Model, observed_fit
from counterpoise.models.model_fit import ModelFit
from counterpoise.reading.values import show
from counterpoise.result import Array, Result, with_keys

_BINS = 40
_QUANTILES = {"min": 0, "p25": 0.25, "median": 0.5, "p75": 0.75, "max": 1}


@dataclass(frozen=True, eq=False, repr=False)
class Overlap(Result):
    """The score by time and arm. `outside` counts rows beyond the range that all arms share at that time."""

    _heading: str
    _rows: pl.DataFrame
    _remarks: Sequence[str]
    _model: ModelFit
    _is_outside: Callable[[Partition], Array]

    @property
    def outside(self) -> Array:
        """Whether each row lies outside the common support, in the caller's order."""
        sample, test = self._model.fitted.sample, self._is_outside
        return self._model.cohort.gather(lambda part: part.spread(sample.rows(part), test(part)))

    def plot(self, ax: Any = None) -> Any:
        """Draw histograms for one decision between two arms, and ranges by time or by arm otherwise."""
        from counterpoise import style

        model, table = self._model, self._rows
        arms, name = model.fitted.response.arms, model.fitted.response.node.text
        with style.canvas(ax) as ax:
            if model.one_decision and len(arms) == 2:
                self._histograms(ax)
            else:
                if len(arms) > 2 and not model.one_decision:
                    table = table.filter(pl.col("score") == arms[-1])
                places = table[:, 0].unique(maintain_order=True).to_list()
                for i, arm in enumerate(arms):
                    own = table.filter(pl.col("arm") == arm)
                    x = [places.index(value) for value in own[:, 0]]
                    style.ranges(
                        ax, x, own[list(_QUANTILES)], (i, len(arms)), style.label(f"{name} = {arm}", 20)
                    )
                style.time_ticks(
                    ax.xaxis,
                    list(map(show, places)),
                    "Probability of arm" if model.one_decision else table.columns[0],
                )
                ax.set_ylabel(
                    "Score" if model.one_decision else style.label(f"Probability that {name} = {arms[-1]}")
                )
                ax.set(title="Scores by arm: quartiles and range", ylim=(0, None))
            style.legend(ax)
            return ax.figure

    def _histograms(self, ax: Any) -> None:
        from counterpoise import style

        fitted, response = self._model.fitted, self._model.fitted.response
        edges = np.linspace(0, min(1, 1.05 * self._rows["max"].to_numpy().max()), _BINS + 1)
        counts = self._model.cohort.total(
            lambda part: np.array(
                [np.histogram(fitted.shares(part)[1][fitted.observed(part) == a], edges)[0] for a in (0, 1)]
            )
        )
        for arm in (1, 0):
            shares, name = (
                counts[arm] / max(counts[arm].sum(), 1),
                style.label(f"{response.node.text} = {response.arms[arm]}", 20),
            )
            ax.stairs(
                shares * (2 * arm - 1), edges, fill=True, color=style.colour(arm), alpha=0.85, label=name
            )
        for bound in (self._rows["min"].max(), self._rows["max"].min()):
            ax.axvline(bound, color=style.GREY, linewidth=0.8, linestyle="--")
        ax.yaxis.set_major_formatter(lambda share, _: f"{100 * abs(share):g}%")
        ax.set(
            xlabel="Score", ylabel="Share of the arm", title="Scores by arm, with the common support dashed"
        )


@public
def overlap(model: Model) -> Overlap:
    """Describe the score in each arm at each time, and count who lies outside the common support.

    Parameters
    ----------
    model : Model

    Returns
    -------
    Overlap
        With several arms, `score` says whose probability a row describes.

    Examples
    --------
    >>> import counterpoise as cp
    >>> cp.overlap(cp.fit("a ~ l", cp.simulate(500, times=1, seed=1))).table["arm"].to_list()
    ['0', '1']
    """
    fit = observed_fit(model)
    fitted, cohort, pooled = fit.fitted, fit.cohort, fit.one_decision
    arms = fitted.response.arms
    if not arms:
        raise OptionError(
            "Overlap compares arms, and a dose has none. Look at cp.balance and the weights' table."
        )
    scored = slice(len(arms) == 2, None)
    shape = (1 if pooled else len(cohort.times), len(arms[scored]), len(arms))

    def groups(part: Partition) -> list[Array]:
        def split() -> list[Array]:
            bounds, scores, arm = (
                fitted.sample.rows(part).bounds,
                fitted.shares(part)[scored],
                fitted.observed(part),
            )
            spans = [slice(None)] if pooled else map(slice, bounds[:-1], bounds[1:])
            return [
                np.sort(own[span].compress(arm[span] == a))
                for span in spans
                for own in scores
                for a in range(len(arms))
            ]

        return part.remember(groups, "scores", split)

    cuts = quantiles(cohort, groups, list(_QUANTILES.values())).reshape(*shape, -1)
    # Rounding must not put a tied score outside. A time that lacks an arm has no support to be outside of.
    low, high = cuts[..., 0].max(axis=2) * (1 - 1e-10), cuts[..., -1].min(axis=2) * (1 + 1e-10)

    def counts(part: Partition) -> Array:
        bounds = zip(groups(part), np.repeat(low, len(arms)), np.repeat(high, len(arms)), strict=True)
        return np.array(
            [(len(scores), np.count_nonzero((scores < a) | (scores > b))) for scores, a, b in bounds]
        )

    def is_outside(part: Partition) -> Array:
        group, scores = fitted.sample.rows(part).time * (not pooled), fitted.shares(part)[scored]
        return np.asarray(((scores < low[group].T) | (scores > high[group].T)).any(axis=0))

    (n, outside), (group, score, arm) = cohort.total(counts).T, np.indices(shape).reshape(3, -1)
    columns = {
        "arm": np.array(arms)[arm],
        "n": n,
        **dict(zip(_QUANTILES, cuts.reshape(len(n), -1).T, strict=True)),
        "outside": outside,
    }
    table = pl.DataFrame(
        {"score": np.array(arms)[score], **columns} if len(arms) > 2 else columns, nan_to_null=True
    )
    table = with_keys([] if pooled else cohort.times.column(group), table).filter(
        fit.fitted.design.active[group] | pooled
    )
    lacking = np.unique(group[(n == 0) & fitted.design.active[group]])
    notes = [f"An arm is absent at {cohort.times.describe(lacking)}."] if len(lacking) and not pooled else []
    return Overlap(f"Overlap of the scores for `{fitted.response.node.text}`", table, notes, fit, is_outside)
