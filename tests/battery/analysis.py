"""How a careful user would weight each study, and the estimators that the battery covers."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import polars as pl
from battery.studies import HORIZON, PERIODS, TRIM, Study

import counterpoise as cp


@dataclass(frozen=True, eq=False)
class Analysis:
    """A study's table, and the choices in writing its analysis that should not change the answer."""

    study: Study
    data: pl.DataFrame
    treated: str | None = None  # the label of the treated, if it is not 1
    swapped: bool = False  # whether 1 means untreated
    square: str = "I(x ** 2)"
    previous: str = "lag(a)"
    filtered: bool = False  # whether the rows that are not in the study are gone already
    repeated: bool = False  # whether people are repeated in place of weighted

    def _in_study(self):
        """The conditions that at_risk= needs to pick out the study's rows."""
        eligible = ["eligible == 1"] if self.study.who == "at_risk" else []
        started = ["period >= 0"] if self.study.layout == "later_row" else []
        return [] if self.filtered else eligible + started

    def treatment_model(self):
        study, terms, at_risk = self.study, f"x + {self.square} + s", self._in_study()
        options = {"treated": self.treated}
        if study.is_long:
            options |= {"id": "id", "time": "t"}
        if study.layout == "later_row" and not self.filtered:
            at_risk.append("period == 0")
        elif study.is_long and study.decides_once:
            at_risk.append("first()")
        elif study.layout == "many":
            terms += f" + C(t) + l + {self.previous}"
        elif study.layout == "absorbing":
            terms += " + C(t) + l"
            options["absorbing"] = not self.swapped
            if self.swapped:
                at_risk.append("(first() or lag(a) == 1)")
        at_risk += {"schedule": ["period != 1"], "visits": ["seen == 1"]}.get(study.who, [])
        if study.who == "subset" and not self.filtered:
            options["subset"] = "eligible == 1"
        if study.entry in ("reset", "delayed"):
            options["entry"] = study.entry
        if study.exit == "planned":
            options["end"] = "end"
        if study.missing in ("random", "informative"):
            options["missing"] = "drop"
        if study.sampling == "weighted" and not self.repeated:
            options["sampling_weights"] = "w"
        return cp.fit(f"a ~ {terms}", self.data, at_risk=" and ".join(at_risk) or None, **options)

    def _treatment_factor(self, model):
        design = self.study.design
        att, atc = ("ATC", "ATT") if self.swapped else ("ATT", "ATC")
        if design == "entropy":
            return cp.weigh(model, method="entropy")
        if design == "match":
            return cp.match(model, replace=True, estimand=att)
        if design == "subclasses":
            return cp.subclassify(model, 20)
        if design == "trim":
            return cp.weigh(cp.trim(model, (1 - TRIM[1], 1 - TRIM[0]) if self.swapped else TRIM))
        return cp.weigh(model, estimand={"ATT": att, "ATC": atc}.get(design, design))

    def factors(self):
        """The weights for treatment and for each kind of loss, with the `when` of each."""
        study, model = self.study, self.treatment_model()
        factors = [(self._treatment_factor(model), None)]

        def censor(response, *conditions, when=None):
            loss = cp.fit(
                f"{response} ~ {'C(t) + ' if study.is_long else ''}l * a",
                model,
                at_risk=" and ".join([*self._in_study(), *conditions]) or None,
                missing="drop" if study.missing in ("random", "informative") else "error",
            )
            factors.append((cp.weigh_censoring(loss, when=when), when))

        recorded = ["cum(missing(y)) == 0"] if study.missing == "outcome" else []
        if study.exit == "before":
            censor("lost", when="before_outcome")
        elif study.exit == "after":
            no_event = ["(missing(y) or y == 0)" if recorded else "y == 0"] if study.has_event else []
            censor("lost", *recorded, *no_event, when="after_outcome")
        elif study.exit == "dropout":
            censor("dropout(y)" if study.has_event else "dropout()", *recorded)
        if study.missing == "outcome":
            still_seen = ["lag(cum(missing(y))) == 0"] if study.is_long else []
            censor("missing(y)", *still_seen, *(["lost == 0"] if study.exit == "before" else []))
        return factors

    def weights(self):
        return reduce(operator.mul, [weights for weights, _ in self.factors()])


def _stated(study):
    """What the user knows, and tells the estimator."""
    options = {"kind": "event"} if study.outcome == "kept_stated" else {}
    if study.outcome == "binary" and study.is_long and study.exit != "none":
        options["kind"] = "repeated"  # people leave more often after a 1, as they would after an event
    if study.layout == "absorbing" and study.missing == "random" and study.exit != "informative":
        options["leaving"] = "random"  # only the untreated need the marker, so only they are dropped
    return options


def _saturated(study):
    """A structural model with a free mean for each time and history, so that it cannot be wrong."""
    if not study.is_long:
        return "y ~ a"
    return "y ~ C(t) * a" if study.decides_once else "y ~ C(t) * a * lag(a) * lag(a, 2)"


def _risks(curves):
    return curves.at().table.filter(pl.col("measure").is_in(["risk", "difference"]))


def _risks_by_duration(curves):
    """Censoring that depends on a covariate is printed as a problem, which the careful user heeds."""
    for message in curves.findings.table.filter(severity="problem", check="follow-up")["message"]:
        raise cp.DesignError(message)
    return _risks(curves)


def effect(study, weights):
    return cp.effect(weights, "y", **_stated(study)).table


def doubly_robust(study, weights):
    return cp.effect(weights, "y", adjust="x + s", **_stated(study)).table


def contrast(study, weights):
    family = "gaussian" if study.outcome == "continuous" else "binomial"
    return cp.contrast(cp.msm(_saturated(study), weights, family=family, **_stated(study))).table


def pooled_logistic(study, weights):
    return _risks(cp.risk_curves(cp.msm(_saturated(study), weights, family="binomial", **_stated(study))))


def cox(study, weights):
    if study.is_long:
        return _risks(cp.risk_curves(cp.msm(_saturated(study), weights, family="cox", **_stated(study))))
    # These hazards are not quite proportional, which barely moves the risk at the end of follow-up.
    return _risks_by_duration(
        cp.risk_curves(cp.msm("y ~ a", weights, family="cox", duration="years"), times=[HORIZON])
    )


def kaplan_meier(study, weights):
    return _risks_by_duration(cp.kaplan_meier(weights, "years", "y", times=[HORIZON]))


def clones(study, weights):
    return cp.effect(cp.clone(weights), "y", **_stated(study)).table


def clones_msm(study, weights):
    family = "gaussian" if study.outcome == "continuous" else "binomial"
    result = cp.msm("y ~ C(t) * strategy", cp.clone(weights), family=family, **_stated(study))
    return _risks(cp.risk_curves(result)) if study.has_event else cp.contrast(result).table


def clones_doubly_robust(study, weights):
    return cp.effect(cp.clone(weights), "y", adjust="a * (x + s)", **_stated(study)).table


def trials(study, weights):
    """Only the trial from time zero has the study's truth, so it is the only one."""
    emulated = cp.trials(weights, "period == 0", follow=PERIODS)
    return cp.effect(emulated, "y", **_stated(study)).table


class Estimator(NamedTuple):
    """One way from weights to an answer."""

    run: Callable  # (study, weights) -> `estimate` and `std_error` for treated, untreated and the difference
    suits: Callable  # study -> whether it is meant for this layout and outcome
    plain: bool = True  # whether it comes down to weighted means or risks, which can be redone by hand
    copies: bool = False  # whether it clones people, or enters them in trials


def _one_mean(study):
    return study.decides_once and not study.has_event


def _is_long(study):
    return study.is_long


ESTIMATORS = {
    "effect": Estimator(effect, _one_mean),
    "doubly_robust": Estimator(doubly_robust, _one_mean, plain=False),
    "contrast": Estimator(contrast, lambda study: not study.has_event),
    "pooled_logistic": Estimator(pooled_logistic, lambda study: study.has_event and study.is_long),
    "cox": Estimator(cox, lambda study: study.has_event, plain=False),
    "kaplan_meier": Estimator(kaplan_meier, lambda study: study.outcome == "duration"),
    "clones": Estimator(clones, lambda study: study.outcome != "duration", copies=True),
    "clones_msm": Estimator(clones_msm, _is_long, copies=True),
    "clones_doubly_robust": Estimator(clones_doubly_robust, _is_long, plain=False, copies=True),
    "trials": Estimator(trials, _is_long, copies=True),
}
