"""Coverage of the intervals over a grid of designs. Run `python validation/intervals.py`.

The treatment has no effect in any design. `--tuning` runs the other grid, which chose the constants.
"""

import sys
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, logit
from studies import line, repeat, table

import counterpoise as cp

REPLICATES = 1000


class Design(NamedTuple):
    people: int
    strength: float  # the log odds ratio of treatment, for a standard deviation of the confounder
    rate: float | None = None  # of a 0/1 outcome, or of an event over all visits
    visits: int = 1
    clusters: int | None = None
    tuning: bool = False


GRID = [
    *(Design(*own) for own in product((100, 600, 5000), (0.6, 1.1), (None, 0.02))),
    *(Design(800, 2.0, rate) for rate in (None, 0.4)),
    Design(120, 0.9, 0.25),
    *(Design(n, 0.45, rate, 5) for n, rate in ((100, None), (500, 0.25), (3000, None), (3000, 0.04))),
    Design(1200, 0.7, None, 3),
    Design(800, 0.25, None, 15),
    Design(500, 1.1, None, 10),
    *(Design(720, 0.6, rate, 1, k) for k, rate in ((4, None), (8, None), (12, 0.1), (36, None))),
]
TUNING = [
    *(Design(n, strength, tuning=True) for n, strength in product((200, 2000), (1.0, 1.6, 2.4))),
    *(Design(n, strength, None, 6, tuning=True) for n, strength in product((200, 1500), (0.5, 0.9, 1.3))),
]


def make(design, rng):
    n, visits = design.people, design.visits
    frailty = rng.normal(size=(n, 1))
    marker = 0.7 * frailty + 0.7 * rng.normal(size=(n, visits)) if visits > 1 else frailty
    other = rng.normal(size=(n, 1)) if design.tuning else 1.0 * (rng.random((n, 1)) < 0.3)
    treated = rng.random((n, visits)) < expit(-0.4 + design.strength * marker + 0.3 * other)
    signal = (1.0 if design.tuning else 0.8) * frailty + 0.4 * other + np.zeros((n, visits))
    site = np.arange(n)[:, None] % (design.clusters or 1)
    if design.clusters:  # each site has its own level, and its own effect around 0
        signal += 0.4 * (rng.normal(size=n)[site] + rng.normal(size=n)[site] * (treated - 0.5))
    if design.rate is None:
        outcome = signal + rng.normal(size=(n, visits))
    else:
        outcome = 1.0 * (rng.random((n, visits)) < expit(logit(design.rate / visits) - 0.3 + signal))
    columns = {"id": np.arange(n)[:, None], "t": np.arange(visits), "x": marker, "z": other, "site": site}
    columns |= {"a": 1 * treated, "y": outcome}
    rows = pl.DataFrame({name: np.broadcast_to(own, (n, visits)).ravel() for name, own in columns.items()})
    return rows if design.rate is None else rows.filter((outcome.cumsum(axis=1) == outcome).ravel())


def analyse(design, seed):
    rows = make(design, np.random.default_rng([seed, design.people]))
    if design.visits == 1:
        result = cp.effect(cp.weigh(cp.fit("a ~ x + z", rows)), "y", cluster=design.clusters and "site")
        return result, result.table
    weights = cp.weigh(cp.fit("a ~ C(t) + x + z", rows, id="id", time="t"))
    if design.rate is None:
        result = cp.msm("y ~ C(t) + cum(a)", weights)
        return result, result.table
    result = cp.risk_curves(cp.msm("y ~ t + cum(a)", weights, family="binomial"))
    return result, result.at().table.filter(measure="difference")


def one(design, seed):
    try:
        result, rows = analyse(design, seed)
    except cp.CounterpoiseError:
        return [np.nan] * 4
    estimate, error, low, high = np.array(
        rows["estimate", "std_error", "conf_low", "conf_high"].row(-1), float
    )
    doubted = any(note.severity == "problem" for note in result._doubts())
    return (
        abs(estimate) <= 1.959964 * error,
        low <= 0 <= high,
        (high - low) / max(3.919928 * error, 1e-300),
        doubted,
    )


def main(designs):
    table(
        *("People", "Visits", "Confounding", "Outcome rate", "Clusters"),
        *("Wald", "Corrected", "Width", "Marked", "Corrected, if unmarked"),
    )
    for design in designs:
        found = repeat(partial(one, design), REPLICATES)
        wald, covers, width, doubted = found[~np.isnan(found[:, 0])].T
        trusted = covers[doubted == 0]
        line(
            *(
                f"{design.people:,}",
                design.visits,
                design.strength,
                design.rate or "–",
                design.clusters or "–",
            ),
            *(
                f"{wald.mean():.1%}",
                f"{covers.mean():.1%}",
                f"{np.nanmedian(width):.3f}",
                f"{doubted.mean():.0%}",
            ),
            f"{trusted.mean():.1%}" if len(trusted) >= 100 else "–",
        )


if __name__ == "__main__":
    main(TUNING if "--tuning" in sys.argv else [*GRID, Design(20_000, 0.5)])
