"""How plots look. Figures are made without pyplot, so no window opens and no global state changes."""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from counterpoise.errors import printable

BLUE, ORANGE, GREY, RED = "#0072B2", "#D55E00", "#8A8A8A", "#B2182B"
COLOURS = (
    BLUE,
    ORANGE,
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#333333",
)  # safe for colour-blind readers
_CROWDED = 24
_SETTINGS: Any = {
    "text.parse_math": False,  # a dollar sign in a label is text
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.hashsalt": "counterpoise",
    "svg.fonttype": "none",
}


class Plot(Figure):
    """A figure that shows itself in a notebook."""

    def _repr_png_(self) -> bytes:
        return render(self, "png")


@contextmanager
def canvas(ax: Any, height: float = 3.6, width: float = 6.8) -> Iterator[Any]:
    """The caller's axes, or new ones, to draw on in the house style."""
    with matplotlib.rc_context(_SETTINGS):
        ax = ax if ax is not None else Plot(figsize=(width, height), layout="constrained").subplots()
        yield ax
        for text in ax.figure.findobj(matplotlib.text.Text):
            text.set_parse_math(False)


def render(figure: Figure, form: str) -> bytes:
    """A figure as SVG, PNG or PDF, the same on every run."""
    buffer, dates = (
        io.BytesIO(),
        {"svg": dict.fromkeys(("Date", "Creator", "Format", "Type")), "pdf": {"CreationDate": None}},
    )
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing"
        )  # SVG keeps the text, and the browser has the font
        figure.savefig(buffer, format=form, dpi=200, metadata=dates.get(form))
    return buffer.getvalue()


def label(text: object, width: int = 38, lines: int = 2) -> str:
    """A label that fits, with the middle of a long one left out."""
    plain, room = printable(str(text)).replace("`", ""), lines * width - 8 * (lines - 1)
    if len(plain) > room:
        plain = f"{plain[: room // 2 - 1]}…{plain[-(room // 2) :]}"
    return "\n".join(textwrap.wrap(plain, width)) or plain


def row_labels(ax: Any, names: Sequence[object]) -> None:
    """Name rows 0, 1, 2, ... from the top. Many rows get one small line each, so that they fit on a page."""
    crowded = len(names) > _CROWDED
    labels = [label(name, 48, 1) if crowded else label(name) for name in names]
    ax.set_yticks(range(len(names)), labels, fontsize=7 if crowded else 9)
    ax.set_ylim(max(len(names), 1) - 0.5, -0.5)


def ranges(ax: Any, x: Any, table: pl.DataFrame, series: tuple[int, int], name: str | None) -> Any:
    """Draw one series' ends and quartiles as boxes, or as bands if there are many; return their places."""
    low, lower, median, upper, high = table.to_numpy().T
    (index, total), shade = series, colour(series[0])
    if len(x) > _CROWDED:
        ax.fill_between(x, lower, upper, color=shade, alpha=0.25, linewidth=0)
        ax.plot(x, low, x, high, color=shade, linewidth=0.6)
        ax.plot(x, median, color=shade, linewidth=1.5, label=name)
        return x
    x, thick = np.add(x, 0.6 * ((index % total + 0.5) / total - 0.5)), min(12, 160 / (total * max(len(x), 1)))
    ax.vlines(x, low, high, color=shade, linewidth=1)
    ax.vlines(x, lower, upper, color=shade, linewidth=thick, label=name)
    ax.plot(x, median, "_", color="black", markersize=thick + 1)
    return x


def colour(index: int) -> str:
    """The colour of a series."""
    return COLOURS[index % len(COLOURS)]


def time_ticks(axis: Any, names: Sequence[str], title: str | None) -> None:
    """Label positions 0, 1, 2, ... with as many times as fit."""
    step = int(
        np.ceil(
            len(names)
            / (
                12
                if len(names) <= 12 and max(map(len, names)) < 5
                else np.clip(50 // max(1, *map(len, names)), 3, 8)
            )
        )
    )
    axis.set_ticks(range(0, len(names), step), [label(name, 16) for name in names[::step]])
    axis.set_label_text(label(title or "", 60))


def log_axis(ax: Any, which: str) -> None:
    """A logarithmic axis labelled with plain numbers."""
    getattr(ax, f"set_{which}scale")("log")
    low, high = getattr(ax, f"get_{which}lim")()
    axis = getattr(ax, f"{which}axis")
    if high / low > 4:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    else:
        axis.set_major_locator(matplotlib.ticker.MaxNLocator(7, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def legend(ax: Any) -> None:
    """A legend beside the axes, where it hides nothing."""
    handles, names = ax.get_legend_handles_labels()
    if handles:
        ax.legend(handles[:16], names[:16], loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0)


def forest(ax: Any, names: Sequence[object], table: pl.DataFrame, scale: str, is_ratio: bool) -> None:
    """Estimates with their intervals, one above another."""
    rows = np.arange(len(names))
    estimate, low, high = table["estimate", "conf_low", "conf_high"].to_numpy().T
    ax.hlines(rows, low, high, color=BLUE)
    ax.plot(estimate, rows, "o", color=BLUE, markersize=4)
    row_labels(ax, names)
    ax.axvline(float(is_ratio), color=GREY, linewidth=0.8)
    ax.set_xlabel(f"{scale.capitalize()} (95% interval)")
    if is_ratio:
        log_axis(ax, "x")


def height_for(names: Sequence[object]) -> float:
    """A figure height at which these row labels do not touch."""
    if len(names) > _CROWDED:
        return 1.2 + 0.12 * len(names)
    lines = max((label(name).count("\n") + 1 for name in names), default=1)
    return 1.2 + len(names) * (0.05 + 0.14 * lines)
