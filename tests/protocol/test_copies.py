"""Mistakes that clones, trials and competing events invite."""

import numpy as np
import polars as pl
import pytest
from support import PANEL, RIGHT, close, same_tables

import counterpoise as cp

VISITS = cp.simulate(3000, times=4, outcome="event", seed=2).with_columns(
    cd4=500 - 100 * pl.col("l"), kind=pl.lit(pl.Series(["b", "c", "a"])).gather(pl.col("id") % 3)
)


def weighed(table=VISITS):
    return cp.weigh(cp.fit(RIGHT, table, **PANEL))


@pytest.mark.parametrize("copy", [cp.clone, cp.trials])
def test_a_text_column_that_is_read_after_copying_keeps_its_labels(copy):
    assert cp.effect(copy(weighed()), "event", by="kind").comparisons["kind"].to_list() == ["a", "b", "c"]


def test_a_lag_in_a_condition_is_not_zero_on_the_first_row():
    weights = weighed()
    for attempt in (
        lambda: cp.clone(weights, [cp.start_when("lag(cd4) < 350")]),
        lambda: cp.clone(weights, [cp.treat_when("lag(kind) == 'a'")]),
        lambda: cp.trials(weights, "lag(a) == 0 and lag(cd4) < 350"),
        lambda: cp.trials(weights, excused="lag(cd4, 2) < 350"),
        lambda: cp.msm("event ~ arm + followup + baseline(lag(cd4))", cp.trials(weights)),
    ):
        with pytest.raises(cp.CounterpoiseError, match="fill="):
            attempt()
    conditions = ("lag(cd4) < 350 and not first()", "lag(cd4, fill=500) < 350", "lag(l, fill=0) > 1.5")
    risks = cp.effect(cp.clone(weights, list(map(cp.start_when, conditions))), "event").table["estimate"]
    close(risks[:3], [risks[0]] * 3)


@pytest.mark.parametrize("names", [("500", "350", "never"), ("500", "350", "0")])
def test_strategies_may_be_named_by_numbers(names):
    rules = [cp.start_when("cd4 < 500"), cp.start_when("cd4 < 350"), "never"]
    cloned = cp.clone(weighed(), dict(zip(names, rules, strict=True)))
    modelled = cp.risk_curves(cp.msm("event ~ strategy * C(t)", cloned, family="binomial"), interval="wald")
    same_tables(modelled, cp.kaplan_meier(cloned, event="event", interval="wald"), 1e-6)


def test_a_death_is_either_weighted_away_or_competing():
    table = VISITS.with_columns(
        died=1 * ((pl.col("l") > 1.3) & (pl.col("event") == 0) & (pl.col("id") % 2 == 0))
    )
    model = cp.fit(RIGHT, table.filter(pl.col("died").cum_sum().over("id") == pl.col("died")), **PANEL)
    removed = cp.weigh(model) * cp.weigh_censoring(cp.fit("died ~ l", model), when="before_outcome")
    with pytest.raises(cp.DesignError, match="also counts as a loss"):
        cp.effect(cp.clone(removed), "event", competing="died")
    table = table.filter(
        pl.col("died").cum_sum().over("id") == pl.col("died"), pl.col("t") <= pl.col("id") % 11
    )
    model = cp.fit(RIGHT, table, **PANEL)
    present = cp.clone(cp.weigh(model) * cp.weigh_censoring(cp.fit("dropout(event or died) ~ l", model)))
    with pytest.raises(cp.DesignError, match="competing="):
        cp.effect(present, "event")
    assert "present" in " ".join(cp.effect(present, "event", competing="died").notes)


@pytest.mark.parametrize("late", ["sex", "id"])
def test_late_entrants_must_be_like_those_whom_they_join(late):
    table = cp.simulate(6000, times=4, outcome="event", seed=3).with_columns(a=pl.first("a").over("id"))
    table = table.filter(pl.col("t") >= 2 * (pl.col(late) % 2) * (pl.col("id") % 5 > 0))
    weights = cp.weigh(cp.fit("a ~ age * sex", table, **PANEL, at_risk="first()", entry="delayed"))
    assert ("Late entrants differ" in repr(cp.effect(weights, "event"))) == (late == "sex")
    assert "Late entrants differ" not in repr(cp.msm("event ~ a * sex + C(t)", weights, family="binomial"))


def test_an_outcome_model_that_adjusts_badly_for_who_starts():
    rng, n = np.random.default_rng(0), 8000
    marker = rng.normal(size=2 * n)
    columns = {"id": np.arange(2 * n) // 2, "t": np.arange(2 * n) % 2, "l": marker}
    columns |= {"a": 1 * (rng.logistic(size=2 * n) < 0.7 * marker), "y": marker + rng.normal(size=2 * n)}
    weights = cp.weigh(cp.fit("a ~ l", pl.DataFrame(columns), **PANEL))
    trials = cp.trials(weights, follow=1, baseline="outcome")
    assert "form is wrong" in repr(cp.msm("y ~ arm + I(baseline(l) ** 2)", trials))
    assert not cp.msm("y ~ arm + baseline(l)", trials).findings.has_problem


def test_an_outcome_on_every_row_has_no_earlier_time():
    weights = weighed(cp.simulate(500, seed=1).with_columns(pl.last("y").over("id")))
    for copies, time in ((cp.trials(weights, follow=2), None), (cp.clone(weights), 1)):
        with pytest.raises(cp.DesignError, match="never changes"):
            cp.effect(copies, "y", time=time)
    assert cp.effect(cp.clone(weights), "y").table["estimate"].is_finite().all()


def test_clones_of_one_decision_are_drawn_and_reported():
    weights = cp.weigh(cp.fit("a ~ l", VISITS.filter(t=0)))
    cloned = cp.effect(cp.clone(weights), "event")
    close(cloned.table[:, 1:3], cp.effect(weights, "event").table[:, 1:3])
    assert "The protocol" in cp.report(cloned).html


def test_a_doubly_robust_interval_on_few_followers_is_not_trusted():
    cloned = cp.clone(weighed(cp.simulate(150, seed=1)))
    assert "cannot be trusted" in repr(cp.effect(cloned, "y", adjust="l"))
    assert "fewer than 10" not in repr(cp.effect(cloned, "y", adjust="l", time=0))


def test_clusters_where_some_partitions_have_no_trial():
    table = VISITS.with_columns(site=pl.col("id") % 40, early=pl.col("id") < 200)
    results = []
    for executor in (None, cp.Local(partition_rows=200)):
        weights = cp.weigh(cp.fit("a ~ l", table.filter(pl.col("id") < 800), **PANEL, executor=executor))
        model = cp.msm(
            "event ~ arm + baseline(l)",
            cp.trials(weights, "early", follow=1),
            family="binomial",
            cluster="site",
        )
        results.append(cp.risk_curves(model))
    same_tables(*results, 1e-7)
