"""Odds ratios, tests and centring, with the worked examples of the manual."""

import numpy as np
import polars as pl
import pytest
from support import PANEL, RIGHT, by_term, close, people, same_tables

import counterpoise as cp

TWO_TIMES = pl.DataFrame({"id": [1, 1, 2, 2], "t": [0, 1, 0, 1], "x": [1, 1, 0, 0], "a": [1, 0, 0, 1]})
CORNERS = pl.DataFrame({"x": [0, 1, 0, 1], "z": [0, 0, 1, 1], "a": [0, 1, 1, 0]})


def rounded(values, expected):
    close(values, expected, 0, 6e-4 if np.max(expected) > 1.5 else 6e-5)


def changing_slope():
    coefficients = {"Intercept": -1, "C(t)[T.1]": 0.5, "x": 0.8, "C(t)[T.1]:x": -1.1}
    return cp.from_coefficients("a ~ C(t) * x", coefficients, TWO_TIMES, **PANEL)


def interaction(*values):
    return cp.from_coefficients(
        "a ~ x * z", dict(zip(["Intercept", "x", "z", "x:z"], values, strict=True)), CORNERS
    )


def test_a_slope_that_changes():
    table = cp.odds_ratios(changing_slope(), "x").table
    rounded(table["estimate"], [2.2255, 0.7408])
    rounded(table["probability_from", "probability_to"], [[0.2689, 0.4502], [0.3775, 0.3100]])
    assert table["std_error"].is_null().all()
    rounded(cp.intercepts(changing_slope()).table["estimate"], [-1, -0.5])


def test_the_weight_of_one_sequence():
    close(cp.weigh(changing_slope(), stabilize=False).values[1], 3.21954, 2e-6)
    first, second = np.log(0.3 / 0.7), np.log(0.6 / 0.4)
    numerator = cp.from_coefficients(
        "a ~ C(t)", {"Intercept": first, "C(t)[T.1]": second - first}, TWO_TIMES, **PANEL
    )
    rounded(cp.weigh(changing_slope(), stabilize=numerator).values[1], 0.38635)


def test_coefficients_from_shares():
    rows = [
        (10 * x + i, t, x, int((i + 3 * t) % 10 < n))
        for (t, x), n in {(0, 0): 2, (0, 1): 5, (1, 0): 4, (1, 1): 4}.items()
        for i in range(10)
    ]
    model = cp.fit("a ~ C(t) * x", pl.DataFrame(rows, ["id", "t", "x", "a"], orient="row"), **PANEL)
    rounded([by_term(model)[term] for term in ("Intercept", "x", "C(t)[T.1]:x")], [-1.3863, 1.3863, -1.3863])
    rounded(cp.intercepts(model).table["estimate"], [-1.3863, -0.4055])


def test_two_binary_predictors():
    model = interaction(-1, 1, -1, 1.5)
    rounded(model.predict(), [0.2689, 0.5, 0.1192, 0.6225])
    rounded(cp.odds_ratios(model, "x").table["estimate"], [2.718, 12.182])
    rounded(cp.odds_ratios(model, "x", relative=True).table["estimate"], [1, 4.482])


def test_a_continuous_predictor_and_a_moderator():
    table = cp.odds_ratios(interaction(-2, 0.5, 0.8, 0.4), "x", at={"x": 2, "z": [0, 1]}).table
    rounded(table["probability_from"], [0.2689, 0.6457])
    rounded(table["estimate"], [1.649, 2.460])


def test_centring():
    model = interaction(-1, 0.4, 0.2, 0.3)
    centred = cp.recenter(model, {"x": 2, "z": 1})
    close(centred.table["estimate"], [0.6, 0.7, 0.8, 0.3])
    rounded([own.predict(pl.DataFrame({"x": [3], "z": [2]}))[0] for own in (model, centred)], [0.9168] * 2)


@pytest.mark.parametrize(
    "formula",
    [
        RIGHT + " + I(age**2)",
        "a ~ t * l * age + C(sex) * age + bs(l, df=4):sex",
        "a ~ C(t) * (age + lag(a)) + l",
    ],
)
def test_recentring_equals_a_refit(visits, formula):
    centred = cp.recenter(
        cp.fit(formula, visits, **PANEL), {"age": 50, **({"t": 2} if " t " in formula else {})}
    )
    same_tables(centred, cp.fit(centred.formula, visits, **PANEL), 1e-7)


def test_missing_main_effects_are_noted(visits):
    model = cp.fit("a ~ l + age:sex", visits, **PANEL)
    assert "without all their main effects: age:sex" in repr(model)
    assert "main effects" not in repr(cp.fit("a ~ C(t) + l + t:l", visits, **PANEL))
    with pytest.raises(cp.OptionError, match="lower-order"):
        cp.recenter(model, {"age": 50})


def test_zero_outside_the_range_is_noted(visits):
    model = cp.fit(RIGHT, visits, **PANEL)
    assert "`age`" in cp.intercepts(model).notes[0]
    assert not cp.intercepts(cp.recenter(model, {"age": 50})).notes


def test_ratios_are_contrasts_of_predictions():
    model = cp.fit("a ~ bs(x, df=4) * g * z", people(5000))
    table = cp.odds_ratios(model, "x", step=0.5).table
    assert table.height == 3 * 3 * 2
    before, after = model.predict(table), model.predict(table.with_columns(pl.col("x") + 0.5))
    close(table["estimate"], after / (1 - after) * (1 - before) / before)
    close(table["difference"], after - before)
    levels = cp.odds_ratios(cp.fit("a ~ C(g, 'b') + x", people()), "g")
    close(np.log(levels.table["estimate"]), cp.fit("a ~ C(g, 'b') + x", people()).table["estimate"][1:3])


def test_the_first_lag_has_no_ratio(visits):
    model = cp.fit("a ~ C(t) * (l + lag(a))", visits, **PANEL)
    assert cp.odds_ratios(model, "lag(a)").table["estimate"].is_null().to_list() == [
        True,
        False,
        False,
        False,
    ]
    for method in ("lr", "wald", "score", "robust"):
        assert by_term(cp.common_slope_test(model, method=method), "df") == {"all": 5, "l": 3, "lag(a)": 2}


def test_a_wald_test_of_one_term_is_its_z_squared(visits):
    model = cp.fit(RIGHT, visits, **PANEL)
    close(
        cp.joint_test(model, "sex:age", method="wald").table["p_value"],
        by_term(model, "p_value")["age:sex"],
        atol=0,
    )
    assert "Null hypothesis" in repr(cp.joint_test(model, "C(t):l"))
    with pytest.raises(cp.OptionError, match="Neither model contains"):
        cp.joint_test(model, cp.fit("a ~ I(l**2)", visits, **PANEL))


def test_sampling_weights_have_no_likelihood():
    model = cp.fit("a ~ x + z", people().with_columns(w=pl.col("y").abs()), sampling_weights="w")
    assert "robust" in cp.joint_test(model, "z").title
    for refused in (lambda: cp.joint_test(model, "z", method="lr"), lambda: model.aic):
        with pytest.raises(cp.OptionError, match="sampling weights"):
            refused()


def test_tests_hold_their_size():
    """A quick version of the validation study."""
    models = [
        cp.fit("a ~ C(t) * lag(a) + l", cp.simulate(300, slopes=(0.5, 0.5), seed=seed), **PANEL)
        for seed in range(100)
    ]
    for method in ("lr", "wald", "score", "robust"):
        statistics = [cp.common_slope_test(model, method=method).table["statistic"][0] for model in models]
        assert abs(np.mean(statistics) - 3) < 3 * np.sqrt(6 / 100)


def test_a_given_model_needs_no_response_until_it_is_weighed():
    model = cp.from_coefficients("a ~ x", {"Intercept": -1, "x": 1}, pl.DataFrame({"x": [0, 1]}))
    assert "were given" in repr(model)
    with pytest.raises(cp.DataError, match="no `a`"):
        _ = model.loglik
    with pytest.raises(cp.DataError, match="no column `a`"):
        cp.weigh(model)


def test_recentring_replaces_a_zero_that_was_moved_already():
    table = cp.simulate(800, times=1)
    found = cp.recenter(cp.fit("a ~ I(age - 50) * sex + I((age - 50) ** 2)", table), {"age": 60})
    same_tables(found, cp.fit("a ~ I(age - 60) * sex + I((age - 60) ** 2)", table), 1e-7)
    with pytest.raises(cp.CounterpoiseError, match="zero of its own"):
        cp.recenter(cp.fit("a ~ I(age / 10 - 5) * sex", table), {"age": 60})


def test_given_coefficients_are_not_changed_unseen():
    table = cp.simulate(100, times=1)
    with pytest.warns(cp.CounterpoiseWarning, match="from these rows"):
        cp.from_coefficients("a ~ center(age)", {"Intercept": 0, "center(age)": 0.1}, table)
    with pytest.raises(cp.CounterpoiseError, match="twice"):
        cp.from_coefficients("a ~ l:age", {"Intercept": 0, "l:age": 1, "age:l": 2}, table)


@pytest.mark.parametrize("terms", ["C(t):C(sex)", "C(t) + t:l"])
def test_a_common_slope_must_be_nested(visits, terms):
    with pytest.raises(cp.CounterpoiseError, match="lower-order"):
        cp.common_slope_test(cp.fit(f"a ~ {terms}", visits, id="id", time="t"))


def test_ratios_are_relative_to_one_that_exists(visits):
    model = cp.fit("a ~ C(t) * lag(a)", visits, id="id", time="t")
    plain, relative = (
        cp.odds_ratios(model, "lag(a)", relative=own).table["estimate"] for own in (False, True)
    )
    assert relative[0] is None
    close(relative[1:], plain[1:] / plain[1])
