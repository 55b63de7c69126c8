"""Seeded studies whose true effect is known.

`x` confounds treatment and modifies its effect, so the ATE, ATT, ATC and ATO differ. So does the sampling
stratum `s`. The marker `l` shares an unmeasured cause with the outcome, is lowered by past treatment, and
drives later treatment and loss. The truth comes from forcing treatment on many people.
"""

import zlib
from dataclasses import dataclass, fields
from functools import lru_cache

import numpy as np
import polars as pl
from scipy.special import expit

PERIODS = 3
HORIZON = 3.0  # the end of follow-up, for durations
TRIM = (0.2, 0.6)

# The first level of each factor is the plain one.
FACTORS = {
    "layout": ("one_row", "first_row", "later_row", "many", "absorbing"),
    "outcome": ("continuous", "binary", "event", "kept_stated", "kept_unstated", "duration"),
    "who": ("everyone", "at_risk", "subset", "schedule", "visits"),
    "entry": ("together", "unstated", "reset", "delayed"),
    "exit": ("none", "planned", "random", "informative", "before", "after", "dropout"),
    "missing": ("none", "random", "informative", "outcome"),
    "sampling": ("none", "weighted"),
    "design": ("ATE", "ATT", "ATC", "ATO", "entropy", "match", "subclasses", "trim"),
}


@dataclass(frozen=True)
class Study:
    """One level of each factor."""

    layout: str
    outcome: str  # "kept" is an event with rows after it, with kind="event" stated or not
    who: str = "everyone"  # "schedule" has no decision at time 1; "visits" has them when the marker is high
    entry: str = "together"
    exit: str = "none"  # the last three levels are informative, and modelled
    missing: str = "none"  # "random" and "informative" are of a covariate
    sampling: str = "none"
    design: str = "ATE"

    @property
    def complications(self):
        levels = {field.name: getattr(self, field.name) for field in fields(self)[2:]}
        return {name: level for name, level in levels.items() if level != FACTORS[name][0]}

    def __str__(self):
        return " ".join([self.layout, self.outcome, *(f"{k}={v}" for k, v in self.complications.items())])

    @property
    def is_long(self):
        return self.layout != "one_row"

    @property
    def decides_once(self):
        return self.layout not in ("many", "absorbing")

    @property
    def has_event(self):
        return self.outcome not in ("continuous", "binary")

    @property
    def exists(self):
        """Whether the levels make sense together."""
        if self.decides_once and self.who in ("schedule", "visits"):
            return False
        if self.is_long:
            return self.outcome != "duration"
        if self.entry != "together":
            return False
        if self.outcome == "duration":
            return self.exit in ("none", "random", "informative", "before")
        return not self.has_event and self.exit in ("none", "before")


def _spread(random, size):
    """Mean 0 and variance 1, and bounded so that weights are too."""
    return random.uniform(-np.sqrt(3), np.sqrt(3), size)


def _live(study, random, n, *, share_s=0.5, force=None, waits=False):
    """Everyone's whole history, as arrays of people by periods. Those who wait start untreated."""
    periods = PERIODS if study.is_long else 1
    x, frailty = _spread(random, (2, n))
    s = 1 * (random.random(n) < share_s)
    eligible = random.random(n) < (expit(1.2 + x) if study.who in ("at_risk", "subset") else 1)
    score = expit(-0.7 + 0.7 * x + 0.3 * s)
    l, a, y, seen = np.zeros((4, n, periods))
    before = np.zeros(n)
    for t in range(periods):
        l[:, t] = 0.7 * frailty + 0.5 * _spread(random, n) - 0.5 * before
        seen[:, t] = random.random(n) < expit(0.5 + 1.5 * l[:, t])
        decides = {"schedule": t != 1, "visits": seen[:, t] == 1}.get(study.who, True)
        if study.decides_once:
            chance, decides = score, t == 0
        else:
            chance = expit(-0.5 + 0.3 * x + 0.3 * s + 0.5 * l[:, t] + 0.8 * before)
            decides = decides & ~(waits & (t == 0)) & ((before == 0) | (study.layout == "many"))
        chosen = np.where(decides, random.random(n) < chance, before)
        a[:, t] = chosen * eligible if force is None else force
        prognosis = 0.5 * x + 0.5 * frailty + 0.6 * l[:, t] + 0.2 * t
        benefit = a[:, t] * (0.3 + 0.4 * x + 0.9 * s) + 0.2 * before
        if study.outcome == "continuous":
            y[:, t] = prognosis + benefit + 0.5 * random.normal(size=n)
        elif study.outcome == "duration":
            y[:, t] = random.exponential(size=n) / (0.4 * expit(prognosis + benefit - 0.5))
        else:
            y[:, t] = random.random(n) < expit(prognosis + benefit - (2.5 if study.has_event else 0.7))
        before = a[:, t]
    return {"x": x, "s": s, "eligible": eligible, "score": score, "l": l, "a": a, "y": y, "seen": seen}


@lru_cache
def _truths(study):
    """The mean outcome at the end, or the risk by then, if treated and if not, in each target population."""
    outcomes = []
    for arm in (1, 0):
        people = _live(study, np.random.default_rng(0), 400_000, force=arm)
        y = people["y"] <= HORIZON if study.outcome == "duration" else people["y"]
        outcomes.append(y.max(axis=1) if study.has_event else y[:, -1])
    p = people["score"]
    tilts = {"ATE": 1, "ATT": p, "ATC": 1 - p, "ATO": p * (1 - p), "trim": (p > TRIM[0]) & (p < TRIM[1])}
    return {
        target: np.average(outcomes, axis=1, weights=people["eligible"] * tilt)
        for target, tilt in tilts.items()
    }


def truth(study):
    """The true values under treatment and under none, and their difference."""
    target = {"entropy": "ATE", "subclasses": "ATE", "match": "ATT"}.get(study.design, study.design)
    process = Study(
        layout="many" if study.is_long else "one_row",  # forcing treatment makes the long layouts alike
        outcome="event" if study.outcome.startswith("kept") else study.outcome,
        who="subset" if study.who in ("at_risk", "subset") else "everyone",
    )
    treated, untreated = _truths(process)[target]
    return np.array([treated, untreated, treated - untreated])


def _through_first(flags):
    """Each person's periods up to and including their first flagged one."""
    return np.cumsum(flags, axis=1) - flags == 0


@lru_cache(maxsize=4)
def observe(study, n):
    """The table that the analyst gets. The seed comes from the study's name."""
    random = np.random.default_rng(zlib.crc32(str(study).encode()))
    late = (random.random(n) < 0.3) & (study.entry != "together")
    weighted = study.sampling == "weighted"
    waits = late & (study.entry == "delayed")
    people = _live(study, random, n, share_s=0.75 if weighted else 0.5, waits=waits)
    l, a, y = people["l"], people["a"], people["y"]
    period = np.arange(a.shape[1]) + np.zeros((n, 1), int)
    present = np.ones(a.shape, bool)
    columns = {name: people[name][:, None] for name in ("x", "s", "eligible")}
    columns |= {"id": np.arange(n)[:, None], "w": 3 - 2 * columns["s"], "l": l, "seen": people["seen"]}

    # Exits. The informative ones take treated people with a high marker, whose outcomes are high.
    informative = expit(-2.2 + 0.3 * a + 1.2 * l * a)
    chance = {"none": 0, "planned": 0, "random": 0.12}.get(study.exit, informative)
    lost = random.random(a.shape) < chance
    end = np.full((n, 1), PERIODS - 1)
    if study.exit == "planned":
        end -= random.binomial(PERIODS - 1, 0.1 + 0.2 * a[:, :1])
    if study.outcome == "duration":
        if study.exit == "informative":  # by a confounder, since no model of this study reads the marker
            chance = 0.05 + a * (columns["x"] > 0)
        leaves = random.exponential(size=a.shape) / (chance + 1e-12)
        columns["years"] = np.minimum(np.minimum(y, leaves), HORIZON)
        lost, y = leaves == columns["years"], 1.0 * (y == columns["years"])
    elif study.has_event:
        y = y * _through_first(y)
        if study.outcome == "event":
            present &= _through_first(y)
        if study.exit != "before":
            lost &= y == 0
    present &= _through_first(lost) & (period <= end)

    # Missing values
    if study.missing in ("random", "informative"):
        chance = 0.08 if study.missing == "random" else 0.02 + 0.5 * a * (y > 0.5)
        blank = random.random(a.shape) < chance
        name, blank = ("x", blank[:, :1]) if study.decides_once else ("l", blank)
        columns[name] = np.where(blank, np.nan, columns[name])
    if study.missing == "outcome":
        blank = random.random(a.shape) < informative
        y = np.where(blank, np.nan, y)
        if study.outcome == "duration":
            columns["years"] = np.where(blank, np.nan, columns["years"])
    if study.exit == "before":
        y = np.where(lost, np.nan, y)

    columns |= {"a": a, "y": y, "lost": lost, "period": period, "end": end, "late": late[:, None]}
    table = pl.DataFrame(
        {name: np.broadcast_to(1 * values, a.shape)[present] for name, values in columns.items()},
        nan_to_null=True,
    ).cast({"a": pl.Int64})
    return _set_clock(study, table)


def _set_clock(study, table):
    """Add the recorded time `t`. The true time since time zero stays in `period`."""
    shift = pl.lit(0)
    if study.layout == "later_row":
        zero = {name: pl.lit(0, table.schema[name]) for name in ("a", "y", "lost")}
        run_in = table.filter(period=0).with_columns(period=pl.col("period") - 1, **zero)
        table, shift = pl.concat([run_in, table]).sort("id", "period"), shift + 1
    if study.entry in ("unstated", "reset"):
        shift += 2 * pl.col("late")
    table = table.with_columns(t=pl.col("period") + shift, end=pl.col("end") + shift)
    if study.entry == "delayed":
        table = table.filter(pl.col("t") >= pl.col("late"))
    return table.drop("late")
