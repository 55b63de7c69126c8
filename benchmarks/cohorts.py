"""Data for the benchmarks, and the yardstick that costs are stated in."""

import time

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import counterpoise as cp

PANEL = {"id": "id", "time": "t"}


def visits(rows, times, predictors, **options):
    """A pandas table from the shared simulator, and the names of its predictors."""
    table = cp.simulate(rows // times, times=times, noise=predictors - 3, **options).to_pandas()
    return table, ["l", "age", "sex", *(f"x{j}" for j in range(1, predictors - 2))]


def one_decision(rows, columns, sites=0, seed=0):
    """Independent covariates that all affect the treatment a little, and perhaps a site."""
    random = np.random.default_rng(seed)
    names = [f"x{j}" for j in range(columns)]
    table = pd.DataFrame({name: random.normal(size=rows) for name in names})
    eta = table.to_numpy() @ random.normal(0, 0.8 / np.sqrt(columns), columns) - 0.5
    if sites:
        site = random.integers(sites, size=rows)
        table["site"], eta = pd.Categorical(site), eta + random.normal(0, 0.4, sites)[site]
    return table.assign(a=random.binomial(1, expit(eta)), y=eta + random.normal(size=rows)), names


def free_slopes(names):
    return f"a ~ C(t) * ({' + '.join(names)})"


def by_time(table, names):
    """The fastest peer for free slopes, and one unit of cost: scikit-learn on each time's rows."""
    groups = table.groupby("t") if "t" in table else [(0, table)]
    return [
        LogisticRegression(C=np.inf, solver="newton-cholesky").fit(
            rows[names].to_numpy(float), rows["a"].to_numpy()
        )
        for _, rows in groups
    ]


def timed(job, budget=4.0, most=15):
    """The best time of as many runs as fit in the budget, and the last result."""
    times = []
    while len(times) < most and sum(times) < budget:
        result, start = None, time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return min(times), result
