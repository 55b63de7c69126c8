"""Tables as people have them give the clean table's answer, or an error that names the cause."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import PANEL, RIGHT, close, people, same_tables

import counterpoise as cp


def weights_of(data, formula=RIGHT, **options):
    return cp.weigh(cp.fit(formula, data, **PANEL, **options)).values


@pytest.mark.parametrize("convert", ["to_pandas", "to_arrow", "lazy"])
def test_every_kind_of_table_agrees(visits, convert):
    close(weights_of(getattr(visits, convert)()), weights_of(visits), 1e-12)


@pytest.mark.parametrize(
    "ids",
    [
        pl.col("id"),
        "p" + pl.col("id").cast(str),
        pl.col("id").cast(str).cast(pl.Categorical),
        pl.col("id") / 2,
    ],
)
def test_row_order_and_ids_change_nothing(visits, ids):
    order = np.random.default_rng(0).permutation(visits.height)
    shuffled = visits.with_columns(id=ids)[order].to_pandas().set_index(order)
    close(weights_of(shuffled, executor=cp.Local(partition_rows=900)), weights_of(visits)[order], 1e-10)


def test_later_edits_of_the_table_change_nothing():
    table = people().to_pandas()
    weights = cp.weigh(cp.fit("a ~ x", table))
    table.loc[:, "y"] = 0.0
    assert cp.effect(weights, "y").table["estimate"][-1] > 0.5


def test_a_repeated_visit_is_refused(visits):
    with pytest.raises(cp.DataError, match="person 0 at time 1"):
        weights_of(pl.concat([visits, visits[1]]))


def test_a_gap_is_refused_or_ends_follow_up(visits):
    gapped = visits.remove(id=7, t=1)
    with pytest.raises(cp.DataError, match='gaps="censor"'):
        weights_of(gapped)
    values, kept = weights_of(gapped, gaps="censor"), ((gapped["id"] != 7) | (gapped["t"] == 0)).to_numpy()
    assert not values[~kept].any()
    close(values[kept], weights_of(gapped.filter(kept)), 1e-10)


def test_late_entry_and_leaving_are_findings(visits):
    ragged = visits.filter(pl.col("t") >= (pl.col("id") < 100), pl.col("t") < 4 - (pl.col("id") > 1300))
    messages = " ".join(cp.diagnose(cp.weigh(cp.fit(RIGHT, ragged, **PANEL))).table["message"])
    assert "100 people start follow-up later" in messages
    assert "199 people leave" in messages


@pytest.mark.parametrize("bad", [None, np.nan, np.inf])
def test_missing_values(visits, bad):
    holed = visits.with_columns(l=pl.when(id=5, t=2).then(bad).otherwise("l"))
    with pytest.raises(cp.DataError, match=r"`l` is missing or infinite on 1 row.*person 5, time 2"):
        weights_of(holed)
    values, kept = weights_of(holed, missing="drop"), ((visits["id"] != 5) | (visits["t"] < 2)).to_numpy()
    assert not values[~kept].any()
    close(values[kept], weights_of(visits.filter(kept)), 1e-10)


def test_indicators_equal_a_model_made_by_hand():
    holed = people().with_columns(
        x=pl.when(pl.int_range(pl.len()) % 9 > 0).then("x"),
        g=pl.when(pl.int_range(pl.len()) % 7 > 0).then("g"),
    )
    by_hand = holed.with_columns(
        pl.col("x").fill_null(0), pl.col("g").fill_null("none"), m=pl.col("x").is_null()
    )
    close(
        cp.fit("a ~ x + g", holed, missing="indicator").predict(), cp.fit("a ~ x + g + m", by_hand).predict()
    )


def test_unused_columns_may_hold_anything():
    table = people().with_columns(notes=None, nested=pl.lit([1, 2]))
    same_tables(cp.fit("a ~ x", table), cp.fit("a ~ x", people()))


@pytest.mark.parametrize("labels", [(False, True), ("no", "Yes"), ("0", "1"), (0.0, 1.0), ("FALSE", "TRUE")])
def test_spellings_of_a_treatment(visits, labels):
    close(
        weights_of(visits.with_columns(pl.col("a").replace_strict([0, 1], labels))), weights_of(visits), 1e-12
    )


@pytest.mark.parametrize("labels", [(1, 2), (2, 1), ("placebo", "drug")])
def test_other_labels_need_treated(visits, labels):
    relabelled = visits.with_columns(pl.col("a").replace_strict([0, 1], labels))
    with pytest.raises(cp.DataError, match="treated="):
        weights_of(relabelled)
    results = [
        cp.msm("y ~ C(t) + cum(a)", cp.weigh(cp.fit(RIGHT, table, **PANEL, treated=one)))
        for table, one in ((relabelled, labels[1]), (visits, None))
    ]
    same_tables(*results)
    same_tables(*map(cp.contrast, results))


def test_a_stray_treatment_value_is_listed():
    with pytest.raises(cp.DataError, match="0, 1, 9; 9 is on 1 row, for example data row 4"):
        cp.fit("a ~ x", people().with_columns(people()["a"].scatter(3, 9)))


@pytest.mark.parametrize("kind", [pl.Int8, pl.UInt8, pl.Float32, pl.Decimal(10, 2)])
def test_narrow_types_are_widened(kind):
    table = people().with_columns(n=(pl.col("x") * 15 + 60).round().clip(0, 120))
    formula = "a ~ n + I(n * n) + I(z - 1):n"
    same_tables(cp.fit(formula, table.cast({"n": kind, "z": kind})), cp.fit(formula, table))


@pytest.mark.parametrize(("shift", "scale"), [(1e6, 1), (0, 1e9), (0, 1e-9), (3e4, 1e4)])
def test_location_and_scale_change_nothing(visits, shift, scale):
    formula = "a ~ t * l + I(t**2) + lag(a) + age * sex + I(age**2)"
    moved = visits.with_columns(pl.col("l", "age") * scale + shift, t=pl.col("t") + 2015)
    models = [cp.fit(formula, table, **PANEL) for table in (moved, visits)]
    close(models[0].predict(), models[1].predict(), 1e-6)
    errors = [model.table.filter(term="t:l")["std_error"].item() for model in models]
    close(errors[0] * scale, errors[1])
    close(*(cp.msm("y ~ t + cum(a)", cp.weigh(model)).table.row(-1)[1:3] for model in models))


def test_categories_keep_the_users_order():
    table = people().to_pandas()
    table["g"] = pd.Categorical(table.g, ["c", "unused", "a", "b"], ordered=True)
    table["n"] = np.resize(["10", "2", "1"], len(table))
    expected = ["Intercept", "g[T.a]", "g[T.b]", "n[T.2]", "n[T.10]"]
    assert cp.fit("a ~ g + n", table).table["term"].to_list() == expected
    assert (
        cp.fit("a ~ g + n", pl.from_pandas(table).cast({"g": pl.Enum(table.g.cat.categories)}))
        .table["term"]
        .to_list()
        == expected
    )


def test_prediction_on_new_rows(visits):
    model = cp.fit("a ~ C(t) * bs(l, df=4) + lag(a) + scale(age)", visits, **PANEL)
    close(model.predict(visits[:40].reverse()), model.predict()[:40][::-1])
    with pytest.raises(cp.DataError, match="level 'd'"):
        cp.fit("a ~ g", people()).predict(pl.DataFrame({"g": ["a", "d"]}))


@pytest.mark.parametrize("name", ["C", "class", "BMI (kg/m²)", "dose[mg]", "in", "term"])
def test_awkward_column_names(visits, name):
    model = cp.fit(f"a ~ C(t) * `{name}` + I(`{name}` ** 2)", visits.rename({"l": name}), **PANEL)
    close(model.predict(), cp.fit("a ~ C(t) * l + I(l ** 2)", visits, **PANEL).predict())
    assert f"C(t)[T.1]:{name}" in repr(model)
    assert name in cp.report(cp.weigh(model)).html


def test_near_matches_are_suggested():
    with pytest.raises(cp.DataError, match="Did you mean `age`"):
        cp.fit("a ~ agee", cp.simulate(10, times=1))
    with pytest.raises(cp.OptionError, match="Did you mean `stabilize`"):
        cp.weigh(cp.fit("a ~ x", people()), stabilise=False)


@pytest.mark.parametrize(
    ("rows", "message"),
    [(pl.lit(False), "no rows"), (pl.col("id") == 3, "1 person"), (pl.col("a") == 1, "is 1 on all")],
)
def test_too_little_data(visits, rows, message):
    with pytest.raises(cp.DataError, match=message):
        cp.fit("a ~ l", visits.filter(rows), **PANEL, gaps="censor")


@pytest.mark.parametrize(
    "labels",
    [
        [1980, 1982, 1983, 1990],
        ["V1", "V2", "V10", "V11"],
        [datetime.date(2020, m, 1) for m in (1, 2, 5, 11)],
        ["13/01/2020", "02/02/2020", "01/03/2020", "01/01/2021"],
    ],
)
def test_times_are_put_in_their_own_order(visits, labels):
    relabelled = visits.with_columns(pl.col("t").replace_strict(range(4), labels))
    close(weights_of(relabelled), weights_of(visits), 1e-10)
    assert (
        cp.balance(cp.weigh(cp.fit(RIGHT, relabelled, **PANEL)))
        .table["t"]
        .unique(maintain_order=True)
        .to_list()
        == labels
    )


@pytest.mark.parametrize(
    "labels", [["pre", "mid", "post", "end"], ["01/02/2020", "02/02/2020", "01/03/2020", "02/03/2020"]]
)
def test_unclear_times_are_refused(visits, labels):
    with pytest.raises(cp.DataError, match="2024-01-31"):
        weights_of(visits.with_columns(pl.col("t").replace_strict(range(4), labels)))


@pytest.mark.parametrize("absorbing", [False, True])
@pytest.mark.parametrize("spelling", ["yes first", "1 first", "mixed case"])
def test_a_treatment_in_words_is_the_same_treatment(spelling, absorbing):
    visits = cp.simulate(600, times=3, seed=2)
    visits = visits.with_columns(pl.col("a").cum_max().over("id")) if absorbing else visits
    words = pl.col("a").replace_strict({1: "Yes", 0: "No"})
    spelt = {
        "yes first": words.cast(pl.Enum(["Yes", "No"])),
        "1 first": pl.col("a").cast(pl.String).cast(pl.Enum(["1", "0"])),
        "mixed case": pl.when(pl.col("sex") == 1).then(words).otherwise(words.str.to_lowercase()),
    }[spelling]
    formula = "a ~ t + l" + " + lag(a)" * (not absorbing)
    models = [
        cp.fit(formula, own, **PANEL, absorbing=absorbing) for own in (visits, visits.with_columns(a=spelt))
    ]
    same_tables(*(cp.msm("y ~ t + a + lag(a)", cp.weigh(model)) for model in models))


@pytest.mark.parametrize("terms", ["C(t) + cum(l)", "t + cum(l)", "C(t) + l + lag(l)", "C(t) * (l + lag(l))"])
def test_the_history_of_a_shifted_column_keeps_its_precision(terms):
    visits = cp.simulate(800, times=4, seed=2)
    near, far = (
        cp.fit(f"a ~ {terms} + lag(a)", visits.with_columns(pl.col("l") + shift), **PANEL)
        for shift in (1, 1e6)
    )
    assert near.aliased == far.aliased
    close(far.predict(), near.predict())
    close(*(model.table.filter(term="lag(a)")["estimate", "std_error"] for model in (near, far)))
    for method in ("wald", "lr"):
        same_tables(*(cp.common_slope_test(model, method=method) for model in (near, far)), 1e-5)
    given = dict(far.table.fill_null(0)["term", "estimate"].rows())
    again = cp.from_coefficients(far.formula, given, visits.with_columns(pl.col("l") + 1e6), **PANEL)
    close(again.predict(), near.predict(), 1e-5)
    close(*(cp.recenter(model, {"lag(a)": 1}).table["estimate"][-1] for model in (near, far)))


def test_a_product_with_such_a_history_is_refused_until_it_is_centred():
    visits = cp.simulate(800, times=4, seed=2)
    far, formula = visits.with_columns(pl.col("l") + 1e6), "a ~ C(t) * lag({}) * sex"
    with pytest.raises(cp.CounterpoiseError, match=r"center\(l\)"):
        cp.fit(formula.format("l"), far, **PANEL)
    close(
        cp.fit(formula.format("center(l)"), far, **PANEL).predict(),
        cp.fit(formula.format("l"), visits, **PANEL).predict(),
    )


def test_a_product_with_nearly_a_function_of_time_is_right_or_refused():
    visits, formula = cp.simulate(800, times=4, noise=1, seed=2), "a ~ C(t) * l + x1 * l"
    near, far = (visits.with_columns(pl.col("x1") + shift * pl.col("t")) for shift in (1e4, 1e6))
    close(cp.fit(formula, near, **PANEL).predict(), cp.fit(formula, visits, **PANEL).predict())
    with pytest.raises(cp.CounterpoiseError, match="function of time"):
        cp.fit(formula, far, **PANEL)


def test_arrow_types_keep_their_meaning():
    import pyarrow as pa

    table = cp.simulate(300, times=3).with_columns(t=pl.date(2020, pl.col("t") + 1, 1)).to_pandas()
    table["size"] = pd.cut(table["age"], [0, 45, 55, 120], labels=["low", "mid", "high"])
    arrow = pa.Table.from_pandas(table.assign(t=table["t"].dt.date))
    for other in (arrow, arrow.to_pandas(types_mapper=pd.ArrowDtype)):
        same_tables(*(cp.fit("a ~ C(t) + size", own, **PANEL) for own in (table, other)))


@pytest.mark.parametrize("form", ["${}", "{}%", "19{}-01-31"])
def test_formatted_numbers_do_not_become_a_category(form):
    table = cp.simulate(600, times=1).with_columns(cost=pl.format(form, pl.col("id") % 80 + 10))
    with pytest.raises(cp.CounterpoiseError, match="numbers or dates stored as text"):
        cp.fit("a ~ cost", table)


def test_a_prediction_does_not_depend_on_the_other_rows():
    table = people().with_columns(g=pl.when(pl.int_range(pl.len()) % 9 > 0).then("g"))
    model, kept = cp.fit("a ~ x + g", table, missing="indicator"), table["g"].ne_missing("a")
    close(model.predict(table.filter(kept)), model.predict()[kept.to_numpy()])


def test_a_date_can_be_compared_with_the_time():
    visits = cp.simulate(300)
    dated = visits.with_columns(t=pl.date(2020, pl.col("t") + 1, 1))
    expected = cp.fit("a ~ l * I(t >= 2)", visits, **PANEL).predict()
    close(cp.fit("a ~ l * I(t >= '2020-03-01')", dated, **PANEL).predict(), expected)


@pytest.mark.parametrize("kind", [pl.Decimal(10, 0), pl.Int128, pl.Duration("ms")])
def test_unusual_types_of_id_and_time(kind, tmp_path):
    visits = cp.simulate(300)
    model = cp.fit(
        RIGHT, visits.with_columns(pl.col("id", "t").cast(kind)), **PANEL, executor=cp.Local(stream=True)
    )
    cp.weigh(model).save(tmp_path / "weights.csv")
    close(pl.read_csv(tmp_path / "weights.csv")["weight"], weights_of(visits))


def test_new_rows_need_their_history_and_may_spell_time_otherwise():
    visits = cp.simulate(300).with_columns(t=pl.date(2020, pl.col("t") + 1, 1))
    model = cp.fit(RIGHT, visits, **PANEL)
    close(model.predict(visits.with_columns(pl.col("t").cast(pl.String))), model.predict())
    with pytest.raises(cp.CounterpoiseError, match="earlier rows"):
        model.predict(visits.filter(pl.col("t").dt.month() == 3))


def test_a_comparison_holds_at_its_boundary_in_single_precision():
    table = people().with_columns(dose=(pl.int_range(pl.len()) % 10 / 10).round(1).cast(pl.Float32))
    assert cp.fit("a ~ x", table, at_risk="dose >= 0.7").n_rows == 600


def test_the_history_of_a_category_is_a_category():
    visits = cp.simulate(500).with_columns(k=pl.col("l").abs().floor().clip(0, 2))
    for helper in ("lag", "baseline"):
        models = [
            cp.fit(f"a ~ C(t) + {own}", visits, **PANEL) for own in (f"{helper}(C(k))", f"C({helper}(k))")
        ]
        close(*(model.table["estimate"] for model in models))
