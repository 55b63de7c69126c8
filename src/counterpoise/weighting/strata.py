"""Cut the score into classes, or cut off its tails."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.quantiles import quantiles
from counterpoise.data.status import Status
from counterpoise.entry import check_number, public, recorded
from counterpoise.errors import DesignError, count, listing
from counterpoise.formula.sample import take_census
from counterpoise.models.checks import check_response
from counterpoise.models.fit import refit
from counterpoise.models.fitted import Fitted
from counterpoise.models.model import Model, observed_fit
from counterpoise.models.model_fit import ModelFit
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Source, focal_arm, need_one_decision
from counterpoise.result import Array
from counterpoise.weighting.matching import plain_score
from counterpoise.weighting.recipes import Fixed
from counterpoise.weighting.truncation import check_range
from counterpoise.weighting.weights import Weights, weights_from

_FEWEST = 5
_ROWS_PER_CLASS = 10  # of the rarer arm


@recorded
@public
def subclassify(
    model: Model, n: int | None = None, *, estimand: Literal["ATE", "ATT", "ATC"] = "ATE"
) -> Weights:
    """Weigh people by the treated share of their class of scores.

    Parameters
    ----------
    model : Model
    n : int, optional
        The number of classes, cut at quantiles of the target population's scores. Few classes leave some
        confounding however large the study, so by default it is the cube root of the number of people. That
        is lowered, though not below 5, until every class has both arms.
    estimand : {"ATE", "ATT", "ATC"}

    Returns
    -------
    Weights
        With mean 1 in each arm.

    Examples
    --------
    >>> import counterpoise as cp
    >>> classes = cp.subclassify(cp.fit("a ~ l + age", cp.simulate(500, times=1, seed=1)), 5)
    >>> len(set(classes.values.tolist()))
    10
    """
    fit = plain_score(model, "Subclassification")
    fitted, focal = fit.fitted, focal_arm(fit, estimand)
    tried = (
        max(_FEWEST, min(round(fit.n_rows ** (1 / 3)), fit.arm_sizes.min() // _ROWS_PER_CLASS))
        if n is None
        else n
    )
    check_number("n", tried, 2, 10_000, whole=True)
    while (classes := _classes(fit, focal, tried)).lacking.size:
        if n is not None or tried == _FEWEST:
            raise DesignError(
                f"Only one arm occurs in class {listing(classes.lacking + 1)}. Use fewer classes, or "
                "cp.trim first."
            )
        tried = max(_FEWEST, tried * 3 // 4)
    cuts, sizes, target = classes
    table = target[:, None] / np.maximum(sizes, 1) * sizes.sum(axis=0) / target.sum()

    def weights(part: Partition) -> Array:
        return part.per_person(
            part.spread(fitted.sample.rows(part), table.ravel()[_cells(fitted, cuts, part)])
        )

    note = (
        f"{count(np.count_nonzero(target), 'class', 'classes')}, cut at scores "
        f"{listing(dict.fromkeys(f'{cut:.4g}' for cut in cuts), 10)}."
    )
    return weights_from(
        Source(fit, TREATMENT, method="classes"),
        Fixed(weights, "subclassification"),
        f"Subclassification weights for `{fitted.response.node.text}` ({estimand})",
        estimand=estimand,
        remarks=(note,),
        unstackable="subclassification",
    )


class _Classes(NamedTuple):
    cuts: Array
    sizes: Array  # by class and arm
    target: Array  # how many of the target population each class holds

    @property
    def lacking(self) -> Array:
        return np.flatnonzero((self.target > 0) & (self.sizes.min(axis=1) == 0))


def _cells(fitted: Fitted, cuts: Array, part: Partition) -> Array:
    # A score that equals a cut, to rounding, belongs above it.
    classes = np.searchsorted(cuts * (1 - 1e-11), fitted.shares(part)[1], side="right")
    return np.asarray(2 * classes + fitted.observed(part).astype(int))


def _classes(fit: ModelFit, focal: int | None, n: int) -> _Classes:
    fitted = fit.fitted

    def target_scores(part: Partition) -> list[Array]:
        return [fitted.shares(part)[1][fitted.observed(part) == focal if focal is not None else slice(None)]]

    def cut_at(cuts: Array) -> _Classes:
        counts = fit.cohort.total(
            lambda part: np.bincount(_cells(fitted, cuts, part), minlength=2 * len(cuts) + 2)
        )
        sizes = counts.reshape(-1, 2)
        return _Classes(cuts, sizes, sizes.sum(axis=1) if focal is None else sizes[:, focal])

    ends = quantiles(fit.cohort, target_scores, np.arange(n) / n)[0]
    # A score so common that it spans a whole class gets a class of its own, if the rest have both arms.
    tied = ends[1:][np.diff(ends) <= 1e-11 * ends[1:]]
    classes = cut_at(np.unique([*ends[1:], *tied * (1 + 1e-10)]))
    return cut_at(ends[1:]) if classes.lacking.size and 0 < len(tied) < n - 1 else classes


@public
def trim(model: Model, scores: Sequence[float] = (0.1, 0.9)) -> Model:
    """Leave out people with extreme scores, and refit the model to the rest.

    Those left out weigh 0, so the estimate describes a narrower population. Standard errors take
    that population as given.

    Parameters
    ----------
    model : Model
    scores : pair of float
        The lowest and highest probability of treatment to keep.

    Returns
    -------
    Model

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ l + age", cp.simulate(500, times=1, seed=1))
    >>> cp.trim(model, (0.2, 0.8)).n_rows < model.n_rows
    True
    """
    fit = observed_fit(model)
    fit.need_binary("Trimming")
    need_one_decision(fit, "Trimming")
    (low, high), fitted = check_range("scores", scores), fit.fitted

    def extreme(part: Partition) -> Array:
        score = fitted.shares(part)[1]
        return Status.TRIMMED.where(fitted.sample.marks(part, (score < low) | (score > high)))

    sample = replace(fitted.sample, exclusions=(*fitted.sample.exclusions, extreme))
    census = take_census(fit.cohort, sample, [])
    check_response(fit.cohort, sample, census, fitted.response, False)
    note = (
        f"Trimmed: {count(fit.n_rows - census.people, 'person', 'people')} with scores outside {low:g} "
        f"to {high:g} weigh 0."
    )
    return Model(replace(refit(fit, fitted.design.formula, sample=sample), remarks=(*fit.remarks, note)))
