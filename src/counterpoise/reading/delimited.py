"""CSV and other delimited text. Polars parses the body, and only the columns that are used."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import polars as pl

from counterpoise.errors import DataError, count
from counterpoise.reading.cells import (
    MISSING,
    decimal_mark,
    is_exact,
    is_plain,
    narrowed,
    read_dates,
    read_numbers,
    tidy,
)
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
from counterpoise.reading.sources import has, reading
from counterpoise.reading.text import read_utf8

SEPARATORS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe", " ": "space"}
MAX_TEXT_BYTES = 2 << 30
_MOST_DATE_LABELS = 50  # a few dates may well be the names of waves or batches
_SAMPLE_ROWS = 1000
_SPARE_CELLS = 64  # how many empty cells may trail a line
# Polars pads a short line and cuts a long one without saying so. Every line is therefore given this as
# one more cell, and a line is whole if that cell lands just past the last column.
_END = "\x03"
_QUOTED_NAMES = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # as R's write.table begins


class Header(NamedTuple):
    """The column names, what separates them, and the lines that they are on, counted from 1."""

    names: list[str]
    mark: str
    first_line: int
    last_line: int


def read_delimited(
    path: Path,
    wanted: Collection[str],
    text: Collection[str],
    separator: str | None,
    decimal: str | None,
    header_row: int | None,
) -> DelimitedSource:
    """Read a CSV or TSV file. The header is the first row that holds the wanted columns."""
    content = _with_plain_line_ends(read_utf8(path, MAX_TEXT_BYTES, "Convert it to Parquet."))
    top = [line.decode() for line in islice(io.BytesIO(content), (header_row or 0) + HEADER_SEARCH)]
    with reading(path, [csv.Error]):
        header = _find_header(top, wanted, separator, header_row)
        if header is None:
            raise no_header(path)
        mark = header.mark
        tail = content[_start_of_last_lines(content) :].decode().split("\n")
        tail = tail[header.last_line :] if len(tail) <= FOOTER_SEARCH else tail
        # Lines that end a quoted cell must not be taken for notes.
        last_rows = [[line, line] if line.count('"') % 2 else _cells(line, mark) for line in tail]
    kept = len(tail) - footer_length(last_rows, len(header.names))
    refuse_totals(last_rows[:kept], path)
    if mark != " " and any(re.search(f'{re.escape(mark)} +"|" +{re.escape(mark)}', line) for line in top):
        content = re.sub(rb' *("[^"]*(?:""[^"]*)*") *', rb"\1", content)  # Polars takes no padding there
    source = DelimitedSource(path, header, content, len(tail) - kept, text, decimal, wanted)
    source.notes = (
        f"Read {count(source.n_rows, 'row')} from {path.name}: separator {SEPARATORS.get(mark, repr(mark))}, "
        f"decimal {'comma' if source.seen_decimal == ',' else 'point'}, header on line {header.first_line}.",
        *footer_note(last_rows[kept:]),
    )
    return source


def _with_plain_line_ends(content: bytes) -> bytes:
    """Text in which every line, the last included, ends with a line feed alone."""
    if b"\r" in content:
        start = content[: 1 << 20]
        content = content.replace(b"\r", b"\n" if start.count(b"\r") > 3 * start.count(b"\n") else b"")
    return content + b"\n" if content and not content.endswith(b"\n") else content


def _start_of_last_lines(content: bytes, lines: int = FOOTER_SEARCH) -> int:
    """Where the last lines begin. The nothing after the last line feed counts as one."""
    position = len(content)
    for _ in range(lines + 1):
        if (position := content.rfind(b"\n", 0, position)) < 0:
            break
    return position + 1


def _cells(line: str, mark: str) -> list[str]:
    return next(csv.reader([line], delimiter=mark, skipinitialspace=mark != " "), [])


def _find_header(
    top: Sequence[str], wanted: Collection[str], separator: str | None, header_row: int | None
) -> Header | None:
    candidates = []
    for row, line in enumerate(top):
        if header_row in (None, row + 1):
            for mark in separator or [m for m in SEPARATORS if m != " " or _QUOTED_NAMES.fullmatch(line)]:
                reader = csv.reader(top[row:], delimiter=mark, skipinitialspace=mark != " ")
                candidates.append(Header(next(reader), mark, row + 1, row + reader.line_num))
    best = max(candidates, key=lambda header: header_score(header.names, wanted), default=None)
    if best is None or not best.names:
        return None
    # Without wanted names, the wider rows under R's header would outscore it.
    for header in (own for own in candidates if own.mark == best.mark and own.first_line <= best.first_line):
        if (header is best or not wanted) and _has_row_names(header, top):
            return header._replace(names=["", *header.names])
    return best


def _has_row_names(header: Header, top: Sequence[str]) -> bool:
    """Whether lines begin with a quoted row number that has no name above it, as R writes them."""
    lines = [line for line in top[header.last_line :] if line.strip()]
    if not all(re.match(r'"\d+"', line) for line in lines) or not top[header.first_line - 1].startswith('"'):
        return False
    rows = [_cells(line, header.mark) for line in lines]
    one_more = all(len(row) == len(header.names) + 1 for row in rows)
    return one_more and any(row[-1] for row in rows) and len({row[0] for row in rows}) == len(rows)


class DelimitedSource(SheetSource):
    """The text is kept, and a column is parsed when it is first used."""

    def __init__(
        self,
        path: Path,
        header: Header,
        content: bytes,
        footer: int,
        text: Collection[str],
        decimal: str | None,
        wanted: Collection[str],
    ) -> None:
        self.path, self.header, self.text, self.decimal = path, header, text, decimal
        self.names, self.width = [name.strip() for name in header.names], len(header.names)
        mark = header.mark.encode()
        # Where no cell opens with a quotation mark, one is just a character, as in 5'10".
        quote = content.find(b'"')
        opening = re.compile(rb'"(?<![^\n ' + re.escape(mark) + rb']")')
        self.quoted = quote >= 0 and opening.search(content, quote) is not None
        if footer > 1:
            content = content[: _start_of_last_lines(content, footer - 1)]
        self.content = content.replace(b"\n", mark + _END.encode() + b"\n")
        self._kept: pl.Series | None = None

        self.sample = self._run(self._scan().head(_SAMPLE_ROWS))
        self.seen_decimal = decimal or decimal_mark(self.sample)
        self.likely_decimal = decimal or (None if header.mark == ";" or self.seen_decimal == "," else ".")
        # One pass serves both to check the lines and to parse the columns that will be asked for.
        first = self._parse([name for name in wanted if has(self, name)], with_end=True)
        self._kept = self._rows_with_data(first)
        first = first if self._kept is None else first.filter(self._kept)
        self._parsed, self.n_rows = {cells.name: cells for cells in first}, first.height

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        if new := [name for name in names if self._key(name) not in self._parsed]:
            self._parsed |= {cells.name: cells for cells in self._parse(new)}
        return pl.DataFrame([self._typed(self._parsed[self._key(name)].alias(name)) for name in names])

    def _key(self, name: str) -> str:
        return str(self.names.index(self.find(name)))

    def _scan(self, numeric: Collection[str] = (), spare: int = 0) -> pl.LazyFrame:
        """The body, with columns named by their position."""
        keys = map(str, range(self.width + 1 + spare))
        schema: Mapping[str, type[pl.DataType]] = {k: pl.Float64 if k in numeric else pl.String for k in keys}
        marks = {key: self.sample[key].filter(self.sample[key].is_in(MISSING[1:])) for key in numeric}
        return pl.scan_csv(
            self.content,
            has_header=False,
            separator=self.header.mark,
            quote_char='"' if self.quoted else None,
            skip_lines=self.header.last_line,
            schema=schema,
            null_values={key: own[0] for key, own in marks.items() if len(own)},
            truncate_ragged_lines=True,
            missing_columns="insert",
            extra_columns="ignore",
            raise_if_empty=False,
        )

    def _run(self, query: pl.LazyFrame) -> pl.DataFrame:
        try:
            return query.collect()
        except pl.exceptions.PolarsError:
            mark, end = re.escape(self.header.mark.encode()), _END.encode()
            cell = rb'(?:"[^"]*+(?:""[^"]*+)*+"|[^"\n' + mark + rb"]*+)"
            whole = re.compile(rb"(?:[^\n]*\n){%d}(?:%s[\n%s])*+" % (self.header.last_line, cell, mark))
            sound = whole.match(self.content)
            line = self.content.count(end + b"\n", 0, sound.end() if sound else 0) + 1
            raise DataError(
                f"Line {line:,} of {self.path} has a quotation mark that is not closed, or is in the middle "
                'of a cell. Put that cell in quotes and double the mark, as in "5"" nail".'
            ) from None

    def _parse(self, names: Sequence[str], *, with_end: bool = False) -> pl.DataFrame:
        """Columns as numbers where every cell is a plain one, and otherwise as text."""
        keys = list(dict.fromkeys(map(self._key, names)))
        texts = {self._key(name) for name in names if name in self.text}
        numeric = [key for key in keys if key not in texts and self._starts_plainly(self.sample[key])]
        columns = [pl.col(key) for key in keys]
        if with_end:
            columns.append(pl.col(str(self.width)).eq_missing(_END).alias("whole"))
            columns += [] if keys else [pl.col("0")]
        frame = None
        with suppress(pl.exceptions.PolarsError):  # a later cell may be no number
            frame = self._scan(numeric).select(columns).collect() if numeric else None
        if frame is None or not all(is_exact(frame[key]) for key in numeric):
            frame = self._run(self._scan().select(columns))
        return frame if self._kept is None else frame.filter(self._kept)

    def _starts_plainly(self, cells: pl.Series) -> bool:
        numbers = cells.filter(~cells.is_in(MISSING)).cast(pl.Float64, strict=False)
        return self.likely_decimal == "." and not numbers.null_count()  # otherwise a point may group digits

    def _rows_with_data(self, parsed: pl.DataFrame) -> pl.Series | None:
        """Which rows are not empty, or None if all. A line with too few or too many cells is refused."""
        others = parsed.drop("whole")
        empty = pl.all_horizontal(
            pl.col(key).is_null() if kind.is_float() else pl.col(key).fill_null("").str.strip_chars() == ""
            for key, kind in others.schema.items()
        )
        if parsed["whole"].all() and any(c.dtype.is_float() and not c.null_count() for c in others):
            return None
        doubtful = parsed.select(~pl.col("whole") | empty).to_series()
        if not doubtful.any():
            return None
        cells = [pl.col(str(position)) for position in range(self.width + 1 + _SPARE_CELLS)]
        lines = self._run(
            self._scan(spare=_SPARE_CELLS)
            .with_row_index("row")
            .filter(pl.col("row").is_in(doubtful.arg_true().implode()))
            .select(
                "row",
                length=pl.coalesce(pl.when(cell == _END).then(i) for i, cell in enumerate(cells)),
                filled=pl.max_horizontal(
                    0,
                    *(pl.when(c.str.strip_chars(f" \t{_END}") != "").then(i) for i, c in enumerate(cells, 1)),
                ),
            )
        )
        short = (pl.col("filled") > 0) & (pl.col("length") < self.width)
        for row, length, _ in lines.filter(short | (pl.col("filled") > self.width)).head(1).rows():
            raise self._ragged(row, length)
        return pl.repeat(True, parsed.height, eager=True).scatter(lines.filter(filled=0)["row"], False)

    def _ragged(self, row: int, length: int | None) -> DataError:
        breaks = self._run(self._scan().head(row).select(pl.all().str.count_matches("\n").sum()))
        line = self.header.last_line + row + 1 + sum(breaks.row(0))
        return DataError(
            f"Line {line:,} of {self.path} has {count(length, 'cell') if length else 'many more cells'}, but "
            f"the header has {self.width}. The file may be cut off, or hold a footnote or an unquoted "
            "separator. Mend or remove that line."
        )

    def _typed(self, cells: pl.Series) -> pl.Series:
        if cells.dtype.is_float():
            return narrowed(cells)
        if self.quoted and not is_plain(cells):
            cells = cells.str.replace_all(self.header.mark + _END, "", literal=True)
            cells = cells.str.replace(r'^ +"([^"]+)" *$', "${1}")  # padded further down than the top
        if cells.name in self.text:
            return tidy(cells)
        cells = tidy(cells, self.missing_marks(cells.name))
        numbers = read_numbers(cells, self.decimal, self._settle_decimal, self.path)
        if numbers is not None:  # long codes would run together as numbers
            return narrowed(numbers) if is_exact(numbers) or not cells.str.contains(r"^\d+$").all() else cells
        dates = read_dates(cells)
        # Otherwise labels; a stray one among numbers is reported where the column is used.
        return dates if dates is not None and dates.n_unique() > _MOST_DATE_LABELS else cells

    def _settle_decimal(self, example: str) -> str | None:
        if "," not in example and self.likely_decimal == ".":
            return "."
        return self.seen_decimal or decimal_mark(self._run(self._scan()))
