"""`init` and `compose`."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from depute.errors import SetupError
from depute_cli.compose import compose_file, is_ours
from depute_cli.options import DEFAULT_DATA, Data
from depute_cli.project import AGENTS, require_folder
from depute_cli.terminal import note

_STARTER = Path(__file__).parent.parent / "starter"
# A new Git repository often has these two, and the project works without ours.
_MAY_BE_THEIRS = {
    "README.md": "Your README.md is kept.",
    ".gitignore": "Your .gitignore is kept. Add .depute/ and .env to it, since they hold keys.",
}

commands = typer.Typer(rich_markup_mode=None)


@commands.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put it.")] = Path()) -> None:
    """Make a starter project with one agent."""
    from depute_cli.wheel import installed_wheel

    folder = folder.expanduser()
    wheel_name, wheel = installed_wheel()
    files = {f"vendor/{wheel_name}": wheel, "compose.yaml": compose_file({"notes": AGENTS / "notes.py"}).encode()}
    # The templates' names keep them from being taken for this project's own code and settings.
    for template in sorted(_STARTER.rglob("*.in")):
        name = re.sub("^dot-", ".", template.relative_to(_STARTER).as_posix().removesuffix(".in"))
        files[name] = template.read_bytes().replace(b"@WHEEL@", wheel_name.encode())
    try:
        taken = [name for name in files if (folder / name).exists() or (folder / name).is_symlink()]
        if set(taken) - _MAY_BE_THEIRS.keys():
            raise SetupError(f"{folder.absolute()} already has {', '.join(taken)}. Nothing was written.")
        for name in taken:
            del files[name]
            note(_MAY_BE_THEIRS[name], style="yellow")
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise SetupError(f"Cannot write {error.filename} ({error.strerror}). Give another folder.") from None
    going = "" if folder.samefile(".") else f"  cd {shlex.quote(str(folder))}\n"
    note(f"Made a project in {folder.absolute()}. Next:\n\n{going}  depute up --reload\n")
    note("and in another terminal, in the same folder:\n\n  depute call notes.count_words text='Hello, world'")


@commands.command()
def compose(data: Data = DEFAULT_DATA) -> None:
    """Write compose.yaml, with a service for each agent in ./agents."""
    from depute_cli.loading import export_data_folder, files_of_agents

    require_folder(AGENTS)
    path = Path("compose.yaml").absolute()
    if not Path("Dockerfile").is_file():
        raise SetupError("There is no Dockerfile here. `depute init` writes one, and keeps your agents.")
    export_data_folder(data)
    files: dict[str, Path] = {}
    for agent, file in files_of_agents(AGENTS).items():
        if agent.name in files:
            raise SetupError(f"Two agents are called {agent.name}, in {files[agent.name]} and {file}. Rename one.")
        files[agent.name] = file
    try:
        if path.exists() and not is_ours(path.read_bytes()):
            raise SetupError("compose.yaml was not written by this command, so it is kept. Move it away first.")
        path.write_text(compose_file(files), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"Cannot write compose.yaml ({error.strerror}).") from None
    note(f"Wrote compose.yaml, with {', '.join(files)}. Next:\n\n  docker compose up --build --wait --remove-orphans")
