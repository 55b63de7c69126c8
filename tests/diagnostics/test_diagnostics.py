"""Wrong models are caught and named, and right ones are left alone."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from support import PANEL, RIGHT, close, people

import counterpoise as cp
from counterpoise.diagnostics import distributions

COMMON = "a ~ C(t) + l + lag(a) + age * sex"


def problems(weights):
    return cp.diagnose(weights).table.filter(severity="problem")["message"].to_list()


@pytest.mark.parametrize("seed", range(5))
def test_the_verdict(seed):
    table = cp.simulate(2000, seed=seed)
    assert "add `C(t):l`" in problems(cp.weigh(cp.fit(COMMON, table, **PANEL)))[0]
    assert "add `age:sex`" in problems(cp.weigh(cp.fit(RIGHT.replace("age *", "age +"), table, **PANEL)))[0]
    for stabilize in (True, False):
        assert not problems(cp.weigh(cp.fit(RIGHT, table, **PANEL), stabilize=stabilize))


def test_a_clean_verdict_claims_no_more_than_it_checked():
    assert "No data can show" in repr(cp.diagnose(cp.weigh(cp.fit("a ~ x + z + g", people()))))


def test_a_wrong_common_slope_is_flagged_at_its_times():
    weights = cp.weigh(cp.fit(COMMON, cp.simulate(4000, slopes=(0.8, -0.8)), **PANEL))
    assert abs(weights.values.mean() - 1) < 0.02
    assert cp.balance(weights).table.filter("flagged", term="l")["t"].to_list() == [0, 1, 3, 4]
    assert "times 0 to 1, 3 to 4" in problems(weights)[0]


@pytest.mark.parametrize("stabilize", [True, False, "~ C(t) * lag(a) + sex"])
def test_a_right_model_is_balanced_whatever_the_numerator(stabilize):
    weights = cp.weigh(cp.fit(RIGHT, cp.simulate(40_000, times=3), **PANEL), stabilize=stabilize)
    assert cp.balance(weights, history=2).table["smd"].abs().max() < 0.04


def test_many_looks_do_not_raise_flags():
    weights = cp.weigh(cp.fit(RIGHT + " + x1 + x2", cp.simulate(1000, times=12, noise=2), **PANEL))
    table = cp.balance(weights, by="sex", interactions=True).table
    assert (table["smd"].abs() > 0.1).sum() > 50
    assert not table["flagged"].any()


def test_subgroups_equal_separate_tables_and_one_arm_is_shown():
    table = people().with_columns(
        h=pl.when(pl.col("a") == 1, pl.col("x") > 1.5).then(pl.lit("lone")).otherwise("g")
    )
    weights = cp.weigh(cp.fit("a ~ x + z", table))
    found, inside = cp.balance(weights, by="h"), (table["h"] == "b").to_numpy()
    alone = cp.balance(cp.from_values(cp.fit("a ~ x + z", table.filter(inside)), weights.values[inside]))
    close(found.table.filter(h="b")["smd", "ks"], alone.table["smd", "ks"])
    assert found.table.filter(h="lone")["smd"].is_null().all()
    assert "1 stratum lacks an arm" in repr(found)
    assert found.plot().axes


def test_the_thinned_ks_is_within_its_stated_error(monkeypatch):
    weights = cp.weigh(cp.fit("a ~ x", people(60_000).with_columns(n=(pl.col("y") * 3).round())))
    exact = cp.balance(weights, covariates=["x", "y", "n"]).table["ks"]
    monkeypatch.setattr(distributions, "EXACT_UP_TO_ROWS", 0)
    thinned = cp.balance(weights, covariates=["x", "y", "n"])
    assert "within 0.002" in repr(thinned)
    close(thinned.table["ks"], exact, 0, 0.002)


def test_a_small_underpredicted_stratum_stands_out():
    random = np.random.default_rng(0)
    table = people(5000).with_columns(small=random.random(5000) < 0.02)
    table = table.with_columns(
        a=random.random(5000) < expit(-3 + table["x"].to_numpy() + 3 * table["small"].to_numpy())
    )
    model = cp.fit("a ~ x", table)
    found = cp.calibration(model, by="small").table
    close(
        found["observed", "fitted"],
        table.with_columns(p=model.predict()).group_by("small").agg(pl.mean("a", "p")).sort("small")[:, 1:],
    )
    assert found["flagged"].to_list() == [False, True]


def test_overlap_counts_who_is_outside():
    table = people()
    model = cp.fit("a ~ x", table)
    score, treated = model.predict(), table["a"].to_numpy() == 1
    outside = (score < max(score[treated].min(), score[~treated].min())) | (
        score > min(score[treated].max(), score[~treated].max())
    )
    assert (cp.overlap(model).outside == outside).all()
    assert cp.overlap(model).table["outside"].sum() == outside.sum() > 0


def test_a_censoring_model_is_diagnosed_too():
    model = cp.fit(RIGHT, cp.simulate(8000, censoring=True), **PANEL)
    loss = cp.fit("lost ~ C(t) + a + age", model)
    weights = cp.weigh(model) * cp.weigh_censoring(loss)
    assert cp.balance(weights, model=loss, covariates="l").table["flagged"].any()
    curved = cp.weigh_censoring(cp.fit("lost ~ C(t) + a + I(l**3)", model))
    assert any(text.startswith("In the model of `lost`") for text in problems(cp.weigh(model) * curved))


def test_too_many_interactions_are_a_finding():
    table = cp.simulate(40, times=10, noise=3).with_columns(a=pl.col("a") * (pl.col("x3") > -0.3))
    messages = " ".join(
        cp.diagnose(cp.weigh(cp.fit("a ~ C(t) * (l + x1 + x2 + sex)", table, **PANEL))).table["message"]
    )
    assert "for 50 parameters" in messages
