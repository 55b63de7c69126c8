"""A model whose coefficients are given, not estimated."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import numpy as np

from counterpoise.data.cohort import Cohort, Enrolment, open_cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.families import Logistic
from counterpoise.engine.problem import Problem
from counterpoise.engine.space import Space
from counterpoise.entry import expect, public
from counterpoise.errors import DataError, OptionError, listing, suggest, warn
from counterpoise.formula.design import make_design
from counterpoise.formula.evaluate import Context
from counterpoise.formula.expression import Node
from counterpoise.formula.sample import Sample, refuse_missing, take_census
from counterpoise.models import checks
from counterpoise.models.enrolment import columns_of, enrolment_notes
from counterpoise.models.fit import enrolled, left_out, read_formula, without_safe_rows
from counterpoise.models.fitted import Fitted
from counterpoise.models.model import Model
from counterpoise.models.model_fit import ModelFit
from counterpoise.models.response import Response, binary_response
from counterpoise.notes import caution
from counterpoise.reading.files import open_source
from counterpoise.reading.sources import has
from counterpoise.reading.values import Value
from counterpoise.result import Array


@public
def from_coefficients(
    formula: str,
    coefficients: Mapping[str, float],
    data: Any,
    *,
    id: str | None = None,
    time: str | None = None,
    subset: str | None = None,
    entry: Literal["reset", "delayed"] | None = None,
    end: str | None = None,
    treated: Value | None = None,
    at_risk: str | None = None,
    absorbing: bool = False,
    executor: Any = None,
) -> Model:
    """Make a logistic model from published or hypothetical coefficients.

    It works wherever a fitted model does, and claims no standard errors.

    Parameters
    ----------
    formula : str
    coefficients : mapping
        A value for every column of the formula, under the names that `fit` would give them.
    data : table, path or DataFile
        The rows to apply it to. The response is needed only for weights and diagnostics.
    id, time, subset, entry, end, treated, at_risk, absorbing, executor
        As in `fit`.

    Returns
    -------
    Model

    Examples
    --------
    >>> import counterpoise as cp, polars as pl
    >>> rows = pl.DataFrame({"a": [0, 1], "x": [0, 1]})
    >>> cp.from_coefficients("a ~ x", {"Intercept": -1, "x": 1}, rows).predict().round(4)
    array([0.2689, 0.5   ])
    """
    expect(coefficients, Mapping, "a dict of coefficients")
    parsed, node, condition = read_formula(formula, at_risk, absorbing, id, time)
    stated = Enrolment(subset, entry, end)
    names = [*parsed.columns, *(condition.columns if condition else []), *columns_of(stated)]
    source = data.source if isinstance(data, Cohort) else open_source(data, names, [id] if id else [])
    observed = all(has(source, name) for name in node.columns)
    inputs = [name for part in (*parsed.factors, *filter(None, [condition])) for name in part.columns]
    cohort = open_cohort(
        data if isinstance(data, Cohort) else source,
        id,
        time,
        names if observed else inputs or source.names[:1],
        executor,
    )
    cohort = enrolled(cohort, stated)
    checks.refuse_gaps(cohort)
    response, context = binary_response(cohort, node, treated) if observed else (Response(node), Context())
    sample = without_safe_rows(Sample(context, condition), node)
    census = take_census(cohort, sample, [*parsed.atoms, *(response.needs if observed else [])])
    refuse_missing(census, "Fill in those cells, or remove the rows.")
    if not census.people:
        raise DataError("No row is at risk. Check the data and at_risk=.")
    design = make_design(cohort, parsed, sample, census.by_time > 0)
    values = _in_order(coefficients, design.names)
    slopes = np.zeros((len(cohort.times), 1, len(design.predictors)))
    by_time = design.time_columns([c.time_part for c in design.coefficients]) * values
    np.add.at(slopes[:, 0].T, [c.predictor for c in design.coefficients], by_time.T)
    space = Space(design)
    outcomes = partial(response.values, sample) if observed else partial(_refuse_absent, node)
    problem = Problem(design, space, Logistic(), outcomes)
    fitted = Fitted(problem, response, "ml", given=space.reduce(slopes))
    notes = [*enrolment_notes(cohort), *response.coding, *left_out(cohort, census)]
    if learned := [
        f"`{node.text}`" for factor in parsed.factors for node in factor.walk() if _is_learned(node)
    ]:
        notes.append(
            caution(
                f"{listing(learned)} takes its centre or knots from these rows, which may not be those "
                "behind the coefficients. Write them out, as in I(x - 50).",
                "data",
            )
        )
        warn(notes[-1])
    return Model(ModelFit(cohort, fitted, census, absorbing=absorbing, remarks=tuple(notes)))


def _is_learned(node: Node) -> bool:
    return node.op in ("center", "scale", "bs", "cr") or (node.op == "poly" and not node.options[1])


def _refuse_absent(response: Node, part: Partition) -> Array:
    raise DataError(
        f"This needs the treatment that people had, and the data have no `{response.text}`. Add that column."
    )


def _in_order(coefficients: Mapping[str, float], names: list[str]) -> Array:
    def key(name: str) -> tuple[str, ...]:
        unspaced = re.sub(r"(\[[^]]*\])|\s", lambda match: match[1] or "", str(name))  # levels keep theirs
        return tuple(sorted(unspaced.split(":")))

    known, given = {key(name) for name in names}, {key(name): value for name, value in coefficients.items()}
    if len(given) < len(coefficients):
        raise OptionError("A coefficient is given twice, such as x:z and z:x. Give each once.")
    for name, value in coefficients.items():
        if key(name) not in known:
            hint = " If these rows lack that level, leave it out." * ("[" in str(name))
            raise OptionError(
                f"On this data the formula has no column `{name}`. {suggest(name, names)}{hint}"
            )
        if not isinstance(value, numbers.Real) or not np.isfinite(float(value)):
            raise OptionError(f"The coefficient of `{name}` is {value!r}. Give a finite number.")
    if absent := [name for name in names if key(name) not in given]:
        raise OptionError(
            f"No coefficient was given for {listing(absent)}. Give 0 for a column that has no effect."
        )
    return np.array([given[key(name)] for name in names], dtype=float)
