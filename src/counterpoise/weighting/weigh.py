"""Inverse probability weights for treatment and for censoring."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.entry import expect, public, recorded
from counterpoise.errors import EXAMPLE, DataError, DesignError, OptionError, code, count
from counterpoise.formula.expression import Node, all_of, quote
from counterpoise.formula.sample import Sample
from counterpoise.formula.terms import Formula, parse_formula
from counterpoise.models.enrolment import joined
from counterpoise.models.fit import refit, restricted
from counterpoise.models.model import Model, fit_of, observed_fit
from counterpoise.models.model_fit import ModelFit
from counterpoise.notes import Note
from counterpoise.protocol.ledger import LOSS_AFTER, LOSS_BEFORE, TREATMENT
from counterpoise.protocol.protocol import Estimand, Source, focal_arm, need_one_decision
from counterpoise.result import Array
from counterpoise.weighting.balancing import BALANCING, balancing_factors
from counterpoise.weighting.factors import Factor, Staying, Tilted
from counterpoise.weighting.recipes import Cumulative
from counterpoise.weighting.weights import Weights, weights_from

When = Literal["before_outcome", "after_outcome"]


@recorded
@public
def weigh(
    model: Model,
    *,
    estimand: Estimand = "ATE",
    stabilize: bool | str | Model = True,
    method: Literal["ipw", "entropy", "cbps", "ipt"] = "ipw",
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
    fit = observed_fit(model)
    fitted, response = fit.fitted, fit.fitted.response
    if response.is_loss:
        raise OptionError(
            f"This is a model of `{response.node.text}`, which is a loss. Use cp.weigh_censoring."
        )
    if estimand != "ATE" or method != "ipw":
        need_one_decision(fit, f'estimand="{estimand}"' if method == "ipw" else f'method="{method}"')
        if estimand != "ATE" and not isinstance(stabilize, bool):
            raise OptionError(f"Only the ATE is stabilised. Leave stabilize= out for the {estimand}.")
    if fit.family == "gaussian" and stabilize is False:
        raise OptionError("Unstabilised weights for a dose have infinite variance. Leave stabilize= out.")
    focal = focal_arm(fit, estimand)
    factors = [Factor(fitted) if estimand == "ATE" else Tilted(fitted, estimand=estimand, focal=focal or 0)]
    if method != "ipw":
        factors = balancing_factors(fit, method, estimand, focal)
    source = Source(
        fit,
        TREATMENT,
        numerator=_numerator(fit, stabilize if estimand == "ATE" else False, _usual_numerator(fit)),
        own_numerator=not isinstance(stabilize, bool),
        method="score" if method == "ipw" else "balancing",
    )
    name = f"{BALANCING.get(method, 'Inverse probability')} weights for `{response.node.text}` ({estimand})"
    return _cumulative(source, factors, name, estimand)


def _usual_numerator(fit: ModelFit) -> str:
    if fit.one_decision:
        return "1"
    time, lag = f"C({quote(fit.cohort.time or '')})", f"lag({fit.fitted.response.node.source})"
    if fit.absorbing:
        return time
    return f"{time} + C({lag})" if fit.family == "multinomial" else f"{time} + {lag}"


@recorded
@public
def weigh_censoring(
    model: Model, *, stabilize: bool | str | Model = True, when: When | None = None
) -> Weights:
    """Turn a model of loss to follow-up into weights.

    Parameters
    ----------
    model : Model
        Its response is 1 on the row where the person is lost, or is ``dropout()`` or ``missing(y)``.
    stabilize : bool, str or Model
        The numerator. ``True`` means ``~ C(time)``, or ``~ 1`` without times.
    when : {"before_outcome", "after_outcome"}, optional
        Whether the loss comes before that row's outcome, so that the row weighs 0, or after it.
        Unstated means before. ``dropout()`` is always after, and ``missing(y)`` always before.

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
    source = loss_source(observed_fit(model), when)
    fit, remarks = source.model, []
    if source.stage == LOSS_AFTER and fit.fitted.given is None:
        fit = restricted(fit, lambda part: ~part.planned_ends)
        if left_out := source.model.n_rows - fit.n_rows:
            remarks.append(
                "Nobody can be lost after their planned end, so the model was refitted without "
                f"{count(left_out, 'such row')}."
            )
    usual = f"C({quote(fit.cohort.time)})" if fit.cohort.time else "1"
    numerator = _numerator(fit, stabilize, usual, _rows_of_numerator(fit, source.stage))
    source = source._replace(model=fit, numerator=numerator, own_numerator=not isinstance(stabilize, bool))
    return _cumulative(
        source, [Staying(fit.fitted)], f"Censoring weights for `{source.response.text}`", remarks=remarks
    )


def loss_source(fit: ModelFit, when: When | None) -> Source:
    """A model of loss, with its place in the row."""
    fit.need_binary("A censoring model")
    fitted, node = fit.fitted, fit.fitted.response.node
    implied: dict[str, When] = {"dropout": "after_outcome", "missing": "before_outcome"}
    if when not in (None, implied.get(node.op, when)):
        raise OptionError(f'With {node.op}(), the loss is always "{implied[node.op]}". Leave when= out.')
    when = when or implied.get(node.op)
    if when == "after_outcome" and len(fit.cohort.times) < 2:
        raise OptionError('With one time, nothing follows the outcome. Use when="before_outcome".')
    n, example = fit.cohort.find(
        lambda part: (part.cum(lost := fitted.happens(part)) > lost) & fitted.sample.uses(part)
    )
    if n:
        raise DesignError(
            f"{count(n, 'row')} after a person was lost{EXAMPLE}, inform the model of `{node.source}`. "
            f'Remove them, or fit it with at_risk="lag(cum({node.source})) == 0". For an outcome that is '
            "due at only one time, name that time in at_risk=.",
            example,
        )
    return Source(fit, LOSS_AFTER if when == "after_outcome" else LOSS_BEFORE, timing_stated=when is not None)


def _rows_of_numerator(fit: ModelFit, stage: int) -> Sample:
    """Where a numerator of loss applies. A covariate that decided that would not be adjusted for."""
    sample, time = fit.fitted.sample, fit.cohort.time
    conditions = sample.condition.conjuncts if sample.condition else []
    scheduled = [own for own in conditions if set(own.columns) <= {time, *fit.fitted.response.node.columns}]
    if len(scheduled) == len(conditions):
        return sample

    def could_count(part: Partition) -> Array:
        """A factor for a loss after someone's last row would multiply no weight."""
        rows = sample.uses(part) | ~part.is_last() if stage == LOSS_AFTER else np.ones(len(part), dtype=bool)
        return np.asarray(rows & (part.lag(part.cum(fit.fitted.happens(part))) == 0))

    cuts = (sample.status,) if sample.can_cut else ()
    return Sample(
        replace(sample.context, states={}),
        all_of(scheduled),
        exclusions=cuts,
        restrictions=(*sample.restrictions, could_count),
    )


def _numerator(
    fit: ModelFit, stabilize: bool | str | Model, usual: str, rows: Sample | None = None
) -> ModelFit | None:
    """The numerator, fitted to the denominator's rows at risk unless other `rows` are given."""
    expect(stabilize, (bool, str, Model), "True, False, a formula or a model for stabilize=")
    if stabilize is False:
        return None
    own, method = fit.fitted, "ml"
    rows = rows or own.sample
    if isinstance(stabilize, Model):
        given = fit_of(stabilize)
        fit, other = replace(fit, cohort=joined(fit.cohort, given.cohort)), given.fitted
        same = own.response.node == other.response.node and own.response.arms == other.response.arms
        if same and not fit.cohort.find(lambda part: rows.uses(part) != other.sample.uses(part))[0]:
            return replace(given, cohort=fit.cohort)
        if not same or other.given is not None:
            raise OptionError(
                "The numerator must model the same response on the same rows. Give its formula instead."
            )
        formula, method = other.design.formula, other.method
    else:
        formula = _numerator_formula(usual if stabilize is True else stabilize, own.response.node)
    if own.given is not None and fit.census.people < 2:
        raise DataError(
            "One person is too few to fit a numerator. Pass stabilize=False, or a model from "
            "from_coefficients."
        )
    if rows is own.sample:
        return refit(fit, formula, method)
    widened = replace(own, response=replace(own.response, only_on=own.sample))
    return refit(replace(fit, fitted=widened), formula, method, rows)


def _numerator_formula(text: str, response: Node) -> Formula:
    stated = "~" in text and not text.lstrip().startswith("~")
    formula = parse_formula(
        text if stated else f"{response.source} ~ {text.strip().removeprefix('~').strip()}"
    )
    if formula.response != response:
        raise OptionError(f"The numerator must model `{response.text}`. Write it as `~ terms`.")
    return formula


def _cumulative(
    source: Source, factors: list[Factor], name: str, estimand: str = "ATE", remarks: Sequence[str] = ()
) -> Weights:
    if source.numerator:
        factors = [*factors, Factor(source.numerator.fitted, 1)]
        remarks = [Note(f"Stabilised by {code(source.numerator.formula)}.", "numerator"), *remarks]
    return weights_from(
        source,
        Cumulative(tuple(factors), source.stage),
        name,
        estimand=estimand,
        remarks=tuple(remarks),
        unstackable="a learner's scores" if source.fitted.learners and source.by_score else None,
    )
