"""Sends an app's spans to a collector. A thread sends them from a bounded queue, so no request waits for it."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from fastapi import FastAPI
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from starlette.middleware import Middleware

from asyncllm.config.trace_settings import HTTP_PATH, TraceSettings
from asyncllm.server.otel.spans import RequestSpans

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 2


@contextmanager
def export_traces(app: FastAPI, model: str, settings: TraceSettings) -> Iterator[None]:
    """Enter it before the app's first request. Leaving sends the last spans, if the collector answers in time."""
    # The exporter would warn at each retry. Its error for each batch that it gives up on is enough.
    logging.getLogger("opentelemetry.exporter").setLevel(max(logging.ERROR, logging.root.level))
    ours = Resource.create({"service.name": "asyncllm", "service.version": app.version})
    resource = ours.merge(OTELResourceDetector().detect())  # OpenTelemetry's variables win
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(settings)))
    # The last middleware runs after the key is checked, so a stranger makes no spans.
    app.user_middleware.append(Middleware(RequestSpans, tracer=provider.get_tracer("asyncllm"), model=model))
    logger.info("Traces go to %s, over %s", settings.otlp_traces_endpoint, settings.protocol)
    try:
        yield
    finally:
        # The SDK would wait half a minute for a dead collector.
        flush = threading.Thread(target=provider.shutdown, name="asyncllm-traces", daemon=True)
        flush.start()
        flush.join(FLUSH_SECONDS)
        if flush.is_alive():
            logger.warning("The last traces are lost, as the collector did not take them in %d s", FLUSH_SECONDS)


def _exporter(settings: TraceSettings) -> SpanExporter:
    endpoint = settings.otlp_traces_endpoint or ""
    if settings.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        # As in vLLM, an endpoint has no TLS unless its scheme or OpenTelemetry's variables ask for it.
        said = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_INSECURE") or os.environ.get("OTEL_EXPORTER_OTLP_INSECURE")
        has_tls = endpoint.lower().startswith(("https://", "grpcs://")) or (said or "").lower() == "false"
        return grpc.OTLPSpanExporter(endpoint, insecure=not has_tls)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(endpoint if urlsplit(endpoint).path.strip("/") else endpoint.rstrip("/") + HTTP_PATH)
