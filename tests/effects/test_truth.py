"""Estimates against the simulators' known truth."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit
from support import PANEL, RIGHT, close, people

import counterpoise as cp


def covers(table, truth):
    assert (np.abs(table["estimate"].to_numpy() - truth) < 3.5 * table["std_error"].to_numpy()).all()


def weights_for(outcome, formula=RIGHT):
    model = cp.fit(formula, cp.simulate(40_000, times=4, outcome=outcome, censoring=True, seed=11), **PANEL)
    return cp.weigh(model) * cp.weigh_censoring(cp.fit("lost ~ l + a", model))


def test_a_continuous_outcome():
    result = cp.msm("y ~ t + cum(a)", weights_for("continuous"))
    covers(result.table, [0, 0.1, 0.5])
    covers(cp.contrast(result, [1, 0, 1], "never", time=2).table, [1.2, 0.2, 1])
    wrong = cp.msm(
        "y ~ t + cum(a)", weights_for("continuous", "a ~ C(t) + l + lag(a) + age * sex")
    ).table.row(-1, named=True)
    assert wrong["conf_low"] > 0.5


def test_a_binary_outcome():
    covers(
        cp.msm("y ~ cum(a)", weights_for("binary"), family="binomial", rows="last").table, [logit(0.3), -0.2]
    )


@pytest.mark.parametrize("family", ["binomial", "cox"])
def test_risk_curves(family):
    curves = cp.risk_curves(cp.msm("event ~ C(t) + cum(a)", weights_for("event"), family=family))
    survival = [np.cumprod(1 - expit(logit(0.08) - 0.2 * doses)) for doses in (np.arange(1, 5), np.zeros(4))]
    # Breslow's estimate treats each interval's hazard as continuous, which is near but not the same.
    close(curves.table["estimate"], 1 - np.concatenate(survival), 0.08)
    if family == "binomial":
        covers(curves.table, 1 - np.concatenate(survival))
        ends = [np.append(1, own) for own in survival]
        areas = [(np.diff(own) / np.diff(np.log(own))).sum() for own in ends]
        covers(curves.at().table.filter(measure="restricted_mean"), areas)


def test_kaplan_meier_by_hand():
    table = pl.DataFrame({"a": [1, 1, 1, 1, 0, 0, 0], "d": [1, 2, 2, 4, 1, 3, 3], "e": [1, 0, 1, 0, 0, 1, 0]})
    curves = cp.kaplan_meier(cp.weigh(cp.fit("a ~ 1", table)), "d", "e")
    close(curves.table["estimate"].to_numpy(), [0.25, 0.5, 0.5, 0.5, 0, 0, 0.5, np.nan])
    close(curves.at(3).table.filter(measure="restricted_mean")["estimate"], [1 + 0.75 + 0.5, 3])


@pytest.mark.parametrize(("treatment", "adjust"), [("a ~ 1", "x + z"), ("a ~ x + z + g", "g")])
@pytest.mark.parametrize("estimand", ["ATE", "ATT"])
def test_one_right_model_is_enough(treatment, adjust, estimand):
    covers(
        cp.effect(
            cp.weigh(cp.fit(treatment, people(30_000)), estimand=estimand), "y", adjust=adjust
        ).comparisons,
        1,
    )


def test_e_values_and_truncation():
    weights = cp.weigh(cp.fit("a ~ x + z", people().with_columns(high=pl.col("y") > 1)))
    result = cp.effect(weights, "high", scale="ratio")
    ratio, low = result.table["estimate", "conf_low"].row(-1)
    close(cp.e_value(result).table.row(0)[1:], [ratio, *(r + np.sqrt(r * (r - 1)) for r in (ratio, low))])
    close(
        cp.sensitivity(result, [0, 0.1]).table["estimate"],
        [ratio, cp.effect(cp.truncate(weights, (0.1, 0.9)), "high", scale="ratio").table["estimate"][-1]],
    )
