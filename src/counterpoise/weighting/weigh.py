"""Inverse probability weights for treatment and for censoring."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.entry import expect, public
from counterpoise.errors import DataError, DesignError, OptionError, check_choice, code, count
from counterpoise.formula.expression import quote
from counterpoise.formula.terms import parse_formula
from counterpoise.models.fit import refit
from counterpoise.models.model import Model
from counterpoise.result import Array
from counterpoise.weighting.balancing import BALANCING, balancing_factors
from counterpoise.weighting.factors import Factor, Staying, Tilted
from counterpoise.weighting.recipes import (
    LOSS_AFTER,
    LOSS_BEFORE,
    TREATMENT,
    Cumulative,
    Recipe,
    Weighing,
)
from counterpoise.weighting.weights import Source, Weights

ESTIMANDS = ("ATE", "ATT", "ATC", "ATO", "ATM")


@public
def weigh(
    model: Model, *, estimand: str = "ATE", stabilize: bool | str | Model = True, method: str = "ipw"
) -> Weights:
    """Turn a treatment model into weights.

    Parameters
    ----------
    model : Model
    estimand : {"ATE", "ATT", "ATC", "ATO", "ATM"}
        The target: everyone, the treated, the controls, the overlap population, or the matchable.
        Repeated decisions have only the ATE.
    stabilize : bool, str or Model
        The numerator, which only the ATE has. ``True`` means ``~ 1`` for one decision,
        ``~ C(time) + lag(treatment)`` for repeated ones, and ``~ C(time)`` for absorbing treatment.
    method : {"ipw", "entropy", "cbps", "ipt"}
        The last three balance the model's terms exactly, for one decision.

    Returns
    -------
    Weights

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ C(t) * l + lag(a)", cp.simulate(2000, seed=1), id="id", time="t")
    >>> round(float(cp.weigh(model).values.mean()), 1)
    1.0
    """
    need_response(model)
    check_choice("estimand", estimand, ESTIMANDS)
    check_choice("method", method, ("ipw", *BALANCING))
    if model.fitted.response.node.op == "dropout":
        raise OptionError("This is a model of dropout. Use cp.weigh_censoring.")
    if estimand != "ATE" or method != "ipw":
        need_one_decision(model, f'estimand="{estimand}"' if method == "ipw" else f'method="{method}"')
        if estimand != "ATE" and not isinstance(stabilize, bool):
            raise OptionError(f"Only the ATE is stabilised. Leave stabilize= out for the {estimand}.")
    if model.family == "gaussian" and stabilize is False:
        raise OptionError("Unstabilised weights for a dose have infinite variance. Leave stabilize= out.")
    fitted, focal = model.fitted, focal_arm(model, estimand)
    factors: list[Factor] = [
        Factor(fitted) if estimand == "ATE" else Tilted(fitted, estimand=estimand, focal=focal or 0)
    ]
    if method != "ipw":
        factors = balancing_factors(model, method, estimand, focal)
    history = "" if model.absorbing else f" + {'C(lag({}))' if model.family == 'multinomial' else 'lag({})'}"
    default = (
        "1"
        if model.one_decision
        else f"C({quote(model.cohort.time or '')})" + history.format(fitted.response.node.source)
    )
    numerator = _numerator(model, estimand == "ATE" and stabilize, default)
    name = (
        f"{BALANCING.get(method, 'Inverse probability')} weights for `{fitted.response.node.text}` "
        f"({estimand})"
    )
    source = Source(model, TREATMENT, numerator, not isinstance(stabilize, bool), by_score=method == "ipw")
    return replace(_cumulative(source, factors, name), estimand=estimand)


@public
def weigh_censoring(
    model: Model, *, stabilize: bool | str | Model = True, when: str | None = None
) -> Weights:
    """Turn a model of loss to follow-up into weights.

    Parameters
    ----------
    model : Model
        Its response is 1 on the row where the person is lost, or is ``dropout()``.
    stabilize : bool, str or Model
        The numerator. ``True`` means ``~ C(time)``, or ``~ 1`` without times.
    when : {"before_outcome", "after_outcome"}, optional
        Whether the loss comes before that row's outcome, so that the row weighs 0, or after it.
        Unstated means before; ``dropout()`` is always after.

    Returns
    -------
    Weights
        Multiply them by the treatment weights.

    Examples
    --------
    >>> import counterpoise as cp
    >>> visits = cp.simulate(2000, censoring=True, seed=1)
    >>> loss = cp.fit("lost ~ C(t) + l + a", visits, id="id", time="t")
    >>> bool((cp.weigh_censoring(loss).values[visits["lost"] == 1] == 0).all())
    True
    """
    need_response(model)
    model.need_binary("weigh_censoring")
    if when is not None:
        check_choice("when", when, ("before_outcome", "after_outcome"))
    node, time, remarks = model.fitted.response.node, model.cohort.time, []
    if node.op == "dropout" and when == "before_outcome":
        raise OptionError(
            "dropout() marks the last row seen, so the loss comes after its outcome. Leave when= out."
        )
    after = node.op == "dropout" or when == "after_outcome"
    if after and len(model.cohort.times) < 2:
        raise OptionError('With one time, nothing follows the outcome. Use when="before_outcome".')
    if after and model.census.by_time[-1] and model.fitted.given is None:
        remarks.append(
            "Nobody can be lost after the last time, so the model was refitted without its "
            f"{count(model.census.by_time[-1], 'row')}."
        )
        sample = model.fitted.sample.within(lambda part: part.rows.time < len(part.times) - 1)
        model = refit(model, model.fitted.design.formula, sample=sample)
    _refuse_rows_after_loss(model)
    numerator = _numerator(model, stabilize, f"C({quote(time)})" if time else "1")
    source = Source(
        model,
        LOSS_AFTER if after else LOSS_BEFORE,
        numerator,
        not isinstance(stabilize, bool),
        after or when is not None,
        True,
    )
    weights = _cumulative(source, [Staying(model.fitted)], f"Censoring weights for `{node.text}`")
    return replace(weights, remarks=(*weights.remarks, *remarks))


def _refuse_rows_after_loss(model: Model) -> None:
    fitted = model.fitted

    def after_loss(part: Partition) -> Array:
        lost = part.spread(fitted.sample.rows(part), fitted.observed(part))
        return np.asarray((part.cum(lost) > lost) & fitted.sample.uses(part))

    n, example = model.cohort.find(after_loss)
    if n:
        name = fitted.response.node.source
        raise DesignError(
            f"{count(n, 'row')} after a person was lost, for example {example}, inform the model of "
            f"`{name}`. "
            f'Remove them, or fit it with at_risk="lag(cum({name})) == 0".'
        )


def _numerator(model: Model, stabilize: bool | str | Model, default: str) -> Model | None:
    if isinstance(stabilize, Model):
        own, other = model.fitted, stabilize.fitted
        cohort = model.cohort.joined(stabilize.cohort)
        same = own.response.node == other.response.node and own.response.arms == other.response.arms
        if same and other.given is None and (stabilize.census.by_time != model.census.by_time).any():
            # The numerator uses the denominator's rows at risk.
            return refit(replace(model, cohort=cohort), other.design.formula, other.method)
        if not same or cohort.total(
            lambda part: int((own.sample.uses(part) != other.sample.uses(part)).sum())
        ):
            raise OptionError(
                "The numerator must model the same response on the same rows. Give its formula instead."
            )
        return replace(stabilize, cohort=cohort)
    expect(stabilize, (bool, str), "True, False, a formula or a model for stabilize=")
    if stabilize is False:
        return None
    text, response = default if stabilize is True else str(stabilize), model.fitted.response.node
    stated = "~" in text and not text.lstrip().startswith("~")
    formula = parse_formula(
        text if stated else f"{response.source} ~ {text.strip().removeprefix('~').strip()}"
    )
    if formula.response != response:
        raise OptionError(f"The numerator must model `{response.text}`. Write it as `~ terms`.")
    if model.fitted.given is not None and model.census.people < 2:
        raise DataError(
            "One person is too few to fit a numerator. Pass stabilize=False, or a model from "
            "from_coefficients."
        )
    return refit(model, formula, "ml")


def _cumulative(source: Source, factors: list[Factor], name: str) -> Weights:
    numerator = source.numerator
    recipe = Cumulative((*factors, *([Factor(numerator.fitted, 1)] if numerator else [])), source.stage)
    learned = source.model.fitted.learners and source.by_score
    weights = from_recipe(source, recipe, name, "a learner's scores" if learned else None)
    return replace(weights, remarks=(f"Stabilised by {code(numerator.formula)}.",) if numerator else ())


def from_recipe(source: Source, recipe: Recipe, name: str, unstackable: str | None) -> Weights:
    """Weights from one model."""
    model = source.model
    weighing = Weighing(recipe, model.fitted.sample, model.sampling)
    return Weights(
        (source.numerator or model).cohort, weighing, (source,), name, unstackable=unstackable
    ).checked()


def need_response(model: Model) -> None:
    """Refuse anything but a model whose data holds its response."""
    expect(model, Model, "a model from cp.fit")
    model.cohort.require(model.fitted.response.node.columns)


def need_one_decision(model: Model, what: str) -> None:
    """Refuse what is defined only for one decision between arms."""
    if not model.one_decision:
        raise OptionError(
            f'{what} is for one decision per person. For a treatment chosen once, fit with at_risk="first()".'
        )
    if model.family == "gaussian":
        raise OptionError(f"{what} needs arms, and a dose has none. Use cp.weigh with its defaults.")


def focal_arm(model: Model, estimand: str) -> int | None:
    """The arm that is the target population, if one is."""
    if estimand == "ATC":
        model.need_binary('estimand="ATC"')
        return 0
    if estimand == "ATT" and model.fitted.response.focal is None:
        raise OptionError("The ATT needs to know which arm is the treated one. Pass treated= to cp.fit.")
    return model.fitted.response.focal if estimand == "ATT" else None
