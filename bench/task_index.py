"""`python -m bench.task_index`: the latency of pages, filters and searches in a large task index.

The summaries are generated in worker processes, and stored through the index's own write path, in larger batches than
a change feed's. A measurement covers the page, its total and the console's JSON, but not HTTP or the check for new
changes.
"""

import asyncio
import gc
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import batched
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from pydantic_core import to_json

from bench import cli
from bench.database import StoreName, run_database
from bench.model import BenchmarkError
from depute.auth.caller import Caller
from depute.protocol.base import Json
from depute.protocol.delegation import DELEGATION_URI, derive_task_id
from depute.protocol.models import Message, Part, Role, Task, TaskState, TaskStatus
from depute.protocol.task_search import TaskSearchRequest, TaskSummary
from depute.search.criteria import build_criteria, build_visibility_clauses
from depute.search.summaries import redact_summary, summarize_task
from depute.settings import load_settings
from depute_broker.console.rows import describe_page
from depute_broker.task_index.index import open_index_store
from depute_broker.task_index.store import MAX_COUNTED_ROWS, IndexStore, Row, encode_row

TARGET_MILLISECONDS = 100
_BATCH_SIZE = 2500
_MAX_BUFFERED_BATCHES = 8
_FEED_NAME = "benchmark"
_PAGE_SIZE = 25
_PERSON_COUNT = 50
_START_TIME = datetime(2026, 1, 1, tzinfo=UTC)
_PERIOD = timedelta(days=30)
_CITIES = ("Zürich", "東京", "Lagos", "Lima", "Oslo", "Pune", "Perth", "Quito", "Seoul", "Tunis")
_STATES = [TaskState.COMPLETED] * 970 + [TaskState.FAILED] * 29 + [TaskState.AUTH_REQUIRED]
_APPROVER = Caller("person", "auditor", approver=True)

app = typer.Typer(add_completion=False)


class Spec(NamedTuple):
    """The attributes of one generated task."""

    number: int
    agent: str
    skill: str
    person: str
    state: TaskState
    city: str
    is_root: bool
    updated: datetime

    @property
    def owner(self) -> str:
        return f"person:{self.person}" if self.is_root else "agent:agent0"

    @property
    def task_id(self) -> str:
        return derive_task_id(self.agent, self.owner, f"claim-{self.number}")


class Case(NamedTuple):
    """A search, and the predicate from which its expected total is computed."""

    label: str
    filters: Json
    matches: Callable[[Spec], bool]
    caller: Caller = _APPROVER

    @property
    def has_stored_count(self) -> bool:
        """Whether the total must be exact at any size."""
        return self.filters.keys().isdisjoint({"search", "since", "until", "key", "caller"})


def generate_specs(task_count: int, agent_count: int) -> list[Spec]:
    """Return the tasks, oldest first."""
    generator = random.Random(0)
    agents, people = [f"agent{n}" for n in range(agent_count)], [f"user{n}" for n in range(_PERSON_COUNT)]
    skills = [f"skill{n}" for n in range(5)]
    return [
        Spec(
            number,
            agent=generator.choice(agents),
            skill=generator.choice(skills),
            person=generator.choice(people),
            state=generator.choice(_STATES),
            city=generator.choice(_CITIES),
            is_root=generator.random() < 0.4,
            updated=_START_TIME + _PERIOD * (number / task_count),
        )
        for number in range(task_count)
    ]


def build_summary(spec: Spec) -> TaskSummary:
    """Return the summary that the task's agent would publish."""
    info = {"skill": f"{spec.agent}.{spec.skill}", "effect": "pure", "caller": spec.owner, "person": spec.person}
    info |= {"created": spec.updated.isoformat()} | ({} if spec.is_root else {"parent": f"agent0.{spec.number:032x}"})
    status = TaskStatus(state=spec.state, timestamp=spec.updated)
    task = Task(id=spec.task_id, context_id=f"{spec.number:032x}", status=status, metadata={DELEGATION_URI: info})
    arguments = {
        "invoice": f"INV{spec.number:07}",
        "note": f"Expense in {spec.city}",
        "amount": spec.number % 977 + 0.5,
    }
    metadata = {DELEGATION_URI: {"key": f"claim-{spec.number}"}}
    request = Message(message_id="m", role=Role.USER, parts=[Part(data=arguments)], metadata=metadata)
    summary = redact_summary(summarize_task(task, request))
    summary.stored_state = spec.state.value
    return summary


def iter_cases(specs: list[Spec]) -> Iterator[Case]:
    """Yield the searches to measure."""
    target, user = specs[len(specs) // 3], Caller("person", "user7")
    day_start, day_end = target.updated, target.updated + timedelta(days=1)
    page_token = "{}~{}".format(*build_summary(target).position)
    yield Case("first page", {}, lambda _: True)
    yield Case("deep page, older", {"page_token": page_token}, lambda _: True)
    yield Case("deep page, newer", {"page_token": f"newer~{page_token}"}, lambda _: True)
    yield Case("root tasks", {"roots_only": True}, lambda spec: spec.is_root)
    yield Case("one user's own tasks", {}, lambda spec: spec.owner == user.id, user)
    yield Case("agent", {"agent": target.agent}, lambda spec: spec.agent == target.agent)
    yield Case("waiting", {"states": [TaskState.AUTH_REQUIRED]}, lambda spec: spec.state is TaskState.AUTH_REQUIRED)
    yield Case(
        "skill, caller and state",
        {"skill": "skill1", "caller": "user7", "states": [TaskState.FAILED]},
        lambda spec: (spec.skill, spec.state, spec.owner) == ("skill1", TaskState.FAILED, user.id),
    )
    yield Case("one day", {"since": day_start, "until": day_end}, lambda spec: day_start <= spec.updated < day_end)
    yield Case("the last 20 days", {"since": day_start}, lambda spec: day_start <= spec.updated)
    yield Case("key", {"key": f"claim-{target.number}"}, lambda spec: spec is target)
    yield Case("search: task id", {"search": target.task_id}, lambda spec: spec is target)
    yield Case("search: invoice number", {"search": f"INV{target.number:07}"}, lambda spec: spec is target)
    yield Case("search: amount", {"search": "120.50"}, lambda spec: spec.number % 977 == 120)
    yield Case("search: word in 10%", {"search": "zurich"}, lambda spec: spec.city == "Zürich")
    yield Case("search: Japanese word in 10%", {"search": "東京"}, lambda spec: spec.city == "東京")
    yield Case("search: word in every task", {"search": "expense"}, lambda _: True)
    yield Case("search: the same, one user", {"search": "expense"}, lambda spec: spec.owner == user.id, user)


def build_rows(specs: tuple[Spec, ...]) -> list[Row]:
    """Return the index rows of `specs`."""
    return [encode_row(build_summary(spec)) for spec in specs]


async def load_summaries(store: IndexStore, specs: list[Spec]) -> None:
    """Store the tasks of all agents, oldest first."""
    batches, cursor = batched(specs, _BATCH_SIZE, strict=False), ""
    with ProcessPoolExecutor(initializer=gc.disable) as executor:
        for rows in executor.map(build_rows, batches, buffersize=_MAX_BUFFERED_BATCHES):
            old_cursor, cursor = cursor, rows[-1][0]
            if not await store.save_rows(_FEED_NAME, old_cursor, cursor, rows):
                raise BenchmarkError(f"The index rejected the batch after the cursor {old_cursor!r}.")


async def measure_case(store: IndexStore, case: Case, specs: list[Spec], repeat_count: int) -> Json:
    """Return the case's total and latencies. Raises BenchmarkError if a response is wrong."""
    request = TaskSearchRequest(page_size=_PAGE_SIZE, needs_total=True, **case.filters)
    expected_total, durations = sum(map(case.matches, specs)), []
    for _ in range(repeat_count):
        started_at = time.perf_counter()
        page = await store.search(build_criteria(request, build_visibility_clauses(case.caller)), request)
        to_json(describe_page(page))
        durations.append((time.perf_counter() - started_at) * 1000)
        exceeds_total = not case.has_stored_count and expected_total > MAX_COUNTED_ROWS
        expected = min(expected_total, _PAGE_SIZE), MAX_COUNTED_ROWS if exceeds_total else expected_total, exceeds_total
        if (actual := (len(page.tasks), page.total, page.exceeds_total)) != expected:
            raise BenchmarkError(f"{case.label}: (rows, total, exceeds_total) is {actual}, expected {expected}.")
    return {"case": case.label, "total": expected_total, "median": statistics.median(durations), "max": max(durations)}


async def run_benchmark(store_name: StoreName, directory: Path, specs: list[Spec], repeat_count: int) -> list[Json]:
    """Load `specs` into a new index, and print and return the measurements."""
    gc.freeze()  # a collection that visits every spec would be measured as latency
    with run_database(store_name) as server:
        if server:
            await _execute_sql(server.get_url(), "CREATE SCHEMA depute_broker")
        store = open_index_store(load_settings(data=directory, database=server.get_url() if server else None))
        try:
            started_at = time.perf_counter()
            await load_summaries(store, specs)
            typer.echo(f"Loaded {len(specs):,} summaries at {len(specs) / (time.perf_counter() - started_at):,.0f}/s")
            if server:  # autovacuum does this within a minute
                await _execute_sql(server.get_url(), "VACUUM ANALYZE")
            typer.echo(f"{'Case':<32}{'Matches':>10}{'Median ms':>11}{'Max ms':>9}  Under {TARGET_MILLISECONDS} ms")
            results = []
            for case in iter_cases(specs):
                results.append(result := await measure_case(store, case, specs, repeat_count))
                outcome = "yes" if result["median"] < TARGET_MILLISECONDS else "NO"
                typer.echo("{case:<32}{total:>10,}{median:>11.1f}{max:>9.1f}  ".format(**result) + outcome)
            return results
        finally:
            await store.close()


async def _execute_sql(url: str, sql: str) -> None:
    import asyncpg

    connection = await asyncpg.connect(url)
    try:
        await connection.execute(sql)
    finally:
        await connection.close()


@app.command()
def main(
    store: Annotated[StoreName, typer.Option(help="The broker's storage backend.")] = "sqlite",
    tasks: Annotated[int, typer.Option(min=1000, help="Number of task summaries.")] = 1_000_000,
    agents: Annotated[int, typer.Option(min=1, help="Number of agents.")] = 200,
    repeats: Annotated[int, typer.Option(min=1, help="Measurements of each case.")] = 9,
    data_directory: cli.DataDirectoryOption = cli.DEFAULT_DATA_DIRECTORY,
    json_file: cli.JsonFileOption = None,
) -> None:
    """Measure the task index. A wrong page size or total fails the run."""
    with cli.exit_on_error(), cli.create_run_directory(data_directory) as directory:
        cli.write_json(json_file, asyncio.run(run_benchmark(store, directory, generate_specs(tasks, agents), repeats)))


if __name__ == "__main__":
    app()
