"""The commands, grouped by module. Each module registers them on a Typer application named `commands`."""
