"""Cut the score into classes, or cut off its tails."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.data.quantiles import quantiles
from counterpoise.entry import check_number, public
from counterpoise.errors import DesignError, count, listing
from counterpoise.formula.sample import take_census
from counterpoise.models.checks import check_response
from counterpoise.models.fit import refit
from counterpoise.models.model import Model
from counterpoise.result import Array
from counterpoise.weighting.matching import need_estimand, need_plain_score
from counterpoise.weighting.recipes import TREATMENT, Fixed
from counterpoise.weighting.truncation import check_range
from counterpoise.weighting.weigh import focal_arm, from_recipe, need_one_decision, need_response
from counterpoise.weighting.weights import Source, Weights


@public
def subclassify(model: Model, n: int = 5, *, estimand: str = "ATE") -> Weights:
    """Weigh people by the treated share of their class of scores.

    Parameters
    ----------
    model : Model
    n : int
        The number of classes, cut at quantiles of the target population's scores.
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
    need_plain_score(model, "Subclassification")
    check_number("n", n, 2, 10_000, whole=True)
    need_estimand(estimand, ("ATE", "ATT", "ATC"), "Subclassification")
    fitted, focal = model.fitted, focal_arm(model, estimand)

    def target_scores(part: Partition) -> list[Array]:
        return [fitted.shares(part)[1][fitted.observed(part) == focal if focal is not None else slice(None)]]

    ends = quantiles(model.cohort, target_scores, np.arange(n) / n)[0]

    def cells(cuts: Array, part: Partition) -> Array:
        # A score that equals a cut, to rounding, belongs above it.
        classes = np.searchsorted(cuts * (1 - 1e-11), fitted.shares(part)[1], side="right")
        return np.asarray(2 * classes + fitted.observed(part).astype(int))

    def counts(cuts: Array, part: Partition) -> Array:
        return np.bincount(cells(cuts, part), minlength=2 * len(cuts) + 2).reshape(-1, 2)

    # A score so common that it spans a whole class gets a class of its own, if the rest have both arms.
    tied = ends[1:][np.diff(ends) <= 1e-11 * ends[1:]]
    for cuts in (np.unique([*ends[1:], *tied * (1 + 1e-10)]), *[ends[1:]] * (0 < len(tied) < n - 1)):
        sizes = model.cohort.total(partial(counts, cuts))
        target = sizes.sum(axis=1) if focal is None else sizes[:, focal]
        if not (lacking := np.flatnonzero((target > 0) & (sizes.min(axis=1) == 0))).size:
            break
    else:
        raise DesignError(
            f"Only one arm occurs in class {listing(lacking + 1)}. Use fewer classes, or cp.trim first."
        )
    table = target[:, None] / np.maximum(sizes, 1) * sizes.sum(axis=0) / target.sum()

    def weights(part: Partition) -> Array:
        by_person = part.sum_by_person(fitted.sample.rows(part), table.ravel()[cells(cuts, part)])
        return np.asarray(by_person[part.rows.person] * fitted.sample.kept(part))

    name = f"Subclassification weights for `{fitted.response.node.text}` ({estimand})"
    note = (
        f"{count(np.count_nonzero(target), 'class', 'classes')}, cut at scores "
        f"{listing(dict.fromkeys(f'{cut:.4g}' for cut in cuts), 10)}."
    )
    result = from_recipe(
        Source(model, TREATMENT), Fixed(weights, "subclassification"), name, "subclassification"
    )
    return replace(result, estimand=estimand, remarks=(note,))


@public
def trim(model: Model, scores: tuple[float, float] = (0.1, 0.9)) -> Model:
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
    need_response(model)
    model.need_binary("Trimming")
    need_one_decision(model, "Trimming")
    (low, high), fitted = check_range("scores", scores), model.fitted

    def extreme(part: Partition) -> Array:
        score = fitted.shares(part)[1]
        return part.spread(fitted.sample.rows(part), (score < low) | (score > high))

    sample = replace(fitted.sample, exclusions=(*fitted.sample.exclusions, extreme))
    census = take_census(model.cohort, sample, [])
    check_response(model.cohort, sample, census, fitted.response, False)
    note = (
        f"Trimmed: {count(model.n_rows - census.people, 'person', 'people')} with scores outside {low:g} "
        f"to {high:g} weigh 0."
    )
    return replace(refit(model, fitted.design.formula, sample=sample), remarks=(*model.remarks, note))
