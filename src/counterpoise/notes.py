"""What a result says about itself, and how a message spells an option for its reader."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, Self

Severity = Literal["problem", "warning", "note"]
Topic = Literal[
    "table",  # points to `.table`, and so is of no use on paper
    "not at risk",
    "numerator",
    "adjustment",
    "weights",
    "follow-up",
    "outcome model",
    "strategy",
    "variance",
    "data",
]

# The sections of the study file that are not named for their function.
_SECTIONS = {
    "fit": "[treatment]",
    "weigh": "[treatment]",
    "weigh_censoring": "[[censoring]]",
    "msm": "[outcome]",
}
_for_study_file = ContextVar("for_study_file", default=False)


class Note(str):
    """A sentence for the user. Code chooses notes by their topic and severity, and never by their words."""

    topic: Topic
    severity: Severity

    def __new__(cls, text: str, topic: Topic = "data", severity: Severity = "note") -> Self:
        note = super().__new__(cls, text)
        note.topic, note.severity = topic, severity
        return note


def caution(text: str, topic: Topic) -> Note:
    """A note on something that may bias the estimate."""
    return Note(text, topic, "warning")


def about(notes: Iterable[str], *topics: Topic) -> list[Note]:
    """The notes on these topics."""
    return [note for note in notes if isinstance(note, Note) and note.topic in topics]


def apart_from(notes: Iterable[str], *topics: Topic) -> list[str]:
    """The notes on any other topic."""
    return [note for note in notes if not about([note], *topics)]


def cautions_in(notes: Iterable[str]) -> list[Note]:
    """The notes that are more than notes."""
    return [note for note in notes if isinstance(note, Note) and note.severity != "note"]


def setting(function: str, **options: str | bool) -> str:
    """How to give a function an option: as a keyword in Python, or as a key in the study file."""
    ((key, value),) = options.items()
    if not _for_study_file.get():
        shown = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value
        return f"pass {key}={shown} to cp.{function}"
    place = f"under {_SECTIONS.get(function, f'[{function}]')}"
    if key in ("subset", "entry", "end"):
        place = "at the top of the study file"
    return f"write {key} = {json.dumps(value, ensure_ascii=False)} {place}"


@contextmanager
def worded_for_study_file() -> Iterator[None]:
    """Have messages name the study file's keys in place of Python's keywords."""
    token = _for_study_file.set(True)
    try:
        yield
    finally:
        _for_study_file.reset(token)
