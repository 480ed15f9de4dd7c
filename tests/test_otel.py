"""With the real SDK."""

import asyncio
import copy
import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, Sum
from opentelemetry.sdk.trace import SynchronousMultiSpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from exeunt import AskTimeout, OnProcess, OnThread, Supervisor, System
from exeunt.otel import instrument
from exeunt.testing import idle
from tests.probe import Probe, Source, block, forever, read_all, refuse, stopped


@pytest.fixture
def actor_loop_factory():
    return asyncio.new_event_loop


class Telemetry:
    def __init__(self, **options):
        self.spans, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.provider = TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.spans))
        meters = MeterProvider([self.reader])
        self.system = instrument(
            System(**options), tracer_provider=self.provider, meter_provider=meters
        )

    def points(self, name):
        [resource] = self.reader.get_metrics_data().resource_metrics
        [metric] = [m for m in resource.scope_metrics[0].metrics if m.name == name]
        return {tuple(point.attributes.values()): point for point in metric.data.data_points}


@pytest.fixture
def otel(actor_loop):
    return Telemetry()


async def test_one_trace_runs_through_threads_and_processes(otel):
    async def pass_on(self, refs):
        if refs:
            return await refs[0].ask(Probe.wait, lambda self: pass_on(self, refs[1:]))
        with trace.get_tracer("app").start_as_current_span("its own", attributes={"n": 1}):
            return "done"

    async with otel.system as system:
        placements = (None, OnProcess(), OnThread(), OnProcess())
        refs = [await system.spawn(Probe.spec().options(placement=p)) for p in placements]
        with otel.provider.get_tracer("app").start_as_current_span("root"):
            assert await pass_on(None, refs) == "done"
    spans = sorted(otel.spans.get_finished_spans(), key=lambda span: span.start_time)
    assert [span.name for span in spans] == ["root", *["Probe.wait"] * 4, "its own"]
    assert [span.parent.span_id for span in spans[1:]] == [s.context.span_id for s in spans[:-1]]
    assert [span.attributes["exeunt.actor"] for span in spans[1:5]] == list(map(str, refs))
    assert len({span.context.trace_id for span in spans}) == 1 and spans[-1].attributes == {"n": 1}
    assert otel.points("exeunt.turn.duration")["Probe", "wait"].count == 4


async def test_a_request_has_a_span_however_it_ends(otel):
    async with otel.system as system:
        ref = await system.spawn(Probe.spec(log := []))
        gate = await block(ref)
        with pytest.raises(AskTimeout):
            await ref.with_timeout(0.01).ask(Probe.note, "late")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ref.ask(Probe.note, "given up"), 0.01)
        gate.set()
        await stopped(ref.ask(Probe.crash))
    errors = [span.attributes["error.type"] for span in otel.spans.get_finished_spans()]
    assert errors == ["AskTimeout", "CancelledError", "ActorStopped"] and len(log) == 1


async def test_a_handler_can_mark_its_span_and_ticks_are_not_in_its_trace(otel):
    def begin(self):
        trace.get_current_span().set_attribute("mine", 1)
        self.ctx.tell_every(0.001, lambda: ticks.put_nowait(trace.get_current_span()))

    ticks = asyncio.Queue()
    async with otel.system as system:
        await (await system.spawn(Probe.spec())).ask(Probe.do, begin)
        assert await ticks.get() is trace.INVALID_SPAN
    assert otel.spans.get_finished_spans()[0].attributes["mine"] == 1


async def test_what_cannot_be_pickled_spoils_no_spawn_and_leaves_no_span_open(otel):
    otel.provider.sampler = copy.copy(otel.provider.sampler)
    otel.provider.sampler.lock = threading.Lock()
    system = instrument(System(), tracer_provider=otel.provider)
    async with system:
        ref = await system.spawn(Probe.spec().options(placement=OnProcess()))
        with pytest.raises(TypeError):
            ref.ask(Probe.note, threading.Lock())
    assert otel.spans.get_finished_spans()[0].attributes["error.type"] == "TypeError"


async def test_metrics_count_mailboxes_restarts_and_exits_by_reason(otel):
    async with otel.system as system:
        await system.spawn(Supervisor.spec(Probe.spec().options(name="it", shutdown_timeout=0)))
        address = system.address("it", Probe)
        await stopped(address.ask(Probe.crash))
        for _ in range(4):
            address.tell(Probe.wait, forever)
        await idle()
        assert otel.points("exeunt.mailbox.size")[("Probe",)].value == 3
    assert {key: point.value for key, point in otel.points("exeunt.exits").items()} == {
        ("Probe", "Panic"): 1,
        ("Probe", "Killed"): 1,
        ("Supervisor", "Shutdown"): 1,
    }
    assert otel.points("exeunt.restarts")["Probe", "Panic"].value == 1
    with pytest.raises(RuntimeError, match="running or instrumented"):
        instrument(system)


class Wrapper(trace.TracerProvider):
    """As Logfire's, neither it nor its tracers are the SDK's."""

    def __init__(self, provider, wrap):
        self.provider, self.wrap = provider, wrap

    def get_tracer(self, *arguments, **options):
        return self.wrap(self.provider.get_tracer(*arguments, **options))


class Holding(trace.NoOpTracer):
    def __init__(self, inner):
        self._inner = inner

    def start_span(self, *arguments, **options):
        return self._inner.start_span(*arguments, **options)


def opaque(inner):
    class Opaque(trace.NoOpTracer):
        start_span = staticmethod(inner.start_span)

    return Opaque()


async def spans_of_a_worker(otel, provider):
    def work(self):
        tracer = trace.get_tracer("app")
        with tracer.start_as_current_span("outer"), tracer.start_as_current_span("inner") as span:
            span.add_event("seen", {"n": 1})

    async with instrument(System(), tracer_provider=provider) as system:
        ref = await system.spawn(Probe.spec().options(placement=OnProcess()))
        await ref.ask(Probe.do, work)
        assert await ref.ask(Probe.note, 1) == 1
    return {span.name: span for span in otel.spans.get_finished_spans()}


@pytest.mark.parametrize("wrap", [Holding, lambda inner: Holding(Holding(inner)), opaque])
async def test_a_workers_spans_arrive_through_a_wrapped_provider(otel, wrap):
    spans = await spans_of_a_worker(otel, Wrapper(otel.provider, wrap))
    request, outer, inner = (spans[name] for name in ("Probe.do", "outer", "inner"))
    assert request.kind is trace.SpanKind.SERVER and outer.parent.span_id == request.context.span_id
    assert inner.context.trace_id == request.context.trace_id
    assert (inner.instrumentation_scope.name, inner.events[0].attributes) == ("app", {"n": 1})
    assert wrap is opaque or inner.parent.span_id == outer.context.span_id


async def test_a_worker_has_the_sampler_of_a_wrapped_provider(otel):
    def sampler(self):
        return trace.get_tracer_provider().sampler.get_description()

    provider = Wrapper(TracerProvider(ALWAYS_OFF), Holding)
    async with instrument(System(), tracer_provider=provider) as system:
        ref = await system.spawn(Probe.spec().options(placement=OnProcess()))
        assert await ref.ask(Probe.do, sampler) == ALWAYS_OFF.get_description()


async def test_a_span_processor_that_raises_ends_no_actor(otel, caplog):
    class Broken(SynchronousMultiSpanProcessor):
        """As in SDKs that pass on what a processor raises."""

        def on_end(self, span):
            otel.spans.export([span])
            raise OSError("no collector")

    assert "inner" in await spans_of_a_worker(otel, TracerProvider(active_span_processor=Broken()))
    assert "failed on a worker's span" in caplog.text and "on a request's span" in caplog.text


async def test_the_size_of_mailboxes_is_an_up_down_counter(otel):
    async with otel.system as system:
        await system.spawn(Probe.spec())
        [resource] = otel.reader.get_metrics_data().resource_metrics
    [size] = [m.data for m in resource.scope_metrics[0].metrics if m.name == "exeunt.mailbox.size"]
    assert isinstance(size, Sum) and not size.is_monotonic


@pytest.mark.parametrize("placement", [None, OnProcess()])
async def test_a_stream_or_a_call_is_one_span_in_which_its_handler_runs(otel, placement):
    def own_span(_):
        return trace.get_current_span().get_span_context().span_id

    async def after_an_await(self):
        await asyncio.sleep(0)
        return own_span(self)

    async with otel.system as system:
        ref = await system.spawn(Source.spec().options(placement=placement))
        items, _ = await read_all(ref.stream(Source.count, 200, refuse, own_span))
        async with ref.stream(Source.count_beside, None, None, own_span) as stream:
            seen = [*set(items), await anext(stream)]
        seen += await asyncio.gather(*(ref.ask(Source.in_pairs, after_an_await) for _ in "abc"))
    spans = {span.context.span_id: span for span in otel.spans.get_finished_spans()}
    assert len(spans) == len(seen) == 5
    assert [(spans[id].name, spans[id].attributes.get("error.type")) for id in seen] == [
        ("Source.count", "Declared"),
        ("Source.count_beside", None),
        *[("Source.in_pairs", None)] * 3,
    ]
