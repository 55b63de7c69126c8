"""Treatment strategies, and the hypothetical rows on which everyone follows one."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from counterpoise.data.partition import Partition, made_up
from counterpoise.effects.checks import unweighted_start
from counterpoise.effects.msm import Msm
from counterpoise.effects.ready_made import refuse_ready_made
from counterpoise.errors import DesignError, OptionError, count, suggest, warn
from counterpoise.formula.design import Design
from counterpoise.formula.evaluate import Scope
from counterpoise.formula.expression import Node, column
from counterpoise.formula.matrix import Matrix
from counterpoise.formula.sample import Sample
from counterpoise.models.fitted import Resample
from counterpoise.models.response import Response
from counterpoise.models.variables import find_roles
from counterpoise.reading.values import label_number, show, spells_number
from counterpoise.result import Array
from counterpoise.weighting.recipes import TREATMENT, Weighing
from counterpoise.weighting.weigh import focal_arm
from counterpoise.weighting.weights import Weights

_BEYOND_CHANCE = 7  # expected followers, where none is seen


class Strategy(NamedTuple):
    """A name, the arm or dose at each time, and how many people followed it through each time."""

    name: str
    course: Array
    followers: Array
    cautions: list[str]


def read_strategy(weights: Weights, given: Any, until: int, name: str | None = None) -> Strategy:
    """Read "always", "never", an arm, a dose or a sequence. Refuse one that the data cannot speak to."""
    if weights.treatment is None:
        raise OptionError(
            "These weights have no treatment model, so there is no strategy to set. Include cp.weigh(...)."
        )
    model, times = weights.model, weights.cohort.times
    response = model.fitted.response
    steps = list(given) if np.ndim(given) == 1 else [given] * len(times)
    if not until < len(steps) <= len(times):
        raise OptionError(
            f"The strategy has {count(len(steps), 'step')}. Give one for each time, from the first to "
            f"{times.names[until]}."
        )
    course = np.array([_arm(response, step) for step in steps + steps[-1:] * (len(times) - len(steps))])
    name = name or (",".join(map(show, steps)) if np.ndim(given) else _plain_name(response, given))
    if model.one_decision and model.census.by_time[0] and np.ptp(course):
        raise DesignError(f"The treatment is chosen once, so nobody can follow `{name}`. Give one arm.")
    if model.absorbing and (np.diff(course) < 0).any():
        raise DesignError(
            f"The treatment never stops, so nobody can follow `{name}`. Give a strategy that does not stop "
            "it."
        )
    sample, weighing, once = model.fitted.sample, weights.weighing, model.one_decision

    def tally(part: Partition) -> Array:
        a, time = response.everywhere(sample.scope(part)), part.rows.time
        a = np.where(np.isnan(a), a[part.baseline_rows], a) if once else a
        follows, seen = (
            a == course[time],
            (weighing.values(part) > 0) & (sample.ever_uses(part) if once else True),
        )
        placed = seen & (part.lag(follows, True))
        return part.rows.sum_by_time(np.array([seen & (part.cum(~follows) == 0), placed, placed & follows]))

    followers, placed, stepped = weights.cohort.total(tally).T
    cautions = []
    if response.arms:
        moves = course * len(response.arms) + np.append(course[0], course[:-1])
        for time in np.flatnonzero((stepped == 0) & (placed > 0)).tolist():
            rate = stepped[moves == moves[time]].sum() / placed[moves == moves[time]].sum()
            if time <= until and (
                rate == 0 or placed[time] * rate > _BEYOND_CHANCE or not stepped[:time].any()
            ):
                raise DesignError(
                    f"Nobody takes the step that `{name}` needs at {times.describe([time])}, although "
                    f"{placed[time]:,.0f} could have. The data say nothing about this strategy: give a "
                    "sequence that people do follow."
                )
        if (
            not followers[until]
            and np.ptp(course[: until + 1]) == 0
            and (followers[0] or not model.absorbing)
        ):
            cautions.append(
                f"Nobody followed `{name}` to {times.describe([until])}, so its estimate rests on the "
                "model's form."
            )
    for caution in cautions:
        warn(caution)
    return Strategy(name, course, followers.astype(int), cautions)


def _plain_name(response: Response, given: Any) -> str:
    if given in ("always", "never"):
        return str(given)
    return (
        f"{response.node.text} = "
        f"{response.arms[int(_arm(response, given))] if response.arms else show(given)}"
    )


def _arm(response: Response, value: Any) -> float:
    words = {"always": 1, "never": 0} if len(response.arms) == 2 else {} if response.arms else {"never": 0}
    label = show(float(value) if isinstance(value, bool | np.bool_) else value)
    if label in response.arms or label in words:
        return float(response.arms.index(label) if label in response.arms else words[label])
    # Beside labels that are other numbers, such as 1 and 2, a 0 or 1 could mean either.
    plain = response.arms == ("0", "1") or not any(map(spells_number, response.arms))
    if len(response.arms) == 2 and plain and (number := label_number(label)) is not None and number in (0, 1):
        return number
    if response.arms or not isinstance(value, numbers.Real) or not np.isfinite(float(value)):
        raise OptionError(
            f"{value!r} is not a strategy. "
            + (suggest(label, [*words, *response.arms]) if response.arms else "Give a dose.")
        )
    return float(value)


@dataclass(frozen=True, eq=False)
class World:
    """The target population's baseline covariates, carried over all times."""

    design: Design
    response: Response
    by_time: Mapping[str, Array]  # columns that are functions of time
    has_covariates: bool
    weighing: Weighing
    target: Callable[[Partition], Array]
    decisions: Sample | None  # with one decision, the rows that say who is in the target

    def people(self, part: Partition, resample: Resample | None) -> tuple[Array, Array]:
        """The people in the target population, and how much each counts."""
        base = Weighing(self.weighing.recipe, self.weighing.sample, self.weighing.sampling, resample).base(
            part
        )
        rows, decisions = part.first_rows.copy(), self.decisions and self.decisions.rows(part)
        if decisions:
            rows[decisions.person] = np.arange(len(part))[decisions.index]
        share = self.target(part)[rows]
        people = np.flatnonzero(share > 0)
        return people, (share * base[rows])[people]

    def rows(self, part: Partition, people: Array, course: Array, times: Array) -> Matrix:
        """The predictors at some times, had these people followed a course."""
        first = part.first_rows[people]
        made: Partition = made_up(
            part.times,
            np.full(len(part.times), len(people)),
            part.levels,
            lambda name: (
                self.by_time[name][made.rows.time]
                if name in self.by_time
                else np.tile(part.fetch(name)[first], len(part.times))
            ),
        )
        scope = Scope(made, self.design.sample.context, self.response.set_to(course[made.rows.time]))
        matrix = self.design.build(scope, made.rows.where(np.isin(made.rows.time, times)))
        if not np.isfinite(matrix.dense).all():
            raise DesignError(
                "A baseline covariate of the outcome model is missing for someone who was lost. Fill it in."
            )
        return matrix


def make_world(result: Msm) -> World:
    """Check that every column of the outcome model can be recomputed under a strategy."""
    weights, design = result.weights, result.solution.problem.design
    cohort, fitted = weights.cohort, weights.model.fitted
    treatment = fitted.response.node

    def needed(node: Node) -> list[Node]:
        if node == treatment or node.op == "baseline":
            return []
        return [node] if node.op == "column" else [inner for arg in node.args for inner in needed(arg)]

    if not any(treatment in factor.walk() for factor in design.formula.factors):
        ready = (
            "Write it in the formula, as in {0} or cum({0}); a ready-made column cannot be recomputed "
            "under a strategy."
        )
        raise DesignError(
            f"The outcome model does not hold `{treatment.text}`. {ready.format(treatment.source)}"
        )
    columns = [
        node
        for factor in design.formula.factors
        for node in needed(factor)
        if node != column(cohort.time or "")
    ]
    roles = find_roles(cohort, fitted.sample, list(dict.fromkeys(columns)), treatment)
    for node in (node for node, role in roles.items() if role.kind not in ("baseline", "time")):
        raise DesignError(
            f"A strategy cannot recompute `{node.text}`. Write treatment history in the formula, as in "
            f"cum({treatment.source}) or lag({treatment.source}), and a covariate as baseline({node.source})."
        )
    refuse_ready_made(weights, [node for node, role in roles.items() if role.kind == "baseline"])
    if start := unweighted_start(weights):
        raise DesignError(f"A strategy sets the first treatment too. But {start}.")
    if any(n.op == "baseline" and cohort.time in n.columns for f in design.formula.factors for n in f.walk()):
        raise DesignError(
            "A strategy starts everyone at the first time, so it cannot keep "
            f"baseline({cohort.time}). Give the "
            "time of entry as a column."
        )
    by_time = {}
    for name in (node.options[0] for node, role in roles.items() if role.kind == "time"):
        seen = cohort.total(partial(_first_of_each_time, name))
        by_time[name] = np.array([min(seen[time])[1] for time in range(len(cohort.times))])
    names = {name for factor in design.formula.factors for name in factor.columns}
    has_covariates = bool(names - {cohort.time, *treatment.columns, *by_time})
    target = target_of(weights), fitted.sample if weights.model.one_decision else None
    return World(design, fitted.response, by_time, has_covariates, weights.weighing, *target)


def _first_of_each_time(name: str, part: Partition) -> dict[int, list[Any]]:
    """A column's value at each time, from the person who entered earliest."""
    values, entry = part.fetch(name), part.rows.time[part.baseline_rows]
    rows = {step.time: step.rows.start + int(np.argmin(entry[step.rows])) for step in part.rows.steps}
    return {time: [(entry[row], values[row])] for time, row in rows.items()}


def target_of(weights: Weights) -> Callable[[Partition], Array]:
    """How much each row belongs to the estimand's population."""
    fitted, recipe, estimand = weights.model.fitted, weights.weighing.recipe, weights.estimand
    focal, once = focal_arm(weights.model, estimand), weights.model.one_decision

    def share(part: Partition) -> Array:
        decides = fitted.sample.ever_uses(part) if once else True
        if estimand == "ATE":
            return np.asarray(fitted.sample.kept(part) & decides, dtype=float)
        own = np.exp(recipe.log(part, TREATMENT)) * decides
        return np.asarray(
            own
            if focal is None
            else (own > 0) * (fitted.response.everywhere(fitted.sample.scope(part)) == focal)
        )

    return share
