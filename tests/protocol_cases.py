"""Long tables with a known answer, unlike the simulator's."""

import numpy as np
import polars as pl
from scipy.special import expit


def stack(keep=None, **columns):
    """A long table from arrays of people by times, and from arrays with one value for each person."""
    n, times = next(own.shape for own in columns.values() if own.ndim == 2)
    spread = {name: np.broadcast_to(own.T, (times, n)).T.ravel() * 1 for name, own in columns.items()}
    table = pl.DataFrame({"id": np.repeat(np.arange(n), times), "t": np.tile(np.arange(times), n), **spread})
    return table if keep is None else table.filter(keep.ravel())


def through_first(ended):
    """The rows up to and including each person's first ending."""
    return np.cumsum(ended, axis=1) <= ended


def null_study(n=6000, times=5, seed=0):
    """A marker `l` drives treatment, and treatment does nothing."""
    random = np.random.default_rng(seed)
    frailty = random.normal(size=(n, 1))
    l = 0.6 * frailty + 0.8 * random.normal(size=(n, times))
    a = random.random(l.shape) < expit(0.4 * l)
    return random, {
        "l": l,
        "a": a,
        "y": frailty + random.normal(size=l.shape),
        "sex": random.integers(2, size=n),
    }


def last(result):
    return result.table["estimate"][-1]
