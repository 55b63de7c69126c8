"""Clones and trials against writing out their rows one at a time, on random studies."""

from functools import cache
from itertools import product

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from support import PANEL, close

import counterpoise as cp

TIMES = 5
STUDIES = list(enumerate(product(["before_outcome", "after_outcome"], [False, True])))


def logistic(rows, response, *predictors):
    """Fitted probabilities, by Newton's method."""
    x = np.array([[1, *(row[name] for name in predictors)] for row in rows])
    y, beta = np.array([row[response] for row in rows]), np.zeros(x.shape[1])
    for _ in range(20):
        p = expit(x @ beta)
        beta += np.linalg.solve(x.T * (p * (1 - p)) @ x, x.T @ (y - p))
    return expit(x @ beta)


def history(random, person, slope, when, absorbing):
    """One person's rows. `fit` comes and goes, and so does eligibility."""
    l, before = random.normal(), 0
    for t in range(TIMES):
        a = int((absorbing and before) or random.random() < expit(-1 + slope * l + 2 * before))
        lost = int(random.random() < expit(-2.5 + 0.5 * l))
        event, died = map(int, random.multinomial(1, [0.2 * expit(l - a), 0.05, 0])[:2])
        if when == "after_outcome":
            lost *= 1 - event - died
        elif lost:
            event = died = None
        row = {"id": person, "t": t, "l": l, "before": before, "fit": int(random.random() < 0.7), "a": a}
        yield row | {"event": event, "died": died, "lost": lost}
        if event or died or lost:
            return
        l, before = 0.6 * l - 0.4 * a + random.normal(), a


@cache
def study(seed, when, absorbing):
    """Each person's rows, with their chances of treatment (`p`) and of staying; and the library's weights."""
    random = np.random.default_rng(seed)
    slope = random.uniform(-0.7, 0.7)
    people = [list(history(random, person, slope, when, absorbing)) for person in range(400)]
    rows = [row for person in people for row in person]
    model = cp.fit(
        "a ~ l" if absorbing else "a ~ l + lag(a)", pl.DataFrame(rows), **PANEL, absorbing=absorbing
    )
    at_risk = "event == 0 and died == 0" if when == "after_outcome" else None
    weights = cp.weigh(model) * cp.weigh_censoring(cp.fit("lost ~ l + a", model, at_risk=at_risk), when=when)

    for row in rows:
        row |= {"p": 1.0, "stays": 1.0}
    deciding = [row for row in rows if not (absorbing and row["before"])]
    for row, p in zip(deciding, logistic(deciding, "a", "l", *["before"] * (not absorbing)), strict=True):
        row["p"] = p
    # A loss after the last outcome hides nothing, so it is not modelled.
    losable = [
        row for row in rows if not (at_risk and (row["event"] or row["died"] or row["t"] == TIMES - 1))
    ]
    for row, p in zip(losable, logistic(losable, "lost", "l", "a"), strict=True):
        row["stays"] = 1 - p
    return people, weights


def forced(row, arm):
    """The factor of a row on which an arm is prescribed."""
    return (row["a"] == arm) / (row["p"] if row["a"] else 1 - row["p"])


def follow_copy(rows, factors, when, **keys):
    """A copy's rows while its weight is positive."""
    weight = 1
    for clock, (row, factor) in enumerate(zip(rows, factors, strict=True)):
        weight *= factor
        if when == "before_outcome":
            weight *= (1 - row["lost"]) / row["stays"]
        if not weight:
            return
        yield row | keys | {"clock": clock, "weight": weight}
        if when == "after_outcome":
            weight /= row["stays"]


def started(rows, due, grace):
    """The factors for starting on row `due`, or at most `grace` rows later."""
    for i, row in enumerate(rows):
        waits = due <= i < due + grace and not any(earlier["a"] for earlier in rows[:i])
        yield 1 if waits else forced(row, i >= due)


def trial_factors(
    rows, arm, analysis="per_protocol", estimand="ATE", baseline="weights", grace=0, excused=None
):
    if grace:
        return started(rows, 0 if arm else TIMES, grace)
    first, is_free = rows[0], analysis == "intention_to_treat"
    factors = [forced(first, arm) * (first["p"] if estimand == "ATT" else 1)]
    if baseline == "outcome":
        factors = [first["a"] == arm]
    for row in rows[1:]:
        has_excuse = bool(excused) and row["l"] > 0.5
        factors.append(1 if is_free or has_excuse else forced(row, arm))
        is_free = is_free or (has_excuse and row["a"] != arm)
    return factors


def expand_trials(people, when, follow=TIMES, **options):
    for person, arm in product(people, (0, 1)):
        for start, first in enumerate(person):
            if first["fit"] and not first["before"]:
                rows = person[start : start + follow]
                yield from follow_copy(rows, trial_factors(rows, arm, **options), when, arm=arm, trial=start)


def first_high(rows):
    return next((i for i, row in enumerate(rows) if row["l"] > 0.3), TIMES)


# Each strategy as the library takes it, and as the factors of a person's rows.
STRATEGIES = {
    "always": ("always", lambda rows: [forced(row, 1) for row in rows]),
    "natural": ("natural", lambda rows: [1] * len(rows)),
    "sequence": ([0, 0, 1, 1, 1], lambda rows: started(rows, 2, 0)),
    "while high": (cp.treat_when("l > 0.3"), lambda rows: [forced(row, row["l"] > 0.3) for row in rows]),
    "once high": (cp.start_when("l > 0.3"), lambda rows: started(rows, first_high(rows), 0)),
    "soon after": (cp.start_when("l > 0.3", grace=2), lambda rows: started(rows, first_high(rows), 2)),
    "soon": (cp.start_when("first()", grace=1), lambda rows: started(rows, 0, 1)),
    "less": (cp.shift_odds(0.4), lambda rows: [0.4 ** row["a"] / (1 - 0.6 * row["p"]) for row in rows]),
    "never": ("never", lambda rows: [forced(row, 0) for row in rows]),
}


def same_rows(copies, expanded, group, *keys):
    """The same rows and, once they have a mean of 1 for each group and time, the same weights."""
    keys = [group, *keys, "id", "t"]
    found, expanded = copies.rows.cast({group: expanded.schema[group]}).sort(keys), expanded.sort(keys)
    assert found.select(keys).rows() == expanded.select(keys).rows()
    close(
        found["weight"], expanded.select(pl.col("weight") / pl.mean("weight").over(group, "clock"))["weight"]
    )


def incidence(rows):
    """The cumulative incidence of the event, at the last time."""
    risk, free = 0, 1
    for _, own in rows.sort("clock").group_by("clock", maintain_order=True):
        event, died = (np.average(own[name], weights=own["weight"]) for name in ("event", "died"))
        risk, free = risk + free * event, free * (1 - event - died)
    return risk


@pytest.mark.parametrize(("seed", "design"), STUDIES, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"analysis": "intention_to_treat"},
        {"follow": 2},
        {"estimand": "ATT", "follow": 3},
        {"estimand": "ATT", "analysis": "intention_to_treat"},
        {"baseline": "outcome"},
        {"grace": 2},
        {"excused": "l > 0.5"},
    ],
    ids=str,
)
def test_trials(seed, design, options):
    people, weights = study(seed, *design)
    trials = cp.trials(weights, "fit == 1 and lag(a) == 0", **options)
    expanded = pl.DataFrame(expand_trials(people, design[0], **options))
    same_rows(trials, expanded, "arm", "trial")
    if "baseline" not in options:
        found = cp.effect(trials, "event", competing="died").table["estimate"][:2]
        close(found, [incidence(expanded.filter(arm=arm)) for arm in (1, 0)])


@pytest.mark.parametrize(("seed", "design"), STUDIES, ids=str)
def test_clones(seed, design):
    (people, weights), (when, absorbing) = study(seed, *design), design
    names = [name for name in STRATEGIES if not (absorbing and name == "while high")]
    cloned = cp.clone(weights, {name: STRATEGIES[name][0] for name in names})
    expanded = pl.DataFrame(
        row
        for name, rows in product(names, people)
        for row in follow_copy(rows, STRATEGIES[name][1](rows), when, strategy=name)
    )
    same_rows(cloned, expanded, "strategy")
    found = cp.effect(cloned, "event", competing="died").table["estimate"][: len(names)]
    close(found, [incidence(expanded.filter(strategy=name)) for name in names])


def test_an_msm_on_trials_is_a_clustered_regression_on_their_rows():
    people, weights = study(1, "after_outcome", False)
    rows = pl.DataFrame(expand_trials(people, "after_outcome")).with_columns(
        weight=pl.col("weight") / pl.mean("weight").over("arm", "clock"),
        start=pl.first("l").over("id", "trial"),
    )
    x = np.column_stack([np.ones(rows.height), rows["arm", "trial", "clock", "start"]])
    y, w, beta = rows["event"].to_numpy(), rows["weight"].to_numpy(), np.zeros(5)
    for _ in range(20):
        p = expit(x @ beta)
        bread = np.linalg.inv(x.T * (w * p * (1 - p)) @ x)
        beta += bread @ x.T @ (w * (y - p))
    scores = np.zeros((len(people), 5))
    np.add.at(scores, rows["id"].to_numpy(), x * (w * (y - p))[:, None])

    trials, formula = (
        cp.trials(weights, "fit == 1 and lag(a) == 0"),
        "event ~ arm + trial + followup + baseline(l)",
    )
    found = cp.msm(formula, trials, family="binomial", competing="died", variance="robust").table
    close(found["estimate"], beta)
    close(found["std_error"], np.linalg.norm(scores @ bread, axis=0))
