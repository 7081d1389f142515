"""`TaskChangeLog` for PostgreSQL, where a row's `change` is the id of the transaction that last changed its head.

Transactions do not commit in the order of their ids, so a highest id would be no safe cursor. The cursor is a snapshot
instead, and a pass reads the rows whose transaction that snapshot did not see: those in progress, and all later ones.
An unrelated long transaction therefore delays nothing.
"""

import re
from dataclasses import replace

from depute.storage import changes
from depute.storage.interfaces import ChangeBatch, ScanQuery, TaskRow
from depute.storage.postgres.database import PostgresDatabase
from depute.storage.queries import encode_identifier

_NUMBER = "[0-9]{1,18}"
_SNAPSHOT = f"{_NUMBER}:{_NUMBER}:(?:{_NUMBER}(?:,{_NUMBER})*)?"
# Within a pass, the cursor also has the snapshot at which the pass began, and the last row's `change` and `id`.
_CURSOR = re.compile(f"({_SNAPSHOT})?(?:;({_SNAPSHOT});({_NUMBER});([!-~]+))?")
_MAX_CHANGE = 2**63 - 1

_SELECT = f"SELECT change, {changes.build_row_columns('id')} AS first_batch FROM tasks"
_ORDER = "ORDER BY change, id LIMIT $7"
_READ_CHANGES = f"""
    SELECT pg_current_snapshot()::text, ARRAY(SELECT states FROM ({changes.STATES_SQL}) AS states), ARRAY(
        SELECT changed FROM (
            ({_SELECT} WHERE change = ANY($1::bigint[]) AND (change, id) > ($2, $3) {_ORDER})
            UNION ALL ({_SELECT} WHERE (change, id) > ($4, $5)
                AND change < coalesce($6, pg_snapshot_xmax(pg_current_snapshot())::text::bigint) {_ORDER})
        ) AS changed {_ORDER}
    )
"""


def _parse_snapshot(snapshot: str | None) -> tuple[int, list[int]]:
    """Return the first transaction id that `snapshot` does not cover, and the lower ids that were in progress."""
    _, end, in_progress = (snapshot or "0:0:").split(":")
    return int(end), [int(transaction_id) for transaction_id in in_progress.split(",") if transaction_id]


class PostgresChangeLog:
    """Implements `TaskChangeLog`. A cursor is valid at every replica."""

    def __init__(self, database: PostgresDatabase) -> None:
        self.revision = 0
        self._database = database

    async def read_changes(self, cursor: str, limit: int) -> ChangeBatch | None:
        if not (match := _CURSOR.fullmatch(cursor)):
            return None
        base, target, position = match[1], match[2], (int(match[3] or 0), match[4] or "")
        base_end, in_progress = _parse_snapshot(base)
        # The first pass has no upper bound, because restored rows may have the higher ids of another cluster.
        end = _MAX_CHANGE if not base else _parse_snapshot(target)[0] if target else None
        [(snapshot, states, selected)] = await self._database.fetch_rows(
            _READ_CHANGES, in_progress, *position, *max(position, (base_end, "")), end, limit
        )
        if base_end > _parse_snapshot(snapshot)[0]:  # the database was restored, or moved to another cluster
            return None
        prefix = f"{base or ''};{target or snapshot}"
        rows = [(TaskRow(*columns), f"{prefix};{change};{columns[0]}") for change, *columns in selected]
        is_full = len(rows) == limit
        # A pass of several batches is followed by one for the transactions that committed meanwhile.
        next_cursor = rows[-1][1] if is_full else target or snapshot
        return ChangeBatch(rows, next_cursor, is_full or bool(target), changes.decode_states(states))

    async def scan(self, query: ScanQuery) -> list[TaskRow]:
        query = replace(
            query,
            owner=query.owner and encode_identifier(query.owner),
            task_ids=query.task_ids and [*map(encode_identifier, query.task_ids)],
        )
        sql, parameters = changes.build_scan_statement(query, "id", "$")
        return [TaskRow(*row) for row in await self._database.fetch_rows(sql, *parameters)]

    async def load_first_batch(self, task_id: str) -> bytes | None:
        sql = f"SELECT {changes.build_first_batch_sql('id')} FROM tasks WHERE id = $1"
        rows = await self._database.fetch_rows(sql, task_id)
        return rows[0][0] if rows else None
