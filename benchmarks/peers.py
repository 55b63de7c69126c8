"""Counterpoise beside its peers, in one run, with a check that the answers agree."""

import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from cohorts import PANEL, by_time, free_slopes, one_decision, timed, visits
from glum import GeneralizedLinearRegressor

import counterpoise as cp

NHEFS = (
    "qsmk ~ sex + race + age + I(age**2) + C(education) + smokeintensity + I(smokeintensity**2) + smokeyrs"
    " + I(smokeyrs**2) + C(exercise) + C(active) + wt71 + I(wt71**2)"
)


def row(job, ours, peer, theirs, target):
    print(f"| {job} | {ours:.3g} | {peer} | {theirs:.3g} | {theirs / ours:.3g}× | {target}× |", flush=True)


def cost(job, ours, unit, target, of="units"):
    print(
        f"| {job} | {ours:.3g} | yardstick | {unit:.3g} | {ours / unit:.2g} {of} | at most {target} |",
        flush=True,
    )


def agree(ours, theirs, tolerance=2e-3):
    """The peers stop at their default tolerances, which are far looser than ours."""
    gap = np.abs(np.asarray(ours) - np.asarray(theirs)).max()
    assert gap < tolerance, f"the answers differ by {gap}"


def ours(formula, table, **options):
    def job():
        model = cp.fit(formula, table, **options)
        return model, model.table

    seconds, (model, _) = timed(job)
    return seconds, model.predict()


def against_glum(formula, table):
    seconds, model = timed(
        lambda: GeneralizedLinearRegressor(family="binomial", formula=formula, drop_first=True).fit(table)
    )
    return seconds, model.predict(table)


def slopes():
    table, names = visits(1_000_000, 20, 15)
    formula, job = free_slopes(names), "Free slopes: 1M rows, 20 times, 15 predictors"
    seconds, scores = ours(formula, table, **PANEL)
    unit, fits = timed(lambda: by_time(table, names))
    agree(scores[table.t == 7], fits[7].predict_proba(table[table.t == 7][names].to_numpy(float))[:, 1])
    row(job, seconds, "scikit-learn by time", unit, 3)
    theirs, predicted = against_glum(formula, table)
    agree(scores, predicted)
    row(job, seconds, "glum", theirs, 100)
    theirs, fitted = timed(lambda: smf.logit(formula, table).fit(disp=0))
    agree(scores, fitted.predict(), 1e-9)
    agree(np.sort(cp.fit(formula, table, **PANEL).table["std_error"]), np.sort(fitted.bse), 1e-9)
    row(job, seconds, "statsmodels", theirs, 300)
    del fitted
    tracemalloc.start()
    cp.fit(formula, table, **PANEL).table  # noqa: B018
    peak, used = tracemalloc.get_traced_memory()[1], table[["id", "t", "a", *names]].memory_usage().sum()
    tracemalloc.stop()
    cost("Its peak extra memory, MB", peak / 1e6, used / 1e6, 2, "× the columns")


def common():
    table, names = visits(1_000_000, 20, 15)
    formula = f"a ~ C(t) + {' + '.join(names)}"
    (seconds, scores), (theirs, predicted) = ours(formula, table, **PANEL), against_glum(formula, table)
    agree(scores, predicted)
    row("Common slopes, same data", seconds, "glum", theirs, 5)


def wide():
    table, names = one_decision(2_000_000, 40)
    formula, job = f"a ~ {' + '.join(names)}", "One decision: 2M rows, 40 columns"
    seconds, scores = ours(formula, table)
    theirs, model = timed(lambda: GeneralizedLinearRegressor(family="binomial").fit(table[names], table.a))
    agree(scores, model.predict(table[names]))
    row(job, seconds, "glum", theirs, 3)
    theirs, (model,) = timed(lambda: by_time(table, names))
    agree(scores, model.predict_proba(table[names].to_numpy())[:, 1])
    row(job, seconds, "scikit-learn", theirs, 3)


def sites():
    table, names = one_decision(500_000, 10, sites=400)
    formula = f"a ~ {' + '.join(names)} + site"
    (seconds, scores), (theirs, predicted) = ours(formula, table), against_glum(formula, table)
    agree(scores, predicted, 2e-2)
    row("A 400-level site: 500,000 rows", seconds, "glum", theirs, 2)


def nhefs():
    table = pd.read_csv(Path(__file__).parents[1] / "examples/nhefs.csv")
    seconds, scores = ours(NHEFS, table)
    theirs, fitted = timed(lambda: smf.logit(NHEFS, table).fit(disp=0))
    agree(scores, fitted.predict(), 1e-9)
    row("NHEFS fit", seconds, "statsmodels", theirs, 2)

    def loop():
        random, draws = np.random.default_rng(0), []
        for _ in range(1000):
            sample = table.iloc[random.integers(len(table), size=len(table))]
            score = smf.logit(NHEFS, sample).fit(disp=0).predict()
            draws.append(
                smf.wls("wt82_71 ~ qsmk", sample, weights=1 / np.where(sample.qsmk, score, 1 - score))
                .fit()
                .params["qsmk"]
            )
        return np.std(draws)

    seconds, result = timed(
        lambda: (
            cp.msm(
                "wt82_71 ~ qsmk", cp.weigh(cp.fit(NHEFS, table)), variance="bootstrap", replicates=1000
            ).table
        )
    )
    theirs, error = timed(loop)
    agree(result["std_error"][1], error, 0.05)
    row("NHEFS, 1,000 bootstrap replicates", seconds, "statsmodels", theirs, 10)


def pipeline():
    table, names = visits(200_000, 10, 10)

    def job():
        weights = cp.weigh(cp.fit(free_slopes(names), table, **PANEL))
        return weights.model.table, cp.balance(weights).table, cp.msm("y ~ C(t) + cum(a)", weights).table

    cost(
        "Fit, weights, balance, MSM: 20,000 people, 10 times",
        timed(job)[0],
        timed(lambda: by_time(table, names))[0],
        3,
    )


def many_times():
    seconds = [
        ours(free_slopes(names), table, **PANEL)[0]
        for table, names in (visits(2_000_000, times, 30) for times in (365, 20))
    ]
    cost("365 times, 30 free slopes, 2M rows", *seconds, 3, "× 20 times")


def checks():
    table, names = visits(1_000_000, 20, 15)
    unit = timed(lambda: by_time(table, names))[0]

    def fresh():
        return cp.weigh(cp.fit(free_slopes(names) + " + lag(a) + age:sex", table, **PANEL))

    def after(job):
        return min(
            timed(lambda weights=weights: job(weights), most=1)[0] for weights in (fresh() for _ in range(3))
        )

    cost("`diagnose`: 1M rows, 20 times, 15 predictors", after(cp.diagnose), unit, 4)
    cost(
        "A whole MSM with its stacked variance, same data",
        after(lambda weights: cp.msm("y ~ C(t) + cum(a)", weights).table),
        unit,
        1,
    )


def searching():
    table, names = one_decision(100_000, 30)
    table["a"] = np.random.default_rng(1).binomial(
        1, 1 / (1 + np.exp(0.5 - 0.5 * table.x0 - 0.4 * table.x1 * table.x2 - 0.3 * table.x3 * table.x4))
    )
    model = cp.fit(f"a ~ {' + '.join(names)}", table)
    seconds, found = timed(lambda: cp.search(model))
    assert set(found.added) == {"x1:x2", "x3:x4"}
    cost("`search`: 30 covariates, 100,000 rows", seconds, timed(lambda: by_time(table, names))[0], 25)


def designs():
    table, names = one_decision(1_000_000, 30)
    model = cp.fit(f"a ~ {' + '.join(names)}", table)
    cost(
        "Entropy balancing: 1M rows, 30 terms",
        timed(lambda: cp.weigh(model, method="entropy"))[0],
        timed(lambda: by_time(table, names))[0],
        1,
    )
    tenth = cp.fit(model.formula, table[:100_000])
    cost(
        "Matching: 1M rows",
        *(timed(lambda own=own: cp.match(own, caliper=0.2))[0] for own in (model, tenth)),
        12,
        "× 100,000 rows",
    )


JOBS = [slopes, common, wide, sites, nhefs, pipeline, many_times, checks, searching, designs]


def main(names=()):
    warnings.simplefilter("ignore")
    print("| Job | Ours (s) | Against | Its time (s) | Result | Target |\n|---|--:|---|--:|--:|--:|")
    for job in JOBS:
        if not names or job.__name__ in names:
            job()
