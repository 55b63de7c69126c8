"""Read a whole table, to make another from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from counterpoise.errors import EXAMPLE, DataError, count
from counterpoise.reading.files import open_source
from counterpoise.reading.sources import DataSource
from counterpoise.reading.values import is_text
from counterpoise.result import Array


def read_table(
    data: Any, needed: Sequence[str], id: str | None, only: Sequence[str] | None = None
) -> pl.DataFrame:
    """The needed columns under the names given, and all or `only` some others. NaN becomes null."""
    source = open_source(data, needed, [id] if id else [])
    named = list(dict.fromkeys([*needed, *(only or ())]))
    spellings = {source.find(name): name for name in named}
    unique = [name for name, n in Counter(source.names).items() if name and n == 1]
    table = source.read(named if only is not None else [spellings.get(name, name) for name in unique])
    # The labels go no further than here, unless the caller has opened the source and hands them on.
    for own in () if isinstance(data, DataSource) else table:
        source.meaning(own.name, own.dtype).check_quantity()
    if table.is_empty():
        raise DataError("The data has no rows. Check the file, and any filter applied to it.")
    return pl.DataFrame([own.fill_nan(None) if own.dtype.is_float() else own for own in table])


def refuse_people(ids: pl.Series, fault: str, remedy: str) -> None:
    """Refuse a fault that some people have."""
    if len(ids):
        raise DataError(
            f"For {count(ids.n_unique(), 'person', 'people')}{EXAMPLE}, {fault}. {remedy}.",
            f"person {ids[0]}",
        )


def person_numbers(ids: pl.Series) -> Array:
    """Number people from 0, in the order of their ids."""
    ranks = (ids.cast(pl.String) if is_text(ids.dtype) else ids).rank("dense")
    return ranks.to_numpy().astype(np.intp) - 1
