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
from counterpoise.reading.values import (
    Labels,
    Values,
    as_array,
    as_numbers,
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

    def constant(self, value: str | float, other: Node) -> float:
        """What a number or quoted label means beside an expression. A treatment's labels come first."""
        coding = self.coding(other)
        number = coding.get(show(value), label_number(value) if isinstance(value, str) else value)
        if number is None or (coding and number not in (0, 1)):
            known = suggest(show(value), coding) if coding else "Give a number."
            raise FormulaError(f"`{other.text}` cannot equal {show(value)}. {known}")
        return number

    def coding(self, node: Node) -> Mapping[str, float]:
        """The labels behind a recoded treatment, or its lag or baseline."""
        if node.op in ("lag", "baseline", "I"):
            return self.coding(node.args[0])
        return self.codings.get(node.options[0], {}) if node.op == "column" else {}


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
        if "-" in str(value) and (times.labels.dtype.is_temporal() or not is_time):
            with suppress(ValueError):  # a date counts from 1970, or as the time from the first
                days = (date.fromisoformat(str(value)) - date(1970, 1, 1)).days
                return float(days - as_array(times.labels, None)[0] if is_time else days)
        return self.context.constant(value, other)

    def _compare(self, node: Node) -> Array:
        compare = _COMPARISONS[node.op]
        sides = [self.value(arg) for arg in node.args]
        left, right = sides
        if isinstance(left, Labels) and isinstance(right, Labels):
            if node.op not in ("==", "!="):
                raise FormulaError(
                    f"In `{node.text}`, labels can only be compared with == or !=, or with `in`."
                )
            for arg, other in zip(node.args, (right, left), strict=True):
                if (
                    arg.op == "value"
                    and arg.options[0] not in other.levels
                    and node not in self.context.states
                ):
                    label = arg.options[0]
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
