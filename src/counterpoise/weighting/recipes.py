"""Weights as recipes that any partition can follow. They are kept as logarithms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.errors import OptionError
from counterpoise.formula.evaluate import Context, Scope
from counterpoise.formula.expression import Node
from counterpoise.formula.sample import Sample
from counterpoise.models.fitted import Resample
from counterpoise.protocol.ledger import LOSS_BEFORE, OUTCOME, TREATMENT, Ledger
from counterpoise.result import Array
from counterpoise.weighting.factors import Factor


class Dependence(NamedTuple):
    """A fitted model behind the weights. Rows that a truncation clipped do not move with it."""

    factor: Factor
    delayed: bool
    truncations: tuple[Truncated, ...]
    applies: RowValues | None = None  # on copies, the rows that take the factor


class Recipe:
    """Weights that are known, or a base for those that depend on models."""

    def log(self, part: Partition, stage: int = OUTCOME) -> Array:
        """Log weights on every row, for everything up to and including this stage of the row."""
        raise NotImplementedError

    def dependences(self) -> Iterator[Dependence]:
        """The estimated models that the weights move with."""
        return iter(())

    def numerators(self) -> Iterator[Recipe]:
        """Recipes that each divide one numerator out again."""
        return iter(())

    def denominators(self) -> Iterator[tuple[Factor, int]]:
        """The inverse probabilities with their stages, if the weights are no more than their product."""
        raise OptionError(
            "Strategies need each row's own chance of treatment and of loss. Give weights from cp.weigh and "
            "cp.weigh_censoring, and truncate afterwards."
        )

    def refit(self, cohort: Cohort, resample: Resample) -> Recipe:
        """The recipe with every model fitted to a resample."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Cumulative(Recipe):
    """The product of some factors over a person's rows so far."""

    factors: tuple[Factor, ...]
    stage: int = TREATMENT

    def log(self, part: Partition, stage: int = OUTCOME) -> Array:
        sample = self.factors[0].fitted.sample

        def running() -> Array:
            logs = reduce(
                np.add, (part.spread(own.fitted.sample.rows(part), own.log(part)) for own in self.factors)
            )
            return part.cum(logs) if len(part.times) > 1 else logs

        logs = part.remember(self, "log", running)
        logs = logs if self.stage <= stage else part.lag(logs)
        cut = sample.cut(part)
        return logs if cut is None else np.where(cut, -np.inf, logs)

    def dependences(self) -> Iterator[Dependence]:
        return (
            Dependence(factor, self.stage > OUTCOME, ()) for factor in self.factors if factor.fitted.solution
        )

    def numerators(self) -> Iterator[Recipe]:
        return (Cumulative((Factor(own.fitted),), self.stage) for own in self.factors if own.power > 0)

    def denominators(self) -> Iterator[tuple[Factor, int]]:
        return ((own, self.stage) for own in self.factors if own.power < 0)

    def refit(self, cohort: Cohort, resample: Resample) -> Recipe:
        return replace(self, factors=tuple(factor.refit(cohort, resample) for factor in self.factors))


@dataclass(frozen=True, eq=False)
class Product(Recipe):
    """Several weights multiplied."""

    parts: tuple[Recipe, ...]

    def log(self, part: Partition, stage: int = OUTCOME) -> Array:
        return reduce(np.add, (recipe.log(part, stage) for recipe in self.parts))

    def dependences(self) -> Iterator[Dependence]:
        return (dependence for recipe in self.parts for dependence in recipe.dependences())

    def numerators(self) -> Iterator[Recipe]:
        return (own for recipe in self.parts for own in recipe.numerators())

    def denominators(self) -> Iterator[tuple[Factor, int]]:
        return (own for recipe in self.parts for own in recipe.denominators())

    def refit(self, cohort: Cohort, resample: Resample) -> Recipe:
        return Product(tuple(recipe.refit(cohort, resample) for recipe in self.parts))


@dataclass(frozen=True, eq=False)
class Truncated(Recipe):
    """Positive weights held between fixed bounds."""

    inner: Recipe
    low: float
    high: float
    among: RowValues  # the rows that may be clipped

    def log(self, part: Partition, stage: int = OUTCOME) -> Array:
        logs = self.inner.log(part, stage)
        return np.where(
            (logs > -np.inf) & self.among(part), np.clip(logs, np.log(self.low), np.log(self.high)), logs
        )

    def clipped(self, part: Partition) -> Array:
        """Which rows were changed. A weight that equals a bound, to rounding, was not."""
        return np.asarray(np.abs(self.inner.log(part) - self.log(part)) > 1e-12)

    def dependences(self) -> Iterator[Dependence]:
        return (d._replace(truncations=(*d.truncations, self)) for d in self.inner.dependences())

    def numerators(self) -> Iterator[Recipe]:
        return self.inner.numerators()

    def refit(self, cohort: Cohort, resample: Resample) -> Recipe:
        return replace(self, inner=self.inner.refit(cohort, resample))


@dataclass(frozen=True, eq=False)
class Fixed(Recipe):
    """Weights that no estimating equation describes."""

    values: Callable[[Partition], Array]
    origin: str
    stage: int = TREATMENT

    def log(self, part: Partition, stage: int = OUTCOME) -> Array:
        logs = np.log(self.values(part))
        # The weights are those of each row's outcome, so earlier in the row a loss has the last row's.
        return np.asarray(part.lag(logs) if stage < self.stage == LOSS_BEFORE else logs)

    def refit(self, cohort: Cohort, resample: Resample) -> Recipe:
        raise OptionError(
            f'The bootstrap is not valid for weights from {self.origin}. Use variance="robust".'
        )


@dataclass(frozen=True, eq=False)
class Weighing:
    """A recipe, with the sampling weights and any resample that multiply it."""

    recipe: Recipe
    ledger: Ledger
    sampling: Node | None = None
    resample: Resample | None = None

    def base(self, part: Partition) -> Array:
        """How much each row counts before any inverse probability."""
        counts = np.ones(len(part)) if self.resample is None else self.resample(part)
        return counts if self.sampling is None else counts * Scope(part, Context()).number(self.sampling)

    def scaled(self, part: Partition, logs: Array) -> Array:
        """Weights from their logs, times the base."""
        if self.sampling is None and self.resample is None:
            return np.asarray(np.exp(logs))
        base = self.base(part)
        return np.where((base == 0) | (logs == -np.inf), 0, base * np.exp(logs))

    def values(self, part: Partition) -> Array:
        """The weight of every row. One that is not analysed weighs 0."""

        def compute() -> Array:
            values = self.scaled(part, self.recipe.log(part))
            return values if self.ledger.takes_all else np.where(self.ledger.analysed(part), values, 0)

        return part.remember(self, "values", compute)

    def on(self, sample: Sample, part: Partition) -> Array:
        """The weights of a sample's rows."""
        return self.values(part)[sample.rows(part).index]

    @cached_property
    def unstabilised(self) -> Weighing:
        """The weights without their numerators."""
        undone = tuple(self.recipe.numerators())
        return replace(self, recipe=Product((self.recipe, *undone))) if undone else self

    def refit(self, cohort: Cohort, resample: Resample) -> Weighing:
        """The weights of a resample."""
        return replace(self, recipe=self.recipe.refit(cohort, resample), resample=resample)
