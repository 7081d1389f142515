"""Serves Prometheus metrics: at /metrics to authorized callers, and on --metrics-port without authentication."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fastapi import Request, Response

from depute.errors import SetupError
from depute.protocol.errors import Forbidden, UnsupportedOperation
from depute.server.service import Service

if TYPE_CHECKING:
    from prometheus_client.registry import CollectorRegistry

_MISSING_EXTRA_MESSAGE = "Metrics require the `metrics` extra: pip install 'depute[metrics]'"
_COLLECT_TIMEOUT_SECONDS = 10.0


async def build_metrics_response(service: Service, request: Request) -> Response:
    """Handle /metrics. Raises `Forbidden` unless the caller is an approver or has the `metrics` scope."""
    caller = service.authenticate(request.headers)
    if not (caller.approver or "metrics" in caller.scopes):  # metrics cover every caller's tasks
        raise Forbidden("Metrics require the `metrics` scope: `depute token prometheus --scope metrics`.")
    if not find_spec("prometheus_client"):
        raise UnsupportedOperation(_MISSING_EXTRA_MESSAGE)
    from prometheus_client.exposition import choose_encoder

    registry = await _collect_metrics(service)
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(await asyncio.to_thread(encode, registry), headers={"content-type": content_type})


def serve_worker_metrics(service: Service) -> AbstractAsyncContextManager[None]:
    """Under `--workers`, let the other workers read this one's metrics for the duration of the block."""
    if not (service.worker and find_spec("prometheus_client")):
        return nullcontext()
    from depute.server.worker_metrics import serve_own_metrics

    return serve_own_metrics(service.worker, partial(_collect_own_metrics, service))


@asynccontextmanager
async def serve_metrics_port(service: Service) -> AsyncIterator[None]:
    """Serve `settings.metrics_port`, if it is set, for the duration of the block. Raises `SetupError` if it cannot."""
    host, port, loop = service.settings.host, service.settings.metrics_port, asyncio.get_running_loop()
    if port is None or (service.worker and service.worker.index):
        yield
        return
    if not find_spec("prometheus_client"):
        raise SetupError(_MISSING_EXTRA_MESSAGE)
    from prometheus_client import start_http_server

    from depute.telemetry.prometheus import FamilyRegistry

    def wait_for_registry() -> CollectorRegistry:
        return asyncio.run_coroutine_threadsafe(_collect_metrics(service), loop).result(_COLLECT_TIMEOUT_SECONDS)

    try:
        server, _ = start_http_server(port, host, FamilyRegistry(lambda: wait_for_registry().collect()))
    except OSError as error:
        raise SetupError(f"Cannot listen on {host}:{port} ({error.strerror}). Change --metrics-port.") from None
    with server:
        try:
            yield
        finally:
            await asyncio.to_thread(server.shutdown)


async def _collect_metrics(service: Service) -> CollectorRegistry:
    from depute.server.worker_metrics import collect_all_workers

    return await (collect_all_workers(service.worker) if service.worker else _collect_own_metrics(service))


async def _collect_own_metrics(service: Service) -> CollectorRegistry:
    from depute.telemetry.prometheus import FamilyRegistry, iter_metric_families

    return FamilyRegistry(partial(iter_metric_families, await service.collect_metrics()))
