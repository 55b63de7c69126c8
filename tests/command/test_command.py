"""The command, from a study file or from options."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import RIGHT, ROOT, by_term, close, people

import counterpoise as cp
from counterpoise.cli import main
from counterpoise.command import schema
from counterpoise.command import study as study_file
from counterpoise.command.starters import toml

QUICK = ["run", "people.csv", "--treatment", "a ~ x + z + g", "--outcome", "y ~ a"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = people(500).with_columns(d=pl.col("y").abs().ceil(), e=pl.col("y") > 0, w=1 + pl.col("z"))
    table.write_csv("people.csv")
    return tmp_path


def results(out="results"):
    return json.loads(Path(out, "results.json").read_text())


def run_study(text):
    Path("study.toml").write_text(text)
    return main(["run", "study.toml"])


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "term", "expected"),
    [("nhefs", "qsmk", [3.440535, 0.487073]), ("wagepan", "cum(union)", [0.023919, 0.008709])],
)
def test_the_examples(name, term, expected, capsys):
    assert main(["example", name, "--out", "copy"]) == main(["check", f"copy/{name}.toml"]) == 0
    assert main(["run", f"copy/{name}.toml", "--out", "out"]) == 0
    found, table = results("out"), pl.DataFrame(results("out")["msm"])
    close([by_term(table)[term], by_term(table, "std_error")[term]], expected, 0, 5e-7)
    assert found["format"] == 1
    assert {"fit", "balance", "diagnose", "weigh", "odds_ratios", "contrast"} <= set(found)
    assert pl.read_parquet("out/weights.parquet").height == pl.read_csv(f"copy/{name}.csv").height
    assert term in capsys.readouterr().out


def test_the_quick_form_and_the_optional_files():
    assert main([*QUICK, "--tables", "--plots", "pdf", "--weights-csv"]) == 0
    weights = cp.weigh(cp.fit(QUICK[3], "people.csv"))
    close(pl.read_csv("results/weights.csv")["weight"], weights.values)
    close(pl.read_csv("results/tables/msm.csv")["estimate"], cp.msm("y ~ a", weights).table["estimate"])
    assert Path("results/plots/balance.pdf").read_bytes().startswith(b"%PDF")
    Path("results/tables/mine.csv").touch()
    assert main(QUICK[:4]) == 0
    assert {path.name for path in contents("results")} == {
        "report.html",
        "results.json",
        "weights.parquet",
        "mine.csv",
    }
    assert "design alone" in Path("results/report.html").read_text()


def test_every_section_for_repeated_decisions():
    cp.simulate(700, times=3, outcome="event", censoring=True).write_parquet("visits.parquet")
    status = run_study(f"""
        data = "visits.parquet"
        id = "id"
        time = "t"
        treatment = {{ formula = "a ~ C(t) + l + lag(a) + age * sex" }}
        censoring = [{{ formula = "lost ~ l + a", when = "before_outcome", method = "firth" }}]
        search = {{ force = "t:l" }}
        recenter = {{ age = 50 }}
        truncate = {{ quantiles = [0.001, 0.999] }}
        outcome = {{ formula = "event ~ cum(a)", family = "cox", variance = "bootstrap", replicates = 10 }}
        risk_curves = {{ strategies = {{ early = [1, 1, 0], never = "never" }} }}
        odds_ratios = [{{ predictor = "age", at = {{ sex = [0, 1] }} }}]
        joint_test = [{{ terms = "age:sex", method = "wald" }}]
        common_slope_test = {{ method = "score" }}
        balance = {{ interactions = true, by = "sex" }}
        calibration = {{ by = "l" }}
        sensitivity = {{ levels = [0, 0.05] }}
        compare.smooth = {{ formula = "{RIGHT}", method = "smooth" }}
    """)
    assert status == 0
    assert {
        "search",
        "censoring_fit",
        "risk_curves",
        "joint_test",
        "compare",
        "sensitivity",
        "e_value",
    } <= set(results())
    assert results()["risk_curves"][0]["term"] == "early"


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("estimand = 'ATT'\n[match]\ncaliper = 0.2\n[effect]\noutcome = 'y'", "effect"),
        ("[trim]\n[subclassify]\nn = 4\n[kaplan_meier]\nduration = 'd'\nevent = 'e'", "kaplan_meier"),
        (
            (
                "method = 'entropy'\n[outcome]\nformula = 'e ~ a'\nfamily = "
                "'binomial'\n[[contrast]]\nscale = 'ratio'"
            ),
            "contrast",
        ),
        ("method = 'boosting'\n[effect]\noutcome = 'y'\nadjust = true", "effect"),
        ("coefficients = { Intercept = 0, x = 0.7, z = 0.4 }\n[from_values]\nvalues = 'w'", "balance"),
    ],
)
def test_sections_for_one_decision(text, key):
    assert run_study(f"data = 'people.csv'\n[treatment]\nformula = 'a ~ x + z'\n{text}") == 0
    assert results()[key]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stabilise = true", "Did you mean `stabilize`"),
        ("id = 'x'", "belongs at the top"),
        ("estimand = 'att'", "'ATT'"),
        ("[censoring]\nformula = 'e ~ x'", "[[censoring]]"),
        ("[outcome]", "`outcome.formula` is needed"),
        ("[outcome]\nformula = 'yy ~ a'", "Did you mean `y`"),
        ("[match]\n[subclassify]", "Keep one"),
        ("treated = “1”", "straight quotes"),
        ("x = " + "[" * 5000, "nest too deeply"),
    ],
    ids=range(9),
)
def test_bad_studies(text, message, capsys):
    assert run_study(f"data = 'people.csv'\n[treatment]\nformula = 'a ~ x'\n{text}") == 2
    assert message in capsys.readouterr().err
    assert not Path("results").exists()


VALUES = st.sampled_from(
    [
        True,
        0,
        -1,
        2,
        0.5,
        1e308,
        "",
        "x",
        "a",
        "y ~ a",
        "~",
        "\0",
        "ATT",
        [],
        [1, 0],
        ["x"],
        [[1]],
        [0.1, 0.9],
    ]
)
KEYS = [
    (name, key)
    for name, field in schema.Study.model_fields.items()
    for section in study_file.sections_in(field.annotation)
    for key in section.model_fields
]
NEEDED = {
    "treatment": {"formula": "a ~ x"},
    "outcome": {"formula": "y ~ a"},
    "effect": {"outcome": "y"},
    "odds_ratios": {"predictor": "x"},
    "joint_test": {"terms": "x"},
}


@settings(
    max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.sampled_from([*KEYS, *(("", key) for key in schema.Study.model_fields)]), VALUES)
def test_only_our_errors_come_out(monkeypatch, place, value):
    class ReachedError(Exception):
        pass

    def stop(*_, **__):
        raise ReachedError

    monkeypatch.setattr(cp, "report", stop)  # the page itself is slow, and tested elsewhere
    sections = {
        "": {"data": "people.csv"},
        **{name: NEEDED.get(name, {}) for name in ("treatment", "outcome", place[0]) if name},
    }
    sections[place[0]] = sections[place[0]] | {place[1]: value}
    lists = ("also", "censoring", "contrast", "odds_ratios", "joint_test")
    text = "\n".join(
        (f"[[{name}]]" if name in lists else f"[{name}]" if name else "")
        + "".join(f"\n{key} = {toml(own)}" for key, own in keys.items())
        for name, keys in sections.items()
    )
    try:
        assert run_study(text) == 2
    except ReachedError:
        assert tomllib.loads(text)


def test_init_writes_a_study_that_checks_and_overwrites_nothing():
    cp.simulate(200).write_csv("visits.csv", separator=";")
    assert main(["init", "visits.csv"]) == main(["check", "study.toml"]) == 0
    assert tomllib.loads(Path("study.toml").read_text())["time"] == "t"
    assert main(["init", "people.csv"]) == 2
    assert "visits.csv" in Path("study.toml").read_text()


def test_a_problem_can_fail_the_run():
    people(4000, product=1.5).write_csv("people.csv")
    assert [main(QUICK), main([*QUICK, "--fail-on-problem"])] == [0, 1]


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_run_leaves_the_last_results(monkeypatch, failure):
    assert main(QUICK[:4]) == 0
    before, replace = contents("results"), Path.replace

    def failing(path, target):
        if path.parent.name == "new" and path.name == "weights.parquet":
            raise failure
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    try:
        assert main([*QUICK, "--tables"]) in (2, 130)
    except SystemExit as stop:
        assert stop.code == 130
    assert contents("results") == before


def test_an_input_is_never_overwritten(capsys):
    people().write_parquet("weights.parquet")
    before = contents(".")
    assert main(["run", "weights.parquet", *QUICK[2:], "--out", "."]) == 2
    assert "is an input" in capsys.readouterr().err
    assert contents(".") == before


def test_labels_stay_text_in_csv_and_the_terminal(capsys):
    table = people(300).with_columns(
        pl.col("g").replace({"a": "=cmd()", "b": "\x1b[2J"}), id="@" + pl.int_range(300).cast(str)
    )
    table.rename({"x": "=x"}).write_csv("people.csv")
    assert (
        main(
            [*QUICK[:3], "a ~ `=x` + g", "--outcome", "y ~ a + g", "--id", "id", "--tables", "--weights-csv"]
        )
        == 0
    )
    assert "\x1b" not in capsys.readouterr().out
    for path in Path("results").rglob("*.csv"):
        for column in pl.read_csv(path).select(pl.col(pl.String)):
            assert not column.str.contains("^[=@+]").any()


def test_a_local_cluster():
    assert main([*QUICK, "--workers", "2"]) == main([*QUICK, "--out", "plain"]) == 0
    close(*(pl.DataFrame(results(out)["msm"])[:, 1:] for out in ("results", "plain")), 1e-9)


def test_help_loads_no_numerical_library():
    program = (
        "import sys; from counterpoise.cli import main; main(['run', '--help']); print(sorted(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "--treatment" in output
    assert not any(f"'{name}'" in output for name in ("numpy", "polars", "scipy", "matplotlib"))


def test_files_of_format_1_still_open():
    """The stored study runs as it did, and today's results have every stored table and column."""
    shutil.copytree(ROOT / "tests/command/format_1", "stored")
    assert main(["run", "stored/study.toml"]) == 0
    stored, today = results("stored"), results()
    for name in set(stored) - {"format", "about"}:
        assert set().union(*stored[name]) <= set().union(*today[name])
    close(*(pl.DataFrame(own["msm"])["estimate", "std_error"] for own in (stored, today)))
    old, new = (pl.read_parquet(f"{own}/weights.parquet") for own in ("stored", "results"))
    assert old.schema == new.schema
    close(old["weight"], new["weight"])


def test_the_protocol_is_stated_in_the_study_file_and_checked(capsys):
    visits = cp.simulate(1500, times=3).with_columns(t=pl.col("t") + pl.col("id") % 2)
    visits.write_csv("visits.csv")
    body = """
        [treatment]
        formula = "a ~ C(t) * l + lag(a)"
        at_risk = "not first()"
        [[also]]
        formula = "a ~ l"
        at_risk = "first()"
        [outcome]
        formula = "y ~ C(t) + cum(a)"
    """
    top = "data = 'visits.csv'\nid = 'id'\ntime = 't'\nsubset = 'age > 40'\n"
    Path("study.toml").write_text(top + body)
    assert main(["check", "study.toml"]) == 2
    assert 'write entry = "reset" at the top of the study file' in capsys.readouterr().err
    Path("study.toml").write_text(top + "entry = 'reset'" + body)
    assert main(["check", "study.toml"]) == 0
    assert "cum(a)" not in capsys.readouterr().out
    assert main(["run", "study.toml"]) == 0
    assert sum(row["rows"] for row in results()["flow"]) == visits.height
    assert results()["other_balance"]
