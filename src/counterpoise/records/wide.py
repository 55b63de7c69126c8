"""Stack a table that has a column for each visit."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl
import polars.selectors as cs

from counterpoise.data.stores import check_keys
from counterpoise.entry import public
from counterpoise.errors import DataError, OptionError, listing, suggest
from counterpoise.reading.files import open_source
from counterpoise.reading.values import is_text
from counterpoise.records.tables import read_table, refuse_people

_NUMBERED = re.compile(r"(.*?[^\d_. ])[_. ]?(\d+)")


def numbered_columns(names: Iterable[str]) -> dict[str, dict[int, list[str]]]:
    """The columns that end in a number, by their stem and by that number."""
    stems: dict[str, dict[int, list[str]]] = {}
    for name in names:
        # A separator shows where the stem ends, as in cd4_1.
        if match := re.fullmatch(r"(.+)[_. ](\d+)", name) or _NUMBERED.fullmatch(name):
            stems.setdefault(match[1], {}).setdefault(int(match[2]), []).append(name)
    return stems


@public
def from_wide(data: Any, stems: Sequence[str], *, id: str, time: str = "t") -> pl.DataFrame:
    """Turn a row for each person into a row for each person and visit.

    Parameters
    ----------
    data : table, path or DataFile
    stems : list of str
        The variables that have a column for each visit. ``"l"`` stands for `l_0`, `l_1` and so on, or for
        `l0` or `l.0`. Every other column is repeated on each row.
    id : str
        The column that identifies the person.
    time : str
        A name for the new column that holds the visit's number.

    Returns
    -------
    polars.DataFrame
        Visits at which all those variables are empty are left out.

    Examples
    --------
    >>> import counterpoise as cp, polars as pl
    >>> wide = pl.DataFrame({"id": [1, 2], "a_0": [0, 1], "a_1": [1, None]})
    >>> cp.from_wide(wide, ["a"], id="id").rows()
    [(1, 0, 0), (1, 1, 1), (2, 0, 1)]
    """
    stems = list(dict.fromkeys([stems] if isinstance(stems, str) else stems))
    source = open_source(data, [id], [id])
    table = read_table(source, [id], id)
    for name, dtype in table.schema.items():
        if source is not data or numbered_columns([name]).keys() & set(stems):
            source.meaning(name, dtype).check_quantity()
    check_keys(table[[id]])
    refuse_people(
        table[id].filter(table[id].is_duplicated()),
        f"`{id}` repeats",
        "A wide table has one row for each person",
    )
    if not stems or time in stems:
        raise OptionError(
            "Name the variables that have a column for each visit, and give time= another name."
        )
    if taken := [name for name in (time, *stems) if name in table.columns]:
        raise DataError(
            f"The table already has a column `{taken[0]}`. Rename it; if it is a visit's, end its name in "
            "that number."
        )
    found = {stem: _visits_of(stem, table) for stem in stems}
    for stem, visits in found.items():
        labels = [pair for own in visits.values() for pair in source.value_labels.get(own.name, {}).items()]
        if len(set(labels)) > len(dict(labels)):
            raise DataError(
                f"The codes of `{stem}` have different labels at different visits. Code every visit alike."
            )
    others = table.drop(cs.by_name([own.name for visits in found.values() for own in visits.values()]))
    pieces, people = [], []
    for visit in sorted({visit for visits in found.values() for visit in visits}):
        own = pl.DataFrame(
            [found[stem].get(visit, pl.repeat(None, table.height, eager=True)).alias(stem) for stem in stems]
        )
        seen = own.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
        people.append(np.flatnonzero(seen))
        pieces.append(others.with_columns(pl.lit(visit).alias(time)).hstack(own).filter(seen))
    return pl.concat(pieces, how="vertical_relaxed")[np.argsort(np.concatenate(people), kind="stable")]


def _visits_of(stem: str, table: pl.DataFrame) -> dict[int, pl.Series]:
    matches = [
        match for name in table.columns if (match := re.fullmatch(rf"{re.escape(stem)}[_. ]?(\d+)", name))
    ]
    matches = [
        match for match in matches if not match[0][len(stem)].isdigit()
    ] or matches  # il6 is no visit of il_1
    visits = {int(match[1]): table[match[0]] for match in matches}
    if not visits:
        raise DataError(
            f"No column is named like `{stem}_1` or `{stem}1`. "
            f"{suggest(stem, numbered_columns(table.columns))}"
        )
    if len(visits) < len(matches):
        raise DataError(
            f"Two columns are `{stem}` at one visit, among {listing([match[0] for match in matches])}. "
            "Rename one."
        )
    if len({own.dtype for own in visits.values()}) > 1:
        visits = {visit: own.cast(pl.String) if is_text(own.dtype) else own for visit, own in visits.items()}
    filled = {visit: own for visit, own in visits.items() if own.count()}
    if len({is_text(own.dtype) for own in filled.values()}) > 1:
        raise DataError(
            f"`{stem}` holds text at some visits and numbers at others. Correct or empty the cells that are "
            "not numbers."
        )
    return {
        visit: own if own.count() else pl.repeat(None, len(own), eager=True).alias(own.name)
        for visit, own in visits.items()
    }
