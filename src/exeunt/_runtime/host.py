"""An event loop on a thread of its own, for a program that has none."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from exeunt._rules.lifecycle import DEFAULT_GRACE
from exeunt._runtime.causes import log
from exeunt._runtime.errors import ShutdownIncomplete
from exeunt._runtime.text import printable, thread_stack

if TYPE_CHECKING:
    from exeunt._runtime.node import Node
    from exeunt._runtime.reply import Reply

_LOOK_EVERY = 0.05
_UNTRACKED_GRACE = 1.0


class Host:
    """The thread is a daemon, so that a blocked handler cannot keep the program alive."""

    def __init__(self, make_node: Callable[[], Node]) -> None:
        self._killed_at: float | None = None
        self._serving = True
        made: Future[Node] = Future()
        self._thread = threading.Thread(
            target=self._serve, args=(make_node, made), name="exeunt", daemon=True
        )
        self._thread.start()
        self.node = made.result()

    def kill_all(self, why: str) -> None:
        if self._killed_at is None:
            self._killed_at = monotonic()
            self.node.post(self.node.root.kill_all, why)

    def finish(self, closing: Reply[None], *, interrupted: bool) -> None:
        """Wait for the shutdown, and end the thread. The second Ctrl-C kills what is left."""
        interrupt: KeyboardInterrupt | None = None
        done = threading.Event()
        closing._join(done.set)
        closing._join(self._stop_loop)  # also if this thread has given up on it by then
        while True:
            try:
                self._wait(done)
                break
            except KeyboardInterrupt as error:
                if self._killed_at is not None:
                    raise
                if interrupted:
                    self.kill_all("a second interrupt cut the shutdown short")
                interrupt, interrupted = error, True
        self._thread.join(_UNTRACKED_GRACE * 2 + 1)
        closing.result()
        if interrupt is not None:
            raise interrupt

    def _stop_loop(self) -> None:
        with suppress(RuntimeError):  # it has been stopped already
            self.node.loop.call_soon_threadsafe(self._stop_if_serving)

    def _stop_if_serving(self) -> None:
        if self._serving:
            self._serving = False
            self.node.loop.stop()

    def _wait(self, done: threading.Event) -> None:
        """Wait for `done`, but not on a thread that has stopped answering."""
        answered = threading.Event()
        answered.set()
        asked = 0.0
        while not done.wait(_LOOK_EVERY):
            if answered.is_set():
                answered.clear()
                asked = monotonic()
                self.node.post(answered.set)
            else:
                self._check_blocked(asked)

    def _check_blocked(self, since: float) -> None:
        """Give up when the blocker would have been killed and found stuck, had its loop run."""
        cell = self.node.blocker()
        timeout = DEFAULT_GRACE if cell is None else cell.settings.shutdown_timeout
        killed_at = min(since + (inf if timeout is None else timeout), self._killed_at or inf)
        if monotonic() < max(since, killed_at) + (DEFAULT_GRACE if cell is None else cell.grace):
            return
        self.node.blocked = "its thread is blocked"
        who = "code outside any actor" if cell is None else f"{cell}, which {cell.activity()},"
        raise ShutdownIncomplete(
            f"The system could not stop: {who} is stuck and blocks its thread. Move blocking "
            f"work to ctx.run_in_thread(). It is at\n{printable(thread_stack(self._thread.ident))}",
            stuck=() if cell is None else (cell.ref,),
        )

    def _serve(self, make_node: Callable[[], Node], made: Future[Node]) -> None:
        async def make() -> Node:
            return make_node()

        try:
            loop = asyncio.new_event_loop()
            node = loop.run_until_complete(make())
        except BaseException as error:
            made.set_exception(error)
            return
        made.set_result(node)
        serve_until(loop, lambda: not self._serving)
        if not node.root.children:
            end_untracked(loop)
        loop.close()


def serve_until(loop: asyncio.AbstractEventLoop, finished: Callable[[], bool]) -> None:
    """Run `loop` until it is stopped with `finished()` true. A stray task cannot end it sooner."""
    while not finished():
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            log.exception("A task that no actor answers for tried to end the program")


def end_untracked(loop: asyncio.AbstractEventLoop) -> None:
    """What `asyncio.run` does at its end, but with a deadline."""
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks, timeout=_UNTRACKED_GRACE))
    closing = loop.create_task(loop.shutdown_asyncgens())
    loop.run_until_complete(asyncio.wait([closing], timeout=_UNTRACKED_GRACE))
