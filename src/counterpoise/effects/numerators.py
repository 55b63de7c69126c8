"""What the numerator holds is not adjusted for by the weights, so the outcome model must hold it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.errors import DesignError, code, listing
from counterpoise.formula.expression import BASES, Node
from counterpoise.formula.learn import is_time_only
from counterpoise.formula.sample import Sample
from counterpoise.formula.terms import Formula, Term, term_name
from counterpoise.models.model import Model
from counterpoise.models.variables import Role, find_roles
from counterpoise.reading.values import as_numbers
from counterpoise.weighting.recipes import TREATMENT
from counterpoise.weighting.weights import Source, Weights


def check_numerator(
    weights: Weights, source: Source, formula: Formula, in_msm: Mapping[Node, Role], treatment: Node | None
) -> list[str]:
    """What the numerator holds is not adjusted for by the weights."""
    assert source.numerator is not None
    cohort, fitted, once = weights.cohort, source.numerator.fitted, source.model.one_decision
    design = fitted.design
    aliased = set(source.numerator.aliased) if not fitted.learners and design.formula.atoms else set()
    atoms = [a for c in design.coefficients if c.name not in aliased for f in c.term for a in f.atoms]
    roles = find_roles(cohort, fitted.sample, list(dict.fromkeys(atoms)), treatment)
    baselines = [node for node, role in in_msm.items() if role.kind == "baseline"]
    for node, role in roles.items():
        if treatment is None and set(node.columns) <= {name for atom in in_msm for name in atom.columns}:
            continue  # with censoring weights alone, the treatment is whatever the outcome model holds
        at_baseline = role.kind == "baseline" or role.has_start or (once and role.kind == "varying")
        if not at_baseline and (
            role.kind == "varying" or (source.stage == TREATMENT and role.kind in ("treatment", "running"))
        ):
            raise DesignError(
                f"The numerator holds `{node.text}`, which changes over time, so the weights do not adjust "
                "for it. Keep only time, treatment history and baseline covariates in stabilize=."
            )
        if at_baseline and not any(
            same_at_baseline(cohort, fitted.sample, node, other) for other in baselines
        ):
            term = node.source if role.kind == "baseline" else f"baseline({node.source})"
            raise DesignError(
                f"The numerator holds `{term}`, so the weights do not adjust for it. Add it to the outcome "
                "model, or take it out of stabilize=."
            )
    _check_forms(source.numerator, formula, in_msm)
    past = [node for node, role in roles.items() if role.kind in ("past", "running")]
    if not past or once:
        return []
    assert treatment is not None
    if any(
        (role.kind in ("past", "running") and node.op != "baseline")
        or (role.kind == "varying" and _starts_with_treatment(cohort, fitted.sample, node, treatment))
        for node, role in in_msm.items()
    ):
        return []
    message = (
        f"The numerator holds past treatment (`{past[0].text}`) and the outcome model holds none, so any "
        f"carry-over biases the estimate. Add lag({treatment.source}) or cum({treatment.source}) to the "
        "outcome model, or "
        f'pass stabilize="~ C({cohort.time})".'
    )
    if not source.own_numerator:
        raise DesignError(message)
    return [message]


def _starts_with_treatment(cohort: Cohort, sample: Sample, node: Node, treatment: Node) -> bool:
    """Whether a column has one value until people are first treated, as a ready-made history does."""

    def until_treated(part: Partition) -> set[float]:
        scope = sample.scope(part)
        untreated = part.cum(as_numbers(scope.value(treatment)) != 0) == 0
        values = as_numbers(scope.value(node))[untreated]
        return set(np.unique(values[np.isfinite(values)])[:2].tolist())

    return len(cohort.total(until_treated)) < 2


def _check_forms(numerator: Model, formula: Formula, in_msm: Mapping[Node, Role]) -> None:
    """A baseline term of the numerator needs a form at least as flexible, apart from the treatment."""
    free = [
        term
        for term in formula.terms
        if all(in_msm[a].kind in ("baseline", "time") for f in term for a in f.atoms)
    ]
    levels = {v.node: v.levels for v in numerator.variables if v.levels}
    levels |= {node.args[0]: own for node, own in levels.items() if node.op == "baseline"}

    def covers(theirs: Node, ours: Node) -> bool:
        if theirs == ours or theirs.atoms != ours.atoms or len(ours.atoms) != 1:
            return theirs == ours
        (atom,), own = ours.atoms, levels.get(ours.atoms[0])
        saturated = theirs.op == "C" and theirs.args[0] == atom
        if own and (len(own.names) == 2 or (own.numbers is None and theirs == atom)):
            return True
        return saturated or (
            _is_linear_in(ours, atom) and (theirs.op in BASES or _is_linear_in(theirs, atom))
        )

    def is_covered(term: Term) -> bool:
        return any(all(any(covers(theirs, ours) for theirs in other) for ours in term) for other in free)

    weak = []
    for whole in numerator.fitted.design.formula.terms:
        # The baseline of a constant is that constant.
        own = [
            f.args[0] if f.op == "baseline" and in_msm.get(f.args[0]) == Role("baseline") else f
            for f in whole
        ]
        term = tuple(factor for factor in own if not is_time_only(factor, numerator.cohort.time))
        atoms = [atom for factor in term for atom in factor.atoms]
        if term and all(in_msm.get(atom) == Role("baseline") for atom in atoms) and not is_covered(term):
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


def same_at_baseline(cohort: Cohort, sample: Sample, a: Node, b: Node) -> bool:
    """Whether two variables agree on everyone's first row."""

    def differ(part: Partition) -> int:
        first, second = (as_numbers(sample.scope(part).value(node))[part.first_rows] for node in (a, b))
        return int(np.count_nonzero(np.abs(first - second) > 0))

    return a == b or not cohort.total(differ)
