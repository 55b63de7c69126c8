"""A pandas or Arrow column as a Polars one, with the meaning that a plain conversion loses."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from counterpoise.errors import DataError
from counterpoise.reading.values import show


def category_type(levels: Sequence[str], *, ordered: bool) -> pl.DataType:
    """pandas and R sort a category's levels unless told otherwise, and that order is not a choice."""
    chosen = ordered or list(levels) != sorted(levels)
    return pl.Enum(list(dict.fromkeys(levels))) if chosen else pl.Categorical()


def as_category(column: pl.Series) -> pl.Series:
    """Any values as the labels of a category."""
    distinct = column.unique().drop_nulls()
    labels = column.replace_strict(distinct, list(map(show, distinct)), return_dtype=pl.String)
    return labels.cast(pl.Categorical)


def from_pandas(column: Any) -> pl.Series:
    """Numbers are not copied."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy())
    if getattr(column.dtype, "storage", None) == "pyarrow":
        import pyarrow as pa

        return from_arrow(pa.table({str(column.name): column.array.__arrow_array__()}))
    if str(column.dtype).startswith(("period[Q", "period[W")):  # their labels do not say their order
        column = column.dt.start_time
    if column.dtype.kind == "m":
        return pl.Series(column.dt.as_unit("us").to_numpy())
    if column.dtype.kind == "M":
        zone = getattr(column.dt.tz, "key", None) or getattr(column.dt.tz, "zone", None)
        clock = (column.dt.tz_convert("UTC") if zone else column).dt.tz_localize(None)
        moments = pl.Series(clock.dt.as_unit("us").to_numpy())
        return moments.dt.replace_time_zone("UTC").dt.convert_time_zone(zone) if zone else moments
    if column.dtype == "category":
        codes, texts = column.cat.codes.to_numpy(), [show(level) for level in column.cat.categories]
        distinct = pl.Series(texts, dtype=category_type(texts, ordered=column.cat.ordered))
    else:
        try:
            codes, uniques = column.factorize()
        except TypeError:
            raise DataError(
                f"Column `{column.name}` holds lists or objects. Give one value a cell."
            ) from None
        levels = [level.item() if isinstance(level, np.generic) else level for level in uniques]
        kinds = {type(level) for level in levels}
        plain = kinds <= {int, float} or (
            len(kinds) == 1 and kinds.pop().__module__ in ("builtins", "datetime", "decimal")
        )
        distinct = pl.Series(levels if plain else [show(level) for level in levels], strict=False)
    return distinct.extend_constant(None, 1).gather(np.where(codes < 0, len(distinct), codes.astype(np.intp)))


def from_arrow(table: Any) -> pl.Series:
    """The one column of an Arrow table."""
    import pyarrow as pa

    field, column = table.schema.field(0), table.column(0)
    metadata = field.metadata or {}
    if any(key.startswith(b"_PL_") for key in metadata):  # Polars wrote it, and knows what it meant
        return pl.DataFrame(pa.table([column], schema=pa.schema([field.with_name("own")]))).to_series()
    extension, details = (
        metadata.get(b"ARROW:extension:name", b""),
        metadata.get(b"ARROW:extension:metadata", b""),
    )
    if isinstance(field.type, pa.BaseExtensionType):
        extension = field.type.extension_name.encode()
        details = getattr(field.type, "__arrow_ext_serialize__", bytes)()
        column = pa.chunked_array([piece.storage for piece in column.chunks], field.type.storage_type)
    kind = column.type
    if extension == b"pandas.period":
        return _periods(field.name, pl.Series(column), json.loads(details)["freq"])
    if extension == b"arrow.r.vctrs" and (b"na_values" in details or b"na_range" in details):
        raise DataError(
            f"Column `{field.name}` has codes that R treats as missing. Save it after haven::zap_missing()."
        )
    if pa.types.is_dictionary(kind):
        return _category(field.name, column)
    if pa.types.is_timestamp(kind) and (kind.tz or "").startswith(("+", "-")):
        import pyarrow.compute as pc

        column = pc.local_timestamp(column)  # Polars knows only named zones
    if pa.types.is_decimal(kind) and kind.precision > 38:
        column = column.cast(pa.float64())
    if pa.types.is_nested(kind) or pa.types.is_interval(kind):
        return pl.Series([None] * len(column), dtype=pl.List(pl.Null))  # refused if it is used
    series = pl.Series(column)
    if kind == pa.binary(16):  # a UUID
        return series.bin.encode("hex").str.replace(r"(.{8})(.{4})(.{4})(.{4})", "${1}-${2}-${3}-${4}-")
    return series


def _category(name: str, column: Any) -> pl.Series:
    import pyarrow as pa

    column = column.unify_dictionaries() if column.num_chunks else pa.chunked_array([column.combine_chunks()])
    known = column.chunk(0).dictionary
    if pa.types.is_struct(getattr(known.type, "storage_type", known.type)):  # the intervals of pandas.cut
        levels: list[Any] = [" to ".join(map(show, ends.values())) for ends in known.to_pylist()]
    else:
        levels = from_arrow(pa.table({name: known})).to_list()
    texts = pl.Series([level if level is None else show(level) for level in levels], dtype=pl.String)
    codes = pl.Series(pa.chunked_array([piece.indices for piece in column.chunks]))
    return texts.cast(category_type(texts.drop_nulls().to_list(), ordered=column.type.ordered)).gather(codes)


def _periods(name: str, ordinals: pl.Series, frequency: str) -> pl.Series:
    try:
        import pandas
    except ImportError:
        raise DataError(
            f"Column `{name}` holds pandas periods. Install pandas, or save it as dates."
        ) from None
    numbers = ordinals.fill_null(np.iinfo(np.int64).min).to_numpy()  # which is pandas' NaT
    periods = from_pandas(pandas.Series(pandas.PeriodIndex.from_ordinals(numbers, freq=frequency), name=name))
    return periods if periods.dtype.is_temporal() else periods.cast(pl.String)
