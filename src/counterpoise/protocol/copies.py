"""Who is copied, and until when each copy keeps to its strategy: clones and sequential trials."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from counterpoise.data.copies import Copier, CopyCohort, CopyPartition, CopyRows, as_copies
from counterpoise.data.partition import Partition
from counterpoise.data.status import Status
from counterpoise.formula.expression import Node
from counterpoise.models.response import Response
from counterpoise.protocol.ledger import Ledger
from counterpoise.protocol.rules import FREE, Rule, truth_of
from counterpoise.result import Array

_BATCH_ROWS = 2_000_000


@dataclass(frozen=True, eq=False)
class Clones(Copier):
    """One copy of each person for each strategy, on the study's clock."""

    ledger: Ledger
    rules: tuple[Rule, ...]
    first: int | None = (
        None  # if some enter late, the first time: no weight covers the decisions that they missed
    )

    def _reached(self, part: Partition) -> Array:
        rows = self.ledger.reached(part)
        return (
            rows
            if self.first is None
            else rows & (part.per_person(rows & (part.rows.time == self.first)) > 0)
        )

    def sizes(self, part: Partition) -> list[int]:
        n = part.remember(self, "size", lambda: int(np.count_nonzero(self._reached(part))))
        return [n] * len(self.rules) if n else []

    def rows(self, part: Partition, batch: int) -> CopyRows:
        ledger = self.ledger
        prescribed = self.rules[batch].prescribed(ledger, part)
        if ledger.one_decision:
            prescribed = np.where(ledger.decides(part), prescribed, FREE)
        reached = self._reached(part)
        off = reached & (prescribed != FREE) & ~(np.abs(ledger.treatment(part) - prescribed) == 0)
        origin = np.flatnonzero(reached & (part.cum(off) == off))
        person = part.rows.person[origin]
        present = np.bincount(person, minlength=part.n_people) > 0
        owners = np.flatnonzero(present).astype(np.int32)
        return CopyRows(
            origin.astype(np.int32),
            np.searchsorted(origin, part.rows.bounds),
            (np.cumsum(present, dtype=np.int32) - 1)[person],
            np.nan_to_num(prescribed[origin], nan=UNKNOWN).astype(np.int8),
            off[origin],
            owners,
            np.full(len(owners), batch, dtype=np.int16),
        )

    def column(self, part: CopyPartition, name: str) -> Array:
        return np.asarray((part.arms + 1) % len(self.rules))  # the last strategy is the first level


UNKNOWN = -2  # in place of an arm, where a condition that decides it is missing


@dataclass(frozen=True, eq=False)
class Trials(Copier):
    """A copy from each eligible row, on a clock that starts there. With grace, one for each arm."""

    ledger: Ledger
    eligible: Node
    per_protocol: bool
    grace: int = 0
    excused: Node | None = None

    def starts(self, part: Partition) -> Array:
        """Which rows start a trial."""
        return np.asarray(self.ledger.reached(part) & (truth_of(self.eligible, self.ledger, part) == 1))

    def _batches(self, part: Partition) -> list[tuple[Array, int]]:
        """Each batch's first rows, and at most how many rows it has."""

        def split() -> list[tuple[Array, int]]:
            reached, first = self.ledger.reached(part), np.flatnonzero(self.starts(part))
            left = np.minimum((part.per_person(reached) - part.cum(reached))[first] + 1, len(self.times))
            left *= 2 if self.grace else 1
            cuts = np.flatnonzero(np.diff(np.cumsum(left) // _BATCH_ROWS)) + 1
            return [
                (rows, int(own.sum()))
                for rows, own in zip(np.split(first, cuts), np.split(left, cuts), strict=True)
                if len(rows)
            ]

        return part.remember(self, "batches", split)

    def sizes(self, part: Partition) -> list[int]:
        return [size for _, size in self._batches(part)]

    def rows(self, part: Partition, batch: int) -> CopyRows:
        first = self._batches(part)[batch][0]
        arms = np.nan_to_num(self.ledger.treatment(part)[first]).astype(np.int8)
        if self.grace:
            first, arms = np.tile(first, 2), np.repeat(np.arange(2, dtype=np.int8), len(first))
        steps = list(self._follow(part, first, arms))
        copy, *columns = map(np.concatenate, zip(*steps, strict=True))
        # With the longest copies first, those that are left at any time are one run.
        ranking = np.argsort(-np.bincount(copy).astype(np.int16), kind="stable")
        rank = np.empty(len(ranking), dtype=np.int32)
        rank[ranking] = np.arange(len(ranking))
        sizes = np.pad([len(step[0]) for step in steps], (0, len(self.times) - len(steps)))
        bounds = np.cumulative_sum(sizes, include_initial=True)
        order = np.empty(len(copy), dtype=np.intp)
        order[np.repeat(bounds[:-1], sizes) + rank[copy]] = np.arange(len(copy))
        origin, prescribed, off = (own[order] for own in columns)
        return CopyRows(
            origin,
            bounds,
            rank[copy[order]],
            prescribed,
            off,
            part.rows.person[first[ranking]],
            arms[ranking],
        )

    def _follow(self, part: Partition, rows: Array, arms: Array) -> Iterator[tuple[Array, ...]]:
        """At each time: the copies that are left, their rows, what is prescribed, and who deviates."""
        ledger, copies = self.ledger, np.arange(len(rows))
        following = part.lead(np.where(ledger.reached(part), np.arange(len(part)), -1), -1)
        treatment = ledger.treatment(part)
        excuse = truth_of(self.excused, ledger, part) if self.excused else None
        started, released = np.zeros((2, len(rows)), dtype=bool)
        for followup in range(len(self.times)):
            a = treatment[rows]
            prescribed = arms.copy() if self.per_protocol or not followup else np.full_like(arms, FREE)
            if followup < self.grace:
                prescribed[(arms == 1) & ~started] = FREE
                started = started | (a == 1)
            if excuse is not None and followup:
                prescribed[np.isnan(excuse[rows])] = UNKNOWN
                prescribed[released | (excuse[rows] == 1)] = FREE
                released = released | ((excuse[rows] == 1) & (a != arms))
            off = (prescribed != FREE) & (a != prescribed)
            yield copies, rows, prescribed, off
            rows = following[rows]
            left = np.flatnonzero((rows >= 0) & ~off)
            if not len(left):
                return
            copies, rows, arms, started, released = (
                own[left] for own in (copies, rows, arms, started, released)
            )

    def column(self, part: CopyPartition, name: str) -> Array:
        if name == "arm":
            return part.arms
        original, made = part.original, part.made
        rows = made.origin[part.first_rows] if name == "trial" else made.origin
        times = original.times.numbers[np.searchsorted(original.rows.bounds, rows, side="right") - 1]
        return np.asarray(times[made.copy] if name == "trial" else times)


@dataclass(frozen=True, eq=False)
class CopiesLedger(Ledger):
    """The status of copies' rows. To an estimator, a copy is a person whose one decision is its strategy."""

    original: Ledger
    strategies: Response

    @property
    def takes_all(self) -> bool:
        return False

    @property
    def response(self) -> Response:
        return self.strategies

    def starts(self, part: Partition) -> Array:
        return part.is_first()

    def treatment(self, part: Partition) -> Array:
        return as_copies(part).arms.astype(float)

    def arms(self, part: Partition) -> Array:
        return as_copies(part).arms

    def _status(self, part: Partition) -> Array:
        copies = as_copies(part)
        status = self.original.status(copies.original)[copies.made.origin]
        status[copies.made.off] = Status.OFF_STRATEGY
        return np.asarray(status)


@dataclass(frozen=True, eq=False)
class Copies:
    """A study's copies, and what they are to be compared on."""

    cohort: CopyCohort
    ledger: CopiesLedger
    names: tuple[str, ...]  # as results show the strategies
    shown: tuple[int, ...]  # their order there, with the reference last
    focal: int | None  # the strategy whose copies make up the target population; None for all copies
    conditions: tuple[Node, ...]
    first_weighted: bool = True  # false if the outcome model must adjust for the first decision

    @property
    def copier(self) -> Copier:
        return self.cohort.batches.copier

    @property
    def unit(self) -> tuple[str, str]:
        """What one copy is called, and several."""
        return ("clone", "clones") if isinstance(self.copier, Clones) else ("person-trial", "person-trials")


def ledger_of_copies(original: Ledger, strategies: Response) -> CopiesLedger:
    """A ledger with no models of its own."""
    return CopiesLedger((), (), True, (), (), original, strategies)
