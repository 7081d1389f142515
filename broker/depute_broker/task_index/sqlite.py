"""The index in a SQLite file of its own, so that it can be deleted and its writes delay no other.

A row's number is its time, followed by 10 bits that separate equal times. FTS5 returns matches in the order of these
numbers and can seek to one, so neither a page nor a time range needs a sort or another index.
"""

import logging
import sqlite3
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, count, filterfalse
from operator import itemgetter
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from depute.broker_api import Criteria, SqliteDatabase, SqliteEraser, StatementBuilder, Term, TermQuery
from depute.errors import SetupError
from depute_broker.task_index import store
from depute_broker.task_index.store import COUNT_TABLES, ROW_COLUMNS, IndexStore, PageQuery

logger = logging.getLogger("depute_broker.task_index")

FILE_NAME = "task-index.db"
_NUMBERS_PER_TIME = 1024
_MAX_TIME = 2**63 // _NUMBERS_PER_TIME - 1
_MAX_EXPANDED_TERMS = 32
_HAS_SECURE_DELETE = sqlite3.sqlite_version_info >= (3, 42)
"""Without this option, FTS5 keeps the terms of a deleted row until its segments are merged."""

_SCHEMA = f"""
    CREATE TABLE task_index_cursors (agent TEXT PRIMARY KEY, cursor TEXT NOT NULL);
    CREATE TABLE task_index_rows (number INTEGER PRIMARY KEY, {", ".join(ROW_COLUMNS)}, UNIQUE (id));
    CREATE INDEX task_index_by_state ON task_index_rows (agent, stored_state);
    CREATE VIRTUAL TABLE task_index_terms USING fts5(
        terms, content=task_index_rows, content_rowid=number, tokenize=ascii, detail=none, columnsize=0
    );
    -- A secure deletion rewrites one page for each of the row's terms, so small pages make it faster.
    INSERT INTO task_index_terms (task_index_terms, rank) VALUES ('pgsz', 1000);
    CREATE VIRTUAL TABLE task_index_vocabulary USING fts5vocab(task_index_terms, instance);
    {"INSERT INTO task_index_terms (task_index_terms, rank) VALUES ('secure-delete', 1);" * _HAS_SECURE_DELETE}
    CREATE TRIGGER add_terms AFTER INSERT ON task_index_rows BEGIN
        INSERT INTO task_index_terms (rowid, terms) VALUES (new.number, new.terms);
    END;
    CREATE TRIGGER delete_terms AFTER DELETE ON task_index_rows BEGIN
        INSERT INTO task_index_terms (task_index_terms, rowid, terms) VALUES ('delete', old.number, old.terms);
    END;
"""
_COUNT_SCHEMA = """
    CREATE TABLE {table} ({columns}, tasks INTEGER NOT NULL, PRIMARY KEY ({columns})) WITHOUT ROWID;
    CREATE TRIGGER increment_{table} AFTER INSERT ON task_index_rows BEGIN
        INSERT INTO {table} VALUES ({new}, 1) ON CONFLICT DO UPDATE SET tasks = tasks + 1;
    END;
    CREATE TRIGGER decrement_{table} AFTER DELETE ON task_index_rows BEGIN
        UPDATE {table} SET tasks = tasks - 1 WHERE ({columns}) = ({old});
        DELETE FROM {table} WHERE ({columns}) = ({old}) AND tasks = 0;
    END;
"""
_HAS_CURSOR = "coalesce((SELECT cursor FROM task_index_cursors WHERE agent = ?1), '') = ?2"
# In the order of their numbers, because FTS5 starts a new segment whenever a row id decreases.
_DELETE_BY_ID = """
    DELETE FROM task_index_rows WHERE number IN (
        SELECT number FROM json_each(?) CROSS JOIN task_index_rows AS stored ON stored.id = value
    ) RETURNING id, sensitive_at
"""
_LIST_USED_NUMBERS = f"""
    SELECT number FROM json_each(?) CROSS JOIN task_index_rows
    ON number BETWEEN value AND value + {_NUMBERS_PER_TIME - 1}
"""
_DELETE_OLDER = f"""
    DELETE FROM task_index_rows WHERE {_HAS_CURSOR} AND number IN (
        SELECT number FROM task_index_rows WHERE agent = ?1 AND stored_state = ?3 AND number < ?4
        LIMIT {store.MAX_DELETED_ROWS}
    )
"""
# The rows are one JSON parameter, so that a batch is one prepared statement, and releases the GIL only once.
_INSERT = f"""
    INSERT INTO task_index_rows
    SELECT {", ".join(f"json_extract(value, '$[{index}]')" for index in range(len(ROW_COLUMNS) + 1))} FROM json_each(?)
"""


def _create_schema(connection: sqlite3.Connection, path: Path) -> None:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version == 0:
        script = _SCHEMA
        for table, columns in COUNT_TABLES.items():
            new, old = (", ".join(f"{row}.{column}" for column in columns) for row in ("new", "old"))
            script += _COUNT_SCHEMA.format(table=table, columns=", ".join(columns), new=new, old=old)
        connection.executescript(f"BEGIN; {script} PRAGMA user_version = {store.FORMAT_VERSION}; COMMIT;")
    elif version != store.FORMAT_VERSION:
        raise SetupError(f"{path} has format {version}, and this release uses {store.FORMAT_VERSION}.")
    connection.execute("PRAGMA synchronous = NORMAL")  # a lost commit takes its cursor with it


def _get_first_number(time: int) -> int:
    return min(max(time, 0), _MAX_TIME) * _NUMBERS_PER_TIME


class SqliteIndexStore(IndexStore):
    """The index at `path`. A file that is damaged or has another format is replaced with an empty one."""

    parameter_prefix = "?"

    def __init__(self, path: Path) -> None:
        self._path, self._stack = path, ExitStack()
        try:
            self._open_file()
        except SetupError:
            self._replace_file()

    def _open_file(self) -> None:
        self._database = SqliteDatabase(self._path, self._stack, _create_schema)
        self._eraser = SqliteEraser(self._database)

    def _replace_file(self) -> None:
        logger.warning("The task index %s cannot be read. It is rebuilt from the agents.", self._path)
        self._stack.close()
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        self._open_file()

    def _get_database(self) -> SqliteDatabase:
        if self._database.health.damage:
            self._replace_file()
        return self._database

    async def close(self) -> None:
        self._stack.close()

    async def save_rows(self, agent: str, old_cursor: str, new_cursor: str, rows: Sequence[store.Row]) -> bool:
        rows = sorted(rows, key=itemgetter(1))
        sensitive_ids = set(store.list_sensitive_ids(rows))
        task_ids = to_json([row[0] for row in rows]).decode()
        first_numbers = [_get_first_number(row[1]) for row in rows]

        def replace_rows(connection: sqlite3.Connection) -> list[tuple[str, str]] | None:
            if not connection.execute(f"SELECT {_HAS_CURSOR}", (agent, old_cursor)).fetchone()[0]:
                return None
            connection.execute("REPLACE INTO task_index_cursors VALUES (?, ?)", (agent, new_cursor))
            replaced = connection.execute(_DELETE_BY_ID, (task_ids,)).fetchall()
            used_numbers = set(chain(*connection.execute(_LIST_USED_NUMBERS, (str(first_numbers),))))
            numbered_rows = []
            for first_number, row in zip(first_numbers, rows, strict=True):
                used_numbers.add(number := next(filterfalse(used_numbers.__contains__, count(first_number))))
                numbered_rows.append((number, *row))
            connection.execute(_INSERT, (to_json(numbered_rows).decode(),))
            return replaced

        if (replaced := await self._get_database().writer.run_transaction(replace_rows)) is None:
            return False
        if any(task_id in sensitive_ids and not sensitive_at for task_id, sensitive_at in replaced):
            self._eraser.is_needed = True
        return True

    async def delete_older(self, agent: str, cursor: str, stored_state: str, updated: int) -> int:
        parameters = agent, cursor, stored_state, _get_first_number(updated)
        row_count = await self._get_database().writer.run(
            lambda connection: connection.execute(_DELETE_OLDER, parameters).rowcount
        )
        self._eraser.is_needed |= row_count > 0
        return row_count

    async def erase_deleted_data(self) -> None:
        database = self._get_database()
        if self._eraser.is_needed and not _HAS_SECURE_DELETE:
            await database.writer.fetch_rows("INSERT INTO task_index_terms (task_index_terms) VALUES ('optimize')")
        await self._eraser.erase_deleted_data()

    async def _fetch_rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return await self._get_database().reader.fetch_rows(sql, parameters)

    async def _count_matches(self, criteria: Criteria) -> int:
        builder = StatementBuilder("?")
        matches = f"SELECT 1 FROM task_index_terms WHERE {await self._build_match(builder, criteria)}"
        sql = f"SELECT count(*) FROM ({matches} LIMIT {store.MAX_COUNTED_ROWS + 1})"
        return int((await self._fetch_rows(sql, builder.parameters))[0][0])

    async def _select_page(self, criteria: Criteria, page: PageQuery, total: int | None) -> list[bytes]:
        builder = StatementBuilder("?")
        # The columns are compared too, so that no visibility rests on a hash.
        conditions = [
            await self._build_match(builder, criteria, page),
            store.build_conditions(builder, criteria.clauses),
        ]
        if page.position:
            operator = ">" if page.is_ascending else "<"
            conditions.append(f"(updated, id) {operator} ({', '.join(map(builder.bind, page.position))})")
        sql = f"""
            SELECT updated, summary FROM task_index_terms CROSS JOIN task_index_rows ON number = task_index_terms.rowid
            WHERE {" AND ".join(conditions)} ORDER BY task_index_terms.rowid {"ASC" if page.is_ascending else "DESC"}
        """

        def read_rows(connection: sqlite3.Connection) -> list[bytes]:
            # Rows with equal times are not in the order of their ids, so all those at the limit are returned.
            summaries: list[bytes] = []
            last_time, cursor = None, connection.execute(sql, builder.parameters)
            for updated, summary in cursor:
                if len(summaries) >= page.limit and updated != last_time:
                    break
                summaries.append(summary.encode())
                last_time = updated
            cursor.close()
            return summaries

        return await self._get_database().reader.run(read_rows)

    async def _build_match(self, builder: StatementBuilder, criteria: Criteria, page: PageQuery | None = None) -> str:
        query = store.build_token_query(criteria)
        if criteria.terms:
            query = await self._get_database().reader.run(partial(_expand_prefixes, query=query))
        expression = " AND ".join(
            "(" + " OR ".join(f'"{text}"{"*" * is_prefix}' for text, is_prefix in terms) + ")" for terms in query
        )
        if criteria.excluded:
            expression = (
                f"({expression}) NOT ({' OR '.join(f'"{store.encode_facet(item)}"' for item in criteria.excluded)})"
            )
        start, end = criteria.since or 0, _MAX_TIME if criteria.until is None else criteria.until
        if page and page.position:
            time = page.position[0]
            start, end = (max(start, time), end) if page.is_ascending else (start, min(end, time + 1))
        return (
            f"task_index_terms MATCH {builder.bind(expression)} AND task_index_terms.rowid"
            f" BETWEEN {builder.bind(_get_first_number(start))} AND {builder.bind(_get_first_number(end) - 1)}"
        )


def _expand_prefixes(connection: sqlite3.Connection, query: TermQuery) -> TermQuery:
    """Replace each prefix with the terms that have it, if they are few.

    FTS5 can seek within the rows of a term, but reads all the rows of a prefix before it returns the first.
    """

    def expand_term(term: Term) -> list[Term]:
        expanded: list[Term] = []
        while term.is_prefix and len(expanded) <= _MAX_EXPANDED_TERMS:
            start = f"{expanded[-1].text}\x01" if expanded else term.text
            rows = connection.execute(
                "SELECT term FROM task_index_vocabulary WHERE term >= ? LIMIT 1", (start,)
            ).fetchall()
            if not (rows and rows[0][0].startswith(term.text)):
                return expanded or [Term(term.text)]
            expanded.append(Term(rows[0][0]))
        return [term]

    return [[expanded for term in terms for expanded in expand_term(term)] for terms in query]
