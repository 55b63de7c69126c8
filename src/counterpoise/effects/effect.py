"""The effect of one decision: each arm's mean outcome, weighted or doubly robust."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.effects.checks import check_design
from counterpoise.effects.contrasts import SCALES, Effect, effect_table
from counterpoise.effects.inference import Estimates, Inference, choose_inference
from counterpoise.effects.msm import outcome_rows
from counterpoise.effects.strategies import target_of
from counterpoise.engine.families import Gaussian, Logistic
from counterpoise.engine.problem import Problem, RowValues
from counterpoise.engine.solution import RowScores, Solution
from counterpoise.engine.solve import pose, solve
from counterpoise.entry import expect, public
from counterpoise.errors import DataError, DesignError, OptionError, check_choice, count
from counterpoise.formula.evaluate import Scope
from counterpoise.formula.expression import Node, call, column
from counterpoise.formula.learn import Categories, learn
from counterpoise.formula.sample import Census, Sample, refuse_missing, take_census
from counterpoise.formula.terms import Formula, parse_formula
from counterpoise.models.fitted import Fitted
from counterpoise.models.model import Model
from counterpoise.result import Array, with_keys
from counterpoise.weighting.factors import Factor
from counterpoise.weighting.recipes import Cumulative, Product, Weighing
from counterpoise.weighting.weights import Weights


@dataclass(frozen=True, eq=False)
class Cells:
    """Subgroups crossed with arms; the arm varies fastest."""

    treatment: Fitted
    subgroup: Node | None
    levels: Categories

    @property
    def size(self) -> int:
        return len(self.levels.names) * len(self.treatment.response.arms)

    def arms(self, part: Partition) -> Array:
        """The arm of each row's person."""
        return (
            part.sum_by_person(self.treatment.sample.rows(part), self.treatment.observed(part) + 1)[
                part.rows.person
            ]
            - 1
        )

    def groups(self, part: Partition) -> Array:
        """Each row's subgroup."""
        if self.subgroup is None:
            return np.zeros(len(part), dtype=int)
        return self.levels.codes(self.treatment.sample.scope(part).value(self.subgroup))[part.baseline_rows]

    def flags(self, part: Partition) -> Array:
        """Whether each row (columns) is in each cell."""
        arms = self.arms(part)
        cell = np.where(arms < 0, -1, self.groups(part) * len(self.treatment.response.arms) + arms)
        return np.asarray(cell == np.arange(self.size)[:, None])


def weighted_rows(sample: Sample, values: RowValues, part: Partition) -> Iterator[RowScores]:
    """Equations given on every row of a partition, as the stacked variance takes them."""
    rows, every = sample.rows(part), values(part)
    for time, span, people in reversed(rows.steps):
        yield RowScores(
            time, rows.positions(span), people, np.arange(len(every)), every[:, rows.positions(span)]
        )


@public
def effect(
    weights: Weights,
    outcome: str,
    *,
    scale: str = "difference",
    by: str | None = None,
    adjust: bool | str | None = None,
    variance: str = "stacked",
    cluster: str | None = None,
    replicates: int | None = None,
    seed: int | None = None,
) -> Effect:
    """Each arm's mean outcome, and their difference or ratio, for one decision.

    Parameters
    ----------
    weights : Weights
    outcome : str
        A column. With long data, its value at the study's final time is used.
    scale : {"difference", "ratio", "odds_ratio"}
    by : str, optional
        A baseline column whose levels are the subgroups.
    adjust : str or True, optional
        Covariates for an outcome model, which makes the estimate doubly robust (AIPW). They are crossed
        with the treatment unless they already hold it. ``True`` takes the treatment model's terms. The
        model is logistic for a 0/1 outcome, and linear otherwise.
    variance, cluster, replicates, seed
        As in `msm`.

    Returns
    -------
    Effect

    Examples
    --------
    >>> import counterpoise as cp
    >>> weights = cp.weigh(cp.fit("a ~ l + age * sex", cp.simulate(2000, times=1, seed=1)))
    >>> cp.effect(weights, "y", adjust="l + age").table["term"].to_list()
    ['a = 1', 'a = 0', 'difference']
    """
    check_choice("scale", scale, SCALES)
    expect(outcome, str, "the name of the outcome's column")
    return _effect(choose_inference(weights, variance, cluster, replicates, seed), outcome, scale, by, adjust)


def one_decision_model(weights: Weights, what: str) -> Model:
    """The treatment model, if it is of one decision between arms."""
    if weights.treatment is None or not weights.model.one_decision or not weights.model.fitted.response.arms:
        raise OptionError(
            f"{what} compares the arms of one decision. Use cp.msm, and then cp.contrast or cp.risk_curves."
        )
    return weights.model


def _effect(
    inference: Inference, outcome: str, scale: str, by: str | None, adjust: bool | str | None
) -> Effect:
    weights, cohort, node = inference.weights, inference.cohort, column(outcome)
    fitted = one_decision_model(weights, "cp.effect").fitted
    if by is not None:
        expect(by, str, "the name of a column for by=")
    subgroup = None if by is None else call("C", column(by))
    formula = Formula(node, ((), *([(subgroup,)] if subgroup else [])), outcome)
    sample, census = outcome_rows(weights, formula, True)
    cautions = check_design(weights, formula, sample, True)
    levels = (
        learn(cohort, sample, [subgroup], census.by_time > 0).context.states[subgroup]
        if subgroup
        else Categories(("",))
    )
    cells, arms, name = Cells(fitted, subgroup, levels), fitted.response.arms, fitted.response.node.text
    if cells.size > 200:
        raise OptionError(
            f"`{by}` has {count(len(levels.names), 'level')}, too many for subgroups. Group them, or use "
            "cp.msm."
        )
    sizes = cohort.total(lambda part: (cells.flags(part) & sample.uses(part)).sum(axis=1))
    if adjust:
        means, notes = _doubly_robust(inference, cells, sample, census, node, adjust)
    else:
        means, notes = _weighted(inference, cells, sample, node)
    means = means._replace(values=np.where(sizes > 0, means.values, np.nan))

    binary = len(arms) == 2
    shown = [
        group + arm
        for group in range(0, cells.size, len(arms))
        for arm in ((1, 0) if binary else range(len(arms)))
    ]
    means, sizes = means.linear(np.eye(cells.size)[shown]), sizes[shown]
    versus = [(0, 1)] if binary else [(b, a) for a in range(len(arms)) for b in range(a + 1, len(arms))]
    pairs = [(group + a, group + b) for group in range(0, cells.size, len(arms)) for a, b in versus]
    labels = [scale if binary else f"{scale}: {arms[a]} against {arms[b]}" for a, b in versus] * len(
        levels.names
    )
    table = effect_table(
        means, [f"{name} = {arms[j % len(arms)]}" for j in shown], sizes, pairs, labels, scale
    )
    if by is not None:
        group = np.array([*range(cells.size), *(a for a, _ in pairs)]) // len(arms)
        table = with_keys([levels.series(by).gather(group)], table)[np.argsort(group, kind="stable")]

    def redo(other: Weights) -> Effect:
        return _effect(replace(inference, weights=other), outcome, scale, by, adjust)

    heading = (
        f"{'Doubly robust' if adjust else 'Weighted'} effect of `{name}` on `{outcome}` ({weights.estimand})"
    )
    return Effect(
        heading,
        table,
        [inference.description, *notes, *cautions, *means.notes],
        inference,
        scale,
        means,
        pairs,
        (sample, node),
        redo,
    )


def _outcome(sample: Sample, node: Node, part: Partition) -> Array:
    return part.spread(sample.rows(part), sample.numbers(node, part))


def _weighted(inference: Inference, cells: Cells, sample: Sample, node: Node) -> tuple[Estimates, list[str]]:
    def means(weighing: Weighing) -> tuple[Array, Array]:
        def sums(part: Partition) -> Array:
            w = weighing.values(part) * sample.uses(part)
            return np.asarray(np.array([w * _outcome(sample, node, part), w]) @ cells.flags(part).T)

        totals, sizes = inference.cohort.total(sums)
        with np.errstate(invalid="ignore"):
            return np.asarray(totals / sizes), sizes

    weighing = inference.weights.weighing
    values, sizes = means(weighing)
    if inference.kind == "bootstrap":
        draws, notes = inference.bootstrap(lambda own: means(own)[0])
        return Estimates(values, draws=np.array(draws)), notes

    def scores(part: Partition) -> Array:
        deviations = (_outcome(sample, node, part) - values[:, None]) / sizes[:, None]
        return np.where(cells.flags(part), deviations * weighing.values(part), 0)

    return Estimates(
        values, inference.covariance(inference.influence(partial(weighted_rows, sample, scores), cells.size))
    ), []


def _doubly_robust(
    inference: Inference, cells: Cells, sample: Sample, census: Census, node: Node, adjust: bool | str
) -> tuple[Estimates, list[str]]:
    """Augmented weighting: the outcome model's mean in the target, plus its weighted residuals."""
    weights, cohort = inference.weights, inference.cohort
    if (
        cohort.time
        or weights.estimand in ("ATO", "ATM")
        or (weights.unstackable and not weights.model.fitted.learners)
    ):
        raise OptionError(
            "adjust= needs one row per person, and the ATE, ATT or ATC from cp.weigh. Otherwise put the "
            "covariates in cp.msm, and use cp.contrast."
        )
    problem = _outcome_problem(cohort, cells.treatment, sample, census, node, adjust)
    target, n_arms = target_of(weights), len(cells.treatment.response.arms)

    def unstabilised(weighing: Weighing) -> Weighing:
        numerators = [Factor(source.numerator.fitted) for source in weights.sources if source.numerator]
        undo = Cumulative(tuple(numerators)) if numerators else None
        if undo and weighing.resample:
            return replace(weighing, recipe=Product((weighing.recipe, undo.refit(cohort, weighing.resample))))
        return replace(weighing, recipe=Product((weighing.recipe, undo))) if undo else weighing

    def fitted(weighing: Weighing, near: Solution | None) -> _Augmented:
        own = replace(
            near.problem if near else problem,
            weights=lambda part: weighing.base(part)[sample.rows(part).index],
        )
        return _Augmented(solve(cohort, own, near), unstabilised(weighing), cells, target, n_arms)

    augmented = fitted(weights.weighing, None)
    totals, sizes, gradient, undetermined = cohort.total(augmented.sums)
    if undetermined:
        raise DesignError(
            "The outcome model cannot predict for everyone under each arm: an arm lacks some level. Use "
            "fewer covariates in adjust=."
        )
    values, notes = totals / sizes, [f"The outcome model is `{problem.design.formula.text}`."]
    if inference.kind == "bootstrap":
        draws, failures = inference.bootstrap(
            lambda own: np.divide(*cohort.total(fitted(own, augmented.solution).sums)[:2])
        )
        return Estimates(values, draws=np.array(draws)), notes + failures
    through_weights = inference.influence(
        partial(weighted_rows, sample, augmented.residuals), cells.size, augmented.weighing
    )
    directions = augmented.solution.inverse.solve(gradient)

    def influence(part: Partition) -> Array:
        members, predicted, _ = augmented.predictions(part)
        direct = members * (predicted - values[:, None])
        return np.asarray(
            (through_weights(part) + direct + directions @ augmented.solution.person_scores(part))
            / sizes[:, None]
        )

    return Estimates(values, inference.covariance(influence)), notes


def _outcome_problem(
    cohort: Cohort, treatment: Fitted, sample: Sample, census: Census, node: Node, adjust: bool | str
) -> Problem:
    expect(adjust, (bool, str), "covariates as text, or True, for adjust=")
    arm = treatment.response.node
    terms = treatment.design.formula.terms
    if isinstance(adjust, str):
        stated = parse_formula(adjust, response="~" in adjust and not adjust.lstrip().startswith("~"))
        if stated.response not in (None, node):
            raise OptionError(f"adjust= must model `{node.text}`. Give only the covariates.")
        terms = stated.terms
    if not any(arm in factor.walk() for term in terms for factor in term):
        factor = call("C", arm) if treatment.response.categories else arm
        terms = (*terms, (factor,), *((factor, *term) for term in terms if term))
    formula = Formula(node, (), "").only(terms)
    if any(node in factor.walk() for factor in formula.factors):
        raise DesignError(f"adjust= holds the outcome `{node.text}`. Give only baseline covariates.")
    cohort.require(formula.columns)
    sample = replace(sample, context=replace(sample.context, fills=treatment.sample.context.fills))
    refuse_missing(
        take_census(cohort, treatment.sample, formula.atoms),
        "Fill in those cells, or leave the variable out of adjust=.",
    )
    binary = not cohort.total(lambda part: int((~np.isin(sample.numbers(node, part), (0, 1))).sum()))
    if not cohort.total(lambda part: bool(np.isfinite(sample.numbers(node, part)).all())):
        raise DataError(f"`{node.text}` is not finite. Correct those cells.")
    return pose(
        cohort,
        formula,
        sample,
        census,
        Logistic() if binary else Gaussian(),
        partial(sample.numbers, node),
        None,
    )


@dataclass(frozen=True, eq=False)
class _Augmented:
    """The two halves of the doubly robust estimate, for each cell."""

    solution: Solution
    weighing: Weighing
    cells: Cells
    target: RowValues
    n_arms: int

    def predictions(self, part: Partition) -> tuple[Array, Array, list[tuple[Array, Array]]]:
        """By cell, each row's weight in the target and its prediction; by arm, the predictors and slopes."""
        return part.remember(self, "predictions", lambda: self._predictions(part))

    def _predictions(self, part: Partition) -> tuple[Array, Array, list[tuple[Array, Array]]]:
        problem, treatment = self.solution.problem, self.cells.treatment
        rows = treatment.sample.rows(part)
        means, pieces = [], []
        for arm in range(self.n_arms):
            given = treatment.response.set_to(np.full(len(part), float(arm)))
            matrix = problem.design.build(Scope(part, problem.design.sample.context, given), rows)
            eta = self.solution.eta_on(matrix)
            means.append(part.spread(rows, problem.family.mean(eta)))
            pieces.append((matrix.full(), problem.family.slope(eta)))
        groups = self.cells.groups(part) == np.arange(self.cells.size)[:, None] // self.n_arms
        members = np.where(
            groups & treatment.sample.uses(part), self.target(part) * self.weighing.base(part), 0
        )
        return members, np.tile(means, (self.cells.size // self.n_arms, 1)), pieces

    def residuals(self, part: Partition) -> Array:
        """The weighted residuals, by cell."""
        problem = self.solution.problem
        y = part.spread(problem.design.sample.rows(part), problem.data(part)[0])
        return np.asarray(
            self.cells.flags(part) * self.weighing.values(part) * (y - self.predictions(part)[1])
        )

    def sums(self, part: Partition) -> tuple[Array, Array, Array, int]:
        """The totals, the targets' sizes, the totals' gradient, and how many predictions are undetermined."""
        (members, predicted, pieces), index = (
            self.predictions(part),
            self.cells.treatment.sample.rows(part).index,
        )
        excess = (members - self.cells.flags(part) * self.weighing.values(part))[:, index]
        gradient = np.array(
            [pieces[j % self.n_arms][0] @ (row * pieces[j % self.n_arms][1]) for j, row in enumerate(excess)]
        )
        needed = members[:, index].any(axis=0)
        undetermined = sum(int((~self.solution.aliasing.estimable(x.T[needed])).sum()) for x, _ in pieces)
        return (
            (members * predicted + self.residuals(part)).sum(axis=1),
            members.sum(axis=1),
            gradient,
            undetermined,
        )
