"""Sum the squares of independent units' influences: plainly, and with each unit left out in turn."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort, add
from counterpoise.data.partition import Partition
from counterpoise.data.views import in_pieces
from counterpoise.inference.estimates import SmallSample
from counterpoise.inference.estimator import Linear
from counterpoise.inference.folding import folded, people_of
from counterpoise.inference.options import Plan
from counterpoise.inference.stacked import Influence
from counterpoise.inference.units import cluster_keys, sum_by_cluster
from counterpoise.result import Array

_SUMS_AT_ONCE = 2_000_000
_HEAVIEST = 200  # units whose influences are kept, for the degrees of freedom of whatever is computed later


class Squares(NamedTuple):
    """What some units add to the covariances."""

    covariances: Array  # plain, and then left out if that was asked for
    units: int
    heaviest: list[tuple[Array, Array]]  # how influential the heaviest are, and their influences

    def small_sample(self, extra: Array | float) -> SmallSample | None:
        """The left-out covariance, with a further part."""
        if len(self.covariances) < 2:
            return None
        sizes, influences = map(np.hstack, zip(*self.heaviest, strict=True))
        # Units that tie for the last place all go, so that the order of the rows cannot choose among them.
        bar = np.sort(sizes)[-_HEAVIEST - 1] * (1 + 1e-6) if len(sizes) > _HEAVIEST else -1
        return SmallSample(self.covariances[1] + extra, influences[:, sizes > bar], self.units)


def _squares(
    sums: Array,
    own: Array | None,
    direct: Array | None,
    linear: Linear,
    centre: Callable[[Array], Array] | None = None,
) -> Squares:
    """The squares of some whole units, from their sums in the equations and their direct influence."""
    sizes = None
    if own is not None:
        sums[1], sizes = linear.equations.leverage.left_out(sums[1], own)
    if direct is not None:
        sums = linear.directions @ sums + (direct[: len(sums)] if direct.ndim == 3 else direct)
    if centre is not None:
        sums = centre(sums)
    if own is not None and (direct is not None or centre is not None):
        sizes = np.einsum("ij,ij->j", sums[1], sums[1])
    covariances = np.array([own @ own.T for own in sums])
    if sizes is None:
        return Squares(covariances, 0, [])
    heaviest = np.argpartition(-sizes, min(_HEAVIEST, len(sizes) - 1))[: _HEAVIEST + 1]
    return Squares(covariances, 0, [(sizes[heaviest], sums[1][:, heaviest])])


def sum_squares(cohort: Cohort, influence: Influence, linear: Linear, plan: Plan) -> Squares:
    """Over units: of the equations' sums or, if there is a direct influence, of the estimates."""
    leverage, direct, weighing = linear.equations.leverage, linear.direct, linear.equations.weighing

    survey = plan.survey
    cluster = survey.nested if survey else plan.cluster
    people, parts_of = people_of(cohort)
    # Curves and copies can have so many equations that their sums must be taken for a few people at a time.
    is_wide = people is not cohort or (cohort.time is None and influence.size > 50)
    most = max(_SUMS_AT_ONCE // influence.size, 2000) if is_wide else cohort.n_people

    def counted(part: Partition) -> Array:
        totals = folded(parts_of(part), lambda own: own.sum_by_person(own.rows, weighing.values(own)))
        return np.broadcast_to(totals > 0, part.n_people)

    def sums_of(part: Partition) -> Array:
        return influence.of(part, parts_of(part))

    def directs(part: Partition) -> Array:
        assert direct is not None and linear.directions is not None
        # People with no copy have no direct influence, but still count through the weight models.
        totals = folded(parts_of(part), direct)
        return totals if totals.ndim else np.zeros((linear.directions.shape[0], part.n_people))

    def of_people(part: Partition) -> Squares:
        sums = sums_of(part)
        own = leverage.own(partial(parts_of, part), sums[1]) if influence.left_out else None
        return _squares(sums, own, directs(part) if direct else None, linear)._replace(
            units=int(counted(part).sum())
        )

    if cluster is None:
        return people.total(lambda part: reduce(add, map(of_people, in_pieces(part, most))))
    by_cluster = partial(sum_by_cluster, people, cluster)
    keys, sums = by_cluster(sums_of)

    def own_parts(part: Partition) -> Array:
        return leverage.own(
            partial(parts_of, part), sums[1][:, np.searchsorted(keys, cluster_keys(cluster, part))]
        )

    own = by_cluster(own_parts)[1] if influence.left_out else None
    squares = _squares(
        sums,
        own,
        by_cluster(directs)[1] if direct else None,
        linear,
        survey and partial(survey.centred, keys),
    )
    return squares._replace(
        units=survey.degrees + 1 if survey else int(np.count_nonzero(by_cluster(counted)[1]))
    )
