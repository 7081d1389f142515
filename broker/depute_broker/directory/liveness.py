"""Tracks which replicas of each agent are live.

An agent's heartbeat stays in the memory of the broker that receives it. Each broker stores a liveness report, which
changes only when a replica is added or removed, and its own heartbeat, which shows that the report is current.
Clocks of different hosts are never compared.
"""

import time
from typing import Annotated

from pydantic import Field

from depute.broker_api import Storage
from depute.protocol.base import Model
from depute.protocol.directory import HEARTBEAT_SECONDS
from depute.protocol.models import generate_id
from depute.protocol.replicas import ReplicaIdentity
from depute_broker.replicated_map import ReplicatedMap

_HEARTBEATS_NAMESPACE = "beats"
_HEARTBEAT_TIMEOUT_SECONDS = 3 * HEARTBEAT_SECONDS + 1
_DEREGISTRATION_TTL_SECONDS = 3 * _HEARTBEAT_TIMEOUT_SECONDS
"""It outlasts the report of a broker that missed the deregistration."""
_MAX_ELAPSED_SECONDS = 2.0


class LivenessReport(Model):
    """The replicas that one broker knows of, by agent name and replica id."""

    addresses: Annotated[dict[str, dict[str, str]], Field(alias="here")] = Field(default={})
    deregistered_at: Annotated[dict[str, dict[str, float]], Field(alias="left")] = Field(default={})
    """The times are from the reporting broker's monotonic clock."""


class LivenessTracker:
    """Merges this broker's liveness report with those that the other brokers keep in `storage`."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._broker_id = storage, generate_id()
        self._local_report = LivenessReport()
        self._reports = {self._broker_id: self._local_report}
        self._stored_reports = ReplicatedMap(storage, "reports", self._apply_report)
        self._last_heartbeat_at: dict[tuple[str, str], float] = {}
        self._next_heartbeat_at = self._synced_at = 0.0
        self._peer_heartbeats: dict[str, tuple[bytes | None, float]] = {}
        """The last heartbeat of each other broker, and for how many seconds it has been unchanged."""

    def list_live_addresses(self, name: str) -> list[str]:
        """Return the sorted addresses of the live replicas of agent `name`."""
        reports = self._reports.values()
        deregistered = {replica for report in reports for replica in report.deregistered_at.get(name, ())}
        replicas = (item for report in reports for item in report.addresses.get(name, {}).items())
        return sorted({address for replica, address in replicas if replica not in deregistered})

    def record_heartbeat(self, name: str, heartbeat: ReplicaIdentity) -> None:
        """Mark a replica of agent `name` as live."""
        self._last_heartbeat_at[name, heartbeat.replica] = time.monotonic()
        self._local_report.addresses.setdefault(name, {})[heartbeat.replica] = heartbeat.address

    def record_deregistration(self, name: str, heartbeat: ReplicaIdentity) -> None:
        """Mark a replica of agent `name` as stopped, even if another broker still reports it."""
        self._local_report.deregistered_at.setdefault(name, {})[heartbeat.replica] = time.monotonic()

    def remove_expired_replicas(self) -> None:
        """Remove the replicas whose heartbeat has timed out, and the expired deregistrations."""
        now, report = time.monotonic(), self._local_report
        for (name, replica), heartbeat_at in list(self._last_heartbeat_at.items()):
            if now - heartbeat_at > _HEARTBEAT_TIMEOUT_SECONDS:
                del self._last_heartbeat_at[name, replica], report.addresses[name][replica]
        report.deregistered_at = {
            name: recent
            for name, times in report.deregistered_at.items()
            if (recent := {replica: at for replica, at in times.items() if now - at < _DEREGISTRATION_TTL_SECONDS})
        }

    async def sync(self) -> None:
        """Store the local report, and load the others.

        A stopped broker's report stays valid until its heartbeat times out, which lets its agents fail over.
        """
        values = self._storage.values
        if time.monotonic() >= self._next_heartbeat_at:
            await values.put(_HEARTBEATS_NAMESPACE, self._broker_id, generate_id().encode())
            self._next_heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS
        if (report := self._local_report.to_json()) != self._stored_reports.entries.get(self._broker_id):
            await self._stored_reports.put(self._broker_id, report)
        await self._stored_reports.sync()
        heartbeats = await values.list_prefix(_HEARTBEATS_NAMESPACE)
        # The elapsed time is capped, because no broker can store a heartbeat during a database outage.
        elapsed, self._synced_at = min(time.monotonic() - self._synced_at, _MAX_ELAPSED_SECONDS), time.monotonic()
        previous_heartbeats, self._peer_heartbeats = self._peer_heartbeats, {}
        for broker_id in {*heartbeats, *self._reports} - {self._broker_id}:
            previous, age = previous_heartbeats.get(broker_id, (b"", 0.0))
            current = heartbeats.get(broker_id)
            self._peer_heartbeats[broker_id] = current, (age + elapsed if current == previous else 0.0)
        for broker_id, (_, age) in self._peer_heartbeats.items():
            if age > _HEARTBEAT_TIMEOUT_SECONDS:
                await self._stored_reports.put(broker_id, None)
                await values.delete(_HEARTBEATS_NAMESPACE, broker_id)

    def _apply_report(self, broker_id: str, report: bytes | None) -> None:
        if broker_id == self._broker_id:
            return
        if report is None:
            del self._reports[broker_id]
        else:
            self._reports[broker_id] = LivenessReport.model_validate_json(report)
