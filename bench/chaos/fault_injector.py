"""Drives the claims workload, and kills processes on a seeded schedule."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from bench.chaos.cluster import Cluster
from bench.model import BenchmarkError

_DATABASE_TARGET = "database"
_CONCURRENCY = 32


@dataclass(frozen=True)
class KillEvent:
    target: str
    """The name of an agent, of the broker, or "database"."""
    timestamp: datetime


@dataclass(frozen=True)
class FaultInjector:
    """Interleaves `kill_count` kills with `claim_count` claims."""

    claim_count: int
    kill_count: int
    seed: int
    timeout: float
    """The workload stops if no claim terminates for this many seconds."""

    async def run_workload(
        self,
        cluster: Cluster,
        submit_claim: Callable[[int], Awaitable[None]],
        restart_database: Callable[[], None] | None,
    ) -> list[KillEvent]:
        """Call `submit_claim` for each claim id, and return the kills. A killed process is restarted immediately."""
        rng = random.Random(self.seed)
        schedule = self._build_schedule(rng, [*cluster.replicas], include_database=restart_database is not None)
        kills: list[KillEvent] = []
        pending: set[asyncio.Future[None]] = set()

        async def wait_for_claims(max_pending: int) -> None:
            while len(pending) > max_pending:
                async with asyncio.timeout(self.timeout):
                    done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                pending.difference_update(done)
                await asyncio.gather(*done)

        try:
            with suppress(TimeoutError):  # the audit counts the tasks that remain open
                for claim_id in range(self.claim_count):
                    await wait_for_claims(max_pending=_CONCURRENCY - 1)
                    pending.add(asyncio.ensure_future(submit_claim(claim_id)))
                    for target in schedule[claim_id]:
                        if target in cluster.replicas:
                            process = rng.choice(cluster.replicas[target])
                            await asyncio.to_thread(process.wait_until_ready)  # a kill during imports tests nothing
                            await asyncio.sleep(rng.uniform(0, 0.2))
                            kills.append(KillEvent(target, datetime.now(UTC)))
                            process.restart()
                        elif restart_database:
                            kills.append(KillEvent(target, datetime.now(UTC)))
                            await asyncio.to_thread(restart_database)
                await wait_for_claims(max_pending=0)
        finally:
            for future in pending:
                future.cancel()
        return kills

    def _build_schedule(
        self, rng: random.Random, service_names: list[str], *, include_database: bool
    ) -> dict[int, list[str]]:
        """Map each claim id to the targets to kill after its send. Round-robin lets a short run cover every service."""
        if self.claim_count <= _CONCURRENCY:
            raise BenchmarkError(
                f"--claims={self.claim_count} is too small: kills start once {_CONCURRENCY} claims are in flight, "
                f"so pass at least {_CONCURRENCY + 1}"
            )
        schedule: dict[int, list[str]] = defaultdict(list)
        for index in range(self.kill_count):
            schedule[rng.randrange(_CONCURRENCY, self.claim_count)].append(service_names[index % len(service_names)])
        if include_database:
            schedule[(_CONCURRENCY + self.claim_count) // 2].append(_DATABASE_TARGET)
        return schedule
