"""Treatment strategies as rules: what each prescribes on a row, given the history so far."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.times import MAX_TIMES
from counterpoise.entry import check_number, public
from counterpoise.errors import OptionError
from counterpoise.formula.evaluate import Scope
from counterpoise.formula.expression import Node, parse_expression
from counterpoise.protocol.ledger import Ledger
from counterpoise.protocol.protocol import Protocol
from counterpoise.protocol.strategies import arm_of, course_of
from counterpoise.reading.values import Labels, Value, Values
from counterpoise.result import Array

FREE = -1  # in place of an arm, where a rule prescribes none


@dataclass(frozen=True)
class Rule:
    """A treatment strategy, for `clone`. This one leaves the treatment as it was."""

    name: str = "natural"

    @property
    def conditions(self) -> list[Node]:
        """What it reads."""
        return []

    @property
    def is_deterministic(self) -> bool:
        """Whether it prescribes the treatment on every row, or leaves it alone on every row."""
        return True

    def settled(self, protocol: Protocol) -> Rule:
        """The rule with its arms as this study numbers them."""
        return self

    def prescribed(self, ledger: Ledger, part: Partition) -> Array:
        """Each row's arm, or `FREE`; NaN where a condition that decides it is missing."""
        return np.full(len(part), float(FREE))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class Course(Rule):
    """An arm for each time."""

    arms: tuple[float, ...] = ()

    def prescribed(self, ledger: Ledger, part: Partition) -> Array:
        return np.array(self.arms)[part.rows.time]


@dataclass(frozen=True, repr=False, kw_only=True)
class _Conditional(Rule):
    condition: Node

    @property
    def conditions(self) -> list[Node]:
        return [self.condition]

    def holds(self, ledger: Ledger, part: Partition) -> Array:
        return truth_of(self.condition, ledger, part)


def truth_of(condition: Node, ledger: Ledger, part: Partition) -> Array:
    """A condition on every row: 1, 0 or NaN. A median that fills a gap decides nothing."""
    fitted, given = ledger.decisions[0], dict[Node, Values]()
    scope = Scope(part, replace(fitted.sample.context, fills={}), given)
    for lag in unfilled_lags(condition, fitted.response.node):
        values, unknown = scope.value(lag), part.cum(np.ones(len(part))) <= lag.options[0]
        given[lag] = (
            Labels(np.where(unknown, -1, values.codes), values.levels)
            if isinstance(values, Labels)
            else np.where(unknown, np.nan, values)
        )
    return scope.truth(condition)


def unfilled_lags(node: Node, treatment: Node) -> list[Node]:
    """The lags that have no value before the first row. Treatment and totals start from 0."""
    lags = (own for own in node.walk() if own.op == "lag" and own.options[1] is None)
    return [own for own in lags if own.args[0].op != "cum" and not set(own.columns) <= set(treatment.columns)]


@dataclass(frozen=True, repr=False, kw_only=True)
class _TreatWhen(_Conditional):
    then: Any
    otherwise: Any

    def settled(self, protocol: Protocol) -> Rule:
        if len(protocol.response.arms) > 2 and (self.then == "always" or self.otherwise == "never"):
            raise OptionError(
                "With several arms, name the two that cp.treat_when chooses between: give then= and "
                "otherwise=."
            )
        return replace(
            self,
            then=arm_of(protocol.response, self.then),
            otherwise=arm_of(protocol.response, self.otherwise),
        )

    def prescribed(self, ledger: Ledger, part: Partition) -> Array:
        return np.asarray(self.otherwise + (self.then - self.otherwise) * self.holds(ledger, part))


@dataclass(frozen=True, repr=False, kw_only=True)
class _StartWhen(_Conditional):
    grace: int

    @property
    def is_deterministic(self) -> bool:
        return not self.grace

    def settled(self, protocol: Protocol) -> Rule:
        protocol.main.model.need_binary("cp.start_when")
        return self

    def prescribed(self, ledger: Ledger, part: Partition) -> Array:
        followed = ledger.followed(part)
        holds = np.where(followed, self.holds(ledger, part), 0)
        due_for = part.cum(part.cum(holds == 1) > 0)  # rows since it first held, this one included
        arms = np.where(due_for > 0, 1.0, holds)
        if self.grace:
            started = part.lag(part.cum(followed & (ledger.treatment(part) == 1))) > 0
            arms[(due_for > 0) & (due_for <= self.grace) & ~started] = FREE
        return arms


@dataclass(frozen=True, repr=False, kw_only=True)
class ShiftedOdds(Rule):
    """The odds of treatment, multiplied."""

    factor: float

    @property
    def is_deterministic(self) -> bool:
        return False

    def settled(self, protocol: Protocol) -> Rule:
        protocol.main.model.need_binary("cp.shift_odds")
        return self


@public
def treat_when(condition: str, *, then: Value = "always", otherwise: Value = "never") -> Rule:
    """The strategy "treat on the rows where a condition holds, and on no others".

    Parameters
    ----------
    condition : str
        An expression, as in a formula, of what is known before the row's treatment.
    then, otherwise : arm, optional
        The arm where the condition holds, and where it does not. Several arms need both.

    Returns
    -------
    Rule
        For `clone`.

    Examples
    --------
    >>> import counterpoise as cp
    >>> cp.treat_when("l > 1")
    treat_when('l > 1')
    """
    arms = "" if (then, otherwise) == ("always", "never") else f", then={then!r}, otherwise={otherwise!r}"
    return _TreatWhen(
        f"treat_when({condition!r}{arms})",
        condition=parse_expression(condition),
        then=then,
        otherwise=otherwise,
    )


@public
def start_when(condition: str, *, grace: int = 0) -> Rule:
    """The strategy "start once a condition first holds, and never stop".

    Parameters
    ----------
    condition : str
        An expression, as in a formula, of what is known before the row's treatment.
    grace : int
        For how many rows, from the one where it first holds, people may start or wait as they would have.
        Those who are still waiting must start on the row after those.

    Returns
    -------
    Rule
        For `clone`.

    Examples
    --------
    >>> import counterpoise as cp
    >>> cp.start_when("cd4 < 350", grace=3)
    start_when('cd4 < 350', grace=3)
    """
    check_number("grace", grace, 0, MAX_TIMES, whole=True)
    name = f"start_when({condition!r}{f', grace={grace}' if grace else ''})"
    return _StartWhen(name, condition=parse_expression(condition), grace=grace)


@public
def shift_odds(factor: float) -> Rule:
    """The strategy "multiply everyone's odds of treatment, at every decision".

    It treats nobody who could never have been treated, so it needs no positivity.

    Parameters
    ----------
    factor : float
        Over 1 for more treatment, and under 1 for less.

    Returns
    -------
    Rule
        For `clone`.

    Examples
    --------
    >>> import counterpoise as cp
    >>> cp.shift_odds(2)
    shift_odds(2)
    """
    check_number("factor", factor, 1e-6, 1e6)
    return ShiftedOdds(f"shift_odds({factor:g})", factor=float(factor))


def rule_of(protocol: Protocol, given: Any) -> Rule:
    """Read a strategy as the user gave it."""
    if isinstance(given, Rule):
        return given.settled(protocol)
    if isinstance(given, str) and given == "natural" and given not in protocol.response.arms:
        return Rule()
    name, course = course_of(protocol, given, len(protocol.cohort.times) - 1)
    return Course(name, tuple(course))
