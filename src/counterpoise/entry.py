"""What happens on entry to every public function."""

from __future__ import annotations

import functools
import inspect
import numbers
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

from threadpoolctl import ThreadpoolController

from counterpoise.errors import OptionError, suggest

P = ParamSpec("P")
T = TypeVar("T")

_controller = functools.cache(ThreadpoolController)
_lock = threading.Lock()
_limits = ExitStack()
_callers = 0


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread: partitions are the unit of parallel work, and its threads compete."""
    global _callers
    with _lock:
        if _callers == 0:
            _limits.enter_context(_controller().limit(limits=1, user_api="blas"))
        _callers += 1
    try:
        yield
    finally:
        with _lock:
            _callers -= 1
            if _callers == 0:
                _limits.close()


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Answer a misspelt keyword with the near match, and run the call with serial BLAS."""
    parameters = inspect.signature(function).parameters
    switches = {name for name, parameter in parameters.items() if parameter.annotation == "bool"}

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        for keyword, value in kwargs.items():
            if keyword not in parameters:
                raise OptionError(
                    f"{function.__name__}() has no option `{keyword}`. {suggest(keyword, parameters)}"
                )
            if keyword in switches and value not in (True, False):
                raise OptionError(f"{keyword}={value!r} is not known. Give True or False.")
        with serial_blas():
            return function(*args, **kwargs)

    return call


def expect(value: object, kind: type | tuple[type, ...], wanted: str) -> None:
    """Refuse an argument of the wrong kind, such as a model where weights belong."""
    if not isinstance(value, kind):
        raise OptionError(f"Expected {wanted}, but got {type(value).__name__}.")


def check_number(option: str, value: Any, low: float, high: float, *, whole: bool = False) -> None:
    """Refuse a numeric option outside its range."""
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= float(value) <= high:
        noun = "a whole number" if whole else "a number"
        raise OptionError(f"{option}={value!r} is out of range. Give {noun} from {low:g} to {high:g}.")
