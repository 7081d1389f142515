"""Collects the metrics of all workers, so that a scrape of any one covers them all. Requires the extra `metrics`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import CollectorRegistry

from depute.server.worker import Worker
from depute.telemetry.prometheus import FamilyRegistry

_WORKER_TIMEOUT_SECONDS = 4.0


@asynccontextmanager
async def serve_own_metrics(
    worker: Worker, collect_own: Callable[[], Awaitable[CollectorRegistry]]
) -> AsyncIterator[None]:
    """Send this worker's metrics, in the text format, to each connection from another worker."""

    async def send_metrics(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            writer.write(await asyncio.to_thread(generate_latest, await collect_own()))

    path, server = worker.get_metrics_path(worker.index), None
    with suppress(FileNotFoundError):  # the supervisor is stopping, and the directory has been removed
        path.unlink(missing_ok=True)
        server = await asyncio.start_unix_server(send_metrics, path)
    try:
        yield
    finally:
        if server:
            server.close()


async def collect_all_workers(worker: Worker) -> CollectorRegistry:
    """Return every worker's series with the label `worker`. A sum would hide the reset of one's counters."""
    texts = await asyncio.gather(*(_fetch_metrics(worker, index) for index in range(worker.count)))
    return FamilyRegistry(lambda: _merge_families(texts))


async def _fetch_metrics(worker: Worker, index: int) -> str:
    try:
        async with asyncio.timeout(_WORKER_TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_unix_connection(worker.get_metrics_path(index))
            with closing(writer):
                return (await reader.read()).decode()
    except OSError:  # including a timeout
        return ""


def _merge_families(texts: list[str]) -> list[Metric]:
    up = GaugeMetricFamily("depute_worker_up", "Whether the worker process reported its metrics.", labels=["worker"])
    families: dict[str, Metric] = {}
    for index, text in enumerate(texts):
        up.add_metric([str(index)], bool(text))
        for family in text_string_to_metric_families(text):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [item._replace(labels=item.labels | {"worker": str(index)}) for item in family.samples]
    return [*families.values(), up]
