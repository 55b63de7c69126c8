"""Fit a treatment or censoring model, or take its coefficients as given."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from counterpoise.data.cohort import Cohort, open_cohort
from counterpoise.data.files import open_source
from counterpoise.data.partition import Partition
from counterpoise.data.sources import has
from counterpoise.engine.families import Family, Gaussian, Logistic, Multinomial
from counterpoise.engine.problem import Problem
from counterpoise.engine.solve import pose
from counterpoise.engine.space import Space
from counterpoise.entry import expect, public
from counterpoise.errors import DataError, OptionError, check_choice, count, listing, suggest
from counterpoise.formula.design import make_design
from counterpoise.formula.evaluate import Context
from counterpoise.formula.expression import Node, call, column, parse_expression
from counterpoise.formula.learn import learn
from counterpoise.formula.sample import Census, Sample, refuse_missing, take_census
from counterpoise.formula.terms import Formula, parse_formula
from counterpoise.models import checks
from counterpoise.models.fitted import Fitted, estimate
from counterpoise.models.missing import add_indicators
from counterpoise.models.model import Model, check_variance
from counterpoise.models.response import Response, binary_response, several_arms
from counterpoise.result import Array

_MISSING_REMEDY = 'Fill in those cells, or choose missing="drop" or missing="indicator".'


@public
def fit(
    formula: str,
    data: Any,
    *,
    id: str | None = None,
    time: str | None = None,
    treated: Any = None,
    at_risk: str | None = None,
    absorbing: bool = False,
    missing: str = "error",
    gaps: str = "error",
    sampling_weights: str | None = None,
    family: str = "binomial",
    method: Any = "ml",
    variance: str | None = None,
    executor: Any = None,
) -> Model:
    """Fit a model of who is treated, or of who is lost to follow-up.

    Parameters
    ----------
    formula : str
        Such as ``"a ~ C(t) * (l + lag(a)) + age * sex"``.
    data : table, path or DataFile
        A pandas, Polars or Arrow table, a LazyFrame, a file, or a folder or glob of Parquet files.
    id, time : str, optional
        The columns that identify the person and the visit, for data with several rows per person.
    treated : optional
        The value that means treatment, if the two values are not 0 and 1. For a multinomial
        treatment, the arm that the ATT is about.
    at_risk : str, optional
        A condition for the rows on which a decision is made, such as ``"first()"``.
    absorbing : bool
        Whether the treatment never stops once started. The same as ``at_risk="lag(a) == 0"``.
    missing : {"error", "drop", "indicator"}
        ``"drop"`` ends a person's history at the first incomplete row. ``"indicator"`` fills in a
        covariate's median and adds a term for whether it was missing.
    gaps : {"error", "censor"}
        ``"censor"`` ends a person's history where they skip a time.
    sampling_weights : str, optional
        The column of survey weights.
    family : {"binomial", "multinomial", "gaussian"}
    method : {"ml", "firth", "smooth"} or a scikit-learn classifier
        ``"smooth"`` shrinks each ``C(t) * x`` slope towards its neighbours in time.
    variance : {"model", "robust"}, optional
        For the coefficients' standard errors. ``"robust"`` clusters by person, and is the default
        with sampling weights.
    executor : Local or dask.distributed.Client, optional

    Returns
    -------
    Model

    Examples
    --------
    >>> import counterpoise as cp
    >>> visits = cp.simulate(1000, seed=1)
    >>> model = cp.fit("a ~ C(t) * (l + lag(a)) + age * sex", visits, id="id", time="t")
    >>> model.aliased
    ['C(t)[T.4]:lag(a)']
    """
    check_choice("missing", missing, ("error", "drop", "indicator"))
    check_choice("gaps", gaps, ("error", "censor"))
    _check_method(family, method, treated, absorbing)
    if sampling_weights is not None:
        expect(sampling_weights, str, "the name of a column for sampling_weights=")
    sampling = None if sampling_weights is None else column(sampling_weights)
    variance = check_variance(variance or ("robust" if sampling else "model"), sampling)
    parsed, node, condition = _read(formula, at_risk, absorbing, id, time)
    names = [*parsed.columns, *(name for extra in (condition, sampling) if extra for name in extra.columns)]
    cohort = open_cohort(data, id, time, names, executor)
    if gaps == "error":
        checks.refuse_gaps(cohort)

    response, context = (
        binary_response(cohort, node, treated) if family == "binomial" else (Response(node, ()), Context())
    )
    needed = [
        *(node.args[0].atoms if node.op == "dropout" and node.args else []),
        *([] if node.op == "dropout" else node.atoms),
        *parsed.atoms,
        *filter(None, [sampling]),
    ]
    doubtful = tuple(atom for atom in needed if not set(atom.columns) <= cohort.store.complete)
    if condition and not set(condition.columns) <= cohort.store.complete:
        doubtful = doubtful or (needed[0] if needed else condition,)
    sample = Sample(
        context, condition, doubtful if missing == "drop" else (), gaps == "censor" and cohort.gaps > 0
    )
    if node.op == "dropout":
        sample = sample.within(partial(_can_drop_out, sample, node))
    census, remarks = take_census(cohort, sample, needed), list[str]()
    if missing == "indicator":
        parsed, sample, remarks = add_indicators(cohort, parsed, sample, census)
        census = take_census(cohort, sample, needed)
    refuse_missing(
        census, _MISSING_REMEDY if missing == "error" else 'Fill in those cells, or choose missing="drop".'
    )
    if family == "multinomial" and census.people:
        sample = learn(cohort, sample, [arms := call("C", node)], census.by_time > 0)
        response = several_arms(node, sample.context.states[arms], treated)
    checks.check_response(cohort, sample, census, response, absorbing)
    if sampling:
        _check_sampling(cohort, sample, sampling)

    fitted = _fit_formula(cohort, parsed, sample, census, response, sampling, method)
    absorbing = absorbing or condition == parse_expression(f"lag({node.source}) == 0")
    return Model(
        cohort, fitted, census, family, variance, sampling, absorbing, (*_counted(cohort, census), *remarks)
    )


def refit(model: Model, formula: Formula, method: Any = None, sample: Sample | None = None) -> Model:
    """A model of the same response with another formula, or on fewer rows."""
    cohort, sample = model.cohort, sample or model.fitted.sample
    checks.check_formula(formula, None, cohort.time)
    cohort.require(formula.columns)
    census = take_census(cohort, sample, formula.atoms)
    refuse_missing(census, "Fill in those cells, or leave the variable out.")
    method = model.fitted.method if method is None else method
    fitted = _fit_formula(cohort, formula, sample, census, model.fitted.response, model.sampling, method)
    return replace(model, fitted=fitted, census=census, centres={}, recentred=None)


def _fit_formula(
    cohort: Cohort,
    formula: Formula,
    sample: Sample,
    census: Census,
    response: Response,
    sampling: Node | None,
    method: Any,
) -> Fitted:
    arms = len(response.arms)
    family: Family = Multinomial(arms - 1) if arms > 2 else Logistic() if arms else Gaussian()
    weights = partial(sample.numbers, sampling) if sampling else None
    if weights is not None and method in ("firth", "smooth"):
        raise OptionError(
            f'method="{method}" needs a likelihood, which sampling weights do not give. Use method="ml".'
        )
    problem = pose(
        cohort,
        formula,
        sample,
        census,
        family,
        partial(response.values, sample),
        weights,
        isinstance(method, str),
    )
    if cohort.time:
        checks.check_lags(cohort, problem, response.node)
        checks.check_copies(cohort, problem, int(np.argmax(census.by_partition)))
    fitted = estimate(cohort, problem, response, method)
    checks.refuse_separation(
        cohort,
        fitted.problem,
        'The arms do not overlap. Check for a predictor that follows from the response, drop terms, or use method="firth".',
    )
    return fitted


def _read(
    formula: str, at_risk: str | None, absorbing: bool, id: str | None, time: str | None
) -> tuple[Formula, Node, Node | None]:
    """The formula, its response, and the condition for being at risk."""
    if time is not None and id is None:
        raise OptionError("time= needs id= too, so that each person's rows can be linked.")
    parsed = parse_formula(formula)
    assert parsed.response is not None
    conditions = [parse_expression(at_risk)] if at_risk is not None else []
    if absorbing:
        conditions.append(parse_expression(f"lag({parsed.response.source}) == 0"))
    text = " and ".join(condition.text for condition in conditions)
    condition = (
        Node("and", tuple(conditions), (), text) if len(conditions) > 1 else next(iter(conditions), None)
    )
    checks.check_formula(parsed, condition, time)
    return parsed, parsed.response, condition


def _check_method(family: str, method: Any, treated: Any, absorbing: bool) -> None:
    check_choice("family", family, ("binomial", "multinomial", "gaussian"))
    if isinstance(method, str):
        check_choice("method", method, ("ml", "firth", "smooth"))
    elif isinstance(method, type) or not (hasattr(method, "predict_proba") and hasattr(method, "get_params")):
        raise OptionError(
            'method= takes "ml", "firth", "smooth", or a scikit-learn classifier that has predict_proba.'
        )
    unfit = {
        "method": (family == "gaussian" and method != "ml")
        or (family == "multinomial" and method == "firth"),
        "absorbing": absorbing and family != "binomial",
        "treated": treated is not None and family == "gaussian",
    }
    for option in (option for option, wrong in unfit.items() if wrong):
        raise OptionError(f'This {option}= does not apply to family="{family}". Leave it out.')


def _can_drop_out(sample: Sample, node: Node, part: Partition) -> Array:
    """Nobody is lost after the last time, or after their event."""
    before_end = part.rows.time < len(part.times) - 1
    return before_end & (sample.scope(part).truth(node.args[0]) != 1) if node.args else before_end


def _check_sampling(cohort: Cohort, sample: Sample, node: Node) -> None:
    n, example = cohort.find(lambda part: sample.scope(part).number(node) < 0)
    if n:
        raise DataError(
            f"`{node.text}` is negative on {count(n, 'row')}, for example {example}. Give weights of 0 or more."
        )
    if not cohort.total(lambda part: sample.numbers(node, part).sum()):
        raise DataError(f"`{node.text}` is 0 on every row at risk. Check the column.")


def _counted(cohort: Cohort, census: Census) -> list[str]:
    """What was left out of the fit."""
    notes = []
    if census.cut_rows:
        notes.append(
            f"Dropped for missing values or gaps: {count(census.cut_rows, 'row')} of "
            f"{count(census.cut_people, 'person', 'people')}. Those rows weigh 0."
        )
    if idle := cohort.n_rows - census.cut_rows - census.by_time.sum():
        notes.append(f"Not at risk: {count(idle, 'row')}. Each adds a factor of 1 to the weights.")
    return notes


@public
def from_coefficients(
    formula: str,
    coefficients: Mapping[str, float],
    data: Any,
    *,
    id: str | None = None,
    time: str | None = None,
    treated: Any = None,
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
    id, time, treated, at_risk, absorbing, executor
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
    parsed, node, condition = _read(formula, at_risk, absorbing, id, time)
    names = [*parsed.columns, *(condition.columns if condition else [])]
    source = open_source(data, names, [id] if id else [])
    observed = all(has(source, name) for name in node.columns)
    inputs = [name for part in (*parsed.factors, *filter(None, [condition])) for name in part.columns]
    cohort = open_cohort(source, id, time, names if observed else inputs or source.names[:1], executor)
    checks.refuse_gaps(cohort)
    response, context = binary_response(cohort, node, treated) if observed else (Response(node), Context())
    sample = Sample(context, condition)
    if node.op == "dropout":
        sample = sample.within(partial(_can_drop_out, sample, node))
    census = take_census(cohort, sample, [*parsed.atoms, *(node.atoms if observed else [])])
    refuse_missing(census, "Fill in those cells, or remove the rows.")
    if not census.people:
        raise DataError("No row is at risk. Check the data and at_risk=.")
    design = make_design(cohort, parsed, sample, census.by_time > 0)
    values = _in_order(coefficients, design.names)
    slopes = np.zeros((len(cohort.times), 1, len(design.predictors)))
    by_time = design.time_columns([c.time_part for c in design.coefficients]) * values
    np.add.at(slopes[:, 0].T, [c.predictor for c in design.coefficients], by_time.T)
    space = Space(design)
    problem = Problem(design, space, Logistic(), partial(response.values, sample))
    fitted = Fitted(problem, response, "ml", given=space.reduce(slopes))
    return Model(
        cohort, fitted, census, "binomial", "model", None, absorbing, tuple(_counted(cohort, census))
    )


def _in_order(coefficients: Mapping[str, float], names: list[str]) -> Array:
    def key(name: str) -> tuple[str, ...]:
        return tuple(sorted("".join(str(name).split()).split(":")))

    known, given = {key(name) for name in names}, {key(name): value for name, value in coefficients.items()}
    for name, value in coefficients.items():
        if key(name) not in known:
            raise OptionError(f"On this data the formula has no column `{name}`. {suggest(name, names)}")
        if not isinstance(value, numbers.Real) or not np.isfinite(float(value)):
            raise OptionError(f"The coefficient of `{name}` is {value!r}. Give a finite number.")
    if absent := [name for name in names if key(name) not in given]:
        raise OptionError(
            f"No coefficient was given for {listing(absent)}. Give 0 for a column that has no effect."
        )
    return np.array([given[key(name)] for name in names], dtype=float)
