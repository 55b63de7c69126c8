"""Open an analysis: pair weights with an outcome, and put every question of the protocol."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, Self

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.diagnostics.finding import Finding
from counterpoise.diagnostics.findings import Findings
from counterpoise.effects.trust import doubt_heavy_weights
from counterpoise.effects.verdict import (
    Judged,
    describe_pooling,
    diagnose_for,
    verdict,
    verdict_on_imputations,
)
from counterpoise.engine.problem import RowValues
from counterpoise.entry import expect
from counterpoise.errors import DesignError, OptionError, warn
from counterpoise.formula.expression import call, column
from counterpoise.formula.learn import Categories
from counterpoise.formula.sample import Sample
from counterpoise.inference.estimates import Estimates
from counterpoise.inference.infer import Inference
from counterpoise.inference.options import Interval, Options, make_plan
from counterpoise.models.fit import on_sample
from counterpoise.models.model_fit import ModelFit
from counterpoise.notes import Note, cautions_in
from counterpoise.protocol.copies import Clones, Trials
from counterpoise.protocol.copy_questions import examine_copies
from counterpoise.protocol.exits import doubt_assumed_ends, doubt_late_entry
from counterpoise.protocol.kinds import after_event, pattern_of, settle_kind
from counterpoise.protocol.outcomes import Outcome, Request, counted_rows, read_outcome
from counterpoise.protocol.positivity import check_positivity
from counterpoise.protocol.protocol import Protocol
from counterpoise.protocol.questions import examine
from counterpoise.result import Array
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
        protocol = self.protocol
        first = protocol.first_time if protocol.late_entrants else None
        if copies := self.scheme.copies:
            return Target(
                self.scheme.estimand, copies.focal, first if isinstance(copies.copier, Clones) else None
            )
        return Target(protocol.estimand, protocol.focal, first)

    def with_interval(self, interval: Interval | None) -> Analysis:
        """The analysis with another kind of interval, if one is named."""
        plan = self.inference.plan
        if interval is None or plan.options.interval == interval:
            return self
        return replace(
            self,
            inference=Inference(
                self.scheme, make_plan(self.scheme, plan.options._replace(interval=interval))
            ),
        )

    def as_proportions(self, found: Estimates, groups: RowValues) -> Estimates:
        """Mark risks and means of a 0/1 outcome. `groups` gives the rows behind each, or each run of them."""
        outcome, weighing = self.outcome, self.scheme.weighing

        def sums(part: Partition) -> tuple[Array, int]:
            w, y = weighing.values(part), outcome.values(part)
            totals = [(own.sum(), own @ own) for own in (w[rows] for rows in groups(part))]
            return np.transpose(totals), int(np.count_nonzero((y != 0) & (y != 1)))

        if found.small_sample is None:
            return found
        (totals, squares), not_binary = self.cohort.total(sums)
        if not_binary or (np.abs(found.values - 0.5) > 0.5 + 1e-9).any():
            return found
        return found._replace(
            trials=np.repeat(totals**2 / np.maximum(squares, 1e-300), len(found.values) // len(totals))
        )

    def check_positivity(self) -> None:
        """Refuse an analysis that needs an arm where the data never show it."""
        check_positivity(self.protocol, self.scheme.needs)

    @property
    def weights_findings(self) -> list[Finding]:
        """What the diagnosis of the weights finds. Estimates from one model share it."""
        return self.inference.original.remember(Finding, partial(diagnose_for, self.weights, self.outcome))

    def noting(self, notes: Sequence[str]) -> Analysis:
        """The analysis with further notes. Any cautions among them are given as warnings."""
        fresh = [note for note in dict.fromkeys(notes) if note not in self.remarks]
        for note in cautions_in(fresh):
            warn(note)
        return replace(self, remarks=(*self.remarks, *fresh))


@dataclass(frozen=True, eq=False, repr=False)
class Estimated(Judged):
    """A result that estimates the effect of a treatment."""

    _analysis: Analysis
    _imputations: tuple[Self, ...] = field(default=(), kw_only=True)  # if this result pools them

    @property
    def weights(self) -> Weights:
        """The weights that were used; after pooling, those of the first imputation."""
        return self._analysis.weights

    @property
    def variance(self) -> str:
        """The kind of variance that was used."""
        return self._analysis.inference.plan.kind

    @cached_property
    def findings(self) -> Findings:
        """What the checks find in the weights and in this estimate. Printing it shows the problems."""
        if self._imputations:
            return verdict_on_imputations([own.findings for own in self._imputations])
        return verdict(self._analysis.weights_findings, [*self._analysis.remarks, *self._doubts()])

    def _doubts(self) -> list[Note]:
        """The problems of the estimate itself."""
        analysis = self._analysis
        original, has_late = _on_original(analysis.scheme, analysis.outcome), analysis.target.time is not None
        if copies := analysis.scheme.copies:
            has_late = has_late and analysis.protocol.one_decision and isinstance(copies.copier, Clones)
        return [
            *(doubt_late_entry(analysis.protocol, original, analysis.outcome.formula) if has_late else ()),
            *cautions_in(analysis.inference.plan.cautions),
            *doubt_heavy_weights(analysis.scheme, analysis.outcome),
            *doubt_assumed_ends(analysis.protocol, original),
        ]

    def _notes_with(self, *own: str) -> tuple[str, ...]:
        pooling = [describe_pooling(len(self._imputations))] if self._imputations else []
        return (*pooling, self._analysis.inference.plan.description, *self._analysis.remarks, *own)


@dataclass(frozen=True, eq=False, repr=False)
class Derived(Judged):
    """A table that is computed from an estimate, and shares its findings."""

    _estimate: Estimated
    _heading: str
    _rows: pl.DataFrame
    _remarks: Sequence[str] = ()

    @property
    def findings(self) -> Findings:
        """The findings of the estimate."""
        return self._estimate.findings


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
    pattern, kind, cohort = None, None, scheme.protocol.cohort
    if len(cohort.times) > 1:
        counted = _original_rows(scheme, request)
        pattern = pattern_of(cohort, counted, request.ending)
        kind = settle_kind(
            request.ending,
            pattern,
            request.kind,
            _is_at_end(scheme, request),
            request.function,
        )
        if kind == "event" and pattern.after_event:
            weights = with_models(
                weights, cohort, partial(_ended, partial(after_event, counted, request.ending))
            )
            scheme = scheme_of(weights)
        if (
            kind == "event"
            and request.function == "effect"
            and (request.competing or pattern.has_early_events)
        ):
            request = request._replace(last_only=False)  # its risk, and not its mean among survivors
    elif request.kind is not None:
        raise OptionError("kind= is for an outcome that is recorded at several times. Leave it out.")
    if request.competing and not request.duration and (kind != "event" or request.last_only):
        raise OptionError(
            "competing= is for an event that ends follow-up, on all rows of long data or with durations. "
            "Leave it out."
        )
    if request.competing == request.node:
        raise OptionError("competing= names the event itself. Name the other event.")
    counted = counted_rows(scheme.protocol, scheme.cohort, request, scheme.weighing.values)
    if scheme.copies and (names := scheme.copies.copier.levels.get("strategy")):
        # A strategy's name is a label, even where it spells a number.
        states = dict.fromkeys((column("strategy"), call("C", column("strategy"))), Categories(tuple(names)))
        counted = replace(counted, context=replace(counted.context, states=states))
    outcome, plan = read_outcome(scheme.cohort, request, counted, pattern, kind), make_plan(scheme, options)
    if scheme.copies:
        notes = examine_copies(scheme.protocol, scheme.copies, outcome, _on_original(scheme, outcome))
    else:
        notes = examine(scheme.protocol, outcome)
    return Analysis(weights, outcome, Inference(scheme, plan), ()).noting([*notes, *plan.cautions])


def _is_at_end(scheme: Scheme, request: Request) -> bool:
    """Whether only the study's last time is analysed, which alone suits an outcome that is on every row."""
    if (
        not request.last_only
        or request.competing
        or (scheme.copies and isinstance(scheme.copies.copier, Trials))
    ):
        return False
    return request.when(scheme.cohort.times) == len(scheme.cohort.times) - 1


def _original_rows(scheme: Scheme, request: Request) -> Sample:
    """The user's own rows of positive weight, whether or not they are copied."""
    if scheme.original is not None:
        scheme, request = scheme.original, request._replace(formula=request.formula.only([()]))
    return counted_rows(scheme.protocol, scheme.cohort, request, scheme.weighing.values)


def _on_original(scheme: Scheme, outcome: Outcome) -> Outcome:
    """An outcome on copies, as one on the user's own rows, of which the protocol's questions are asked."""
    if scheme.copies is None:
        return outcome
    request = outcome.request
    sample = counted = _original_rows(scheme, request)
    if request.last_only and isinstance(scheme.copies.copier, Clones):
        when = request.when(scheme.cohort.times)
        sample = counted.at_time(when)
    return replace(
        outcome, request=request._replace(formula=request.formula.only([()])), counted=counted, sample=sample
    )


def _ended(statuses: RowValues, model: ModelFit) -> ModelFit:
    """The model as it would be if people's histories ended at some rows."""
    sample = model.fitted.sample
    return on_sample(model, replace(sample, exclusions=(*sample.exclusions, statuses)))
