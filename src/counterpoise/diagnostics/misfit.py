"""Findings about a model's terms: what is imbalanced, miscalibrated or unstable, and what to add."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from counterpoise.diagnostics.calibration import judge, stratify
from counterpoise.diagnostics.covariates import Covariates, covariates_of
from counterpoise.diagnostics.doses import not_normal, uneven_spread
from counterpoise.diagnostics.finding import Finding
from counterpoise.diagnostics.imbalance import LARGE
from counterpoise.diagnostics.measure import MOST_CELLS, Measured, measure
from counterpoise.diagnostics.moments import BASE
from counterpoise.diagnostics.outliers import Outliers
from counterpoise.diagnostics.remedies import ROWS_PER_PARAMETER, advice_for
from counterpoise.diagnostics.review import Review, can_cross
from counterpoise.diagnostics.terms import default_terms, perhaps_later
from counterpoise.errors import code, count, listing
from counterpoise.formula.expression import call, parse_expression, quote
from counterpoise.formula.terms import term_source
from counterpoise.models.model_fit import ModelFit
from counterpoise.notes import setting
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Source
from counterpoise.weighting.scheme import Scheme


def misfit(scheme: Scheme, source: Source) -> Iterator[Finding]:
    """Imbalance, named by the term that best explains it; then miscalibration, if nothing else shows."""
    model, covariates = source.model, default_terms(scheme.protocol, source)
    if not covariates.columns:
        yield from _few_rows(model, wants_terms=False)
        return
    products = can_cross(covariates)
    if not products:
        covariates = replace(covariates, products=frozenset())
        if (1 + len(covariates.columns)) * covariates.n_groups > MOST_CELLS:
            yield Finding("warning", "balance", "There are too many covariates and times to check balance.")
            yield from _few_rows(model, wants_terms=False)
            return
        yield Finding(
            "note", "balance", "There are too many covariates and times to check their products too."
        )
    measured = measure(scheme, source, covariates, products)
    review = Review(source, measured, covariates, len(scheme.protocol.sources))
    own = covariates if covariates.variables == model.variables else covariates_of(model, scheme.cohort)
    distorted = any(outliers.distorts for outliers in review.outliers)
    found = [*(_outlying(scheme, review, each) for each in review.outliers), *_balance(scheme, review)]
    wants_terms = any(f.severity == "problem" and f.check == "balance" for f in found)
    if own.columns and not (review.called_for or distorted or wants_terms):
        miscalibrated = list(_calibration(scheme, review, own))
        found, wants_terms = [*found, *miscalibrated], bool(miscalibrated)
    yield from found
    if own.columns and model.family == "gaussian" and source.by_score and not distorted:
        yield from not_normal(model, bool(review.needed))
        yield from uneven_spread(scheme, own)
    yield from _unstable(model, measured, wants_terms)
    yield from _few_rows(model, wants_terms)


def _balance(scheme: Scheme, review: Review) -> Iterator[Finding]:
    """Covariates first, and then the products that nobody asked for."""
    source, measured = review.source, review.measured
    names, model = measured.names, source.model
    distorted = {outliers.node for outliers in review.outliers if outliers.distorts}
    later = perhaps_later(scheme.protocol, source)
    sizes = np.maximum(
        (measured.imbalance.size * review.by_time).max(axis=(0, 1)),
        (measured.pooled.size * review.pooled).max(axis=(0, 1)),
    )
    ranked = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)].tolist()
    flagged = [j for j in ranked if not measured.variables_of(j) & (distorted | later)]

    explained: dict[int, Finding] = {}
    advice: list[str] = []
    for candidate in review.needed:
        j, remedy = names.index(candidate.name), advice_for(model, candidate, measured.thin)
        if j not in explained and (remedy not in advice or model.fitted.learners):
            advice.append(remedy)
            where = _where(review, j, by_time=bool(candidate.shapes))
            message = f"{code(names[j])} is imbalanced{where}: {remedy}.{_borrowed(scheme, review, j)}"
            explained[j] = Finding(
                "problem", "balance", message + _see(scheme, review, j, bool(candidate.shapes))
            )
    named = {names.index(candidate.name) for candidate in review.needed}
    covariates = [j for j in flagged if measured.requested[j] and j not in named]
    products = [j for j in flagged if not measured.requested[j] and j not in named]

    yield from (finding for j, finding in explained.items() if measured.requested[j])
    if covariates:
        advice = advice or [advice_for(model, c, measured.thin) for c in review.suggested]
        first = f"First {advice[0]}. Then check again." if advice else _general_advice(scheme, source)
        yield _unexplained(scheme, review, covariates, first)
    yield from (finding for j, finding in explained.items() if not measured.requested[j])
    # Products follow their covariates, so they are news only when nothing else is.
    if products and not (covariates or explained or distorted):
        yield _unexplained(
            scheme, review, products, f"Add the term to the model. {_general_advice(scheme, source)}"
        )
    for j in (j for j in ranked if measured.variables_of(j) <= later):
        yield Finding(
            "warning",
            "balance",
            f"{code(names[j])} is imbalanced{_where(review, j)}, and only a later model of loss holds it. If "
            f"it is measured before {code(source.response.text)}, add it to this model too."
            + _see(scheme, review, j),
        )
    yield from _within_noise(scheme, review, set(ranked), advice)
    slight = [code(term_source(c.term)) for c in review.called_for if c not in review.needed]
    if slight and source.by_score:
        message = (
            f"{listing(dict.fromkeys(slight))} would fit the data better, but would remove little imbalance."
        )
        yield Finding(
            "note", "balance", f"{message} To see how little, {setting('balance', interactions=True)}."
        )


def _unexplained(scheme: Scheme, review: Review, terms: Sequence[int], advice: str) -> Finding:
    """Flagged terms that no missing term accounts for."""
    (worst, *others), names = terms, review.measured.names
    message = f"{code(names[worst])} is imbalanced{_where(review, worst)}."
    if others:
        message += (
            f" So {'is' if len(others) == 1 else 'are'} {listing((code(names[j]) for j in others), 5)}."
        )
    if review.measured.requested[worst] and (borrowed := _borrowed(scheme, review, worst)):
        advice = f"Add it to this model.{borrowed}"
    return Finding("problem", "balance", f"{message} {advice}{_see(scheme, review, worst)}")


def _within_noise(
    scheme: Scheme, review: Review, flagged: set[int], advice: Sequence[str]
) -> Iterator[Finding]:
    """Covariates whose imbalance is large, though chance could explain it."""
    measured, source = review.measured, review.source
    rest = [j for j in np.flatnonzero(measured.requested).tolist() if j not in flagged]
    overall, at_times = measured.pooled.size.max(axis=(0, 1)), measured.imbalance.size.max(axis=(0, 1))
    if large := sorted((j for j in rest if overall[j] > LARGE), key=lambda j: -overall[j]):
        n_terms = np.isfinite(measured.pooled.after[..., measured.requested]).any(axis=(0, 1)).sum()
        when = "" if measured.plain.pooled else " over all times"
        if advice or flagged:
            remedy = "Check again after the other changes."
        elif _borrowed(scheme, review, large[0]):
            remedy = f"Consider adding {code(measured.names[large[0]])} to this model."
        else:
            remedy = _general_advice(scheme, source, by_chance=True)
        sizes = listing((f"{code(measured.names[j])} ({overall[j]:.2f})" for j in large), 6)
        yield Finding(
            "warning",
            "balance",
            f"Imbalance{when} is above {LARGE} for {len(large)} of {count(n_terms, 'term')}: "
            f"{sizes}. Chance could explain that, but it can still move the estimate. {remedy}"
            + _see(scheme, review, large[0], False),
        )
    elif not measured.thin and (large := [j for j in rest if at_times[j] > LARGE]):
        names = listing((code(measured.names[j]) for j in large), 4)
        yield Finding(
            "note",
            "balance",
            f"Imbalance passes {LARGE} at some times for {names} (up to {at_times[large].max():.2f}), but "
            "not over all times, and no further than sampling noise would take it."
            + _see(scheme, review, large[0], True),
        )


def _general_advice(scheme: Scheme, source: Source, by_chance: bool = False) -> str:
    """What to try when the data call for no particular term."""
    model = source.model
    if scheme.truncations:
        return "Truncate less, or study a population with more overlap."
    if model.fitted.learners:
        return "Try another learner, or a logistic model."
    if source.method == "matching":
        return "Match more closely, or weigh instead."
    if source.method == "classes":
        return "Use more subclasses, or weigh instead."
    if source.method == "given":
        return "Make the weights again with these terms, or with cp.weigh."
    is_one_choice = source.stage == TREATMENT and scheme.protocol.one_decision and model.fitted.response.arms
    if source.by_score and is_one_choice and scheme.protocol.estimand in ("ATE", "ATT", "ATC"):
        return f"To balance the model's terms exactly, {setting('weigh', method='entropy')}."
    if by_chance:
        return "If a baseline covariate among them predicts the outcome, add it to the outcome model."
    return "Try splines of the continuous covariates, or study a population with more overlap."


def _borrowed(scheme: Scheme, review: Review, term: int) -> str:
    """Why a variable that the model lacks was looked at."""
    source = review.source
    lacking = review.measured.variables_of(term) - {variable.node for variable in source.model.variables}
    held = {variable.node for other in scheme.protocol.sources for variable in other.model.variables}
    if source.stage != TREATMENT and scheme.protocol.treatment in lacking:
        return " The loss depends on the treatment, which this model leaves out."
    if not (texts := sorted(code(node.text) for node in lacking & held)):
        return ""
    unless = " Leave it out only if the treatment affects it." if source.stage == TREATMENT else ""
    return f" Another weight model holds {listing(texts)}, and this one does not.{unless}"


def _shows_by_time(review: Review, term: int) -> bool:
    return not review.measured.plain.pooled and not review.pooled[..., term].any()


def _where(review: Review, term: int, by_time: bool | None = None) -> str:
    """The times and the size of an imbalance, as its flagged rows have them."""
    measured, model = review.measured, review.source.model
    if _shows_by_time(review, term) if by_time is None else by_time:
        flags, sizes = review.by_time[..., term], measured.imbalance.size[..., term]
        at = f" at {model.cohort.times.describe(np.flatnonzero(flags.any(axis=1)))}"
    else:
        flags, sizes = review.pooled[..., term], measured.pooled.size[..., term]
        at = "" if measured.plain.pooled else " over all times"
    name = "SMD" if model.fitted.response.arms else "correlation"
    return f"{at} ({name} {'up to ' if flags.sum() > 1 else ''}{sizes[flags].max():.2f})"


def _table(scheme: Scheme, source: Source, *options: str) -> str:
    """The call that gives a model's balance table."""
    model = [] if source is scheme.protocol.main else ["model=this_model"]
    return f"cp.balance({', '.join(['weights', *model, *options])})"


def _see(scheme: Scheme, review: Review, term: int, by_time: bool | None = None) -> str:
    """How to get the row that shows a term."""
    measured = review.measured
    by_time = _shows_by_time(review, term) if by_time is None else by_time
    part = "" if measured.plain.pooled else ".table" if by_time else ".pooled"
    if measured.requested[term]:
        return f" See {_table(scheme, review.source)}{part}."
    if review.source is not scheme.protocol.main:
        return f" See {_table(scheme, review.source, 'interactions=True')}{part}."
    return f" To see its row{f' in {part}' if part else ''}, {setting('balance', interactions=True)}."


def _outlying(scheme: Scheme, review: Review, outliers: Outliers) -> Finding:
    """Outliers are a problem only if they leave the other rows imbalanced."""
    source, name, one = review.source, code(outliers.node.text), len(outliers.values) == 1
    values = listing(f"{value:.4g}" for value in outliers.values)
    seen = f"{name} has {'an outlier' if one else 'two outliers'} ({values}), far from its other values."
    advice = f"Check {'that value' if one else 'those values'}, and correct, cap or transform {name}."
    if not outliers.distorts:
        return Finding("warning", "outliers", f"{seen} {advice}")
    seen += f" The model is bent to fit {'it' if one else 'them'}"
    bounds = (outliers.centre + side * outliers.reach for side in (-1, 1))
    outside = "I(({0} < {1:.6g}) | ({0} > {2:.6g}))".format(outliers.node.source, *bounds)
    subgroups = covariates_of(source.model, scheme.cohort, [call("C", parse_expression(outside))]).variables
    rest = measure(
        scheme, source, covariates_of(source.model, scheme.cohort, [outliers.node]), False, by=subgroups[0]
    )
    if not rest.pooled.flagged(rest.requested)[0].any():
        return Finding("warning", "outliers", f"{seen}, so its other terms cannot be judged. {advice}")
    table = _table(scheme, source, f'by="{outside}"') + ("" if rest.plain.pooled else ".pooled")
    return Finding(
        "problem",
        "outliers",
        f"{seen}, which leaves the other rows imbalanced ({rest.pooled.size[0].max():.2f}). "
        f"{advice} See {table}.",
    )


def _calibration(scheme: Scheme, review: Review, covariates: Covariates) -> Iterator[Finding]:
    source, thin = review.source, review.measured.thin
    fitted, times = source.fitted, scheme.cohort.times
    strata = stratify(scheme.cohort, covariates, 5, True)
    sums = strata.sums
    if not covariates.pooled:  # a small stratum shows best over all times; a wrong intercept, over all strata
        sums = np.concatenate([sums, sums.sum(axis=2, keepdims=True)], axis=2)
        everyone = sums[..., np.array(strata.terms) == strata.terms[-1]].sum(axis=-1, keepdims=True)
        sums = np.concatenate([sums, everyone], axis=-1)
    found = judge(sums, None if fitted.response.arms else fitted.dispersion)
    if not found["flagged"].any():
        return
    worst = np.unravel_index(np.argmax(np.where(found["flagged"], np.abs(found["z"]), 0)), found["z"].shape)
    _, group, stratum = map(int, worst)
    severity = "problem" if source.by_score else "warning"
    if stratum < len(strata.terms):
        who = f"Where `{strata.terms[stratum]}` is {strata.levels[stratum]}"
        advice = "try a spline, a category of its own, or an interaction"
        if review.suggested:
            advice = advice_for(source.model, review.suggested[0], thin)
        elif strata.terms[stratum] in {outliers.node.text for outliers in review.outliers}:
            severity, advice = "warning", "deal with its outliers first, and then try a spline"
    else:
        who, advice = "Over all rows", f"add `C({quote(times.name or '')})`"
        if thin:
            advice = "give that time a term of its own, or time a spline"
    if fitted.learners:
        advice = "try another learner, or a logistic model"
    over_times = not covariates.pooled and group == len(times)
    when = "" if covariates.pooled or over_times else f" at {times.describe([group])}"
    yield Finding(
        severity,
        "calibration",
        f"{who}{when} ({count(found['n'][worst], 'row')}), the model expects {found['fitted'][worst]:.3g} "
        f"and {found['observed'][worst]:.3g} is observed: {advice}. "
        f"See cp.calibration(model){'.pooled' if over_times else ''}.",
    )


def _steadier(wants_terms: bool, simpler: str) -> str:
    """How to steady a fit, without taking back the advice to add a term."""
    penalties = 'method="smooth" or method="firth"'
    return f"Use {penalties}." if wants_terms else f"Use {simpler}, {penalties}."


def _few_rows(model: ModelFit, wants_terms: bool) -> Iterator[Finding]:
    arms = len(model.fitted.response.arms)
    if model.fitted.solution and arms and model.degrees:
        rarer = model.arm_sizes.min()
        if (ratio := rarer / (model.degrees / (arms - 1))) < ROWS_PER_PARAMETER:
            yield Finding(
                "warning" if ratio < ROWS_PER_PARAMETER / 2 else "note",
                "stability",
                f"The rarest arm has {count(rarer, 'row')} for {model.degrees:,.0f} parameters "
                f"({ratio:.1f} each), so the weights may be erratic. {_steadier(wants_terms, 'fewer terms')}",
            )


def _unstable(model: ModelFit, measured: Measured, wants_terms: bool) -> Iterator[Finding]:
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
        advice = _steadier(wants_terms, "a simpler shape over time")
        yield Finding(
            "warning",
            "stability",
            f"{count(len(huge), 'interaction has', 'interactions have')} a huge standard error: "
            f"{listing(huge, 4)}. {advice}",
        )
