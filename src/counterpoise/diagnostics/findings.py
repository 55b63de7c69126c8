"""Run every check, and rank what it finds."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.diagnostics.imbalance import LARGE
from counterpoise.diagnostics.misfit import (
    Finding,
    misfit,
)
from counterpoise.diagnostics.overlap import overlap
from counterpoise.diagnostics.positivity import failures
from counterpoise.entry import expect, public
from counterpoise.errors import count, printable
from counterpoise.formula.expression import column
from counterpoise.models.model import Model
from counterpoise.result import Array, Table
from counterpoise.weighting.recipes import TREATMENT
from counterpoise.weighting.weigh import focal_arm
from counterpoise.weighting.weights import Source, Weights

SEVERITIES = ("problem", "warning", "note")
_CAVEAT = (
    "These checks cover measured covariates only. No data can show that there is no unmeasured confounding."
)


@dataclass(frozen=True, eq=False, repr=False)
class Findings(Table):
    """Findings, the most serious first."""

    @property
    def has_problem(self) -> bool:
        """Whether any finding is both large and beyond sampling noise."""
        return "problem" in self.rows["severity"]

    def __repr__(self) -> str:
        lines = [
            textwrap.fill(
                f"{severity.upper():8} {check}: {printable(message)}", 100, subsequent_indent=" " * 9
            )
            for severity, check, message in self.rows.iter_rows()
        ]
        return "\n\n".join(part for part in (self.heading, "\n".join(lines), *self.remarks) if part)

    def plot(self, ax: Any = None) -> Any:
        """Draw how many findings each check gave."""
        from counterpoise import style

        checks = self.rows["check"].unique(maintain_order=True).to_list()
        with style.canvas(ax, style.height_for(checks) + 0.3) as ax:
            start = np.zeros(len(checks))
            for severity, colour in zip(SEVERITIES, (style.RED, style.ORANGE, style.GREY), strict=True):
                sizes = [self.rows.filter(check=check, severity=severity).height for check in checks]
                ax.barh(range(len(checks)), sizes, left=start, color=colour, label=severity)
                start += sizes
            style.row_labels(ax, checks)
            ax.set(
                xlabel="Findings",
                xticks=range(int(start.max(initial=1)) + 1),
                title=self.heading,
            )
            style.legend(ax)
            return ax.figure


@public
def diagnose(weights: Weights, *, event: str | None = None) -> Findings:
    """Check balance, calibration, overlap, positivity and the weights, for every model behind them.

    Parameters
    ----------
    weights : Weights
    event : str, optional
        The column of an event that ends follow-up, so that those who have it do not count as leaving.

    Returns
    -------
    Findings
        With `severity`, `check` and `message`. A ``"problem"`` is both large and beyond sampling noise.

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ C(t) + l + lag(a) + age * sex", cp.simulate(2000, seed=1), id="id", time="t")
    >>> "add `C(t):l`" in cp.diagnose(cp.weigh(model)).table["message"][0]
    True
    """
    expect(weights, Weights, "weights from cp.weigh")
    found = []
    for source in weights.sources:
        own = [
            *_positivity(weights, source),
            *misfit(weights, source),
            *_overlap(weights, source),
            *_size(weights, source.model),
        ]
        prefix = (
            ""
            if source.stage == TREATMENT
            else f"In the model of `{source.model.fitted.response.node.text}`: "
        )
        found += [finding._replace(message=prefix + finding.message) for finding in own]
    found = sorted(
        [*found, *_weights(weights), *_follow_up(weights, event)], key=lambda f: SEVERITIES.index(f.severity)
    )
    table = pl.DataFrame(found, dict.fromkeys(Finding._fields, pl.String), orient="row")
    sizes = [
        count(n, severity) for severity in SEVERITIES if (n := sum(f.severity == severity for f in found))
    ]
    return Findings(f"Diagnosis: {', '.join(sizes) or 'nothing found'}", table, [_CAVEAT])


def _positivity(weights: Weights, source: Source) -> Iterator[Finding]:
    model, is_treatment = source.model, source.stage == TREATMENT
    if message := failures(model, weights.estimand if is_treatment else None):
        yield Finding("problem", "positivity", message)
    texts = {
        "rare": (
            "warning",
            "An arm hardly ever occurs where {}, so a few people there carry large weights. Consider "
            "restricting the study.",
        ),
        "never": ("note", "An arm never occurs where {}. This estimand does not need it there."),
        "history": ("note", "An arm never occurs for {}. That limits which strategies can be compared."),
        "thin": ("note", "An arm does not occur in some small cells, such as {}. Chance can explain it."),
    }
    for status, (severity, text) in texts.items():
        cells = [
            cell for cell in model.cells.found if cell.status == status and (is_treatment or cell.arm == 0)
        ]
        if cells and not (status == "never" and message):
            yield Finding(severity, "positivity", text.format(model.cells.describe(cells)))


def _overlap(weights: Weights, source: Source) -> Iterator[Finding]:
    model = source.model
    if (
        source.stage != TREATMENT
        or not model.fitted.response.arms
        or weights.estimand in ("ATO", "ATM")
        or weights.matched
    ):
        return
    table = overlap(model).table
    keys: Any = table.columns[: table.columns.index("arm")] or [pl.lit(0)]
    # With few rows in an arm, its range is narrow by chance alone.
    table = table.with_columns(chance=6 / (pl.col("n").min().over(keys) + 1))
    focal = focal_arm(model, weights.estimand)
    table = table if focal is None else table.filter(arm=model.fitted.response.arms[focal])
    n, outside, chance = table.select(
        pl.sum("n"), pl.sum("outside"), (pl.col("chance").clip(0, 1) * pl.col("n")).sum()
    ).row(0)
    if outside > 0.03 * n + chance:
        yield Finding(
            "warning",
            "overlap",
            f"{outside / n:.0%} of the target's rows have a score outside the range that the arms share, "
            "so the estimate "
            'extrapolates. Restrict the study; or, for one decision, use cp.trim or estimand="ATO".',
        )


def _size(weights: Weights, model: Model) -> Iterator[Finding]:
    fitted, arms = model.fitted, len(model.fitted.response.arms)
    if fitted.solution and arms:
        rarer = model.arm_sizes.min()
        if (ratio := rarer / (model.degrees / (arms - 1))) < 10:
            yield Finding(
                "warning" if ratio < 5 else "note",
                "stability",
                f"The rarest arm has {count(rarer, 'row')} for {model.degrees:,.0f} parameters "
                f"({ratio:.1f} each), so the "
                'weights may be erratic. Use fewer terms, method="smooth" or method="firth".',
            )
    weighed_for = any(source.model.fitted.response.node.op == "dropout" for source in weights.sources)
    cut = model.census.cut_people * (not fitted.sample.exclusions)
    if cut and weighed_for:  # dropout() covers everyone but those who have no row left
        cut = weights.cohort.find(lambda part: part.is_first() & ~fitted.sample.kept(part))[0]
    if cut:
        yield Finding(
            "warning",
            "missing",
            f"Missing values or gaps cut short {count(cut, 'history', 'histories')}"
            + (
                " at the first row, where no model of loss can weigh for it. That must have "
                "happened at random."
                if weighed_for
                else ". Unless that happened at random, weigh for it with a model of the loss."
            ),
        )


def _weights(weights: Weights) -> Iterator[Finding]:
    table, times = weights.table.filter(pl.col("n") >= 20), weights.cohort.times

    def when(rows: pl.DataFrame) -> str:
        return f" at {times.describe([times.position(label) for label in rows[:, 0]])}" if times.name else ""

    heavy = table.filter((pl.col("ess") < 0.2 * pl.col("n")) | (pl.col("top_1_percent") > 0.2))
    if heavy.height:
        worst = heavy.sort(pl.col("ess") / pl.col("n")).row(0, named=True)
        yield Finding(
            "warning",
            "weights",
            f"A few rows carry much of the weight{when(heavy)}. At worst, {worst['n']:,} rows of an arm "
            f"count as {worst['ess']:,.0f}, and the heaviest 1% carry {worst['top_1_percent']:.0%}. "
            "Intervals may be too narrow: see .largest() and cp.sensitivity.",
        )
    if (
        len(weights.sources) == 1
        and weights.sources[0].numerator
        and weights.sources[0].stage == TREATMENT
        and not weights.weighing.sampling
    ):
        total, squares = pl.col("n") * pl.col("mean"), (pl.col("n") * pl.col("mean")) ** 2 / pl.col("ess")
        means = weights.table.group_by(
            table.columns[0] if times.name else pl.lit(0), maintain_order=True
        ).agg(average=total.sum() / pl.sum("n"), error=squares.sum().sqrt() / pl.sum("n"))
        if (
            off := means.filter((pl.col("average") - 1).abs() > pl.max_horizontal(LARGE, 4 * pl.col("error")))
        ).height:
            yield Finding(
                "warning",
                "weights",
                f"The mean stabilised weight is far from 1{when(off)} ({off['average'][-1]:.2f}), a sign "
                "of a wrong model or poor overlap.",
            )
    for remark in weights.remarks:
        if remark.startswith(("Truncated", "Left unmatched")):
            yield Finding("note", "weights", remark)


def _follow_up(weights: Weights, event: str | None) -> Iterator[Finding]:
    cohort, sample, weighing = weights.cohort, weights.weighing.sample, weights.weighing
    if cohort.time is None:
        return
    cohort.require([event] if event else [])
    losses = [source.model.fitted for source in weights.sources if source.stage != TREATMENT]

    def tally(part: Partition) -> Array:
        leaves = part.is_last() & (part.rows.time < len(part.times) - 1) & (weighing.values(part) > 0)
        for loss in losses:
            leaves &= part.spread(loss.sample.rows(part), loss.observed(part)) != 1
            leaves &= loss.response.node.op != "dropout"
        if event:
            leaves &= sample.scope(part).number(column(event)) != 1
        return np.array([np.count_nonzero(part.rows.time[part.first_rows]), leaves.sum()])

    late, left = cohort.total(tally)
    if late and "cum(1)" not in weights.model.formula:
        yield Finding(
            "warning",
            "follow-up",
            f"Late entry: {count(late, 'person enters', 'people enter')} after the first time, so their "
            "earlier treatment is unseen. Measure time from entry, or add C(cum(1)), the visit number, to "
            "both models.",
        )
    if left:
        unless = "" if event else " Unless they had the event,"
        yield Finding(
            "warning",
            "follow-up",
            f"{count(left, 'person leaves', 'people leave')} before the last time, with no censoring model "
            f"for it.{unless} {'This' if event else 'this'} assumes that they leave at random. Fit "
            f"`dropout({event or ''}) ~ ...` and use cp.weigh_censoring.",
        )
