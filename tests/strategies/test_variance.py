"""The stacked variance on copies and with competing events, against differentiating the whole analysis."""

import numpy as np
import polars as pl
import pytest
from strategies.cohorts import clinic, clinic_weights, registry, weigh
from support import PANEL, close

import counterpoise as cp
from counterpoise.weighting import truncation
from counterpoise.weighting.copied import Numerator

SITES = 8


@pytest.fixture
def constants(monkeypatch):
    """The variance takes the copies' numerators and the bounds of truncation as given, so keep the first."""
    first, log, quantiles = {}, Numerator.log, truncation.exact_quantiles
    monkeypatch.setattr(Numerator, "log", lambda own, *where: log(first.setdefault("numerator", own), *where))
    monkeypatch.setattr(truncation, "exact_quantiles", lambda *of: first.setdefault("bounds", quantiles(*of)))


def with_sites(table):
    return table.with_columns(site=pl.col("id") % SITES, w=1 + pl.col("id") % 3 / 2)


def differentiated(analysis, table, unit):
    """Standard errors from the estimate's numerical derivative in each unit's sampling weight."""

    def run(chosen):
        changed = table.with_columns(w=pl.col("w") * (1 + 1e-5 * (pl.col(unit) == chosen)))
        return analysis(changed)["estimate"].to_numpy()

    here = run(-1)
    return np.linalg.norm([(run(chosen) - here) / 1e-5 for chosen in table[unit].unique()], axis=0)


def long_weights(table):
    return weigh(table, "a ~ x + l + lag(a)", "lost ~ l", sampling_weights="w")


def clones(table, *strategies):
    return cp.clone(long_weights(table), strategies or [cp.start_when("l > 0.5", grace=1), "never"])


def trials(table, **options):
    return cp.trials(long_weights(table), follow=2, **options)


def short_weights(table):
    return cp.weigh(cp.fit("a ~ x + sex", table, sampling_weights="w"))


def three_arms(table):
    model = cp.fit("drug ~ l", table, **PANEL, family="multinomial", sampling_weights="w")
    return cp.clone(cp.weigh(model), ["a", cp.treat_when("l > 0", then="b", otherwise="c"), "c"])


def risks(curves):
    return curves.at().table.filter(pl.col("measure").is_in(["risk", "difference"]))


def modelled(formula, weights, by=None, **options):
    return risks(cp.risk_curves(cp.msm(formula, weights, **{"family": "binomial"} | options), by=by))


MEASURED, EVENTS, DEATHS = (clinic(700, 3, 2, ends) for ends in [(), ("event",), ("event", "died")])
DURATIONS = registry(300, 2)
DRUGS = cp.simulate(400, times=2, seed=2).with_columns(
    drug=pl.Series(np.random.default_rng(0).choice(["a", "b", "c"], 800))
)
ENDS = {"competing": "status == 2"}
CASES = {
    "msm on clones": (MEASURED, lambda t, **o: cp.msm("y ~ t * strategy + x", clones(t), **o).table),
    "contrast of clones": (
        MEASURED,
        lambda t, **o: cp.contrast(cp.msm("y ~ t + strategy * baseline(l)", clones(t), **o)).table,
    ),
    "msm on trials": (
        EVENTS,
        lambda t, **o: (
            cp.msm("event ~ arm + followup + trial + baseline(l)", trials(t), family="binomial", **o).table
        ),
    ),
    "curves of trials": (
        EVENTS,
        lambda t, **o: modelled("event ~ arm + followup + baseline(l)", trials(t), **o),
    ),
    "curves among starters": (
        EVENTS,
        lambda t, **o: modelled("event ~ arm + followup + baseline(l)", trials(t, estimand="ATT"), **o),
    ),
    "trials with grace": (EVENTS, lambda t, **o: cp.effect(trials(t, grace=1), "event", **o).table),
    "shifted odds": (
        MEASURED,
        lambda t, **o: cp.effect(clones(t, cp.shift_odds(3), cp.shift_odds(0.5), "natural"), "y", **o).table,
    ),
    "several arms": (DRUGS, lambda t, **o: cp.effect(three_arms(t), "y", **o).table),
    "competing hazards on clones": (
        DEATHS,
        lambda t, **o: modelled("event ~ t + strategy + x", clones(t), competing="died", **o),
    ),
    "competing hazards on rows": (
        DEATHS,
        lambda t, **o: modelled("event ~ t + cum(a) + x", long_weights(t), competing="died", **o),
    ),
    "competing cox models": (
        DURATIONS,
        lambda t, **o: modelled(
            "I(status == 1) ~ a + x", short_weights(t), family="cox", duration="months", **ENDS, **o
        ),
    ),
    "aalen-johansen": (
        DURATIONS,
        lambda t, **o: risks(
            cp.kaplan_meier(short_weights(t), "months", "status == 1", times=[24], **ENDS, **o)
        ),
    ),
    "subgroups": (DEATHS, lambda t, **o: cp.effect(clones(t), "event", competing="died", by="x", **o).table),
    "modelled subgroups": (
        EVENTS,
        lambda t, **o: modelled("event ~ t + strategy * x + baseline(l)", clones(t), by="x", **o),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_stacked_variance_is_the_derivative_of_the_analysis(name, constants):
    """Sites are the units, which takes a few runs where people would take hundreds."""
    table, analysis = with_sites(CASES[name][0]), CASES[name][1]
    close(analysis(table, cluster="site")["std_error"], differentiated(analysis, table, "site"), 1e-4)


@pytest.mark.parametrize("copy", [cp.clone, cp.trials])
def test_without_clusters_the_units_are_people(copy):
    def analysis(table):
        weights = cp.weigh(cp.fit("a ~ l", table, **PANEL, sampling_weights="w"))
        return cp.effect(copy(weights), "y").table

    table = with_sites(cp.simulate(30, times=2, seed=4))
    close(analysis(table)["std_error"], differentiated(analysis, table, "id"), 1e-4)


@pytest.mark.parametrize("copy", [cp.clone, cp.trials])
def test_truncation(copy, constants):
    """These quantiles fall between two weights. A weight on a bound would have no derivative."""

    def analysis(table, **options):
        return cp.effect(cp.truncate(copy(long_weights(table)), (0.0123, 0.9567)), "y", **options).table

    table = with_sites(MEASURED)
    close(analysis(table, cluster="site")["std_error"], differentiated(analysis, table, "site"), 1e-4)


@pytest.mark.parametrize("copy", [cp.clone, cp.trials])
def test_a_cluster_of_twins_counts_once(copy):
    table = EVENTS.with_columns(home="id")
    twins = pl.concat([table, table.with_columns(id=-pl.col("id"))])
    close(
        cp.effect(copy(weigh(twins)), "event", cluster="home").table["std_error"],
        cp.effect(copy(weigh(table)), "event").table["std_error"],
    )


@pytest.mark.parametrize(
    ("copy", "options"),
    [
        (lambda weights: cp.clone(weights, [cp.shift_odds(2), cp.start_when("l > 0.5", grace=1)]), {}),
        (lambda weights: cp.clone(weights, ["never"]), {"adjust": "l"}),
        (lambda weights: cp.trials(weights, follow=2), {}),
    ],
    ids=["clones", "doubly robust", "trials"],
)
def test_the_bootstrap_is_near_the_stacked_variance(copy, options):
    copies = copy(clinic_weights(600, 2, 2, ()))
    stacked = cp.effect(copies, "y", **options).table
    resampled = cp.effect(copies, "y", variance="bootstrap", replicates=80, **options).table
    close(resampled["estimate"], stacked["estimate"])
    close(resampled["std_error"], stacked["std_error"], 0.25)
