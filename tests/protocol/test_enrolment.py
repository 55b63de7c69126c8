"""Who is analysed, and from when."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from protocol_cases import last, null_study, stack
from support import PANEL, RIGHT, close, people, same_tables

import counterpoise as cp

MSM = "y ~ C(t) + cum(a)"


def analyse(table, **options):
    return cp.contrast(cp.msm(MSM, cp.weigh(cp.fit(RIGHT, table, **PANEL, **options))))


def test_a_subset_is_the_filtered_table_whatever_the_others_hold(visits, executor, tmp_path):
    old = pl.col("age") >= 50
    spoilt = visits.with_columns(a=pl.when(old).then("a").otherwise(9), l=pl.when(old).then("l"))
    spoilt = spoilt.filter(old | (pl.col("t") != 1))
    result = analyse(spoilt, subset="age >= 50", executor=executor)
    same_tables(result, analyse(visits.filter(old)))
    outside = (spoilt["age"] < 50).to_numpy()
    result.weights.save(tmp_path / "w.parquet")
    assert ((pl.read_parquet(tmp_path / "w.parquet")["weight"].to_numpy() == 0) == outside).all()
    assert (np.isnan(result.weights.model.predict()) == outside).all()
    assert cp.flow(result).table["rows"].to_list() == [outside.sum(), (~outside).sum()]


@pytest.mark.parametrize(
    ("subset", "message"),
    [
        ("y > 0", "by the outcome"),
        ("not missing(y)", "by the outcome"),
        ("x > 99", "Nobody"),
        ("gap > 0", "unknown"),
    ],
)
def test_subsets_that_are_refused(subset, message):
    table = people().with_columns(gap=pl.when(pl.col("z") == 1).then("x"))
    with pytest.raises(cp.CounterpoiseError, match=message):
        cp.effect(cp.weigh(cp.fit("a ~ x", table, subset=subset)), "y")


CLOCKS = {
    "visits": pl.col("t") + pl.col("id") % 3,
    "months": pl.date(2020, pl.col("t") + pl.col("id") % 3 + 1, 1),
    "own dates": pl.lit(date(2020, 1, 1)) + pl.duration(days=30 * pl.col("t") + pl.col("id") % 50),
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_reset_clock_is_time_since_entry(visits, executor, clock):
    late = visits.with_columns(t=CLOCKS[clock])
    result, expected = analyse(late, entry="reset", executor=executor), analyse(visits)
    close(*(own.table["estimate", "std_error"] for own in (result, expected)))
    close(result.weights.model.predict(late), expected.weights.model.predict())


def test_late_entry_is_a_question_until_it_is_stated(visits):
    late = visits.filter(pl.col("t") >= pl.col("id") % 2)
    with pytest.raises(cp.DesignError, match='entry="reset".*entry="delayed"'):
        analyse(late)
    assert "start follow-up later" in " ".join(analyse(late, entry="delayed").notes)


def test_the_calendars_end_is_planned_under_a_reset_clock(visits):
    late = visits.with_columns(t=pl.col("t") + 2 * (pl.col("age") > 50)).filter(pl.col("t") < 4)
    assert last(analyse(late, entry="reset")) == pytest.approx(2, abs=0.5)


def test_rows_before_the_one_decision_are_as_if_absent():
    random, study = null_study()
    lost = (random.random(study["l"].shape) < 0.1) & (np.arange(5) >= 2)
    table = stack(np.cumsum(lost, axis=1) <= lost, **study | {"a": study["a"][:, 2]}, lost=lost)

    def run(rows, at_risk):
        model = cp.fit("a ~ l", rows, **PANEL, at_risk=at_risk)
        loss = cp.weigh_censoring(cp.fit("lost ~ l", model), when="before_outcome")
        return cp.msm("y ~ C(t) + a", cp.weigh(model) * loss)

    found, expected = run(table, "t == 2"), run(table.filter(pl.col("t") >= 2), "first()")
    same_tables(found, expected)
    same_tables(cp.contrast(found), cp.contrast(expected))
    assert cp.flow(found).table["status"].to_list() == ["before time zero", "lost", "analysed"]


def test_a_baseline_condition_is_eligibility(visits):
    table = visits.with_columns(a=pl.col("a") * pl.col("sex"))
    same_tables(analyse(table, at_risk="sex == 1"), analyse(table.filter(sex=1)))


def test_the_flow_accounts_for_every_row_and_person():
    table = people().with_columns(gap=pl.when(pl.int_range(pl.len()) % 11 > 0).then("z"))
    model = cp.trim(
        cp.fit("a ~ x + gap", table, subset="g != 'c'", at_risk="x < 2", missing="drop"), (0.2, 0.9)
    )
    weights = cp.match(model, caliper=0.05)
    flow = cp.flow(weights)
    assert flow.table["status"].to_list() == [
        "outside the subset", "never eligible", "cut by a missing value", "trimmed", "unmatched", "analysed",
    ]  # fmt: skip
    assert flow.table["rows"].sum() == flow.table["people"].sum() == table.height
    assert flow.table["rows"][-1] == np.count_nonzero(weights.values)
    assert "who found a match" in cp.effect(weights, "y").title
    assert flow.plot().axes


def test_models_must_agree_on_enrolment(visits):
    model = cp.fit(
        RIGHT, visits.filter((pl.col("t") < 3) | (pl.col("id") % 5 > 0)), **PANEL, subset="sex == 1"
    )
    with pytest.raises(cp.OptionError, match="differ in subset"):
        cp.weigh(model) * cp.weigh_censoring(cp.fit("dropout() ~ l", model, subset="age > 0"))
