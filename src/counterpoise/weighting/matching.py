"""Nearest-neighbour matching on the score."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy.special import expit

from counterpoise.data.partition import Partition
from counterpoise.data.status import Status
from counterpoise.data.stores import hash_ids
from counterpoise.entry import check_number, expect, public, recorded
from counterpoise.errors import DesignError, OptionError, count
from counterpoise.formula.expression import column
from counterpoise.formula.sample import refuse_missing, take_census
from counterpoise.models.model import Model, observed_fit
from counterpoise.models.model_fit import ModelFit
from counterpoise.notes import Note, setting
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Protocol, Source, need_one_decision
from counterpoise.reading.values import as_numbers
from counterpoise.result import Array
from counterpoise.weighting.recipes import Fixed
from counterpoise.weighting.scheme import MatchedSets, Scheme
from counterpoise.weighting.weights import Weights

_CLOSE = 0.1  # a standardised difference in the logit of the score


@recorded
@public
def match(
    model: Model,
    *,
    caliper: float | None = None,
    replace: bool = False,
    ratio: int = 1,
    exact: str | Sequence[str] = (),
    estimand: Literal["ATT", "ATC"] = "ATT",
    distance: Literal["logit", "probability"] | None = None,
) -> Weights:
    """Match each treated person to the controls with the nearest scores.

    The highest scores choose first. The scores are gathered in memory, whatever the executor.

    Parameters
    ----------
    model : Model
    caliper : float, optional
        The widest match allowed, in standard deviations of the logit of the score.
    replace : bool
        Whether a control can be used again.
    ratio : int
        How many controls to seek for each treated person.
    exact : str or list of str
        Columns on which a match must agree.
    estimand : {"ATT", "ATC"}
        With ``"ATC"``, controls seek treated people.
    distance : {"logit", "probability"}, optional
        The scale of "nearest". By default the logit with a caliper, and the probability without.

    Returns
    -------
    Weights
        `.pairs` lists the matched sets, and standard errors respect them.

    Examples
    --------
    >>> import counterpoise as cp
    >>> matched = cp.match(cp.fit("a ~ l + age", cp.simulate(500, times=1, seed=1)), caliper=0.2)
    >>> sorted(set(matched.values.tolist()))
    [0.0, 1.0]
    """
    fit = plain_score(model, "Matching")
    check_number("ratio", ratio, 1, 100, whole=True)
    distance = distance or ("probability" if caliper is None else "logit")
    if caliper is not None:
        check_number("caliper", caliper, 1e-12, 1e6)
        if distance != "logit":
            raise OptionError('A caliper is on the logit scale. Leave distance= out, or make it "logit".')
    cohort, fitted = fit.cohort, fit.fitted
    expect(exact, (str, list, tuple), "a column's name, or a list of them, for exact=")
    names = [exact] if isinstance(exact, str) else list(exact)
    cohort.require(names)
    refuse_missing(
        take_census(cohort, fitted.sample, [column(name) for name in names]), "Fill in those cells."
    )

    def scores(part: Partition) -> tuple[Array, ...]:
        rows, scope = fitted.sample.rows(part), fitted.sample.scope(part)
        keys = [as_numbers(scope.value(column(name)))[rows.index] for name in names]
        own = part.layout.source_rows[rows.index]
        # Ties go by a hash of the id or row, since a file may be sorted by its outcome.
        return (
            own,
            hash_ids(part.layout.ids)[rows.person],
            fitted.eta(part)[0],
            fitted.observed(part),
            *keys,
        )

    rows, ties, eta, arm, *keys = map(np.concatenate, zip(*cohort.map(scores), strict=True))
    eta = np.round(eta, 11) * (1 if estimand == "ATT" else -1)  # rounding must not split tied scores
    stratum = np.zeros(len(rows), dtype=int)
    for key in keys:
        stratum = np.unique(
            stratum * len(rows) + np.unique(key, return_inverse=True)[1], return_inverse=True
        )[1]
    score = eta if distance == "logit" else expit(eta)
    width = np.inf if caliper is None else caliper * np.std(eta[np.abs(eta) < 1e3], ddof=1)
    seeks = arm == (estimand == "ATT")
    seekers, found = _nearest(score, stratum, ties, seeks, width, ratio, replace)
    if not len(found):
        raise DesignError("Nobody found a match. Widen the caliper, or match exactly on fewer columns.")

    focal, sets = np.unique(seekers, return_inverse=True)
    shares = 1 / np.bincount(sets)[sets]
    used = np.bincount(found, shares, len(rows))
    values = np.zeros(cohort.source.n_rows)
    values[rows], values[rows[focal]] = used * np.count_nonzero(used) / used.sum(), 1
    ids = np.argsort(np.argsort(rows[focal]))  # sets are numbered in the order of their seekers' rows
    members = (
        rows[np.append(focal, found)],
        np.append(ids, ids[sets]),
        np.append(np.ones(len(focal)), shares / used[found]),
    )
    order = np.argsort(members[1], kind="stable")

    def weights(part: Partition) -> Array:
        return part.per_person(np.where(fitted.sample.uses(part), values[part.layout.source_rows], 0))

    who, whom = ("treated", "controls") if estimand == "ATT" else ("controls", "treated")
    remarks = [
        f"Matched {len(focal):,} of {seeks.sum():,} {who} to {np.count_nonzero(used):,} of "
        f"{(~seeks).sum():,} {whom}, {'with' if replace else 'without'} replacement"
        + ("." if caliper is None else f", within {width:.4g} on the logit.")
    ]
    among = ""
    if unmatched := seeks.sum() - len(focal):
        among = f"among the {len(focal):,} of {seeks.sum():,} {who} who found a match"
        remarks.append(
            Note(f"Left unmatched: {unmatched:,} {who}. The estimate describes only the matched.", "weights")
        )
    if short := int((np.bincount(sets) < ratio).sum()):
        remarks.append(f"{count(short, 'set has', 'sets have')} fewer than {ratio} matches.")
    objection, gap = None, _shortfall(eta, focal, found, shares)
    remedies = [] if replace else [f"{setting('match', replace=True)}, to use a match again"]
    remedies += [
        "give a caliper" if caliper is None else "narrow the caliper",
        *(["match exactly on less"] if names else []),
    ]
    poor = (
        f"The scores of the {who} and of their matches differ by {gap:.2f} standard deviations, beyond "
        f"chance, which confounds the estimate. To get closer matches, {'; or '.join(remedies)}; or use "
        "cp.weigh."
    )
    if gap > _CLOSE and caliper is None and not replace:
        objection = f"The matches are poor. {poor}"
    elif gap:
        remarks.append(Note(poor, "weights", "problem" if gap > _CLOSE / 2 else "warning"))
    protocol = Protocol(cohort, (Source(fit, TREATMENT, method="matching"),), estimand)
    scheme = Scheme(
        protocol.excluding(lambda part: Status.UNMATCHED.where(weights(part) == 0)),
        Fixed(weights, "matching"),
        f"Matching weights for `{fitted.response.node.text}` ({estimand})",
        remarks=tuple(remarks),
        unstackable="matching",
        matched=MatchedSets(*(own[order] for own in members)),
        among=among,
        objection=objection,
    )
    return Weights(scheme)


def _shortfall(eta: Array, seekers: Array, found: Array, shares: Array) -> float:
    """How far the matches' scores fall short of the seekers', or 0 if chance could do as much."""
    scores = np.clip(eta, -30, 30)
    gap = abs(scores[seekers].mean() - shares @ scores[found] / shares.sum()) / max(scores.std(), 1e-300)
    return float(gap) if gap > 2 * np.sqrt(2 / len(seekers)) else 0.0


def plain_score(model: Model, what: str) -> ModelFit:
    """What a model holds, if its score can be matched or cut into classes."""
    fit = observed_fit(model)
    fit.need_binary(what)
    need_one_decision(fit, what)
    if fit.sampling:
        raise OptionError(f"{what} does not take sampling weights. Use cp.weigh.")
    return fit


def _nearest(
    score: Array, stratum: Array, ties: Array, seeks: Array, width: float, ratio: int, reuse: bool
) -> tuple[Array, Array]:
    """Greedy matches, as the seekers' and the matches' positions.

    The pool is sorted, so the nearest is the first free one on either side. Pointers that skip the
    taken ones, and shorten as they are followed, keep each search near constant time.
    """
    order = np.lexsort((ties, score, stratum))
    pool = order[~seeks[order]]
    starts = np.empty(len(score), dtype=int)
    starts[order] = np.cumsum(~seeks[order])
    seekers = np.flatnonzero(seeks)
    seekers = seekers[np.lexsort((ties[seekers], -score[seekers]))]
    # Position 0 and the last are sentinels in a stratum of their own.
    scores, strata = [0.0, *score[pool].tolist(), 0.0], [-1, *stratum[pool].tolist(), -1]
    down, up = list(range(len(scores))), list(range(len(scores)))
    lows = starts[seekers].tolist()
    highs = [low + 1 for low in lows]
    own_scores, own_strata = score[seekers].tolist(), stratum[seekers].tolist()
    matches: list[tuple[int, int]] = []
    for _ in range(ratio):
        for i, (value, group) in enumerate(zip(own_scores, own_strata, strict=True)):
            low, high = lows[i], highs[i]
            while down[low] != low:
                down[low] = down[down[low]]
                low = down[low]
            while up[high] != high:
                up[high] = up[up[high]]
                high = up[high]
            below = value - scores[low] if strata[low] == group else np.inf
            above = scores[high] - value if strata[high] == group else np.inf
            if min(below, above) > min(width, 1e300):
                continue
            chosen = low if below <= above else high
            matches.append((i, chosen - 1))
            lows[i], highs[i] = low - (chosen == low), high + (chosen == high)
            if not reuse:
                down[chosen], up[chosen] = chosen - 1, chosen + 1
    who, whom = np.array(matches, dtype=int).reshape(-1, 2).T
    return seekers[who], pool[whom]
