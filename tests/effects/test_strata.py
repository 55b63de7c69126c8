"""A stratified sample of clusters."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from support import close

import counterpoise as cp


def survey(n=2000):
    """Twelve strata of three units each, whose members share part of their outcome."""
    rng = np.random.default_rng(1)
    x, age, sex = rng.normal(size=n), rng.normal(55, 10, n), rng.integers(0, 2, n)
    stratum, psu = rng.integers(1, 13, n), rng.integers(1, 4, n)
    w, prognosis = 1 + stratum % 4 + rng.random(n), 0.7 * x + (age - 55) / 50 + 0.3 * sex
    a = 1 * (rng.random(n) < expit(prognosis - 1.3))
    severity = np.searchsorted([-0.5, 1.2], prognosis + rng.logistic(size=n))
    y = a + severity / 2 + prognosis + rng.normal(0, 0.4, (13, 4))[stratum, psu] + rng.normal(size=n)
    return pl.DataFrame(
        {"x": x, "age": age, "sex": sex, "stratum": stratum, "psu": psu, "w": w, "a": a, "y": y}
    )


SURVEY = survey()


def analysed(table=SURVEY, subset=None, **options):
    weights = cp.weigh(cp.fit("a ~ x + age + sex", table, sampling_weights="w", subset=subset))
    return cp.msm("y ~ a", weights, **{"variance": "robust", "strata": "stratum", "cluster": "psu"} | options)


def test_the_error_is_that_of_rs_survey_package():
    close(analysed().table["estimate", "std_error"].row(1), [1.049698004, 0.104491619])


def test_units_are_nested_in_their_strata():
    unique = SURVEY.with_columns(psu=pl.col("stratum") * 10 + pl.col("psu"))
    close(analysed(unique, variance="stacked").table[:, 1:], analysed(variance="stacked").table[:, 1:])


@pytest.mark.parametrize("cluster", ["psu", None])
def test_a_subset_keeps_the_units_that_it_empties(cluster):
    result = analysed(subset="psu > 1 or stratum > 6", cluster=cluster)
    w, (intercept, slope) = result.weights.values, result.table["estimate"]
    a, residual = SURVEY["a"].to_numpy(), (SURVEY["y"] - intercept - slope * SURVEY["a"]).to_numpy()
    rows = SURVEY.with_columns(influence=w * residual * np.where(a, 1 / (w @ a), -1 / (w @ (1 - a))))
    units = rows.group_by("stratum", cluster or "x").agg(pl.sum("influence"))
    variance = units.group_by("stratum").agg(pl.var("influence") * pl.len())["influence"].sum()
    close(result.table["std_error"][1], np.sqrt(variance))


def test_a_stratum_with_one_unit_is_refused():
    with pytest.raises(cp.DataError, match="only one unit"):
        analysed(SURVEY.filter((pl.col("stratum") > 1) | (pl.col("psu") == 1)))
