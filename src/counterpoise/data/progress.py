"""A progress bar for long passes, shown only where someone is watching."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

QUIET_SECONDS = 1.0


def tracked(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Yield the items; if that takes long, show a bar that disappears when they end."""
    remaining, start = iter(items), time.monotonic()
    for done, item in enumerate(remaining, 1):
        yield item
        if done < total and time.monotonic() - start > QUIET_SECONDS and _watched():
            from rich.console import Console
            from rich.progress import track

            yield from track(remaining, label, total, done, console=Console(stderr=True), transient=True)


def _watched() -> bool:
    interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return interactive and threading.current_thread() is threading.main_thread()
