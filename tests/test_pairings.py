"""Every design meets every function: it works, prints and draws, or refuses in our own words."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from support import PANEL

import counterpoise as cp
from counterpoise import style
from counterpoise.reporting.words import estimate_lines

RANDOM = np.random.default_rng(0)


def table(times):
    rows = cp.simulate(400, times=times, censoring=True, seed=1)
    return rows.with_columns(
        arm=RANDOM.choice(["low", "mid", "top"], rows.height),
        dose=pl.col("l") / 4 + RANDOM.normal(size=rows.height),
        w=1.0 + pl.col("sex"),
        y=pl.col("y").fill_null(0),
        d=RANDOM.integers(1, 9, rows.height),
        e=(pl.col("lost") == 1) if times > 1 else RANDOM.random(rows.height) < 0.5,
        started=pl.col("a").cum_max().over("id"),
        chosen=pl.col("a").first().over("id"),
    )


SHORT, LONG = table(1), table(3)


def short(formula="a ~ l + age * sex", **options):
    return cp.fit(formula, SHORT, **options)


def long(formula="a ~ C(t) * l + sex", **options):
    return cp.fit(formula, LONG, **PANEL, **options)


DESIGNS = {
    "no covariates": lambda: cp.weigh(short("a ~ 1")),
    "att with sampling weights": lambda: cp.weigh(short(sampling_weights="w"), estimand="ATT"),
    "ato, truncated": lambda: cp.truncate(cp.weigh(short(method="firth"), estimand="ATO")),
    "entropy": lambda: cp.weigh(short(), method="entropy"),
    "matched": lambda: cp.match(short(), replace=True, ratio=2),
    "classes": lambda: cp.subclassify(cp.trim(short()), 3),
    "learner": lambda: cp.weigh(short(method=LogisticRegression(solver="newton-cholesky"))),
    "given": lambda: cp.weigh(cp.from_coefficients("a ~ l", {"Intercept": 0, "l": 0.5}, SHORT)),
    "recentred": lambda: cp.weigh(cp.recenter(short(), {"age": 50})),
    "arms": lambda: cp.weigh(short("arm ~ l + sex", family="multinomial")),
    "dose": lambda: cp.weigh(short("dose ~ l + sex", family="gaussian")),
    "censored": lambda: cp.weigh(short()) * cp.weigh_censoring(short("lost ~ l"), when="before_outcome"),
    "loss alone": lambda: cp.weigh_censoring(long("dropout() ~ l")),
    "smooth": lambda: cp.weigh(long(method="smooth")),
    "absorbing": lambda: cp.weigh(long("started ~ t + l", absorbing=True)),
    "chosen once": lambda: cp.weigh(long("chosen ~ l", at_risk="first()"), estimand="ATT"),
    "repeated arms": lambda: cp.weigh(long("arm ~ C(t) * l + lag(arm)", family="multinomial")),
    "repeated dose": lambda: cp.weigh(long("dose ~ C(t) * l + lag(dose)", family="gaussian")),
}


@pytest.mark.filterwarnings("ignore::counterpoise.CounterpoiseWarning")
@pytest.mark.parametrize("name", DESIGNS)
def test_pairings(name):
    weights = DESIGNS[name]()
    model = weights.model
    a = "a" if name == "loss alone" else model._fit.fitted.response.node.text
    history = f"C(t) + {a} + lag({a})" if model._fit.cohort.time else a
    strategies = ["low", "top"] if a == "arm" else [1, 0]
    duration = None if model._fit.cohort.time else "d"
    calls = [
        lambda: model,
        lambda: weights,
        weights.largest,
        lambda: cp.odds_ratios(model, "l"),
        lambda: cp.intercepts(model),
        lambda: cp.joint_test(model, "l"),
        lambda: cp.common_slope_test(model, method="wald"),
        lambda: cp.recenter(model, {"l": 1}),
        lambda: cp.balance(weights, interactions=True, by="sex"),
        lambda: cp.balance(weights, history=1),
        lambda: cp.overlap(model),
        lambda: cp.calibration(model),
        lambda: cp.positivity(model),
        lambda: cp.diagnose(weights),
        lambda: cp.search(model),
        lambda: cp.compare({"own": weights, "clipped": cp.truncate(weights)}, replicates=2),
        lambda: cp.match(model),
        lambda: cp.trim(model),
        lambda: cp.weigh(model, estimand="ATM"),
        lambda: cp.weigh(model, method="ipt"),
        lambda: cp.weigh_censoring(model),
        lambda: cp.e_value(cp.effect(weights, "y", by="sex")),
        lambda: cp.sensitivity(cp.effect(weights, "e", adjust=True, scale="ratio"), [0.05]),
        lambda: cp.report(cp.msm(f"y ~ {history}", weights)),
        lambda: cp.msm(f"d ~ {history}", weights, family="poisson"),
        lambda: cp.msm(f"e ~ {history}", weights, family="cox", duration=duration),
    ]
    for options in ({}, {"variance": "bootstrap", "replicates": 10, "cluster": "age"}):
        calls += [
            lambda o=options: cp.contrast(cp.msm(f"y ~ {history} + age", weights, **o), *strategies),
            lambda o=options: cp.risk_curves(
                cp.msm(f"e ~ {history}", weights, family="cox", duration=duration, **o), strategies
            ),
            lambda o=options: cp.kaplan_meier(weights, "d", "e", **o),
            lambda o=options: cp.effect(weights, "y", adjust="l", **o),
        ]
    worked = 0
    for call in calls:
        try:
            result = call()
        except cp.CounterpoiseError:
            continue
        worked += 1
        assert repr(result)
        assert result._repr_html_()
        assert len(result.to_pandas()) == result.table.height
        if hasattr(result, "plot"):
            assert result.plot().axes
        if isinstance(result, cp.Report):
            assert "Methods" in result.html
        if hasattr(result, "variance"):
            assert estimate_lines(result)[0]
    assert worked >= 10
    assert style.render(weights.plot(), "png").startswith(b"\x89PNG")
