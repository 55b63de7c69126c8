"""Value labels stand for their codes, and a code for no answer is never an amount."""

import polars as pl
import pyreadstat
import pytest
from support import PANEL, close, same_tables

import counterpoise as cp
from counterpoise.cli import main

VISITS = cp.simulate(400, times=3, seed=3).with_columns(
    race=pl.col("id") % 3 + 1,
    smokes=pl.col("id") % 2 + 1,
    drinks=pl.when(pl.col("id") % 20 == 0).then(77).otherwise(pl.col("id") % 7),
)
PEOPLE = VISITS.filter(t=2)
LABELS = {
    "a": {0: "Placebo", 1: "Drug"},
    "race": {1: "White", 2: "Black", 3: "Unknown"},
    "smokes": {1: "No", 2: "Yes"},
    "drinks": {77: "Weiß nicht"},
}


def saved(table, folder, kind="dta", **options):
    if kind == "dta":
        pyreadstat.write_dta(table.to_pandas(), folder / "d.dta", variable_value_labels=LABELS)
        return cp.DataFile(folder / "d.dta", **options)
    getattr(table, f"write_{kind}")(folder / f"d.{kind}")
    return cp.DataFile(folder / f"d.{kind}", value_labels=LABELS, **options)


@pytest.mark.parametrize("kind", ["dta", "csv", "parquet"])
@pytest.mark.parametrize(
    ("worded", "coded"),
    [
        ("C(race, reference='Black')", "C(race, reference=2)"),
        ("I(smokes == 'Yes') * l", "I(smokes == 2) * l"),
        ("I(race in ['black', 'White'])", "I(race < 3)"),
        ("I(lag(a) == 'Drug')", "lag(a)"),
        ("C(drinks)", "C(drinks)"),
    ],
)
def test_a_label_stands_for_its_code(tmp_path, kind, worded, coded):
    executor = cp.Local(stream=kind == "parquet")
    model = cp.fit(
        f"a ~ {worded}", saved(VISITS, tmp_path, kind), **PANEL, subset="smokes != 'No' | age > 45",
        executor=executor,
    )  # fmt: skip
    plain = cp.fit(f"a ~ {coded}", VISITS, **PANEL, subset="smokes != 1 | age > 45")
    close(model.table["estimate"], plain.table["estimate"])
    close(model.predict(VISITS), plain.predict(VISITS))


def test_labels_name_arms_strategies_and_moderators(tmp_path):
    file = saved(PEOPLE, tmp_path)
    models = [
        cp.fit("a ~ l * C(race) + I(smokes == 'Yes')", file),
        cp.fit("a ~ l * C(race) + smokes", PEOPLE),
    ]
    ratios = [cp.odds_ratios(m, "l", at={"race": v}) for m, v in zip(models, ("Black", 2), strict=True)]
    close(*(own.table["estimate"] for own in ratios))
    effects = [cp.msm("y ~ a", cp.weigh(model)) for model in models]
    close(
        cp.contrast(effects[0], "Drug", "Placebo").table["estimate"],
        cp.contrast(effects[1], 1, 0).table["estimate"],
    )
    arms = [cp.fit("race ~ l", file, family="multinomial", treated=own) for own in ("Black", 2)]
    close(*(cp.weigh(model, estimand="ATT").values for model in arms))


@pytest.mark.parametrize(
    "term", ["drinks", "log(drinks + 1)", "bs(drinks, df=4)", "I(drinks > 3)", "l:drinks", "I(race)"]
)
def test_a_labelled_code_among_amounts_is_a_question(tmp_path, term):
    with pytest.raises(cp.DataError, match=r"(77 = Weiß nicht|3 = Unknown).*missing_codes"):
        cp.fit(f"a ~ {term}", saved(PEOPLE, tmp_path))


def test_so_it_is_in_an_outcome(tmp_path):
    weights = cp.weigh(cp.fit("a ~ l", saved(PEOPLE, tmp_path)))
    for analysis in (lambda: cp.effect(weights, "drinks"), lambda: cp.msm("drinks ~ a", weights)):
        with pytest.raises(cp.DataError, match="missing_codes"):
            analysis()


def test_a_category_raises_no_question(tmp_path):
    holed = PEOPLE.with_columns(pl.when(pl.col("id") % 11 > 0).then("race"))
    model = cp.fit("a ~ l + C(race) + I(drinks == 77)", saved(holed, tmp_path), missing="indicator")
    assert "race" in cp.report(cp.effect(cp.weigh(model), "y")).html


@pytest.mark.parametrize("kind", ["dta", "csv", "parquet"])
def test_listing_the_codes_settles_it(tmp_path, kind):
    answered = PEOPLE.remove(drinks=77)
    for codes, table in (([77], answered), (["Weiß nicht"], answered), ([], PEOPLE)):
        file = saved(PEOPLE, tmp_path, kind, missing_codes={"drinks": codes})
        model = cp.fit("a ~ drinks", file, missing="drop", executor=cp.Local(stream=kind == "parquet"))
        same_tables(model, cp.fit("a ~ drinks", table))


def test_a_word_for_missing_leaves_a_column_of_numbers(tmp_path):
    worded = PEOPLE.with_columns(pl.col("drinks").cast(str).replace("77", "not asked"))
    file = saved(worded, tmp_path, "csv", missing_codes={"drinks": ["not asked"]})
    same_tables(cp.fit("a ~ drinks", file, missing="drop"), cp.fit("a ~ drinks", PEOPLE.remove(drinks=77)))


def test_slips_are_named(tmp_path):
    with pytest.raises(cp.FormulaError, match="Did you mean `Black`"):
        cp.fit("a ~ I(race == 'Blak')", saved(PEOPLE, tmp_path))
    with pytest.raises(cp.OptionError, match="no label of `drinks`"):
        cp.fit("a ~ l", saved(PEOPLE, tmp_path, missing_codes={"drinks": ["Weis nicht"]}))
    with pytest.raises(cp.DataError, match="codes 2, 3"):
        cp.fit("a ~ I(race == 'Black')", saved(PEOPLE, tmp_path, value_labels={"race": {3: "Black"}}))


def test_a_study_file_supplies_labels_and_missing_codes(tmp_path, capsys):
    PEOPLE.write_csv(tmp_path / "d.csv")
    (tmp_path / "study.toml").write_text(
        """
        data = "d.csv"
        missing = "drop"
        variable_labels = { drinks = "Drinks a week" }
        value_labels.race = { 1 = "White", 2 = "Black", 3 = "Other" }
        missing_codes = { drinks = [77] }
        [treatment]
        formula = "a ~ drinks + C(race, reference='Black')"
        """
    )
    assert main(["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]) == 0
    assert (pl.read_parquet(tmp_path / "out/weights.parquet")["weight"] == 0).sum() == 20
