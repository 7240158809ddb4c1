"""OpenTelemetry spans. Without OTEL_EXPORTER_OTLP_ENDPOINT they cost nothing and go nowhere."""

import logging
import os
import time
from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from voxmesh.core.extras import install_hint
from voxmesh.core.metrics import REQUESTS
from voxmesh.errors import MeshError

log = logging.getLogger("voxmesh.requests")
W3C = TraceContextTextMapPropagator()


def export_spans(service: str) -> Callable[[], object]:
    """Start the exporter, if one is configured. Returns a function that flushes and stops it."""
    if not (os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return lambda: None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ModuleNotFoundError:
        log.warning("no traces are sent, since the OTLP exporter is not installed; %s", install_hint("otlp"))
        return lambda: None
    provider = TracerProvider(resource=Resource.create({"service.name": f"voxmesh-{service}"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(timeout=2)))
    trace.set_tracer_provider(provider)
    return provider.shutdown


class RequestTrace:
    """One request in one process, as a span, a metric and a log line. None of them holds what a user sent."""

    _tracer = trace.get_tracer("voxmesh")

    def __init__(self, stage: str, request_id: str, traceparent: str) -> None:
        self._stage = stage
        self._request_id = request_id
        self._started_at = time.monotonic()
        self.span: trace.Span = trace.INVALID_SPAN
        # Without an exporter, the span is still needed to pass a caller's trace on to the stages.
        if traceparent or not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            self.span = self._tracer.start_span(stage, W3C.extract({"traceparent": traceparent}))

    @property
    def traceparent(self) -> str:
        if self.span is trace.INVALID_SPAN:
            return ""
        carrier: dict[str, str] = {}
        W3C.inject(carrier, trace.set_span_in_context(self.span))
        return carrier.get("traceparent", "")

    def end_span(self, error: MeshError | None, **attributes: float) -> dict[str, str | float]:
        seconds = round(time.monotonic() - self._started_at, 3)
        fields = {"request_id": self._request_id, "code": error.code if error else "OK", "seconds": seconds}
        fields |= attributes
        if self.span.is_recording():
            self.span.set_attributes({f"voxmesh.{name}": value for name, value in fields.items()})  # type: ignore[misc]
            if error and error.http_status >= 500:
                self.span.set_status(trace.StatusCode.ERROR)
            self.span.end()
        return fields  # type: ignore[return-value]

    def close(self, error: MeshError | None, **attributes: float) -> None:
        fields = self.end_span(error, **attributes)
        code = fields["code"]
        REQUESTS.labels(self._stage, code).inc()
        log.info("request %.160r ended with %s after %.3f s", self._request_id, code, fields["seconds"], extra=fields)
