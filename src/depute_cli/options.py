"""Options and arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_DATA_DIRECTORY = Path(".depute")

DataOption = Annotated[
    Path,
    typer.Option(metavar="DIR", callback=lambda path: path.expanduser(), help="The local server's data directory."),
]
UrlOption = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="The URL of a broker or agent. Default: the local server.")
]
TokenOption = Annotated[
    str | None, typer.Option("--token", metavar="TOKEN", help="The bearer token. Default: the local user's.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
NoWaitOption = Annotated[bool, typer.Option("--no-wait", help="Print the task's id, and do not wait for its result.")]
OutputOption = Annotated[Path | None, typer.Option(metavar="DIR", help="Save the result's files in this directory.")]
InputOption = Annotated[
    str | None, typer.Option("--input", metavar="FILE", help="A JSON file, - for stdin, or an inline JSON object.")
]
ContextOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="Context for the task and its descendants: pairs, or one JSON object."),
]
TaskIdArgument = Annotated[str, typer.Argument(metavar="ID", help="A task's id, as `depute tasks` lists it.")]
KeepTokensOption = Annotated[
    bool, typer.Option("--keep-tokens", help="Keep earlier tokens valid. One revoked after the backup may work again.")
]
