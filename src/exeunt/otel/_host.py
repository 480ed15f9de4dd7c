"""Instrumentation in the process that made the system, which exports all spans and metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from opentelemetry import metrics, trace

from exeunt import System
from exeunt._placement.codec import WithFallback
from exeunt._runtime import walk
from exeunt.events import ActorExited, ChildRestarted, Event
from exeunt.otel._export import export, sdk_behind
from exeunt.otel._tracing import TRACE, Tracing, log
from exeunt.otel._worker import InWorker

_CLASS = "exeunt.class"
_BUCKETS = [10.0**power for power in range(-5, 3)]


def instrument(
    system: System,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> System:
    """Give `system` a span for each request, and metrics. Call it before the system is entered.

    The providers default to the global ones. It returns `system`.
    """
    if not isinstance(system, System):
        raise TypeError(f"{system!r:.200} is not a System. Write instrument(System()).")
    if system._opened is not None or system._tracer is not None:
        raise RuntimeError("The system is running or instrumented. Write instrument(System()).")
    system._tracer = host = _InHost(
        tracer_provider, metrics.get_meter("exeunt", "", meter_provider)
    )
    system._propagate += (TRACE,)
    system.subscribe(host.count)
    return system


class _InHost(Tracing):
    """The system's tracer. It is pickled for a worker as an `InWorker` with the same sampler."""

    def __init__(self, provider: trace.TracerProvider | None, meter: metrics.Meter) -> None:
        self._provider = provider
        self.tracer = trace.get_tracer("exeunt", tracer_provider=provider)
        self._turns = meter.create_histogram(
            "exeunt.turn.duration", "s", explicit_bucket_boundaries_advisory=_BUCKETS
        )
        self._restarts = meter.create_counter("exeunt.restarts", "{restart}")
        self._exits = meter.create_counter("exeunt.exits", "{actor}")
        meter.create_observable_up_down_counter(
            "exeunt.mailbox.size", [self._mailboxes], "{message}"
        )
        # The mailbox size of each actor in a worker, as of its last turn.
        self._remote_backlogs: dict[object, int] = {}

    def receive(self, report: tuple[Any, ...]) -> None:
        match report:
            case ("turn", key, cls, handler, backlog, seconds):
                self._turns.record(seconds, {_CLASS: cls, "exeunt.handler": handler})
                if (
                    backlog
                    and (cell := self.main_node.known.get(key))
                    and cell.packer
                    and not cell.dead
                ):
                    self._remote_backlogs[key] = backlog
                else:
                    self._remote_backlogs.pop(key, None)
            case ("span", data):
                try:
                    export(data, self._tracer_of(*data["instrumentation_scope"]))
                except Exception:  # or it would be taken for a fault of the worker's channel
                    log.exception("The tracer provider failed on a worker's span")

    def count(self, event: Event) -> None:
        if isinstance(event, ActorExited | ChildRestarted):
            cell = event.ref._target
            attributes = {
                _CLASS: cell.table.cls.__name__,
                "exeunt.reason": type(event.reason).__name__,
            }
            (self._exits if isinstance(event, ActorExited) else self._restarts).add(1, attributes)
            self._remote_backlogs.pop(cell.key, None)

    def __reduce__(self) -> tuple[Any, ...]:
        sdk = sdk_behind(self._tracer_of("exeunt"))
        return InWorker, (WithFallback(sdk.sampler, None) if sdk else None,)

    def _tracer_of(self, scope: str, version: str | None = None) -> trace.Tracer:
        """Get a tracer anew each time, since the global provider may be set after `instrument`."""
        return trace.get_tracer(scope, version, self._provider)

    def _mailboxes(self, options: object) -> Iterable[metrics.Observation]:
        sizes = Counter[str]()
        for cell, _ in walk(self.main_node.root.children if hasattr(self, "main_node") else ()):
            sizes[cell.table.cls.__name__] += cell.backlog_size() or self._remote_backlogs.get(
                cell.key, 0
            )
        return [metrics.Observation(size, {_CLASS: cls}) for cls, size in sizes.items()]
