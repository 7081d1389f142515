"""The `depute` command."""

from depute_cli.app import main

__all__ = ["main"]
