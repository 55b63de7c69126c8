"""Test several terms at once, in a weight model or in a marginal structural model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import polars as pl

from counterpoise.effects.analysis import analysis_of
from counterpoise.effects.msm import Msm
from counterpoise.entry import public
from counterpoise.errors import OptionError, count, listing
from counterpoise.explain.hypotheses import Test, TestMethod, coefficients_of, joint_test_of_model
from counterpoise.inference.intervals import wald_test
from counterpoise.models.model import Model


@public
def joint_test(
    model: Model | Msm, terms: str | Sequence[str] | Model, *, method: TestMethod | None = None
) -> Test:
    """Test that some terms are all zero, or test two nested models against each other.

    Parameters
    ----------
    model : Model or Msm
        A marginal structural model has only Wald's test, with the variance that it was fitted with.
    terms : str, list of str, or Model
        Terms (``"age:sex"``) or single coefficients of the model; or a smaller or larger model of
        the same rows.
    method : {"lr", "wald", "score", "robust"}, optional
        By default ``"lr"``, or ``"robust"`` with sampling weights.

    Returns
    -------
    Test
        With `statistic`, `df` and `p_value`. Degrees of freedom are counted by rank.

    Examples
    --------
    >>> import counterpoise as cp
    >>> model = cp.fit("a ~ l + age * sex", cp.simulate(1000, times=1, seed=1))
    >>> cp.joint_test(model, ["sex", "age:sex"]).table["df"].item()
    2
    """
    if not isinstance(model, Msm):
        return joint_test_of_model(model, terms, method=method)
    if isinstance(terms, Model | Msm) or method not in (None, "wald", "robust"):
        raise OptionError(
            "Weighted rows have no likelihood, so an MSM has only Wald's test of its own terms. Name those, "
            "and leave method= out."
        )
    names, regression = [terms] if isinstance(terms, str) else list(terms), model._regression
    tested = np.isin(
        regression.shown, [j for text in names for j in coefficients_of(regression.problem.design, text)]
    )
    if not tested.any():
        raise OptionError("Name at least one term that has a coefficient in the table.")
    found = model._coefficients.take(np.flatnonzero(tested))
    blank = int(np.isnan(found.std_errors).sum())
    notes = [f"Left out for having no estimate: {count(blank, 'coefficient')}."] if blank else []
    heading = f"Wald test\nNull hypothesis: every coefficient of {listing(names, 12)} is zero"
    return Test(
        heading,
        pl.DataFrame([{"term": ", ".join(names), **wald_test(found)}]),
        [analysis_of(model).inference.plan.description, *notes],
    )
