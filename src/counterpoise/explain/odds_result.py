"""Odds ratios as a result, with their plot."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from counterpoise.reading.values import show
from counterpoise.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class OddsRatios(Result):
    """Odds ratios by time and by moderator."""

    _heading: str
    _rows: pl.DataFrame
    _time: str | None
    _moderators: list[str]
    _remarks: tuple[str, ...]

    def plot(self, ax: Any = None) -> Any:
        """Draw the ratios over time, or else over the moderators."""
        from counterpoise import style

        table = self._rows
        low, high, ratio = (table[name].to_numpy() for name in ("conf_low", "conf_high", "estimate"))
        several = ["term"] if table["term"].n_unique() > 1 else []
        over_time = self._time is not None and table[self._time].n_unique() > 1
        across = (
            self._time
            if over_time
            else next(
                (m for m in self._moderators if table[m].dtype.is_numeric() and table[m].n_unique() > 4), None
            )
        )
        keys = [key for key in (*several, *self._moderators) if key != across]
        names = np.array(
            [
                ", ".join(row[k] if k == "term" else f"{k} = {show(row[k], 4)}" for k in keys)
                for row in table.iter_rows(named=True)
            ]
        )
        with style.canvas(ax, 3.4 if across else style.height_for(list(names))) as ax:
            if across is None:
                style.forest(ax, [name or table["term"][0] for name in names], table, "odds ratio", True)
            else:
                ticks = table[across].unique(maintain_order=True).to_list()
                x = (
                    np.array([ticks.index(value) for value in table[across]])
                    if over_time
                    else table[across].to_numpy()
                )
                series = list(dict.fromkeys(names))
                for i, name in enumerate(series):
                    own, shift = names == name, over_time * 0.3 * ((i + 0.5) / len(series) - 0.5)
                    if len(ticks) > 30 or not over_time:
                        ax.fill_between(
                            x[own], low[own], high[own], color=style.colour(i), alpha=0.15, linewidth=0
                        )
                    else:
                        ax.vlines(x[own] + shift, low[own], high[own], color=style.colour(i), linewidth=1)
                    ax.plot(
                        x[own] + shift,
                        ratio[own],
                        "o-" if len(ticks) <= 30 else "-",
                        color=style.colour(i),
                        markersize=3.5,
                        linewidth=1,
                        label=style.label(name, 24),
                    )
                ax.axhline(1, color=style.GREY, linewidth=0.8)
                ax.set(xlabel=style.label(across), ylabel="Odds ratio (95% interval)")
                if over_time:
                    style.time_ticks(ax.xaxis, list(map(show, ticks)), across)
                style.legend(ax)
                style.log_axis(ax, "y")
            ax.set_title(style.label(self._heading, 70))
            return ax.figure
