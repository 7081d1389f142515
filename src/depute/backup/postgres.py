"""Quarantines a PostgreSQL database that its own tools have restored."""

from pathlib import Path

from pydantic import SecretStr

from depute.auth.data_directory import write_private_file
from depute.auth.keystore import KEYSTORE_FILE, Keystore
from depute.backup.keys import prepare_keystore, read_intact_file, renew_credentials
from depute.backup.restore import RestoreReport
from depute.engine.quarantine import quarantine_store
from depute.server.issuer_keys import KEYS_DOCUMENT
from depute.storage.interfaces import Storage
from depute.storage.postgres.backend import open_schema
from depute.storage.postgres.restoring import release_restored_schemas


async def quarantine_database(
    url: SecretStr, data_directory: Path, operator: str, agent_names: list[str], *, keep_tokens: bool
) -> RestoreReport:
    """Quarantine the open tasks in the database at `url`, and replace its issuer keys. Repeating it is safe.

    Args:
        data_directory: Its key files are merged with the database's keys, and updated.
        operator: Who restored the database, for the audit log.
        agent_names: The agents whose schemas were restored, or an empty list for all schemas.
        keep_tokens: Keep the issuer's keys, and thereby the tokens that they signed.

    Raises:
        SetupError: The database is unreachable, a server is connected to it, or it has no such schema.
    """
    report = RestoreReport()
    for database in await release_restored_schemas(url, agent_names):
        async with open_schema(database) as storage:
            report.quarantined_counts[database.schema] = await quarantine_store(storage, operator, None)
            if stored := await storage.values.get(*KEYS_DOCUMENT):
                await _prepare_keys(storage, Keystore.model_validate_json(stored), data_directory, keep_tokens)
                report.issuer_names.append(database.schema)
    return report


async def _prepare_keys(storage: Storage, restored: Keystore, data_directory: Path, keep_tokens: bool) -> None:
    copies = {
        path: keystore
        for path in data_directory.glob(f"*/{KEYSTORE_FILE}")
        if (keystore := read_intact_file(path, Keystore)) and keystore.network_id == restored.network_id
    }
    prepared = prepare_keystore(restored, next(iter(copies.values()), None), keep_tokens=keep_tokens)
    await storage.values.put(*KEYS_DOCUMENT, prepared.to_json())
    for path in copies:
        write_private_file(path, prepared)
        renew_credentials(path.parent, data_directory, data_directory)
