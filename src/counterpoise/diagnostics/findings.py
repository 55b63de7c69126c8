"""Run every check, and rank what it finds."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.diagnostics.balance import Measured, measure
from counterpoise.diagnostics.calibration import judge, stratify
from counterpoise.diagnostics.covariates import Covariates, covariates_of
from counterpoise.diagnostics.imbalance import FALSE_ALARM, LARGE, Imbalance
from counterpoise.diagnostics.moments import BASE
from counterpoise.diagnostics.overlap import overlap
from counterpoise.diagnostics.positivity import failures
from counterpoise.diagnostics.screen import Candidate, screen
from counterpoise.entry import expect, public
from counterpoise.errors import count, listing, printable
from counterpoise.formula.expression import column
from counterpoise.formula.terms import term_source
from counterpoise.models.model import Model
from counterpoise.result import Array, Table
from counterpoise.weighting.recipes import TREATMENT
from counterpoise.weighting.weigh import focal_arm
from counterpoise.weighting.weights import Source, Weights

SEVERITIES = ("problem", "warning", "note")
_MOST_OF_A_KIND = 3
_CAVEAT = (
    "These checks cover measured covariates only. No data can show that there is no unmeasured confounding."
)


class Finding(NamedTuple):
    """What was seen, where, and what to try."""

    severity: str
    check: str
    message: str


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
            ax.set_yticks(range(len(checks)), checks)
            ax.set(
                xlabel="Findings",
                xticks=range(int(start.max(initial=1)) + 1),
                ylim=(max(len(checks), 1) - 0.4, -0.6),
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
            *_fit(weights, source),
            *_overlap(weights, source),
            *_size(source.model),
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


def size_of(candidate: Candidate, measured: Measured) -> Imbalance:
    """A candidate's imbalance: at each time if it is a time interaction, and otherwise over all times."""
    name = measured.plain_names[candidate.position]
    own = Imbalance(*(values[..., [measured.names.index(name)]] for values in measured.imbalance))
    return own if candidate.shapes else own.over_groups()


def _fit(weights: Weights, source: Source) -> Iterator[Finding]:
    """Imbalance, named by the term that best explains it; then miscalibration that is not yet explained."""
    model, cohort = source.model, weights.cohort
    covariates = covariates_of(model, cohort)
    if not covariates.columns:
        return
    measured = measure(weights, source, covariates, len(covariates.crossed) ** 2 * covariates.n_groups < 2e6)
    label = "SMD" if model.fitted.response.arms else "correlation"
    named: set[str] = set()

    def where(own: Imbalance, flagged: Array) -> str:
        times = np.flatnonzero(flagged.any(axis=(1, 2)))
        at = f" at {cohort.times.describe(times)}" if len(flagged) > 1 and len(times) else ""
        return f"{at} ({label} {'up to ' * bool(flagged.sum() > 1)}{np.abs(own.after[flagged]).max():.2f})"

    candidates, looks = (
        screen(cohort, covariates)
        if len(measured.names) > len(covariates.columns) + 1 or len(covariates.columns) == 1
        else ([], 1)
    )
    real = [
        c for c in candidates if c.surprise > max(np.log(looks / FALSE_ALARM), candidates[0].surprise / 10)
    ]
    for candidate in real[: 2 * _MOST_OF_A_KIND]:
        own, name, term = (
            size_of(candidate, measured),
            measured.plain_names[candidate.position],
            term_source(candidate.term),
        )
        large = np.nan_to_num(np.abs(own.after)) > LARGE
        clear = large & (np.abs(own.after) > 2 * own.noise)
        if term in named or len(named) >= 2 * _MOST_OF_A_KIND:
            continue
        named |= {term, name}
        if large.any():
            advice = "use a more flexible learner" if model.fitted.learners else f"add `{term}`"
            yield Finding(
                "problem",
                "balance",
                f"`{name}` is imbalanced{where(own, clear if clear.any() else large)}: {advice}.",
            )
        elif source.by_score:
            yield Finding(
                "note",
                "balance",
                f"`{term}` would fit the data better, but the imbalance that it removes is small.",
            )

    flagged, sizes = measured.imbalance.flagged(), np.nan_to_num(np.abs(measured.imbalance.after))
    worst = [
        j
        for j in np.argsort(-(sizes * flagged).max(axis=(0, 1)))
        if flagged[..., j].any() and measured.names[j] not in named
    ]
    if worst:
        own = Imbalance(*(values[..., worst[:1]] for values in measured.imbalance))
        others = (
            f", as {'is' if len(worst) == 2 else 'are'} "
            f"{listing((f'`{measured.names[j]}`' for j in worst[1:]), 4)}"
            if len(worst) > 1
            else ""
        )
        advice = (
            "Check again after the changes above."
            if named
            else (
                "Try splines or interactions (cp.search), less truncation, or a population with more overlap."
            )
        )
        yield Finding(
            "problem",
            "balance",
            f"`{measured.names[worst[0]]}` is imbalanced{where(own, flagged[..., worst[:1]])}{others}. "
            f"{advice}",
        )
    mains = [
        j
        for j, name in enumerate(measured.names)
        if name in measured.plain_names[: len(covariates.columns)] and name not in named
    ]
    noisy = [measured.names[j] for j in mains if sizes[..., j].max() > LARGE and not flagged[..., j].any()]
    if noisy:
        yield Finding(
            "warning" if covariates.pooled else "note",
            "balance",
            f"The {label} of {listing(f'`{name}`' for name in noisy)} passes "
            f"{LARGE}{'' if covariates.pooled else ' at some times'}, but no further than sampling noise "
            "would take it."
            + (
                ' Consider method="entropy", or adjust= in cp.effect.'
                if covariates.pooled and source.stage == TREATMENT and label == "SMD"
                else ""
            ),
        )
    if not (named or worst):
        yield from _calibration(weights, source, covariates)
    yield from _unstable(model, measured)


def _calibration(weights: Weights, source: Source, covariates: Covariates) -> Iterator[Finding]:
    fitted, times = source.model.fitted, weights.cohort.times
    strata = stratify(weights.cohort, covariates, 5, True)
    sums = strata.sums
    if not covariates.pooled:  # a small stratum shows best over all times; a wrong intercept, over all strata
        sums = np.concatenate([sums, sums.sum(axis=2, keepdims=True)], axis=2)
        everyone = sums[..., np.array(strata.terms) == strata.terms[-1]].sum(axis=-1, keepdims=True)
        sums = np.concatenate([sums, everyone], axis=-1)
    found = judge(sums, None if fitted.response.arms else fitted.dispersion)
    if found["flagged"].any():
        worst = np.unravel_index(
            np.argmax(np.where(found["flagged"], np.abs(found["z"]), 0)), found["z"].shape
        )
        _, group, stratum = map(int, worst)
        who, advice = "Over all rows", f"add `C({times.name})`"
        if stratum < len(strata.terms):
            who, advice = (
                f"Where `{strata.terms[stratum]}` is {strata.levels[stratum]}",
                "try a spline, a category of its own, or an interaction",
            )
        when = f" at {times.describe([group])}" if not covariates.pooled and group < len(times) else ""
        yield Finding(
            "problem" if source.by_score else "warning",
            "calibration",
            f"{who}{when} ({count(found['n'][worst], 'row')}), the model expects "
            f"{found['fitted'][worst]:.3g} and {found['observed'][worst]:.3g} is observed: {advice}.",
        )


def _unstable(model: Model, measured: Measured) -> Iterator[Finding]:
    """Interactions whose interval, for a typical change, spans over a thousandfold in odds."""
    if model.fitted.solution is None or model.family == "gaussian" or model.recentred:
        return
    with np.errstate(all="ignore"):
        variances = np.nan_to_num(measured.moments.arms(slice(None)).variance(BASE)).max(axis=(0, 1))
    covariates, design = measured.cells.covariates, model.fitted.design
    spreads = {
        covariates.variables[c.variable].node: 1 if c.level is not None else variances[j] ** 0.5
        for j, c in enumerate(covariates.columns)
    }
    huge = [
        c.name
        for c, error in zip(design.coefficients, model.table["std_error"], strict=False)
        if len(c.term) > 1
        and error is not None
        and error * np.prod([spreads.get(f, float(f.op == "C")) for f in c.term]) > 1.8
    ]
    if huge:
        advice = 'Use a simpler shape over time, method="smooth", or method="firth".'
        yield Finding(
            "warning",
            "stability",
            f"{count(len(huge), 'interaction has', 'interactions have')} a huge standard error: "
            f"{listing(huge, 4)}. {advice}",
        )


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


def _size(model: Model) -> Iterator[Finding]:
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
    if model.census.cut_rows and not fitted.sample.exclusions:
        yield Finding(
            "warning",
            "missing",
            f"Missing values or gaps cut short {count(model.census.cut_people, 'history', 'histories')}. "
            "Unless that happened at random, weigh for it with a model of the loss.",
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
    if late:
        yield Finding(
            "warning",
            "follow-up",
            f"Late entry: {count(late, 'person enters', 'people enter')} after the first time, so their "
            "earlier treatment is unseen. Consider measuring time from entry.",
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
