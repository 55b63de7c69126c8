"""What the numerator holds is not adjusted for by the weights, so the outcome model must hold it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.errors import DesignError, code, listing
from counterpoise.formula.expression import BASES, Node
from counterpoise.formula.learn import is_time_only
from counterpoise.formula.terms import Formula, Term, term_name
from counterpoise.models.roles import FIXED, HISTORIES, Role
from counterpoise.notes import Note, caution, setting
from counterpoise.protocol.columns import same_at_baseline
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Protocol, Source
from counterpoise.result import Array


def check_numerators(protocol: Protocol, formula: Formula, in_msm: Mapping[Node, Role]) -> list[Note]:
    """Refuse a numerator that leaves confounding which the outcome model does not take up."""
    notes = []
    for source in (source for source in protocol.sources if source.numerator):
        roles = protocol.roles(_depends_on(protocol, source))
        for node, role in roles.items():
            # With censoring weights alone, the treatment is whatever the outcome model holds.
            if protocol.decisions or not set(node.columns) <= {
                name for atom in in_msm for name in atom.columns
            }:
                _check_variable(protocol, source, node, role, in_msm)
        _check_forms(source, formula, in_msm)
        notes += _check_carry_over(protocol, source, roles, in_msm)
    return list(dict.fromkeys(notes))


def _depends_on(protocol: Protocol, source: Source) -> list[Node]:
    """The variables of a numerator's terms, and those that decide on which analysed rows it applies."""
    assert source.numerator is not None
    fitted, ledger = source.numerator.fitted, protocol.ledger
    design, sample = fitted.design, fitted.sample
    aliased = set(source.numerator.aliased) if not fitted.learners and design.formula.atoms else set()
    atoms = [a for c in design.coefficients if c.name not in aliased for f in c.term for a in f.atoms]
    if source.stage == TREATMENT and len(protocol.decisions) > 1:

        def elsewhere(condition: Node, part: Partition) -> Array:
            return np.asarray(
                ledger.analysed(part) & ledger.decides(part) & (sample.scope(part).truth(condition) != 1)
            )

        for condition in sample.condition.conjuncts if sample.condition else ():
            if protocol.cohort.find(partial(elsewhere, condition))[0]:
                atoms += condition.atoms
    return list(dict.fromkeys(atoms))


def _check_variable(
    protocol: Protocol, source: Source, node: Node, role: Role, in_msm: Mapping[Node, Role]
) -> None:
    assert source.numerator is not None
    sample, once = source.numerator.fitted.sample, source.model.one_decision
    remedy = "take it out of stabilize="
    if node not in source.numerator.fitted.design.formula.atoms:
        remedy = f"{setting('weigh', stabilize=False)} for the models whose at_risk= holds it"
    if (role is Role.VARYING and not once) or (
        source.stage == TREATMENT and role in (Role.TREATMENT, Role.RUNNING)
    ):
        raise DesignError(
            f"The numerator holds `{node.text}`, which changes over time, so the weights do not adjust for "
            f"it. Keep only time, treatment history and baseline covariates there: {remedy}."
        )
    if role not in (*FIXED, Role.INHERITED, Role.VARYING):
        return
    rows = sample.uses if once else Partition.is_first
    held = [other for other, own in in_msm.items() if own in FIXED]
    if not any(same_at_baseline(protocol.cohort, sample, node, other, rows) for other in held):
        term = node.source if role in FIXED else f"baseline({node.source})"
        raise DesignError(
            f"The numerator holds `{term}`, so the weights do not adjust for it. Add it to the outcome "
            f"model, or {remedy}."
        )


def _check_carry_over(
    protocol: Protocol, source: Source, roles: Mapping[Node, Role], in_msm: Mapping[Node, Role]
) -> list[Note]:
    """A numerator that depends on past treatment leaves this treatment tied to that."""
    past = [node for node, role in roles.items() if role in HISTORIES]
    held = any(role in HISTORIES and node.op != "baseline" for node, role in in_msm.items())
    if not past or held or protocol.one_decision or protocol.treatment is None:
        return []
    name = protocol.treatment.source
    plainer = f"~ C({protocol.cohort.time})" if len(protocol.decisions) == 1 else False
    message = (
        f"The numerator holds past treatment (`{past[0].text}`) and the outcome model holds none, so any "
        f"carry-over biases the estimate. Add lag({name}) or cum({name}) to the outcome model, or "
        f"{setting('weigh', stabilize=plainer)}."
    )
    if not source.own_numerator:
        raise DesignError(message)
    return [caution(message, "outcome model")]


def _unwrapped(node: Node) -> Node:
    """An expression with baseline(x) as x."""
    if node.op == "baseline":
        return _unwrapped(node.args[0])
    return replace(node, args=tuple(map(_unwrapped, node.args)))


def _check_forms(source: Source, formula: Formula, in_msm: Mapping[Node, Role]) -> None:
    """A baseline term of the numerator needs a form at least as flexible, apart from the treatment."""
    numerator = source.numerator
    assert numerator is not None
    if not numerator.fitted.design.formula.atoms:
        return
    fixed = {_unwrapped(node) for node, role in in_msm.items() if role in FIXED}
    free = [
        tuple(map(_unwrapped, term))
        for term in formula.terms
        if all(in_msm[a] in (*FIXED, Role.TIME) for f in term for a in f.atoms)
    ]

    def covers(theirs: Node, ours: Node) -> bool:
        if theirs == ours or theirs.atoms != ours.atoms or len(ours.atoms) != 1:
            return theirs == ours
        (atom,) = ours.atoms
        own = next((v.levels for v in numerator.variables if _unwrapped(v.node) == atom), None)
        if own and (len(own.names) == 2 or (own.numbers is None and theirs == atom)):
            return True
        saturated = theirs.op == "C" and theirs.args[0] == atom
        return saturated or (
            _is_linear_in(ours, atom) and (theirs.op in BASES or _is_linear_in(theirs, atom))
        )

    def is_covered(term: Term) -> bool:
        return any(all(any(covers(theirs, ours) for theirs in other) for ours in term) for other in free)

    weak = []
    for whole in numerator.fitted.design.formula.terms:
        term = tuple(
            _unwrapped(factor) for factor in whole if not is_time_only(factor, numerator.cohort.time)
        )
        if term and all(atom in fixed for factor in term for atom in factor.atoms) and not is_covered(term):
            weak.append(code(term_name(term)))
    if weak:
        raise DesignError(
            f"The numerator holds {listing(weak)}, so the weights do not adjust for it, and the outcome "
            "model holds it only in a weaker form. Add it there as a term of its own, or take it out of "
            "stabilize=."
        )


def _is_linear_in(factor: Node, atom: Node) -> bool:
    return factor == atom or (
        factor.op in ("I", "center", "scale", "+", "-")
        and all(not arg.atoms or _is_linear_in(arg, atom) for arg in factor.args)
    )
