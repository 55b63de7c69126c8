"""Score statistics for terms that a model lacks, all from sums and with no refit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, log_ndtr

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.diagnostics.covariates import Covariates, product_name
from counterpoise.formula.expression import call, column, parse_expression
from counterpoise.formula.terms import Term
from counterpoise.models.fitted import Fitted
from counterpoise.result import Array

_SHORTLIST = 12
_MOST_TIMES_EXACT = 400


class Candidate(NamedTuple):
    """A term that might be added. `surprise` is minus the log of its p-value.

    `name` is its row in a balance table. A slope that changes over time has
    `shapes`: the surprise of what is left after nothing, a trend, and a cubic.
    """

    term: Term
    name: str
    surprise: float
    shapes: tuple[float, float, float] | None = None


def surprise(statistic: float, df: float) -> float:
    """Minus the log of a chi-squared p-value, without underflow."""
    if df < 1 or not statistic > 0:
        return 0.0
    p = float(chdtrc(df, statistic))
    cube_root = ((statistic / df) ** (1 / 3) - 1 + 2 / (9 * df)) / np.sqrt(2 / (9 * df))
    return float(-np.log(p)) if p > 1e-290 else max(float(-log_ndtr(-cube_root)), 668 + (statistic - df) / 10)


def channels(fitted: Fitted, part: Partition) -> tuple[Array, Array]:
    """Weighted residuals and their variances: one row, or one for each of several arms."""
    base, y, arms = fitted.sampling(part), fitted.observed(part), len(fitted.response.arms)
    if not arms:
        return (y - fitted.eta(part)) * base, fitted.variances(part) * base[None] ** 2
    shown = slice(arms == 2, None)
    shares = fitted.shares(part)[shown]
    return ((y == np.arange(arms)[shown, None]) - shares) * base, shares * (1 - shares) * base**2


def screen(cohort: Cohort, covariates: Covariates) -> tuple[list[Candidate], int]:
    """Promising main effects, products and time interactions, best first; and the number of looks."""
    fitted, crossed, (left, right) = covariates.fitted, covariates.crossed, covariates.pairs
    if not len(crossed):
        return [], 0
    sizes, totals = covariates.totals(cohort)
    centre = (totals.sum(axis=0) / sizes.sum())[crossed, None]

    def centred(block: Array) -> Array:
        own = block if len(crossed) == len(block) else block[crossed]
        own -= centre
        return own

    def blocks(part: Partition) -> Iterator[tuple[int, slice, Array]]:
        for group, rows, z in covariates.blocks(part):
            yield group, rows, centred(z)

    def sums(part: Partition) -> tuple[Array, Array]:
        residuals, variances = part.remember(blocks, "channels", lambda: channels(fitted, part))
        grams = np.zeros((len(residuals), 4, len(crossed), len(crossed)))
        by_time = np.zeros((len(residuals), covariates.n_groups, 8, len(crossed)))
        for group, rows, z in blocks(part):
            squares = z * z
            for c, (r, v) in enumerate(zip(residuals[:, rows], variances[:, rows], strict=True)):
                seen, lifted = r * r, squares * np.abs(r)
                grams[c] += [(z * r) @ z.T, (z * v) @ z.T, (squares * v) @ squares.T, lifted @ lifted.T]
                each = np.array([r, v, seen])
                by_time[c, group, :3] += each.sum(axis=1)[:, None]
                by_time[c, group, 3:6] += each @ z.T
                by_time[c, group, 6:] += each[1:] @ squares.T
        return grams, by_time

    grams, by_time = cohort.total(sums)
    r1, v1, s1, rz, vz, sz, vzz, szz = np.moveaxis(by_time, 2, 0)
    # Allowing for the intercept alone overstates each variance, so these statistics err low.
    score, mean, square, seen = (
        np.hstack([mains.sum(axis=1), grams[:, i][:, left, right]])
        for i, mains in enumerate((rz, vz, vzz, szz))
    )
    # A score that rests on a few surprising rows is far from normal. Their squared residuals then exceed
    # the variance that the model expects, so the larger of the two is used, and k rows count for about k.
    score_share = np.sqrt(square / np.maximum(np.maximum(square, seen), 1e-300))
    total = v1.sum(axis=1)[:, :1]
    variance, score = square - mean**2 / total, score - mean / total * r1.sum(axis=1)[:, :1]
    score = score * score_share
    rough = np.where(variance > 1e-9 * square, score**2 / np.maximum(variance, 1e-300), 0).max(axis=0)
    best = np.argsort(-rough, kind="stable")[:_SHORTLIST]
    factors = np.array([(j, -1) for j in range(len(crossed))] + list(zip(left, right, strict=True)))[best]
    statistics, overlaps = rough[best], None
    solution, space = fitted.solution, fitted.problem.space
    if solution and space.k == 1 and fitted.problem.weights is None:

        def against_model(part: Partition) -> Array:
            """Each shortlisted term's, and each column's, weighted products with the model's predictors."""
            variances, found = (
                part.remember(blocks, "channels", lambda: channels(fitted, part))[1][0],
                np.zeros((len(part.times), len(best) + len(crossed) + 1, 1, space.q)),
            )
            for block in fitted.design.matrix(part).blocks:
                values = np.empty((found.shape[1], block.dense.shape[1]))
                z = values[len(best) :]
                z[:-1], z[-1] = centred(covariates.block(part, block.rows)), 1
                for own, (i, j) in zip(values, factors, strict=False):
                    np.multiply(z[i], z[j], out=own)
                found[block.time, :, 0] += block.project(values, variances[block.rows])
            return found

        found = cohort.total(against_model)
        whitened = solution.inverse.whiten(space.reduce(found[:, : len(best)])) / np.sqrt(fitted.dispersion)
        left_over = square[0, best] - (whitened**2).sum(axis=1)
        statistics = np.where(
            left_over > 1e-7 * square[0, best], score[0, best] ** 2 / np.maximum(left_over, 1e-300), 0
        )
        overlaps = found[:, len(best) :]

    def factor(j: int) -> Term:
        return (covariates.factor(covariates.columns[crossed[j]].variable),)

    names, candidates = [covariates.columns[j].name for j in crossed], []
    for (i, j), statistic in zip(factors.tolist(), statistics, strict=True):
        term = (
            factor(i)
            if j < 0
            else (parse_expression(f"I({factor(i)[0].source} ** 2)"),)
            if i == j
            else factor(i) + factor(j)
        )
        name = names[i] if j < 0 else product_name(names[i], names[j])
        candidates.append(Candidate(term, name, surprise(statistic, 1)))
    # A fit leaves no score for a variable that it holds, so that is no look.
    held = sum(factor(j) in fitted.design.formula.terms for j in range(len(crossed))) if solution else 0
    looks = max(rough.size - held * len(grams), 1) * len(grams)
    if not covariates.pooled:
        free = {
            p[0][0]
            for p, shape in zip(fitted.design.predictors, space.shapes, strict=False)
            if len(p) == 1 and shape.is_free
        }
        for j in (j for j in range(len(crossed)) if factor(j)[0] not in free):
            with np.errstate(all="ignore"):  # centred within each time, so that only the slope is tested
                means = np.nan_to_num(vz[..., j] / v1[..., j])
            slopes, information = (
                rz[..., j] - means * r1[..., j],
                np.maximum(vzz[..., j] - means * vz[..., j], 0),
            )
            observed = szz[..., j] - 2 * means * sz[..., j] + means**2 * s1[..., j]
            information = np.where(information > 1e-9 * vzz[..., j], information, 0)
            shared = None
            if overlaps is not None and solution and space.n_times <= _MOST_TIMES_EXACT:
                own, rows = (
                    overlaps[:, j, 0] - means[0, :, None] * overlaps[:, -1, 0],
                    np.zeros((len(cohort.times), space.size)),
                )
                for time in np.flatnonzero(space.active).tolist():
                    touched, values = space.at_time(time, own[time])
                    rows[time, touched] = values
                shared = solution.inverse.whiten(rows) / np.sqrt(fitted.dispersion)
            shapes, overall = max(
                (
                    _time_shapes(*own, shared, cohort.times.numbers)
                    for own in zip(slopes, information, observed, strict=True)
                ),
                key=lambda found: found[1],
            )
            candidates.append(
                Candidate((call("C", column(cohort.time or "")), *factor(j)), names[j], overall, shapes)
            )
            looks += 2 * len(grams)
    return sorted(candidates, key=lambda candidate: -candidate.surprise), looks


def _time_shapes(
    score: Array, information: Array, observed: Array, shared: Array | None, times: Array
) -> tuple[tuple[float, float, float], float]:
    """The surprise in a slope's changes: overall, beyond a trend and beyond a cubic; and at its best.

    `information` is the variance of each time's score under the model, and `observed` is its sum of squares.
    """
    used = information > 0
    if used.sum() < 2:
        return (0, 0, 0), 0
    score, information, observed = score[used], information[used], observed[used]
    spread = (times[used] - times[used].mean()) / times[used].std()

    def test(variances: Array, degree: int | None) -> Array:
        """The statistic, and its degrees of freedom, for a polynomial over time or else for free slopes."""
        root, covariance = np.sqrt(variances), np.eye(len(score))
        if shared is not None:
            covariance -= (shared[used] / root[:, None]) @ (shared[used] / root[:, None]).T
        basis = np.eye(len(score))
        if degree is not None:
            basis = np.linalg.qr(root[:, None] * np.vander(spread, degree + 1))[0]
        values, vectors = np.linalg.eigh(basis.T @ covariance @ basis)
        kept = values > 1e-7
        return np.array(
            [((vectors[:, kept].T @ basis.T @ (score / root)) ** 2 / values[kept]).sum(), kept.sum()]
        )

    # Free slopes rest on each time alone, so each takes its larger variance. A trend rests on them all.
    cautious = np.maximum(information, observed)
    free = test(cautious, None)
    after = [surprise(*(free - test(cautious, degree))) for degree in (0, 1, 3)]
    statistic, df = test(information, 1) - test(information, 0)
    contrast = (spread - np.average(spread, weights=information)) ** 2
    excess = max(contrast @ observed / (contrast @ information), 1)
    return (after[0], after[1], after[2]), max(after[0], surprise(statistic / excess, df))
