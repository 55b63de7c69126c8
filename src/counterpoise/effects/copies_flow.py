"""What became of the clones, or of the person-trials."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.copies import as_copies
from counterpoise.data.partition import Partition
from counterpoise.data.status import Status
from counterpoise.engine.problem import RowValues
from counterpoise.inference.folding import people_of
from counterpoise.protocol.outcomes import Outcome
from counterpoise.result import Array, Table
from counterpoise.weighting.scheme import Scheme


@dataclass(frozen=True, eq=False, repr=False)
class CopiesFlow(Table):
    """A row for each strategy, and one for all."""

    def plot(self, ax: Any = None) -> Any:
        """Draw how each strategy's copies end."""
        from counterpoise import style

        table = self._rows.head(-1)
        ends = table.columns[table.columns.index("deviations") : -1]
        with style.canvas(ax, style.height_for(table["term"].to_list()) + 0.8) as ax:
            start = np.zeros(table.height)
            for i, name in enumerate(ends):
                ax.barh(
                    range(table.height),
                    table[name],
                    left=start,
                    color=style.colour(i),
                    label=name.replace("_", " "),
                )
                start += table[name].to_numpy()
            style.row_labels(ax, table["term"].to_list())
            ax.set(xlabel=table.columns[2].replace("_", "-").capitalize(), title=self._heading)
            style.legend(ax)
            return ax.figure


def flow_of_copies(scheme: Scheme, outcome: Outcome | None, notes: Sequence[str]) -> CopiesFlow:
    """Count each strategy's copies by how they end. Without an outcome, events are among the other ends."""
    copies, ledger, original = scheme.copies, scheme.ledger, scheme.protocol.ledger
    assert copies is not None
    events: dict[str, RowValues] = {}
    if outcome is not None and outcome.is_hazard:
        events["events"] = lambda part: outcome.sample.marks(part, outcome.values(part) == 1)
        if outcome.request.competing:
            events["competing_events"] = lambda part: outcome.sample.marks(
                part, outcome.competing_values(part) == 1
            )
    n_arms, (people, batches) = len(copies.names), people_of(copies.cohort)

    def tally(part: Partition) -> Array:
        own, status = as_copies(part), ledger.status(part)
        origin, first = own.made.origin, part.is_first()
        lost = np.any(
            [np.zeros(len(own.original)), *(fitted.happens(own.original) for fitted, _ in original.losses)],
            axis=0,
        )
        happened = [event(part) for event in events.values()]
        # A loss after the last row that a trial keeps ends nothing.
        loses = (
            lost[origin]
            & ~own.made.off
            & ((status == Status.LOST) | ~part.planned_ends)
            & ~np.any(happened, axis=0)
        )
        ends = [own.made.off, loses, *happened]
        starts = first & ~own.made.off & (original.treatment(own.original)[origin] > 0)
        rows = first, starts, *ends, part.is_last() & ~np.any(ends, axis=0), status == Status.ANALYSED
        return np.array([np.bincount(own.arms[chosen], minlength=n_arms) for chosen in rows])

    def persons(part: Partition) -> Array:
        present = np.zeros((n_arms, part.n_people), dtype=bool)
        for own in map(as_copies, batches(part)):
            present[own.made.arms, own.made.owners] = True
        return np.append(present.sum(axis=1), present.any(axis=0).sum())

    names = (
        copies.unit[1].replace("-", "_"),
        "initiators",
        "deviations",
        "losses",
        *events,
        "other_ends",
        "rows",
    )
    counts, order = copies.cohort.total(tally), [*copies.shown, n_arms]
    columns = {
        "term": [*(copies.names[arm] for arm in copies.shown), "all"],
        "people": people.total(persons)[order],
    }
    columns |= {name: np.append(own, own.sum())[order] for name, own in zip(names, counts, strict=True)}
    note = (
        "Initiators are treated at time zero, in keeping with the strategy. Other ends are mostly the end "
        "of follow-up. rows counts those analysed."
    )
    return CopiesFlow(f"What became of the {copies.unit[1]}", pl.DataFrame(columns), [note, *notes])
