"""Write weights to a file, in the caller's row order and in bounded memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from counterpoise.data.cohort import Cohort
from counterpoise.data.output import for_spreadsheets, replacing
from counterpoise.data.stores import PARTITION_ROWS, STREAM_ABOVE_ROWS
from counterpoise.errors import OptionError
from counterpoise.result import with_keys
from counterpoise.weighting.recipes import Weighing

FORMAT = 1


def write_weights(cohort: Cohort, weighing: Weighing, path: str | os.PathLike[str]) -> None:
    """Write `row` (from 0), the id and time columns, and `weight`."""
    write_frames(cohort, partial(_in_order, cohort, weighing), path)


def _in_order(cohort: Cohort, weighing: Weighing, draft: Path) -> Iterator[pl.DataFrame]:
    n, keys, into, start = cohort.source.n_rows, cohort.store.keys, None, 0
    if n > STREAM_ABOVE_ROWS:
        # Filling the file first makes a full disk an error here, and not a crash later.
        with (scratch := draft.with_name("values.bin")).open("wb") as file:
            for done in range(0, n, PARTITION_ROWS):
                file.write(bytes(8 * min(PARTITION_ROWS, n - done)))
        into = np.memmap(scratch, dtype=float, mode="r+")
    values = cohort.gather(weighing.values, into)
    for own in cohort.store.key_pieces() if keys else [pl.DataFrame()]:
        height = own.height if keys else n
        table = pl.DataFrame(
            {"row": np.arange(start, start + height), "weight": values[start : start + height]}
        )
        yield with_keys(own.get_columns(), table)
        start += height


def write_frames(
    cohort: Cohort, frames: Callable[[Path], Iterator[pl.DataFrame]], path: str | os.PathLike[str]
) -> None:
    """Write a table that comes in pieces. `frames` may keep scratch files beside the path that it gets."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".parquet", ".csv"):
        raise OptionError(f"Cannot tell the format of {path}. End its name in .parquet or .csv.")
    with replacing(path, cohort.source.paths) as draft:
        pieces = list[Path]()
        for frame in frames(draft):
            pieces.append(draft.with_name(f"piece-{len(pieces)}.arrow"))
            frame.write_ipc(pieces[-1])
        whole = pl.scan_ipc(pieces, glob=False)
        if suffix == ".csv":
            for_spreadsheets(whole.with_columns(pl.selectors.duration().dt.to_string("polars"))).sink_csv(
                draft
            )
        else:
            whole.sink_parquet(draft, metadata={"counterpoise_format": str(FORMAT)})
