"""How often `diagnose` reports a problem, under right models and wrong ones.

Run `python validation/verdicts.py [cohorts] [tuning | held_out | wrong]`. Cohort r of every design uses the
seed r. The tables are those of docs/reference/diagnostics.md.
"""

import sys
import warnings

import numpy as np
import polars as pl
from scipy.special import expit, softmax

import counterpoise as cp

PANEL = {"id": "id", "time": "t"}
warnings.simplefilter("ignore", cp.CounterpoiseWarning)


def draw(random, log_odds):
    return 1 * (random.random(np.shape(log_odds)) < expit(log_odds))


def fit_all(x, a, **options):
    """A model of `a` on every row of `x`."""
    table = pl.DataFrame({f"x{j}": column for j, column in enumerate(x)})
    return cp.fit("a ~ " + " + ".join(table.columns), table.with_columns(a=a), **options)


def long_table(kept, **columns):
    """A long table from arrays of people by times."""
    person, time = np.indices(kept.shape)
    columns = {"id": person, "t": time} | columns
    return pl.DataFrame({name: np.broadcast_to(v, kept.shape)[kept] for name, v in columns.items()})


def wandering(random, people, times):
    return random.normal(size=(people, 1)) + 0.3 * random.normal(size=(people, times)).cumsum(axis=1)


def sparse_codes(random):
    x = 1 * (random.random((60, 3000)) < np.exp(random.uniform(np.log(0.005), np.log(0.1), (60, 1))))
    return cp.weigh(fit_all(x, draw(random, random.normal(0, 0.15, 60) @ x - 1.5)))


def rare_initiation(random, change=0.0):
    l, age = wandering(random, 1000, 30), random.normal(size=(1000, 1))
    slope = -0.5 + change * np.linspace(1, -1, 30)
    a = np.maximum.accumulate(draw(random, -4 + slope * l + 0.1 * age), axis=1)
    table = long_table(np.arange(30) < random.integers(3, 31, (1000, 1)), l=l, age=age, a=a)
    return cp.weigh(cp.fit("a ~ t + l + age", table, **PANEL, absorbing=True))


def two_wild_values(random):
    x = random.normal(size=(4, 1000))
    a = draw(random, 0.3 * x.sum(axis=0) - 0.5)
    x[0, :2] = 12, -15  # recorded wrongly, after the treatment was chosen
    return cp.weigh(fit_all(x, a))


def few_people(random):
    x = random.normal(size=(5, 80))
    return cp.weigh(fit_all(x, draw(random, 0.4 * x.sum(axis=0))))


def skewed_covariates(random):
    x = random.lognormal(0, 1, (6, 1500))
    return cp.weigh(fit_all(x, draw(random, np.array([0.2, -0.2, 0.1, 0.1, 0, 0]) @ x - 1)))


def dwindling_cohort(random):
    l, sex = wandering(random, 400, 20), random.integers(0, 2, (400, 1))
    table = long_table(
        np.arange(20) < random.geometric(0.22, (400, 1)),
        l=l,
        sex=sex,
        a=draw(random, 0.4 * l + 0.3 * sex - 1),
    )
    return cp.weigh(cp.fit("a ~ t + l + sex", table, **PANEL))


def heavy_weights(random):
    x = random.normal(size=(3, 600))
    return cp.weigh(fit_all(x, draw(random, x.sum(axis=0) - 0.6)))


def rare_treatment_att(random):
    x = np.vstack([random.normal(size=(4, 3000)), random.random((6, 3000)) < 0.1])
    return cp.weigh(fit_all(x, draw(random, 0.3 * x.sum(axis=0) - 4.2)), estimand="ATT")


def three_arms_and_small_sites(random):
    x, site = random.standard_t(5, 900), random.choice(8, 900, p=softmax(-0.4 * np.arange(8)))
    shares = softmax(np.outer([0, 0.4, -0.4], x + 0.1 * site) + np.array([[0], [0], [-0.7]]), axis=0)
    table = pl.DataFrame(
        {"x": x, "site": site, "a": (random.random(900) > shares.cumsum(axis=0)).sum(axis=0)}
    )
    return cp.weigh(cp.fit("a ~ x + C(site)", table, family="multinomial"))


def dose(random, noise=None):
    x = np.vstack([random.normal(size=(3, 800)), random.random((2, 800)) < 0.05])
    noise = random.normal(size=800) if noise is None else noise
    return cp.weigh(fit_all(x, 0.25 * x.sum(axis=0) + noise, family="gaussian"))


def with_loss(random, treatment="a ~ x + z", loss="lost ~ x + z + a", product=0.0):
    x, z = random.normal(size=(2, 1500))
    a = draw(random, 0.5 * x + 0.5 * z)
    table = pl.DataFrame(
        {"x": x, "z": z, "a": a, "lost": draw(random, -2 + 0.4 * z + 0.8 * a + product * x * a)}
    )
    return cp.weigh(cp.fit(treatment, table)) * cp.weigh_censoring(cp.fit(loss, table))


def rare_loss_over_time(random):
    l, sex = wandering(random, 600, 8), random.integers(0, 2, (600, 1))
    a = draw(random, 0.4 * l + 0.3 * sex - 0.5)
    lost = draw(random, -4 + 0.3 * l + 0.4 * a)
    table = long_table(lost.cumsum(axis=1) - lost == 0, l=l, sex=sex, a=a, lost=lost)
    model = cp.fit("a ~ t + l + sex", table, **PANEL)
    return cp.weigh(model) * cp.weigh_censoring(cp.fit("lost ~ l + a", model))


def initiation_and_dropout(random):
    l, age = wandering(random, 800, 12), random.lognormal(0, 0.5, (800, 1))
    a = np.maximum.accumulate(draw(random, -3 + 0.5 * l + 0.2 * age), axis=1)
    leaves = draw(random, -3 + 0.3 * l - 0.5 * a)
    model = cp.fit(
        "a ~ t + l + age",
        long_table(leaves.cumsum(axis=1) == leaves, l=l, age=age, a=a),
        **PANEL,
        absorbing=True,
    )
    return cp.weigh(model) * cp.weigh_censoring(cp.fit("dropout() ~ l + a", model))


def dose_and_loss(random):
    x, z = random.normal(size=1000), random.integers(0, 2, 1000)
    a = 0.3 * x + 0.3 * z + random.normal(size=1000)
    table = pl.DataFrame({"x": x, "z": z, "a": a, "lost": draw(random, -2 + 0.3 * x + 0.3 * a)})
    treatment, loss = cp.fit("a ~ x + z", table, family="gaussian"), cp.fit("lost ~ x + a", table)
    return cp.weigh(treatment) * cp.weigh_censoring(loss)


def correlated_covariates_matched(random):
    x = random.normal(size=1000) + 0.6 * random.normal(size=(12, 1000))
    return cp.match(fit_all(x, draw(random, 0.04 * x.sum(axis=0) - 1.5)))


def counts_and_sampling_weights(random):
    x, z, s = (
        random.negative_binomial(0.5, 0.2, 1200),
        random.normal(size=1200),
        random.lognormal(0, 0.6, 1200),
    )
    table = pl.DataFrame({"x": x, "z": z, "s": s, "a": draw(random, 0.12 * x + 0.4 * z - 1.2)})
    return cp.weigh(cp.fit("a ~ x + z", table, sampling_weights="s"))


def omitted(random, term):
    x = random.normal(size=(5, 1500))
    return cp.weigh(fit_all(x, draw(random, 0.3 * x.sum(axis=0) - 0.7 + term(x))))


DESIGNS = {
    "tuning": {
        "60 sparse codes, 3,000 people": sparse_codes,
        "Rare initiation over 30 times": rare_initiation,
        "Two wild values, 1,000 people": two_wild_values,
        "80 people, 5 covariates": few_people,
        "Treatment and loss": with_loss,
        "Rare loss over 8 times": rare_loss_over_time,
    },
    "held_out": {
        "Log-normal covariates": skewed_covariates,
        "400 people dwindling over 20 times": dwindling_cohort,
        "Heavy weights, 600 people": heavy_weights,
        "2% treated, ATT": rare_treatment_att,
        "Three arms, small sites": three_arms_and_small_sites,
        "A normal dose, rare indicators": dose,
        "A dose and loss": dose_and_loss,
        "Initiation and dropout over 12 times": initiation_and_dropout,
        "Matching on 12 correlated covariates": correlated_covariates_matched,
        "Skewed counts, sampling weights": counts_and_sampling_weights,
    },
    "wrong": {
        "Loss model without the treatment": lambda random: with_loss(random, loss="lost ~ x + z"),
        "Loss model without `x:a`": lambda random: with_loss(random, product=0.9),
        "Confounder only in the loss model": lambda random: with_loss(random, treatment="a ~ x"),
        "Confounder only in the treatment model": lambda random: with_loss(random, loss="lost ~ x + a"),
        "Gamma dose": lambda random: dose(random, random.gamma(2, 1, 800)),
        "A square left out": lambda random: omitted(random, lambda x: 0.3 * x[0] ** 2),
        "A product left out": lambda random: omitted(random, lambda x: 0.4 * x[0] * x[1]),
        "Rare initiation, changing slope": lambda random: rare_initiation(random, change=0.8),
    },
}


def main(cohorts="200", *groups):
    for group in groups or DESIGNS:
        print(f"\n| Design ({group}) | Reports a problem |\n|---|--:|")
        for name, design in DESIGNS[group].items():
            found = [
                cp.diagnose(design(np.random.default_rng(seed))).has_problem for seed in range(int(cohorts))
            ]
            print(f"| {name} | {np.mean(found):.1%} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
