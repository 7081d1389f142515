"""The index's rows, and the queries that SQLite and PostgreSQL share.

Every facet of a task is a column, and also a token in the inverted index that holds its search terms. One lookup
therefore evaluates any combination of filters.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from depute.broker_api import (
    Clause,
    Criteria,
    Facet,
    StatementBuilder,
    Term,
    TermQuery,
    build_page,
    encode_identifier,
    get_facets,
    get_terms,
)
from depute.protocol.task_search import Position, TaskPage, TaskSearchRequest, TaskSummary

FORMAT_VERSION = 2
"""Increase it after any change to the tables or to the terms. An index of another version is rebuilt."""
FACET_COLUMNS = (
    *("agent", "skill", "owner", "person", "approver_scopes", "key", "state"),
    *("is_root", "is_blocked", "is_unknown", "sensitive_at"),
)
ROW_COLUMNS = ("id", "updated", "summary", "terms", "stored_state", "own_waits", *FACET_COLUMNS)
COUNT_TABLES = {
    "task_index_states": (
        *("agent", "stored_state", "state", "skill"),
        *("is_root", "is_blocked", "is_unknown", "sensitive_at"),
    ),
    "task_index_calls": ("owner", "person", "approver_scopes", "agent", "is_root", "own_waits"),
}
"""The key columns of the tables in which triggers count the rows. One table for all would have too many rows."""
MAX_DELETED_ROWS = 500
MAX_COUNTED_ROWS = 10_000
"""A total that no count table holds is counted up to this, so that a broad search takes no longer in a larger index."""
ANY_TASK_TOKEN = "¤"
"""Every row has this token, and facet tokens begin with it. No search term contains it."""


type Row = tuple[Any, ...]


class PageQuery(NamedTuple):
    """Selects up to `limit` rows beyond `position`."""

    limit: int
    position: Position | None = None
    is_ascending: bool = False


@lru_cache(maxsize=8192)
def encode_facet(facet: Facet) -> str:
    """Return the token of `facet`."""
    return ANY_TASK_TOKEN + hashlib.blake2b(ascii(facet).encode(), digest_size=8).hexdigest()


def encode_row(summary: TaskSummary) -> Row:
    """Return the values of `ROW_COLUMNS`."""
    facets = get_facets(summary)
    tokens = [ANY_TASK_TOKEN, *(encode_facet(facet) for facet in facets.items() if facet[1]), *get_terms(summary)]
    stored = summary.__pydantic_serializer__.to_json(summary, exclude_defaults=True, exclude={"text"})
    columns = [encode_identifier(facets[name]) for name in FACET_COLUMNS]
    stored_state, own_waits = encode_identifier(summary.stored_state), str(summary.own_wait_count)
    return summary.task.id, summary.position[0], stored, " ".join(tokens), stored_state, own_waits, *columns


def list_sensitive_ids(rows: Iterable[Row]) -> list[str]:
    """Return the ids of the sensitive tasks. The arguments in a row that one of them replaces must be erased."""
    column_index = ROW_COLUMNS.index("sensitive_at")
    return [row[0] for row in rows if row[column_index]]


def build_token_query(criteria: Criteria) -> TermQuery:
    """Return the query for the inverted index that matches the terms and the clauses of `criteria`."""
    facet_query = [[Term(encode_facet(facet)) for facet in clause] for clause in criteria.clauses]
    return [*criteria.terms, *facet_query] or [[Term(ANY_TASK_TOKEN)]]


def build_conditions(builder: StatementBuilder, clauses: Iterable[Clause], excluded: Sequence[Facet] = ()) -> str:
    """Return the SQL that compares the facet columns."""

    def build_clause(clause: Sequence[Facet]) -> str:
        placeholders: dict[str, list[str]] = {}
        for name, value in clause:
            placeholders.setdefault(name, []).append(builder.bind(encode_identifier(value)))
        return "(" + " OR ".join(f"{name} IN ({', '.join(items)})" for name, items in placeholders.items()) + ")"

    negations = [f"NOT {build_clause(excluded)}"] if excluded else []
    return " AND ".join([*negations, *map(build_clause, clauses)]) or "TRUE"


class IndexStore(ABC):
    """The summaries of all agents, and each agent's cursor. Every method raises `Unavailable` if the database fails.

    A write names the cursor that its data was read after, and has no effect if another replica has moved it since.
    """

    parameter_prefix: ClassVar[str]

    async def save_batch(self, agent: str, old_cursor: str, new_cursor: str, summaries: Sequence[TaskSummary]) -> bool:
        """Store `summaries` and `new_cursor` atomically. Return False if the agent's cursor is not `old_cursor`."""
        return await self.save_rows(agent, old_cursor, new_cursor, [*map(encode_row, summaries)])

    @abstractmethod
    async def save_rows(self, agent: str, old_cursor: str, new_cursor: str, rows: Sequence[Row]) -> bool:
        """As `save_batch`, for the results of `encode_row`."""

    @abstractmethod
    async def delete_older(self, agent: str, cursor: str, stored_state: str, updated: int) -> int:
        """Delete up to `MAX_DELETED_ROWS` rows in `stored_state` from before `updated`, and return their number."""

    @abstractmethod
    async def erase_deleted_data(self) -> None:
        """Remove the remains of deleted rows from the database's files."""

    @abstractmethod
    async def close(self) -> None:
        """Close the connections."""

    @abstractmethod
    async def _fetch_rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    async def _count_matches(self, criteria: Criteria) -> int:
        """Count up to `MAX_COUNTED_ROWS + 1` matches."""

    @abstractmethod
    async def _select_page(self, criteria: Criteria, page: PageQuery, total: int | None) -> list[bytes]: ...

    async def search(self, criteria: Criteria, request: TaskSearchRequest) -> TaskPage:
        """Return the page of `request` among the tasks that match `criteria`."""
        total, exceeds_total = await self._read_stored_count(criteria), False
        if total is None and request.needs_total:
            total = await self._count_matches(criteria)
            exceeds_total = total > MAX_COUNTED_ROWS
        query = PageQuery(request.page_size + 1, request.position, request.is_ascending)
        stored = [] if total == 0 else await self._select_page(criteria, query, total)
        page = build_page(request, map(TaskSummary.model_validate_json, stored), total)
        if exceeds_total:
            page.total, page.exceeds_total = MAX_COUNTED_ROWS, True
        return page

    async def list_cursors(self) -> dict[str, str]:
        """Return the cursor of each agent that has one."""
        rows = await self._fetch_rows("SELECT agent, cursor FROM task_index_cursors WHERE cursor != ''")
        return dict(map(tuple, rows))

    async def get_cursor(self, agent: str) -> str:
        """Return the cursor of `agent`, which is empty if none of its tasks is indexed."""
        sql = f"SELECT cursor FROM task_index_cursors WHERE agent = {self.parameter_prefix}1"
        return next((cursor for (cursor,) in await self._fetch_rows(sql, [agent])), "")

    async def count_states(self, agent: str) -> dict[str, int]:
        """Count the rows of `agent` by stored state."""
        rows = await self._sum_counts("task_index_states", "stored_state", [[("agent", agent)]])
        return {state: int(task_count) for state, task_count in rows}

    async def list_sensitive_agents(self, criteria: Criteria) -> list[str]:
        """Return the agents that have sensitive tasks which may match `criteria`."""
        clauses = [clause for clause in criteria.clauses if _is_covered([clause], "task_index_states")]
        return [agent for agent, _ in await self._sum_counts("task_index_states", "sensitive_at", clauses) if agent]

    async def list_approver_scopes(self) -> list[str]:
        """Return the distinct approver scopes of the indexed tasks."""
        rows = await self._sum_counts("task_index_calls", "approver_scopes", [], [("approver_scopes", "")])
        return [scopes for scopes, _ in rows]

    async def count_calls(self, clauses: list[Clause]) -> list[tuple[str, str, int]]:
        """Count the tasks that match `clauses`, by caller and agent."""
        rows = await self._sum_counts("task_index_calls", "owner, agent", clauses)
        return [(owner, agent, int(task_count)) for owner, agent, task_count in rows]

    async def count_waits(self, clauses: list[Clause]) -> int:
        """Count the open approvals and questions of the tasks that match `clauses`."""
        rows = await self._sum_counts("task_index_calls", "own_waits", clauses, [("own_waits", "0")])
        return sum(int(own_waits) * int(task_count) for own_waits, task_count in rows)

    async def _read_stored_count(self, criteria: Criteria) -> int | None:
        if criteria.terms or criteria.since is not None or criteria.until is not None:
            return None
        for table in COUNT_TABLES:
            if _is_covered([*criteria.clauses, criteria.excluded], table):
                [(total,)] = await self._sum_counts(table, "", criteria.clauses, criteria.excluded)
                return int(total or 0)
        return None

    async def _sum_counts(
        self, table: str, groups: str, clauses: list[Clause], excluded: Sequence[Facet] = ()
    ) -> list[Any]:
        builder = StatementBuilder(self.parameter_prefix)
        source = f"sum(tasks) FROM {table} WHERE {build_conditions(builder, clauses, excluded)}"
        sql = f"SELECT {groups}, {source} GROUP BY {groups} HAVING sum(tasks) > 0" if groups else f"SELECT {source}"
        return await self._fetch_rows(sql, builder.parameters)


def _is_covered(clauses: list[Clause], table: str) -> bool:
    return all(name in COUNT_TABLES[table] for clause in clauses for name, _ in clause)
