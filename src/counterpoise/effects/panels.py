"""What a result compares: some strategies, in each of some subgroups."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.effects.analysis import Analysis
from counterpoise.engine.problem import RowValues
from counterpoise.errors import OptionError, count, suggest
from counterpoise.estimators.means import ArmCells
from counterpoise.explain.hypotheses import Test
from counterpoise.formula.expression import Node, call, column, outcome_named
from counterpoise.formula.learn import learn
from counterpoise.formula.terms import Formula
from counterpoise.inference.estimates import Estimates
from counterpoise.inference.intervals import wald_test
from counterpoise.protocol.columns import check_held_fixed
from counterpoise.protocol.ledger import Ledger
from counterpoise.protocol.outcomes import Outcome
from counterpoise.protocol.rules import Rule
from counterpoise.protocol.strategies import Strategy, read_strategy
from counterpoise.reading.values import show
from counterpoise.result import Array, p_text
from counterpoise.weighting.scheme import Scheme

_MOST_CELLS = 200


class Panels(NamedTuple):
    """Strategies within subgroups. The strategy varies fastest, and the last is the reference."""

    strategies: Sequence[Strategy]
    groups: pl.Series | None = None  # the subgroups' levels, under the name of their column
    codes: RowValues | None = None  # each row's subgroup

    @property
    def n_groups(self) -> int:
        return 1 if self.groups is None else len(self.groups)

    @property
    def size(self) -> int:
        return self.n_groups * len(self.strategies)

    @property
    def names(self) -> list[str]:
        """The strategy of each cell."""
        return [own.name for own in self.strategies] * self.n_groups

    @property
    def courses(self) -> list[Array]:
        return [own.course for own in self.strategies]

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Within each subgroup, each strategy with the last."""
        n = len(self.strategies)
        return [(start + i, start + n - 1) for start in range(0, self.size, n) for i in range(n - 1)]

    def keys(self, cells: Array | Sequence[int]) -> list[pl.Series]:
        """The subgroup of some cells, as a column; none without subgroups."""
        return (
            []
            if self.groups is None
            else [self.groups.gather(np.asarray(cells, dtype=int) // len(self.strategies))]
        )

    def members(self, group: int, part: Partition) -> Array:
        """The rows of a subgroup."""
        return np.ones(len(part), dtype=bool) if self.codes is None else np.asarray(self.codes(part) == group)

    def followers(self, part: Partition) -> Array:
        """By cell, the rows of those who have kept to its strategy so far."""
        follows = np.array([own.follows(part) for own in self.strategies])
        return (
            follows
            if self.codes is None
            else np.vstack([follows & self.members(g, part) for g in range(self.n_groups)])
        )

    def cells(self, ledger: Ledger) -> tuple[ArmCells, Array]:
        """For strategies that are the ledger's arms: its cells, and the place of each of ours among them."""
        assert ledger.response is not None
        n_arms, arms = len(ledger.response.arms), [int(own.course[-1]) for own in self.strategies]
        return ArmCells(ledger, n_arms, self.n_groups, self.codes), np.add.outer(
            np.arange(self.n_groups) * n_arms, arms
        ).ravel()


def arms_as_strategies(scheme: Scheme, order: Sequence[int]) -> list[Strategy]:
    """The arms of one decision, or the strategies of copies."""
    ledger, response, n = scheme.ledger, scheme.response, len(scheme.cohort.times)
    names = (
        scheme.copies.names if scheme.copies else [f"{response.node.text} = {arm}" for arm in response.arms]
    )
    return [Strategy(names[arm], np.full(n, float(arm)), partial(_in_arm, ledger, arm), []) for arm in order]


def _in_arm(ledger: Ledger, arm: int, part: Partition) -> Array:
    return np.asarray(ledger.arms(part) == arm)


def read_strategies(
    analysis: Analysis, given: Sequence[tuple[str | None, Any]] | None, until: int
) -> list[Strategy]:
    """Strategies with any names that the user gave. By default, always and never, or all those of copies."""
    scheme, copies = analysis.scheme, analysis.scheme.copies
    if copies is None:
        given = [(None, "always"), (None, "never")] if given is None else given
        if any(isinstance(own, Rule) or (isinstance(own, str) and own == "natural") for _, own in given):
            raise OptionError(
                "A rule needs weights of its own. Give it to cp.clone, and fit the model to those."
            )
        return [
            read_strategy(scheme.protocol, analysis.outcome.counted, own, until, name) for name, own in given
        ]
    if given is None:
        return arms_as_strategies(scheme, copies.shown)
    spellings = {
        name: arm for names in (scheme.response.arms, copies.names) for arm, name in enumerate(names)
    }
    for _, own in given:
        if show(own) not in spellings:
            raise OptionError(f"These weights have no strategy {own!r}. {suggest(show(own), copies.names)}")
    found = arms_as_strategies(scheme, [spellings[show(own)] for _, own in given])
    return [own._replace(name=name or own.name) for own, (name, _) in zip(found, given, strict=True)]


def subgroup_of(by: str | None, cohort: Cohort) -> Node | None:
    """The factor whose levels are the subgroups."""
    return None if by is None else call("C", call("baseline", column(by)) if cohort.time else column(by))


def make_panels(analysis: Analysis, strategies: Sequence[Strategy], by: str | None) -> Panels:
    """Strategies within the levels of a baseline column."""
    subgroup, outcome = subgroup_of(by, analysis.cohort), analysis.outcome
    if subgroup is None or by is None:
        return Panels(strategies)
    if not analysis.scheme.copies:
        check_held_fixed(analysis.protocol, outcome.formula.only([(subgroup,)]), declared=True)
    sample = learn(analysis.cohort, outcome.sample, [subgroup], outcome.census.by_time > 0)
    levels = sample.context.states[subgroup]
    if len(levels.names) * len(strategies) > _MOST_CELLS:
        raise OptionError(
            f"`{by}` has {count(len(levels.names), 'level')}, too many for subgroups. Group them, or use "
            "cp.msm."
        )
    return Panels(
        strategies, levels.series(by), lambda part: levels.codes(sample.scope(part).value(subgroup))
    )


def count_followers(analysis: Analysis, panels: Panels) -> Array:
    """By cell and time, how many analysed rows follow the strategy."""
    counted = analysis.outcome.counted
    return analysis.cohort.total(
        lambda part: part.rows.sum_by_time(panels.followers(part) & counted.uses(part))
    ).T.astype(int)


def as_risks(analysis: Analysis, panels: Panels, found: Estimates) -> Estimates:
    """Mark any proportions, as being of those who start on each strategy; failing any, of everyone."""
    ledger = analysis.scheme.ledger

    def begin(part: Partition) -> Array:
        return np.asarray(panels.followers(part) & ledger.starts(part))

    if found.small_sample is None or not analysis.scheme.response.arms:
        return analysis.as_proportions(found, lambda part: ledger.starts(part)[None])
    if analysis.scheme.copies:
        return analysis.as_proportions(found, begin)
    anyone = analysis.cohort.total(lambda part: begin(part).sum(axis=1)) > 0
    return analysis.as_proportions(
        found, lambda part: np.where(anyone[:, None], begin(part), ledger.starts(part))
    )


def as_life_table_risks(analysis: Analysis, panels: Panels, found: Estimates, times: Array) -> Estimates:
    """Mark model-free risks as proportions. An unseen event would weigh as the followers do on the way."""
    weighing = analysis.scheme.weighing

    def sums(part: Partition) -> Array:
        weights, rows = weighing.values(part), part.rows
        return np.array(
            [
                rows.sum_by_time(np.array([own := weights * follows, own * own]))
                for follows in panels.followers(part)
            ]
        )

    if found.small_sample is None:
        return found
    totals, squares = np.moveaxis(analysis.cohort.total(sums)[:, times], -1, 0)
    trials = np.arange(1, len(times) + 1) / np.cumsum(
        np.where(totals > 0, squares / np.maximum(totals**2, 1e-300), 1), axis=1
    )
    return found._replace(trials=trials.ravel() if trials.size == len(found.values) else trials[:, -1])


def subgroup_test(panels: Panels, compared: Estimates, measure: str) -> Test:
    """Whether some comparisons, which come subgroup by subgroup, are the same in all."""
    if panels.groups is None:
        raise OptionError("This result has no subgroups. Ask for them with by=.")
    n, size = max(len(compared.values) // panels.n_groups, 1), len(compared.values)
    # A subgroup that has no estimate is left out.
    known = np.flatnonzero(np.isfinite(compared.std_errors))
    first = {j % n: j for j in known[::-1].tolist()}
    pairs = [(j, first[j % n]) for j in known.tolist() if j != first[j % n]]
    identity = np.eye(size)
    row = wald_test(compared.linear(identity[[a for a, _ in pairs]] - identity[[b for _, b in pairs]]))
    heading = (
        f"Wald test\nNull hypothesis: the {measure} is the same at every level of `{panels.groups.name}`"
    )
    return Test(heading, pl.DataFrame([{"term": panels.groups.name, **row}]), (), "subgroup_test")


def describe_test(test: Test, measure: str) -> list[str]:
    """A test of subgroups, as a note."""
    term, _, df, p_value = test.table.row(0)
    if not df:
        return []
    p = f"p = {p_text(p_value, 2)}".replace("= <", "< ")
    return [f"Test that the {measure} is the same at every level of `{term}`: {p} ({df} df)."]


def outcome_within(outcome: str, by: str | None, cohort: Cohort) -> Formula:
    """An outcome and any subgroups, as the formula of which the protocol's questions are asked."""
    subgroup = subgroup_of(by, cohort)
    return Formula(
        outcome_named(outcome, cohort.source.names), ((), *([(subgroup,)] if subgroup else [])), outcome
    )


def need_arms(scheme: Scheme, what: str) -> None:
    """Refuse weights whose rows do not each belong to one arm or strategy."""
    if not (scheme.ledger.one_decision and scheme.response.arms):
        raise OptionError(
            f"{what} compares the arms of one decision. For repeated decisions, give it cp.clone(weights). "
            "Or use cp.msm, and then cp.contrast or cp.risk_curves."
        )


def times_followed(outcome: Outcome) -> Array:
    """The positions of the times from the first that has rows to the last."""
    filled = np.flatnonzero(outcome.census.by_time)
    return np.arange(filled[0], filled[-1] + 1)


def times_until(outcome: Outcome, when: int) -> Array:
    """The times behind an estimate at one of them: all so far for a risk, and that one alone for a mean."""
    return np.arange(times_followed(outcome)[0], when + 1) if outcome.is_hazard else np.array([when])
