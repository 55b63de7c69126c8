"""The options that say how uncertainty is measured."""

from __future__ import annotations

from typing import Literal, NamedTuple

from counterpoise.entry import check_number
from counterpoise.errors import OptionError
from counterpoise.inference.units import FEW_CLUSTERS, Nested, Survey, check_cluster, survey_of
from counterpoise.notes import Note
from counterpoise.weighting.scheme import Scheme

Variance = Literal["stacked", "robust", "bootstrap"]
Interval = Literal["corrected", "wald"]
_TOO_FEW_CLUSTERS = 6


class Options(NamedTuple):
    """The variance options, as the user gave them."""

    variance: Variance = "stacked"
    cluster: str | None = None
    replicates: int | None = None
    seed: int | None = None
    interval: Interval = "corrected"
    strata: str | None = None
    sequential: bool = (
        False  # whether the estimator is the sequential one, which has its own influence function
    )


class Plan(NamedTuple):
    """What will be used."""

    kind: str
    cluster: str | None
    by_set: bool
    replicates: int
    seed: int
    options: Options
    description: str
    cautions: list[Note]
    survey: Survey | None

    @property
    def corrected(self) -> bool:
        return self.options.interval == "corrected"


def make_plan(scheme: Scheme, options: Options) -> Plan:
    """Check the options against the weights."""
    variance, cluster, replicates, seed, interval, strata, sequential = options
    if variance != "bootstrap" and (replicates is not None or seed is not None):
        raise OptionError('replicates= and seed= apply only to variance="bootstrap". Leave them out.')
    replicates, seed = 500 if replicates is None else replicates, seed or 0
    check_number("replicates", replicates, 10, 1e6, whole=True)
    check_number("seed", seed, 0, 2**62, whole=True)
    unit, by_set, cautions = "person", False, list[Note]()
    if strata is not None and (variance == "bootstrap" or scheme.matched):
        raise OptionError(
            "strata= does not go with the bootstrap or with matching. Use cp.weigh, and leave variance= out."
        )
    survey = None if strata is None else survey_of(scheme, Nested(strata, cluster))
    if cluster is not None:
        unit, n = f"`{cluster}`", survey.degrees + 1 if survey else check_cluster(scheme, cluster)
        if n < (_TOO_FEW_CLUSTERS if interval == "corrected" else FEW_CLUSTERS):
            text = (
                f"`{cluster}` has only {n} {'independent ' if survey else ''}clusters, so the interval "
                f"cannot be trusted. If the treatment varies within them, put C({cluster}) in the models "
                "instead."
            )
            cautions.append(Note(text, "variance", "problem" if n < _TOO_FEW_CLUSTERS else "warning"))
    elif scheme.matched is not None:
        reused = bool((scheme.matched.shares != 1).any())
        by_set = variance == "stacked" or not reused
        if by_set:
            unit = "matched set and person" if reused else "matched set"
    unit += f" within `{strata}`" if survey else ""
    kind = "robust" if variance == "stacked" and (scheme.unstackable or sequential) else variance
    description = {
        "stacked": (
            "Standard errors are stacked: they allow for fitting the weight models, and are clustered by "
            f"{unit}."
        ),
        "robust": (
            f"Standard errors are robust: they treat the weights as known, and are clustered by {unit}."
        ),
        "bootstrap": (
            f"Standard errors are from {replicates:,} bootstrap resamples by {unit} (seed {seed}), "
            "refitting every model."
        ),
    }[kind]
    if sequential and kind == "robust":
        description = (
            f"Standard errors come from the efficient influence function, by {unit}. They rely on the "
            "weight models."
        )
    elif kind != variance:
        description += f" The stacked variance has no meaning for {scheme.unstackable}."
    if kind == "robust" and any(source.fitted.learners for source in scheme.protocol.sources):
        description += " They cover neither the learner's own variability nor its bias."
    if interval == "corrected":
        description += " Intervals and p-values allow for small samples and heavy weights."
    return Plan(kind, cluster, by_set, replicates, seed, options, description, cautions, survey)
