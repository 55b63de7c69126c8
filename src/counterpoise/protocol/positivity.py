"""Refuse an estimate that needs an arm where the data never show it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.errors import DesignError, count
from counterpoise.models.cells import Cell
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Protocol, Source
from counterpoise.result import Array

Needs = Callable[[Partition], Array]  # by arm, the rows on which an estimate needs a chance of that arm

_NEGLIGIBLE = 0.01  # of the rows that need an arm
_MOST_OF_A_CELL = 0.9
_MOST_BARRED = 0.05  # of the rows that need an arm, over all cells together
_FEWEST_BARRED = 20


def check_positivity(protocol: Protocol, needs: Needs | None = None) -> None:
    """Refuse any failure. `needs` narrows what is asked of the treatment to some strategies."""
    for source in protocol.sources:
        if message := failure(protocol, source, needs if source.stage == TREATMENT else None):
            raise DesignError(message)


def failure(protocol: Protocol, source: Source, needs: Needs | None = None) -> str | None:
    """In words, where a model's rows never get an arm that is needed."""
    fitted, cohort = source.fitted, protocol.cohort
    if not fitted.response.arms or (source.stage == TREATMENT and protocol.estimand in ("ATO", "ATM")):
        return None
    cells, by_estimand = source.model.cells, _estimand_needs(protocol, source)

    def needed(part: Partition) -> Array:
        rows = by_estimand(part) if needs is None else by_estimand(part) & needs(part)
        return np.asarray(rows[:, fitted.sample.rows(part).index] & (fitted.sampling(part) > 0))

    def matters(cell: Cell) -> bool:
        def sizes(part: Partition) -> Array:
            assert cell.holds is not None
            rows = needed(part)[cell.arm]
            if cell.time is not None and not source.model.one_decision:
                rows &= fitted.sample.rows(part).time == cell.time
            return np.array([np.count_nonzero(rows & cell.holds(part)), np.count_nonzero(rows)])

        inside, total = cohort.total(sizes)
        return bool(inside > _NEGLIGIBLE * total or inside >= _MOST_OF_A_CELL * cell.n)

    suspects = [cell for cell in cells.found if cell.status == "never"]
    if first := next(filter(matters, suspects), None):
        where = cells.describe([cell for cell in suspects if cell.arm == first.arm])
        return _in_words(protocol, source, first.arm, f"where {where}")
    if (barred := cells.barred) is None:
        return None

    def shares(part: Partition) -> Any:
        (inside, rates), rows = barred(part), needed(part)
        return np.array([rows & inside & (rates > 0), rows * inside * rates, rows * rates]).sum(axis=-1)

    for arm, (n, expected, total) in enumerate(cohort.total(shares).T):
        if n >= _FEWEST_BARRED and expected > _MOST_BARRED * total:
            small = cells.describe([cell for cell in cells.found if cell.arm == arm and not cell.n_arm])
            where = f"in small cells that hold {count(n, 'row')} between them"
            return _in_words(
                protocol, source, arm, f"{where}, such as {small}" if small else where, grouping=True
            )
    return None


def _estimand_needs(protocol: Protocol, source: Source) -> Needs:
    ledger, arms = protocol.ledger, np.arange(len(source.fitted.response.arms))[:, None]
    if source.stage != TREATMENT:
        return lambda part: (arms == 0) & ledger.followed(part)
    if (focal := protocol.focal) is None:
        return lambda part: (arms >= 0) & ledger.followed(part)
    return lambda part: (arms != focal) & ledger.followed(part) & (ledger.arms(part) == focal)


def _in_words(protocol: Protocol, source: Source, arm: int, where: str, grouping: bool = False) -> str:
    name = source.response.text
    remedy = (
        "Group the rare levels, or leave that variable out. Otherwise keep"
        if grouping
        else "No interaction can repair this. Keep"
    )
    if source.stage != TREATMENT:
        return (
            f"Everyone is lost (`{name}`) {where}, so nobody can stand in for them. {remedy} only the "
            "others with subset=, or shorten the study."
        )
    return (
        f"`{name}` is never {source.fitted.response.arms[arm]} {where}, so the data cannot show what that "
        f"would do there, and the {protocol.estimand} would be wrong. {remedy} only the others with "
        'subset=; or, for one decision, use cp.trim or estimand="ATO". To ask what more or less treatment '
        "would do, which needs no positivity, give cp.shift_odds to cp.clone."
    )
