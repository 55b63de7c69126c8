"""What is asked of a result: subgroups, joint tests, the verdict on its model, a learner, and its counts."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from scipy.stats import chi2
from sklearn.linear_model import LinearRegression
from strategies.cohorts import clinic, clinic_weights, weigh
from support import by_term, close

import counterpoise as cp

DEATHS = ("event", "died")


def modified(by, n=4000):
    """The effect is 1 on average, and differs by `by` between the levels of `s`, which drives treatment."""
    random = np.random.default_rng(0)
    x, s = random.normal(size=n), random.integers(2, size=n)
    a = random.binomial(1, expit(-2.2 + 2.2 * s + 0.4 * x))
    y = a * (1 + by * (s - 0.5)) + 0.5 * x + s + random.normal(size=n)
    return cp.fit("a ~ x + s", pl.DataFrame({"x": x, "s": s, "a": a, "y": y}))


def model_problems(result):
    return result.findings.table.filter(severity="problem", check="outcome model")["message"].to_list()


def test_a_model_that_leaves_out_a_modifier_is_a_problem():
    weights = cp.weigh(modified(by=3), stabilize="~ s")
    wrong, right = (cp.msm(formula, weights) for formula in ("y ~ a + s", "y ~ a * s"))
    assert by_term(wrong)["a"] > 1.5
    assert model_problems(wrong)
    assert model_problems(cp.contrast(wrong))
    assert "PROBLEM" in repr(wrong)
    assert not model_problems(right)
    assert not model_problems(cp.contrast(right))


def test_the_same_model_is_no_problem_without_a_modifier():
    assert not model_problems(cp.msm("y ~ a + s", cp.weigh(modified(by=0), stabilize="~ s")))


def test_a_model_of_clones_that_leaves_out_a_growing_effect_is_a_problem():
    weights = cp.weigh(
        cp.fit("a ~ C(t) * l + lag(a)", cp.simulate(4000, times=3, effect=1), id="id", time="t")
    )
    assert model_problems(cp.contrast(cp.msm("y ~ C(t) + strategy", cp.clone(weights))))
    assert not model_problems(cp.contrast(cp.msm("y ~ t * strategy", cp.clone(weights))))


@pytest.mark.parametrize(("by", "differs"), [(0, False), (1, True)])
def test_the_subgroup_test(by, differs):
    weights = cp.weigh(modified(by))
    for result in (cp.effect(weights, "y", by="s"), cp.contrast(cp.msm("y ~ a * s", weights), by="s")):
        test = result.subgroup_test.table.row(0, named=True)
        assert test["df"] == 1
        assert test["p_value"] < 0.001 if differs else test["p_value"] > 0.05


def test_the_subgroup_test_is_that_of_the_interaction():
    weights = cp.weigh(modified(by=0.3))
    interaction = cp.msm("y ~ a * s", weights, interval="wald").table.filter(term="a:s")
    close(
        cp.effect(weights, "y", by="s", interval="wald").subgroup_test.table["p_value"],
        interaction["p_value"],
    )


def test_curves_by_subgroup_are_those_of_each_subgroup():
    cloned = cp.clone(clinic_weights())
    curves, effect = cp.kaplan_meier(cloned, event="event", by="x"), cp.effect(cloned, "event", by="x")
    rows = cloned.rows.join(clinic(1500, 6, 1), on=["id", "t"])
    hazards = rows.group_by("x", "strategy", "t").agg(h=pl.col("weight").dot("event") / pl.sum("weight"))
    risks = hazards.group_by("x", "strategy").agg(risk=1 - (1 - pl.col("h")).product()).sort("x", "strategy")
    close(curves.at().table.filter(measure="risk")["estimate"], risks["risk"])
    close(curves.subgroup_test.table["statistic"], effect.subgroup_test.table["statistic"])


def test_a_joint_test_of_one_coefficient_is_its_own_test():
    result = cp.msm(
        "event ~ arm * trial + followup", cp.trials(clinic_weights()), family="binomial", interval="wald"
    )
    close(
        cp.joint_test(result, "arm:trial").table["p_value"], result.table.filter(term="arm:trial")["p_value"]
    )


def test_a_joint_test_does_not_depend_on_the_coding():
    trials = cp.trials(clinic_weights(), "eligible == 1 and t < 3")

    def test(terms, tested):
        result = cp.msm(f"event ~ arm * ({terms}) + followup", trials, family="binomial", interval="wald")
        return cp.joint_test(result, tested).table["statistic", "df", "p_value"].row(0)

    statistic, df, p = test("C(trial)", "arm:C(trial)")
    close([df, p], [2, chi2.sf(statistic, 2)])
    close(test("trial + I(trial**2)", ["arm:trial", "arm:I(trial**2)"]), [statistic, df, p])


@pytest.mark.parametrize(
    ("treatment", "adjust", "is_right"),
    [
        ("a ~ lag(a) * (x + l)", "x + l", True),
        ("a ~ lag(a) * x", "x + l", True),
        ("a ~ lag(a) * (x + l)", "x", True),
        ("a ~ lag(a) * x", "x", False),
    ],
)
def test_the_doubly_robust_estimate_needs_one_right_model(treatment, adjust, is_right):
    true = 0.5 - 0.5 * (1 + 0.7)  # directly, and through the marker from the two earlier visits
    found = cp.effect(cp.clone(weigh(clinic(6000, 3, 3, ()), treatment)), "y", adjust=adjust).table[-1]
    assert (abs(found["estimate"].item() - true) < 3 * found["std_error"].item()) == is_right


@pytest.mark.parametrize(("outcome", "ends"), [("y", ()), ("event", ("event",))])
def test_a_learner_is_near_the_regressions_and_is_left_unfitted(outcome, ends):
    cloned, learner = cp.clone(clinic_weights(1500, 3, 2, ends)), LinearRegression()
    plain, learnt = (cp.effect(cloned, outcome, adjust="x + l", learner=own) for own in (None, learner))
    gaps = (learnt.table["estimate"] - plain.table["estimate"]).abs()
    assert (gaps > 0).all()
    assert (gaps < plain.table["std_error"] / 2).all()
    close(learnt.table["std_error"], plain.table["std_error"], 0.15)
    assert "cross-fitted LinearRegression" in repr(learnt)
    assert not hasattr(learner, "coef_")


def test_an_effect_at_an_earlier_time_is_on_the_curve():
    cloned = cp.clone(clinic_weights())
    found, curves = cp.effect(cloned, "event", time=2).table, cp.kaplan_meier(cloned, event="event")
    close(found["estimate", "std_error"], curves.at(2).table["estimate", "std_error"].head(3))


def test_the_incidences_of_both_events_add_up_to_the_risk_of_either():
    cloned = cp.clone(weigh(clinic(1500, 6, 1, DEATHS).with_columns(either=pl.col("event") + pl.col("died"))))
    event, death = (cp.effect(cloned, own, competing=other) for own, other in (DEATHS, DEATHS[::-1]))
    close(event.table["estimate"] + death.table["estimate"], cp.effect(cloned, "either").table["estimate"])


@pytest.mark.parametrize(
    "copy",
    [
        lambda weights: cp.clone(weights, ["always", "natural", cp.start_when("l > 0.5", grace=2)]),
        lambda weights: cp.trials(weights, follow=3),
        lambda weights: cp.trials(weights, grace=1),
        lambda weights: cp.trials(weights, analysis="intention_to_treat"),
    ],
    ids=["clones", "per protocol", "grace", "intention to treat"],
)
def test_every_copy_ends_in_one_way(copy):
    copies = copy(clinic_weights(ends=DEATHS))
    flow = cp.flow(cp.effect(copies, "event", competing="died")).table
    ends = pl.sum_horizontal("deviations", "losses", "events", "competing_events", "other_ends")
    assert flow.select(ends).to_series().to_list() == flow[:, 2].to_list()
    assert flow[:-1, 2:].sum().row(0) == flow[:, 2:].row(-1)
    rows = copies.rows.join(clinic(1500, 6, 1, DEATHS), on=["id", "t"])
    counted = (1500, rows.height, rows["event"].sum(), rows["died"].sum())
    assert flow["people", "rows", "events", "competing_events"].row(-1) == counted


def test_flow_counts_the_trials_in_the_table():
    eligible = clinic(1500, 6, 1).filter(eligible=1)
    flow = cp.flow(cp.trials(clinic_weights(), analysis="intention_to_treat")).table
    assert flow["person_trials", "initiators", "deviations"].row(-1) == (
        eligible.height,
        eligible["a"].sum(),
        0,
    )
