"""Mistakes in a treatment model that would bias the estimate without any sign."""

from __future__ import annotations

from functools import partial

import numpy as np

from counterpoise.data.cohort import Cohort, Examples, examples, tally
from counterpoise.data.partition import Partition
from counterpoise.engine.families import LIMIT
from counterpoise.engine.problem import Problem
from counterpoise.errors import EXAMPLE, DataError, DesignError, FitError, count, listing
from counterpoise.formula.expression import Node, check_history
from counterpoise.formula.sample import Census, Sample
from counterpoise.formula.terms import Formula
from counterpoise.models.response import Response
from counterpoise.notes import Note, caution, setting
from counterpoise.reading.values import as_numbers, show
from counterpoise.result import Array

_ENOUGH_TO_TELL = 10


def refuse_gaps(cohort: Cohort) -> None:
    """Refuse a person who skips a time."""
    if cohort.gaps:
        _, example = cohort.find(Partition.after_gap)
        raise DataError(
            f"{count(cohort.gaps, 'person skips', 'people skip')} a value of `{cohort.time}`{EXAMPLE}. Add "
            f"the missing rows, or {setting('fit', gaps='censor')} to end follow-up at the gap. If visits "
            "are irregular, number them or group them into periods.",
            f"before {example}",
        )


def check_formula(formula: Formula, condition: Node | None, time: str | None) -> None:
    """Refuse history without time, and a response that predicts itself."""
    assert formula.response is not None
    nodes = [*formula.factors, *filter(None, [condition])]
    for node in (formula.response, *nodes):
        check_history(node, time)
    own = set() if formula.response.op == "dropout" else formula.response.current_columns
    for node in nodes:
        if own & node.current_columns or any(inner.op == "dropout" for inner in node.walk()):
            name = formula.response.source
            raise DesignError(
                f"`{node.text}` is computed from this row's `{formula.response.text}`, the response. Use "
                f"only its past, as in lag({name}) or lag(cum({name}))."
            )


def labelled_numbers(cohort: Cohort, formula: Formula) -> list[Note]:
    """A caution for each number that its Stata or SPSS file labels as a category."""
    notes = []
    for factor in (factor for factor in formula.factors if factor.op == "column"):
        labels = cohort.source.value_labels.get(cohort.source.find(factor.options[0]), {})
        is_number = labels and factor.options[0] not in cohort.store.levels
        if is_number and len(cohort.total(partial(_codes_seen, factor.options[0], set(labels)))) > 2:
            codes = listing((f"{show(code)} = {label}" for code, label in labels.items()), 4)
            text = (
                f"`{factor.text}` has value labels ({codes}), but enters as one straight line. Write "
                f"C({factor.source}) if it is a category, or I({factor.source}) if it is a number."
            )
            notes.append(caution(text, "data"))
    return notes


def _codes_seen(name: str, codes: set[float], part: Partition) -> set[float]:
    return codes & set(np.unique(as_numbers(part.column(name))).tolist())


def check_response(
    cohort: Cohort, sample: Sample, census: Census, response: Response, absorbing: bool
) -> None:
    """Refuse a response that does not vary, or whose course over time needs another set-up."""
    name = response.node.text
    if census.people < 2:
        raise DataError(
            f"Only {count(census.people, 'person is', 'people are')} at risk. Check the data and at_risk=."
        )

    def survey(part: Partition) -> tuple[set[float], Array, Examples]:
        everywhere, rows = response.everywhere(sample.scope(part)), sample.rows(part)
        y = everywhere[rows.index]
        extremes = {float(y.min()), float(y.max())} if len(y) else set()
        if cohort_is_short:
            return extremes, np.zeros(3), []
        before = part.lag(everywhere, np.nan)
        stops = examples(part, (before == 1) & (everywhere == 0)) if absorbing else []
        before = before[rows.index]
        changes, held = np.count_nonzero(np.abs(y - before) > 0), np.count_nonzero((before == y) & (y != 0))
        return extremes, np.array([changes, held, np.count_nonzero(y < before)]), stops

    cohort_is_short = cohort.time is None or response.is_loss
    extremes, (changes, held, falls), stops = cohort.total(survey)
    if len(extremes) < 2:
        value = extremes.pop()
        raise DataError(
            f"`{name}` is {response.arms[int(value)] if response.arms else value} on all "
            f"{census.by_time.sum():,} rows at risk, so there is nothing to model. Check the column and "
            "any filter."
        )
    if stops:
        n, example = tally(stops)
        raise DesignError(
            f"absorbing=True says that `{name}` never stops, but it does on {count(n, 'row')}{EXAMPLE}. "
            "Leave the option out, or carry the treatment forward.",
            example,
        )
    if census.one_each:
        return
    if held and not changes:
        raise DesignError(
            f"`{name}` never changes within anyone, so it is one decision, and weighting every row would "
            "count it "
            'many times. Pass at_risk="first()".'
        )
    if len(response.arms) == 2 and held >= _ENOUGH_TO_TELL and not falls:
        raise DesignError(
            f"`{name}` never stops once it has started, so the {held:,.0f} rows after the start hold no "
            "decision. Pass absorbing=True."
        )


def never_stops(cohort: Cohort, sample: Sample, response: Response) -> bool:
    """Whether nobody goes from 1 back to 0."""

    def stops(part: Partition) -> int:
        values = response.everywhere(sample.scope(part))
        return int(np.count_nonzero(part.lag(values) > values))

    return not cohort.total(stops)


def check_lags(cohort: Cohort, problem: Problem, treatment: Node | None) -> None:
    """Refuse a covariate's lag whose filled-in zeros would pass for real values."""
    design, exempt = problem.design, set(treatment.columns if treatment else [])
    nodes = dict.fromkeys(node for factor in design.formula.factors for node in factor.walk())
    has_first = any(node.op == "first" for node in nodes)
    own_intercepts = design.predictors[0] == () and problem.space.shapes[0].is_free
    for node in nodes:
        if node.op != "lag" or node.options[1] is not None or set(node.columns) <= exempt:
            continue
        if (has_first and node.options[0] == 1) or node.args[0].op == "cum":
            continue

        def filled_by_time(part: Partition, k: int = node.options[0]) -> Array:
            rows = design.sample.rows(part)
            filled = (part.rows.time - part.rows.time[part.baseline_rows] < k)[rows.index]
            return rows.sum_by_time(np.array([filled, ~filled]))

        sizes = cohort.total(filled_by_time)
        if sizes.all(axis=1).any() if own_intercepts else sizes.sum(axis=0).all():
            raise DesignError(
                f"`{node.text}` has no earlier value on {count(sizes[:, 0].sum(), 'row')}, and a 0 there "
                "would pass for a real one. Add first() to the formula, or state the value, as in "
                f"lag({node.args[0].source}, fill=0)."
            )


def check_precision(cohort: Cohort, problem: Problem, partition: int) -> None:
    """Refuse a product with a huge number that hardly varies within a time. It could pass for aliased."""
    sample = problem.design.sample
    inner = {
        node.args[0]
        for product in problem.design.predictors
        for factor, _ in product
        for node in factor.walk()
        if node.op in ("lag", "cum") and (len(product) > 1 or factor.op not in ("lag", "cum"))
    }

    def far_from_zero(part: Partition) -> list[str]:
        columns = {node.source: as_numbers(sample.scope(part).value(node)) for node in inner}
        return sorted(name for name, x in columns.items() if 1e-12 < np.nanstd(x) / abs(np.nanmean(x)) < 1e-5)

    if inner and (names := cohort.total(far_from_zero, range(partition, partition + 1))):
        name = names[0]
        raise DataError(
            f"`{name}` is too far from 0, beside its spread, for its history to enter a product precisely. "
            f"Use center({name}) in its place."
        )
    design = problem.design

    def spread(k: int, part: Partition) -> float:
        return float(np.std(design.matrix(part).dense[k]))

    for k, shift in design.shifts.items():
        if not any(set(design.predictors[k]) < set(other) for other in design.predictors):
            continue
        if cohort.total(partial(spread, k), range(partition, partition + 1)) < 2e-5 * np.abs(shift).max():
            raise DataError(
                f"`{design.predictor_name(k)}` is too nearly a function of time to enter a product "
                "precisely. Subtract its mean at each time."
            )


def check_copies(cohort: Cohort, problem: Problem, partition: int) -> None:
    """Refuse a ready-made column that counts this row's response, such as a running total."""

    def copies(part: Partition) -> list[int]:
        matrix, y = problem.design.matrix(part), problem.data(part)[0]
        first = matrix.blocks[0]
        dense, y = first.dense[:, :2000], y[first.rows][:2000]
        telling = min(np.count_nonzero(y == y[0]), np.count_nonzero(y != y[0])) >= 2 * _ENOUGH_TO_TELL
        return np.flatnonzero((dense == y).all(axis=1)).tolist() if telling else []

    response = problem.design.formula.response
    assert response is not None
    if found := cohort.total(copies, range(partition, partition + 1)):
        raise DesignError(
            f"`{problem.design.predictor_name(found[0])}` equals `{response.text}` on the first rows, so "
            "it is computed from this row's response. Use only the past, as in "
            f"lag(cum({response.source}))."
        )


def refuse_separation(cohort: Cohort, problem: Problem, remedy: str) -> None:
    """Refuse a fit in which every row has gone to its limit."""

    def finite_rows(part: Partition) -> int:
        offset = problem.own_offset(part)
        assert offset is not None
        curvature = problem.family.terms(offset, problem.data(part)[0]).curvature
        weights = problem.data(part)[1]
        return int(
            np.count_nonzero(
                (np.abs(curvature).max(axis=(0, 1)) > 1 / LIMIT) & (True if weights is None else weights > 0)
            )
        )

    if problem.limits and not cohort.total(finite_rows):
        raise FitError(
            f"Complete separation: `{problem.design.formula.text}` predicts every row exactly. {remedy}"
        )
