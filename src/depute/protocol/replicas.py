"""The directory messages that concern an agent's replicas."""

from typing import Annotated

from pydantic import Field

from depute.protocol.base import Model
from depute.protocol.directory import Directory


class ReplicaIdentity(Model):
    """The body of a heartbeat or a deregistration. It is self-contained, since any broker replica may receive it."""

    replica: Annotated[str, Field(min_length=1, max_length=64)]
    """An id that is unique to the process. Replicas may share an address."""
    address: Annotated[str, Field(max_length=2048, pattern=r"^https?://[^\s/]+\S*$")]
    task_revision: int | None = None
    """It changes whenever the replica has changed a task. Release 0.1.0 sends none, and has no change feed."""


class ReplicaDirectory(Directory):
    """The directory with the address of every replica."""

    addresses: dict[str, list[str]] = Field(default={})
    """The addresses of each agent that has more than one. Only agents receive this field."""
