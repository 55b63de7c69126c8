"""Excel and OpenDocument workbooks, read as typed cells."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import polars as pl
import python_calamine as calamine

from counterpoise.errors import DataError, count, suggest
from counterpoise.reading.cells import decimal_mark, narrowed, read_dates, read_numbers, tidy
from counterpoise.reading.sheets import (
    FOOTER_SEARCH,
    HEADER_SEARCH,
    SheetSource,
    footer_length,
    footer_note,
    header_score,
    no_header,
    refuse_totals,
)
from counterpoise.reading.sources import reading
from counterpoise.reading.values import show

Row = list[Any]


def read_workbook(
    path: Path,
    wanted: Collection[str],
    text: Collection[str],
    sheet: str | None,
    decimal: str | None,
    header_row: int | None,
) -> WorkbookSource:
    """Read the one sheet of a workbook that holds the wanted columns."""
    with reading(path, [calamine.CalamineError]), calamine.CalamineWorkbook.from_path(path) as book:
        names = [own.name for own in book.sheets_metadata if own.typ == calamine.SheetTypeEnum.WorkSheet]
        if sheet is not None and sheet not in names:
            raise DataError(f"{path} has no sheet {sheet!r}. {suggest(sheet, names)}")
        merges = path.suffix.lower() != ".ods"  # calamine does not report them there
        sheets = [
            book.get_sheet_by_name(name, load_merged_cells=merges) for name in ([sheet] if sheet else names)
        ]
        chosen, header = _find_header(sheets, wanted, header_row, path)
        rows = _rows(chosen)
        if merges:
            _fill_merged(chosen, rows, header)
    body = rows[header + 1 :]
    while body and not any(map(_as_text, body[-1])):
        body.pop()
    last_rows = [list(map(_as_text, row[(chosen.start or (0, 0))[1] :])) for row in body[-FOOTER_SEARCH:]]
    footer = footer_length(last_rows, chosen.width)
    refuse_totals(last_rows[: len(last_rows) - footer], path)
    numbered = dict(enumerate(body[: len(body) - footer], header + 2))
    source = WorkbookSource(path, rows[header], numbered, text, decimal)
    source.notes = (
        f"Read {count(source.n_rows, 'row')} from {path.name}: sheet {chosen.name!r}, "
        f"header on row {header + 1}.",
        *footer_note(last_rows[len(last_rows) - footer :]),
    )
    return source


def _rows(sheet: calamine.CalamineSheet, most: int | None = None) -> list[Row]:
    return list(sheet.to_python(skip_empty_area=False, nrows=most, preserve_errors=True))


def _find_header(
    sheets: Sequence[calamine.CalamineSheet], wanted: Collection[str], header_row: int | None, path: Path
) -> tuple[calamine.CalamineSheet, int]:
    found = []
    for sheet in sheets:
        top = _rows(sheet, header_row or HEADER_SEARCH)
        rows = [row for row in range(len(top)) if header_row in (None, row + 1)]
        scores = {row: header_score(list(map(_as_text, top[row])), wanted) for row in rows}
        if scores:
            found.append((max(scores.values()), sheet, max(scores, key=scores.__getitem__)))
    if not found:
        raise no_header(path)
    best, sheet, row = max(found, key=lambda own: own[0])
    rivals = [other.name for score, other, _ in found if score[0] and score == best]
    if len(rivals) > 1:
        raise DataError(
            f"Several sheets of {path} hold the study's columns: {rivals}. Choose one with sheet=."
        )
    return sheet, row


def _fill_merged(sheet: calamine.CalamineSheet, rows: list[Row], header: int) -> None:
    """A cell that is merged down several rows holds its value on all of them."""
    for (top, column), (bottom, _) in sheet.merged_cell_ranges:
        if top > header and column < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[column] = rows[top][column]


def _as_text(cell: Any) -> str:
    if isinstance(cell, calamine.CellError):
        return cell.value
    is_whole = isinstance(cell, float) and cell.is_integer()
    return show(int(cell) if is_whole else cell, 15).strip()  # as many digits as a spreadsheet shows


def _kind(cell: Any) -> str:
    if isinstance(cell, int | float):
        return "number"
    return "date" if isinstance(cell, date) else "time" if isinstance(cell, time | timedelta) else "text"


def _as_duration(cell: time | timedelta) -> timedelta:
    return cell if isinstance(cell, timedelta) else datetime.combine(date.min, cell) - datetime.min


class WorkbookSource(SheetSource):
    """Numbers, dates and times keep the value that the workbook holds. Only text is interpreted."""

    def __init__(
        self, path: Path, header: Row, rows: dict[int, Row], text: Collection[str], decimal: str | None
    ) -> None:
        self.path, self.names, self.text, self.decimal = path, list(map(_as_text, header)), text, decimal
        self.rows = {number: row for number, row in rows.items() if any(map(_as_text, row))}
        self.n_rows = len(self.rows)

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame([self._column(name).alias(name) for name in names])

    def _column(self, name: str) -> pl.Series:
        position = self.names.index(self.find(name))
        cells = [row[position] for row in self.rows.values()]
        if name in self.text:
            return tidy(pl.Series(name, list(map(_as_text, cells)), pl.String))
        kinds = list(map(_kind, cells))
        own = [_as_text(cell) if kind == "text" else None for cell, kind in zip(cells, kinds, strict=True)]
        texts = tidy(pl.Series(name, own, pl.String), self.missing_marks(name))
        typed = [None if kind == "text" else cell for cell, kind in zip(cells, kinds, strict=True)]
        if {"date", "time"} & set(kinds):
            return self._temporal(typed, kinds, texts)
        if (values := self._numbers(typed, texts)) is not None:
            return values
        if (dates := read_dates(texts)) is not None and "number" not in kinds:
            return dates
        # Labels; a stray one among numbers is reported where the column is used.
        return texts.fill_null(pl.Series([c if c is None else _as_text(c) for c in typed], dtype=pl.String))

    def _numbers(self, typed: Row, texts: pl.Series) -> pl.Series | None:
        """The column as numbers, unless some text is no number or is a code, as 250.10 is beside 250.1."""
        stored = pl.Series([cell if cell is None else float(cell) for cell in typed], dtype=pl.Float64)
        all_text = stored.null_count() == len(stored)

        def settle(example: str) -> str | None:
            columns = zip(*self.rows.values(), strict=True)
            words = (pl.Series([c for c in own if isinstance(c, str)], dtype=pl.String) for own in columns)
            return decimal_mark(words) or ("." if all_text and "," not in example else None)

        if any(isinstance(cell, bool) for cell in typed):
            texts = texts.str.to_lowercase().replace({"true": "1", "false": "0"})
        numbers = read_numbers(texts, self.decimal, settle, self.path)
        if numbers is None or numbers.n_unique() < texts.n_unique():
            return None
        padded = numbers.filter(texts.str.contains(r"^0\d|\.\d*[1-9]0+$"))  # typed as text to keep a zero
        if padded.is_in(stored.implode()).any():
            return None
        return narrowed(stored.fill_null(numbers))

    def _temporal(self, typed: Row, kinds: list[str], texts: pl.Series) -> pl.Series:
        kind = "date" if "date" in kinds else "time"
        written = texts.str.to_date("%Y-%m-%d", strict=False).set(texts.str.len_bytes() != 10, None)
        cells = []
        for number, cell, own, text, day in zip(self.rows, typed, kinds, texts, written, strict=True):
            if own not in (kind, "text") or (text is not None and (kind == "time" or day is None)):
                raise DataError(
                    f"In {self.path}, column `{texts.name}` holds a {kind} on row "
                    f"{list(self.rows)[kinds.index(kind)]:,}, but {text or _as_text(cell)!r} on row "
                    f"{number:,}. Give all its cells one format."
                )
            cells.append(day if cell is None else cell)
        if kind == "time":
            return pl.Series([cell if cell is None else _as_duration(cell) for cell in cells])
        if any(isinstance(cell, datetime) for cell in cells):
            cells = [datetime.combine(cell, time.min) if type(cell) is date else cell for cell in cells]
        return pl.Series(cells)
