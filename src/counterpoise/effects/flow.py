"""What became of every row and every person, from the table to the analysis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import polars as pl

from counterpoise.data.status import Status
from counterpoise.effects.analysis import analysis_of
from counterpoise.effects.copies_flow import CopiesFlow, flow_of_copies
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.means import Effect
from counterpoise.effects.msm import Msm
from counterpoise.entry import public
from counterpoise.errors import count
from counterpoise.notes import about
from counterpoise.protocol.questions import count_statuses
from counterpoise.result import Table
from counterpoise.weighting.weights import Weights, scheme_of

_REASONS = {
    Status.OUTSIDE_SUBSET: "outside the subset",
    Status.NEVER_ELIGIBLE: "never eligible",
    Status.BEFORE_TIME_ZERO: "before time zero",
    Status.AFTER_EVENT: "after the event",
    Status.GAP: "cut by a gap",
    Status.MISSING_VALUE: "cut by a missing value",
    Status.TRIMMED: "trimmed",
    Status.UNMATCHED: "unmatched",
    Status.LOST: "lost",
    Status.NO_WEIGHT: "given no weight",
    Status.ANALYSED: "analysed",
}


@dataclass(frozen=True, eq=False, repr=False)
class Flow(Table):
    """A row for each status. `rows` adds up to the rows of the table, and `people` to its people."""

    def plot(self, ax: Any = None) -> Any:
        """Draw the flow diagram."""
        from counterpoise import style

        table = self._rows
        is_long = table["rows"].sum() > table["people"].sum()

        def size(people: int, rows: int) -> str:
            texts = [count(people, "person", "people")] if people else []
            return ", ".join([*texts, count(rows, "row")] if is_long else texts)

        *reasons, (_, rows, people, _) = table.rows()
        box = {"boxstyle": "round,pad=0.6", "facecolor": "white", "edgecolor": style.GREY}
        arrow = {"arrowstyle": "-|>", "color": style.GREY, "shrinkA": 0, "shrinkB": 6}
        with style.canvas(ax, 1.9 + 0.55 * len(reasons)) as ax:
            bottom = len(reasons) + 1
            ax.annotate("", (0.2, bottom - 0.3), (0.2, 0), arrowprops=arrow)
            whole = size(table["people"].to_numpy().sum(), table["rows"].to_numpy().sum())
            ax.text(0.2, 0, f"In the data\n{whole}", bbox=box, ha="center", va="center")
            ax.text(
                0.2,
                bottom,
                f"Analysed\n{size(people, rows)}",
                bbox=box | {"edgecolor": style.BLUE},
                ha="center",
                va="center",
            )
            for place, (status, rows, people, shortened) in enumerate(reasons, 1):
                others = f"; {count(shortened, 'history', 'histories')} shortened" if shortened else ""
                ax.annotate("", (0.45, place), (0.2, place), arrowprops=arrow)
                ax.text(
                    0.45, place, f"{status.capitalize()}\n{size(people, rows)}{others}", bbox=box, va="center"
                )
            ax.set(xlim=(0, 1), ylim=(bottom + 0.6, -0.6), title=self._heading)
            ax.set_axis_off()
            return ax.figure


@public
def flow(result: Weights | Msm | Effect | RiskCurves) -> Flow | CopiesFlow:
    """Count the rows and people that are analysed, and the others by the one reason why not.

    Parameters
    ----------
    result : Weights, Msm, Effect or RiskCurves

    Returns
    -------
    Flow
        With `status` and `rows`. `people` counts those who are analysed, or are left out wholly for that
        reason. `shortened` counts those who lose only some of their rows to it. For clones and trials, the
        table has a row for each strategy, and counts its people, copies, initiators, deviations, losses and
        events.

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ l + age", cp.simulate(500, times=1, seed=1), subset="age < 65")
    >>> cp.flow(cp.weigh(model)).table["status"].to_list()
    ['outside the subset', 'analysed']
    """
    scheme = scheme_of(result) if isinstance(result, Weights) else analysis_of(result).scheme
    rows, wholly, partly = count_statuses(scheme.protocol, (scheme.original or scheme).weighing.values)
    shown = [status for status in _REASONS if rows[status] or status is Status.ANALYSED]
    table = pl.DataFrame(
        {
            "status": [_REASONS[status] for status in shown],
            "rows": rows[shown],
            "people": wholly[shown],
            "shortened": partly[shown],
        }
    )
    notes = [] if isinstance(result, Weights) else about(analysis_of(result).remarks, "follow-up")
    if scheme.copies:
        left_out = [
            f"Of the data's rows, {status}: {n:,}." for status, n in table["status", "rows"].rows()[:-1]
        ]
        return flow_of_copies(
            scheme, None if isinstance(result, Weights) else analysis_of(result).outcome, [*left_out, *notes]
        )
    return Flow("Who was analysed", table, notes)
