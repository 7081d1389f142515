"""The index in the broker's PostgreSQL schema, which all its replicas read and write.

Each write is one statement that locks the agent's cursor row first, so a frozen replica holds no lock, and two
replicas cannot deadlock.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import SecretStr

from depute.broker_api import BROKER_NAME, Criteria, StatementBuilder, create_postgres_pool
from depute.protocol.errors import Unavailable
from depute_broker.task_index import store
from depute_broker.task_index.store import COUNT_TABLES, ROW_COLUMNS, IndexStore, PageQuery

_SESSION_SETTINGS = {
    "synchronous_commit": "off",  # a lost commit takes its cursor with it
    "plan_cache_mode": "force_custom_plan",
    "enable_bitmapscan": "on",
}
_UNDEFINED_TABLE = "42P01"

_TABLES = ("task_index_cursors", "task_index_rows", *COUNT_TABLES)
_TEXT = 'text COLLATE "C" NOT NULL'
_TYPES = {name: {"updated": "bigint", "summary": "bytea"}.get(name, "text") for name in ROW_COLUMNS}


def _build_count_schema(table: str, column_names: Sequence[str]) -> str:
    columns = ", ".join(column_names)

    def build_trigger(event: str, transition_tables: str, changes: str) -> str:
        return f"""
            CREATE OR REPLACE FUNCTION {table}_{event}() RETURNS trigger LANGUAGE plpgsql AS $trigger$ BEGIN
                INSERT INTO {table} SELECT {columns}, sum(delta) FROM ({changes}) AS changes
                GROUP BY {columns} HAVING sum(delta) != 0
                ON CONFLICT ({columns}) DO UPDATE SET tasks = {table}.tasks + excluded.tasks;
                DELETE FROM {table} WHERE tasks = 0 AND agent IN (SELECT agent FROM ({changes}) AS changes);
                RETURN NULL;
            END $trigger$;
            CREATE TRIGGER {table}_{event} AFTER {event} ON task_index_rows REFERENCING {transition_tables}
                EXECUTE FUNCTION {table}_{event}();
        """

    added, removed = f"SELECT {columns}, 1 AS delta FROM added", f"SELECT {columns}, -1 AS delta FROM removed"
    return f"""
        CREATE TABLE {table} ({", ".join(f"{name} {_TEXT}" for name in column_names)}, tasks bigint NOT NULL,
            PRIMARY KEY ({columns})) WITH (fillfactor = 70);
        CREATE INDEX ON {table} (agent) WHERE tasks = 0;
        {build_trigger("insert", "NEW TABLE AS added", added)}
        {build_trigger("update", "NEW TABLE AS added OLD TABLE AS removed", f"{added} UNION ALL {removed}")}
        {build_trigger("delete", "OLD TABLE AS removed", removed)}
    """


_CREATE_SCHEMA = f"""
    DO $$ BEGIN
        PERFORM pg_advisory_xact_lock(hashtextextended(current_schema || ' task index', 0));
        IF (SELECT count(*) FROM pg_tables WHERE schemaname = current_schema
                AND tablename IN {_TABLES}) = {len(_TABLES)}
            AND obj_description(to_regclass('task_index_rows'), 'pg_class') = '{store.FORMAT_VERSION}' THEN
            RETURN;
        END IF;
        DROP TABLE IF EXISTS {", ".join(_TABLES)};
        CREATE TABLE task_index_cursors (agent {_TEXT} PRIMARY KEY, cursor text NOT NULL);
        CREATE TABLE task_index_rows (
            id {_TEXT} PRIMARY KEY, updated bigint NOT NULL, summary bytea NOT NULL, terms tsvector NOT NULL,
            {", ".join(f"{name} {_TEXT}" for name in ROW_COLUMNS[4:])}
        );
        COMMENT ON TABLE task_index_rows IS '{store.FORMAT_VERSION}';
        CREATE INDEX ON task_index_rows (updated, id) INCLUDE (agent, skill, owner, state, is_root);
        CREATE INDEX ON task_index_rows (agent, stored_state, updated);
        CREATE INDEX ON task_index_rows USING gin (terms) WITH (gin_pending_list_limit = 512);
        {"".join(_build_count_schema(table, columns) for table, columns in COUNT_TABLES.items())}
    END $$
"""
_SAVE_BATCH = f"""
    WITH moved AS (
        INSERT INTO task_index_cursors SELECT $1, $3
        WHERE $2 = '' OR EXISTS (SELECT FROM task_index_cursors WHERE agent = $1::text)
        ON CONFLICT (agent) DO UPDATE SET cursor = excluded.cursor WHERE task_index_cursors.cursor = $2 RETURNING 1
    ), saved AS (
        INSERT INTO task_index_rows
        SELECT {", ".join(ROW_COLUMNS).replace("terms", "array_to_tsvector(string_to_array(terms, ' '))")}
        FROM unnest({", ".join(f"${number}::{name}[]" for number, name in enumerate(_TYPES.values(), 4))})
            AS batch ({", ".join(ROW_COLUMNS)})
        WHERE EXISTS (TABLE moved)
        ON CONFLICT (id) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in ROW_COLUMNS[1:])}
    )
    SELECT EXISTS (
        SELECT FROM task_index_rows WHERE id = ANY(${len(ROW_COLUMNS) + 4}::text[]) AND sensitive_at = ''
    ) FROM moved
"""
"""Returns no row if the cursor has moved, and otherwise whether a task has become sensitive."""
_DELETE_OLDER = f"""
    DELETE FROM task_index_rows WHERE id = ANY(ARRAY(
        SELECT id FROM task_index_rows WHERE agent = $1 AND stored_state = $3 AND updated < $4
            AND EXISTS (SELECT FROM task_index_cursors WHERE agent = $1 AND cursor = $2 FOR UPDATE)
        LIMIT {store.MAX_DELETED_ROWS}
    )) RETURNING 1
"""


def _encode_tokens(tokens: str) -> str:
    """Return `tokens` in ASCII, which every database encoding can store. A prefix remains a prefix."""
    return tokens.encode("unicode_escape").decode().replace("\\", "_")


class PostgresIndexStore(IndexStore):
    """The index in the database at `url`. Tables that are missing or have another format are created again."""

    parameter_prefix = "$"

    def __init__(self, url: SecretStr) -> None:
        self._database, self._eraser = create_postgres_pool(url, BROKER_NAME, _SESSION_SETTINGS)
        self._has_schema = False

    async def close(self) -> None:
        self._database.close()

    async def save_rows(self, agent: str, old_cursor: str, new_cursor: str, rows: Sequence[store.Row]) -> bool:
        rows = [(*row[:3], _encode_tokens(row[3]), *row[4:]) for row in rows]
        columns = [[row[index] for row in rows] for index in range(len(ROW_COLUMNS))]
        parameters = [agent, old_cursor, new_cursor, *columns, store.list_sensitive_ids(rows)]
        if (result := await self._fetch_rows(_SAVE_BATCH, parameters)) and result[0][0]:
            self._eraser.record_deletion()
        return bool(result)

    async def delete_older(self, agent: str, cursor: str, stored_state: str, updated: int) -> int:
        if rows := await self._fetch_rows(_DELETE_OLDER, [agent, cursor, stored_state, updated]):
            self._eraser.record_deletion()
        return len(rows)

    async def erase_deleted_data(self) -> None:
        await self._eraser.erase_deleted_data()

    async def _fetch_rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        if self._has_schema:
            try:
                return await self._database.fetch_rows(sql, *parameters)
            except Unavailable as error:
                if getattr(error.__cause__, "sqlstate", None) != _UNDEFINED_TABLE:
                    raise
        await self._database.fetch_rows(_CREATE_SCHEMA)
        self._has_schema = True
        return await self._database.fetch_rows(sql, *parameters)

    async def _count_matches(self, criteria: Criteria) -> int:
        has_time_range = criteria.since is not None or criteria.until is not None
        # Without the terms, a time range is counted from its index alone.
        uses_terms = bool(criteria.terms or criteria.get_required_value("key") or not has_time_range)
        return await self._count_rows(criteria, uses_terms=uses_terms)

    async def _count_rows(self, criteria: Criteria, *, uses_terms: bool) -> int:
        builder = StatementBuilder("$")
        matches = f"SELECT FROM task_index_rows WHERE {_build_filter(builder, criteria, uses_terms=uses_terms)}"
        sql = f"SELECT count(*) FROM ({matches} LIMIT {store.MAX_COUNTED_ROWS + 1}) AS matches"
        return int((await self._fetch_rows(sql, builder.parameters))[0][0])

    async def _select_page(self, criteria: Criteria, page: PageQuery, total: int | None) -> list[bytes]:
        # The planner cannot estimate how many rows have a term, and would scan the whole time index for a rare one.
        builder = StatementBuilder("$")
        if total is None:
            total = await self._count_rows(criteria, uses_terms=True)
        # With more matches, a page is read from the time index instead of sorting them all.
        is_sparse = total <= store.MAX_COUNTED_ROWS and bool(criteria.terms or criteria.clauses)
        conditions = _build_filter(builder, criteria, uses_terms=is_sparse or bool(criteria.terms))
        operator, direction = (">", "ASC") if page.is_ascending else ("<", "DESC")
        if page.position:
            conditions += f" AND (updated, id) {operator} ({', '.join(map(builder.bind, page.position))})"
        sql = f"""
            WITH matches AS {"" if is_sparse else "NOT"} MATERIALIZED (
                SELECT id, updated FROM task_index_rows WHERE {conditions}
            )
            SELECT summary FROM task_index_rows WHERE id = ANY(ARRAY(
                SELECT id FROM matches ORDER BY updated {direction}, id {direction} LIMIT {builder.bind(page.limit)}
            ))
        """
        return [summary for (summary,) in await self._fetch_rows(sql, builder.parameters)]


def _build_filter(builder: StatementBuilder, criteria: Criteria, *, uses_terms: bool) -> str:
    conditions = [store.build_conditions(builder, criteria.clauses, criteria.excluded)]
    bounds = {"updated >=": criteria.since, "updated <": criteria.until}
    conditions += [f"{left} {builder.bind(time)}" for left, time in bounds.items() if time is not None]
    if uses_terms:
        expression = " & ".join(
            "(" + " | ".join(f"'{_encode_tokens(text)}'{':*' * is_prefix}" for text, is_prefix in terms) + ")"
            for terms in store.build_token_query(criteria)
        )
        conditions.append(f"terms @@ {builder.bind(expression)}::text::tsquery")
    return " AND ".join(conditions)
