"""`python -m bench.scale`: prints each measurement with its target."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from bench import cli
from bench.database import StoreName
from bench.scale import latency, memory, timers

_SMALL_STORE_SIZE = 1000

app = typer.Typer(add_completion=False)


class Result(NamedTuple):
    """One line of the report. The target is met if `value` is at most `max_value`."""

    label: str
    summary: str
    value: float
    max_value: float
    kilobytes_per_task: float | None = None


@app.command()
def main(
    store: Annotated[StoreName, typer.Option(help="The agent's storage backend.")] = "sqlite",
    finished: Annotated[int, typer.Option(min=0, help="Number of finished tasks. 0 skips this part.")] = 500_000,
    waiting: Annotated[int, typer.Option(min=0, help="Number of waiting tasks. 0 skips this part.")] = 10_000,
    stored: Annotated[int, typer.Option(min=0, help="Task count of the large store. 0 skips this part.")] = 1_000_000,
    sleeping: Annotated[int, typer.Option(min=0, help="Number of sleeping tasks. 0 skips this part.")] = 1_000_000,
    due: Annotated[int, typer.Option(min=1, help="Number of timers that become due together beside them.")] = 10_000,
    kinds: Annotated[
        list[memory.WaitKind] | None,
        typer.Option("--kind", help="Measure only the memory of this kind of waiting task. Repeatable."),
    ] = None,
    data_directory: cli.DataDirectoryOption = cli.DEFAULT_DATA_DIRECTORY,
    json_file: cli.JsonFileOption = None,
) -> None:
    """Measure memory and read latency at large task counts. An invalid response fails the run."""
    if 0 < stored < _SMALL_STORE_SIZE:
        message = f"{stored} is less than the size of the small store: pass 0 or at least {_SMALL_STORE_SIZE}"
        raise typer.BadParameter(message, param_hint="--stored")
    if kinds and not waiting:
        raise typer.BadParameter("0 leaves nothing for --kind to measure: pass at least 1", param_hint="--waiting")
    parts = [(partial(_measure_waiting, kind), waiting) for kind in kinds or memory.WaitKind]
    if not kinds:
        parts = [(partial(_measure_finished), finished), *parts, (partial(_measure_latency), stored)]
        parts.append((partial(_measure_timers, due), sleeping))
    results = []
    with cli.exit_on_error():
        for measure, task_count in parts:
            with cli.create_run_directory(data_directory) as directory:
                for result in measure(task_count, store, directory) if task_count else ():
                    results.append(result._asdict())
                    outcome = "met" if result.value <= result.max_value else "MISSED"
                    typer.echo(f"{result.label}: {result.summary} (target at most {result.max_value:g}: {outcome})")
        cli.write_json(json_file, results)


def _measure_finished(task_count: int, store: StoreName, directory: Path) -> Iterator[Result]:
    samples = memory.measure_finished_tasks([task_count // 10, task_count], store, directory)
    (small_count, small_mb), (large_count, large_mb) = samples
    ratio = large_mb / small_mb
    summary = f"{small_mb:.0f} MB at {small_count:,}, {large_mb:.0f} MB at {large_count:,}, ratio {ratio:.2f}"
    yield Result("Memory with finished tasks", summary, ratio, 1.1)


def _measure_waiting(kind: memory.WaitKind, task_count: int, store: StoreName, directory: Path) -> Iterator[Result]:
    usage = memory.measure_waiting_tasks(kind, task_count, store, directory)
    kilobytes_per_task = (usage.waiting_mb - usage.baseline_mb) * 1000 / task_count
    summary = f"{kilobytes_per_task:.1f} KB per task, from {usage.baseline_mb:.0f} MB to {usage.waiting_mb:.0f} MB"
    if usage.restarted_mb is not None:
        summary += f", {usage.restarted_mb:.0f} MB after a restart"
    peak_mb = max(usage.waiting_mb, usage.restarted_mb or 0)
    yield Result(f"Memory with {task_count:,} waiting tasks, {kind}", summary, peak_mb, 200, kilobytes_per_task)


def _measure_timers(due_count: int, task_count: int, store: StoreName, directory: Path) -> Iterator[Result]:
    result, subject = timers.measure_timers(task_count, due_count, store, directory), f"{task_count:,} sleeping tasks"
    summary = f"{result.idle_mb:.0f} MB, and {result.fired_mb:.0f} MB after the burst"
    yield Result(f"Memory with {subject}", summary, max(result.idle_mb, result.fired_mb), 300)
    summary = f"{result.idle_cpu_percent:.1f}% of a core, after {result.background_seconds} s of background work"
    yield Result(f"Idle CPU with {subject}", summary, result.idle_cpu_percent, 2)
    ratio = result.startup_seconds / result.empty_startup_seconds
    summary = f"{result.startup_seconds:.1f} s, {result.empty_startup_seconds:.1f} s when empty, ratio {ratio:.2f}"
    yield Result(f"Startup with {subject}", summary, ratio, 2)
    summary = f"all tasks completed after {result.firing_seconds:.1f} s"
    yield Result(f"{due_count:,} timers due at once", summary, result.firing_seconds, 10)


def _measure_latency(task_count: int, store: StoreName, directory: Path) -> Iterator[Result]:
    latencies = latency.measure_latencies([_SMALL_STORE_SIZE, task_count], store, directory)
    for operation, (small_ms, large_ms) in latencies.items():
        ratio = large_ms / small_ms
        summary = f"{small_ms:.2f} ms at {_SMALL_STORE_SIZE:,}, {large_ms:.2f} ms at {task_count:,}, ratio {ratio:.2f}"
        yield Result(operation, summary, ratio, 2)


if __name__ == "__main__":
    app()
