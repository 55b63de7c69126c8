"""Weights, as users see them, and their product."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.entry import expect, public, recorded, remake
from counterpoise.errors import OptionError, count, warn
from counterpoise.models.enrolment import joined
from counterpoise.models.fit import restricted
from counterpoise.models.model import Model, fit_of
from counterpoise.models.model_fit import ModelFit
from counterpoise.notes import Note, caution
from counterpoise.protocol.combining import check_pair
from counterpoise.protocol.ledger import Ledger
from counterpoise.protocol.protocol import Protocol, Source
from counterpoise.result import Array, Result, Table
from counterpoise.weighting import summary
from counterpoise.weighting.export import write_weights
from counterpoise.weighting.recipes import Product, Recipe
from counterpoise.weighting.scheme import Scheme


@dataclass(frozen=True, eq=False, repr=False)
class Weights(Result):
    """A weight for every row. `.table` summarises them by time and arm. Combine weights with `*`."""

    _scheme: Scheme
    _operands: tuple[Weights, ...] = ()  # of a product
    _as_loss: Callable[[], Weights] | None = None  # for weights made elsewhere, read as those of a loss

    @cached_property
    def values(self) -> Array:
        """In the caller's row order, sampling weights included. A row that is not analysed has 0."""
        values = self._scheme.cohort.gather(self._scheme.weighing.values)
        values.flags.writeable = False
        return values

    @property
    def ess(self) -> float:
        """Kish's effective sample size, over all rows."""
        return self._scheme.ess

    @property
    def estimand(self) -> str:
        """The target population, as `weigh` names it."""
        return self._scheme.estimand

    @property
    def model(self) -> Model:
        """The treatment model, or else the first censoring model."""
        return Model(self._scheme.model)

    @property
    def pairs(self) -> Table:
        """After matching: each matched set's id (`pair`), with its members' positions in the data (`row`)."""
        matched = self._scheme.matched
        if matched is None:
            raise OptionError("These weights do not come from matching, so they have no pairs. Use cp.match.")
        return Table("Matched sets", pl.DataFrame({"pair": matched.sets, "row": matched.rows}))

    @property
    def title(self) -> str:
        return (
            f"{self._scheme.method}\n{count(self._scheme.cohort.n_rows, 'row')}; effective sample size "
            f"{self.ess:,.0f}"
        )

    @property
    def notes(self) -> tuple[str, ...]:
        idle = self._scheme.cohort.n_rows - self._table["n"].sum()
        left_out = (
            [f"The table leaves out {count(idle, 'row')} of weight 0. cp.flow says why."] if idle else []
        )
        return (*self._scheme.remarks, *left_out)

    @property
    def _table(self) -> pl.DataFrame:
        return self._scheme.table

    @public
    def largest(self, n: int = 10) -> Table:
        """The rows with the largest weights, and the covariates behind them.

        Examples
        --------
        >>> import counterpoise as cp
        >>> weights = cp.weigh(cp.fit("a ~ l", cp.simulate(500, times=1, seed=1)))
        >>> weights.largest(3).table.columns
        ['row', 'a', 'l', 'probability', 'weight']
        """
        scheme = self._scheme
        return Table(
            "The largest weights", summary.largest(scheme.cohort, scheme.weighing, scheme.model.fitted, n)
        )

    @public
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write each row's position, id, time and weight to Parquet or CSV, in the caller's order.

        The weights of a streamed cohort are never held in memory together.

        Examples
        --------
        >>> import counterpoise as cp, tempfile
        >>> weights = cp.weigh(cp.fit("a ~ l", cp.simulate(500, times=1, seed=1)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     weights.save(f"{folder}/weights.parquet")
        """
        write_weights(self._scheme.cohort, self._scheme.weighing, path)

    def plot(self, ax: Any = None) -> Any:
        """Draw the spread of the weights by time and arm."""
        return summary.plot(self._table, self._scheme.cohort.times, ax)

    def __mul__(self, other: Weights) -> Weights:
        if not isinstance(other, Weights):
            raise OptionError(
                f"Weights multiply other weights, not a {type(other).__name__}. Use sampling_weights=."
            )
        if self._scheme.copies or other._scheme.copies:
            raise OptionError("Multiply the weights first, and give their product to cp.clone or cp.trials.")
        return _product(*(self._operands or [self]), *(other._operands or [other]))


def scheme_of(weights: Weights) -> Scheme:
    """What weights hold. Anything else is refused."""
    expect(weights, Weights, "weights from cp.weigh (or cp.from_values, for weights made elsewhere)")
    return weights._scheme


def weights_from(
    source: Source, recipe: Recipe, method: str, *, estimand: str = "ATE", **details: Any
) -> Weights:
    """Weights from one model. `details` are further fields of the scheme."""
    protocol = Protocol((source.numerator or source.model).cohort, (source,), estimand)
    return Weights(Scheme(protocol, recipe, method, **details).checked())


def with_models(weights: Weights, cohort: Cohort, change: Callable[[ModelFit], ModelFit]) -> Weights:
    """The weights made again, on a cohort that has all their columns, with each model changed."""

    def changed(made_from: Any) -> Any:
        return (
            Model(change(replace(fit_of(made_from), cohort=cohort)))
            if isinstance(made_from, Model)
            else made_from
        )

    return remake(weights, changed)


def _within_study(weights: Weights, cohort: Cohort, ledger: Ledger) -> Weights:
    """People outside the study, and rows before its time zero, must not inform a model of loss."""
    samples = [source.fitted.sample for source in scheme_of(weights).protocol.sources]
    if not cohort.find(
        lambda part: np.any([own.uses(part) for own in samples], axis=0) & ~ledger.enrolled(part)
    )[0]:
        return weights
    return with_models(weights, cohort, partial(restricted, keep=ledger.enrolled))


@recorded
def _product(*operands: Weights) -> Weights:
    parts = sorted(_settle_given(operands), key=lambda own: not own._scheme.protocol.decisions)
    cohort = reduce(joined, (own._scheme.cohort for own in parts))
    treatments = [own._scheme.protocol for own in parts if own._scheme.protocol.decisions]
    if len(treatments) > 1 and any(own.estimand != "ATE" or not own.main.by_score for own in treatments):
        raise OptionError(
            "Several models can share one treatment only with the default weights of cp.weigh. Use those."
        )
    decisions = tuple(source for own in treatments for source in own.decisions)
    if decisions and not (ledger := Protocol(cohort, decisions).ledger).takes_all:
        parts[len(treatments) :] = [_within_study(own, cohort, ledger) for own in parts[len(treatments) :]]
    schemes = [own._scheme for own in parts]
    for first, second in itertools.combinations(schemes, 2):
        for pair in itertools.product(first.protocol.sources, second.protocol.sources):
            check_pair(cohort, *sorted(pair, key=lambda source: source.stage))
    main, *others = schemes
    protocol = replace(
        main.protocol,
        cohort=cohort,
        sources=tuple(source for own in schemes for source in own.protocol.sources),
        exclusions=tuple(test for own in schemes for test in own.protocol.exclusions),
    )
    scheme = replace(
        main,
        protocol=protocol,
        recipe=Product(tuple(own.recipe for own in schemes)),
        method=" × ".join(
            dict.fromkeys(
                [
                    main.method,
                    *(own.method[0].lower() + own.method[1:] for own in others if own.method != main.method),
                ]
            )
        ),
        remarks=tuple(
            dict.fromkeys([*(note for own in schemes for note in own.remarks), *_check_sampling(protocol)])
        ),
        unstackable=next(filter(None, (own.unstackable for own in schemes)), None),
        truncations=tuple(bounds for own in schemes for bounds in own.truncations),
    )
    return Weights(scheme.checked(), operands)


def _settle_given(operands: Sequence[Weights]) -> list[Weights]:
    """Beside a modelled treatment, given weights for another response can only be those of a loss."""
    modelled = {own._scheme.protocol.treatment for own in operands if own._as_loss is None} - {None}
    return [
        own._as_loss()
        if own._as_loss and modelled and own._scheme.protocol.treatment not in modelled
        else own
        for own in operands
    ]


def _check_sampling(protocol: Protocol) -> list[Note]:
    """Refuse two columns of sampling weights, and warn of a model that lacks the one."""
    if len({source.model.sampling for source in protocol.sources} - {None}) > 1:
        raise OptionError("The models have different sampling weights. Give both the same column.")
    cautions = [
        caution(
            f"The model of `{source.response.text}` was fitted without the sampling weights, which biases "
            "the estimate if sampling depends on that. Give it sampling_weights= too.",
            "weights",
        )
        for source in protocol.sources
        if protocol.sampling and source.model.sampling is None and source.fitted.given is None
    ]
    for text in cautions:
        warn(text)
    return cautions
