"""Bias and coverage of clones, trials and the doubly robust estimate. Run `python validation/strategies.py`.

Name `clones`, `trials` or `doubly_robust` to run only those. The marker `l` raises the chances of treatment,
the event, death and loss, and treatment lowers it. Each truth comes from running the strategy on a large
population in which nobody is lost.
"""

import sys
from functools import partial

import numpy as np
import polars as pl
from scipy.special import expit
from studies import PANEL, line, repeat, table

import counterpoise as cp

REPLICATES, ROBUST_REPLICATES, PEOPLE, POPULATION = 1000, 400, 5000, 2_000_000
VISITS, FOLLOW = 5, 3
ELIGIBLE = f"lag(cum(a)) == 0 and t <= {VISITS - FOLLOW}"  # so that every trial is followed in full
TREATMENT = "a ~ x + l + lag(a)"


def recruit(rng, n):
    x = rng.integers(2, size=n)
    return x, 0.3 * x + rng.normal(size=n)


def live(rng, x, l, visits, ends, policy=None):
    """Each visit's columns. `ends` names what can end follow-up, and `policy` overrules the treatment."""
    n = len(x)
    before, present = np.zeros(n, bool), np.ones(n, bool)

    def happens(name, log_odds):
        flags = present & (rng.random(n) < expit(log_odds)) if name in ends else np.zeros(n, bool)
        present[flags] = False
        return flags

    for t in range(visits):
        seen, log_odds = present.copy(), -1.2 + 0.5 * l + 0.3 * x + 2.4 * before
        threshold = rng.logistic(size=n)
        a = log_odds > threshold if policy is None else policy(t, l, log_odds - threshold)
        yield (
            seen,
            {
                **{"x": x, "l": l, "a": a, "y": l + 0.5 * x - 0.5 * a + rng.normal(size=n)},
                "event": happens("event", -3 + 0.5 * l + 0.3 * x - 0.5 * a),
                "died": happens("died", -3.3 + 0.4 * l + 0.5 * a),
                "lost": happens("lost", -3.2 + 0.5 * l - 0.3 * a),
            },
        )
        before, l = a, 0.6 * l + 0.2 * x - 0.4 * a + 0.7 * rng.normal(size=n)


def observe(rng, n, ends):
    visits = [
        pl.DataFrame({"id": np.arange(n), "t": t, **{name: 1 * own for name, own in row.items()}}).filter(
            seen
        )
        for t, (seen, row) in enumerate(live(rng, *recruit(rng, n), VISITS, (*ends, "lost")))
    ]
    return pl.concat(visits)


def truth(x, l, visits, ends, policy):
    """The risk of the event by the last visit or, where nothing ends follow-up, the mean of `y` then."""
    rows = (row for _, row in live(np.random.default_rng([1, 0]), x, l, visits, ends, policy))
    return sum(row["event"].mean() for row in rows) if ends else [row["y"].mean() for row in rows][-1]


# A policy takes the visit, the marker and an inclination, which is positive in those who would be treated.
def fixed(arm):
    return lambda t, l, inclination: np.full(len(l), arm)


def starting(above, grace=0):
    due_for, started = 0, False

    def policy(t, l, inclination):
        nonlocal due_for, started
        due_for = due_for + ((due_for > 0) | (l > above))
        started = started | (due_for > grace) | ((due_for > 0) & (inclination > 0))
        return started

    return policy


def assigned(arm):
    return lambda t, l, inclination: inclination > 0 if t else np.full(len(l), arm)


def excusable(arm):
    released = False

    def policy(t, l, inclination):
        nonlocal released
        released = released | ((t > 0) & (l > 1) & ((inclination > 0) != arm))
        return np.where(released, inclination > 0, arm)

    return policy


def strategies():
    """Each strategy as the library takes it, and as a fresh policy."""
    return [
        ("always", fixed(True)),
        ("natural", None),
        (cp.treat_when("l > 0.5"), lambda t, l, inclination: l > 0.5),
        (cp.start_when("l > 0.5"), starting(0.5)),
        (cp.start_when("l > 0.5", grace=2), starting(0.5, 2)),
        (cp.shift_odds(2), lambda t, l, inclination: inclination + np.log(2) > 0),
        ("never", fixed(False)),
    ]


def protocols(ends):
    """Each analysis of trials: its options, and fresh policies for its two arms."""
    intention = {"analysis": "intention_to_treat"}
    usual = {
        "Per protocol": ({}, fixed(True), fixed(False)),
        "Intention to treat": (intention, assigned(True), assigned(False)),
    }
    others = {
        "Per protocol, ATT": ({"estimand": "ATT"}, fixed(True), fixed(False)),
        "Per protocol, `grace=1`": ({"grace": 1}, starting(-np.inf, 1), fixed(False)),
        'Per protocol, `excused="l > 1"`': ({"excused": "l > 1"}, excusable(True), excusable(False)),
    }
    return usual if "died" in ends else usual | others


def weigh(rows, treatment=TREATMENT):
    model = cp.fit(treatment, rows, **PANEL)
    loss = cp.fit("lost ~ l + a", model, at_risk="event == 0 and died == 0")
    return cp.weigh(model) * cp.weigh_censoring(loss, when="after_outcome")


def answers(weights, ends, **options):
    competing = "died" if "died" in ends else None
    result = cp.effect(weights, "event" if ends else "y", competing=competing, **options)
    return result.table["estimate", "conf_low", "conf_high"].to_numpy()


def performance(found, true):
    """The truth, the bias with its Monte Carlo error, and the coverage, from replicates of one answer."""
    estimate, low, high = found.T
    bias = f"{estimate.mean() - true:+.4f} ({estimate.std() / np.sqrt(len(estimate)):.4f})"
    return f"{true:.4f}", bias, f"{np.mean((low <= true) & (true <= high)):.1%}"


def one_cohort(ends, parts, seed):
    weights, found = weigh(observe(np.random.default_rng(seed), PEOPLE, ends)), []
    if "clones" in parts:
        found.append(answers(cp.clone(weights, [given for given, _ in strategies()]), ends))
    if "trials" in parts:
        for options, *_ in protocols(ends).values():
            found.append(answers(cp.trials(weights, ELIGIBLE, follow=FOLLOW, **options), ends))
    return np.concatenate(found)


def print_clones(found, ends):
    people = recruit(np.random.default_rng([2, 0]), POPULATION)
    risks = {str(given): truth(*people, VISITS, ends, policy) for given, policy in strategies()}
    table(
        "Strategy",
        "True risk",
        "Bias (error)",
        "Coverage",
        "Difference from never",
        "Bias (error)",
        "Coverage",
    )
    for i, (name, risk) in enumerate(risks.items()):
        compared = (
            ["–"] * 3 if name == "never" else performance(found[:, len(risks) + i], risk - risks["never"])
        )
        line(f"`{name}`", *performance(found[:, i], risk), *compared)


def print_trials(found, ends):
    rows = observe(np.random.default_rng([2, 0]), POPULATION // 2, ends)
    eligible = rows.filter(pl.col("a").cum_sum().over("id") == pl.col("a"), pl.col("t") <= VISITS - FOLLOW)
    table("Analysis", "Answer", "Truth", "Bias (error)", "Coverage")
    found = found[:, -3 * len(protocols(ends)) :]
    for i, (name, (options, *policies)) in enumerate(protocols(ends).items()):
        target = pl.concat([eligible.filter(a=1)] * 3) if "estimand" in options else eligible
        treated, untreated = (
            truth(target["x"].to_numpy(), target["l"].to_numpy(), FOLLOW, ends, policy) for policy in policies
        )
        truths = {"arm = 1": treated, "arm = 0": untreated, "difference": treated - untreated}
        for j, (term, true) in enumerate(truths.items()):
            line(name, term, *performance(found[:, 3 * i + j], true))


# A wrong model leaves out the marker. For `y` the regressions on `x + l` are exactly right.
MODELS = {
    "Both right": (TREATMENT, "x + l"),
    "Treatment model wrong": ("a ~ x + lag(a)", "x + l"),
    "Outcome model wrong": (TREATMENT, "x"),
    "Both wrong": ("a ~ x + lag(a)", "x"),
}


def one_robust(ends, seed):
    rows = observe(np.random.default_rng(seed), PEOPLE, ends)
    cloned = {formula: cp.clone(weigh(rows, formula)) for formula in {own for own, _ in MODELS.values()}}
    return [answers(cloned[formula], ends, adjust=adjust)[-1] for formula, adjust in MODELS.values()]


def print_robust():
    people = recruit(np.random.default_rng([2, 0]), POPULATION)
    print(f"\nDoubly robust, always against never, over {ROBUST_REPLICATES:,} cohorts")
    table("Outcome", "Models", "Truth", "Bias (error)", "Coverage")
    for outcome, ends in {"Mean": (), "Risk": ("event",)}.items():
        found = repeat(partial(one_robust, ends), ROBUST_REPLICATES)
        true = truth(*people, VISITS, ends, fixed(True)) - truth(*people, VISITS, ends, fixed(False))
        for i, name in enumerate(MODELS):
            line(outcome, name, *performance(found[:, i], true))


def main(parts):
    printers = {
        name: own for name, own in {"clones": print_clones, "trials": print_trials}.items() if name in parts
    }
    for ends in [("event",), ("event", "died")] if printers else []:
        found = repeat(partial(one_cohort, ends, parts), REPLICATES)
        for name, printer in printers.items():
            competing = "with" if "died" in ends else "without"
            print(f"\n{name.capitalize()}, {competing} a competing event, over {REPLICATES:,} cohorts")
            printer(found, ends)
    if "doubly_robust" in parts:
        print_robust()


if __name__ == "__main__":
    main(sys.argv[1:] or ["clones", "trials", "doubly_robust"])
