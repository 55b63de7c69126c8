"""The one owner of a study's facts: its people, time zero, decisions, exits and columns' roles."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.engine.problem import RowValues
from counterpoise.errors import OptionError
from counterpoise.formula.expression import Node, all_of
from counterpoise.formula.sample import Sample
from counterpoise.models.fitted import Fitted
from counterpoise.models.model_fit import ModelFit
from counterpoise.models.response import Response
from counterpoise.models.roles import Role, find_roles
from counterpoise.notes import setting
from counterpoise.protocol.ledger import TREATMENT, Ledger
from counterpoise.result import Array

T = TypeVar("T")
Estimand = Literal["ATE", "ATT", "ATC", "ATO", "ATM"]


class Source(NamedTuple):
    """A model behind some weights, and how it was used."""

    model: ModelFit
    stage: int
    numerator: ModelFit | None = None
    own_numerator: bool = False  # written by the user
    timing_stated: bool = True
    method: Literal["score", "balancing", "matching", "classes", "given"] = "score"

    @property
    def fitted(self) -> Fitted:
        return self.model.fitted

    @property
    def response(self) -> Node:
        """The treatment or loss that it models."""
        return self.fitted.response.node

    @property
    def by_score(self) -> bool:
        """Whether the weights are inverse probabilities from this very model."""
        return self.method == "score"


@dataclass(frozen=True, eq=False)
class Protocol:
    """A study, as its models state it."""

    cohort: Cohort
    sources: tuple[Source, ...]
    estimand: str = "ATE"
    exclusions: tuple[RowValues, ...] = ()  # statuses that a design or an outcome adds

    @property
    def decisions(self) -> list[Source]:
        """The treatment models."""
        return [source for source in self.sources if source.stage == TREATMENT]

    @property
    def losses(self) -> list[Source]:
        """The censoring models."""
        return [source for source in self.sources if source.stage != TREATMENT]

    @property
    def main(self) -> Source:
        """The treatment model with the most rows, or else the first censoring model."""
        return max(self.decisions, key=lambda source: source.model.n_rows, default=self.sources[0])

    @property
    def treatment(self) -> Node | None:
        """The treatment; None for censoring weights alone."""
        return self.main.response if self.decisions else None

    @property
    def response(self) -> Response:
        """The main model's response, with its arms."""
        return self.main.fitted.response

    @property
    def sample(self) -> Sample:
        """The main model's rows, and how its formulas see the columns."""
        return self.main.fitted.sample

    @property
    def sampling(self) -> Node | None:
        """The column of sampling weights."""
        return next(filter(None, (source.model.sampling for source in self.sources)), None)

    @cached_property
    def one_decision(self) -> bool:
        """Whether there is a treatment, and nobody decides on it more than once."""
        if len(self.decisions) < 2 or not all(source.model.one_decision for source in self.decisions):
            return len(self.decisions) == 1 and self.main.model.one_decision
        samples = [source.fitted.sample for source in self.decisions]
        return not self.cohort.find(
            lambda part: sum(part.per_person(own.uses(part)) for own in samples) > np.ones(len(part))
        )[0]

    @property
    def absorbing(self) -> bool:
        """Whether the treatment never stops once started."""
        return all(source.model.absorbing for source in self.decisions)

    @property
    def focal(self) -> int | None:
        """The arm that is the target population, if one is."""
        return focal_arm(self.main.model, self.estimand)

    @cached_property
    def ledger(self) -> Ledger:
        """The status of every row."""
        return Ledger(
            decisions=tuple(source.fitted for source in self.decisions),
            eligibility=tuple(map(self._eligibility, self.decisions)),
            one_decision=self.one_decision,
            losses=tuple((source.fitted, source.stage) for source in self.losses),
            exclusions=self.exclusions,
        )

    def _eligibility(self, source: Source) -> Node | None:
        """The conditions for being at risk that rest on baseline covariates alone."""
        conditions = [] if self.one_decision else self.conditions(source.fitted.sample)
        return all_of([own for own, roles in conditions if roles == {Role.BASELINE}])

    def conditions(self, sample: Sample) -> list[tuple[Node, set[Role]]]:
        """Each of the conditions for being at risk, with the roles of what it reads."""
        conjuncts = sample.condition.conjuncts if sample.condition else []
        return [(own, set(self.roles(own.atoms).values())) for own in conjuncts]

    @cached_property
    def _known(self) -> dict[Hashable, Any]:
        return {}

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Work out a fact about the study only once."""
        if key not in self._known:
            self._known[key] = compute()
        return cast(T, self._known[key])

    def roles(self, nodes: Iterable[Node]) -> dict[Node, Role]:
        """What each variable is to this study."""
        # Stand-ins for missing values would make a baseline covariate seem to change.
        cuts = (self.sample.status,) if self.sample.can_cut else ()
        sample = Sample(replace(self.sample.context, fills={}), exclusions=cuts)
        return {
            node: self.remember(node, partial(find_roles, self.cohort, sample, [node], self.treatment))[node]
            for node in nodes
        }

    @cached_property
    def predictors(self) -> list[Node]:
        """The variables of every weight model and numerator."""
        models = [model for source in self.sources for model in (source.model, source.numerator) if model]
        return list(dict.fromkeys(atom for model in models for atom in model.fitted.design.formula.atoms))

    @cached_property
    def time_zeros(self) -> Array:
        """How many people start follow-up at each time."""
        ledger = self.ledger
        if ledger.takes_all:
            return self.cohort.total(
                lambda part: np.diff(np.searchsorted(np.sort(part.first_rows), part.rows.bounds))
            )
        return self.cohort.total(lambda part: part.rows.sum_by_time(ledger.starts(part))).astype(int)

    @property
    def first_time(self) -> int:
        """The position of the earliest time at which anyone starts follow-up."""
        return int(np.flatnonzero(self.time_zeros)[0])

    @property
    def late_entrants(self) -> int:
        """How many people start follow-up after the first who do."""
        starts = self.time_zeros[self.time_zeros > 0]
        return int(starts[1:].sum())

    def excluding(self, statuses: RowValues) -> Protocol:
        """The protocol with further rows left out."""
        return replace(self, exclusions=(*self.exclusions, statuses))


def focal_arm(model: ModelFit, estimand: str) -> int | None:
    """The arm that is the target population, if one is."""
    if estimand == "ATC":
        model.need_binary('estimand="ATC"')
        return 0
    if estimand == "ATT" and model.fitted.response.focal is None:
        raise OptionError("The ATT needs to know which arm is the treated one. Pass treated= to cp.fit.")
    return model.fitted.response.focal if estimand == "ATT" else None


def need_one_decision(study: Protocol | ModelFit, what: str) -> None:
    """Refuse what is defined only for one decision between arms."""
    if not study.one_decision:
        raise OptionError(
            f"{what} is for one decision per person. For a treatment that is chosen once, "
            f"{setting('fit', at_risk='first()')}. For repeated decisions, use cp.weigh with its defaults, "
            "and cp.msm."
        )
    if not (study.response if isinstance(study, Protocol) else study.fitted.response).arms:
        raise OptionError(
            f"{what} needs arms, and a dose has none. Use cp.weigh with its defaults, and cp.msm."
        )
