"""The `demo` command."""

import typer

commands = typer.Typer(rich_markup_mode=None)


@commands.command("demo")
def start_demo() -> None:
    """Run one expense claim through six example agents.

    Without the extra `demo`, this installs the agents' packages in a temporary environment, and deletes it afterward.
    """
    from depute_cli.demo import run_demo

    run_demo()
