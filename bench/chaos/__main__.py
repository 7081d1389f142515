"""`python -m bench.chaos`: runs one chaos test and prints its counts."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from bench import cli
from bench.chaos import audit
from bench.chaos.client import ClaimClient
from bench.chaos.cluster import run_cluster
from bench.chaos.fault_injector import FaultInjector
from bench.database import StoreName, run_database
from bench.model import BenchmarkError
from bench.postgres import PostgresServer
from depute import Limits, Network
from depute.auth.data_directory import BROKER_NAME
from depute.auth.issuer import Issuer

app = typer.Typer(add_completion=False)


@app.command()
def main(
    store: Annotated[StoreName, typer.Option(help="`postgres` adds replicas and a database crash.")] = "sqlite",
    claim_count: Annotated[int, typer.Option("--claims", min=1, help="Number of claims to send.")] = 2000,
    kill_count: Annotated[int, typer.Option("--kills", min=0, help="Number of SIGKILLs to send.")] = 100,
    seed: Annotated[int, typer.Option(help="Seed of the kill schedule.")] = 1,
    dedup: Annotated[
        bool, typer.Option(help="With --no-dedup each retry has a new idempotency key, and the run should fail.")
    ] = True,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds to wait for open tasks to terminate.")] = 90,
    keep: Annotated[bool, typer.Option(help="Keep the server logs and the effect logs.")] = False,
    data_directory: cli.DataDirectoryOption = cli.DEFAULT_DATA_DIRECTORY,
    json_file: cli.JsonFileOption = None,
) -> None:
    """Send claims through three agents while killing processes at random.

    Exits with status 1 if a task was lost or left open, if a side effect, timer, signal or compensation is missing or
    duplicated, or if a timer fired early.
    """
    with (
        cli.exit_on_error(),
        cli.create_run_directory(data_directory, keep=keep) as directory,
        run_database(store) as database,
    ):
        injector = FaultInjector(claim_count, kill_count, seed, timeout)
        violations, statistics = asyncio.run(_run_chaos_test(injector, directory, database, dedup=dedup))
        for label, count in (violations | statistics).items():
            typer.echo(f"{count:>7,}  {label}")
        cli.write_json(json_file, violations | statistics)
        if any(violations.values()):
            raise typer.Exit(1)
        acknowledged_count, completed_count = statistics["claims acknowledged"], statistics["claims completed"]
        if acknowledged_count < claim_count or not completed_count:
            raise BenchmarkError(
                f"the run is inconclusive: of --claims={claim_count}, {acknowledged_count} were acknowledged "
                f"and {completed_count} completed"
            )


async def _run_chaos_test(
    injector: FaultInjector, directory: Path, database: PostgresServer | None, *, dedup: bool
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the invariant violations and the statistics."""
    async with run_cluster(directory, database.get_url() if database else None) as cluster:
        # A server's local token is looked up by the server's own URL, so it is not found through the load balancer.
        token = Issuer(directory / ".depute" / BROKER_NAME, create=False).issue_token("claimant", approver=True)
        # A retry timeout of 0 disables the retries of Network, so that ClaimClient performs all of them.
        async with Network(cluster.broker_url, token=token, limits=Limits(patience=0)) as network:
            client = ClaimClient(network, dedup=dedup)
            kills = await injector.run_workload(cluster, client.submit_claim, database.restart if database else None)
            await cluster.wait_until_ready()
            tasks = await audit.fetch_final_tasks(network, injector.timeout)
    history, effects = client.history, audit.EffectLog.from_directory(directory)
    return audit.count_violations(history, tasks, effects), audit.compute_statistics(history, tasks, effects, kills)


if __name__ == "__main__":
    app()
