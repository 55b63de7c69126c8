"""The page is safe to mail, and opens in a browser."""

import os
import re
import shutil
import subprocess

import polars as pl
import pytest
from support import PANEL

import counterpoise as cp

HOSTILE = "</script><script>document.title='ran'</script> $x^$ {{ 7*7 }}"


@pytest.fixture(scope="module")
def page():
    table = cp.simulate(1500, times=3).with_columns(
        id="person-" + pl.col("id").cast(str), sex=pl.col("sex").replace_strict({0: "f", 1: HOSTILE})
    )
    model = cp.fit(f"a ~ C(t) + `{HOSTILE}` + lag(a) + age * sex", table.rename({"l": HOSTILE}), **PANEL)
    return cp.report(cp.msm("y ~ C(t) + cum(a)", cp.weigh(model))).html


def test_it_opens_with_the_estimate_and_the_findings(page):
    headings = re.findall("<h2[^>]*>(.*?)</h2>", page)
    assert headings[:3] == ["Findings", "Who was analysed", "Treatment model"]
    assert headings[-3:] == ["Methods", "Assumptions that no data can check", "To reproduce this"]
    assert page.index("95% interval") < page.index("Problem (balance)") < page.index("Who was analysed")


def test_it_is_offline_and_names_nobody(page):
    assert "<script" not in page
    assert "{{ 7*7 }}" in page
    assert "person-" not in page
    assert not re.findall(r'(?:src|href)="(?!#|data:)', page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_it_loads_in_a_browser(page, tmp_path):
    (tmp_path / "report.html").write_text(page, encoding="utf-8")
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    loaded = subprocess.run(
        ["chromium", *flags, "--dump-dom", (tmp_path / "report.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    assert "<title>The effect of a on y</title>" in loaded.stdout
    assert loaded.stdout.count("<svg") >= 5
    assert "<script" not in loaded.stdout


@pytest.mark.parametrize("family", ["binomial", "poisson", "cox"])
def test_a_model_on_the_log_scale_opens_with_its_ratio(family):
    table = cp.simulate(500, times=1, outcome="binary").with_columns(days=pl.col("id") % 40 + 1)
    weights = cp.weigh(cp.fit("a ~ l", table))
    result = cp.msm("y ~ a", weights, family=family, duration="days" if family == "cox" else None)
    ratio = result.table["estimate"].exp()[-1]
    assert f">{ratio:#.3g}<" in cp.report(result).html
    assert f"{ratio:.5g}" in repr(result)


def test_the_words_follow_what_was_run():
    table = cp.simulate(700, times=1, seed=1)
    weights = cp.weigh(cp.fit("a ~ l", table, at_risk="sex == 1"), method="entropy")
    results = cp.msm("y ~ a", weights, variance="robust"), cp.effect(weights, "y")
    page = cp.report(*results).html
    for words in (
        "among those for whom",
        "to balance the terms",
        "the outcome model, standard errors are robust",
    ):
        assert words in page
    assert weights.table["n"].sum() == table["sex"].sum() > weights.ess


def test_no_table_is_split_by_id():
    table = cp.simulate(100, seed=1)
    weights = cp.weigh(cp.fit("a ~ l", table, id="id", time="t"), stabilize=False)
    with pytest.raises(cp.CounterpoiseError, match="names people"):
        cp.calibration(weights.model, by="id")
    with pytest.raises(cp.CounterpoiseError, match="names nobody"):
        cp.report(cp.msm("y ~ t + a + C(id)", weights))
