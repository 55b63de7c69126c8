"""Mean outcomes under two treatments, and the difference or ratio between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.effects.inference import Estimates, Inference, differences
from counterpoise.effects.msm import Msm
from counterpoise.effects.standardise import Predict, Prediction, standardise
from counterpoise.effects.strategies import make_world, read_strategy
from counterpoise.engine.solution import Solution
from counterpoise.entry import expect, public
from counterpoise.errors import OptionError, check_choice
from counterpoise.formula.expression import Node
from counterpoise.formula.sample import Sample
from counterpoise.result import Array, Result, estimates
from counterpoise.weighting.weights import Weights

SCALES = ("difference", "ratio", "odds_ratio")


@dataclass(frozen=True, eq=False, repr=False)
class Effect(Result):
    """Mean outcomes, followed by their comparison. A ratio's `std_error` is on the log scale."""

    heading: str
    rows: pl.DataFrame
    remarks: Sequence[str]
    inference: Inference
    scale: str
    means: Estimates
    pairs: Sequence[tuple[int, int]]
    outcome: tuple[Sample, Node]
    redo: Callable[[Weights], Effect]
    result: Msm | None = None  # the model behind a contrast

    @property
    def weights(self) -> Weights:
        return self.inference.weights

    @property
    def outcome_name(self) -> str:
        return self.outcome[1].text

    @property
    def comparisons(self) -> pl.DataFrame:
        """The rows of the table that compare."""
        return self.rows.filter(pl.col("n").is_null()).drop("n")

    def plot(self, ax: Any = None) -> Any:
        """Draw the comparisons with their intervals."""
        from counterpoise import style

        table = self.comparisons
        keys = table.columns[: table.columns.index("term")]
        names = [
            ", ".join(
                [f"{key}: {row[key]}" for key in keys]
                + [row["term"]] * (not keys or row["term"] != self.scale)
            )
            for row in table.iter_rows(named=True)
        ]
        with style.canvas(ax, style.height_for(names) + 0.3) as ax:
            style.forest(ax, names, table, self.scale.replace("_", " "), self.scale != "difference")
            ax.set_title(style.label(self.heading, 60))
            return ax.figure


def compared(means: Estimates, pairs: Sequence[tuple[int, int]], scale: str) -> Estimates:
    """Differences, log ratios or log odds ratios of pairs of means."""
    return (means if scale == "difference" else means.log(scale == "odds_ratio")).linear(
        differences(len(means.values), pairs)
    )


def effect_table(
    means: Estimates,
    names: Sequence[str],
    sizes: Array,
    pairs: Sequence[tuple[int, int]],
    labels: Sequence[str],
    scale: str,
) -> pl.DataFrame:
    """The means, with how many people are behind each, and then their comparisons."""
    check_choice("scale", scale, SCALES)
    if scale != "difference" and ((means.values < 0) | ((means.values > 1) & (scale == "odds_ratio"))).any():
        needs = "positive means" if scale == "ratio" else "risks between 0 and 1"
        raise OptionError(
            f'scale="{scale}" needs {needs}, and these run from {np.nanmin(means.values):.4g} to '
            f'{np.nanmax(means.values):.4g}. Use "difference".'
        )
    contrast = compared(means, pairs, scale)
    top = estimates(names, means.values, means.std_errors).with_columns(
        p_value=pl.lit(None, pl.Float64), n=pl.Series(sizes, dtype=pl.Int64)
    )
    return pl.concat(
        [top, estimates(labels, contrast.values, contrast.std_errors, ratio=scale != "difference")],
        how="diagonal",
    )


@public
def contrast(
    result: Msm, a: Any = "always", b: Any = "never", *, time: Any = None, scale: str = "difference"
) -> Effect:
    """Compare the mean outcome under two treatment strategies.

    The means are standardised over the model's baseline covariates.

    Parameters
    ----------
    result : Msm
    a, b : strategy
        ``"always"``, ``"never"``, one arm or dose, or a sequence with a value for each time.
    time : optional
        The time of the outcome. By default, the last.
    scale : {"difference", "ratio", "odds_ratio"}

    Returns
    -------
    Effect
        `n` is how many people followed each strategy up to that time.

    Examples
    --------
    >>> import counterpoise as cp
    >>> visits = cp.simulate(2000, seed=1)
    >>> model = cp.fit("a ~ C(t) * l + lag(a) + age * sex", visits, id="id", time="t")
    >>> result = cp.msm("y ~ C(t) + cum(a)", cp.weigh(model))
    >>> cp.contrast(result, "always", [0, 0, 0, 1, 1]).table["term"].to_list()
    ['always', '0,0,0,1,1', 'difference']
    """
    expect(result, Msm, "a result from cp.msm")
    check_choice("scale", scale, SCALES)
    if result.is_survival:
        raise OptionError("This model is of a hazard, whose mean is not a risk. Use cp.risk_curves.")
    times, design = result.weights.cohort.times, result.solution.problem.design
    if time is not None and times.name is None:
        raise OptionError("This study has no times. Leave time= out.")
    when = int(np.flatnonzero(design.active)[-1]) if time is None else times.position(time)
    if not design.active[when]:
        raise OptionError(
            f"The outcome model has no rows at {times.describe([when])}. Choose a time that it was fitted to."
        )
    strategies = [read_strategy(result.weights, given, when) for given in (a, b)]
    world, courses = make_world(result), [strategy.course for strategy in strategies]

    def predictor(solution: Solution) -> Predict:
        family, space = solution.problem.family, solution.problem.space

        def predict(part: Partition, people: Array, counts: Array | None) -> Prediction:
            values, sums = [], np.zeros((len(part.times), len(courses), 1, space.q))
            for i, course in enumerate(courses):
                matrix = world.rows(part, people, course, np.array([when]))
                values.append(family.mean(eta := solution.eta_on(matrix)))
                for block in matrix.blocks if counts is not None else ():
                    sums[when, i, 0] += block.project((counts * family.slope(eta))[block.rows])
            return Prediction(np.array(values), None if counts is None else space.reduce(sums))

        return predict

    means = standardise(result, world, predictor)
    sizes = np.array([strategy.followers[when] for strategy in strategies])
    table = effect_table(means, [strategy.name for strategy in strategies], sizes, [(0, 1)], [scale], scale)
    outcome = design.formula.response
    assert outcome is not None
    heading = (
        f"Mean `{outcome.text}`{f' at {times.describe([when])}' if times.name else ''}: "
        f"{strategies[0].name} against {strategies[1].name}"
    )
    notes = [
        result.inference.description,
        *result.remarks,
        *compared(means, [(0, 1)], scale).notes,
        *(caution for strategy in strategies for caution in strategy.cautions),
        "n is how many people followed the strategy.",
    ]

    def redo(weights: Weights) -> Effect:
        return contrast(result.redo(weights), a, b, time=time, scale=scale)

    sample = design.sample.within(lambda part: part.rows.time == when)
    return Effect(
        heading, table, notes, result.inference, scale, means, [(0, 1)], (sample, outcome), redo, result
    )
