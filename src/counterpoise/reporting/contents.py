"""Gather everything that a report shows: what was given, and the usual companions of it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from counterpoise.diagnostics.balance import Balance, balance
from counterpoise.diagnostics.calibration import Calibration, calibration
from counterpoise.diagnostics.findings import diagnose
from counterpoise.diagnostics.overlap import overlap
from counterpoise.diagnostics.positivity import positivity
from counterpoise.effects.contrasts import Effect, contrast
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.msm import Msm
from counterpoise.effects.sensitivity import Analysis, Sensitivity, e_value, sensitivity
from counterpoise.effects.survival import risk_curves
from counterpoise.errors import CounterpoiseError, CounterpoiseWarning, OptionError
from counterpoise.explain.hypotheses import Test, common_slope_test
from counterpoise.explain.intercepts import intercepts
from counterpoise.explain.odds import odds_ratios
from counterpoise.explain.odds_result import OddsRatios
from counterpoise.formula.learn import is_time_only
from counterpoise.models.model import Model
from counterpoise.result import Result
from counterpoise.selection.compare import Comparison
from counterpoise.selection.search import Search
from counterpoise.weighting.recipes import TREATMENT
from counterpoise.weighting.weights import Weights

_MOST_PREDICTORS = 20
_REFIT_UP_TO_ROWS = 200_000
_REPEAT_UP_TO_ROWS = 5_000_000


@dataclass
class Contents:
    """Results under the names of the functions that gave them, and why any usual one is absent."""

    weights: Weights
    main: Analysis | None = None
    results: dict[str, list[Any]] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)

    def add(self, result: Result, name: str | None = None) -> None:
        """File a result, and the model behind it."""
        behind = getattr(result, "result", None)
        if behind is not None and not any(behind is known for known in self.results.get("msm", [])):
            self.add(behind)
        self.results.setdefault(name or _name_of(result), []).append(result)

    def attempt(self, name: str, compute: Callable[[], Result]) -> None:
        """Add a companion that was not asked for, or record why there is none."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CounterpoiseWarning)  # its notes say the same
                self.add(compute(), name)
        except CounterpoiseError as error:
            # A message about a cell may name a person, and a report must not.
            self.absent[name] = str(error).split(", for example")[0].rstrip(".") + "."

    def usual(self, name: str, compute: Callable[[], Result]) -> None:
        """Add a companion unless one was given."""
        if name not in self.results:
            self.attempt(name, compute)


def _name_of(result: Result) -> str:
    if isinstance(result, Effect):
        return "contrast" if result.result else "effect"
    if isinstance(result, RiskCurves):
        return "risk_curves" if result.result else "kaplan_meier"
    if isinstance(result, Test):
        return result.name
    kinds = {
        Msm: "msm", OddsRatios: "odds_ratios", Balance: "balance", Calibration: "calibration",
        Sensitivity: "sensitivity", Comparison: "compare", Search: "search",
    }  # fmt: skip
    if type(result) not in kinds:
        raise OptionError(
            f"A report does not take a {type(result).__name__} as a further result. Leave it out."
        )
    return kinds[type(result)]


def gather(subject: Analysis | Weights, extras: Sequence[Result]) -> Contents:
    """Run the diagnostics and companions of a result."""
    weights = subject if isinstance(subject, Weights) else subject.weights
    contents = Contents(weights, None if isinstance(subject, Weights) else subject)
    for result in [*([] if contents.main is None else [subject]), *extras]:
        if not any(result is known for own in contents.results.values() for known in own):
            contents.add(result)
    results, model = contents.results, weights.model
    models = [own for source in weights.sources for own in (source.model, source.numerator) if own]
    formulas = [
        *(own.fitted.design.formula for own in models),
        *(own.formula for own in results.get("msm", [])),
    ]
    if any(weights.cohort.id in formula.columns for formula in formulas):
        raise OptionError(
            f"A report names nobody, so its models cannot hold `{weights.cohort.id}`. Leave it out."
        )
    outcome = next(iter(results.get("msm", [])), None)
    event = outcome.formula.response if outcome and outcome.is_survival else None
    contents.add(diagnose(weights, event=event.text if event and event.op == "column" else None), "diagnose")
    contents.add(model, "fit")
    contents.add(weights, "weigh")
    _explain(contents, model)
    contents.usual("balance", partial(balance, weights))
    contents.usual("calibration", partial(calibration, model))
    if model.fitted.response.arms:
        contents.usual("overlap", partial(overlap, model))
        contents.usual("positivity", partial(positivity, model))
    for source in weights.sources:
        if source.stage != TREATMENT and source.model is not model:
            contents.add(source.model, "censoring_fit")
            contents.attempt("censoring_balance", partial(balance, weights, model=source.model))
    if contents.main is not None:
        _effects(contents, contents.main, outcome)
    return contents


def _explain(contents: Contents, model: Model) -> None:
    if model.fitted.learners:
        return
    formula, time = model.fitted.design.formula, model.cohort.time
    if model.family == "binomial":
        contents.usual("intercepts", partial(intercepts, model))
        if "odds_ratios" not in contents.results:
            shown = [
                v
                for v in model.variables
                if v.node in formula.atoms and (not v.levels or len(v.levels.names) <= 12)
            ]
            for variable in shown[:_MOST_PREDICTORS]:
                contents.attempt("odds_ratios", partial(odds_ratios, model, variable.node.text))
    if not model.one_decision and model.fitted.solution and model.fitted.method == "ml":
        varies = any(len({is_time_only(factor, time) for factor in term}) == 2 for term in formula.terms)
        quick = None if model.sampling or model.n_rows <= _REFIT_UP_TO_ROWS else "wald" if varies else "score"
        contents.usual("common_slope_test", partial(common_slope_test, model, method=quick))


def _effects(contents: Contents, main: Analysis, outcome: Msm | None) -> None:
    weights, results = contents.weights, contents.results
    if outcome and weights.treatment and weights.model.family == "binomial":
        strategies = (
            weights.model.fitted.response.arms[::-1] if weights.model.one_decision else ("always", "never")
        )
        if outcome.is_survival:
            contents.usual("risk_curves", partial(risk_curves, outcome, strategies))
        else:
            contents.usual("contrast", partial(contrast, outcome, *strategies))
    if (
        main.inference.kind != "bootstrap"
        and not weights.matched
        and weights.cohort.n_rows <= _REPEAT_UP_TO_ROWS
    ):
        contents.usual("sensitivity", partial(sensitivity, main))
    for name in ("effect", "contrast", "risk_curves", "kaplan_meier"):
        if name in results:
            contents.usual("e_value", partial(e_value, results[name][0]))
