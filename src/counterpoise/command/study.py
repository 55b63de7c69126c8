"""The study file. Each section is named for a function, and its keys are that function's keywords."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import pydantic

from counterpoise.errors import OptionError, suggest
from counterpoise.reading.sheets import read_text

MAX_BYTES = 1 << 20

Value = bool | int | float | str
Strategy = Value | list[Value]
Scale = Literal["difference", "ratio", "odds_ratio"]
Estimand = Literal["ATE", "ATT", "ATC", "ATO", "ATM"]
TestMethod = Literal["lr", "wald", "score", "robust"]
FitMethod = Literal["ml", "firth", "smooth", "boosting", "forest"]


class Section(pydantic.BaseModel):
    """A key that is left out keeps the function's own default."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    def options(self, *names: str, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """The keys that were given, or those of them that are named."""
        given = self.model_dump(exclude_none=True)
        return {
            key: value for key, value in given.items() if (not names or key in names) and key not in without
        }


class Rows(Section):
    missing: Literal["error", "drop", "indicator"] | None = None
    gaps: Literal["error", "censor"] | None = None
    sampling_weights: str | None = None


class ModelSection(Rows):
    formula: str
    treated: Value | None = None
    at_risk: str | None = None
    absorbing: bool | None = None
    variance: Literal["model", "robust"] | None = None
    stabilize: bool | str | None = None
    coefficients: dict[str, float] | None = None


class Treatment(ModelSection):
    family: Literal["binomial", "multinomial", "gaussian"] | None = None
    method: Literal[FitMethod, "ipw", "entropy", "cbps", "ipt"] | None = None
    estimand: Estimand | None = None


class Censoring(ModelSection):
    method: FitMethod | None = None
    when: Literal["before_outcome", "after_outcome"] | None = None


class Variance(Section):
    variance: Literal["stacked", "robust", "bootstrap"] | None = None
    cluster: str | None = None
    replicates: int | None = None
    seed: int | None = None


class Outcome(Variance):
    formula: str
    family: Literal["gaussian", "binomial", "poisson", "cox"] | None = None
    link: Literal["logit", "log", "identity"] | None = None
    rows: Literal["all", "last"] | None = None
    duration: str | None = None


class Effect(Variance):
    outcome: str
    scale: Scale | None = None
    by: str | None = None
    adjust: bool | str | None = None


class KaplanMeier(Variance):
    duration: str
    event: str
    times: list[float] | None = None


class Contrast(Section):
    a: Strategy | None = None
    b: Strategy | None = None
    time: Any = None
    scale: Scale | None = None


class RiskCurves(Section):
    strategies: list[Strategy] | dict[str, Strategy] | None = None
    times: list[Any] | None = None


class Match(Section):
    caliper: float | None = None
    replace: bool | None = None
    ratio: int | None = None
    exact: str | list[str] | None = None
    distance: Literal["logit", "probability"] | None = None


class Subclassify(Section):
    n: int | None = None


class FromValues(Section):
    values: str


class Trim(Section):
    scores: list[float] | None = None


class Truncate(Section):
    quantiles: list[float] | None = None


class Search(Section):
    force: str | list[str] | None = None
    forbid: str | list[str] | None = None
    threshold: float | None = None
    steps: int | None = None


class OddsRatios(Section):
    predictor: str
    at: dict[str, Any] | None = None
    step: float | None = None
    relative: bool | None = None
    variance: Literal["model", "robust"] | None = None


class SlopeTest(Section):
    method: TestMethod | None = None


class JointTest(SlopeTest):
    terms: str | list[str]


class Balance(Section):
    covariates: str | list[str] | None = None
    interactions: bool | None = None
    by: str | None = None
    history: int | None = None
    weighting: Literal["decision", "cumulative", "final"] | None = None
    denominator: Literal["pooled", "treated", "control", "all", "weighted", "hedges"] | None = None
    binary: Literal["standardized", "raw"] | None = None
    center: bool | None = None
    threshold: float | None = None


class Calibration(Section):
    by: str | list[str] | None = None
    groups: int | None = None


class Sensitivity(Section):
    levels: list[float] | None = None


class Study(Rows):
    data: str
    id: str | None = None
    time: str | None = None
    title: str | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    header_row: int | None = None
    sheet: str | None = None
    treatment: Treatment
    censoring: list[Censoring] = []
    search: Search | None = None
    trim: Trim | None = None
    recenter: dict[str, float] | None = None
    match: Match | None = None
    subclassify: Subclassify | None = None
    from_values: FromValues | None = None
    truncate: Truncate | None = None
    outcome: Outcome | None = None
    effect: Effect | None = None
    kaplan_meier: KaplanMeier | None = None
    contrast: list[Contrast] = []
    risk_curves: RiskCurves | None = None
    odds_ratios: list[OddsRatios] = []
    joint_test: list[JointTest] = []
    common_slope_test: SlopeTest | None = None
    balance: Balance | None = None
    calibration: Calibration | None = None
    sensitivity: Sensitivity | None = None
    compare: dict[str, Treatment] = {}

    @property
    def models(self) -> list[Treatment | Censoring]:
        """Every section that describes a model."""
        return [self.treatment, *self.censoring, *self.compare.values()]


def read_study(path: Path) -> tuple[Study, str]:
    """A study file's settings, and its text."""
    text = read_text(path, MAX_BYTES, "A study file is far smaller; check the path.")
    return parse_study(text, str(path)), text


def parse_study(text: str, origin: str) -> Study:
    """Check every key, and refuse sections that do not go together."""
    try:
        study = Study.model_validate(tomllib.loads(text))
    except pydantic.ValidationError as error:
        unknown_first = sorted(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise OptionError(f"In {origin}: {_explain(unknown_first[0])}") from None
    except (ValueError, RecursionError) as error:
        reason = "its values nest too deeply" if isinstance(error, RecursionError) else error
        raise OptionError(
            f"Cannot read {origin} as TOML: {reason}. Put text in straight quotes, and write paths with "
            "forward slashes."
        ) from None
    designs = [f"[{name}]" for name in ("match", "subclassify", "from_values") if getattr(study, name)]
    unused = study.treatment.options(
        "stabilize", *["estimand"] * bool(study.from_values)
    ) or study.treatment.method in ("entropy", "cbps", "ipt")
    conflicts = {
        f"{' and '.join(designs)} each make the weights. Keep one.": len(designs) > 1,
        f"{''.join(designs)} makes the weights, so the weighting options in [treatment] do not apply. "
        "Remove them.": designs and unused,
        "[[contrast]] and [risk_curves] need an [outcome]. Add one.": (study.contrast or study.risk_curves)
        and not study.outcome,
        "[sensitivity] needs an outcome. Add one.": study.sensitivity
        and not (study.outcome or study.effect or study.kaplan_meier),
    }
    for message in (message for message, found in conflicts.items() if found):
        raise OptionError(f"In {origin}: {message}")
    return study


def sections_in(annotation: Any) -> list[type[Section]]:
    """The sections that a key can hold."""
    own = [annotation] if isinstance(annotation, type) and issubclass(annotation, Section) else []
    return own + [found for inner in get_args(annotation) for found in sections_in(inner)]


def _explain(error: Mapping[str, Any]) -> str:
    """One of pydantic's findings in the study file's own terms."""
    section: type[Section] = Study
    path = []
    for key in error["loc"]:
        if key in section.model_fields:
            path.append(key)
            inner = sections_in(section.model_fields[key].annotation)
            if not inner:
                break
            section = inner[0]
    name = ".".join(path)
    if error["type"] == "extra_forbidden":
        key = error["loc"][-1]
        home = (
            " It belongs at the top of the file, above every section."
            if path and key in Study.model_fields
            else ""
        )
        home = (
            f" Write it as a section, [{key}]."
            if home and sections_in(Study.model_fields[key].annotation)
            else home
        )
        return (
            f"`{key}` is not a key of "
            f"{f'[{name}]' if path else 'a study'}.{home or ' ' + suggest(key, section.model_fields)}"
        )
    if error["type"] == "missing":
        return f"`{name}` is needed. Add it."
    if len(path) == 1 and section is not Study:
        repeats = Study.model_fields[name].default == []
        return (
            f"`{name}` must be a section. Start it with "
            f"{f'[[{name}]]' if repeats else '[compare.name]' if name == 'compare' else f'[{name}]'}."
        )
    return f"`{name}` cannot be {repr(error['input'])[:60]}. {error['msg']}."
