"""Mean outcomes under several treatments, and the differences or ratios between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl

from counterpoise.effects.analysis import Estimated, analysis_of
from counterpoise.effects.msm import Msm
from counterpoise.effects.panels import Panels, describe_test, subgroup_test
from counterpoise.effects.standardise import doubt_model
from counterpoise.effects.trust import doubt_few_followers
from counterpoise.errors import OptionError
from counterpoise.explain.hypotheses import Test
from counterpoise.inference.estimates import Estimates
from counterpoise.inference.intervals import comparison_of, table_of
from counterpoise.notes import Note
from counterpoise.protocol.outcomes import Outcome
from counterpoise.result import Array, with_keys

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
    _panels: Panels
    _model: Msm | None = None  # behind a contrast
    _when: int = 0

    @property
    def notes(self) -> tuple[str, ...]:
        own = (
            ["n is how many people followed the strategy."]
            if self._model or self._analysis.scheme.copies
            else []
        )
        own += [] if self._scale == "difference" else [LOG_SCALE]
        own += competing_note(self._analysis.outcome)
        if self._panels.groups is not None:
            own += describe_test(self.subgroup_test, self._scale.replace("_", " "))
        return self._notes_with(*self._means.compared(self._pairs, self._scale).notes, *own)

    @property
    def comparisons(self) -> pl.DataFrame:
        """The rows of the table that compare."""
        return self._rows.filter(pl.col("n").is_null()).drop("n")

    @property
    def subgroup_test(self) -> Test:
        """With ``by=``, the test that the effect is the same in every subgroup."""
        return subgroup_test(
            self._panels, self._means.compared(self._pairs, self._scale), self._scale.replace("_", " ")
        )

    def _doubts(self) -> list[Note]:
        if self._analysis.inference.plan.options.sequential:
            return [*super()._doubts(), *doubt_few_followers(self._analysis.scheme, self._when)]
        if self._model is None:
            return super()._doubts()
        analysis, model = analysis_of(self._model), self._model._outcome_model
        return [*super()._doubts(), *doubt_model(analysis, model, self._panels.strategies, self._when)]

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
    panels: Panels,
    sizes: Array,
    pairs: Sequence[tuple[int, int]],
    scale: str,
    labels: Sequence[str] = (),
) -> pl.DataFrame:
    """The means, with how many people are behind each, and then their comparisons."""
    if scale != "difference" and ((means.values < 0) | ((means.values > 1) & (scale == "odds_ratio"))).any():
        needs = "positive means" if scale == "ratio" else "risks between 0 and 1"
        raise OptionError(
            f'scale="{scale}" needs {needs}, and these run from {np.nanmin(means.values):.4g} to '
            f'{np.nanmax(means.values):.4g}. Use "difference".'
        )
    names = panels.names
    labels = labels or [
        scale if len(panels.strategies) == 2 else f"{scale}: {names[a]} against {names[b]}" for a, b in pairs
    ]
    top = table_of(names, means).with_columns(
        p_value=pl.lit(None, pl.Float64), n=pl.Series(sizes, dtype=pl.Int64)
    )
    table = pl.concat([top, *([comparison_of(labels, means, pairs, scale)] if pairs else [])], how="diagonal")
    cells = np.array([*range(panels.size), *(a for a, _ in pairs)])
    return with_keys(panels.keys(cells), table)[np.argsort(cells // len(panels.strategies), kind="stable")]


def competing_note(outcome: Outcome) -> list[str]:
    """Whether a risk is with a competing event present, or removed."""
    if competing := outcome.request.competing:
        return [
            f"These are the risks with the competing event `{competing.text}` present (the cumulative "
            "incidence)."
        ]
    removed = "If a competing event was treated as censoring, these are the risks with that event removed."
    return [removed] if outcome.is_hazard else []
