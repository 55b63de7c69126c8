"""Stata, SAS and SPSS files. A column is read when it is first used."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from counterpoise.reading.cells import tidy
from counterpoise.reading.sources import DataSource, check_unchanged, has, reading, stamp
from counterpoise.reading.text import as_utf8

READERS = {
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".sav": "read_sav",
    ".zsav": "read_sav",
}
_DAY, _SECOND = 86_400_000, 1000  # in milliseconds
_1960, _1582 = datetime(1960, 1, 1), datetime(1582, 10, 14)
_WIDTH = r"\d*(\.\d*)?"
# pyreadstat converts only the display formats that it lists, and leaves other dates as plain numbers.
# Each rule is a family of formats, what it shows, the unit of the stored number, and its origin.
_Rules = Sequence[tuple[str, str, int, datetime]]
_STATA: _Rules = [
    (r"%-?t?d.*", "date", _DAY, _1960),
    (r"%-?tc[Hh]{2}[:.Mm]+[:.Ss]*_?[ap.m]*", "time", 1, _1960),
    (r"%-?tc.*", "datetime", 1, _1960),
]
_SAS: _Rules = [
    (
        r"(DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|NLDATM[A-Z]*|[BE]8601(D[NTXZ]|LX)"
        rf"|IS8601D[NTZ]|[A-Z]{{3}}DFDT){_WIDTH}",
        "datetime",
        _SECOND,
        _1960,
    ),
    (
        rf"(TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|NLTIM[A-Z]*|([BE]|IS)8601(T[MXZ]|LZ)){_WIDTH}",
        "time",
        _SECOND,
        _1960,
    ),
    (
        r"(DATE|DAY|DOWNAME|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|JULDAY|JULIAN|PDJUL[GI]|MONNAME"
        r"|MONTH|MONYY|QTRR?|WEEKDAT[EX]|WEEKDAY|WEEK[UVW]|WORDDAT[EX]|YEAR|YYMON|YYWEEK[UVW]|NLDATE[A-Z]*"
        rf"|([BE]|IS)8601DA|[A-Z]{{3}}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)|MINGUO|NENGO|HDATE|HEBDATE){_WIDTH}",
        "date",
        _DAY,
        _1960,
    ),
]
_SPSS: _Rules = [
    (rf"(DATETIME|YMDHMS){_WIDTH}", "datetime", _SECOND, _1582),
    (rf"([AEJS]?DATE|QYR|MOYR|WKYR){_WIDTH}", "date", _SECOND, _1582),
    (rf"[DM]?TIME{_WIDTH}", "time", _SECOND, _1582),
]
_RULES = {"read_dta": _STATA, "read_sas7bdat": _SAS, "read_xport": _SAS, "read_sav": _SPSS}


class StatisticalSource(DataSource):
    """Value labels are kept beside the codes: applying them would turn a 0/1 treatment into text."""

    in_memory = False

    def __init__(self, path: Path, wanted: Collection[str], ids: Collection[str]) -> None:
        self.path, self.reader, self.stamp = path.resolve(), READERS[path.suffix.lower()], stamp(path)
        self.ids, self.columns = ids, dict[str, pl.Series]()
        _, metadata = self._read(metadataonly=True)
        self.names, self.formats = metadata.column_names, metadata.original_variable_types
        self.value_labels = metadata.variable_value_labels
        self.variable_labels = {
            name: self._decoded(label) for name, label in metadata.column_names_to_labels.items() if label
        }
        # A transport file does not state its length.
        self.n_rows = self.read([name for name in wanted if has(self, name)] or self.names[:1]).height

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        if new := sorted({self.find(name) for name in names} - self.columns.keys()):
            self.columns |= {own.name: self._typed(own) for own in self._read(usecols=new)[0]}
        columns = [self.columns[self.find(name)].alias(name) for name in names]
        return pl.DataFrame([_whole(own) if own.name in self.ids else own for own in columns])

    def _read(self, **options: Any) -> tuple[pl.DataFrame, Any]:
        import pyreadstat

        check_unchanged(self.path, self.stamp)
        if self.reader == "read_xport":  # it states no encoding, and Latin-1 hands over its bytes as they are
            options["encoding"] = "ISO-8859-1"
        with reading(self.path, [pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError]):
            frame, metadata = getattr(pyreadstat, self.reader)(
                str(self.path), output_format="polars", disable_datetime_conversion=True, **options
            )
        return frame, metadata

    def _decoded(self, text: str) -> str:
        if self.reader != "read_xport" or text.isascii():
            return text
        return as_utf8(text.encode("latin-1"), self.path).decode()

    def _typed(self, column: pl.Series) -> pl.Series:
        if column.dtype == pl.String:
            labels = column.drop_nulls().unique()
            return tidy(column.replace(labels, [self._decoded(label) for label in labels]))
        form = self.formats.get(column.name) or ""
        for pattern, kind, unit, origin in _RULES[self.reader]:
            if re.fullmatch(pattern, form, re.IGNORECASE):
                milliseconds = (column.cast(pl.Float64) * unit).round().cast(pl.Int64, strict=False)
                if kind == "time":
                    return milliseconds.cast(pl.Duration("ms"))
                moments = (milliseconds + (origin - datetime(1970, 1, 1)).days * _DAY).cast(pl.Datetime("ms"))
                return moments.dt.date() if kind == "date" else moments
        return column


def _whole(ids: pl.Series) -> pl.Series:
    """These formats store whole numbers as decimals."""
    is_whole = ids.dtype.is_float() and ((ids % 1 == 0) & (ids.abs() < 2**63)).all()
    return ids.cast(pl.Int64) if is_whole else ids
