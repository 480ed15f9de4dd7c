"""Handlers that the kernel cannot simply call: streams, `@concurrent` and `@cancellable` (R3-R5).

The kernel runs `begin` as the turn of such a message, and that makes a `Call`.

    ledger      An actor's calls: limits, waiting lines, and what its exit waits for
    job         A call that runs beside the mailbox, on a task of its own
    call        A call that is a turn, and how any call is cancelled
    producer    Runs a generator no further ahead than its reader allows
"""

from exeunt._runtime.calls.ledger import begin, own_turn

__all__ = ["begin", "own_turn"]
