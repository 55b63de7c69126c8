"""The same model around other reference values."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from counterpoise.data.partition import made_up
from counterpoise.engine.conditioning import mixing_of
from counterpoise.engine.space import Space
from counterpoise.entry import check_number, expect, public
from counterpoise.errors import OptionError
from counterpoise.formula.design import Design, lay_out
from counterpoise.formula.evaluate import Scope
from counterpoise.formula.expression import NAME, QUOTED, Node, parse_expression
from counterpoise.formula.learn import Categories, is_time_only
from counterpoise.models.model import Model, fit_of
from counterpoise.reading.values import Labels, Values
from counterpoise.result import Array


@public
def recenter(model: Model, values: Mapping[str, float]) -> Model:
    """Report the same model around other reference values. No fitted value changes.

    Parameters
    ----------
    model : Model
    values : mapping
        The new zero of each numeric variable.

    Returns
    -------
    Model
        With its terms in the same order, and `x` written as ``I(x - 2)``.

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ age * sex", cp.simulate(500, times=1, seed=1))
    >>> cp.recenter(model, {"age": 50}).table["term"].to_list()
    ['Intercept', 'I(age - 50)', 'sex', 'I(age - 50):sex']
    """
    fit = fit_of(model)
    expect(values, Mapping, "a dict of reference values")
    fit.need_coefficients("reference values")
    design, space = fit.fitted.design, fit.fitted.problem.space
    for name, value in values.items():
        check_number(name, value, -1e300, 1e300)
    centres = {**fit.centres, **{fit.atom(name): float(value) for name, value in values.items()}}
    polynomial = [f for f in design.formula.factors if design.state(f) is None and _is_polynomial(f)]
    for atom in centres:
        if not any(atom in factor.atoms for factor in polynomial):
            raise OptionError(
                f"`{atom.text}` enters the model only as a category, a spline or another function, so it "
                "has no zero to move. For a category, write C(x, reference=...)."
            )
    moved = {factor: _shifted(factor, centres) for factor in polynomial}
    formula = design.formula.only(
        tuple(moved.get(factor, factor) for factor in term) for term in design.formula.terms
    )
    target = lay_out(formula, design.sample, design.times, design.active)
    target_space, swept = Space(target, space.k), mixing_of(design)
    mixing = _mixing(design, target, polynomial, centres)
    if mixing is None or not all(
        target_space.shapes[j].spans(space.shapes[i]) for j, i in np.argwhere(mixing)
    ):
        raise OptionError(
            "Moving zero would change this model, because an interaction or power lacks its lower-order "
            "terms. Add them, as `x * z` does, and fit again."
        )
    contrasts = space.to_coefficients(
        mixing if swept is None else mixing @ swept, design.shifts, target_space
    )
    return Model(replace(fit, centres=centres, recentred=(target, contrasts)))


def _is_polynomial(node: Node) -> bool:
    if node.atoms == [node] or node.op == "value":
        return True
    if node.op in ("**", "/") and not (
        node.args[1].op == "value" and (node.op == "/" or node.args[1].options[0] % 1 == 0)
    ):
        return False
    return node.op in ("I", "+", "-", "*", "/", "**", "negative") and all(map(_is_polynomial, node.args))


def _shifted(factor: Node, centres: Mapping[Node, float]) -> Node:
    shifts = {
        a.source: f"({a.source} {'+' if c < 0 else '-'} {abs(c):.15g})"
        for a, c in centres.items()
        if a in factor.atoms
    }
    if not shifts:
        return factor
    others = sorted((atom.source for atom in factor.atoms if atom.op != "column"), key=len, reverse=True)
    tokens = "|".join([*map(re.escape, others), QUOTED, NAME])
    # A zero that the formula has moved already, as in I(age - 50), is replaced and not moved further.
    text = re.sub(rf"\(({'|'.join(map(re.escape, shifts))}) [-+] [\d.]+\)", r"(\1)", factor.source)
    for node in parse_expression(text).walk():
        if (
            node.op in ("+", "-")
            and not all(arg.atoms for arg in node.args)
            and set(node.atoms) & set(centres)
        ):
            raise OptionError(
                f"`{factor.text}` has a zero of its own. Change it in the formula, and fit again."
            )
    text = re.sub(tokens, lambda match: shifts.get(match[0], match[0]), text)
    return parse_expression(f"I{text}" if factor in centres else text)


def _mixing(old: Design, new: Design, polynomial: list[Node], centres: Mapping[Node, float]) -> Array | None:
    """Each old predictor as a combination of the new ones, found on random rows; None if there is none."""
    random, n = np.random.default_rng(0), 30 * len(old.predictors) + 100
    part = made_up(old.times, n * (np.arange(len(old.times)) == np.argmax(old.active)), {}, np.asarray)
    given: dict[Node, Values] = {}
    for factor in old.formula.factors:
        state = old.state(factor)
        if isinstance(state, Categories):
            given[factor] = Labels(random.integers(len(state.names), size=n), state.names)
        elif factor in polynomial:
            given |= {
                a: (c := centres.get(a, 0)) + max(1, abs(c)) * random.normal(size=n) for a in factor.atoms
            }
        elif not is_time_only(factor, old.times.name):
            given[factor] = random.normal(size=(state.width, n) if state else n)
    scope = Scope(part, old.sample.context, given)
    before, after = (design.raw.build(scope, part.rows).full() for design in (old, new))
    sizes_before, sizes_after = np.linalg.norm(before, axis=1), np.linalg.norm(after, axis=1)
    unit = np.linalg.lstsq((after / sizes_after[:, None]).T, (before / sizes_before[:, None]).T)[0]
    mixing: Array = unit * (np.abs(unit) > 1e-10) * sizes_before / sizes_after[:, None]
    return mixing if (np.linalg.norm(before - mixing.T @ after, axis=1) < 1e-7 * sizes_before).all() else None
