"""Prepares the keys of a restored network, whose revocation list lacks the entries since the backup."""

from contextlib import suppress
from pathlib import Path

from depute.auth.agent_identity import CREDENTIALS_FILE, AgentCredentials
from depute.auth.data_directory import read_private_file, write_private_file
from depute.auth.issuer import Issuer
from depute.auth.keystore import KEYSTORE_FILE, Keystore
from depute.errors import SetupError
from depute.protocol.base import Model


def read_intact_file[M: Model](path: Path, model: type[M]) -> M | None:
    """Parse the key file at `path`, or return None if it is missing or corrupt, as it may be before a restore."""
    with suppress(SetupError):
        return read_private_file(path, model)
    return None


def prepare_keystore(restored: Keystore, current: Keystore | None, *, keep_tokens: bool) -> Keystore:
    """Return `restored` with the later keys and revocations in `current`, if that is of the same network.

    Unless `keep_tokens` is true, a new issuer key replaces all others. Agents accept it through the rotation chain, and
    the retired keys still verify the on-behalf-of assertions of open tasks.
    """
    is_same_network = current is not None and current.network_id == restored.network_id
    keystore = restored.merge_with(current if current and is_same_network else restored).model_copy(deep=True)
    if not keep_tokens:
        old_keys = keystore.get_keys(None)
        keystore.rotate_issuer_key()
        for key in old_keys:
            keystore.retire_key(key)
    keystore.advance_version()
    return keystore.merge_with(keystore)  # drops the retired keys


def renew_credentials(issuer_directory: Path, data_directory: Path, current_directory: Path) -> None:
    """Certify the keys of the agents in `data_directory` again, so that they reject earlier tokens from their start.

    An agent's key in `current_directory` takes precedence, because the restored one may have been retired since.
    """
    issuer = Issuer(issuer_directory, create=False)
    for path in data_directory.glob(f"*/{CREDENTIALS_FILE}"):
        name = path.parent.name
        valid_keys = {key.id: key for key in issuer.keystore.get_keys(name)}
        for source in (current_directory / name / CREDENTIALS_FILE, path):
            credentials = read_intact_file(source, AgentCredentials)
            if credentials and (key := valid_keys.get(credentials.key["kid"])):
                certificate = issuer.issue_certificate(key)
                renewed = AgentCredentials(key=credentials.key, certificate=certificate, trust_state=issuer.trust_state)
                write_private_file(path, renewed)
                break


def prepare_key_files(restored_directory: Path, current_directory: Path, *, keep_tokens: bool) -> list[str]:
    """Apply `prepare_keystore` to each issuer in `restored_directory`, and return the issuers' names."""
    paths = sorted(restored_directory.glob(f"*/{KEYSTORE_FILE}"))
    for path in paths:
        current = read_intact_file(current_directory / path.parent.name / KEYSTORE_FILE, Keystore)
        keystore = prepare_keystore(Keystore.model_validate_json(path.read_bytes()), current, keep_tokens=keep_tokens)
        write_private_file(path, keystore)
        renew_credentials(path.parent, restored_directory, current_directory)
    if not paths:  # the broker is elsewhere, and may have retired a restored key
        for path in restored_directory.glob(f"*/{CREDENTIALS_FILE}"):
            restored = AgentCredentials.model_validate_json(path.read_bytes())
            newer = read_intact_file(current_directory / path.parent.name / CREDENTIALS_FILE, AgentCredentials)
            if newer and newer.trust_state.network_id == restored.trust_state.network_id:
                write_private_file(path, newer)
    return [path.parent.name for path in paths]
