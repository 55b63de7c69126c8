"""Which terms a balance table holds: the model's, those of the other weight models, or the user's."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from counterpoise.diagnostics.covariates import Covariates, covariates_of, read_terms
from counterpoise.errors import DataError, FormulaError
from counterpoise.formula.expression import Node, call, parse_expression
from counterpoise.formula.learn import is_time_only
from counterpoise.formula.terms import Term
from counterpoise.models.model_fit import ModelFit
from counterpoise.models.roles import FIXED, FROM_TREATMENT
from counterpoise.protocol.ledger import LOSS_AFTER, TREATMENT
from counterpoise.protocol.protocol import Protocol, Source

_MOST_COLUMNS_OF_A_TERM = 50


def default_terms(protocol: Protocol, source: Source, extra: Sequence[Node] = ()) -> Covariates:
    """The model's variables and products, and what the other weight models hold that it lacks."""
    model, others = source.model, _of_other_models(protocol, source)
    try:
        covariates = covariates_of(model, model.cohort, None, [*others, *extra])
    except (DataError, FormulaError):
        # A variable may be missing just where this model needs it, as on the row of a loss.
        others = [factor for factor in others if _is_complete(model, factor)]
        covariates = covariates_of(model, model.cohort, None, [*others, *extra])
    covariates = replace(covariates, uncrossed=frozenset(perhaps_later(protocol, source)))
    return _with_products(model, covariates, model.fitted.design.formula.terms, named=False)


def named_terms(model: ModelFit, given: str | Sequence[str], extra: Sequence[Node] = ()) -> Covariates:
    """The user's terms. A covariate with gaps brings a term that says where they are."""
    cohort = model.cohort
    terms = read_terms(cohort, given)
    factors = list(dict.fromkeys(factor for term in terms for factor in term))
    covariates = covariates_of(model, cohort, factors, extra, fill=True)
    if covariates.gaps:
        atoms = [
            atom for factor in factors for atom in factor.atoms if atom in covariates.sample.context.fills
        ]
        covariates = covariates_of(
            model, cohort, factors, [*extra, *(call("missing", a) for a in atoms)], fill=True
        )
    return _with_products(model, covariates, terms, named=True)


def perhaps_later(protocol: Protocol, source: Source) -> set[Node]:
    """Variables that only a model of loss after the outcome holds, and that may follow this model's event."""
    if source.stage == LOSS_AFTER:
        return set()
    earlier = {v.node for own in protocol.sources if own.stage < LOSS_AFTER for v in own.model.variables}
    later = {v.node for own in protocol.sources for v in own.model.variables} - earlier
    return {
        node
        for node, role in protocol.roles(later).items()
        if role not in (*FIXED, *FROM_TREATMENT) and node.current_columns
    }


def _of_other_models(protocol: Protocol, source: Source) -> list[Node]:
    """The other models' variables and, for a model of loss, the treatment."""
    own = {variable.node for variable in source.model.variables}
    losses = {name for loss in protocol.losses for name in loss.response.columns}
    found = {
        variable.node: variable.is_category
        for other in protocol.sources
        for variable in other.model.variables
        if variable.node not in own and not losses & set(variable.node.columns)
    }
    if source.stage == TREATMENT:
        roles = protocol.roles(found)
        treatment = set(source.response.columns)
        found = {
            node: is_category
            for node, is_category in found.items()
            if roles[node] not in FROM_TREATMENT and not treatment & set(node.columns)
        }
    elif protocol.treatment is not None and protocol.treatment not in own:
        found = {protocol.treatment: len(protocol.response.arms) > 2} | found
    return [call("C", node) if is_category else node for node, is_category in found.items()]


def _is_complete(model: ModelFit, factor: Node) -> bool:
    with suppress(DataError, FormulaError):
        covariates_of(model, model.cohort, [factor])
        return True
    return False


def _with_products(model: ModelFit, covariates: Covariates, terms: Iterable[Term], named: bool) -> Covariates:
    """Ask for the products that these terms hold. Time is left out of them, as the table is split by it."""
    known, crossed = set(covariates.nodes), {covariates.nodes[j] for j in covariates.crossed}
    pairs, longer = set(), []
    for term in terms:
        inner = [f.args[0] if f.op == "C" else f for f in term if not is_time_only(f, model.cohort.time)]
        nodes = list(dict.fromkeys(n for f in inner for n in ([f] if f in known else f.atoms) if n in known))
        if len(nodes) == 2 and set(nodes) <= crossed:
            pairs.add(frozenset(nodes))
        elif len(nodes) > 1 and len(inner) > 1:
            written = _written_out(covariates, nodes)
            longer += written if named or len(written) <= _MOST_COLUMNS_OF_A_TERM else []
    if longer:
        wider = covariates_of(
            model,
            model.cohort,
            [*map(covariates.factor, range(len(covariates.variables))), *dict.fromkeys(longer)],
            fill=True,
        )
        covariates = replace(wider, uncrossed=covariates.uncrossed | set(longer))
    return replace(covariates, products=frozenset(pairs))


def _written_out(covariates: Covariates, nodes: Sequence[Node]) -> list[Node]:
    """A product of three or more variables, or with a large category, as an expression for each column."""

    def spelled(j: int) -> str:
        name, variable, level = covariates.columns[j]
        node, levels, _ = covariates.variables[variable]
        source = node.source if node.op in ("column", "lag", "I") else f"({node.source})"
        if level is None or levels is None or name == node.text:
            return source
        return f"({source} == {levels.values[level]!r})"

    choices = [[spelled(j) for j, own in enumerate(covariates.nodes) if own == node] for node in nodes]
    return [parse_expression(f"I({' * '.join(chosen)})") for chosen in itertools.product(*choices)]
