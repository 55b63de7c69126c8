"""Private temporary folders. They hold health data, so they go when the process does."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from counterpoise.errors import DataError


def private_folder(parent: str | os.PathLike[str] | None) -> tempfile.TemporaryDirectory[str]:
    """A folder that only this user can open, removed when it is dropped or the process ends."""
    exit_on_termination()
    with writing(parent or tempfile.gettempdir()):
        return tempfile.TemporaryDirectory(prefix="counterpoise-", dir=parent)


def exit_on_termination() -> None:
    """Turn a request to stop into an ordinary exit, which cleans up. The program's own handlers stay."""
    if threading.current_thread() is threading.main_thread():
        for name in ("SIGTERM", "SIGHUP"):
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
                signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))


@contextmanager
def writing(where: object) -> Iterator[None]:
    """Turn a failed write into an error that names the place."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write to {where}: {error.strerror or error}. Free some space there, or choose another "
            "folder."
        ) from None
