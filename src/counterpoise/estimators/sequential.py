"""The doubly robust mean under a strategy, by sequential regression with a targeting step (TMLE).

From the last time back to the first, the expected outcome is regressed on each row's covariates, predicted
under the strategy's treatment, and shifted until the followers' weighted residuals add up to 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit

from counterpoise.data.copies import Batches, as_copies
from counterpoise.data.partition import Partition
from counterpoise.engine.dense import solve_dense
from counterpoise.engine.families import Family, Fractional, Gaussian
from counterpoise.formula.design import Design
from counterpoise.formula.evaluate import Scope
from counterpoise.inference.estimator import Draw, Equations, Linear, Solved
from counterpoise.inference.folding import people_of
from counterpoise.inference.leverage import RowShares
from counterpoise.models.learners import folds_of
from counterpoise.protocol.copies import Clones
from counterpoise.protocol.ledger import LOSS_AFTER, Ledger
from counterpoise.protocol.outcomes import Outcome
from counterpoise.result import Array
from counterpoise.weighting.recipes import Weighing

_EDGE = 1e-7  # keeps a regression finite where a group has no events


class Visits(NamedTuple):
    """What the regressions need of some rows, which are the last axis of each array."""

    person: Array  # the position of their first row in the data
    time: Array
    fold: Array
    counts: Array  # sampling weights and resampling
    analysed: Array
    y: Array
    ends: Array  # the event or the competing one
    stays: Array  # whether the person's next row is here too
    unexplained: Array  # whether they leave although no model of loss says so
    predictors: Array  # under each arm
    arm: Array
    prescribed: Array  # by strategy
    weights: Array  # by strategy, for the row's outcome and for staying after it

    def where(self, rows: Array | slice) -> Visits:
        return Visits(*(own[..., rows] for own in self))

    def under(self, arms: Array) -> Array:
        """The predictors if each row had some arm."""
        x = self.predictors[0]
        for arm in range(1, len(self.predictors)):
            x = np.where(arms == arm, self.predictors[arm], x)
        return np.asarray(x)


@dataclass(frozen=True, eq=False)
class Sequential:
    """Each strategy's mean outcome at one time, or its risk by then. The rows are gathered in memory."""

    outcome: Outcome
    design: Design  # of the regressions, on the user's own rows
    batches: Batches
    when: int
    is_binary: bool
    learner: Any = None

    def _predictors(self, ledger: Ledger, part: Partition, arm: int) -> Array:
        """The predictors if this row's treatment were an arm, with earlier rows as they were."""
        sample, response = self.design.sample, ledger.decisions[0].response
        scope, given = sample.scope(part), response.set_to(np.full(len(part), float(arm)))
        for node in (node for atom in self.design.formula.atoms for node in atom.walk()):
            if node.op in ("lag", "baseline"):
                given[node] = scope.value(node)
            elif node.op == "cum" and response.node in node.walk():
                now = Scope(part, sample.context, dict(given)).number(node.args[0])
                given[node] = part.lag(scope.number(node)) + now
        return self.design.build(Scope(part, sample.context, given), sample.rows(part)).full()

    def _visits(self, weighing: Weighing, part: Partition) -> Visits | None:
        clones, request, sample = self.batches.copier, self.outcome.request, self.design.sample
        assert isinstance(clones, Clones)
        ledger, rows, scope = clones.ledger, sample.rows(part), Scope(part, self.outcome.sample.context)
        if not len(rows):
            return None
        weights = np.zeros((len(clones.rules), 2, len(part)))
        for own, copies in zip(weights, self.batches(part), strict=True):
            now = weighing.values(copies)
            own[:, copies.made.origin] = (
                now,
                np.where(now > 0, weighing.scaled(copies, weighing.recipe.log(copies, LOSS_AFTER)), 0),
            )
        arm, stays = np.nan_to_num(ledger.treatment(part)), part.lead(ledger.reached(part), False)
        prescribed = np.array([rule.prescribed(ledger, part) for rule in clones.rules])
        lost = np.any([np.zeros(len(part)), *(own.happens(part) for own, _ in ledger.losses)], axis=0)
        columns = (
            part.layout.source_rows[part.baseline_rows],
            part.rows.time,
            folds_of(part)[part.rows.person],
            weighing.base(part),
            ledger.analysed(part),
            scope.number(request.node),
            (scope.number(request.ending) == 1) & self.outcome.is_hazard,
            stays,
            ~stays & ~lost,
        )
        return Visits(
            *(own[rows.index] for own in columns),  # type: ignore[call-arg]
            np.array(
                [self._predictors(ledger, part, own) for own in range(len(ledger.decisions[0].response.arms))]
            ),
            arm[rows.index],
            np.where((prescribed >= 0) & ledger.decides(part), prescribed, arm)[:, rows.index],
            weights[..., rows.index],
        )

    def _by_time(self, draw: Draw) -> tuple[list[Visits], Array]:
        """Each time's rows, with people numbered from 0; and those people."""
        cohort, _ = people_of(draw.cohort)
        found = filter(None, cohort.map(partial(self._visits, draw.weighing.unstabilised)))
        visits = Visits(*(np.concatenate(own, axis=-1) for own in zip(*found, strict=True)))
        people, numbers = np.unique(visits.person, return_inverse=True)
        visits = visits._replace(person=numbers)
        steps = [visits.where(np.flatnonzero(visits.time == time)) for time in np.unique(visits.time)]
        for step in steps:  # centred and scaled in place, which keeps the regressions well conditioned
            x = step.predictors[:, 1:]
            x -= x.mean(axis=(0, 2), keepdims=True)
            x /= np.where((spread := x.std(axis=(0, 2), keepdims=True)) > 1e-10, spread, np.inf)
        return steps, people

    def solve(self, draw: Draw) -> Solved:
        steps, people = self._by_time(draw)
        family = Fractional() if self.is_binary else Gaussian()
        with np.errstate(all="ignore"):
            chains = [
                _Chain(family, self.learner, len(people)).run(steps, strategy)
                for strategy in range(len(steps[0].weights))
            ]
        means, influence = map(np.array, zip(*chains, strict=True))

        def direct(part: Partition) -> Array:
            own = as_copies(part)
            places = np.searchsorted(
                people, own.original.layout.source_rows[own.original.first_rows[own.made.owners]]
            )
            return np.where(
                own.made.arms == np.arange(len(means))[:, None], np.swapaxes(influence[..., places], 0, 1), 0
            )

        none = Equations(lambda _: iter(()), len(means), draw.weighing, RowShares(lambda _: iter(())))
        return Solved(means, lambda: Linear(none, np.eye(len(means)), direct))


class _Chain:
    """The regressions of one strategy."""

    def __init__(self, family: Family, learner: Any, n_people: int) -> None:
        self.family, self.learner = family, learner
        self.expected = np.zeros(n_people)
        self.influence = np.zeros((2, n_people))  # plainly, and with each person left out of the regressions
        self.supported = True

    def run(self, steps: Sequence[Visits], strategy: int) -> tuple[float, Array]:
        """The mean, and each person's influence on it."""
        # Those who stay also stand in for any who leave at random.
        going_on = [step.analysed & ~step.ends for step in steps]
        leaving = [
            np.sum(rows & step.unexplained) / max(rows.sum(), 1)
            for step, rows in zip(steps, going_on, strict=True)
        ]
        scales = 1 / np.cumulative_prod(np.maximum(1 - np.array(leaving), 1e-12), include_initial=True)
        for j, step in reversed(list(enumerate(steps))):
            now, after = step.weights[strategy]
            observed, y = step.under(step.arm), step.y
            if step is not steps[-1]:
                later, stays = self.expected[step.person], going_on[j] & step.stays
                if (stays != going_on[j]).any():
                    later = self._targeted(step, (observed, observed), later, stays, after * scales[j + 1])
                y = np.where(step.ends, step.y, later)
            x = observed, step.under(step.prescribed[strategy])
            self.expected[step.person] = self._targeted(step, x, y, step.analysed, now * scales[j])
        first = steps[0]
        mean = float(np.average(self.expected[first.person], weights=first.counts))
        self.influence[:, first.person] += first.counts * (self.expected[first.person] - mean)
        return mean if self.supported else np.nan, self.influence / first.counts.sum()

    def _targeted(self, step: Visits, x: tuple[Array, Array], y: Array, used: Array, weights: Array) -> Array:
        """Regress y on the first predictors, predict from the second, and target the followers."""
        family, followers = self.family, np.flatnonzero(used & (weights > 0))
        if not len(followers):
            self.supported = False
            return np.zeros(len(y))
        y = np.clip(y, _EDGE, 1 - _EDGE) if isinstance(family, Fractional) else y
        eta = self._learned(step, x, y, used) if self.learner is not None else self._fitted(step, x, y, used)
        y, weights = y[followers], weights[followers]
        shift = solve_dense(family, np.ones((1, len(y))), y, weights, np.zeros(1), eta[followers]).parameters
        predicted = family.mean((eta + shift)[None])
        residuals, pull = (
            weights * (y - predicted[followers]),
            weights * family.slope((eta[followers] + shift)[None]),
        )
        leverage = pull / max(pull.sum(), 1e-300) + (self.learner is None) * len(x[0]) / used.sum()
        self.influence[:, step.person[followers]] += [residuals, residuals / (1 - np.minimum(leverage, 0.9))]
        return predicted

    def _fitted(self, step: Visits, x: tuple[Array, Array], y: Array, used: Array) -> Array:
        y, counts = np.where(used, y, 0), step.counts * used
        start = np.zeros(len(x[0]))
        start[0] = self.family.start(float(np.average(y, weights=counts)))
        return np.asarray(solve_dense(self.family, x[0], y, counts, start).parameters @ x[1])

    def _learned(self, step: Visits, x: tuple[Array, Array], y: Array, used: Array) -> Array:
        """Each fold is predicted by a regressor that was trained on the others."""
        predicted = np.empty(len(y))
        for fold in np.unique(step.fold):
            own, training = step.fold == fold, used & (step.fold != fold) & (step.counts > 0)
            counts = {} if (step.counts == 1).all() else {"sample_weight": step.counts[training]}
            learner = deepcopy(self.learner)
            learner.fit(x[0][1:, training].T, y[training], **counts)
            predicted[own] = learner.predict(x[1][1:, own].T)
        return np.asarray(
            logit(np.clip(predicted, 1e-4, 1 - 1e-4)) if isinstance(self.family, Fractional) else predicted
        )
