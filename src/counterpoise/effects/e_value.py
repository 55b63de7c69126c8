"""How strong an unmeasured confounder would have to be to explain an effect away."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.effects.analysis import Analysis, Derived, analysis_of
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.means import Effect
from counterpoise.effects.msm import Msm
from counterpoise.effects.sensitivity import headline, with_subgroups_in_term
from counterpoise.entry import public
from counterpoise.errors import OptionError
from counterpoise.inference.intervals import comparison_of
from counterpoise.result import Array

_RARE = 0.15  # under this risk, an odds ratio or a hazard ratio is near the risk ratio
_PER_DEVIATION = 0.91  # the log risk ratio that a difference of one standard deviation stands for


@public
def e_value(result: Msm | Effect | RiskCurves) -> Derived:
    """How strong an unmeasured confounder would have to be to explain an effect away.

    The E-value is the risk ratio that it would need with both treatment and outcome. Risk ratios and rate
    ratios are used as they are. Odds ratios and hazard ratios are converted if over 15% have the outcome. A
    continuous outcome's standardised difference d is taken as a risk ratio of exp(0.91 d).

    Parameters
    ----------
    result : Msm, Effect or RiskCurves
        A model gives a row for each coefficient of the treatment. Curves are compared where `.at()` is.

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
    analysis = analysis_of(result)
    notes = [
        "A confounder would need this risk ratio with both treatment and outcome to explain the effect away."
    ]
    if isinstance(result, RiskCurves):
        if not result._pairs:
            raise OptionError("An E-value needs two strategies to compare. Give risk_curves a second one.")
        table, scale = (
            with_subgroups_in_term(result.at().table[:, 1:].filter(measure="ratio").drop("measure")),
            "risk ratios",
        )
        notes.append(f"{result.at().title}.")
    elif isinstance(result, Msm):
        table, scale = headline(result), result._scale.removeprefix("log ")
        if scale == "risk differences":
            raise OptionError(
                "An E-value needs a ratio of risks. Give it the result of cp.contrast or cp.risk_curves."
            )
        if result._link != "identity":
            table = table.with_columns(pl.col("estimate", "conf_low", "conf_high").exp())
    elif not result._pairs:
        raise OptionError("An E-value needs two strategies to compare. Give cp.clone a second one.")
    else:
        table, scale = _compared(result)
    ratios, how = _as_risk_ratios(table["estimate", "conf_low", "conf_high"].to_numpy().T, scale, analysis)
    ratio, low, high = ratios
    with np.errstate(all="ignore"):
        strength = np.array([np.maximum(ratio, 1 / ratio), np.maximum(np.maximum(low, 1 / high), 1)])
    needed = strength + np.sqrt(strength * (strength - 1))
    columns = {
        "term": table["term"],
        "risk_ratio": ratio,
        "e_value": needed[0],
        "e_value_interval": needed[1],
    }
    return Derived(result, "E-values", pl.DataFrame(columns, nan_to_null=True), [*notes, *how])


class _Spread(NamedTuple):
    """The outcome in the sampled population, before any weighting."""

    deviation: float
    share: float  # of the people, or of the rows if it is repeated, with a 1
    is_binary: bool
    is_negative: bool


def _spread_of(analysis: Analysis) -> _Spread:
    return analysis.inference.original.remember(
        (_Spread, analysis.outcome), partial(_measure_spread, analysis)
    )


def _measure_spread(analysis: Analysis) -> _Spread:
    outcome, weighing = analysis.outcome, analysis.scheme.weighing

    def moments(part: Partition) -> Array:
        index = outcome.sample.rows(part).index
        y, w = outcome.values(part), weighing.base(part)[index]
        units = w @ weighing.ledger.starts(part)[index] if outcome.is_hazard else w.sum()
        return np.array([len(y), w.sum(), w @ y, w @ y**2, units, np.sum((y != 0) & (y != 1)), np.sum(y < 0)])

    n, size, total, squares, units, not_binary, negative = analysis.cohort.total(moments)
    deviation = np.sqrt((squares / size - (total / size) ** 2) * n / (n - 1))
    return _Spread(deviation, total / units, not not_binary, bool(negative))


def _compared(result: Effect) -> tuple[pl.DataFrame, str]:
    """Means as ratios if they are risks or rates, or were compared as such; otherwise as differences."""
    analysis = analysis_of(result)
    spread = _spread_of(analysis)
    is_rate = analysis.outcome.request.family == "poisson" or (
        result._scale == "ratio" and not spread.is_negative
    )
    as_ratio = spread.is_binary or is_rate
    names = headline(result)["term"].to_list()
    table = comparison_of(names, result._means, result._pairs, "ratio" if as_ratio else "difference")
    return table, "risk ratios" if as_ratio else "differences in means"


def _as_risk_ratios(values: Array, scale: str, analysis: Analysis) -> tuple[Array, list[str]]:
    """The risk ratios that estimates stand for, and a note on any approximation."""
    if scale in ("risk ratios", "rate ratios"):
        return values, []
    spread = _spread_of(analysis)
    if scale == "differences in means":
        ratios = np.exp(_PER_DEVIATION * values / spread.deviation)
        return ratios, ["The risk ratio is approximated from the standardised difference."]
    if spread.share < _RARE:
        return values, [f"The outcome is rare ({spread.share:.1%}), so the {scale} are taken as risk ratios."]
    root = np.sqrt(values)
    ratios = (1 - 0.5**root) / (1 - 0.5 ** (1 / root)) if analysis.outcome.is_hazard else root
    return ratios, [
        f"The outcome is common ({spread.share:.0%}), so the {scale} were converted to risk ratios."
    ]
