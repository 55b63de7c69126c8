"""Seeded simulation studies. Run `python validation/studies.py`, or name some of them.

Replicate r of every study uses the seed r. Each study prints a table for docs/validation.md.
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import polars as pl
from scipy.special import expit, logit, softmax

import counterpoise as cp

PANEL = {"id": "id", "time": "t"}
RIGHT, COMMON = "a ~ C(t) * l + lag(a) + age * sex", "a ~ C(t) + l + lag(a) + age * sex"
warnings.simplefilter("ignore", cp.CounterpoiseWarning)


def repeat(replicate, n):
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        return np.array(list(pool.map(replicate, range(n), chunksize=10)), dtype=float)


def table(*columns):
    print("\n| " + " | ".join(columns) + " |\n|---|" + "--:|" * (len(columns) - 1))


def line(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def error_of(result, term, truth):
    return error_in(result.table.filter(term=term), truth)


def error_in(rows, truth):
    """The last row's error, and whether its interval covers."""
    estimate, low, high = rows["estimate", "conf_low", "conf_high"].row(-1)
    return estimate - truth, low <= truth <= high


def performance(errors):
    """Bias and coverage, from rows of (error, covered)."""
    return f"{errors[:, 0].mean():+.4f}", f"{errors[:, 1].mean():.1%}"


def one_coverage(outcome, censoring, seed):
    first = cp.fit(RIGHT, cp.simulate(5000, outcome=outcome, censoring=censoring, seed=seed), **PANEL)
    loss = cp.weigh_censoring(cp.fit("lost ~ l + a", first)) if censoring else None
    formula, family = (
        f"{'event' if outcome == 'event' else 'y'} ~ C(t) + cum(a)",
        "gaussian" if outcome == "continuous" else "binomial",
    )
    errors = []
    for model in (first, cp.fit(COMMON, first)):
        result = cp.msm(formula, cp.weigh(model) * loss if loss else cp.weigh(model), family=family)
        errors.append(error_of(result, "cum(a)", 0.5 if outcome == "continuous" else -0.2))
        if outcome == "event":
            always, never = (
                np.prod(1 - expit(logit(0.08) - 0.2 * doses)) for doses in (np.arange(1, 6), np.zeros(5))
            )
            errors.append(
                error_in(cp.risk_curves(result).at().table.filter(measure="difference"), never - always)
            )
    return errors


def coverage():
    table("Outcome", "Censoring", "Bias", "Coverage", "Bias, common slope", "Coverage, common slope")
    for outcome in ("continuous", "binary", "event"):
        for censoring in (False, True):
            errors = repeat(partial(one_coverage, outcome, censoring), 1000)
            names = ["hazard", "5-visit risk difference"] if outcome == "event" else [outcome]
            for i, name in enumerate(names):
                line(
                    name,
                    "informative" if censoring else "none",
                    *performance(errors[:, i]),
                    *performance(errors[:, len(names) + i]),
                )


def one_size(seed):
    model = cp.fit(
        "a ~ C(t) * (l + lag(a)) + age * sex", cp.simulate(1000, slopes=(0.5, 0.5), seed=seed), **PANEL
    )
    return [
        cp.common_slope_test(model, method=method).table["p_value"] < 0.05
        for method in ("lr", "wald", "score", "robust")
    ]


def size():
    table("Test", "All slopes", "`l`", "`lag(a)`")
    for method, rates in zip(
        ("lr", "wald", "score", "robust"), repeat(one_size, 2000).mean(axis=0), strict=True
    ):
        line(f"`{method}`", *(f"{rate:.2%}" for rate in rates))


VERDICTS = {
    "Common slope for `l`": (COMMON, True, "`C(t):l`"),
    "No `age:sex`": (RIGHT.replace("age *", "age +"), True, "`age:sex`"),
    "Right, stabilised": (RIGHT, True, None),
    "Right, unstabilised": (RIGHT, False, None),
}


def one_verdict(seed):
    visits, found = cp.simulate(2000, seed=seed), []
    for formula, stabilize, term in VERDICTS.values():
        problems = cp.diagnose(cp.weigh(cp.fit(formula, visits, **PANEL), stabilize=stabilize)).table.filter(
            severity="problem"
        )["message"]
        found.append((len(problems) > 0, bool(term and len(problems) and term in problems[0])))
    return found


def verdicts():
    table("Model", "Reports a problem", "Names the right term first")
    for name, (any_problem, named) in zip(VERDICTS, repeat(one_verdict, 200).mean(axis=0), strict=True):
        line(name, f"{any_problem:.1%}", f"{named:.1%}" if VERDICTS[name][2] else "")


def one_search(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(9, 4000))
    x[6:] = x[6:] > 0.3
    products = x[0] * x[1], x[2] * x[6]
    a = random.binomial(1, expit(-0.4 + 0.2 * x.sum(axis=0) + 0.3 * products[0] + 0.5 * products[1]))
    people = pl.DataFrame(
        {f"x{j}": column for j, column in enumerate(x)}
        | {"a": a, "y": a + 0.3 * x.sum(axis=0) + 0.6 * sum(products) + random.normal(size=4000)}
    )
    start = cp.fit("a ~ " + " + ".join(people.columns[:9]), people)
    found, wanted = cp.search(start), {"x0:x1", "x2:x6"}
    errors = [error_of(cp.effect(cp.weigh(model), "y"), "difference", 1) for model in (found.model, start)]
    return wanted <= set(found.added), len(set(found.added) - wanted), *errors[0], *errors[1]


def one_search_over_time(seed):
    others = "".join(f" + x{j}" for j in range(1, 7))
    start = cp.fit(COMMON + others, cp.simulate(4000, noise=6, slopes=(0.6, 0.1), seed=seed), **PANEL)
    found = cp.search(start)
    right = [term for term in found.added if term in ("t:l", "C(t):l")]
    errors = [
        error_of(cp.msm("y ~ C(t) + cum(a)", cp.weigh(model)), "cum(a)", 0.5)
        for model in (found.model, start)
    ]
    return bool(right), len(found.added) - bool(right), *errors[0], *errors[1]


def search():
    table(
        "Missing from the start",
        "Found",
        "Needless terms",
        "Bias",
        "Coverage",
        "Bias before",
        "Coverage before",
    )
    for name, replicate in {"Two products": one_search, "One changing slope": one_search_over_time}.items():
        runs = repeat(replicate, 500)
        line(
            name,
            f"{runs[:, 0].mean():.1%}",
            f"{runs[:, 1].mean():.2f}",
            *performance(runs[:, 2:4]),
            *performance(runs[:, 4:]),
        )


def long_table(columns):
    """A long table from arrays of people by times."""
    person, time = np.indices(columns["y"].shape).reshape(2, -1)
    return pl.DataFrame(
        {"id": person, "t": time} | {name: values.ravel() for name, values in columns.items()}
    )


def one_smooth(seed):
    random, time = np.random.default_rng(seed), np.linspace(0, 1, 24)
    slopes = np.array(
        [0.7 - 1.0 * time, 0.45 * np.sin(2 * np.pi * time), *np.outer([0.3, -0.3, 0.2, 0], np.ones(24))]
    )
    x = random.normal(size=(6, 400, 24))
    score = expit(-2.15 + (x * slopes[:, None]).sum(axis=0))
    a = random.binomial(1, score)
    names = [f"x{j}" for j in range(6)]
    visits = long_table(
        dict(zip(names, x, strict=True))
        | {"a": a, "y": 0.5 * a + 0.5 * (x[0] + x[2]) + random.normal(size=a.shape)}
    )
    free, common = (f"a ~ C(t) {sign} ({' + '.join(names)})" for sign in "*+")
    found = []
    for formula, method in ((free, "smooth"), (free, "ml"), (common, "ml")):
        model = cp.fit(formula, visits, **PANEL, method=method)
        fitted = np.log([cp.odds_ratios(model, name).table["estimate"].to_numpy() for name in names])
        result = cp.msm("y ~ t + a", cp.weigh(model, stabilize="~ 1"))
        found.append([np.sqrt(np.nanmean((fitted - slopes) ** 2)), *error_of(result, "a", 0.5)])
    true_weights = np.cumprod(np.where(a, a.mean() / score, (1 - a.mean()) / (1 - score)), axis=1)
    return [
        *found,
        [0, *error_of(cp.msm("y ~ t + a", cp.from_values(model, true_weights.ravel())), "a", 0.5)],
    ]


def smooth():
    table("Weights", "Slope error (RMSE)", "Bias", "Coverage")
    runs = repeat(one_smooth, 2000)
    for i, name in enumerate(("`smooth`", "Free slopes", "Common slopes", "True weights")):
        line(name, f"{runs[:, i, 0].mean():.3f}", *performance(runs[:, i, 1:]))


def one_family(family, seed):
    random, shape = np.random.default_rng(seed), (5000, 3)
    shock, l, a = random.normal(size=shape), np.zeros(shape), np.zeros(shape)
    for t, slope in enumerate((0.5, 0.2, -0.3)):
        before = a[:, t - 1] * (t > 0)
        l[:, t] = shock[:, t] - 0.3 * before
        if family == "gaussian":
            a[:, t] = 0.5 * slope * l[:, t] + 0.3 * before + random.normal(size=5000)
        else:
            shares = softmax(np.outer([0, 0.5, 1], slope * l[:, t] + 0.3 * before), axis=0)
            a[:, t] = (random.random(5000) > shares.cumsum(axis=0)).sum(axis=0)
    visits = long_table(
        {"l": l, "a": a, "y": np.cumsum(0.5 * a + 0.6 * shock, axis=1) + random.normal(size=shape)}
    )
    weights = cp.weigh(cp.fit("a ~ C(t) * l + lag(a)", visits, **PANEL, family=family))
    plain = cp.from_values(weights.model, np.ones(visits.height))
    return [error_of(cp.msm("y ~ C(t) + cum(a)", own), "cum(a)", 0.5) for own in (weights, plain)]


def families():
    table("Treatment", "Bias", "Coverage", "Bias, unweighted", "Coverage, unweighted")
    for family in ("multinomial", "gaussian"):
        errors = repeat(partial(one_family, family), 1000)
        line(family, *performance(errors[:, 0]), *performance(errors[:, 1]))


if __name__ == "__main__":
    for study in (coverage, size, verdicts, search, smooth, families):
        if study.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            study()
