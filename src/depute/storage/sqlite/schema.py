"""The tables in SQLite. A released migration is never edited: add the next one."""

import sqlite3
from pathlib import Path

from depute.errors import SetupError
from depute.storage.tombstones import strip_head

MIGRATIONS = [
    """
    CREATE TABLE tasks (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        owner TEXT NOT NULL,
        context_id TEXT NOT NULL,
        state TEXT NOT NULL,
        updated INTEGER NOT NULL,
        head BLOB NOT NULL,
        start INTEGER NOT NULL,
        entries BLOB NOT NULL,
        leaves_stub INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX tasks_by_state ON tasks (state, updated);
    CREATE INDEX tasks_by_owner ON tasks (owner, state, updated);
    CREATE INDEX tasks_by_context ON tasks (context_id, updated);

    -- A task's row holds its newest entries and this table the earlier ones, so a save is one statement.
    CREATE TABLE log (
        task INTEGER NOT NULL,
        start INTEGER NOT NULL,
        entries BLOB NOT NULL,
        PRIMARY KEY (task, start)
    ) STRICT;
    CREATE TRIGGER keep_entries AFTER UPDATE ON tasks WHEN new.start > old.start BEGIN
        INSERT INTO log VALUES (old.number, old.start, old.entries);
    END;

    CREATE TABLE counts (
        owner TEXT NOT NULL,
        state TEXT NOT NULL,
        tasks INTEGER NOT NULL,
        PRIMARY KEY (owner, state)
    ) STRICT, WITHOUT ROWID;
    CREATE TRIGGER count_new AFTER INSERT ON tasks BEGIN
        INSERT INTO counts VALUES (new.owner, new.state, 1) ON CONFLICT DO UPDATE SET tasks = tasks + 1;
    END;
    CREATE TRIGGER count_moved AFTER UPDATE ON tasks WHEN new.state != old.state BEGIN
        UPDATE counts SET tasks = tasks - 1 WHERE owner = old.owner AND state = old.state;
        INSERT INTO counts VALUES (new.owner, new.state, 1) ON CONFLICT DO UPDATE SET tasks = tasks + 1;
    END;
    CREATE TRIGGER forget_deleted AFTER DELETE ON tasks BEGIN
        UPDATE counts SET tasks = tasks - 1 WHERE owner = old.owner AND state = old.state;
        DELETE FROM log WHERE task = old.number;
        DELETE FROM documents WHERE task_id = old.id;
        INSERT INTO stubs SELECT old.id, old.updated, old.head WHERE old.leaves_stub;
    END;

    CREATE TABLE stubs (
        id TEXT PRIMARY KEY,
        updated INTEGER NOT NULL,
        head BLOB NOT NULL
    ) STRICT;
    CREATE INDEX stubs_by_age ON stubs (updated);

    CREATE TABLE documents (
        kind TEXT NOT NULL,
        key TEXT NOT NULL,
        value BLOB NOT NULL,
        task_id TEXT,
        PRIMARY KEY (kind, key)
    ) STRICT;
    CREATE INDEX documents_by_task ON documents (task_id) WHERE task_id IS NOT NULL;
    """,
    """
    ALTER TABLE stubs RENAME TO tombstones;
    UPDATE tombstones SET head = strip_head(head);

    ALTER TABLE tasks RENAME leaves_stub TO leaves_tombstone;
    ALTER TABLE tasks ADD wake_at INTEGER;
    ALTER TABLE tasks ADD wait_label TEXT;
    ALTER TABLE tasks ADD approver_scopes TEXT;
    CREATE INDEX tasks_by_approver_scopes ON tasks (approver_scopes, state, updated) WHERE approver_scopes IS NOT NULL;
    CREATE INDEX tasks_by_wake_at ON tasks (wake_at) WHERE wake_at IS NOT NULL;
    -- With these two, a start reads no row of a suspended task.
    CREATE INDEX tasks_by_wait_label ON tasks (owner, wait_label) WHERE wait_label IS NOT NULL
        AND state != 'TASK_STATE_COMPLETED' AND state != 'TASK_STATE_FAILED' AND state != 'TASK_STATE_CANCELED'
        AND state != 'TASK_STATE_REJECTED' AND state != 'OUTCOME_UNKNOWN' AND state != 'OUTCOME_UNKNOWN_CANCELED'
        AND state != 'OUTCOME_UNKNOWN_COMPLETED';
    CREATE INDEX active_tasks ON tasks (number) WHERE wake_at IS NULL
        AND state != 'TASK_STATE_COMPLETED' AND state != 'TASK_STATE_FAILED' AND state != 'TASK_STATE_CANCELED'
        AND state != 'TASK_STATE_REJECTED' AND state != 'OUTCOME_UNKNOWN' AND state != 'OUTCOME_UNKNOWN_CANCELED'
        AND state != 'OUTCOME_UNKNOWN_COMPLETED';
    -- Every statement that changes a head must set this from `SqliteChangeLog.allocate_change`.
    ALTER TABLE tasks ADD change INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX tasks_by_change ON tasks (change);

    -- A save that is repeated after a failure begins with the entries of the earlier one, which may have committed.
    ALTER TABLE tasks ADD audit BLOB;
    CREATE TABLE audit_outbox (id INTEGER PRIMARY KEY, entries BLOB NOT NULL, superseded_entries BLOB) STRICT;
    CREATE TRIGGER audit_new AFTER INSERT ON tasks WHEN new.audit IS NOT NULL BEGIN
        INSERT INTO audit_outbox (entries) VALUES (new.audit);
    END;
    CREATE TRIGGER audit_changed AFTER UPDATE OF audit ON tasks WHEN new.audit IS NOT NULL BEGIN
        INSERT INTO audit_outbox VALUES (NULL, new.audit, CASE WHEN new.start = old.start THEN old.audit END);
    END;
    -- The upsert of a save rewrites every index. One that only appends entries, as a step does, needs none of them.
    CREATE TRIGGER append_entries BEFORE INSERT ON tasks WHEN new.start > 0 AND EXISTS (
        SELECT 1 FROM tasks WHERE id = new.id
            AND (head, state, updated, leaves_tombstone) = (new.head, new.state, new.updated, new.leaves_tombstone)
            AND (wake_at, wait_label, approver_scopes) IS (new.wake_at, new.wait_label, new.approver_scopes)
    ) BEGIN
        UPDATE tasks SET start = new.start, entries = new.entries, audit = new.audit WHERE id = new.id;
        SELECT RAISE(IGNORE);
    END;
    CREATE TABLE audit (
        sequence INTEGER PRIMARY KEY,
        sort_time INTEGER NOT NULL,
        content_time INTEGER NOT NULL,
        record BLOB NOT NULL,
        content BLOB
    ) STRICT;
    CREATE INDEX audit_by_time ON audit (sort_time);
    CREATE INDEX audit_by_content_time ON audit (content_time) WHERE content IS NOT NULL;

    CREATE TABLE entry_parts (
        task_id TEXT NOT NULL,
        reference BLOB NOT NULL,
        part_index INTEGER NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (task_id, reference, part_index)
    ) STRICT;
    CREATE TRIGGER delete_parts AFTER DELETE ON tasks BEGIN
        DELETE FROM entry_parts WHERE task_id = old.id;
    END;

    CREATE TABLE jobs (
        kind TEXT NOT NULL,
        key TEXT NOT NULL,
        payload BLOB NOT NULL,
        due_at INTEGER NOT NULL,
        PRIMARY KEY (kind, key)
    ) STRICT;
    CREATE INDEX jobs_by_due_at ON jobs (kind, due_at);
    INSERT INTO jobs
    SELECT CASE kind WHEN 'owed-cancels' THEN 'cancellation' WHEN 'push-due' THEN 'push' ELSE 'relay' END, key, value, 0
    FROM documents WHERE kind IN ('owed-cancels', 'push-due', 'relays');
    DELETE FROM documents WHERE kind IN ('owed-cancels', 'push-due', 'relays')
    """,
]


def migrate_schema(connection: sqlite3.Connection, path: Path) -> None:
    """Apply the pending migrations. Raises SetupError if the stored format is newer than this release."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        raise SetupError(
            f"{path} has format {version}, and this release reads up to {len(MIGRATIONS)}. Upgrade Depute."
        )
    connection.create_function("strip_head", 1, strip_head)
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
