"""Expand a formula's operators into its terms."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from counterpoise.errors import FormulaError
from counterpoise.formula.expression import NAME, QUOTED, Node, check_size, column, parse_expression

MAX_TERMS = 5_000
MAX_ORDER = 8

Term = tuple[Node, ...]  # a product of factors; the intercept has none
_Terms = dict[frozenset[Node], Term]
_TOKEN = re.compile(rf"\s*(`[^`]*`|{NAME}|\d+(?![\w.])|\*\*|\S)")
_BRACKETS = re.compile(rf"{QUOTED}|[(){{}}]")


@dataclass(frozen=True)
class Formula:
    """A response and its terms, lower orders first."""

    response: Node | None
    terms: tuple[Term, ...]
    text: str

    @property
    def factors(self) -> list[Node]:
        """The distinct factors of the right-hand side."""
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @property
    def atoms(self) -> list[Node]:
        """The distinct variables of the right-hand side."""
        return list(dict.fromkeys(atom for factor in self.factors for atom in factor.atoms))

    @property
    def columns(self) -> list[str]:
        """Every column that the formula reads."""
        nodes = [*([self.response] if self.response else []), *self.factors]
        return list(dict.fromkeys(name for node in nodes for name in node.columns))

    def plus(self, terms: Iterable[Term]) -> Formula:
        """This formula with further terms."""
        known = _keyed(self.terms)
        new = [term for key, term in _keyed(terms).items() if key not in known]
        text = " + ".join([self.text, *(term_source(term) for term in new)])
        return Formula(self.response, tuple(sorted([*self.terms, *new], key=len)), text)

    def only(self, terms: Iterable[Term]) -> Formula:
        """The same response on other terms."""
        kept = tuple(sorted(_keyed(terms).values(), key=len))
        right = " + ".join([*([] if () in kept else ["0"]), *(term_source(term) for term in kept if term)])
        return Formula(
            self.response, kept, f"{self.response.source if self.response else ''} ~ {right or 1}".strip()
        )


def term_name(term: Term) -> str:
    """A term as tables name it."""
    return ":".join(factor.text for factor in term) or "Intercept"


def term_source(term: Term) -> str:
    """A term as a formula spells it."""
    return ":".join(factor.source for factor in term) or "1"


def parse_formula(text: str, *, response: bool = True) -> Formula:
    """Read `y ~ terms`, or `~ terms` if no response is wanted."""
    check_size(text, "formula")
    return _parse(text, response)


@lru_cache(maxsize=256)
def _parse(text: str, response: bool) -> Formula:
    parser = _Parser(text)
    left = None
    if response:
        left = None if parser.peek() in ("~", "") else list(parser.atom().values())
        if left is None or [len(term) for term in left] != [1] or parser.peek() != "~":
            raise FormulaError(f"`{text[:200]}` needs one response to the left of `~`, as in `a ~ x + z`.")
    parser.accept("~")
    terms = parser.sum(_keyed([()]))
    if parser.peek():
        raise parser.error()
    return Formula(
        left[0][0] if left else None,
        tuple(sorted(terms.values(), key=len)),
        " ".join(text.strip().splitlines()),
    )


def _keyed(terms: Iterable[Term]) -> _Terms:
    keyed: _Terms = {}
    for term in terms:
        keyed.setdefault(frozenset(term), term)
        if len(keyed) > MAX_TERMS or len(term) > MAX_ORDER:
            raise FormulaError(
                f"The formula expands past the limit of {MAX_TERMS:,} terms with {MAX_ORDER} factors each. "
                "Lower the order of its interactions."
            )
    return keyed


class _Parser:
    """Recursive descent, from the loosest operator (+ -) to the tightest (**)."""

    def __init__(self, text: str) -> None:
        self.text, self.at, self.work = text, 0, 0

    def peek(self) -> str:
        match = _TOKEN.match(self.text, self.at)
        return match[1] if match else ""

    def accept(self, *tokens: str) -> str:
        match = _TOKEN.match(self.text, self.at)
        if not match or match[1] not in tokens:
            return ""
        self.at = match.end()
        return match[1]

    def error(self) -> FormulaError:
        rest = self.text[self.at :].strip()[:40]
        return FormulaError(
            f"Cannot read the formula {f'at `{rest}`' if rest else 'to its end'}. Check its operators and "
            "brackets, wrap arithmetic in I(...), and put backticks around a column name that holds "
            "spaces or symbols."
        )

    def spend(self, steps: int) -> None:
        self.work += steps
        if self.work > 30 * MAX_TERMS:
            raise FormulaError(f"The formula expands past the limit of {MAX_TERMS:,} terms. Simplify it.")

    def cross(self, left: _Terms, right: _Terms) -> _Terms:
        self.spend(len(left) * len(right))
        return _keyed(tuple(dict.fromkeys(a + b)) for a in left.values() for b in right.values())

    def multiply(self, left: _Terms, right: _Terms) -> _Terms:
        """A product that the user wrote. A factor on both sides would silently count only once."""
        on_left = {factor for term in left.values() for factor in term if factor.op != "C"}
        repeated = next((factor for term in right.values() for factor in term if factor in on_left), None)
        if repeated is not None:
            name = repeated.source
            raise FormulaError(
                f"In a formula, `{name} * {name}` is just `{name}`. Write I({name}**2) for its square, or "
                "take it out of one side of the product."
            )
        return self.cross(left, right)

    def union(self, *parts: _Terms) -> _Terms:
        self.spend(sum(map(len, parts)))
        return _keyed(term for part in parts for term in part.values())

    def sum(self, terms: _Terms) -> _Terms:
        sign = self.accept("+", "-") or "+"
        while sign:
            if self.accept("0"):
                sign, operand = "+" if sign == "-" else "-", _keyed([()])
            else:
                operand = self.product()
            if sign == "-" and any(operand) and not operand.keys() & terms.keys():
                name = term_source(next(filter(None, operand.values())))
                raise FormulaError(f"The formula has no term `{name}` to remove. Check its spelling.")
            for key, term in operand.items():
                if sign == "+":
                    terms.setdefault(key, term)
                else:
                    terms.pop(key, None)
            sign = self.accept("+", "-")
        return self.union(terms)

    def product(self) -> _Terms:
        terms = self.interaction()
        while operator := self.accept("*", "/"):
            right = self.interaction()
            if operator == "*":
                terms = self.union(terms, right, self.multiply(terms, right))
            else:
                whole = tuple(dict.fromkeys(factor for term in terms.values() for factor in term))
                terms = self.union(terms, self.cross(_keyed([whole]), right))
        return terms

    def interaction(self) -> _Terms:
        terms = self.power()
        while self.accept(":"):
            terms = self.multiply(terms, self.power())
        return terms

    def power(self) -> _Terms:
        terms = base = self.atom()
        if self.accept("**", "^"):
            order = self.accept(*map(str, range(1, 100)))
            if not order:
                raise self.error()
            if len(base) == 1 and order != "1":
                name = term_source(next(iter(base.values())))
                raise FormulaError(
                    f"In a formula, `{name}**{order}` is just `{name}`. Write I({name}**{order})."
                )
            for _ in range(min(int(order), len(base)) - 1):
                terms = self.union(terms, self.cross(terms, base))
        return terms

    def atom(self) -> _Terms:
        token = self.peek()
        if self.accept("("):
            terms = self.sum({})
            if not self.accept(")"):
                raise self.error()
            return terms
        if self.accept("1"):
            return _keyed([()])
        if token != "{" and not re.fullmatch(rf"`[^`]+`|{NAME}", token):
            raise self.error()
        start = self.at
        self.accept(token)
        if token == "{":
            return self._factor(self.text[self.at : self._close(1) - 1])
        if token[0] != "`" and self.peek() == "(":
            return self._factor(self.text[start : self._close(0)])
        return _keyed([(column(token.strip("`")),)])

    def _close(self, depth: int) -> int:
        for match in _BRACKETS.finditer(self.text, self.at):
            depth += (match[0] in "({") - (match[0] in ")}")
            if depth == 0:
                self.at = match.end()
                return self.at
        raise self.error()

    def _factor(self, text: str) -> _Terms:
        return _keyed([(parse_expression(text),)])
