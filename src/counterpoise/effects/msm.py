"""Marginal structural models: regressions of the outcome on treatment history, in the weighted rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import polars as pl

from counterpoise.effects.analysis import Analysis, Estimated, Leaving, open_analysis
from counterpoise.effects.standardise import OutcomeModel, doubt_model
from counterpoise.effects.trust import doubt_linear_risks
from counterpoise.engine.families import Family, Gaussian, LinearBinomial, LogBinomial, Logistic, Poisson
from counterpoise.engine.solve import pose
from counterpoise.entry import public, recorded
from counterpoise.errors import DesignError, OptionError, check_choice, count, listing
from counterpoise.estimators.cox import CoxOnDurations
from counterpoise.estimators.durations import make_clock
from counterpoise.estimators.regression import Regression
from counterpoise.formula.design import Coefficient
from counterpoise.formula.expression import call, column, outcome_named
from counterpoise.formula.terms import parse_formula
from counterpoise.inference.estimates import Estimates
from counterpoise.inference.intervals import table_of
from counterpoise.inference.options import Interval, Options, Variance
from counterpoise.models.checks import check_lags
from counterpoise.notes import Note, setting
from counterpoise.protocol.kinds import Kind
from counterpoise.protocol.outcomes import Outcome, Request, filled_covariates
from counterpoise.result import Array
from counterpoise.weighting.weights import Weights, scheme_of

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


@dataclass(frozen=True, eq=False, repr=False)
class Msm(Estimated):
    """A fitted marginal structural model. `.table` holds its coefficients, on the link scale."""

    _link: str
    _outcome_model: OutcomeModel
    _found: Estimates | DesignError  # a hazard model may serve a strategy that its coefficients cannot

    @property
    def formula(self) -> str:
        """The formula, as text."""
        return self._analysis.outcome.formula.text

    @property
    def vcov(self) -> Array:
        """The covariance matrix of the coefficients, in the table's order; NaN where one has no estimate."""
        return self._coefficients.vcov

    @property
    def _regression(self) -> Regression:
        return self._outcome_model.event

    @property
    def _coefficients(self) -> Estimates:
        if isinstance(self._found, DesignError):
            raise self._found
        return self._found

    @property
    def _family(self) -> str:
        return self._analysis.outcome.request.family

    @property
    def _scale(self) -> str:
        """What the coefficients are."""
        return FAMILIES[self._family][self._link][1]

    @property
    def _shown(self) -> list[Coefficient]:
        return [self._regression.problem.design.coefficients[j] for j in self._regression.shown]

    @cached_property
    def _table(self) -> pl.DataFrame:
        return table_of([own.name for own in self._shown], self._coefficients)

    def _ratios(self) -> pl.DataFrame:
        return self._table.with_columns(pl.col("estimate", "conf_low", "conf_high").exp())

    def summary(self) -> pl.DataFrame:
        if isinstance(self._found, DesignError):
            return pl.DataFrame()
        if self._link == "identity":
            return self.table
        names = {"estimate": "ratio", "conf_low": "ratio_low", "conf_high": "ratio_high"}
        return self.table.hstack(
            self._ratios().select(
                pl.when(pl.col("term") != "Intercept").then(pl.col(name)).alias(shown)
                for name, shown in names.items()
            )
        )

    @property
    def title(self) -> str:
        census, among = self._analysis.outcome.census, self._analysis.scheme.among
        unit = copies.unit if (copies := self._analysis.scheme.copies) else ("person", "people")
        size = f"{count(census.by_time.sum(), 'row')}, {count(census.people, *unit)}"
        scale = f"{self._scale} {among}".strip()
        return f"Marginal structural model ({self._family}): {self.formula}\n{size}; coefficients are {scale}"

    @property
    def notes(self) -> tuple[str, ...]:
        if isinstance(self._found, DesignError):
            return (f"The coefficients are withheld. {self._found}",)
        reported, notes = self._regression.reported(self._analysis.inference.original), []
        for chosen, text in (
            (reported.aliased, "Aliased, and left out"),
            (reported.infinite, "No finite estimate, because the outcome does not vary in a cell"),
        ):
            if found := [
                own.name
                for own, blank in zip(self._shown, chosen[self._regression.shown], strict=True)
                if blank
            ]:
                notes.append(f"{text}: {listing(found, 10)}.")
        if competing := self._analysis.outcome.request.competing:
            notes.append(
                f"The coefficients are those of the event's hazard among people free of `{competing.text}`."
            )
        if self._link != "identity":
            notes.append("The estimate and its std_error are on the log scale.")
        return self._notes_with(*notes, *self._found.notes)

    def _doubts(self) -> list[Note]:
        analysis = self._analysis
        linear = doubt_linear_risks(analysis.scheme, analysis.outcome) if self._link == "identity" else []
        last = int(np.flatnonzero(analysis.outcome.census.by_time)[-1])
        return [*super()._doubts(), *linear, *doubt_model(analysis, self._outcome_model, None, last)]

    def plot(self, ax: Any = None) -> Any:
        """Draw the coefficients that do not belong to time alone, as ratios if they are logarithms."""
        from counterpoise import style

        predictors = self._regression.problem.design.predictors
        table = self._ratios() if (is_ratio := self._link != "identity") else self._table
        rows = table.filter(pl.Series([bool(predictors[own.predictor]) for own in self._shown]))
        rows = (rows if rows.height else table).head(60)
        with style.canvas(ax, style.height_for(rows["term"].to_list())) as ax:
            style.forest(ax, rows["term"].to_list(), rows, self._scale.removeprefix("log "), is_ratio)
            ax.set_title(self._titled(""))
            return ax.figure


@recorded
@public
def msm(
    formula: str,
    weights: Weights,
    *,
    family: Literal["gaussian", "binomial", "poisson", "cox"] = "gaussian",
    link: Literal["logit", "log", "identity"] | None = None,
    rows: Literal["all", "last"] = "all",
    duration: str | None = None,
    competing: str | None = None,
    kind: Kind | None = None,
    leaving: Leaving | None = None,
    interval: Interval = "corrected",
    variance: Variance = "stacked",
    cluster: str | None = None,
    strata: str | None = None,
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
    competing : str, optional
        Another event that ends follow-up, such as death. It gets a model with the same terms, and
        `risk_curves` then gives the cumulative incidence. The coefficients are those of the event's own
        hazard.
    kind : {"event", "repeated"}, optional
        Whether a 0/1 outcome is an event that ends follow-up, or is measured afresh at each time. You are
        asked where the data do not show it. Rows after an ``"event"`` are left out of every model.
    leaving : {"random"}, optional
        States that people who leave, or are dropped, without a censoring model do so at random. You are asked
        where they differ from those who stay.
    interval : {"corrected", "wald"}
        ``"corrected"`` intervals and p-values allow for small samples, heavy weights, few clusters and rare
        outcomes. ``"wald"`` gives the estimate plus or minus 1.96 standard errors, as R does.
    variance : {"stacked", "robust", "bootstrap"}
        ``"stacked"`` allows for fitting the weight models; ``"robust"`` treats the weights as known.
    cluster : str, optional
        A column that groups people, such as the hospital.
    strata : str, optional
        A survey's strata. Clusters are then nested in them, so their codes may repeat from one to the next.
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
    usual, *_ = FAMILIES[family]
    check_choice("link", chosen := link or usual, FAMILIES[family])
    protocol, parsed = scheme_of(weights).protocol, parse_formula(formula)
    time, terms = scheme_of(weights).cohort.time, parsed.terms
    if duration is not None and (family != "cox" or time is not None):
        raise OptionError('duration= names a column, for family="cox" with one row per person. Leave it out.')
    if family == "cox":
        if rows == "last" or not (time or duration):
            raise OptionError(
                'family="cox" needs all rows of long data, or duration= with one row per person.'
            )
        terms = ((), *([(call("C", column(time)),)] if time else []), *terms)  # the baseline hazard
    # A covariate that was filled in for the treatment model is filled in here too, with its indicator.
    indicators = [
        (call("missing", atom if atom in parsed.atoms else call("baseline", atom)),)
        for atom in filled_covariates(protocol, parsed)
    ]
    request = Request(
        "msm",
        replace(parsed.only([*terms, *indicators]), text=parsed.text),
        family,
        last_only=rows == "last",
        duration=column(duration) if duration else None,
        kind=kind,
        leaving=leaving,
        competing=outcome_named(competing, protocol.cohort.source.names) if competing else None,
    )
    analysis = open_analysis(weights, request, Options(variance, cluster, replicates, seed, interval, strata))
    analysis = analysis.noting(analysis.scheme.response.coding)
    if family == "cox" and analysis.outcome.kind == "repeated":
        raise DesignError(
            "A Cox model is of an event that ends follow-up, and rows come after the person's "
            f"`{request.node.text}`. To study the first event, {setting('msm', kind='event')}."
        )
    model = outcome_model(analysis, analysis.outcome, chosen)
    try:
        analysis.check_positivity()
    except DesignError as error:
        if not analysis.outcome.is_hazard or analysis.scheme.copies:
            raise
        return Msm(analysis, chosen, model, error)
    return Msm(analysis, chosen, model, analysis.inference.infer(model.event))


def outcome_model(analysis: Analysis, outcome: Outcome, link: str) -> OutcomeModel:
    """The estimators of an outcome model on some rows."""
    cohort, request, sample = analysis.cohort, outcome.request, outcome.sample
    family = FAMILIES[request.family][link][0]
    problem = pose(cohort, request.formula, sample, outcome.census, family, outcome.values, None)
    if cohort.time and analysis.protocol.decisions and not analysis.scheme.copies:
        check_lags(cohort, problem, analysis.protocol.treatment)
    design = problem.design
    shown = np.flatnonzero(
        [request.family != "cox" or bool(design.predictors[c.predictor]) for c in design.coefficients]
    )
    if request.duration is not None:
        clock = make_clock(cohort, sample, request.duration, partial(sample.numbers, request.ending))
        problems = [
            problem,
            *([replace(problem, response=outcome.competing_values)] if request.competing else []),
        ]
        return OutcomeModel(*(CoxOnDurations(own, shown, clock) for own in problems))
    if request.competing is None:
        return OutcomeModel(Regression(problem, shown))
    spared = design.sample.within(lambda part: sample.marks(part, outcome.values(part) == 0))
    competing = replace(
        problem, design=replace(design, sample=spared), response=partial(spared.numbers, request.competing)
    )
    return OutcomeModel(Regression(problem, shown), Regression(competing, shown))
