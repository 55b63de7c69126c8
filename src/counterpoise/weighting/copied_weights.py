"""The weights of clones and trials, as users see them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import polars.selectors as cs

from counterpoise.data.copies import as_copies
from counterpoise.data.partition import Partition
from counterpoise.entry import check_number, public
from counterpoise.errors import count
from counterpoise.protocol.copies import Trials
from counterpoise.result import Array, Table, with_keys
from counterpoise.weighting import summary
from counterpoise.weighting.export import write_frames
from counterpoise.weighting.weights import Weights


@dataclass(frozen=True, eq=False, repr=False)
class CopiedWeights(Weights):
    """Weights of clones or trials. `.table` summarises them by time and strategy."""

    @cached_property
    def rows(self) -> pl.DataFrame:
        """Every copied row of positive weight, with its position in the data (`row`), all in memory."""
        return pl.concat(self._frames()).sort(
            cs.by_name("strategy", "trial", "arm", require_all=False), "row"
        )

    @cached_property
    def values(self) -> Array:
        """The weights of `.rows`, sampling weights included."""
        return self.rows["weight"].to_numpy()

    def _frames(self, most: int | None = None) -> Iterator[pl.DataFrame]:
        """Each batch's rows, or its heaviest."""
        weighing, id_name = self._scheme.weighing, self._scheme.cohort.id
        names = pl.Series(self._scheme.response.arms, dtype=pl.Enum(self._scheme.response.arms))

        def frame(part: Partition) -> pl.DataFrame:
            own, weights = as_copies(part), weighing.values(part)
            rows = np.flatnonzero(weights)
            rows = rows if most is None else rows[np.argsort(-weights[rows])[:most]]
            origin, times, time = own.made.origin, own.original.times, own.original.rows.time
            columns: dict[str, Any] = {"strategy": names.gather(own.arms[rows])}
            if isinstance(own.copier, Trials):
                start = times.labels.gather(time[origin[own.baseline_rows[rows]]])
                columns = {"trial": start, "followup": own.rows.time[rows], "arm": own.arms[rows]}
            keys = [part.layout.ids.gather(part.rows.person[rows]).alias(id_name)] if id_name else []
            table = pl.DataFrame(
                {"row": part.layout.source_rows[rows].astype(np.int64), **columns, "weight": weights[rows]}
            )
            return with_keys([*keys, *times.column(time[origin[rows]])], table)

        return self._scheme.cohort.map(frame)

    @property
    def title(self) -> str:
        scheme = self._scheme
        assert scheme.copies is not None
        return (
            f"{scheme.method}\n{count(scheme.cohort.n_people, *scheme.copies.unit)}, with "
            f"{count(self._table['n'].sum(), 'row')} of positive weight"
        )

    @property
    def notes(self) -> tuple[str, ...]:
        return (
            *self._scheme.remarks,
            "n is how many still follow the strategy. cp.flow says what became of the others.",
        )

    @property
    def _table(self) -> pl.DataFrame:
        table, name = self._scheme.table, self._scheme.response.node.text
        return table if name in table.columns else table.rename({"arm": name})

    @public
    def largest(self, n: int = 10) -> Table:
        """The copied rows with the largest weights."""
        check_number("n", n, 1, 1e6, whole=True)
        return Table(
            "The largest weights",
            pl.concat(self._frames(n)).sort(["weight", "row"], descending=[True, False]).head(n),
        )

    @public
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the columns of `.rows` to Parquet or CSV, a batch at a time and in no set order."""
        write_frames(self._scheme.cohort, lambda _: self._frames(), path)

    def plot(self, ax: Any = None) -> Any:
        """Draw how many follow each strategy over time, and their effective number."""
        from counterpoise import style

        scheme, times = self._scheme, self._scheme.cohort.times
        assert scheme.copies is not None
        if times.name is None:
            return summary.plot(scheme.table, times, ax)
        with style.canvas(ax, 3.4) as ax:
            for i, arm in enumerate(scheme.copies.shown):
                own = scheme.table.filter(arm=scheme.response.arms[arm])
                x, colour = (
                    [times.position(label) for label in own[:, 0]],
                    style.colour((i + 1) % len(scheme.copies.shown)),
                )
                ax.plot(x, own["n"], color=colour, label=style.label(scheme.copies.names[arm], 24))
                ax.plot(x, own["ess"], color=colour, linestyle=":")
            style.time_ticks(ax.xaxis, times.names, times.name)
            style.log_axis(ax, "y")
            ax.set(ylabel="Followers", title="Who follows each strategy (dotted: their effective number)")
            style.legend(ax)
            return ax.figure
