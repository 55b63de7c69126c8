"""The errors and warnings that Counterpoise raises, and the wording they share."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Collection, Iterable
from inspect import currentframe
from typing import SupportsInt

EXAMPLE = "\ufdd0"  # where a message names its example; Unicode reserves this character for such uses


class CounterpoiseError(Exception):
    """Root of every error. The message names the cause and the remedy.

    `example` names a row or a person. It is kept apart, so that a report can give the message without it.
    """

    def __init__(self, message: str, example: str = "") -> None:
        super().__init__(message, example)
        self._message, self.example = message, example

    def __str__(self) -> str:
        return printable(self._message.replace(EXAMPLE, f", for example {self.example}"))

    @property
    def anonymous(self) -> str:
        """The message, naming nobody."""
        return printable(self._message.replace(EXAMPLE, ""))


class DataError(CounterpoiseError):
    """The table or file cannot be used as it is."""


class FormulaError(CounterpoiseError):
    """A formula is malformed, or asks for something outside the formula language."""


class OptionError(CounterpoiseError):
    """An option is unknown, or does not apply here."""


class FitError(CounterpoiseError):
    """A model has no finite, unique fit."""


class DesignError(CounterpoiseError):
    """The analysis would run, but its estimate would be biased."""


class CounterpoiseWarning(UserWarning):
    """Root of every warning."""


def warn(message: str) -> None:
    """Issue a warning that points at the user's own line."""
    frame, level = currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("counterpoise."):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), CounterpoiseWarning, stacklevel=level)


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known spelling or, failing that, the choices."""
    spellings = {name.casefold(): name for name in known}
    near = difflib.get_close_matches(str(word).casefold()[:100], spellings, n=1)
    if near:
        return f"Did you mean `{spellings[near[0]]}`?"
    if not spellings:
        return "There is nothing to choose from."
    return f"Choose from {listing((f'`{name}`' for name in spellings.values()), most=15)}."


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Refuse an option's value unless it is one of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{option}={value!r} is not known. {suggest(value, choices)}")


def listing(items: Iterable[object], most: int = 6) -> str:
    """Join the first few items with commas and count the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def code(text: str) -> str:
    """A formula or name as messages quote it. Its own backticks become quotes, so that the ends are clear."""
    return "`" + text.replace("`", "'") + "`"


def count(n: SupportsInt, noun: str, plural: str | None = None) -> str:
    """`1 row`, `2 rows`."""
    return f"{int(n):,} {noun if int(n) == 1 else plural or noun + 's'}"


def printable(text: str) -> str:
    """Spell out control characters, so that a label cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
