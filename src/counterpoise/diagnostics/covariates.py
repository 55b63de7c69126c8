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
from counterpoise.formula.terms import parse_formula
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
    """Variables on a model's rows at risk, which are grouped by time unless there is one decision."""

    fitted: Fitted
    sample: Sample
    variables: list[Variable]
    pooled: bool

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
        return np.flatnonzero([widths[own.variable] <= MOST_CROSSED_LEVELS for own in self.columns])

    @cached_property
    def pairs(self) -> tuple[Array, Array]:
        """The squares and products that exist, as positions among the crossed columns."""
        first, second = np.triu_indices(len(self.crossed))
        variables = np.array([own.variable for own in self.columns], dtype=int)[self.crossed]
        real = (variables[first] != variables[second]) | ~self.binary[self.crossed][first]
        return first[real], second[real]

    def product_names(self) -> list[str]:
        """Names for the squares and products."""
        names = [self.columns[j].name for j in self.crossed]
        return [
            f"I({names[i]} ** 2)" if i == j else f"{names[i]}:{names[j]}"
            for i, j in zip(*self.pairs, strict=True)
        ]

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

    def totals(self, cohort: Cohort) -> tuple[Array, Array]:
        """By group: the total sampling weight, and each column's weighted sum."""

        def sums(part: Partition) -> Array:
            found, base = np.zeros((self.n_groups, 1 + len(self.columns))), self.fitted.sampling(part)
            for group, rows, block in self.blocks(part):
                found[group] += [base[rows].sum(), *(block @ base[rows])]
            return found

        found = cohort.total(sums)
        return found[:, 0], found[:, 1:]

    def factor(self, variable: int) -> Node:
        """The factor that puts a variable into a formula."""
        node, levels, is_category = self.variables[variable]
        return call("C", node) if is_category and levels and levels.numbers is not None else node


def read_factors(cohort: Cohort, given: str | Sequence[str]) -> list[Node]:
    """Factors from a formula's right-hand side, or from a list of columns and expressions."""
    if not isinstance(given, str | list | tuple) or not all(isinstance(text, str) for text in given):
        raise OptionError('Name the covariates in a list, or as a formula such as "age + C(site)".')
    factors = []
    for text in [given] if isinstance(given, str) else given:
        if text in cohort.source.names:
            factors.append(column(text))
            continue
        formula = parse_formula(text, response=False)
        if any(len(term) > 1 for term in formula.terms):
            raise FormulaError(
                f"`{text}` holds an interaction. Write it as I(x * z), or pass interactions=True."
            )
        factors += [factor.args[0] if factor.op in BASES else factor for factor in formula.factors]
    if any(cohort.id in factor.columns for factor in factors):
        raise OptionError(f"`{cohort.id}` names people, and is no covariate or subgroup. Leave it out.")
    return list(dict.fromkeys(factors))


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
    return Covariates(model.fitted, sample, variables, model.one_decision)
