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
from counterpoise.formula.expression import Node
from counterpoise.models.variables import Variable
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Source
from counterpoise.result import Array
from counterpoise.weighting.scheme import Scheme

_KS_OF_PRODUCTS_UP_TO = 5e6  # rows times products


MOST_CELLS = 2.5e6  # terms times groups
_FEW_IN_AN_ARM = 50


@dataclass(frozen=True, eq=False)
class Measured:
    """Imbalance in every term, group and comparison; and in `pooled`, over all times together."""

    cells: Cells
    names: list[str]
    moments: Moments
    imbalance: Imbalance
    plain: Covariates  # without the dose, which `cells` has in front
    pooled: Imbalance
    pooled_moments: Moments

    @cached_property
    def plain_names(self) -> list[str]:
        """The columns and products that do not hold the dose."""
        return [own.name for own in self.plain.columns] + self.plain.product_names()

    @cached_property
    def requested(self) -> Array:
        """Which terms are covariates, or products that the model holds or the user named."""
        covariates = self.cells.covariates
        products = covariates.are_requested(*covariates.pairs)
        return np.append(np.ones(len(covariates.columns), dtype=bool), products)[: len(self.names)]

    def variables_of(self, term: int) -> set[Node]:
        """The variables that a term is made of."""
        covariates = self.cells.covariates
        if (product := term - len(covariates.columns)) < 0:
            return {covariates.nodes[term]}
        return {covariates.nodes[covariates.crossed[side[product]]] for side in covariates.pairs}

    @cached_property
    def thin(self) -> bool:
        """Whether a typical time has too few rows in an arm to be judged alone."""
        if self.plain.pooled:
            return False
        with np.errstate(all="ignore"):
            sizes = np.nan_to_num(self.moments.ess(BASE)).max(axis=-1)
        smallest = sizes.min(axis=1) if self.plain.fitted.response.arms else sizes[:, 0]
        return bool(smallest.any() and np.median(smallest[smallest > 0]) < _FEW_IN_AN_ARM)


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
    """The numbers behind a balance table. Without `products`, only those that were asked for are formed."""
    if covariates.products and not products:
        covariates, products = replace(covariates, every_pair=False), True
    response, plain = source.fitted.response, covariates
    if not response.arms:
        covariates = replace(
            covariates, variables=[Variable(response.node, None, False), *covariates.variables]
        )
    cells = Cells(covariates, judged_weights(scheme, source, weighting), by)
    names = [own.name for own in covariates.columns] + (covariates.product_names() if products else [])
    if len(names) * covariates.n_groups * cells.n_levels > MOST_CELLS:
        raise OptionError(
            f"That is {count(len(names), 'term')} in each of too many groups. Name fewer covariates."
        )
    found = moments(scheme.cohort, cells, products, center)
    estimand = scheme.protocol.estimand if source.stage == TREATMENT else "ATE"

    def imbalance(sums: Moments) -> Imbalance:
        if response.arms:
            focal = 1 if response.focal is None else response.focal
            pairs = arm_pairs(len(response.arms))
            return differences(sums, pairs, denominator or default_denominator(estimand), focal, raw)
        own = np.zeros(len(names), dtype=bool)  # terms that hold the dose itself
        own[0] = True
        if products:
            own[len(covariates.columns) :] = covariates.crossed[covariates.pairs[0]] == 0
        return Imbalance(*(np.where(own, np.nan, values) for values in correlations(sums)))

    each = imbalance(found)
    if covariates.pooled:
        return Measured(cells, names, found, each, plain, each, found)
    together = found.over_times(cells.n_levels, not response.arms)
    return Measured(cells, names, found, each, plain, imbalance(together), together)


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
            values = covariates.column(part, j, rows)
            return values - origin if origin and not covariates.binary[j] else values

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
