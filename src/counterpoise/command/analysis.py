"""Carry out a study."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import counterpoise as cp
from counterpoise.command.schema import DEFAULTS, LEARNERS, SHARED, Study
from counterpoise.data.cohort import Cohort
from counterpoise.errors import OptionError, count
from counterpoise.models.model import fit_of
from counterpoise.reporting.contents import worst_balance
from counterpoise.result import Result
from counterpoise.weighting.balancing import BALANCING

_WEIGHING = ("ipw", *BALANCING)


def _learner(name: str, kind: str = "Classifier") -> Any:
    try:
        from sklearn import ensemble
    except ImportError:
        raise OptionError(f'method = "{name}" needs scikit-learn. Install counterpoise[ml].') from None
    # Large leaves keep the scores away from 0 and 1.
    shallow = {"max_depth": 3, "max_iter": 60} if name == "boosting" else {}
    return getattr(ensemble, LEARNERS[name] + kind)(min_samples_leaf=25, **shallow)


def _model(study: Study, section: Any, data: Cohort | cp.Model) -> cp.Model:
    options = study.options(*SHARED, *DEFAULTS) | section.keywords_of(cp.fit)
    if isinstance(data, Cohort):
        options["time"] = data.time
    if section.method in _WEIGHING:
        del options["method"]
    elif section.method in LEARNERS:
        options["method"] = _learner(section.method)
    if section.coefficients is None:
        return cp.fit(data=data, **options)
    defaults, taken = inspect.signature(cp.fit).parameters, inspect.signature(cp.from_coefficients).parameters
    options = {key: value for key, value in options.items() if value != defaults[key].default}
    if unused := sorted(options.keys() - taken.keys()):
        raise OptionError(
            f"`{unused[0]}` does not apply to a model whose coefficients are given. Remove one of them."
        )
    cohort = data if isinstance(data, Cohort) else fit_of(data).cohort
    return cp.from_coefficients(coefficients=section.coefficients, data=cohort, **options)


def _weigh(model: cp.Model, section: Any) -> cp.Weights:
    options = section.options("estimand", "stabilize")
    return cp.weigh(model, method=section.method if section.method in _WEIGHING else "ipw", **options)


def _weigh_loss(model: cp.Model, section: Any) -> cp.Weights:
    if section.values is None:
        return cp.weigh_censoring(model, **section.keywords_of(cp.weigh_censoring))
    return cp.from_values(model, **section.keywords_of(cp.from_values))


def _design(study: Study, model: cp.Model) -> cp.Weights:
    estimand = study.treatment.options("estimand")
    if study.match:
        return cp.match(model, **study.match.options(), **estimand)
    if study.subclassify:
        return cp.subclassify(model, **study.subclassify.options(), **estimand)
    return (
        cp.from_values(model, study.from_values.values)
        if study.from_values
        else _weigh(model, study.treatment)
    )


def _rule(name: str, keys: dict[str, Any]) -> cp.Rule:
    """A strategy that the study file gives as a table."""
    kinds = [kind for kind in ("start_when", "treat_when", "shift_odds") if kind in keys]
    if len(kinds) != 1:
        raise OptionError(
            f"The strategy `{name}` needs exactly one of start_when, treat_when and shift_odds."
        )
    function, others = getattr(cp, kinds[0]), {key: own for key, own in keys.items() if key != kinds[0]}
    if unused := sorted(others.keys() - inspect.signature(function).parameters.keys()):
        raise OptionError(f"In the strategy `{name}`, `{unused[0]}` does not go with {kinds[0]}. Remove it.")
    return cast(cp.Rule, function(keys[kinds[0]], **others))


def _copied(study: Study, weights: cp.Weights) -> cp.Weights:
    if study.clone and study.trials:
        raise OptionError("[clone] and [trials] are two designs. Keep one.")
    if study.clone is None:
        return cp.trials(weights, **study.trials.options()) if study.trials else weights
    given = study.clone.options().get("strategies", {"always": "always", "never": "never"})
    return cp.clone(
        weights, {name: _rule(name, own) if isinstance(own, dict) else own for name, own in given.items()}
    )


def _analyse(study: Study, cohort: Cohort) -> tuple[cp.Model, cp.Weights, list[Any], list[Result]]:
    """Fit, weigh and estimate. Return the treatment model, the weights, the effects and any other results."""
    extras = list[Result]()
    model = _model(study, study.treatment, cohort)
    if study.search:
        extras.append(found := cp.search(model, **study.search.options()))
        model = found.model
    if study.trim:
        model = cp.trim(model, **study.trim.options())
    extras += [
        cp.joint_test(model, **own.keywords_of(cp.joint_test))
        for own in study.joint_test
        if own.of != "outcome"
    ]
    if study.recenter:
        model = cp.recenter(model, study.recenter)

    weights = _design(study, model)
    if study.compare:
        others = {}
        for name, rival in study.compare.items():
            other = _model(study, rival, cohort)
            others[name] = _weigh(cp.trim(other, **study.trim.options()) if study.trim else other, rival)
        extras.append(cp.compare({"[treatment]": weights, **others}))
    for section in study.also:
        weights *= _weigh(_model(study, section, model), section)
    for section in study.censoring:
        weights *= _weigh_loss(_model(study, section, model), section)
    weights = _copied(study, weights)
    if study.truncate:
        weights = cp.truncate(weights, **study.truncate.options())

    effects: list[Any] = []
    if study.outcome:
        result = cp.msm(weights=weights, **study.outcome.options())
        effects += [cp.contrast(result, **own.options()) for own in study.contrast]
        effects += [cp.risk_curves(result, **study.risk_curves.options())] if study.risk_curves else []
        effects.append(result)
    elif any(own.of == "outcome" for own in study.joint_test):
        raise OptionError('A [[joint_test]] with of = "outcome" needs an [outcome]. Add one.')
    if study.effect:
        learner = {"learner": _learner(study.effect.learner, "Regressor")} if study.effect.learner else {}
        effects.append(cp.effect(weights, **study.effect.options() | learner))
    effects += [cp.kaplan_meier(weights, **study.kaplan_meier.options())] if study.kaplan_meier else []
    return model, weights, effects, extras


def run_study(study: Study, cohorts: Sequence[Cohort], text: str) -> cp.Report:
    """Analyse the cohort or each imputation of it, and gather the report."""
    models, weights, each, others = zip(*(_analyse(study, own) for own in cohorts), strict=True)
    effects: list[Any] = [cp.pool(own) if len(own) > 1 else own[0] for own in zip(*each, strict=True)]
    model, extras, subject = models[0], others[0], effects[0] if effects else weights[0]
    extras += [
        cp.joint_test(result, **own.keywords_of(cp.joint_test))
        for result in effects
        if isinstance(result, cp.Msm)
        for own in study.joint_test
        if own.of == "outcome"
    ]
    extras += [cp.odds_ratios(model, **own.options()) for own in study.odds_ratios]
    if study.balance or (len(cohorts) > 1 and not effects):
        extras.append(worst_balance(weights, **study.balance.options() if study.balance else {}))
    asked = {"common_slope_test": model, "calibration": model, "sensitivity": subject}
    extras += [
        getattr(cp, name)(of, **getattr(study, name).options())
        for name, of in asked.items()
        if getattr(study, name)
    ]
    return replace(
        cp.report(subject, *effects[1:], *extras, **study.options("title", "min_people")), _study=text
    )


def describe_design(report: cp.Report) -> list[str]:
    """What a check found, in words that give nothing away about the effect."""
    lines = []
    for source in report._contents.scheme.protocol.sources:
        size = count(len(source.fitted.design.coefficients), "coefficient")
        lines += [
            f"{source.model.formula}: {size}, {count(source.model.n_rows, 'row')} at risk.",
            *source.model.remarks,
        ]
    return list(dict.fromkeys(lines))
