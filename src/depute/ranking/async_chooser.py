"""Runs a `Chooser` in a worker thread, over a set of agents that changes."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

from depute.protocol.directory import Match, RankingRequest
from depute.protocol.tools import Tool
from depute.ranking.chooser import Chooser
from depute.ranking.history import ChoiceHistory

_TIME_SLICE_SECONDS = 0.05
"""How long background embedding holds the lock before a waiting request can acquire it."""
_REQUEST_EMBEDDING_SECONDS = 0.5
"""How long a request embeds new skills before it falls back to lexical ranking."""
_POLL_INTERVAL_SECONDS = 1.0


class AsyncChooser:
    """Ranks skills without blocking the event loop.

    Args:
        get_tools: Returns the current tools of the named agent, or no tools if the agent was removed.
        embeddings: The source of the embedding model, as for `Chooser`.
    """

    def __init__(self, get_tools: Callable[[str], Iterable[Tool]], embeddings: str | None = None) -> None:
        self._get_tools = get_tools
        self._chooser = Chooser((), embeddings=embeddings, wait=False)
        self._stale_agents: set[str] = set()
        self._changed = asyncio.Event()
        self._lock = asyncio.Lock()

    def invalidate_agent(self, agent: str) -> None:
        """Schedule `agent` for reindexing, after it was added, changed or removed."""
        self._stale_agents.add(agent)
        self._changed.set()

    async def rank(
        self, need: RankingRequest, is_accessible: Callable[[Tool], bool], history: ChoiceHistory
    ) -> list[Match]:
        """Rank the skills that pass the filters of `need` and `is_accessible`, which runs in a worker thread."""

        def is_eligible(tool: Tool) -> bool:
            return tool.name not in (need.without or ()) and is_accessible(tool)

        def prepare_and_rank() -> list[Match]:
            self._chooser.prepare_index(_REQUEST_EMBEDDING_SECONDS)
            return self._chooser.rank(
                need.text,
                arguments=need.arguments,
                limit=need.limit,
                where=is_eligible,
                only_pure=need.only_pure,
                min_confidence=need.min_confidence,
                history=history,
            )

        if len(history.vector_by_need) < len(history.choices):
            await asyncio.to_thread(self._chooser.prepare_history, history)
        async with self._lock:
            self._apply_changes()
            return await asyncio.to_thread(prepare_and_rank)

    async def run_indexer(self) -> None:
        """Download the model and embed new skills ahead of requests. Runs until canceled."""
        while True:
            async with self._lock:
                self._changed.clear()
                self._apply_changes()
                has_pending = await asyncio.to_thread(self._chooser.prepare_index, _TIME_SLICE_SECONDS)
            if not has_pending:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_INTERVAL_SECONDS):
                        await self._changed.wait()

    def _apply_changes(self) -> None:
        for agent in self._stale_agents:
            self._chooser.update_agent(agent, self._get_tools(agent))
        self._stale_agents.clear()
