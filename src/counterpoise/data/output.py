"""Write a file whole or not at all, and keep text as text."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import polars as pl

from counterpoise.data.scratch import exit_on_termination, writing
from counterpoise.errors import DataError

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)

_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


def refuse_overwriting(path: Path, inputs: Collection[Path]) -> None:
    """Never write over what was read."""
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise DataError(
            f"{path} is an input of this analysis, and would be overwritten. Choose another path."
        )


@contextmanager
def replacing(path: str | os.PathLike[str], inputs: Collection[Path] = ()) -> Iterator[Path]:
    """A path to write to, in a private folder. The file takes the place of `path` only if all goes well."""
    target = Path(path).expanduser()
    refuse_overwriting(target, inputs)
    with (
        exit_on_termination(),
        writing(target),
        tempfile.TemporaryDirectory(prefix=".counterpoise-", dir=target.parent) as folder,
    ):
        yield Path(folder) / target.name
        (Path(folder) / target.name).replace(target)


def for_spreadsheets(frame: Frame) -> Frame:
    """Put an apostrophe before any label that a spreadsheet would run as a formula."""
    texts = pl.selectors.string(include_categorical=True) | pl.selectors.enum()
    safe = frame.with_columns(texts.cast(pl.String).str.replace(_FORMULA_START, "'${1}"))
    names = pl.Series(frame.collect_schema().names())
    return safe.rename(dict(zip(names, names.str.replace(_FORMULA_START, "'${1}"), strict=True)))
