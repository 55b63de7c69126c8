"""What the weights cover, what a strategy may hold fixed, and positivity."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from protocol_cases import last, null_study, stack, through_first
from scipy.special import expit
from support import PANEL, RIGHT, close, people, same_tables

import counterpoise as cp

MSM = "y ~ C(t) + cum(a)"


@pytest.mark.parametrize("split", ["first()", "lag(a) == 0", "sex == 1", "l > 0"])
def test_models_on_separate_rows_are_one_model_with_interactions(visits, split):
    whole = cp.fit(f"a ~ I({split}) * (l + age)", visits, **PANEL)
    parts = [cp.fit("a ~ l + age", whole, at_risk=own) for own in (split, f"not ({split})")]
    first, second = (cp.weigh(own, stabilize=False) for own in parts)
    same_tables(cp.msm(MSM, first * second), cp.msm(MSM, cp.weigh(whole, stabilize=False)), 1e-6)
    if split in ("sex == 1", "l > 0"):
        with pytest.raises(cp.DesignError, match="numerator holds.*stabilize=False"):
            cp.msm(MSM, cp.weigh(parts[0]) * cp.weigh(parts[1]))


def test_models_that_overlap_are_refused(visits):
    model = cp.fit(RIGHT, visits, **PANEL)
    with pytest.raises(cp.DesignError, match="twice"):
        cp.weigh(model) * cp.weigh(cp.fit("a ~ 1", model, at_risk="first()"))


COMPUTED = {
    "in the treated": pl.col("a") * pl.col("x"),
    "in the untreated": (1 - pl.col("a")) * pl.col("x") + 3,
    "in neither alone": pl.col("a") * pl.col("x") + pl.col("x") ** 2,
}


@pytest.mark.parametrize("name", COMPUTED)
def test_a_column_made_from_the_treatment_is_never_held_fixed(name):
    weights = cp.weigh(cp.fit("a ~ x + z", people().with_columns(made=COMPUTED[name])))
    with pytest.raises(cp.DesignError, match="computed from `a`"):
        cp.contrast(cp.msm("y ~ a + x + made", weights))
    if name != "in neither alone":
        with pytest.raises(cp.DesignError, match="looks computed"):
            cp.contrast(cp.msm("y ~ a + x + baseline(made)", weights))
        with pytest.raises(cp.DesignError, match="looks computed"):
            cp.effect(weights, "y", adjust="x + made")


@pytest.mark.parametrize("summary", [pl.col("a").max(), pl.col("a").sum(), pl.col("a").last()], ids=range(3))
def test_a_summary_of_the_whole_history_is_no_baseline(visits, summary):
    weights = cp.weigh(cp.fit(RIGHT, visits.with_columns(made=summary.over("id")), **PANEL))
    with pytest.raises(cp.DesignError, match="tells the future"):
        cp.msm(MSM + " + made", weights)
    with pytest.raises(cp.DesignError, match="looks computed"):
        cp.contrast(cp.msm("y ~ cum(a) + baseline(made)", weights, rows="last"))


def test_attained_age_moves_with_time_under_a_strategy(visits):
    table = visits.with_columns(now=pl.col("age") + pl.col("t"))
    weights = cp.weigh(cp.fit("a ~ C(t) * l + lag(a) + now + age", table, **PANEL))
    same_tables(*(cp.contrast(cp.msm(f"y ~ cum(a) * {age} + t", weights)) for age in ("now", "I(age + t)")))


def restricted_study(barred, before):
    """People whose last treatment was `before` never change it where `barred` holds."""
    random, study = null_study(8000, 4)
    l, a = study["l"], np.zeros((8000, 4), dtype=bool)
    for t in range(4):
        previous = a[:, t - 1] & (t > 0)
        a[:, t] = np.where(
            (previous == before) & barred(l[:, t], study["sex"]), before, random.random(8000) < 0.5
        )
    return random, study | {"a": a}


@pytest.mark.parametrize("formula", ["a ~ C(t) + l + sex + lag(a)", "a ~ C(t) + l + sex"])
@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("barred", [lambda l, sex: l > 0.3, lambda l, sex: sex == 1], ids=["range", "level"])
def test_positivity_is_judged_within_history(barred, before, formula):
    weights = cp.weigh(cp.fit(formula, stack(**restricted_study(barred, before)[1]), **PANEL))
    with pytest.raises(cp.DesignError, match=f"never {1 - before} where"):
        cp.msm(MSM, weights)


def test_one_strategy_survives_anothers_failure():
    random, study = null_study(20_000, 4)
    a = np.maximum.accumulate((random.random((20_000, 4)) < 0.4) & (study["sex"][:, None] == 0), axis=1)
    event = random.random(a.shape) < (0.05 + 0.15 * study["sex"][:, None]) * (1 - a / 2)
    model = cp.fit(
        "a ~ C(t) + sex",
        stack(through_first(event), a=a, sex=study["sex"], event=event),
        **PANEL,
        absorbing=True,
    )
    hazard = cp.msm("event ~ C(t) + a", cp.weigh(model, stabilize=False), family="binomial")
    assert "withheld" in repr(hazard)
    for refused in (lambda: hazard.table, lambda: cp.risk_curves(hazard)):
        with pytest.raises(cp.DesignError, match="never 1 where sex = 1"):
            refused()
    never = cp.risk_curves(hazard, ["never"])
    assert last(never) == pytest.approx(1 - (0.95**4 + 0.8**4) / 2, abs=0.02)
    assert "Risk of" in cp.report(never).html


@pytest.mark.parametrize("method", ["ml", "firth"])
def test_small_cells_fail_together(method):
    table = people(600).with_columns(code=(pl.int_range(pl.len()) // 2).cast(str))
    with pytest.raises(cp.DesignError, match="small cells.*Group the rare levels"):
        cp.effect(cp.weigh(cp.fit("a ~ x + C(code)", table, method=method)), "y")


def test_a_level_of_controls_only_does_not_stop_the_att():
    table = people().with_columns(a=pl.col("a") * (pl.col("g") != "c"))
    found, expected = (
        cp.weigh(cp.fit("a ~ x + g", own), estimand="ATT")
        for own in (table, table.filter(pl.col("g") != "c"))
    )
    same_tables(cp.effect(found, "y", adjust=True), cp.effect(expected, "y", adjust=True), 1e-6)


@pytest.mark.parametrize(("estimand", "shift"), [("ATT", 1), ("ATC", -1)])
def test_matching_that_runs_short_is_refused(estimand, shift):
    random = np.random.default_rng(0)
    x = random.normal(size=3000)
    model = cp.fit("a ~ x", pl.DataFrame({"x": x, "a": random.random(3000) < expit(shift + x), "y": x}))
    with pytest.raises(cp.DesignError, match="replace=True"):
        cp.effect(cp.match(model, estimand=estimand), "y")
    assert abs(last(cp.effect(cp.match(model, estimand=estimand, replace=True), "y"))) < 0.02


def test_a_series_of_weights_must_have_the_tables_index():
    table = people(300).to_pandas().sample(frac=1, random_state=0)
    model, values = cp.fit("a ~ x", table), np.linspace(1, 2, 300)
    close(cp.from_values(model, pd.Series(values, table.index)).values, values)
    with pytest.raises(cp.DataError, match="index differs"):
        cp.from_values(model, pd.Series(values))
