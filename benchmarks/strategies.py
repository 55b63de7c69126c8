"""Clones and trials: `python benchmarks/strategies.py`, or name some parts: `trials clones robust large`.

Each job runs in a process of its own, so that its peak memory is its own. The peer needs
`pip install pySEQTarget glum`; to keep it elsewhere, set PEER_PYTHON to that interpreter.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

OUTCOME = "event ~ arm * (followup + I(followup**2)) + trial + I(trial**2) + x + baseline(l)"


def cohort(people, periods, seed=1, first_id=0):
    """Treatment that starts and stops, a marker that responds to it, events and informative loss."""
    random, frames = np.random.default_rng(seed), []

    def happens(log_odds):
        return random.logistic(size=people) < log_odds

    x = random.integers(2, size=people)
    marker, treated, naive, here = random.normal(0.3 * x), np.zeros(people), True, np.ones(people, bool)
    for t in range(periods):
        before = treated
        treated = 1 * happens(np.where(before, 2 + 0.5 * marker - 0.2 * x, -2 + 0.6 * marker + 0.3 * x))
        event = happens(-3.8 + 0.6 * marker + 0.4 * x - 0.5 * treated)
        lost = happens(-3.4 + 0.6 * marker - 0.2 * x - 0.3 * before) & ~event
        columns = {"id": first_id + np.arange(people), "t": t, "x": x, "l": marker, "a": treated}
        flags = {"eligible": np.broadcast_to(1 * naive, people), "event": 1 * event, "lost": 1 * lost}
        frames.append(pl.DataFrame(columns | flags).filter(here))
        here, naive = here & ~event & ~lost, naive & (treated == 0)
        marker = random.normal(0.7 * marker + 0.2 * x - 0.5 * treated, 0.7)
    return pl.concat(frames).sort("id", "t")


def weigh(data):
    import counterpoise as cp

    model = cp.fit("a ~ lag(a) * (x + l)", data, id="id", time="t")
    loss = cp.fit("lost ~ x + l + lag(a, fill=0)", model, at_risk="event == 0")
    return cp.weigh(model) * cp.weigh_censoring(loss, when="after_outcome")


def trials(data):
    import counterpoise as cp

    return cp.risk_curves(cp.msm(OUTCOME, cp.trials(weigh(data), "eligible == 1"), family="binomial")).table


def peer(data):
    from pySEQTarget import SEQopts, SEQuential

    options = SEQopts(weighted=True, km_curves=True, glm_package="glum", cense_colname="lost")
    study = SEQuential(data, "id", "t", "eligible", "a", "event", ["l"], ["x"], "censoring", options)
    study.expand()
    study.fit()
    study.survival()


def plain(data):
    import counterpoise as cp

    return cp.risk_curves(cp.msm("event ~ C(t) + cum(a)", weigh(data), family="binomial")).table


def clones(data, n):
    import counterpoise as cp

    rules = [cp.start_when(f"l > {threshold:.2f}", grace=2) for threshold in np.linspace(-1, 2, n)]
    return cp.kaplan_meier(cp.clone(weigh(data), rules), event="event").table


def robust(data):
    """Only the estimate is timed."""
    import counterpoise as cp

    cloned = cp.clone(weigh(data), ["always", cp.start_when("l > 0.5"), "never"])
    start = time.perf_counter()
    cp.effect(cloned, "event", adjust="x + l")
    return (time.perf_counter() - start) / 3


def run_job(name, path, repeats, *arguments):
    """Print the best time, and the peak memory of the first run."""
    data, seconds, peaks = path if Path(path).is_dir() else pl.read_parquet(path), [], []
    for _ in range(int(repeats)):
        gc.collect()
        start = time.perf_counter()
        own = globals()[name](data, *map(int, arguments))
        seconds.append(own if isinstance(own, float) else time.perf_counter() - start)
        del own
        peaks.append(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000)
    print(json.dumps([min(seconds), peaks[0]]))


def measure(label, name, path, repeats=5, *arguments):
    python = os.environ.get("PEER_PYTHON", sys.executable) if name == "peer" else sys.executable
    command = [python, __file__, "--job", name, path, repeats, *arguments]
    output = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds, peak = json.loads(output.splitlines()[-1])
    print(f"| {label} | {seconds:.3g} | {peak:,.0f} |", flush=True)


def main(parts, folder):
    print("| Job | Seconds | Peak MB |\n|---|--:|--:|")
    path = folder / "cohort.parquet"
    if "trials" in parts:
        cohort(20_000, 36).write_parquet(path)
        measure("Trials, 20,000 people and 36 periods: pySEQTarget's curves", "peer", path, 2)
        measure("Ours, with intervals", "trials", path, 8)
        measure("Of which the weights", "weigh", path, 8)
    if "clones" in parts:
        cohort(128_000, 10).write_parquet(path)
        measure("1M rows: weights, an MSM and its curves, without clones", "plain", path, 3)
        for n in (5, 10, 20):
            measure(f"Weights and model-free curves for {n} strategies", "clones", path, 2, n)
    if "robust" in parts:
        cohort(10_000, 10).write_parquet(path)
        measure("10,000 people and 10 times: the weights", "weigh", path, 15)
        measure("The doubly robust risk, for each strategy", "robust", path, 15)
    if "large" in parts:
        (files := folder / "large").mkdir()
        for piece in range(10):
            cohort(100_000, 60, piece, piece * 100_000).write_parquet(files / f"{piece}.parquet")
        measure("Trials, 1M people and 60 periods, from Parquet", "trials", files, 1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        run_job(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(sys.argv[1:] or ["trials", "clones", "robust", "large"], Path(scratch))
