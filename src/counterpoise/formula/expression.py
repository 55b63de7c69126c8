"""Read what stands inside one factor or condition into a tree. Nothing here runs the text."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from zlib import crc32

from counterpoise.errors import FormulaError, suggest

MAX_LENGTH = 50_000
MAX_NESTING = 50
_MAX_DEPTH = 200

_REQUIRED = object()
# Each function's options, with their defaults. The first argument of most is an expression.
SIGNATURES: dict[str, dict[str, Any]] = {
    **{
        name: {"x": _REQUIRED}
        for name in ("I", "log", "exp", "sqrt", "abs", "center", "scale", "cum", "baseline", "missing")
    },
    "C": {"x": _REQUIRED, "reference": None},
    "poly": {"x": _REQUIRED, "degree": 1, "raw": False},
    "bs": {"x": _REQUIRED, "df": None, "knots": None, "degree": 3},
    "cr": {"x": _REQUIRED, "df": None, "knots": None},
    "lag": {"x": _REQUIRED, "k": 1, "fill": None},
    "first": {},
    "dropout": {"x": None},
}
HISTORY = ("lag", "cum", "baseline", "first", "dropout")
BASES = ("poly", "bs", "cr")
_OPERATORS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%", ast.FloorDiv: "//",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
    ast.And: "and", ast.Or: "or", ast.Not: "not", ast.USub: "negative", ast.UAdd: "I",
}  # fmt: skip
# Spelt as words, `a == 0 & b == 1` groups as its writer means; Python's `&` would bind first.
_RESPELT = {"&": " and ", "&&": " and ", "|": " or ", "||": " or ", "!": " not ", "~": " not ", "^": "**"}
_WORDS = {"and", "or", "not", "in", "True", "False", "None"}
NAME = r"[^\W\d][\w.]*"
QUOTED = r"""`[^`]*`|'[^'\\]*'|"[^"\\]*\""""
_TOKEN = re.compile(rf"{QUOTED}|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|{NAME}|&&?|\|\|?|!(?!=)|[~^#]")


@dataclass(frozen=True)
class Node:
    """An operation on other nodes. Two spellings of one expression are equal."""

    op: str
    args: tuple[Node, ...] = ()
    options: tuple[Any, ...] = ()
    text: str = field(default="", compare=False)

    @cached_property
    def _hash(self) -> int:
        return crc32(
            repr((self.op, [arg._hash for arg in self.args], _plain(self.options))).encode(errors="replace")
        )

    def __hash__(self) -> int:
        return self._hash  # kept, because nodes are keys everywhere; and the same in every process

    def walk(self) -> Iterator[Node]:
        """Every node, the innermost first."""
        for arg in self.args:
            yield from arg.walk()
        yield self

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return list(dict.fromkeys(node.options[0] for node in self.walk() if node.op == "column"))

    @property
    def atoms(self) -> list[Node]:
        """The variables that it is a function of: columns, and histories such as `lag(a)`."""
        if self.op == "column" or self.op in HISTORY:
            return [self]
        return list(dict.fromkeys(atom for arg in self.args for atom in arg.atoms))

    @property
    def current_columns(self) -> set[str]:
        """The columns whose value on this very row it uses."""
        if self.op == "column":
            return {self.options[0]}
        return (
            set() if self.op in ("lag", "baseline") else {c for arg in self.args for c in arg.current_columns}
        )

    @property
    def baseline_columns(self) -> set[str]:
        """The columns whose value on the first row it uses, through `baseline`."""
        return {
            name for node in self.walk() if node.op == "baseline" for name in node.args[0].current_columns
        }

    @property
    def conjuncts(self) -> list[Node]:
        """The conditions that `and` joins in it."""
        return [inner for arg in self.args for inner in arg.conjuncts] if self.op == "and" else [self]

    @property
    def source(self) -> str:
        """Text that reads back as this node inside a formula."""
        if self.op == "column":
            return quote(self.options[0])
        return self.text if self.op in SIGNATURES else f"I({self.text})"


def _plain(options: tuple[Any, ...]) -> list[Any]:
    """The options that are text. Numbers are left out, since 1 and 1.0 are equal but print differently."""
    return [option for option in options if isinstance(option, str)]


def column(name: str) -> Node:
    """The node that reads a column."""
    return Node("column", (), (name,), name)


def call(function: str, node: Node) -> Node:
    """A function of a node, with its default options."""
    defaults = tuple(SIGNATURES.get(function, {}).values())[1:]
    return Node(
        function, (node,), defaults, f"{function}({node.source if node.op == 'column' else node.text})"
    )


def all_of(conditions: Sequence[Node]) -> Node | None:
    """The condition that all of these hold; None if there is none."""
    if len(conditions) < 2:
        return next(iter(conditions), None)
    texts = (f"({own.text})" if own.op == "or" else own.text for own in conditions)
    return Node("and", tuple(conditions), (), " and ".join(texts))


def quote(name: str) -> str:
    """A column's name as a formula must spell it."""
    return name if re.fullmatch(NAME, name) and name not in _WORDS else f"`{name}`"


def check_history(node: Node, time: str | None) -> None:
    """Refuse a history helper in data without times."""
    for inner in node.walk():
        if inner.op in HISTORY and inner.op != "baseline" and time is None:
            raise FormulaError(f"`{inner.text}` needs each person's history. Give id= and time= to cp.fit.")


def check_size(text: Any, what: str) -> None:
    """Refuse text that is too long or too deeply nested to be a real formula."""
    if not isinstance(text, str):
        raise FormulaError(f"Give the {what} as text, not as a {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise FormulaError(
            f"The {what} has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Shorten it."
        )
    depth = 0
    for bracket in re.findall(r"[][(){}]", re.sub(QUOTED, "", text)):
        depth += 1 if bracket in "([{" else -1
        if depth > MAX_NESTING:
            raise FormulaError(f"The {what} nests brackets more than {MAX_NESTING} deep. Simplify it.")


def outcome_named(text: str, columns: Sequence[str]) -> Node:
    """An outcome that is given by name: a column, or a comparison such as ``status == 2``."""
    return parse_expression(text) if text not in columns and is_comparison(text) else column(text)


def is_comparison(text: str) -> bool:
    """Whether text holds a comparison's sign."""
    return bool(set(text) & set("=<>"))


def parse_expression(text: str) -> Node:
    """The tree of an expression such as `lag(a) == 0`."""
    check_size(text, "expression")
    spellings: list[str] = []

    def disguise(match: re.Match[str]) -> str:
        # Python sees only placeholders, so any name will do, and none can mean anything to it.
        token = match[0]
        if token == "#":
            return "?"
        if token[0] == "`" or (re.fullmatch(NAME, token) and token not in _WORDS):
            spellings.append(token)
            return f" _{len(spellings) - 1} "
        return _RESPELT.get(token, token)

    def spell(tree: ast.AST) -> str:
        return re.sub(
            rf"{QUOTED}|_(\d+)", lambda m: spellings[int(m[1])] if m[1] else m[0], ast.unparse(tree)
        )

    try:
        if "\\" in re.sub(r"`[^`]*`", "", text):
            raise SyntaxError
        tree = ast.parse(f"({_TOKEN.sub(disguise, text)})", mode="eval").body
        return _Reader(spell).read(tree, 0)
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError, IndexError):
        raise FormulaError(
            f"Cannot read `{text[:200]}`. Check its brackets and operators, write == to compare, and put "
            "backticks around a column name that holds spaces or symbols."
        ) from None


class _Reader:
    def __init__(self, spell: Callable[[ast.AST], str]) -> None:
        self.spell = spell

    def read(self, tree: ast.AST, depth: int) -> Node:
        if depth > _MAX_DEPTH:
            raise FormulaError(f"An expression chains more than {_MAX_DEPTH} operations. Make it a column.")
        text = self.spell(tree) if depth < 8 else "…"

        def operation(op: str, *operands: ast.AST) -> Node:
            return Node(op, tuple(self.read(operand, depth + 1) for operand in operands), (), text)

        match tree:
            case ast.Name():
                return column(self.spell(tree).removeprefix("`").removesuffix("`"))
            case ast.Constant(value=str() | int() | float() as value):
                return Node("value", (), (value if isinstance(value, str) else float(value),), text)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return operation(_OPERATORS[type(op)], left, right)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return operation(_OPERATORS[type(op)], operand)
            case ast.BoolOp(op, values):
                return operation(_OPERATORS[type(op)], *values)
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [ast.List(items) | ast.Tuple(items)]) if (
                items
            ):
                among = Node("or", tuple(operation("==", left, item) for item in items), (), text)
                return among if isinstance(op, ast.In) else Node("not", (among,), (), text)
            case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
                sides = [left, *others]
                links = [operation(_OPERATORS[type(op)], *sides[i : i + 2]) for i, op in enumerate(ops)]
                return links[0] if len(links) == 1 else Node("and", tuple(links), (), text)
            case ast.Call(func=ast.Name()):
                return self._call(tree, text, depth)
        raise FormulaError(f"`{text}` is outside the formula language. Compute it as a column first.")

    def _call(self, call: ast.Call, text: str, depth: int) -> Node:
        name = re.sub(r"^(np|numpy)\.(?=(log|exp|sqrt|abs)$)", "", self.spell(call.func))
        if name not in SIGNATURES:
            raise FormulaError(
                f"`{name}` is not a function of the formula language. {suggest(name, SIGNATURES)}"
            )
        signature = SIGNATURES[name]
        given = dict(zip(signature, call.args, strict=False))
        for keyword in call.keywords:
            option = self.spell(ast.Name(keyword.arg or "**"))
            option = "reference" if name == "C" and option in ("ref", "base", "contrasts") else option
            if option not in signature or option in given:
                raise FormulaError(
                    f"In `{text}`, `{option}` is unknown or repeated. {suggest(option, signature)}"
                )
            given[option] = keyword.value
        if len(call.args) > len(signature) or (signature.get("x") is _REQUIRED and "x" not in given):
            raise FormulaError(f"`{text}` has the wrong arguments. Write {name}({', '.join(signature)}).")
        args: tuple[Node, ...] = (self.read(given["x"], depth + 1),) if "x" in given else ()
        if any(node.op in BASES for arg in args for node in arg.walk()):
            raise FormulaError(f"In `{text}`, a spline or polynomial is inside a function. Put it outermost.")
        options = {
            key: self._literal(given[key]) if key in given else value
            for key, value in signature.items()
            if key != "x"
        }
        _check_options(name, options, text)
        if name in ("lag", "baseline", "I") and args[0].op == "C":  # a category's lag is a category
            (category,), (variable,) = args, args[0].args
            inner = Node(
                name, (variable,), tuple(options.values()), text.replace(category.text, variable.text)
            )
            return Node("C", (inner,), category.options, text)
        return Node(name, args, tuple(options.values()), text)

    def _literal(self, tree: ast.AST) -> Any:
        match tree:
            case ast.Call(func, args, keywords) if self.spell(func) in ("Treatment", "contr.treatment"):
                values = [*args, *(keyword.value for keyword in keywords)]
                if len(values) <= 1:
                    return self._literal(values[0]) if values else None
            case ast.List(items) | ast.Tuple(items):
                return tuple(map(self._literal, items))
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as value)):
                return -value
            case ast.Constant(value=str() | int() | float() | None as value):
                return value
        raise FormulaError(f"`{self.spell(tree)}` must be a plain number, or text in quotes.")


def _check_options(name: str, options: dict[str, Any], text: str) -> None:
    def number(value: Any) -> bool:
        return isinstance(value, int | float) and abs(value) < 1e300

    for option, value in options.items():
        if option in ("k", "df", "degree"):
            most = {"k": 1000, "df": 100, "degree": 12}[option]
            fine = (value is None and option == "df") or (type(value) is int and 1 <= value <= most)
            wanted = f"a whole number from 1 to {most}"
        elif option == "knots":
            fine = value is None or (
                isinstance(value, tuple) and len(set(value)) == len(value) <= 100 and all(map(number, value))
            )
            wanted = "a list of up to 100 different numbers"
        else:
            fine = (
                value in (True, False)
                if option == "raw"
                else value is None or isinstance(value, str) or number(value)
            )
            wanted = "True or False" if option == "raw" else "one value"
        if not fine:
            raise FormulaError(f"In `{text}`, {option} must be {wanted}.")
    if name in ("bs", "cr"):
        df, knots, least = options["df"], options["knots"], options.get("degree", 2)
        if (df is not None and (knots is not None or df < least)) or (
            name == "cr" and df is None and knots is None
        ):
            raise FormulaError(f"In `{text}`, give either knots, or a df of at least {least}.")
