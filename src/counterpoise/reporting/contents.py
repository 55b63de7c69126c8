"""Gather everything that a report shows: what was given, and the usual companions of it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import polars as pl

from counterpoise.diagnostics.balance import Balance, balance, measure_in
from counterpoise.diagnostics.calibration import Calibration, calibration
from counterpoise.diagnostics.finding import Finding
from counterpoise.diagnostics.findings import Findings, diagnose
from counterpoise.diagnostics.followers import FollowerBalance
from counterpoise.diagnostics.overlap import overlap
from counterpoise.diagnostics.positivity import positivity
from counterpoise.effects.analysis import Estimated, analysis_of
from counterpoise.effects.contrasts import contrast
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.e_value import e_value
from counterpoise.effects.flow import flow
from counterpoise.effects.means import Effect
from counterpoise.effects.msm import Msm
from counterpoise.effects.risk_curves import risk_curves
from counterpoise.effects.sensitivity import Sensitivity, sensitivity, treatment_atoms
from counterpoise.effects.verdict import verdict
from counterpoise.errors import CounterpoiseError, CounterpoiseWarning, OptionError, code, listing
from counterpoise.explain.hypotheses import Test, TestMethod, common_slope_test
from counterpoise.explain.intercepts import intercepts
from counterpoise.explain.odds import odds_ratios
from counterpoise.explain.odds_result import OddsRatios
from counterpoise.formula.expression import BASES, Node
from counterpoise.formula.learn import is_time_only
from counterpoise.models.model import Model, fit_of
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.reporting.protocol_table import protocol_table
from counterpoise.result import Result
from counterpoise.selection.compare import Comparison
from counterpoise.selection.search import Search
from counterpoise.weighting.scheme import Scheme
from counterpoise.weighting.weights import Weights, scheme_of

_MOST_PREDICTORS = 20
_MOST_LEVELS = 12
_REFIT_UP_TO_ROWS = 200_000
_REPEAT_UP_TO_ROWS = 5_000_000


@dataclass
class Contents:
    """Results under the names of the functions that gave them, and why any usual one is absent."""

    weights: Weights
    main: Estimated | None = None
    results: dict[str, list[Any]] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    answer: Estimated | None = None  # what the report opens with
    left_out: dict[str, str] = field(default_factory=dict)  # by name, what a usual result does not cover
    withheld: dict[Result, str] = field(default_factory=dict)  # a note for each result that lost values

    @property
    def scheme(self) -> Scheme:
        return scheme_of(self.weights)

    def add(self, result: Result, name: str | None = None) -> None:
        """File a result, and the model behind it."""
        behind = result._model if isinstance(result, Effect | RiskCurves) else None
        if behind is not None and not any(_is_same(behind, known) for known in self.results.get("msm", [])):
            self.add(behind)
        if isinstance(result, Msm) and isinstance(result._found, CounterpoiseError):
            self.absent["msm"] = result._found.anonymous
            return
        self.results.setdefault(name or _name_of(result), []).append(result)

    def attempt(self, name: str, compute: Callable[[], Result]) -> None:
        """Add a companion that was not asked for, or record why there is none."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CounterpoiseWarning)  # its notes say the same
                self.add(compute(), name)
        except CounterpoiseError as error:
            self.absent[name] = error.anonymous

    def usual(self, name: str, compute: Callable[[], Result]) -> None:
        """Add a companion unless one was given."""
        if name not in self.results:
            self.attempt(name, compute)


def _is_same(first: Result, second: Result) -> bool:
    """Whether two results are one, or pool the same ones."""
    imputations = getattr(first, "_imputations", ())
    return first is second or bool(imputations and imputations == getattr(second, "_imputations", ()))


def _name_of(result: Result) -> str:
    if isinstance(result, Effect):
        return "contrast" if result._model else "effect"
    if isinstance(result, RiskCurves):
        return "risk_curves" if result._model else "kaplan_meier"
    if isinstance(result, Test):
        return result._name
    kinds = {
        Msm: "msm", OddsRatios: "odds_ratios", Balance: "balance", FollowerBalance: "balance",
        Calibration: "calibration",
        Sensitivity: "sensitivity", Comparison: "compare", Search: "search",
    }  # fmt: skip
    if type(result) not in kinds:
        raise OptionError(
            f"A report does not take a {type(result).__name__} as a further result. Leave it out."
        )
    return kinds[type(result)]


def gather(subject: Estimated | Weights, extras: Sequence[Result]) -> Contents:
    """Run the diagnostics and companions of a result."""
    weights = subject if isinstance(subject, Weights) else subject.weights
    contents = Contents(weights, None if isinstance(subject, Weights) else subject)
    for result in [*([] if contents.main is None else [subject]), *extras]:
        if not any(_is_same(result, known) for own in contents.results.values() for known in own):
            contents.add(result)
    protocol, model = contents.scheme.protocol, weights.model
    outcomes = [
        analysis_of(own).outcome
        for found in contents.results.values()
        for own in found
        if isinstance(own, Estimated)
    ]
    if any(
        protocol.cohort.id in node.columns
        for node in (*protocol.predictors, *(a for own in outcomes for a in own.formula.atoms))
    ):
        raise OptionError(
            f"A report names nobody, so its models cannot hold `{protocol.cohort.id}`. Leave it out."
        )
    contents.add(flow(cast(Any, subject)), "flow")
    if contents.scheme.copies:
        contents.add(protocol_table(contents.scheme, contents.main), "protocol")
    contents.add(model, "fit")
    contents.add(weights, "weigh")
    _explain(contents, model)
    imputed = [own.weights for own in contents.main._imputations] if contents.main else []
    contents.usual("balance", partial(worst_balance, imputed or [weights]))
    contents.usual("calibration", partial(calibration, model))
    if protocol.response.arms:
        contents.usual("overlap", partial(overlap, model))
        contents.usual("positivity", partial(positivity, model))
    for source in (source for source in protocol.sources if source is not protocol.main):
        prefix = "other" if source.stage == TREATMENT else "censoring"
        contents.add(Model(source.model), f"{prefix}_fit")
        contents.attempt(f"{prefix}_balance", partial(balance, weights, model=Model(source.model)))
    if contents.main is not None:
        _effects(contents, contents.main)
        contents.answer = _answer(contents, contents.main)
    contents.results = {"diagnose": [_all_findings(contents)], **contents.results}
    return contents


def worst_balance(imputed: Sequence[Weights], **options: Any) -> Result:
    """The balance of whichever imputation has the largest imbalance."""

    def largest(found: Result) -> float:
        table = found.summary()
        return float(table[measure_in(table)].abs().fill_null(0).to_numpy().max())

    worst = max((balance(own, **options) for own in imputed), key=largest)
    if len(imputed) == 1:
        return worst
    note = f"This is the worst balance of {len(imputed)} imputations. The other diagnostics show the first."
    return replace(worst, _remarks=[*worst.notes, note])


def _answer(contents: Contents, main: Estimated) -> Estimated:
    """The main result; or its standardised contrast, if it is a model whose coefficients are not marginal."""
    if not isinstance(main, Msm) or (coefficient_caveat(main) is None and "msm" not in contents.absent):
        return main
    standardised = (*contents.results.get("contrast", []), *contents.results.get("risk_curves", []))
    return next((own for own in standardised if _is_same(own._model, main)), main)


def coefficient_caveat(result: Msm) -> str | None:
    """What the treatment's coefficients are, unless they are marginal effects in the target population."""
    formula, time = analysis_of(result).outcome.formula, analysis_of(result).cohort.time
    treatment = treatment_atoms(result)
    terms = [{atom for factor in term for atom in factor.atoms} for term in formula.terms]
    causal = [atoms for atoms in terms if atoms & treatment]

    def names(atoms: set[Node]) -> str:
        return listing(sorted(code(atom.text) for atom in atoms))

    if not causal:
        return "The model has no term for the treatment, so none of these is its effect."
    if modifiers := set().union(*causal) - treatment:
        return (
            f"The model lets the effect vary with {names(modifiers)}. So a coefficient of the treatment "
            "alone is its effect only where the rest of each product is 0 or at its reference level, and a "
            "product's coefficient is a change in that effect. None is the average effect."
        )
    if len(causal) > 1 or any(
        own.op in BASES and treatment.intersection(own.atoms) for own in formula.factors
    ):
        return "Each coefficient holds the treatment's other terms fixed, so none is the whole effect."
    if () not in formula.terms:
        return "The model has no intercept, so a coefficient need not be a comparison of treatments."
    covariates = {atom for atom in formula.atoms if not is_time_only(atom, time)} - treatment
    if (
        covariates
        and result._link != "identity"
        and not (result._link == "log" and not analysis_of(result).outcome.is_hazard)
    ):
        return (
            f"These ratios compare people who are alike in {names(covariates)}. They are conditional, and "
            "differ from the ratios for the whole population."
        )
    return None


def _all_findings(contents: Contents) -> Findings:
    """What the checks find in any estimate, and every caution that any result has."""
    results = [own for found in contents.results.values() for own in found]
    tables = [own.findings.table for own in results if isinstance(own, Estimated)]
    found = pl.concat(tables or [diagnose(contents.weights).table])
    return verdict(
        (Finding(*row) for row in found.iter_rows()), (note for own in results for note in own.notes)
    )


def _explain(contents: Contents, model: Model) -> None:
    fit = fit_of(model)
    if fit.fitted.learners:
        return
    formula, time = fit.fitted.design.formula, fit.cohort.time
    if fit.family == "binomial":
        contents.usual("intercepts", partial(intercepts, model))
        if "odds_ratios" not in contents.results:
            predictors = [v for v in fit.variables if v.node in formula.atoms]
            simple = [v.node for v in predictors if not v.levels or len(v.levels.names) <= _MOST_LEVELS]
            for node in (shown := simple[:_MOST_PREDICTORS]):
                contents.attempt("odds_ratios", partial(odds_ratios, model, node.text))
            if rest := [code(v.node.text) for v in predictors if v.node not in shown]:
                contents.left_out["odds_ratios"] = (
                    f"Odds ratios are given for up to {_MOST_PREDICTORS} predictors with up to "
                    f"{_MOST_LEVELS} levels each. That leaves out {', '.join(rest)}."
                )
    if not fit.one_decision and fit.fitted.solution and fit.fitted.method == "ml":
        varies = any(len({is_time_only(factor, time) for factor in term}) == 2 for term in formula.terms)
        quick: TestMethod | None = (
            None if fit.sampling or fit.n_rows <= _REFIT_UP_TO_ROWS else "wald" if varies else "score"
        )
        contents.usual("common_slope_test", partial(common_slope_test, model, method=quick))


def _effects(contents: Contents, main: Estimated) -> None:
    scheme, results = contents.scheme, contents.results
    protocol, model = scheme.protocol, next(iter(results.get("msm", [])), None)
    if model and protocol.decisions and (scheme.copies or len(protocol.response.arms) == 2):
        strategies: Any = (
            protocol.response.arms[::-1] if protocol.one_decision and not scheme.copies else None
        )
        if analysis_of(model).outcome.is_hazard:
            contents.usual("risk_curves", partial(risk_curves, model, strategies))
        else:
            contents.usual("contrast", partial(contrast, model, *(strategies or ())))
    if main.variance != "bootstrap" and not scheme.matched and scheme.cohort.n_rows <= _REPEAT_UP_TO_ROWS:
        contents.usual("sensitivity", partial(sensitivity, cast(Any, main)))
    for name in ("effect", "contrast", "risk_curves", "kaplan_meier"):
        for own in results.get(name, []):
            if own._panels.groups is not None:
                contents.add(own.subgroup_test)
        if name in results:
            contents.usual("e_value", partial(e_value, results[name][0]))
