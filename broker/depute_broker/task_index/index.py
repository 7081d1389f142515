"""`TaskIndex`: searches the index, and asks the agents for what the index cannot hold."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from depute.broker_api import (
    BROKER_NAME,
    AgentClient,
    Caller,
    Clause,
    Storage,
    build_criteria,
    build_visibility_clauses,
    find_held_scopes,
    merge_pages,
    scan_task_list,
    search_agent,
)
from depute.protocol.task_search import Gap, TaskPage, TaskSearchRequest
from depute.settings import Settings
from depute_broker.task_index.activity import ActivityTracker
from depute_broker.task_index.caller_directory import CallerDirectory
from depute_broker.task_index.feeds import AgentFeeds
from depute_broker.task_index.indexer import Indexer, IndexStatus
from depute_broker.task_index.postgres import PostgresIndexStore
from depute_broker.task_index.sqlite import FILE_NAME, SqliteIndexStore
from depute_broker.task_index.store import IndexStore

_CALL_GRAPH_SAMPLE_SIZE = 100
"""How many of the newest tasks of an agent without a change feed the call graph counts."""


def open_index_store(settings: Settings) -> IndexStore:
    """Return the index in `settings.database`, or else in the broker's directory under `settings.data`."""
    if settings.database:
        return PostgresIndexStore(settings.database)
    return SqliteIndexStore(settings.data / BROKER_NAME / FILE_NAME)


@asynccontextmanager
async def open_indexer(
    settings: Settings, storage: Storage, feeds: AgentFeeds
) -> AsyncIterator[tuple[Indexer, ActivityTracker]]:
    """Provide the indexer of a broker with `storage`, and the tracker that its gateway and heartbeats report to."""
    async with AsyncExitStack() as stack:
        stack.push_async_callback((store := open_index_store(settings)).close)
        stack.push_async_callback((activity := ActivityTracker(storage if settings.database else None)).close)
        indexer = Indexer(store, feeds, activity, is_shared=bool(settings.database))
        stack.push_async_callback(indexer.close)
        yield indexer, activity


class TaskIndex:
    """The index as `caller` sees it during one request. Its methods raise `Unavailable` if its database fails.

    Args:
        directory: Reaches the agents with the caller's own token.
    """

    def __init__(self, indexer: Indexer, caller: Caller, directory: CallerDirectory) -> None:
        self.directory = directory
        self._indexer, self._store, self.caller = indexer, indexer.store, caller
        self._status: IndexStatus | None = None
        self._held_scopes: list[str] | None = None

    @property
    def gaps(self) -> dict[str, Gap]:
        """The agents whose tasks may have been missing or out of date in the results so far."""
        failures = {name: Gap(kind="down", message=text) for name, text in self.directory.errors_by_agent.items()}
        return failures | (self._status.gaps if self._status else {})

    async def search_tasks(self, request: TaskSearchRequest) -> TaskPage:
        """Return one page of the matching tasks. The first read of a request decides which agents are refreshed."""
        status = await self._refresh_agents(build_criteria(request, []).get_required_value("agent"))
        criteria = build_criteria(request, await self._build_visibility_clauses())
        criteria.excluded += (("agent", name) for name in status.obsolete_names)
        sensitive_names = await self._store.list_sensitive_agents(criteria) if criteria.terms else []
        down_names = [name for name, gap in status.gaps.items() if gap.kind == "down"]

        async def search_sensitive_tasks(client: AgentClient) -> TaskPage:
            return await search_agent(client, request, sensitive_only=True, is_redacted=True)

        sensitive_pages, unindexed_pages = await asyncio.gather(
            self.directory.query_agents(
                {*sensitive_names} - {*down_names, *status.obsolete_names}, search_sensitive_tasks
            ),
            self.directory.query_agents(status.unindexed_names, lambda client: scan_task_list(client, request)),
        )
        # If its agent has not answered, a sensitive task is still found here by its id, skill and key.
        criteria.excluded += (("sensitive_at", name) for name in sensitive_pages)
        indexed_page = await self._store.search(criteria, request)
        page = merge_pages(request, [indexed_page, *sensitive_pages.values(), *unindexed_pages.values()])
        status.gaps |= page.gaps
        page.gaps = self.gaps
        return page

    async def count_calls(self) -> Counter[tuple[str, str]]:
        """Count the stored tasks that the caller may read, by their caller and agent."""
        status = await self._refresh_agents(None)
        rows = await self._store.count_calls(await self._build_visibility_clauses(includes_descendants=True))
        calls = Counter({(owner, agent): count for owner, agent, count in rows if agent not in status.obsolete_names})
        request = TaskSearchRequest(page_size=_CALL_GRAPH_SAMPLE_SIZE)
        pages = await self.directory.query_agents(status.unindexed_names, lambda agent: scan_task_list(agent, request))
        calls.update((summary.info.caller or "", name) for name, page in pages.items() for summary in page.tasks)
        return calls

    async def count_waits(self) -> int:
        """Count the indexed approvals and questions that are open in the caller's task trees."""
        await self._refresh_agents(None)
        return await self._store.count_waits(await self._build_visibility_clauses(includes_descendants=True))

    async def _build_visibility_clauses(self, *, includes_descendants: bool = False) -> list[Clause]:
        """Call it after the refresh, which may index the first task with a scope."""
        if self._held_scopes is None:
            self._held_scopes = await find_held_scopes(self.caller, self._store.list_approver_scopes)
        return build_visibility_clauses(self.caller, self._held_scopes, includes_descendants=includes_descendants)

    async def _refresh_agents(self, agent: str | None) -> IndexStatus:
        self._status = self._status or await self._indexer.refresh_agents(self.caller.id, agent)
        return self._status
