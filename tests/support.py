"""Small helpers that many tests share."""

import json
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

import counterpoise as cp

ROOT = Path(__file__).parent.parent
FIGURES = json.loads((ROOT / "tests/reference/figures.json").read_text())
RIGHT = "a ~ C(t) * l + lag(a) + age * sex"
PANEL = {"id": "id", "time": "t"}


def close(actual, expected, rtol=1e-6, atol=1e-8):
    np.testing.assert_allclose(np.asarray(actual, dtype=float), np.asarray(expected, dtype=float), rtol, atol)


def by_term(result, column="estimate"):
    table = result if isinstance(result, pl.DataFrame) else result.table
    return dict(zip(table["term"], table[column], strict=True))


def same_terms(result, column, expected, rtol=1e-6):
    actual = by_term(result, column)
    assert set(actual) == set(expected)
    close([actual[term] for term in expected], list(expected.values()), rtol)


def same_tables(first, second, tolerance=1e-9):
    from polars.testing import assert_frame_equal

    assert_frame_equal(first.table, second.table, rel_tol=tolerance, abs_tol=tolerance)


def same_weights(values, expected, rtol=1e-6):
    values = values[values > 0] if expected["n"] < len(values) else values
    assert len(values) == expected["n"]
    close(values[:5], expected["first5"], rtol)
    found = [
        values.mean(),
        values.std(ddof=1),
        values.min(),
        values.max(),
        values.sum() ** 2 / (values @ values),
    ]
    close(found, [expected[key] for key in ("mean", "sd", "min", "max", "ess")], rtol)


def same_msm(formula, weights, expected, rtol=1e-6, **options):
    stacked = cp.msm(formula, weights, **options)
    same_terms(stacked, "estimate", expected["coef"], rtol)
    if "se_mest" in expected:
        same_terms(stacked, "std_error", expected["se_mest"], rtol)
    robust = next(
        expected[key]
        for key in ("se_pair_cluster_cr0", "se_hc0", "se_cluster_cr0", "se_robust")
        if key in expected
    )
    same_terms(cp.msm(formula, weights, variance="robust", **options), "std_error", robust, rtol)


def people(n=2000, seed=0, **shift):
    """One decision with a true effect of 1."""
    random = np.random.default_rng(seed)
    x, z, g = random.normal(size=n), random.integers(2, size=n), random.choice(["a", "b", "c"], n)
    a = random.binomial(
        1, expit(-0.3 + 0.7 * x + 0.4 * z + 0.3 * (g == "b") + shift.get("product", 0) * x * z)
    )
    return pl.DataFrame({"x": x, "z": z, "g": g, "a": a, "y": a + x + z + random.normal(size=n)})


def our_name(name):
    if "**" in name:
        return f"I({name[:-3]} ** 2)"
    return ":".join(
        f"race[{part[5:]}]" if part.startswith("race_") else part.removesuffix("_1")
        for part in name.split(" * ")
    )


def same_balance(table, expected, rtol=1e-6):
    ours = {"diff_un": "smd_unweighted", "diff_adj": "smd", "vr_adj": "variance_ratio", "ks_adj": "ks"}
    rows = {row["term"]: row for row in table.iter_rows(named=True)}
    for name, figures in expected.items():
        if "_0" not in name:  # products with both levels of a binary say the same thing twice
            keys = [key for key in ours if key in figures]
            close([rows[our_name(name)][ours[key]] for key in keys], [figures[key] for key in keys], rtol)
