"""Several sets of weights side by side, judged on the same terms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import polars as pl

from counterpoise.data.partition import Partition
from counterpoise.diagnostics.covariates import Covariates, covariates_of
from counterpoise.diagnostics.imbalance import LARGE
from counterpoise.diagnostics.judged import source_of
from counterpoise.diagnostics.measure import measure
from counterpoise.engine.families import IMPOSSIBLE
from counterpoise.entry import check_number, expect, public
from counterpoise.errors import FitError, OptionError, check_choice, listing
from counterpoise.formula.expression import call
from counterpoise.inference.units import PoissonResample
from counterpoise.models.enrolment import joined
from counterpoise.models.fitted import Fitted
from counterpoise.models.learners import FOLDS, folds_of
from counterpoise.models.model_fit import ModelFit
from counterpoise.result import Array, Result, Table
from counterpoise.weighting.scheme import Scheme
from counterpoise.weighting.summary import describe_rows
from counterpoise.weighting.weights import Weights, scheme_of

_EXTREME = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """A row for each specification. The first is the reference for `gain`."""

    _heading: str
    _rows: pl.DataFrame
    _remarks: Sequence[str]
    _models: Mapping[str, ModelFit]

    @public
    def moved(self, name: str | None = None, n: int = 10) -> Table:
        """The rows whose probability of what happened changes most, from the first specification to another.

        Examples
        --------
        >>> import counterpoise as cp
        >>> people = cp.simulate(500, times=1, seed=1)
        >>> both = {f: cp.weigh(cp.fit(f, people)) for f in ("a ~ l + age", "a ~ l + age * sex")}
        >>> cp.compare(both, replicates=0).moved(n=3).table.height
        3
        """
        check_choice("name", name := name or list(self._models)[-1], self._models)
        check_number("n", n, 1, 1e6, whole=True)
        reference, other = next(iter(self._models.values())), self._models[name]
        before, after, cohort = reference.fitted, other.fitted, other.cohort
        nodes, id_name = list(dict.fromkeys([after.response.node, *after.design.formula.atoms])), cohort.id

        def largest(part: Partition) -> pl.DataFrame:
            old, new = (
                part.spread(f.sample.rows(part), f.log_density(part), np.nan) for f in (before, after)
            )
            change = np.nan_to_num(np.abs(new - old))
            rows = np.argpartition(-change, min(n, len(part)) - 1)[:n]
            table = pl.DataFrame(
                {"before": np.exp(old[rows]), "after": np.exp(new[rows]), "change": change[rows]}
            )
            return describe_rows(after.sample.scope(part), rows, id_name, nodes, table)

        table = pl.concat(cohort.map(largest)).sort(["change", "row"], descending=[True, False]).head(n)
        return Table(
            f"Rows whose scores moved most under {name}", table, ["change is the absolute log ratio."]
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw each specification's worst and mean imbalance."""
        from counterpoise import style

        names = [f"{row['name']} (ESS {row['ess']:,.0f})" for row in self._rows.iter_rows(named=True)]
        with style.canvas(ax, style.height_for(names) + 0.4) as ax:
            for kind, mark, colour in (("worst", "D", style.ORANGE), ("mean", "o", style.BLUE)):
                sizes = self._rows[f"{kind}_imbalance"]
                ax.plot(sizes, range(len(names)), mark, color=colour, markersize=5, label=kind.capitalize())
            ax.axvline(LARGE, color=style.GREY, linewidth=0.8, linestyle="--")
            style.row_labels(ax, names)
            ax.set(
                xlim=(0, None),
                xlabel="Absolute imbalance over all terms",
                title=self._heading,
            )
            style.legend(ax)
            return ax.figure


@public
def compare(specifications: Mapping[str, Weights], *, replicates: int = 20, seed: int = 0) -> Comparison:
    """Compare specifications by balance, by the weights that they give, and by fit.

    Balance is judged on every variable of any of the models, with all squares and products, at every time.

    Parameters
    ----------
    specifications : dict
        Weights for the same treatment and rows, by name. The first is the reference.
    replicates : int
        Resamples of people, with every model refitted, for `gain_stability`. 0 skips them.
    seed : int

    Returns
    -------
    Comparison
        `gain` is the fall in worst imbalance from the reference, and `gain_stability` the share of
        resamples in which it is positive. `extreme_scores` is the share of rows on which some arm has
        under a 1% chance. `cv_log_loss` is cross-validated over 5 folds of people.

    Examples
    --------
    >>> import counterpoise as cp
    >>> visits = cp.simulate(2000, seed=1)
    >>> formulas = {"common": "a ~ C(t) + l + lag(a)", "free": "a ~ C(t) * l + lag(a)"}
    >>> both = {name: cp.weigh(cp.fit(f, visits, id="id", time="t")) for name, f in formulas.items()}
    >>> cp.compare(both, replicates=10).table["gain_stability"].to_list()
    [None, 1.0]
    """
    expect(specifications, Mapping, "a dict of weights by name")
    check_number("replicates", replicates, 0, 1e5, whole=True)
    check_number("seed", seed, 0, 2**62, whole=True)
    if not specifications:
        raise OptionError("There is nothing to compare. Give a dict of weights by name.")
    schemes = [scheme_of(weights) for weights in specifications.values()]
    if any(scheme.copies for scheme in schemes):
        raise OptionError(
            "cp.compare judges weight models. Give it the weights from before cp.clone or cp.trials."
        )
    first = schemes[0]
    if any(scheme.protocol.main.response != first.protocol.main.response for scheme in schemes):
        raise OptionError("These weights are for different treatments. Compare specifications of one.")
    cohort = reduce(joined, (scheme.cohort for scheme in schemes))
    each = [replace(scheme, protocol=replace(scheme.protocol, cohort=cohort)) for scheme in schemes]
    factors = list(
        dict.fromkeys(call("C", v.node) if v.is_category else v.node for w in each for v in w.model.variables)
    )
    if not factors:
        raise OptionError("These models have no covariate to judge them on. Add some.")
    shared = [covariates_of(scheme.model, cohort, factors, fill=True) for scheme in each]
    sizes = [_imbalance(scheme, covariates) for scheme, covariates in zip(each, shared, strict=True)]
    stability, notes = _stability(each, shared, replicates, seed)
    rows: list[dict[str, Any]] = []
    for name, scheme, own, stable in zip(specifications, each, sizes, stability, strict=True):
        model = replace(scheme.model, cohort=cohort)
        estimated, same_rows = model.fitted.solution is not None, model.n_rows == first.model.n_rows
        rows.append(
            {
                "name": str(name),
                "worst_imbalance": own.max(),
                "mean_imbalance": own.mean(),
                "gain": sizes[0].max() - own.max() if rows else np.nan,
                "gain_stability": stable,
                "ess": scheme.ess,
                "max_weight": scheme.table["max"].max(),
                "extreme_scores": _extreme_share(model),
                "parameters": model.degrees if estimated else np.nan,
                "aic": model.aic if estimated and same_rows and not model.sampling else np.nan,
                "cv_log_loss": _log_loss(model) if same_rows else np.nan,
            }
        )
    table = pl.DataFrame(rows).with_columns(pl.exclude("name").cast(pl.Float64).fill_nan(None))
    if len({scheme.model.n_rows for scheme in each}) > 1:
        notes.append("AIC and log loss are blank for a model that uses other rows than the first.")
    if filled := [f"`{atom.text}`" for own in shared for atom in own.sample.context.fills]:
        notes.append(
            f"Balance counts a missing {listing(dict.fromkeys(filled))} as its median or first level."
        )
    if any(len(scheme.protocol.sources) > 1 for scheme in each):
        notes.append(
            "Only the first model of each product is judged. Compare censoring weights on their own."
        )
    if len({scheme.protocol.estimand for scheme in each}) > 1:
        notes.append("The estimands differ, so these weights answer different questions.")
    notes.append(
        "Prefer the simplest specification whose balance is as good as any. Fit alone should not decide."
    )
    models = {
        str(name): replace(scheme.model, cohort=cohort)
        for name, scheme in zip(specifications, each, strict=True)
    }
    return Comparison("Specifications compared", table, notes, models)


def _imbalance(scheme: Scheme, covariates: Covariates) -> Array:
    after = measure(scheme, source_of(scheme, None), covariates, True).imbalance.after
    return np.abs(after[np.isfinite(after)]) if np.isfinite(after).any() else np.array([np.nan])


def _stability(
    each: Sequence[Scheme], shared: Sequence[Covariates], replicates: int, seed: int
) -> tuple[Array, list[str]]:
    """How often each specification beats the first, over resamples."""
    worst, notes = np.full((replicates * (len(each) > 1), len(each)), np.nan), []
    for number, row in enumerate(worst):
        resample = PoissonResample(None, seed, number)
        for j, (scheme, covariates) in enumerate(zip(each, shared, strict=True)):
            # Some weights cannot be refitted quickly, so there only the people change.
            with suppress(FitError):
                weighing = (
                    replace(scheme.weighing, resample=resample)
                    if scheme.unstackable
                    else scheme.weighing.refit(scheme.cohort, resample)
                )
                row[j] = _imbalance(scheme.reweighed(weighing), covariates).max()
    if len(worst) and any(scheme.unstackable for scheme in each):
        notes.append(
            "Weights from matching, classes, a learner or elsewhere are held fixed in the resamples."
        )
    both = np.isfinite(worst) & np.isfinite(worst[:, :1])
    if failed := int((~both).any(axis=1).sum()):
        notes.append(f"{failed} of {replicates} resamples could not be fitted for every specification.")
    with np.errstate(invalid="ignore"):
        shares = (worst < worst[:, :1] - 1e-9).sum(axis=0) / both.sum(axis=0)
    return np.append(np.nan, shares[1:]), notes


def _extreme_share(model: ModelFit) -> float:
    fitted = model.fitted
    if not fitted.response.arms:
        return np.nan
    return float(
        model.cohort.total(lambda part: np.count_nonzero(fitted.shares(part).min(axis=0) < _EXTREME))
        / model.n_rows
    )


def _outside_fold(fold: int, part: Partition) -> Array:
    return np.asarray(folds_of(part) != fold, dtype=float)[part.rows.person]


def _held_out_loss(fitted: Fitted, trained: Fitted, fold: int, part: Partition) -> Array:
    weights = fitted.sampling(part) * (folds_of(part) == fold)[fitted.sample.rows(part).person]
    # A model that calls something impossible, which then happens, has an infinite loss.
    logs = np.where((logs := trained.log_density(part)) < IMPOSSIBLE + 1, -np.inf, logs)
    return np.array([-np.where(weights > 0, weights * logs, 0).sum(), weights.sum()])


def _log_loss(model: ModelFit) -> float:
    """The mean log loss on people whom the fit did not see. A learner's scores are already such."""
    fitted, cohort = model.fitted, model.cohort
    try:
        trained = [
            fitted.refit(cohort, partial(_outside_fold, fold)) if fitted.solution else fitted
            for fold in range(FOLDS)
        ]
    except FitError:
        return np.nan
    loss, size = np.sum(
        [cohort.total(partial(_held_out_loss, fitted, own, fold)) for fold, own in enumerate(trained)], axis=0
    )
    return float(loss / size)
