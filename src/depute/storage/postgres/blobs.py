"""`BlobStore` for PostgreSQL. It is the default there, because replicas may share no directory."""

from depute.storage.postgres.database import PostgresDatabase

_HAS_PREFIX = "key >= $1 AND key < $1 || chr(127)"
_DELETE = f"DELETE FROM blobs WHERE key = ANY(ARRAY(SELECT key FROM blobs WHERE {_HAS_PREFIX} LIMIT 16)) RETURNING 1"


class PostgresBlobStore:
    """Implements `BlobStore` on the table `blobs`. A key determines its content, so writes need no fencing."""

    def __init__(self, database: PostgresDatabase) -> None:
        self._database = database

    async def put(self, key: str, content: bytes) -> None:
        await self._database.fetch_rows("INSERT INTO blobs VALUES ($1, $2) ON CONFLICT DO NOTHING", key, content)

    async def get(self, key: str) -> bytes | None:
        rows = await self._database.fetch_rows("SELECT content FROM blobs WHERE key = $1", key)
        return rows[0][0] if rows else None

    async def list_keys(self, prefix: str) -> list[str]:
        return [key for (key,) in await self._database.fetch_rows(f"SELECT key FROM blobs WHERE {_HAS_PREFIX}", prefix)]

    async def delete_prefix(self, prefix: str) -> None:
        while await self._database.fetch_rows(_DELETE, prefix):  # in batches, to stay within the statement timeout
            pass
