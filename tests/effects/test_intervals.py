"""Corrected intervals, and the findings that an estimate carries."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from statsmodels.stats.proportion import proportion_confint
from support import close

import counterpoise as cp
from counterpoise.cli import main
from counterpoise.effects.analysis import analysis_of


def study(n, strength=1.0, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    columns = {"x": x, "a": 1 * (rng.random(n) < expit(strength * x - 0.4)), "y": x + rng.normal(size=n)}
    return pl.DataFrame(columns | {"rare": 1 * (rng.random(n) < 0.03), "site": np.arange(n) % 4})


def weighed(table, **options):
    return cp.weigh(cp.fit("a ~ x", table), **options)


def problems(result):
    return " ".join(result.findings.table.filter(severity="problem")["message"])


def test_only_the_interval_and_p_value_change():
    weights = weighed(study(150))
    corrected, wald = (cp.msm("y ~ a", weights, interval=own).table for own in ("corrected", "wald"))
    close(corrected["estimate", "std_error"], wald["estimate", "std_error"])
    close(wald["conf_high"], wald["estimate"] + 1.959964 * wald["std_error"])
    assert (corrected["conf_high"] - corrected["conf_low"] > wald["conf_high"] - wald["conf_low"]).all()


def test_the_left_out_variance_is_near_the_jackknife():
    table = study(80)
    result = cp.msm("y ~ a", weighed(table))
    others = [
        cp.msm("y ~ a", weighed(table.filter(np.arange(80) != i))).table["estimate"][1] for i in range(80)
    ]
    jackknife = np.sum((np.array(others) - result.table["estimate"][1]) ** 2)
    assert analysis_of(result).inference.plan.corrected
    assert result._found.small_sample.covariance[1, 1] == pytest.approx(jackknife, rel=0.15)
    assert result.vcov[1, 1] < 0.87 * jackknife


@pytest.mark.parametrize(
    ("outcome", "scale"), [("y", "difference"), ("rare", "difference"), ("rare", "ratio")]
)
def test_p_values_agree_with_intervals(outcome, scale):
    verdicts = []
    for seed in range(25):
        table = study(300, seed=seed).with_columns(
            y=pl.col("y") + 0.25 * pl.col("a"), rare=pl.col("rare") | (pl.col("a") * (pl.col("y") > 1.9))
        )
        row = cp.effect(weighed(table), outcome, scale=scale).table.row(-1, named=True)
        verdicts.append(row["p_value"] < 0.05)
        assert verdicts[-1] != (row["conf_low"] <= (scale == "ratio") <= row["conf_high"])
    assert 0 < sum(verdicts) < 25


def test_an_arm_without_events_has_wilsons_interval():
    table = study(400).with_columns(rare=pl.col("rare") * (1 - pl.col("a")))
    row = cp.effect(cp.weigh(cp.fit("a ~ 1", table)), "rare").table.row(0, named=True)
    assert row["conf_low"] == 0
    assert row["conf_high"] == pytest.approx(proportion_confint(0, row["n"], method="wilson")[1], rel=0.03)


def test_stabilising_one_decision_changes_no_interval():
    table = study(120)
    close(*(cp.effect(weighed(table, stabilize=own), "y").comparisons[:, 1:] for own in (True, False)))


def test_a_long_tail_is_printed_wherever_the_estimate_is():
    table = study(600, strength=2.6)
    result = cp.effect(weighed(table), "y")
    for shown in (result, cp.e_value(result), cp.sensitivity(result, [0])):
        assert "cannot be trusted" in repr(shown) and "cannot be trusted" in shown._repr_html_()
    assert "cannot be trusted" in cp.report(result).html
    assert "problem" in result.plot().axes[0].get_title("left")
    assert "trusted" not in problems(cp.effect(weighed(table, estimand="ATO"), "y"))


def test_a_linear_model_of_a_rare_outcome_points_to_effect():
    weights = weighed(study(200, 0.3))
    assert "cp.effect" in problems(cp.msm("rare ~ a", weights))
    assert not problems(cp.effect(weights, "rare"))


def test_few_clusters_reach_the_files_and_the_exit_status(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study(400, 0.3).write_csv("data.csv")
    text = "data = 'data.csv'\n[treatment]\nformula = 'a ~ x'\n[effect]\noutcome = 'y'\ncluster = 'site'"
    (tmp_path / "study.toml").write_text(text)
    assert main(["run", "study.toml", "--fail-on-problem"]) == 1
    assert (
        "4 clusters" in json.loads((tmp_path / "results/results.json").read_text())["diagnose"][0]["message"]
    )


def test_a_ratios_error_is_labelled():
    weights = weighed(study(900, 0.3))
    ratio = cp.effect(weights, "rare", scale="ratio")
    for shown in (ratio, cp.sensitivity(ratio, [0]), cp.msm("rare ~ a", weights, family="binomial")):
        assert "log scale" in " ".join(shown.notes)


@pytest.mark.parametrize("informative", [False, True])
def test_censoring_of_durations_that_depends_on_a_covariate(informative):
    table, rng = study(6000, 0.5), np.random.default_rng(1)
    x, a = table["x"].to_numpy(), table["a"].to_numpy()
    event, end = rng.exponential(np.exp(-x)), np.minimum(rng.exponential(np.exp(a - informative * x)), 2)
    table = table.with_columns(years=np.minimum(event, end), died=1 * (event < end))
    assert (
        "ends without the event" in problems(cp.kaplan_meier(weighed(table), "years", "died"))
    ) == informative


def test_late_entrants_are_no_part_of_the_target_population():
    rng, n = np.random.default_rng(1), 30_000
    v, entry, alive, rows = rng.normal(size=n), 3 * rng.integers(0, 2, n), np.ones(n, bool), []
    for t in range(5):
        a, event = 1 * (rng.random(n) < expit(0.3 * v)), rng.random(n) < expit(-2 + 1.2 * v)
        visit = pl.DataFrame({"id": np.arange(n), "t": t, "v": v, "a": a, "event": 1 * event})
        rows.append(visit.filter(alive & (t >= entry)))
        alive &= ~event
    weights = cp.weigh(cp.fit("a ~ v", pl.concat(rows), id="id", time="t", entry="delayed"))
    risks = cp.risk_curves(cp.msm("event ~ t + cum(a) + v", weights, family="binomial")).at().table
    assert risks["estimate"][0] == pytest.approx(1 - alive.mean(), abs=0.02)


def test_the_first_outcome_is_no_baseline():
    weights = cp.weigh(cp.fit("a ~ C(t) * l + lag(a)", cp.simulate(500), id="id", time="t"))
    with pytest.raises(cp.DesignError, match="result of the first treatment"):
        cp.msm("y ~ C(t) + cum(a) + baseline(y)", weights)


def test_poor_matches_are_a_problem_even_with_replacement():
    table = study(6000).with_columns(site=np.arange(6000) % 2000)
    assert "their matches differ" in problems(
        cp.effect(cp.match(cp.fit("a ~ x", table), exact="site", replace=True), "y")
    )


def test_a_restricted_mean_without_events_is_still_uncertain():
    table = study(200, 0.3).with_columns(a=1 * (pl.int_range(200) < 24), died=1 * (pl.int_range(200) >= 185))
    curves = cp.kaplan_meier(
        weighed(table.with_columns(years=3.0 - 1.5 * pl.col("died"))), "years", "died", times=[3]
    )
    rows = curves.at().table
    assert rows.filter(measure="restricted_mean")["conf_low"][0] < 2.9
    assert rows.filter(measure="restricted_mean_difference")["p_value"].item() > 0.05
