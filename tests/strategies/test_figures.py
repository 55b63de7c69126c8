"""Figures from other implementations.

Those of clones and model-free trials come from a dense implementation whose standard errors differentiate the
whole analysis in each person's count. The others name their source.
"""

import polars as pl
import pytest
from strategies.cohorts import TREATMENT, clinic, clinic_weights, registry, weigh
from support import PANEL, close

import counterpoise as cp

STRATEGIES = [
    "always",
    "natural",
    cp.treat_when("l > 1.5"),
    cp.start_when("l > 0.5"),
    cp.start_when("l > 0.5", grace=2),
    cp.shift_odds(2),
    "never",
]
# By what can end follow-up: each strategy's estimate and standard error, then always less never.
CLONES = {
    ("event",): [
        (0.09330544, 0.0252112),
        (0.140395824, 0.0093658),
        (0.147072572, 0.0212275),
        (0.094424471, 0.0165184),
        (0.132329868, 0.0153123),
        (0.126608574, 0.0095351),
        (0.176875087, 0.0236809),
        (-0.083569647, 0.034602),
    ],
    ("event", "died"): [
        (0.076790105, 0.0233795),
        (0.120199384, 0.0087324),
        (0.114667955, 0.0133646),
        (0.084469134, 0.0148631),
        (0.12113517, 0.0148521),
        (0.107273381, 0.0086574),
        (0.149326286, 0.0212774),
        (-0.072536182, 0.0316424),
    ],
    (): [
        (-1.043650362, 0.4195756),
        (-0.043913914, 0.0409217),
        (-0.125725795, 0.0940998),
        (-0.287226496, 0.114338),
        (-0.115423584, 0.0810326),
        (-0.199952398, 0.0481544),
        (0.30919761, 0.0919438),
        (-1.352847972, 0.4278029),
    ],
}
# Arm 1, arm 0 and, per protocol, their difference.
TRIALS = {
    (("event",), "per_protocol"): [
        (0.0752978, 0.014546),
        (0.108903664, 0.0118621),
        (-0.033605864, 0.0187478),
    ],
    (("event",), "intention_to_treat"): [
        (0.080566757, 0.0114057),
        (0.10111744, 0.0087228),
    ],
    (("event", "died"), "per_protocol"): [
        (0.060159612, 0.010496),
        (0.097499476, 0.011169),
        (-0.037339864, 0.0153016),
    ],
    (("event", "died"), "intention_to_treat"): [
        (0.070837017, 0.0107892),
        (0.092107013, 0.0085439),
    ],
}


def same_figures(table, expected):
    estimates, errors = zip(*expected, strict=True)
    close(table["estimate"][: len(expected)], estimates, 1e-6, 1e-9)
    close(table["std_error"][: len(expected)], errors, 1e-4)


def competing(ends):
    return "died" if "died" in ends else None


@pytest.mark.parametrize("ends", CLONES, ids=str)
def test_clones(ends):
    cloned = cp.clone(clinic_weights(ends=ends), STRATEGIES)
    found = cp.effect(cloned, "event" if ends else "y", competing=competing(ends)).table
    assert found["term"][:7].to_list() == list(map(str, STRATEGIES))
    same_figures(found, CLONES[ends])


@pytest.mark.parametrize("ends", [("event",), ("event", "died")], ids=str)
def test_curves_of_clones_without_a_model_and_with_a_saturated_one(ends):
    cloned, options = cp.clone(clinic_weights(ends=ends), STRATEGIES), {"competing": competing(ends)}
    same_figures(cp.kaplan_meier(cloned, event="event", **options).at().table, CLONES[ends])
    saturated = cp.msm("event ~ strategy * C(t)", cloned, family="binomial", **options)
    same_figures(cp.risk_curves(saturated).at().table, CLONES[ends])


@pytest.mark.parametrize(("ends", "analysis"), TRIALS, ids=str)
def test_trials(ends, analysis):
    trials = cp.trials(clinic_weights(ends=ends), "eligible == 1", follow=4, analysis=analysis)
    curves = cp.kaplan_meier(trials, event="event", competing=competing(ends))
    same_figures(curves.at().table, TRIALS[ends, analysis])
    same_figures(cp.effect(trials, "event", competing=competing(ends)).table, TRIALS[ends, analysis])


@pytest.mark.parametrize(("analysis", "rows"), [("intention_to_treat", 20350), ("per_protocol", 15677)])
@pytest.mark.parametrize("eligible", ["eligible == 1", None])
def test_trials_have_the_rows_of_trialemulation(eligible, analysis, rows):
    assert cp.trials(clinic_weights(), eligible, analysis=analysis).rows.height == rows


def test_an_adjusted_odds_ratio_is_that_of_trialemulation():
    """Version 0.0.4.8, without its factor G / (G - 1)."""
    weights = cp.weigh(cp.fit(TREATMENT, clinic(1500, 6, 1), **PANEL))
    trials = cp.trials(weights, "eligible == 1", analysis="intention_to_treat", baseline="outcome")
    formula = "event ~ arm + trial + followup + I(followup**2) + x + baseline(l)"
    result = cp.msm(formula, trials, family="binomial", leaving="random")
    same_figures(result.table.filter(term="arm"), [(-0.271817043, 0.134588238)])


def test_the_cumulative_incidence_is_that_of_r_survival():
    weights = cp.weigh(cp.fit("a ~ x + age + sex", registry(2000, 1)))
    curves = cp.kaplan_meier(weights, "months", "status == 1", competing="status == 2", times=[36])
    close(curves.at().table.filter(measure="risk")["estimate"], [0.362108818, 0.56269867])


def test_the_doubly_robust_risk_is_near_that_of_ltmle():
    """Version 1.3-0 fits two regressions for each time, where we fit one."""
    terms = "C(t) * (x + l + lag(a))"
    weights = weigh(clinic(3000, 4, 1), f"a ~ {terms}", f"lost ~ {terms}")
    cloned = cp.clone(weights, ["always", cp.start_when("l > 0.5"), "never"])
    found = cp.effect(cloned, "event", adjust="x + l").table.head(3)
    estimates, errors = pl.Series([0.072188, 0.083867, 0.135977]), pl.Series([0.014742, 0.009539, 0.00868])
    assert ((found["estimate"] - estimates).abs() < errors / 4).all()
    close(found["std_error"], errors, 0.1)
