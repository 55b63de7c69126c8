"""Write every coefficient's column as a time part times a predictor part."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition, Rows
from counterpoise.data.times import Times
from counterpoise.errors import EXAMPLE, DataError, FormulaError, count
from counterpoise.formula.evaluate import Scope
from counterpoise.formula.expression import BASES, Node
from counterpoise.formula.learn import Categories, is_time_only, learn, time_scope
from counterpoise.formula.matrix import Matrix
from counterpoise.formula.sample import Sample
from counterpoise.formula.terms import Formula, Term
from counterpoise.reading.values import Labels, show
from counterpoise.result import Array

MAX_COEFFICIENTS = 100_000
MAX_PREDICTORS = 5_000
_SPARSE_ABOVE_LEVELS = 24

Piece = tuple[Node, int]  # a factor, and one of its levels or basis columns
Product = tuple[Piece, ...]


class Coefficient(NamedTuple):
    """One reported coefficient."""

    name: str
    term: Term
    time_part: Product
    predictor: int


@dataclass(frozen=True, eq=False)
class Design:
    """A formula with everything learned that is needed to build its columns."""

    formula: Formula
    sample: Sample
    times: Times
    active: Array  # which times have rows
    coefficients: list[Coefficient]
    predictors: list[Product]
    n_dense: int
    # Dense predictors that are built less their projection on earlier ones, to keep precision.
    sweeps: Mapping[int, Array] = field(default_factory=dict)
    # And those that are then built less a value for each time, which the intercepts absorb.
    shifts: Mapping[int, Array] = field(default_factory=dict)

    @property
    def raw(self) -> Design:
        """The design with its predictors as they are."""
        return replace(self, sweeps={}, shifts={})

    @property
    def names(self) -> list[str]:
        """The coefficients' names."""
        return [coefficient.name for coefficient in self.coefficients]

    def state(self, factor: Node) -> Any:
        """A factor's levels or basis; None if it is a plain number."""
        state = self.sample.context.states.get(factor)
        return state if isinstance(state, Categories) or factor.op in BASES else None

    def predictor_name(self, index: int) -> str:
        """A predictor as tables name it."""
        return (
            ":".join(_piece_name(n, self.state(n), i, True) for n, i in self.predictors[index]) or "Intercept"
        )

    def time_columns(self, parts: Sequence[Product]) -> Array:
        """Time parts as columns with a row for each time; zero where a time has no rows."""
        scope = time_scope(self.times, self.sample)
        rows = scope.part.rows.where(self.active)
        values = {
            node: self.factor(node, scope, rows) for node in {node for part in parts for node, _ in part}
        }
        columns = np.zeros((len(self.times), len(parts)))
        for j, part in enumerate(parts):
            columns[self.active, j] = math.prod(_column(values[n], i) for n, i in part)
        return columns

    def matrix(self, part: Partition) -> Matrix:
        """The predictors on the sample's rows."""
        sample = self.sample
        return part.remember(sample, self.key, lambda: self.build(sample.scope(part), sample.rows(part)))

    @cached_property
    def key(self) -> str:
        """Equal for designs that differ only in how their slopes vary, so that they share one matrix."""
        pieces = [[(node.text, index) for node, index in product] for product in self.predictors]
        return repr((pieces, [{k: v.tolist() for k, v in own.items()} for own in (self.sweeps, self.shifts)]))

    def build(self, scope: Scope, rows: Rows) -> Matrix:
        """The predictors on any rows. Undefined values are refused."""
        last_use = {node: k for k, product in enumerate(self.predictors) for node, _ in product}
        dense = np.empty((self.n_dense, len(rows)))
        held: dict[Node, Array] = {}
        for k, product in enumerate(self.predictors):
            first = product[0][0] if len(product) == 1 and k < self.n_dense else None
            if first and isinstance(rows.index, slice) and not self.state(first) and scope.is_stored(first):
                scope.part.copy_column(first.options[0], dense[k])
            else:
                held |= {node: self.factor(node, scope, rows) for node, _ in product if node not in held}
                if k < self.n_dense:
                    dense[k] = (
                        reduce(np.multiply, [_column(held[n], i) for n, i in product]) if product else 1
                    )
            if k < self.n_dense:
                if k in self.sweeps:
                    dense[k] -= self.sweeps[k] @ dense[:k]
                held = {node: values for node, values in held.items() if last_use[node] > k}
        for k, shift in self.shifts.items():
            dense[k] -= shift[rows.time]
        return Matrix(
            rows, dense, self._sparse(held, len(rows)) if self.n_dense < len(self.predictors) else None
        )

    def factor(self, node: Node, scope: Scope, rows: Rows) -> Array:
        """A factor's codes (one axis), or its numeric columns (two)."""
        state = self.state(node)
        if isinstance(state, Categories):
            values = scope.value(node)[rows.index]
            codes = state.codes(values)
            if (codes < 0).any():
                row = int(np.argmax(codes < 0))
                level = values.levels[values.codes[row]] if isinstance(values, Labels) else show(values[row])
                raise DataError(
                    f"`{node.text}` has the level {level!r}, which the model was not fitted to{EXAMPLE}. "
                    "Remove or recode those rows.",
                    f"on {_describe(scope, rows, row)}",
                )
            return codes
        if state and node in scope.given:
            return np.asarray(scope.given[node])
        inner = scope.number(node.args[0] if state else node)[rows.index]
        columns: Array = state(inner) if state else inner[None]
        if node.op != "column" and not np.isfinite(columns.sum()):
            bad = ~np.isfinite(columns.sum(axis=0))
            raise DataError(
                f"`{node.text}` is undefined or infinite on at least {count(bad.sum(), 'row')}{EXAMPLE}. "
                "Keep its argument within the range that it allows.",
                _describe(scope, rows, int(np.argmax(bad))),
            )
        return columns

    def _sparse(self, held: Mapping[Node, Array], n: int) -> Any:
        from scipy import sparse

        # Predictors that differ only in their levels are looked up together, from the row's codes.
        lookups: dict[tuple[tuple[Node, ...], Product], Array] = {}
        for k, product in enumerate(self.predictors[self.n_dense :]):
            coded = {node: i for node, i in product if held[node].ndim == 1}
            key = (tuple(coded), tuple(piece for piece in product if piece[0] not in coded))
            if key not in lookups:
                lookups[key] = np.full([len(self.state(node).names) for node in coded], -1, dtype=np.int32)
            lookups[key][tuple(coded.values())] = k
        columns = np.column_stack(
            [table[tuple(held[node] for node in nodes)] for (nodes, _), table in lookups.items()]
        )
        values = np.column_stack(
            [reduce(np.multiply, [held[m][i] for m, i in rest], np.ones(n)) for _, rest in lookups]
        )
        present = columns >= 0
        starts = np.concatenate([[0], np.cumsum(present.sum(axis=1))])
        shape = (n, len(self.predictors) - self.n_dense)
        return sparse.csr_array((values[present], columns[present], starts), shape=shape)


def _column(values: Array, index: int) -> Array:
    return np.asarray(values == index if values.ndim == 1 else values[index])


def _describe(scope: Scope, rows: Rows, row: int) -> str:
    return scope.part.describe_row(int(np.arange(len(scope.part))[rows.index][row]))


def make_design(cohort: Cohort, formula: Formula, sample: Sample, active: Array) -> Design:
    """Learn a formula's factors from the sample's rows, and lay out its coefficients."""
    return lay_out(formula, learn(cohort, sample, formula.factors, active), cohort.times, active)


def lay_out(formula: Formula, sample: Sample, times: Times, active: Array) -> Design:
    """Name and order the coefficients of a formula whose factors are already learned."""
    design = Design(formula, sample, times, active, [], [], 0)
    states = {factor: design.state(factor) for factor in formula.factors}
    timed = {factor for factor in states if is_time_only(factor, times.name)}
    position = {factor: i for i, factor in enumerate(states)}
    coded = [(term, coding) for term, codings in _codings(formula.terms, states) for coding in codings]
    size = sum(math.prod(len(_indices(states[node], full)) for node, full in coding) for _, coding in coded)
    if not 0 < size <= MAX_COEFFICIENTS:
        raise FormulaError(
            f"The formula has {size:,} coefficients, and must have from 1 to {MAX_COEFFICIENTS:,}. Change "
            "its terms."
        )
    predictors: dict[Product, int] = {}
    coefficients = []
    for term, coding in coded:
        choices = [
            [(node, i, _piece_name(node, states[node], i, full)) for i in _indices(states[node], full)]
            for node, full in coding
        ]
        timing = [j for j, (node, _) in enumerate(coding) if node in timed]
        others = sorted(set(range(len(coding))) - set(timing), key=lambda j: position[coding[j][0]])
        for backwards in itertools.product(*reversed(choices)):  # the first factor varies fastest
            chosen = backwards[::-1]
            predictor = predictors.setdefault(tuple(chosen[j][:2] for j in others), len(predictors))
            name = ":".join(label for _, _, label in chosen) or "Intercept"
            coefficients.append(Coefficient(name, term, tuple(chosen[j][:2] for j in timing), predictor))
    if len(predictors) > MAX_PREDICTORS:
        raise FormulaError(
            f"Apart from time, the formula has {len(predictors):,} columns; the limit is {MAX_PREDICTORS:,}. "
            "Drop interactions, or group the levels of large categories."
        )

    def is_sparse(product: Product) -> bool:
        sizes = [len(states[node].names) for node, _ in product if isinstance(states[node], Categories)]
        return math.prod(sizes) > _SPARSE_ABOVE_LEVELS

    ordered = sorted(predictors, key=lambda product: (is_sparse(product), len(product) > 0))
    moved = {predictors[product]: k for k, product in enumerate(ordered)}
    coefficients = [Coefficient(name, term, when, moved[k]) for name, term, when, k in coefficients]
    return replace(
        design, coefficients=coefficients, predictors=ordered, n_dense=sum(not is_sparse(p) for p in ordered)
    )


Coding = list[tuple[Node, bool]]  # each factor, and whether it keeps its reference level


def _codings(terms: Sequence[Term], states: Mapping[Node, Any]) -> list[tuple[Term, list[Coding]]]:
    """Code each term's categories so that it adds only what earlier terms do not span."""
    spanned: set[frozenset[Node]] = set()
    coded = []
    for term in terms:
        categories = [node for node in term if isinstance(states[node], Categories)]
        numeric = frozenset(term) - set(categories)
        subsets = [c for size in range(len(categories) + 1) for c in itertools.combinations(categories, size)]
        needed = [dict.fromkeys(subset, False) for subset in subsets if numeric | set(subset) not in spanned]
        spanned.update(numeric | set(subset) for subset in subsets)
        merged = True
        while merged:  # `x` with `g[T.b]:x` becomes `g[a]:x` with `g[b]:x`
            merged = False
            for short, long in itertools.combinations(needed, 2):
                extra = [node for node in long if node not in short]
                if len(extra) == 1 and not long[extra[0]] and short.items() <= long.items():
                    long[extra[0]] = merged = True
                    needed.remove(short)
                    break
        coded.append((term, [[(n, c.get(n, True)) for n in term if n in c or n in numeric] for c in needed]))
    return coded


def _indices(state: Any, full: bool) -> list[int]:
    if isinstance(state, Categories):
        return [i for i in range(len(state.names)) if full or i != state.reference]
    return list(range(state.width if state else 1))


def _piece_name(node: Node, state: Any, index: int, full: bool) -> str:
    if isinstance(state, Categories):
        return f"{node.text}[{'' if full else 'T.'}{state.names[index]}]"
    return f"{node.text}[{index + 1}]" if state else node.text
