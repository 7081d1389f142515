"""Stores the steps of a planning loop that `depute ask` ran locally, since no agent has a task for them."""

import re
from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError

from depute.errors import DeputeError
from depute.protocol.base import Model
from depute.protocol.delegation import Step
from depute.protocol.models import generate_id

_DIRECTORY_NAME = "_asks"  # not a valid agent name, so it cannot collide with an agent's directory
_TRACE_ID = re.compile(r"ask-[\w-]+")


class AskTrace(Model):
    """The request, outcome and steps of one `depute ask`. The field names are stored keys."""

    id: str = Field(default_factory=lambda: f"ask-{generate_id()[-16:]}")
    request: str
    outcome: str = "stopped"
    steps: list[Step]

    def save(self, data_directory: Path) -> None:
        """Write the trace as a JSON file under `data_directory`, or raise `OSError`."""
        path = data_directory / _DIRECTORY_NAME / f"{self.id}.json"
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(self.to_json())

    @classmethod
    def load(cls, data_directory: Path, trace_id: str) -> Self | None:
        """Return the trace `trace_id`, or None if there is none. Raises `DeputeError` if its file is unreadable."""
        path = data_directory / _DIRECTORY_NAME / f"{trace_id.strip()}.json"
        if not (_TRACE_ID.fullmatch(trace_id.strip()) and path.is_file()):
            return None
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError, ValidationError:
            raise DeputeError(
                f"Cannot read {path} as a `depute ask` trace. Check its permissions and content."
            ) from None
