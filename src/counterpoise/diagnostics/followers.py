"""Whether those who keep to a strategy, once weighted, resemble all who could have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtri

from counterpoise.data.copies import as_copies
from counterpoise.data.partition import Partition
from counterpoise.diagnostics.finding import Finding
from counterpoise.diagnostics.imbalance import LARGE
from counterpoise.errors import OptionError
from counterpoise.formula.design import Design, make_design
from counterpoise.formula.expression import call
from counterpoise.formula.learn import is_time_only
from counterpoise.formula.sample import refuse_missing, take_census
from counterpoise.formula.terms import parse_formula
from counterpoise.protocol.copies import Trials
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.protocol import Protocol
from counterpoise.reading.values import show
from counterpoise.result import Array, Table, with_keys
from counterpoise.weighting.recipes import Weighing
from counterpoise.weighting.scheme import Scheme

_FALSE_ALARM = 0.01  # over the whole table
_ENOUGH = 50  # effective followers, for their standard error to be believed
_FEW = 20


@dataclass(frozen=True, eq=False, repr=False)
class FollowerBalance(Table):
    """By time, strategy and covariate: the followers against all who could have followed."""

    def summary(self) -> pl.DataFrame:
        """Each strategy's covariates where they are worst, among times with enough followers."""
        keys = self._rows.columns[self._rows.columns.index("term") - 1], "term"
        ordered = self._rows.sort(
            "flagged",
            pl.col("ess") >= _ENOUGH,
            pl.col("smd").abs().round(9),
            descending=True,
            maintain_order=True,
        )
        return ordered.unique(keys, keep="first", maintain_order=True)

    def plot(self, ax: Any = None) -> Any:
        """Draw each strategy's worst imbalance over time, with and without that decision's weight."""
        from counterpoise import style

        table = self._rows
        key, time = table.columns[table.columns.index("term") - 1], table.columns[0]
        labels = table[time].unique(maintain_order=True).to_list()
        with style.canvas(ax, 3.4) as ax:
            for i, ((name,), rows) in enumerate(table.group_by(key, maintain_order=True)):
                worst = rows.group_by(time, maintain_order=True).agg(
                    pl.col("smd", "smd_unweighted").abs().max()
                )
                x, colour = (
                    [labels.index(own) for own in worst[time]],
                    style.colour((i + 1) % table[key].n_unique()),
                )
                ax.plot(x, worst["smd"], "o-", markersize=3, color=colour, label=style.label(name, 24))
                ax.plot(x, worst["smd_unweighted"], "x:", markersize=3, color=colour)
            ax.axhline(LARGE, color=style.GREY, linewidth=0.8)
            style.time_ticks(ax.xaxis, [show(own) for own in labels], time)
            ax.set(
                ylabel="Largest absolute SMD",
                ylim=(0, None),
                title="Followers against all who could follow (dotted: unweighted)",
            )
            style.legend(ax)
            return ax.figure


def follower_balance(
    scheme: Scheme, covariates: str | Sequence[str] | None = None, threshold: float = LARGE
) -> FollowerBalance:
    """The balance of copies. At time zero the comparison is with the whole target population."""
    copies, cohort = scheme.copies, scheme.cohort
    assert copies is not None
    design = _covariates(scheme.protocol, covariates)
    terms = [k for k, product in enumerate(design.predictors) if product]
    shape = len(copies.names), len(cohort.times)

    def moments(part: Partition) -> Array:
        x = design.matrix(part).full()[terms]
        return np.array([np.full(len(x), x.shape[1]), x.sum(axis=1), (x * x).sum(axis=1)])

    n, total, squares = scheme.protocol.cohort.total(moments)
    centres = total / n
    spreads = np.sqrt(np.maximum(squares / n - centres**2, 1e-300))
    task = partial(
        _sums,
        scheme.weighing.unstabilised,
        design,
        copies.focal,
        copies.first_weighted,
        terms,
        centres,
        shape,
    )
    after, before, plain, moved, moved_twice, after_twice = cohort.total(task)
    with np.errstate(all="ignore"):
        mean = before[1:] / before[0]
        smd, unweighted = ((own[1:] / own[0] - mean) / spreads[:, None] for own in (after, plain))
        noise = (
            np.sqrt(np.maximum(moved_twice[1:] - 2 * mean * moved[1:] + mean**2 * moved[0], 0))
            / after[0]
            / spreads[:, None]
        )
        ess = after[0] ** 2 / after_twice[0]
    cells = [
        arm * shape[1] + time
        for time in range(shape[1])
        for arm in copies.shown
        if after[0, arm * shape[1] + time]
    ]
    flagged = (
        np.abs(smd)
        > np.maximum(threshold, -ndtri(_FALSE_ALARM / (2 * max(len(cells) * len(terms), 1))) * noise)
    ) & (ess >= _ENOUGH)
    each = np.repeat(np.array(cells, dtype=int), len(terms))
    columns = {
        copies.ledger.strategies.node.text: np.array(copies.names)[each // shape[1]],
        "term": [design.predictor_name(k) for k in terms] * len(cells),
        "ess": ess[each],
        **{
            name: own[:, cells].T.ravel()
            for name, own in (
                ("smd_unweighted", unweighted),
                ("smd", smd),
                ("flagged", flagged),
                ("large", np.abs(smd) > threshold),
            )
        },
    }
    note = (
        "At each decision, those who keep to a strategy are compared with all who had kept to it until "
        "then; at time zero, with the whole target population. large marks an imbalance above "
        f"{threshold:g}; flagged marks one that is also beyond sampling noise."
    )
    return FollowerBalance(
        "Balance of each strategy's followers",
        with_keys(cohort.times.column(each % shape[1]), pl.DataFrame(columns)),
        [note],
    )


def _covariates(protocol: Protocol, covariates: str | Sequence[str] | None) -> Design:
    """The covariates, on the rows that hold a decision."""
    cohort, main = protocol.cohort, protocol.main.fitted.design
    formula = main.formula.only(
        [
            (),
            *(
                (own.node,) if not own.is_category else (call("C", own.node),)
                for own in protocol.main.model.variables
            ),
        ]
    )
    if covariates is not None:
        formula = parse_formula(
            " + ".join([covariates] if isinstance(covariates, str) else covariates), response=False
        )
    formula = formula.only(
        [(), *(term for term in formula.terms if not any(is_time_only(own, cohort.time) for own in term))]
    )
    if not formula.factors:
        raise OptionError("There is no covariate to compare. Name some with covariates=.")
    cohort.require(formula.columns)
    census = take_census(cohort, main.sample, formula.atoms)
    refuse_missing(census, "Fill in those cells, or leave the variable out.")
    return make_design(cohort, formula, main.sample, census.by_time > 0)


def _sums(
    weighing: Weighing,
    design: Design,
    focal: int | None,
    first_weighted: bool,
    terms: list[int],
    centres: Array,
    shape: tuple[int, int],
    part: Partition,
) -> Array:
    """By cell, sums of 1 and each covariate: weighted before and after a decision, and for the noise."""
    own, rows = as_copies(part), design.sample.rows(as_copies(part).original)
    places = own.original.spread(rows, np.arange(len(rows)), -1)[own.made.origin]
    used = np.flatnonzero((places >= 0) & (first_weighted | ~part.is_first()))
    after, before = (
        weighing.scaled(part, weighing.recipe.log(part, stage))[used] for stage in (TREATMENT, TREATMENT - 1)
    )
    arms, keeps = own.arms[used].astype(int), ~own.made.off[used]
    plain, after = before * keeps, after * keeps
    if isinstance(own.copier, Trials) and not own.copier.grace:
        # A trial's first row is in one arm, and in the population that both arms stand for.
        first = part.is_first()[used]
        before = before * (~first | (arms == focal if focal is not None else True))
        used, arms, before = (
            np.append(used, used[first]),
            np.append(arms, 1 - arms[first]),
            np.append(before, before[first]),
        )
        plain, after = (np.append(values, np.zeros(first.sum())) for values in (plain, after))
    cells, moves = arms * shape[1] + part.rows.time[used], (after - before) ** 2
    columns, sums = design.matrix(own.original).full(), []
    for x in (1, *(columns[k, places[used]] - centre for k, centre in zip(terms, centres, strict=True))):
        weighted = after * x, before * x, plain * x, moves * x, moves * x * x, after**2
        sums.append([np.bincount(cells, values, shape[0] * shape[1]) for values in weighted])
    return np.swapaxes(sums, 0, 1)


def follower_findings(scheme: Scheme) -> Iterator[Finding]:
    """Strategies that few follow to the end, and followers who are unlike the rest."""
    copies, times = scheme.copies, scheme.cohort.times
    assert copies is not None
    for arm in copies.shown:
        own = scheme.table.filter(arm=scheme.response.arms[arm])
        enough = own.filter(pl.col("ess") >= _FEW)
        last = times.position(enough[-1, 0]) if times.name and enough.height else enough.height - 1
        if last < len(times) - 1:
            since = f" from {times.describe([last + 1])} on" if times.name else ""
            text = (
                f"`{copies.names[arm]}` has in effect fewer than {_FEW} followers{since}, so the data say "
                "little about it there. Look at an earlier time, allow a grace period, or use cp.shift_odds."
            )
            yield Finding("warning", "followers", text)
    with suppress(OptionError):  # a model without covariates has nothing to balance
        worst = follower_balance(scheme).summary().filter("flagged")
        for row in worst.head(3).iter_rows(named=True):
            when = f" at {times.describe([times.position(row[worst.columns[0]])])}" if times.name else ""
            text = (
                f"The followers of `{row[copies.ledger.strategies.node.text]}` differ from the rest in "
                f"`{row['term']}`{when} (SMD {row['smd']:.2f}). Let the treatment model bend where that "
                "strategy acts. See cp.balance."
            )
            yield Finding("problem", "balance", text)
