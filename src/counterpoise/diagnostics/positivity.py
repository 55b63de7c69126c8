"""Times and cells in which an arm never, or hardly ever, occurs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import polars as pl

from counterpoise.entry import public
from counterpoise.errors import OptionError
from counterpoise.models.model import Model, observed_fit
from counterpoise.reading.values import show
from counterpoise.result import Table, with_keys

_MEANINGS = {
    "never": (
        "never: too many rows for chance. No interaction can repair this; restrict the study, trim, or "
        "use the ATO."
    ),
    "thin": "thin: so few rows that chance can explain it.",
    "rare": "rare: the arm occurs, but on under 1% of the rows.",
    "history": (
        "history: fixed by time and past treatment alone, which only limits the strategies that can be "
        "compared."
    ),
}


@dataclass(frozen=True, eq=False, repr=False)
class Positivity(Table):
    """A row for each cell and the arm that it lacks. The time is null if that holds at all times."""

    def plot(self, ax: Any = None) -> Any:
        """Draw the best-filled cells."""
        from counterpoise import style

        table = self._rows.head(30)
        timed = table.columns[0] != "cell"
        names = [
            f"{row['cell']}{f', time {show(time)}' if timed and time is not None else ''}: arm {row['arm']}"
            for row, time in zip(table.iter_rows(named=True), table[:, 0], strict=True)
        ]
        with style.canvas(ax, style.height_for(names) + 0.3) as ax:
            for status, colour in zip(
                _MEANINGS, (style.RED, style.GREY, style.ORANGE, style.BLUE), strict=True
            ):
                if len(rows := (table["status"] == status).arg_true()):
                    ax.barh(rows.to_numpy(), table["n"].gather(rows).to_numpy(), color=colour, label=status)
            style.row_labels(ax, names)
            ax.set(xlabel="Rows in the cell", title=self._heading)
            style.legend(ax)
            if not names:
                ax.set_axis_off()
            return ax.figure


@public
def positivity(model: Model) -> Positivity:
    """Find the times and covariate cells in which an arm never, or hardly ever, occurs.

    The cells are the levels of each discrete predictor, overall and at each time, the pairs of levels,
    the two ends of each continuous predictor, and any other region that the fit takes to a limit.

    Parameters
    ----------
    model : Model

    Returns
    -------
    Positivity
        `status` is ``"never"``, ``"thin"``, ``"rare"`` or ``"history"``.

    Examples
    --------
    >>> import counterpoise as cp, polars as pl
    >>> people = cp.simulate(1000, times=1, seed=1).with_columns(a=pl.max_horizontal("a", pl.col("age") > 65))
    >>> cp.positivity(cp.fit("a ~ l + I(age > 65)", people)).table["status"].to_list()
    ['never']
    """
    fit = observed_fit(model)
    arms = fit.fitted.response.arms
    if not arms:
        raise OptionError(
            "Positivity cells need arms, and a dose has none. Look at cp.balance and the weights' table."
        )
    cells = sorted(fit.cells.found, key=lambda cell: list(_MEANINGS).index(cell.status))
    schema = {"cell": pl.String, "arm": pl.String, "n": pl.Int64, "n_arm": pl.Int64, "status": pl.String}
    table = pl.DataFrame(
        [(c.label, arms[c.arm], c.n, c.n_arm, c.status) for c in cells], schema, orient="row"
    )
    if not fit.one_decision:
        times = fit.cohort.times
        table = with_keys(
            [times.labels.alias(times.name or "").gather(pl.Series([c.time for c in cells], dtype=pl.Int64))],
            table,
        )
    notes = [text for status, text in _MEANINGS.items() if status in table["status"]]
    return Positivity(
        "Cells that lack an arm" if cells else "Every arm occurs in every cell that was looked at",
        table,
        notes,
    )
