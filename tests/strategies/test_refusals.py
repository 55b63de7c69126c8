"""Mistakes with clones, trials and competing events are refused, with a reason."""

import polars as pl
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from strategies.cohorts import TREATMENT, clinic, clinic_weights, registry, weigh
from support import PANEL

import counterpoise as cp


def hazard(formula, copies):
    return cp.msm(formula, copies, family="binomial")


def robust(weights, strategies=("always", "never"), **options):
    return cp.effect(cp.clone(weights, strategies), "event", **{"adjust": "l"} | options)


# Part of each message, and the mistake.
OPTIONS = {
    "from 1 to": lambda w: cp.clone(w, []),
    "only once": lambda w: cp.clone(w, ["never", "never"]),
    "not a strategy": lambda w: cp.clone(w, ["alwyas"]),
    "one for each time": lambda w: cp.clone(w, [[0, 1]]),
    "already those of copies": lambda w: cp.trials(cp.clone(w)),
    "grace": lambda w: cp.start_when("l > 0", grace=-1),
    "factor": lambda w: cp.shift_odds(0),
    "follow": lambda w: cp.trials(w, follow=0),
    "for a per-protocol analysis": lambda w: cp.trials(w, analysis="intention_to_treat", excused="l > 1"),
    "enters both arms": lambda w: cp.trials(w, grace=1, estimand="ATT"),
    "no grace period": lambda w: robust(w, [cp.start_when("l > 0", grace=1)]),
    "no shift": lambda w: robust(w, [cp.shift_odds(2)]),
    "is for clones": lambda w: cp.effect(cp.trials(w), "event", adjust="l"),
    "takes no by=": lambda w: robust(w, by="x"),
    "Give a regressor": lambda w: robust(w, learner=LogisticRegression()),
    "Give both": lambda w: robust(w, adjust=None, learner=LinearRegression()),
    "no subgroups": lambda w: cp.effect(cp.clone(w), "event").subgroup_test,
    "only Wald's test": lambda w: cp.joint_test(
        hazard("event ~ strategy + t", cp.clone(w)), "t", method="lr"
    ),
}
DESIGNS = {
    "reads `a`": lambda w: cp.clone(w, [cp.treat_when("a == 1")]),
    "reads `lost`": lambda w: cp.trials(w, "lost == 0"),
    "looks into the future": lambda w: cp.trials(w, "dropout() == 0"),
    "reads the outcome on the same row": lambda w: cp.effect(cp.trials(w, "event == 0"), "event"),
    "needs both": lambda w: cp.trials(w, "l > 100"),
    "Write `strategy` in its place": lambda w: hazard("event ~ t + a", cp.clone(w)),
    "Write `arm` in its place": lambda w: hazard("event ~ followup + cum(a)", cp.trials(w)),
    r"Use baseline\(l\)": lambda w: hazard("event ~ t + strategy + l", cp.clone(w)),
    "Use `trial` and `followup`": lambda w: hazard("event ~ arm + t", cp.trials(w)),
    "only an outcome model adjusts": lambda w: cp.effect(cp.trials(w, baseline="outcome"), "event"),
    r"Add .*baseline\(l\)": lambda w: hazard("event ~ arm + followup + x", cp.trials(w, baseline="outcome")),
    "before it is known": lambda w: robust(w, adjust="l + lost"),
}


@pytest.mark.parametrize("message", OPTIONS)
def test_options(message):
    with pytest.raises(cp.OptionError, match=message):
        OPTIONS[message](clinic_weights())


@pytest.mark.parametrize("message", DESIGNS)
def test_designs(message):
    with pytest.raises(cp.DesignError, match=message):
        DESIGNS[message](clinic_weights())


def test_one_decision_has_no_trials_and_clones_only_for_the_ate():
    model = cp.fit("a ~ x", registry(300, 2))
    with pytest.raises(cp.OptionError, match="id= and time="):
        cp.trials(cp.weigh(model))
    with pytest.raises(cp.OptionError, match="default weights"):
        cp.clone(cp.weigh(model, estimand="ATT"))


def test_a_treatment_that_never_stops_cannot_be_stopped():
    weights = cp.weigh(cp.fit("a ~ l", cp.simulate(500, absorbing=True), **PANEL, absorbing=True))
    for strategy in (cp.treat_when("l > 0"), [1, 1, 0, 0, 0]):
        with pytest.raises(cp.DesignError, match="never stops"):
            cp.clone(weights, [strategy])
    with pytest.raises(cp.DesignError, match="no trial can start there"):
        cp.trials(weights, "l > 0")


def test_a_missing_condition_decides_nothing():
    weights = weigh(clinic(1500, 6, 1).with_columns(test=pl.when(pl.col("id") > 5).then("l")))
    with pytest.raises(cp.DataError, match="missing"):
        cp.clone(weights, [cp.start_when("test > 0")])
    with pytest.raises(cp.DesignError, match="missing"):
        cp.trials(weights, "test > 0")


@pytest.mark.parametrize("copy", [cp.clone, cp.trials])
def test_informative_loss_needs_a_model(copy):
    with pytest.raises(cp.DesignError, match="no model covers"):
        cp.effect(copy(cp.weigh(cp.fit(TREATMENT, clinic(1500, 6, 1), **PANEL))), "event")


def test_deaths_must_be_declared():
    with pytest.raises(cp.DesignError, match="no model covers"):
        cp.effect(cp.clone(clinic_weights(ends=("event", "died"))), "event")


def test_an_event_cannot_compete_with_itself():
    with pytest.raises(cp.OptionError, match="names the event itself"):
        cp.effect(cp.clone(clinic_weights()), "event", competing="event")
