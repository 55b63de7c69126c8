"""The outcome of an analysis, and the rows that it is read from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.data.times import Times
from counterpoise.engine.problem import RowValues
from counterpoise.errors import EXAMPLE, DataError, DesignError, OptionError, count
from counterpoise.formula.evaluate import Context
from counterpoise.formula.expression import Node, check_history
from counterpoise.formula.sample import Census, Sample, refuse_missing, take_census
from counterpoise.formula.terms import Formula
from counterpoise.notes import setting
from counterpoise.protocol.kinds import Kind, Pattern
from counterpoise.protocol.protocol import Protocol
from counterpoise.result import Array


class Request(NamedTuple):
    """What an estimator asks of a study."""

    function: str  # the one that the user called
    formula: Formula
    family: str = "gaussian"
    last_only: bool = False
    duration: Node | None = None
    kind: Kind | None = None
    leaving: str | None = None
    stabilised: bool = True  # false for an estimator that divides the numerators out again
    competing: Node | None = None
    time: Any = None  # with `last_only`, the time of the outcome, if it is not the last

    @property
    def ending(self) -> Node:
        """For an event, what ends follow-up."""
        if self.competing is None:
            return self.node
        return Node("or", (self.node, self.competing), (), f"{self.node.source} or {self.competing.source}")

    def when(self, times: Times) -> int:
        """The position of the outcome's time."""
        if self.time is not None and times.name is None:
            raise OptionError("This study has no times. Leave time= out.")
        return len(times) - 1 if self.time is None else times.position(self.time)

    @property
    def node(self) -> Node:
        assert self.formula.response is not None
        return self.formula.response


@dataclass(frozen=True, eq=False)
class Outcome:
    """An outcome that has passed every question."""

    request: Request
    kind: Kind | None  # None if nobody has more than one row
    counted: Sample  # the rows of positive weight, at all times
    sample: Sample  # those of them that the estimate uses
    census: Census

    @property
    def node(self) -> Node:
        return self.request.node

    @property
    def formula(self) -> Formula:
        return self.request.formula

    @property
    def is_hazard(self) -> bool:
        """Whether the rows are those at risk of an event that ends follow-up."""
        return self.request.duration is not None or (self.kind == "event" and not self.request.last_only)

    def values(self, part: Partition) -> Array:
        """The outcome on the rows used."""
        return self.sample.numbers(self.node, part)

    def competing_values(self, part: Partition) -> Array:
        """On the rows used, whether the competing event happens. In a tie, the event comes first."""
        competing = self.request.competing
        assert competing is not None
        return np.where(self.values(part) == 1, 0, self.sample.numbers(competing, part))


def counted_rows(protocol: Protocol, cohort: Cohort, request: Request, weights: RowValues) -> Sample:
    """The rows of positive weight, with the columns that the request reads."""
    formula = request.formula
    for node in (request.ending, *formula.factors):
        check_history(node, cohort.time)
    cohort.require(
        [*formula.columns, *request.ending.columns, *(request.duration.columns if request.duration else [])]
    )
    codings = {
        name: own for source in protocol.sources for name, own in source.fitted.sample.context.codings.items()
    }
    return Sample(
        Context(
            codings,
            fills=filled_covariates(protocol, formula),
            carried=protocol.sample.context.carried - set(request.ending.columns),
        )
    ).within(lambda part: weights(part) > 0)


def filled_covariates(protocol: Protocol, formula: Formula) -> dict[Node, float]:
    """The stand-ins that the treatment model has for this formula's covariates."""
    outcome = formula.response.atoms if formula.response else []
    read = {node for factor in formula.factors for node in factor.walk()}
    return {
        atom: fill
        for atom, fill in protocol.sample.context.fills.items()
        if atom in read and atom not in outcome
    }


def read_outcome(
    cohort: Cohort, request: Request, counted: Sample, pattern: Pattern | None, kind: Kind | None
) -> Outcome:
    """The rows that an estimate uses, once it is known that nothing needed is missing on them."""
    formula, node, sample, when = request.formula, request.node, counted, request.when(cohort.times)
    if request.last_only and len(cohort.times) > 1:
        if kind == "event" and pattern and pattern.exits is not None and pattern.exits[1, 0]:
            raise DesignError(
                f"{count(pattern.exits[1, 0], 'person has', 'people have')} `{node.text}` before the last "
                'time, so that time would describe survivors only. Fit cp.msm(..., family="binomial") on '
                "all rows, and use cp.risk_curves. If it is measured only at the end, leave it empty for "
                "people who leave."
            )
        sample = counted.at_time(when)
    census = take_census(
        cohort, sample, [*request.ending.atoms, *formula.atoms, *filter(None, [request.duration])]
    )
    if census.people < 2:
        raise DataError(
            f"Only {count(census.people, 'person has', 'people have')} an outcome with a positive weight. "
            "Check the data."
        )
    covariates = census._replace(missing={atom: census.missing.get(atom, []) for atom in formula.atoms})
    refuse_missing(covariates, "Fill in those cells, or leave it out.")
    remedy = (
        f"Fit `missing({node.atoms[0].source}) ~ ...` and multiply in its censoring weights, so that those "
        "rows weigh 0."
    )
    if cohort.time and not request.last_only:
        remedy += f" For an outcome that is measured only at the end, {setting('msm', rows='last')}."
    refuse_missing(census, remedy)
    _check_range(cohort, sample, node, request.family)
    if request.competing is not None:
        _check_range(cohort, sample, request.competing, "binomial")
    return Outcome(request, kind, counted, sample, census)


def _check_range(cohort: Cohort, sample: Sample, outcome: Node, family: str) -> None:
    """Refuse an outcome that the family cannot have."""
    is_binary, least = family not in ("gaussian", "poisson"), 0 if family == "poisson" else -1e100

    def outside(part: Partition) -> Array:
        y = sample.numbers(outcome, part)
        return sample.marks(part, (y != 0) & (y != 1) if is_binary else ~((y >= least) & (y < 1e100)))

    n, example = cohort.find(outside)
    if n:
        wanted = {"gaussian": "a finite number", "poisson": "0 or more"}.get(family, "0 or 1")
        remedy = (
            f"say what the event is, as in I({outcome.source} == 2)" if is_binary else "choose another family"
        )
        raise DataError(
            f"As a {family} outcome, `{outcome.text}` must be {wanted}, and is not on "
            f"{count(n, 'row')}{EXAMPLE}. Recode it, or {remedy}.",
            example,
        )
