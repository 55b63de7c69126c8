"""A quick sample of the battery. `python validation/battery.py` runs all of it."""

from functools import cache

import pytest
from battery.analysis import ESTIMATORS
from battery.cases import full_cross, grounds_for_refusal, judge, pinned_refusals, quick_sample
from battery.invariance import REWRITES
from battery.studies import FACTORS, Study, truth

verdict = cache(judge)


@pytest.mark.parametrize("case", quick_sample(), ids=str)
def test_right_or_refused_as_pinned(case):
    assert not verdict(case).failures


def test_each_rewrite_is_compared_and_not_only_refused():
    assert {name for case in quick_sample() for name in verdict(case).agreed} == {
        r.__name__ for r in REWRITES
    }


def test_the_sample_has_every_level():
    assert {case.estimator for case in quick_sample()} == set(ESTIMATORS)
    for name, levels in FACTORS.items():
        assert {getattr(case.study, name) for case in quick_sample()} == set(levels)


def test_only_justified_refusals_are_pinned():
    assert pinned_refusals() <= {str(case) for case in full_cross() if grounds_for_refusal(case)}


def test_the_estimands_differ():
    att, ate, atc = (truth(Study("one_row", "continuous", design=d))[-1] for d in ("ATT", "ATE", "ATC"))
    assert att - 0.1 > ate > atc + 0.1
