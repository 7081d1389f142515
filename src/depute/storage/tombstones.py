"""Removes a task's content from the head that outlives it."""

from pydantic_core import from_json, to_json

from depute.storage.checksums import append_checksum, get_checksum, has_wrong_checksum

_CONTENT_KEYS = {"call": ("statement", "trace"), "status": ("message",), "standing": ("waits",)}
"""The stored keys that can contain arguments, error text or credentials, by the object that has them."""
_APPROVAL_CONTENT_KEYS = ("decisions", "editedArguments")


def strip_head(head: bytes) -> bytes:
    """Return `head` without the fields that a tombstone must not keep."""
    try:
        document = from_json(head)
    except ValueError:  # one damaged head must not block the deletion of other tasks
        return head
    for section, keys in _CONTENT_KEYS.items():
        for key in keys:
            (document.get(section) or {}).pop(key, None)
    if isinstance(approval := (document.get("standing") or {}).get("approval"), dict):
        for key in _APPROVAL_CONTENT_KEYS:
            approval.pop(key, None)
    stripped, checksum = to_json(document), get_checksum(head)
    # A damaged head keeps its checksum, so that the tombstone fails verification too.
    return append_checksum(stripped) if checksum and not has_wrong_checksum(head) else stripped + checksum
