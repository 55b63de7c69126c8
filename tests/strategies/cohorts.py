"""Seeded cohorts, and their weights. The reference figures depend on the order of the draws."""

from functools import cache

import numpy as np
import polars as pl
from scipy.special import expit
from support import PANEL

import counterpoise as cp

TREATMENT, LOSS = "a ~ lag(a) * (x + l)", "lost ~ x + l + lag(a, fill=0)"
SURVIVES = "event == 0 and died == 0"


@cache
def clinic(n, times, seed, ends=("event",)):
    """Treatment starts and stops, and lowers the marker `l`. Within a row, loss comes last.

    `ends` names which of `event` and `died` can happen. People are `eligible` until first treated.
    """
    main, side = np.random.default_rng(seed), np.random.default_rng([seed, 1])
    x = main.binomial(1, 0.5, n)
    l, a, y = np.zeros((3, times + 1, n))  # the last row of `a` stands for the time before the first
    event, died, lost = np.zeros((3, times, n), bool)
    l[0] = 0.3 * x + main.standard_normal(n)
    for t in range(times):
        starting, continuing = -2 + 0.6 * l[t] + 0.3 * x, 2 + 0.5 * l[t] - 0.2 * x
        a[t] = main.random(n) < expit(np.where(a[t - 1], continuing, starting))
        event[t] = (main.random(n) < expit(-3.8 + 0.6 * l[t] + 0.4 * x - 0.5 * a[t])) & ("event" in ends)
        died[t] = (side.random(n) < expit(-3 + 0.4 * l[t] + 0.6 * a[t])) & ("died" in ends) & ~event[t]
        lost[t] = (
            (main.random(n) < expit(-3.4 + 0.6 * l[t] - 0.2 * x - 0.3 * a[t - 1])) & ~event[t] & ~died[t]
        )
        y[t] = l[t] + 0.5 * a[t] + side.standard_normal(n)
        l[t + 1] = 0.7 * l[t] + 0.2 * x - 0.5 * a[t] + 0.7 * main.standard_normal(n)
    a, ended = a[:-1].astype(int), event | died | lost
    columns = {"id": np.arange(1, n + 1), "t": np.arange(times)[:, None], "x": x, "l": l[:-1], "a": a}
    columns |= {"y": y[:-1], "eligible": a.cumsum(axis=0) == a, "event": event, "died": died, "lost": lost}
    present = (ended.cumsum(axis=0) == ended).T
    return pl.DataFrame({name: np.broadcast_to(1 * own, a.shape).T[present] for name, own in columns.items()})


def weigh(rows, treatment=TREATMENT, loss=LOSS, **options):
    """The weights for treatment and loss in a `clinic`."""
    model = cp.fit(treatment, rows, **PANEL, **options)
    return cp.weigh(model) * cp.weigh_censoring(cp.fit(loss, model, at_risk=SURVIVES), when="after_outcome")


@cache
def clinic_weights(n=1500, times=6, seed=1, ends=("event",)):
    return weigh(clinic(n, times, seed, ends))


@cache
def registry(n, seed):
    """One decision, and whole `months` until the event (`status` 1), death (2) or censoring (0)."""
    random = np.random.default_rng(seed)
    x, age, sex = random.normal(size=n), random.normal(55, 10, n), random.integers(0, 2, n)
    random.integers(1, 13, n), random.integers(1, 4, n), random.random(n)  # a survey design, not used here
    prognosis = 0.7 * x + 0.02 * (age - 55) + 0.3 * sex
    a = 1 * (random.random(n) < expit(prognosis - 1.3))

    # The cohort's other outcomes are not used either, but their draws come first.
    random.logistic(size=n), random.normal(size=13 * 4 + n)
    random.poisson(0.4 * random.uniform(0.5, 4, n) * (1 + a) * np.exp(0.3 * (a + prognosis)))
    random.gamma(2, size=n)

    event = random.exponential(30 * np.exp(0.4 * (a - prognosis)))
    death = random.exponential(60 * np.exp(-0.5 * a))
    times = np.array([random.uniform(20, 90, n), event, death])
    columns = {"id": np.arange(n), "x": x, "age": age, "sex": sex, "a": a}
    return pl.DataFrame(columns | {"months": np.ceil(times.min(axis=0)), "status": times.argmin(axis=0)})
