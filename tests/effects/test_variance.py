"""The stacked variance against delicatessen, and against differentiating the whole analysis."""

import delicatessen
import numpy as np
import polars as pl
import pytest
from delicatessen.estimating_equations import ee_aipw
from public_data import lalonde
from support import PANEL, RIGHT, close, people

import counterpoise as cp


def test_aipw_agrees_with_delicatessen():
    table = lalonde().assign(age=lambda d: d.age / 10, re78=lambda d: d.re78 / 1000)
    a, y, x = (
        table.treat.to_numpy(),
        table.re78.to_numpy(),
        np.column_stack([np.ones(len(table)), table.age, table.married]),
    )
    crossed = [np.hstack([x, x * arm]) for arm in (a[:, None], 1, 0)]
    oracle = delicatessen.MEstimator(lambda theta: ee_aipw(theta, y, a, x, *crossed), np.zeros(12))
    oracle.estimate(deriv_method="exact")
    found = cp.effect(cp.weigh(cp.fit("treat ~ age + married", table)), "re78", adjust="age + married").table
    close(found["estimate"], oracle.theta[[1, 2, 0]])
    close(found["std_error"], np.sqrt(np.diag(oracle.variance))[[1, 2, 0]])


def jackknifed(analysis, table):
    """Standard errors from the estimate's numerical derivative in each person's sampling weight."""

    def run(person, change):
        return analysis(table.with_columns(w=pl.col("w") * (1 + change * (pl.col("id") == person))))[
            "estimate"
        ].to_numpy()

    slopes = [(run(person, 1e-4) - run(person, -1e-4)) / 2e-4 for person in table["id"].unique()]
    return np.sqrt(np.sum(np.square(slopes), axis=0))


def long_weights(table, loss="lost", **options):
    model = cp.fit("a ~ t + l", table, **PANEL, sampling_weights="w", **options)
    return cp.weigh(model, stabilize="~ 1") * cp.weigh_censoring(
        cp.fit(f"{loss} ~ l", model, sampling_weights="w"), stabilize="~ 1"
    )


def short_weights(table, formula="a ~ x", family="binomial", **options):
    return cp.weigh(cp.fit(formula, table, sampling_weights="w", family=family), **options)


LONG = cp.simulate(45, times=3, censoring=True, seed=4)
EVENTS = cp.simulate(70, times=3, outcome="event", censoring=True, seed=4).drop_nulls()
SHORT = (
    people(45, seed=1).with_row_index("id").with_columns(d=pl.col("y").abs().round(), e=pl.col("id") % 3 > 0)
)
CASES = {
    "contrast": (
        LONG,
        lambda t: cp.contrast(cp.msm("y ~ t + cum(a) * baseline(age)", long_weights(t))).table,
    ),
    "curves": (
        EVENTS,
        lambda t: (
            cp.risk_curves(
                cp.msm("event ~ t + a + baseline(age)", long_weights(t, "dropout(event)"), family="binomial")
            ).table
        ),
    ),
    "cox": (SHORT, lambda t: cp.msm("e ~ a + z", short_weights(t), family="cox", duration="d").table),
    "cox curves": (
        SHORT,
        lambda t: cp.risk_curves(
            cp.msm("e ~ a + baseline(z)", short_weights(t), family="cox", duration="d")
        ).comparisons.filter(measure="restricted_mean"),
    ),
    "kaplan-meier": (
        SHORT,
        lambda t: cp.kaplan_meier(short_weights(t, estimand="ATO"), "d", "e").table.filter(pl.col("d") < 3),
    ),
    "aipw att": (
        SHORT,
        lambda t: cp.effect(short_weights(t, estimand="ATT"), "e", adjust="a + x", by="z").table,
    ),
    "overlap contrast": (
        SHORT,
        lambda t: cp.contrast(cp.msm("y ~ a * x", short_weights(t, estimand="ATO")), 1, 0).table,
    ),
    "dose": (SHORT, lambda t: cp.msm("y ~ x", short_weights(t, "x ~ z", "gaussian")).table),
    "repeated dose": (
        LONG.drop_nulls().filter(pl.len().over("id") == 3),
        lambda t: (
            cp.msm(
                "y ~ t + cum(l)",
                cp.weigh(cp.fit("l ~ sex", t, **PANEL, sampling_weights="w", family="gaussian")),
            ).table
        ),
    ),
    "arms": (SHORT, lambda t: cp.effect(short_weights(t, "g ~ x", "multinomial", estimand="ATM"), "y").table),
    "poisson": (SHORT, lambda t: cp.msm("d ~ a", short_weights(t, method="cbps"), family="poisson").table),
}


@pytest.mark.parametrize("name", CASES)
def test_the_stacked_variance_is_the_derivative_of_the_analysis(name):
    table, analysis = CASES[name]
    table = table.with_columns(w=1 + pl.col("id") % 3 / 2)
    close(analysis(table)["std_error"], jackknifed(analysis, table), 1e-5)


def test_clipped_rows_do_not_move_with_the_model():
    weights = cp.truncate(cp.weigh(cp.fit("a ~ x", people(501))), (0.499999, 0.500001))
    close(
        *(cp.msm("y ~ a", weights, variance=kind).table["std_error"] for kind in ("stacked", "robust")), 2e-3
    )


@pytest.mark.parametrize("variance", ["stacked", "robust"])
def test_a_cluster_of_copies_counts_once(variance):
    table = people(300).with_row_index("home")
    once, twice = (cp.weigh(cp.fit("a ~ x", rows)) for rows in (table, pl.concat([table, table])))
    close(
        cp.effect(twice, "y", cluster="home", variance=variance).table["std_error"],
        cp.effect(once, "y", variance=variance).table["std_error"],
    )


def test_the_bootstrap_is_seeded_and_near_the_stacked_variance():
    weights = cp.weigh(cp.fit(RIGHT, cp.simulate(600, times=3, seed=1), **PANEL))
    formula = "y ~ C(t) + cum(a) + age"
    results = [cp.msm(formula, weights), cp.msm(formula, weights, variance="bootstrap", replicates=250)]
    close(*(result.table["std_error"] for result in results), 0.15)
    close(*(cp.contrast(result).table["std_error"] for result in results), 0.15)
    errors = [
        cp.msm(formula, weights, variance="bootstrap", replicates=10, seed=seed).table["std_error"][0]
        for seed in (1, 1, 2)
    ]
    assert errors[0] == errors[1] != errors[2]


def test_failed_replicates_are_counted():
    table = people(60, seed=3).with_columns(rare=pl.int_range(pl.len()) < 7)
    weights = cp.weigh(cp.fit("a ~ x + rare", table), method="entropy", estimand="ATT")
    with pytest.raises(cp.FitError, match=r"\d+ of 50 bootstrap replicates failed"):
        cp.effect(weights, "y", variance="bootstrap", replicates=50)
    assert "0 of 20 replicates failed" in repr(
        cp.effect(cp.weigh(cp.fit("a ~ x", people())), "y", variance="bootstrap", replicates=20)
    )


def test_the_bootstrap_moves_the_overlap_population():
    table = people(800).with_columns(y=pl.col("y") + 6 * pl.col("a") * pl.col("x"))
    weights = cp.weigh(cp.fit("a ~ x", table), estimand="ATO")
    results = cp.msm("y ~ a * x", weights), cp.msm("y ~ a * x", weights, variance="bootstrap", replicates=400)
    close(*(cp.contrast(own, 1, 0).table["std_error"][-1] for own in results), 0.08)
