"""Treatment strategies, and whether the data can speak to them."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.status import Status
from counterpoise.engine.problem import RowValues
from counterpoise.errors import DesignError, OptionError, count, suggest
from counterpoise.formula.sample import Sample
from counterpoise.models.response import Response
from counterpoise.notes import Note, caution
from counterpoise.protocol.decisions import lead_in
from counterpoise.protocol.ledger import Ledger
from counterpoise.protocol.protocol import Protocol
from counterpoise.reading.values import Value, label_number, show, spells_number
from counterpoise.result import Array

_BEYOND_CHANCE = 7  # expected followers, where none is seen

Given = Value | Sequence[Value]  # a strategy as the user writes it


class Strategy(NamedTuple):
    """A name, the arm or dose at each time, and the rows of those who have followed it so far."""

    name: str
    course: Array
    follows: RowValues
    cautions: list[Note]


def read_strategy(
    protocol: Protocol, counted: Sample, given: Any, until: int, name: str | None = None
) -> Strategy:
    """Read "always", "never", an arm, a dose or a sequence. Refuse one that the data cannot speak to."""
    if not protocol.decisions:
        raise OptionError(
            "These weights have no treatment model, so there is no strategy to set. Include cp.weigh(...)."
        )
    name, course = course_of(protocol, given, until, name)
    times, response = protocol.cohort.times, protocol.response
    ledger = protocol.ledger

    def tally(part: Partition) -> Array:
        keeps, seen = _keeps_to(ledger, course, part), counted.uses(part)
        placed = seen & part.lag(keeps, True)
        return part.rows.sum_by_time(np.array([seen & (part.cum(~keeps) == 0), placed, placed & keeps]))

    followers, placed, stepped = protocol.cohort.total(tally).T
    cautions = []
    if response.arms:
        _check_steps(protocol, name, course, placed[: until + 1], stepped)
        if (
            not followers[until]
            and np.ptp(course[: until + 1]) == 0
            and (followers[0] or not protocol.absorbing)
        ):
            text = (
                f"Nobody followed `{name}` to {times.describe([until])}, so its estimate rests on the "
                "model's form."
            )
            cautions.append(caution(text, "strategy"))
    return Strategy(name, course, partial(follows_any, ledger, [course]), cautions)


def course_of(protocol: Protocol, given: Any, until: int, name: str | None = None) -> tuple[str, Array]:
    """A fixed strategy's name, and its arm or dose at each time."""
    times, response, is_sequence = protocol.cohort.times, protocol.response, np.ndim(given) == 1
    steps = list(given) if is_sequence else [given] * len(times)
    if not until < len(steps) <= len(times):
        raise OptionError(
            f"The strategy has {count(len(steps), 'step')}. Give one for each time, from the first to "
            f"{times.names[until]}."
        )
    course = np.array([arm_of(response, step) for step in steps + steps[-1:] * (len(times) - len(steps))])
    name = name or (",".join(map(show, steps)) if is_sequence else _plain_name(response, given))
    if protocol.absorbing and (np.diff(course) < 0).any():
        raise DesignError(
            f"The treatment never stops, so nobody can follow `{name}`. Give a strategy that does not stop "
            "it."
        )
    if protocol.one_decision and not protocol.time_zeros[0]:
        course = _with_lead_in(protocol, course, name, is_sequence)
    return name, course


def _with_lead_in(protocol: Protocol, course: Array, name: str, is_sequence: bool) -> Array:
    """The course with what the data record before the one decision, which no strategy can change."""
    zero, filled = protocol.first_time, course.copy()
    arm = course[zero] if protocol.response.arms else 0
    for (time, chosen), values in lead_in(protocol).items():
        if time < zero and chosen == arm and len(values) == 1:
            (value,) = values
            filled[time] = value if np.isfinite(value) else course[zero]
    if is_sequence and (filled != course).any():
        raise DesignError(
            f"The treatment is chosen once, at a later time, so nobody can follow `{name}`. Give one arm."
        )
    return filled


def _keeps_to(ledger: Ledger, course: Array, part: Partition) -> Array:
    """Whether each row's treatment is the one that a course prescribes."""
    a = ledger.treatment(part)
    if not ledger.one_decision:
        return np.asarray(a == course[part.rows.time])
    a = np.where(np.isnan(a), ledger.arms(part), a)  # it may be recorded only where it is decided
    return np.asarray((a == course[part.rows.time]) | (ledger.status(part) == Status.BEFORE_TIME_ZERO))


def _check_steps(protocol: Protocol, name: str, course: Array, placed: Array, stepped: Array) -> None:
    """Refuse a step that nobody takes, of those who were placed to, unless chance explains that."""
    moves = (course * len(protocol.response.arms) + np.append(course[0], course[:-1]))[: len(placed)]
    stepped = stepped[: len(placed)]
    for time in np.flatnonzero((stepped == 0) & (placed > 0)).tolist():
        rate = stepped[moves == moves[time]].sum() / placed[moves == moves[time]].sum()
        if rate == 0 or placed[time] * rate > _BEYOND_CHANCE or not stepped[:time].any():
            remedy = (
                "The treatment is chosen once: give one arm"
                if protocol.one_decision
                else "The data say nothing about this strategy: give a sequence that people do follow"
            )
            raise DesignError(
                f"Nobody takes the step that `{name}` needs at {protocol.cohort.times.describe([time])}, "
                f"although {placed[time]:,.0f} could have. {remedy}."
            )


def follows_any(ledger: Ledger, courses: Sequence[Array], part: Partition) -> Array:
    """Which rows belong to someone who has kept to one of the courses so far."""
    return np.asarray(np.any([part.cum(~_keeps_to(ledger, course, part)) == 0 for course in courses], axis=0))


def needs_of(ledger: Ledger, courses: Sequence[Array], part: Partition) -> Array:
    """By arm, the rows on which a course prescribes it to someone who has kept to that course until then."""
    arms = np.arange(len(ledger.decisions[0].response.arms))[:, None]
    needs = [
        (arms == course[part.rows.time]) & part.lag(follows_any(ledger, [course], part), True)
        for course in courses
    ]
    return np.asarray(np.any(needs, axis=0))


def _plain_name(response: Response, given: Any) -> str:
    if given in ("always", "never"):
        return str(given)
    return (
        f"{response.node.text} = "
        f"{response.arms[int(arm_of(response, given))] if response.arms else show(given)}"
    )


def arm_of(response: Response, value: Any) -> float:
    """The position of the arm that the user names, or the dose."""
    words = {"always": 1, "never": 0} if len(response.arms) == 2 else {} if response.arms else {"never": 0}
    label = show(float(value) if isinstance(value, bool | np.bool_) else value)
    if isinstance(value, str) and label not in (*response.arms, *words):
        label = show(response.meaning.code(label))
    if label in response.arms or label in words:
        return float(response.arms.index(label) if label in response.arms else words[label])
    # Beside labels that are other numbers, such as 1 and 2, a 0 or 1 could mean either.
    plain = response.arms == ("0", "1") or not any(map(spells_number, response.arms))
    if len(response.arms) == 2 and plain and (number := label_number(label)) is not None and number in (0, 1):
        return number
    if response.arms or not isinstance(value, numbers.Real) or not np.isfinite(float(value)):
        raise OptionError(
            f"{value!r} is not a strategy. "
            + (suggest(label, [*words, *response.arms]) if response.arms else "Give a dose.")
        )
    return float(value)
