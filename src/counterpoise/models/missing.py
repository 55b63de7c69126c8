"""Missing-value indicators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from counterpoise.data.cohort import Cohort, tally
from counterpoise.data.partition import Partition
from counterpoise.data.quantiles import quantiles
from counterpoise.data.values import Labels
from counterpoise.errors import DataError, count
from counterpoise.formula.expression import Node, call
from counterpoise.formula.sample import Census, Sample
from counterpoise.formula.terms import Formula
from counterpoise.result import Array


def add_indicators(
    cohort: Cohort, formula: Formula, sample: Sample, census: Census
) -> tuple[Formula, Sample, list[str]]:
    """Fill each incomplete covariate with its median, or its first level, and add a term that says where."""
    fills, notes = {}, []
    for atom in (atom for atom in formula.atoms if census.missing.get(atom)):

        def present(part: Partition, atom: Node = atom) -> list[Array]:
            values = sample.scope(part).value(atom)[sample.rows(part).index]
            numbers = values.recode([0] * len(values.levels)) if isinstance(values, Labels) else values
            return [numbers[np.isfinite(numbers)]]

        median = quantiles(cohort, present, [0.5])[0, 0]
        if np.isnan(median):
            raise DataError(f"`{atom.text}` is missing on every row at risk. Remove it from the formula.")
        # A value that occurs, so that a category gains no level.
        fills[atom] = max(cohort.map(partial(_largest_up_to, present, median)))
        notes.append(
            f"`{atom.text}` is missing on {count(tally(census.missing[atom])[0], 'row')}: filled in, with "
            "an indicator."
        )
    extended = formula.plus((call("missing", atom),) for atom in fills)
    return (
        replace(extended, text=formula.text),
        replace(sample, context=replace(sample.context, fills=fills)),
        notes,
    )


def _largest_up_to(present: Callable[[Partition], list[Array]], bound: float, part: Partition) -> float:
    (values,) = present(part)
    return float(values[values <= bound].max(initial=-np.inf))
