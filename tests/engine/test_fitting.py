"""Aliasing, limits, and the shortcuts that large cohorts take."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import PANEL, RIGHT, by_term, close, people

import counterpoise as cp


def test_free_slopes_equal_separate_fits(visits):
    model = cp.fit("a ~ C(t) * (l + age * sex)", visits, **PANEL)
    separate = [cp.fit("a ~ l + age * sex", visits.filter(t=t)) for t in range(4)]
    close(model.loglik, sum(own.loglik for own in separate), 1e-12)
    close(model.predict().reshape(-1, 4).T, [own.predict() for own in separate], 1e-9)
    close(
        cp.odds_ratios(model, "l").table["std_error"],
        [by_term(own, "std_error")["l"] for own in separate],
        1e-9,
    )


def test_a_large_fit_keeps_full_precision():
    table = cp.simulate(30_000, times=5, noise=2)
    model = cp.fit("a ~ t * l + x1 + x2 + age", table, **PANEL)
    expected = smf.logit("a ~ t * l + x1 + x2 + age", table.to_pandas()).fit(disp=0, tol=1e-13)
    close([by_term(model)[name] for name in expected.params.index], expected.params, 1e-9, 1e-12)
    close([by_term(model, "std_error")[name] for name in expected.params.index], expected.bse, 1e-9, 0)


def test_robust_errors_are_clustered_by_person(visits):
    expected = smf.logit("a ~ l + age", visits.to_pandas()).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": visits["id"].to_numpy(), "use_correction": False}
    )
    close(cp.fit("a ~ l + age", visits, **PANEL, variance="robust").table["std_error"], expected.bse)


def test_aliased_columns_are_named():
    table = people().with_columns(
        copy=pl.col("x") * 3 + 1e5, constant=7, z=pl.col("z") * (pl.col("g") != "c")
    )
    model = cp.fit("a ~ x + copy + constant + g * z", table)
    assert model.aliased == ["copy", "constant", "g[T.c]:z"]
    assert model.rank == 6
    close(model.table.drop_nulls()[:, 1:], cp.fit("a ~ x + g + z + I(z * (g == 'b'))", table).table[:, 1:])


def test_a_time_with_no_treatment_goes_to_its_limit(visits):
    table = visits.with_columns(a=pl.col("a") * (pl.col("t") != 2))
    model = cp.fit("a ~ C(t) * l", table, **PANEL)
    assert not model.predict()[table["t"] == 2].any()
    assert cp.odds_ratios(model, "l").table["estimate"].is_null().to_list() == [False, False, True, False]
    assert "everyone at time 2" in repr(model)
    result = cp.msm("y ~ C(t) + cum(a)", cp.weigh(model))
    assert cp.contrast(result, [1, 1, 0, 1], "never").table["estimate"].is_finite().all()
    with pytest.raises(cp.DesignError, match="at time 2"):
        cp.contrast(result, "always", "never")


@pytest.mark.parametrize("n", [400, 80_000])
@pytest.mark.parametrize("level", ["a", "c"])
def test_a_cell_with_one_arm_goes_to_its_limit(n, level):
    table = people(n).with_columns(a=pl.max_horizontal("a", pl.col("g") == level))
    model, inside = cp.fit("a ~ x + g", table), (table["g"] == level).to_numpy()
    rest = cp.fit("a ~ x + g", table.filter(~inside))
    assert (model.predict()[inside] == 1).all()
    close(model.predict()[~inside], rest.predict(), 1e-9)
    close(by_term(model, "std_error")["x"], by_term(rest, "std_error")["x"], 1e-9)
    assert by_term(model)["g[T.c]"] is None
    assert f"g = {level}" in repr(model)


def test_complete_separation_is_refused():
    with pytest.raises(cp.FitError, match="Complete separation"):
        cp.fit("a ~ x + z", people().with_columns(a=pl.col("x") + pl.col("z") > 0.3))


@pytest.mark.parametrize("seed", range(12))
def test_sparse_free_slopes_reach_the_supremum(seed):
    table = cp.simulate(25, times=8, noise=2, seed=seed).with_columns(a=pl.col("a") * (pl.col("x2") > 0))
    model, total = cp.fit("a ~ C(t) * (l + x1 + sex)", table, **PANEL), 0
    for t in range(8):
        rows = table.filter(t=t)
        from sklearn.linear_model import LogisticRegression

        if rows["a"].n_unique() == 2:
            fitted = LogisticRegression(C=1e10, tol=1e-12, max_iter=10_000).fit(
                rows["l", "x1", "sex"].to_numpy(), rows["a"]
            )
            total += fitted.predict_log_proba(rows["l", "x1", "sex"].to_numpy())[
                np.arange(25), rows["a"]
            ].sum()
    assert total - 1e-9 <= model.loglik < total + 1e-3


def test_multinomial_agrees_with_statsmodels_and_has_limits():
    table = people()
    expected = sm.MNLogit(table["g"].to_numpy(), sm.add_constant(table["x", "a"].to_numpy())).fit(disp=0)
    model = cp.fit("g ~ x + a", table, family="multinomial")
    close(model.table["estimate"], expected.params.T.ravel())
    close(model.table["std_error"], expected.bse.T.ravel())
    barred = cp.fit("g ~ x + z", table.remove(g="a", z=1), family="multinomial")
    assert barred.predict(pl.DataFrame({"x": [0.0], "z": [1]}))[0, 0] == 0


def test_five_hundred_times_give_finite_weights():
    weights = cp.weigh(
        cp.fit("a ~ C(t) * lag(a) + l", cp.simulate(200, times=500, slopes=(0.1, 0.1)), **PANEL)
    )
    assert np.isfinite(weights.values).all()
    assert weights.model.rank == 1000


def test_poor_overlap_is_not_clipped():
    table = people().with_columns(
        a=pl.col("x") * 6 + pl.Series(np.random.default_rng(1).logistic(size=2000)) > 0
    )
    model = cp.fit("a ~ x", table)
    assert model.predict().min() < 1e-7
    assert "overlap" in cp.diagnose(cp.weigh(model)).table["check"]


def test_rows_at_risk_are_all_that_is_fitted(visits):
    table = visits.with_columns(a=pl.col("a").cum_max().over("id"))
    table = table.with_columns(l=pl.when(pl.col("a").shift(fill_value=0).over("id") == 0).then("l"))
    with pytest.raises(cp.DesignError, match="absorbing=True"):
        cp.fit("a ~ C(t) + age + lag(a)", table, **PANEL)
    model = cp.fit("a ~ C(t) + l", table, **PANEL, absorbing=True)
    close(model.table["estimate"], cp.fit("a ~ C(t) + l", table.drop_nulls("l")).table["estimate"])
    assert np.isnan(model.predict()).sum() == table["l"].null_count()
    with pytest.raises(cp.DesignError, match="never stops, but it does"):
        cp.fit(RIGHT, visits, **PANEL, absorbing=True)
