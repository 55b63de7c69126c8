"""Files as people save them."""

import gzip

import numpy as np
import polars as pl
import pyreadstat
import pytest
import xlsxwriter
from support import close, people, same_tables

import counterpoise as cp

FORMULA = "a ~ x + z + g"
TABLE = people(300).with_columns(pl.col("g").replace({"c": "é"}), pl.col("x").round(6))
CLEAN = TABLE.write_csv()


def fit(tmp_path, content, formula=FORMULA, name="data.csv", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return cp.fit(formula, tmp_path / name, **options)


VARIANTS = {
    **{
        name: TABLE.write_csv(separator=mark)
        for name, mark in {"semicolon": ";", "tab": "\t", "pipe": "|"}.items()
    },
    "decimal comma": TABLE.write_csv(separator=";", decimal_comma=True),
    "quoted decimal comma": TABLE.write_csv(decimal_comma=True),
    "crlf": CLEAN.replace("\n", "\r\n"),
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")},
    "title": "Study of x, 2020\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n", 5) + ",,,,\n\n",
    "padded": CLEAN.replace(",", " , "),
    "upper case": CLEAN.replace("x,z,g,a,y", "X,Z,G,A,Y"),
    "all quoted": TABLE.write_csv(quote_style="always"),
    "no last newline": CLEAN.rstrip(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_of_a_csv(tmp_path, name):
    same_tables(fit(tmp_path, VARIANTS[name]), cp.fit(FORMULA, TABLE), 1e-12)


@pytest.mark.parametrize(
    "ending", ['1,1,"a,b",0\n', '1,1,"a,b,c"\n\n', '1,1,"a,"b",0,1\n1,1,"a', "Total\n\n"]
)
def test_a_separator_in_quotes_hides_no_short_line(tmp_path, ending):
    with pytest.raises(cp.DataError, match=r"Line 302 |The last row"):
        fit(tmp_path, TABLE.write_csv(quote_style="non_numeric") + ending)


def test_gzip_and_what_was_assumed(tmp_path):
    model = fit(tmp_path, gzip.compress(("Title\n" + VARIANTS["decimal comma"]).encode()), name="data.csv.gz")
    same_tables(model, cp.fit(FORMULA, TABLE), 1e-12)
    assert "separator semicolon, decimal comma, header on line 2" in model.notes[0]


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "dta", "sav", "xpt", "xlsx"])
def test_other_formats(tmp_path, suffix):
    path, table = tmp_path / f"data.{suffix}", TABLE.with_columns(pl.col("g").replace({"é": "c"}))
    labels = {"variable_value_labels": {"a": {0: "untreated", 1: "treated"}}}
    if suffix == "xlsx":
        with xlsxwriter.Workbook(path) as book:
            book.add_worksheet("Notes").write("A1", "Read me")
            table.write_excel(book, "Data", position="B3")
    elif suffix in ("parquet", "arrow"):
        (table.write_parquet if suffix == "parquet" else table.write_ipc)(path)
    else:
        writer = getattr(pyreadstat, f"write_{suffix.replace('xpt', 'xport')}")
        writer(table.to_pandas(), path, **({} if suffix == "xpt" else labels))
    same_tables(cp.fit(FORMULA, path), cp.fit(FORMULA, table), 1e-10)


@pytest.mark.parametrize("mark", ["", "NA", "N/A", "NaN", "NULL", "."])
def test_marks_of_a_missing_number(tmp_path, mark):
    assert fit(tmp_path, CLEAN + f"{mark},1,a,0,1\n", missing="drop").n_rows == TABLE.height


def test_late_decimals_are_read_exactly(tmp_path):
    table = people(100_100).with_columns(
        x=pl.when(pl.int_range(pl.len()) < 100_000).then(pl.col("x").round()).otherwise("x")
    )
    same_tables(fit(tmp_path, table.write_csv().replace(".0,", ",")), cp.fit(FORMULA, table), 1e-12)


def test_ids_that_only_look_alike(tmp_path):
    ids = ["7", "007", *(str(9_000_000_000_000_000_000 + i) for i in range(298))]
    model = fit(tmp_path, TABLE.with_columns(id=pl.Series(ids)).write_csv(), id="id")
    cp.weigh(model).save(tmp_path / "weights.parquet")
    assert pl.read_parquet(tmp_path / "weights.parquet")["id"].to_list() == ids


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "<5,1,a,0,1\n", "'<5' on 1 row, for example data row 301"),
        (CLEAN + "0.5,unknown,a,0,1\n", "'unknown'"),
        (CLEAN + "0.5,1,B,0,1\n", "several ways: 'B', 'b'"),
        (CLEAN.replace("x,z,g,a,y", "x,z,g,a,x"), "2 columns named `x`"),
        (CLEAN + "0.5,1,a", "Line 302 .* may be cut off"),
        (CLEAN + "0,5,1,a,0,1\n", "Line 302 .* has 6 cells"),
        ("x;z;g;a\n1,234;0;a;1\n2,345;1;b;0\n", "decimal mark or a thousands separator"),
        ("", "no header"),
        ("x,z,g,a\n", "no rows"),
    ],
)
def test_damage_is_named(tmp_path, content, message):
    with pytest.raises(cp.DataError, match=message):
        fit(tmp_path, content)


def test_settings_settle_what_is_ambiguous(tmp_path):
    table = TABLE.with_columns(x=(pl.col("x").abs() * 1000 + 1001).round())
    texts = pl.Series([f"{value:,.0f}" for value in table["x"]])
    table.with_columns(x=texts).drop("y").write_csv(tmp_path / "data.csv")
    slopes = [
        cp.fit("a ~ x", cp.DataFile(tmp_path / "data.csv", decimal=mark)).table["estimate"][1]
        for mark in ".,"
    ]
    close(slopes, cp.fit("a ~ x", table).table["estimate"][1] * np.array([1, 1000]))


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "dta", "sav", "sas7bdat", "xlsx", "csv.gz"])
def test_a_corrupt_file_is_named(tmp_path, suffix):
    with pytest.raises(cp.DataError, match=f"data.{suffix}"):
        fit(tmp_path, bytes(range(256)) * 9, name=f"data.{suffix}")


def test_a_labelled_category_does_not_pass_for_a_number(tmp_path):
    table = cp.simulate(300, times=1).with_columns(race=pl.col("id") % 3 + 1).to_pandas()
    labels = {"race": {1: "white", 2: "black", 3: "other"}}
    pyreadstat.write_dta(table, path := tmp_path / "people.dta", variable_value_labels=labels)
    with pytest.warns(cp.CounterpoiseWarning, match=r"2 = black.*C\(race\)"):
        cp.fit("a ~ l + race", path)
    assert not any("labels" in note for note in cp.fit("a ~ l + C(race)", path).notes)


@pytest.mark.parametrize("separator", [";", "\t", "|"])
def test_a_point_groups_thousands_where_the_decimal_mark_is_a_comma(tmp_path, separator):
    table = cp.simulate(300, times=1).with_columns(pl.col("l").round(2), pay=pl.col("id") * 17)
    grouped = pl.Series("pay", [f"{pay:,}".replace(",", ".") for pay in table["pay"]])
    table.with_columns(grouped).write_csv(
        path := tmp_path / "people.csv", separator=separator, decimal_comma=True
    )
    same_tables(cp.fit("a ~ l + pay", table), cp.fit("a ~ l + pay", path))


def test_a_value_label_names_the_treatment(tmp_path):
    table, path = people(300).with_columns(pl.col("a") + 1), tmp_path / "people.sav"
    pyreadstat.write_sav(table.to_pandas(), path, variable_value_labels={"a": {1: "No", 2: "Yes"}})
    same_tables(cp.fit("a ~ x", path, treated="yes"), cp.fit("a ~ x", table, treated=2))


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_a_covariate_of_dates_is_a_trend(tmp_path, kind):
    table = people(300).with_columns(
        entry=pl.date(2020, pl.int_range(pl.len()) % 12 + 1, pl.int_range(pl.len()) % 7 + 1)
    )
    (table.write_csv if kind == "csv" else table.write_excel)(path := tmp_path / f"people.{kind}")
    same_tables(cp.fit("a ~ x + entry", path), cp.fit("a ~ x + entry", table))
