"""With delayed entry, people were untreated until they entered, so they have not always been treated."""

from contextlib import suppress

import numpy as np
import polars as pl
import pytest
from support import PANEL, by_term, close

import counterpoise as cp


@pytest.fixture(scope="module")
def weights():
    """Each of three treatments adds 1 to the outcome. Two people in five miss the first visit."""
    random, shape = np.random.default_rng(0), (5000, 3)
    person, t = np.indices(shape)
    seen = (t > 0) | (person % 5 > 1)
    a = seen * random.integers(2, size=shape)
    columns = {"id": person, "t": t, "l": random.normal(size=shape), "a": a}
    columns["y"] = a.cumsum(axis=1) + random.normal(size=shape)
    table = pl.DataFrame({name: own[seen] for name, own in columns.items()})
    return cp.weigh(cp.fit("a ~ l", table, **PANEL, entry="delayed"))


def test_clones_are_right_or_refused(weights):
    with suppress(cp.DesignError, cp.OptionError):
        close(by_term(cp.effect(cp.clone(weights), "y"))["always"], 3, 0.05)


def test_the_right_outcome_model_is_no_problem(weights):
    result = cp.contrast(cp.msm("y ~ C(t) + cum(a)", weights))
    close(by_term(result)["always"], 3, 0.05)
    assert result.findings.table.filter(severity="problem").is_empty()
