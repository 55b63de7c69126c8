"""Mean outcomes under several treatments, and the differences or ratios between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl

from counterpoise.effects.analysis import Estimated
from counterpoise.effects.msm import Msm
from counterpoise.errors import OptionError
from counterpoise.inference.estimates import Estimates
from counterpoise.inference.intervals import comparison_of, table_of
from counterpoise.result import Array

LOG_SCALE = "A ratio's std_error is on the log scale."
Scale = Literal["difference", "ratio", "odds_ratio"]


@dataclass(frozen=True, eq=False, repr=False)
class Effect(Estimated):
    """Mean outcomes, followed by their comparison. A ratio's `std_error` is on the log scale."""

    _heading: str
    _rows: pl.DataFrame
    _scale: str
    _means: Estimates
    _pairs: Sequence[tuple[int, int]]
    _model: Msm | None = None  # behind a contrast

    @property
    def notes(self) -> tuple[str, ...]:
        own = ["n is how many people followed the strategy."] if self._model else []
        own += [] if self._scale == "difference" else [LOG_SCALE]
        return self._notes_with(*self._means.compared(self._pairs, self._scale).notes, *own)

    @property
    def comparisons(self) -> pl.DataFrame:
        """The rows of the table that compare."""
        return self._rows.filter(pl.col("n").is_null()).drop("n")

    def plot(self, ax: Any = None) -> Any:
        """Draw the comparisons with their intervals."""
        from counterpoise import style

        table = self.comparisons
        keys = table.columns[: table.columns.index("term")]
        names = [
            ", ".join(
                [f"{key}: {row[key]}" for key in keys]
                + [row["term"]] * (not keys or row["term"] != self._scale)
            )
            for row in table.iter_rows(named=True)
        ]
        with style.canvas(ax, style.height_for(names) + 0.3) as ax:
            style.forest(ax, names, table, self._scale.replace("_", " "), self._scale != "difference")
            ax.set_title(self._titled(style.label(self._heading, 60)))
            return ax.figure


def effect_table(
    means: Estimates,
    names: Sequence[str],
    sizes: Array,
    pairs: Sequence[tuple[int, int]],
    labels: Sequence[str],
    scale: str,
) -> pl.DataFrame:
    """The means, with how many people are behind each, and then their comparisons."""
    if scale != "difference" and ((means.values < 0) | ((means.values > 1) & (scale == "odds_ratio"))).any():
        needs = "positive means" if scale == "ratio" else "risks between 0 and 1"
        raise OptionError(
            f'scale="{scale}" needs {needs}, and these run from {np.nanmin(means.values):.4g} to '
            f'{np.nanmax(means.values):.4g}. Use "difference".'
        )
    top = table_of(names, means).with_columns(
        p_value=pl.lit(None, pl.Float64), n=pl.Series(sizes, dtype=pl.Int64)
    )
    return pl.concat([top, comparison_of(labels, means, pairs, scale)], how="diagonal")
