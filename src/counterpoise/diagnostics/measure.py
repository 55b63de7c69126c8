"""The numbers behind a balance table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from counterpoise.data.partition import Partition
from counterpoise.diagnostics.covariates import Covariates
from counterpoise.diagnostics.distributions import distributions, largest_gaps, merged, resolution
from counterpoise.diagnostics.imbalance import (
    Imbalance,
    arm_pairs,
    correlations,
    default_denominator,
    differences,
)
from counterpoise.diagnostics.judged import judged_weights
from counterpoise.diagnostics.moments import BASE, WEIGHT, Cells, Moments, moments
from counterpoise.errors import OptionError, count
from counterpoise.models.variables import Variable
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Source
from counterpoise.result import Array
from counterpoise.weighting.scheme import Scheme

_KS_OF_PRODUCTS_UP_TO = 5e6  # rows times products


_MOST_CELLS = 2e7


@dataclass(frozen=True, eq=False)
class Measured:
    """Imbalance in every term, group and comparison."""

    cells: Cells
    names: list[str]
    moments: Moments
    imbalance: Imbalance
    plain: Covariates  # without the dose, which `cells` has in front

    @cached_property
    def plain_names(self) -> list[str]:
        """The columns and products that do not hold the dose."""
        return [own.name for own in self.plain.columns] + self.plain.product_names()


def measure(
    scheme: Scheme,
    source: Source,
    covariates: Covariates,
    products: bool,
    *,
    by: Variable | None = None,
    weighting: str = "decision",
    denominator: str | None = None,
    raw: bool = False,
    center: bool = True,
) -> Measured:
    """The numbers behind a balance table."""
    response, plain = source.fitted.response, covariates
    if not response.arms:
        covariates = replace(
            covariates, variables=[Variable(response.node, None, False), *covariates.variables]
        )
    cells = Cells(covariates, judged_weights(scheme, source, weighting), by)
    names = [own.name for own in covariates.columns] + (covariates.product_names() if products else [])
    if len(names) * covariates.n_groups * cells.n_levels > _MOST_CELLS / 8:
        raise OptionError(
            f"That is {count(len(names), 'term')} in each of too many groups. Name fewer covariates."
        )
    found = moments(scheme.cohort, cells, products, center)
    if response.arms:
        denominator = denominator or default_denominator(
            scheme.protocol.estimand if source.stage == TREATMENT else "ATE"
        )
        return Measured(
            cells,
            names,
            found,
            differences(
                found,
                arm_pairs(len(response.arms)),
                denominator,
                1 if response.focal is None else response.focal,
                raw,
            ),
            plain,
        )
    own = np.zeros(len(names), dtype=bool)  # terms that hold the dose itself
    own[0] = True
    if products:
        own[len(covariates.columns) :] = covariates.pairs[0] == 0
    return Measured(
        cells,
        names,
        found,
        Imbalance(*(np.where(own, np.nan, values) for values in correlations(found))),
        plain,
    )


def arm_columns(scheme: Scheme, found: Measured, center: bool, notes: list[str]) -> dict[str, Array]:
    """The variance ratio, the Kolmogorov-Smirnov distance, and each arm's mean."""
    cells, sums, cohort = found.cells, found.moments, scheme.cohort
    covariates, pairs = cells.covariates, arm_pairs(cells.n_arms)
    first, second = map(list, zip(*pairs, strict=True))
    with np.errstate(all="ignore"):
        variances, means = sums.variance(WEIGHT), [sums.mean(kind) + sums.origin for kind in (BASE, WEIGHT)]
        ratio = np.where(
            sums.binary | (variances[:, second] == 0), np.nan, variances[:, first] / variances[:, second]
        )
    ks = np.where(sums.binary, np.abs(means[1][:, first] - means[1][:, second]), np.nan)
    n_columns, terms = len(covariates.columns), np.flatnonzero(~sums.binary)
    if (terms >= n_columns).sum() * cohort.n_rows > _KS_OF_PRODUCTS_UP_TO:
        terms = terms[terms < n_columns]
        notes.append("For speed, ks is left blank for products.")
    origins = sums.origin[:: cells.n_levels, 0] * center

    def columns(part: Partition, group: int, rows: Array | slice) -> Iterator[Array]:
        def one(j: int, origin: float = 0) -> Array:
            _, variable, level = covariates.columns[j]
            values = covariates.values(part)[variable][rows]
            return np.asarray(values == level if level is not None else values - origin if origin else values)

        for term in terms.tolist():
            if term < n_columns:
                yield one(term)
            else:
                a, b = (covariates.crossed[side[term - n_columns]] for side in covariates.pairs)
                yield one(a, origins[group, a]) * one(b, origins[group, b])

    most = resolution(cohort, len(terms) * len(ks))
    if most and len(terms):
        notes.append(f"With this many rows, ks is exact only to within {2 / most:.2g}.")
    curves = distributions(cohort, cells, columns, most) if len(terms) else {}
    for (group, j), pieces in curves.items():
        ks[group, :, terms[j]] = largest_gaps(merged(pieces), pairs)
    return {
        "variance_ratio": ratio,
        "ks": ks,
        **{
            f"mean_{arm}{suffix}": mean[:, side]
            for suffix, mean in zip(("_unweighted", ""), means, strict=True)
            for arm, side in (("treated", first), ("control", second))
        },
    }
