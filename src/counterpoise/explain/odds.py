"""Odds ratios, as contrasts of linear predictors."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit

from counterpoise.data.partition import made_up
from counterpoise.entry import check_number, expect, public
from counterpoise.errors import OptionError, listing, suggest
from counterpoise.explain.odds_result import OddsRatios
from counterpoise.formula.evaluate import Scope, meaning_of
from counterpoise.formula.expression import Node, column
from counterpoise.formula.learn import Categories
from counterpoise.models.model import Model, fit_of
from counterpoise.models.model_fit import ModelFit, ModelVariance
from counterpoise.models.variables import Variable
from counterpoise.reading.values import Labels, Values, label_number, show
from counterpoise.result import Array, with_keys

_MOST_ROWS = 100_000


@public
def odds_ratios(
    model: Model,
    predictor: str,
    *,
    at: Mapping[str, Any] | None = None,
    step: float = 1,
    relative: bool = False,
    variance: ModelVariance | None = None,
) -> OddsRatios:
    """The odds ratio for a predictor, at each time and at values of whatever it interacts with.

    Parameters
    ----------
    model : Model
    predictor : str
        A column, or a history such as ``"lag(a)"``. A category's levels are compared with its reference.
    at : mapping, optional
        Values for the moderators, for the time, or for the predictor's own starting point. By default,
        each level of a discrete moderator and the quartiles of a continuous one.
    step : float
        The increase in a numeric predictor.
    relative : bool
        Divide each ratio by the first that the data determine.
    variance : {"model", "robust"}, optional
        By default, the model's own.

    Returns
    -------
    OddsRatios
        `std_error` is on the log scale. `probability_from` and `probability_to` are the fitted
        probabilities on each side of the step. A ratio that the data do not determine is null.

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ l * sex", cp.simulate(2000, times=1, seed=1))
    >>> cp.odds_ratios(model, "l", at={"sex": [0, 1]}).table["sex"].to_list()
    [0, 1]
    """
    fit = fit_of(model)
    fit.need_binary("odds_ratios")
    fit.need_coefficients("odds ratios")
    check_number("step", step, -1e300, 1e300)
    expect(at or {}, Mapping, "a dict for at=")
    design, times = fit.fitted.design, fit.cohort.times
    variables = {v.node: v for v in fit.variables if v.node in design.formula.atoms}
    node = fit.atom(predictor)
    if node not in variables:
        raise OptionError(f"`{predictor}` is the time. cp.intercepts(fit) shows the odds at each time.")
    fixed = {fit.atom(name): list(v) if np.ndim(v) else [v] for name, v in (at or {}).items()}
    context = design.sample.context
    for atom in fixed.keys() & variables.keys():  # a value label stands for its code
        code = meaning_of(atom, context.meanings).code
        fixed[atom] = fixed[atom] if context.coding(atom) else list(map(code, fixed[atom]))
    fixed |= {a: [int(context.constant(v, a)) for v in own] for a, own in fixed.items() if context.coding(a)}
    if not all(fixed.values()):
        raise OptionError("at= has an empty list. Give at least one value for each variable.")
    positions = [times.position(value) for value in fixed.pop(column(times.name or ""), [])]
    shown = np.array([t for t in sorted(set(positions)) or range(len(times)) if design.active[t]], dtype=int)
    if not len(shown):
        raise OptionError("No decision is made at those times. Choose times that have rows at risk.")

    own, typical = variables[node], {atom: fit.typical[atom] for atom in variables}
    terms = [
        term for term in design.formula.terms if any(node in f.atoms and f.op != "missing" for f in term)
    ]
    moderators = [
        atom for term in terms for f in term for atom in f.atoms if atom in variables and atom != node
    ]
    two_valued = own.levels is not None and len(own.levels.names) == 2
    if not (own.is_category or two_valued or all(_is_linear(f, node) for term in terms for f in term)):
        moderators.append(node)
    grid = fixed | {atom: typical[atom][1] for atom in moderators if atom not in fixed}
    if own.is_category and (node in fixed or step != 1):
        raise OptionError(
            f"`{node.text}` is a category, so it takes no step= or at= of its own. Leave them out."
        )
    steps = _comparisons(fit, own, typical[node])
    if len(shown) * len(steps) * math.prod(map(len, grid.values())) > _MOST_ROWS:
        raise OptionError(
            f"That would be more than {_MOST_ROWS:,} odds ratios. Fix more moderators with at=."
        )

    cases = list(itertools.product(steps, *grid.values()))
    start = {atom: [values[0]] * len(cases) for atom, values in typical.items()}
    start[node] = [case[0][1] for case in cases]
    start |= {atom: [case[i] for case in cases] for i, atom in enumerate(grid, 1)}
    before = {atom: _encode(fit, variables[atom], values) for atom, values in start.items()}
    after = (
        _encode(fit, own, [case[0][2] for case in cases])
        if own.is_category
        else np.asarray(before[node]) + step
    )
    (rows_from, p_from), (rows_to, p_to) = (
        _evaluate(fit, shown, given) for given in (before, before | {node: after})
    )

    contrasts, names = rows_to - rows_from, [case[0][0] for case in cases] * len(shown)
    if relative:
        known = fit.estimates(names, contrasts, variance, ratio=True)["estimate"].is_not_null()
        first = {name: i for i, name in reversed(list(enumerate(names))) if known[i]}
        contrasts = contrasts - contrasts[[first.get(name, names.index(name)) for name in names]]
    table = fit.estimates(names, contrasts, variance, ratio=True).with_columns(
        pl.Series(name, values, nan_to_null=True)
        for name, values in (
            ("probability_from", p_from),
            ("probability_to", p_to),
            ("difference", p_to - p_from),
        )
    )
    start = {atom: _labelled(context.coding(atom), values) for atom, values in start.items()}
    keys = [pl.Series(atom.text, start[atom] * len(shown), strict=False) for atom in grid]
    table = with_keys([*times.column(np.repeat(shown, len(cases))), *keys], table)
    held = [
        f"{atom.text} = {show(start[atom][0], 4)}"
        for atom in variables
        if atom not in grid and not (atom == node and own.is_category)
    ]
    notes = [
        "std_error is on the log scale."
        + (f" The probabilities start from {listing(held, 12)}." if held else "")
    ]
    if table["estimate"].null_count():
        notes.append("A ratio is blank where the predictor does not vary, or where a cell has only one arm.")
    what = node.text if own.is_category else f"{node.text} + {step:g}"
    heading = f"Odds ratios for {what}{', relative to the first' if relative else ''}"
    columns = table.columns[: len(keys) + bool(times.name)]
    return OddsRatios(
        heading, table, columns[0] if times.name else None, columns[bool(times.name) :], tuple(notes)
    )


def _labelled(coding: Mapping[str, float], values: list[Any]) -> list[Any]:
    """A recoded treatment's 0 and 1 as the user's own values."""
    labels = {
        code: int(label) if all(map(str.isdecimal, coding)) else label for label, code in coding.items()
    }
    return [labels.get(value, value) for value in values]


def _is_linear(factor: Node, atom: Node) -> bool:
    if factor == atom or atom not in factor.atoms:
        return True
    if factor.op == "*":
        return sum(atom in arg.atoms for arg in factor.args) == 1 and all(
            _is_linear(a, atom) for a in factor.args
        )
    if factor.op == "/" and atom in factor.args[1].atoms:
        return False
    return factor.op in ("I", "center", "scale", "+", "-", "/", "negative") and all(
        _is_linear(a, atom) for a in factor.args
    )


def _comparisons(
    model: ModelFit, variable: Variable, typical: tuple[Any, list[Any]]
) -> list[tuple[str, Any, Any]]:
    """Each comparison's name, and the values that it goes from and to."""
    node, (centre, values) = variable.node, typical
    if not variable.is_category:
        return [(node.text, values[0] if variable.levels else centre, None)]
    design = model.fitted.design
    factor = next(
        (f for f in design.formula.factors if f.atoms == [node] and isinstance(design.state(f), Categories)),
        None,
    )
    first = design.state(factor).names[design.state(factor).reference] if factor else None
    reference = next((value for value in values if show(value) == first), values[0])
    name = factor.text if factor else node.text
    return [(f"{name}[T.{show(value)}]", reference, value) for value in values if value != reference]


def _encode(model: ModelFit, variable: Variable, values: Sequence[Any]) -> Values:
    levels = variable.levels
    if levels is not None and (variable.is_category or levels.numbers is None):
        texts = [show(float(value) if isinstance(value, bool) else value) for value in values]
        if text := next((text for text in texts if text not in levels.names), None):
            raise OptionError(f"`{variable.node.text}` has no level {text}. {suggest(text, levels.names)}")
        return levels.decode(np.array([levels.names.index(text) for text in texts]))
    found = [label_number(value) if isinstance(value, str) else value for value in values]
    if not all(isinstance(value, numbers.Real | np.bool_) and math.isfinite(value) for value in found):
        raise OptionError(f"`{variable.node.text}` is a number, so at= needs finite numbers for it.")
    return np.array(found, dtype=float)


def _evaluate(model: ModelFit, times: Array, given: Mapping[Node, Values]) -> tuple[Any, Array]:
    """The contrasts and probabilities of the same hypothetical rows at each time."""
    fitted, design = model.fitted, model.fitted.design
    first = next(iter(given.values()))
    n = len(first.codes if isinstance(first, Labels) else first)
    part = made_up(design.times, n * np.isin(np.arange(len(design.times)), times), {}, np.asarray)
    values = {node: own[part.rows.person] for node, own in given.items()}
    values |= {factor: np.zeros(len(part)) for factor in design.formula.factors if factor.op == "missing"}
    with np.errstate(all="ignore"):
        matrix = design.build(Scope(part, design.sample.context, values), part.rows)
    contrasts, probability = fitted.problem.space.contrasts(matrix), expit(fitted.eta_on(part, matrix)[0])
    if fitted.solution:
        probability[~fitted.solution.aliasing.estimable(contrasts)] = np.nan
    return contrasts, probability
