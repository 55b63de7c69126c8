"""One status for every row. Weights, estimators and `cp.flow` all read it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.status import Status, first_reason
from counterpoise.engine.problem import RowValues
from counterpoise.formula.expression import Node
from counterpoise.models.fitted import Fitted
from counterpoise.models.response import Response
from counterpoise.result import Array

# Within a row the order is treatment, loss before the outcome, the outcome, and loss after it.
TREATMENT, LOSS_BEFORE, OUTCOME, LOSS_AFTER = range(4)


@dataclass(frozen=True, eq=False)
class Ledger:
    """What settles each row's status. It travels to the partitions."""

    decisions: tuple[Fitted, ...]
    eligibility: tuple[
        Node | None, ...
    ]  # for each of those, the part of its at_risk that is fixed at baseline
    one_decision: bool
    losses: tuple[tuple[Fitted, int], ...]  # each with its stage
    exclusions: tuple[RowValues, ...]  # further statuses, from a design or an outcome

    @property
    def models(self) -> list[Fitted]:
        return [*self.decisions, *(fitted for fitted, _ in self.losses)]

    @property
    def dropouts(self) -> list[Fitted]:
        """The models of dropout(), which cover every way of leaving the rows that they use."""
        return [fitted for fitted, _ in self.losses if fitted.response.node.op == "dropout"]

    @property
    def takes_all(self) -> bool:
        """Whether no row can be left out."""
        limited = any(own.sample.can_cut or own.sample.condition for own in self.decisions)
        return not (limited or self.losses or self.exclusions)

    @property
    def response(self) -> Response | None:
        """What estimates compare: the treatment, if there is one."""
        return self.decisions[0].response if self.decisions else None

    def status(self, part: Partition) -> Array:
        """Each row's `Status`."""
        return part.remember(self, "status", lambda: self._status(part))

    def analysed(self, part: Partition) -> Array:
        """Which rows are analysed."""
        return np.asarray(self.status(part) == Status.ANALYSED)

    def enrolled(self, part: Partition) -> Array:
        """Which rows are those of people in the study, from their time zero on."""
        outside = (Status.NEVER_ELIGIBLE, Status.BEFORE_TIME_ZERO, Status.TRIMMED)
        return ~np.isin(self.status(part), outside)

    def followed(self, part: Partition) -> Array:
        """Which rows are analysed, or would be but for a modelled loss."""
        return np.isin(self.status(part), (Status.ANALYSED, Status.LOST))

    def reached(self, part: Partition) -> Array:
        """Which rows are analysed, or are the very row whose outcome a loss keeps from us."""
        rows = self.analysed(part)
        for fitted in (fitted for fitted, stage in self.losses if stage == LOSS_BEFORE):
            rows = rows | (fitted.happens(part) & self.followed(part))
        return rows

    def starts(self, part: Partition) -> Array:
        """Which rows are the time zero of someone who is followed."""
        followed = self.followed(part)
        return np.asarray(followed & ~part.lag(followed, False))

    def decides(self, part: Partition) -> Array:
        """Which rows hold a decision that a treatment model covers."""
        return np.asarray(np.any([fitted.sample.uses(part) for fitted in self.decisions], axis=0))

    def treatment(self, part: Partition) -> Array:
        """Each row's arm or dose as recorded; NaN where it is missing."""
        fitted = self.decisions[0]
        return fitted.response.everywhere(fitted.sample.scope(part))

    def arms(self, part: Partition) -> Array:
        """With one decision, the arm or dose of each row's person; NaN if they face none."""

        def chosen() -> Array:
            decides = self.decides(part)
            arm = part.per_person(np.where(decides, self.treatment(part), 0))
            return np.where(part.per_person(decides) > 0, arm, np.nan)

        return part.remember(self, "arms", chosen)

    def _status(self, part: Partition) -> Array:
        reasons = [np.zeros(len(part), dtype=np.uint8)]
        if self.takes_all:
            return reasons[0]
        reasons += [fitted.sample.status(part) for fitted in self.models if fitted.sample.can_cut]
        if self.one_decision:
            reasons.append(self._before_decision(part, first_reason(reasons)))
        elif self.decisions and all(self.eligibility):
            scope = self.decisions[0].sample.scope(part)
            barred = [scope.truth(own)[part.baseline_rows] == 0 for own in self.eligibility if own]
            reasons.append(Status.NEVER_ELIGIBLE.where(np.all(barred, axis=0)))
        for fitted, stage in self.losses:
            lost = fitted.happens(part)
            reasons.append(Status.LOST.where(part.cum(lost) > (lost if stage == LOSS_AFTER else 0)))
        return first_reason([*reasons, *(exclusion(part) for exclusion in self.exclusions)])

    def _before_decision(self, part: Partition, cut: Array) -> Array:
        """Follow-up starts on the row of the one decision. Someone who is cut before it never starts."""
        decides = self.decides(part)
        waiting = Status.BEFORE_TIME_ZERO.where(part.cum(decides) == 0)
        why_not = part.per_person(cut * (part.cum(cut > 0) == 1))
        never = np.where(why_not > 0, why_not, Status.NEVER_ELIGIBLE)
        return np.where(part.per_person(decides) > 0, waiting, never)
