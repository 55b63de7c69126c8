"""Marginal structural models: regressions of the outcome on treatment history, in the weighted rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.effects.checks import check_design
from counterpoise.effects.courses import Course, check_course, course_of
from counterpoise.effects.durations import cox_equation, read_durations, solve_cox
from counterpoise.effects.inference import Estimates, Inference, choose_inference
from counterpoise.effects.outcomes import check_range, outcome_rows, undecided
from counterpoise.effects.stacked import Influence
from counterpoise.engine.covariance import sandwich
from counterpoise.engine.families import Family, Gaussian, LinearBinomial, LogBinomial, Logistic, Poisson
from counterpoise.engine.problem import Problem
from counterpoise.engine.solution import Reported, Solution
from counterpoise.engine.solve import pose, solve
from counterpoise.entry import public
from counterpoise.errors import (
    OptionError,
    check_choice,
    count,
    listing,
)
from counterpoise.formula.expression import Node, call, column
from counterpoise.formula.sample import Census
from counterpoise.formula.terms import Formula, parse_formula
from counterpoise.models.checks import check_lags, refuse_separation
from counterpoise.models.fitted import Resample
from counterpoise.result import Array, Result, estimates
from counterpoise.weighting.recipes import Weighing
from counterpoise.weighting.weights import Weights

# Each family's links, the usual one first, with what a coefficient then is.
FAMILIES: dict[str, dict[str, tuple[Family, str]]] = {
    "gaussian": {"identity": (Gaussian(), "differences in means")},
    "binomial": {
        "logit": (Logistic(), "log odds ratios"),
        "log": (LogBinomial(), "log risk ratios"),
        "identity": (LinearBinomial(), "risk differences"),
    },
    "poisson": {"log": (Poisson(), "log rate ratios")},
    "cox": {"log": (Poisson(), "log hazard ratios")},
}


class Replicate(NamedTuple):
    """An outcome model fitted to one resample, without the weights that it needed."""

    resample: Resample | None
    solution: Solution


@dataclass(frozen=True, eq=False, repr=False)
class Msm(Result):
    """A fitted marginal structural model. `.table` holds its coefficients, on the link scale.

    Attributes
    ----------
    weights : Weights
    variance : str
        The variance that was used.
    """

    inference: Inference
    formula: Formula
    family: str
    link: str
    last_only: bool
    duration: Node | None
    course: Course | None
    census: Census
    solution: Solution
    influence: Influence | None  # on the estimating equations; None under the bootstrap
    replicates: Sequence[Replicate]
    remarks: tuple[str, ...]
    cautions: Sequence[str]
    redo: Callable[[Weights], Msm]

    @property
    def weights(self) -> Weights:
        return self.inference.weights

    @property
    def variance(self) -> str:
        return self.inference.kind

    @property
    def outcome_name(self) -> str:
        assert self.formula.response is not None
        return self.formula.response.text

    @property
    def is_survival(self) -> bool:
        """Whether the outcome is an event that ends follow-up."""
        return self.family == "cox" or (self.course is not None and self.course.is_survival)

    @cached_property
    def reported(self) -> Reported:
        """The coefficients as contrasts of the working parameters."""
        return self.solution.report()

    @cached_property
    def covariance(self) -> Array | None:
        """The covariance of the working parameters, except under the bootstrap."""
        if self.influence is None:
            return None
        return sandwich(self.solution.inverse, self.inference.covariance(self.influence)).matrix

    def contrasts(self, rows: Any) -> Estimates:
        """Linear combinations of the working parameters; NaN where the data do not determine one."""

        def values(solution: Solution) -> Array:
            return np.where(solution.inverse.estimable(rows), rows @ solution.parameters, np.nan)

        if self.covariance is None:
            return Estimates(
                values(self.solution), draws=np.array([values(r.solution) for r in self.replicates])
            )
        return Estimates(values(self.solution), rows @ (rows @ self.covariance).T)

    @cached_property
    def _shown_columns(self) -> Array:
        """A Cox model's baseline hazard is not shown."""
        design = self.solution.problem.design
        return np.flatnonzero(
            [self.family != "cox" or bool(design.predictors[c.predictor]) for c in design.coefficients]
        )

    @cached_property
    def _coefficients(self) -> Estimates:
        found = self.contrasts(self.reported.contrasts[self._shown_columns])
        blank = self.reported.blank(np.zeros(len(self.reported.aliased)))[self._shown_columns]
        values = self.reported.contrasts[self._shown_columns] @ self.solution.parameters + blank
        if found.draws is not None and self.reported.aliased.any():
            reports = [(r.solution.report(), r.solution.parameters) for r in self.replicates]
            draws = [
                np.where((own.aliased == self.reported.aliased).all(), own.blank(own.contrasts @ p), np.nan)
                for own, p in reports
            ]
            found = found._replace(
                draws=np.where(np.isnan(found.draws), np.array(draws)[:, self._shown_columns], found.draws)
            )
        return found._replace(values=values)

    @cached_property
    def _table(self) -> pl.DataFrame:
        names = self.solution.problem.design.names
        return estimates(
            [names[j] for j in self._shown_columns], self._coefficients.values, self._coefficients.std_errors
        )

    def _ratios(self) -> pl.DataFrame:
        return self._table.with_columns(pl.col("estimate", "conf_low", "conf_high").exp())

    def summary(self) -> pl.DataFrame:
        if self.link == "identity":
            return self.table
        ratios = self._ratios().select(
            pl.when(pl.col("term") != "Intercept").then(pl.col(name)).alias(shown)
            for name, shown in {
                "estimate": "ratio",
                "conf_low": "ratio_low",
                "conf_high": "ratio_high",
            }.items()
        )
        return self.table.hstack(ratios)

    @property
    def scale(self) -> str:
        """What the coefficients are."""
        return FAMILIES[self.family][self.link][1]

    @property
    def title(self) -> str:
        size = f"{count(self.census.by_time.sum(), 'row')}, {count(self.census.people, 'person', 'people')}"
        return (
            f"Marginal structural model ({self.family}): {self.formula.text}\n{size}; coefficients are "
            f"{self.scale}"
        )

    @property
    def notes(self) -> tuple[str, ...]:
        names, notes = self.solution.problem.design.names, [self.inference.description, *self.remarks]
        for chosen, text in (
            (self.reported.aliased, "Aliased, and left out"),
            (self.reported.infinite, "No finite estimate, because the outcome does not vary in a cell"),
        ):
            if found := [names[j] for j in self._shown_columns if chosen[j]]:
                notes.append(f"{text}: {listing(found, 10)}.")
        return (*notes, *self._coefficients.notes)

    def plot(self, ax: Any = None) -> Any:
        """Draw the coefficients that do not belong to time alone, as ratios if they are logarithms."""
        from counterpoise import style

        design = self.solution.problem.design
        table = self._ratios() if (is_ratio := self.link != "identity") else self._table
        rows = table.filter(
            pl.Series(
                [bool(design.predictors[design.coefficients[j].predictor]) for j in self._shown_columns]
            )
        )
        rows = (rows if rows.height else table).head(60)
        with style.canvas(ax, style.height_for(rows["term"].to_list())) as ax:
            style.forest(ax, rows["term"].to_list(), rows, self.scale.removeprefix("log "), is_ratio)
            return ax.figure


@public
def msm(
    formula: str,
    weights: Weights,
    *,
    family: str = "gaussian",
    link: str | None = None,
    rows: str = "all",
    duration: str | None = None,
    variance: str = "stacked",
    cluster: str | None = None,
    replicates: int | None = None,
    seed: int | None = None,
) -> Msm:
    """Fit a marginal structural model.

    Parameters
    ----------
    formula : str
        The outcome, on time, treatment history and baseline covariates: ``"y ~ C(t) + cum(a)"``.
    weights : Weights
    family : {"gaussian", "binomial", "poisson", "cox"}
        With an event that ends follow-up, ``"binomial"`` is the pooled logistic hazard model.
        ``"cox"`` uses Breslow's method for ties.
    link : {"logit", "log", "identity"}, optional
        For ``"binomial"``.
    rows : {"all", "last"}
        ``"last"`` uses the study's final time only, for an end-of-study outcome.
    duration : str, optional
        For ``"cox"`` with one row per person: the column of follow-up times.
    variance : {"stacked", "robust", "bootstrap"}
        ``"stacked"`` allows for fitting the weight models; ``"robust"`` treats the weights as known.
    cluster : str, optional
        A column that groups people, such as the hospital.
    replicates, seed : int, optional
        For the bootstrap. By default 500 and 0.

    Returns
    -------
    Msm

    Examples
    --------
    >>> import counterpoise as cp
    >>> visits = cp.simulate(5000, seed=1)
    >>> model = cp.fit("a ~ C(t) * l + lag(a) + age * sex", visits, id="id", time="t")
    >>> result = cp.msm("y ~ C(t) + cum(a)", cp.weigh(model))
    >>> round(result.table["estimate"][-1], 1)  # the simulated effect is 0.5
    0.5
    """
    inference = choose_inference(weights, variance, cluster, replicates, seed)
    check_choice("family", family, FAMILIES)
    check_choice("link", link := link or next(iter(FAMILIES[family])), FAMILIES[family])
    check_choice("rows", rows, ("all", "last"))
    return fit_msm(inference, parse_formula(formula), family, link, rows == "last", duration)


def fit_msm(
    inference: Inference, formula: Formula, family: str, link: str, last_only: bool, duration: str | None
) -> Msm:
    """Check and fit an outcome model."""
    weights, cohort, outcome = inference.weights, inference.cohort, formula.response
    assert outcome is not None
    span = _duration_column(cohort.time, family, last_only, duration)
    full = formula
    if family == "cox":
        baseline = [(), *([(call("C", column(cohort.time)),)] if cohort.time else [])]
        full = replace(formula.only([*baseline, *formula.terms]), text=formula.text)
    # A covariate that was filled in for the treatment model is filled in here too, with its indicator.
    fills = {
        a: v
        for a, v in weights.model.fitted.sample.context.fills.items()
        if a in formula.atoms and a not in outcome.atoms
    }
    full = replace(full.plus((call("missing", atom),) for atom in fills), text=formula.text)
    sample, census = outcome_rows(weights, full, last_only, [span] if span else [], fills)
    repeated = census.people < census.by_time.sum()
    check_range(weights, sample, outcome, family)
    course = course_of(cohort, sample, outcome) if repeated else None
    if course:
        check_course(weights, outcome, sample, course, family)
    cautions = check_design(weights, full, sample, not repeated)

    def weighted(weighing: Weighing) -> Callable[[Partition], Array]:
        return lambda part: weighing.values(part)[sample.rows(part).index]

    response = partial(sample.numbers, outcome)
    problem = pose(
        cohort, full, sample, census, FAMILIES[family][link][0], response, weighted(weights.weighing)
    )
    if cohort.time and weights.treatment:
        check_lags(cohort, problem, weights.model.fitted.response.node)

    def fitted(problem: Problem, near: Solution | None = None) -> Solution:
        return solve_cox(cohort, problem, span, near) if span else solve(cohort, problem, near)

    solution = fitted(problem)
    refuse_separation(cohort, solution.problem, "Check the outcome, or use fewer terms.")
    influence, replicates, remarks = None, list[Replicate](), list[str]()
    if inference.kind == "bootstrap":

        def replicate(weighing: Weighing) -> Replicate:
            own = fitted(replace(solution.problem, weights=weighted(weighing)), solution)
            # Only a Cox model's curves need the weights again; dropping them frees the refitted models.
            return Replicate(
                weighing.resample, own if span else replace(own, problem=replace(own.problem, weights=None))
            )

        replicates, remarks = inference.bootstrap(replicate)
    else:
        equation = (
            cox_equation(read_durations(cohort, solution, span), solution) if span else solution.row_scores
        )
        influence = inference.influence(equation, problem.space.size)

    def redo(other: Weights) -> Msm:
        return fit_msm(replace(inference, weights=other), formula, family, link, last_only, duration)

    parts = (
        last_only,
        span,
        course,
        census,
        solution,
        influence,
        replicates,
        (*weights.model.fitted.response.coding, *undecided(weights), *remarks, *cautions),
        cautions,
        redo,
    )
    return Msm(inference, formula, family, link, *parts)


def _duration_column(time: str | None, family: str, last_only: bool, duration: str | None) -> Node | None:
    if duration is not None and (family != "cox" or time is not None or not isinstance(duration, str)):
        raise OptionError('duration= names a column, for family="cox" with one row per person. Leave it out.')
    if family == "cox" and (last_only or (time is None and duration is None)):
        raise OptionError('family="cox" needs all rows of long data, or duration= with one row per person.')
    return column(duration) if duration else None
