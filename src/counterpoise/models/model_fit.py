"""A fitted model with its cohort: what a `Model` holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.engine.covariance import Covariance, ModelBased, check_sandwich, outer_sum, sandwich
from counterpoise.engine.solution import Reported, Solution
from counterpoise.errors import OptionError, check_choice, count, listing
from counterpoise.formula.design import Design
from counterpoise.formula.expression import Node, call, column
from counterpoise.formula.sample import Census
from counterpoise.formula.terms import term_name
from counterpoise.models.cells import Cells, find_cells
from counterpoise.models.fitted import Fitted
from counterpoise.models.tails import find_tails
from counterpoise.models.variables import Variable, describe_variables, typical_values
from counterpoise.result import Array, estimates

ModelVariance = Literal["model", "robust"]


@dataclass(frozen=True, eq=False, repr=False)
class ModelFit:
    """A fitted model, the cohort that it was fitted to, and the options behind it."""

    cohort: Cohort
    fitted: Fitted
    census: Census
    family: str = "binomial"
    variance: str = "model"
    sampling: Node | None = None
    absorbing: bool = False
    remarks: tuple[str, ...] = ()
    centres: Mapping[Node, float] = field(default_factory=dict)
    recentred: tuple[Design, Any] | None = None  # the design that is shown, and its coefficients' contrasts

    @property
    def shown(self) -> Design:
        """The design whose coefficients are reported."""
        return self.recentred[0] if self.recentred else self.fitted.design

    @property
    def formula(self) -> str:
        return self.shown.formula.text

    @property
    def n_rows(self) -> int:
        """The number of rows at risk."""
        return int(self.census.by_time.sum())

    @property
    def one_decision(self) -> bool:
        """Whether nobody has more than one row at risk in this model."""
        return self.census.one_each

    @cached_property
    def loglik(self) -> float:
        fitted = self.fitted
        if fitted.solution is None:
            return float(self.cohort.total(lambda part: fitted.sampling(part) @ fitted.log_density(part)))
        if self.family == "gaussian":
            total = self.cohort.total(lambda part: fitted.sampling(part).sum())
            return float(-total / 2 * (np.log(-4 * np.pi * fitted.solution.value / total) + 1))
        return fitted.solution.value

    @property
    def rank(self) -> int:
        self.need_coefficients("rank")
        return self.fitted.solution.aliasing.rank if self.fitted.solution else self.fitted.problem.space.size

    @property
    def degrees(self) -> float:
        """The effective number of parameters: less than the rank under smoothing."""
        return self.fitted.smoothing.total_degrees if self.fitted.smoothing else self.rank

    @property
    def aic(self) -> float:
        if self.sampling is not None:
            raise OptionError(
                "With sampling weights there is no likelihood, and so no AIC. Compare by balance."
            )
        self.need_estimates("AIC")
        return -2 * self.loglik + 2 * (self.degrees + (self.family == "gaussian"))

    @property
    def aliased(self) -> list[str]:
        return self._names(self.reported.aliased)

    def _names(self, chosen: Array) -> list[str]:
        names = self.shown.names
        return list(dict.fromkeys(names[j % len(names)] for j in np.flatnonzero(chosen)))

    def need_coefficients(self, what: str) -> None:
        """Refuse something that a learner's scores cannot give."""
        if self.fitted.learners:
            raise OptionError(
                f"A learner has no coefficients, so it gives no {what}. Fit a logistic model for that."
            )

    def need_estimates(self, what: str) -> Solution:
        """The solution, if the coefficients were estimated here."""
        self.need_coefficients(what)
        if self.fitted.solution is None:
            raise OptionError(
                f"These coefficients were given, not estimated, so there is no {what}. Use cp.fit."
            )
        return self.fitted.solution

    def need_binary(self, what: str) -> None:
        """Refuse something that is defined only for two arms."""
        if self.family != "binomial":
            raise OptionError(f'{what} applies to family="binomial" only, and this model is {self.family}.')

    @cached_property
    def reported(self) -> Reported:
        """The coefficients as contrasts of the working parameters."""
        self.need_coefficients("coefficients")
        contrasts = self.recentred[1] if self.recentred else None
        if self.fitted.solution:
            return self.fitted.solution.report(contrasts)
        contrasts = self.fitted.problem.to_coefficients() if contrasts is None else contrasts
        return Reported(contrasts, np.diff(contrasts.indptr) == 0, np.zeros(contrasts.shape[0], dtype=bool))

    @cached_property
    def meat(self) -> Array:
        """The sum over people of their scores' outer products."""
        solution = self.need_estimates("robust variance")
        check_sandwich(solution.problem.space.size)
        return outer_sum(self.cohort, solution.person_scores)

    def std_errors(self, contrasts: Any, variance: str | None = None) -> Array:
        """Standard errors of contrasts of the working parameters; NaN if the coefficients were given."""
        solution = self.fitted.solution
        variance = check_variance(variance or self.variance, self.sampling)
        if solution is None:
            return np.full(contrasts.shape[0], np.nan)
        covariance: Covariance | ModelBased = ModelBased(solution.inverse, self.fitted.dispersion)
        if variance == "robust":
            covariance = sandwich(solution.inverse, self.meat)
        return covariance.std_errors(contrasts)

    def estimates(
        self, names: Sequence[str], contrasts: Any, variance: str | None, *, ratio: bool
    ) -> pl.DataFrame:
        """A table of contrasts of the working parameters, null where the data do not determine one."""
        solution = self.fitted.solution
        known = np.where(solution.inverse.estimable(contrasts), 1, np.nan) if solution else 1
        values, errors = contrasts @ self.fitted.parameters, self.std_errors(contrasts, variance)
        return estimates(names, known * values, known * errors, ratio=ratio)

    @cached_property
    def arm_sizes(self) -> Array:
        """How many rows at risk each arm has."""
        fitted, arms = self.fitted, len(self.fitted.response.arms)
        return self.cohort.total(lambda part: np.bincount(fitted.observed(part).astype(int), minlength=arms))

    @cached_property
    def variables(self) -> list[Variable]:
        """The variables that the predictors are made from, apart from time."""
        design = self.fitted.design
        return describe_variables(self.cohort, design.sample, design.formula.factors)

    @cached_property
    def typical(self) -> dict[Node, tuple[Any, list[Any]]]:
        """Each variable's central value, and the values to show it at."""
        return typical_values(self.cohort, self.fitted.sample, self.variables)

    @cached_property
    def cells(self) -> Cells:
        """How often each arm occurs in each covariate cell."""
        cohort, fitted, previous = self.cohort, self.fitted, None
        node, variables = fitted.response.node, list(self.variables)
        can_change = fitted.response.arms and not (self.one_decision or self.absorbing)
        if can_change and node.op != "dropout" and set(node.columns) <= cohort.store.complete:
            # Positivity is judged within treatment history, whether or not the model holds it.
            lagged = call("lag", node)
            known = [v for v in variables if v.node == lagged and v.levels]
            (previous,) = known or describe_variables(cohort, fitted.sample, [call("C", lagged)])
            variables += [] if known else [previous]
        cells = find_cells(cohort, fitted, variables, self.one_decision)
        tails = find_tails(cohort, fitted, self.variables, previous)
        return replace(cells, found=sorted([*cells.found, *tails], key=lambda cell: -cell.n))

    @cached_property
    def table(self) -> pl.DataFrame:
        if self.fitted.learners:
            return estimates([], np.empty(0), np.empty(0))
        reported, names, k = self.reported, self.shown.names, self.fitted.problem.family.k
        values = reported.blank(reported.contrasts @ self.fitted.parameters)
        table = estimates(names * k, values, reported.blank(self.std_errors(reported.contrasts)))
        if k > 1:
            table.insert_column(0, pl.Series("level", np.repeat(self.fitted.response.arms[1:], len(names))))
        return table

    @cached_property
    def vcov(self) -> Array:
        """The covariance of the reported coefficients."""
        solution, reported = self.need_estimates("covariance"), self.reported
        check_sandwich(len(reported.aliased))
        directions = solution.inverse.solve(reported.contrasts.toarray())
        if self.variance == "robust":
            covariance = directions @ self.meat @ directions.T
        else:
            covariance = self.fitted.dispersion * (reported.contrasts @ directions.T)
        return reported.blank(reported.blank(covariance).T)

    @property
    def kind(self) -> str:
        """What sort of model it is."""
        kind = {"binomial": "Logistic", "multinomial": "Multinomial logistic", "gaussian": "Linear"}[
            self.family
        ]
        return f"{type(self.fitted.method).__name__ if self.fitted.learners else kind} model"

    @property
    def size(self) -> str:
        """How much data is behind it, in words."""
        size = count(self.census.people, "person", "people")
        if not self.one_decision:
            size = (
                f"{count(self.n_rows, 'row')} at risk, {size}, "
                f"{count(self.fitted.design.active.sum(), 'time')}"
            )
        if self.fitted.given is None:
            size += f"; log-likelihood {self.loglik:,.2f}"
        return size

    @property
    def notes(self) -> tuple[str, ...]:
        fitted, notes = self.fitted, [*self.cohort.source.notes, *self.remarks]
        if fitted.learners:
            return (*notes, "Scores are cross-fitted over 5 folds of people. A learner has no coefficients.")
        if fitted.solution is None:
            notes.append("The coefficients were given, so they have no standard errors.")
        elif self.variance == "robust":
            notes.append("Standard errors are robust, clustered by person.")
        if fitted.method == "firth":
            notes.append("Fitted with Firth's penalty.")
        if fitted.smoothing:
            q = fitted.problem.space.q
            pairs = zip(fitted.smoothing.predictors, fitted.smoothing.degrees, strict=True)
            shown = listing(
                (f"{fitted.design.predictor_name(j % q)} {degrees:.1f}" for j, degrees in pairs), 40
            )
            notes.append(
                f"Effective degrees of freedom of the smoothed slopes (1 is a common slope): {shown}."
            )
        if self.aliased:
            notes.append(f"Aliased with earlier columns, and left out: {listing(self.aliased, 10)}.")
        if fitted.problem.limits:
            notes.append(
                "Fitted to the limit (a probability of 0 or 1), where an arm never occurs: "
                f"{self.cells.at_limit()}. No finite estimate for: "
                f"{listing(self._names(self.reported.infinite), 10) or 'those cells'}."
            )
        terms = {frozenset(term) for term in self.shown.formula.terms}
        bare = [
            t
            for t in self.shown.formula.terms
            if len(t) > 1 and not all(self._has(terms, set(t) - {f}) for f in t)
        ]
        if bare:
            notes.append(
                f"Interactions without all their main effects: {listing(map(term_name, bare))}. Such a "
                "model can depend on where zero is; write `*` in place of `:` unless that is intended."
            )
        return tuple(notes)

    def _has(self, terms: set[frozenset[Node]], wanted: set[Node]) -> bool:
        """Whether a term is in the model; `C(x)` covers any function of x."""
        coarser = [
            wanted - {f} | {c} for f in wanted for t in terms for c in t if c.op == "C" and c.atoms == f.atoms
        ]
        return any(frozenset(option) in terms for option in (wanted, *coarser))

    def atom(self, name: str) -> Node:
        """The model's variable of this name."""
        formula = self.fitted.design.formula
        known = {
            "".join(node.text.split()): node.atoms[0] for node in formula.factors if len(node.atoms) == 1
        }
        known |= {"".join(text.split()): node for node in formula.atoms for text in (node.text, node.source)}
        if self.cohort.time:
            known["".join(self.cohort.time.split())] = column(self.cohort.time)
        if "".join(str(name).split()) not in known:
            check_choice("predictor", name, [node.text for node in formula.atoms])
        return known["".join(name.split())]


def check_variance(variance: str, sampling: Node | None) -> str:
    """Refuse a model-based variance under sampling weights."""
    if variance == "model" and sampling is not None:
        raise OptionError(
            'With sampling weights, model-based standard errors are wrong. Use variance="robust".'
        )
    return variance
