"""One handler of an entity, with the JSON of its arguments, its result and its declared errors."""

from __future__ import annotations

import collections.abc as abc
import inspect
import typing
from typing import Any

from pydantic import with_config
from typing_extensions import TypedDict

from exeunt import Reply
from exeunt._reflection import HandlerInfo
from exeunt.entities._codec import Codec, hints_of
from exeunt.entities._errors import decode_error

_ITERABLES = (
    *(abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator),
    *(abc.Iterator, abc.Iterable, abc.Generator),
)


class Handler:
    """Arguments are stored by their names, so a parameter can be added, or moved, in an upgrade."""

    def __init__(self, owner: str, info: HandlerInfo, known: abc.Mapping[str, Any]) -> None:
        self.info = info
        self.name = info.name
        self._label = label = f"{owner}.{info.name}()"
        hints = hints_of(info.function, known)
        parameters = list(inspect.signature(info.function).parameters.values())[1:]
        self._signature = inspect.Signature(parameters)
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        # Then a call is just its arguments by name.
        self._is_plain = all(
            p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters
        )
        self._good_calls: set[object] = set()
        fields = {p.name: _hint_for(p, hints.get(p.name, Any)) for p in parameters}
        record: Any = TypedDict(info.name, fields, total=False)  # type: ignore[misc]
        self._arguments = Codec(with_config({"extra": "forbid"})(record), f"A call of {label}")
        self.result = Codec(_result_of(hints.get("return", Any), info), f"The result of {label}")

    def encode_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Any]:
        """The JSON of the arguments, and a copy of them for `call`."""
        shape = (len(args), *kwargs)
        if shape in self._good_calls:
            return self._arguments.encode(dict(zip(self._positional, args, strict=False), **kwargs))
        try:
            arguments = dict(self._signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise TypeError(f"{self._label}: {error}. It takes {self._signature}.") from None
        if self._is_plain and len(self._good_calls) < 100:
            self._good_calls.add(shape)
        return self._arguments.encode(arguments)

    def decode_call(self, data: str) -> dict[str, Any]:
        arguments: dict[str, Any] = self._arguments.decode(data)
        for name, p in self._signature.parameters.items():
            is_optional = p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            if name not in arguments and not is_optional:
                raise TypeError(
                    f"A call of {self._label} was stored without its argument {name!r}."
                )
        return arguments

    def call(self, entity: object, arguments: dict[str, Any]) -> Any:
        method = getattr(entity, self.name)
        if self._is_plain:
            return method(**arguments)
        bound = inspect.BoundArguments(self._signature, arguments)
        return method(*bound.args, **bound.kwargs)

    def decode_result(self, data: str) -> Any:
        return self.result.decode(data)

    def decode_error(self, data: str) -> Exception:
        return decode_error(data, self.info.raises)


def _hint_for(parameter: inspect.Parameter, hint: Any) -> Any:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return tuple[hint, ...]
    if parameter.kind is parameter.VAR_KEYWORD:
        return dict[str, hint]
    return hint


def _result_of(hint: Any, info: HandlerInfo) -> Any:
    """The type of what the caller gets: a stream's item, or what an awaitable gives."""
    wrappers = _ITERABLES if info.streams else (Reply, abc.Awaitable)
    if (typing.get_origin(hint) or hint) in wrappers:
        return (*typing.get_args(hint), Any)[0]
    return None if hint in (typing.NoReturn, typing.Never) else hint
