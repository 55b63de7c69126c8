"""What a column's codes stand for."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from counterpoise.errors import DataError, listing
from counterpoise.reading.values import Levels, fold, show, spells_number

_NO_ANSWER = re.compile(
    r"\b(refus\w*|declined|missing|unknown|unsure|inapplicable|skip\w*|dk|n/?a|do(n.?t| not) know"
    r"|no (answer|response|data)|prefer not|not (applicable|answered|asked|ascertained|known|stated|sure"
    r"|reported|recorded|available|in universe))\b"
)


@dataclass(frozen=True)
class Meaning:
    """What is known about a column, besides its values."""

    name: str
    labels: Mapping[Any, str] = field(default_factory=dict)
    doubtful: Collection[Any] = ()  # labelled codes among the values that may be no quantity
    is_date: bool = False

    def code(self, value: Any) -> Any:
        """The code that a value label stands for. Anything else comes back as it is."""
        if not isinstance(value, str) or value in self.labels:
            return value
        codes = [code for code, label in self.labels.items() if fold(label) == fold(value)]
        if codes and spells_number(value) and float(value) in self.labels:
            codes = list(dict.fromkeys([float(value), *codes]))
        if len(codes) > 1:
            raise DataError(
                f"In `{self.name}`, {value!r} could mean any of the codes {listing(map(show, codes))}. "
                "Give the code, as a number."
            )
        return codes[0] if codes else value

    def check_quantity(self) -> None:
        """Refuse to count a code such as 99 = Refused as an amount."""
        if self.doubtful:
            codes = listing(f"{show(code)} = {self.labels[code]}" for code in self.doubtful)
            raise DataError(
                f"`{self.name}` is used as a number, but holds labelled codes: {codes}. List those that mean "
                f'missing, as in missing_codes={{"{self.name}": [{show(list(self.doubtful)[-1])}]}} in '
                "cp.DataFile or under [missing_codes] in a study file. An empty list says that all are "
                "amounts. For a category, write C()."
            )


class Vocabulary(dict[str, Levels]):
    """The levels of the text columns. It goes to every partition, so it carries the meanings too."""

    def __init__(self) -> None:
        self.meanings: dict[str, Meaning] = {}


def meanings_in(levels: Mapping[str, Levels]) -> Mapping[str, Meaning]:
    """The meanings that travel with some levels; none for rows that are made up."""
    return getattr(levels, "meanings", {})


def doubtful_codes(labels: Mapping[Any, str], seen: Collection[Any]) -> list[Any]:
    """The labelled codes that stand among plain numbers, or whose labels say that there was no answer."""
    if set(seen) <= {0, 1}:  # an indicator, even one of refusing
        return []
    labelled = sorted(code for code in seen if code in labels)
    among_numbers = len(seen) > max(len(labelled), 2)
    return [code for code in labelled if among_numbers or _NO_ANSWER.search(fold(labels[code]))]
