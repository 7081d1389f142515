"""The options that select a client command's server and credentials."""

import asyncio
import gc
import inspect
import os
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate

from depute.client.network import Network
from depute_cli.options import DEFAULT_DATA_DIRECTORY, DataOption, TokenOption, UrlOption
from depute_cli.project import reject_project_subdirectory


@dataclass(frozen=True, slots=True)
class ConnectionOptions:
    """The values of `--url`, `--token` and `--data`. The field names are the option names."""

    url: UrlOption = None
    token: TokenOption = None
    data: DataOption = DEFAULT_DATA_DIRECTORY

    def run_with_network[T](self, operation: Callable[[Network], Awaitable[T]]) -> T:
        """Open a `Network` in a new event loop, and return the result of `operation`."""

        async def run_operation() -> T:
            async with Network(self.url, token=self.token, data=self.data) as network:
                return await operation(network)

        if not self.url and self.data == DEFAULT_DATA_DIRECTORY:
            reject_project_subdirectory(self.data)
        gc.freeze()  # collecting the imported modules at exit would take a tenth of the command's time
        return asyncio.run(run_operation())

    def format_command(self, *arguments: str) -> str:
        """Return a `depute` shell command for the same server. It never includes the token."""
        if self.url and self.url != os.environ.get("DEPUTE_URL"):
            arguments = (*arguments, "--url", self.url)
        if self.data != Path(os.environ.get("DEPUTE_DATA") or DEFAULT_DATA_DIRECTORY).expanduser():
            arguments = (*arguments, "--data", str(self.data))
        return shlex.join(["depute", *arguments])


def add_connection_options(command: Callable[Concatenate[ConnectionOptions, ...], None]) -> Callable[..., None]:
    """Add the fields of `ConnectionOptions` to `command` as options, and pass them as its first argument."""
    connection_parameters = inspect.signature(ConnectionOptions).parameters
    _, *command_parameters = inspect.signature(command).parameters.values()

    @wraps(command)
    def wrapper(**options: Any) -> None:
        command(ConnectionOptions(**{name: options.pop(name) for name in connection_parameters}), **options)

    signature = inspect.Signature([*command_parameters, *connection_parameters.values()])
    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    return wrapper
