"""Every treatment that an outcome model reads is weighted, or is fixed by time and earlier treatment."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
import polars as pl

from counterpoise.data.cohort import Examples, examples, tally
from counterpoise.data.partition import Partition
from counterpoise.data.status import Status
from counterpoise.errors import EXAMPLE, DesignError, code, count
from counterpoise.formula.expression import Node
from counterpoise.formula.sample import Sample
from counterpoise.models.roles import FIXED, FROM_TREATMENT, HISTORIES, Role
from counterpoise.protocol.columns import same_at_baseline
from counterpoise.protocol.ledger import Ledger
from counterpoise.protocol.protocol import Protocol
from counterpoise.result import Array

_SCHEDULED = {Role.TIME, Role.PAST, Role.INHERITED}


def check_decisions(protocol: Protocol, counted: Sample, roles: Mapping[Node, Role]) -> None:
    """Refuse treatment that no weight covers. `roles` are those of the outcome model's variables."""
    if protocol.cohort.time is None or not any(
        source.fitted.sample.condition for source in protocol.decisions
    ):
        return
    read = [node for node, role in roles.items() if role in FROM_TREATMENT]
    if protocol.one_decision and any(roles[node] in HISTORIES for node in read):
        _check_before_time_zero(protocol)
    if all(node.op == "baseline" for node in read):
        return
    if not protocol.one_decision:
        baselines = [node for node, role in roles.items() if role in FIXED or node.op == "baseline"]
        _check_who_decides(protocol, counted)
        _check_starts(protocol, counted, baselines)
    _check_undecided_rows(protocol, counted)


def check_later_decisions(protocol: Protocol, counted: Sample) -> None:
    """As `check_decisions`, for follow-up that starts from a modelled decision, whatever came before it."""
    if any(source.fitted.sample.condition for source in protocol.decisions):
        if not protocol.one_decision:
            _check_who_decides(protocol, counted)
        _check_undecided_rows(protocol, counted)


def _idle(ledger: Ledger, counted: Sample, part: Partition) -> Array:
    """The analysed rows that hold no modelled decision."""
    return np.asarray(counted.uses(part) & ~ledger.decides(part))


def _check_who_decides(protocol: Protocol, counted: Sample) -> None:
    """A covariate must not choose who gets a decision, since no weight undoes that choice."""
    for source in protocol.decisions:
        conditions = protocol.conditions(source.fitted.sample)
        scheduled = [own for own, roles in conditions if roles <= _SCHEDULED]
        for condition in (own for own, _ in conditions if own not in scheduled):
            barred = partial(_barred, protocol.ledger, counted, source.fitted.sample, scheduled, condition)
            n, example = protocol.cohort.find(barred)
            if n:
                raise DesignError(
                    f"Whether `{source.response.text}` can change depends on {code(condition.text)}, which "
                    f"leaves {count(n, 'row')} without a decision{EXAMPLE}. Whatever is behind that "
                    "confounds every fixed strategy. Take it out of at_risk=, and model all the rows: the "
                    "chance of treatment then includes the chance of a decision.",
                    example,
                )


def _barred(
    ledger: Ledger, counted: Sample, sample: Sample, scheduled: list[Node], condition: Node, part: Partition
) -> Array:
    scope = sample.scope(part)
    tests = [
        _idle(ledger, counted, part),
        scope.truth(condition) != 1,
        *(scope.truth(own) == 1 for own in scheduled),
    ]
    return np.asarray(np.all(tests, axis=0))


def _check_starts(protocol: Protocol, counted: Sample, baselines: list[Node]) -> None:
    """Treatment that no model covers at the start must be held by the outcome model."""

    def is_held(node: Node) -> bool:
        return any(same_at_baseline(protocol.cohort, protocol.sample, node, own) for own in baselines)

    name = protocol.main.response.source
    if not is_held(protocol.main.response):
        refuse_unweighted_start(protocol, counted, f", or add baseline({name}) to the outcome model")
    conditions = filter(None, (source.fitted.sample.condition for source in protocol.decisions))
    roles = protocol.roles(atom for condition in conditions for atom in condition.atoms)
    inherited = next(
        (node for node, role in roles.items() if role is Role.INHERITED and not is_held(node)), None
    )
    if inherited is not None:
        raise DesignError(
            f"By `{inherited.text}`, some people were treated before their first row, and no weight makes "
            f"them like the others. Keep only new users with subset=, or add baseline({inherited.source}) "
            "to the outcome model."
        )


def refuse_unweighted_start(protocol: Protocol, counted: Sample, alternative: str = "") -> None:
    """Refuse first rows whose treatment differs although no model covers it."""
    ledger = protocol.ledger
    if ledger.takes_all or protocol.one_decision:
        return

    def unmodelled(part: Partition) -> tuple[Examples, set[float]]:
        a = ledger.treatment(part)
        idle = part.is_first() & _idle(ledger, counted, part) & np.isfinite(a)
        return examples(part, idle), set(np.unique(a[idle])[:2].tolist())

    rows, arms = protocol.cohort.total(unmodelled)
    if len(arms) > 1:
        (n, example), name = tally(rows), protocol.main.response.source
        raise DesignError(
            f"`{name}` differs among {count(n, 'first row')} outside at_risk{EXAMPLE}, and the weights do "
            'not cover that decision. Multiply in weights from a model with at_risk="first()", which is '
            f"`{name} ~ 1` if it was randomised{alternative}.",
            example,
        )


def _check_undecided_rows(protocol: Protocol, counted: Sample) -> None:
    """Where no decision is modelled, the time and the treatment so far must say what the treatment is."""
    ledger, has_arms = protocol.ledger, bool(protocol.response.arms)

    def survey(part: Partition) -> tuple[Examples, set[tuple[float, ...]]]:
        a = ledger.treatment(part)
        before = part.lag(a, np.nan)
        idle = _idle(ledger, counted, part) & np.isfinite(before + a)
        if not (changed := examples(part, idle & (a != before))) and not has_arms:
            return [], {(time, -np.inf) for time in np.unique(part.rows.time[idle]).tolist()}
        # Every history of doses is unique, and would seem to explain anything.
        history = [before, part.cum(np.nan_to_num(a)) - a] if has_arms else []
        step = a if has_arms else np.where(a == before, -np.inf, a)
        steps = pl.DataFrame([own[idle].astype(float) for own in (part.rows.time, *history, step)]).unique()
        return changed, set(steps.head(100_000).rows())

    changed, steps = protocol.cohort.total(survey)
    if changed and len({step[:-1] for step in steps}) < len(steps):
        (n, example), name = tally(changed), protocol.main.response.source
        raise DesignError(
            f"`{name}` changes on {count(n, 'row')} outside at_risk{EXAMPLE}, and the weights do not cover "
            f"those decisions. Model them too, or use baseline({name}) for the effect of the first one.",
            example,
        )


def lead_in(protocol: Protocol) -> dict[tuple[int, float], set[float]]:
    """With one decision: by time and eventual arm, the treatments that are recorded before time zero."""
    ledger, has_arms = protocol.ledger, bool(protocol.response.arms)

    def seen(part: Partition) -> dict[tuple[int, float], set[float]]:
        early = ledger.status(part) == Status.BEFORE_TIME_ZERO
        a, arm = ledger.treatment(part), ledger.arms(part)
        columns = (
            (part.rows.time, arm, a) if has_arms else (part.rows.time, 0 * arm, np.where(a == arm, np.inf, a))
        )
        found: dict[tuple[int, float], set[float]] = {}
        for time, chosen, value in (
            pl.DataFrame([own[early].astype(float) for own in columns])
            .unique()
            .drop_nans()
            .head(10_000)
            .rows()
        ):
            found.setdefault((int(time), chosen), set()).add(value)
        return found

    return protocol.cohort.total(seen)


def _check_before_time_zero(protocol: Protocol) -> None:
    if any(len(values) > 1 for values in lead_in(protocol).values()):
        name = protocol.main.response.source
        raise DesignError(
            f"The outcome model holds the history of `{name}`, which differs among people before the one "
            f"decision that is weighted. Model the earlier decisions too, or use only `{name}` itself."
        )
