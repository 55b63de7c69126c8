"""Multiple imputation, and Rubin's rules."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats
from support import PANEL, RIGHT, close, people

import counterpoise as cp
from counterpoise.cli import main

FORMULA = "x + z + g + a + y"


def with_gaps(n=1500, names=("x",)):
    table, rng = people(n).with_row_index("id"), np.random.default_rng(1)
    return table.with_columns(
        pl.when(pl.Series(rng.logistic(size=n)) > table["y"] - 2).then(name) for name in names
    )


def weighed(table):
    return cp.weigh(cp.fit("a ~ x + z + g", table))


@pytest.fixture(scope="module")
def tables():
    return cp.impute(with_gaps(), FORMULA, id="id", m=4)


def test_gaps_of_every_kind_are_filled_without_bias():
    table = with_gaps(8000, ("x", "z", "g"))
    filled = cp.impute(table, FORMULA, m=3)
    assert filled[0].schema == table.schema and not sum(filled[0].null_count().row(0))
    assert_frame_equal(
        filled[1].filter(known := table["x"].is_not_null())["id", "x"], table.filter(known)["id", "x"]
    )
    full = cp.effect(weighed(people(8000)), "y").table["estimate"][-1]
    assert cp.pool([cp.effect(weighed(own), "y") for own in filled]).table["estimate"][-1] == pytest.approx(
        full, abs=0.05
    )
    assert abs(filled[0]["x"].mean()) < 0.04 < abs(table["x"].mean())


def test_the_order_of_the_rows_changes_nothing(tables):
    assert_frame_equal(cp.impute(with_gaps().reverse(), FORMULA, id="id", m=4)[2].reverse(), tables[2])


def test_long_data_gets_one_value_for_each_person_and_keeps_its_outcome():
    visits = cp.simulate(800, outcome="event", censoring=True, seed=1).with_columns(
        age=pl.when(pl.col("id") % 4 > 0, pl.col("t") == 0).then("age")
    )
    table, _ = cp.impute(visits, "age + sex + l + a + event", **PANEL, m=2)
    assert table.group_by("id").agg(pl.n_unique("age"))["age"].max() == 1
    assert_frame_equal(table.drop("age"), visits.drop("age"))
    assert cp.fit(RIGHT, table, **PANEL).n_rows == visits.height


def test_a_duration_predicts_through_its_cumulative_hazard():
    table, rng = people(6000), np.random.default_rng(0)
    years = rng.exponential(np.exp(-table["x"].to_numpy()))
    gaps = table.with_columns(
        pl.when(pl.Series(rng.random(6000)) < 0.5).then("x"), years=np.minimum(years, 2), died=1 * (years < 2)
    )
    filled, _ = cp.impute(gaps, "x + z + g + a", duration="years", event="died", m=2)
    ratio = cp.msm("died ~ a + x", weighed(filled), family="cox", duration="years").table["estimate"][-1]
    assert ratio == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("scale", ["difference", "ratio"])
def test_rubins_rules(tables, scale):
    results = [cp.effect(weighed(own), "y", scale=scale, interval="wald") for own in tables]
    link = np.log if scale == "ratio" else np.asarray
    values, errors = np.array([own.table["estimate", "std_error"].row(-1) for own in results]).T
    between = 1.25 * link(values).var(ddof=1)
    total = np.mean(errors**2) + between
    half = stats.t.ppf(0.975, 3 * (total / between) ** 2) * np.sqrt(total)
    row = cp.pool(results).table.row(-1, named=True)
    close(link([row["estimate"], row["conf_high"]]), link(values).mean() + np.array([0, half]), 1e-5)
    close(row["std_error"], np.sqrt(total))


def test_whatever_is_computed_from_a_pooled_model_is_pooled(tables):
    models = [cp.msm("y ~ a * z", weighed(own)) for own in tables]
    pooled = cp.contrast(cp.pool(models))
    assert_frame_equal(pooled.table, cp.pool([cp.contrast(own) for own in models]).table)
    assert cp.sensitivity(pooled, [0, 1e-9]).table["std_error"].to_list() == pytest.approx(
        [pooled.table["std_error"][-1]] * 2, rel=0.01
    )
    page = cp.report(pooled).html
    assert "Rubin" in page and "worst balance of 4" in page


def test_curves_models_and_odds_ratios_pool(tables):
    timed = [own.with_columns(years=pl.col("y").abs().round(1), died=pl.col("id") % 2) for own in tables]
    curves = [cp.kaplan_meier(weighed(own), "years", "died", times=[2]) for own in timed]
    close(
        cp.pool(curves).at().table["estimate", "std_error"][:4],
        cp.pool([own.at() for own in curves]).table["estimate", "std_error"][:4],
    )
    models = [weighed(own).model for own in tables]
    slope = cp.pool(models).table.filter(term="x")["estimate"].item()
    close(cp.pool([cp.odds_ratios(own, "x") for own in models]).table["estimate"], np.exp(slope))


def test_unlike_results_are_refused(tables):
    weights = weighed(tables[0])
    for results in (
        [cp.effect(weights, "y"), cp.effect(weights, "y > 1")],
        [weights, weights],
        [cp.effect(weights, "y")],
    ):
        with pytest.raises(cp.OptionError):
            cp.pool(results)


def test_a_study_file_imputes_or_takes_imputations(tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with_gaps().write_parquet("gaps.parquet")
    pl.concat(own.with_columns(imp=i) for i, own in enumerate([with_gaps(), *tables])).write_parquet(
        "stacked.parquet"
    )
    expected = cp.pool([cp.effect(weighed(own), "y") for own in tables]).table["std_error"][-1]
    body = "\nid = 'id'\n[treatment]\nformula = 'a ~ x + z + g'\n[effect]\noutcome = 'y'\n"
    for text in (
        f"data = 'gaps.parquet'{body}[impute]\nformula = '{FORMULA}'\nm = 4",
        f"data = 'stacked.parquet'\nimputation = 'imp'{body}",
    ):
        Path("study.toml").write_text(text)
        assert main(["run", "study.toml"]) == 0
        close(json.loads(Path("results/results.json").read_text())["effect"][-1]["std_error"], expected)


def test_a_product_with_the_incomplete_variable_keeps_its_effect():
    table = people(5000).with_columns(y=pl.col("y") + 2 * pl.col("a") * pl.col("z"))
    gaps = table.with_columns(pl.when(pl.int_range(5000) % 2 == 0).then("z"))
    pooled = cp.pool(
        [cp.effect(weighed(own), "y", by="z") for own in cp.impute(gaps, "x + g + z * a + y", m=4)]
    )
    close(pooled.comparisons["estimate"], [1, 3], atol=0.15)


def test_matched_curves_pool_at_the_times_that_they_share(tables):
    timed = [own.with_columns(years=pl.col("y").abs(), died=pl.col("id") % 2) for own in tables]
    curves = [
        cp.kaplan_meier(cp.match(weighed(own).model, caliper=0.05), "years", "died", times=[2])
        for own in timed
    ]
    close(
        cp.pool(curves).at().table["estimate"],
        cp.pool([own.at() for own in curves]).table["estimate"],
        1e-3,
        1e-3,
    )
    assert "Rubin" in cp.report(cp.pool(curves)).html


def test_a_study_file_refuses_part_tables_and_a_model_without_the_outcome(
    tables, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    parts = [with_gaps(), *(own.filter(with_gaps()["x"].is_null()) for own in tables)]
    pl.concat(own.with_columns(imp=i) for i, own in enumerate(parts)).write_parquet("data.parquet")
    body = "[treatment]\nformula = 'a ~ x'\n[effect]\noutcome = 'y'\n"
    for text, message in (
        (f"imputation = 'imp'\n{body}", "whole table"),
        (f"{body}[impute]\nformula = 'x + a'", "lacks `y`"),
    ):
        Path("study.toml").write_text(f"data = 'data.parquet'\n{text}")
        assert main(["run", "study.toml"]) == 2
        assert message in capsys.readouterr().err


def test_a_code_for_no_answer_is_not_carried_into_a_new_table(tmp_path):
    table = with_gaps().with_columns(z=pl.when(pl.col("id") < 9).then(99).otherwise(pl.col("id") % 7), end=5)
    table.write_csv(path := tmp_path / "data.csv")
    file = cp.DataFile(path, value_labels={"z": {"99": "Refused"}})
    with pytest.raises(cp.DataError, match="99 = Refused"):
        cp.impute(file, FORMULA)
    with pytest.raises(cp.DataError, match="99 = Refused"):
        cp.periods(file, id="id", time="a", stop="end", every=1)
    settled = cp.DataFile(path, value_labels={"z": {"99": "Refused"}}, missing_codes={"z": [99]})
    assert cp.impute(settled, FORMULA, m=2)[0]["z"].max() == 6
