"""What must hold of clones and trials, and of an outcome model on them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from counterpoise.data.cohort import Examples, examples, tally
from counterpoise.data.copies import as_copies
from counterpoise.data.partition import Partition
from counterpoise.errors import EXAMPLE, DataError, DesignError, code, count, listing
from counterpoise.formula.evaluate import Scope
from counterpoise.formula.expression import Node, check_history, column, quote
from counterpoise.formula.terms import Formula
from counterpoise.models.roles import FIXED, Role
from counterpoise.notes import Note, caution
from counterpoise.protocol.columns import name_held_columns
from counterpoise.protocol.copies import UNKNOWN, Clones, Copies, Trials
from counterpoise.protocol.exits import check_exits, check_losses_on_durations
from counterpoise.protocol.outcomes import Outcome
from counterpoise.protocol.positivity import Needs
from counterpoise.protocol.protocol import Protocol
from counterpoise.protocol.questions import note_left_out
from counterpoise.protocol.rules import unfilled_lags
from counterpoise.protocol.timing import check_entry, check_order, holds_outcome
from counterpoise.reading.values import as_numbers
from counterpoise.result import Array


def check_conditions(protocol: Protocol, conditions: Sequence[Node]) -> None:
    """A condition may read only what is known before the row's treatment."""
    later = {
        name
        for source in protocol.sources
        for name in source.response.current_columns
        if source.response.op != "missing"
    }
    for condition in conditions:
        check_history(condition, protocol.cohort.time)
        protocol.cohort.require(condition.columns)
        if any(node.op == "dropout" for node in condition.walk()):
            raise DesignError(
                f"{code(condition.text)} looks into the future. Use only what is known before the treatment."
            )
        if used := later & (condition.current_columns | condition.baseline_columns):
            name = quote(min(used))
            raise DesignError(
                f"{code(condition.text)} reads `{name}`, which is not known before that row's treatment. "
                f"Use lag({name}), or lag(cum({name}))."
            )


def check_copied_decisions(protocol: Protocol, copies: Copies) -> None:
    """Whatever a strategy prescribes must be known, and be a decision that is weighted."""
    ledger, cohort, name = protocol.ledger, copies.cohort, protocol.main.response.text

    def faults(part: Partition) -> tuple[Examples, Examples, Examples]:
        own = as_copies(part)
        made, decides = own.made, ledger.decides(own.original)[own.made.origin]
        unrecorded = np.isnan(ledger.treatment(own.original))[made.origin]
        unknown, off = made.prescribed == UNKNOWN, made.off & ~decides
        return examples(part, unknown), examples(part, off & unrecorded), examples(part, off)

    unknown, unrecorded, undecided = map(tally, cohort.total(faults))
    if unknown[0]:
        conditions = listing([code(own.text) for own in copies.conditions])
        raise DataError(
            f"A condition ({conditions}) is missing on {count(unknown[0], 'row')} where it decides the "
            f"treatment{EXAMPLE}. Fill in those cells, or say what they mean with missing(). A lag has no "
            "value on a first row: add `and not first()`, or give it fill=.",
            unknown[1],
        )
    if unrecorded[0]:
        raise DataError(
            f"`{name}` is missing on {count(unrecorded[0], 'row')} where a strategy needs it{EXAMPLE}. Fill "
            "it in.",
            unrecorded[1],
        )
    if undecided[0]:
        remedy = (
            "This treatment never stops, so use cp.start_when, or a sequence that does not stop it"
            if protocol.absorbing
            else "Model those rows too, or have the strategy keep to what happens there"
        )
        raise DesignError(
            f"A strategy changes `{name}` on {count(undecided[0], 'row')} where no decision is "
            f"modelled{EXAMPLE}, so nobody can stand in for those people. {remedy}.",
            undecided[1],
        )


def needs_of_copies(copies: Copies, n_arms: int) -> Needs:
    """By arm, the original rows on which some copy must get it."""
    batches, focal = copies.cohort.batches, copies.focal
    compares_first = isinstance(copies.copier, Trials) and not copies.copier.grace

    def needs(part: Partition) -> Array:
        rows = np.zeros((n_arms, len(part)), dtype=bool)
        for own in batches(part):
            origin, prescribed = own.made.origin, own.made.prescribed
            forced = (prescribed >= 0) & ~(own.is_first() & compares_first)
            rows[prescribed[forced], origin[forced]] = True
            if compares_first:
                first = origin[own.first_rows]
                rows[
                    (slice(None), first) if focal is None else (1 - focal, first[own.made.arms == focal])
                ] = True
        return rows

    return lambda part: part.remember(needs, "rows", partial(needs, part))


def examine_copies(protocol: Protocol, copies: Copies, outcome: Outcome, original: Outcome) -> list[Note]:
    """Ask every question but that of positivity. `original` is the outcome on the user's own rows."""
    request, time = outcome.request, copies.cohort.time
    check_order(protocol, original)
    for condition in copies.conditions:
        if holds_outcome(protocol, request.ending, condition.current_columns):
            raise DesignError(
                f"{code(condition.text)} reads the outcome on the same row, but that comes after the "
                "treatment. Use lag() there."
            )
    for atom in outcome.formula.atoms:
        _check_column(protocol, copies, outcome, atom)
    notes = [*note_left_out(protocol), *name_held_columns(protocol, held_columns(copies, outcome.formula))]
    if isinstance(copies.copier, Clones):
        late = check_entry(protocol, "a strategy")
        notes += late if copies.copier.first is None else []
    if not copies.first_weighted:
        notes += _check_confounders(protocol, copies, outcome)
    if request.duration is not None:
        check_losses_on_durations(protocol, request.duration)
    if request.function == "msm" and not outcome.census.one_each and time not in outcome.formula.columns:
        notes.append(
            caution(
                f"The model has no time term, so a trend over time could pass for an effect. Add C({time}).",
                "outcome model",
            )
        )
    return [*notes, *check_exits(protocol, original, request.leaving == "random", request.function)]


def held_columns(copies: Copies, formula: Formula) -> Formula:
    """The plain columns of the user's that an outcome model reads, as a formula of their own."""
    own = {*copies.copier.names, copies.cohort.time}
    return formula.only(
        [(atom,) for atom in formula.atoms if atom.op == "column" and atom.options[0] not in own]
    )


def _check_column(protocol: Protocol, copies: Copies, outcome: Outcome, atom: Node) -> None:
    own, strategy = {*copies.copier.names, copies.cohort.time}, copies.ledger.strategies.node.text
    original_time, is_start = protocol.cohort.time, atom.op == "baseline"
    inner = atom.args[0] if is_start else atom
    if (
        inner.op == "column"
        and inner.options[0] in own
        and (is_start or inner.options[0] != original_time or copies.cohort.time == original_time)
    ):
        return
    treatment = set(protocol.main.response.columns)
    if treatment & (inner.current_columns if is_start else set(atom.columns)):
        raise DesignError(
            f"The outcome model holds `{atom.text}`, but here it is `{strategy}` that sets the treatment. "
            f"Write `{strategy}` in its place."
        )
    if is_start and inner.current_columns & set(outcome.request.ending.columns):
        raise DesignError(
            f"Within a row the outcome follows the treatment, so `{atom.text}` is a result of the first "
            f"treatment. Use baseline(lag({inner.source}))."
        )
    for lag in unfilled_lags(atom, protocol.main.response):
        if copies.cohort.find(partial(_starts_within, lag.options[0]))[0]:
            raise DesignError(
                f"`{lag.text}` has no value where follow-up starts on someone's first row, and a 0 would "
                "pass for a real one. Give it fill=, or let nobody start there."
            )
    if set(inner.columns) & (own - {original_time}):
        raise DesignError(
            f"`{atom.text}` takes the history of a column that only the copies have. Write it without that."
        )
    allowed = (Role.TIME, *FIXED) if isinstance(copies.copier, Clones) else (Role.BASELINE,)
    if not is_start and protocol.roles([atom])[atom] not in allowed:
        remedy = "`trial` and `followup`" if atom.columns == [original_time] else f"baseline({atom.source})"
        raise DesignError(
            f"`{atom.text}` changes during follow-up, so a strategy cannot hold it fixed. Use {remedy}."
        )


def _starts_within(n_rows: int, part: Partition) -> Array:
    """The first rows of copies that start within their person's first rows."""
    own = as_copies(part)
    return np.asarray(
        part.is_first() & (own.original.cum(np.ones(len(own.original)))[own.made.origin] <= n_rows)
    )


def _check_confounders(protocol: Protocol, copies: Copies, outcome: Outcome) -> list[Note]:
    """Without its weight, the first decision's predictors must be in the outcome model, if they vary."""
    if outcome.request.function != "msm":
        raise DesignError(
            'With baseline="outcome", only an outcome model adjusts for who starts. Use cp.msm, or leave '
            "baseline= out."
        )
    held = [atom.args[0] if atom.op == "baseline" else atom for atom in outcome.formula.atoms]
    atoms = list(
        dict.fromkeys(atom for source in protocol.decisions for atom in source.fitted.design.formula.atoms)
    )
    context = protocol.sample.context

    def ends(node: Node, part: Partition) -> set[float]:
        own = as_copies(part)
        values = as_numbers(Scope(own.original, context).value(node))[own.made.origin[own.first_rows]]
        return {float(np.nanmin(values)), float(np.nanmax(values))}

    absent = [
        atom
        for atom in atoms
        if atom not in held
        and (
            atom.op != "baseline"
            or protocol.roles(atom.args)[atom.args[0]] is not Role.BASELINE
            or atom.args[0] not in held
        )
        and len(copies.cohort.total(partial(ends, atom))) > 1
    ]
    timed = [atom for atom in absent if atom.columns == [protocol.cohort.time]]
    if others := [f"baseline({atom.source})" for atom in absent if atom not in timed]:
        raise DesignError(
            'With baseline="outcome", the outcome model must hold the confounders of starting. Add '
            f"{listing(others, 20)}."
        )
    text = "Who starts depends on the time, which the outcome model does not adjust for. Add `trial`."
    return [caution(text, "outcome model")] if timed and column("trial") not in held else []
