"""An outcome model's answer under strategies, and whether the model-free answer bears it out."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.effects.analysis import Analysis
from counterpoise.effects.panels import (
    Panels,
    arms_as_strategies,
    read_strategies,
    times_until,
)
from counterpoise.errors import CounterpoiseError, DesignError
from counterpoise.estimators.cox import CoxOnDurations
from counterpoise.estimators.incidence import IncidenceByDuration, IncidenceByVisit
from counterpoise.estimators.life_table import LifeTable
from counterpoise.estimators.means import ArmCells, Means
from counterpoise.estimators.regression import Regression
from counterpoise.estimators.risks import RisksByDuration, RisksByVisit
from counterpoise.estimators.standardised import Standardised
from counterpoise.inference.estimates import Estimates
from counterpoise.inference.estimator import Estimator, Together
from counterpoise.inference.infer import Inference
from counterpoise.inference.options import make_plan
from counterpoise.notes import Note, caution
from counterpoise.protocol.outcomes import Outcome, counted_rows
from counterpoise.protocol.rules import Course
from counterpoise.protocol.strategies import Strategy
from counterpoise.protocol.world import make_world
from counterpoise.result import Array
from counterpoise.weighting.clone import cloned

_LARGE = 0.05  # of the outcome's standard deviation
_BEYOND_NOISE = 3  # standard errors of the model-free answer
_ENOUGH_FOLLOWERS, _ENOUGH_EVENTS = 50, 10


class OutcomeModel(NamedTuple):
    """A marginal structural model, and its twin for any competing event."""

    event: Regression
    competing: Regression | None = None


def standardiser(analysis: Analysis, model: OutcomeModel, panels: Panels, times: Array) -> Estimator:
    """The estimator of each cell's mean at one time, or its risks at some."""
    world = make_world(analysis.protocol, analysis.outcome, analysis.scheme.copies)
    kinds = (
        (RisksByDuration, IncidenceByDuration)
        if isinstance(model.event, CoxOnDurations)
        else (RisksByVisit, IncidenceByVisit)
    )
    kind: Any = kinds[model.competing is not None] if analysis.outcome.is_hazard else Standardised
    competing = [] if model.competing is None else [model.competing]
    if panels.groups is None:
        return cast(Estimator, kind(model.event, world, analysis.target, panels.courses, times, *competing))
    targets = [
        replace(analysis.target, within=partial(panels.members, group)) for group in range(panels.n_groups)
    ]
    return Together(
        [kind(model.event, world, target, panels.courses, times, *competing) for target in targets]
    )


def check_subgroups(analysis: Analysis, by: str | None) -> list[Note]:
    """A model can show only the differences between subgroups that it has terms for."""
    if by is None:
        return []
    formula, treatment = analysis.outcome.formula, analysis.scheme.response.node
    if by not in {name for factor in formula.factors for name in factor.columns}:
        raise DesignError(
            f"The outcome model does not hold `{by}`, so every subgroup would get the same answer. Add it, "
            "times the treatment."
        )
    reads = [{name for factor in term for name in factor.columns} for term in formula.terms]
    text = (
        f"The outcome model has no product of `{by}` with `{treatment.text}`, so it takes the effect to be "
        "the same in every subgroup. Add one."
    )
    return [] if any({by, *treatment.columns} <= own for own in reads) else [caution(text, "outcome model")]


def model_free(outcome: Outcome, cells: ArmCells, times: Array) -> Estimator:
    """The estimator of each cell's weighted mean at one time, or its risks at a run of times."""
    if outcome.is_hazard:
        return LifeTable(outcome, cells, times)
    (when,) = times
    return Means(replace(outcome, sample=outcome.sample.at_time(when)), cells)


def doubt_model(
    analysis: Analysis, model: OutcomeModel, strategies: Sequence[Strategy] | None, when: int
) -> list[Note]:
    """A problem if, where enough people followed the strategies, the model is largely and clearly off."""
    scheme, outcome = analysis.scheme, analysis.outcome
    if outcome.request.duration or not scheme.response.arms or analysis.target.time is not None:
        return []
    times = times_until(outcome, when)
    with suppress(CounterpoiseError):  # where there is no model-free answer, there is nothing to compare
        usual = [(None, arm) for arm in scheme.response.arms[::-1]]
        panels = Panels(strategies or read_strategies(analysis, None if scheme.copies else usual, when))
        modelled = standardiser(analysis, model, panels, times).solve(analysis.inference.original).values
        free = _followers_answer(analysis, panels, times)
        return _disagreement(analysis, panels, modelled[len(times) - 1 :: len(times)], free)
    return []


def _followers_answer(analysis: Analysis, panels: Panels, times: Array) -> Estimates:
    """Each strategy's model-free answer at the last of the times; NaN where too few followed it."""
    scheme, outcome = analysis.scheme, analysis.outcome
    if not scheme.ledger.one_decision:
        scheme = cloned(scheme, {str(i): Course(str(i), tuple(own)) for i, own in enumerate(panels.courses)})
        panels = Panels(arms_as_strategies(scheme, range(panels.size)))
        counted = counted_rows(scheme.protocol, scheme.cohort, outcome.request, scheme.weighing.values)
        outcome = replace(outcome, counted=counted, sample=counted)
    elif scheme.fully_weighted:
        scheme = scheme.fully_weighted()
    elif not scheme.copies:
        scheme = scheme.reweighed(scheme.weighing.unstabilised)
    cells, places = panels.cells(scheme.ledger)
    options = analysis.inference.plan.options._replace(
        variance="stacked", replicates=None, seed=None, interval="wald"
    )
    found = Inference(scheme, make_plan(scheme, options)).infer(model_free(outcome, cells, times))
    weighing = scheme.weighing

    def sums(part: Partition) -> Array:
        weights, y = (
            weighing.values(part) * (part.rows.time == times[-1]),
            outcome.sample.marks(part, outcome.values(part) != 0),
        )
        return np.asarray(
            np.array([weights, weights**2, y & np.isin(part.rows.time, times)]) @ cells.flags(part).T
        )

    total, squares, events = scheme.cohort.total(sums)[:, places]
    enough = (total**2 > _ENOUGH_FOLLOWERS * squares) & (events >= _ENOUGH_EVENTS)
    return found.take((places + 1) * len(times) - 1).only_where(enough)


def _disagreement(analysis: Analysis, panels: Panels, modelled: Array, free: Estimates) -> list[Note]:
    outcome, names, identity = analysis.outcome, panels.names, np.eye(panels.size)
    contrasts = np.vstack([*(identity[a] - identity[b] for a, b in panels.pairs), identity])
    labels = [*(f"`{names[a]}` less `{names[b]}`" for a, b in panels.pairs), *(f"`{name}`" for name in names)]
    free, modelled = free.linear(contrasts), Estimates(modelled).linear(contrasts).values
    risk = float(np.clip(np.nan_to_num(modelled[-panels.size :]).mean(), 0, 1))
    spread = np.sqrt(risk * (1 - risk)) if outcome.is_hazard else _deviation(analysis)
    least = np.maximum(_LARGE * spread, _BEYOND_NOISE * free.std_errors)
    for j in np.flatnonzero(np.abs(modelled - free.values) > least)[:1]:
        text = (
            f"The outcome model gives {modelled[j]:.3g} for {labels[j]}, but the weighted followers give "
            f"{free.values[j]:.3g} (standard error {free.std_errors[j]:.2g}), so its form is wrong. Let the "
            "effect vary with time, with the history of treatment and with the covariates in it; or use "
            "cp.effect, on cp.clone for repeated decisions."
        )
        return [Note(text, "outcome model", "problem")]
    return []


def _deviation(analysis: Analysis) -> float:
    outcome = analysis.outcome
    n, total, squares = analysis.cohort.total(lambda part: (len(y := outcome.values(part)), y.sum(), y @ y))
    return float(np.sqrt(max(squares / n - (total / n) ** 2, 0)))
