"""Augmented inverse probability weighting, which is right if either model is."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.effects.arms import ArmCells, weighted_rows
from counterpoise.effects.inference import Estimates, Inference
from counterpoise.effects.ready_made import refuse_ready_made
from counterpoise.effects.strategies import target_of
from counterpoise.engine.families import Gaussian, Logistic
from counterpoise.engine.problem import Problem, RowValues
from counterpoise.engine.solution import Solution
from counterpoise.engine.solve import pose, solve
from counterpoise.entry import expect
from counterpoise.errors import DataError, DesignError, OptionError
from counterpoise.formula.evaluate import Scope
from counterpoise.formula.expression import Node, call
from counterpoise.formula.matrix import Matrix
from counterpoise.formula.sample import Census, Sample, refuse_missing, take_census
from counterpoise.formula.terms import Formula, parse_formula
from counterpoise.models.fitted import Fitted
from counterpoise.result import Array
from counterpoise.weighting.factors import Factor
from counterpoise.weighting.recipes import Cumulative, Product, Weighing


def doubly_robust(
    inference: Inference, cells: ArmCells, sample: Sample, census: Census, node: Node, adjust: bool | str
) -> tuple[Estimates, list[str]]:
    """Augmented weighting: the outcome model's mean in the target, plus its weighted residuals."""
    weights, cohort = inference.weights, inference.cohort
    if (
        cohort.time
        or weights.estimand in ("ATO", "ATM")
        or (
            weights.unstackable
            and not (weights.model.fitted.learners and weights.treatment and weights.treatment.by_score)
        )
    ):
        raise OptionError(
            "adjust= needs one row per person, and the ATE, ATT or ATC from cp.weigh. Otherwise put the "
            "covariates in cp.msm, and use cp.contrast."
        )
    problem = _outcome_problem(cohort, cells.treatment, sample, census, node, adjust)
    refuse_ready_made(weights, problem.design.formula.atoms)
    target, n_arms = target_of(weights), len(cells.treatment.response.arms)

    def unstabilised(weighing: Weighing) -> Weighing:
        numerators = [Factor(source.numerator.fitted) for source in weights.sources if source.numerator]
        undo = Product(tuple(Cumulative((own,)) for own in numerators)) if numerators else None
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
    (totals, sizes), (gradient, undetermined) = cohort.total(augmented.sums), cohort.total(augmented.gradient)
    if undetermined:
        raise DesignError(
            "The outcome model cannot predict for everyone under each arm: an arm lacks some level. Use "
            "fewer covariates in adjust=."
        )
    values, notes = totals / sizes, [f"The outcome model is `{problem.design.formula.text}`."]
    if inference.kind == "bootstrap":
        draws, failures = inference.bootstrap(
            lambda own: np.divide(*cohort.total(fitted(own, augmented.solution).sums))
        )
        return Estimates(values, draws=np.array(draws)), notes + failures
    through_weights = inference.influence(
        partial(weighted_rows, sample, augmented.residuals), cells.size, augmented.weighing
    )
    directions = augmented.solution.inverse.solve(gradient)

    def direct(part: Partition) -> Array:
        members, predicted = augmented.members(part), augmented.predictions(part)
        through_model = directions @ augmented.solution.person_scores(part)
        return np.asarray((members * (predicted - values[:, None]) + through_model) / sizes[:, None])

    return Estimates(values, inference.covariance(through_weights.through(np.diag(1 / sizes), direct))), notes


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
    cells: ArmCells
    target: RowValues
    n_arms: int

    def _under(self, arm: int, part: Partition) -> Matrix:
        """The outcome model's predictors if everyone had this arm."""
        design, treatment = self.solution.problem.design, self.cells.treatment
        given = treatment.response.set_to(np.full(len(part), float(arm)))
        return design.build(Scope(part, design.sample.context, given), treatment.sample.rows(part))

    def members(self, part: Partition) -> Array:
        """By cell, each row's weight in the target."""
        groups = self.cells.groups(part) == np.arange(self.cells.size)[:, None] // self.n_arms
        counted = groups & self.cells.treatment.sample.uses(part)
        return np.where(counted, self.target(part) * self.weighing.base(part), 0)

    def predictions(self, part: Partition) -> Array:
        """By cell, each row's predicted outcome."""

        def predict(arm: int) -> Array:
            matrix = self._under(arm, part)
            return part.spread(matrix.rows, self.solution.problem.family.mean(self.solution.eta_on(matrix)))

        by_arm = part.remember(self, "predictions", lambda: [predict(arm) for arm in range(self.n_arms)])
        return np.tile(by_arm, (self.cells.size // self.n_arms, 1))

    def residuals(self, part: Partition) -> Array:
        """The weighted residuals, by cell."""
        problem = self.solution.problem
        y = part.spread(problem.design.sample.rows(part), problem.data(part)[0])
        return np.asarray(self.cells.flags(part) * self.weighing.values(part) * (y - self.predictions(part)))

    def sums(self, part: Partition) -> tuple[Array, Array]:
        """The totals, and the targets' sizes."""
        members = self.members(part)
        return (members * self.predictions(part) + self.residuals(part)).sum(axis=1), members.sum(axis=1)

    def gradient(self, part: Partition) -> tuple[Array, int]:
        """The totals' gradient in the outcome model, and how many predictions it does not determine."""
        solution, index = self.solution, self.cells.treatment.sample.rows(part).index
        members = self.members(part)[:, index]
        excess = members - (self.cells.flags(part) * self.weighing.values(part))[:, index]
        gradient, undetermined = np.zeros((len(excess), solution.problem.space.size)), 0
        for arm in range(self.n_arms):
            matrix, own = self._under(arm, part), slice(arm, None, self.n_arms)
            slope = solution.problem.family.slope(solution.eta_on(matrix))
            for block in matrix.blocks:
                gradient[own] += block.project(excess[own, block.rows], slope[block.rows])
                needed = block.full().T[members[:, block.rows].any(axis=0)]
                undetermined += int((~solution.aliasing.estimable(needed)).sum())
        return gradient, undetermined
