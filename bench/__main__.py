"""`python -m bench`: runs the selected trials in interleaved rounds, and prints a report."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from bench import chart, cli, peers, report, system_info
from bench.model import LoadProfile, Measurement
from bench.plan import CASES, RESTATE_SERVERS, REUSED_SERVERS, SERVERS, Trial
from bench.postgres import find_binary_directory
from bench.targets import SUITES

app = typer.Typer(add_completion=False)


@app.command()
def main(
    duration: Annotated[int, typer.Option(min=1, help="Duration of each measurement, in seconds.")] = 2,
    warmup: Annotated[int, typer.Option(min=0, help="Warm-up before each measurement, in seconds.")] = 1,
    rounds: Annotated[int, typer.Option(min=1, help="Measurements per trial. The median is reported.")] = 3,
    suites: Annotated[list[str], typer.Option("--suite", help="A table of targets. Repeatable.")] = [*SUITES],  # noqa: B006
    cases: Annotated[list[str], typer.Option("--case", help="A case to run. Repeatable.")] = [*CASES],  # noqa: B006
    servers: Annotated[list[str], typer.Option("--server", help="A server to measure. Repeatable.")] = [*SERVERS],  # noqa: B006
    connections: Annotated[list[int], typer.Option(min=1, help="Overrides each case's concurrency. Repeatable.")] = [],  # noqa: B006
    data_directory: cli.DataDirectoryOption = cli.DEFAULT_DATA_DIRECTORY,
    json_file: cli.JsonFileOption = None,
    markdown: Annotated[Path | None, typer.Option(dir_okay=False, help="Output file for the table of targets.")] = None,
    chart_file: Annotated[
        Path | None, typer.Option("--chart", dir_okay=False, help="Output file for an SVG chart of the targets.")
    ] = None,
) -> None:
    """Benchmark Depute and its peers. An invalid response fails the run; a missed target is only reported."""
    _validate_names("--suite", suites, SUITES)
    _validate_names("--case", cases, CASES)
    _validate_names("--server", servers, SERVERS)
    targets = [target for suite in suites for target in SUITES[suite]]
    trials = list(dict.fromkeys(trial for target in targets for trial in (target.subject, *target.baselines)))
    trials = [trial for trial in trials if trial.case in cases and trial.server in servers]
    if any("postgres" in trial.server for trial in trials) and not find_binary_directory():
        typer.echo("PostgreSQL is not installed, so its trials are skipped: run `apt install postgresql`", err=True)
        trials = [trial for trial in trials if "postgres" not in trial.server]
    trials = [trial._replace(connections=count) for trial in trials for count in connections or [trial.connections]]
    if not trials:
        raise typer.BadParameter(f"no target in {suites} has a --case in {cases} on a --server in {servers}")
    with cli.exit_on_error():
        if any(trial.server in ("a2a-js", *RESTATE_SERVERS) for trial in trials):
            peers.install_peers()
        if any(trial.server in RESTATE_SERVERS for trial in trials):
            peers.isolate_network()
        metadata = {
            "method": {"rounds": rounds, "warm-up seconds": warmup, "measured seconds": duration},
            "versions": system_info.get_versions(),
            "hardware": system_info.describe_hardware(data_directory),
        }
        measurements: dict[Trial, list[Measurement]] = {trial: [] for trial in trials}
        # Rounds are the outer loop, so that a temporary slowdown of the machine affects every server.
        for round_number in range(1, rounds + 1):
            for trial, measurement in _run_round(trials, warmup, duration, data_directory):
                measurements[trial].append(measurement)
                label = f"{round_number}/{rounds} {trial.case} on {trial.server} x{trial.connections}"
                progress = f"{measurement.tasks_per_second:,.1f} tasks/s, median {measurement.median_ms:,.2f} ms"
                typer.echo(f"{label}: {progress}", err=True)
        summary: dict[str, Any] = metadata | report.summarize_rounds(measurements, targets)
        report.print_report(summary)
        cli.write_json(json_file, summary)
        for path, render in ((markdown, report.render_markdown), (chart_file, chart.render_svg)):
            if path:
                path.write_text(render(summary["targets"]))


def _validate_names(option: str, names: list[str], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(valid_names)}", param_hint=option)


def _run_round(
    trials: list[Trial], warmup: int, duration: int, data_directory: Path
) -> Iterator[tuple[Trial, Measurement]]:
    trials_by_launch: dict[str | Trial, list[Trial]] = {}
    for trial in trials:
        trials_by_launch.setdefault(trial.server if trial.server in REUSED_SERVERS else trial, []).append(trial)
    for group in trials_by_launch.values():
        with cli.create_run_directory(data_directory) as directory, SERVERS[group[0].server](directory) as endpoint:
            for trial in group:
                yield trial, CASES[trial.case][trial.server](endpoint, LoadProfile(trial.connections, warmup, duration))


if __name__ == "__main__":
    app()
