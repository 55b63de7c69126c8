"""Tables that people lay out by hand: delimited text and spreadsheets."""

from __future__ import annotations

import csv
import gzip
import io
import zlib
from collections.abc import Collection, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import charset_normalizer
import polars as pl

from counterpoise.errors import DataError, count
from counterpoise.reading.sources import DataSource, fold, reading

SEPARATORS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe"}
MAX_TEXT_BYTES = 2 << 30
_PIECE_BYTES = 1 << 24
_HEADER_SEARCH = 100
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "."]


class SheetSource(DataSource):
    """Cells of text under a header. A column's type is settled from all its cells when it is used."""

    in_memory = False
    most_date_labels = 50  # in a text file, a few dates may well be the names of waves or batches

    def __init__(
        self,
        path: Path,
        header: Sequence[str],
        cells: pl.DataFrame,
        text: Collection[str],
        decimal: str | None,
    ) -> None:
        self.path, self.names, self.text, self.decimal = (
            path,
            [name.strip() for name in header],
            text,
            decimal,
        )
        first = cells.to_series(0).fill_null("").str.strip_chars()
        if (first == "").any():
            cells = cells.filter(pl.any_horizontal(pl.all().str.strip_chars() != ""))
        self.cells, self.n_rows = cells, cells.height
        self.likely_decimal: str | None = "."

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        cells = self.cells.select(self.select(names))
        # Most columns are plain numbers, and Polars converts those side by side.
        quick = cells.select(pl.all().cast(pl.Float64, strict=False))
        return pl.DataFrame([self._typed(*pair) for pair in zip(cells, quick, strict=True)])

    def _typed(self, cells: pl.Series, numbers: pl.Series) -> pl.Series:
        if cells.name in self.text:
            cells = cells.str.strip_chars()
            return cells.set(cells == "", None)
        if numbers.null_count() > cells.null_count() or self.likely_decimal != ".":
            cells = cells.str.strip_chars().str.replace(r"^\u2212(\d)", "-${1}")  # a typeset minus sign
            cells = cells.set(cells.is_in(_MISSING).fill_null(False), None)
            numbers = self._numbers(cells)
        if numbers.null_count() > cells.null_count():
            dates = cells.str.to_date("%Y-%m-%d", strict=False)
            # Otherwise labels; a stray one among numbers is reported where the column is used.
            is_date = dates.null_count() == cells.null_count() and (cells.str.len_bytes() == 10).all()
            return dates if is_date and dates.n_unique() > self.most_date_labels else cells
        whole = (numbers == numbers.round()).all() and (numbers.abs() < 2**53).all()
        return numbers.cast(pl.Int64) if whole else numbers

    def _numbers(self, cells: pl.Series) -> pl.Series:
        """Read numbers under whichever decimal mark fits every cell."""
        readings = {}
        for mark, other in {".": ",", ",": "."}.items():
            if self.decimal in (None, mark):
                grouped = cells.str.contains(
                    rf"^[+-]?[1-9]\d{{0,2}}([{other} \u00a0\u202f]\d{{3}})+([{mark}]\d*)?$"
                )
                plain = cells.str.replace_all(rf"[{other} \u00a0\u202f]", "").zip_with(grouped, cells)
                plain = plain.set(plain.str.contains(other, literal=True).fill_null(False), None)
                readings[mark] = plain.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        fewest = min(reading.null_count() for reading in readings.values())
        first, *others = (reading for reading in readings.values() if reading.null_count() == fewest)
        if others and fewest == cells.null_count() and not first.equals(others[0]):
            example = cells.filter(first != others[0])[0]
            if "," not in example and self.likely_decimal == ".":
                return first
            agreed = self._decimal_elsewhere()
            if agreed is None:
                raise DataError(
                    f"In {self.path}, {example!r} in column `{cells.name}` could hold a decimal mark or a "
                    'thousands separator. Set decimal="." or decimal=",".'
                )
            return readings[agreed]
        return first

    def _decimal_elsewhere(self) -> str | None:
        """The decimal mark that the file's unambiguous numbers agree on."""
        marks = [
            mark
            for mark in ".,"
            if any(
                c.str.contains(rf"^\s*[+-]?(\d*[{mark}](\d\d?|\d{{4,}})|0[{mark}]\d+)\s*$").any()
                for c in self.cells
            )
        ]
        return marks[0] if len(marks) == 1 else None


def _score(cells: Sequence[str | None], wanted: Collection[str]) -> tuple[int, int]:
    """How well a row would serve as the header: the wanted names that it holds, or else its width."""
    names = {fold(cell) for cell in cells if cell and cell.strip()}
    found = len(names & set(map(fold, wanted)))
    return found, 0 if found else len(names)


def read_delimited(
    path: Path,
    wanted: Collection[str],
    text: Collection[str],
    separator: str | None,
    decimal: str | None,
    header_row: int | None,
) -> DataSource:
    """Read a CSV or TSV file. The header is the first row that holds the wanted columns."""
    content = read_text(path, MAX_TEXT_BYTES, "Convert it to Parquet.").encode()
    content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content
    top = list(islice(io.BytesIO(content), max(_HEADER_SEARCH, header_row or 0)))
    with reading(path, [csv.Error]):
        candidates = [
            (next(csv.reader([line.decode()], delimiter=mark, skipinitialspace=True), []), mark, row)
            for row, line in enumerate(top)
            for mark in ([separator] if separator else SEPARATORS)
            if header_row in (None, row + 1)
        ]
    if not candidates:
        raise DataError(f"{path} has no header row. Check the file and any header_row setting.")
    header, mark, row = max(candidates, key=lambda candidate: _score(candidate[0], wanted))
    content = content[sum(map(len, top[: row + 1])) :]
    schema = {str(position): pl.String for position in range(len(header))}
    try:
        cells = pl.read_csv(content, has_header=False, separator=mark, schema=schema, raise_if_empty=False)
        regular = _is_regular(content, cells, mark)
    except pl.exceptions.PolarsError:
        regular = False
    if not regular:
        rows = _checked_rows(path, content.decode(), mark, len(header), row + 1)
        cells = pl.DataFrame(rows, schema, orient="row")
    source = SheetSource(path, header, cells, text, decimal)
    mark_used = decimal or (
        source.cells.height and SheetSource(path, header, cells.head(1000), text, None)._decimal_elsewhere()
    )
    source.likely_decimal = decimal or (None if mark == ";" or mark_used == "," else ".")
    source.notes = (
        f"Read {count(source.n_rows, 'row')} from {path.name}: separator {SEPARATORS.get(mark, repr(mark))}, "
        f"decimal {'comma' if mark_used == ',' else 'point'}, header on line {row + 1}.",
    )
    return source


def _is_regular(body: bytes, cells: pl.DataFrame, mark: str) -> bool:
    """Whether every line had all its cells, simply quoted. Polars pads a short line without saying so."""
    blank_at_end = len(body[-1000:]) - len(body[-1000:].rstrip(b"\n")) - 1
    expected = (cells.height - max(blank_at_end, 0)) * (cells.width - 1)
    if b'"' in body:
        opened = body.startswith(b'"') + body.count(b'\n"') + body.count(f'{mark}"'.encode())
        stray = any(cells.select(pl.all().str.contains('"', literal=True).any()).row(0))
        if stray or body.count(b'"') != 2 * opened:
            return False
        expected += sum(cells.select(pl.all().str.count_matches(mark, literal=True).sum()).row(0))
    return body.count(mark.encode()) == expected and not body.endswith(mark.encode())


def _checked_rows(path: Path, body: str, mark: str, width: int, skipped: int) -> list[list[str]]:
    reader = csv.reader(io.StringIO(body), delimiter=mark, skipinitialspace=True)
    rows = []
    with reading(path, [csv.Error]):
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                continue
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                raise DataError(
                    f"Line {reader.line_num + skipped:,} of {path} has {count(len(cells), 'cell')}, but "
                    f"the header has {width}. The file may be cut off, or hold a footnote or an unquoted "
                    "separator. Mend or remove that line."
                )
            rows.append(cells[:width])
    return rows


def read_text(path: Path, most: int, remedy: str) -> str:
    """A text file, or a gzip of one, in UTF-8, UTF-16 or Windows-1252."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path, [EOFError, zlib.error, ValueError]), opener(path, "rb") as file:
        # In pieces, because one read reserves all the memory that it is allowed.
        pieces = iter(partial(file.read, _PIECE_BYTES), b"")
        content = b"" if path.stat().st_size > most else b"".join(islice(pieces, most // _PIECE_BYTES + 1))
        if max(len(content), path.stat().st_size) > most:
            raise DataError(f"{path} holds more than {most >> 20:,} MiB of text. {remedy}")
    best = charset_normalizer.from_bytes(
        content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=float("inf")
    ).best()
    if best is None:
        raise DataError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(best)


def read_excel(
    path: Path,
    wanted: Collection[str],
    text: Collection[str],
    sheet: str | None,
    decimal: str | None,
    header_row: int | None,
) -> DataSource:
    """Read the one sheet of a workbook that holds the wanted columns."""
    import fastexcel

    with reading(path, [fastexcel.FastExcelError]):
        book = fastexcel.read_excel(path)
        headers = {}
        for name in [sheet] if sheet else book.sheet_names:
            top = book.load_sheet(
                name, header_row=None, skip_rows=0, n_rows=header_row or _HEADER_SEARCH, dtypes="string"
            )
            rows = [
                (_score(r, wanted), -i)
                for i, r in enumerate(top.to_polars().rows())
                if header_row in (None, i + 1)
            ]
            if rows:
                headers[name] = max(rows)
        if not headers:
            raise DataError(f"{path} has no header row. Check the file and any header_row setting.")
        name = max(headers, key=lambda name: headers[name][0])
        rivals = [other for other, (score, _) in headers.items() if score[0] and score == headers[name][0]]
        if len(rivals) > 1:
            raise DataError(
                f"Several sheets of {path} hold the study's columns: {rivals}. Choose one with sheet=."
            )
        row = -headers[name][1]
        whole = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
        # Reading a number as text rounds it, so take numeric cells from a numeric reading.
        exact = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float").to_polars()
    cells = pl.DataFrame(
        numbers.cast(pl.String).zip_with(
            (numbers != numbers.round()).fill_null(False)
            & texts.cast(pl.Float64, strict=False).is_not_null(),
            texts.str.strip_suffix(" 00:00:00"),  # a date
        )
        for texts, numbers in zip(whole, exact, strict=True)
    )
    source = SheetSource(path, [cell or "" for cell in whole.row(row)], cells.slice(row + 1), text, decimal)
    source.most_date_labels = 0
    source.notes = (
        f"Read {count(source.n_rows, 'row')} from {path.name}: sheet {name!r}, header on row {row + 1}.",
    )
    return source
