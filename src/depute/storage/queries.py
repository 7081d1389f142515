"""The SQL and row decoding that both backends share. Parameters are numbered after a `prefix`: `?1` or `$1`."""

import hashlib
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from depute.protocol.models import TERMINAL_STATES
from depute.storage.interfaces import StoredTask, TaskOwnershipConflict, TaskQuery

_UNKNOWN_OUTCOME_STATES = ("OUTCOME_UNKNOWN", "OUTCOME_UNKNOWN_CANCELED", "OUTCOME_UNKNOWN_COMPLETED")
ENDED_STATES = frozenset({*(state.value for state in TERMINAL_STATES), *_UNKNOWN_OUTCOME_STATES})
"""The stored states of tasks that have no owner. A task in any other state is open."""

LIST_APPROVER_SCOPES = """
    WITH RECURSIVE found (scopes) AS (
        SELECT min(approver_scopes) FROM tasks WHERE approver_scopes IS NOT NULL
        UNION ALL SELECT (SELECT min(approver_scopes) FROM tasks WHERE approver_scopes > scopes)
        FROM found WHERE scopes IS NOT NULL
    )
    SELECT scopes FROM found WHERE scopes IS NOT NULL
"""
"""It seeks to each distinct value, where DISTINCT would read the whole index."""

type Statement = tuple[str, list[Any]]


def encode_identifier(text: str) -> str:
    """Return `text`, or its hash if it is long or unprintable: PostgreSQL rejects NUL and long index entries."""
    if len(text) <= 200 and text.isprintable():
        return text
    return "\n" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


class StatementBuilder:
    """Collects the `parameters` of one statement."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.parameters: list[Any] = []

    def bind(self, value: Any) -> str:
        """Add `value` to the parameters, and return its placeholder."""
        self.parameters.append(value)
        return f"{self._prefix}{len(self.parameters)}"

    def build_filters(self, query: TaskQuery) -> list[str]:
        """Return the conditions of disjoint sets of tasks, each of which has an index. The owner's set is first."""
        conditions = {"context_id =": query.context_id, "updated >=": query.since}
        shared = "".join(f" AND {left} {self.bind(value)}" for left, value in conditions.items() if value is not None)
        if query.owner is None:
            return [shared]
        owner, scopes = self.bind(query.owner), ", ".join(map(self.bind, query.approver_scopes))
        own = f" AND owner = {owner}{shared}"
        return [own, f" AND approver_scopes IN ({scopes}) AND owner != {owner}{shared}"] if scopes else [own]

    def build_state_condition(self, states: list[str], *, use_index: bool = True) -> str:
        # An expression matches no index on the state, which leaves the planner the index on the context.
        column = "state" if use_index else "'' || state"
        return f"{column} IN ({', '.join(map(self.bind, states))})"


def build_page_statement(query: TaskQuery, prefix: str) -> Statement:
    """Return the SQL and parameters that select one page of `query`, most recently updated first."""
    builder = StatementBuilder(prefix)
    filters, position = builder.build_filters(query), ""
    if query.before:
        position = f" AND (updated, id) < ({builder.bind(query.before[0])}, {builder.bind(query.before[1])})"
    ordering = f"ORDER BY updated DESC, id DESC LIMIT {builder.bind(query.limit)}"
    if query.context_id:
        conditions = [builder.build_state_condition(query.states, use_index=False)]
    else:  # the indexes are sorted within a state, so each state is read separately and the results are merged
        conditions = [f"state = {builder.bind(state)}" for state in query.states]
    parts = " UNION ALL ".join(
        f"SELECT * FROM (SELECT head, updated, id FROM tasks WHERE {condition}{subset}{position} {ordering}) AS part"
        for condition in conditions
        for subset in filters
    )
    return f"SELECT head FROM ({parts}) AS merged {ordering}", builder.parameters


def build_count_statement(query: TaskQuery, prefix: str) -> Statement:
    """Return the SQL and parameters that count the tasks that match `query`, across all pages."""
    builder = StatementBuilder(prefix)
    condition = builder.build_state_condition(query.states, use_index=not query.context_id)
    is_precomputed = query.context_id is None and query.since is None
    source = "coalesce(sum(tasks), 0) FROM counts" if is_precomputed else "count(*) FROM tasks"
    own, *others = builder.build_filters(query)
    additions = "".join(f" + (SELECT count(*) FROM tasks WHERE {condition}{subset})" for subset in others)
    return f"SELECT (SELECT {source} WHERE {condition}{own}){additions}", builder.parameters


def build_expired_tasks_statement(states: list[str], ended_before: int, limit: int, prefix: str) -> Statement:
    """Select the id of each expired task, and its head if it leaves a tombstone."""
    builder = StatementBuilder(prefix)
    sql = f"""
        SELECT id, CASE WHEN leaves_tombstone THEN head END FROM tasks
        WHERE {builder.build_state_condition(states)} AND updated < {builder.bind(ended_before)}
        LIMIT {builder.bind(limit)}
    """
    return sql, builder.parameters


def decode_tasks(task_ids: list[str], rows: Iterable[Sequence[Any]], replica_id: int) -> list[StoredTask | None]:
    """Decode rows of id, head, start, entries, wake_at and owning replica. Older saves have only start and entries."""
    tasks: dict[str, StoredTask] = {}
    for task_id, head, _, entries, wake_at, replica in sorted(rows, key=itemgetter(2), reverse=True):
        if (task := tasks.get(task_id)) is None:
            task = tasks[task_id] = StoredTask(head, [], wake_at, replica == replica_id)
        if entries is not None:  # a tombstone has none
            task.batches.append(entries)
    for task in tasks.values():
        task.batches.reverse()
    return [tasks.get(task_id) for task_id in task_ids]


def decode_sizes(task_ids: list[str], rows: Iterable[Sequence[Any]]) -> list[int | None]:
    """Decode rows of id and size, in the order of `task_ids`. A task without a row gets None."""
    sizes = {row[0]: row[1] for row in sorted(rows, key=itemgetter(1))}
    return [sizes.get(task_id) for task_id in task_ids]


def decode_tail(rows: Sequence[Sequence[Any]], replica_id: int) -> tuple[int, StoredTask] | None:
    """Decode one task's rows as `decode_tasks` does, and also return their lowest start."""
    task = decode_tasks([rows[0][0]], rows, replica_id)[0] if rows else None
    return (min(row[2] for row in rows), task) if task else None


def build_ownership_error(task_id: str) -> TaskOwnershipConflict:
    """Return the error for a write to `task_id` by a replica that does not own it."""
    return TaskOwnershipConflict(f"This replica does not own task {task_id}. Retry the request.")
