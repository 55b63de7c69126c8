"""How people lay out a table by hand, in delimited text or a workbook: its header, and what is under it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from counterpoise.errors import DataError, count
from counterpoise.reading.cells import MISSING
from counterpoise.reading.sources import DataSource
from counterpoise.reading.values import fold, spells_number

HEADER_SEARCH = 100
FOOTER_SEARCH = 30
_TOTAL = re.compile(r"((grand )?totals?|sum|mean|average):?")


class SheetSource(DataSource):
    """Cells under a header. A column's type is settled from all its cells when it is used."""

    in_memory = False

    def missing_marks(self, name: str) -> list[str]:
        """The cells that mean missing in a column."""
        stated = self.missing_codes.get(self.find(name), ())
        return [*MISSING, *(code for code in stated if isinstance(code, str))]


def header_score(cells: Sequence[str], wanted: Collection[str]) -> tuple[int, int]:
    """How well a row would serve as the header: the wanted names that it holds, or else its width."""
    names = {fold(cell) for cell in cells if cell.strip()}
    found = len(names & set(map(fold, wanted)))
    has_index = bool(names) and len(names) == len(cells) - 1 and not cells[0]  # pandas and R leave it unnamed
    return found, 0 if found else len(names) + has_index


def no_header(path: Path) -> DataError:
    """The error for a file in which no row can be the header."""
    return DataError(f"{path} has no header row. Check the file and any header_row setting.")


def footer_length(last_rows: Sequence[Sequence[str]], width: int) -> int:
    """How many of the last rows are notes: after an empty row, each holds words in its first cell alone."""
    length = 0
    for number, row in enumerate(reversed(last_rows), 1):
        first, *others = [cell.strip() for cell in row] or [""]
        if width < 2 or any(others) or spells_number(first) or (first and first in MISSING):
            break
        length = length if first else number
    return length


def footer_note(footer: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """What was left out under the table, if anything."""
    lines = sum(any(cell.strip() for cell in row) for row in footer)
    return (f"Left out {count(lines, 'line')} of notes under the table.",) if lines else ()


def refuse_totals(last_rows: Sequence[Sequence[str]], path: Path) -> None:
    """Refuse a last row that sums up the others, since it would pass for a person."""
    starts = [fold(cells[0]) for row in last_rows if (cells := [cell for cell in row if cell.strip()])]
    if starts and _TOTAL.fullmatch(starts[-1]) and starts.count(starts[-1]) == 1:
        raise DataError(
            f"The last row of {path} begins with {starts[-1]!r}, so it seems to sum up the others. Remove it."
        )
