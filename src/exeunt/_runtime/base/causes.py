"""The steps of an explanation (O2), and the capturing of an error as a panic."""

from __future__ import annotations

import logging
from types import FrameType

from exeunt._rules.reasons import Panic
from exeunt._runtime.base.errors import Ended
from exeunt._runtime.base.text import show

log = logging.getLogger("exeunt")

_NEAREST_SHOWN = 10
_ROOTS_SHOWN = 3
_LONGEST_ERROR_CHAIN = 20


class _Traceback(str):
    """A value of a cause for which its text has no place."""

    __slots__ = ()


class Cause:
    """One step of an explanation. Each `{}` in `text` is filled with a value only when read."""

    __slots__ = ("depth", "earlier", "roots", "text", "values")

    def __init__(self, text: str, *values: object, earlier: Cause | None = None) -> None:
        self.text = text
        self.values = values
        self.earlier = earlier
        self.depth: int = earlier.depth + 1 if earlier else 1
        # Where the oldest steps begin, so that a chain of any length reads in constant time.
        self.roots: Cause | None = (
            (earlier.roots or earlier) if self.depth > _ROOTS_SHOWN and earlier else None
        )

    def __str__(self) -> str:
        if self.depth <= _NEAREST_SHOWN + _ROOTS_SHOWN or self.roots is None:
            return " ← ".join(self._steps(self.depth))
        gap = f"({self.depth - _NEAREST_SHOWN - _ROOTS_SHOWN} more)"
        return " ← ".join([*self._steps(_NEAREST_SHOWN), gap, *self.roots._steps(_ROOTS_SHOWN)])

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, (self._steps(1)[0], self.earlier and str(self.earlier), self.traceback())

    def traceback(self) -> str | None:
        """That of the panic at the root, if there is one."""
        cause: Cause | None = self.roots or self
        found = None
        while cause is not None:
            found = next((v for v in cause.values if isinstance(v, _Traceback)), found)
            cause = cause.earlier
        return found and str(found)

    def _steps(self, count: int) -> list[str]:
        steps: list[str] = []
        cause: Cause | None = self
        while cause and len(steps) < count:
            shown = (value if isinstance(value, str) else show(value) for value in cause.values)
            steps.append(cause.text.format(*shown))
            cause = cause.earlier
        return steps


def _rebuild(text: str, earlier: str | None, traceback: str | None) -> Cause:
    """A cause that has crossed to another process, where only its words matter."""
    extra = [_Traceback(traceback)] if traceback else []
    if earlier:
        return Cause("{}", text, earlier=Cause("{}", earlier, *extra))
    return Cause("{}", text, *extra)


def of_panic(panic: Panic, where: str) -> Cause:
    error, trace = panic.error, _Traceback(panic.traceback)
    if isinstance(error, Ended) and error._cause_chain:
        return Cause("panic in {}: {}", where, panic.type_name, trace, earlier=error._cause_chain)
    if error is not None and len(error.args) <= 1:
        return Cause("panic in {}: {}", where, show(error), trace)
    # With several arguments, as in OSError and SyntaxError, the message says more in less room.
    return Cause("panic in {}: {}({})", where, panic.type_name, show(panic.message), trace)


def capture(error: BaseException) -> Panic:
    """Make a panic that keeps the traceback as text, and so keeps no frame or instance alive."""
    trace = error.__traceback__
    while trace and trace.tb_next and _is_ours(trace.tb_frame):
        trace = trace.tb_next
    panic = Panic(error.with_traceback(trace))
    seen: set[int] = set()
    chain: list[tuple[BaseException | None, int]] = [(error, 0)]
    while chain:
        link, depth = chain.pop()
        if link is None or id(link) in seen:
            continue
        seen.add(id(link))
        link.with_traceback(None)
        if isinstance(link, AttributeError):
            link.obj = None
        elif isinstance(link, Ended) and depth >= _LONGEST_ERROR_CHAIN:
            # A panic that passes along n callers would otherwise cost n² to record.
            link.__cause__ = link.__context__ = None
        parts = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        chain += [(part, depth + 1) for part in (link.__cause__, link.__context__, *parts)]
    return panic


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("exeunt._runtime.")
