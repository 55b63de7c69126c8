"""Which rows a model uses, and what happens to those with missing values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort, Examples, examples, tally
from counterpoise.data.partition import Partition, Rows
from counterpoise.data.status import Status, first_reason
from counterpoise.errors import EXAMPLE, DataError, count
from counterpoise.formula.evaluate import Context, Scope
from counterpoise.formula.expression import Node
from counterpoise.reading.values import is_missing
from counterpoise.result import Array


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows at risk, less any history that is cut short."""

    context: Context
    condition: Node | None = None
    cut_by: tuple[Node, ...] = ()  # a history ends where one of these is missing
    cut_at_gaps: bool = False
    # Each gives the rows' statuses. A history also ends at any that is not `ANALYSED`.
    exclusions: tuple[Callable[[Partition], Array], ...] = ()
    restrictions: tuple[Callable[[Partition], Array], ...] = ()

    @property
    def can_cut(self) -> bool:
        """Whether anything could end a history early."""
        return bool(self.cut_by or self.cut_at_gaps or self.exclusions)

    def cut(self, part: Partition) -> Array | None:
        """Rows at or after the end of a history; None if there can be none."""
        return part.remember(self, "cut", lambda: self.status(part) > 0) if self.can_cut else None

    def status(self, part: Partition) -> Array:
        """On each row, why its history has ended, if it has."""
        return part.remember(self, "status", lambda: self._status(part))

    def _status(self, part: Partition) -> Array:
        scope, incomplete = Scope(part, self.context), np.zeros(len(part), dtype=bool)
        for node in self.cut_by:
            incomplete |= is_missing(scope.value(node))
        if self.condition is not None and self.cut_by:
            at_risk = scope.truth(self.condition)
            incomplete = (incomplete & (at_risk == 1)) | np.isnan(at_risk)
        reasons = [Status.MISSING_VALUE.where(incomplete), *(own(part) for own in self.exclusions)]
        if self.cut_at_gaps:
            reasons.append(Status.GAP.where(part.after_gap()))
        reason = first_reason(reasons)
        return part.cum(reason * (part.cum(reason > 0) == 1)).astype(np.uint8)

    def scope(self, part: Partition) -> Scope:
        """The partition as this sample's formulas see it."""
        return Scope(part, self.context, cut=self.cut(part))

    def rows(self, part: Partition) -> Rows:
        """The rows used."""
        return part.remember(self, "rows", lambda: self._rows(part))

    def _rows(self, part: Partition) -> Rows:
        tests = [restriction(part) for restriction in self.restrictions]
        if self.condition is not None:
            tests.append(self.scope(part).truth(self.condition) == 1)
        if (cut := self.cut(part)) is not None:
            tests.append(~cut)
        return part.rows.where(np.all(tests, axis=0)) if tests else part.rows

    def kept(self, part: Partition) -> Array:
        """Whether each row comes before any end of its history."""
        cut = self.cut(part)
        return np.ones(len(part), dtype=bool) if cut is None else ~cut

    def uses(self, part: Partition) -> Array:
        """Whether each row of the partition is used."""
        rows = self.rows(part)
        return part.spread(rows, np.ones(len(rows), dtype=bool))

    def marks(self, part: Partition, chosen: Array) -> Array:
        """Which rows of the partition are among those chosen from the rows used."""
        return part.spread(self.rows(part), chosen)

    def numbers(self, node: Node, part: Partition) -> Array:
        """An expression's value on the rows used."""
        return self.scope(part).number(node)[self.rows(part).index]

    def at_time(self, time: int) -> Sample:
        """The rows at one position among the times."""
        return self.within(lambda part: part.rows.time == time)

    def within(self, restriction: Callable[[Partition], Array]) -> Sample:
        """The rows that also pass a test."""
        return replace(self, restrictions=(*self.restrictions, restriction))


class Census(NamedTuple):
    """How many rows a sample has."""

    by_time: Array
    by_partition: list[int]
    people: int
    cut_rows: int
    cut_people: int
    missing: dict[Node, Examples]

    @property
    def one_each(self) -> bool:
        """Whether nobody has more than one row."""
        return bool(self.people == self.by_time.sum())


def take_census(cohort: Cohort, sample: Sample, needed: Sequence[Node], *, thorough: bool = False) -> Census:
    """Count a sample's rows, and those on which a needed variable is missing.

    A variable made from complete columns is taken as complete, unless the census is `thorough`.
    """
    doubtful = [node for node in needed if thorough or not set(node.columns) <= cohort.store.complete]
    condition = sample.condition

    def task(part: Partition) -> Census:
        rows, cut, scope = sample.rows(part), sample.cut(part), sample.scope(part)
        used = sample.uses(part)
        missing = {node: examples(part, used & is_missing(scope.value(node))) for node in doubtful}
        if condition is not None:
            unknown = np.isnan(scope.truth(condition))
            missing[condition] = examples(part, unknown if cut is None else unknown & ~cut)
        people = part.n_people if rows is part.rows else np.count_nonzero(np.bincount(rows.person))
        ended = part.rows.person[:0] if cut is None else part.rows.person[cut]
        return Census(
            np.diff(rows.bounds), [len(rows)], int(people), len(ended), len(np.unique(ended)), missing
        )

    return cohort.total(task)


def refuse_missing(census: Census, remedy: str) -> None:
    """Name the first variable that is missing on a row in use."""
    for node, found in census.missing.items():
        if found:
            n, example = tally(found)
            raise DataError(
                f"`{node.text}` is missing or infinite on {count(n, 'row')}{EXAMPLE}. {remedy}", example
            )
