"""Searching, comparing, smoothing and learners."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from support import PANEL, RIGHT, close, people

import counterpoise as cp

START = "a ~ C(t) + l + lag(a) + age + sex + x1 + x2"


@pytest.fixture(scope="module")
def start():
    return cp.fit(START, cp.simulate(3000, noise=2, seed=2), **PANEL)


def test_the_search_finds_the_true_terms_and_its_formula_refits(start):
    found = cp.search(start)
    assert sorted(found.added) == ["age:sex", "t:l"]
    close(cp.fit(found.formula, start).predict(), found.model.predict())
    assert cp.search(found.model).added == []


def test_forced_and_forbidden_terms(start):
    assert sorted(cp.search(start, force="x1:x2", forbid=["sex:age"]).added) == ["t:l", "x1:x2"]
    assert not any("t:" in term or "t):" in term for term in cp.search(start, forbid="C(t):l").added)


@pytest.mark.parametrize(
    ("slopes", "shape"), [(np.linspace(-1, 1, 10) ** 2, "bs(t, df=3):x1"), (np.arange(10) % 2, "C(t):x1")]
)
def test_the_simplest_shape_that_suffices(slopes, shape):
    table = cp.simulate(2000, times=10, noise=1)
    chance = expit(slopes[table["t"]] * table["x1"].to_numpy())
    table = table.with_columns(a=np.random.default_rng(1).random(table.height) < chance)
    assert cp.search(cp.fit("a ~ C(t) + x1 + l", table, **PANEL)).added == [shape]


def test_a_term_that_wrecks_overlap_is_passed_over():
    table = (
        people()
        .with_columns(s=pl.col("g") == "c")
        .with_columns(a=pl.max_horizontal("a", pl.col("s") * pl.col("z")))
    )
    found = cp.search(cp.fit("a ~ x + z + s", table))
    assert "z:s" not in found.added
    assert "passed over: wrecks overlap" in found.table["action"]


def test_comparison(start):
    right = cp.fit(RIGHT, start)
    compared = cp.compare({"start": cp.weigh(start), "right": cp.weigh(right)}, replicates=5)
    first, second = compared.table.rows(named=True)
    assert second["worst_imbalance"] < first["worst_imbalance"] / 2
    assert second["gain_stability"] == 1
    assert second["aic"] == right.aic
    assert -right.loglik / right.n_rows < second["cv_log_loss"] < first["cv_log_loss"]
    assert compared.moved(n=4).table.height == 4


def test_smoothing_collapses_a_constant_slope():
    tables = [cp.simulate(1500, times=12, noise=1, seed=seed) for seed in range(7)]
    models = [cp.fit("a ~ C(t) * (l + x1) + lag(a)", table, **PANEL, method="smooth") for table in tables]
    changing, constant = np.median([model._fit.fitted.smoothing.degrees for model in models], axis=0)
    assert constant < 1.5 < 4 < changing < 12
    model = models[2]
    close(np.log(cp.odds_ratios(model, "l").table["estimate"]), np.linspace(0.8, -0.4, 12), 0, 0.15)
    assert cp.msm("y ~ C(t) + cum(a)", cp.weigh(model)).variance == "stacked"


def test_a_learner_is_cross_fitted_by_person(visits):
    model = cp.fit(RIGHT, visits, **PANEL, method=LogisticRegression(C=1e6, solver="newton-cholesky"))
    plain = cp.fit(RIGHT, visits, **PANEL)
    close(model.predict(), plain.predict(), 0, 0.12)
    assert model.loglik < plain.loglik
    result = cp.msm("y ~ C(t) + cum(a)", cp.weigh(model))
    assert result.variance == "robust"
    assert "learner" in repr(result)


@pytest.mark.parametrize("learner", [DecisionTreeClassifier(), DecisionTreeClassifier(min_samples_leaf=5)])
def test_overconfident_scores_are_calibrated(learner):
    table = people(3000)
    model = cp.fit("a ~ x + z", table, method=learner)
    score, treated = model.predict(), table["a"].to_numpy()
    high = score > np.median(score)
    close([score[high].mean(), score[~high].mean()], [treated[high].mean(), treated[~high].mean()], 0, 0.04)
    assert cp.weigh(model).values.max() < 5


@pytest.mark.parametrize("missing", ["indicator", "drop"])
def test_compare_judges_a_model_on_an_incomplete_variable_that_it_lacks(missing):
    table = people().with_columns(x=pl.when(pl.int_range(pl.len()) >= 50).then("x"))
    both = {f: cp.weigh(cp.fit(f, table, missing=missing)) for f in ("a ~ x + z", "a ~ z")}
    found = cp.compare(both, replicates=2).table
    assert found["worst_imbalance"][0] < 0.2 < 0.5 < found["worst_imbalance"][1]
    assert found["aic"].null_count() == (missing == "drop")
