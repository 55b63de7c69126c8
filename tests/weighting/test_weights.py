"""Weights against direct computations."""

import numpy as np
import polars as pl
import pytest
from support import PANEL, RIGHT, close, people

import counterpoise as cp


def test_the_table_summarises_the_values(visits):
    weights = cp.truncate(original := cp.weigh(cp.fit(RIGHT, visits, **PANEL)), (0.02, 0.9))
    close(weights.values, np.clip(original.values, *np.quantile(original.values, [0.02, 0.9])))
    rows = visits.with_columns(w=weights.values, clipped=np.abs(weights.values - original.values) > 1e-9)
    w = pl.col("w")
    expected = rows.group_by("t", "a").agg(
        mean=w.mean(),
        p99=w.quantile(0.99, "linear"),
        ess=w.sum() ** 2 / (w**2).sum(),
        clipped=pl.mean("clipped"),
    )
    close(weights.table["mean", "p99", "ess", "clipped"], expected.sort("t", "a")[:, 2:])
    assert original.largest(1).table["row"].item() == original.values.argmax()


def test_truncation_leaves_zeros_and_sampling_weights_enter_once():
    table = cp.simulate(800, censoring=True).with_columns(w=1.0 + pl.col("sex"))
    treatment, loss = (cp.fit(f, table, **PANEL, sampling_weights="w") for f in (RIGHT, "lost ~ l"))
    a, b = cp.weigh(treatment), cp.weigh_censoring(loss)
    close((a * b).values, a.values * b.values / table["w"])
    assert ((cp.truncate(a * b).values == 0) == table["lost"].to_numpy()).all()


def test_results_cannot_be_changed():
    weights = cp.weigh(cp.fit("a ~ x", people()))
    with pytest.raises(ValueError, match="read-only"):
        weights.values[0] = 1
    with pytest.raises(AttributeError):
        weights.estimand = "ATT"


@pytest.mark.parametrize("replace", [False, True])
def test_matching_agrees_with_brute_force(replace):
    table = people(300)
    model = cp.fit("a ~ x + z", table)
    score, a, g = (
        np.log(model.predict() / (1 - model.predict())),
        table["a"].to_numpy(),
        table["g"].to_numpy(),
    )
    expected = {i: [] for i in np.argsort(-score) if a[i]}
    for _ in range(2):
        for i, own in expected.items():
            taken = own if replace else [j for others in expected.values() for j in others]
            gaps = np.where(
                (a == 0) & (g == g[i]) & ~np.isin(np.arange(300), taken), np.abs(score - score[i]), np.inf
            )
            own += [gaps.argmin()] * bool(gaps.min() <= 0.1 * score.std(ddof=1))
    weights = cp.match(model, caliper=0.1, ratio=2, exact="g", replace=replace)
    found = weights.pairs.table.group_by("pair").agg("row")["row"].to_list()
    assert sorted(found) == sorted([i, *own] for i, own in expected.items() if own)
    assert f"Left unmatched: {sum(not own for own in expected.values())} treated" in repr(weights)


@pytest.mark.parametrize("method", ["entropy", "cbps", "ipt"])
def test_balance_is_exact_on_interactions(method):
    weights = cp.weigh(cp.fit("a ~ x * z + I(x**2)", people(80_000, product=0.5)), method=method)
    assert cp.balance(weights, interactions=True).table["smd"].abs().max() < 1e-9


@pytest.mark.parametrize(
    "column", [pl.col("x").abs().clip(0, 1) + 2 * pl.col("a"), pl.col("a") * (pl.col("x") > 1)]
)
def test_infeasible_balance_names_the_term(column):
    with pytest.raises(cp.FitError, match="balance `apart`"):
        cp.weigh(
            cp.fit("a ~ x + apart", people().with_columns(apart=column), method="firth"),
            method="entropy",
            estimand="ATT",
        )


def test_trimming_equals_restricting():
    table = people()
    model = cp.fit("a ~ x + z", table)
    kept = (model.predict() >= 0.3) & (model.predict() <= 0.7)
    trimmed, restricted = (
        cp.weigh(cp.trim(model, (0.3, 0.7))),
        cp.weigh(cp.fit("a ~ x + z", table.filter(kept))),
    )
    assert not trimmed.values[~kept].any()
    close(
        cp.effect(trimmed, "y", adjust=True).table[:, 1:3],
        cp.effect(restricted, "y", adjust=True).table[:, 1:3],
    )


def test_weights_from_elsewhere_are_judged_alike():
    model = cp.fit("a ~ x + z", people())
    own = cp.weigh(model)
    close(cp.balance(cp.from_values(model, own.values)).table["smd"], cp.balance(own).table["smd"])


@pytest.mark.parametrize("replace", [False, True])
def test_a_file_sorted_by_its_outcome_does_not_bias_matching(replace):
    table = people(6000).with_columns(y=pl.col("y") - pl.col("x") > 1)
    table = table.filter((pl.col("a") == 0) | (pl.int_range(pl.len()) % 3 == 0)).sort("a", "y")
    model = cp.fit("a ~ z + g", table)
    matched, weighted = cp.match(model, replace=replace), cp.weigh(model, estimand="ATT")
    close(*(cp.effect(own, "y").table["estimate"][-1] for own in (matched, weighted)), 0, 0.05)


def test_a_common_score_gets_a_class_of_its_own():
    model = cp.fit("a ~ high", people().with_columns(high=pl.col("x") > 1))
    close(cp.subclassify(model).values, cp.weigh(model).values)


def test_a_learners_scores_of_0_and_1():
    from sklearn.neighbors import KNeighborsClassifier

    model = cp.fit("a ~ x + z", table := people(300), method=KNeighborsClassifier(3))
    close(cp.weigh(model, estimand="ATO").values, abs(table["a"].to_numpy() - model.predict()))
