"""Reads the audit logs of agents page by page."""

from collections.abc import AsyncIterator

from pydantic import ValidationError

from depute.errors import DeputeError
from depute.protocol.audit import AuditQuery, AuditRecord
from depute.protocol.errors import InvalidAgentResponse
from depute.remote.agent_client import AgentClient
from depute.remote.directory import AgentDirectory
from depute.retry import call_with_retry
from depute.transport.http import NotFound

_RETRY_TIMEOUT = 5.0


async def list_audited_agents(directory: AgentDirectory, names: list[str]) -> list[AgentClient]:
    """Return the agents with `names`, or all that may have a log. Raises UnknownSkill for an unknown name."""
    if names:
        return [await directory.find_agent(name) for name in dict.fromkeys(names)]
    await directory.refresh()
    return [client for _, client in sorted(directory.clients.items()) if not client.endpoint.listing.never_called]


async def iter_audit_records(client: AgentClient, query: AuditQuery) -> AsyncIterator[AuditRecord]:
    """Yield the records that `query` selects when the first page is read. Raises DeputeError if a request fails."""
    query = query.model_copy()
    while True:
        try:
            page = await call_with_retry(lambda: client.list_audit_records(query), _RETRY_TIMEOUT)
            records = list(map(AuditRecord.model_validate_json, page.records))
        except NotFound:
            raise DeputeError(f"{client.name} has no audit log. Upgrade it to this release of Depute.") from None
        except ValidationError as error:
            raise InvalidAgentResponse(f"{client.name} sent an invalid record: {error.errors()[0]['msg']}") from None
        for record in records:
            yield record
        if not records or records[-1].sequence >= page.last:
            return
        query.first, query.last = max(records[-1].sequence, query.first) + 1, page.last
