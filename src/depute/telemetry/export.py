"""Configures the OpenTelemetry SDK from the standard environment variables. Requires the extra `otel`."""

from importlib.metadata import entry_points

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from depute.telemetry.environment import get_otel_variable

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def create_tracer_provider(service: str, exporters: list[str]) -> TracerProvider:
    """Create a provider for the named `exporters`. The SDK reads the other variables, and flushes at exit.

    Raises ValueError for an unknown exporter or protocol, and ImportError if the OTLP exporter is not installed.
    """
    resource = Resource.create({SERVICE_NAME: service, **OTELResourceDetector().detect().attributes})
    provider = TracerProvider(resource=resource)
    for exporter in [_load_exporter(name) for name in exporters]:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _load_exporter(name: str) -> SpanExporter:
    installed = entry_points(group="opentelemetry_traces_exporter")
    if name == "otlp":
        protocol = (
            get_otel_variable("EXPORTER_OTLP_TRACES_PROTOCOL")
            or get_otel_variable("EXPORTER_OTLP_PROTOCOL")
            or "http/protobuf"
        )
        if protocol not in _OTLP_EXPORTERS:
            raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(_OTLP_EXPORTERS)}, not {protocol!r}.")
        if (name := _OTLP_EXPORTERS[protocol]) not in installed.names:
            raise ImportError(name)
    if name not in installed.names:
        raise ValueError(f"OTEL_TRACES_EXPORTER={name!r} is unknown. Use one of: {', '.join(sorted(installed.names))}.")
    exporter: SpanExporter = installed[name].load()()
    return exporter
