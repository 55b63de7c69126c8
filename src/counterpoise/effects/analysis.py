"""Open an analysis: pair weights with an outcome, and put every question of the protocol."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from counterpoise.data.cohort import Cohort
from counterpoise.engine.problem import RowValues
from counterpoise.entry import expect
from counterpoise.errors import DesignError, OptionError, warn
from counterpoise.inference.infer import Inference
from counterpoise.inference.options import Options, make_plan
from counterpoise.models.fit import on_sample
from counterpoise.models.model_fit import ModelFit
from counterpoise.notes import cautions_in
from counterpoise.protocol.kinds import after_event, pattern_of, settle_kind
from counterpoise.protocol.outcomes import Outcome, Request, counted_rows, read_outcome
from counterpoise.protocol.protocol import Protocol
from counterpoise.protocol.questions import examine
from counterpoise.result import Result
from counterpoise.weighting.scheme import Scheme, Target
from counterpoise.weighting.weights import Weights, scheme_of, with_models

Leaving = Literal["random"]


@dataclass(frozen=True, eq=False)
class Analysis:
    """Weights and an outcome that have been shown to go together, and how uncertainty is measured."""

    weights: Weights
    outcome: Outcome
    inference: Inference
    remarks: tuple[str, ...]

    @property
    def scheme(self) -> Scheme:
        return self.inference.scheme

    @property
    def protocol(self) -> Protocol:
        return self.scheme.protocol

    @property
    def cohort(self) -> Cohort:
        return self.scheme.cohort

    @property
    def target(self) -> Target:
        return Target(self.protocol.estimand, self.protocol.focal)

    def noting(self, notes: Sequence[str]) -> Analysis:
        """The analysis with further notes. Any cautions among them are given as warnings."""
        fresh = [note for note in dict.fromkeys(notes) if note not in self.remarks]
        for note in cautions_in(fresh):
            warn(note)
        return replace(self, remarks=(*self.remarks, *fresh))


@dataclass(frozen=True, eq=False, repr=False)
class Estimated(Result):
    """A result that estimates the effect of a treatment."""

    _analysis: Analysis

    @property
    def weights(self) -> Weights:
        """The weights that were used."""
        return self._analysis.weights

    @property
    def variance(self) -> str:
        """The kind of variance that was used."""
        return self._analysis.inference.plan.kind

    def _notes_with(self, *own: str) -> tuple[str, ...]:
        return (self._analysis.inference.plan.description, *self._analysis.remarks, *own)


def analysis_of(result: Estimated) -> Analysis:
    """What a result holds. Anything else is refused."""
    expect(
        result, Estimated, "a result from cp.msm, cp.effect, cp.contrast, cp.risk_curves or cp.kaplan_meier"
    )
    return result._analysis


def open_analysis(weights: Weights, request: Request, options: Options) -> Analysis:
    """Settle the outcome and its rows. Positivity is left to the caller, who knows which arms are needed."""
    scheme = scheme_of(weights)
    if scheme.objection:
        raise DesignError(scheme.objection)
    counted, pattern, kind = counted_rows(scheme.protocol, request, scheme.weighing.values), None, None
    if len(scheme.cohort.times) > 1:
        pattern = pattern_of(scheme.cohort, counted, request.node)
        kind = settle_kind(request.node, pattern, request.kind, request.last_only, request.function)
        if kind == "event" and pattern.after_event:
            weights = with_models(
                weights, scheme.cohort, partial(_ended, partial(after_event, counted, request.node))
            )
            scheme = scheme_of(weights)
            counted = counted_rows(scheme.protocol, request, scheme.weighing.values)
    elif request.kind is not None:
        raise OptionError("kind= is for an outcome that is recorded at several times. Leave it out.")
    outcome, plan = read_outcome(scheme.protocol, request, counted, pattern, kind), make_plan(scheme, options)
    analysis = Analysis(weights, outcome, Inference(scheme, plan), ())
    return analysis.noting([*examine(scheme.protocol, outcome), *plan.cautions])


def _ended(statuses: RowValues, model: ModelFit) -> ModelFit:
    """The model as it would be if people's histories ended at some rows."""
    sample = model.fitted.sample
    return on_sample(model, replace(sample, exclusions=(*sample.exclusions, statuses)))
