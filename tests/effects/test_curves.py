"""Where risk curves end, and which time stands for them."""

from datetime import date, datetime

import numpy as np
import polars as pl
import pytest
from support import PANEL, RIGHT, close, people, same_tables

import counterpoise as cp


@pytest.fixture(scope="module")
def table():
    rows, random = people(600), np.random.default_rng(1)
    years = random.uniform(0, 10 - 3 * rows["a"].to_numpy())
    return rows.with_columns(years=years, status=random.integers(1, 3, 600)).with_columns(
        died=(pl.col("status") == 2) & (pl.col("years") != pl.col("years").max().over("a"))
    )


@pytest.fixture(scope="module")
def weights(table):
    return cp.weigh(cp.fit("a ~ x + z", table))


def test_nothing_is_given_past_the_end_of_an_arm(weights):
    curves = cp.kaplan_meier(weights, "years", "died")
    known = curves.at(8).table.drop_nulls("estimate")
    assert known["term"].to_list() == ["a = 0", "a = 0"]
    assert curves.at().table["estimate"].null_count() == 0
    assert curves.table.filter(years=curves.at().table["years"][0])["n"].min() in range(10, 20)
    assert curves.plot().axes[0].lines[0].get_xdata().max() < 7


def test_the_time_asked_for_is_the_headline(weights):
    curves = cp.kaplan_meier(weights, "years", "died", times=[2.5, 1])
    found = dict(curves.at(2.5).table["measure", "estimate"].rows())
    close(cp.e_value(curves).table["risk_ratio"], [found["ratio"]])
    close(cp.sensitivity(curves, [0]).table["estimate"], [found["difference"]])
    assert "years = 2.5" in cp.report(curves).html


def test_the_plot_counts_those_at_risk(weights, table):
    shown = [text.get_text() for text in cp.kaplan_meier(weights, "years", "died").plot().axes[0].texts]
    treated = table.filter(a=1)["years"]
    assert shown[:5] == [str((treated >= mark).sum()) for mark in (0, 2, 4, 6, 8)]


def test_an_event_can_be_a_comparison(table):
    weights = cp.weigh(cp.fit("a ~ x + z", table.with_columns(second=pl.col("status") == 2)))
    same_tables(*(cp.kaplan_meier(weights, "years", event) for event in ("status == 2", "second")))
    same_tables(*(cp.effect(weights, event) for event in ("status == 2", "second")))
    with pytest.raises(cp.CounterpoiseError, match=r"\(status == 2\)"):
        cp.kaplan_meier(weights, "years", "status")


def test_dates_name_times_and_terms():
    visits = cp.simulate(500, outcome="event").with_columns(t=pl.datetime(2020, pl.col("t") + 1, 1))
    hazard = cp.msm("event ~ C(t) + cum(a)", cp.weigh(cp.fit(RIGHT, visits, **PANEL)), family="binomial")
    assert hazard.table["term"][1] == "C(t)[T.2020-02-01]"
    for time in ("2020-03-01", date(2020, 3, 1), datetime(2020, 3, 1)):
        same_tables(cp.risk_curves(hazard, times=[time]).at(), cp.risk_curves(hazard).at(time))
    assert "00:00" not in repr(cp.risk_curves(hazard))
