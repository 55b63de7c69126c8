"""What happens on entry to every public function."""

from __future__ import annotations

import functools
import inspect
import numbers
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import NoneType, UnionType
from typing import (
    Any,
    Literal,
    NamedTuple,
    ParamSpec,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from threadpoolctl import ThreadpoolController

from counterpoise.errors import CounterpoiseWarning, OptionError, check_choice, suggest

P = ParamSpec("P")
T = TypeVar("T")

_controller = functools.cache(ThreadpoolController)
_holder = threading.Lock()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread: partitions are the unit of parallel work, and its threads compete.

    Only the first caller sets the limit, because only the thread that set it can be sure to lift it.
    """
    with ExitStack() as stack:
        if _holder.acquire(blocking=False):
            stack.callback(_holder.release)
            stack.enter_context(_controller().limit(limits=1, user_api="blas"))
        yield


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Check keywords against the function's signature, and run the call with serial BLAS."""
    parameters = inspect.signature(function).parameters
    hints = functools.cache(lambda: get_type_hints(function))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        for keyword, value in kwargs.items():
            if keyword not in parameters:
                raise OptionError(
                    f"{function.__name__}() has no option `{keyword}`. {suggest(keyword, parameters)}"
                )
            _check_keyword(keyword, value, hints()[keyword])
        with serial_blas():
            return function(*args, **kwargs)

    return call


def _check_keyword(keyword: str, value: object, hint: Any) -> None:
    """Refuse a switch, a choice or a piece of text that is not one."""
    kinds = list(get_args(hint)) if get_origin(hint) in (Union, UnionType) else [hint]
    if NoneType in kinds:
        if value is None:
            return
        kinds.remove(NoneType)
    if kinds == [bool] and value not in (True, False):
        raise OptionError(f"{keyword}={value!r} is not known. Give True or False.")
    if kinds == [str]:
        expect(value, str, f"text for {keyword}=")
    if len(kinds) == 1 and get_origin(kinds[0]) is Literal:
        check_choice(keyword, value, get_args(kinds[0]))


class Call(NamedTuple):
    """How a result was made."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def recorded(function: Callable[P, T]) -> Callable[P, T]:
    """Have a function's result keep the call, so that `remake` can repeat it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        result = function(*args, **kwargs)
        vars(result)["_call"] = Call(call, args, kwargs)
        return result

    return call


def remake(result: T, change: Callable[[Any], Any]) -> T:
    """A result made again, with `change` applied to whatever it was made from, at any depth."""
    if type(result) in (list, tuple):
        return cast(T, [remake(own, change) for own in cast(list[Any], result)])
    changed = change(result)
    call = getattr(result, "_call", None)
    if changed is not result or not isinstance(call, Call):
        return cast(T, changed)
    kwargs = {key: remake(value, change) for key, value in call.kwargs.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CounterpoiseWarning)  # the first call has given them
        return cast(T, call.function(*(remake(value, change) for value in call.args), **kwargs))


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
