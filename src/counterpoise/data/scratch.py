"""Private temporary folders. They hold health data, so they go when the process does."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from counterpoise.errors import DataError

_STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_guards: set[object] = set()  # one for each folder that must be removed before the process ends


def private_folder(parent: str | os.PathLike[str] | None) -> tempfile.TemporaryDirectory[str]:
    """A folder that only this user can open, removed when it is dropped or the process ends."""
    with ExitStack() as guard, writing(parent or tempfile.gettempdir()):
        guard.enter_context(exit_on_termination())
        folder = tempfile.TemporaryDirectory(prefix="counterpoise-", dir=parent)
        weakref.finalize(folder, guard.pop_all().close)
        return folder


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Meanwhile, turn a request to stop into an exit that cleans up. The program's own handlers stay."""
    _guards.add(guard := object())
    try:
        _swap_handlers(signal.SIG_DFL, _stop)
        yield
    finally:
        _guards.remove(guard)
        if not _guards:
            _swap_handlers(_stop, signal.SIG_DFL)


def _swap_handlers(old: Any, new: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _STOPS:
            if signal.getsignal(number) == old:
                signal.signal(number, new)


def _stop(number: int, _: object) -> None:
    if _guards:
        sys.exit(128 + number)
    # The last guard ended in another thread, which could not put the default back.
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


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
