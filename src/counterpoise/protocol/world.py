"""The hypothetical rows on which everyone follows a strategy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from counterpoise.data.partition import Partition, made_up
from counterpoise.errors import DesignError
from counterpoise.formula.design import Design
from counterpoise.formula.evaluate import Scope
from counterpoise.formula.expression import Node, column
from counterpoise.formula.matrix import Matrix
from counterpoise.models.response import Response
from counterpoise.models.roles import Role
from counterpoise.protocol.columns import check_held_fixed
from counterpoise.protocol.copies import Copies
from counterpoise.protocol.copy_questions import held_columns
from counterpoise.protocol.decisions import refuse_unweighted_start
from counterpoise.protocol.outcomes import Outcome
from counterpoise.protocol.protocol import Protocol
from counterpoise.reading.values import Values
from counterpoise.result import Array


@dataclass(frozen=True, eq=False)
class World:
    """People's baseline covariates, carried over all times."""

    response: Response
    by_time: Mapping[str, Array]  # columns that are functions of time
    ageing: Mapping[str, Array]  # columns that move with time from each person's own start
    has_covariates: bool
    starts: tuple[Node, ...] = ()  # values at a copy's start, which may read its person's earlier rows

    def is_steady(self, design: Design, courses: Sequence[Array]) -> bool:
        """Whether each person's predictors are the same at every time, so that only their slopes change."""
        atoms = {atom for product in design.predictors for factor, _ in product for atom in factor.atoms}
        moving = any(
            atom.op not in ("column", "baseline") or design.times.name in atom.current_columns
            for atom in atoms
        )
        return not (moving or self.by_time or self.ageing or design.shifts or np.ptp(courses, axis=1).any())

    def rows(self, design: Design, part: Partition, people: Array, course: Array, times: Array) -> Matrix:
        """The predictors at a run of times, had these people followed a course."""
        first, n_times = part.first_rows[people], int(times[-1]) + 1

        def stored(name: str) -> Array:
            if name in self.by_time:
                return np.repeat(self.by_time[name][:n_times], len(people))
            if name not in self.ageing:
                starts = part.remember(self, name, lambda: part.fetch(name)[part.first_rows])
                return np.tile(starts[people], n_times)
            start = part.fetch(name)[first] - self.ageing[name][part.rows.time[first]]
            return np.asarray((start + self.ageing[name][:n_times, None]).ravel())

        def at_start(node: Node) -> Values:
            return design.sample.scope(part).value(node)[part.first_rows]

        made = made_up(part.times, (np.arange(len(part.times)) < n_times) * len(people), part.levels, stored)
        given = self.response.set_to(course[made.rows.time])
        for node in self.starts:
            given[node] = part.remember(design, node, partial(at_start, node))[np.tile(people, n_times)]
        scope = Scope(made, design.sample.context, given)
        matrix = design.build(scope, made.rows.where(made.rows.time >= times[0]))
        if not np.isfinite(matrix.dense).all():
            raise DesignError(
                "A baseline covariate of the outcome model is missing for someone who was lost. Fill it in."
            )
        return matrix


def make_world(protocol: Protocol, outcome: Outcome, copies: Copies | None = None) -> World:
    """Check that every column of an outcome model can be held fixed, or recomputed, under a strategy."""
    cohort, formula = protocol.cohort, outcome.formula
    response = copies.ledger.strategies if copies else protocol.response
    treatment = response.node
    if copies and treatment not in formula.atoms:
        raise DesignError(
            f"The outcome model does not hold `{treatment.text}`, so it cannot compare. Add it."
        )
    if not any(treatment in factor.walk() for factor in formula.factors):
        raise DesignError(
            f"The outcome model does not hold `{treatment.text}`. Write it in the formula, as in "
            f"{treatment.source} or cum({treatment.source}); a ready-made column cannot be recomputed under "
            "a strategy."
        )
    held = held_columns(copies, formula) if copies else formula
    check_held_fixed(protocol, held)
    if not copies:
        refuse_unweighted_start(protocol, outcome.counted, ". A strategy sets the first treatment too")
    names = {name for factor in held.factors for name in factor.columns} - {
        cohort.time or "",
        *treatment.columns,
    }
    by_time, ageing = dict[str, Array](), dict[str, Array]()
    for node, role in protocol.roles(map(column, sorted(names))).items():
        if role in (Role.TIME, Role.AGEING):
            seen = cohort.total(partial(_first_of_each_time, node.text, role is Role.AGEING))
            values = np.array([min(seen[time])[1] for time in range(len(cohort.times))])
            (by_time if role is Role.TIME else ageing)[node.text] = values
    starts = tuple(
        atom for atom in formula.atoms if copies and (atom.op == "baseline" or atom == column("trial"))
    )
    return World(response, by_time, ageing, bool(starts or names - set(by_time)), starts)


def _first_of_each_time(name: str, from_start: bool, part: Partition) -> dict[int, list[Any]]:
    """A column's value, or its change so far, at each time, from the person who entered earliest."""
    values, entry = part.fetch(name), part.rows.time[part.baseline_rows]
    if from_start:
        values = values.astype(float) - values[part.baseline_rows]
    rank = np.where(np.isnan(values), np.inf, entry)
    rows = {step.time: step.rows.start + int(np.argmin(rank[step.rows])) for step in part.rows.steps}
    return {time: [(rank[row], values[row])] for time, row in rows.items()}
