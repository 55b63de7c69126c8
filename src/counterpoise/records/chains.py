"""Chained equations: draw each incomplete variable in turn, from a model of it given the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from counterpoise.engine.dense import solve_dense
from counterpoise.engine.families import Gaussian, Logistic, Multinomial, with_reference
from counterpoise.engine.newton import Optimum
from counterpoise.result import Array

_ROUNDS = 10
_DONORS = 5
_PRIOR = 0.04  # the precision of a vague prior on standardised log odds ratios, which survives separation


class Variable(NamedTuple):
    """A value for each person: a number or a level's position, and NaN where it is missing."""

    values: Array
    n_levels: int = 0  # 0 for a number

    def columns(self, values: Array) -> Array:
        """Some values of it as predictors."""
        return (
            np.asarray(values == np.arange(1, self.n_levels)[:, None], dtype=float)
            if self.n_levels
            else values[None]
        )


def draw_donors(
    variables: Mapping[str, Variable],
    helpers: Mapping[str, Array],
    products: Sequence[Sequence[str]],
    random: np.random.Generator,
) -> dict[str, Array]:
    """One imputation: for each incomplete variable, the person whose value everyone takes.

    `helpers` are further predictors, which are complete. `products` name some of those or of the variables.
    """
    gaps = {name: np.isnan(own.values) for name, own in variables.items() if np.isnan(own.values).any()}
    donors = {name: np.arange(len(own.values)) for name, own in variables.items()}
    for name, missing in gaps.items():
        donors[name][missing] = random.choice(np.flatnonzero(~missing), missing.sum())
    for _ in range(_ROUNDS if len(gaps) > 1 else 1):
        for name, missing in gaps.items():
            current = {
                other: own.columns(own.values[donors[other]])
                for other, own in variables.items()
                if other != name
            }
            x = _predictors({**current, **helpers}, products, name, len(missing))
            draw = _draw_level if variables[name].n_levels else _draw_number
            donors[name][missing] = np.flatnonzero(~missing)[draw(variables[name], x, missing, random)]
    return {name: donors[name] for name in gaps}


def _predictors(others: Mapping[str, Array], products: Sequence[Sequence[str]], target: str, n: int) -> Array:
    """The others and their products. What modifies the target's effect modifies what predicts it."""
    terms: list[tuple[str, ...]] = [(name,) for name in others]
    for product in products:
        rest = [name for name in product if name != target]
        terms += (
            [tuple(sorted({*rest, name})) for name in others] if target in product else [tuple(sorted(rest))]
        )
    columns = [reduce(_crossed, (others[name] for name in term)) for term in dict.fromkeys(terms)]
    return _standardised(np.vstack([np.ones(n), *columns]))


def _crossed(first: Array, second: Array) -> Array:
    return np.asarray(first[:, None] * second).reshape(-1, first.shape[1])


def _standardised(x: Array) -> Array:
    x = x[np.ptp(x, axis=1) > 0]
    return np.vstack(
        [np.ones(x.shape[1]), (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)]
    )


def _noise(fit: Optimum, random: np.random.Generator) -> Array:
    """A draw from the fit's sampling distribution, about its estimate."""
    return np.asarray(
        fit.inverse.whiten(np.eye(len(fit.parameters))) @ random.normal(size=len(fit.parameters))
    )


def _draw_level(variable: Variable, x: Array, missing: Array, random: np.random.Generator) -> Array:
    """Levels from a logistic model. Each is given as one of the observed who has it."""
    y, k = variable.values[~missing], variable.n_levels - 1
    family = Multinomial(k) if k > 1 else Logistic()
    fit = solve_dense(family, x[:, ~missing], y, np.ones(len(y)), np.zeros(k * len(x)), ridge=_PRIOR)
    scores = with_reference((fit.parameters + _noise(fit, random)).reshape(k, -1) @ x[:, missing])
    return np.asarray(
        np.unique(y, return_index=True)[1][np.argmax(scores + random.gumbel(size=scores.shape), axis=0)]
    )


def _draw_number(variable: Variable, x: Array, missing: Array, random: np.random.Generator) -> Array:
    """Predictive mean matching: one of the observed whose prediction is among the nearest."""
    y, observed = variable.values[~missing], x[:, ~missing]
    fit = solve_dense(Gaussian(), observed, y, np.ones(len(y)), np.zeros(len(x)))
    fitted = fit.parameters @ observed
    spread = np.sqrt(np.sum((y - fitted) ** 2) / random.chisquare(max(len(y) - fit.inverse.rank, 1)))
    wanted = (fit.parameters + spread * _noise(fit, random)) @ x[:, missing]
    order = np.argsort(fitted, kind="stable")
    ranked, n = fitted[order], min(_DONORS, len(y))
    near = np.clip(np.searchsorted(ranked, wanted) - n, 0, max(len(y) - 2 * n, 0))[:, None] + np.arange(
        min(2 * n, len(y))
    )
    nearest = np.argsort(np.abs(ranked[near] - wanted[:, None]), axis=1)
    rows = np.arange(len(wanted))
    chosen = ranked[near[rows, nearest[rows, random.integers(n, size=len(rows))]]]
    # Where the predictors are discrete, many share that prediction, and any of them may give.
    ties = (
        np.searchsorted(ranked, chosen - 1e-12 * spread),
        np.searchsorted(ranked, chosen + 1e-12 * spread, side="right"),
    )
    return np.asarray(order[random.integers(*ties)])
