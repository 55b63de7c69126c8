"""Carry out a study."""

from __future__ import annotations

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import counterpoise as cp
from counterpoise.command.study import Censoring, Study, Treatment
from counterpoise.data.cohort import Cohort, open_cohort
from counterpoise.diagnostics.covariates import read_factors
from counterpoise.errors import OptionError, count
from counterpoise.formula.expression import is_comparison, parse_expression
from counterpoise.formula.terms import parse_formula
from counterpoise.models.fit import prepare
from counterpoise.result import Result

_WEIGHING = ("ipw", "entropy", "cbps", "ipt")
_DEFAULTS = (("missing", "error"), ("gaps", "error"), ("family", "binomial"))
_LEARNERS = {"boosting": "HistGradientBoostingClassifier", "forest": "RandomForestClassifier"}


def open_study(study: Study, folder: Path, executor: Any) -> Cohort:
    """Read the study's columns once, for all its models."""
    if study.time and not study.id:
        raise OptionError("`time` needs `id` too, so that each person's rows can be linked.")
    names: list[str | None] = [study.sampling_weights]
    for section in study.models:
        names += [*parse_formula(section.formula).columns, section.sampling_weights]
        names += parse_expression(section.at_risk).columns if section.at_risk else []
        if isinstance(section.stabilize, str):
            names += parse_formula(section.stabilize.rpartition("~")[2], response=False).columns
    if study.outcome:
        names += parse_formula(study.outcome.formula).columns
    for other in filter(None, (study.outcome, study.effect, study.kaplan_meier, study.from_values)):
        names += other.options("duration", "cluster", "by", "values").values()
        # A comparison's columns are read when it is used.
        names += [text for text in other.options("outcome", "event").values() if not is_comparison(text)]
    file = cp.DataFile(
        folder / Path(study.data).expanduser(), **study.options("separator", "decimal", "header_row", "sheet")
    )
    return open_cohort(file, study.id, study.time, [name for name in names if name is not None], executor)


def _fit_options(study: Study, section: Treatment | Censoring) -> dict[str, Any]:
    options = study.options("id", "time", "missing", "gaps", "sampling_weights")
    options |= section.options(without=("formula", "stabilize", "estimand", "when", "coefficients", "method"))
    if section.method in _LEARNERS:
        try:
            from sklearn import ensemble
        except ImportError:
            raise OptionError(
                f'method = "{section.method}" needs scikit-learn. Install counterpoise[ml].'
            ) from None
        # Large leaves keep the scores away from 0 and 1.
        shallow = {"max_depth": 3, "max_iter": 60} if section.method == "boosting" else {}
        options["method"] = getattr(ensemble, _LEARNERS[section.method])(min_samples_leaf=25, **shallow)
    elif section.method and section.method not in _WEIGHING:
        options["method"] = section.method
    return options


def _model(
    study: Study, section: Treatment | Censoring, cohort: Cohort, earlier: cp.Model | None = None
) -> cp.Model:
    options = _fit_options(study, section)
    if section.coefficients is None:
        return cp.fit(section.formula, earlier or cohort, **options)
    options = {key: value for key, value in options.items() if (key, value) not in _DEFAULTS}
    for key in options.keys() - inspect.signature(cp.from_coefficients).parameters.keys():
        raise OptionError(
            f"`{key}` does not apply to a model whose coefficients are given. Remove one of them."
        )
    return cp.from_coefficients(section.formula, section.coefficients, cohort, **options)


def _weigh(model: cp.Model, section: Treatment) -> cp.Weights:
    return cp.weigh(
        model, **section.options("estimand", "stabilize", *["method"] * (section.method in _WEIGHING))
    )


def check_study(study: Study, cohort: Cohort) -> list[str]:
    """Check the columns and the weight models as far as that needs no fit, and say what was found."""
    lines = list(cohort.source.notes)
    defaults = {
        name: p.default
        for name, p in inspect.signature(cp.fit).parameters.items()
        if p.kind == p.KEYWORD_ONLY
    }
    for section in study.models:
        if section.coefficients is not None:
            _model(study, section, cohort)
            continue
        ready = prepare(section.formula, cohort, **defaults | _fit_options(study, section))
        design = ready.problem.design
        lines.append(
            f"{design.formula.text}: {count(len(design.coefficients), 'coefficient')}, "
            f"{count(ready.census.by_time.sum(), 'row')} at risk."
        )
        lines += ready.remarks
        if section is study.treatment and ready.census.people < ready.census.by_time.sum():
            _refuse_one_decision_designs(study)
    for other in filter(None, (study.balance, study.calibration, study.match)):
        for given in other.options("covariates", "by", "exact").values():
            cohort.require(name for factor in read_factors(cohort, given) for name in factor.columns)
    return lines


def _refuse_one_decision_designs(study: Study) -> None:
    treatment = study.treatment
    asked = [
        f"[{name}]"
        for name in ("match", "subclassify", "trim", "effect", "kaplan_meier")
        if getattr(study, name)
    ]
    asked += [
        f'"{value}"'
        for value in (treatment.estimand, treatment.method)
        if value in ("ATT", "ATC", "ATO", "ATM", *_WEIGHING[1:])
    ]
    if asked:
        raise OptionError(
            f"{asked[0]} is for one decision, and people here make several. Remove it, or name the "
            'one decision with at_risk = "first()".'
        )


def run_study(study: Study, cohort: Cohort, text: str) -> cp.Report:
    """Fit, weigh, estimate and gather the report."""
    treatment, extras = study.treatment, list[Result]()
    model = _model(study, treatment, cohort)
    if study.search:
        extras.append(found := cp.search(model, **study.search.options()))
        model = found.model
    if study.trim:
        model = cp.trim(model, **study.trim.options())
    extras += [cp.joint_test(model, **own.options()) for own in study.joint_test]
    if study.recenter:
        model = cp.recenter(model, study.recenter)

    if study.match:
        weights = cp.match(model, **study.match.options(), **treatment.options("estimand"))
    elif study.subclassify:
        weights = cp.subclassify(model, **study.subclassify.options(), **treatment.options("estimand"))
    else:
        weights = (
            cp.from_values(model, study.from_values.values) if study.from_values else _weigh(model, treatment)
        )
    if study.compare:
        others = {}
        for name, rival in study.compare.items():
            other = _model(study, rival, cohort)
            others[name] = _weigh(cp.trim(other, **study.trim.options()) if study.trim else other, rival)
        extras.append(cp.compare({"[treatment]": weights, **others}))
    for section in study.censoring:
        weights *= cp.weigh_censoring(
            _model(study, section, cohort, model), **section.options("stabilize", "when")
        )
    if study.truncate:
        weights = cp.truncate(weights, **study.truncate.options())

    effects: list[Any] = []
    if study.outcome:
        result = cp.msm(weights=weights, **study.outcome.options())
        effects += [cp.contrast(result, **own.options()) for own in study.contrast]
        effects += [cp.risk_curves(result, **study.risk_curves.options())] if study.risk_curves else []
        effects.append(result)
    effects += [cp.effect(weights, **study.effect.options())] if study.effect else []
    effects += [cp.kaplan_meier(weights, **study.kaplan_meier.options())] if study.kaplan_meier else []
    subject = effects[0] if effects else weights

    extras += [cp.odds_ratios(model, **own.options()) for own in study.odds_ratios]
    asked: list[tuple[Any, Any]] = [
        ("common_slope_test", model),
        ("calibration", model),
        ("balance", weights),
        ("sensitivity", subject),
    ]
    extras += [
        getattr(cp, name)(of, **getattr(study, name).options()) for name, of in asked if getattr(study, name)
    ]
    return replace(cp.report(subject, *effects[1:], *extras, title=study.title), study=text)
