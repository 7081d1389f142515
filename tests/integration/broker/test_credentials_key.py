"""A copy of the broker's SQLite database does not reveal the credentials of external agents."""

import json
import secrets

import pytest
from joserfc import jwe
from joserfc.errors import DecodeError
from joserfc.jwk import OctKey

from depute.errors import SetupError
from depute.settings import Settings
from depute.storage.factory import open_storage
from depute_broker.external.encryption_key import KEY_FILE, EncryptionKeys
from depute_broker.external.records import ExternalAgentStore


async def test_a_key_in_the_database_is_replaced_by_a_key_file(tmp_path):
    old_key, directory, records = secrets.token_bytes(32), tmp_path / "broker", {}
    options = json.dumps({"url": "http://127.0.0.1:1", "bearer": "secret-token"})
    ciphertext = jwe.encrypt_compact({"alg": "dir", "enc": "A256GCM"}, options, OctKey.import_key(old_key))
    record = {"name": "peer", "terms": ciphertext, "origin": "http://127.0.0.1:1", "document": {}}
    async with open_storage(Settings(data=tmp_path), "broker", "directory.db") as storage:

        async def load_records():
            store = ExternalAgentStore(
                storage, EncryptionKeys(storage, directory, is_shared=False), records.__setitem__
            )
            await store.load_encryption_key()
            await store.sync()
            return records.pop("peer")

        await storage.values.put("keys", "credentials", old_key)
        await storage.values.put("outsiders", "peer", json.dumps(record).encode())
        assert [(await load_records()).options.bearer for _ in range(2)] == ["secret-token"] * 2
        stored = json.loads(await storage.values.get("outsiders", "peer"))["terms"]
        with pytest.raises(DecodeError):
            jwe.decrypt_compact(stored, OctKey.import_key(old_key))
        secret = json.loads((directory / KEY_FILE).read_text())["secret"]
        (directory / KEY_FILE).unlink()
        with pytest.raises(SetupError, match=f"{KEY_FILE}, which is missing"):
            await load_records()
    content = b"".join(path.read_bytes() for path in directory.glob("directory.db*"))
    assert stored.encode() in content
    assert old_key not in content and secret.encode() not in content
