"""Imports agent files by path."""

import os
from difflib import get_close_matches
from pathlib import Path

from depute.agent import Agent
from depute.agent_modules import import_agent_file
from depute.errors import DeputeError, SetupError, suggest_names
from depute_cli.examples import get_examples_directory
from depute_cli.exit_status import UsageError
from depute_cli.load_errors import format_load_error
from depute_cli.project import AGENTS_DIRECTORY


def get_example_path(name: str) -> Path:
    """Return the file of the example agent `name`, or raise `UsageError`."""
    paths = {path.stem: path for path in _list_agent_files(get_examples_directory())}
    if name not in paths:
        raise UsageError(f"Unknown example agent {name!r}. {suggest_names(name, paths)}")
    return paths[name]


def export_data_directory(data_directory: Path) -> None:
    """Set DEPUTE_DATA. Call this before loading agents, which store their own files in DEPUTE_DATA/<name>/."""
    os.environ["DEPUTE_DATA"] = str(data_directory.absolute())


def load_agent_from_file(reference: str) -> Agent:
    """Return the agent for a `reference` of the form FILE or FILE:NAME. NAME is an agent's name or variable name."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        file, name = reference, ""
    if name:
        agents_by_variable = _import_agents(Path(file).expanduser())
        agents_by_name = {agent.name: agent for agent in agents_by_variable.values()} | agents_by_variable
        if name not in agents_by_name:
            raise UsageError(f"{file} has no agent {name}. {suggest_names(name, agents_by_name)}")
        return agents_by_name[name]
    agents = load_file(Path(file).expanduser())
    if len(agents) > 1:
        names = ", ".join(agent.name for agent in agents)
        raise UsageError(f"{file} has several agents ({names}). Select one, as in {file}:{agents[0].name}.")
    return agents[0]


def load_file(path: Path) -> list[Agent]:
    """Return the agents in the file `path`, or raise `UsageError` if it has none."""
    agents = list(dict.fromkeys(_import_agents(path).values()))
    if not agents:
        raise UsageError(f'{path} defines no agent. Add one: agent = Agent("name", "What it does.")')
    return agents


def load_directory(directory: Path) -> list[Agent]:
    """Return the agents in the files of `directory`, or raise `UsageError` if there are none."""
    return list(load_agent_paths(directory))


def load_agent_paths(directory: Path) -> dict[Agent, Path]:
    """Map each agent in `directory` to its file. If several files import it, use the one with the fewest agents."""
    agents_by_path = {path: list(_import_agents(path).values()) for path in _list_agent_files(directory)}
    if not (agents := [agent for file_agents in agents_by_path.values() for agent in file_agents]):
        raise UsageError(f"There are no agents in {directory}. Run `depute init`, or try `depute up --demo`.")
    paths = sorted(agents_by_path, key=lambda path: len(agents_by_path[path]))
    return {agent: next(path for path in paths if agent in agents_by_path[path]) for agent in agents}


def _list_agent_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*.py") if not path.name.startswith(("_", ".", "test_", "conftest.")))


def _import_agents(path: Path) -> dict[str, Agent]:
    """Import `path`, and return its agents by variable name."""
    if path.is_dir():
        raise UsageError(f"{path} is a directory. Pass one agent's file, or run all of them with `depute up {path}`.")
    if not path.is_file():
        directories = (AGENTS_DIRECTORY, path.parent)
        candidates = {file.stem: file for directory in directories for file in _list_agent_files(directory)}
        hint = "".join(f"Did you mean {candidates[stem]}?" for stem in get_close_matches(path.stem, candidates, n=1))
        raise UsageError(f"There is no file {path}. {hint or 'Pass the Python file that defines the agent.'}")
    if path.suffix != ".py":
        raise UsageError(f"{path} is not a Python file. Pass a file whose name ends in .py.")
    try:
        module = import_agent_file(path.absolute())
    except DeputeError:
        raise
    except Exception as error:
        raise SetupError(format_load_error(error, path)) from error
    return {name: value for name, value in vars(module).items() if isinstance(value, Agent)}
