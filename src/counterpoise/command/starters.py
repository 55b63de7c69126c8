"""Study files to start from: written from options, drafted from a data file, or shipped."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from counterpoise.data.output import replacing
from counterpoise.data.scratch import writing
from counterpoise.errors import DataError, printable
from counterpoise.formula.expression import quote
from counterpoise.reading.files import DataFile, open_source
from counterpoise.reading.sources import readable
from counterpoise.reading.values import label_number, show
from counterpoise.records.wide import numbered_columns
from counterpoise.simulation import simulate

_USUAL_NAMES = {
    "id": ("id", "pid", "person", "personid", "patient", "patientid", "subject", "subjectid", "usubjid"),
    "time": ("t", "time", "visit", "wave", "period", "month", "year"),
    "treatment": ("a", "treat", "treated", "treatment", "exposure", "exposed", "trt"),
}


def toml(value: Any) -> str:
    """Text, a number or a truth value as TOML writes it."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def study_text(top: Mapping[str, Any], sections: list[tuple[str, Mapping[str, Any]]]) -> str:
    """A study file from the settings that are not None."""
    blocks = []
    for header, keys in [("", top), *sections]:
        lines = [f"{key} = {toml(value)}" for key, value in keys.items() if value is not None]
        blocks += ["\n".join([header, *lines]).strip()] if lines else []
    return "\n\n".join(blocks) + "\n"


def draft_study(file: DataFile, out: Path) -> None:
    """Write a commented study file that lists the data's columns."""
    source = open_source(file)
    names = [name for name in source.names if name and list(source.names).count(name) == 1]
    names = readable(source, names[:300]) + names[300:]
    sample = next(source.batches(names[:300], 10_000, remote=False), None)
    if sample is None or not sample[1]:
        raise DataError(f"{file.path} has no rows. Check the file.")
    table = sample[0]()
    binary = [
        c.name
        for c in table
        if not c.dtype.is_nested()
        and {label_number(show(v).lower()) for v in c.drop_nulls().unique().head(4)} == {0, 1}
    ]
    guess = {
        role: next((name for name in names if re.sub(r"[\W_]", "", name.casefold()) in usual), None)
        for role, usual in _USUAL_NAMES.items()
    }
    is_long = bool(
        guess["id"] in table.columns and guess["time"] and table[str(guess["id"])].is_duplicated().any()
    )
    if is_long:  # a treatment changes within people, and their sex does not
        binary.sort(
            key=lambda name: (
                not table.select((pl.nth(names.index(name)).n_unique().over(guess["id"]) > 1).any()).item()
            )
        )
    stems = [] if is_long else _wide_stems(names)
    if stems:
        repeated = numbered_columns(binary)
        binary = [stem for stem in stems if stem in repeated] + binary
        guess |= {
            "time": "t",
            "treatment": next((stem for stem in stems if stem.casefold() in _USUAL_NAMES["treatment"]), None),
        }
    wide = (
        f"\n# These variables seem to have a column for each visit.\n[wide]\nstems = {toml(stems)}\n"
        if stems
        else ""
    )
    is_long = is_long or bool(stems)
    treatment = quote(guess["treatment"] or next(iter(binary), "treatment"))
    mark, time = "" if is_long else "# ", quote(guess["time"] or "t")

    def described(column: pl.Series) -> str:
        kind = (
            "0/1"
            if column.name in binary
            else "number"
            if column.dtype.is_numeric()
            else "date"
            if column.dtype.is_temporal()
            else "text"
        )
        labels = ", ".join(
            f"{show(code)} = {label}"
            for code, label in list(source.value_labels.get(column.name, {}).items())[:8]
        )
        title = source.variable_labels.get(column.name)
        return printable(
            f"#   {quote(column.name)}: {f'{title}; ' * bool(title)}"
            f"{kind}{', some missing' * bool(column.null_count())}{f' ({labels})' * bool(labels)}"
        )

    settings = {key: getattr(file, key) for key in ("separator", "decimal", "header_row", "sheet")}
    over_time = f" + C({time}) * (x + lag({treatment}))" * is_long
    columns = "\n".join(map(described, table))
    text = f"""\
# Edit this file, test it with `counterpoise check`, and then use `counterpoise run`.
# {printable(source.notes[0])} Its columns:
{columns}

{study_text({"data": Path(os.path.relpath(file.path, out.parent)).as_posix(), **settings}, [])}
# With several rows for each person, name the person and the visit.
{mark}id = {toml(guess["id"] or "id")}
{mark}time = {toml(guess["time"] or "t")}
# missing = "error"  # or "drop", "carry" or "indicator"
{wide}
[treatment]
# The treatment here is a guess. Add the confounders to the right of ~, as in
#   x + C(category) + age * sex + bs(weight, df=4){printable(over_time)}
formula = {toml(f"{treatment} ~ {f'C({time}) + lag({treatment})' if is_long else 1}")}
# estimand = "ATE"  # or ATT, ATC, ATO, ATM

# If people are lost to follow-up, model that too.
# [[censoring]]
# formula = {toml(f"{'dropout()' if is_long else 'lost'} ~ {treatment}")}

# Without an outcome the report covers the design alone, which is a good way to settle the model.
# [outcome]
# formula = {toml(f"y ~ {f'C({time}) + cum({treatment})' if is_long else treatment}")}
# family = "gaussian"  # or binomial, poisson, cox
"""
    write_new({out: text.encode()})


def _wide_stems(names: list[str]) -> list[str]:
    """The stems of a wide table: at least two, which have the same run of numbers."""
    numbered = {
        stem: frozenset(own)
        for stem, own in numbered_columns(names).items()
        if len(own) > 1 and stem not in names
    }
    usual = Counter(numbered.values()).most_common(1)
    return (
        [stem for stem, own in numbered.items() if len(own & usual[0][0]) > 1]
        if usual and usual[0][1] > 1
        else []
    )


def example_files(name: str, folder: Path) -> dict[Path, bytes]:
    """A shipped example's study file and data, by where they go."""
    package = Path(__file__).parents[1]
    home = (
        package / "examples" if (package / "examples").is_dir() else package.parents[1] / "examples"
    )  # a checkout
    data = (
        simulate(4000, times=8, outcome="event", censoring=True, competing=True, absorbing=True, seed=1)
        .write_csv()
        .encode()
        if name == "trials"
        else (home / f"{name}.csv").read_bytes()
    )
    return {folder / f"{name}.toml": (home / f"{name}.toml").read_bytes(), folder / f"{name}.csv": data}


def write_new(files: Mapping[Path, bytes]) -> None:
    """Write files, unless that would replace anything that differs."""
    for path, content in files.items():
        with writing(path):
            if path.exists() and path.read_bytes() != content:
                raise DataError(f"{path} exists already. Move it, or choose another --out.")
    for path, content in files.items():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(content)
