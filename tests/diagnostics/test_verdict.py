"""The verdict raises no false alarm on awkward data, misses no fault, and agrees with the tables."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from support import PANEL, RIGHT, close, people

import counterpoise as cp


def draw(random, log_odds):
    return 1 * (random.random(np.shape(log_odds)) < expit(log_odds))


def found(weights, **wanted):
    return cp.diagnose(weights).table.filter(**wanted)["message"].to_list()


def flagged(table):
    return set(table.filter("flagged")["term"])


def fit_all(x, a, **options):
    table = pl.DataFrame({f"x{j}": column for j, column in enumerate(x)})
    return cp.fit("a ~ " + " + ".join(table.columns), table.with_columns(a=a), **options)


def initiation(seed, change=0.0, formula="a ~ t + l"):
    random = np.random.default_rng(seed)
    person, time = np.indices((1000, 30))
    l = random.normal(size=(1000, 1)) + 0.3 * random.normal(size=time.shape).cumsum(axis=1) + 0.05 * time
    a = np.maximum.accumulate(draw(random, -3.8 + (change * (1 - time / 15) - 0.5) * l), axis=1)
    kept = time < random.integers(3, 31, (1000, 1))
    table = pl.DataFrame({"id": person[kept], "t": time[kept], "l": l[kept], "a": a[kept]})
    return cp.fit(formula, table, **PANEL, absorbing=True)


def with_loss(treatment, loss, product=0.0):
    random = np.random.default_rng(0)
    x, z = random.normal(size=(2, 4000))
    a = draw(random, 0.5 * x + 0.5 * z)
    lost = draw(random, -2 + 0.4 * z + 0.8 * a + product * x * a)
    table = pl.DataFrame({"x": x, "z": z, "a": a, "lost": lost})
    model = cp.fit(loss, table)
    return cp.weigh(cp.fit(treatment, table)) * cp.weigh_censoring(model), model


@pytest.mark.parametrize("seed", range(5))
def test_sparse_codes_and_rare_initiation_are_no_problem(seed):
    random = np.random.default_rng(seed)
    codes = 1 * (random.random((60, 2000)) < random.uniform(0.005, 0.05, (60, 1)))
    assert not found(cp.weigh(fit_all(codes, draw(random, np.full(2000, -1.5)))), severity="problem")
    assert not found(cp.weigh(initiation(seed)), severity="problem", check="balance")


@pytest.mark.parametrize(("value", "severity"), [(15, "warning"), (-9999, "problem")])
def test_an_outlier_is_named_and_no_term_is_blamed(value, severity):
    random = np.random.default_rng(0)
    x = random.normal(size=(3, 2000))
    a = draw(random, 0.5 * x.sum(axis=0))
    x[0, 0], a[0] = value, 1
    model = fit_all(x, a)
    weights = cp.weigh(model)
    (message,) = found(weights, check="outliers", severity=severity)
    assert f"`x0` has an outlier ({value})" in message
    assert not found(weights, check="balance", severity="problem")
    assert not cp.search(model).added


@pytest.mark.parametrize(
    ("treatment", "loss", "product", "term", "of_loss"),
    [
        ("a ~ x + z", "lost ~ x + z", 0, "a", True),
        ("a ~ x + z", "lost ~ x + z + a", 0.9, "x:a", True),
        ("a ~ x + z", "lost ~ x + a", 0, "z", True),
        ("a ~ x", "lost ~ x + z + a", 0, "z", False),
    ],
)
def test_what_one_model_lacks_is_named_shown_and_cleared(treatment, loss, product, term, of_loss):
    weights, model = with_loss(treatment, loss, product)
    assert f"add `{term}`" in found(weights, severity="problem")[0]
    table = cp.balance(weights, model=model if of_loss else None, interactions=":" in term).table
    assert term in flagged(table)
    mended = (treatment, f"{loss} + {term}") if of_loss else (f"{treatment} + {term}", loss)
    assert not cp.diagnose(with_loss(*mended, product)[0]).has_problem


def test_an_outcome_that_predicts_dropout_is_no_problem_for_the_treatment():
    table = cp.simulate(3000, seed=1).filter(pl.col("t") <= 1 + pl.col("id") % 5)
    model = cp.fit(RIGHT, table, **PANEL)
    weights = cp.weigh(model) * cp.weigh_censoring(cp.fit("dropout() ~ C(t) + y + a", model))
    assert not cp.diagnose(weights).has_problem
    assert "If it is measured before `a`" in found(weights, check="balance", severity="warning")[0]


def test_a_skewed_dose_is_shown_and_its_logarithm_is_not():
    random = np.random.default_rng(0)
    x = random.normal(size=(1, 2000))
    logs = 0.3 * x[0] + 0.7 * random.normal(size=2000)
    skewed = fit_all(x, np.exp(logs), family="gaussian")
    assert any("far from normal" in text for text in found(cp.weigh(skewed), severity="problem"))
    assert cp.calibration(skewed).residuals.table["flagged"].any()
    assert not cp.diagnose(cp.weigh(fit_all(x, logs, family="gaussian"))).has_problem


def test_missing_indicators_are_a_finding():
    table = people().with_columns(x=pl.when(pl.int_range(pl.len()) >= 50).then("x"))
    (message,) = found(cp.weigh(cp.fit("a ~ x + z", table, missing="indicator")), check="missing")
    assert "even if values are missing at random" in message


def test_thin_times_are_pooled_and_get_the_shape_that_search_adds():
    model = initiation(0, change=0.8)
    weights = cp.weigh(model)
    shown = cp.balance(weights)
    assert "add `t:l`" in found(weights, severity="problem")[0]
    assert cp.search(model).added == ["t:l"]
    assert flagged(shown.table) == flagged(shown.summary()) == {"l"}
    assert "t" in shown.table.columns
    assert "t" not in shown.summary().columns
    assert "over all times" in shown.plot().axes[0].get_title("left")
    assert not cp.diagnose(cp.weigh(initiation(0, 0.8, "a ~ t * l"))).has_problem


def test_pooled_balance_tends_to_zero_though_each_time_has_few_treated():
    tables = pl.concat(cp.balance(cp.weigh(initiation(seed))).pooled.table for seed in range(8))
    assert tables["smd_unweighted"].mean() < -0.5
    assert abs(tables["smd"].mean()) < 0.06


@pytest.mark.parametrize(("n", "severity"), [(150, "warning"), (500, "problem")])
def test_many_moderate_imbalances_are_never_calm(n, severity):
    x, a = np.random.default_rng(0).normal(size=(10, n)), np.arange(n) % 2
    for arm in (0, 1):
        x[:, a == arm] -= x[:, a == arm].mean(axis=1, keepdims=True)
    x[:6] += 0.22 * a
    weights = cp.from_values(fit_all(x, a), np.ones(n))
    table = cp.balance(weights).table
    assert table["large"].to_list() == [True] * 6 + [False] * 4
    assert table["flagged"].sum() == (6 if severity == "problem" else 0)
    assert cp.diagnose(weights).table.row(0)[:2] == (severity, "balance")


def test_a_covariate_outranks_a_product():
    random = np.random.default_rng(0)
    x = random.normal(size=(3, 5000))
    model = fit_all(x, draw(random, 0.4 * x[0] + 0.9 * x[1] * x[2]))
    first, second = found(cp.from_values(model, np.ones(5000)), severity="problem")[:2]
    assert first.startswith("`x0` is imbalanced")
    assert second.startswith("`x1:x2` is imbalanced")


def test_advice_to_add_a_term_is_not_taken_back():
    table = cp.simulate(250, times=6, noise=12, slopes=(1.5, -1.5), seed=1)
    others = " + ".join(f"x{j}" for j in range(1, 13))
    messages = " ".join(
        cp.diagnose(cp.weigh(cp.fit(f"a ~ l + C(t) * ({others})", table, **PANEL))).table["message"]
    )
    assert "add `" in messages
    assert "may be erratic" in messages
    assert "fewer terms" not in messages


def test_a_covariate_with_gaps_is_compared_where_it_has_values():
    table = people().with_columns(w=pl.when(pl.col("z") != pl.col("z").max(), pl.col("x") < 1).then("y"))
    weights, kept = cp.weigh(cp.fit("a ~ x", table)), table["w"].is_not_null().to_numpy()
    shown = cp.balance(weights, covariates=["w"]).table
    alone = cp.from_values(cp.fit("a ~ w", table.filter(kept)), weights.values[kept])
    assert shown["term"].to_list() == ["w", "missing(w)"]
    columns = ["smd_unweighted", "smd", "variance_ratio", "ks", "mean_treated"]
    close(shown.head(1)[columns], cp.balance(alone).table[columns])


@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_products_are_the_same_however_they_are_asked_for(family):
    response = "a" if family == "binomial" else "y"
    weights = cp.weigh(cp.fit(f"{response} ~ g + x * z", people(), family=family))
    tables = [cp.balance(weights, **how).table for how in ({}, {"interactions": True}, {"covariates": "x:z"})]
    assert [term for term in tables[0]["term"] if ":" in term] == ["x:z"]
    for table in tables[1:]:
        close(table.filter(term="x:z")[:, 1:3], tables[0].filter(term="x:z")[:, 1:3])
    longer = cp.balance(weights, covariates="x:z:g").table["term"]
    assert longer.str.starts_with("I(").sum() == people()["g"].n_unique()


def test_a_models_cautions_are_findings():
    from dataclasses import replace

    from counterpoise.models.model import Model, fit_of
    from counterpoise.notes import caution

    fit = fit_of(cp.fit("a ~ x + z", people()))
    weights = cp.weigh(Model(replace(fit, remarks=(caution("A code looks odd.", "data"), "A plain note."))))
    assert found(weights, check="data", severity="warning") == ["A code looks odd."]
    assert "A plain note" not in repr(cp.diagnose(weights))
