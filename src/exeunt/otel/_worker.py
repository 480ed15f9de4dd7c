"""A worker exports nothing. Its spans and timings go to its host, as its logs do."""

from __future__ import annotations

from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import Sampler
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from exeunt.otel._tracing import Tracing


class InWorker(Tracing, SpanProcessor):
    def __init__(self, sampler: Sampler | None) -> None:
        self._sampler = sampler
        provider = TracerProvider(sampler, shutdown_on_exit=False)
        provider.add_span_processor(self)
        self.tracer = provider.get_tracer("exeunt")
        if not isinstance(trace.get_tracer_provider(), TracerProvider):
            trace.set_tracer_provider(provider)  # so that the actors' own spans go too

    def on_end(self, span: ReadableSpan) -> None:
        self.receive(("span", _as_data(span)))

    def receive(self, report: tuple[Any, ...]) -> None:
        assert self.hub.uplink is not None
        self.hub.call(self.hub.uplink.send, "telemetry", report)

    def __reduce__(self) -> tuple[Any, ...]:
        return InWorker, (self._sampler,)


def _as_data(span: ReadableSpan) -> dict[str, Any]:
    scope = span.instrumentation_scope
    return {
        **{key: getattr(span, key) for key in ("name", "context", "parent", "kind", "status")},
        "start_time": span.start_time,
        "end_time": span.end_time,
        "attributes": dict(span.attributes or {}),
        "events": [(e.name, dict(e.attributes or {}), e.timestamp) for e in span.events],
        "links": [(link.context, dict(link.attributes or {})) for link in span.links],
        "instrumentation_scope": (scope.name, scope.version) if scope else ("exeunt", None),
    }


def as_span(data: dict[str, Any], resource: Any) -> ReadableSpan:
    parts: dict[str, Any] = {
        "events": [Event(*event) for event in data["events"]],
        "links": [trace.Link(*link) for link in data["links"]],
        "instrumentation_scope": InstrumentationScope(*data["instrumentation_scope"]),
    }
    return ReadableSpan(**(data | parts), resource=resource)
