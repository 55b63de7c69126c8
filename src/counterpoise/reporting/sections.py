"""Lay a report's results out as sections of tables and plots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl

from counterpoise.diagnostics.balance import Balance
from counterpoise.diagnostics.followers import FollowerBalance
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.msm import Msm
from counterpoise.errors import code
from counterpoise.explain.odds_result import OddsRatios
from counterpoise.formula.learn import Categories
from counterpoise.models.model import Model, fit_of
from counterpoise.notes import apart_from
from counterpoise.reading.values import show
from counterpoise.reporting.contents import Contents
from counterpoise.result import Result

MOST_ROWS = 40
_MOST_ODDS_PLOTS = 6
_MODELS = ("fit", "other_fit", "censoring_fit", "msm")


class Exhibit(NamedTuple):
    """A table, a plot, or both."""

    name: str
    caption: str
    table: pl.DataFrame | None
    notes: Sequence[str] = ()
    draw: Callable[[], Any] | None = None
    detail: str = ""


class Section(NamedTuple):
    """Exhibits under a heading, with a line on how to read them."""

    heading: str
    guide: str
    exhibits: list[Exhibit]
    absent: list[str]


def _cut(table: pl.DataFrame, most: int) -> tuple[pl.DataFrame, list[str]]:
    """A table's first rows, and a note if it has more."""
    return table.head(most), [f"The first {most} of {table.height:,} rows are shown."] * (table.height > most)


def _exhibit(
    name: str,
    result: Result,
    table: pl.DataFrame | None = None,
    draw: Callable[[], Any] | None = None,
    aside: str = "",
    whole: bool = False,
) -> Exhibit:
    table = result.summary() if table is None else table
    if not whole:
        table, cut = _cut(table, MOST_ROWS)
        aside = " ".join([aside, *cut]).strip()
    blank = [own.name for own in table if own.null_count() == table.height and own.name != "estimate"]
    notes = apart_from(filter(None, (aside, *result.notes)), "table")
    caption, _, detail = result.title.partition("\n")
    if isinstance(result, Model | Msm):
        caption = (
            fit_of(result).kind
            if isinstance(result, Model)
            else f"Marginal structural model ({result._family})"
        )
        detail = f"{code(result.formula)} ({detail})"
    return Exhibit(name, caption, table.drop(blank), notes, draw, detail)


def _spaced(table: pl.DataFrame, most: int = 8) -> pl.DataFrame:
    """The rows of a few evenly spaced times."""
    times = table[:, 0].unique(maintain_order=True)
    kept = [round(i * (len(times) - 1) / (most - 1)) for i in range(most)]
    return table.filter(table[:, 0].is_in(times.gather(kept).implode()))


def _odds_ratios(found: Sequence[OddsRatios]) -> Iterator[Exhibit]:
    """Ratios that hold at all times share one table; each that changes gets a plot."""
    steady, changing = [], []
    for own in found:
        keys = ["term", *own._moderators]
        varies = (
            own._time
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
            where = ", ".join(f"{key} = {show(row[key], 4)}" for key in own._moderators)
            steady.append(
                {
                    "term": row["term"],
                    "at": where or None,
                    **{key: row[key] for key in ("estimate", "conf_low", "conf_high", "p_value")},
                }
            )
    if steady:
        table = pl.DataFrame(steady, infer_schema_length=None).rename({"estimate": "odds_ratio"})
        table, more = _cut(table.drop(["at"] * (table["at"].null_count() == table.height)), 2 * MOST_ROWS)
        yield Exhibit(
            "odds_ratios",
            "Odds ratios" + " that are the same at every time" * bool(found[0]._time),
            table,
            more,
        )
    for own in changing[:_MOST_ODDS_PLOTS]:
        yield Exhibit("odds_ratios", own.title, None, (), own.plot)
    for own in changing[_MOST_ODDS_PLOTS:]:
        table = _spaced(own.table, 4).drop("std_error", "probability_from", "probability_to", "difference")
        table, more = _cut(table, MOST_ROWS)
        yield Exhibit("odds_ratios", own.title, table, ["The table shows up to four of the times.", *more])


def _is_for_a_level(result: Model | Msm) -> list[bool]:
    """For each row of a model's table, whether it belongs to one level of a category."""
    if isinstance(result, Msm):
        design, coefficients = result._regression.problem.design, result._shown
    else:
        design = fit_of(result).shown
        coefficients = design.coefficients * fit_of(result).fitted.problem.family.k
    return [any(isinstance(design.state(factor), Categories) for factor in own.term) for own in coefficients]


def _from_result(name: str, result: Any, timed: bool) -> Exhibit:
    table = result.table
    if isinstance(result, Balance | FollowerBalance):
        summarised = table.height > result.summary().height
        aside = "The table shows each term where it is worst." * summarised
        return _exhibit(name, result, None, result.plot, aside, whole=True)
    if isinstance(result, RiskCurves):
        last = result.at().table[:, 1:].with_columns(pl.col("measure").str.replace_all("_", " "))
        return _exhibit(name, result.at(), last, result.plot, whole=True)
    if name in ("weigh", "overlap") and timed:
        some = _spaced(table, 6).drop("p25", "p75")
        return _exhibit(
            name,
            result,
            some,
            result.plot,
            "The table shows six of the times." * (some.height < table.height),
        )
    if name == "calibration":
        known = replace(result, _rows=table.drop_nulls("observed"))
        return _exhibit(
            name,
            result,
            (worst := known.summary().head(6).drop("z")),
            known.plot if worst.height else None,
            f"The table shows the {worst.height} of {table.height:,} strata that fit worst.",
        )
    if name in _MODELS and timed and table.height > MOST_ROWS:
        # The odds ratios and plots say more than a coefficient for each time.
        some = table.sort(pl.Series(_is_for_a_level(result)), maintain_order=True).head(12)
        return _exhibit(name, result, some, None, f"12 of {table.height:,} coefficients are shown.")
    return _exhibit(
        name,
        result,
        None,
        result.plot if name in ("flow", "weigh", "overlap", "sensitivity", "compare") else None,
        whole=name in ("effect", "contrast"),
    )


def _noting(exhibit: Exhibit, note: str | None) -> Exhibit:
    return exhibit._replace(notes=[note, *exhibit.notes]) if note else exhibit


_PLAN = (
    ("Target trial", "The trial that the analysis emulates.", ("protocol",)),
    (
        "Treatment model",
        ("Who was treated. With interactions, read the odds ratios and not the coefficients."),
        ("fit", "other_fit", "odds_ratios", "search"),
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
        ("balance", "other_balance"),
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
    ("Flow of participants", "", ("flow",)),
    ("Weights", "A few very large weights make an estimate unstable.", ("weigh",)),
    ("Effect", "", ("msm", "effect", "contrast", "risk_curves", "kaplan_meier", "subgroup_test")),
    (
        "Sensitivity",
        ("How far the estimate rests on its largest weights, and on there being no hidden confounder."),
        ("sensitivity", "e_value"),
    ),
    ("Specifications compared", "", ("compare",)),
)


def sections(contents: Contents) -> list[Section]:
    """The sections that have anything in them, in reading order."""
    laid_out, protocol = [], contents.scheme.protocol
    for heading, guide, names in _PLAN:
        exhibits: list[Exhibit] = []
        for name in names:
            results = contents.results.get(name, [])
            timed = protocol.cohort.time is not None and not (
                name == "overlap" and protocol.main.model.one_decision
            )
            exhibits += (
                _odds_ratios(results)
                if name == "odds_ratios"
                else [_noting(_from_result(name, own, timed), contents.withheld.get(own)) for own in results]
            )
        absent = [
            f"No {name.replace('_', ' ')}: {contents.absent[name]}"
            for name in names
            if name in contents.absent
        ]
        absent += [contents.left_out[name] for name in names if name in contents.left_out]
        if exhibits or absent:
            laid_out.append(
                Section(
                    "Censoring model" if heading == "Treatment model" and not protocol.decisions else heading,
                    guide,
                    exhibits,
                    absent,
                )
            )
    return laid_out
