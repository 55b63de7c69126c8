"""How much an estimate depends on its largest weights, and on there being no unmeasured confounder."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.effects.contrasts import Effect, compared
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.msm import Msm
from counterpoise.entry import check_number, expect, public
from counterpoise.errors import CounterpoiseWarning, OptionError
from counterpoise.models.variables import find_roles
from counterpoise.result import Z_95, Array, Table
from counterpoise.weighting.truncation import truncate

Analysis = Msm | Effect | RiskCurves


def headline(result: Analysis) -> pl.DataFrame:
    """The rows of a result that state an effect of treatment."""
    if isinstance(result, Effect):
        table = result.comparisons
        keys = table.columns[: table.columns.index("term")]
        named = pl.concat_str(
            [*(pl.lit(f"{key} = ") + pl.col(key).cast(pl.String) for key in keys), pl.col("term")],
            separator=", ",
        )
        return table.with_columns(term=named).drop(keys)
    if isinstance(result, RiskCurves):
        table = result.at().table.filter(
            pl.col("measure").is_in(["difference"] if len(result.names) > 1 else ["risk"])
        )
        return table.with_columns(term="risk " + pl.col("measure") + ": " + pl.col("term"))[:, 2:]
    design, weights = result.solution.problem.design, result.weights
    treatment = weights.model.fitted.response.node if weights.treatment else None
    roles = find_roles(weights.cohort, design.sample, design.formula.atoms, treatment)
    kinds = ("treatment", "past", "running")
    names = [
        c.name for c in design.coefficients if any(roles[a].kind in kinds for f in c.term for a in f.atoms)
    ]
    return result.table.filter(pl.col("term").is_in(names)) if names else result.table


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Table):
    """An estimate at several levels of truncation."""

    scale: str = "estimate"

    def plot(self, ax: Any = None) -> Any:
        """Draw each estimate against the level."""
        from counterpoise import style

        terms = self.rows["term"].unique(maintain_order=True).to_list()[:7]
        levels = self.rows["truncation"].unique(maintain_order=True).to_list()
        with style.canvas(ax, 3.0) as ax:
            for i, term in enumerate(terms):
                own = self.rows.filter(pl.col("term") == term)
                x = np.arange(len(levels)) + 0.3 * ((i + 0.5) / len(terms) - 0.5)
                ax.vlines(
                    x,
                    own["conf_low"].to_numpy(),
                    own["conf_high"].to_numpy(),
                    color=style.colour(i),
                    linewidth=1,
                )
                ax.plot(
                    x,
                    own["estimate"].to_numpy(),
                    "o-",
                    color=style.colour(i),
                    markersize=4,
                    linewidth=1,
                    label=style.label(term, 26) if len(terms) > 1 else None,
                )
            style.time_ticks(
                ax.xaxis, [f"{100 * level:g}%" for level in levels], "Share of weights clipped in each tail"
            )
            ax.set(
                ylabel=f"{self.scale.capitalize()} (95% interval)",
                title=style.label((f"{terms[0] if len(terms) == 1 else 'Estimates'} under truncation"), 70),
            )
            style.legend(ax)
            return ax.figure


@public
def sensitivity(result: Analysis, levels: Sequence[float] = (0, 0.01, 0.05, 0.1)) -> Sensitivity:
    """Repeat an analysis with the weights truncated at several levels.

    Parameters
    ----------
    result : Msm, Effect or RiskCurves
    levels : list of float
        The share of weights to clip in each tail, on top of any truncation already made.

    Returns
    -------
    Sensitivity

    Examples
    --------
    >>> import counterpoise as cp
    >>> weights = cp.weigh(cp.fit("a ~ l + age * sex", cp.simulate(1000, times=1, seed=1)))
    >>> cp.sensitivity(cp.effect(weights, "y"), [0, 0.05]).table["truncation"].to_list()
    [0.0, 0.05]
    """
    expect(
        result, (Msm, Effect, RiskCurves), "a result from cp.msm, cp.effect, cp.contrast or cp.risk_curves"
    )
    if np.ndim(levels) != 1 or not 0 < len(levels) <= 50:
        raise OptionError("levels= takes a list of up to 50 shares, such as [0, 0.01, 0.05].")
    tables = []
    for level in dict.fromkeys(levels):
        check_number("levels", level, 0, 0.49)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CounterpoiseWarning)  # the first run has given them
            again = result.redo(truncate(result.weights, (level, 1 - level))) if level else result
        tables.append(
            headline(again).select(pl.lit(float(level)).alias("truncation"), pl.all(), ess=again.weights.ess)
        )
    note = (
        "Truncation trades bias for precision. A large drift means that a few heavy rows carry the estimate."
    )
    scale = "estimate" if isinstance(result, RiskCurves) else result.scale.replace("_", " ")
    return Sensitivity("The estimate across truncation levels", pl.concat(tables), [note], scale)


@public
def e_value(result: Effect | RiskCurves) -> Table:
    """How strong an unmeasured confounder would have to be to explain an effect away.

    The E-value is the risk ratio that it would need with both treatment and outcome. A continuous
    outcome's standardised difference d is taken as a risk ratio of exp(0.91 d).

    Parameters
    ----------
    result : Effect or RiskCurves
        From `effect`, `contrast`, `risk_curves` or `kaplan_meier`. Curves are compared where `.at()` is.

    Returns
    -------
    Table
        With `e_value` for the estimate, and `e_value_interval` for the limit nearer to no effect.

    Examples
    --------
    >>> import counterpoise as cp
    >>> weights = cp.weigh(cp.fit("a ~ l + age * sex", cp.simulate(1000, times=1, seed=1)))
    >>> cp.e_value(cp.effect(weights, "y")).table["e_value"].item() > 1
    True
    """
    expect(result, (Effect, RiskCurves), "a result from cp.effect, cp.contrast or cp.risk_curves")
    notes = [
        "A confounder would need this risk ratio with both treatment and outcome to explain the effect away."
    ]
    if isinstance(result, RiskCurves):
        if len(result.names) < 2:
            raise OptionError("An E-value needs two strategies to compare. Give risk_curves a second one.")
        notes.append(f"{result.at().title}.")
        found, factor = (
            compared(result.risks, result.pairs[result.main_time :: len(result.times)], "ratio"),
            1.0,
        )
    else:
        (sample, node), weighing = result.outcome, result.weights.weighing

        def moments(part: Partition) -> Array:
            y, w = sample.numbers(node, part), weighing.base(part)[sample.rows(part).index]
            return np.array([len(y), w.sum(), w @ y, w @ y**2, np.count_nonzero((y != 0) & (y != 1))])

        n, size, total, squares, not_binary = result.weights.cohort.total(moments)
        found = compared(result.means, result.pairs, "difference" if not_binary else "ratio")
        factor = 0.91 / np.sqrt((squares / size - (total / size) ** 2) * n / (n - 1)) if not_binary else 1.0
        notes += ["The risk ratio is approximated from the standardised difference."] * bool(not_binary)

    def needed(log_ratio: Array) -> Array:
        ratio = np.exp(log_ratio)
        return np.asarray(ratio + np.sqrt(ratio * (ratio - 1)))

    size = np.abs(found.values) * factor
    columns = {
        "term": headline(result)["term"].str.strip_prefix("risk difference: "),
        "risk_ratio": np.exp(found.values * factor),
        "e_value": needed(size),
        "e_value_interval": needed(np.maximum(size - Z_95 * factor * found.std_errors, 0)),
    }
    return Table("E-values", pl.DataFrame(columns, nan_to_null=True), notes)
