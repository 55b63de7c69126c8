"""Run every check, and rank what it finds."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from counterpoise.diagnostics.finding import Finding
from counterpoise.diagnostics.followers import follower_findings
from counterpoise.diagnostics.imbalance import LARGE
from counterpoise.diagnostics.misfit import misfit
from counterpoise.diagnostics.overlap import overlap
from counterpoise.entry import public
from counterpoise.errors import code, count, listing, printable
from counterpoise.formula.expression import outcome_named
from counterpoise.formula.sample import Sample
from counterpoise.models.model import Model
from counterpoise.models.model_fit import ModelFit
from counterpoise.notes import about, cautions_in, setting
from counterpoise.protocol.exits import unmodelled_exits
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.links import count_exits
from counterpoise.protocol.positivity import failure
from counterpoise.protocol.protocol import Source
from counterpoise.result import Table
from counterpoise.weighting.scheme import Scheme
from counterpoise.weighting.weights import Weights, scheme_of

__all__ = ["SEVERITIES", "Finding", "Findings", "diagnose"]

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
        return "problem" in self._rows["severity"]

    def __repr__(self) -> str:
        lines = [
            textwrap.fill(
                f"{severity.upper():8} {check}: {printable(message)}", 100, subsequent_indent=" " * 9
            )
            for severity, check, message in self._rows.iter_rows()
        ]
        return "\n\n".join(part for part in (self._heading, "\n".join(lines), *self._remarks) if part)

    def plot(self, ax: Any = None) -> Any:
        """Draw how many findings each check gave."""
        from counterpoise import style

        checks = self._rows["check"].unique(maintain_order=True).to_list()
        with style.canvas(ax, style.height_for(checks) + 0.3) as ax:
            start = np.zeros(len(checks))
            for severity, colour in zip(SEVERITIES, (style.RED, style.ORANGE, style.GREY), strict=True):
                sizes = [self._rows.filter(check=check, severity=severity).height for check in checks]
                ax.barh(range(len(checks)), sizes, left=start, color=colour, label=severity)
                start += sizes
            style.row_labels(ax, checks)
            ax.set(
                xlabel="Findings",
                xticks=range(int(start.max(initial=1)) + 1),
                title=self._heading,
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
    weighted = scheme_of(weights)
    scheme, found = (
        weighted.original or weighted,
        list(follower_findings(weighted)) if weighted.copies else [],
    )
    for source in scheme.protocol.sources:
        own = [
            *_positivity(weighted, source),
            *misfit(scheme, source),
            *_overlap(scheme, source),
            *_missing(scheme, source.model),
        ]
        prefix = "" if source.stage == TREATMENT else f"In the model of `{source.response.text}`: "
        found += [finding._replace(message=prefix + finding.message) for finding in own]
    return ranked([*found, *_weights(weighted), *_remarks(weighted), *_follow_up(scheme, event)])


def ranked(findings: Iterable[Finding]) -> Findings:
    """Findings as a result, the most serious first."""
    found = sorted(findings, key=lambda f: SEVERITIES.index(f.severity))
    table = pl.DataFrame(found, dict.fromkeys(Finding._fields, pl.String), orient="row")
    sizes = [
        count(n, severity) for severity in SEVERITIES if (n := sum(f.severity == severity for f in found))
    ]
    return Findings(f"Diagnosis: {', '.join(sizes) or 'nothing found'}", table, [_CAVEAT])


def _positivity(scheme: Scheme, source: Source) -> Iterator[Finding]:
    model, is_treatment = source.model, source.stage == TREATMENT
    needs = scheme.needs if is_treatment else None
    if message := failure(scheme.protocol, source, needs):
        yield Finding("problem", "positivity", message)
    texts = {
        "rare": (
            "warning",
            "An arm hardly ever occurs where {}, so a few people there carry large weights. Consider "
            "restricting the study.",
        ),
        "never": ("note", "An arm never occurs where {}. The estimate does not need it there."),
        "history": ("note", "An arm never occurs for {}. That limits which strategies can be compared."),
        "thin": ("note", "An arm does not occur in some small cells, such as {}. Chance can explain it."),
    }
    for status, (severity, text) in texts.items():
        cells = [
            cell for cell in model.cells.found if cell.status == status and (is_treatment or cell.arm == 0)
        ]
        if cells and not (status == "never" and message):
            yield Finding(severity, "positivity", text.format(model.cells.describe(cells)))


def _overlap(scheme: Scheme, source: Source) -> Iterator[Finding]:
    model = source.model
    if (
        source.stage != TREATMENT
        or not model.fitted.response.arms
        or scheme.protocol.estimand in ("ATO", "ATM")
        or scheme.matched
    ):
        return
    table = overlap(Model(model)).table
    keys: Any = table.columns[: table.columns.index("arm")] or [pl.lit(0)]
    # With few rows in an arm, its range is narrow by chance alone.
    table = table.with_columns(chance=6 / (pl.col("n").min().over(keys) + 1))
    focal = scheme.protocol.focal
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


def _missing(scheme: Scheme, model: ModelFit) -> Iterator[Finding]:
    fitted = model.fitted
    if filled := [atom for atom in fitted.design.formula.atoms if atom in fitted.sample.context.fills]:
        yield Finding(
            "warning",
            "missing",
            f'missing="indicator" filled in {listing(code(atom.text) for atom in filled)}. Rows without a '
            "value stay confounded by it, so the estimate can be biased even if values are missing at "
            "random, and no balance table can show that. Impute the values several times, or compare "
            "with an analysis of the complete rows.",
        )
    weighed_for = any(source.response.op == "dropout" for source in scheme.protocol.sources)
    cut = model.census.cut_people if fitted.sample.cut_by or fitted.sample.cut_at_gaps else 0
    if cut and weighed_for:  # dropout() covers everyone but those who have no row left
        cut = scheme.cohort.find(lambda part: part.is_first() & ~fitted.sample.kept(part))[0]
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


def _weights(scheme: Scheme) -> Iterator[Finding]:
    table, times = scheme.table.filter(pl.col("n") >= 20), scheme.cohort.times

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
        len(scheme.protocol.sources) == 1
        and scheme.protocol.sources[0].numerator
        and scheme.protocol.sources[0].stage == TREATMENT
        and not (scheme.weighing.sampling or scheme.copies)
    ):
        total, squares = pl.col("n") * pl.col("mean"), (pl.col("n") * pl.col("mean")) ** 2 / pl.col("ess")
        means = scheme.table.group_by(table.columns[0] if times.name else pl.lit(0), maintain_order=True).agg(
            average=total.sum() / pl.sum("n"), error=squares.sum().sqrt() / pl.sum("n")
        )
        if (
            off := means.filter((pl.col("average") - 1).abs() > pl.max_horizontal(LARGE, 4 * pl.col("error")))
        ).height:
            yield Finding(
                "warning",
                "weights",
                f"The mean stabilised weight is far from 1{when(off)} ({off['average'][-1]:.2f}), a sign "
                "of a wrong model or poor overlap.",
            )
    if scheme.objection:
        yield Finding("problem", "weights", scheme.objection)


def _remarks(scheme: Scheme) -> Iterator[Finding]:
    """What the weights say about themselves, and every caution of theirs or of their models."""
    models = [model for own in scheme.protocol.sources for model in (own.model, own.numerator) if model]
    remarks = [
        *scheme.cohort.source.notes,
        *(note for own in models for note in own.remarks),
        *scheme.remarks,
    ]
    for note in dict.fromkeys([*about(scheme.remarks, "weights"), *cautions_in(remarks)]):
        yield Finding(note.severity, note.topic, str(note))


def _follow_up(scheme: Scheme, event: str | None) -> Iterator[Finding]:
    cohort, protocol, weighing = scheme.cohort, scheme.protocol, scheme.weighing
    if cohort.time is None:
        return
    ending = None if event is None else outcome_named(event, cohort.source.names)
    cohort.require(ending.columns if ending else [])
    ledger, sample = protocol.ledger, protocol.sample
    left, _ = count_exits(
        cohort,
        partial(
            unmodelled_exits,
            ledger,
            Sample(sample.context).within(lambda part: weighing.values(part) > 0),
            ending,
        ),
    )
    if protocol.late_entrants and cohort.enrolment.entry != "delayed":
        yield Finding(
            "warning",
            "follow-up",
            f"Late entry: {count(protocol.late_entrants, 'person starts', 'people start')} follow-up later "
            f"than the others. To count time from each person's first row, {setting('fit', entry='reset')}.",
        )
    if left:
        this = "This" if event else "Unless they had the event, this"
        yield Finding(
            "warning",
            "follow-up",
            f"{count(left, 'person leaves', 'people leave')} before the planned end, with no censoring "
            f"model for it. {this} assumes that they leave at random. Fit `dropout({event or ''}) ~ ...` "
            "and multiply in its censoring weights.",
        )
