"""Tests of one model against a larger one that contains it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl
from scipy.special import chdtrc

from counterpoise.data.partition import Partition
from counterpoise.engine.conditioning import conditioned, raw_slopes, working_slopes
from counterpoise.engine.information import Inverse
from counterpoise.engine.problem import Problem, Sums
from counterpoise.engine.space import Space
from counterpoise.entry import expect, public
from counterpoise.errors import FormulaError, OptionError, listing, suggest
from counterpoise.formula.design import Coefficient, Design, lay_out
from counterpoise.formula.expression import call, column
from counterpoise.formula.learn import Categories, is_time_only, learn
from counterpoise.formula.terms import Formula, Term, parse_formula, term_name
from counterpoise.models.enrolment import joined
from counterpoise.models.fitted import estimate
from counterpoise.models.model import Model, fit_of
from counterpoise.models.model_fit import ModelFit
from counterpoise.result import Array, Table

TestMethod = Literal["lr", "wald", "score", "robust"]
METHODS = {"lr": "Likelihood-ratio", "wald": "Wald", "score": "Score", "robust": "Cluster-robust Wald"}
_MOST_FOR_WALD = 4_000
_CAUTION = "A p-value says nothing about balance. Choose a model by cp.balance or cp.diagnose."


@dataclass(frozen=True, eq=False, repr=False)
class Test(Table):
    """A row for each hypothesis."""

    _name: str = "joint_test"


class _Variant:
    """A model with its siblings' predictors and its own coefficients. It is fitted only if needed."""

    def __init__(self, base: ModelFit, problem: Problem, known: ModelFit | None = None) -> None:
        self.base, self.problem, self.known = base, problem, known

    @cached_property
    def model(self) -> ModelFit:
        base = self.base
        return self.known or replace(
            base, fitted=estimate(base.cohort, self.problem, base.fitted.response, "ml")
        )

    def having(self, coefficients: list[Coefficient]) -> _Variant:
        """The sibling with these coefficients."""
        return _variant(
            self.base, replace(self.problem, design=replace(self.problem.design, coefficients=coefficients))
        )


def _variant(base: ModelFit, problem: Problem) -> _Variant:
    design = problem.design.raw
    space = Space(design, problem.family.k)
    design = conditioned(base.cohort, design, space, int(np.argmax(base.census.by_partition)))
    return _Variant(base, replace(problem, design=design, space=space, limits=()))


def _with_formula(model: ModelFit, formula: Formula) -> _Variant:
    own = model.fitted.design
    if formula.terms == own.formula.terms:
        return _Variant(model, model.fitted.problem, model)
    model.cohort.require(formula.columns)
    sample = learn(model.cohort, own.sample, formula.factors, own.active)
    return _variant(
        model, replace(model.fitted.problem, design=lay_out(formula, sample, own.times, own.active))
    )


def joint_test_of_model(
    model: Model, terms: str | Sequence[str] | Model, *, method: TestMethod | None = None
) -> Test:
    """Test terms of a weight model, or two nested models."""
    fit = fit_of(model)
    chosen = _method(fit, method)
    if isinstance(terms, Model):
        small, large = sorted((fit, fit_of(terms)), key=lambda each: each.rank)
        _method(fit_of(terms), chosen)
        full, null = _nested(small, large)
        name, hypothesis = "all", f"`{large.formula}` adds nothing to `{small.formula}`"
    else:
        if fit.centres:
            raise OptionError("Test the model as it was fitted, or fit the recentred formula with cp.fit.")
        names = [terms] if isinstance(terms, str) else list(terms)
        tested = {j for text in names for j in coefficients_of(fit.fitted.design, text)}
        coefficients = fit.fitted.design.coefficients
        if not 0 < len(tested) < len(coefficients):
            raise OptionError("Name at least one term to test, and leave at least one in the model.")
        full = _Variant(fit, fit.fitted.problem, fit)
        null = full.having([c for j, c in enumerate(coefficients) if j not in tested])
        name, hypothesis = ", ".join(names), f"every coefficient of {listing(names, 12)} is zero"
    return _result(chosen, hypothesis, {name: _test(full, null, chosen)}, _blind_spot(full.base, chosen))


@public
def common_slope_test(model: Model, *, method: TestMethod | None = None) -> Test:
    """Test that no slope changes over time: jointly, and for each predictor.

    A model with time interactions is tested against common slopes, each predictor with the others left
    as they are. A model without any is tested against free slopes, each predictor freed in turn.

    Parameters
    ----------
    model : Model
    method : {"lr", "wald", "score", "robust"}, optional
        By default ``"lr"``, or ``"robust"`` with sampling weights. ``"score"`` needs no refit of a
        common-slope model.

    Returns
    -------
    Test
        The first row has ``term == "all"``.

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ C(t) * l + age", cp.simulate(1000, seed=1), id="id", time="t")
    >>> cp.common_slope_test(model).table["term"].to_list()
    ['all', 'l']
    """
    fit = fit_of(model)
    used, time = _method(fit, method), fit.cohort.time
    design, notes = fit.fitted.design, []
    if time is None or design.active.sum() < 2:
        raise OptionError("Slopes can change only over several times. Fit the model with id= and time=.")

    def predictor(term: Term) -> Term:
        return tuple(factor for factor in term if not is_time_only(factor, time))

    varying = list(
        dict.fromkeys(predictor(t) for t in design.formula.terms if 0 < len(predictor(t)) < len(t))
    )
    if varying:
        _need_main_effects(fit, predictor)
        full = _Variant(fit, fit.fitted.problem, fit)

        def pair(chosen: Collection[Term]) -> tuple[_Variant, _Variant]:
            level = {
                c.predictor: c._replace(time_part=())
                for c in design.coefficients
                if predictor(c.term) in chosen
            }
            return full, full.having(
                [c for c in design.coefficients if c.predictor not in level] + list(level.values())
            )
    else:
        varying, each_time = [t for t in design.formula.terms if predictor(t)], call("C", column(time))
        if not varying:
            raise OptionError("This model has no predictor apart from time, so it has no slope to test.")
        free_intercepts = not design.predictors[0] and fit.fitted.problem.space.shapes[0].is_free
        common = _with_formula(
            fit, design.formula if free_intercepts else design.formula.plus([(each_time,)])
        )
        notes = [
            "The alternative has free slopes."
            + ("" if free_intercepts else f" Both models include {each_time.text}.")
        ]

        def pair(chosen: Collection[Term]) -> tuple[_Variant, _Variant]:
            return _with_formula(
                fit, common.problem.design.formula.plus((each_time, *t) for t in chosen)
            ), common

    rows = {"all": _test(*pair(varying), used)}
    for term in varying:
        name = term_name(term)
        rows[name if name != "all" else "`all`"] = (
            rows["all"] if len(varying) == 1 else _test(*pair([term]), used)
        )
    return replace(
        _result(used, "the slope is the same at every time", rows, [*notes, *_blind_spot(fit, used)]),
        _name="common_slope_test",
    )


def _blind_spot(model: ModelFit, method: str) -> list[str]:
    if method not in ("wald", "robust") or not model.fitted.problem.limits:
        return []
    return [
        f"This test cannot see cells with only one arm, such as {model.cells.at_limit()}. Look at "
        "cp.positivity."
    ]


def _need_main_effects(model: ModelFit, predictor: Callable[[Term], Term]) -> None:
    """Refuse a model in which a common slope is not a special case, or would take the intercepts with it."""
    design, shapes = model.fitted.design, model.fitted.problem.space.shapes
    terms = set(map(frozenset, design.formula.terms))
    for own in {
        (c.term, c.predictor): c for c in design.coefficients if c.time_part and predictor(c.term)
    }.values():
        basis, part = shapes[own.predictor].basis, predictor(own.term)
        has_slope = frozenset(part) in terms or np.abs(1 - basis @ basis.sum(axis=0)).max() < 1e-8
        categories = {factor for factor in part if isinstance(design.state(factor), Categories)}
        in_intercepts = len(part) == 1 and not design.predictors[0] and shapes[0].spans(shapes[own.predictor])
        if not (
            has_slope and (in_intercepts or terms.issuperset(frozenset(own.term) - {c} for c in categories))
        ):
            raise OptionError(
                f"`{term_name(own.term)}` lacks a lower-order term, so no common slope is nested in it. "
                "Write it with * in place of :, and fit again."
            )


def _method(model: ModelFit, method: str | None) -> str:
    model.need_estimates("test")
    method = method or ("robust" if model.sampling else "lr")
    if model.sampling and method != "robust":
        raise OptionError(
            f'With sampling weights, method="{method}" rejects far too often. Use method="robust".'
        )
    if model.fitted.method != "ml":
        raise OptionError(
            'These tests do not hold for a penalised fit. Fit the model with method="ml" to test it.'
        )
    return method


def coefficients_of(design: Design, text: str) -> list[int]:
    """The positions of the coefficients that a term or a coefficient's name stands for."""
    expect(text, str, "a term's name")
    coefficients = design.coefficients
    found = [j for j, c in enumerate(coefficients) if text in (c.name, term_name(c.term))]
    if found:
        return found
    try:
        wanted = {frozenset(term) for term in parse_formula(f"0 + {text}", response=False).terms}
    except FormulaError:
        wanted = set()
    if not wanted or not wanted <= {frozenset(term) for term in design.formula.terms}:
        raise OptionError(
            f"The model has no term `{text}`. {suggest(text, map(term_name, design.formula.terms))}"
        )
    return [j for j, c in enumerate(coefficients) if frozenset(c.term) in wanted]


def _nested(small: ModelFit, large: ModelFit) -> tuple[_Variant, _Variant]:
    """Both models inside one design, once it is proven that the smaller adds nothing to the larger."""
    cohort, a, b = joined(large.cohort, small.cohort), small.fitted, large.fitted
    same = (
        a.response.node == b.response.node
        and a.response.arms == b.response.arms
        and small.sampling == large.sampling
    )
    if not same or cohort.total(lambda part: int((a.sample.uses(part) != b.sample.uses(part)).sum())):
        raise OptionError(
            "These models differ in their response, weights or rows at risk. Fit both to the same rows."
        )
    full = _with_formula(replace(large, cohort=cohort), b.design.formula.plus(a.design.formula.terms))
    kept = {frozenset(term) for term in a.design.formula.terms}
    null = full.having([c for c in full.problem.design.coefficients if frozenset(c.term) in kept])
    if (full.model.rank, null.model.rank) != (large.rank, small.rank):
        raise OptionError(
            "Neither model contains the other, so no test applies. Use cp.compare on their weights."
        )
    return full, null


def _test(full: _Variant, null: _Variant, method: str) -> tuple[float, int]:
    """The statistic and its degrees of freedom."""
    if method in ("wald", "robust"):
        return _wald(full.model, null.problem, method == "robust")
    problem, fitted = full.problem, null.model.fitted
    zero = problem.space.expand(np.zeros(problem.space.size))

    def at_null(part: Partition) -> Sums:
        return problem.sums(zero, True, part, offset=fitted.eta(part))

    # The rank at the null fit leaves out cells that are at a limit under both models.
    sums = null.model.cohort.total(at_null)
    assert sums.information is not None and fitted.solution is not None
    inverse = Inverse(sums.information)
    df = inverse.rank - fitted.solution.inverse.rank
    if method == "score":
        return float(sums.score @ inverse.solve(sums.score)) / fitted.dispersion, df
    return max(2 * (full.model.loglik - null.model.loglik), 0), df


def _wald(model: ModelFit, null: Problem, robust: bool) -> tuple[float, int]:
    """The distance from the estimate to the null model's space, in units of its standard errors."""
    solution = model.need_estimates("test")
    inverse, space = solution.inverse, solution.problem.space
    if space.size > _MOST_FOR_WALD:
        raise OptionError(
            f'A Wald test takes up to {_MOST_FOR_WALD:,} parameters. Use method="score" or "lr".'
        )
    predictors, own = solution.problem.design.predictors, null.design.predictors
    mapping: Array = np.array([[set(a) == set(b) for b in own] for a in predictors], dtype=float)
    slopes = raw_slopes(null.design, null.space.expand(np.eye(null.space.size))) @ mapping.T
    allowed = space.reduce(working_slopes(solution.problem.design, slopes))
    allowed /= np.sqrt(np.maximum(allowed**2 @ inverse.information.diagonal(), 1e-290))[:, None]

    def standardised(vectors: Array) -> Array:
        return inverse.whiten(inverse.information.multiply(vectors))[:, inverse.kept]

    _, lengths, directions = np.linalg.svd(standardised(allowed))
    tested = directions[np.count_nonzero(lengths > 1e-7) :]
    distance = tested @ standardised(solution.parameters[None])[0]
    if not robust:
        return float(distance @ distance) / model.fitted.dispersion, len(tested)
    meat = inverse.whiten(inverse.whiten(model.meat).T)[np.ix_(inverse.kept, inverse.kept)]
    covariance = tested @ meat @ tested.T
    if len(tested) and np.linalg.matrix_rank(covariance, hermitian=True) < len(tested):
        raise OptionError("There are too few people for a robust test of this many coefficients. Test fewer.")
    return float(distance @ np.linalg.solve(covariance, distance)), len(tested)


def _result(
    method: str, hypothesis: str, rows: dict[str, tuple[float, int]], notes: Sequence[str] = ()
) -> Test:
    table = pl.DataFrame(
        [
            (name, value if df else None, df, float(chdtrc(df, value)) if df else None)
            for name, (value, df) in rows.items()
        ],
        schema={"term": pl.String, "statistic": pl.Float64, "df": pl.Int64, "p_value": pl.Float64},
        orient="row",
    )
    return Test(f"{METHODS[method]} test\nNull hypothesis: {hypothesis}", table, [*notes, _CAUTION])
