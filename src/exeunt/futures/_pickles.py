"""Small, plain pickles, in which a batch's calls and results travel each on its own.

So no two calls share an argument, and one that cannot be unpickled fails alone. Whatever is large,
or needs more than plain `pickle`, goes as a message of the runtime's.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any, TypeAlias

import cloudpickle

# A function, and its arguments as `(args, kwargs)` or as a small pickle of that. Without the
# function, a small pickle of `(function, args, kwargs)`.
Job: TypeAlias = tuple[Callable[..., Any] | None, Any]

_SMALL = 2**15
_SCALARS = frozenset({type(None), bool, int, float})


class TooLarge(Exception):
    pass


class _SmallFile(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > _SMALL:
            raise TooLarge
        return super().write(data)


class _Measurer(pickle.Pickler):
    """Takes a function for what it has captured. Its pickle is never loaded."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not FunctionType:
            return NotImplemented
        return list, (), None, (cell.cell_contents for cell in value.__closure__ or ())


def small_job(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Job | None:
    """`None` if a plain pickle will not do. It may raise `TooLarge`."""
    is_function = type(function) is FunctionType
    is_small = is_function and not kwargs and _SCALARS.issuperset(map(type, args))
    if (data := _small_pickle((function, args, kwargs), is_small=is_small)) is not None:
        return None, data
    if is_function and function.__closure__ is None and (data := _small_pickle((args, kwargs))):
        return function, data
    _attempt(_Measurer(_SmallFile(), 5).dump, (function, args, kwargs))
    return None


def outcome_of(result: object) -> bytes | tuple[object]:
    """A small pickle, or else the result itself in a tuple."""
    if type(result) in _SCALARS:
        return pickle.dumps(result)
    with suppress(TooLarge):
        return _small_pickle(result) or (result,)
    return (result,)


def _small_pickle(value: object, *, is_small: bool = False) -> bytes | None:
    if cloudpickle.list_registry_pickle_by_value():
        return None
    data: bytes | None = _attempt(pickle.dumps if is_small else _dump_if_small, value)
    # The other process could not find the first by name, and the second holds a descriptor.
    return (
        None if not data or b"__main__" in data or b"multiprocessing.connection" in data else data
    )


def _dump_if_small(value: object) -> bytes:
    pickle.dump(value, file := _SmallFile(), 5)
    return file.getvalue()


def _attempt(dump: Callable[[Any], Any], value: object) -> Any:
    """The runtime may yet be able to send it, and otherwise reports the error."""
    try:
        return dump(value)
    except TooLarge:
        raise
    except BaseException:
        return None
