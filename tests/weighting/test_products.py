"""Several models behind one set of weights."""

import numpy as np
import polars as pl
import pytest
from support import PANEL, RIGHT, close, people, same_tables

import counterpoise as cp


def test_a_later_model_takes_the_sampling_weights():
    table = people().with_columns(w=1 + 3 * pl.col("z"), lost=pl.int_range(pl.len()) % 5 == 0)
    model = cp.fit("a ~ x", table, sampling_weights="w")
    same_tables(cp.fit("lost ~ x", model), cp.fit("lost ~ x", table, sampling_weights="w"))
    with pytest.warns(cp.CounterpoiseWarning, match="without the sampling weights"):
        cp.weigh(model) * cp.weigh_censoring(cp.fit("lost ~ x", table))


def test_two_causes_cannot_each_leave_out_the_other():
    table = people().with_columns(**{f"c{k}": pl.int_range(pl.len()) % 9 == k for k in (1, 2)})
    first, second = (cp.weigh_censoring(cp.fit(f"c{k} ~ x", table, at_risk=f"c{3 - k} == 0")) for k in (1, 2))
    with pytest.raises(cp.CounterpoiseError, match="each leave out"):
        first * second


def test_loss_before_the_outcome_cannot_depend_on_it():
    visits = cp.simulate(800, outcome="event", censoring=True).fill_null(0)
    model = cp.fit(RIGHT, visits, **PANEL)
    loss = cp.weigh_censoring(cp.fit("lost ~ l", model, at_risk="event == 0"), when="before_outcome")
    with pytest.raises(cp.CounterpoiseError, match="leaves out rows by their `event`"):
        cp.msm("event ~ C(t) + cum(a)", cp.weigh(model) * loss, family="binomial")


def test_prevalent_users_need_a_term_of_their_own(visits):
    table = visits.with_columns(a=pl.max_horizontal(pl.col("a").cum_max().over("id"), "sex"))
    table = table.with_columns(before=pl.col("a").shift().over("id").fill_null(pl.col("sex")))
    weights = cp.weigh(cp.fit("a ~ C(t) * l", table, **PANEL, at_risk="before == 0"), stabilize="~ C(t)")
    with pytest.raises(cp.CounterpoiseError, match="new users"):
        cp.msm("y ~ C(t) + cum(a)", weights)
    assert cp.msm("y ~ C(t) + cum(a) + baseline(before)", weights).table.height == 6


def test_a_lag_keeps_its_own_missing_indicator(visits):
    table = visits.with_columns(l=pl.when(pl.int_range(pl.len()) % 7 > 0).then("l"))
    table = table.with_columns(was_missing=pl.col("l").is_null().shift(fill_value=False).over("id"))
    models = [
        cp.fit(f"a ~ C(t) + l + lag(l){more}", table, **PANEL, missing="indicator")
        for more in ("", " + was_missing")
    ]
    assert not models[0].aliased
    close(models[0].loglik, models[1].loglik)


def test_stabilised_weights_made_elsewhere_are_balanced():
    model = cp.fit(RIGHT, cp.simulate(4000, seed=1), **PANEL)
    assert not cp.diagnose(cp.from_values(model, cp.weigh(model).values)).has_problem
    assert cp.diagnose(cp.from_values(model, np.ones(20000))).has_problem


@pytest.mark.parametrize("spread", [0, 0.6])
def test_a_dose_whose_spread_depends_on_a_covariate(spread):
    table = people().with_columns(dose=pl.col("x") * (1 + spread * pl.col("z")))
    found = cp.diagnose(cp.weigh(cp.fit("dose ~ z + g", table, family="gaussian"))).table["message"]
    assert any("spread depends on `z`" in message for message in found) == bool(spread)
