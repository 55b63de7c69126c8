"""Which rows of a result describe too few people to be shown."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.diagnostics.balance import Balance
from counterpoise.diagnostics.imbalance import arm_pairs
from counterpoise.diagnostics.moments import Cells
from counterpoise.effects.analysis import analysis_of
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.means import Effect
from counterpoise.effects.msm import Msm
from counterpoise.effects.panels import count_followers, times_followed
from counterpoise.effects.sensitivity import treatment_atoms
from counterpoise.formula.design import Design, Piece
from counterpoise.formula.expression import Node
from counterpoise.formula.learn import Categories
from counterpoise.result import Array

Cell = tuple[int, ...]  # a level of each of some factors


def _is_few(people: Array, least: int) -> Array:
    return np.asarray((people > 0) & (people < least))


def in_balance(result: Balance, least: int) -> tuple[Array, Array]:
    """The rows of a balance table, and of its pooled table, in which an arm has too few people."""
    cells = result._cells
    has_products = not result.table["term"].is_in([own.name for own in cells.covariates.columns]).all()
    crossed = set(cells.covariates.crossed.tolist() if has_products else ())
    by_time, overall = result._cohort.total(lambda part: _count_people(cells, crossed, part))
    return (
        _by_row(result.table, cells, by_time, least, timed=not cells.covariates.pooled),
        _by_row(result._pooled, cells, overall, least, timed=False),
    )


def _count_people(cells: Cells, crossed: set[int], part: Partition) -> tuple[Array, Array]:
    """People before and after weighting, by time and cell, and over all times.

    The axes are: the weighting; the rows with a value, with a 1, and with a 0; the column; time and cell.
    Only indicators among the `crossed` columns have their 1s and 0s counted.
    """
    covariates, n_cells = cells.covariates, cells.n_levels * cells.n_arms
    rows, codes, n_groups = covariates.fitted.sample.rows(part), cells.of_rows(part), covariates.n_groups
    places = codes + n_cells * rows.time * (not covariates.pooled)
    pairs, pair = np.unique(rows.person.astype(np.int64) * n_cells + codes, return_inverse=True)
    shape = (2, 3, len(covariates.columns))
    by_time, overall = np.zeros((*shape, n_groups * n_cells), int), np.zeros((*shape, n_cells), int)

    def tally(chosen: Array, *where: int | slice) -> None:
        seen = np.bincount(pair[chosen], minlength=len(pairs)) > 0
        by_time[where] = np.bincount(places[chosen], minlength=n_groups * n_cells)
        overall[where] = np.bincount(pairs[seen] % n_cells, minlength=n_cells)

    for kind, weights in enumerate((covariates.fitted.sampling(part), cells.weights(part))):
        tally(counted := weights > 0, kind, 0, slice(None))
        for j, node in enumerate(covariates.nodes):
            if node in covariates.gaps:
                tally(counted & covariates.present(part, node), kind, 0, j)
            if covariates.binary[j] and j in crossed:
                values = covariates.column(part, j, slice(None))
                tally(counted & (values == 1), kind, 1, j)
                tally(counted & (values == 0), kind, 2, j)
    return by_time, overall


def _by_row(table: pl.DataFrame, cells: Cells, people: Array, least: int, *, timed: bool) -> Array:
    covariates, arms = cells.covariates, cells.covariates.fitted.response.arms
    few = _is_few(people, least).any(axis=0).reshape(3, len(covariates.columns), -1, cells.n_arms)
    names, by_term = [own.name for own in covariates.columns], few[0]
    if not table["term"].is_in(names).all():
        # The mean of a number times an indicator is that number's mean among those who have the indicator.
        a, b = (covariates.crossed[side] for side in covariates.pairs)
        is_mixed = (covariates.binary[a] != covariates.binary[b])[:, None, None]
        split = few[1] | few[2]
        products = few[0][a] | few[0][b] | (is_mixed & (split[a] | split[b]))
        names, by_term = [*names, *covariates.product_names()], np.concatenate([by_term, products])

    keys, group = iter(table), np.zeros(table.height, dtype=int)
    if timed:
        group += cells.n_levels * _positions(next(keys), covariates.fitted.design.times.labels)
    if cells.by and cells.by.levels:
        group += _positions(next(keys), cells.by.levels.series(""))
    pairs = np.array(arm_pairs(cells.n_arms))
    labels = pl.Series([f"{arms[a]} against {arms[b]}" for a, b in pairs] if arms else [])
    pair = _positions(table["comparison"], labels) if len(arms) > 2 else 0
    by_pair = by_term[..., pairs].any(axis=-1)
    return np.asarray(by_pair[_positions(table["term"], pl.Series(names)), group, pair])


def _positions(values: pl.Series, among: pl.Series) -> Array:
    places = {value: i for i, value in enumerate(among)}
    return np.array([places[value] for value in values], dtype=int)


def in_model(result: Msm, least: int) -> Array:
    """The coefficients that rest on a level, or a combination of levels in one term, with too few people."""
    design, cohort = result._regression.problem.design, analysis_of(result).cohort
    references = _references(cohort, design)
    terms = {term: [node for node in term if node in references] for term in [(), *design.formula.terms]}
    groups = list(dict.fromkeys(tuple(nodes) for nodes in terms.values()))
    counts = cohort.total(
        lambda part: {nodes: _count_cells(design, references, nodes, part) for nodes in groups}
    )
    hidden = np.zeros(len(shown := result._shown), dtype=bool)
    holders: defaultdict[Piece, set[int]] = defaultdict(set)
    for j, own in enumerate(shown):
        for piece in (*own.time_part, *design.predictors[own.predictor]):
            holders[piece].add(j)
    for term, nodes in terms.items():
        within = {j for j, own in enumerate(shown) if set(own.term) <= set(term)}
        for cell in (cell for cell, people in counts[tuple(nodes)].items() if people < least):
            # A coefficient is a contrast of the cells in which each factor is at its level or the reference.
            needed = (holders[piece] for piece in zip(nodes, cell, strict=True) if piece[1] >= 0)
            hidden[list(within.intersection(*needed))] = True
    return hidden


def _references(cohort: Cohort, design: Design) -> dict[Node, float]:
    """The reference level of each category, and the lower value of each number that has only two."""
    states = {node: design.state(node) for node in design.formula.factors}
    numbers = [node for node, state in states.items() if state is None]

    def some_values(part: Partition) -> dict[Node, set[float]]:
        scope, rows = design.sample.scope(part), design.sample.rows(part)
        return {node: set(np.unique(design.factor(node, scope, rows))[:3].tolist()) for node in numbers}

    seen = cohort.total(some_values) if numbers else {}
    return {node: min(values) for node, values in seen.items() if len(values) == 2} | {
        node: state.reference for node, state in states.items() if isinstance(state, Categories)
    }


def _count_cells(
    design: Design, references: dict[Node, float], nodes: Sequence[Node], part: Partition
) -> dict[Cell, int]:
    """The people in each cell. A level is written as a coefficient has it, and the reference as -1."""
    scope, rows = design.sample.scope(part), design.sample.rows(part)
    columns = {"person": rows.person, "all": np.zeros(len(rows), dtype=np.int8)}
    for i, node in enumerate(nodes):
        values = design.factor(node, scope, rows).ravel()
        levels = values.astype(int) if design.state(node) else 0
        columns[str(i)] = np.where(values == references[node], -1, levels)
    found = pl.DataFrame(columns).group_by(list(columns)[1:]).agg(pl.col("person").n_unique())
    return {row[1:-1]: row[-1] for row in found.iter_rows()}


def in_strategies(result: Effect | RiskCurves, least: int) -> Array:
    """The means, or the risks curve by curve, that rest on too few people."""
    analysis, panels, model = analysis_of(result), result._panels, result._model
    followers = (
        result._sizes[:, 1:] if isinstance(result, RiskCurves) else result.table["n"].drop_nulls().to_numpy()
    )
    if model is None or (analysis.scheme.ledger.one_decision and analysis.scheme.response.arms):
        return np.asarray(followers < least).ravel()
    # A model of doses or histories draws on everyone, unless it has a term for a few followers alone.
    everyone = [
        own._replace(follows=lambda part: np.ones(len(part), dtype=bool)) for own in panels.strategies
    ]
    people = count_followers(analysis, panels._replace(strategies=everyone))
    times = result._when if isinstance(result, Effect) else times_followed(analysis.outcome)
    few = np.broadcast_to(people[:, times] < least, followers.shape)
    treatment = treatment_atoms(model)
    causal = [any(treatment.intersection(factor.atoms) for factor in own.term) for own in model._shown]
    if (in_model(model, least) & np.array(causal, dtype=bool)).any():
        few = few | _is_few(followers, least)
    return np.asarray(few).ravel()
