"""Builders of A2A request bodies."""

import uuid


def build_send_params(skill, data, *, configuration=None, **fields):
    """Return SendMessage params that call `skill` with the arguments `data`. `fields` override the message's."""
    message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"data": data}]}
    return {"message": message | {"metadata": {"skillId": skill}} | fields, "configuration": configuration}
