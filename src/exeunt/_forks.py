"""Keeps a fork from inheriting Exeunt's sockets, locks and signal handlers.

It works through `os.register_at_fork`, so it covers `os.fork`, `multiprocessing` and servers that
fork. A fork that C code makes by itself is not seen.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_held: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()
# For each `catching` block that is open, the handlers that it replaced.
_replaced: list[dict[int, Any]] = []
_forking = threading.local()


class _Ours:
    def __init__(self, handler: Callable[[int], object]) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: object) -> None:
        self._handler(number)


def let_go_in_forks(holder: T, let_go: Callable[[T], object]) -> None:
    """Call `let_go(holder)` in each fork, for as long as `holder` exists.

    It must close the fork's copies of descriptors without acting on the sockets or locks behind
    them, which the parent still uses. A fork of that fork calls it again.
    """
    _held[holder] = let_go


@contextmanager
def catching(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Handle these signals within the block, in this process alone.

    Python takes signals on the main thread only, so on any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pid = os.getpid()
    before = {number: signal.getsignal(number) for number in numbers}
    _replaced.append(before)
    try:
        for number in before:
            signal.signal(number, _Ours(handler))
        yield
    finally:
        if os.getpid() == pid:
            _restore(before)
            _replaced.remove(before)


def _restore(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _before_fork() -> None:
    """Block the signals that we handle, until the fork has restored its handlers.

    One that reached the fork sooner would be lost.
    """
    numbers = {number for handlers in _replaced for number in handlers}
    _forking.blocked = numbers and numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _after_fork() -> None:
    if blocked := getattr(_forking, "blocked", None):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)


def _in_fork() -> None:
    while _replaced:
        before = _replaced.pop()  # a handler that the program has set since then stays
        _restore({n: one for n, one in before.items() if isinstance(signal.getsignal(n), _Ours)})
    for holder, let_go in list(_held.items()):
        with suppress(OSError):
            let_go(holder)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_fork)
