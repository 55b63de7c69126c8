"""Turn bytes into text."""

from __future__ import annotations

import gzip
import zlib
from functools import partial
from itertools import islice
from pathlib import Path

from counterpoise.errors import DataError
from counterpoise.reading.sources import reading

_PIECE_BYTES = 1 << 24


def read_utf8(path: Path, most: int, remedy: str) -> bytes:
    """A text file, or a gzip of one, as UTF-8. `remedy` says what to do if it has over `most` bytes."""
    with reading(path, [EOFError, zlib.error, ValueError]):
        content, size = b"", path.stat().st_size
        if size <= most and path.suffix.lower() == ".gz":
            with gzip.open(path) as file:  # in pieces, because one read reserves all that it is allowed
                pieces = iter(partial(file.read, _PIECE_BYTES), b"")
                content = b"".join(islice(pieces, most // _PIECE_BYTES + 1))
        elif size <= most:
            content = path.read_bytes()
    if max(len(content), size) > most:
        raise DataError(f"{path} holds more than {most >> 20:,} MiB of text. {remedy}")
    return as_utf8(content, path)


def as_utf8(content: bytes, path: Path) -> bytes:
    """Text in UTF-8, UTF-16 with a byte-order mark, or Windows-1252, as UTF-8 with no such mark."""
    from bs4 import UnicodeDammit

    if not content:
        return content
    found = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text, encoding = found.unicode_markup or "", found.original_encoding or ""
    guessed = encoding not in ("cp1252", "utf-8", found.detector.sniffed_encoding)
    if guessed or found.contains_replacement_characters or "\0" in text[:10_000]:
        raise DataError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return found.markup if encoding == "utf-8" else text.encode()
