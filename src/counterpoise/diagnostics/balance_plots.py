"""Love plots, heat maps and distributions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.times import Times
from counterpoise.diagnostics.distributions import Steps
from counterpoise.reading.values import show

MOST_TERMS = 100
_AXES = {"smd": "standardised mean difference", "correlation": "correlation with the dose"}


def _worst_terms(table: pl.DataFrame, *measures: str) -> tuple[list[str], str]:
    """The terms to draw, in the table's order, and a line for the title if some are left out."""
    sizes = table.group_by("term", maintain_order=True).agg(
        pl.col("flagged").any(), size=pl.max_horizontal(pl.col(measures).abs()).max().fill_null(-1)
    )
    kept = set(sizes.sort("flagged", "size", descending=True, maintain_order=True)["term"][:MOST_TERMS])
    when = ", before or after weighting" if len(measures) > 1 else ""
    remark = f"\n(the worst {MOST_TERMS} of {sizes.height:,} terms{when})" * (sizes.height > MOST_TERMS)
    return [term for term in sizes["term"] if term in kept], remark


def love(
    worst: pl.DataFrame, measure: str, threshold: float, is_summary: bool, over_times: bool, ax: Any
) -> Any:
    """Absolute imbalance before and after weighting, the largest at the top."""
    from counterpoise import style

    terms, remark = _worst_terms(worst, f"{measure}_unweighted", measure)
    table = worst.filter(pl.col("term").is_in(terms)).sort(
        pl.col(f"{measure}_unweighted").abs(), descending=True, nulls_last=True
    )
    before, after = (table[name].abs().to_numpy() for name in (f"{measure}_unweighted", measure))
    rows, flagged = np.arange(table.height), table["flagged"].to_numpy()
    with style.canvas(ax, style.height_for(terms)) as ax:
        ax.hlines(rows, before, after, color="#DDDDDD", linewidth=1, zorder=1)
        ax.plot(
            before,
            rows,
            "o",
            color=style.GREY,
            markerfacecolor="white",
            markersize=5,
            label="Unweighted",
            clip_on=False,
        )
        large = table["large"].to_numpy() & ~flagged
        for chosen, marker, colour, label in (
            (~flagged & ~large, "o", style.BLUE, "Weighted"),
            (large, "s", style.ORANGE, f"Above {threshold:g}"),
            (flagged, "D", style.RED, "Flagged at some time" if over_times else "Flagged"),
        ):
            if chosen.any():
                ax.plot(
                    after[chosen],
                    rows[chosen],
                    marker,
                    color=colour,
                    markersize=5,
                    label=label,
                    clip_on=False,
                )
        ax.axvline(threshold, color=style.GREY, linewidth=0.8, linestyle="--")
        style.row_labels(ax, table["term"].to_list())
        ax.set(xlim=(0, None), title=f"Covariate balance{' over all times' if over_times else ''}{remark}")
        ax.set_xlabel(f"{'Largest absolute' if is_summary else 'Absolute'} {_AXES[measure]}")
        style.legend(ax)
        return ax.figure


def heatmap(table: pl.DataFrame, measure: str, times: Times, threshold: float, ax: Any) -> Any:
    """Terms by time. A cell with nothing to compare is grey."""
    from counterpoise import style

    terms, remark = _worst_terms(table, measure)
    grid, flagged = np.full((len(terms), len(times)), np.nan), np.zeros((len(terms), len(times)), dtype=bool)
    rows, columns = {term: i for i, term in enumerate(terms)}, {name: i for i, name in enumerate(times.names)}
    drawn = table.filter(pl.col("term").is_in(terms)).drop_nulls(measure).sort(pl.col(measure).abs())
    for time, term, value, flag in drawn.select(pl.nth(0), "term", measure, "flagged").iter_rows():
        grid[rows[term], columns[show(time)]] = value
        flagged[rows[term], columns[show(time)]] |= flag
    with style.canvas(ax, max(2.4, style.height_for(terms))) as ax:
        reach = float(np.clip(np.nanmax(np.abs(grid), initial=0), 0.4, 1))
        ax.set_facecolor("#CCCCCC")
        image = ax.imshow(grid, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto", interpolation="none")
        ax.scatter(
            *np.nonzero((np.abs(grid) > threshold) & ~flagged)[::-1],
            s=min(16, 600 / len(times)),
            color="white",
            edgecolors="black",
            linewidths=0.5,
        )
        ax.scatter(
            *np.nonzero(flagged)[::-1],
            s=min(16, 600 / len(times)),
            color="black",
            edgecolors="white",
            linewidths=0.4,
        )
        style.row_labels(ax, terms)
        style.time_ticks(ax.xaxis, times.names, times.name)
        bar = ax.figure.colorbar(image, ax=ax, extend="both", shrink=min(1, 14 / len(terms)), anchor=(0, 1))
        bar.set_label("SMD" if measure == "smd" else "Correlation")
        key = f"○ above {threshold:g}   ● flagged   grey: no value"
        ax.set_title(f"Balance after weighting{remark}\n{key}")
        return ax.figure


def distribution(curves: Sequence[Steps], term: str, arms: Sequence[str], ax: Any) -> Any:
    """Each arm's distribution function: dashed before weighting, solid after."""
    from counterpoise import style

    with style.canvas(ax) as ax:
        for (values, running), name, dashes in zip(
            curves, ("unweighted", "weighted"), ("--", "-"), strict=True
        ):
            for i, arm in enumerate(arms):
                if running[i, -1] > 0:
                    shares, text = [0, *running[i] / running[i, -1]], style.label(f"Arm {arm}, {name}", 24)
                    ax.step(
                        [values[0], *values],
                        shares,
                        dashes,
                        where="post",
                        color=style.colour(i),
                        linewidth=1.4 - 0.6 * (dashes == "--"),
                        label=text,
                    )
        ax.set(xlabel=style.label(term, 70), ylabel="Share at or below", title="Distribution by arm")
        style.legend(ax)
        return ax.figure
