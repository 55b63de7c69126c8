"""Write a study's files: all of them, or none."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from counterpoise.data.output import for_spreadsheets, refuse_overwriting
from counterpoise.data.scratch import exit_on_termination, writing
from counterpoise.effects.curves import RiskCurves
from counterpoise.errors import DataError
from counterpoise.reporting.report import Report
from counterpoise.result import LEAST_P

FORMAT = 1


class Wanted(NamedTuple):
    """The optional files."""

    weights_csv: bool
    tables: bool
    plots: str | None


def tables_of(report: Report) -> Iterator[tuple[str, pl.DataFrame]]:
    """Every table, under its function's name."""
    for name, results in report._contents.results.items():
        for result in results:
            table = result.table
            if "p_value" in table.columns:
                table = table.with_columns(pl.col("p_value").cast(pl.Float64).clip(LEAST_P))
            if name.startswith("censoring"):
                fitted = result._fit.fitted if name == "censoring_fit" else result._cells.covariates.fitted
                table = table.with_columns(response=pl.lit(fitted.response.node.text))
            yield name, table
            if isinstance(result, RiskCurves):
                yield f"{name}_comparisons", result.comparisons


def results_of(report: Report, files: Collection[str]) -> dict[str, Any]:
    """What results.json holds."""
    results: dict[str, Any] = {"format": FORMAT}
    for name, table in tables_of(report):
        finite = table.with_columns(
            pl.when(pl.selectors.float().is_finite()).then(pl.selectors.float()).name.keep()
        )
        results.setdefault(name, []).extend(finite.to_dicts())
    contents = report._contents
    notes = {
        name: list(dict.fromkeys(note for own in found for note in own.notes))
        for name, found in contents.results.items()
    }
    withheld = {
        name: contents.withheld[own]
        for name, found in contents.results.items()
        for own in found
        if own in contents.withheld
    }
    about = {
        "provenance": report._provenance,
        "study": report._study,
        "notes": notes,
        "absent": contents.absent,
        "withheld": withheld,
        "files": sorted(files),
    }
    return results | {"about": about}


def check_destination(out: Path, inputs: Collection[Path], data: Path) -> None:
    """Refuse, before any work, a folder that cannot take the results."""
    with writing(out):
        if out.exists() and not out.is_dir():
            raise DataError(f"{out} is a file. Give a folder for --out.")
        if data.is_dir() and out.resolve().is_relative_to(data.resolve()):
            raise DataError(
                f"{out} is inside the data folder, so the weights would be read as data. Choose another "
                "--out."
            )
        for name in ("report.html", "results.json", "weights.parquet"):
            refuse_overwriting(out / name, inputs)
        # Only a trial shows whether a folder can be written to. It leaves nothing behind.
        nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
        tempfile.TemporaryDirectory(prefix=".counterpoise-", dir=nearest).cleanup()


def write_outputs(report: Report, out: Path, inputs: Collection[Path], wanted: Wanted) -> list[str]:
    """Write everything into a private folder, and only then move it into place."""
    with exit_on_termination(), writing(out):
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".counterpoise-", dir=out) as folder:
            (draft := Path(folder) / "new").mkdir()
            _write_all(report, draft, wanted)
            files = [
                path.relative_to(draft).as_posix() for path in sorted(draft.rglob("*")) if path.is_file()
            ]
            for name in files:
                refuse_overwriting(out / name, inputs)
                if (out / name).is_dir():
                    raise DataError(f"{out / name} is a folder. Move it, or choose another --out.")
            stale = [
                name
                for name in _earlier_files(out)
                if (out / name).resolve() not in {path.resolve() for path in inputs}
            ]
            with ExitStack() as undo:
                for number, name in enumerate(dict.fromkeys([*files, *stale])):
                    target, kept = out / name, Path(folder) / f"old-{number}"
                    undo.callback(_put_back, kept, target, target.exists())
                    if target.exists():
                        target.replace(kept)
                    if name in files:
                        target.parent.mkdir(exist_ok=True)
                        (draft / name).replace(target)
                undo.pop_all()
    return files


def _put_back(kept: Path, target: Path, existed: bool) -> None:
    if kept.exists():
        kept.replace(target)
    elif not existed and target.is_file():
        target.unlink()


def _earlier_files(out: Path) -> list[str]:
    """The optional files that the last run wrote here. Left in place, they would pass for this run's."""
    own = [
        path.relative_to(out).as_posix()
        for pattern in ("weights.csv", "tables/*", "plots/*")
        for path in out.glob(pattern)
        if path.is_file()
    ]
    with suppress(OSError, ValueError, LookupError, TypeError):
        listed = json.loads((out / "results.json").read_bytes())["about"]["files"]
        return [name for name in own if name in listed]
    return []


def _write_all(report: Report, folder: Path, wanted: Wanted) -> None:
    from counterpoise import style

    seen: Counter[str] = Counter()

    def fresh(kind: str, name: str, suffix: str) -> Path:
        (folder / kind).mkdir(exist_ok=True)
        seen[kind + name] += 1
        return folder / kind / f"{name}{f'-{seen[kind + name]}' if seen[kind + name] > 1 else ''}.{suffix}"

    report.save(folder / "report.html")
    for name in ("weights.parquet", "weights.csv") if wanted.weights_csv else ("weights.parquet",):
        report._contents.weights.save(folder / name)
    for name, table in tables_of(report) if wanted.tables else ():
        for_spreadsheets(table).write_csv(fresh("tables", name, "csv"), include_bom=True)
    for exhibit in (exhibit for section in report._sections for exhibit in section.exhibits):
        if wanted.plots and exhibit.draw:
            fresh("plots", exhibit.name, wanted.plots).write_bytes(style.render(exhibit.draw(), wanted.plots))
    files = [
        "results.json",
        *(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()),
    ]
    text = json.dumps(results_of(report, files), indent=1, ensure_ascii=False, allow_nan=False, default=str)
    (folder / "results.json").write_text(text + "\n", encoding="utf-8")
