"""How much an estimate depends on its largest weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from counterpoise.effects.analysis import Derived, Estimated, analysis_of
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.means import LOG_SCALE, Effect
from counterpoise.effects.msm import Msm
from counterpoise.entry import check_number, public, remake
from counterpoise.errors import OptionError
from counterpoise.formula.expression import Node
from counterpoise.models.roles import FROM_TREATMENT, Role
from counterpoise.weighting.truncation import truncate
from counterpoise.weighting.weights import Weights

_MOST_DRAWN = 7


def headline(result: Estimated) -> pl.DataFrame:
    """The rows of a result that state an effect of treatment."""
    if isinstance(result, Effect):
        return with_subgroups_in_term(result.comparisons if result._pairs else result.table.drop("n"))
    if isinstance(result, RiskCurves):
        measure, name = ("difference", "risk difference") if result._pairs else ("risk", "risk")
        rows = result.at().table[:, 1:].filter(measure=measure).drop("measure")
        return with_subgroups_in_term(rows.with_columns(term=f"{name}: " + pl.col("term")))
    assert isinstance(result, Msm)
    treatment = treatment_atoms(result)
    causal = [any(treatment.intersection(factor.atoms) for factor in own.term) for own in result._shown]
    return result.table.filter(pl.Series(causal)) if any(causal) else result.table


def treatment_atoms(result: Msm) -> set[Node]:
    """The variables of an outcome model that are the treatment or its history."""
    scheme, atoms = analysis_of(result).scheme, analysis_of(result).outcome.formula.atoms
    roles = {scheme.response.node: Role.TREATMENT} if scheme.copies else scheme.protocol.roles(atoms)
    return {atom for atom in atoms if roles.get(atom) in FROM_TREATMENT}


def with_subgroups_in_term(table: pl.DataFrame) -> pl.DataFrame:
    """A table with the columns before `term` written into it."""
    keys = table.columns[: table.columns.index("term")]
    parts = [*(pl.lit(f"{key} = ") + pl.col(key).cast(pl.String) for key in keys), pl.col("term")]
    return table.with_columns(term=pl.concat_str(parts, separator=", ")).drop(keys)


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Derived):
    """An estimate at several levels of truncation."""

    _scale: str = "estimate"

    def plot(self, ax: Any = None) -> Any:
        """Draw each estimate against the level."""
        from counterpoise import style

        every = self._rows["term"].unique(maintain_order=True).to_list()
        terms = every[:_MOST_DRAWN]
        cut = f" (the first {len(terms)} of {len(every):,})" * (len(every) > len(terms))
        levels = self._rows["truncation"].unique(maintain_order=True).to_list()
        with style.canvas(ax, 3.0) as ax:
            for i, term in enumerate(terms):
                own = self._rows.filter(pl.col("term") == term)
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
                ylabel=f"{self._scale.capitalize()} (95% interval)",
                title=style.label(
                    f"{terms[0] if len(terms) == 1 else 'Estimates'} under truncation{cut}", 70
                ),
            )
            style.legend(ax)
            return ax.figure


@public
def sensitivity(
    result: Msm | Effect | RiskCurves, levels: Sequence[float] = (0, 0.01, 0.05, 0.1)
) -> Sensitivity:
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
    analysis_of(result)
    if np.ndim(levels) != 1 or not 0 < len(levels) <= 50:
        raise OptionError("levels= takes a list of up to 50 shares, such as [0, 0.01, 0.05].")
    tables = []
    for level in dict.fromkeys(levels):
        check_number("levels", level, 0, 0.49)
        again = remake(result, partial(_truncated, level)) if level else result
        tables.append(
            headline(again).select(pl.lit(float(level)).alias("truncation"), pl.all(), ess=again.weights.ess)
        )
    note = (
        "Truncation trades bias for precision. A large drift means that a few heavy rows carry the estimate."
    )
    scale = "estimate" if isinstance(result, RiskCurves) else result._scale.replace("_", " ")
    notes = [note, LOG_SCALE] if isinstance(result, Effect) and scale != "difference" else [note]
    return Sensitivity(result, "The estimate across truncation levels", pl.concat(tables), notes, scale)


def _truncated(level: float, made_from: Any) -> Any:
    return truncate(made_from, (level, 1 - level)) if isinstance(made_from, Weights) else made_from
