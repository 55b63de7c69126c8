"""Run an estimator, and measure its uncertainty: the one place for stacking, the bootstrap and clusters."""

from __future__ import annotations

from functools import cached_property, partial

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.progress import tracked
from counterpoise.data.stores import Local
from counterpoise.engine.covariance import check_sandwich
from counterpoise.engine.problem import RowValues
from counterpoise.errors import FitError
from counterpoise.inference.estimates import MOST_FAILURES, Estimates
from counterpoise.inference.estimator import Draw, Equations, Estimator, Linear, Solved, on_rows
from counterpoise.inference.options import Plan
from counterpoise.inference.sandwich import sum_squares
from counterpoise.inference.stacked import Influence, stacked_influence
from counterpoise.inference.units import PoissonResample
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
        if self.plan.kind != "bootstrap":
            return self._linearised(solved)
        resampled = self._bootstrap(estimator, solved.values)
        if not self.plan.corrected:
            return resampled
        # Resamples hold no heavier person than the sample does, so they need the same correction.
        return resampled._replace(small_sample=self._linearised(solved).small_sample)

    def _linearised(self, solved: Solved) -> Estimates:
        linear, remember = solved.linearise(), self.original.remember
        influence = remember(linear.equations, partial(self._influence, linear.equations))
        if linear.direct is not None:
            return self._sandwich(influence, linear._replace(direct=self._direct(linear)))._replace(
                values=solved.values
            )
        sums = remember(influence, partial(self._sandwich, influence, linear))
        return (sums if linear.directions is None else sums.linear(linear.directions))._replace(
            values=solved.values
        )

    def _influence(self, equations: Equations) -> Influence:
        check_sandwich(equations.size)
        dependences = [] if self.plan.kind == "robust" else list(equations.weighing.recipe.dependences())
        return stacked_influence(
            self.cohort,
            dependences,
            equations.scores,
            equations.size,
            left_out=self.plan.corrected,
            gains=equations.gains,
        )

    def _direct(self, linear: Linear) -> RowValues:
        """The direct influence. Where the score defines the target, that is stacked too."""
        direct, ledger = linear.direct, self.scheme.protocol.ledger
        assert direct is not None and linear.directions is not None
        if not linear.moving_target or self.plan.kind == "robust":
            return direct
        tilts = [own for own in self.scheme.recipe.dependences() if isinstance(own.factor, Tilted)]
        scores = partial(on_rows, ledger.decisions[0].sample, lambda part: direct(part)[:, part.rows.person])
        stacked = stacked_influence(self.cohort, tilts, scores, len(linear.directions))
        return lambda part: stacked.of(part)[0]

    def _sandwich(self, influence: Influence, linear: Linear) -> Estimates:
        squares, extra = sum_squares(self.cohort, influence, linear, self.plan), influence.smoothing
        if linear.direct is not None and linear.directions is not None:
            extra = linear.directions @ extra @ linear.directions.T
        if self.plan.by_set:
            extra = extra + self._within_sets(influence, linear)
        covariance = influence.inflation * (squares.covariances[0] + extra)
        return Estimates(np.zeros(len(covariance)), covariance, small_sample=squares.small_sample(extra))

    def _within_sets(self, influence: Influence, linear: Linear) -> Array:
        """The covariance between different members of each matched set."""
        matched, directions, direct = self.scheme.matched, linear.directions, linear.direct
        assert matched is not None

        def by_row(part: Partition) -> Array:
            sums = influence.of(part)[0]
            return np.asarray(
                (sums if direct is None else directions @ sums + direct(part))[:, part.rows.person]
            )

        members = self.cohort.gather(by_row)[:, matched.rows] * matched.shares
        sets = np.array([np.bincount(matched.sets, row) for row in members])
        return np.asarray(sets @ sets.T - members @ members.T)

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
