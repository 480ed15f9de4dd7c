"""How the rest of a program reaches an actor."""

from __future__ import annotations

from typing import (
    TYPE_CHECKING,
    TypeVar,
    final,
)

from exeunt._rules.checks import check_reason
from exeunt._rules.lifecycle import PUBLISHED, SETTLED
from exeunt._rules.reasons import NORMAL, ExitReason, Panic
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.base.text import show
from exeunt._runtime.kernel import CURRENT
from exeunt._runtime.lifecycle import explanations, signals
from exeunt._runtime.lifecycle.explanations import caller
from exeunt._runtime.lifecycle.waits import ExitWait
from exeunt._runtime.messaging.recipient import Recipient
from exeunt._runtime.messaging.reply import Reply

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell

A_co = TypeVar("A_co", covariant=True)

_PLAIN_STOP = Cause("stopped with {} ← stop() from {}", NORMAL, "outside")


@final
class Ref(Recipient[A_co]):
    """One actor, for as long as it lives and afterwards. Refs to the same actor are equal."""

    __slots__ = ()

    _target: Cell

    @property
    def _destination(self) -> Cell:
        return self._target

    def stop(self, reason: ExitReason = NORMAL) -> Reply[ExitReason]:
        """Let the running turn finish, drop the backlog, run `on_stop`. Returns `wait_exit()`."""
        cell = self._target
        if reason is NORMAL and CURRENT.get() is None:
            cause = _PLAIN_STOP
        else:
            check_reason(reason)
            cause = Cause(_PLAIN_STOP.text, reason, caller())
        cell.do(signals.stop, reason, cause)
        return ExitWait(cell, PUBLISHED)

    def drain(self, reason: ExitReason = NORMAL) -> Reply[ExitReason]:
        """Like `stop`, but handle the backlog first. Returns `wait_exit()`."""
        check_reason(reason)
        cell = self._target
        cause = Cause("stopped with {} ← drain() from {}", reason, caller())
        cell.do(signals.drain, reason, cause)
        return ExitWait(cell, PUBLISHED)

    def kill(self) -> Reply[ExitReason]:
        """Cancel the running turn and skip `on_stop`. Returns `wait_exit()`."""
        cell = self._target
        signals.send_kill(cell, Cause("kill() from {}", caller()))
        return ExitWait(cell, PUBLISHED)

    def exit(self, reason: ExitReason) -> None:
        """Send an exit signal from outside any actor. Its effect depends on `trap_exit`."""
        check_reason(reason)
        cell = self._target
        cause = Cause("exit({}) from {}", reason, caller())
        cell.do(signals.receive, signals.Signal(None, reason, cause))

    def wait_exit(self) -> Reply[ExitReason]:
        """The exit reason, once `on_stop` has run and the resources have been released."""
        return ExitWait(self._target, PUBLISHED)

    def wait_settled(self) -> Reply[ExitReason]:
        """The exit reason, once the actor's jobs, threads and children are gone too.

        Fails with `ActorStuck` if one of them won't go. Calling again waits another grace.
        """
        return ExitWait(self._target, SETTLED)

    @property
    def is_alive(self) -> bool:
        """True until the death point, so also while the actor starts and while it stops."""
        return not self._target.dead

    @property
    def exit_reason(self) -> ExitReason | None:
        """The final reason, or `None` while the actor is alive."""
        return self._target.life.reason if self._target.dead else None

    @property
    def cleanup_failure(self) -> Panic | None:
        """The first error that came too late to be the exit reason, such as a failed release."""
        return self._target.cleanup_failure

    def explain(self) -> str:
        """Why the actor ended, cause by cause back to the root; or what it is doing."""
        return explanations.explain(self._target)


def cell_of(ref: object) -> Cell:
    if not isinstance(ref, Ref):
        raise TypeError(
            f"{show(ref)} is not a Ref. Await the spawn, or look the name up with whereis()."
        )
    return ref._target
