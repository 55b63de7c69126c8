"""Defaults whose answers can be worked out another way."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from protocol_cases import last, null_study, stack
from scipy.stats import norm
from support import PANEL, by_term, close, people

import counterpoise as cp


@pytest.fixture(scope="module")
def timed():
    table, random = people(1500), np.random.default_rng(2)
    ends, stops = random.exponential(np.exp(0.5 * table["a"] - 0.5 * table["x"])), random.uniform(0, 3, 1500)
    return table.with_columns(d=np.minimum(ends, stops), e=ends < stops)


def area(times, survival, until):
    return np.diff(np.minimum([0, *times, until], until)) @ [1, *survival]


def test_durations_give_exact_product_limits_and_areas(timed):
    weights = cp.weigh(cp.fit("a ~ x + z", timed))
    w, (a, x, d, e) = weights.values, timed["a", "x", "d", "e"].to_numpy().T
    times = np.sort(d[e == 1])
    at_risk, events = d >= times[:, None], (d == times[:, None]) * e

    survival = np.cumprod(1 - events @ (w * a) / np.maximum(at_risk @ (w * a), 1e-300))
    found = cp.kaplan_meier(weights, "d", "e", times=[2]).at().table.filter(term="a = 1")["estimate"]
    close(found, [1 - survival[times <= 2][-1], area(times, survival, 2)], 1e-9)

    cox = cp.msm("e ~ a + x", weights, family="cox", duration="d")
    on_a, on_x = cox.table["estimate"]
    steps = events @ w / (at_risk @ (w * np.exp(on_a * a + on_x * x)))
    survival = np.cumprod(np.maximum(1 - np.outer(steps, np.exp(on_a + on_x * x)), 0), axis=0).mean(axis=1)
    found = cp.risk_curves(cox, times=[2]).at().table.filter(term="always")["estimate"]
    close(found, [1 - survival[times <= 2][-1], area(times, survival, 2)], 1e-5)


@pytest.mark.parametrize("level", ["a", "c"])
def test_a_cox_level_without_events_has_no_hazard(timed, level):
    table = timed.with_columns(e=pl.col("e") & (pl.col("g") != level))
    found, expected = (
        cp.msm(
            "e ~ a + g", cp.from_values(cp.fit("a ~ g", own), np.ones(own.height)), family="cox", duration="d"
        )
        for own in (table, table.filter(pl.col("g") != level))
    )
    close(found.table.row(0)[1:3], expected.table.row(0)[1:3])
    assert "No finite estimate" in repr(found)
    assert 0 < last(cp.risk_curves(found)) < 0.7


def test_a_doses_variance_is_by_time():
    random, study = null_study(500, 3)
    dose = 0.3 * study["l"] + random.normal(size=(500, 3)) * [2, 1, 0.5]
    model = cp.fit("a ~ l", stack(**study | {"a": dose}), **PANEL, family="gaussian")
    densities = [
        norm.pdf(left, scale=np.sqrt((left**2).mean(axis=0) * 1500 / (1500 - rank)))
        for left, rank in ((dose - dose.mean(), 1), (dose - model.predict().reshape(500, 3), 2))
    ]
    close(cp.weigh(model, stabilize="~ 1").values, np.cumprod(np.divide(*densities), axis=1).ravel())


@pytest.mark.parametrize(("estimand", "target"), [("ATT", 1), ("ATC", 0)])
def test_truncation_spares_the_target_arm(estimand, target):
    table = people()
    weights, other = cp.weigh(cp.fit("a ~ x", table), estimand=estimand), table["a"].to_numpy() != target
    clipped = np.clip(weights.values, *np.quantile(weights.values[other], [0.2, 0.6]))
    close(cp.truncate(weights, (0.2, 0.6)).values, np.where(other, clipped, 1))


def test_subclasses_grow_with_the_study():
    sizes = [int(cp.subclassify(cp.fit("a ~ x", people(n))).notes[0].split()[0]) for n in (100, 27_000)]
    assert sizes == [5, 30]


def test_e_values_of_rate_and_hazard_ratios(timed):
    table = timed.with_columns(n=np.random.default_rng(0).poisson(1 + timed["a"]), rare=pl.col("d") < 0.05)
    weights = cp.weigh(cp.fit("a ~ x + z", table))
    rates = cp.msm("n ~ a", weights, family="poisson")
    for result in (rates, cp.contrast(rates), cp.effect(weights, "n", scale="ratio")):
        close(cp.e_value(result).table["risk_ratio"], [np.exp(last(rates))])
    rare, common = (cp.msm(f"{event} ~ a", weights, family="cox", duration="d") for event in ("rare", "e"))
    close(cp.e_value(rare).table["risk_ratio"], [np.exp(last(rare))])
    root = np.exp(last(common) / 2)
    close(cp.e_value(common).table["risk_ratio"], [(1 - 0.5**root) / (1 - 0.5 ** (1 / root))])


@pytest.mark.parametrize("terms", ["x * x", "x:x", "x * z * x", "x * (x + z)"])
def test_a_variable_times_itself_is_refused(terms):
    with pytest.raises(cp.FormulaError, match=r"I\(x\*\*2\)"):
        cp.fit(f"a ~ {terms}", people(100))


def test_vcov_is_that_of_the_coefficients():
    table = people().with_columns(year=2000 + pl.col("x") / 10, twice=2 * pl.col("z"))
    model = cp.fit("a ~ year + z + twice", table)
    close(model.vcov[:3, :3], smf.logit("a ~ year + z", table.to_pandas()).fit(disp=0).cov_params(), 1e-4)
    assert np.isnan(model.vcov[3]).all()
    weights = cp.weigh(model)
    expected = smf.wls("y ~ a * x", table.to_pandas(), weights=weights.values).fit(cov_type="HC0")
    result = cp.msm("y ~ a * x", weights, variance="robust")
    close(result.vcov, expected.cov_params())
    resampled = cp.msm("y ~ a", weights, variance="bootstrap", replicates=20)
    close(resampled.vcov[1, 1], by_term(resampled, "std_error")["a"] ** 2)


def test_results_show_only_what_the_manual_lists():
    weights = cp.weigh(cp.fit("a ~ x", people(200)))
    common = {"title", "table", "notes", "summary", "to_pandas", "plot"}
    for result, own in (
        (weights.model, "formula n_rows loglik rank aic aliased vcov predict"),
        (weights, "values ess estimand model largest save pairs"),
        (cp.msm("y ~ a", weights), "formula vcov weights variance findings"),
    ):
        assert {name for name in dir(result) if name[0] != "_"} - common == set(own.split())
