"""A source with the labels, and the codes for missing values, that the user supplies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl

from counterpoise.errors import OptionError, suggest
from counterpoise.reading.labels import Meaning
from counterpoise.reading.sources import Batch, DataSource
from counterpoise.reading.values import Value, show, spells_number


class AnnotatedSource(DataSource):
    """Supplied labels are added to the file's own, and codes that mean missing are read as null."""

    def __init__(
        self,
        whole: DataSource,
        variable_labels: Mapping[str, str],
        value_labels: Mapping[str, Mapping[Any, str]],
        missing_codes: Mapping[str, Sequence[Value]],
    ) -> None:
        self.whole, self.names, self.n_rows = whole, whole.names, whole.n_rows
        self.in_memory, self.streams, self.notes, self.paths = False, whole.streams, whole.notes, whole.paths
        self.variable_labels = {
            **whole.variable_labels,
            **{self.find(n): v for n, v in variable_labels.items()},
        }
        self.value_labels = dict(whole.value_labels)
        for name, labels in value_labels.items():
            own = whole.value_labels.get(self.find(name), {})
            self.value_labels[self.find(name)] = {**own, **{_code(c): label for c, label in labels.items()}}
        self.missing_codes = {
            self.find(n): self._codes(self.find(n), own) for n, own in missing_codes.items()
        }
        whole.missing_codes = self.missing_codes  # a word such as "unknown" must not make a column text

    def _codes(self, name: str, stated: Sequence[Value]) -> list[Value]:
        labels = self.value_labels.get(name, {})
        codes = [Meaning(name, labels).code(value) for value in stated]
        words = [code for code in codes if isinstance(code, str) and not spells_number(code)]
        # A column that its own file labels by number holds no words, so this one is a slip.
        if words and any(not isinstance(code, str) for code in self.whole.value_labels.get(name, ())):
            known = suggest(words[0], labels.values())
            raise OptionError(f"In missing_codes, {words[0]!r} is no label of `{name}`. {known}")
        return codes

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        return _blanked(partial(self.whole.read, names), self._wanted(names))

    def batches(self, names: Sequence[str], size: int, *, remote: bool) -> Iterator[tuple[Batch, int]]:
        for batch, height in self.whole.batches(names, size, remote=remote):
            yield partial(_blanked, batch, self._wanted(names)), height

    def _wanted(self, names: Sequence[str]) -> dict[str, Sequence[Value]]:
        return {name: codes for name in names if (codes := self.missing_codes.get(self.find(name)))}


def _code(value: Any) -> Any:
    """A code as the data holds it. The keys of a TOML table are always text."""
    is_number = isinstance(value, str) and spells_number(value) and value == show(float(value))
    return float(value) if is_number else value


def _blanked(batch: Batch, codes: Mapping[str, Sequence[Value]]) -> pl.DataFrame:
    frame = batch()
    return frame.with_columns(
        pl.when(~_is_among(frame[name], own)).then(frame[name]).alias(name) for name, own in codes.items()
    )


def _is_among(column: pl.Series, codes: Sequence[Value]) -> pl.Series:
    if column.dtype.is_numeric():
        numbers = [float(code) for code in codes if not isinstance(code, str) or spells_number(code)]
        kind = column.dtype if column.dtype.is_float() else pl.Float64  # 99.9 differs in single precision
        return column.cast(kind).is_in(pl.Series(numbers, dtype=kind).implode())
    labels = column.unique().drop_nulls()
    texts, numbers = set(map(show, codes)), [float(code) for code in codes if not isinstance(code, str)]
    chosen = [own in texts or (spells_number(own) and float(own) in numbers) for own in map(show, labels)]
    return column.is_in(labels.filter(pl.Series(chosen, dtype=pl.Boolean)).implode())
