"""Parquet input: one file, a folder or a glob."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from counterpoise.errors import DataError
from counterpoise.reading.sources import Batch, DataSource, collect, reading
from counterpoise.reading.values import is_text


class ParquetSource(DataSource):
    """Parquet files read as one table, in the order of their names."""

    in_memory = False
    streams = True

    def __init__(self, paths: Sequence[Path], root: Path | None = None) -> None:
        self.paths = [path.resolve() for path in paths]
        self.stamps = [_stamp(path) for path in self.paths]
        self.scans, self.schemas, self.lengths = [], [], []
        keys = _folder_keys(paths, root) if root else pl.DataFrame()
        for number, path in enumerate(self.paths):
            with reading(path):
                scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
                own = scan.collect_schema()
                if own:
                    scan = scan.with_columns(
                        pl.lit(c[number], c.dtype).alias(c.name) for c in keys if c.name not in own
                    )
                self.schemas.append(scan.collect_schema())
                self.lengths.append(scan.select(pl.len()).collect().item())
                self.scans.append(scan)
        self.names = list(dict.fromkeys(name for schema in self.schemas for name in schema))
        self.n_rows = sum(self.lengths)

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        return pl.concat([batch() for batch, _ in self.batches(names, self.n_rows, remote=False)])

    def batches(self, names: Sequence[str], size: int, *, remote: bool) -> Iterator[tuple[Batch, int]]:
        types = {name: self._common_type(self.find(name)) for name in names}
        for path, stamp, scan, schema, length in zip(
            self.paths, self.stamps, self.scans, self.schemas, self.lengths, strict=True
        ):
            if _stamp(path) != stamp:
                raise DataError(f"{path} changed after the analysis began. Fit the models again.")
            if not length:
                continue
            columns = [pl.nth(schema.names().index(self.find(n))).cast(t).alias(n) for n, t in types.items()]
            for start in range(0, length, size):
                yield (
                    partial(collect, scan.slice(start, size).select(columns), str(path)),
                    min(size, length - start),
                )

    def _common_type(self, name: str) -> pl.DataType:
        """One type for a column in every file. Whole numbers in one and decimals in another agree."""
        kinds: dict[pl.DataType, Path] = {}
        for path, schema, length in zip(self.paths, self.schemas, self.lengths, strict=True):
            if length and name not in schema:
                raise DataError(
                    f"{path} has no column `{name}`, but other files do. Give all files one schema."
                )
            if length and schema[name] != pl.Null:
                kinds.setdefault(schema[name], path)
        if len(kinds) <= 1:
            return next(iter(kinds), pl.Float64())
        if all(kind.is_integer() for kind in kinds):
            return pl.Int64()
        if all(kind.is_numeric() for kind in kinds):
            return pl.Float64()
        if all(is_text(kind) and kind != pl.Enum for kind in kinds):
            return pl.String()
        found = ", but ".join(f"{kind} in {path}" for kind, path in kinds.items())
        raise DataError(f"Column `{name}` is {found}. Give all files one schema.")


def _folder_keys(paths: Sequence[Path], root: Path) -> pl.DataFrame:
    """The columns that folders named like `month=3` hold, with a row for each file and one type for all."""
    rows = [
        dict(unquote(name).split("=", 1) for name in path.parent.relative_to(root).parts if "=" in name)
        for path in paths
    ]
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        texts = pl.Series(name, [row.get(name) for row in rows]).replace("__HIVE_DEFAULT_PARTITION__", None)
        readings = (
            texts.cast(pl.Int64, strict=False),
            texts.cast(pl.Float64, strict=False),
            texts.str.to_date("%Y-%m-%d", strict=False),
        )
        padded = texts.str.contains(r"^0\d").any()  # as codes are
        columns.append(
            next((own for own in readings if own.null_count() == texts.null_count() and not padded), texts)
        )
    return pl.DataFrame(columns)


def _stamp(path: Path) -> tuple[int, int]:
    with reading(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns
