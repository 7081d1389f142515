"""A closed-loop load generator for calls that are made from Python."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import Any

import uvloop

from bench.model import BenchmarkError, LoadProfile, Measurement


def make_synchronous[**P](workload: Callable[P, Coroutine[Any, Any, Measurement]]) -> Callable[P, Measurement]:
    """Decorate an async workload so that each call runs it on a new event loop."""

    @wraps(workload)
    def run_workload(*args: P.args, **kwargs: P.kwargs) -> Measurement:
        return uvloop.run(workload(*args, **kwargs))

    return run_workload


def check_equal(description: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise BenchmarkError(f"{description} is {actual!r:.300}, expected {expected!r:.300}")


def summarize_latencies(latencies: list[float], concurrency: int = 1) -> Measurement:
    """`latencies` are in seconds. The throughput is derived from their mean by Little's law."""
    p99 = sorted(latencies)[len(latencies) * 99 // 100]
    return Measurement(concurrency / statistics.fmean(latencies), statistics.median(latencies) * 1000, p99 * 1000)


async def measure_calls(call: Callable[[int], Awaitable[object]], profile: LoadProfile) -> Measurement:
    """Invoke `call` with increasing sequence numbers.

    Every call that ends after the warm-up is counted, so a call that outlasts the duration is measured once.
    """
    sequence_numbers, latencies = itertools.count(), []
    start_time = time.perf_counter() + profile.warmup_seconds

    async def run_worker() -> None:
        now = time.perf_counter()
        while now < start_time + profile.duration_seconds:
            await call(next(sequence_numbers))
            call_start_time, now = now, time.perf_counter()
            if now > start_time:
                latencies.append(now - call_start_time)

    await asyncio.gather(*(run_worker() for _ in range(profile.connections)))
    return summarize_latencies(latencies, profile.connections)


async def measure_additions(add: Callable[[int, int], Awaitable[object]], profile: LoadProfile) -> Measurement:
    """Invoke `add` with unique operands. Raises BenchmarkError on an incorrect sum."""

    async def call_and_check(number: int) -> None:
        check_equal("the sum", await add(number, 2 * number + 1000), 3 * number + 1000)

    return await measure_calls(call_and_check, profile)
