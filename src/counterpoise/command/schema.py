"""The sections of a study file, made from the signatures of the functions that they call."""

from __future__ import annotations

import collections.abc
import inspect
import operator
from collections.abc import Callable
from functools import reduce
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import pydantic

import counterpoise as cp
from counterpoise.models.fit import FitMethod
from counterpoise.protocol.strategies import Given

LEARNERS = {"boosting": "HistGradientBoosting", "forest": "RandomForest"}
SHARED = ("id", "time", "subset", "entry", "end")  # one study has one of each
DEFAULTS = ("missing", "gaps", "sampling_weights")  # given at the top, they hold for every model


class Section(pydantic.BaseModel):
    """A key that is left out keeps the function's own default."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    def options(self, *names: str) -> dict[str, Any]:
        """The keys that were given, or those of them that are named."""
        given = self.model_dump(exclude_none=True)
        return {key: value for key, value in given.items() if not names or key in names}

    def keywords_of(self, function: Callable[..., Any]) -> dict[str, Any]:
        """The keys that were given, and that a function takes."""
        return self.options(*inspect.signature(function).parameters)


def _as_toml(hint: Any) -> Any:
    """The part of a Python type that a TOML file can hold."""
    origin, inner = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return reduce(operator.or_, [_as_toml(own) for own in inner if own not in (NoneType, Any, cp.Model)])
    if origin is collections.abc.Sequence:
        return list[_as_toml(inner[0])]  # type: ignore[misc]
    if origin is collections.abc.Mapping:
        return dict[str, _as_toml(inner[1])]  # type: ignore[misc]
    return hint


def keys_of(function: Callable[..., Any], *without: str) -> dict[str, Any]:
    """A function's parameters as fields, apart from the results and tables that earlier steps supply."""
    hints, fields = get_type_hints(function), {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in ("data", "records", "model", "weights", "result", "path", "executor", *without):
            needed = parameter.default is inspect.Parameter.empty
            fields[name] = (_as_toml(hints[name]), ...) if needed else (_as_toml(hints[name]) | None, None)
    return fields


def _section(name: str, fields: dict[str, Any]) -> Any:
    return pydantic.create_model(name, __base__=Section, **fields)


def _optional(function: Callable[..., Any], *without: str) -> tuple[Any, None]:
    return _section(function.__name__, keys_of(function, *without)) | None, None


def _repeated(section: Any) -> tuple[Any, list[Any]]:
    return list[section], []


def _named(section: Any) -> tuple[Any, dict[str, Any]]:
    return dict[str, section], {}


def _model(weigh: Callable[..., Any], *without: str, **extra: Any) -> Any:
    """A model's section joins `fit`, `from_coefficients` and the function that makes its weights."""
    methods = (*get_args(FitMethod), *LEARNERS, *get_args(get_type_hints(weigh).get("method")))
    fields = keys_of(cp.fit, *SHARED, *without) | keys_of(weigh)
    fields |= {"method": (Literal[methods] | None, None), "coefficients": (dict[str, float] | None, None)}
    return _section(weigh.__name__, fields | extra)


_rule = _section(
    "rule",
    {
        "start_when": (str | None, None),
        "treat_when": (str | None, None),
        "shift_odds": (float | None, None),
        **keys_of(cp.start_when, "condition"),
        **keys_of(cp.treat_when, "condition"),
    },
)
_strategy = _as_toml(Given) | _rule
_treatment = _model(cp.weigh)
Study: Any = _section(
    "study",
    {
        "data": (str, ...),
        "title": (str | None, None),
        "min_people": (int | None, None),
        **{name: field for name, field in keys_of(cp.fit).items() if name in (*SHARED, *DEFAULTS)},
        **keys_of(cp.DataFile),
        "imputation": (str | None, None),
        "wide": _optional(cp.from_wide, "id", "time"),
        "periods": _optional(cp.periods, "id"),
        "impute": _optional(cp.impute, "id", "time"),
        "treatment": (_treatment, ...),
        "also": _repeated(_treatment),
        "censoring": _repeated(_model(cp.weigh_censoring, "family", values=(str | None, None))),
        "search": _optional(cp.search),
        "trim": _optional(cp.trim),
        "recenter": (dict[str, float] | None, None),
        "match": _optional(cp.match, "estimand"),
        "subclassify": _optional(cp.subclassify, "estimand"),
        "from_values": _optional(cp.from_values, "when"),
        "clone": (_section("clone", {"strategies": (dict[str, _strategy] | None, None)}) | None, None),  # type: ignore[valid-type]
        "trials": _optional(cp.trials),
        "truncate": _optional(cp.truncate),
        "outcome": _optional(cp.msm),
        "effect": (
            _section("effect", keys_of(cp.effect) | {"learner": (Literal[tuple(LEARNERS)] | None, None)})
            | None,
            None,
        ),
        "kaplan_meier": _optional(cp.kaplan_meier),
        "contrast": _repeated(_section("contrast", keys_of(cp.contrast))),
        "risk_curves": _optional(cp.risk_curves),
        "odds_ratios": _repeated(_section("odds_ratios", keys_of(cp.odds_ratios))),
        "joint_test": _repeated(
            _section(
                "joint_test", keys_of(cp.joint_test) | {"of": (Literal["treatment", "outcome"] | None, None)}
            )
        ),
        "common_slope_test": _optional(cp.common_slope_test),
        "balance": _optional(cp.balance),
        "calibration": _optional(cp.calibration),
        "sensitivity": _optional(cp.sensitivity),
        "compare": _named(_treatment),
    },
)
