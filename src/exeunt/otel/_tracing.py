"""What every process of an instrumented system does: a span for a request, a timing for a turn."""

from __future__ import annotations

import logging
from time import perf_counter
from typing import Any

from opentelemetry import context, trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from exeunt._runtime import CURRENT, Failed, Handler, Node, Observer, Request, Target

log = logging.getLogger("exeunt")

# Not the global propagator, which may be set to carry nothing, or differ in a worker.
_WIRE = CompositePropagator([TraceContextTextMapPropagator(), W3CBaggagePropagator()])


class _Carried:
    """A trace context in a message. It is encoded as headers only if it is pickled."""

    __slots__ = ("context",)

    def __init__(self, context: Context) -> None:
        self.context = context

    def __reduce__(self) -> tuple[Any, ...]:
        headers: dict[str, str] = {}
        _WIRE.inject(headers, self.context)
        return _arrive, (headers,)


def _arrive(headers: dict[str, str]) -> _Carried:
    return _Carried(_WIRE.extract(headers, Context()))


class _Trace:
    """Carries the trace context with each message, by acting as a propagated `ContextVar`.

    The runtime calls `set` and `reset` around each turn, so this also times the turn.
    """

    @property
    def for_repeats(self) -> _Trace:
        return _Tick()

    def get(self, default: object) -> _Carried:
        return _Carried(context.get_current())

    def set(self, carried: _Carried) -> _Turn:
        return _Turn(context.attach(carried.context))

    def reset(self, turn: _Turn) -> None:
        context.detach(turn.token)
        if (cell := CURRENT.get()) is not None and cell.turn is not None:
            timing = (cell.key, cell.table.cls.__name__, cell.turn.name, cell.waiting_count())
            tracer: Any = cell.node.main_node.tracer
            tracer.receive(("turn", *timing, perf_counter() - turn.began))

    def __reduce__(self) -> str:
        return "TRACE"


class _Tick(_Trace):
    """Gives each repeated message an empty context.

    Otherwise a periodic timer would extend for ever the trace of the request that started it.
    """

    def get(self, default: object) -> _Carried:
        return _Carried(Context())


TRACE = _Trace()


class _Turn:
    __slots__ = ("began", "token")

    var = TRACE

    def __init__(self, token: Any) -> None:
        self.token = token
        self.began = perf_counter()


class _SpanEnd(Observer):
    """Ends a request's span when it is answered, in whichever way."""

    __slots__ = ("_request", "_span")

    def __init__(self, request: Request, span: trace.Span) -> None:
        self._request = request
        self._span = span

    def __call__(self) -> None:
        if type(outcome := self._request._outcome[0]) is Failed:
            kind = type(outcome.error).__name__
            self._span.set_attribute("error.type", kind)
            self._span.set_status(trace.StatusCode.ERROR, kind)
        try:
            self._span.end()
        except Exception:  # or it would be raised in whichever actor is answering
            log.exception("The tracer provider failed on a request's span")


class Tracing:
    """Makes one server span for each request, in which the handler runs.

    The sender's process owns the span, so there is one even if the handler never runs or is killed.
    """

    tracer: trace.Tracer
    main_node: Node

    def attach(self, main_node: Node) -> None:
        self.main_node = main_node

    def carry(self, target: Target, handler: Handler, request: Request) -> Handler:
        attributes = {"exeunt.actor": str(target), "exeunt.handler": handler.name}
        name, kind = f"{target.class_name}.{handler.name}", trace.SpanKind.SERVER
        span = self.tracer.start_span(name, kind=kind, attributes=attributes)
        request._join(_SpanEnd(request, span))
        with trace.use_span(span):
            return handler.carrying(target.node.propagate)
