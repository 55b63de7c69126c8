"""How a result prints, in a terminal and in a notebook."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from counterpoise.errors import printable

Array = NDArray[Any]

Z_95 = float(ndtri(0.975))
LEAST_P = 1e-300  # a smaller p-value may have underflowed to 0
_ROWS_SHOWN = 40
_INTERVAL = ("estimate", "odds_ratio", "observed", "std_error", "conf_low", "conf_high")


class Result:
    """An immutable result with a title, a table and notes on what was done.

    A subclass sets `_heading`, `_rows` and `_remarks`, or overrides the properties that read them.
    """

    @property
    def title(self) -> str:
        """What the table holds."""
        return str(vars(self)["_heading"])

    @property
    def table(self) -> pl.DataFrame:
        """The result as a Polars DataFrame."""
        return self._table.clone()  # Polars frames can be edited in place

    @property
    def _table(self) -> pl.DataFrame:
        return cast(pl.DataFrame, vars(self)["_rows"])

    @property
    def notes(self) -> tuple[str, ...]:
        """What was counted, left out or assumed on the way."""
        return tuple(vars(self).get("_remarks", ()))

    def to_pandas(self) -> Any:
        """The table as a pandas DataFrame."""
        import pandas

        return pandas.DataFrame({column.name: column.to_numpy() for column in self.table})

    def summary(self) -> pl.DataFrame:
        """The rows and columns that are printed."""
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
        table = self.summary()
        hidden = table.height - _ROWS_SHOWN
        more = (f"{hidden:,} more rows are in .table.",) if hidden > 0 else ()
        return table.head(_ROWS_SHOWN), (*more, *self.notes)


@dataclass(frozen=True, eq=False, repr=False)
class Table(Result):
    """A result that is no more than its table and notes."""

    _heading: str
    _rows: pl.DataFrame
    _remarks: Sequence[str] = ()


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
    return estimates_table(terms, **columns)


def estimates_table(
    terms: Sequence[str], estimate: Array, std_error: Array, **interval: Array
) -> pl.DataFrame:
    """Estimates with their `conf_low`, `conf_high` and `p_value`. NaN becomes null."""
    columns = {"term": pl.Series(terms, dtype=pl.String), "estimate": estimate, "std_error": std_error}
    return pl.DataFrame(columns | interval, nan_to_null=True)


def cell(value: object, digits: int = 5) -> str:
    """One table cell as text."""
    if value is None:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"
    return printable(str(value).removesuffix(" 00:00:00" if isinstance(value, datetime) else ""))


def p_text(p: float | None, digits: int = 5) -> str:
    """A p-value as text, which is never 0."""
    return f"<{LEAST_P:g}" if p is not None and p < LEAST_P else cell(p, digits)


def text_table(table: pl.DataFrame) -> str:
    """A table in aligned plain text, with no label cut short."""
    if table.is_empty():
        return ""
    columns = []
    for column in table:
        cells = [
            printable(column.name),
            *map(p_text if column.name == "p_value" and column.dtype.is_float() else cell, column),
        ]
        width = max(map(len, cells))
        columns.append([c.rjust(width) if column.dtype.is_numeric() else c.ljust(width) for c in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def html_table(table: pl.DataFrame, headers: Sequence[str] | None = None, digits: int = 5) -> str:
    """A table in HTML, with every cell escaped."""
    if table.is_empty():
        return ""
    styles = [
        ""
        if own.dtype.is_numeric()
        else (f' class="text{" short" * (max(len(cell(v)) for v in own) < 25)}" style="text-align:left"')
        for own in table
    ]

    def line(tag: str, texts: Sequence[str]) -> str:
        cells = (
            f"<{tag}{style}>{html.escape(text)}</{tag}>" for style, text in zip(styles, texts, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(
        line("td", row) for row in zip(*(_aligned(column, table, digits) for column in table), strict=True)
    )
    head = line("th", [printable(header) for header in headers or table.columns])
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"


def _aligned(column: pl.Series, table: pl.DataFrame, digits: int) -> list[str]:
    """A column's cells, with the same decimals in each where that loses little."""
    keeps = column.name in _INTERVAL and "conf_high" in table.columns
    like = table["conf_high"] if keeps and table["conf_high"].count() else column
    sizes = np.abs(like.drop_nulls().to_numpy()) if column.dtype.is_float() else np.empty(0)
    sizes = sizes[np.isfinite(sizes) & (sizes > 1e-12)]
    if column.name == "p_value":
        return [cell(p) if p is None else "<0.001" if p < 0.001 else f"{p:.3f}" for p in column]
    if not len(sizes) or not 1e-4 < sizes.max() < 1e12 or not (sizes % 1).any():
        return [cell(value, 12 if len(sizes) and sizes.max() >= 1 else digits) for value in column]
    decimals = int(
        np.clip(
            digits - 1 - np.floor(np.log10(np.quantile(sizes, 0.25))), 0, digits + (sizes.max() < 0.02) * 2
        )
    )
    if (
        keeps
        and (widths := (table["conf_high"] - table["conf_low"]).drop_nulls().drop_nans().to_numpy()).any()
    ):
        decimals = int(
            np.clip(1 - np.floor(np.log10(np.quantile(widths[widths > 0], 0.25))), decimals, max(decimals, 4))
        )
    # A small coefficient must not be rounded away.
    return [
        cell(value, 2)
        if value is None or (keeps and 0 < abs(value) < 10 ** (0.5 - decimals))
        else f"{value:z,.{decimals}f}"
        for value in column
    ]
