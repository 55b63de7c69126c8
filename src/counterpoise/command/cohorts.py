"""From a study's file of data to its cohort, or to one for each imputation."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import polars as pl

import counterpoise as cp
from counterpoise.command.schema import Study
from counterpoise.data.cohort import Cohort, Enrolment, open_cohort
from counterpoise.data.stores import check_keys
from counterpoise.errors import DataError, DesignError, OptionError, count
from counterpoise.formula.expression import is_comparison, outcome_named, parse_expression
from counterpoise.formula.terms import parse_formula
from counterpoise.models.enrolment import columns_of
from counterpoise.reading.files import open_source
from counterpoise.reading.sources import DataSource, PolarsSource
from counterpoise.reading.values import fold
from counterpoise.records.tables import read_table


def open_study(study: Study, folder: Path, executor: Any) -> list[Cohort]:
    """Read the study's columns once, for all its models."""
    file = cp.DataFile(folder / Path(study.data).expanduser(), **study.keywords_of(cp.DataFile))
    names, time = _columns(study), study.time or ("period" if study.periods else "t" if study.wide else None)
    if not (study.wide or study.periods or study.impute or study.imputation):
        return [open_cohort(file, study.id, time, names, executor)]
    if (study.wide and study.periods) or (study.impute and study.imputation):
        raise OptionError(
            "[wide] does not go with [periods], nor [impute] with imputation. Keep one of each pair."
        )
    if (study.wide or study.periods) and study.id is None:
        raise OptionError(
            "[wide] and [periods] need to know whose each row is. Write id at the top of the study file."
        )
    if study.periods and time != "period":
        raise OptionError(
            'With [periods], the study\'s time is "period". Write that at the top, or leave time out there.'
        )
    original = open_source(file, [study.id] if study.id else [], [study.id] if study.id else [])
    tables: list[Any] = _imputed_elsewhere(study, original) if study.imputation else [original]
    if study.wide:
        tables = [cp.from_wide(own, id=study.id, time=time or "t", **study.wide.options()) for own in tables]
    if study.periods:
        tables = [cp.periods(own, id=study.id, **study.periods.options()) for own in tables]
    if study.impute:
        _check_imputation_model(study)
        tables = list(
            cp.impute(_as_made_from(original, tables[0]), id=study.id, time=time, **study.impute.options())
        )
    return [open_cohort(_as_made_from(original, own), study.id, time, names, executor) for own in tables]


def _imputed_elsewhere(study: Study, source: DataSource) -> list[Any]:
    """The tables that a column numbers. Stata and R give the number 0 to the data before imputation."""
    table = read_table(source, list(filter(None, [study.imputation, study.id])), study.id)
    numbers = table[study.imputation]
    check_keys(numbers.to_frame())
    tables = [table.filter(numbers == own) for own in numbers.unique().sort() if own not in (0, "0")]
    if numbers.value_counts(name="rows of each")["rows of each"].n_unique() > 1:
        raise DataError(
            f"The imputations in `{numbers.name}` have different numbers of rows, and each must be the "
            "whole table. In Stata, first run: mi convert flong."
        )
    if not 2 <= len(tables) <= 1000:
        raise DataError(
            f"`{numbers.name}` numbers {count(len(tables), 'imputation')}, and pooling takes 2 to 1,000. "
            "Check the column."
        )
    return tables


def _check_imputation_model(study: Study) -> None:
    """Values that were imputed without the treatment or the outcome would not confound."""
    formulas = [own.formula for own in (study.treatment, study.outcome) if own]
    nodes = [node for text in formulas if (node := parse_formula(text).response)]
    for section in filter(None, (study.effect, study.kaplan_meier)):
        nodes += [outcome_named(text, []) for text in section.options("outcome", "event").values()]
    held = parse_formula(study.impute.formula, response=False).columns
    held += outcome_named(study.impute.event, []).columns if study.impute.event else []
    if absent := [name for node in nodes for name in node.columns if name not in held]:
        raise DesignError(
            f"The formula under [impute] lacks `{absent[0]}`, which biases the estimate. Add the treatment "
            "and the outcome to it."
        )


def _as_made_from(original: DataSource, table: pl.DataFrame | DataSource) -> DataSource:
    """A table that keeps the file's labels and provenance, and that no output may overwrite."""
    if isinstance(table, DataSource):
        return table
    source = PolarsSource(table)
    source.in_memory, source.paths, source.notes = False, original.paths, original.notes
    spellings = {fold(name): name for name in table.columns}
    for kind in ("variable_labels", "value_labels", "missing_codes"):
        setattr(
            source,
            kind,
            {spellings.get(fold(name), name): own for name, own in getattr(original, kind).items()},
        )
    return source


def _columns(study: Study) -> list[str]:
    names: list[str | None] = [
        study.sampling_weights,
        *columns_of(Enrolment(**study.options(*Enrolment._fields))),
    ]
    for section in (study.treatment, *study.also, *study.censoring, *study.compare.values()):
        names += [*parse_formula(section.formula).columns, section.sampling_weights]
        names += parse_expression(section.at_risk).columns if section.at_risk else []
        if isinstance(section.stabilize, str):
            names += parse_formula(section.stabilize.rpartition("~")[2], response=False).columns
    if study.outcome:
        names += parse_formula(study.outcome.formula).columns
    for other in filter(None, (study.outcome, study.effect, study.kaplan_meier, study.from_values)):
        names += other.options("duration", "cluster", "strata", "by", "values").values()
        # A comparison's columns are read when it is used.
        names += [
            text
            for text in other.options("outcome", "event", "competing").values()
            if not is_comparison(text)
        ]
    if study.clone or study.trials:  # these columns are the copies' own
        names = [
            name
            for name in names
            if name not in (("strategy",) if study.clone else ("arm", "trial", "followup"))
        ]
    return [name for name in names if name is not None]
