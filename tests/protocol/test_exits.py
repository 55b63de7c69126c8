"""Exits, and the kind of outcome."""

import numpy as np
import polars as pl
import pytest
from protocol_cases import last, null_study, stack, through_first
from scipy.special import expit
from support import PANEL, RIGHT, close, people, same_tables

import counterpoise as cp

CAUSES = {
    "a covariate": lambda s: s["l"],
    "the treatment": lambda s: s["a"],
    "the outcome": lambda s: s["y"],
    "only a product": lambda s: s["l"] * (2 * s["a"] - 1),
    "both extremes": lambda s: np.abs(s["l"]),
}


def analyse(table, fit=None, **options):
    return cp.msm(
        "y ~ C(t) + cum(a)", cp.weigh(cp.fit("a ~ C(t) + l", table, **PANEL, **fit or {})), **options
    )


@pytest.mark.parametrize("how", ["stop", "gap", "missing"])
@pytest.mark.parametrize("cause", CAUSES)
def test_an_informative_exit_is_a_question(cause, how):
    random, study = null_study()
    leaves = random.random(study["l"].shape) < expit(-2.5 + CAUSES[cause](study))
    following = np.roll(leaves, 1, axis=1) & (np.arange(5) > 0)
    table, options = {
        "stop": (stack(through_first(leaves), **study), {}),
        "gap": (stack(~following, **study), {"gaps": "censor"}),
        "missing": (stack(**study | {"l": np.where(following, np.nan, study["l"])}), {"missing": "drop"}),
    }[how]
    with pytest.raises(cp.DesignError, match='dropout.*leaving="random"'):
        analyse(table, options)
    assert "as was stated" in " ".join(analyse(table, options, leaving="random").notes)


def test_random_exits_run_and_are_named():
    for seed in range(20):
        random, study = null_study(400, seed=seed)
        table = stack(through_first(random.random(study["l"].shape) < 0.1), **study)
        assert "at random" in " ".join(analyse(table).notes)


def test_a_planned_end_is_no_loss():
    _, study = null_study()
    end = np.where(study["l"][:, 0] > 0.5, 2.5, 4)
    table = stack(np.arange(5) <= end[:, None], **study, end=end)
    with pytest.raises(cp.DesignError, match="end="):
        analyse(table)
    assert abs(last(analyse(table, {"end": "end"}))) < 0.05
    model = cp.fit("a ~ l", table.filter((pl.col("t") < 2) | (pl.col("id") % 7 > 0)), **PANEL, end="end")
    assert cp.fit("dropout() ~ l", model).n_rows == model.n_rows - (np.arange(6000) % 7 > 0).sum()


def test_complete_cases_chosen_by_the_outcome_are_a_question():
    table = people().with_columns(x=pl.when((pl.col("y") < 1) | (pl.int_range(pl.len()) % 2 == 0)).then("x"))
    with pytest.raises(cp.DesignError, match="dropped for a missing value.*`y`"):
        cp.effect(cp.weigh(cp.fit("a ~ x + z", table, missing="drop")), "y")


def test_a_missing_outcome_is_a_loss():
    table = people().with_columns(lost=(pl.int_range(pl.len()) % 4 == 0) & (pl.col("x") > 0))
    model = cp.fit("a ~ x + z", table.with_columns(y=pl.when(~pl.col("lost")).then("y")))
    losses = [cp.weigh_censoring(cp.fit(f"{name} ~ a + z", model)) for name in ("lost", "missing(y)")]
    same_tables(*(cp.effect(cp.weigh(model) * own, "y") for own in losses))


@pytest.mark.parametrize("zero_when_lost", [True, False])
def test_censoring_weights_made_elsewhere(zero_when_lost):
    model = cp.fit(RIGHT, cp.simulate(1000, censoring=True), **PANEL)
    loss = cp.fit("lost ~ l + a", model)
    own = cp.weigh_censoring(loss)
    given = cp.from_values(loss, own.values if zero_when_lost else np.where(own.values > 0, own.values, 1))
    same_tables(*(cp.msm("y ~ C(t) + cum(a)", cp.weigh(model) * w, variance="robust") for w in (own, given)))


@pytest.mark.parametrize("condition", ["sex == 1", "l > 0"])
def test_a_numerator_never_depends_on_who_can_be_lost(condition):
    random, study = null_study(20_000)
    can = study["sex"][:, None] == 1 if "sex" in condition else study["l"] > 0
    lost = can & (random.random(study["l"].shape) < 0.25)
    table = stack(
        through_first(lost),
        **study | {"y": np.where(lost, np.nan, study["y"] + study["sex"][:, None])},
        lost=lost,
    )
    model = cp.fit("a ~ C(t) + l", table, **PANEL)
    weights = cp.weigh(model) * cp.weigh_censoring(cp.fit("lost ~ 1", model, at_risk=condition))
    close(cp.contrast(cp.msm("y ~ C(t) + cum(a)", weights)).table["estimate"], [0.5, 0.5, 0], 0, 0.12)


def test_one_censoring_weight_cannot_cover_a_duration():
    table = people().with_columns(lost=pl.int_range(pl.len()) % 5 == 0, d=1 + pl.col("z"), e=pl.col("y") > 0)

    def curves(rows):
        model = cp.fit("a ~ x", rows.with_columns(e=pl.when(~pl.col("lost")).then("e")))
        return cp.kaplan_meier(cp.weigh(model) * cp.weigh_censoring(cp.fit("lost ~ x", model)), "d", "e")

    with pytest.raises(cp.DesignError, match="after some follow-up"):
        curves(table)
    assert curves(table.with_columns(d=pl.when(~pl.col("lost")).then("d"))).table.height == 4


@pytest.mark.parametrize("share", [0.1, 1])
@pytest.mark.parametrize("afterwards", ["zero", "one", "mixed"])
def test_rows_after_an_event_are_a_question_and_then_are_as_if_absent(afterwards, share):
    random, study = null_study(3000)
    event = random.random(study["l"].shape) < 0.2 * expit(study["l"])
    alive = through_first(event)
    filler = {"zero": 0, "one": 1, "mixed": study["sex"][:, None]}[afterwards]
    kept = alive | (random.random((3000, 1)) < share)
    table = stack(kept, l=study["l"], a=study["a"] & alive, event=np.where(alive, event, filler), alive=alive)

    def hazard(rows, **options):
        weights = cp.truncate(cp.weigh(cp.fit("a ~ C(t) + bs(l, df=4)", rows, **PANEL)))
        return cp.msm("event ~ C(t) + cum(a)", weights, family="binomial", **options)

    with pytest.raises(cp.DesignError, match='kind="event".*kind="repeated"'):
        hazard(table)
    stated, clean = hazard(table, kind="event"), hazard(table.filter(alive=1))
    same_tables(cp.risk_curves(stated), cp.risk_curves(clean), 1e-7)
    same_tables(cp.sensitivity(stated, [0.05]), cp.sensitivity(clean, [0.05]), 1e-7)
    assert cp.flow(stated).table.row(0)[:2] == ("after the event", (table["alive"] == 0).sum())


def test_an_outcome_that_comes_and_goes_is_repeated():
    weights = cp.weigh(cp.fit(RIGHT, cp.simulate(500, outcome="binary"), **PANEL))
    result = cp.msm("y ~ C(t) + cum(a)", weights, family="binomial")
    assert cp.contrast(result).table.height == 3
    with pytest.raises(cp.OptionError, match="hazard"):
        cp.risk_curves(result)
