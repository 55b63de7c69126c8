"""When no correction is enough, so that an interval cannot be trusted."""

from __future__ import annotations

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.notes import Note
from counterpoise.protocol.outcomes import Outcome
from counterpoise.result import Array
from counterpoise.weighting.scheme import Scheme

_HEAVY_TAIL = 0.5  # beyond this index, weights have no finite variance
_ENOUGH_HEAVY = 30  # people among whom the squared weights are in effect shared
_LONGEST_TAIL = 3000
_FEW_EVENTS = _FEW_FOLLOWERS = 10


def doubt_heavy_weights(scheme: Scheme, outcome: Outcome) -> list[Note]:
    """A tail so long that the heaviest people are likely to be missing from the sample."""
    if scheme.matched:
        return []
    weighing, groups = scheme.weighing, _groups(scheme)

    def tails(part: Partition) -> tuple[Array, tuple[list[Array], ...]]:
        used = outcome.sample.uses(part)
        final = [weighing.values(part)[own] for own in groups(part) & used & ~part.lead(used, False)]
        return np.array([len(own) for own in final]), tuple(
            [np.sort(own)[-_LONGEST_TAIL - 1 :]] for own in final
        )

    sizes, heaviest = scheme.cohort.total(tails)
    index = max(_tail_index(np.concatenate(own), n) for n, own in zip(sizes, heaviest, strict=True))
    if index <= _HEAVY_TAIL:
        return []
    remedy = (
        'choose estimand="ATO", use cp.trim, or add an outcome model with adjust='
        if scheme.protocol.one_decision
        else (
            "shorten the follow-up, put baseline covariates in the numerator and the outcome model, or "
            "compare strategies that more people follow"
        )
    )
    text = (
        f"The interval cannot be trusted. The weights have so long a tail (an index of {index:.2f}, where "
        f"over {_HEAVY_TAIL} is too long) that the people who would matter most are likely to be missing "
        f"from the sample. To shorten it, {remedy}. cp.sensitivity shows how much the heaviest matter."
    )
    return [Note(text, "variance", "problem")]


def _tail_index(heaviest: Array, n: int) -> float:
    """Hill's estimate, from the largest of n weights; 0 if many people share the top."""
    length = int(min(n / 5, 3 * np.sqrt(n), _LONGEST_TAIL))
    if length < 5:
        return 0.0
    top = np.sort(heaviest)[-length - 1 :] / heaviest.max()
    if np.sum(top**2) ** 2 / np.sum(top**4) > _ENOUGH_HEAVY:
        return 0.0
    return float(np.log(top[1:] / top[0]).mean())


def doubt_few_followers(scheme: Scheme, when: int) -> list[Note]:
    """Sequential regressions can fit a few followers so closely that their residuals say nothing."""
    times = scheme.cohort.times
    table = scheme.table.filter(scheme.table[:, 0] == times.labels[when]) if times.name else scheme.table
    if table.is_empty() or table["ess"].to_numpy().min() >= _FEW_FOLLOWERS:
        return []
    text = (
        f"The interval cannot be trusted, because a strategy has in effect fewer than {_FEW_FOLLOWERS} "
        "followers. Leave adjust= out, or choose an earlier time=."
    )
    return [Note(text, "variance", "problem")]


def doubt_linear_risks(scheme: Scheme, outcome: Outcome) -> list[Note]:
    """A coefficient on the scale of risks does not know that it is a difference of proportions."""
    groups = _groups(scheme)

    def tally(part: Partition) -> Array:
        y, rows = outcome.values(part), outcome.sample.rows(part).index
        return np.asarray(
            np.array([y == 0, y == 1, (y != 0) & (y != 1)], dtype=float) @ groups(part)[:, rows].T
        )

    counts = scheme.cohort.total(tally)
    if counts[2].any() or counts[:2].min() >= _FEW_EVENTS * (1 + (counts.shape[1] == 1)):
        return []
    text = (
        f"The interval cannot be trusted, because `{outcome.node.text}` is 0 or 1 and hardly varies in some "
        "arm. Use cp.effect or cp.contrast, whose intervals are made for proportions."
    )
    return [Note(text, "variance", "problem")]


def _groups(scheme: Scheme) -> RowValues:
    """The rows of each group whose weights are compared with each other."""
    ledger, arms = scheme.ledger, np.arange(len(scheme.response.arms))[:, None]
    if ledger.one_decision and len(arms):
        return lambda part: ledger.arms(part) == arms
    return lambda part: np.ones((1, len(part)), dtype=bool)
