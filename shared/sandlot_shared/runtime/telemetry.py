"""Logs, traces and metrics. A trace crosses the store, the bus and the link as a `traceparent`."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import structlog
from opentelemetry import metrics, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sandlot_shared.runtime.redaction import redact_urls
from sandlot_shared.runtime.settings import ServiceSettings, SettingsError, split_address

_tracer = trace.get_tracer("sandlot")
_exports_spans = threading.Event()
_propagator = TraceContextTextMapPropagator()


def configure(service: str, settings: ServiceSettings) -> None:
    configure_logs(settings.log_level)
    if settings.otlp_endpoint:
        _export_spans(service, settings.otlp_endpoint)


def configure_logs(level: str) -> None:
    """Sends all logs, including those of libraries, to stderr as JSON lines."""
    common: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    as_json = structlog.processors.JSONRenderer()

    def renderer(logger: object, method: str, event: structlog.typing.EventDict) -> str:
        return redact_urls(str(as_json(logger, method, event)))

    structlog.configure(
        processors=[*common, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=common)
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)


def _export_spans(service: str, endpoint: str) -> None:
    # Imported here, because the exporter would slow the start of services that do not use it.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource.create({"service.name": f"sandlot-{service}"}))
    exporter = OTLPSpanExporter(endpoint=f"{endpoint.rstrip('/')}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    _exports_spans.set()


def export_metrics(service: str, endpoint: str | None, listen: str | None) -> None:
    """Pushes metrics to the OTLP `endpoint`, serves them for Prometheus on `listen`, or both."""
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import Resource

    readers: list[MetricReader] = []
    if endpoint:
        exporter = OTLPMetricExporter(endpoint=f"{endpoint.rstrip('/')}/v1/metrics")
        readers.append(PeriodicExportingMetricReader(exporter))
    if listen:
        readers.append(PrometheusMetricReader(scope_info_enabled=False))
        _serve_metrics(listen)
    resource = Resource.create({"service.name": f"sandlot-{service}"})
    metrics.set_meter_provider(MeterProvider(readers, resource))


def _serve_metrics(listen: str) -> None:
    from prometheus_client import MetricsHandler

    from sandlot_shared.runtime.http_server import BoundedHttpServer

    class Server(BoundedHttpServer):
        def handle_error(self, request: object, client_address: object) -> None:
            if not isinstance(error := sys.exception(), OSError):
                structlog.get_logger().error("could not serve the metrics", exc_info=error)

    try:
        server = Server(split_address(listen), MetricsHandler)
    except (OSError, OverflowError) as error:
        raise SettingsError(f"SANDLOT_METRICS_LISTEN: cannot listen on {listen}: {error}") from None
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()


@contextmanager
def span(name: str, parent: str | None = None, **fields: str | None) -> Iterator[None]:
    """Opens a span, under `parent` if that is given.

    Its fields are also added to every log line inside it.
    """
    known = {key: value for key, value in fields.items() if value is not None}
    traced: AbstractContextManager[object] = nullcontext()
    # Skip the span when tracing is off: even a no-op span takes time, and a create has many.
    if parent or _exports_spans.is_set():
        context = _propagator.extract({"traceparent": parent}) if parent else None
        traced = _tracer.start_as_current_span(name, context, attributes=known)
    tokens = structlog.contextvars.bind_contextvars(**known)
    try:
        with traced:
            yield
    finally:
        structlog.contextvars.reset_contextvars(**tokens)


def traceparent() -> str | None:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier.get("traceparent")
