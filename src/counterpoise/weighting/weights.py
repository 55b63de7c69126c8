"""Weights, as users see them."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.entry import public
from counterpoise.errors import DataError, DesignError, OptionError, count, warn
from counterpoise.models.fitted import Fitted
from counterpoise.models.model import Model
from counterpoise.result import Array, Result, Table
from counterpoise.weighting import summary
from counterpoise.weighting.export import write_weights
from counterpoise.weighting.recipes import LOSS_AFTER, TREATMENT, Fixed, Product, Truncated, Weighing


class Source(NamedTuple):
    """A model behind some weights, and how it was used."""

    model: Model
    stage: int
    numerator: Model | None = None
    own_numerator: bool = False  # written by the user
    timing_stated: bool = True
    by_score: bool = False  # whether the weights are inverse probabilities from this very model


class MatchedSets(NamedTuple):
    """For each member of each matched set: their row, the set, and the share of their weight it gives."""

    rows: Array
    sets: Array
    shares: Array


@dataclass(frozen=True, eq=False, repr=False)
class Weights(Result):
    """A weight for every row. `.table` summarises them by time and arm. Combine weights with `*`.

    Attributes
    ----------
    values : numpy.ndarray
        In the caller's row order, sampling weights included.
    ess : float
        Kish's effective sample size over all rows, apart from people who never face the one decision.
    estimand : str
    """

    cohort: Cohort
    weighing: Weighing
    sources: tuple[Source, ...]
    method: str
    estimand: str = "ATE"
    remarks: tuple[str, ...] = ()
    unstackable: str | None = None  # what makes the stacked variance meaningless, if anything does
    matched: MatchedSets | None = None
    truncations: tuple[Truncated, ...] = ()

    @property
    def treatment(self) -> Source | None:
        """The treatment model, if these are not censoring weights alone."""
        return next((source for source in self.sources if source.stage == TREATMENT), None)

    @property
    def model(self) -> Model:
        """The treatment model, or else the first censoring model."""
        return (self.treatment or self.sources[0]).model

    @cached_property
    def values(self) -> Array:
        values = self.cohort.gather(self.weighing.values)
        values.flags.writeable = False
        return values

    @cached_property
    def analysed(self) -> Weighing:
        """The weights, with 0 for people who never face the one decision and so are in no arm."""
        weighing, sample = self.weighing, self.model.fitted.sample
        if not (self.treatment and self.model.one_decision and sample.condition):
            return weighing
        return replace(weighing, recipe=Product((weighing.recipe, Fixed(sample.ever_uses, "at_risk"))))

    @cached_property
    def ess(self) -> float:
        weighing = self.analysed
        total, squares = self.cohort.total(lambda part: ((w := weighing.values(part)).sum(), w @ w))
        return float(total**2 / squares)

    @property
    def pairs(self) -> Table:
        """After matching: each matched set's id (`pair`), with its members' positions in the data (`row`)."""
        if self.matched is None:
            raise OptionError("These weights do not come from matching, so they have no pairs. Use cp.match.")
        return Table("Matched sets", pl.DataFrame({"pair": self.matched.sets, "row": self.matched.rows}))

    @cached_property
    def _table(self) -> pl.DataFrame:
        treatment = self.treatment.model.fitted if self.treatment else None
        return summary.by_time_and_arm(self.cohort, self.analysed, treatment, self.truncations)

    @property
    def title(self) -> str:
        return f"{self.method}\n{count(self.cohort.n_rows, 'row')}; effective sample size {self.ess:,.0f}"

    @property
    def notes(self) -> tuple[str, ...]:
        idle = self.cohort.n_rows - self._table["n"].sum()
        return (
            *self.remarks,
            *([f"The table leaves out {count(idle, 'row')} of weight 0, or in no arm."] if idle else []),
        )

    @public
    def largest(self, n: int = 10) -> Table:
        """The rows with the largest weights, and the covariates behind them.

        Examples
        --------
        >>> import counterpoise as cp
        >>> weights = cp.weigh(cp.fit("a ~ l", cp.simulate(500, times=1, seed=1)))
        >>> weights.largest(3).table.columns
        ['row', 'a', 'l', 'probability', 'weight']
        """
        return Table("The largest weights", summary.largest(self.cohort, self.weighing, self.model.fitted, n))

    @public
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write each row's position, id, time and weight to Parquet or CSV, in the caller's order.

        The weights of a streamed cohort are never held in memory together.

        Examples
        --------
        >>> import counterpoise as cp, tempfile
        >>> weights = cp.weigh(cp.fit("a ~ l", cp.simulate(500, times=1, seed=1)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     weights.save(f"{folder}/weights.parquet")
        """
        write_weights(self.cohort, self.weighing, path)

    def plot(self, ax: Any = None) -> Any:
        """Draw the spread of the weights by time and arm."""
        return summary.plot(self._table, self.cohort.times, ax)

    def __mul__(self, other: Weights) -> Weights:
        if not isinstance(other, Weights):
            raise OptionError(
                f"Weights multiply other weights, not a {type(other).__name__}. Use sampling_weights=."
            )
        if self.treatment and other.treatment:
            raise OptionError(
                "Both weights are for a treatment. Multiply treatment weights by cp.weigh_censoring(...), "
                "or model "
                'two treatments as one with family="multinomial".'
            )
        first, second = (other, self) if other.treatment else (self, other)
        samplings = {weights.weighing.sampling for weights in (self, other)} - {None}
        if len(samplings) > 1:
            raise OptionError("The models have different sampling weights. Give both the same column.")
        cautions = [
            f"The model of `{source.model.fitted.response.node.text}` was fitted without the sampling "
            "weights, which biases the estimate if sampling depends on that. Give it sampling_weights= too."
            for source in (*first.sources, *second.sources)
            if samplings and source.model.sampling is None and source.model.fitted.given is None
        ]
        for caution in cautions:
            warn(caution)
        cohort = first.cohort.joined(second.cohort)
        for a in first.sources:
            for b in second.sources:
                _check_causes(cohort, *sorted((a, b), key=lambda source: source.stage))
        recipe = Product((first.weighing.recipe, second.weighing.recipe))
        return replace(
            first,
            cohort=cohort,
            weighing=Weighing(recipe, first.weighing.sample, next(iter(samplings), None)),
            sources=first.sources + second.sources,
            method=f"{first.method} × {second.method[0].lower()}{second.method[1:]}",
            remarks=tuple(dict.fromkeys([*first.remarks, *second.remarks, *cautions])),
            unstackable=first.unstackable or second.unstackable,
            truncations=first.truncations + second.truncations,
        ).checked()

    def checked(self) -> Weights:
        """These weights, if all are finite and some are positive."""
        weighing = self.weighing
        n, example = self.cohort.find(lambda part: ~(weighing.values(part) < 1e150))
        if n and weighing.sampling and self.cohort.find(lambda part: ~np.isfinite(weighing.base(part)))[0]:
            raise DataError(
                f"`{weighing.sampling.text}` is missing on {count(n, 'row')}, for example {example}. Fill "
                "it in."
            )
        if n:
            raise DesignError(
                f"The weight is infinite on {count(n, 'row')}, for example {example}: the model gives what "
                "happened a probability of 0. Use a smoother model."
            )
        return self


def _check_causes(cohort: Cohort, earlier: Source, later: Source) -> None:
    """Refuse a pair of models that would count one loss twice, or miss one."""
    a, b = earlier.model.fitted, later.model.fitted
    # dropout() must see a history that another model cut short as a loss.
    if b.response.node.op == "dropout" and earlier.model.census.cut_rows and not a.sample.exclusions:
        n, example = cohort.find(
            lambda part: b.sample.kept(part) & ~a.sample.kept(part) & a.sample.kept(part)[part.baseline_rows]
        )
        if n:
            raise DesignError(
                f"The model of `{a.response.node.text}` drops {count(n, 'row')}, for example {example}, "
                "that the dropout() model still follows, so that loss would go unweighted. Give the "
                "dropout model the same missing= and gaps=, and the incomplete variables."
            )
    if earlier.stage == TREATMENT:
        return
    if a.response.node == b.response.node:
        raise DesignError(
            f"Both weights are for `{a.response.node.text}`, which would count that loss twice. Use one."
        )

    def informs(lost: Fitted, model: Fitted) -> tuple[int, str]:
        def rows(part: Partition) -> Array:
            return np.asarray(
                part.spread(lost.sample.rows(part), lost.observed(part) == 1) & model.sample.uses(part)
            )

        return cohort.find(rows)

    def looks_at(model: Fitted, other: Fitted) -> bool:
        condition = model.sample.condition
        return bool(condition and condition.current_columns & other.response.node.current_columns)

    n, example = informs(a, b)
    if not n and looks_at(a, b) and looks_at(b, a) and not informs(b, a)[0]:
        raise DesignError(
            f"The models of `{a.response.node.text}` and `{b.response.node.text}` each leave out those lost "
            "to the other, so together they misstate the chance of staying. Fit the first on all its rows."
        )
    if n and (earlier.stage < later.stage == LOSS_AFTER or informs(b, a)[0]):
        raise DesignError(
            f"{count(n, 'row')} lost to `{a.response.node.text}`, for example {example}, cannot also be "
            f"lost to `{b.response.node.text}`, yet inform its model. Fit the later cause with "
            f'at_risk="{a.response.node.source} == 0".'
        )
