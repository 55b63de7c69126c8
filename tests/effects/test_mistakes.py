"""Set-ups that would bias the estimate are refused, or warned of."""

import numpy as np
import polars as pl
import pytest
from support import PANEL, RIGHT, by_term, close, people, same_tables

import counterpoise as cp


@pytest.fixture(scope="module")
def model(visits):
    by_hand = {
        "cum_a": pl.col("a").cum_sum(),
        "a_lag": pl.col("a").shift(fill_value=0),
        "end": pl.col("y").last(),
        "a_before": pl.col("a").shift().fill_null(pl.col("sex")),
    }
    return cp.fit(
        RIGHT, visits.with_columns(**{name: column.over("id") for name, column in by_hand.items()}), **PANEL
    )


@pytest.mark.parametrize(
    ("formula", "stabilize", "message"),
    [
        ("y ~ C(t) + a", True, "carry-over"),
        ("y ~ C(t) + cum(a)", "~ C(t) + sex", "numerator holds `sex`"),
        ("y ~ C(t) + cum(a)", "~ C(t) + l", "`l`, which changes over time"),
        ("y ~ C(t) + cum(a)", "~ C(t) + a_before", r"baseline\(a_before\)"),
        ("y ~ C(t) + cum(a) + l", True, "`l` changes over time"),
        ("l ~ C(t) + cum(a)", True, "comes after it"),
        ("end ~ C(t) + cum(a)", True, 'rows="last"'),
    ],
)
def test_refusals(model, formula, stabilize, message):
    with pytest.raises(cp.DesignError, match=message):
        cp.msm(formula, cp.weigh(model, stabilize=stabilize))


@pytest.mark.parametrize(
    ("formula", "stabilize", "message"),
    [
        ("y ~ cum(a)", True, "no time term"),
        ("y ~ C(t) + a", "~ a_lag", "carry-over"),
    ],
)
def test_warnings(model, formula, stabilize, message):
    with pytest.warns(cp.CounterpoiseWarning, match=message):
        assert message in " ".join(cp.msm(formula, cp.weigh(model, stabilize=stabilize)).notes)


def test_ready_made_history_fits_but_cannot_be_contrasted(model):
    ready = cp.msm("y ~ C(t) + cum_a", cp.weigh(model, stabilize="~ C(t) + a_lag"))
    close(ready.table[:, 1:], cp.msm("y ~ C(t) + cum(a)", cp.weigh(model)).table[:, 1:])
    for result in (ready, cp.msm("y ~ C(t) + a + cum_a", cp.weigh(model))):
        with pytest.raises(cp.DesignError, match=r"cum\(a\)"):
            cp.contrast(result, "always", "never")


@pytest.mark.parametrize("term", ["cum(a)", "a", "I(a * l)", "cum_a"])
def test_the_response_cannot_predict_itself(model, term):
    with pytest.raises(cp.DesignError, match=r"lag\(cum\(a\)\)"):
        cp.fit(f"a ~ l + {term}", model)


def test_a_filled_lag_must_not_pass_for_a_value(visits):
    late = visits.filter(pl.col("t") >= pl.col("id") % 2)
    for formula, table in (("a ~ t + lag(age)", visits), ("a ~ C(t) + lag(age)", late)):
        with pytest.raises(cp.DesignError, match=r"first\(\)"):
            cp.fit(formula, table, **PANEL)
        assert (
            cp.fit(formula + " + first()", table, **PANEL).rank
            > cp.fit(formula.replace("age", "age, fill=0"), table, **PANEL).rank
        )
    assert cp.fit("a ~ C(t) + lag(age)", visits, **PANEL).rank == 5


def test_a_treatment_that_never_changes_is_one_decision(visits):
    table = visits.with_columns(pl.col("a").first().over("id"))
    with pytest.raises(cp.DesignError, match=r'at_risk="first\(\)"'):
        cp.fit("a ~ l", table, **PANEL)
    weights = cp.weigh(cp.fit("a ~ l", table, **PANEL, at_risk="first()"), estimand="ATT")
    close(weights.values, cp.weigh(cp.fit("a ~ l", table.filter(t=0)), estimand="ATT").values.repeat(4))


@pytest.fixture(scope="module")
def events():
    return cp.simulate(3000, outcome="event", censoring=True, seed=1)


def test_deaths_are_not_dropout(events):
    model = cp.fit(RIGHT, events.drop_nulls(), **PANEL)
    for loss, options, remedy in (("dropout()", {}, r"dropout\(event\)"),):
        weights = cp.weigh(model) * cp.weigh_censoring(cp.fit(f"{loss} ~ l + a", model, **options))
        for family in ("binomial", "cox"):
            with pytest.raises(cp.DesignError, match=remedy):
                cp.msm("event ~ C(t) + cum(a)", weights, family=family)
    loss = cp.fit("dropout(event) ~ l + a", model)
    assert loss.n_rows == events.filter(pl.col("t") < 4, event=0).height


def test_the_timing_of_loss_must_be_stated_when_it_matters(events):
    model = cp.fit(RIGHT, events.fill_null(0), **PANEL)
    loss = cp.fit("lost ~ l + a", model)
    with pytest.raises(cp.DesignError, match='when="after_outcome"'):
        cp.msm("event ~ cum(a)", cp.weigh(model) * cp.weigh_censoring(loss), family="cox")
    with pytest.raises(cp.DesignError, match='at_risk="event == 0"'):
        cp.msm(
            "event ~ cum(a)", cp.weigh(model) * cp.weigh_censoring(loss, when="after_outcome"), family="cox"
        )


def test_a_later_cause_leaves_out_those_already_lost(events):
    table = events.with_columns(
        moved=pl.col("lost") * (pl.col("id") % 2), left=pl.col("lost") * (1 - pl.col("id") % 2)
    )
    first = cp.weigh_censoring(cp.fit("moved ~ C(t)", table, **PANEL), stabilize=False)
    with pytest.raises(cp.DesignError, match='at_risk="moved == 0"'):
        first * cp.weigh_censoring(cp.fit("left ~ C(t)", table, **PANEL))
    both = first * cp.weigh_censoring(
        cp.fit("left ~ C(t)", table, **PANEL, at_risk="moved == 0"), stabilize=False
    )
    close(both.values, cp.weigh_censoring(cp.fit("lost ~ C(t)", table, **PANEL), stabilize=False).values)


def test_dropout_sees_histories_that_were_cut(visits):
    holed = visits.with_columns(l=pl.when((pl.col("id") % 9 > 0) | (pl.col("t") != 2)).then("l"))
    treatment = cp.weigh(cp.fit(RIGHT, holed, **PANEL, missing="drop"))
    loss = cp.fit("dropout() ~ l", holed, **PANEL, missing="drop")
    assert loss._fit.arm_sizes[1] == holed["l"].null_count()
    assert (treatment * cp.weigh_censoring(loss)).ess > 0


def test_rows_after_an_event_are_refused(visits):
    weights = cp.weigh(
        cp.fit(RIGHT, visits.with_columns(event=(pl.col("y") > 2).cum_max().over("id")), **PANEL)
    )
    for analysis in (
        lambda: cp.msm("event ~ cum(a)", weights, family="cox"),
        lambda: cp.msm("event ~ t + cum(a)", weights, family="binomial"),
    ):
        with pytest.raises(cp.DesignError, match="after the person's `event`"):
            analysis()


def test_people_who_never_face_the_decision_belong_to_neither_arm():
    table = people().with_columns(a=pl.col("a") * (pl.col("x") < 0.5))
    weights, alone = (
        cp.weigh(cp.fit("a ~ x + z", table, at_risk="x < 0.5")),
        cp.weigh(cp.fit("a ~ x + z", table.filter(pl.col("x") < 0.5))),
    )
    same_tables(*(cp.contrast(cp.msm("y ~ a * x", own)) for own in (weights, alone)))
    assert "never at risk" in repr(cp.effect(weights, "y"))


def test_treatment_outside_the_rows_at_risk_must_follow_from_history(visits):
    def analyse(table, condition, terms="cum(a)"):
        return cp.msm(
            f"y ~ C(t) + {terms}", cp.weigh(cp.fit("a ~ l + age", table, **PANEL, at_risk=condition))
        )

    with pytest.raises(cp.DesignError, match="depends on `l < 0.8`"):
        analyse(visits.with_columns(a=pl.col("a") * (pl.col("l") < 0.8)), "l < 0.8")
    with pytest.raises(cp.DesignError, match=r"baseline\(a\)"):
        analyse(visits, "first()")
    analyse(visits, "first()", "baseline(a)")
    analyse(visits.with_columns(a=pl.col("a") * (pl.col("t") < 3)), "t < 3")
    carried = visits.with_columns(
        a=pl.when(pl.col("l") < 0.8).then("a").forward_fill().fill_null(0).over("id")
    )
    with pytest.raises(cp.DesignError, match="model all the rows"):
        analyse(carried, "l < 0.8")


def test_an_event_is_not_an_end_of_study_outcome_or_a_mean():
    table = cp.simulate(1000, outcome="event").with_columns(
        pl.col("a").first().over("id"), ever=pl.col("event").max().over("id")
    )
    weights = cp.weigh(cp.fit("a ~ l", table, **PANEL, at_risk="first()"))
    with pytest.raises(cp.DesignError, match="survivors only"):
        cp.msm("event ~ a", weights, rows="last")
    with pytest.raises(cp.DesignError, match='kind="event"'):
        cp.effect(weights, "ever")
    risk = cp.kaplan_meier(weights, event="event").at().table["estimate"][0]
    assert cp.effect(weights, "event").table["estimate"][0] == pytest.approx(risk)
    with pytest.raises(cp.OptionError, match="risk_curves"):
        cp.contrast(cp.msm("event ~ a + t", weights))


@pytest.mark.parametrize(
    ("numerator", "terms"),
    [("C(n)", "a + n"), ("x", "a + a:x"), ("x", "a + I(x > 0)"), ("x * z", "a + x + z")],
)
def test_a_weaker_form_of_the_numerator_is_refused(numerator, terms):
    model = cp.fit("a ~ x * z + C(n)", people().with_columns(n=pl.int_range(pl.len()) % 3))
    weights = cp.weigh(model, stabilize=numerator)
    with pytest.raises(cp.DesignError, match="weaker form"):
        cp.msm(f"y ~ {terms}", weights)
    assert cp.msm("y ~ a + C(n) + bs(x, df=4) * C(z)", weights).table.height == 13
    assert cp.effect(weights, "y", adjust="x + z").table.height == 3


def test_time_since_entry_counts_as_time(visits):
    late = visits.with_columns(t=pl.col("t") + pl.col("id") % 3, visit=pl.col("t"), last=3 + pl.col("id") % 3)
    weights = cp.weigh(
        cp.fit("a ~ C(visit) * l + lag(a)", late, **PANEL, entry="delayed", end="last"),
        stabilize="~ C(visit) + lag(a)",
    )
    close(
        cp.msm("y ~ C(visit) + cum(a)", weights).table["estimate"],
        cp.msm("y ~ C(t) + cum(a)", cp.weigh(cp.fit("a ~ C(t) * l + lag(a)", visits, **PANEL))).table[
            "estimate"
        ],
    )


def test_a_filled_covariate_brings_its_indicator():
    table = people().with_columns(x=pl.when(pl.int_range(pl.len()) % 9 > 0).then("x"))
    result = cp.msm("y ~ a + x", cp.weigh(cp.fit("a ~ x + z", table, missing="indicator"), stabilize="x"))
    assert result.table["term"][-1] == "missing(x)"
    close(cp.contrast(result).table["estimate"][-1], by_term(result)["a"])


@pytest.mark.filterwarnings("ignore::counterpoise.CounterpoiseWarning")
def test_only_a_history_of_treatment_lifts_the_carry_over_error(visits):
    table = visits.with_columns(
        now=pl.col("age") + pl.col("t"), load=pl.col("a").ewm_mean(alpha=0.3).over("id")
    )
    weights = cp.weigh(cp.fit(RIGHT, table, **PANEL))
    with pytest.raises(cp.CounterpoiseError, match="carry-over"):
        cp.msm("y ~ C(t) + now + a", weights)
    assert "load" in by_term(cp.msm("y ~ C(t) + load", weights))


def test_a_change_score_does_not_hide_the_outcome(visits):
    table = visits.with_columns(start=pl.col("l").first().over("id"))
    with pytest.raises(cp.CounterpoiseError, match="same row"):
        cp.msm("I(y - start) ~ C(t) + cum(a)", cp.weigh(cp.fit(RIGHT + " + y", table, **PANEL)))
    assert "cum(a)" in by_term(cp.msm("I(y - l) ~ C(t) + cum(a)", cp.weigh(cp.fit(RIGHT, table, **PANEL))))


def test_one_status_column_can_tell_loss_and_event():
    table = people().with_columns(status=pl.int_range(pl.len()) % 3)
    model = cp.fit("a ~ x", table.with_columns(lost=pl.col("status") == 2))
    losses = [
        cp.weigh_censoring(cp.fit(f"{own} ~ x", model), when="before_outcome")
        for own in ("lost", "I(status == 2)")
    ]
    same_tables(*(cp.msm("I(status == 1) ~ a", cp.weigh(model) * loss) for loss in losses))


def test_doubly_robust_weights_may_come_from_different_rows():
    table = people().with_columns(lost=pl.int_range(pl.len()) % 7 == 0, sure=pl.int_range(pl.len()) % 7 == 1)
    model, loss = cp.fit("a ~ x + z", table), cp.fit("lost ~ x + a", table, at_risk="not sure")
    effects = [
        cp.effect(
            cp.weigh(model, stabilize=own) * cp.weigh_censoring(loss, stabilize=own, when="before_outcome"),
            "y",
            adjust="x",
        )
        for own in (True, False)
    ]
    same_tables(*effects, 1e-7)


@pytest.mark.parametrize("estimand", ["ATT", "ATO"])
def test_the_target_is_set_at_the_decision(estimand):
    table = people().with_row_index("id").with_columns(y=pl.col("y") + 2 * pl.col("a") * pl.col("x"))
    long = pl.concat([table.with_columns(t=0), table.with_columns(t=1)])
    late = cp.weigh(cp.fit("a ~ x + z", long, **PANEL, at_risk="t == 1"), estimand=estimand)
    plain = cp.weigh(cp.fit("a ~ x + z", table), estimand=estimand)
    found, expected = cp.msm("y ~ a * x", late, rows="last"), cp.msm("y ~ a * x", plain)
    close(*(cp.contrast(own, 1, 0).table["estimate", "std_error"] for own in (found, expected)))


def test_a_first_treatment_outside_at_risk_needs_a_model_or_a_term(visits):
    weights = cp.weigh(cp.fit(RIGHT, visits, **PANEL, at_risk="t > 0"))
    with pytest.raises(cp.CounterpoiseError, match=r"first rows outside at_risk.*baseline\(a\)"):
        cp.msm("y ~ C(t) + cum(a)", weights)
    assert by_term(cp.msm("y ~ C(t) + cum(a) + baseline(a)", weights))["cum(a)"] == pytest.approx(
        0.5, abs=0.1
    )


def test_people_who_never_face_the_decision_do_not_set_the_truncation():
    models = cp.fit("a ~ x", people(), at_risk="z == 1"), cp.fit("a ~ x", people().filter(z=1))
    same_tables(*(cp.effect(cp.truncate(cp.weigh(own), (0.05, 0.95)), "y") for own in models))


@pytest.mark.parametrize("link", ["logit", "log"])
def test_an_arm_with_no_events_has_no_finite_ratio(link):
    table = people(700).with_columns(rare=(pl.col("a") == 0) & (pl.int_range(pl.len()) % 30 == 0))
    result = cp.msm("rare ~ a", cp.weigh(cp.fit("a ~ x", table)), family="binomial", link=link)
    assert by_term(result)["a"] is None
    assert by_term(cp.contrast(result, 1, 0))["a = 1"] == 0


def test_a_strategy_cannot_set_what_was_not_weighted_or_recomputed(visits):
    late = cp.weigh(cp.fit(RIGHT, visits, **PANEL, at_risk="t > 0"))
    with pytest.raises(cp.CounterpoiseError, match="sets the first treatment"):
        cp.contrast(cp.msm("y ~ C(t) + cum(a) + baseline(a)", late))
    weights = cp.weigh(cp.fit(RIGHT, visits, **PANEL))
    staggered = cp.fit(RIGHT, visits.filter(pl.col("t") >= pl.col("id") % 2), **PANEL, entry="delayed")
    with pytest.raises(cp.CounterpoiseError, match="time of entry"):
        cp.contrast(cp.msm("y ~ C(t) + cum(a) * baseline(t)", cp.weigh(staggered)))
    with pytest.raises(cp.CounterpoiseError, match="carry-over"):
        cp.msm("y ~ C(t) + a + baseline(a)", weights)


def test_a_column_made_from_the_one_treatment_is_not_a_covariate():
    table = people().with_columns(
        az=pl.col("a") * pl.col("z"), xx=pl.col("x") ** 2, xz=pl.col("x") * pl.col("z")
    )
    arms, dose = cp.weigh(cp.fit("a ~ x + z", table)), cp.weigh(cp.fit("x ~ g + z", table, family="gaussian"))
    for call in (
        lambda: cp.contrast(cp.msm("y ~ a + z + az", arms)),
        lambda: cp.effect(arms, "y", adjust="a + z + az"),
        lambda: cp.contrast(cp.msm("y ~ x + xx", dose), 1, 0),
        lambda: cp.contrast(cp.msm("y ~ x + z + xz", dose), 1, 0),
    ):
        with pytest.raises(cp.CounterpoiseError, match="computed from"):
            call()
    assert cp.contrast(cp.msm("y ~ x * z", dose), 1, 0).table.height == 3


@pytest.mark.parametrize("numerator", ["~ C(t) + C(t):age", "~ C(t) + baseline(age)"])
def test_a_weaker_form_is_seen_through_time_and_baseline(model, numerator):
    with pytest.raises(cp.CounterpoiseError, match="weaker form"):
        cp.msm("y ~ C(t) + cum(a) + I(age > 50)", cp.weigh(model, stabilize=numerator))


def test_an_e_value_describes_the_sampled_population():
    table = people().with_columns(w=1 + 4 * pl.col("z"), y=pl.col("y") * (3 - 2 * pl.col("z")))
    copies = table[np.repeat(np.arange(table.height), table["w"])]
    models = cp.fit("a ~ x", table, sampling_weights="w"), cp.fit("a ~ x", copies)
    close(*(cp.e_value(cp.effect(cp.weigh(own), "y")).table["e_value"] for own in models), 1e-3)


def test_one_decision_at_a_later_visit_is_a_sequence():
    table = people().with_row_index("id")
    long = pl.concat([table.with_columns(t=0, a=pl.col("a") * 0), table.with_columns(t=1)])
    late = cp.msm("y ~ cum(a)", cp.weigh(cp.fit("a ~ x", long, **PANEL, at_risk="t == 1")), rows="last")
    expected = cp.effect(cp.weigh(cp.fit("a ~ x", table)), "y")
    close(*(own.table["estimate", "std_error"] for own in (cp.contrast(late, [0, 1]), expected)))
