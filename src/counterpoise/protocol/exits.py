"""Every exit is the event, a modelled loss or a planned end. Any other must not depend on what matters."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.status import Status, first_reason
from counterpoise.data.stores import hash_ids, mix
from counterpoise.errors import EXAMPLE, DesignError, count
from counterpoise.formula.expression import Node, call
from counterpoise.formula.sample import Sample
from counterpoise.formula.terms import Formula
from counterpoise.models.fitted import Fitted
from counterpoise.models.roles import FIXED
from counterpoise.notes import Note, setting
from counterpoise.protocol.ledger import Ledger
from counterpoise.protocol.links import Exits, compared_variables, count_exits, strongest_link
from counterpoise.protocol.outcomes import Outcome
from counterpoise.protocol.protocol import Protocol
from counterpoise.result import Array

_SPANS = 12
_RISK_BAND = 0.25  # on the logit of a dropout model's chance, within which rows are compared


def _goes_on(ledger: Ledger, counted: Sample, event: Node | None, part: Partition) -> Array:
    """The analysed rows after which another is due."""
    rows = counted.uses(part) & ~part.planned_ends
    if event is not None:
        rows &= counted.scope(part).number(event) != 1
    for fitted, _ in ledger.losses:
        if fitted not in ledger.dropouts:
            rows &= ~fitted.happens(part)
    return np.asarray(rows)


def unmodelled_exits(ledger: Ledger, counted: Sample, event: Node | None, part: Partition) -> Exits:
    """Who is seen no more although no model says why, to be judged by their last row."""
    rows = _goes_on(ledger, counted, event, part)
    for fitted in ledger.dropouts:
        rows &= ~fitted.happens(part)
    seen = ~np.isin(ledger.status(part), (Status.GAP, Status.MISSING_VALUE))
    return Exits(rows, rows & ~part.lead(seen, False), part.rows.time)


def _dropped(ledger: Ledger, counted: Sample, event: Node | None, part: Partition) -> Exits:
    """Who is cut for a missing value, to be judged by the rest of that row."""
    cuts = first_reason([fitted.sample.status(part) for fitted in ledger.models if fitted.sample.can_cut])
    status, strata = ledger.status(part), part.rows.time
    incomplete = (status == Status.MISSING_VALUE) & (cuts == Status.MISSING_VALUE)
    # Those whom a design leaves out were still complete, and so belong in the comparison.
    reached = incomplete | np.isin(status, (Status.ANALYSED, Status.LOST, Status.UNMATCHED))
    rows = (reached & (part.cum(reached) == 1)) | part.lag(_goes_on(ledger, counted, event, part), False)
    for fitted in ledger.dropouts:
        risk = part.lag(part.spread(fitted.sample.rows(part), np.clip(fitted.eta(part)[0], -12, 12)))
        strata = strata * 128 + np.floor(risk / _RISK_BAND).astype(int)
    return Exits(rows, rows & incomplete, strata)


def check_exits(protocol: Protocol, outcome: Outcome, stated_random: bool, function: str) -> list[Note]:
    """Ask about exits that no model covers, if they look informative. Otherwise name the assumption."""
    study = protocol.ledger, outcome.counted, outcome.request.ending if outcome.kind == "event" else None
    leaving, dropped = partial(unmodelled_exits, *study), partial(_dropped, *study)
    searches = [("leave before the planned end", leaving)] if len(protocol.cohort.times) > 1 else []
    if any(fitted.sample.cut_by for fitted in protocol.ledger.models):
        searches.append(("are dropped for a missing value", dropped))
    notes = []
    for verb, exits in searches:
        n_exits, n_rows = count_exits(protocol.cohort, exits)
        if not n_exits:
            continue
        link = None if stated_random else strongest_link(protocol, outcome, exits, (n_exits, n_rows))
        if link is not None:
            raise DesignError(
                f"{n_exits:,} people {verb}, which no model covers, and it depends on {link}. That biases "
                f"the estimate. {_remedy(protocol, outcome, exits is dropped)} To assume that it is "
                f"harmless, {setting(function, leaving='random')}."
            )
        basis = (
            "as was stated"
            if stated_random
            else "and no large link to the treatment, the outcome or a covariate was found"
        )
        notes.append(
            Note(f"People who {verb} ({n_exits:,}) are taken to do so at random, {basis}.", "follow-up")
        )
    if protocol.cohort.enrolment.end or protocol.cohort.enrolment.entry == "reset":
        notes.append(
            Note("When follow-up was planned to end is taken to say nothing about the outcome.", "follow-up")
        )
    return notes


def _remedy(protocol: Protocol, outcome: Outcome, for_missing: bool) -> str:
    if for_missing:
        return (
            "Fill in the missing values; or, if the complete records are the population that you want, "
            "choose them with subset=."
        )
    event = outcome.request.ending.source if outcome.kind == "event" else ""
    competing = (
        f"If another event ends their follow-up, {setting(outcome.request.function, competing='column')}. "
        if event and not outcome.request.competing
        else ""
    )
    return competing + (
        f"Fit `dropout({event}) ~ ...` and multiply in its censoring weights. If follow-up was meant to "
        f"stop there, {setting('fit', end='column')} with each person's last planned time."
    )


def check_losses_on_durations(protocol: Protocol, duration: Node) -> None:
    """A weight for each person cannot stand in for a loss that comes part of the way through follow-up."""
    for source in protocol.losses:
        n, example = protocol.cohort.find(partial(_lost_later, source.fitted, duration))
        if n:
            raise DesignError(
                f"{count(n, 'person is', 'people are')} lost (`{source.response.text}`) after some "
                f"follow-up{EXAMPLE}. Those who have the event early have less time to be lost, so one "
                "censoring weight for each person biases the risk. Leave those weights out and count the "
                "loss as censoring, or use a row for each person and period.",
                example,
            )


def _lost_later(fitted: Fitted, duration: Node, part: Partition) -> Array:
    return np.asarray(fitted.happens(part) & (fitted.sample.scope(part).number(duration) > 0))


def doubt_assumed_ends(protocol: Protocol, outcome: Outcome) -> list[Note]:
    """Problems with ends of follow-up that need no model, but that evidently depend on something."""
    if outcome.request.leaving == "random":
        return []
    if outcome.request.duration is not None:
        exits, what = _censored(protocol, outcome), "When follow-up ends without the event"
    elif protocol.cohort.enrolment.end:
        exits, what = partial(_planned, outcome), "The planned end of follow-up"
    else:
        return []
    treatment = protocol.treatment
    ignored = treatment, treatment and call("cum", treatment), outcome.node if outcome.is_hazard else None
    sizes = count_exits(protocol.cohort, exits)
    link = sizes[0] and strongest_link(protocol, outcome, exits, sizes, ignored)
    text = (
        f"{what} depends on {link}. If that bears on the outcome and is not in the outcome model, the "
        "estimate is biased. With a row for each person and period, fit `dropout(...) ~ ...` and multiply "
        "in its censoring weights. To assume that it is harmless, "
        f"{setting(outcome.request.function, leaving='random')}."
    )
    return [Note(text, "follow-up", "problem")] if link else []


def doubt_late_entry(protocol: Protocol, outcome: Outcome, held: Formula) -> list[Note]:
    """A problem if late entrants differ from those whom they join, in a covariate that is not held."""
    ledger, first = protocol.ledger, protocol.first_time

    def entries(part: Partition) -> Exits:
        rows = outcome.counted.uses(part) & (part.rows.time > first)
        return Exits(rows, rows & ledger.starts(part), part.rows.time)

    roles = protocol.roles(variable.node for variable in compared_variables(protocol, outcome))
    ignored = [
        node for node, role in roles.items() if role not in FIXED or set(node.columns) <= set(held.columns)
    ]
    sizes = count_exits(protocol.cohort, entries)
    link = sizes[0] and strongest_link(protocol, outcome, entries, sizes, ignored)
    text = (
        f"Late entrants differ from those whom they join in {link}, so they cannot stand in for them. Hold "
        "that in the model of cp.msm, or study each of its levels with by=."
    )
    return [Note(text, "follow-up", "problem")] if link else []


def _planned(outcome: Outcome, part: Partition) -> Exits:
    rows = outcome.counted.uses(part) & (part.rows.time < len(part.times) - 1)
    if outcome.kind == "event":
        rows &= outcome.counted.scope(part).number(outcome.request.ending) != 1
    return Exits(rows, rows & part.planned_ends, part.rows.time)


def _censored(protocol: Protocol, outcome: Outcome) -> Callable[[Partition], Exits]:
    """Durations are cut into spans, and each person is judged in one of them, drawn by lot."""
    sample, duration = outcome.sample, outcome.request.duration
    assert duration is not None
    longest = max(protocol.cohort.map(lambda part: sample.numbers(duration, part).max(initial=0)))

    def exits(part: Partition) -> Exits:
        scope, used = sample.scope(part), sample.uses(part)
        span = np.floor(np.where(used, scope.number(duration), 0) / max(longest, 1e-300) * _SPANS).astype(int)
        lot = (mix(hash_ids(part.layout.ids)) % np.uint64(_SPANS - 1)).astype(int)[part.rows.person]
        control = used & (span > lot)
        censored = used & (span == lot) & (scope.number(outcome.request.ending) == 0)
        return Exits(control | censored, censored, lot)

    return exits
