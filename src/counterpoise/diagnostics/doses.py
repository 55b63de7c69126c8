"""Whether a dose is normal about its mean with a constant spread, as its weights assume."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.special import ndtr

from counterpoise.data.partition import Partition
from counterpoise.diagnostics.covariates import Covariates
from counterpoise.diagnostics.finding import Finding
from counterpoise.diagnostics.imbalance import LARGE, critical_value
from counterpoise.errors import code
from counterpoise.models.model_fit import ModelFit
from counterpoise.result import Array
from counterpoise.weighting.scheme import Scheme

_CUTS = np.arange(-2, 2.1, 0.25)
_FAR_FROM_NORMAL = 0.05


def residual_shares(model: ModelFit) -> pl.DataFrame:
    """The share of standardised residuals at or below each cut, beside that of a normal curve."""
    fitted = model.fitted

    def sums(part: Partition) -> tuple[Array, float]:
        residuals = (fitted.observed(part) - fitted.eta(part)[0]) / np.sqrt(fitted.variances(part))
        base = fitted.sampling(part)
        return np.bincount(np.searchsorted(_CUTS, residuals), base, len(_CUTS) + 1), float(base @ base)

    sizes, squares = model.cohort.total(sums)
    observed, normal = np.cumsum(sizes)[:-1] / sizes.sum(), ndtr(_CUTS)
    noise = np.sqrt(normal * (1 - normal) * squares) / sizes.sum()
    flagged = np.abs(observed - normal) > np.maximum(_FAR_FROM_NORMAL, critical_value(len(_CUTS)) * noise)
    return pl.DataFrame({"residual": _CUTS, "observed": observed, "normal": normal, "flagged": flagged})


def not_normal(model: ModelFit, terms_first: bool) -> Iterator[Finding]:
    """Residuals that are far from normal, which make the density in every weight wrong."""
    flagged = residual_shares(model).filter("flagged")
    if flagged.is_empty():
        return
    cut, observed, normal, _ = flagged.sort((pl.col("observed") - pl.col("normal")).abs()).row(-1)
    advice = 'Transform the dose, as by its logarithm, or group it and use family="multinomial".'
    yield Finding(
        "problem",
        "calibration",
        f"The dose is far from normal, and its weights assume that it is normal: {observed:.0%} of the "
        f"standardised residuals are at or below {cut:g}, where {normal:.0%} should be. "
        f"{'A missing term can cause that, so add those first.' if terms_first else advice} "
        "See cp.calibration(model).residuals.",
    )


def uneven_spread(scheme: Scheme, covariates: Covariates) -> Iterator[Finding]:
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
