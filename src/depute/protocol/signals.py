"""Signals: named values that are sent to a running task."""

from typing import Annotated, Any

from pydantic import Field

from depute.protocol.base import Model
from depute.protocol.models import Id

MAX_SIGNAL_NAME_LENGTH = 200
MAX_SIGNAL_BYTES = 1024 * 1024
CALLBACKS_PATH = "/callbacks"
"""A callback URL is this path under the agent's URL, followed by the task's id and a secret."""
CALLBACK_KEY_HEADERS = ("idempotency-key", "webhook-id")
"""The request headers that can carry a callback's idempotency key. The second is that of Standard Webhooks."""


class SignalRequest(Model):
    """The request body of `POST /tasks/ID:signal`."""

    name: Annotated[str, Field(min_length=1, max_length=MAX_SIGNAL_NAME_LENGTH)]
    value: Any = None
    key: Id
    """The idempotency key, within the task and `name`."""
