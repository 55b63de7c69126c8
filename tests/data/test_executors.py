"""Memory, disk and a cluster give the same answers."""

import gc
import os
import signal
import stat
import subprocess
import sys
from functools import cache

import numpy as np
import polars as pl
import pytest
from support import PANEL, RIGHT, close, people, same_tables

import counterpoise as cp
from counterpoise.data.cohort import Cohort, open_cohort
from counterpoise.data.quantiles import quantiles


@pytest.fixture(scope="module")
def months(tmp_path_factory):
    """One file for each time, with text ids in no order."""
    folder = tmp_path_factory.mktemp("months")
    table = cp.simulate(900, times=4, censoring=True, seed=5).sample(fraction=1, shuffle=True, seed=1)
    table = table.with_columns(site="s" + (pl.col("id") % 40).cast(str), event=pl.lit(0)).with_columns(
        id="p" + pl.col("id").cast(str)
    )
    for (time,), rows in table.group_by("t"):
        rows.write_parquet(folder / f"month-{time}.parquet")
    return folder


def repeated(data, executor):
    model = cp.fit(RIGHT + " + site + bs(age, df=4)", data, **PANEL, executor=executor)
    weights = cp.weigh(model) * cp.weigh_censoring(cp.fit("lost ~ C(t) + l + a", model))
    result = cp.msm("y ~ C(t) + cum(a) * sex", cp.truncate(weights), cluster="site")
    return [
        model,
        weights,
        result,
        cp.contrast(result),
        cp.balance(weights, interactions=True, by="sex"),
        cp.diagnose(weights),
        cp.overlap(model),
        cp.calibration(model),
        cp.positivity(model),
        cp.odds_ratios(model, "l"),
        cp.common_slope_test(model, method="robust"),
        weights.largest(),
    ]


def survival(data, executor):
    table = cp.simulate(600, times=3, outcome="event", seed=2)
    start = cp.fit("a ~ C(t) + l + lag(a)", table, **PANEL, executor=executor)
    smooth = cp.fit(RIGHT, start, method="smooth")
    return [
        cp.search(start),
        smooth,
        cp.risk_curves(cp.msm("event ~ cum(a) + age", cp.weigh(smooth), family="cox")),
    ]


def single(data, executor):
    table = people(1500).with_columns(d=pl.col("y").abs().round(1), e=pl.col("y") > 0)
    model = cp.fit("a ~ x + z", table, executor=executor)
    weights = cp.weigh(model, estimand="ATT", method="entropy")
    return [
        cp.effect(weights, "y", adjust="x", by="g"),
        cp.effect(cp.match(model, caliper=0.2), "y"),
        cp.effect(cp.subclassify(cp.trim(model)), "y"),
        cp.kaplan_meier(weights, "d", "e"),
        cp.risk_curves(cp.msm("e ~ a + x", weights, family="cox", duration="d")),
        cp.effect(cp.weigh(model), "y", variance="bootstrap", replicates=10),
        cp.fit("a ~ x", model, method="firth"),
    ]


def with_deaths(executor):
    table = cp.simulate(700, times=3, outcome="event", censoring=True, competing=True, seed=6)
    model = cp.fit("a ~ t + l + lag(a) + age + sex", table, **PANEL, executor=executor)
    return cp.weigh(model) * cp.weigh_censoring(cp.fit("lost ~ l + a", model))


def clones(data, executor):
    weights = with_deaths(executor)
    cloned = cp.clone(weights, [cp.start_when("l > 0", grace=1), cp.shift_odds(2), "never"])
    result = cp.msm("event ~ strategy + t + age", cp.truncate(cloned), family="binomial", competing="died")
    return [
        cloned,
        cp.balance(cloned),
        cp.flow(result),
        cp.risk_curves(result),
        cp.kaplan_meier(cloned, event="event", competing="died", by="sex"),
        cp.effect(cp.clone(weights), "event", competing="died", adjust="l + age"),
    ]


def trials(data, executor):
    weights = with_deaths(executor)
    adhering = cp.trials(weights, "lag(a) == 0", follow=2, excused="l > 1")
    starting = cp.trials(weights, analysis="intention_to_treat", estimand="ATT")
    formula = "event ~ arm + followup + trial + baseline(l)"
    result = cp.msm(formula, adhering, family="binomial", competing="died")
    return [
        adhering.largest(),
        cp.balance(adhering),
        cp.flow(result),
        cp.risk_curves(result),
        cp.effect(starting, "event", competing="died"),
    ]


def competing(data, executor):
    table = people(1500).with_columns(d=pl.col("y").abs().round(1), status=pl.int_range(pl.len()) % 3)
    weights, death = cp.weigh(cp.fit("a ~ x + z", table, executor=executor)), "status == 2"
    return [
        cp.kaplan_meier(weights, "d", "status == 1", competing=death),
        cp.risk_curves(
            cp.msm("I(status == 1) ~ a + x", weights, family="cox", duration="d", competing=death)
        ),
    ]


@cache
def in_one_piece(analysis, data):
    return analysis(data, None)


@pytest.mark.parametrize("analysis", [repeated, survival, single, clones, trials, competing])
def test_every_executor_agrees(months, executor, analysis):
    for found, expected in zip(analysis(months, executor), in_one_piece(analysis, months), strict=True):
        same_tables(found, expected)


def test_a_rerun_is_identical_and_weights_keep_their_order(months, executor, tmp_path):
    def run(data):
        weights = cp.weigh(cp.fit(RIGHT, data, **PANEL, executor=executor))
        return weights, cp.msm(
            "y ~ C(t) + lag(a)", cp.weigh_censoring(cp.fit("lost ~ l", weights.model))
        ).table

    (weights, first), (_, second) = run(months), run(f"{months}/*.parquet")
    assert first.equals(second)
    weights.save(tmp_path / "weights.parquet")
    saved, table = pl.read_parquet(tmp_path / "weights.parquet"), pl.read_parquet(months / "*.parquet")
    assert saved["id", "t"].equals(table["id", "t"])
    close(saved["weight"], cp.weigh(cp.fit(RIGHT, table, **PANEL)).values, 1e-9)
    close(run(pl.scan_parquet(months / "*.parquet"))[0].values, weights.values, 1e-9)


def test_quantiles_are_exact(executor):
    random = np.random.default_rng(0)
    table = pl.DataFrame({"smooth": np.sort(random.standard_cauchy(5000)), "tied": random.poisson(1, 5000)})
    shares = [0, 0.001, 0.37, 0.5, 0.99, 1]
    cohort = open_cohort(table, None, None, table.columns, executor)
    found = quantiles(cohort, lambda part: [part.column("smooth"), part.column("tied")], shares)
    close(found, np.quantile(table.to_numpy(), shares, axis=0).T, 1e-13, 0)


def test_a_worker_that_dies_changes_nothing(months, monkeypatch):
    from distributed import Client

    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:
        expected = cp.fit(RIGHT, months, **PANEL, executor=client).table
        victim, passes, total = min(client.run(os.getpid).values()), [], Cohort.total

        def interrupted(*arguments):
            passes.append(len(passes))
            if len(passes) == 10:  # among Newton's passes
                os.kill(victim, signal.SIGKILL)
            return total(*arguments)

        monkeypatch.setattr(Cohort, "total", interrupted)
        assert cp.fit(RIGHT, months, **PANEL, executor=client).table.equals(expected)
        assert len(passes) > 10


def test_the_private_folder_goes(months, tmp_path):
    settings = cp.Local(stream=True, temp_dir=tmp_path)
    model = cp.fit(RIGHT, months, **PANEL, executor=settings)
    (folder,) = tmp_path.iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    del model
    with pytest.raises(cp.DataError):
        cp.fit("age ~ l", months, **PANEL, executor=settings)
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_private_folder_goes_on_a_signal(tmp_path, stop):
    program = (
        "import sys, time, counterpoise as cp\nmodel = cp.fit('a ~ l', cp.simulate(99, times=1), "
        "executor=cp.Local(stream=True, temp_dir=sys.argv[1]))\nprint(flush=True); time.sleep(60)"
    )

    def interruptible():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        [sys.executable, "-c", program, tmp_path], stdout=subprocess.PIPE, preexec_fn=interruptible
    ) as process:
        process.stdout.readline()
        assert list(tmp_path.iterdir())
        process.send_signal(stop)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_named(months, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "write_bytes", full)
    with pytest.raises(cp.DataError, match=f"{tmp_path}.*No space left"):
        cp.fit(RIGHT, months, **PANEL, executor=cp.Local(stream=True, temp_dir=tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("damage", ["cut", "text", "absent"])
def test_a_bad_file_among_many_is_named(tmp_path, executor, damage):
    table, path = people(200), tmp_path / "second.parquet"
    table.write_parquet(tmp_path / "first.parquet")
    {"cut": table, "text": table.cast({"x": str}), "absent": table.drop("x")}[damage].write_parquet(path)
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(cp.DataError, match="second.parquet"):
        cp.fit("a ~ x", tmp_path, executor=executor)


def test_weights_from_different_tables_do_not_multiply():
    table = cp.simulate(500, censoring=True)
    with pytest.raises(cp.DataError, match="different tables"):
        cp.weigh(cp.fit(RIGHT, table, **PANEL)) * cp.weigh_censoring(
            cp.fit("lost ~ l", table.reverse(), **PANEL)
        )


def test_progress_shows_only_to_a_watcher(monkeypatch, capsys):
    from counterpoise.data import progress

    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    assert list(progress.tracked(range(5), 5, "Working")) == list(range(5))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert list(progress.tracked(range(5), 5, "Working")) == list(range(5))
    assert "Working" in capsys.readouterr().err


@pytest.mark.parametrize("stream", [False, True])
def test_saved_weights_never_go_to_the_wrong_people(tmp_path, stream):
    table, turned = cp.simulate(200), []
    query = table.lazy().map_batches(
        lambda rows: rows.reverse() if turned else rows, projection_pushdown=False
    )
    weights = cp.weigh(cp.fit("a ~ l", query, id="id", time="t", executor=cp.Local(stream=stream)))
    turned.append(True)
    if stream:
        with pytest.raises(cp.CounterpoiseError, match="another row order"):
            weights.save(tmp_path / "weights.parquet")
        assert not list(tmp_path.iterdir())
    else:
        weights.save(tmp_path / "weights.parquet")
        assert pl.read_parquet(tmp_path / "weights.parquet")["id", "t"].equals(table["id", "t"])


@pytest.mark.parametrize("sites", [["01", "02", "10"], ["1", "2", "x y"], [1, 2, 10]])
def test_a_folders_keys_have_one_type(tmp_path, sites):
    table = cp.simulate(300, times=1).with_columns(site=pl.Series(sites * 100))
    table.to_pandas().to_parquet(tmp_path, partition_cols=["site"])
    table.to_pandas().iloc[:0, :0].to_parquet(tmp_path / "empty.parquet")
    formula = "a ~ l + C(site)" if "x y" in sites else "a ~ l + site"
    same_tables(cp.fit(formula, tmp_path), cp.fit(formula, table))
