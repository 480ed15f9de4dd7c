"""A chart written in Python, with functions in place of names. It becomes the same config."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from exeunt.charts._errors import ChartError, brief
from exeunt.charts._step import Step

C = TypeVar("C")

# A function, a name that `Machine` binds, or the config's own {"type": ..., "params": ...}.
CallbackRef: TypeAlias = Callable[[Step[C]], object] | str | Mapping[str, Any]


@dataclass(frozen=True)
class Assign(Generic[C]):
    """Marks a reducer, in a list of actions."""

    reducer: Callable[[Step[C]], C]


Actions: TypeAlias = Sequence[CallbackRef[C] | Assign[C]]


@dataclass(frozen=True)
class Transition(Generic[C]):
    """A transition. With no target, it only runs its actions."""

    target: str | Sequence[str] | None = None
    _: KW_ONLY
    guard: CallbackRef[C] | None = None
    actions: Actions[C] = ()
    reenter: bool = False


Transitions: TypeAlias = str | Transition[C] | Sequence[str | Transition[C]]


@dataclass(frozen=True)
class Invoke(Generic[C]):
    """An `invoke`. `src` is a service's function, or the name of a service or a child."""

    src: Callable[[Step[C]], object] | str
    _: KW_ONLY
    id: str | None = None
    input: Any = None
    on_done: Transitions[C] = ()
    on_error: Transitions[C] = ()


@dataclass(frozen=True, kw_only=True)
class State(Generic[C]):
    """A state, or the whole chart. Its fields are the config's keys."""

    id: str | None = None
    type: Literal["parallel", "final", "history"] | None = None
    initial: str | None = None
    history: Literal["shallow", "deep"] | None = None
    target: str | Sequence[str] | None = None
    entry: Actions[C] = ()
    exit: Actions[C] = ()
    on: Mapping[str, Transitions[C]] | None = None
    always: Transitions[C] = ()
    after: Mapping[Any, Transitions[C]] | None = None
    invoke: Invoke[C] | Sequence[Invoke[C]] = ()
    on_done: Transitions[C] = ()
    output: Any = None
    states: Mapping[str, State[C]] | None = None


_KEYS = {"on_done": "onDone", "on_error": "onError"}
_TABLES = {"guard": "guards", "src": "services"}
_DATA = ("input", "output", "params")


def translate(chart: State[Any], tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Convert a `State` to a config, adding each function to its table under its own name."""

    converted: dict[tuple[int, str], tuple[Any, Any]] = {}  # holds each source, so no id is reused

    def convert(value: Any, key: str) -> Any:
        """Memoised, so that a part which is used in many places is converted once."""
        if (id(value), key) not in converted:
            converted[id(value), key] = value, convert_anew(value, key)
        return converted[id(value), key][1]

    def convert_anew(value: Any, key: str) -> Any:
        if isinstance(value, (State, Transition, Invoke)):
            given = ((f.name, getattr(value, f.name), f.default) for f in fields(value))
            return {
                _KEYS.get(name, name): part if name in _DATA else convert(part, name)
                for name, part, default in given
                if part is not default
            }
        if isinstance(value, Mapping) and key in ("on", "after", "states"):
            return {str(name): convert(part, "") for name, part in value.items()}
        if isinstance(value, (list, tuple)):
            return [convert(part, key) for part in value]
        if isinstance(value, Assign):
            return name_of(value.reducer, "reducers")
        return name_of(value, _TABLES.get(key, "actions")) if callable(value) else value

    def name_of(function: Any, table: str) -> str:
        name: str = getattr(function, "__name__", "")
        if not name.isidentifier():
            raise ChartError(f"{brief(function)} has no name. Use def, or name it in {table}=.")
        if tables[table].setdefault(name, function) != function:
            raise ChartError(f"Two {table} have the name {name!r}. Rename one.")
        return name

    try:
        config: dict[str, Any] = convert(chart, "")
    except RecursionError:
        raise ChartError("The chart is nested too deeply, or contains itself.") from None
    return config
