"""A worker exports nothing. Its spans and timings go to its host, as its logs do."""

from __future__ import annotations

from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import Sampler

from exeunt.otel._export import as_data
from exeunt.otel._tracing import Tracing


class InWorker(Tracing, SpanProcessor):
    def __init__(self, sampler: Sampler | None) -> None:
        self._sampler = sampler
        provider = TracerProvider(sampler, shutdown_on_exit=False)
        provider.add_span_processor(self)
        self.tracer = provider.get_tracer("exeunt")
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):  # none is set
            trace.set_tracer_provider(provider)  # so that the actors' own spans go too

    def on_end(self, span: ReadableSpan) -> None:
        self.receive(("span", as_data(span)))

    def receive(self, report: tuple[Any, ...]) -> None:
        assert self.main_node.uplink is not None
        self.main_node.call(self.main_node.uplink.send, "telemetry", report)

    def __reduce__(self) -> tuple[Any, ...]:
        return InWorker, (self._sampler,)
