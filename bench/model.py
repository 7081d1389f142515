"""The types that launchers, workloads and reports exchange."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path


class BenchmarkError(Exception):
    """The run cannot produce a valid measurement."""


@dataclass(frozen=True)
class Endpoint:
    """The address and credentials of a running server."""

    url: str
    token: str | None = None
    working_directory: Path = Path()
    """The directory in which CLI commands find this server."""

    @property
    def headers(self) -> dict[str, str]:
        return {"a2a-version": "1.0"} | ({"authorization": f"Bearer {self.token}"} if self.token else {})


@dataclass(frozen=True)
class LoadProfile:
    """The concurrency and the duration of one measurement."""

    connections: int
    warmup_seconds: int
    duration_seconds: int


@dataclass(frozen=True)
class Measurement:
    """The throughput and latency of one workload on one server."""

    tasks_per_second: float
    median_ms: float
    p99_ms: float
    stall_ms: float = 0
    """The maximum latency of the concurrent probe tasks, or 0 if the workload sends none."""


Launcher = Callable[[Path], AbstractContextManager[Endpoint]]
"""Starts a server with its data in the given empty directory, and stops it on exit."""

Workload = Callable[[Endpoint, LoadProfile], Measurement]
"""Sends requests to an endpoint and measures them. Raises BenchmarkError on any invalid response."""
