"""Every public function and the command, at three sizes, from four kinds of input and in awkward shapes."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from cohorts import PANEL, by_time, free_slopes, timed, visits

import counterpoise as cp

SIZES = (2_000, 200_000, 2_000_000)


def jobs(rows, folder):
    table, names = visits(rows, 10, 10)
    formula, frame = free_slopes(names) + " + lag(a)", pl.from_pandas(table)
    frame.write_csv(folder / "visits.csv")
    frame.write_parquet(folder / "visits.parquet")
    for kind, data in {
        "pandas": table,
        "Polars": frame,
        "CSV": folder / "visits.csv",
        "Parquet": folder / "visits.parquet",
    }.items():
        yield f"fit, from {kind}", lambda data=data: cp.fit(formula, data, **PANEL).table
    model = cp.fit(formula, frame, **PANEL)
    common = cp.fit(f"a ~ C(t) + lag(a) + {' + '.join(names)}", model)
    weights = cp.weigh(model)
    result = cp.msm("y ~ C(t) + cum(a) + age", weights)
    yield from {
        "predict": lambda: model.predict(frame),
        "from_coefficients": lambda: cp.from_coefficients(
            "a ~ l", {"Intercept": 0, "l": 1}, frame, **PANEL
        ).predict(),
        "fit, smooth": lambda: cp.fit(formula, model, method="smooth").table,
        "fit, firth": lambda: cp.fit(formula, model, method="firth").table,
        "odds_ratios": lambda: cp.odds_ratios(cp.recenter(model, {}), "l"),
        "intercepts": lambda: cp.intercepts(model),
        "recenter": lambda: cp.recenter(model, {"age": 50}).table,
        "joint_test": lambda: cp.joint_test(model, "C(t):l"),
        "common_slope_test": lambda: cp.common_slope_test(model),
        "weigh": lambda: cp.weigh(model).table,
        "from_values": lambda: cp.from_values(model, weights.values).ess,
        "truncate": lambda: cp.truncate(weights).ess,
        "balance": lambda: cp.balance(weights),
        "overlap": lambda: cp.overlap(model),
        "calibration": lambda: cp.calibration(model),
        "positivity": lambda: cp.positivity(cp.recenter(model, {})),
        "diagnose": lambda: cp.diagnose(weights),
        "search": lambda: cp.search(common),
        "compare": lambda: cp.compare({"common": cp.weigh(common), "free": weights}),
        "msm": lambda: cp.msm("y ~ C(t) + cum(a)", weights).table,
        "contrast": lambda: cp.contrast(result),
        "sensitivity": lambda: cp.sensitivity(result),
        "report": lambda: cp.report(result).html,
    }.items()

    events = cp.fit(
        "a ~ C(t) * l + lag(a)", cp.simulate(rows // 6, times=10, outcome="event", censoring=True), **PANEL
    )
    hazard = cp.msm(
        "event ~ cum(a) + baseline(age)",
        cp.weigh(events) * cp.weigh_censoring(cp.fit("lost ~ l + a", events)),
        family="cox",
    )
    yield "weigh_censoring", lambda: cp.weigh_censoring(cp.fit("lost ~ l + a", events)).ess
    yield "risk_curves", lambda: cp.risk_curves(hazard).comparisons

    people = cp.simulate(rows, times=1, noise=7).with_columns(
        days=(pl.col("y").exp() * 50).ceil().clip(0, 365), died=pl.col("x1") > 0
    )
    once = cp.fit(f"a ~ {' + '.join(names)}", people)
    plain = cp.weigh(once)
    effect = cp.effect(plain, "y")
    yield from {
        "weigh, entropy": lambda: cp.weigh(once, method="entropy"),
        "match": lambda: cp.match(once, caliper=0.2),
        "subclassify": lambda: cp.subclassify(once),
        "trim": lambda: cp.trim(once),
        "effect, doubly robust": lambda: cp.effect(plain, "y", adjust=True),
        "e_value": lambda: cp.e_value(effect),
        "msm, Cox on durations": lambda: cp.msm("died ~ a", plain, family="cox", duration="days").table,
        "kaplan_meier": lambda: cp.kaplan_meier(plain, "days", "died").table,
    }.items()


def peak_of(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def command(data):
    options = [
        "--id",
        "id",
        "--time",
        "t",
        "--treatment",
        free_slopes(visits(10, 10, 10)[1]) + " + lag(a)",
        "--outcome",
        "y ~ C(t) + cum(a)",
    ]
    line = [sys.executable, "-m", "counterpoise", "run", data, "--out", data.parent / "out", *options]

    def run():
        peak, process = 0, psutil.Popen(line, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        assert process.returncode == 0
        return peak / 1e6

    return timed(run, most=1)


def main(sizes=SIZES):
    warnings.simplefilter("ignore")
    found = {}
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            for name, job in jobs(rows, Path(folder)):
                found.setdefault(name, []).append((timed(job, 1.0, 3)[0], peak_of(job)))
            for kind in ("CSV", "Parquet"):
                found.setdefault(f"the command, from {kind}", []).append(
                    command(Path(folder) / f"visits.{kind.lower()}")
                )
    print(
        "| Function | "
        + " | ".join(f"{rows:,} rows (s)" for rows in sizes)
        + " | Peak MB | Time growth | Memory growth |"
    )
    print("|---|" + "--:|" * (len(sizes) + 3))
    for name, runs in found.items():
        growth = " | ".join(f"{last / before:.1f}×" for before, last in zip(*runs[-2:], strict=True))
        print(
            f"| {name} | "
            + " | ".join(f"{seconds:.3f}" for seconds, _ in runs)
            + f" | {runs[-1][1]:,.0f} | {growth} |",
            flush=True,
        )


def shapes():
    table, names = visits(1_000_000, 20, 15)
    random = np.random.default_rng(0)
    variants = {
        "shuffled rows": table.sample(frac=1, random_state=0),
        "text ids": table.assign(id="p" + table.id.astype(str)),
        "shuffled rows with text ids": table.assign(id="p" + table.id.astype(str)).sample(
            frac=1, random_state=0
        ),
        "one file per time": table.sort_values("t", kind="stable"),
        "rare treatment (1%)": table.assign(a=table.a * (random.random(len(table)) < 0.025)),
        "uneven follow-up": table[table.t <= random.integers(1, 30, 50_000)[table.id]],
    }
    print(
        "| Shape, 1M rows with free slopes | Ours (s) | scikit-learn by time (s) | Result "
        "|\n|---|--:|--:|--:|"
    )
    for name, data in variants.items():
        seconds, unit = (
            timed(lambda data=data: cp.fit(free_slopes(names), data, **PANEL).table)[0],
            timed(lambda data=data: by_time(data, names))[0],
        )
        print(f"| {name} | {seconds:.3f} | {unit:.3f} | {unit / seconds:.1f}× |", flush=True)
