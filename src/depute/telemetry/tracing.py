"""Creates spans, and propagates trace context between processes. Requires only the OpenTelemetry API."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from depute.errors import SetupError
from depute.telemetry.environment import get_otel_variable

logger = logging.getLogger("depute.telemetry")

Attributes = Mapping[str, str | int | bool]
SpanScope = AbstractContextManager[Span]

is_enabled = False
"""Checking this flag is the only cost per task while tracing is disabled."""

tracer = trace.get_tracer("depute")
# The global propagator includes baggage, which callers control and which would be stored and sent to external agents.
_PROPAGATOR = TraceContextTextMapPropagator()
_DISABLED_SPAN = nullcontext(trace.INVALID_SPAN)


def configure_tracing(service: str) -> None:
    """Use the application's tracer provider, or else create one for `service` if OTEL_* variables configure one.

    Raises SetupError if such a variable is invalid.
    """
    global is_enabled
    if not _has_provider() and (exporters := _get_configured_exporters()):
        try:
            from depute.telemetry.export import create_tracer_provider

            trace.set_tracer_provider(create_tracer_provider(service, exporters))
        except ImportError:  # not fatal, since a platform may set the variables for every process
            logger.warning("OTEL_* enables tracing, which requires an extra: pip install 'depute[otel]'")
        except ValueError as error:
            raise SetupError(f"Bad OTEL_* variable. {error}") from None
    is_enabled = _has_provider()


def _has_provider() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def _get_configured_exporters() -> list[str]:
    if get_otel_variable("SDK_DISABLED") == "true":
        return []
    has_endpoint = get_otel_variable("EXPORTER_OTLP_TRACES_ENDPOINT") or get_otel_variable("EXPORTER_OTLP_ENDPOINT")
    names = get_otel_variable("TRACES_EXPORTER") or ("otlp" if has_endpoint else "")
    return [name for name in names.replace(",", " ").split() if name != "none"]


def get_trace_headers() -> dict[str, str]:
    """Return the current span's context as W3C Trace Context headers, to send or to store."""
    headers: dict[str, str] = {}
    if is_enabled:
        _PROPAGATOR.inject(headers)
    return headers


def extract_context(headers: Mapping[str, str]) -> Context:
    """Parse the W3C Trace Context in `headers`."""
    return _PROPAGATOR.extract(headers)


def get_parent_context(headers: Mapping[str, str]) -> Context | None:
    """Return the parent context for a request's span, or None to use the current span.

    The current span is that of a gateway in this process, or of an application that mounts the agent.
    """
    current_span, remote_context = trace.get_current_span(), extract_context(headers)
    remote_span = trace.get_current_span(remote_context).get_span_context()
    is_same_trace = current_span.is_recording() and (
        not remote_span.is_valid or remote_span.trace_id == current_span.get_span_context().trace_id
    )
    return None if is_same_trace else remote_context


def open_span(
    name: str, attributes: Attributes | None = None, kind: SpanKind = SpanKind.INTERNAL, parent: Context | None = None
) -> SpanScope:
    """Return a context manager that makes a new span current. It does nothing while tracing is disabled."""
    return _open_recording_span(name, attributes, kind, parent) if is_enabled else _DISABLED_SPAN


@contextmanager
def _open_recording_span(
    name: str, attributes: Attributes | None, kind: SpanKind, parent: Context | None
) -> Iterator[Span]:
    # An error's message may quote arguments, so only its class is kept.
    with tracer.start_as_current_span(
        name, parent, kind, attributes, record_exception=False, set_status_on_exception=False
    ) as span:
        try:
            yield span
        except Exception as error:
            record_failure(span, type(error).__name__)
            raise


def record_failure(span: Span, error_type: str) -> None:
    """Set the status of `span` to error, with `error_type` as its only detail."""
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)
