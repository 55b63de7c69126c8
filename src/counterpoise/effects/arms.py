"""The arms and subgroups of one decision."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.engine.problem import RowValues
from counterpoise.engine.solution import RowScores
from counterpoise.errors import OptionError
from counterpoise.formula.expression import Node
from counterpoise.formula.learn import Categories
from counterpoise.formula.sample import Sample
from counterpoise.models.fitted import Fitted
from counterpoise.models.model import Model
from counterpoise.result import Array
from counterpoise.weighting.weights import Weights


@dataclass(frozen=True, eq=False)
class ArmCells:
    """Subgroups crossed with arms; the arm varies fastest."""

    treatment: Fitted
    subgroup: Node | None
    levels: Categories

    @property
    def size(self) -> int:
        return len(self.levels.names) * len(self.treatment.response.arms)

    def arms(self, part: Partition) -> Array:
        """The arm of each row's person."""
        return (
            part.sum_by_person(self.treatment.sample.rows(part), self.treatment.observed(part) + 1)[
                part.rows.person
            ]
            - 1
        )

    def groups(self, part: Partition) -> Array:
        """Each row's subgroup."""
        if self.subgroup is None:
            return np.zeros(len(part), dtype=int)
        return self.levels.codes(self.treatment.sample.scope(part).value(self.subgroup))[part.baseline_rows]

    def flags(self, part: Partition) -> Array:
        """Whether each row (columns) is in each cell."""
        arms = self.arms(part)
        cell = np.where(arms < 0, -1, self.groups(part) * len(self.treatment.response.arms) + arms)
        return np.asarray(cell == np.arange(self.size)[:, None])


def weighted_rows(sample: Sample, values: RowValues, part: Partition) -> Iterator[RowScores]:
    """Equations given on every row of a partition, as the stacked variance takes them."""
    rows, every = sample.rows(part), values(part)
    for time, span, people in reversed(rows.steps):
        yield RowScores(
            time, rows.positions(span), people, np.arange(len(every)), every[:, rows.positions(span)]
        )


def one_decision_model(weights: Weights, what: str) -> Model:
    """The treatment model, if it is of one decision between arms."""
    if weights.treatment is None or not weights.model.one_decision or not weights.model.fitted.response.arms:
        raise OptionError(
            f"{what} compares the arms of one decision. Use cp.msm, and then cp.contrast or cp.risk_curves."
        )
    return weights.model
