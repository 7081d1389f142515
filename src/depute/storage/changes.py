"""The SQL that both backends' `TaskChangeLog` share."""

from collections.abc import Iterable, Sequence
from typing import Any

from depute.storage.interfaces import ScanQuery
from depute.storage.queries import Statement, StatementBuilder

_MAX_INLINE_BYTES = 16 * 1024


def build_first_batch_sql(log_key: str, size_condition: str = "") -> str:
    """Return the expression for the first entries of a row of `tasks`, whose column `log_key` the log refers to."""
    return f"""CASE WHEN tasks.start > 0
        THEN (SELECT entries FROM log WHERE task = tasks.{log_key} AND log.start = 0 {size_condition})
        WHEN TRUE {size_condition} THEN entries END"""


def build_row_columns(log_key: str) -> str:
    """Return the SQL for the columns of `TaskRow`."""
    first_batch = build_first_batch_sql(log_key, f"AND length(entries) <= {_MAX_INLINE_BYTES}")
    return f"id, owner, state, updated, head, {first_batch}"


STATES_SQL = """
    SELECT state, sum(tasks) AS task_count, (SELECT min(updated) FROM tasks WHERE tasks.state = counts.state) AS oldest
    FROM counts GROUP BY state HAVING sum(tasks) > 0
"""


def decode_states(rows: Iterable[Sequence[Any]]) -> dict[str, tuple[int, int]]:
    """Convert the rows of `STATES_SQL` to `ChangeBatch.states`."""
    return {state: (int(task_count), oldest or 0) for state, task_count, oldest in rows}


def build_scan_statement(query: ScanQuery, log_key: str, prefix: str) -> Statement:
    """Return the SQL and parameters that select the `TaskRow`s of `query`."""
    builder = StatementBuilder(prefix)
    conditions = {"owner =": query.owner, "updated >=": query.since, "updated <": query.until}
    filters = "".join(f" AND {left} {builder.bind(value)}" for left, value in conditions.items() if value is not None)
    operator, direction = (">", "ASC") if query.is_ascending else ("<", "DESC")
    if query.position:
        filters += f" AND (updated, id) {operator} ({', '.join(map(builder.bind, query.position))})"
    order = f"ORDER BY updated {direction}, id {direction}"
    limit = f"{order} LIMIT {builder.bind(query.limit)}"
    if query.task_ids:
        selections = [f"id = {builder.bind(task_id)}" for task_id in set(query.task_ids)]
    else:  # the indexes are sorted within a state
        selections = [f"state = {builder.bind(state)}" for state in query.states]
    parts = " UNION ALL ".join(
        f"SELECT * FROM (SELECT id, updated FROM tasks WHERE {selection}{filters} {limit}) AS part"
        for selection in selections
    )
    task_ids = f"SELECT id FROM ({parts}) AS merged {limit}"
    return f"SELECT {build_row_columns(log_key)} FROM tasks WHERE id IN ({task_ids}) {order}", builder.parameters
