"""Measures the chooser's ranking, selection, learning and latency on the public routing data in ../shared."""

import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from bench import cli
from bench.routing.datasets import Dataset, create_agent_name, load_dataset, sample_networks
from bench.routing.encoder import memoize_encoder
from bench.routing.metrics import (
    RequestResult,
    compute_ranking_metrics,
    compute_selection,
    evaluate_requests,
    measure_learning,
)
from depute import Chooser
from depute.ranking import learning

ROUTING_DIRECTORY = cli.REPOSITORY_ROOT.parent / "shared" / "data" / "routing"

# Label, dataset, metric, the baselines (BM25, MiniLM, their fusion), target.
RANKING_ROWS = [
    ("toole nDCG@5", "toole", "ndcg", 0.415, 0.610, 0.639, 0.70),
    ("toole nDCG@5, with examples", "toole+examples", "ndcg", 0.623, 0.743, 0.750, 0.78),
    ("bfcl top-1", "bfcl", "top", 0.666, 0.666, 0.728, 0.78),
    ("toole AUROC", "toole", "auroc", 0.585, 0.774, 0.768, 0.83),
    ("bfcl AUROC", "bfcl", "auroc", 0.779, 0.842, 0.849, 0.88),
    ("bfcl_shortlist AUROC", "bfcl_shortlist", "auroc", 0.853, 0.861, 0.870, 0.90),
]
MIN_PRECISION, MIN_COVERAGE_BY_SIZE = 0.9, {20: 0.5, 200: 0.0}
REQUESTS_PER_ROW, MIN_PICK_COUNT = 2000, 30
MIN_LEARNING_GAIN, MAX_LEARNING_LOSS = 0.07, 0.02
PLAIN_CENTROID = {"_CENTROID_WEIGHT": 2.0, "_CENTROID_OFFSET": 0.0, "_OVERLAP_WEIGHT": 0.0, "_MAX_LOSS": 1.0}
"""The baseline for learning: a skill's vector moves to the mean of its n needs with weight 2n / (n + 2)."""

app = typer.Typer(add_completion=False)


def format_outcome(*, is_met: bool) -> str:
    return "met" if is_met else "missed"


def build_ranking_table(datasets: dict[str, Dataset]) -> Table:
    headers = ["BM25", "MiniLM", "Fusion", "Depute, lexical only", "Depute, all", "Depute, held out", "Target"]
    table, metrics_by_name = Table("Measure", *headers, box=box.MARKDOWN), {}
    for name, dataset in datasets.items():
        results = evaluate_requests(dataset)
        subsets = evaluate_requests(dataset, "off"), results, results[len(results) // 2 :]
        metrics_by_name[name] = [compute_ranking_metrics(subset) for subset in subsets]
    for label, name, metric, *baselines, target in RANKING_ROWS:
        values = [metrics[metric] for metrics in metrics_by_name[name]]
        outcome = f"{target:.2f}, {format_outcome(is_met=values[-1] >= target)}"
        table.add_row(label, *(f"{value:.3f}" for value in (*baselines, *values)), outcome)
    return table


def build_selection_table(datasets: dict[str, Dataset]) -> Table:
    headers = ["No threshold", "Depute, lexical only", "Depute", "Picks", "Target"]
    table = Table("Precision / coverage", *headers, box=box.MARKDOWN)

    def add_row(label: str, size: int, lexical: list[RequestResult], hybrid: list[RequestResult]) -> None:
        selection, min_coverage = compute_selection(hybrid), MIN_COVERAGE_BY_SIZE[size]
        columns = compute_selection(hybrid, has_threshold=False), compute_selection(lexical), selection
        target = f"{MIN_PRECISION:.0%}{f' / {min_coverage:.0%}' if min_coverage else ''}"
        outcome = format_outcome(is_met=selection.precision >= MIN_PRECISION and selection.coverage >= min_coverage)
        if selection.pick_count < MIN_PICK_COUNT:
            outcome = "too few picks"
        cells = (f"{cell.precision:.1%} / {cell.coverage:.0%}" if cell.pick_count else "no picks" for cell in columns)
        table.add_row(label, *cells, str(selection.pick_count), f"{target}, {outcome}")

    for size in MIN_COVERAGE_BY_SIZE:
        pooled_lexical, pooled_hybrid = [], []
        for name, dataset in datasets.items():
            # A catalog that is smaller than `size` gives only one network.
            networks = list(sample_networks(dataset, size, REQUESTS_PER_ROW if size < len(dataset.tools) else 1))
            lexical = [result for network in networks for result in evaluate_requests(network, "off")]
            hybrid = [result for network in networks for result in evaluate_requests(network)]
            add_row(f"{name}, {len(networks[0].tools)} skills", size, lexical, hybrid)
            pooled_lexical += lexical
            pooled_hybrid += hybrid
        if all(size < len(dataset.tools) for dataset in datasets.values()):
            add_row(f"both, {size} skills", size, pooled_lexical, pooled_hybrid)
    return table


def build_learning_table(dataset: Dataset) -> Table:
    table = Table("Needs per skill", "Plain centroid", "Depute", "Target", box=box.MARKDOWN)
    for need_count in 1, 3, 5:
        with patch.multiple(learning, create=False, **PLAIN_CENTROID):  # type: ignore[call-overload]
            baseline = measure_learning(dataset, need_count)
        gain, other_gain = measure_learning(dataset, need_count)
        outcome = format_outcome(is_met=gain >= MIN_LEARNING_GAIN and other_gain >= -MAX_LEARNING_LOSS)
        target = f"+{MIN_LEARNING_GAIN} / -{MAX_LEARNING_LOSS}, {outcome}" if need_count == 3 else ""
        table.add_row(
            str(need_count), "{:+.3f} / {:+.3f}".format(*baseline), f"{gain:+.3f} / {other_gain:+.3f}", target
        )
    return table


def measure_latency(dataset: Dataset, size: int) -> list[float]:
    """Return the p95 wall time and CPU time of a ranking in ms, with the tools repeated to fill an index of `size`."""
    repeated = enumerate(islice(cycle(dataset.tools.values()), size))
    chooser = Chooser(replace(tool, agent=create_agent_name(number)) for number, tool in repeated)
    chooser.prepare_index()
    durations = []
    for request in dataset.requests:
        wall_time, cpu_time = time.perf_counter(), time.thread_time()
        chooser.rank(request.text, limit=5)
        durations.append((time.perf_counter() - wall_time, time.thread_time() - cpu_time))
    return list(1000 * np.percentile(durations, 95, axis=0))


@app.command()
def main(routing: Annotated[Path, typer.Option(help="The directory of the routing data.")] = ROUTING_DIRECTORY) -> None:
    """Benchmark the chooser. A missed target does not change the exit status."""
    if not routing.is_dir():
        return typer.echo(f"The chooser is not measured: there is no routing data at {routing}.", err=True)
    console = Console(markup=False, highlight=False, width=150)
    datasets = {name: load_dataset(routing / name) for name in ("toole", "bfcl", "bfcl_shortlist")}
    held_out = {name: datasets[name].select_half(is_held_out=True) for name in ("toole", "bfcl")}
    toole = datasets["toole"]
    tools = {key: replace(tool, examples=tuple(toole.examples[key])) for key, tool in toole.tools.items()}
    with cli.exit_on_error(), memoize_encoder():
        console.print(build_ranking_table(datasets | {"toole+examples": replace(toole, tools=tools)}))
        console.print("Selection on the held-out halves, with half of the requests unanswerable:")
        console.print(build_selection_table(held_out))
        console.print("Change in nDCG@5 on the held-out half of toole, for skills with a history / without one:")
        console.print(build_learning_table(held_out["toole"]))
    for size in 1_000, 10_000:
        wall_time, cpu_time = measure_latency(held_out["bfcl"], size)
        console.print(f"p95 with {size:,} skills: {wall_time:.1f} ms, and {cpu_time:.1f} ms of CPU time.")
    return None


if __name__ == "__main__":
    app()
