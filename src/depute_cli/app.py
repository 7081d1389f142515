"""The command table. Only the invoked command's module is imported, so that client commands start quickly."""

import atexit
import gc
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from typer.core import TyperGroup, TyperOption

from depute.errors import suggest_names
from depute_cli.exit_status import UsageError, report_errors

_COMMANDS_BY_MODULE = {
    "demo": ["demo"],
    "init": ["init", "compose"],
    "servers": ["up", "serve", "broker"],
    "cards": ["cards", "choose"],
    "choices": ["choices"],
    "call": ["call", "result"],
    "ask": ["ask"],
    "tasks": ["tasks", "trace", "cancel", "clear"],
    "respond": ["answer", "approve", "deny"],
    "signal": ["signal"],
    "schedules": ["schedules"],
    "retry": ["retry"],
    "replay": ["replay"],
    "lint": ["lint"],
    "generate": ["generate"],
    "external": ["register", "unregister"],
    "mcp": ["mcp"],
    "keys": ["token", "keys"],
    "audit": ["audit"],
    "backup": ["backup", "restore"],
    "database": ["database"],
}
_MODULE_BY_COMMAND = {name: module for module, names in _COMMANDS_BY_MODULE.items() for name in names}


class _LazyGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_MODULE_BY_COMMAND)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _MODULE_BY_COMMAND:
            raise UsageError(f"Unknown command {cmd_name!r}. {suggest_names(cmd_name, _MODULE_BY_COMMAND)}")
        module = import_module(f"depute_cli.commands.{_MODULE_BY_COMMAND[cmd_name]}")
        command = typer.main.get_group(module.commands).commands[cmd_name]
        _bind_environment_variables(command)
        return command


def _bind_environment_variables(command: Any) -> None:
    """Give each option an environment variable: DEPUTE_PUBLIC_URL for `--public-url`."""
    for option in command.params:
        if isinstance(option, TyperOption):
            option.envvar = "DEPUTE_" + option.opts[0].removeprefix("--").replace("-", "_").upper()
    for subcommand in getattr(command, "commands", {}).values():
        _bind_environment_variables(subcommand)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(import_module("importlib.metadata").version("depute"))
        raise typer.Exit


app = typer.Typer(cls=_LazyGroup, add_completion=False, no_args_is_help=True, rich_markup_mode=None)


@app.callback()
def _accept_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run a network of typed agents, and delegate work to them. Start with `depute demo`."""


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8 in every locale
    # Most objects belong to imported modules, so frequent garbage collections, and the one at exit, free nothing.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # httpx imports its own CLI, with Click and Pygments, unless that import fails.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    with report_errors():
        typer.main.get_command(app)(prog_name="depute")
