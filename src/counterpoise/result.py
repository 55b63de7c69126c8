"""How a result prints, in a terminal and in a notebook."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

Array = NDArray[Any]

Z_95 = float(ndtri(0.975))
_ROWS_SHOWN = 40


class Result:
    """An immutable result with a title, a table and notes on what was done.

    A subclass sets `heading`, `rows` and `remarks`, or overrides the properties that read them.
    """

    @property
    def title(self) -> str:
        """What the table holds."""
        return str(vars(self)["heading"])

    @property
    def table(self) -> pl.DataFrame:
        """The result as a Polars DataFrame."""
        return self._table.clone()  # Polars frames can be edited in place

    @property
    def _table(self) -> pl.DataFrame:
        return cast(pl.DataFrame, vars(self)["rows"])

    @property
    def notes(self) -> tuple[str, ...]:
        """What was counted, left out or assumed on the way."""
        return tuple(vars(self).get("remarks", ()))

    def to_pandas(self) -> Any:
        """The table as a pandas DataFrame."""
        import pandas

        return pandas.DataFrame({column.name: column.to_numpy() for column in self.table})

    def _shown(self) -> pl.DataFrame:
        return self.table

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A {type(self).__name__} cannot be changed.")

    def __repr__(self) -> str:
        table, notes = self._abridged()
        wrapped = [textwrap.fill(printable(note), 100, subsequent_indent="  ") for note in notes]
        title = "\n".join(printable(line) for line in self.title.splitlines())
        return "\n\n".join(part for part in (title, text_table(table), "\n".join(wrapped)) if part)

    def _repr_html_(self) -> str:
        table, notes = self._abridged()
        title = html.escape(self.title).replace("\n", "<br>")
        paragraphs = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        # The classes stop notebooks from typesetting a label that holds dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{title}</b>{html_table(table)}{paragraphs}</div>'
        )

    def _abridged(self) -> tuple[pl.DataFrame, tuple[str, ...]]:
        table = self._shown()
        hidden = table.height - _ROWS_SHOWN
        more = (f"{hidden:,} more rows are in .table.",) if hidden > 0 else ()
        return table.head(_ROWS_SHOWN), (*more, *self.notes)


@dataclass(frozen=True, eq=False, repr=False)
class Table(Result):
    """A result that is no more than its table and notes."""

    heading: str
    rows: pl.DataFrame
    remarks: Sequence[str] = ()


def with_keys(keys: Sequence[pl.Series], table: pl.DataFrame) -> pl.DataFrame:
    """Put columns named by the user in front of a table. One that clashes gains an underscore."""
    taken = set(table.columns)
    named = []
    for key in keys:
        name = key.name
        while name in taken:
            name += "_"
        taken.add(name)
        named.append(key.alias(name))
    return pl.DataFrame([*named, *table])


def estimates(
    terms: Sequence[str], estimate: Array, std_error: Array, *, ratio: bool = False
) -> pl.DataFrame:
    """The standard table of estimates, with normal 95% intervals. NaN becomes null.

    With `ratio`, the inputs are logarithms: the estimate and interval are exponentiated, and the
    standard error stays on the log scale.
    """
    scale = np.exp if ratio else np.asarray
    with np.errstate(all="ignore"):
        columns = {
            "estimate": scale(estimate),
            "std_error": std_error,
            "conf_low": scale(estimate - Z_95 * std_error),
            "conf_high": scale(estimate + Z_95 * std_error),
            "p_value": 2 * ndtr(-np.abs(estimate / std_error)),
        }
    return pl.DataFrame({"term": pl.Series(terms, dtype=pl.String), **columns}, nan_to_null=True)


def printable(text: str) -> str:
    """Spell out control characters, so that a label cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def cell(value: object) -> str:
    """One table cell as text."""
    if value is None:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.5g}"
    return printable(str(value))


def text_table(table: pl.DataFrame) -> str:
    """A table in aligned plain text, with no label cut short."""
    if table.is_empty():
        return ""
    columns = []
    for column in table:
        cells = [printable(column.name), *map(cell, column)]
        width = max(map(len, cells))
        columns.append([c.rjust(width) if column.dtype.is_numeric() else c.ljust(width) for c in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def html_table(table: pl.DataFrame) -> str:
    """A table in HTML, with every cell escaped."""
    if table.is_empty():
        return ""
    styles = ["" if kind.is_numeric() else ' class="text" style="text-align:left"' for kind in table.dtypes]

    def line(tag: str, values: Sequence[object]) -> str:
        cells = (f"<{tag}{s}>{html.escape(cell(v))}</{tag}>" for s, v in zip(styles, values, strict=True))
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in table.iter_rows())
    return f"<table><thead>{line('th', table.columns)}</thead><tbody>{body}</tbody></table>"
