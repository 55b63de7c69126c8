"""A changed file is an error, and the process is left as it was found."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from support import PANEL, people
from threadpoolctl import threadpool_info, threadpool_limits

import counterpoise as cp
from counterpoise.cli import main
from counterpoise.command import analysis


def test_a_file_that_is_rewritten_under_a_cluster_is_an_error(tmp_path):
    from distributed import Client

    table, paths = people(600), [tmp_path / "file.parquet", tmp_path / "lazy.parquet"]
    for path in paths:
        table.write_parquet(path)
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, threads_per_worker=1, **local) as client:

        def lose_the_worker():
            client.restart_workers(list(client.nthreads()))

        sources = paths[0], pl.scan_parquet(paths[1])
        weights = [cp.weigh(cp.fit("a ~ x + g", source, executor=client)) for source in sources]
        expected = [cp.effect(own, "y").table for own in weights]
        lose_the_worker()
        assert all(
            cp.effect(own, "y").table.equals(first) for own, first in zip(weights, expected, strict=True)
        )
        for path in paths:
            table.with_columns(y=2 * pl.col("y")).write_parquet(path)
        lose_the_worker()
        for own in weights:
            with pytest.raises(cp.DataError, match="changed after the analysis began"):
                cp.effect(own, "y")


def test_signal_handlers_go_when_nothing_is_left_to_remove(tmp_path):
    program = """
import gc, signal, sys, counterpoise as cp
def is_default():
    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
table = cp.simulate(99, times=1, seed=1)
cp.weigh(cp.fit("a ~ l", table)).save(sys.argv[1])
assert is_default()
model = cp.fit("a ~ l", table, executor=cp.Local(stream=True))
cp.weigh(model).save(sys.argv[1])
assert not is_default()
del model
gc.collect()
assert is_default()
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "weights.csv"], check=True)


def test_a_pass_over_several_partitions_gives_blas_its_threads_back(visits):
    before = threadpool_info()
    weights = cp.weigh(cp.fit("a ~ l", visits, **PANEL, executor=cp.Local(threads=2, partition_rows=500)))
    assert weights.table.height and len(weights.values)
    assert all(library in threadpool_info() for library in before)


def test_overlapping_fits_give_blas_its_threads_back(visits):
    cp.fit("a ~ l", visits, **PANEL)
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: cp.fit("a ~ C(t) * l", visits, **PANEL), range(6)))
        assert {own["num_threads"] for own in threadpool_info() if own["user_api"] == "blas"} <= {2}


def test_an_unwritable_folder_is_refused_before_the_analysis(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    people(100).write_csv("people.csv")
    (tmp_path / "file").touch()
    monkeypatch.setattr(analysis, "run_study", lambda *_: pytest.fail("The analysis ran."))
    assert main(["run", "people.csv", "--treatment", "a ~ x", "--out", "file/results"]) == 2
    assert "Cannot write to" in capsys.readouterr().err
