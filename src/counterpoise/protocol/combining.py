"""Which models may stand behind one set of weights together."""

from __future__ import annotations

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.status import Status
from counterpoise.errors import EXAMPLE, DesignError, OptionError, count
from counterpoise.formula.expression import Node
from counterpoise.models.fitted import Fitted
from counterpoise.protocol.ledger import LOSS_AFTER, TREATMENT
from counterpoise.protocol.protocol import Source
from counterpoise.result import Array


def check_pair(cohort: Cohort, earlier: Source, later: Source) -> None:
    """Refuse two models that would count one decision or loss twice, or miss one."""
    if later.stage == TREATMENT:
        _check_shared_treatment(cohort, earlier, later)
        return
    _check_cuts_are_seen(cohort, earlier, later)
    if earlier.stage != TREATMENT:
        _check_causes(cohort, earlier, later)


def _overlap(cohort: Cohort, first: Source, second: Source) -> tuple[int, str]:
    a, b = first.fitted.sample, second.fitted.sample
    return cohort.find(lambda part: a.uses(part) & b.uses(part))


def _check_shared_treatment(cohort: Cohort, first: Source, second: Source) -> None:
    if first.response != second.response:
        raise OptionError(
            "These weights are for two treatments. Multiply treatment weights by cp.weigh_censoring(...), or "
            'model two treatments as one with family="multinomial".'
        )
    codings = [source.fitted.sample.context.coding(source.response) for source in (first, second)]
    if first.fitted.response.arms != second.fitted.response.arms or codings[0] != codings[1]:
        raise OptionError(
            f"The two models of `{first.response.text}` differ in its arms. Give both the same family= and "
            "treated=, and rows on which every arm occurs."
        )
    n, example = _overlap(cohort, first, second)
    if n:
        raise DesignError(
            f"Both models of `{first.response.text}` cover {count(n, 'row')}{EXAMPLE}, which would count "
            "those decisions twice. Give them conditions in at_risk= that do not overlap.",
            example,
        )


def _check_cuts_are_seen(cohort: Cohort, earlier: Source, later: Source) -> None:
    """dropout() must see a history that another model cut short as a loss."""
    a, b = earlier.fitted.sample, later.fitted.sample
    if later.response.op != "dropout" or not a.can_cut:
        return

    def unseen(part: Partition) -> Array:
        cut = np.isin(a.status(part), (Status.GAP, Status.MISSING_VALUE))
        return np.asarray(b.kept(part) & cut & ~cut[part.baseline_rows])

    n, example = cohort.find(unseen)
    if n:
        raise DesignError(
            f"The model of `{earlier.response.text}` drops {count(n, 'row')} that the dropout() model still "
            f"follows{EXAMPLE}, so that loss would go unweighted. Pass the first model as the data of the "
            "dropout model.",
            example,
        )


def _check_causes(cohort: Cohort, earlier: Source, later: Source) -> None:
    first, second = earlier.response, later.response
    if first == second:
        if _overlap(cohort, earlier, later)[0] or earlier.stage != later.stage:
            raise DesignError(
                f"Both weights are for `{first.text}`, which would count that loss twice. Use one."
            )
        return

    def informs(lost: Fitted, model: Fitted) -> tuple[int, str]:
        return cohort.find(lambda part: lost.happens(part) & model.sample.uses(part))

    def looks_at(source: Source, other: Node) -> bool:
        condition = source.fitted.sample.condition
        return bool(condition and condition.current_columns & other.current_columns)

    (n, example), (reverse, _) = informs(earlier.fitted, later.fitted), informs(later.fitted, earlier.fitted)
    if not (n or reverse) and looks_at(earlier, second) and looks_at(later, first):
        raise DesignError(
            f"The models of `{first.text}` and `{second.text}` each leave out those lost to the other, so "
            "together they misstate the chance of staying. Fit the first on all its rows."
        )
    if n and (earlier.stage < later.stage == LOSS_AFTER or reverse):
        raise DesignError(
            f"{count(n, 'row')} lost to `{first.text}`{EXAMPLE}, cannot also be lost to `{second.text}`, yet "
            f'inform its model. Fit the later cause with at_risk="{first.source} == 0".',
            example,
        )
