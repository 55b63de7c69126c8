"""Findings about a model's terms: what is imbalanced, miscalibrated or unstable, and what to add."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.diagnostics.calibration import judge, stratify
from counterpoise.diagnostics.covariates import Covariates, covariates_of
from counterpoise.diagnostics.imbalance import FALSE_ALARM, LARGE, Imbalance, critical_value
from counterpoise.diagnostics.measure import Measured, measure
from counterpoise.diagnostics.moments import BASE
from counterpoise.diagnostics.screen import Candidate, screen
from counterpoise.errors import code, count, listing
from counterpoise.formula.terms import term_source
from counterpoise.models.model_fit import ModelFit
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Source
from counterpoise.result import Array
from counterpoise.weighting.scheme import Scheme

_MOST_TERMS = 6


_MOST_PRODUCTS = 2e6


class Finding(NamedTuple):
    """What was seen, where, and what to try."""

    severity: str
    check: str
    message: str


def size_of(candidate: Candidate, measured: Measured) -> Imbalance:
    """A candidate's imbalance: at each time if it is a time interaction, and otherwise over all times."""
    name = measured.plain_names[candidate.position]
    own = Imbalance(*(values[..., [measured.names.index(name)]] for values in measured.imbalance))
    return own if candidate.shapes else own.over_groups()


def misfit(scheme: Scheme, source: Source) -> Iterator[Finding]:
    """Imbalance, named by the term that best explains it; then miscalibration, if nothing else shows."""
    covariates = covariates_of(source.model, scheme.cohort)
    if not covariates.columns:
        return
    products = len(covariates.crossed) ** 2 * covariates.n_groups < _MOST_PRODUCTS
    measured = measure(scheme, source, covariates, products)
    named: set[str] = set()
    found = [
        *(_missing_terms(source, measured, named) if products else ()),
        *_imbalance(source, measured, named),
    ]
    yield from found
    if not named and not any(finding.severity == "problem" for finding in found):
        yield from _calibration(scheme, source, covariates)
    if not products:
        yield Finding(
            "note", "balance", ("There are too many covariates and times to check their products too.")
        )
    yield from _unstable(source.model, measured)
    if source.model.family == "gaussian" and source.by_score:
        yield from _uneven_spread(scheme, covariates)


def _uneven_spread(scheme: Scheme, covariates: Covariates) -> Iterator[Finding]:
    """A covariate that is correlated with the size of a dose's residual."""
    fitted = covariates.fitted

    def products(part: Partition) -> Array:
        size, sums = (
            np.abs(fitted.observed(part) - fitted.eta(part)[0]),
            np.zeros((6, len(covariates.columns))),
        )
        for _, rows, x in covariates.blocks(part):
            own = np.broadcast_to(size[rows], x.shape)
            sums += np.sum([np.ones_like(x), x, own, x**2, own**2, x * own], axis=-1)
        return sums

    n, *sums = scheme.cohort.total(products)
    x, size, xx, sizes, both = np.array(sums) / n
    with np.errstate(all="ignore"):
        correlation = np.nan_to_num(
            np.abs(both - x * size) / np.sqrt((xx - x**2) * (sizes - size**2)), posinf=0
        )
    worst = int(np.argmax(correlation))
    if correlation[worst] > max(LARGE, critical_value(len(n)) / n[0] ** 0.5):
        yield Finding(
            "warning",
            "calibration",
            f"The dose's spread depends on {code(covariates.columns[worst].name)}, and the model takes it as "
            "constant, so a curved dose-response would be biased. Transform the dose, or group it and use "
            'family="multinomial".',
        )


def _where(model: ModelFit, own: Imbalance, chosen: Array) -> str:
    """The times and the size of an imbalance."""
    times = np.flatnonzero(chosen.any(axis=(1, 2)))
    at = f" at {model.cohort.times.describe(times)}" if len(chosen) > 1 else ""
    measure = ("SMD" if model.fitted.response.arms else "correlation") + " up to" * bool(chosen.sum() > 1)
    return f"{at} ({measure} {np.abs(own.after[chosen]).max():.2f})"


def _missing_terms(source: Source, measured: Measured, named: set[str]) -> Iterator[Finding]:
    """Terms that the data call for, beyond chance. Their columns are added to `named`."""
    model, small = source.model, []
    candidates, looks = screen(model.cohort, measured.plain)
    # One missing term makes its relatives look needed too, though far less so.
    least = max(np.log(looks / FALSE_ALARM), candidates[0].surprise / 10) if candidates else 0
    for candidate in candidates[:_MOST_TERMS]:
        name, term = measured.plain_names[candidate.position], code(term_source(candidate.term))
        if candidate.surprise <= least or term in named:
            continue
        named |= {term, name}
        own = size_of(candidate, measured)
        large = np.nan_to_num(np.abs(own.after)) > LARGE
        clear = large & (np.abs(own.after) > 2 * own.noise)
        if large.any():
            advice = "use a more flexible learner" if model.fitted.learners else f"add {term}"
            where = _where(model, own, clear if clear.any() else large)
            yield Finding("problem", "balance", f"{code(name)} is imbalanced{where}: {advice}.")
        else:
            small.append(term)
    if small and source.by_score:
        yield Finding(
            "note",
            "balance",
            (f"{listing(small)} would fit the data better, but would remove little imbalance."),
        )


def _imbalance(source: Source, measured: Measured, named: set[str]) -> Iterator[Finding]:
    """Flagged terms that no missing term accounts for, and large differences that may be chance."""
    model, covariates, names = source.model, measured.plain, measured.names
    flagged, sizes = measured.imbalance.flagged(), np.nan_to_num(np.abs(measured.imbalance.after))
    ranked = [
        j for j in np.argsort(-(sizes * flagged).max(axis=(0, 1)), kind="stable") if names[j] not in named
    ]
    if worst := [j for j in ranked if flagged[..., j].any()]:
        own = Imbalance(*(values[..., worst[:1]] for values in measured.imbalance))
        others = (
            f" So {'is' if len(worst) == 2 else 'are'} {listing((code(names[j]) for j in worst[1:]), 4)}."
        )
        advice = (
            "Try splines or interactions (cp.search), less truncation, or a population with more overlap."
        )
        message = f"{code(names[worst[0]])} is imbalanced{_where(model, own, flagged[..., worst[:1]])}."
        message += (
            f"{others * (len(worst) > 1)} {'Check again after the changes above.' if named else advice}"
        )
        yield Finding("problem", "balance", message)
    mains = {own.name for own in covariates.columns}
    if chance := [j for j in ranked if names[j] in mains and j not in worst and sizes[..., j].max() > LARGE]:
        noisy, largest = [code(names[j]) for j in chance], sizes[..., chance].max()
        when = "" if covariates.pooled else " at some times"
        message = (
            f"Imbalance passes {LARGE}{when} for {listing(noisy, 4)} (up to {largest:.2f}), but no further "
            "than sampling noise would take it."
        )
        if covariates.pooled and source.stage == TREATMENT and model.fitted.response.arms:
            message += ' Consider method="entropy", or adjust= in cp.effect.'
        yield Finding("warning" if covariates.pooled else "note", "balance", message)


def _calibration(scheme: Scheme, source: Source, covariates: Covariates) -> Iterator[Finding]:
    fitted, times = source.fitted, scheme.cohort.times
    strata = stratify(scheme.cohort, covariates, 5, True)
    sums = strata.sums
    if not covariates.pooled:  # a small stratum shows best over all times; a wrong intercept, over all strata
        sums = np.concatenate([sums, sums.sum(axis=2, keepdims=True)], axis=2)
        everyone = sums[..., np.array(strata.terms) == strata.terms[-1]].sum(axis=-1, keepdims=True)
        sums = np.concatenate([sums, everyone], axis=-1)
    found = judge(sums, None if fitted.response.arms else fitted.dispersion)
    if found["flagged"].any():
        worst = np.unravel_index(
            np.argmax(np.where(found["flagged"], np.abs(found["z"]), 0)), found["z"].shape
        )
        _, group, stratum = map(int, worst)
        who, advice = "Over all rows", f"add `C({times.name})`"
        if stratum < len(strata.terms):
            who, advice = (
                f"Where `{strata.terms[stratum]}` is {strata.levels[stratum]}",
                "try a spline, a category of its own, or an interaction",
            )
        when = f" at {times.describe([group])}" if not covariates.pooled and group < len(times) else ""
        yield Finding(
            "problem" if source.by_score else "warning",
            "calibration",
            f"{who}{when} ({count(found['n'][worst], 'row')}), the model expects "
            f"{found['fitted'][worst]:.3g} and {found['observed'][worst]:.3g} is observed: {advice}.",
        )


def _unstable(model: ModelFit, measured: Measured) -> Iterator[Finding]:
    """Interactions whose interval, for a typical change, spans over a thousandfold in odds."""
    if model.fitted.solution is None or model.family == "gaussian" or model.recentred:
        return
    with np.errstate(all="ignore"):
        variances = np.nan_to_num(measured.moments.arms(slice(None)).variance(BASE)).max(axis=(0, 1))
    covariates, design = measured.cells.covariates, model.fitted.design
    spreads = {
        covariates.variables[c.variable].node: 1 if c.level is not None else variances[j] ** 0.5
        for j, c in enumerate(covariates.columns)
    }
    huge = [
        c.name
        for c, error in zip(design.coefficients, model.table["std_error"], strict=False)
        if len(c.term) > 1
        and error is not None
        and error * np.prod([spreads.get(f, float(f.op == "C")) for f in c.term]) > 1.8
    ]
    if huge:
        advice = 'Use a simpler shape over time, method="smooth", or method="firth".'
        yield Finding(
            "warning",
            "stability",
            f"{count(len(huge), 'interaction has', 'interactions have')} a huge standard error: "
            f"{listing(huge, 4)}. {advice}",
        )
