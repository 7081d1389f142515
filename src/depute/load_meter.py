"""Measures how busy this process is, so that background work can use only the CPU time that is left."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MIN_SAMPLE_SECONDS = 0.02
_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


def _read_cpu_demand() -> float:
    """Return the process's CPU time plus, on Linux, the seconds for which this thread has waited for a core.

    Without the second, processes that saturate a machine together would each appear to have time to spare.
    """
    try:
        return time.process_time() + int(_SCHEDULER_STATISTICS.read_bytes().split()[1]) / 1e9
    except OSError:
        return time.process_time()


class LoadMeter:
    """Samples the process's CPU utilization outside the blocks of `exclude`."""

    def __init__(self) -> None:
        self.load = 0.0
        """The utilization in the last sample, where 1 is one core."""
        self._wall_seconds = self._cpu_seconds = 0.0
        self._resumed_at = time.monotonic(), _read_cpu_demand()

    @contextmanager
    def exclude(self) -> Iterator[None]:
        """Update `load`, and do not measure the work in the block."""
        self._wall_seconds += time.monotonic() - self._resumed_at[0]
        self._cpu_seconds += _read_cpu_demand() - self._resumed_at[1]
        if self._wall_seconds >= _MIN_SAMPLE_SECONDS:
            self.load = self._cpu_seconds / self._wall_seconds
            self._wall_seconds = self._cpu_seconds = 0.0
        try:
            yield
        finally:
            self._resumed_at = time.monotonic(), _read_cpu_demand()
