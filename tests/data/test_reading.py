"""Each kind of file gives the values that were saved in it, or an error that names the cause."""

import csv
import io
import unicodedata
import uuid
from datetime import date, datetime, time, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlsxwriter
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from support import PANEL, close, people, same_tables

import counterpoise as cp
from counterpoise.cli import main
from counterpoise.data.stores import hash_ids, mix
from counterpoise.data.times import learn_times
from counterpoise.reading.files import open_source


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values(data, name="z", ids=()):
    return open_source(data, [name], ids).read([name])[name].to_list()


def saved(content, name="table.csv"):
    with open(name, "wb") as file:  # noqa: PTH123
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def workbook(*cells, under=(), merge=None):
    formats = {date: "dd/mm/yyyy", datetime: "dd/mm/yyyy hh:mm", time: "hh:mm", timedelta: "[h]:mm"}
    with xlsxwriter.Workbook("table.xlsx") as book:
        sheet = book.add_worksheet()
        if merge:
            sheet.merge_range(merge, "")
        for row, own in enumerate([("n", "z"), *enumerate(cells), *under]):
            for column, cell in enumerate(own):
                form = formats.get(type(cell))
                sheet.write(row, column, cell, form and book.add_format({"num_format": form}))
    return "table.xlsx"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([2.625, "0,75", 4], [2.625, 0.75, 4]),
        ([2.625, " 0.75", "NA", None], [2.625, 0.75, None, None]),
        ([1 / 3, 1e-12], [1 / 3, 1e-12]),
        (["401.9", "401.90"], ["401.9", "401.90"]),
        ([401.9, "401.90"], ["401.9", "401.90"]),
        ([True, False, "TRUE"], [1, 0, 1]),
        ([date(2021, 3, 4), "2021-03-05", None], [date(2021, 3, 4), date(2021, 3, 5), None]),
        ([date(2021, 3, 4), datetime(2021, 3, 4, 6)], [datetime(2021, 3, 4), datetime(2021, 3, 4, 6)]),
        ([time(6), timedelta(hours=36)], [timedelta(hours=6), timedelta(hours=36)]),
    ],
)
def test_cells_of_a_workbook(cells, expected):
    assert values(workbook(*cells)) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([2.5, "1,250"], "thousands separator"),
        ([2.5, "1.250"], "thousands separator"),
        ([2.5, date(2021, 5, 1)], "a date on row 3, but '2.5' on row 2"),
        ([date(2021, 5, 1), "01/02/2021"], "one format"),
    ],
)
def test_unclear_cells_of_a_workbook(cells, message):
    with pytest.raises(cp.DataError, match=message):
        values(workbook(*cells))


def test_an_unreadable_column_does_not_stop_a_draft(tmp_path):
    assert main(["init", workbook(date(2021, 5, 1), "soon")]) == 0
    assert "#   n: " in (tmp_path / "study.toml").read_text()


def test_the_intervals_of_a_cut_are_read_or_named():
    table = people(300).to_pandas()
    table["z"] = pd.cut(table["x"], [-9, -1, 0, 9])
    table.to_feather("table.feather")
    for data in (pa.table(table), "table.feather"):
        try:
            close(cp.fit("a ~ z", data).table["estimate"], cp.fit("a ~ z", table).table["estimate"])
        except cp.DataError as error:  # some versions of pandas cannot read back what they wrote
            assert "labels=" in str(error)


def test_ids_and_merged_cells_in_a_workbook():
    assert values(workbook(3.2, "3.20", 7, "007"), ids=["z"]) == ["3.2", "3.20", "7", "007"]
    assert values(workbook(5, None, 6, merge="B2:B3")) == [5, 5, 6]


def test_codes_that_spell_one_number_are_a_question():
    table = people(300).with_columns(pl.col("g").replace({"a": "8.1", "b": "8.10", "c": "9"}))
    table.write_excel("table.xlsx")
    same_tables(cp.fit("a ~ C(g)", "table.xlsx"), cp.fit("a ~ C(g)", table))
    with pytest.raises(cp.DataError, match=r"write C\(g\)"):
        cp.fit("a ~ g", "table.xlsx")


def test_two_decimal_marks_do_not_make_a_category():
    table = people(300).with_columns(pl.col("g").replace({"a": "1,5", "b": "2.5", "c": "3"}))
    with pytest.raises(cp.DataError, match="one decimal mark"):
        cp.fit("a ~ g", saved(table.write_csv()))


@pytest.mark.parametrize("cell", ["1.5x", "1 5", "0x10", "1_0", "5%", "1-2", "1e"])
def test_a_late_cell_that_only_begins_as_a_number_stays_text(cell):
    assert values(saved("w,z\n" + "1,2.5\n" * 2000 + f"1,{cell}\n"))[-1] == cell


def test_notes_under_a_table_are_left_out_and_totals_are_refused():
    for path in (workbook(4, 5, under=[(), ("Provisional",)]), saved("n,z\n0,4\n1,5\n,\nProvisional,\n")):
        assert values(path) == [4, 5]
        assert "1 line of notes" in open_source(path).notes[1]
    for path in (workbook(4, 5, under=[("Total", 9)]), saved("n,z\n0,4\n1,5\nTotal,9\n")):
        with pytest.raises(cp.DataError, match="sum up"):
            values(path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('z,w\n1,5" nail\n2,x\n3,6" nail\n', [1, 2, 3]),
        ('w, z\n"a, b", "1"\n"c", "2"\n', [1, 2]),
        ('"two\nlines",z\n1,2\n', [2]),
        ('A "title\nw,z\n1,2\n', [2]),
        ("w,z\r1,2\r3,4", [2, 4]),
        ("w,z\n1,2,\n3,4,,\n", [2, 4]),
        ("w,z\n1,\n\n,\n \n3,4\n\n\n", [None, 4]),
        ('"w" "z"\n"1" 5 6\n"3" 7 8\n', [6, 8]),
        ("w,z\n1,9007199254740993\n2,9007199254740992\n", ["9007199254740993", "9007199254740992"]),
        ("w,z\n" + "1,1\n" * 2000 + "1,NA\n1,2.5\n", [1] * 2000 + [None, 2.5]),
        ("w,z\n1,Genève\n2," + unicodedata.normalize("NFD", "Genève"), ["Genève"] * 2),
        *(
            (f"w,z\n1,{word}\n".encode(code), [word])
            for word in ("µg", "½", "€")
            for code in ("utf-8", "cp1252")
        ),
    ],
    ids=lambda own: repr(own)[:30],
)
def test_delimited_text(content, expected):
    assert values(saved(content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("z,v,w\n1,2\n1,2,3,4\n", "Line 2 .* 2 cells"),
        ('z,w\n1,"a\nb"\n1,2,3\n', "Line 4 .* 3 cells"),
        ("z,w\n1,0,5\n2,0,7\n", "Line 2 .* 3 cells"),
        ('z,w\n1,"a"\n2,5" x\n3,b\n4,6" x\n', "Line 3 .* quotation mark"),
        ("z,w\n1,2\n".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_damage_outside_the_used_columns_is_named(content, message):
    with pytest.raises(cp.DataError, match=message):
        values(saved(content))


@settings(deadline=None, max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(*[st.text('b,"\n é', max_size=5)] * 2), min_size=1, max_size=6),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_writes_is_read_back(rows, quoting):
    assume(not any(after.startswith(" ") and '"' in after for _, after in rows))  # taken for padded quotes
    rows = [(before, n, after) for n, (before, after) in enumerate(rows)]
    csv.writer(text := io.StringIO(), quoting=quoting).writerows([("v", "z", "w"), *rows])
    assert values(saved(text.getvalue())) == list(range(len(rows)))
    assert values("table.csv", "w") == [after.strip() or None for *_, after in rows]


@pytest.mark.parametrize(
    ("suffix", "form", "stored", "expected"),
    [
        ("dta", "%tdMon_dd,_CCYY", 366, date(1961, 1, 1)),
        ("dta", "%-td", -1, date(1959, 12, 31)),
        ("dta", "%tcDDmonCCYY_HH:MM", 90_000_000, datetime(1960, 1, 2, 1)),
        ("dta", "%tcHH:MM", 3_600_000, timedelta(hours=1)),
        ("dta", "%tm", 14, 14),
        ("dta", "%9.0g", 366, 366),
        ("xpt", "WORDDATE18", 366, date(1961, 1, 1)),
        ("xpt", "DTDATE9", 90_000, datetime(1960, 1, 2, 1)),
        ("xpt", "TIME8", 90_000, timedelta(hours=25)),
        ("xpt", "DOLLAR8", 366, 366),
        ("sav", "MOYR8", 141_428 * 86_400, date(1970, 1, 1)),
        ("sav", "DTIME11", 90_000, timedelta(hours=25)),
    ],
)
def test_display_formats(suffix, form, stored, expected):
    write = getattr(pyreadstat, f"write_{suffix.replace('xpt', 'xport')}")
    write(pd.DataFrame({"z": [stored, np.nan], "w": 1.0}), f"table.{suffix}", variable_format={"z": form})
    assert values(f"table.{suffix}") == [expected, None]


def test_a_plain_number_is_not_compared_with_a_date():
    with pytest.raises(cp.FormulaError, match="does not hold dates"):
        cp.fit("a ~ I(x > '2020-01-01')", people())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_text_in_a_transport_file(encoding):
    pyreadstat.write_xport(pd.DataFrame({"z": ["QQQQQ", "b"]}), "table.xpt")
    with open("table.xpt", "rb") as file:  # noqa: PTH123
        content = file.read().replace(b"QQQQQ", "José".encode(encoding).ljust(5))
    assert values(saved(content, "table.xpt")) == ["José", "b"]


def test_only_the_used_columns_of_a_stata_file_are_read():
    pyreadstat.write_dta(people(50).to_pandas(), "table.dta")
    assert set(open_source("table.dta", ["x", "a"]).columns) == {"x", "a"}


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical.from_codes([0, 1, 2], ["low", "mid", "high"]),
        pd.Categorical.from_codes([2, 1, 0], ["low", "mid", "high"], ordered=True),
        pd.Categorical([10, 2, 30]),
        pd.period_range("2020-11", periods=3, freq="M"),
        pd.period_range("2020-11", periods=3, freq="Q"),
        pd.date_range("2020-03-28", periods=3, tz="America/Lima"),
        pd.date_range("2020-03-28", periods=3, tz="+05:30"),
        pd.to_timedelta([1, 30, 4], "h"),
        pd.Series([time(1), time(13), time(4)]),
    ],
)
def test_a_pandas_column_means_the_same_in_a_file(suffix, column):
    table = people(300).to_pandas().assign(z=pd.Series(column).take(np.arange(300) % 3).array)
    getattr(table, f"to_{suffix}")(f"table.{suffix}")
    same_tables(cp.fit("a ~ z", f"table.{suffix}"), cp.fit("a ~ z", table))


@pytest.mark.parametrize("kind", [pl.Enum(["c", "unused", "a", "b"]), pl.Categorical])
def test_a_polars_category_means_the_same_in_a_file(kind):
    table = people(300).sort("g", descending=True).cast({"g": kind})
    table.write_parquet("table.parquet", row_group_size=70)
    table.write_ipc("table.arrow")
    for data in ("table.parquet", "table.arrow", table.to_arrow()):
        same_tables(cp.fit("a ~ g", data), cp.fit("a ~ g", table))


def test_arrow_types_that_polars_lacks():
    ids = [uuid.UUID(int=n) for n in (1, 2**100)]
    labelled = pa.field("z", pa.float64(), metadata={"ARROW:extension:name": "arrow.r.vctrs"})
    table = pa.table(
        {
            "id": pa.array([own.bytes for own in ids], pa.uuid()),
            "unused": pa.array([[1], [2]], pa.list_view(pa.int64())),
            "^.*$": [0, 0],
            "z.score": [5, 6],
        }
    ).append_column(labelled, pa.array([1.0, 2.0]))
    pq.write_table(table, "table.parquet")
    assert values("table.parquet", "id") == list(map(str, ids))
    assert values("table.parquet") == [1, 2]
    assert values("table.parquet", "z.score") == [5, 6]
    with pytest.raises(cp.DataError, match="Rename"):
        values("table.parquet", "^.*$")


@pytest.mark.parametrize("size", [7, 30, 65, 500])
def test_batches_of_parquet_hold_every_row_once(size):
    pq.write_table(pa.table({"z": range(100)}), "table", row_group_size=30)
    batches = [(batch()["z"], n) for batch, n in open_source("table").batches(["z"], size, remote=True)]
    assert all(len(own) == n <= size for own, n in batches)
    assert pl.concat([own for own, _ in batches]).to_list() == list(range(100))


def test_a_folder_is_read_whole_and_without_its_backups(tmp_path):
    (tmp_path / "parts").mkdir()
    for number, name in enumerate(["a.parquet", "b", "c.c000", "d.parquet.snappy"]):
        pl.DataFrame({"z": [number]}).write_parquet(f"parts/{name}")
    saved("Notes", "parts/README")
    assert values("parts") == [0, 1, 2, 3]
    pl.DataFrame({"z": [0]}).write_parquet("parts/a.parquet.bak")
    with pytest.raises(cp.DataError, match="backup"):
        values("parts")


def test_a_dask_table():
    import dask.dataframe as dd

    table = people(300).to_pandas()
    same_tables(cp.fit("a ~ x + g", dd.from_pandas(table, npartitions=3)), cp.fit("a ~ x + g", table))


@pytest.mark.parametrize("start", ["2021-03-27 23:00", "2021-10-30 23:00"])
@pytest.mark.parametrize(("step", "days"), [("h", 1 / 24), ("D", 1)])
def test_times_are_even_across_a_change_of_the_clocks(start, step, days):
    moments = pd.DataFrame({"t": pd.date_range(start, periods=6, freq=step, tz="Europe/Paris")})
    moments.to_csv("table.csv")
    for data in (moments, "table.csv"):
        close(np.diff(learn_times(open_source(data).read(["t"])["t"]).numbers), [days] * 5)


def test_hourly_visits_on_the_night_that_an_hour_repeats():
    visits = cp.simulate(300, times=6, seed=1).to_pandas()
    hours = pd.Timestamp("2021-10-30 23:00", tz="Europe/Paris") + pd.to_timedelta(visits["t"], "h")
    model = cp.fit("a ~ t + l + I(t >= '2021-10-31')", visits.assign(t=hours), **PANEL)
    close(model.predict(), cp.fit("a ~ t + l + I(t >= 1)", visits, **PANEL).predict())


def test_two_spellings_of_an_accent_in_a_comparison():
    names = {"a": "é", "b": unicodedata.normalize("NFD", "é")}
    with pytest.raises(cp.DataError, match="several ways"):
        cp.fit("a ~ I(g == 'é')", people().with_columns(pl.col("g").replace(names)))


def test_the_hash_of_an_id_has_a_fixed_definition():
    def by_definition(text):
        content = text.encode()
        state = mix(np.array([len(content)]))
        for start in range(0, len(content), 8):
            state = mix(state ^ np.uint64(int.from_bytes(content[start : start + 8], "little")))
        return state[0]

    ids = ["007", "", "p1", "12345678x", "Zoë-0000", str(uuid.UUID(int=5))]
    assert hash_ids(pl.Series(ids)).tolist() == list(map(by_definition, ids))
    for zero in (0, 0.0, "0"):
        assert hash_ids(pl.Series([zero]))[0] == 0xE220A8397B1DCDAF  # SplitMix64's first output
    assert hash_ids(pl.Series([0.5]))[0] == mix(np.array([0x3FE0000000000000]))[0]
