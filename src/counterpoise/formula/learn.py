"""Learn levels, centres and knots from all partitions, before any column is built."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition, made_up
from counterpoise.data.quantiles import quantiles
from counterpoise.data.times import Times
from counterpoise.errors import EXAMPLE, DataError, FormulaError, count, listing, suggest
from counterpoise.formula.bases import BSpline, NaturalSpline, Polynomial, Powers
from counterpoise.formula.evaluate import Scope, meaning_of
from counterpoise.formula.expression import BASES, Node
from counterpoise.formula.sample import Sample
from counterpoise.reading.labels import meanings_in
from counterpoise.reading.values import Labels, Values, check_spellings, label_number, show, spells_number
from counterpoise.result import Array

MAX_LEVELS = 2_500
_MOST_NUMERIC_LABELS = 50
_FORMATTED = re.compile(r"\W{0,3}\d[\d\WeET]*")  # 12.5, $1,200, 12% or 2024-01-31


class Categories(NamedTuple):
    """The levels of a categorical factor."""

    names: tuple[str, ...]
    numbers: Array | None = None  # when the levels are numeric values
    reference: int = 0

    @property
    def values(self) -> list[Any]:
        """The levels as the user has them: text, whole numbers or decimals."""
        if self.numbers is None:
            return list(self.names)
        return list(
            (
                self.numbers
                if (self.numbers % 1).any() or np.abs(self.numbers).max() > 1e15
                else self.numbers.astype(int)
            ).tolist()
        )

    def series(self, name: str) -> pl.Series:
        """The levels as a column."""
        return pl.Series(name, self.values)

    def decode(self, codes: Array) -> Values:
        """The values that codes stand for."""
        return Labels(codes, self.names) if self.numbers is None else self.numbers[codes]

    def codes(self, values: Values) -> Array:
        """Each row's level, or -1 if it has none of them."""
        if isinstance(values, Labels):
            position = {name: i for i, name in enumerate(self.names)}
            return np.array([position.get(level, -1) for level in values.levels] + [-1])[values.codes]
        numbers = (
            self.numbers
            if self.numbers is not None
            else np.array([label_number(n) for n in self.names], float)
        )
        if 0 <= numbers.min() <= numbers.max() < 100_000 and not (numbers % 1).any():
            lookup = np.zeros(int(numbers.max()) + 1, dtype=np.intp)
            lookup[numbers.astype(int)] = np.arange(len(numbers))
            codes = lookup.take(values.astype(np.intp), mode="clip")
        else:
            order = np.argsort(numbers)
            codes = order.take(np.searchsorted(numbers[order], values), mode="clip")
        return np.where(numbers[codes] == values, codes, -1)


def is_time_only(factor: Node, time: str | None) -> bool:
    """Whether a factor is a function of the time alone."""
    atoms = factor.atoms
    return len(atoms) == 1 and atoms[0].op == "column" and atoms[0].options[0] == time


def time_scope(cohort_times: Times, sample: Sample) -> Scope:
    """A scope with one row for each time."""
    return Scope(made_up(cohort_times, np.ones(len(cohort_times), dtype=int), {}, np.asarray), sample.context)


def learn(cohort: Cohort, sample: Sample, factors: Sequence[Node], active: Array) -> Sample:
    """The sample, knowing the state of every factor. `active` says which times have rows."""
    states = dict(sample.context.states)
    if all(factor in states for factor in factors):
        return sample
    meanings = meanings_in(cohort.store.levels)
    unlearned = replace(sample, context=replace(sample.context, states={}, meanings=meanings))
    for amount in (own for factor in factors for own in _amounts(factor)):
        time_scope(cohort.times, unlearned).check_quantity(amount)
    # Learning changes no row, so `known` can share the growing states.
    known = replace(sample, context=replace(sample.context, states=states, meanings=meanings))
    for node in (node for factor in factors for node in factor.walk() if node not in states):
        if node.op in ("center", "scale"):
            states[node] = _moments(cohort, known, node)
        elif node.op in BASES:
            states[node] = _basis(cohort, known, node)
    fresh = [factor for factor in factors if factor not in states]
    for node, seen in _levels_seen(cohort, known, fresh, active).items():
        states[node] = _categories(cohort, known, node, *seen)
    # A comparison that is listed here has met its labels, so other data need not hold them.
    states.update(
        {n: None for f in fresh for n in f.walk() if (n is f or n.op in ("==", "!=")) and n not in states}
    )
    return known


def _amounts(factor: Node) -> list[Node]:
    """The parts of a factor whose size matters, and not only which value they have."""
    by_value = ("C", "==", "!=", "missing", "I", "lag", "baseline")
    return [factor, *(arg for node in factor.walk() if node.op not in by_value for arg in node.args)]


def _moments(cohort: Cohort, sample: Sample, node: Node) -> tuple[float, float]:
    inner = node.args[0]
    n, total = cohort.total(lambda part: (len(x := sample.numbers(inner, part)), x.sum()))
    squares = cohort.total(lambda part: ((sample.numbers(inner, part) - total / n) ** 2).sum())
    if node.op == "scale" and squares == 0:
        raise DataError(
            f"`{inner.text}` is constant, so `{node.text}` is undefined. Remove it from the formula."
        )
    return total / n, float(np.sqrt(squares / max(n - 1, 1)))


def _basis(cohort: Cohort, sample: Sample, node: Node) -> Any:
    inner = node.args[0]
    too_few = DataError(
        f"`{inner.text}` has too few distinct values for `{node.text}`. Ask for fewer columns."
    )
    n, example = cohort.find(lambda part: sample.uses(part) & ~np.isfinite(sample.scope(part).number(inner)))
    if n:
        raise DataError(
            f"`{inner.text}` is not finite on {count(n, 'row')}{EXAMPLE}. Check its range.", example
        )
    if node.op == "poly":
        degree, raw = node.options
        polynomial = Powers(degree) if raw else _polynomial(cohort, sample, inner, degree)
        if polynomial is None:
            raise too_few
        return polynomial
    df, knots = node.options[:2]
    degree = node.options[2] if node.op == "bs" else 2
    shares = np.linspace(0, 1, 2 + ((df or degree) - degree))
    if node.op == "cr" and knots is None:
        distinct = np.unique(
            np.concatenate(list(cohort.map(lambda part: np.unique(sample.numbers(inner, part)))))
        )
        placed = np.quantile(distinct, shares)
    else:
        placed = quantiles(cohort, lambda part: [sample.numbers(inner, part)], shares)[0]
    if knots is not None:
        if not all(placed[0] < knot < placed[-1] for knot in knots):
            raise FormulaError(f"In `{node.text}`, put the knots between {placed[0]:g} and {placed[-1]:g}.")
        placed = np.unique([*placed, *knots])
    if placed[0] == placed[-1]:
        raise too_few
    if node.op == "cr":
        return NaturalSpline(placed)
    # A knot that ties with the upper end would leave the largest values with no basis function.
    return BSpline(np.append(placed[placed < placed[-1]], placed[-1]), degree)


def _polynomial(cohort: Cohort, sample: Sample, inner: Node, degree: int) -> Polynomial | None:
    found = Polynomial((), ())
    for k in range(degree + 1):

        def sums(part: Partition, so_far: Polynomial = found) -> tuple[float, float]:
            x = sample.numbers(inner, part)
            squared = so_far.unscaled(x)[-1] ** 2
            return squared.sum(), x @ squared

        norm, moment = cohort.total(sums)
        if k and not norm > 1e-20 * found.norms[-1] * (
            found.norms[1] / found.norms[0] if k > 1 else found.centres[0] ** 2
        ):
            return None
        found = Polynomial((*found.centres, moment / norm)[:degree], (*found.norms, norm))
    return found


def _levels_seen(cohort: Cohort, sample: Sample, factors: Sequence[Node], active: Array) -> dict[Node, Any]:
    """For each categorical factor, the codes or numbers in use, and the labels that the codes stand for."""

    def distinct(node: Node, values: Values) -> Any:
        if isinstance(values, Labels):
            return set(np.flatnonzero(values.counts()).tolist()), {values.levels}
        return (set(np.unique(values)[: MAX_LEVELS + 1].tolist()), set()) if node.op == "C" else None

    timed = [factor for factor in factors if is_time_only(factor, cohort.time)]
    seen = {node: distinct(node, time_scope(cohort.times, sample).value(node)[active]) for node in timed}
    texts = {*cohort.store.levels, cohort.time}
    others = [
        f for f in factors if f not in seen and (f.op == "C" or texts & set(f.columns) or not f.columns)
    ]
    if others:
        seen |= cohort.total(
            lambda part: {
                n: distinct(n, sample.scope(part).value(n)[sample.rows(part).index]) for n in others
            }
        )
    return {node: found for node, found in seen.items() if found is not None}


def _categories(cohort: Cohort, sample: Sample, node: Node, used: set[Any], labels: set[Any]) -> Categories:
    levels = next(iter(labels), None)
    ordered = sorted(value for value in used if np.isfinite(value))
    names = tuple(levels[code] for code in ordered) if levels is not None else tuple(map(show, ordered))
    if levels is None and node.op == "C" and node.args[0].op == "column" and node.columns == [cohort.time]:
        names = tuple(cohort.times.names[t] for t in np.searchsorted(cohort.times.numbers, ordered))
    if levels is not None:
        check_spellings(node.columns[0] if node.columns else node.text, names)
        if node.op != "C" and not cohort.store.categories & set(node.columns):
            _refuse_stray_text(cohort, sample, node, names)
    if not 0 < len(names) <= MAX_LEVELS:
        raise FormulaError(
            f"`{node.text}` has {'no' if not names else f'more than {MAX_LEVELS:,}'} levels. "
            "Group its values, or use it as a number."
        )
    reference = node.options[0] if node.op == "C" else None
    if reference is not None and sample.context.coding(node.args[0]):
        reference = sample.context.constant(reference, node.args[0])
    elif reference not in names:
        reference = meaning_of(node, sample.context.meanings).code(reference)
    wanted = (
        names[0]
        if reference is None
        else show(float(reference) if levels is None and not isinstance(reference, str) else reference)
    )
    if wanted not in names:
        known = [*names, *meaning_of(node, sample.context.meanings).labels.values()]
        raise FormulaError(
            f"In `{node.text}`, no row has the level {node.options[0]!r}. {suggest(wanted, known)}"
        )
    return Categories(names, None if levels is not None else np.array(ordered), names.index(wanted))


def _refuse_stray_text(cohort: Cohort, sample: Sample, node: Node, names: Sequence[str]) -> None:
    """A numeric column must not become a category because of a stray cell."""
    words = [name for name in names if not spells_number(name.replace(",", "."))]
    numeric = len(names) - len(words)
    if words and numeric >= 2:

        def is_stray(part: Partition) -> Array:
            values = sample.scope(part).value(node)
            assert isinstance(values, Labels)
            return np.asarray(
                sample.uses(part) & (values.recode([level in words for level in values.levels]) == 1)
            )

        n, example = cohort.find(is_stray)
        raise DataError(
            f"`{node.text}` holds numbers, but also {listing(map(repr, words))} on "
            f"{count(n, 'row')}{EXAMPLE}. Correct or empty those cells, or write C({node.source}) if it is "
            "a category.",
            example,
        )
    if not words and (comma := next((name for name in names if "," in name), None)):
        raise DataError(
            f"`{node.text}` holds numbers stored as text, such as {comma!r}. Give them all one decimal mark "
            f"and convert them, or write C({node.source}) if it is a category."
        )
    if not words and len({float(name) for name in names}) < len(names):
        raise DataError(
            f"`{node.text}` holds text that spells one number in several ways, among "
            f"{listing(map(repr, names))}. Convert it to numbers, or write C({node.source}) if these "
            "are codes."
        )
    if (numeric := sum(map(bool, map(_FORMATTED.fullmatch, names)))) > _MOST_NUMERIC_LABELS:
        raise DataError(
            f"`{node.text}` holds {numeric:,} different numbers or dates stored as text, such as "
            f"{names[-1]!r}. Convert it, or write C({node.source}) if it is a category."
        )
