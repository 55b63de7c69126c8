"""Other ways to write the same analysis. Each gives three estimates, or None where it does not apply."""

import operator
import tempfile
from dataclasses import replace
from functools import reduce
from itertools import accumulate

import numpy as np
import polars as pl

import counterpoise as cp


def estimates(analysis, estimator):
    return estimator.run(analysis.study, analysis.weights())["estimate"].to_numpy()


def swap(analysis):
    if analysis.study.entry == "delayed" and not analysis.study.decides_once:
        return None  # the time before entry counts as 0, so the arms are not symmetric
    return replace(analysis, data=analysis.data.with_columns(a=1 - pl.col("a")), swapped=True)


def unswap(values):
    return np.array([values[1], values[0], -values[2]])


def swapped_arms(analysis, estimator):
    mirrored = swap(analysis)
    return unswap(estimates(mirrored, estimator)) if mirrored else None


def relabelled_arms(analysis, estimator):
    data = analysis.data.with_columns(pl.col("a").replace_strict({1: "drug", 0: "usual care"}))
    return estimates(replace(analysis, data=data, treated="drug"), estimator)


def terms_as_columns(analysis, estimator):
    data = analysis.data.with_columns(
        square=pl.col("x") ** 2, previous=pl.col("a").shift(fill_value=0).over("id")
    )
    return estimates(replace(analysis, data=data, square="square", previous="previous"), estimator)


def filtered_rows(analysis, estimator):
    data = analysis.data.filter(pl.col("eligible") == 1, pl.col("period") >= 0)
    if data.height == analysis.data.height:
        return None
    return estimates(replace(analysis, data=data, filtered=True), estimator)


def repeated_people(analysis, estimator):
    if analysis.study.sampling == "none":
        return None
    copies = [analysis.data.filter(pl.col("w") > k).with_columns(id=3 * pl.col("id") + k) for k in range(3)]
    return estimates(replace(analysis, data=pl.concat(copies), repeated=True), estimator)


def _saved(weights):
    with tempfile.TemporaryDirectory() as folder:
        weights.save(f"{folder}/weights.parquet")
        return pl.read_parquet(f"{folder}/weights.parquet")["weight"].to_numpy()


def saved_and_given_back(analysis, estimator):
    if estimator.copies:
        return None  # copies need the models' probabilities, which saved weights do not hold
    if analysis.study.outcome == "kept_stated":
        return None  # kind="event" refits the weight models, so the saved weights are not those used
    # Multiplying can refit a loss model to those who are left, so factors are read off the running product.
    so_far = analysis.data["w"].to_numpy() if analysis.study.sampling == "weighted" else 1
    factors, given = analysis.factors(), []
    products = accumulate((weights for weights, _ in factors), operator.mul)
    for (weights, when), product in zip(factors, map(_saved, products), strict=True):
        values = np.divide(product, so_far, out=np.zeros(len(product)), where=so_far > 0)
        given.append(cp.from_values(weights.model, values, when=when))
        so_far = product
    return estimator.run(analysis.study, reduce(operator.mul, given))["estimate"].to_numpy()


def saved_and_redone_by_hand(analysis, estimator):
    study = analysis.study
    if not estimator.plain or study.outcome == "kept_stated":
        return None
    if estimator.copies and study.entry == "delayed":
        return None  # a late entrant's numerator starts at entry in the saved weights, and not in the copies'
    rows = analysis.data.with_columns(
        weight=_saved(analysis.weights()), dose=pl.col("a").cum_sum().over("id")
    )
    share = pl.col("a") if study.decides_once else pl.col("dose") / (pl.col("period") + 1)
    treated, untreated = (_by_hand(study, rows.filter(share == arm, pl.col("weight") > 0)) for arm in (1, 0))
    return [treated, untreated, treated - untreated]


def _by_hand(study, rows):
    """The weighted mean at the last time, or the product-limit risk, of those who follow one strategy."""
    weight, events = pl.col("weight").sum(), (pl.col("weight") * pl.col("y")).sum()
    time = "years" if study.outcome == "duration" else "period"
    sums = rows.group_by(time).agg(weight=weight, events=events).sort(time)
    at_risk = sums["weight"].cum_sum(reverse=True) if study.outcome == "duration" else sums["weight"]
    means = (sums["events"] / at_risk).to_numpy()
    return 1 - np.prod(1 - means) if study.has_event else means[-1]


REWRITES = (
    swapped_arms,
    relabelled_arms,
    terms_as_columns,
    filtered_rows,
    repeated_people,
    saved_and_given_back,
    saved_and_redone_by_hand,
)
