"""The same numbers as R, for long data."""

import numpy as np
import pytest
from public_data import heart, rossi, wagepan
from support import FIGURES, close, same_balance, same_msm, same_terms, same_weights

import counterpoise as cp

POOLED = FIGURES["wagepan_pooled_models"]
FORMULAS = FIGURES["wagepan_msm_repeated"]["formulas"]
METHODS = {"lr": "lr", "score": "score", "wald": "wald", "robust": "wald_cluster_cr0"}


def union_model(name, dropout=False):
    return cp.fit(FORMULAS[name], wagepan(dropout), id="nr", time="t")


def union_weights(name, dropout=False):
    return cp.weigh(
        union_model(name, dropout), stabilize=FORMULAS["num_full" if name == "full" else "num_common"]
    )


def same_test(row, expected):
    close(row[1:], [expected["stat"], expected["df"], expected["p"]])


@pytest.mark.parametrize("name", ["common", "full", "linear", "partial"])
def test_wagepan_models_and_odds_ratios(name):
    model = union_model(name)
    same_terms(model, "estimate", POOLED["models"][name]["coef"])
    same_terms(model, "std_error", POOLED["models"][name]["se"])
    for row in (row for row in POOLED["odds_ratios"] if row["model"] == name):
        for variance, error in (("model", row["se"]), ("robust", row["se_cluster_cr0"])):
            found = cp.odds_ratios(model, row["predictor"], at=row["at"], variance=variance).table
            close(found["estimate", "std_error"].row(0), [np.exp(row["log_or"]), error])


@pytest.mark.parametrize("method", METHODS)
def test_wagepan_tests(method):
    for pair, tests in POOLED["tests"].items():
        same_test(
            cp.joint_test(*map(union_model, pair.split("_vs_")), method=method).table.row(0),
            tests[METHODS[method]],
        )
    overall = POOLED["tests"]["common_vs_full"]
    same_test(
        cp.common_slope_test(union_model("common"), method=method).table.row(0), overall[METHODS[method]]
    )
    for row in cp.common_slope_test(union_model("full"), method=method).table.rows():
        same_test(row, (POOLED["tests_by_predictor"] | {"all": overall})[row[0]][METHODS[method]])


@pytest.mark.parametrize("name", ["common", "full", "linear", "partial"])
def test_wagepan_msm_repeated(name):
    case, weights = FIGURES["wagepan_msm_repeated"], union_weights(name)
    same_weights(weights.values, case["weights"][name])
    same_msm(FORMULAS["msm"], weights, case["msm"][name])
    if name == "full":
        same_weights(cp.truncate(weights).values, case["truncated_full"]["weights"])
        same_msm(FORMULAS["msm"], cp.truncate(weights), case["truncated_full"])


def test_wagepan_msm_end():
    case = FIGURES["wagepan_msm_end"]
    formula = case["formulas"]["msm"]
    same_msm(formula, union_weights("full"), case["outcome"]["stabilized"], rows="last")
    same_msm(
        formula, cp.weigh(union_model("full"), stabilize=False), case["outcome"]["unstabilized"], rows="last"
    )
    same_msm(formula, union_weights("common"), case["outcome_common"], rows="last")


@pytest.mark.parametrize("key", ["full_final_weight", "full_cumulative", "common_cumulative"])
def test_wagepan_balance(key):
    name, weighting = key.split("_")[:2]
    table = cp.balance(union_weights(name), weighting=weighting).table
    for time, expected in FIGURES["wagepan_balance"][key].items():
        same_balance(table.filter(t=int(time)), expected)


@pytest.mark.parametrize("response", ["drop_next", "dropout()"])
@pytest.mark.parametrize("name", ["common", "full"])
def test_wagepan_dropout(name, response):
    case = FIGURES["wagepan_dropout"]
    loss, numerator = (
        case["formulas"][f"{key}_{name}"].replace("drop_next", response) for key in ("cens", "cens_num")
    )
    censoring = cp.weigh_censoring(
        cp.fit(loss, wagepan(True), id="nr", time="t"), stabilize=numerator, when="after_outcome"
    )
    weights = union_weights(name, dropout=True) * censoring
    same_weights(weights.values, case["weights"][name])
    same_msm(case["formulas"]["msm"], weights, case["msm"][name])
    same_msm(case["formulas"]["msm_end"], weights, case["msm_end"][name], rows="last")


@pytest.mark.parametrize("name", ["common", "linear"])
def test_rossi_cox_msm(name):
    case = FIGURES["rossi_cox_msm"]
    weights = cp.weigh(
        cp.fit(case["formulas"][name], rossi(), id="id", time="t"), stabilize=case["formulas"]["num"]
    )
    same_weights(weights.values, case["weights"][name])
    with pytest.warns(cp.CounterpoiseWarning, match="carry-over"):
        same_msm("event ~ emp + fin + t", weights, case["msm"][name], family="binomial")
        same_msm("event ~ emp + fin", weights, case["cox"][name]["breslow"], family="cox")


@pytest.mark.parametrize("name", ["common", "linear"])
def test_heart_absorbing_cox_msm(name):
    case = FIGURES["heart_absorbing_cox_msm"]
    weights = cp.weigh(
        cp.fit(case["formulas"][name], heart(), id="id", time="t", absorbing=True), stabilize="~ t"
    )
    same_weights(weights.values, case["weights"][name])
    same_msm("event ~ tx + t", weights, case["msm"][name], family="binomial")
    same_msm("event ~ tx", weights, case["cox"][name]["breslow"], family="cox")
