"""Accept an analysis only where it is shown to be covered. Anything else is a question for the user."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.status import Status
from counterpoise.engine.problem import RowValues
from counterpoise.errors import count
from counterpoise.formula.expression import Node
from counterpoise.models.checks import labelled_numbers
from counterpoise.models.roles import HISTORIES, Role
from counterpoise.notes import Note, caution
from counterpoise.protocol.columns import check_baseline_outcome, check_outcome_columns, name_held_columns
from counterpoise.protocol.decisions import check_decisions
from counterpoise.protocol.exits import check_exits, check_losses_on_durations
from counterpoise.protocol.numerators import check_numerators
from counterpoise.protocol.outcomes import Outcome
from counterpoise.protocol.protocol import Protocol
from counterpoise.protocol.timing import check_entry, check_order
from counterpoise.result import Array


def examine(protocol: Protocol, outcome: Outcome) -> list[Note]:
    """Ask every question but that of positivity. Return the assumptions that the result must name."""
    request, cohort = outcome.request, protocol.cohort
    roles = protocol.roles(outcome.formula.atoms)
    notes = labelled_numbers(cohort, outcome.formula)
    check_order(protocol, outcome)
    if protocol.decisions:
        check_outcome_columns(protocol, roles, outcome.census.one_each)
        check_baseline_outcome(protocol, outcome)
        notes += name_held_columns(protocol, outcome.formula)
        if not protocol.one_decision:
            notes += check_entry(protocol, "the history of treatment")
        elif request.last_only or any(role in HISTORIES for role in roles.values()):
            notes += check_entry(protocol, "the length of their follow-up")
        check_decisions(protocol, outcome.counted, roles)
        notes += _check_form(protocol, outcome, roles)
    if request.stabilised:
        notes += check_numerators(protocol, outcome.formula, roles)
    if request.duration is not None:
        check_losses_on_durations(protocol, request.duration)
        notes.append(Note("Follow-up that ends without the event is taken to end at random.", "follow-up"))
    return [
        *note_left_out(protocol),
        *notes,
        *check_exits(protocol, outcome, request.leaving == "random", request.function),
    ]


def _check_form(protocol: Protocol, outcome: Outcome, roles: Mapping[Node, Role]) -> list[Note]:
    treatment, arms, notes = protocol.main.response, protocol.response.categories, []
    if treatment in outcome.formula.factors and arms and arms.numbers is not None:
        text = (
            f"`{treatment.text}` has {len(arms.names)} arms, but enters as one straight line. Write "
            f"C({treatment.source}) to compare the arms, or I({treatment.source}) if a trend is meant."
        )
        notes.append(caution(text, "outcome model"))
    if not (outcome.census.one_each or protocol.one_decision or Role.TIME in roles.values()):
        text = (
            "The outcome is repeated, but the model has no time term, so a trend over time could pass for an "
            f"effect. Add C({protocol.cohort.time})."
        )
        notes.append(caution(text, "outcome model"))
    return notes


def count_statuses(protocol: Protocol, weights: RowValues | None = None) -> Array:
    """By status: the rows, the people who end up there, and the analysed people who lose some rows to it."""
    ledger, cohort, n = protocol.ledger, protocol.cohort, len(Status)

    def tally(part: Partition) -> Array:
        status = ledger.status(part).astype(int)
        if weights is not None:
            status = np.where((status == Status.ANALYSED) & (weights(part) == 0), Status.NO_WEIGHT, status)
        has = np.bincount(part.rows.person * n + status, minlength=part.n_people * n).reshape(-1, n) > 0
        analysed = has[:, Status.ANALYSED]
        ends = np.where(
            analysed, Status.ANALYSED, part.sum_by_person(part.rows, status * part.is_last())
        ).astype(int)
        return np.array(
            [np.bincount(status, minlength=n), np.bincount(ends, minlength=n), has[analysed].sum(axis=0)]
        )

    counts, outside = cohort.total(tally), cohort.whole.n_people - cohort.n_people
    counts[:, Status.OUTSIDE_SUBSET] = cohort.whole.n_rows - cohort.n_rows, outside, 0
    counts[2, Status.ANALYSED] = 0
    return counts


def note_left_out(protocol: Protocol) -> list[Note]:
    """Notes on the rows that the outcome or the one decision puts outside the study."""
    if not any(
        source.fitted.sample.condition or source.fitted.sample.exclusions for source in protocol.sources
    ):
        return []
    rows, people, _ = count_statuses(protocol)
    texts = {
        Status.NEVER_ELIGIBLE: (
            "they are never at risk of a decision: "
            f"{count(people[Status.NEVER_ELIGIBLE], 'person', 'people')}"
        ),
        Status.BEFORE_TIME_ZERO: (
            f"they come before the one decision: {count(rows[Status.BEFORE_TIME_ZERO], 'row')}"
        ),
        Status.AFTER_EVENT: f"they come after the event: {count(rows[Status.AFTER_EVENT], 'row')}",
    }
    return [Note(f"Left out, because {text}.", "follow-up") for status, text in texts.items() if rows[status]]
