"""Withhold from a report the statistics of covariates and outcomes that describe only a few people.

Each result is swapped for a copy with nulls, so the page, its plots and every file are made from the same
values.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import polars as pl

from counterpoise.diagnostics.balance import Balance, measure_in
from counterpoise.diagnostics.calibration import Calibration
from counterpoise.diagnostics.findings import Findings
from counterpoise.diagnostics.followers import FollowerBalance
from counterpoise.effects.analysis import Derived, Estimated
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.means import Effect
from counterpoise.effects.msm import Msm
from counterpoise.effects.sensitivity import headline
from counterpoise.errors import DesignError
from counterpoise.reporting import small_groups
from counterpoise.reporting.contents import Contents
from counterpoise.result import Array, Result

_STATISTIC = (
    "^(smd|correlation|mean_(treated|control))(_unweighted)?$|^(variance_ratio|ks|observed|fitted|z|estimate"
    "|std_error|conf_low|conf_high|p_value|risk_ratio|e_value|e_value_interval)$"
)
# What a finding on outliers quotes: the values, and the bounds from which they could be worked out.
_OUTLYING = re.compile(r' \([^()]*\)(?=, far from its other values)| See cp\.balance\(.*by="I\(\(.*')
_IMBALANCE = re.compile(r" \((?:(?:SMD|correlation) )?(?:up to )?-?(\d+\.\d\d)\)")


def withhold(contents: Contents, least: int) -> Contents:
    """The contents without any statistic of fewer than `least` people."""
    if least == 1:
        return contents

    @cache
    def safe(result: Result) -> Any:
        if isinstance(result, Derived):
            return _following(result, safe(result._estimate))
        return _without_small_groups(result, least)

    results = {name: [safe(own) for own in found] for name, found in contents.results.items()}
    if "subgroup_test" in results:
        results["subgroup_test"] = [
            own.subgroup_test
            for name in ("effect", "contrast", "risk_curves", "kaplan_meier")
            for own in results.get(name, [])
            if own._panels.groups is not None
        ]
    changed = {own: safe(own) for found in contents.results.values() for own in found if safe(own) is not own}
    unquotable = _imbalances(list(changed)) - _imbalances(
        [own for found in results.values() for own in found]
    )
    results["diagnose"] = [_reworded(results["diagnose"][0], unquotable)]
    note = f"Values that describe fewer than {least:,} people are withheld."
    withheld = dict.fromkeys(changed.values(), note)

    @cache
    def printed(result: Estimated | None) -> Any:
        """Printing an estimate prints its problems, so they are reworded too."""
        if result is None or (isinstance(result, Msm) and isinstance(result._found, DesignError)):
            return result
        copy = replace(safe(result))
        vars(copy)["findings"] = _reworded(result.findings, unquotable)
        if result in changed:
            withheld[copy] = note
        return copy

    main, answer = printed(contents.main), printed(contents.answer)
    return replace(contents, main=main, answer=answer, results=results, withheld=withheld)


def _without_small_groups(result: Result, least: int) -> Result:
    """The result itself if it has no small group, and otherwise a copy."""
    if isinstance(result, Balance):
        rows, pooled = small_groups.in_balance(result, least)
        if rows.any() or pooled.any():
            return replace(result, _rows=_blank(result.table, rows), _pooled=_blank(result._pooled, pooled))
    elif isinstance(result, FollowerBalance | Calibration):
        sizes = result.table["n" if isinstance(result, Calibration) else "ess"].to_numpy()
        if (few := sizes.round(6) < least).any():
            return replace(result, _rows=_blank(result.table, few))
    elif isinstance(result, Msm) and not isinstance(result._found, DesignError):
        if (few := small_groups.in_model(result, least) & np.isfinite(result._found.values)).any():
            return _copy(result, _found=result._found.only_where(~few))
    elif isinstance(result, RiskCurves):
        return _curves(result, least)
    elif isinstance(result, Effect):
        return _effect(result, least)
    return result


def _curves(result: RiskCurves, least: int) -> Result:
    """Without the risks of small groups. Withholding them never moves the time of the comparison."""
    few = small_groups.in_strategies(result, least) & np.isfinite(result._risks.values)
    if not few.any():
        return result
    risks, grid = result._risks.only_where(~few), result._grid
    if replace(result, _risks=risks)._main_time != result._main_time:
        grid = grid._replace(asked=np.array([result._main_time]))
    return _copy(result, _risks=risks, _grid=grid)


def _effect(result: Effect, least: int) -> Result:
    """Without the means of small groups, or any comparison with one."""
    few = small_groups.in_strategies(result, least) & np.isfinite(result._means.values)
    if not few.any():
        return result
    rows, is_mean = np.zeros(result.table.height, dtype=bool), result.table["n"].is_not_null().to_numpy()
    rows[is_mean], rows[~is_mean] = few, [few[a] or few[b] for a, b in result._pairs]
    return _copy(result, _rows=_blank(result.table, rows), _means=result._means.only_where(~few))


def _copy(result: Any, **changes: Any) -> Result:
    """An estimate with other values, and the findings of the original."""
    copy: Result = replace(result, **changes)
    vars(copy)["findings"] = result.findings
    return copy


def _following(result: Derived, estimate: Estimated) -> Derived:
    """A table with rows for each main estimate, without those of the estimates that are withheld."""
    if estimate is result._estimate:
        return result
    hidden = headline(estimate)["estimate"].is_null().to_numpy()
    if not hidden.any():
        return result
    rows = _blank(result.table, np.resize(hidden, result.table.height))
    return replace(result, _estimate=estimate, _rows=rows)


def _blank(table: pl.DataFrame, rows: Array) -> pl.DataFrame:
    """A table with null for the statistics on some rows. Its keys, counts and flags stay."""
    statistics = table.columns[table.columns.index("term") + 1 :]
    return table.with_columns(
        pl.when(pl.Series(~rows)).then(pl.col(name)).alias(name)
        for name in statistics
        if re.match(_STATISTIC, name)
    )


def _imbalances(results: list[Any]) -> set[str]:
    """The imbalances in any balance tables, as a finding would quote them."""
    tables = [own.table for own in results if isinstance(own, Balance | FollowerBalance)]
    tables += [own._pooled for own in results if isinstance(own, Balance)]
    sizes = (table[measure_in(table)].abs().drop_nulls() for table in tables)
    return {f"{size:.2f}" for own in sizes for size in own.round(6).unique()}


def _reworded(findings: Findings, unquotable: set[str]) -> Findings:
    """Findings that quote no outlier's value, and no imbalance that is withheld."""
    messages = [
        _OUTLYING.sub("", message)
        if check == "outliers"
        else _IMBALANCE.sub(lambda figure: "" if figure[1] in unquotable else figure[0], message)
        if check == "balance"
        else message
        for _, check, message in findings.table.iter_rows()
    ]
    return replace(findings, _rows=findings.table.with_columns(pl.Series("message", messages, pl.String)))
