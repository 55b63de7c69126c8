"""A treatment or censoring model, as users see it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort, open_cohort
from counterpoise.data.partition import Partition
from counterpoise.entry import expect, public
from counterpoise.errors import EXAMPLE, DataError, count
from counterpoise.formula.design import Design
from counterpoise.formula.expression import HISTORY
from counterpoise.formula.sample import refuse_missing, take_census
from counterpoise.models.checks import refuse_gaps
from counterpoise.models.enrolment import columns_of, enrol
from counterpoise.models.model_fit import ModelFit
from counterpoise.reading.files import open_source
from counterpoise.reading.sources import has
from counterpoise.result import Array, Result


@dataclass(frozen=True, eq=False, repr=False)
class Model(Result):
    """A fitted model. `.table` holds its coefficients."""

    _fit: ModelFit

    @property
    def formula(self) -> str:
        """The formula, as text."""
        return self._fit.formula

    @property
    def n_rows(self) -> int:
        """The number of rows at risk."""
        return self._fit.n_rows

    @property
    def loglik(self) -> float:
        """The log-likelihood."""
        return self._fit.loglik

    @property
    def rank(self) -> int:
        """The number of coefficients that are not aliased."""
        return self._fit.rank

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return self._fit.aic

    @property
    def aliased(self) -> list[str]:
        """Columns that earlier ones explain. Their rows in the table are null."""
        return self._fit.aliased

    @property
    def vcov(self) -> Array:
        """The covariance matrix of the coefficients, in the table's order; NaN where one has no estimate."""
        return self._fit.vcov.copy()

    @property
    def title(self) -> str:
        return f"{self._fit.kind}: {self.formula}\n{self._fit.size}"

    @property
    def notes(self) -> tuple[str, ...]:
        return self._fit.notes

    @property
    def _table(self) -> pl.DataFrame:
        return self._fit.table

    @public
    def predict(self, new: Any = None) -> Array:
        """The fitted probability (or mean dose) on each row, in the caller's order.

        Parameters
        ----------
        new : table or path, optional
            Other rows to score. By default, the rows that the model was given.

        Returns
        -------
        numpy.ndarray
            NaN on rows that are not at risk. A multinomial model gives a column for each arm.

        Examples
        --------
        >>> import counterpoise as cp
        >>> people = cp.simulate(500, times=1, seed=1)
        >>> cp.fit("a ~ l + age", people).predict(people.head(3)).shape
        (3,)
        """
        fitted, cohort = self._fit.fitted, self._fit.cohort
        design = fitted.design
        if new is not None:
            cohort, design = _open(self._fit, new)

        def scores(part: Partition) -> Array:
            matrix = design.matrix(part)
            means = np.atleast_2d(fitted.problem.family.mean(fitted.eta_on(part, matrix)))
            return np.squeeze(
                [part.spread(matrix.rows, mean, np.nan) for mean in means], axis=0 if len(means) == 1 else ()
            )

        return cohort.gather(scores, fill=np.nan).T


def fit_of(model: Model) -> ModelFit:
    """What a model holds. Anything else is refused."""
    expect(model, Model, "a model from cp.fit")
    return model._fit


def _open(model: ModelFit, new: Any) -> tuple[Cohort, Design]:
    design, old = model.fitted.design, model.cohort
    nodes = [*design.formula.factors, *filter(None, [design.sample.condition])]
    names = [name for node in nodes for name in node.columns]
    enrolment = old.enrolment._replace(end=None)
    names += columns_of(enrolment)
    source = open_source(new, names, [old.id] if old.id else [])
    historic = old.time and any(inner.op in HISTORY for node in nodes for inner in node.walk())
    keyed = old.id and (
        historic or (old.time and any(enrolment)) or (model.fitted.learners and has(source, old.id))
    )
    # A clock that is reset has the model's times only afterwards.
    like = (None if enrolment.entry == "reset" else old.whole.times, old.store.levels)
    cohort = open_cohort(
        source, old.id if keyed else None, old.time, names or source.names[:1], old.executor, like
    )
    cohort = enrol(cohort, enrolment, old.times)
    if historic and (late := cohort.find(_enters_late))[0] and not old.find(_enters_late)[0]:
        raise DataError(
            "The model uses each person's history from the first time, and "
            f"{count(late[0], 'person starts', 'people start')} later here{EXAMPLE}. "
            "Give their earlier rows too.",
            late[1],
        )
    cut_by = tuple(node for node in design.sample.cut_by if set(node.columns) <= set(names))
    sample, active = replace(design.sample, cut_by=cut_by, exclusions=(), restrictions=()), design.active
    sample = sample.within(lambda part: active[part.rows.time])
    if not sample.cut_at_gaps:
        refuse_gaps(cohort)
    refuse_missing(
        take_census(cohort, sample, design.formula.atoms), "Fill in those cells, or remove the rows."
    )
    return cohort, replace(design, sample=sample)


def _enters_late(part: Partition) -> Array:
    return np.asarray(part.is_first() & (part.rows.time > 0))


def observed_fit(model: Model) -> ModelFit:
    """What a model holds, if its data hold its response."""
    fit = fit_of(model)
    fit.cohort.require(fit.fitted.response.node.columns)
    return fit
