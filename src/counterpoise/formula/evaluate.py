"""Compute an expression on the rows of a partition. Missing values pass through as NaN."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import reduce
from typing import Any

import numpy as np

from counterpoise.data.copies import CopyPartition
from counterpoise.data.partition import Partition
from counterpoise.errors import DataError, FormulaError, listing, suggest
from counterpoise.formula.expression import BASES, Node
from counterpoise.reading.labels import Meaning, meanings_in
from counterpoise.reading.values import (
    Labels,
    Values,
    as_numbers,
    check_spellings,
    fold,
    is_missing,
    label_number,
    show,
    spells_number,
)
from counterpoise.result import Array

_ARITHMETIC: dict[str, Any] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power, "%": np.mod,
    "//": np.floor_divide, "negative": np.negative,
    "log": np.log, "exp": np.exp, "sqrt": np.sqrt, "abs": np.abs,
}  # fmt: skip
_COMPARISONS: dict[str, Any] = {
    "==": np.equal, "!=": np.not_equal,
    "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal,
}  # fmt: skip


@dataclass(frozen=True)
class Context:
    """What was learned from the whole cohort, so that every partition computes alike."""

    codings: Mapping[str, Mapping[str, float]] = field(
        default_factory=dict
    )  # a treatment's labels as 0 and 1
    states: Mapping[Node, Any] = field(default_factory=dict)  # centres, knots and levels
    fills: Mapping[Node, float] = field(default_factory=dict)  # stand-ins for missing values
    carried: frozenset[str] = frozenset()  # columns whose last known value stands in for a missing one
    meanings: Mapping[str, Meaning] = field(default_factory=dict)  # for rows that are made up

    def constant(self, value: str | float, other: Node) -> float:
        """What a number or quoted label means beside an expression. A treatment's labels come first."""
        coding = self.coding(other)
        value = value if show(value) in coding else meaning_of(other, self.meanings).code(value)
        number = coding.get(show(value), label_number(value) if isinstance(value, str) else value)
        if number is None or (coding and number not in (0, 1)):
            words = [*coding, *meaning_of(other, self.meanings).labels.values()]
            known = suggest(show(value), words) if words else "Give a number."
            raise FormulaError(f"`{other.text}` cannot equal {show(value)}. {known}")
        return number

    def coding(self, node: Node) -> Mapping[str, float]:
        """The labels behind a recoded treatment, or its lag or baseline."""
        if node.op in ("lag", "baseline", "I"):
            return self.coding(node.args[0])
        return self.codings.get(node.options[0], {}) if node.op == "column" else {}


def meaning_of(node: Node, meanings: Mapping[str, Meaning]) -> Meaning:
    """The meaning of the column whose codes an expression hands on unchanged, if there is one."""
    if node.op in ("lag", "baseline", "I", "C"):
        return meaning_of(node.args[0], meanings)
    known = meanings.get(node.options[0]) if node.op == "column" else None
    return known or Meaning(node.text)


@dataclass(frozen=True)
class Scope:
    """A partition as formulas see it. `given` replaces variables; `cut` marks ended histories."""

    part: Partition
    context: Context
    given: Mapping[Node, Values] = field(default_factory=dict)
    cut: Array | None = None

    def value(self, node: Node) -> Values:
        """Numbers or labels, one for each row."""
        if self.given and node in self.given:
            return self.given[node]
        values = self._compute(node)
        if not self.context.fills or node not in self.context.fills:
            return values
        if isinstance(values, Labels):
            return Labels(np.maximum(values.codes, 0), values.levels)
        return np.where(is_missing(values), self.context.fills[node], values)

    @property
    def meanings(self) -> Mapping[str, Meaning]:
        """What the columns' codes stand for."""
        return {**self.context.meanings, **meanings_in(self.part.levels)}

    def check_quantity(self, node: Node) -> None:
        """Refuse to use as an amount a column that may hold codes for no answer."""
        meaning = meaning_of(node, self.meanings)
        if meaning.doubtful and not self.context.coding(node):
            is_category = any(inner.op == "C" for inner in node.walk())
            # A design's factors were checked when they were learned; diagnostics may sort by their codes.
            if not is_category and not any(node in factor.atoms for factor in self.context.states):
                meaning.check_quantity()

    def is_stored(self, node: Node) -> bool:
        """Whether a node is just a numeric column, as it is stored."""
        if node.op != "column" or node in self.given or node in self.context.fills:
            return False
        name = node.options[0]
        return not (
            name in self.context.carried
            or name in self.context.codings
            or name in self.part.levels
            or name == self.part.times.name
        )

    def number(self, node: Node) -> Array:
        """The value as numbers; labels must spell them."""
        values = self.value(node)
        if not isinstance(values, Labels):
            self.check_quantity(node)
            return values
        numbers = [label_number(level) for level in values.levels]
        words = [repr(level) for level, number in zip(values.levels, numbers, strict=True) if number is None]
        if words:
            raise DataError(
                f"`{node.text}` is used as a number, but holds {listing(words)}. Correct or empty those "
                f"cells, or compare with a label, as in ({node.source} == {words[0]})."
            )
        return values.recode([number or 0.0 for number in numbers])

    def truth(self, node: Node) -> Array:
        """The value of a condition: 1, 0 or NaN."""
        values = self.number(node)
        if ((values != 0) & (values != 1) & ~np.isnan(values)).any():
            raise FormulaError(
                f"`{node.text}` is used as a condition, but is not 0 or 1. Write a comparison."
            )
        return values

    def _compute(self, node: Node) -> Values:
        op, args, part = node.op, node.args, self.part
        if op == "column":
            return self._column(node.options[0])
        if op == "value":
            (value,) = node.options
            return (
                Labels(np.zeros(len(part), dtype=int), (value,))
                if isinstance(value, str)
                else np.full(len(part), value)
            )
        if op in ("I", "C"):
            return self.value(args[0])
        if op in _ARITHMETIC:
            operands = [
                arg.options[0] if _is_number(arg) and i else self.number(arg) for i, arg in enumerate(args)
            ]
            return np.asarray(operands[0] ** operands[1] if op == "**" else _ARITHMETIC[op](*operands))
        if op in _COMPARISONS:
            return self._compare(node)
        if op in ("and", "or", "not"):
            return _logic(op, [self.truth(arg) for arg in args])
        if op in ("center", "scale"):
            if node not in self.context.states:
                raise FormulaError(f"`{node.text}` cannot be used here. Compute it as a column first.")
            mean, spread = self.context.states[node]
            return np.asarray((self.number(args[0]) - mean) / (spread if op == "scale" else 1))
        if op == "missing":
            unfilled = replace(self, context=replace(self.context, fills={}, carried=frozenset()))
            return is_missing(unfilled.value(args[0])).astype(float)
        if op in BASES:
            raise FormulaError(f"`{node.text}` gives several columns, so it can only stand as a factor.")
        return self._history(node)

    def _column(self, name: str) -> Values:
        values, coding = self.part.column(name), self.context.codings.get(name)
        if name in self.context.carried:
            whole = self.part.original if isinstance(self.part, CopyPartition) else self.part
            values = (values := whole.column(name))[whole.last_known(~is_missing(values))]
            values = values[self.part.made.origin] if isinstance(self.part, CopyPartition) else values
        return values if coding is None else coded(values, coding)

    def _history(self, node: Node) -> Values:
        part = self.part
        if isinstance(part, CopyPartition) and node.op != "baseline":  # a person's past precedes their copy
            return Scope(part.original, self.context).value(node)[part.made.origin]
        if node.op == "first":
            return part.is_first().astype(float)
        if node.op == "dropout":
            leaves = part.is_last(None if self.cut is None else ~self.cut) & ~part.planned_ends
            return np.asarray(leaves * (1 - self.truth(node.args[0])) if node.args else leaves, dtype=float)
        if node.op == "cum":
            return part.cum(self.number(node.args[0]))
        values = self.value(node.args[0])
        if node.op == "baseline":
            return values[part.baseline_rows]
        k, fill = node.options
        if isinstance(values, Labels):
            fill = fill if fill in values.levels else meaning_of(node, self.meanings).code(fill)
            levels = values.levels if fill is None else tuple(dict.fromkeys([*values.levels, show(fill)]))
            zero = next((i for i, level in enumerate(levels) if label_number(level) == 0), 0)
            code = zero if fill is None else levels.index(show(fill))
            return Labels(
                reduce(lambda codes, _: part.lag(codes, code), range(k), values.codes.astype(int)), levels
            )
        start = 0 if fill is None else self._constant(fill, node.args[0])
        return reduce(lambda lagged, _: part.lag(lagged, start), range(k), values)

    def _constant(self, value: str | float, other: Node) -> float:
        times = self.part.times
        is_time = other.op == "column" and other.options[0] == times.name
        if is_time and value in times.names:
            return float(times.numbers[times.position(value)])
        meanings = self.meanings
        if (day := _day(value)) is not None:  # a date counts from 1970, or as the time from the first
            if is_time and times.labels.dtype.is_temporal():
                return times.at_date(day)
            if any(name not in meanings or meanings[name].is_date for name in other.columns) and not is_time:
                return day
            raise FormulaError(
                f"`{other.text}` does not hold dates, so it cannot be compared with {value!r}. Store it as "
                "dates, or compare it with one of its own values."
            )
        return replace(self.context, meanings=meanings).constant(value, other)

    def _decoded(self, node: Node) -> Node:
        """A comparison with any value label replaced by its code."""
        args = list(node.args)
        for i, (arg, other) in enumerate(zip(node.args, node.args[::-1], strict=True)):
            meaning = meaning_of(other, self.meanings)
            if arg.op == "value" and meaning.labels and not self.context.coding(other):
                levels, word = self.part.levels.get(meaning.name), arg.options[0]
                if word not in (levels or ()) and (code := meaning.code(word)) is not word:
                    args[i] = replace(arg, options=(code if levels is None else show(code),))
        return replace(node, args=tuple(args))

    def _compare(self, written: Node) -> Array:
        compare, node = _COMPARISONS[written.op], self._decoded(written)
        sides = [self.value(arg) for arg in node.args]
        left, right = sides
        if isinstance(left, Labels) and isinstance(right, Labels):
            if node.op not in ("==", "!="):
                raise FormulaError(
                    f"In `{node.text}`, labels can only be compared with == or !=, or with `in`."
                )
            for arg, other in zip(node.args, (right, left), strict=True):
                if arg.op != "value":
                    continue
                label = arg.options[0]
                alike = [level for level in other.levels if fold(level) == fold(label)]
                check_spellings(node.columns[0] if node.columns else node.text, alike)
                if label not in other.levels and written not in self.context.states:
                    raise FormulaError(
                        f"In `{node.text}`, no row has {label!r}. {suggest(label, other.levels)}"
                    )
            positions = {level: i for i, level in enumerate(dict.fromkeys(left.levels + right.levels))}
            a, b = (side.recode([positions[level] for level in side.levels]) for side in (left, right))
        else:
            labels = [pair for arg in node.args for pair in self.context.coding(arg).items()]
            if node.op not in ("==", "!=") and any(label_number(label) != code for label, code in labels):
                raise FormulaError(
                    f"In `{node.text}`, compare the treatment with one of its values, using == or !=."
                )
            for arg in node.args if node.op not in ("==", "!=") else ():
                self.check_quantity(arg)
            for arg, side in zip(node.args, sides[::-1], strict=True):
                if _is_yes_or_no(arg) and np.nanmax(as_numbers(side), initial=0) > 1:
                    raise FormulaError(
                        f"In `{node.text}`, the column is not 0 and 1, so {arg.options[0]!r} could mean any "
                        "of its codes. Compare it with the code."
                    )
            a, b = (
                np.full(len(self.part), self._constant(arg.options[0], other)) if arg.op == "value"
                else self.number(arg) if isinstance(side, Labels)
                else side
                for arg, other, side in zip(node.args, node.args[::-1], sides, strict=True)
            )  # fmt: skip
            if _is_number(node.args[1]):
                a = _as_written(a, b)
            elif _is_number(node.args[0]):
                b = _as_written(b, a)
        return np.where(np.isnan(a) | np.isnan(b), np.nan, compare(a, b))


def coded(values: Values, coding: Mapping[str, float]) -> Array:
    """Values as the 0 and 1 that a treatment's labels stand for; NaN for any other."""
    if isinstance(values, Labels):
        return values.recode([coding.get(level, np.nan) for level in values.levels])
    return np.select([values == label_number(label) for label in coding], list(coding.values()), np.nan)


def _day(value: str | float) -> float | None:
    """The days since 1970, if a value is a date."""
    with suppress(ValueError):
        if isinstance(value, str) and "-" in value:
            return float((date.fromisoformat(value) - date(1970, 1, 1)).days)
    return None


def _is_number(node: Node) -> bool:
    return node.op == "value" and not isinstance(node.options[0], str)


def _as_written(values: Array, constant: Array) -> Array:
    """The values, with a 0.7 that was stored in single precision equal to 0.7 again."""
    stored = constant[:1].astype(np.float32).astype(float)
    return np.where(values == stored, constant, values) if (stored % 1).any() else values


def _is_yes_or_no(node: Node) -> bool:
    word = str(node.options[0]) if node.op == "value" else ""
    return label_number(word) is not None and not spells_number(word)


def _logic(op: str, operands: list[Array]) -> Array:
    """Three-valued logic: false and unknown is false, true or unknown is true."""
    if op == "not":
        return 1 - operands[0]
    decisive = float(op == "or")
    decided = np.any([operand == decisive for operand in operands], axis=0)
    return np.where(decided, decisive, 1 - decisive + 0 * np.sum(operands, axis=0))
