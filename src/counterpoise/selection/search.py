"""Add, one at a time, the terms that remove real imbalance."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.diagnostics.covariates import covariates_of
from counterpoise.diagnostics.imbalance import LARGE, Imbalance
from counterpoise.diagnostics.measure import Measured, measure
from counterpoise.diagnostics.moments import WEIGHT
from counterpoise.diagnostics.outliers import find_outliers
from counterpoise.diagnostics.remedies import terms_for
from counterpoise.diagnostics.review import SEARCH_ALARM, candidates_of, size_of
from counterpoise.diagnostics.screen import Candidate
from counterpoise.entry import check_number, public
from counterpoise.errors import DesignError, FitError, OptionError
from counterpoise.formula.learn import is_time_only
from counterpoise.formula.terms import Term, parse_formula, term_name
from counterpoise.models.fit import refit
from counterpoise.models.model import Model, observed_fit
from counterpoise.models.model_fit import ModelFit
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Source
from counterpoise.result import Array, Result
from counterpoise.weighting.factors import Factor
from counterpoise.weighting.recipes import Fixed
from counterpoise.weighting.weigh import weigh
from counterpoise.weighting.weights import scheme_of, weights_from

_LEAST_ESS_KEPT = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Search(Result):
    """The path of a search: a row for the start, and for each term added or passed over.

    Attributes
    ----------
    model : ModelFit
    added : list of str
    formula : str
    """

    _rows: pl.DataFrame
    model: Model
    added: list[str]

    @property
    def formula(self) -> str:
        return self.model.formula

    @property
    def title(self) -> str:
        return f"Search for interactions\n{self.formula}"

    @property
    def notes(self) -> tuple[str, ...]:
        return (
            "imbalance is the term's own, before it was added; worst is over all terms and times, "
            "afterwards.",
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw the worst imbalance after each step."""
        from counterpoise import style

        path = self._rows.filter(pl.col("action").is_in(["start", "forced", "added"]))
        names = [f"+ {term}" if term else "Start" for term in path["term"]]
        with style.canvas(ax, style.height_for(names) + 0.3) as ax:
            ax.plot(path["worst"], range(path.height), "o-", color=style.BLUE, markersize=4)
            style.row_labels(ax, names)
            ax.axvline(LARGE, color=style.GREY, linewidth=0.8, linestyle="--")
            ax.set(
                xlim=(0, None),
                xlabel="Worst imbalance",
                title="The search path",
            )
            return ax.figure


@public
def search(
    model: Model,
    *,
    force: str | Sequence[str] = (),
    forbid: str | Sequence[str] = (),
    threshold: float = 0.05,
    steps: int = 20,
) -> Search:
    """Add the squares, products and time interactions that a model needs for balance.

    A term is added only if the evidence for it is beyond what so many candidates would give by chance,
    its imbalance is above `threshold`, adding it lessens that, and overlap survives. A slope that changes
    gets the simplest shape that fits: a trend, a cubic, or one for each time. The outcome is never seen.

    Parameters
    ----------
    model : Model
        The start. All its terms are kept.
    force, forbid : str or list of str
        Terms to add whatever the data say, and terms never to add. Forbidding ``"C(t):x"`` or
        ``"t:x"`` rules out every shape over time for `x`.
    threshold : float
        The smallest imbalance worth a term.
    steps : int
        The most terms to add.

    Returns
    -------
    Search

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ C(t) + l + lag(a) + age + sex", cp.simulate(3000, seed=1), id="id", time="t")
    >>> sorted(cp.search(model).added)
    ['age:sex', 't:l']
    """
    fit = observed_fit(model)
    fit.need_estimates("search")
    check_number("threshold", threshold, 0, 1e6)
    check_number("steps", steps, 0, 1000, whole=True)
    time, start = fit.cohort.time, {frozenset(term) for term in fit.fitted.design.formula.terms}
    forced, forbidden = _terms(force), _terms(forbid)
    for name in (name for term in forbidden for factor in term for name in factor.columns):
        fit.cohort.source.find(name)
    barred = {_signature(term, time) for term in forbidden}
    if clash := [term for term in forced if _signature(term, time) in barred]:
        raise OptionError(f"`{term_name(clash[0])}` is both forced and forbidden. Choose one.")
    measured = _measure(fit)
    path = [_row("start", "", None, fit, measured)]
    if forced:
        fit = refit(fit, fit.fitted.design.formula.plus(forced))
        measured = _measure(fit)
        path.append(_row("forced", " + ".join(map(term_name, forced)), None, fit, measured))
    tried: set[Term] = set()
    for _ in range(steps):
        for candidate, terms in _proposals(fit, measured, threshold):
            if terms[-1] in tried or any(_signature(term, time) in barred for term in terms):
                continue
            tried.add(terms[-1])
            before = _largest(size_of(candidate, measured).after)
            try:
                larger = refit(fit, fit.fitted.design.formula.plus(terms))
                after = _measure(larger)
            except (FitError, DesignError):
                path.append(_row("passed over: no fit", term_name(terms[-1]), before, fit, measured))
                continue
            helps = _helps(size_of(candidate, measured), size_of(candidate, after))
            reason = _objection(fit, larger, measured, after, helps)
            path.append(
                _row(
                    f"passed over: {reason}" if reason else "added",
                    term_name(terms[-1]),
                    before,
                    larger,
                    after,
                )
            )
            if not reason:
                fit, measured = larger, after
                break
        else:
            break
    schema = {
        "action": pl.String,
        "term": pl.String,
        **dict.fromkeys(("imbalance", "worst", "ess", "parameters"), pl.Float64),
    }
    added = [term_name(term) for term in fit.fitted.design.formula.terms if frozenset(term) not in start]
    return Search(pl.DataFrame(path, schema, orient="row"), Model(fit), added)


def _terms(given: str | Sequence[str]) -> list[Term]:
    return [
        term
        for text in ([given] if isinstance(given, str) else given)
        for term in parse_formula(text, response=False).terms
        if term
    ]


def _signature(term: Term, time: str | None) -> tuple[frozenset[Any], bool]:
    """What a term is made of, whatever its coding or its shape over time."""
    return frozenset(atom for factor in term for atom in factor.atoms), any(
        f.atoms != [f] and f.op != "C" and not is_time_only(f, time) for f in term
    )


def _measure(model: ModelFit) -> Measured:
    """Balance under each row's own inverse probability, which is free of the noise of earlier rows."""
    if model.family == "gaussian":
        weights = weigh(Model(model))
    else:
        factor = Factor(model.fitted)

        def own(part: Partition) -> Array:
            return part.spread(factor.fitted.sample.rows(part), np.exp(factor.log(part)))

        weights = weights_from(Source(model, TREATMENT, method="given"), Fixed(own, "search"), "")
    return measure(
        scheme := scheme_of(weights), scheme.protocol.main, covariates_of(model, model.cohort), True
    )


def _proposals(
    model: ModelFit, measured: Measured, threshold: float
) -> Iterator[tuple[Candidate, list[Term]]]:
    """Each worthwhile candidate, with its terms: any missing lower-order ones, and then its own."""
    candidates, looks = candidates_of(
        model.cohort, measured.plain, find_outliers(model.cohort, measured.plain)
    )
    held = set(map(frozenset, model.fitted.design.formula.terms))
    for candidate in itertools.takewhile(lambda c: c.surprise > np.log(looks / SEARCH_ALARM), candidates):
        terms = terms_for(model, candidate)
        if _largest(size_of(candidate, measured).after) > threshold and frozenset(terms[-1]) not in held:
            yield candidate, terms


def _helps(before: Imbalance, after: Imbalance) -> bool:
    """Whether a term's imbalance fell. Each time counts by its size, so that a thin one does not decide."""
    rows = np.nan_to_num(before.rows)
    return bool((rows * after.size**2).sum() < (rows * before.size**2).sum())


def _objection(
    model: ModelFit, larger: ModelFit, before: Measured, after: Measured, helps: bool
) -> str | None:
    if _ess(after) < _LEAST_ESS_KEPT * _ess(before):
        return "wrecks overlap"
    if larger.fitted.problem.limits:
        never = [
            sum(cell.n for cell in each.cells.found if cell.status == "never") for each in (model, larger)
        ]
        if never[1] > never[0] or (
            len(larger.fitted.problem.limits) > len(model.fitted.problem.limits) and never[1]
        ):
            return "wrecks overlap"
    return None if helps else "balance no better"


def _largest(values: Array) -> float:
    return float(np.nan_to_num(np.abs(values)).max(initial=0))


def _ess(measured: Measured) -> float:
    with np.errstate(all="ignore"):
        sizes = measured.moments.ess(WEIGHT)
    return float(np.nansum(sizes if measured.plain.fitted.response.arms else sizes[:, 0]))


def _row(
    action: str, term: str, imbalance: float | None, model: ModelFit, measured: Measured
) -> tuple[Any, ...]:
    return action, term, imbalance, _largest(measured.imbalance.after), _ess(measured), float(model.degrees)
