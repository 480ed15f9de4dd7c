"""Hands a span that a worker has finished to the host's provider, which may be a wrapper."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Event, ReadableSpan, Tracer, TracerProvider
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

_MOST_WRAPPERS = 8


def as_data(span: ReadableSpan) -> dict[str, Any]:
    """A finished span in a form that can be pickled, for `export` in the host."""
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


def export(data: dict[str, Any], tracer: trace.Tracer) -> None:
    """Record a worker's span. Only the SDK can keep its id; any other tracer gives it a new one."""
    links = [trace.Link(*link) for link in data["links"]]
    if (sdk := sdk_behind(tracer)) is not None:
        parts: dict[str, Any] = {
            "events": [Event(*event) for event in data["events"]],
            "links": links,
            "instrumentation_scope": InstrumentationScope(*data["instrumentation_scope"]),
        }
        sdk.span_processor.on_end(ReadableSpan(**(data | parts), resource=sdk.resource))
        return
    parent = trace.NonRecordingSpan(data["parent"] or trace.INVALID_SPAN_CONTEXT)
    context = trace.set_span_in_context(parent, Context())
    span = tracer.start_span(
        data["name"], context, data["kind"], data["attributes"], links, data["start_time"]
    )
    for event in data["events"]:
        span.add_event(*event)
    span.set_status(data["status"])
    span.end(data["end_time"])


def sdk_behind(tracer: Any) -> Tracer | None:
    """The SDK tracer that `tracer` is or wraps, if exactly one can be found.

    The API has no way to ask a wrapper what it wraps, so this looks through its attributes.
    """
    for _ in range(_MOST_WRAPPERS):
        if isinstance(tracer, Tracer):
            return tracer
        held = list(_attributes(tracer))
        tracers = [value for value in held if hasattr(type(value), "start_span")]
        providers = [value for value in held if isinstance(value, TracerProvider)]
        if len(tracers) == 1:
            [tracer] = tracers
        elif not tracers and len(providers) == 1:
            tracer = providers[0].get_tracer("exeunt")
        else:
            break
    return None


def _attributes(holder: object) -> Iterator[object]:
    state = object.__getstate__(holder)  # its `__dict__`, or that and its slots
    for table in state if isinstance(state, tuple) else (state,):
        yield from dict(table or {}).values()
