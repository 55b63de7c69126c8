"""Describe weights: their spread by time and arm, and the rows with the largest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.quantiles import quantiles
from counterpoise.data.times import Times
from counterpoise.entry import check_number
from counterpoise.formula.evaluate import Scope
from counterpoise.formula.expression import Node
from counterpoise.models.fitted import Fitted
from counterpoise.reading.values import Labels, show
from counterpoise.result import Array, with_keys
from counterpoise.weighting.recipes import Truncated, Weighing

_QUANTILES = {"min": 0, "p01": 0.01, "p25": 0.25, "median": 0.5, "p75": 0.75, "p99": 0.99, "max": 1}


def by_time_and_arm(cohort: Cohort, weighing: Weighing, truncations: Sequence[Truncated]) -> pl.DataFrame:
    """The positive weights' size and spread."""
    ledger = weighing.ledger
    arms = (ledger.response.arms if ledger.response else ()) or ("all",)

    def split(part: Partition, values: Array) -> list[Array]:
        arm = np.zeros(len(part))
        if len(arms) > 1:
            arm = ledger.treatment(part)
            if np.isnan(arm).any():  # a treatment that is recorded only where it is decided
                arm = np.nan_to_num(
                    np.where(np.isnan(arm), ledger.arms(part) if ledger.one_decision else 0, arm)
                )
        arm = np.where(weighing.values(part) > 0, arm, -1)
        spans = map(slice, part.rows.bounds[:-1], part.rows.bounds[1:])
        return [values[span].compress(arm[span] == a) for span in spans for a in range(len(arms))]

    def groups(part: Partition) -> list[Array]:
        return part.remember(
            weighing, "groups", lambda: [np.sort(w) for w in split(part, weighing.values(part))]
        )

    cuts = quantiles(cohort, groups, list(_QUANTILES.values()))

    def sums(part: Partition) -> Array:
        clipped = [0] * len(cuts)
        if truncations:
            clipped = [
                own.sum() for own in split(part, np.any([t.clipped(part) for t in truncations], axis=0))
            ]
        tops = [
            w[np.searchsorted(w, cut, side="right") :]
            for w, cut in zip(groups(part), cuts[:, -2], strict=True)
        ]
        return np.array(
            [
                (len(w), w.sum(), w @ w, len(top), top.sum(), c)
                for w, top, c in zip(groups(part), tops, clipped, strict=True)
            ],
            dtype=float,
        )

    totals = cohort.total(sums)
    filled = np.flatnonzero(totals[:, 0])
    (n, total, squares, n_top, top, clipped), cuts = totals[filled].T, cuts[filled]
    columns = {
        "arm": np.array(arms)[filled % len(arms)],
        "n": n.astype(int),
        "mean": total / n,
        **dict(zip(_QUANTILES, cuts.T, strict=True)),
        "ess": total**2 / squares,
        # Rows at the 99th percentile make the count up to exactly 1%.
        "top_1_percent": (top + (n / 100 - n_top) * cuts[:, -2]) / total,
        **({"clipped": clipped / n} if truncations else {}),
    }
    return with_keys(cohort.times.column(filled // len(arms)), pl.DataFrame(columns))


def largest(cohort: Cohort, weighing: Weighing, fitted: Fitted, n: int) -> pl.DataFrame:
    """The heaviest rows."""
    check_number("n", n, 1, 1e6, whole=True)
    id_name, nodes = cohort.id, [fitted.response.node, *fitted.design.formula.atoms]

    def heaviest(part: Partition) -> pl.DataFrame:
        weights = weighing.values(part)
        rows = np.argpartition(-weights, min(n, len(part)) - 1)[:n]
        chance = part.spread(fitted.sample.rows(part), np.exp(fitted.log_density(part)), np.nan)
        table = pl.DataFrame({"probability": chance[rows], "weight": weights[rows]}, nan_to_null=True)
        return describe_rows(fitted.sample.scope(part), rows, id_name, nodes, table)

    return pl.concat(cohort.map(heaviest)).sort(["weight", "row"], descending=[True, False]).head(n)


def describe_rows(
    scope: Scope, rows: Array, id_name: str | None, nodes: Sequence[Node], table: pl.DataFrame
) -> pl.DataFrame:
    """A table about some rows, with each one's position, id, time and variables in front."""
    part = scope.part
    keys = [part.layout.ids.gather(part.rows.person[rows]).alias(id_name)] if id_name else []
    keys += part.times.column(part.rows.time[rows])
    for node in (node for node in nodes if node.text not in (part.times.name, id_name)):
        values = scope.value(node)[rows]
        if isinstance(values, Labels):
            keys.append(pl.Series(node.text, [*values.levels, None], dtype=pl.String).gather(values.codes))
        else:
            keys.append(pl.Series(node.text, values, nan_to_null=True))
    return with_keys(keys, table.with_columns(row=part.layout.source_rows[rows])).select(
        "row", pl.exclude("row")
    )


def plot(table: pl.DataFrame, times: Times, ax: Any) -> Any:
    """Boxes from the quartiles, whiskers from the 1st and 99th percentiles, and a dot at each extreme."""
    from counterpoise import style

    arms = sorted(set(table["arm"])) if times.name else table["arm"].to_list()
    with style.canvas(ax, 3.4) as ax:
        for i, arm in enumerate(arms):
            own = table.filter(pl.col("arm") == arm)
            x = [times.names.index(show(t)) for t in own[:, 0]] if times.name else [i]
            name = style.label(f"Arm {arm}", 20) if times.name and len(arms) > 1 else None
            series = i, len(arms) if times.name else 1
            drawn = style.ranges(ax, x, own["p01", "p25", "median", "p75", "p99"], series, name)
            ax.plot(drawn, own["min"], ".", drawn, own["max"], ".", color=style.colour(i), markersize=3)
        ax.axhline(1, color=style.GREY, linewidth=0.8, zorder=0)
        style.time_ticks(ax.xaxis, times.names if times.name else arms, times.name or "Arm")
        if not times.name:
            ax.set_xlim(-0.7, len(arms) - 0.3)
        style.log_axis(ax, "y")
        style.legend(ax)
        ax.set(ylabel="Weight", title="Weights: quartiles, 1st to 99th percentile, and extremes")
        return ax.figure
