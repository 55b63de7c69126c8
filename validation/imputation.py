"""Bias and coverage with 30% of a confounder missing. Run `python validation/imputation.py`."""

from functools import partial

import numpy as np
import polars as pl
from studies import error_of, line, repeat, table

import counterpoise as cp

REPLICATES, PEOPLE, IMPUTATIONS = 500, 1000, 10


def one(kind, seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=PEOPLE)
    hidden = 0.4 * z + rng.normal(size=PEOPLE)
    level = np.digitize(hidden, [-0.5, 0.6])
    x, score = {
        "continuous": (hidden, hidden),
        "binary": (1 * (hidden > 0.2), 1.6 * (hidden > 0.2)),
        "categorical": (np.array(["u", "v", "w"])[level], np.array([0, 1.5, -0.5])[level]),
    }[kind]
    a = 1 * (rng.logistic(size=PEOPLE) < -0.4 + 0.6 * score + 0.3 * z)
    y = 0.5 * a + score + 0.5 * z + rng.normal(size=PEOPLE)
    recorded = rng.logistic(size=PEOPLE) > (y - y.mean()) / y.std() - 1.02
    people = pl.DataFrame({"x": x, "z": z, "a": a, "y": y}).with_columns(
        pl.when(pl.Series(recorded)).then("x")
    )

    def effect(rows):
        return cp.effect(cp.weigh(cp.fit("a ~ x + z", rows)), "y")

    pooled = cp.pool([effect(own) for own in cp.impute(people, "x + z + a + y", m=IMPUTATIONS, seed=seed)])
    errors = [error_of(own, "difference", 0.5) for own in (pooled, effect(people.drop_nulls()))]
    return 1 - recorded.mean(), y.std(), *errors[0], *errors[1]


if __name__ == "__main__":
    table("Confounder", "Missing", "Bias", "Coverage", "Bias, complete cases", "Coverage, complete cases")
    for kind in ("continuous", "binary", "categorical"):
        missing, spread, bias, covers, naive, naive_covers = repeat(partial(one, kind), REPLICATES).mean(
            axis=0
        )
        line(
            kind,
            f"{missing:.0%}",
            f"{bias / spread:+.3f}",
            f"{covers:.1%}",
            f"{naive / spread:+.3f}",
            f"{naive_covers:.1%}",
        )
