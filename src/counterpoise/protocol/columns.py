"""Which columns an outcome model may hold, and which of them a strategy may hold fixed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.errors import DesignError, listing
from counterpoise.formula.expression import Node
from counterpoise.formula.sample import Sample
from counterpoise.formula.terms import Formula
from counterpoise.models.roles import FIXED, Role, follows_from, history_keys
from counterpoise.notes import Note
from counterpoise.protocol.outcomes import Outcome
from counterpoise.protocol.protocol import Protocol
from counterpoise.reading.values import as_numbers
from counterpoise.result import Array

_BEYOND_CHANCE = 12  # minus the log of a probability


def _remembered(test: Callable[[Protocol, Node], bool]) -> Callable[[Protocol, Node], bool]:
    return lambda protocol, node: protocol.remember((test, node), partial(test, protocol, node))


def check_outcome_columns(protocol: Protocol, roles: Mapping[Node, Role], last_only: bool) -> None:
    """Refuse a column that treatment may have changed, or that looks into the future."""
    varying = next((node for node, role in roles.items() if role is Role.VARYING), None)
    if varying is not None:
        raise DesignError(
            f"`{varying.text}` changes over time, and is not a function of time or of the treatment. If "
            f"treatment affects it, adjusting for it biases the estimate. Use baseline({varying.source}), "
            "or leave it to the weights."
        )
    future = (
        None if last_only else next(filter(partial(_foresees, protocol), _unvouched(protocol, roles)), None)
    )
    if future is not None:
        raise DesignError(
            f"`{future.text}` follows from a person's whole course of treatment, so on early rows it tells "
            "the future. Write the treatment so far in the formula, as in "
            f"I(cum({protocol.main.response.source}) > 0)."
        )


def check_baseline_outcome(protocol: Protocol, outcome: Outcome) -> None:
    """Refuse to take the first outcome both as a result of the first treatment and as prior to it."""
    ledger, sample, node = protocol.ledger, outcome.sample, outcome.node
    for atom in outcome.formula.atoms:
        if atom.op != "baseline" or not set(node.columns) <= set(atom.columns):
            continue
        if protocol.cohort.find(lambda part: part.is_first() & sample.uses(part) & ledger.decides(part))[0]:
            raise DesignError(
                f"Within a row the outcome follows the treatment, so `{atom.text}` is a result of the first "
                "treatment, and adjusting for it biases the estimate. Leave it out. If the outcome is "
                "measured before the treatment, move each one to the row before, and keep the first as a "
                "column of its own."
            )


def name_held_columns(protocol: Protocol, formula: Formula) -> list[Note]:
    """Name the fixed columns that only the user's word puts before the treatment."""
    unvouched = _unvouched(protocol, protocol.roles(formula.atoms))
    if not unvouched:
        return []
    names = listing([f"`{node.text}`" for node in unvouched], 10)
    text = (
        f"Taken to come before the treatment, although no treatment model holds it: {names}. Anything that "
        "the treatment affects would bias the estimate."
    )
    return [Note(text, "outcome model")]


def check_held_fixed(protocol: Protocol, formula: Formula, declared: bool = False) -> None:
    """Refuse a column that cannot keep its value while the treatment is changed.

    Columns are `declared` where the user has named them as baseline covariates.
    """
    treatment = protocol.main.response
    nodes = list(dict.fromkeys(node for factor in formula.factors for node in _held(factor, treatment)))
    roles = protocol.roles(nodes)
    for node, role in roles.items():
        if role is not Role.TIME and role not in FIXED:
            raise DesignError(
                f"A strategy cannot recompute `{node.text}`. Write treatment history in the formula, as in "
                f"cum({treatment.source}) or lag({treatment.source}), and a covariate as "
                f"baseline({node.source})."
            )
        if node.op == "baseline" and protocol.cohort.time in node.columns and protocol.late_entrants:
            raise DesignError(
                f"A strategy starts everyone at the first time, so it cannot keep `{node.text}`. Give the "
                "time of entry as a column."
            )
    for node in _unvouched(protocol, roles):
        if _foresees(protocol, node) or _constant_in_one_arm(protocol, node):
            raise DesignError(
                f"`{node.text}` looks computed from `{treatment.text}`, and cannot be recomputed when that "
                f"is changed. Write it in the formula, as in {treatment.source} * x. If it does come before "
                "the treatment, add it to the treatment model."
            )
        if not (declared or node.op == "baseline" or _is_among(protocol, node, protocol.predictors)):
            raise DesignError(
                f"`{node.text}` is in no weight model, so nothing shows that it comes before the treatment, "
                f"and a strategy would hold it fixed. If it does, write baseline({node.source}). If it is "
                f"computed from `{treatment.text}`, write that in the formula, as in {treatment.source} * x."
            )


def _held(node: Node, treatment: Node) -> list[Node]:
    """The columns and baseline values that keep their value under a strategy."""
    if node == treatment:
        return []
    if node.op == "column" or (node.op == "baseline" and treatment not in node.walk()):
        return [node]
    return [inner for arg in node.args for inner in _held(arg, treatment)]


def _unvouched(protocol: Protocol, roles: Mapping[Node, Role]) -> list[Node]:
    """The fixed columns that no treatment model shows to come before the treatment."""
    confounders = [atom for source in protocol.decisions for atom in source.fitted.design.formula.atoms]
    return [
        node for node, role in roles.items() if role in FIXED and not _is_among(protocol, node, confounders)
    ]


def _is_among(protocol: Protocol, node: Node, predictors: Sequence[Node]) -> bool:
    """Whether a column is a predictor, or a predictor's value on the first row."""
    if node in predictors or (node.op == "baseline" and node.args[0] in predictors):
        return True
    same = partial(same_at_baseline, protocol.cohort, protocol.sample, node)
    return any(protocol.remember((node, other), partial(same, other)) for other in predictors)


@_remembered
def _foresees(protocol: Protocol, node: Node) -> bool:
    """Whether a column follows from a person's treatments, and not from the first alone."""
    sample, treatment = protocol.sample, protocol.main.response
    if protocol.one_decision or not protocol.response.arms:
        return False

    def values(part: Partition) -> Array:
        return np.asarray(as_numbers(sample.scope(part).value(node))[part.first_rows])

    def history(last: bool, part: Partition) -> Array:
        keys = history_keys(sample, treatment, part)
        return part.sum_by_person(part.rows, keys * part.is_last()) if last else keys[part.first_rows]

    cohort = protocol.cohort
    return follows_from(cohort, partial(history, True), values) and not follows_from(
        cohort, partial(history, False), values
    )


@_remembered
def _constant_in_one_arm(protocol: Protocol, node: Node) -> bool:
    """Whether an arm has one value, which too many others lack for that to be chance.

    With repeated decisions the arms are those of the first decision, and never having another.
    """
    ledger, sample, arms = protocol.ledger, protocol.sample, np.arange(len(protocol.response.arms))[:, None]

    def members(part: Partition) -> tuple[Array, Array]:
        x, a = as_numbers(sample.scope(part).value(node)), ledger.treatment(part)
        rows = ledger.starts(part) & np.isfinite(x)
        groups = a == arms
        if not ledger.one_decision:
            groups = np.vstack(
                [groups, groups & (part.per_person(np.abs(a - a[part.baseline_rows]) > 0) == 0)]
            )
        return x[rows], groups[:, rows]

    def ends(part: Partition) -> tuple[set[float], ...]:
        x, groups = members(part)
        return tuple({x[own].min(), x[own].max()} if own.any() else set() for own in groups)

    def sizes(group: int, value: float, part: Partition) -> Array:
        x, groups = members(part)
        return np.array([np.count_nonzero(x != value), np.count_nonzero(groups[group]), len(x)])

    for group, seen in enumerate(protocol.cohort.total(ends)):
        if len(seen) == 1:
            differing, inside, n = protocol.cohort.total(partial(sizes, group, seen.pop()))
            if differing and -differing * np.log1p(-inside / n) > _BEYOND_CHANCE:
                return True
    return False


def same_at_baseline(
    cohort: Cohort, sample: Sample, a: Node, b: Node, rows: RowValues = Partition.is_first
) -> bool:
    """Whether two variables agree on everyone's first row, or on some other rows."""

    def compare(part: Partition) -> Array:
        first, second = (as_numbers(sample.scope(part).value(node))[rows(part)] for node in (a, b))
        return np.array([np.count_nonzero(first == second), np.count_nonzero(np.abs(first - second) > 0)])

    if a == b:
        return True
    agree, differ = cohort.total(compare)
    return bool(agree and not differ)
