"""The tables in PostgreSQL. A released migration is never edited: add the next one."""

import asyncpg

from depute.errors import SetupError
from depute.storage.postgres.database import DATABASE_ERRORS, PostgresDatabase, begin_transaction, describe_error
from depute.storage.tombstones import strip_head

MIGRATIONS = [
    """
    -- The time by which leases are judged. It moves only while replicas reach the database.
    CREATE TABLE clock (seconds float8 NOT NULL, moved timestamptz NOT NULL);
    INSERT INTO clock VALUES (0, now());

    -- Each write holds its replica's (id, turn) FOR KEY SHARE. So deleting the row, or changing
    -- its turn, waits for the writes under way and refuses all later ones.
    CREATE TABLE replicas (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        turn bigint NOT NULL DEFAULT 0,
        renewed float8 NOT NULL,
        UNIQUE (id, turn)
    );

    CREATE TABLE tasks (
        id text COLLATE "C" PRIMARY KEY,
        owner text COLLATE "C" NOT NULL,
        context_id text COLLATE "C" NOT NULL,
        state text COLLATE "C" NOT NULL,
        updated bigint NOT NULL,
        head bytea NOT NULL,
        start integer NOT NULL,
        entries bytea NOT NULL,
        leaves_stub boolean NOT NULL,
        replica bigint  -- NULL once the task has ended, and 0 while it is open and nobody runs it
    );
    CREATE INDEX tasks_by_state ON tasks (state, updated, id);
    CREATE INDEX tasks_by_owner ON tasks (owner, state, updated, id);
    CREATE INDEX tasks_by_context ON tasks (context_id, updated);
    CREATE INDEX tasks_by_replica ON tasks (replica) WHERE replica IS NOT NULL;

    CREATE FUNCTION orphan_tasks() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$ BEGIN
        UPDATE tasks SET replica = 0 WHERE replica = old.id;
        RETURN NULL;
    END $$;
    CREATE TRIGGER orphan_tasks AFTER DELETE ON replicas FOR EACH ROW EXECUTE FUNCTION orphan_tasks();

    -- A task's row holds its newest entries and this table the earlier ones, so a save is one statement.
    CREATE TABLE log (
        task text COLLATE "C" NOT NULL,
        start integer NOT NULL,
        entries bytea NOT NULL,
        PRIMARY KEY (task, start)
    );
    CREATE FUNCTION keep_entries() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$ BEGIN
        INSERT INTO log VALUES (old.id, old.start, old.entries);
        RETURN NULL;
    END $$;
    CREATE TRIGGER keep_entries AFTER UPDATE ON tasks FOR EACH ROW WHEN (new.start > old.start)
        EXECUTE FUNCTION keep_entries();

    -- Each connection counts in rows of its own, so that none waits for another. The truth is their sum.
    CREATE TABLE counts (
        owner text COLLATE "C" NOT NULL,
        state text COLLATE "C" NOT NULL,
        backend integer NOT NULL,
        tasks bigint NOT NULL,
        PRIMARY KEY (owner, state, backend)
    ) WITH (fillfactor = 50);
    CREATE FUNCTION count_new() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$ BEGIN
        INSERT INTO counts SELECT owner, state, pg_backend_pid(), count(*) FROM came GROUP BY 1, 2
        ON CONFLICT (owner, state, backend) DO UPDATE SET tasks = counts.tasks + excluded.tasks;
        RETURN NULL;
    END $$;
    CREATE TRIGGER count_new AFTER INSERT ON tasks REFERENCING NEW TABLE AS came EXECUTE FUNCTION count_new();
    CREATE FUNCTION count_moved() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$ BEGIN
        INSERT INTO counts SELECT owner, state, pg_backend_pid(), sum(step)
        FROM (SELECT owner, state, 1 AS step FROM came UNION ALL SELECT owner, state, -1 FROM went) AS steps
        GROUP BY 1, 2 HAVING sum(step) != 0
        ON CONFLICT (owner, state, backend) DO UPDATE SET tasks = counts.tasks + excluded.tasks;
        RETURN NULL;
    END $$;
    CREATE TRIGGER count_moved AFTER UPDATE ON tasks REFERENCING NEW TABLE AS came OLD TABLE AS went
        EXECUTE FUNCTION count_moved();

    CREATE TABLE stubs (
        id text COLLATE "C" PRIMARY KEY,
        updated bigint NOT NULL,
        head bytea NOT NULL
    );
    CREATE INDEX stubs_by_age ON stubs (updated);

    -- A key may be longer than an index entry can be, so the index has its beginning and its hash.
    CREATE TABLE documents (
        kind text COLLATE "C" NOT NULL,
        key bytea NOT NULL,
        value bytea NOT NULL,
        task_id text COLLATE "C",
        replica bigint NOT NULL DEFAULT 0,  -- the last to write it, which may be gone
        stem bytea GENERATED ALWAYS AS (substr(key, 1, 256)) STORED,
        digest bytea GENERATED ALWAYS AS (sha256(key)) STORED,
        PRIMARY KEY (kind, stem, digest)
    );
    CREATE INDEX documents_by_task ON documents (task_id) WHERE task_id IS NOT NULL;

    CREATE FUNCTION forget_deleted() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$ BEGIN
        INSERT INTO counts SELECT owner, state, pg_backend_pid(), -count(*) FROM went GROUP BY 1, 2
        ON CONFLICT (owner, state, backend) DO UPDATE SET tasks = counts.tasks + excluded.tasks;
        DELETE FROM log WHERE task = ANY(ARRAY(SELECT id FROM went));
        DELETE FROM documents WHERE task_id = ANY(ARRAY(SELECT id FROM went));
        INSERT INTO stubs SELECT id, updated, head FROM went WHERE leaves_stub ON CONFLICT DO NOTHING;
        RETURN NULL;
    END $$;
    CREATE TRIGGER forget_deleted AFTER DELETE ON tasks REFERENCING OLD TABLE AS went EXECUTE FUNCTION forget_deleted();

    CREATE TABLE mail (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        task_id text COLLATE "C" NOT NULL,
        command bytea NOT NULL,
        expires timestamptz NOT NULL,
        taker bigint,
        reply bytea
    );
    """,
    """
    -- After these renames a running format 1 replica can neither write nor renew its lease, so its tasks are
    -- taken over. The tables are locked in the order in which its statements lock them.
    ALTER TABLE mail RENAME TO commands;
    ALTER TABLE commands RENAME taker TO claimed_by;
    ALTER TABLE commands RENAME reply TO response;
    ALTER TABLE replicas RENAME turn TO fencing_token;
    ALTER TABLE replicas RENAME renewed TO renewed_at;

    ALTER TABLE tasks RENAME leaves_stub TO leaves_tombstone;
    -- unhashed_owner is set on a suspended task whose owner column holds a hash.
    ALTER TABLE tasks ADD wake_at bigint, ADD wait_label text COLLATE "C", ADD unhashed_owner bytea;
    ALTER TABLE tasks ADD approver_scopes text COLLATE "C";
    CREATE INDEX tasks_by_approver_scopes ON tasks (approver_scopes, state, updated) WHERE approver_scopes IS NOT NULL;
    DROP INDEX tasks_by_replica;
    CREATE INDEX tasks_by_replica ON tasks (replica, wake_at NULLS FIRST) WHERE replica IS NOT NULL;
    -- A suspended task keeps the id of its deleted replica until it is claimed, because there may be too many of
    -- them for one statement.
    CREATE OR REPLACE FUNCTION orphan_tasks() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$ BEGIN
        UPDATE tasks SET replica = 0 WHERE replica = old.id AND wake_at IS NULL;
        RETURN NULL;
    END $$;

    -- The change feed reads the tasks by the transaction that last changed their head.
    ALTER TABLE tasks ADD change bigint NOT NULL DEFAULT 0;
    ALTER TABLE tasks ALTER change SET DEFAULT pg_current_xact_id()::text::bigint;
    CREATE INDEX tasks_by_change ON tasks (change, id);
    CREATE FUNCTION number_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        new.change := pg_current_xact_id()::text::bigint;
        RETURN new;
    END $$;
    CREATE TRIGGER number_change BEFORE UPDATE OF head ON tasks FOR EACH ROW WHEN (new.head != old.head)
        EXECUTE FUNCTION number_change();

    -- A deleting statement inserts the stripped head first. The insert here covers every other deletion.
    ALTER TABLE stubs RENAME TO tombstones;
    CREATE OR REPLACE FUNCTION forget_deleted() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
    BEGIN
        INSERT INTO counts SELECT owner, state, pg_backend_pid(), -count(*) FROM went GROUP BY 1, 2
        ON CONFLICT (owner, state, backend) DO UPDATE SET tasks = counts.tasks + excluded.tasks;
        DELETE FROM log WHERE task = ANY(ARRAY(SELECT id FROM went));
        DELETE FROM documents WHERE task_id = ANY(ARRAY(SELECT id FROM went));
        INSERT INTO tombstones SELECT id, updated, head FROM went WHERE leaves_tombstone ON CONFLICT DO NOTHING;
        RETURN NULL;
    END $$;

    -- The claims on skills' concurrency permits. They end with their replica, so `database copy` has none to carry.
    CREATE TABLE permits (
        skill text COLLATE "C" NOT NULL,
        replica bigint NOT NULL,
        id bigint NOT NULL,
        may_preempt boolean NOT NULL,
        is_preemptible boolean NOT NULL,
        is_granted boolean NOT NULL DEFAULT false,
        position bigint GENERATED ALWAYS AS IDENTITY,
        PRIMARY KEY (skill, replica, id)
    );
    -- A function, because each statement after the lock needs a new snapshot, and a transaction of several round
    -- trips would let a frozen process keep the lock.
    CREATE FUNCTION sync_permits(
        own_replica bigint, skill_name text, capacity bigint,
        ids bigint[], may_preempt_flags boolean[], preemptible_flags boolean[], channel text, topic text
    ) RETURNS bigint[] LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
    DECLARE
        free_count bigint;
        request record;
    BEGIN
        PERFORM pg_advisory_xact_lock(hashtextextended(channel || ' ' || topic, 0));
        DELETE FROM permits WHERE skill = skill_name AND (
            (replica = own_replica AND id != ALL(ids)) OR NOT EXISTS (SELECT FROM replicas WHERE replicas.id = replica)
        );
        INSERT INTO permits (skill, replica, id, may_preempt, is_preemptible)
        SELECT skill_name, own_replica, * FROM unnest(ids, may_preempt_flags, preemptible_flags)
        ON CONFLICT (skill, replica, id) DO UPDATE SET is_preemptible = excluded.is_preemptible
            WHERE permits.is_preemptible != excluded.is_preemptible;
        SELECT capacity - count(*) INTO free_count FROM permits WHERE skill = skill_name AND is_granted;
        FOR request IN
            SELECT * FROM permits WHERE skill = skill_name AND NOT is_granted AND NOT is_preemptible ORDER BY position
        LOOP
            IF free_count > 0 THEN
                free_count := free_count - 1;
            ELSE
                CONTINUE WHEN NOT request.may_preempt;
                UPDATE permits SET is_granted = false WHERE skill = skill_name AND position = (
                    SELECT max(position) FROM permits WHERE skill = skill_name AND is_granted AND is_preemptible
                );
                EXIT WHEN NOT FOUND;
            END IF;
            UPDATE permits SET is_granted = true
            WHERE skill = skill_name AND replica = request.replica AND id = request.id;
            IF request.replica != own_replica THEN
                PERFORM pg_notify(channel, topic);
            END IF;
        END LOOP;
        RETURN ARRAY(SELECT id FROM permits WHERE skill = skill_name AND replica = own_replica AND is_granted);
    END $$;

    CREATE TABLE blobs (key text COLLATE "C" PRIMARY KEY, content bytea NOT NULL);
    ALTER TABLE blobs ALTER content SET STORAGE EXTERNAL;  -- compression would cost more than the write

    -- A save that is repeated after a failure begins with the entries of the earlier one, which may have committed.
    ALTER TABLE tasks ADD audit bytea;
    CREATE TABLE audit_outbox (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        entries bytea NOT NULL,
        superseded_entries bytea
    );
    CREATE FUNCTION enqueue_audit() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$ BEGIN
        INSERT INTO audit_outbox (entries, superseded_entries)
        VALUES (new.audit, CASE WHEN new.start = old.start THEN old.audit END);
        RETURN NULL;
    END $$;
    CREATE TRIGGER enqueue_audit AFTER INSERT OR UPDATE OF audit ON tasks FOR EACH ROW WHEN (new.audit IS NOT NULL)
        EXECUTE FUNCTION enqueue_audit();
    CREATE TABLE audit (
        sequence bigint PRIMARY KEY,
        sort_time bigint NOT NULL,
        content_time bigint NOT NULL,
        record bytea NOT NULL,
        content bytea
    );
    CREATE INDEX audit_by_time ON audit (sort_time, sequence);
    CREATE INDEX audit_by_content_time ON audit (content_time) WHERE content IS NOT NULL;

    CREATE TABLE jobs (
        kind text COLLATE "C" NOT NULL,
        key bytea NOT NULL,
        payload bytea NOT NULL,
        due_at bigint NOT NULL,
        replica bigint NOT NULL DEFAULT 0,  -- 0 while the job is orphaned
        digest bytea GENERATED ALWAYS AS (sha256(key)) STORED,
        PRIMARY KEY (kind, digest)
    );
    CREATE INDEX jobs_by_replica ON jobs (replica, kind, due_at);
    CREATE FUNCTION orphan_jobs() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$ BEGIN
        UPDATE jobs SET replica = 0 WHERE replica = old.id;
        RETURN NULL;
    END $$;
    CREATE TRIGGER orphan_jobs AFTER DELETE ON replicas FOR EACH ROW EXECUTE FUNCTION orphan_jobs();
    INSERT INTO jobs
    SELECT CASE kind WHEN 'owed-cancels' THEN 'cancellation' WHEN 'push-due' THEN 'push' ELSE 'relay' END,
        key, value, 0, coalesce((SELECT id FROM replicas WHERE id = replica), 0)
    FROM documents WHERE kind IN ('owed-cancels', 'push-due', 'relays');
    DELETE FROM documents WHERE kind IN ('owed-cancels', 'push-due', 'relays');
    ALTER TABLE documents DROP replica
    """,
]


async def migrate_schema(connection: asyncpg.Connection, database: PostgresDatabase) -> None:
    """Apply the pending migrations. Raises SetupError if the stored format is newer than this release."""
    schema = database.schema
    try:
        async with begin_transaction(connection):
            await connection.execute("SET LOCAL statement_timeout = 0")
            await connection.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", schema)
            # All other replicas queue behind a change that waits for a table, and a frozen one may hold it for good.
            await connection.execute("SET LOCAL lock_timeout = '3s'")
            # Checked first, because a role that owns its schema may lack the privilege to create one.
            if not await connection.fetchval("SELECT 1 FROM pg_namespace WHERE nspname = $1", schema):
                await connection.execute(f"CREATE SCHEMA {schema}")
            await connection.execute(f"CREATE TABLE IF NOT EXISTS {schema}.migrations (version integer PRIMARY KEY)")
            version = await connection.fetchval("SELECT coalesce(max(version), 0) FROM migrations")
            if version > len(MIGRATIONS):
                raise SetupError(
                    f"The schema {schema} in {database.address} has format {version}, "
                    f"and this release reads up to {len(MIGRATIONS)}. Upgrade Depute."
                )
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                await connection.execute(f"{script}; INSERT INTO migrations VALUES ({number})")
                if number == 2:
                    await _strip_tombstones(connection)
    except DATABASE_ERRORS as error:
        raise SetupError(f"Cannot set up the schema {schema} in {database.address}: {describe_error(error)}") from None


async def _strip_tombstones(connection: asyncpg.Connection) -> None:
    """Remove the task content that format 1 kept in tombstones."""
    sql, last_id = "SELECT id, head FROM tombstones WHERE id > $1 ORDER BY id LIMIT 1000", ""
    while rows := await connection.fetch(sql, last_id):
        changes = [(task_id, stripped) for task_id, head in rows if (stripped := strip_head(head)) != head]
        await connection.executemany("UPDATE tombstones SET head = $2 WHERE id = $1", changes)
        last_id = rows[-1][0]
