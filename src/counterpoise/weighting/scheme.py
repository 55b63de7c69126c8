"""A protocol with the recipe for its weights: what a `Weights` holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.errors import EXAMPLE, DataError, DesignError, count
from counterpoise.models.model_fit import ModelFit
from counterpoise.models.response import Response
from counterpoise.protocol.copies import Copies
from counterpoise.protocol.copy_questions import needs_of_copies
from counterpoise.protocol.ledger import TREATMENT, Ledger
from counterpoise.protocol.positivity import Needs
from counterpoise.protocol.protocol import Protocol
from counterpoise.result import Array
from counterpoise.weighting.recipes import Recipe, Truncated, Weighing
from counterpoise.weighting.summary import by_time_and_arm


class MatchedSets(NamedTuple):
    """For each member of each matched set: their row, the set, and the share of their weight it gives."""

    rows: Array
    sets: Array
    shares: Array


@dataclass(frozen=True, eq=False)
class Scheme:
    """How a study is weighted."""

    protocol: Protocol
    recipe: Recipe
    method: str
    remarks: tuple[str, ...] = ()
    unstackable: str | None = None  # what makes the stacked variance meaningless, if anything does
    matched: MatchedSets | None = None
    truncations: tuple[Truncated, ...] = ()
    among: str = ""  # who remains of the estimand's population, if the design left some out
    objection: str | None = None  # why these weights may be judged, but not used
    copies: Copies | None = None  # if the weights are those of clones or trials
    original: Scheme | None = None  # and then the weights of the user's own rows
    fully_weighted: Callable[[], Scheme] | None = None  # if the first decision is left to the outcome model

    @property
    def cohort(self) -> Cohort:
        """The rows that are weighted."""
        return self.copies.cohort if self.copies else self.protocol.cohort

    @property
    def ledger(self) -> Ledger:
        """The status of those rows."""
        return self.copies.ledger if self.copies else self.protocol.ledger

    @property
    def response(self) -> Response:
        """What estimates compare: the treatment, or the copies' strategy."""
        return self.copies.ledger.strategies if self.copies else self.protocol.response

    @property
    def needs(self) -> Needs | None:
        """For copies, the arms that their strategies need; otherwise None, since the estimand says."""
        return needs_of_copies(self.copies, len(self.protocol.response.arms)) if self.copies else None

    @property
    def estimand(self) -> str:
        return "ATT" if self.copies and self.copies.focal == 1 else self.protocol.estimand

    @property
    def model(self) -> ModelFit:
        """The main model."""
        return self.protocol.main.model

    @property
    def population(self) -> str:
        """The estimand, and who remains of its population."""
        return f"{self.estimand} {self.among}".strip()

    @cached_property
    def weighing(self) -> Weighing:
        """The weights as the partitions compute them."""
        return Weighing(self.recipe, self.ledger, self.protocol.sampling)

    @cached_property
    def ess(self) -> float:
        weighing = self.weighing
        total, squares = self.cohort.total(lambda part: ((w := weighing.values(part)).sum(), w @ w))
        return float(total**2 / squares)

    @cached_property
    def table(self) -> pl.DataFrame:
        """The weights' spread by time and arm."""
        return by_time_and_arm(self.cohort, self.weighing, self.truncations)

    def reweighed(self, weighing: Weighing) -> Scheme:
        """The scheme with the weights of a resample."""
        scheme = replace(self, recipe=weighing.recipe)
        vars(scheme)["weighing"] = weighing
        return scheme

    def checked(self) -> Scheme:
        """This scheme, if all its weights are finite."""
        weighing = self.weighing
        n, example = self.cohort.find(lambda part: ~(weighing.values(part) < 1e150))
        if n and weighing.sampling and self.cohort.find(lambda part: ~np.isfinite(weighing.base(part)))[0]:
            raise DataError(
                f"`{weighing.sampling.text}` is missing on {count(n, 'row')}{EXAMPLE}. Fill it in.", example
            )
        if n:
            raise DesignError(
                f"The weight is infinite on {count(n, 'row')}{EXAMPLE}: the model gives what happened a "
                "probability of 0. Use a smoother model.",
                example,
            )
        return self


@dataclass(frozen=True)
class Target:
    """The population that an estimand is about."""

    estimand: str
    focal: int | None
    time: int | None = None  # where some enter late, the first time: they have already survived for a while
    within: RowValues | None = None  # the rows of a subgroup

    @property
    def moves(self) -> bool:
        """Whether the score defines it, so that it moves with the treatment model."""
        return self.estimand in ("ATO", "ATM")

    def counts(self, weighing: Weighing, part: Partition) -> Array:
        """How much each person counts in it, on the row of their time zero; 0 on their other rows."""
        ledger = weighing.ledger
        share = ledger.starts(part)
        if self.time is not None:
            share = share & (part.rows.time == self.time)
        if self.within is not None:
            share = share & self.within(part)
        if self.moves:
            share = share * np.exp(weighing.recipe.log(part, TREATMENT))
        elif self.focal is not None:
            share = (
                share & (ledger.arms(part) == self.focal) & (weighing.recipe.log(part, TREATMENT) > -np.inf)
            )
        return np.where(share > 0, share * weighing.base(part), 0)
