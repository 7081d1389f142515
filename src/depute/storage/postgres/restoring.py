"""Finds the schemas of a restored database, and ends the leases that were restored with them."""

import asyncio

import asyncpg
from pydantic import SecretStr

from depute.errors import SetupError
from depute.storage.postgres.database import (
    DATABASE_ERRORS,
    PostgresDatabase,
    begin_transaction,
    describe_error,
    get_schema_name,
)
from depute.storage.postgres.lease import LEASE_SECONDS

_LIST_SCHEMAS = r"""
    SELECT schemaname FROM pg_tables WHERE schemaname ~ '^depute_[a-z0-9_$]+$' AND tablename = 'replicas' ORDER BY 1
"""
# A replica keeps one connection open for its lease, and by default names it after its schema.
_LIST_CONNECTED = """
    SELECT DISTINCT application_name FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = ANY($1) AND pid != pg_backend_pid() ORDER BY 1
"""
_RENEWAL_WAIT_SECONDS = 2.5
_RENEWAL_POLL_COUNT = 10


async def release_restored_schemas(url: SecretStr, agent_names: list[str]) -> list[PostgresDatabase]:
    """Delete the leases and commands in the schemas of `agent_names`, or in all if it is empty, and return those.

    Raises:
        SetupError: The database is unreachable, a server is connected to a schema, or a schema does not exist.
    """
    database = PostgresDatabase(url, "restore")
    connection = await database.connect_at_startup()
    try:
        existing = [schema for (schema,) in await connection.fetch(_LIST_SCHEMAS)]
        schemas = [get_schema_name(name) for name in dict.fromkeys(agent_names)] or existing
        if (missing := set(schemas).difference(existing)) or not schemas:
            raise SetupError(f"{database.address} has no schema {min(missing, default='of Depute')}. Restore it first.")
        if connected := await _list_schemas_in_use(connection, schemas):
            raise SetupError(
                f"A server is using {', '.join(connected)} in {database.address}. Stop every replica first."
            )
        async with begin_transaction(connection):
            await connection.execute("SET LOCAL statement_timeout = 0")
            for schema in schemas:
                # A restored command, such as an approval, must not be applied later. Format 1 has the table `mail`.
                has_commands = await connection.fetchval("SELECT to_regclass($1) IS NOT NULL", f"{schema}.commands")
                await connection.execute(
                    f"DELETE FROM {schema}.replicas; DELETE FROM {schema}.{'commands' if has_commands else 'mail'}"
                )
    except DATABASE_ERRORS as error:
        raise SetupError(f"Cannot prepare the database {database.address}: {describe_error(error)}") from None
    finally:
        connection.terminate()
    databases = [PostgresDatabase(url, schema) for schema in schemas]
    for database, schema in zip(databases, schemas, strict=True):
        database.schema = schema  # a hashed name cannot be converted back to the agent's name
    return databases


async def _list_schemas_in_use(connection: asyncpg.Connection, schemas: list[str]) -> list[str]:
    """A replica behind a pooler, or with its own `application_name`, is recognized by its lease renewals."""
    if connected := [name for (name,) in await connection.fetch(_LIST_CONNECTED, schemas)]:
        return connected
    sql = " UNION ALL ".join(
        f"SELECT '{schema}', moved FROM {schema}.clock WHERE EXISTS (TABLE {schema}.replicas)"
        f" AND moved > now() - interval '{LEASE_SECONDS} s'"
        for schema in schemas
    )
    if not (renewals := {(schema, time) for schema, time in await connection.fetch(sql)}):
        return []
    renewed_schemas: list[str] = []
    for _ in range(_RENEWAL_POLL_COUNT):
        await asyncio.sleep(_RENEWAL_WAIT_SECONDS / _RENEWAL_POLL_COUNT)
        rows = await connection.fetch(sql)
        renewed_schemas = sorted(schema for schema, time in rows if (schema, time) not in renewals)
        if len(renewed_schemas) >= len(renewals):
            break
    return renewed_schemas
