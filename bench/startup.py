"""Workloads that measure whole processes, including interpreter startup and imports."""

import subprocess
import sys
import time
from collections.abc import Callable
from itertools import count

from bench.model import BenchmarkError, Endpoint, LoadProfile, Measurement
from bench.process import ServerProcess, build_environment
from bench.timing import summarize_latencies


def _measure_repeatedly(time_one_run: Callable[[], float], profile: LoadProfile) -> Measurement:
    time_one_run()  # not measured, because the first run compiles the bytecode
    latencies: list[float] = []
    while sum(latencies) < profile.duration_seconds:
        latencies.append(time_one_run())
    return summarize_latencies(latencies)


def measure_python_command(
    endpoint: Endpoint, profile: LoadProfile, *, arguments: list[str], expected_output: str
) -> Measurement:
    """Measure `python ARGUMENTS` until it exits. Raises BenchmarkError unless it prints `expected_output`."""

    def time_one_run() -> float:
        start_time = time.perf_counter()
        command, directory = [sys.executable, *arguments], endpoint.working_directory
        result = subprocess.run(command, cwd=directory, env=build_environment(), capture_output=True, text=True)
        if result.returncode or expected_output not in result.stdout:
            raise BenchmarkError(
                f"{' '.join(arguments)} exited with status {result.returncode}; expected status 0 and "
                f"{expected_output!r} in its output: {result.stdout}{result.stderr}"
            )
        return time.perf_counter() - start_time

    return _measure_repeatedly(time_one_run, profile)


def measure_demo_startup(endpoint: Endpoint, profile: LoadProfile) -> Measurement:
    """Measure `depute up --demo` until it reports readiness, with a new data directory for each run."""
    run_numbers = count()

    def time_one_run() -> float:
        name = f"up-{next(run_numbers)}"
        server = ServerProcess(name, ["depute_cli", "up", "--demo", "--data", name], endpoint.working_directory)
        start_time = time.perf_counter()
        with server:
            server.wait_for_output("Depute is ready")
            return time.perf_counter() - start_time

    return _measure_repeatedly(time_one_run, profile)
