"""From Parquet to an MSM: `python benchmarks/scale.py FOLDER 10 12 100`, in millions of rows."""

import json
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import polars as pl
import psutil

import counterpoise as cp
from counterpoise.engine.solve import objective

TIMES, PEOPLE_AT_ONCE = 50, 100_000
FORMULA = f"a ~ C(t) * (l + age + sex + {' + '.join(f'x{j}' for j in range(1, 8))})"


def write(folder, rows):
    people = rows // TIMES
    for first in range(0, people, PEOPLE_AT_ONCE):
        table = cp.simulate(
            min(PEOPLE_AT_ONCE, people - first), times=TIMES, noise=7, slopes=(0.3, -0.2), seed=first
        )
        table = table.with_columns(pl.col("id") + first, pl.selectors.float().cast(pl.Float32))
        for (t,), month in table.group_by("t"):
            month.write_parquet(folder / f"part-{t:02}-{first:08}")
    for t in range(TIMES):
        parts = sorted(folder.glob(f"part-{t:02}-*"))
        pl.read_parquet(parts).write_parquet(folder / f"month-{t:02}.parquet")
        for part in parts:
            part.unlink()


def analyse(folder):
    peak, process = [0], psutil.Process()

    def watch():
        while True:
            peak[0] = max(peak[0], process.memory_info().rss)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model = cp.fit(FORMULA, folder, id="id", time="t", executor=cp.Local(temp_dir=folder.parent))
    assert cp.msm("y ~ C(t) + cum(a)", cp.weigh(model)).table["std_error"].is_finite().all()
    seconds, start = time.perf_counter() - start, time.perf_counter()
    sums = objective(model._fit.cohort, model._fit.fitted.problem)(model._fit.fitted.parameters, True)
    one_pass = time.perf_counter() - start
    scratch = sum(path.stat().st_size for path in folder.parent.glob("counterpoise-*/*"))
    print(json.dumps([seconds, peak[0], one_pass, scratch, len(pickle.dumps(sums))]))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        analyse(Path(sys.argv[1]))
        sys.exit()
    print(
        "| Rows | Seconds | µs per row | Peak memory (GB) | One Newton pass (s) | Scratch (GB) | Sent per "
        "partition and pass (kB) |\n|--:|" + "--:|" * 6
    )
    for millions in map(int, sys.argv[2:]):
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as parent:
            (folder := Path(parent) / "data").mkdir()
            write(folder, millions * 10**6)
            seconds, peak, one_pass, scratch, sent = json.loads(
                subprocess.check_output([sys.executable, __file__, folder])
            )
        print(
            f"| {millions}M | {seconds:.0f} | {seconds / millions:.2f} | {peak / 1e9:.2f} | {one_pass:.1f} "
            f"| {scratch / 1e9:.1f} | {sent / 1e3:.0f} |",
            flush=True,
        )
