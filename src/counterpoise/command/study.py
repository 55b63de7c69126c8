"""Read a study file, and explain what is wrong with it in its own terms."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import pydantic

from counterpoise.command.schema import Section, Study
from counterpoise.errors import OptionError, suggest
from counterpoise.reading.text import read_utf8
from counterpoise.weighting.balancing import BALANCING

MAX_BYTES = 1 << 20


def read_study(path: Path) -> tuple[Study, str]:
    """A study file's settings, and its text."""
    text = read_utf8(path, MAX_BYTES, "A study file is far smaller; check the path.").decode()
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
    if conflict := _conflict(study):
        raise OptionError(f"In {origin}: {conflict}")
    return study


def _conflict(study: Study) -> str | None:
    designs = [f"[{name}]" for name in ("match", "subclassify", "from_values") if getattr(study, name)]
    weighing = study.treatment.options("stabilize") or study.treatment.method in BALANCING
    if len(designs) > 1:
        return f"{' and '.join(designs)} each make the weights. Keep one."
    if designs and (weighing or (study.from_values and study.treatment.estimand)):
        return (
            f"{designs[0]} makes the weights, so the weighting options in [treatment] do not apply. Remove "
            "them."
        )
    if (study.contrast or study.risk_curves) and not study.outcome:
        return "[[contrast]] and [risk_curves] need an [outcome]. Add one."
    if study.sensitivity and not (study.outcome or study.effect or study.kaplan_meier):
        return "[sensitivity] needs an outcome. Add one."
    if study.time and not study.id:
        return "`time` needs `id` too, so that each person's rows can be linked."
    return None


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
