"""`AuditLog`: chains the entries that task saves have stored, applies the retention, and serves the records."""

import secrets
from datetime import UTC, datetime

from pydantic import TypeAdapter

from depute.auth.caller import Caller
from depute.clock import to_microseconds
from depute.engine.log.audit_entries import AuditEntry
from depute.engine.resources import AgentResources
from depute.protocol.audit import INITIAL_HASH, MAX_SEQUENCE, AuditContent, AuditPage, AuditQuery, AuditRecord
from depute.protocol.errors import Forbidden
from depute.storage.interfaces import AuditRow

_ENTRY = TypeAdapter(AuditEntry)
_BATCH_SIZE = 200
_MAX_RETENTION_SECONDS = 10**11
_SENSITIVE_DETAILS = ("question", "value", "edits")
_WITHHELD = {"withheld": "sensitive"}


class AuditLog:
    """The audit log of one agent."""

    def __init__(self, resources: AgentResources) -> None:
        self._resources, self._store = resources, resources.storage.audit

    async def chain_pending_entries(self) -> None:
        """Move the entries that were committed before this call into the chain. Any replica may do so at any time."""
        last_batch_id = await self._store.get_last_batch_id()
        while last_batch_id:
            # In this order, so that the rows are rejected if another replica has chained the batches meanwhile.
            last_row, batches = await self._store.get_last_row(), await self._store.list_pending(last_batch_id)
            if not batches:
                return
            previous = AuditRecord.model_validate_json(last_row.record) if last_row else None
            rows, sort_time = [], last_row.sort_time if last_row else 0
            for entry in (_ENTRY.validate_json(line) for batch in batches for line in batch.entries):
                content = self._build_content(entry)
                previous = record = self._build_record(entry, content, previous)
                sort_time = max(sort_time, to_microseconds(entry.time))
                content_time = to_microseconds(entry.content_time or entry.time)
                rows.append(AuditRow(record.sequence, sort_time, content_time, record.to_json(), content.to_json()))
            await self._store.append_rows(rows, [batch.id for batch in batches])

    async def apply_retention(self, now: int) -> None:
        """Delete the records and erase the content that have expired at `now`, in microseconds."""
        rows_before, content_before = (
            now - int(min(seconds, _MAX_RETENTION_SECONDS) * 1e6)
            for seconds in self._resources.settings.resolve_audit_retention()
        )
        while await self._store.delete_expired(rows_before, content_before, _BATCH_SIZE):
            pass

    async def list_records(self, caller: Caller, query: AuditQuery) -> AuditPage:
        """Return the first page of the records that `query` selects. Raises Forbidden unless `caller` may approve."""
        if not caller.approver:
            raise Forbidden("Only an approver may read the audit log: `depute token NAME --approver`.")
        if query.last:
            sequences = range(query.first, query.last + 1)
        else:
            await self.chain_pending_entries()
            since = to_microseconds(query.since) if query.since else -MAX_SEQUENCE
            sequences = await self._store.find_range(
                since, to_microseconds(query.until) if query.until else MAX_SEQUENCE
            )
            sequences = range(max(sequences.start, query.first), sequences.stop)
        rows = await self._store.list_rows(sequences)
        return AuditPage(records=[_join_row(row) for row in rows], last=max(sequences.stop - 1, 0))

    def _build_content(self, entry: AuditEntry) -> AuditContent:
        """A skill that no longer exists may have been sensitive. So may the one that a text request will resolve to."""
        resources, arguments, details = self._resources, entry.arguments, entry.details
        candidates = [resources.get_skill(entry.skill)] if entry.skill else resources.skills.values()
        is_sensitive = any(skill is None or "sensitive" in skill.taint_labels for skill in candidates)
        if is_sensitive and arguments is not None:
            arguments = _WITHHELD
        if is_sensitive or entry.is_tainted:
            details = details | {name: _WITHHELD for name in _SENSITIVE_DETAILS if name in details}
        if not isinstance(arguments, dict | None):
            arguments = {"value": arguments}  # in CSV, a bare number or string could be reinterpreted
        return AuditContent(salt=f"salt:{secrets.token_hex(16)}", arguments=arguments, details=details or None)

    def _build_record(self, entry: AuditEntry, content: AuditContent, previous: AuditRecord | None) -> AuditRecord:
        record = AuditRecord(
            agent=self._resources.name,
            sequence=previous.sequence + 1 if previous else 1,
            time=_format_time(entry.time),
            action=entry.action,
            actor=entry.actor,
            task_id=entry.task_id,
            skill=entry.skill,
            requester=entry.requester,
            outcome=entry.outcome,
            content_hash=content.compute_hash(),
            previous_hash=previous.hash if previous else INITIAL_HASH,
        )
        record.hash = record.compute_hash()
        return record


def _format_time(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _join_row(row: AuditRow) -> str:
    """Insert the stored content into the stored record, without parsing either."""
    return (b'%s,"content":%s}' % (row.record[:-1], row.content) if row.content else row.record).decode()
