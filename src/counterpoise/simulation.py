"""A simulated cohort whose true effect is known."""

from __future__ import annotations

import numpy as np
import polars as pl
from scipy.special import expit

from counterpoise.entry import check_number, public
from counterpoise.errors import OptionError, check_choice

_PULL = 0.35  # how far the previous treatment moves the confounder
_BASE_RISK = {"binary": 0.3, "event": 0.08}


@public
def simulate(
    n: int,
    *,
    times: int = 5,
    effect: float | None = None,
    outcome: str = "continuous",
    censoring: bool = False,
    competing: bool = False,
    absorbing: bool = False,
    slopes: tuple[float, float] = (0.8, -0.4),
    noise: int = 0,
    seed: int = 0,
) -> pl.DataFrame:
    """Simulate visits at which a confounder drives treatment, and treatment drives the confounder.

    The right treatment model is ``a ~ C(t) * l + lag(a) + age * sex``, and the right model of loss is
    ``lost ~ l + a``. The true marginal structural model, whatever the treatment sequence, is:

    - ``"continuous"``: the mean of `y` is ``0.1 * t + effect * cum(a)``;
    - ``"binary"``: the log odds of `y` are ``logit(0.3) + effect * cum(a)``;
    - ``"event"``: the log odds of the hazard of `event` are ``logit(0.08) + effect * cum(a)``.

    Parameters
    ----------
    n : int
        The number of people.
    times : int
        The number of visits.
    effect : float, optional
        By default 0.5 for a continuous outcome, and -0.2 otherwise.
    outcome : {"continuous", "binary", "event"}
        An event ends a person's rows.
    censoring : bool
        Whether people are lost, before the outcome of the row on which `lost` is 1.
    competing : bool
        With an event: whether death competes with it. Among those without the event, the log odds of `died`
        are ``-3 + 0.4 * a``.
    absorbing : bool
        Whether treatment never stops. The right model is then ``a ~ C(t) * l + age * sex``, with
        ``absorbing=True``.
    slopes : pair of float
        The log odds ratio of treatment for `l` at the first and the last time. It moves evenly between.
    noise : int
        How many further covariates to add (`x1`, `x2`, ...), which affect nothing.
    seed : int

    Returns
    -------
    polars.DataFrame
        With `id`, `t`, `age`, `sex`, `l`, `a` and the outcome, sorted by person and time.

    Examples
    --------
    >>> import counterpoise as cp
    >>> cp.simulate(100, times=3).shape
    (300, 7)
    """
    for name, value, least in (("n", n, 1), ("times", times, 1), ("noise", noise, 0), ("seed", seed, 0)):
        check_number(name, value, least, 2**62, whole=True)
    check_choice("outcome", outcome, ("continuous", *_BASE_RISK))
    if np.shape(slopes) != (2,):
        raise OptionError("slopes= takes two numbers, such as (0.8, -0.4).")
    effect = (0.5 if outcome == "continuous" else -0.2) if effect is None else effect
    check_number("effect", effect, -1e6, 1e6)
    if competing and outcome != "event":
        raise OptionError('competing=True needs an event to compete with. Pass outcome="event".')
    random = np.random.default_rng(seed)
    age, sex = np.round(random.normal(50, 10, n)), random.integers(2, size=n)
    decades = (age - 50) / 10
    a, total, present = np.zeros(n), np.zeros(n), np.ones(n, dtype=bool)
    frailty = 0.3 * decades * (2 * sex - 1)  # has mean 0, and no treatment changes it
    visits = []
    for t, slope in enumerate(np.linspace(*slopes, times)):
        shock = random.normal(size=n)
        l = shock - _PULL * a
        a = (
            random.random(n) < expit(-0.5 - absorbing + slope * l + 0.6 * a + 0.25 * decades * (2 * sex - 1))
        ).astype(float)
        a = np.maximum(a, total > 0) if absorbing else a
        total += a
        if outcome == "continuous":
            frailty += 0.6 * shock
            y = 0.1 * t + effect * total + frailty + random.normal(size=n)
        else:
            # The multiplier has mean 1 among survivors, so the marginal risk is exactly as stated.
            risk = expit(np.log(_BASE_RISK[outcome] / (1 - _BASE_RISK[outcome])) + effect * total)
            y = (random.random(n) < risk + 0.9 * np.minimum(risk, 1 - risk) * np.tanh(1.5 * shock)).astype(
                float
            )
        lost = censoring & (random.random(n) < expit(-3 + 0.6 * l + 0.4 * a))
        columns = {"id": np.arange(n), "t": np.full(n, t), "age": age, "sex": sex, "l": l, "a": a.astype(int)}
        columns |= {f"x{j}": random.normal(size=n) for j in range(1, noise + 1)}
        columns |= {"lost": lost.astype(int)} if censoring else {}
        columns["event" if outcome == "event" else "y"] = np.where(lost, np.nan, y)
        died = competing and (y == 0) & (random.random(n) < expit(-3 + 0.4 * a))
        columns |= {"died": np.where(lost, np.nan, died)} if competing else {}
        visits.append(pl.DataFrame(columns, nan_to_null=True).filter(present))
        present = present & ~lost & np.logical_not(died) & ((y == 0) | (outcome != "event"))
    return pl.concat(visits).sort("id", "t")
