"""The handoff: claim, reserve, deliver the note, stop, wait until settled, commit, and launch.

Each method is one turn of the coordinator, so nothing else touches the board meanwhile. Between
the turn that stops the source and the turn that commits, the claim keeps the task.
"""

from __future__ import annotations

import logging
from typing import Any

from exeunt import Deferred
from exeunt.swarm._board import Claim, Entry, Run
from exeunt.swarm._deadline import Deadline
from exeunt.swarm._runs import Runs
from exeunt.swarm._task import HandoffError, SwarmError, Task, check_text

log = logging.getLogger("exeunt")

# A source that ends just at the deadline still needs a few turns of the loop to settle.
_LAST_LOOK = 0.01


class Handoffs:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        runs.settled = self._settled

    async def begin(
        self,
        id: str,
        to: str | None,
        note: str | None,
        limit: Deadline,
        answer: Deferred[Task] | None,
    ) -> None:
        """All that can be refused is refused here, while the source is still untouched.

        A member that hands off its own task gives no `answer`.
        """
        runs = self._runs
        try:
            _check_awaited(limit)
            entry = runs.board.find(id)
            self._check_source(entry)
            claim = Claim(self._reserve(entry, to, note), answer, limit)
            claim.successor.handoffs = self._count(entry, by_member=answer is None)
            if entry.run is None:
                limit.is_met = True
                await self._commit(entry, claim, queued=True)
                return
            await runs.ledger.write((entry, {}))  # the commit will need the store
            _check_awaited(limit)
        except SwarmError as refusal:
            raise HandoffError(f"{refusal} Nothing was handed off.") from refusal.__cause__
        entry.claim, timeout = claim, limit.left() or 0
        claim.deadline = runs.ctx.tell_after(timeout, self._look_last, entry, claim)
        runs.stop(entry, "handoff")

    def abort(self, entry: Entry, why: str) -> None:
        claim, entry.claim = entry.claim, None
        if claim is None:
            return
        if claim.deadline is not None:
            claim.deadline.cancel()
        if entry.run is not None and entry.run.member is None:
            entry.run.stop_for = None  # it has heard nothing yet, so it may run after all
        _refuse(claim, f"The task {entry.id} has no successor, because {why}")

    def _check_source(self, entry: Entry) -> None:
        run = entry.run
        outcome = run and run.outcome
        if self._runs.closing:
            raise SwarmError("The swarm is closing.")
        if entry.claim is not None:
            raise SwarmError(f"Another handoff has claimed the task {entry.id}.")
        if entry.is_final or (outcome and not outcome.retryable and not (run and run.stop_for)):
            raise SwarmError(f"The task {entry.id} has finished.")
        if run is not None and run.stop_for == "cancel":
            raise SwarmError(f"The task {entry.id} is being cancelled.")
        if entry.id in self._runs.board.orphans:
            raise SwarmError(f"The task {entry.id} has no known run. Call adopt_orphans() first.")

    def _count(self, entry: Entry, *, by_member: bool) -> int:
        most = self._runs.limits.max_handoffs
        if by_member and entry.handoffs >= most:
            raise SwarmError(
                f"Agents have handed the task {entry.id} on {entry.handoffs:,} times, and "
                f"max_handoffs is {most:,}. Finish it, or raise that limit."
            )
        return entry.handoffs + by_member

    def _reserve(self, entry: Entry, to: str | None, note: str | None) -> Entry:
        """The successor has the source's seat, so no other task can take that in between."""
        runs, to = self._runs, entry.agent if to is None else to
        agent = runs.agent(to)
        if note is not None:
            check_text("The note", note, runs.limits.max_message_size)
            runs.ledger.check(note, "The note")
        unseen = not entry.attempts or (entry.run is not None and not entry.run.begun)
        note = entry.note if note is None and unseen else note
        agent._check(entry.text, note)
        successor = runs.board.draft(entry.team, to, entry.text, entry.seat)
        successor.note, successor.predecessor = note, entry.id
        return successor

    def _look_last(self, entry: Entry, claim: Claim) -> None:
        why = (
            f"its agent has not stopped within {claim.limit.seconds:g} s. It may still be running."
        )
        claim.deadline = self._runs.ctx.tell_after(_LAST_LOOK, self.abort, entry, why)

    async def _settled(self, entry: Entry, run: Run) -> None:
        if entry.claim is not None and entry.claim.limit.is_missed:
            self.abort(entry, "its agent stopped too late.")
        claim, entry.claim = entry.claim, None
        if claim is None:
            await self._runs.conclude(entry, run)
            return
        if claim.deadline is not None:
            claim.deadline.cancel()
        claim.limit.is_met = True
        try:
            await self._commit(entry, claim, queued=False)
        except SwarmError as error:
            why = f"Its agent was stopped, but the handoff could not be stored: {error}"
            await self._runs.finish(entry, "failed", error=why)
            _refuse(claim, f"The task {entry.id} has failed, and has no successor. {why}")

    async def _commit(self, entry: Entry, claim: Claim, *, queued: bool) -> None:
        """One write ends the source and makes the successor, so a crash leaves exactly one."""
        runs, successor = self._runs, claim.successor
        successor.previous_output = str(entry.output) or entry.previous_output
        successor.inbox = entry.inbox
        ended: dict[str, Any] = {"status": "handed_off", "successor": successor.id, "inbox": ()}
        begun = {} if queued else runs.as_running(successor)
        await runs.ledger.write((entry, ended), (successor, begun))
        runs.board.add(successor)
        runs.place(successor)
        if forgotten := runs.board.retire(entry):
            await runs.ledger.note(forgotten)
        runs.waiters.finished(entry)
        if claim.answer is not None:
            claim.answer.reply(successor.read())


def _check_awaited(limit: Deadline) -> None:
    if limit.is_missed:
        raise SwarmError("The handoff's time was over before it could begin.")


def _refuse(claim: Claim, message: str) -> None:
    if claim.answer is None or not claim.answer.fail(HandoffError(message)):
        log.warning("%s", message)
