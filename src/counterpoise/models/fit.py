"""Fit a treatment or censoring model."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort, open_cohort
from counterpoise.data.partition import Partition
from counterpoise.engine.families import Family, Gaussian, Logistic, Multinomial
from counterpoise.engine.problem import Problem
from counterpoise.engine.solve import pose
from counterpoise.entry import expect, public
from counterpoise.errors import DataError, OptionError, check_choice, count, warn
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
    data : table, path, DataFile or Model
        A pandas, Polars or Arrow table, a LazyFrame, a file, or a folder or glob of Parquet files. An
        earlier model stands for its data, id, time and sampling weights. Its treatment keeps
        its coding, and ``dropout()`` counts the histories that it cut short.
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
    options = id, time, treated, at_risk, absorbing, missing, gaps, sampling_weights, family, method, variance
    ready = prepare(formula, data, *options, executor)
    fitted = _estimate(ready.cohort, ready.problem, ready.response, method)
    return Model(
        ready.cohort,
        fitted,
        ready.census,
        family,
        ready.variance,
        ready.sampling,
        ready.absorbing,
        ready.remarks,
    )


class Prepared(NamedTuple):
    """A model that has passed every check that needs no fit."""

    cohort: Cohort
    problem: Problem
    response: Response
    census: Census
    variance: str
    sampling: Node | None
    absorbing: bool
    remarks: tuple[str, ...]


def prepare(
    formula: str,
    data: Any,
    id: str | None,
    time: str | None,
    treated: Any,
    at_risk: str | None,
    absorbing: bool,
    missing: str,
    gaps: str,
    sampling_weights: str | None,
    family: str,
    method: Any,
    variance: str | None,
    executor: Any,
) -> Prepared:
    """Read and check the options, the formula and the data."""
    check_choice("missing", missing, ("error", "drop", "indicator"))
    check_choice("gaps", gaps, ("error", "censor"))
    _check_method(family, method, treated, absorbing)
    expect(sampling_weights, (str, type(None)), "the name of a column for sampling_weights=")
    inherited_sampling = data.sampling if isinstance(data, Model) else None
    sampling = inherited_sampling if sampling_weights is None else column(sampling_weights)
    variance = check_variance(variance or ("robust" if sampling else "model"), sampling)
    earlier = data.fitted.sample if isinstance(data, Model) else None
    if earlier:
        data, id, time = data.cohort, id or data.cohort.id, time or data.cohort.time
    parsed, node, condition = read_formula(formula, at_risk, absorbing, id, time)
    names = [*parsed.columns, *(name for extra in (condition, sampling) if extra for name in extra.columns)]
    cohort = open_cohort(data, id, time, names, executor)
    # dropout() must see as lost whatever an earlier model of the same rows cut short.
    inherited = (
        (lambda part: ~earlier.kept(part),)
        if earlier and node.op == "dropout" and (earlier.cut_by or earlier.cut_at_gaps or earlier.exclusions)
        else ()
    )
    if gaps == "error" and not (earlier and inherited and earlier.cut_at_gaps):
        checks.refuse_gaps(cohort)
    response, context = Response(node, ()), Context()
    if family == "binomial":
        response, context = binary_response(cohort, node, treated)
    if earlier:  # the treatment is 0 and 1 in the models that follow it too
        others = {name: own for name, own in earlier.context.codings.items() if name not in node.columns}
        context = Context({**others, **context.codings})

    observed = [atom for own in (node.args if node.op == "dropout" else [node]) for atom in own.atoms]
    needed = [*observed, *parsed.atoms, *filter(None, [sampling])]
    cut_by = [
        own for own in (*needed, *filter(None, [condition])) if not set(own.columns) <= cohort.store.complete
    ]
    sample = Sample(
        context,
        condition,
        tuple(cut_by) if missing == "drop" else (),
        gaps == "censor" and cohort.gaps > 0,
        inherited,
    )
    sample = without_safe_rows(sample, node)
    census, remarks = take_census(cohort, sample, needed), list[str]()
    if missing == "indicator":
        parsed, sample, remarks = add_indicators(cohort, parsed, sample, census)
        census = take_census(cohort, sample, needed)
    refuse_missing(
        census,
        'Fill in those cells, or choose missing="drop"'
        + (' or missing="indicator".' if missing == "error" else "."),
    )
    if family == "multinomial" and census.people:
        sample = learn(cohort, sample, [arms := call("C", node)], census.by_time > 0)
        response = several_arms(node, sample.context.states[arms], treated)
    checks.check_response(cohort, sample, census, response, absorbing)
    if sampling:
        _check_sampling(cohort, sample, sampling, method)
    problem = _pose(cohort, parsed, sample, census, response, sampling, method)
    if cohort.time and not absorbing:
        absorbing = condition == parse_expression(f"lag({node.source}) == 0") and checks.never_stops(
            cohort, sample, response
        )
    for caution in (cautions := checks.labelled_numbers(cohort, parsed)):
        warn(caution)
    return Prepared(
        cohort,
        problem,
        response,
        census,
        variance,
        sampling,
        absorbing,
        (*response.coding, *left_out(cohort, census), *remarks, *cautions),
    )


def refit(model: Model, formula: Formula, method: Any = None, sample: Sample | None = None) -> Model:
    """A model of the same response with another formula, or on fewer rows."""
    cohort, response = model.cohort, model.fitted.response
    checks.check_formula(formula, None, cohort.time)
    cohort.require(formula.columns)
    known = {
        name for atom in formula.atoms for name in atom.columns
    } <= cohort.store.complete and sample is None
    sample = sample or model.fitted.sample
    census = model.census if known else take_census(cohort, sample, formula.atoms)
    refuse_missing(census, "Fill in those cells, or leave the variable out.")
    method = model.fitted.method if method is None else method
    fitted = _estimate(
        cohort, _pose(cohort, formula, sample, census, response, model.sampling, method), response, method
    )
    return replace(model, fitted=fitted, census=census, centres={}, recentred=None)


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
        if census.people < census.by_time.sum():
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


def without_safe_rows(sample: Sample, response: Node) -> Sample:
    """For dropout(), leave out rows that cannot be lost: those at the last time, or with the event."""

    def can_drop_out(part: Partition) -> Array:
        before_end = part.rows.time < len(part.times) - 1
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
            f"`{node.text}` is negative on {count(n, 'row')}, for example {example}. Give weights of 0 or "
            "more."
        )
    if not cohort.total(lambda part: sample.numbers(node, part).sum()):
        raise DataError(f"`{node.text}` is 0 on every row at risk. Check the column.")


def left_out(cohort: Cohort, census: Census) -> list[str]:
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
