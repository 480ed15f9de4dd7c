"""Runs a chart's timers and services in an actor. `ChartActor` and `Durable` share it."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Literal

from exeunt import Context, Deferred, Job, Timer
from exeunt.charts import Instance, Invocation, Scope

EndMethod = Literal["elapse", "resolve", "reject"]  # the `Instance` method that reports the end

_LONGEST_MESSAGE = 10_000


class ActivityRunner:
    """Keeps an actor's timers and jobs in step with an instance, and answers `wait_for` calls.

    Args:
        ended: Runs as a turn when a timer or a service ends, with the name of the instance's method
            to call, the token and the value.
        caller: Calls a service with its step, in place of `call`.
    """

    def __init__(
        self,
        ctx: Context[Any],
        ended: Callable[[EndMethod, str, Any], Any],
        caller: Callable[..., Awaitable[Any]] | None = None,
    ) -> None:
        self._call = caller or partial(call, ctx.run_in_thread)
        self._ctx = ctx
        self._ended = ended
        self._running: dict[str, Timer | Job[Any] | None] = {}  # `None` once it has returned
        self._watchers: dict[Deferred[bool], str | None] = {}

    def reconcile(self, instance: Instance[Any], seconds_left: Mapping[str, float] = {}) -> None:
        """Cancel what the instance no longer has, start what is new, and answer the watchers.

        `seconds_left` gives, by token, the time left for timers that began before a recovery.
        """
        running, timers, calls = self._running, instance.timers, instance.invocations
        if running:
            wanted = {timer.token for timer in timers} | {call.token for call in calls}
            for token in [token for token in running if token not in wanted]:
                if (activity := running.pop(token)) is not None:
                    activity.cancel()
        for timer in timers:
            if (token := timer.token) not in running:
                seconds = max(0, seconds_left.get(token, timer.milliseconds / 1000))
                running[token] = self._ctx.tell_after(seconds, self._ended, "elapse", token, None)
        for call in calls:
            if call.service is not None and call.token not in running:
                running[call.token] = self._start(call)
        if self._watchers:
            self._answer(instance)

    def cancel(self) -> None:
        self.pause()
        self._running = {}

    def pause(self) -> None:
        """Stop everything. `reconcile` starts it again, except for services that have returned."""
        for token, activity in list(self._running.items()):
            if activity is not None:
                del self._running[token]
                activity.cancel()

    def watch(self, instance: Instance[Any], state: str | None) -> Deferred[bool]:
        if state is not None:
            instance.matches(state)  # which refuses an unknown one
        answer: Deferred[bool] = self._ctx.defer()
        answer.on_abandon(partial(self._watchers.pop, answer, None))
        self._watchers[answer] = state
        self._answer(instance)
        return answer

    def fail_watchers(self, error: Exception) -> None:
        while self._watchers:
            self._watchers.popitem()[0].fail(error)

    def _answer(self, instance: Instance[Any]) -> None:
        for answer, state in list(self._watchers.items()):
            reached = instance.status == "done" if state is None else instance.matches(state)
            if reached or instance.status != "active":
                del self._watchers[answer]
                answer.reply(reached)

    def _start(self, invocation: Invocation) -> Job[Any]:
        then = partial(self._returned, invocation.token)
        return self._ctx.start_job(self._serve(invocation), then)

    async def _serve(self, invocation: Invocation) -> Any:
        """Call a service. If that is cut short, cancel its scope, which a thread can see."""
        step = invocation.step
        try:
            return await self._call(invocation.service, step)
        except BaseException:
            step.scope.cancel()
            raise

    def _returned(self, token: str, job: Job[Any]) -> Any:
        if self._running.get(token) is not job:
            return None
        self._running[token] = None
        try:
            output = job.result()
        except BaseException as error:
            return self._ended("reject", token, describe(type(error).__name__, error))
        return self._ended("resolve", token, output)


async def call(in_thread: Callable[..., Awaitable[Any]], function: Any, *args: object) -> Any:
    """Call a user's function. One that is not async may block, so it gets a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    result = await in_thread(function, *args)
    return await result if inspect.isawaitable(result) else result


def describe(kind: str, message: object) -> dict[str, str]:
    """The payload of an `onError`. It is JSON, so that a chart works the same when durable."""
    return {"type": kind, "message": str(message)[:_LONGEST_MESSAGE]}


def end_activity(instance: Instance[Any], how: str, token: str, value: Any, scope: Scope) -> Any:
    arguments = (token,) if how == "elapse" else (token, value)
    return getattr(instance, how)(*arguments, scope=scope)
