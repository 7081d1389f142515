"""Aggregates the rounds into medians and ratios, and formats them as tables."""

from collections.abc import Iterator
from dataclasses import asdict, astuple
from statistics import median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from bench.model import Measurement
from bench.plan import Trial
from bench.targets import MAX_STALL_MS, Target


def summarize_rounds(rounds_by_trial: dict[Trial, list[Measurement]], targets: list[Target]) -> dict[str, Any]:
    """Return the medians of each trial as `results`, and the targets whose two trials both ran as `targets`."""
    medians = {
        trial: Measurement(*map(median, zip(*map(astuple, rounds), strict=True)))
        for trial, rounds in rounds_by_trial.items()
    }
    results = [
        {**trial._asdict(), **asdict(medians[trial]), "rounds": [asdict(measurement) for measurement in rounds]}
        for trial, rounds in rounds_by_trial.items()
    ]
    return {"results": results, "targets": list(_evaluate_targets(medians, targets))}


def _evaluate_targets(medians: dict[Trial, Measurement], targets: list[Target]) -> Iterator[dict[str, Any]]:
    for target in targets:
        baselines = [medians[trial] for trial in target.baselines if trial in medians]
        if (subject := medians.get(target.subject)) and baselines:
            baseline = max(baselines, key=lambda measurement: measurement.tasks_per_second)
            unit, depute, peer = {
                "throughput": ("tasks/s", subject.tasks_per_second, baseline.tasks_per_second),
                "median latency": ("ms", subject.median_ms, baseline.median_ms),
                "stall": ("ms", subject.stall_ms, MAX_STALL_MS),
            }[target.metric]
            ratio = target.size_factor * (depute / peer if target.metric == "throughput" else peer / depute)
            values = {"unit": unit, "depute": depute, "peer": peer, "ratio": ratio}
            yield {"label": target.label, "target": target.min_ratio, **values, "met": ratio >= target.min_ratio}


def render_markdown(targets: list[dict[str, Any]]) -> str:
    header = ["| Workload / peer | Target | Depute | Peer | Ratio | Outcome |", "|---|---:|---:|---:|---:|---|"]
    return "\n".join([*header, *(f"| {' | '.join(_format_cells(row))} |" for row in targets), ""])


def _format_cells(row: dict[str, Any]) -> list[str]:
    values = [f"{row[side]:,.{0 if row[side] >= 100 else 2}f} {row['unit']}" for side in ("depute", "peer")]
    return [row["label"], f"{row['target']:g}x", *values, f"{row['ratio']:,.2f}x", "met" if row["met"] else "missed"]


def print_report(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, width=140)
    results = _create_table(["Case", "Server"], ["Connections", "Tasks/s", "Range", "Median ms", "p99 ms", "Stall ms"])
    for row in report["results"]:
        rates = [measurement["tasks_per_second"] for measurement in row["rounds"]]
        results.add_row(
            *(row["case"], row["server"], str(row["connections"])),
            *(f"{row['tasks_per_second']:,.0f}", f"{min(rates):,.0f}-{max(rates):,.0f}"),
            *(f"{row['median_ms']:.2f}", f"{row['p99_ms']:.2f}", f"{row['stall_ms']:.0f}" if row["stall_ms"] else ""),
        )
    console.print(results)
    if report["targets"]:
        targets = _create_table(["Workload / peer"], ["Target", "Depute", "Peer", "Ratio", "Outcome"])
        for row in report["targets"]:
            targets.add_row(*_format_cells(row))
        console.print(targets)
    for section in ("method", "hardware", "versions"):
        console.print(f"{section.title()}:", "; ".join(f"{name} {value}" for name, value in report[section].items()))


def _create_table(text_columns: list[str], numeric_columns: list[str]) -> Table:
    return Table(*text_columns, *(Column(name, justify="right") for name in numeric_columns), box=box.MARKDOWN)
