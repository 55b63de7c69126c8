"""Fit a treatment or censoring model."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from counterpoise.data.cohort import Cohort, Enrolment, open_cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.families import Family, Gaussian, Logistic, Multinomial
from counterpoise.engine.problem import Problem, RowValues
from counterpoise.engine.solve import pose
from counterpoise.entry import public
from counterpoise.errors import EXAMPLE, DataError, OptionError, check_choice, count, warn
from counterpoise.formula.evaluate import Context
from counterpoise.formula.expression import Node, all_of, call, column, parse_expression
from counterpoise.formula.learn import learn
from counterpoise.formula.sample import Census, Sample, refuse_missing, take_census
from counterpoise.formula.terms import Formula, parse_formula
from counterpoise.models import checks
from counterpoise.models.enrolment import columns_of, enrol, enrolment_notes
from counterpoise.models.fitted import Fitted, estimate
from counterpoise.models.missing import add_indicators, carry_forward
from counterpoise.models.model import Model, fit_of
from counterpoise.models.model_fit import ModelFit, ModelVariance, check_variance
from counterpoise.models.response import Response, binary_response, several_arms
from counterpoise.notes import Note
from counterpoise.reading.values import Value
from counterpoise.result import Array

FitMethod = Literal["ml", "firth", "smooth"]


@public
def fit(
    formula: str,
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
    missing: Literal["error", "drop", "indicator", "carry"] = "error",
    gaps: Literal["error", "censor"] = "error",
    sampling_weights: str | None = None,
    family: Literal["binomial", "multinomial", "gaussian"] = "binomial",
    method: FitMethod | Any = "ml",
    variance: ModelVariance | None = None,
    executor: Any = None,
) -> Model:
    """Fit a model of who is treated, or of who is lost to follow-up.

    Parameters
    ----------
    formula : str
        Such as ``"a ~ C(t) * (l + lag(a)) + age * sex"``.
    data : table, path, DataFile or Model
        A pandas, Polars or Arrow table, a LazyFrame, a file, or a folder or glob of Parquet files. An
        earlier model stands for its data, id, time, subset, entry, end and sampling weights. Its treatment
        keeps its coding, and ``dropout()`` counts the histories that it cut short.
    id, time : str, optional
        The columns that identify the person and the visit, for data with several rows per person.
    subset : str, optional
        A condition, such as ``"age >= 65"``. Only the people whose first row meets it are in the study.
    entry : {"reset", "delayed"}, optional
        For people who enter after the first time. ``"reset"`` counts each person's time from their own first
        row. ``"delayed"`` keeps the shared clock, as when the time is age or time since diagnosis.
    end : str, optional
        The column that holds each person's last planned time. Follow-up that ends there is not a loss.
    treated : optional
        The value that means treatment, if the two values are not 0 and 1. For a multinomial
        treatment, the arm that the ATT is about.
    at_risk : str, optional
        A condition for the rows on which a decision is made, such as ``"first()"``.
    absorbing : bool
        Whether the treatment never stops once started. The same as ``at_risk="lag(a) == 0"``.
    missing : {"error", "drop", "indicator", "carry"}
        ``"drop"`` ends a person's history at the first incomplete row. ``"indicator"`` fills in a
        covariate's median and adds a term for whether it was missing. ``"carry"`` takes the person's last
        known value of a covariate.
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
    _check_method(family, method, treated, absorbing)
    earlier = fit_of(data) if isinstance(data, Model) else None
    sampling = (
        column(sampling_weights) if sampling_weights is not None else earlier.sampling if earlier else None
    )
    settled = check_variance(variance or ("robust" if sampling else "model"), sampling)
    if earlier:
        data, id, time = earlier.cohort, id or earlier.cohort.id, time or earlier.cohort.time
    parsed, node, condition = read_formula(formula, at_risk, absorbing, id, time)
    stated = Enrolment(subset, entry, end)
    names = [*parsed.columns, *(name for extra in (condition, sampling) if extra for name in extra.columns)]
    cohort = enrolled(open_cohort(data, id, time, [*names, *columns_of(stated)], executor), stated)

    response, context = (
        binary_response(cohort, node, treated) if family == "binomial" else (Response(node, ()), Context())
    )
    sample = Sample(context, condition, cut_at_gaps=gaps == "censor" and cohort.gaps > 0)
    if earlier:
        sample = _following(earlier.fitted.sample, sample, node)
    if gaps == "error" and not (earlier and sample.exclusions and earlier.fitted.sample.cut_at_gaps):
        checks.refuse_gaps(cohort)
    needed = [*response.needs, *parsed.atoms, *filter(None, [sampling])]
    if missing == "drop":
        doubtful = (*needed, *filter(None, [condition]))
        sample = replace(
            sample, cut_by=tuple(own for own in doubtful if not set(own.columns) <= cohort.store.complete)
        )
    sample = without_safe_rows(sample, node)
    filled = list[str]()
    if missing == "carry":
        sample, filled = carry_forward(cohort, sample, [*parsed.atoms, *filter(None, [condition])], node)
    census = take_census(cohort, sample, needed)
    if missing == "indicator":
        parsed, sample, filled = add_indicators(cohort, parsed, sample, census)
        census = take_census(cohort, sample, needed)
    choices = 'missing="drop" or missing="indicator"' if missing == "error" else 'missing="drop"'
    if missing == "error" and cohort.time:
        choices = f'missing="carry", {choices}'
    refuse_missing(
        census, f"Fill in those cells, use cp.impute for a baseline covariate, or choose {choices}."
    )

    if family == "multinomial" and census.people:
        sample = learn(cohort, sample, [arms := call("C", node)], census.by_time > 0)
        response = several_arms(node, sample.context.states[arms], treated, cohort)
    checks.check_response(cohort, sample, census, response, absorbing)
    if sampling:
        _check_sampling(cohort, sample, sampling, method)
    problem = _pose(cohort, parsed, sample, census, response, sampling, method)
    if cohort.time and not absorbing and condition == parse_expression(f"lag({node.source}) == 0"):
        absorbing = checks.never_stops(cohort, sample, response)
    for note in (cautions := checks.labelled_numbers(cohort, parsed)):
        warn(note)
    return Model(
        ModelFit(
            cohort=cohort,
            fitted=_estimate(cohort, problem, response, method),
            census=census,
            family=family,
            variance=settled,
            sampling=sampling,
            absorbing=absorbing,
            remarks=(
                *enrolment_notes(cohort),
                *response.coding,
                *left_out(cohort, census),
                *filled,
                *cautions,
            ),
        )
    )


def enrolled(cohort: Cohort, stated: Enrolment) -> Cohort:
    """The cohort with what was stated, and otherwise with what an earlier model of it stated."""
    merged = (earlier if own is None else own for own, earlier in zip(stated, cohort.enrolment, strict=True))
    return enrol(cohort, Enrolment(*merged))


def _following(earlier: Sample, sample: Sample, response: Node) -> Sample:
    """A later model's sample: the treatment keeps its coding, and dropout() sees the cuts as losses."""
    codings = {name: own for name, own in earlier.context.codings.items() if name not in response.columns}
    return replace(
        sample,
        context=Context({**codings, **sample.context.codings}),
        exclusions=(earlier.status,) if response.op == "dropout" and earlier.can_cut else (),
    )


def refit(model: ModelFit, formula: Formula, method: Any = None, sample: Sample | None = None) -> ModelFit:
    """A model of the same response with another formula, or on other rows."""
    cohort, response = model.cohort, model.fitted.response
    checks.check_formula(formula, None, cohort.time)
    cohort.require(formula.columns)
    known = (
        sample is None and {name for atom in formula.atoms for name in atom.columns} <= cohort.store.complete
    )
    sample = sample or model.fitted.sample
    census = model.census if known else take_census(cohort, sample, formula.atoms)
    refuse_missing(census, "Fill in those cells, or leave the variable out.")
    method = model.fitted.method if method is None else method
    problem = _pose(cohort, formula, sample, census, response, model.sampling, method)
    fitted = _estimate(cohort, problem, response, method)
    return replace(model, fitted=fitted, census=census, centres={}, recentred=None)


def restricted(model: ModelFit, keep: RowValues) -> ModelFit:
    """The model on those of its rows that pass a test. It is fitted again only if that leaves any out."""
    sample = model.fitted.sample
    if not model.cohort.find(lambda part: sample.uses(part) & ~keep(part))[0]:
        return model
    return on_sample(model, sample.within(keep))


def on_sample(model: ModelFit, sample: Sample) -> ModelFit:
    """The model as it would be if the table held no other rows at risk than these."""
    fitted = model.fitted
    if fitted.given is None:  # knots, centres and levels are learned afresh
        return refit(
            model, fitted.design.formula, sample=replace(sample, context=replace(sample.context, states={}))
        )
    design, observed = replace(fitted.design, sample=sample), partial(fitted.response.values, sample)
    problem = replace(fitted.problem, design=design, response=observed)
    return replace(
        model, fitted=replace(fitted, problem=problem), census=take_census(model.cohort, sample, [])
    )


def _pose(
    cohort: Cohort,
    formula: Formula,
    sample: Sample,
    census: Census,
    response: Response,
    sampling: Node | None,
    method: Any,
) -> Problem:
    arms = len(response.arms)
    family: Family = Multinomial(arms - 1) if arms > 2 else Logistic() if arms else Gaussian()
    observed, weights = (
        partial(response.values, sample),
        partial(sample.numbers, sampling) if sampling else None,
    )
    problem = pose(cohort, formula, sample, census, family, observed, weights, sweep=isinstance(method, str))
    if cohort.time:
        checks.check_lags(cohort, problem, response.node)
        if not census.one_each:
            for check in (checks.check_copies, checks.check_precision):
                check(cohort, problem, int(np.argmax(census.by_partition)))
    return problem


def _estimate(cohort: Cohort, problem: Problem, response: Response, method: Any) -> Fitted:
    fitted = estimate(cohort, problem, response, method)
    remedy = (
        'The arms do not overlap. Look for a predictor that follows from the response, or use method="firth".'
    )
    checks.refuse_separation(cohort, fitted.problem, remedy)
    return fitted


def read_formula(
    formula: str, at_risk: str | None, absorbing: bool, id: str | None, time: str | None
) -> tuple[Formula, Node, Node | None]:
    """The formula, its response, and the condition for being at risk."""
    if time is not None and id is None:
        raise OptionError("time= needs id= too, so that each person's rows can be linked.")
    parsed = parse_formula(formula)
    assert parsed.response is not None
    conditions = [parse_expression(at_risk)] if at_risk is not None else []
    if absorbing:
        untreated = parse_expression(f"not lag({parsed.response.source})")
        conditions.append(replace(untreated, text=f"lag({parsed.response.source}) == 0"))
    condition = all_of(conditions)
    checks.check_formula(parsed, condition, time)
    return parsed, parsed.response, condition


def _check_method(family: str, method: Any, treated: Any, absorbing: bool) -> None:
    if isinstance(method, str):
        check_choice("method", method, get_args(FitMethod))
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
    if option := next((option for option, wrong in unfit.items() if wrong), None):
        raise OptionError(f'This {option}= does not apply to family="{family}". Leave it out.')


def without_safe_rows(sample: Sample, response: Node) -> Sample:
    """For dropout(), leave out rows that cannot be lost: those at a planned end, or with the event."""

    def can_drop_out(part: Partition) -> Array:
        before_end = ~part.planned_ends
        return before_end & (sample.scope(part).truth(response.args[0]) != 1) if response.args else before_end

    return sample.within(can_drop_out) if response.op == "dropout" else sample


def _check_sampling(cohort: Cohort, sample: Sample, node: Node, method: Any) -> None:
    if method in ("firth", "smooth"):
        raise OptionError(
            f'method="{method}" needs a likelihood, which sampling weights do not give. Use method="ml".'
        )
    n, example = cohort.find(lambda part: sample.scope(part).number(node) < 0)
    if n:
        raise DataError(
            f"`{node.text}` is negative on {count(n, 'row')}{EXAMPLE}. Give weights of 0 or more.", example
        )
    if not cohort.total(lambda part: sample.numbers(node, part).sum()):
        raise DataError(f"`{node.text}` is 0 on every row at risk. Check the column.")


def left_out(cohort: Cohort, census: Census) -> list[str]:
    """What was left out of the fit."""
    notes: list[str] = []
    if census.cut_rows:
        notes.append(
            f"Dropped for missing values or gaps: {count(census.cut_rows, 'row')} of "
            f"{count(census.cut_people, 'person', 'people')}. Those rows weigh 0."
        )
    if idle := cohort.n_rows - census.cut_rows - census.by_time.sum():
        notes.append(
            Note(f"Not at risk: {count(idle, 'row')}. The model adds no factor there.", "not at risk")
        )
    return notes
