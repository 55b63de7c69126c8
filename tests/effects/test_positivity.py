"""A stratum that lacks an arm is refused; poor overlap and thin cells are not."""

import polars as pl
import pytest
from support import PANEL, RIGHT, by_term, people

import counterpoise as cp


@pytest.mark.parametrize("terms", ["x + z + s", "x + z * g", "x + z + g"])
def test_a_stratum_that_is_always_treated(terms):
    table = (
        people()
        .with_columns(s=(pl.col("z") == 1) & (pl.col("g") == "c"))
        .with_columns(a=pl.max_horizontal("a", "s"))
    )
    model = cp.fit(f"a ~ {terms}", table)
    for estimand in ("ATE", "ATT"):
        for analysis in (lambda w: cp.msm("y ~ a", w), lambda w: cp.effect(w, "y")):
            with pytest.raises(cp.DesignError, match=r"never 0 where .*ATO"):
                analysis(cp.weigh(model, estimand=estimand))
    assert cp.diagnose(cp.weigh(model)).table.row(0)[:2] == ("problem", "positivity")
    assert cp.effect(cp.weigh(model, estimand="ATC"), "y").table["estimate"].is_finite().all()


def test_a_stratum_that_is_always_treated_at_one_time(visits):
    table = visits.with_columns(a=pl.max_horizontal("a", (pl.col("t") == 2) & (pl.col("sex") == 1)))
    with pytest.raises(cp.DesignError, match="sex = 1 at time 2"):
        cp.msm("y ~ C(t) + cum(a)", cp.weigh(cp.fit(RIGHT, table, **PANEL)))


def test_a_thin_cell_is_not_a_failure():
    table = (
        people().with_columns(few=pl.int_range(pl.len()) < 3).with_columns(a=pl.max_horizontal("a", "few"))
    )
    model = cp.fit("a ~ x + z + few", table)
    assert cp.positivity(model).table["status"].to_list() == ["thin"]
    assert abs(by_term(cp.msm("y ~ a", cp.weigh(model)))["a"] - 1) < 0.2


@pytest.mark.parametrize("rows", [None, 300])
def test_an_end_of_a_continuous_predictor_that_is_always_treated(rows):
    table = people().with_columns(a=pl.max_horizontal("a", pl.col("x") > 1.28))
    model = cp.fit("a ~ x + z", table, executor=cp.Local(partition_rows=rows))
    edge = table.filter(a=0)["x"].max()
    assert cp.positivity(model).table["cell", "n", "status"].rows() == [
        (f"x > {edge:.6g}", (table["x"] > edge).sum(), "never")
    ]
    with pytest.raises(cp.CounterpoiseError, match="never 0 where x > 1.2"):
        cp.msm("y ~ a", cp.weigh(model))
    assert cp.effect(cp.weigh(model, estimand="ATC"), "y").table.height == 3


def test_poor_overlap_under_a_right_model_is_no_positivity_failure():
    for seed in range(30):
        table = cp.simulate(500, times=1, slopes=(4, 4), seed=seed)
        assert "never" not in cp.positivity(cp.fit("a ~ l + age * sex", table)).table["status"]


def test_a_wrong_curve_or_a_sampled_arm_is_no_positivity_failure():
    for seed in range(15):
        table = cp.simulate(3000, times=1, slopes=(1.2, 1.2), seed=seed).with_columns(
            skewed=pl.col("l").exp()
        )
        sampled = table.filter((pl.col("a") == 1) | (pl.col("id") % 20 == 0)).with_columns(
            w=20 - 19 * pl.col("a")
        )
        for model in (cp.fit("a ~ skewed", table), cp.fit("a ~ l", sampled, sampling_weights="w")):
            assert "never" not in cp.positivity(model).table["status"]


def test_an_end_outside_the_focal_arm_does_not_stop_the_att():
    table = people().with_columns(arm=pl.when(pl.col("x") > 1).then(pl.lit("a")).otherwise("g"))
    model = cp.fit("arm ~ x", table, family="multinomial", treated="b")
    assert cp.effect(cp.weigh(model, estimand="ATT"), "y").table.height == 6
    with pytest.raises(cp.CounterpoiseError, match="never"):
        cp.effect(cp.weigh(model), "y")
