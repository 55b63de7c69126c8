"""However the treatment is coded, every call names it by its own values."""

import polars as pl
import pytest
from support import PANEL, RIGHT, close, people, same_tables

import counterpoise as cp


@pytest.mark.parametrize(("untreated", "treated"), [(1, 2), (2, 1), (1, 0)])
def test_a_treatments_own_labels_come_first(visits, untreated, treated):
    started = visits.with_columns(pl.col("a").cum_max().over("id"))
    relabelled = started.with_columns(pl.col("a").replace_strict([0, 1], [untreated, treated]))
    results = [
        cp.contrast(
            cp.msm(
                f"y ~ C(t) + cum(a == {one})",
                cp.weigh(cp.fit("a ~ l", table, **PANEL, treated=one, absorbing=True)),
            ),
            one,
            zero,
        )
        for table, zero, one in ((relabelled, untreated, treated), (started, 0, 1))
    ]
    close(*(result.table["estimate"] for result in results))


def test_a_later_model_inherits_the_coding_and_the_cuts(visits):
    table = visits.with_columns(
        pl.col("a").replace_strict([0, 1], ["placebo", "drug"]),
        l=pl.when((pl.col("id") % 9 > 0) | (pl.col("t") != 2)).then("l"),
    )
    model = cp.fit(RIGHT, table, **PANEL, treated="drug", missing="drop")
    loss = cp.fit("dropout() ~ cum(a)", model)
    assert loss._fit.arm_sizes[1] == table["l"].null_count()
    assert "missing" not in cp.diagnose(cp.weigh(model) * cp.weigh_censoring(loss)).table["check"]


def test_a_recoded_treatment_says_which_value_counts():
    result = cp.msm("y ~ a", cp.weigh(cp.fit("a ~ x + z", people(), treated=0)))
    assert any("counts as 1 where it is 0" in note for note in result.notes)


@pytest.mark.parametrize("labels", [{0: 1, 1: 2}, {0: "none", 1: "drug"}])
def test_a_ready_made_lag_of_a_recoded_treatment_is_history(visits, labels):
    table = visits.with_columns(before=pl.col("a").shift(fill_value=0).over("id"))
    recoded = table.with_columns(pl.col("a", "before").replace_strict(labels))
    models = cp.fit(RIGHT, table, **PANEL), cp.fit(RIGHT, recoded, **PANEL, treated=labels[1])
    same_tables(*(cp.msm("y ~ C(t) + cum(a)", cp.weigh(own, stabilize="~ C(t) + before")) for own in models))


def test_a_treatment_of_1_and_2_is_always_named_by_its_own_values(visits):
    formula = "a ~ C(t) + l * lag(a)"
    plain = cp.fit(formula, visits, **PANEL)
    model = cp.fit(formula, visits.with_columns(pl.col("a") + 1), **PANEL, treated=2)
    ratios = cp.odds_ratios(model, "l", at={"lag(a)": [1, 2]}).table
    assert ratios.equals(cp.odds_ratios(model, "l").table)
    close(ratios["estimate"], cp.odds_ratios(plain, "l").table["estimate"])
    assert ratios["lag(a)"][:2].to_list() == [1, 2]
    result = cp.msm("y ~ C(t) + C(a, reference=1) + lag(a)", cp.weigh(model))
    close(result.table["estimate"], cp.msm("y ~ C(t) + a + lag(a)", cp.weigh(plain)).table["estimate"])
    with pytest.raises(cp.CounterpoiseError, match="0 is not a strategy"):
        cp.contrast(result, [0, 0, 1, 1])
    once = cp.weigh(cp.fit("a ~ x", people().with_columns(pl.col("a") + 1), treated=2))
    (shown,) = cp.report(cp.msm("y ~ a", once))._contents.results["contrast"]
    close(shown.table["estimate"], cp.effect(once, "y").table["estimate"])


def test_yes_is_not_the_1_of_1_and_2():
    table = people().with_columns(pl.col("a", "z") + 1)
    with pytest.raises(cp.CounterpoiseError, match="not a value"):
        cp.fit("a ~ x", table, treated="Yes")
    with pytest.raises(cp.CounterpoiseError, match="Compare it with the code"):
        cp.effect(cp.weigh(cp.fit("a ~ x", table, treated=2)), "z == 'Yes'")


def test_numbered_arms_do_not_pass_for_a_dose():
    weights = cp.weigh(
        cp.fit("arm ~ x", people().with_columns(arm=pl.col("g").rank("dense")), family="multinomial")
    )
    with pytest.warns(cp.CounterpoiseWarning, match=r"C\(arm\)"):
        cp.msm("y ~ arm", weights)
