"""The order of things: when follow-up starts, and what comes before the outcome within a row."""

from __future__ import annotations

from counterpoise.data.status import Status
from counterpoise.errors import EXAMPLE, DesignError, code, count
from counterpoise.formula.expression import Node, column, parse_expression, quote
from counterpoise.formula.sample import Sample
from counterpoise.models.roles import Role
from counterpoise.notes import Note, setting
from counterpoise.protocol.ledger import LOSS_AFTER, LOSS_BEFORE, TREATMENT
from counterpoise.protocol.outcomes import Outcome
from counterpoise.protocol.protocol import Protocol, Source
from counterpoise.reading.values import is_missing


def check_entry(protocol: Protocol, what: str) -> list[Note]:
    """Ask about late entry, for something whose answer depends on it."""
    n, time, entry = protocol.late_entrants, protocol.cohort.time, protocol.cohort.enrolment.entry
    if not n:
        return []
    seen = f"{count(n, 'person starts', 'people start')} follow-up later than the others"
    if entry == "delayed":
        assumed = (
            f"{seen}. They are taken to be like those who are already followed at that `{time}`, and any "
            "history of treatment is taken to begin on their first row. Results under a strategy describe "
            "those who were there from the start."
        )
        return [Note(assumed, "follow-up")]
    ledger = protocol.ledger
    first = f"To count each person's time from their first row, {setting('fit', entry='reset')}."
    if protocol.cohort.find(lambda part: ledger.status(part) == Status.BEFORE_TIME_ZERO)[0]:
        first = (
            f"To count time from the decision, remove the rows before it and {setting('fit', entry='reset')}."
        )
    raise DesignError(
        f"{seen}, and {what} depends on when time zero is. {first} If `{time}` is the clock that matters, "
        f"such as age or time since diagnosis, {setting('fit', entry='delayed')}."
    )


def check_order(protocol: Protocol, outcome: Outcome) -> None:
    """Refuse a weight model or a subset that looks at an outcome which comes after it."""
    _check_subset(protocol, outcome)
    for source in protocol.sources:
        if source.stage != LOSS_AFTER:
            _check_predictors(protocol, source, outcome)
            _check_rows_at_risk(protocol, source, outcome)
        elif outcome.kind == "event":
            _check_no_loss_after_event(protocol, source, outcome)
        if source.stage != TREATMENT and outcome.request.competing is not None:
            _check_loss_is_not_competing(protocol, source, outcome.request.competing, outcome.counted)
        if not source.timing_stated:
            _check_lost_rows_are_empty(protocol, source, outcome)


def holds_outcome(protocol: Protocol, outcome: Node, used: set[str]) -> bool:
    """Whether some columns give the outcome away. A change score may share its earlier part with them."""
    if not used & outcome.current_columns:
        return False
    roles = protocol.roles(map(column, outcome.current_columns))
    later = {node.options[0] for node, role in roles.items() if role is Role.VARYING}
    # An incomplete column may be one that is recorded only at the end.
    later |= outcome.current_columns - used - protocol.cohort.store.complete
    return (later or outcome.current_columns) <= used


def _check_subset(protocol: Protocol, outcome: Outcome) -> None:
    subset, sample = protocol.cohort.enrolment.subset, outcome.sample
    if subset is None or not holds_outcome(protocol, outcome.node, parse_expression(subset).current_columns):
        return
    if protocol.cohort.find(lambda part: part.is_first() & sample.uses(part))[0]:
        raise DesignError(
            f"The subset {code(subset)} chooses people by the outcome `{outcome.node.text}`, which comes "
            "after the treatment. Choose them by what was known before it. For missing outcomes, fit a "
            "model of missing(...)."
        )


def _check_predictors(protocol: Protocol, source: Source, outcome: Outcome) -> None:
    fitted, response, node, sample = source.fitted, source.response, outcome.node, outcome.sample
    nodes = list(fitted.design.formula.factors)
    if source.stage == TREATMENT:
        nodes += filter(None, [response, fitted.sample.condition])
    elif (
        response.op == "column" or response == node
    ):  # one status column may well tell both loss and the event
        nodes.append(response)
    used = {name for own in nodes for name in own.current_columns}
    if not holds_outcome(protocol, node, used):
        return
    if protocol.cohort.find(lambda part: fitted.sample.uses(part) & sample.uses(part))[0]:
        remedy = (
            f"Use lag({quote(min(used & node.current_columns))}) there"
            if protocol.cohort.time
            else "Take it out"
        )
        if source.stage != TREATMENT and protocol.cohort.time:
            remedy += f", or {setting('weigh_censoring', when='after_outcome')}"
        raise DesignError(
            f"The outcome `{node.text}` is in the model of `{response.text}` on the same row, but comes "
            f"after it. {remedy}."
        )


def _check_rows_at_risk(protocol: Protocol, source: Source, outcome: Outcome) -> None:
    """A loss that comes before the outcome cannot have its rows at risk chosen by that outcome."""
    at_risk, node, sample = source.fitted.sample, outcome.node, outcome.sample
    if not (
        source.stage == LOSS_BEFORE
        and at_risk.condition
        and at_risk.condition.current_columns & node.current_columns
    ):
        return
    if not protocol.cohort.find(
        lambda part: at_risk.uses(part) & sample.marks(part, sample.numbers(node, part) != 0)
    )[0]:
        raise DesignError(
            f"The model of `{source.response.text}` leaves out rows by their `{node.text}`, but the loss "
            "comes before the outcome. Take that out of at_risk, or "
            f"{setting('weigh_censoring', when='after_outcome')}."
        )


def _check_no_loss_after_event(protocol: Protocol, source: Source, outcome: Outcome) -> None:
    at_risk, node, sample = source.fitted.sample, outcome.request.ending, outcome.counted
    n, example = protocol.cohort.find(
        lambda part: at_risk.uses(part) & (sample.scope(part).number(node) == 1)
    )
    if n:
        remedy = (
            f"dropout({node.text if node.op == 'or' else node.source})"
            if source.response.op == "dropout"
            else f'at_risk="{node.source} == 0"'
        )
        raise DesignError(
            f"The model of `{source.response.text}` includes {count(n, 'row')} with the event{EXAMPLE}. "
            f"Nobody is lost after their event: fit it with {remedy}.",
            example,
        )


def _check_loss_is_not_competing(protocol: Protocol, source: Source, competing: Node, sample: Sample) -> None:
    fitted = source.fitted
    n, example = protocol.cohort.find(
        lambda part: fitted.happens(part) & (sample.scope(part).number(competing) == 1)
    )
    if n:
        raise DesignError(
            f"On {count(n, 'row')}{EXAMPLE}, the competing event `{competing.text}` also counts as a loss "
            f"(`{source.response.text}`), whose weights remove it. For the risk with it present, take it "
            "out of that model. For the risk with it removed, leave competing= out.",
            example,
        )


def _check_lost_rows_are_empty(protocol: Protocol, source: Source, outcome: Outcome) -> None:
    fitted, node, sample = source.fitted, outcome.node, outcome.sample
    n, example = protocol.cohort.find(
        lambda part: fitted.happens(part) & ~is_missing(sample.scope(part).value(node))
    )
    if n:
        raise DesignError(
            f"`{node.text}` is recorded on {count(n, 'row')} where `{source.response.text}` is 1{EXAMPLE}. "
            "Say which comes first. To use those outcomes, "
            f"{setting('weigh_censoring', when='after_outcome')}; otherwise give it "
            '"before_outcome".',
            example,
        )
