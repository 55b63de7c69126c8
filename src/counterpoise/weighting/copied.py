"""Weights of copies: the original models' factors, each taken on the rows where a strategy needs it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.copies import CopyPartition, as_copies
from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.errors import DesignError, OptionError
from counterpoise.models.fitted import Resample
from counterpoise.notes import Note, apart_from
from counterpoise.protocol.copies import Copies
from counterpoise.protocol.copy_questions import check_copied_decisions
from counterpoise.protocol.ledger import OUTCOME, TREATMENT
from counterpoise.reading.sources import has
from counterpoise.result import Array
from counterpoise.weighting.factors import Factor
from counterpoise.weighting.recipes import Dependence, Product, Recipe, Weighing
from counterpoise.weighting.scheme import Scheme


class CopiedFactor(NamedTuple):
    """A factor, its stage within the row, and the copies' rows that take it."""

    factor: Factor
    stage: int
    applies: RowValues


@dataclass(frozen=True, eq=False)
class OnCopies(Recipe):
    """The product of some factors over a copy's rows so far. It is the ledger that makes a weight 0."""

    terms: tuple[CopiedFactor, ...]

    def log(self, part: Partition, stage: int = OUTCOME) -> Array:
        return part.remember(self, stage, partial(self._log, as_copies(part), stage))

    def _log(self, part: CopyPartition, stage: int) -> Array:
        logs, later = np.zeros((2, len(part)))
        for factor, own_stage, applies in self.terms:
            if (rows := applies(part)).any():
                own = np.where(rows, _on_original(factor, part.original)[part.made.origin], 0)
                logs += own
                if own_stage > stage:
                    later += own
        return np.asarray(part.cum(logs) - later)

    def dependences(self) -> Iterator[Dependence]:
        return (
            Dependence(factor, stage > OUTCOME, (), applies)
            for factor, stage, applies in self.terms
            if factor.fitted.solution
        )

    def refit(self, cohort: Cohort, resample: Resample) -> Recipe:
        models = {own.factor.fitted for own in self.terms}
        refitted = {fitted: fitted.refit(cohort, resample) for fitted in models}
        return OnCopies(
            tuple(
                own._replace(factor=replace(own.factor, fitted=refitted[own.factor.fitted]))
                for own in self.terms
            )
        )


def _on_original(factor: Factor, part: Partition) -> Array:
    def logs() -> Array:
        own = factor.log(part)
        return part.spread(factor.fitted.sample.rows(part), np.where(own == -np.inf, 0, own))

    return part.remember(factor, "log", logs)


@dataclass(frozen=True, eq=False)
class Numerator(Recipe):
    """A constant for each strategy (rows) and time."""

    logs: Array

    def log(self, part: Partition, stage: int = OUTCOME) -> Array:
        return np.asarray(self.logs[as_copies(part).arms, part.rows.time])

    def numerators(self) -> Iterator[Recipe]:
        yield Numerator(-self.logs)

    def refit(self, cohort: Cohort, resample: Resample) -> Recipe:
        return self


def denominators_of(scheme: Scheme, function: str) -> tuple[list[Factor], list[CopiedFactor]]:
    """The factors of treatment, and the terms of loss. Weights that cannot be copied are refused."""
    protocol = scheme.protocol
    if scheme.copies:
        raise OptionError(
            f"These weights are already those of copies. Give {function} the weights that they came from."
        )
    if not (protocol.decisions and protocol.response.arms):
        raise OptionError(
            f"{function} needs weights from a model of a treatment with arms. Include cp.weigh(...)."
        )
    factors = list(scheme.recipe.denominators())
    if protocol.estimand != "ATE" or not all(source.by_score for source in protocol.sources):
        raise OptionError(
            f"{function} needs the default weights of cp.weigh. Leave estimand= and method= out there."
        )
    return (
        [factor for factor, stage in factors if stage == TREATMENT],
        [CopiedFactor(factor, stage, everywhere) for factor, stage in factors if stage != TREATMENT],
    )


def everywhere(part: Partition) -> Array:
    """Every row."""
    return np.ones(len(part), dtype=bool)


def where_prescribed(part: Partition) -> Array:
    """The rows on which a copy must get some arm."""
    return np.asarray(as_copies(part).made.prescribed >= 0)


def scheme_on(
    original: Scheme, copies: Copies, terms: Sequence[CopiedFactor], method: str, remarks: Sequence[str] = ()
) -> Scheme:
    """The copies' weights, scaled to a mean of 1 for each strategy and time."""
    protocol, recipe = original.protocol, OnCopies(tuple(terms))
    check_copied_decisions(protocol, copies)
    plain, shape = (
        Weighing(recipe, copies.ledger, protocol.sampling),
        (len(copies.names), len(copies.cohort.times)),
    )

    def sums(part: Partition) -> Array:
        weights, cells = plain.values(part), as_copies(part).arms.astype(int) * shape[1] + part.rows.time
        counts = np.where(weights > 0, plain.base(part), 0)
        return np.array([np.bincount(cells, own, shape[0] * shape[1]) for own in (counts, weights)])

    sizes, totals = np.maximum(copies.cohort.total(sums), 1e-300)
    if not totals.max() < 1e150:
        raise DesignError(
            "Some weight is infinite: a model gives what happened a probability of 0. Use a smoother model."
        )
    shadowed = [
        name
        for name in (*copies.copier.names, copies.cohort.time)
        if name and name != protocol.cohort.time and has(protocol.cohort.source, name)
    ]
    notes = [
        *apart_from(original.remarks, "numerator"),
        Note("Stabilised to a mean of 1 for each strategy and time.", "numerator"),
        *(
            f"In formulas, `{name}` now means the copies' own column, and not the data's."
            for name in shadowed
        ),
        *remarks,
    ]
    stabilised = Product((recipe, Numerator(np.log(sizes / totals).reshape(shape))))
    return Scheme(
        protocol, stabilised, method, tuple(notes), original.unstackable, copies=copies, original=original
    )
