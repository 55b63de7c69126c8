"""Run an estimator, and measure its uncertainty: the one place for stacking, the bootstrap and clusters."""

from __future__ import annotations

from functools import cached_property, partial

import numpy as np

from counterpoise.data.progress import tracked
from counterpoise.data.stores import Local
from counterpoise.engine.covariance import check_sandwich, outer_sum
from counterpoise.engine.problem import RowValues
from counterpoise.errors import FitError
from counterpoise.inference.estimates import MOST_FAILURES, Estimates
from counterpoise.inference.estimator import Draw, Equations, Estimator, Linear, on_rows
from counterpoise.inference.options import Plan
from counterpoise.inference.stacked import Influence, stacked_influence
from counterpoise.inference.units import PoissonResample, cluster_keys
from counterpoise.result import Array
from counterpoise.weighting.factors import Tilted
from counterpoise.weighting.scheme import Scheme


class Inference:
    """How the uncertainty of one analysis is measured. Its estimators share their work."""

    def __init__(self, scheme: Scheme, plan: Plan) -> None:
        self.scheme, self.cohort, self.plan = scheme, scheme.cohort, plan
        self.original = Draw(scheme)

    def infer(self, estimator: Estimator) -> Estimates:
        """The estimates, with their covariance or their bootstrap draws."""
        solved = estimator.solve(self.original)
        if self.plan.kind == "bootstrap":
            return self._bootstrap(estimator, solved.values)
        linear = solved.linearise()
        influence = self.original.remember(linear.equations, partial(self._influence, linear.equations))
        if linear.direct is not None:
            assert linear.directions is not None
            return self._estimates(solved.values, influence.through(linear.directions, self._direct(linear)))
        sums = self.original.remember(
            influence.of, partial(self._estimates, np.zeros(linear.equations.size), influence)
        )
        return (sums if linear.directions is None else sums.linear(linear.directions))._replace(
            values=solved.values
        )

    def _influence(self, equations: Equations) -> Influence:
        check_sandwich(equations.size)
        dependences = list(equations.weighing.recipe.dependences()) if self.plan.kind == "stacked" else []
        return stacked_influence(self.cohort, dependences, equations.scores, equations.size)

    def _direct(self, linear: Linear) -> RowValues:
        """The direct influence. Where the score defines the target, that is stacked too."""
        direct, ledger = linear.direct, self.scheme.protocol.ledger
        assert direct is not None and linear.directions is not None
        if not (linear.moving_target and self.plan.kind == "stacked"):
            return direct
        tilts = [own for own in self.scheme.recipe.dependences() if isinstance(own.factor, Tilted)]
        scores = partial(on_rows, ledger.decisions[0].sample, lambda part: direct(part)[:, part.rows.person])
        return stacked_influence(self.cohort, tilts, scores, len(linear.directions)).of

    def _estimates(self, values: Array, influence: Influence) -> Estimates:
        cohort, matched, cluster = self.cohort, self.scheme.matched, self.plan.cluster
        if matched is None or not self.plan.by_set:
            total = outer_sum(cohort, influence.of, partial(cluster_keys, cluster) if cluster else None)
            return Estimates(values, influence.inflation * (total + influence.smoothing))
        # Two-way clustering: by matched set, plus by person, less what both count.
        by_row = cohort.gather(lambda part: influence.of(part)[:, part.rows.person])
        members = by_row[:, matched.rows] * matched.shares
        sets = np.array([np.bincount(matched.sets, row) for row in members])
        return Estimates(values, sets @ sets.T + outer_sum(cohort, influence.of) - members @ members.T)

    @cached_property
    def _draws(self) -> list[Draw]:
        plan = self.plan
        resamples = (
            partial(PoissonResample, plan.cluster, plan.seed, number) for number in range(plan.replicates)
        )
        return [Draw(self.scheme, resample, self.original) for resample in resamples]

    def _bootstrap(self, estimator: Estimator, values: Array) -> Estimates:
        cohort, n = self.cohort, self.plan.replicates

        def replicate(draw: Draw) -> Array | FitError:
            try:
                return estimator.solve(draw).values
            except FitError as error:
                return error
            finally:
                draw.release()

        # Several partitions already fill the cores, and tiny arrays gain nothing from threads.
        spare = (
            cohort.store.n_partitions == 1
            and cohort.n_rows > 10_000
            and isinstance(cohort.executor, Local | None)
        )
        run = (cohort.executor or Local()).run if spare else map
        results = list(tracked(run(replicate, self._draws), n, "Bootstrap"))
        failures = [result for result in results if isinstance(result, FitError)]
        if len(failures) > MOST_FAILURES * n:
            raise FitError(
                f"{len(failures):,} of {n:,} bootstrap replicates failed, too many to trust the rest. "
                f"Simplify the models, or use the stacked variance. The first failure: {failures[0]}"
            )
        note = (
            f"{len(failures):,} of {n:,} replicates failed to fit{', and were left out' if failures else ''}."
        )
        draws = np.array([result for result in results if not isinstance(result, FitError)])
        return Estimates(values, draws=draws, remarks=(note,))
