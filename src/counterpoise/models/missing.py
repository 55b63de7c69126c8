"""Stand-ins for missing covariates: indicators, and last known values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from counterpoise.data.cohort import Cohort, tally
from counterpoise.data.partition import Partition
from counterpoise.data.quantiles import quantiles
from counterpoise.errors import DataError, OptionError, count
from counterpoise.formula.expression import Node, call
from counterpoise.formula.sample import Census, Sample
from counterpoise.formula.terms import Formula
from counterpoise.reading.values import Labels, is_missing
from counterpoise.result import Array


def add_indicators(
    cohort: Cohort, formula: Formula, sample: Sample, census: Census
) -> tuple[Formula, Sample, list[str]]:
    """Fill in each incomplete covariate, and add a term that says where."""
    incomplete = [atom for atom in formula.atoms if census.missing.get(atom)]
    notes = [
        f"`{atom.text}` is missing on {count(tally(census.missing[atom])[0], 'row')}: filled in, with "
        "an indicator."
        for atom in incomplete
    ]
    extended = formula.plus((call("missing", atom),) for atom in incomplete)
    return replace(extended, text=formula.text), filled_in(cohort, sample, incomplete), notes


def filled_in(cohort: Cohort, sample: Sample, atoms: Iterable[Node]) -> Sample:
    """The sample, with each variable's median or first level wherever that variable is missing."""
    fills = dict(sample.context.fills)
    for atom in atoms:

        def present(part: Partition, atom: Node = atom) -> list[Array]:
            values = sample.scope(part).value(atom)[sample.rows(part).index]
            numbers = values.recode([0] * len(values.levels)) if isinstance(values, Labels) else values
            return [numbers[np.isfinite(numbers)]]

        median = quantiles(cohort, present, [0.5])[0, 0]
        if np.isnan(median):
            raise DataError(f"`{atom.text}` is missing on every row at risk. Remove it from the formula.")
        # A value that occurs, so that a category gains no level.
        fills[atom] = max(cohort.map(partial(_largest_up_to, present, median)))
    return replace(sample, context=replace(sample.context, fills=fills))


def _largest_up_to(present: Callable[[Partition], list[Array]], bound: float, part: Partition) -> float:
    (values,) = present(part)
    return float(values[values <= bound].max(initial=-np.inf))


def carry_forward(
    cohort: Cohort, sample: Sample, nodes: Iterable[Node], response: Node
) -> tuple[Sample, list[str]]:
    """The sample with incomplete covariates' last known values carried forward, and notes on those."""
    if cohort.time is None:
        raise OptionError(
            'missing="carry" needs several rows per person. For baseline covariates, use cp.impute.'
        )
    never = {cohort.time, *response.columns, *cohort.store.complete}
    names = list(dict.fromkeys(name for node in nodes for name in node.columns if name not in never))

    def carried(part: Partition) -> Array:
        known = [~is_missing(part.column(name)) for name in names]
        return np.array([np.count_nonzero(~own & own[part.last_known(own)]) for own in known])

    notes = [
        f"`{name}` is missing on {count(n, 'row')}, where the person's last known value is used."
        for name, n in zip(names, cohort.total(carried), strict=True)
        if n
    ]
    return replace(sample, context=replace(sample.context, carried=frozenset(names))), notes
