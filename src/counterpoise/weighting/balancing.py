"""Weights that balance a model's terms exactly. Each is the maximum of a concave sum over rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.conditioning import raw_slopes
from counterpoise.engine.families import Family, Terms, one_predictor
from counterpoise.engine.newton import maximise
from counterpoise.engine.problem import Problem
from counterpoise.engine.solution import Solution
from counterpoise.engine.solve import from_subsample, information_price, objective
from counterpoise.engine.space import Space
from counterpoise.errors import FitError, OptionError, listing
from counterpoise.models.fitted import Fitted, Resample, resampled
from counterpoise.models.model_fit import ModelFit
from counterpoise.result import Array
from counterpoise.weighting.factors import Factor

BALANCING = {
    "entropy": "Entropy balancing",
    "cbps": "Covariate balancing propensity score",
    "ipt": "Inverse probability tilting",
}


@dataclass(frozen=True)
class Tilt(Family):
    """Weigh one arm by `floor + exp(eta)`, so that its totals equal the focal arm's, or everyone's."""

    arm: int
    focal: int | None
    floor: int

    def signs(self, y: Array) -> Array:
        """The sign of eta in each row's weight; 0 where this fit gives no weight."""
        return np.asarray(y == self.arm, dtype=float)

    def terms(self, eta: Array, y: Array) -> Terms:
        own = y == self.arm
        target = (1.0 if self.focal is None else y == self.focal) - self.floor * own
        odds = np.exp(np.minimum(eta[0], 300)) * own
        return one_predictor(target * eta[0] - odds, target - odds, odds)


@dataclass(frozen=True)
class BalancingScore(Tilt):
    """One logistic score whose inverse balances the two arms."""

    def signs(self, y: Array) -> Array:
        return np.asarray(1 - 2 * y)

    def terms(self, eta: Array, y: Array) -> Terms:
        signs = self.signs(y)
        odds = np.exp(np.minimum(signs * eta[0], 300))
        return one_predictor(-signs * eta[0] - odds, -signs * (1 + odds), odds)


@dataclass(frozen=True, eq=False)
class Balanced(Factor):
    """The weight that a tilt gives."""

    def _parts(self, part: Partition) -> tuple[Array, Array, Array]:
        family = self.fitted.problem.family
        assert isinstance(family, Tilt)
        signs = family.signs(self.fitted.observed(part))
        exponent = signs * self.fitted.eta(part)[0]
        return signs, exponent, np.logaddexp(0, exponent) if family.floor else exponent

    def log(self, part: Partition) -> Array:
        signs, _, log = self._parts(part)
        return np.asarray(log * np.abs(signs))

    def slope(self, part: Partition) -> Array:
        signs, exponent, log = self._parts(part)
        return np.asarray(signs * np.exp(exponent - log))[None]

    def refit(self, cohort: Cohort, resample: Resample) -> Self:
        return replace(
            self,
            fitted=_balance(
                cohort, self.fitted, resampled(self.fitted.problem, resample), self.fitted.parameters
            ),
        )


def balancing_factors(model: ModelFit, method: str, estimand: str, focal: int | None) -> list[Factor]:
    """The fits whose weights, multiplied, balance the model's terms."""
    fitted, arms = model.fitted, range(len(model.fitted.response.arms))
    if estimand in ("ATO", "ATM"):
        raise OptionError(
            f'method="{method}" has the ATE, ATT and ATC. The ATO\'s ordinary weights balance exactly '
            "already."
        )
    if fitted.design.predictors[0]:
        raise OptionError(f'method="{method}" needs an intercept. Remove `0` or `- 1` from the formula.')
    # With a focal arm, the three methods solve the same equations.
    families = [Tilt(arm, focal, int(method == "ipt" and focal is None)) for arm in arms if arm != focal]
    if method == "cbps" and focal is None:
        model.need_binary('method="cbps" with the ATE')
        families = [BalancingScore(1, None, 1)]
    sizes = model.cohort.total(
        lambda part: np.bincount(fitted.observed(part).astype(int), fitted.sampling(part), len(arms))
    )
    factors: list[Factor] = []
    for family in families:
        problem = replace(fitted.problem, family=family, space=Space(fitted.design), limits=())
        level = np.log((sizes.sum() if focal is None else sizes[focal]) / sizes[family.arm] - family.floor)
        slopes = np.zeros((len(model.cohort.times), 1, problem.space.q))
        slopes[..., 0] = -level if isinstance(family, BalancingScore) else level
        factors.append(
            Balanced(_balance(model.cohort, fitted, problem, problem.space.reduce(slopes), model.n_rows))
        )
    return factors


def _balance(cohort: Cohort, like: Fitted, problem: Problem, start: Array, n_rows: int = 0) -> Fitted:
    rough, guide = from_subsample(cohort, problem, start, n_rows)
    optimum = maximise(
        objective(cohort, problem), rough, guide=guide, price=information_price(cohort, problem)
    )
    solution = Solution(problem, optimum.parameters, optimum.value, optimum.inverse, optimum.inverse)
    if not (optimum.converged and optimum.inverse.kept.all()):
        _refuse_imbalance(cohort, solution, optimum.converged)
    return Fitted(problem, like.response, "ml", solution)


def _refuse_imbalance(cohort: Cohort, solution: Solution, converged: bool) -> None:
    """Name the terms that no weights can balance."""
    problem = solution.problem
    raw, family = problem.design.raw, problem.family
    assert isinstance(family, Tilt)

    def survey(part: Partition) -> tuple[Array, list[Array]]:
        x, (y, weights) = raw.matrix(part).full(), problem.data(part)
        weights = np.ones(len(y)) if weights is None else weights
        target, own = weights * (family.focal is None or y == family.focal), (y == family.arm) & (weights > 0)
        sums = np.array([x @ solution.residuals(part)[0], x @ target, np.abs(x) @ target, x**2 @ target])
        return sums, [
            np.array([x[:, own].min(axis=1, initial=np.inf), -x[:, own].max(axis=1, initial=-np.inf)])
        ]

    (gap, total, size, squares), ranges = cohort.total(survey)
    if converged and (np.abs(gap) <= 1e-7 * np.maximum(size, 1e-6 * total[0])).all():
        return
    mean, (low, high) = total / total[0], np.min(ranges, axis=0) * [[1], [-1]]
    blamed = np.flatnonzero((mean < low) | (mean > high)).tolist()
    reason = "lies outside that arm's range"
    if not blamed:
        # The direction in which the objective rises for ever shows which terms conflict.
        slopes = raw_slopes(problem.design, solution.slopes).sum(axis=0)[0]
        pull = np.abs(slopes) * np.sqrt(np.maximum(squares / total[0] - mean**2, 0))
        blamed, reason = (
            [j for j in np.argsort(-pull)[:4].tolist() if pull[j] > pull.max() / 4],
            "cannot be reached together",
        )
    raise FitError(
        f"No weights on an arm can balance {listing(f'`{raw.predictor_name(j)}`' for j in blamed)}: the "
        f"target mean {reason}. Drop or coarsen those terms, trim the sample, or choose another estimand."
    )
