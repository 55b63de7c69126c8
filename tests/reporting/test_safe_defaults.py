"""The headline is what it says, nothing is cut silently, and nobody can be picked out."""

import json
import re

import numpy as np
import polars as pl
import pytest
from support import PANEL, by_term, people

import counterpoise as cp
from counterpoise.cli import main
from counterpoise.command.outputs import results_of
from counterpoise.reporting.words import estimate_lines, figure

pytestmark = pytest.mark.filterwarnings("ignore::counterpoise.CounterpoiseWarning")


def opening(result):
    lines, meaning = estimate_lines(cp.report(result)._contents.answer)
    return [value for _, value, _ in lines], meaning


def written(report):
    assert report.html
    return results_of(report, [])


def with_a_lone_person():
    """At the site `far`, one person is treated. Her `x` is 1.2345, and her `y` is 7.6543."""
    row = pl.int_range(pl.len())
    return people(400).with_columns(
        site=pl.when(row < 12).then(pl.lit("far")).otherwise(pl.lit("near")),
        a=pl.when(row < 12).then(row == 0).otherwise("a").cast(int),
        x=pl.when(row == 0).then(1.2345).otherwise("x"),
        y=pl.when(row == 0).then(7.6543).otherwise("y"),
    )


def test_a_model_with_a_product_opens_with_the_marginal_contrast():
    table = people(800).with_columns(y=pl.col("y") + 3 * pl.col("a") * pl.col("z"))
    weights = cp.weigh(cp.fit("a ~ x + z", table))
    result = cp.msm("y ~ a * z", weights)
    values, meaning = opening(result)
    assert values == [figure(by_term(cp.contrast(result))["difference"])] != [figure(by_term(result)["a"])]
    assert "(ATE)" in meaning


def test_a_conditional_ratio_is_not_the_headline():
    weights = cp.weigh(cp.fit("a ~ l + age", cp.simulate(500, times=1, outcome="binary", seed=1)))
    result = cp.msm("y ~ a + age", weights, family="binomial")
    assert opening(result)[0] == [figure(by_term(cp.contrast(result))["difference"])]


def test_without_a_contrast_the_coefficients_are_not_called_the_ate():
    _, meaning = opening(
        cp.msm("y ~ g * z", cp.weigh(cp.fit("g ~ x + z", people(500), family="multinomial")))
    )
    assert "None is the average effect" in meaning
    assert "ATE" not in meaning


def test_every_covariate_is_in_the_report_and_cuts_are_stated():
    random = np.random.default_rng(0)
    x = random.normal(size=(105, 1500))
    table = pl.DataFrame({f"v{i}": own for i, own in enumerate(x)}).with_columns(
        a=pl.Series(random.random(1500) < 0.3 + 0.3 * (x[-1] > 0)).cast(int)
    )
    weights = cp.weigh(cp.fit("a ~ v104 + v103", table))
    balance = cp.balance(weights, covariates=table.columns[:-1])
    page, (ax,) = cp.report(weights, balance).html, balance.plot().axes
    assert all(f">v{i}</td>" in page for i in range(105))
    assert ax.get_yticklabels()[0].get_text() == "v104"
    assert "the worst 100 of 105 terms" in page
    wide = cp.weigh(cp.fit("a ~ " + " + ".join(table.columns[:21]), table))
    assert "That leaves out <code>v20</code>" in cp.report(wide).html


def test_one_persons_values_are_in_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with_a_lone_person().write_csv("people.csv")
    study = (
        "data = 'people.csv'\n[treatment]\nformula = 'a ~ x + z'\n[balance]\nby = 'site'\n"
        "[effect]\noutcome = 'y'\nby = 'site'\n"
    )

    def run(top):
        (tmp_path / "study.toml").write_text(top + study)
        assert main(["run", "study.toml", "--tables"]) == 0
        files = [*tmp_path.glob("results/tables/*"), tmp_path / "results/results.json"]
        text = "".join(path.read_text() for path in files) + capsys.readouterr().out
        return json.loads(files[-1].read_text()), re.findall(r"\b(?:1\.234[45]|7\.654[23])", text)

    (safe, leaks), (whole, values) = run(""), run("min_people = 1\n")
    assert values
    assert not leaks
    for name in set(whole) - {"format", "about"}:
        assert [list(row) for row in safe[name]] == [list(row) for row in whole[name]]
    for name in ("balance", "effect"):
        assert all(row in whole[name] for row in safe[name] if row["site"] == "near")
    assert {"balance", "effect", "sensitivity", "e_value"} <= set(safe["about"]["withheld"])
    assert [row["estimate"] is None for row in safe["effect"][:3]] == [True, False, True]
    assert all(row["estimate"] is None for row in run("min_people = 12\n")[0]["effect"][:3])
    assert "fewer than 12 people are withheld" in (tmp_path / "results/report.html").read_text()


def test_coefficients_and_products_of_a_small_cell_are_withheld():
    model = cp.fit("a ~ x + site", with_a_lone_person(), executor=cp.Local(stream=True, partition_rows=150))
    weights = cp.weigh(model)
    found = written(cp.report(cp.msm("y ~ a * site", weights), cp.balance(weights, interactions=True)))
    assert [row["term"] for row in found["msm"] if row["estimate"] is None] == ["a", "a:site[T.near]"]
    assert [row["term"] for row in found["balance"] if row["smd"] is None] == ["x:site[near]"]


def test_people_are_counted_at_each_time():
    visits = cp.simulate(100, times=6, outcome="event", seed=1)
    report = cp.report(cp.weigh(cp.fit("a ~ t + l + age", visits, **PANEL)), min_people=30)
    arms = visits.group_by("t").agg(least=pl.min_horizontal(pl.sum("a"), pl.len() - pl.sum("a")))
    small = set(arms.filter(pl.col("least") < 30)["t"])
    assert 0 < len(small) < 6
    assert {row["t"] for row in written(report)["balance"] if row["mean_treated"] is None} == small


def test_an_outliers_value_is_not_quoted():
    table = people(400).with_columns(x=pl.when(pl.int_range(pl.len()) == 0).then(-987.6).otherwise("x"))
    result = cp.effect(
        cp.weigh(cp.fit("a ~ x + z", table.with_columns(a=pl.max_horizontal("a", pl.col("x") < -99)))), "y"
    )
    report = cp.report(result)
    assert "987.6" in repr(result.findings)
    for text in (report.html, repr(report), str(report.table["message"].to_list())):
        assert "outlier" in text
        assert "987.6" not in text
        assert "I((" not in text


@pytest.mark.parametrize("name", ["report.docx", "report.pdf", "report"])
def test_only_html_is_saved(name, tmp_path):
    report = cp.report(cp.weigh(cp.fit("a ~ x", people(200))))
    with pytest.raises(cp.OptionError, match=r"End the name in \.html"):
        report.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_the_headline_of_long_data_has_ten_at_risk():
    visits = cp.simulate(300, times=8, outcome="event", seed=1)
    weights = cp.weigh(cp.fit("a ~ t + l + lag(a)", visits, **PANEL))
    model = cp.msm("event ~ t + cum(a)", weights, family="binomial")
    for curves in (cp.risk_curves(model), cp.kaplan_meier(cp.clone(weights), event="event")):
        sizes = curves.table.group_by("t").agg(pl.min("n"))
        last = sizes.filter(pl.col("n") >= 10)["t"].max()
        assert curves.at().table["t"][0] == last < 7
        assert "Later times are passed over" in opening(curves)[1]
    rows = written(cp.report(curves))["kaplan_meier"]
    assert any(row["n"] < 5 for row in rows)
    assert all((row["estimate"] is None) == (row["n"] < 5) for row in rows)
    strict = cp.report(curves, min_people=sizes.filter(t=last)["n"].item() + 1)
    assert strict._contents.answer.at().table["t"][0] == last
    assert all(row["estimate"] is None for row in results_of(strict, [])["sensitivity"])
    assert "fewer than 10" in cp.risk_curves(model, times=[7]).at().notes[0]


def test_no_p_value_is_printed_as_zero():
    table = people(3000).with_columns(y=pl.col("y") + 1000 * pl.col("a") * pl.col("z"))
    result = cp.effect(cp.weigh(cp.fit("a ~ x + z", table)), "y", by="z", interval="wald")
    assert result.subgroup_test.table["p_value"][0] == 0
    assert "p < 1e-300" in " ".join(result.notes)
    assert "<1e-300" in repr(result.subgroup_test)
    assert results_of(cp.report(result), [])["subgroup_test"][0]["p_value"] > 0
