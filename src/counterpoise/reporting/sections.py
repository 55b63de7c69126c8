"""Lay a report's results out as sections of tables and plots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import polars as pl

from counterpoise.data.values import show
from counterpoise.diagnostics.balance import Balance
from counterpoise.effects.curves import RiskCurves
from counterpoise.models.odds import OddsRatios
from counterpoise.reporting.contents import Contents
from counterpoise.result import Result

MOST_ROWS = 40
_MOST_ODDS_PLOTS = 4


class Exhibit(NamedTuple):
    """A table, a plot, or both."""

    name: str
    caption: str
    table: pl.DataFrame | None
    notes: Sequence[str] = ()
    draw: Callable[[], Any] | None = None


class Section(NamedTuple):
    """Exhibits under a heading, with a line on how to read them."""

    heading: str
    guide: str
    exhibits: list[Exhibit]
    absent: list[str]


def _exhibit(
    name: str, result: Result, table: pl.DataFrame | None = None, draw: Callable[[], Any] | None = None
) -> Exhibit:
    table = result.summary() if table is None else table
    more = [f"The first {MOST_ROWS} of {table.height:,} rows are shown."] * (table.height > MOST_ROWS)
    blank = [
        column.name for column in table if column.null_count() == table.height and column.name != "estimate"
    ]
    notes = [note for note in result.notes if ".table" not in note]
    return Exhibit(
        name, result.title.replace("\n", ". "), table.drop(blank).head(MOST_ROWS), [*more, *notes], draw
    )


def _spaced(table: pl.DataFrame, most: int = 8) -> pl.DataFrame:
    """The rows of a few evenly spaced times."""
    times = table[:, 0].unique(maintain_order=True)
    kept = [round(i * (len(times) - 1) / (most - 1)) for i in range(most)]
    return table.filter(table[:, 0].is_in(times.gather(kept).implode()))


def _odds_ratios(found: Sequence[OddsRatios]) -> Iterator[Exhibit]:
    """Ratios that hold at all times share one table; each that changes gets a plot."""
    steady, changing = [], []
    for own in found:
        keys = ["term", *own.moderators]
        varies = (
            own.time
            and own.table.select(
                (pl.col("estimate").round_sig_figs(8).drop_nulls().n_unique().over(keys) > 1).any()
            ).item()
        )
        if varies:
            changing.append(own)
            continue
        for row in (
            own.table.sort(pl.col("estimate").is_null(), maintain_order=True)
            .unique(keys, maintain_order=True, keep="first")
            .iter_rows(named=True)
        ):
            where = ", ".join(f"{key} = {show(row[key], 4)}" for key in own.moderators)
            steady.append(
                {
                    "term": row["term"],
                    "at": where or None,
                    **{key: row[key] for key in ("estimate", "conf_low", "conf_high", "p_value")},
                }
            )
    if steady:
        table = pl.DataFrame(steady, infer_schema_length=None).rename({"estimate": "odds_ratio"})
        more = [f"The first {2 * MOST_ROWS} of {table.height:,} rows are shown."] * (
            table.height > 2 * MOST_ROWS
        )
        table = table.drop(["at"] * (table["at"].null_count() == table.height)).head(2 * MOST_ROWS)
        yield Exhibit(
            "odds_ratios",
            "Odds ratios" + " that are the same at every time" * bool(found[0].time),
            table,
            more,
        )
    for own in changing[:_MOST_ODDS_PLOTS]:
        yield Exhibit("odds_ratios", own.title, None, (), own.plot)
    for own in changing[_MOST_ODDS_PLOTS:]:
        yield _exhibit(
            "odds_ratios",
            own,
            _spaced(own.table, 4).drop("std_error", "probability_from", "probability_to", "difference"),
        )


def _exhibits(name: str, result: Any, timed: bool) -> Iterator[Exhibit]:
    if isinstance(result, Balance):
        caption = result.title + ": each term where it is worst" * (
            result.table.height > result.worst.table.height
        )
        yield _exhibit(name, result, draw=result.plot)._replace(caption=caption)
    elif isinstance(result, RiskCurves):
        yield _exhibit(name, result.at(), result.at().table[:, 1:], result.plot)
    elif name in ("weigh", "overlap") and timed:
        table = _spaced(result.table, 6).drop("p25", "p75")
        exhibit = _exhibit(name, result, table, result.plot)
        yield exhibit._replace(
            notes=["The table shows six of the times."] * (table.height < result.table.height)
            + list(exhibit.notes)
        )
    elif name == "calibration":
        yield _exhibit(name, result, result.summary().head(6).drop("z"), result.plot)._replace(
            caption=f"{result.title}: the strata that fit worst"
        )
    elif name in ("fit", "censoring_fit", "msm"):
        table = result.table
        if (
            table.height > MOST_ROWS and timed
        ):  # the ratios and plots say more than a coefficient for each time
            table = table.sort(pl.col("term").str.contains("[T.", literal=True), maintain_order=True).head(12)
        exhibit = _exhibit(name, result, table)
        yield exhibit._replace(
            notes=[f"{table.height} of {result.table.height:,} coefficients are shown."]
            * (table.height < result.table.height)
            + list(exhibit.notes)
        )
    else:
        yield _exhibit(
            name, result, draw=result.plot if name in ("weigh", "overlap", "sensitivity", "compare") else None
        )


_PLAN = (
    (
        "Treatment model",
        ("Who was treated. With interactions, read the odds ratios and not the coefficients."),
        ("fit", "odds_ratios", "search"),
    ),
    (
        "Tests",
        ("Whether terms improve the fit. Balance, not a p-value, says whether they are needed."),
        ("common_slope_test", "joint_test"),
    ),
    (
        "Censoring",
        ("Who was lost, and whether the weights make those who stayed resemble them."),
        ("censoring_fit", "censoring_balance"),
    ),
    (
        "Balance",
        ("After weighting, the arms should look alike. Differences under 0.1 are usually taken as small."),
        ("balance",),
    ),
    (
        "Overlap and positivity",
        "Every kind of person needs a real chance of each treatment.",
        ("overlap", "positivity"),
    ),
    (
        "Calibration",
        ("Within each stratum, the model should predict about as much treatment as was seen."),
        ("calibration",),
    ),
    ("Weights", "A few very large weights make an estimate unstable.", ("weigh",)),
    ("Effect", "", ("msm", "effect", "contrast", "risk_curves", "kaplan_meier")),
    (
        "Sensitivity",
        ("How far the estimate rests on its largest weights, and on there being no hidden confounder."),
        ("sensitivity", "e_value"),
    ),
    ("Specifications compared", "", ("compare",)),
)


def sections(contents: Contents) -> list[Section]:
    """The sections that have anything in them, in reading order."""
    laid_out, weights = [], contents.weights
    for heading, guide, names in _PLAN:
        exhibits: list[Exhibit] = []
        for name in names:
            results = contents.results.get(name, [])
            timed = weights.cohort.time is not None and not (name == "overlap" and weights.model.one_decision)
            exhibits += (
                _odds_ratios(results)
                if name == "odds_ratios"
                else [e for own in results for e in _exhibits(name, own, timed)]
            )
        absent = [
            f"No {name.replace('_', ' ')}: {contents.absent[name]}"
            for name in names
            if name in contents.absent
        ]
        if exhibits or absent:
            laid_out.append(
                Section(
                    "Censoring model" if heading == "Treatment model" and not weights.treatment else heading,
                    guide,
                    exhibits,
                    absent,
                )
            )
    return laid_out
