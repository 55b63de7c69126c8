"""Covariates as numeric columns, made block by block for the rows at risk."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.errors import FormulaError, OptionError
from counterpoise.formula.expression import BASES, Node, call, check_history, column
from counterpoise.formula.learn import learn
from counterpoise.formula.matrix import pieces
from counterpoise.formula.sample import Sample, refuse_missing, take_census
from counterpoise.formula.terms import Term, parse_formula, term_name
from counterpoise.models.fitted import Fitted
from counterpoise.models.missing import filled_in
from counterpoise.models.model_fit import ModelFit
from counterpoise.models.variables import Variable, describe_variables
from counterpoise.result import Array

MOST_CROSSED_LEVELS = 12


class Column(NamedTuple):
    """A continuous variable, or the indicator of one level."""

    name: str
    variable: int
    level: int | None


@dataclass(frozen=True, eq=False)
class Covariates:
    """Variables on a model's rows at risk, which are grouped by time unless there is one decision.

    `products` are the pairs of variables that were asked for; with `every_pair`, the rest are formed too.
    `uncrossed` variables take part in none. Those with `gaps` are judged on the rows that have a value.
    """

    fitted: Fitted
    sample: Sample
    variables: list[Variable]
    pooled: bool
    products: frozenset[frozenset[Node]] = frozenset()
    every_pair: bool = True
    uncrossed: frozenset[Node] = frozenset()
    gaps: frozenset[Node] = frozenset()

    @cached_property
    def columns(self) -> list[Column]:
        columns = []
        for v, (node, levels, is_category) in enumerate(self.variables):
            if levels is None or not (is_category or len(levels.names) == 2):
                columns.append(Column(node.text, v, None))
            elif len(levels.names) == 2:
                columns.append(
                    Column(
                        node.text if levels.names == ("0", "1") else f"{node.text}[{levels.names[1]}]", v, 1
                    )
                )
            else:
                columns += [Column(f"{node.text}[{name}]", v, i) for i, name in enumerate(levels.names)]
        return columns

    @cached_property
    def binary(self) -> Array:
        return np.array([own.level is not None for own in self.columns], dtype=bool)

    @cached_property
    def crossed(self) -> Array:
        """The columns that take part in products: not those of large categories."""
        widths = np.bincount([own.variable for own in self.columns], minlength=len(self.variables))
        paired = {node for pair in self.products for node in pair}
        return np.flatnonzero(
            [
                widths[own.variable] <= MOST_CROSSED_LEVELS
                and node not in self.uncrossed
                and (self.every_pair or node in paired)
                for own, node in zip(self.columns, self.nodes, strict=True)
            ]
        )

    @cached_property
    def nodes(self) -> list[Node]:
        """The variable behind each column."""
        return [self.variables[own.variable].node for own in self.columns]

    @cached_property
    def pairs(self) -> tuple[Array, Array]:
        """The squares and products that exist, as positions among the crossed columns."""
        first, second = np.triu_indices(len(self.crossed))
        variables = np.array([own.variable for own in self.columns], dtype=int)[self.crossed]
        real = (variables[first] != variables[second]) | ~self.binary[self.crossed][first]
        if not self.every_pair:
            real &= self.are_requested(first, second)
        return first[real], second[real]

    def are_requested(self, first: Array, second: Array) -> Array:
        """Which of these pairs of crossed columns were asked for."""
        variables = np.array([own.variable for own in self.columns], dtype=int)[self.crossed]
        places = {variable.node: v for v, variable in enumerate(self.variables)}
        wanted = np.zeros((len(places), len(places)), dtype=bool)
        for one, other in self.products:
            wanted[places[one], places[other]] = wanted[places[other], places[one]] = True
        return np.asarray(wanted[variables[first], variables[second]])

    def present(self, part: Partition, node: Node) -> Array:
        """Which rows at risk have a value of a variable with gaps."""

        def read() -> Array:
            flags = [self.sample.numbers(call("missing", atom), part) for atom in node.atoms]
            return np.asarray(~np.any(flags, axis=0))

        return part.remember(self, f"present {node.source}", read)

    def product_names(self) -> list[str]:
        """Names for the squares and products."""
        names = [self.columns[j].name for j in self.crossed]
        return [product_name(names[i], names[j]) for i, j in zip(*self.pairs, strict=True)]

    @property
    def n_groups(self) -> int:
        return 1 if self.pooled else len(self.fitted.design.times)

    def group_keys(self, groups: Array) -> list[pl.Series]:
        """The time column of a table, if there are times."""
        return [] if self.pooled else self.fitted.design.times.column(groups)

    def values(self, part: Partition) -> list[Array]:
        """Each variable's numbers, or its codes if its columns are indicators."""
        coded = {own.variable for own in self.columns if own.level is not None}

        def read(v: int) -> Array:
            node = self.variables[v].node
            if v in coded:
                return self.variables[v].codes(self.sample, part).astype(np.int16)
            known = node in self.fitted.design.formula.factors
            return (self.fitted if known else self.sample).numbers(node, part)

        return part.remember(self, "values", lambda: [read(v) for v in range(len(self.variables))])

    def blocks(self, part: Partition) -> Iterator[tuple[int, slice, Array]]:
        """Each block's group, rows and columns."""
        for time, rows in pieces(self.fitted.sample.rows(part)):
            yield 0 if self.pooled else time, rows, self.block(part, rows)

    def block(self, part: Partition, rows: slice) -> Array:
        """The columns on some rows."""
        values, block = self.values(part), np.empty((len(self.columns), rows.stop - rows.start))
        for j, (_, variable, level) in enumerate(self.columns):
            block[j] = values[variable][rows] if level is None else values[variable][rows] == level
        return block

    def column(self, part: Partition, j: int, rows: Array | slice) -> Array:
        """One column on some rows, with NaN in its gaps."""
        _, variable, level = self.columns[j]
        values = self.values(part)[variable][rows]
        values = values if level is None else (values == level).astype(float)
        if self.nodes[j] in self.gaps:
            return np.where(self.present(part, self.nodes[j])[rows], values, np.nan)
        return np.asarray(values)

    def totals(self, cohort: Cohort) -> tuple[Array, Array]:
        """By group: the total sampling weight, and each column's weighted sum."""

        def sums(part: Partition) -> Array:
            found, base = np.zeros((self.n_groups, 1 + len(self.columns))), self.fitted.sampling(part)
            for group, rows, block in self.blocks(part):
                found[group] += [base[rows].sum(), *(block @ base[rows])]
            return found

        if "_totals" not in vars(self):  # several checks need them
            vars(self)["_totals"] = cohort.total(sums)
        found = vars(self)["_totals"]
        return found[:, 0], found[:, 1:]

    def factor(self, variable: int) -> Node:
        """The factor that puts a variable into a formula."""
        node, levels, is_category = self.variables[variable]
        return call("C", node) if is_category and levels and levels.numbers is not None else node


def product_name(first: str, second: str) -> str:
    """The name of a square or product of two columns."""
    return f"I({first} ** 2)" if first == second else f"{first}:{second}"


def read_terms(cohort: Cohort, given: str | Sequence[str]) -> list[Term]:
    """Terms from a formula's right-hand side, or from a list of columns and expressions."""
    if not isinstance(given, str | list | tuple) or not all(isinstance(text, str) for text in given):
        raise OptionError('Name the covariates in a list, or as a formula such as "age + C(site)".')
    terms: list[Term] = []
    for text in [given] if isinstance(given, str) else given:
        if text in cohort.source.names:
            terms.append((column(text),))
            continue
        terms += [
            tuple(factor.args[0] if factor.op in BASES else factor for factor in term)
            for term in parse_formula(text, response=False).terms
            if term
        ]
    if any(cohort.id in factor.columns for term in terms for factor in term):
        raise OptionError(f"`{cohort.id}` names people, and is no covariate or subgroup. Leave it out.")
    return list(dict.fromkeys(terms))


def read_factors(cohort: Cohort, given: str | Sequence[str]) -> list[Node]:
    """The same, where interactions make no sense."""
    terms = read_terms(cohort, given)
    for term in terms:
        if len(term) > 1:
            raise FormulaError(f"`{term_name(term)}` is an interaction. Write it as I(x * z).")
    return [term[0] for term in terms]


def covariates_of(
    model: ModelFit,
    cohort: Cohort,
    factors: Sequence[Node] | None = None,
    extra: Sequence[Node] = (),
    *,
    fill: bool = False,
) -> Covariates:
    """The model's own variables or the given factors, and any extra ones. `fill` allows missing values."""
    sample, variables = model.fitted.sample, list(model.variables) if factors is None else []
    incomplete: list[Node] = []
    if wanted := [*(factors or ()), *extra]:
        for factor in wanted:
            check_history(factor, cohort.time)
        cohort.require(name for factor in wanted for name in factor.columns)
        census = take_census(cohort, sample, [atom for f in wanted for atom in f.atoms])
        if not fill:
            refuse_missing(census, "Fill in those cells, or leave it out.")
        if incomplete := [atom for atom, rows in census.missing.items() if rows]:
            sample = filled_in(cohort, sample, incomplete)
        sample = learn(cohort, sample, wanted, model.fitted.design.active)
        refuse_missing(
            take_census(cohort, sample, [f for f in wanted if f.atoms != [f]], thorough=True),
            "Check its range.",
        )
        known = {variable.node for variable in variables}
        variables += [
            v for v in describe_variables(cohort, sample, wanted, whole=True) if v.node not in known
        ]
    gaps = frozenset(
        v.node for v in variables if v.node.op != "missing" and set(v.node.atoms) & set(incomplete)
    )
    return Covariates(model.fitted, sample, variables, model.one_decision, gaps=gaps)
