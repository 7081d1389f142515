"""Writes client modules to a directory, or compares them with the ones in it."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from depute.codegen.module import HEADER, generate_module
from depute.codegen.names import assign_names, make_unique, to_module_name
from depute.errors import DeputeError
from depute.protocol.card import AgentCard

_HEADER_PREFIX = HEADER.partition(".")[0]


@dataclass(frozen=True, slots=True)
class ClientModule:
    """The `source` that belongs in the file `path`."""

    agent_name: str
    path: Path
    source: str


def generate_modules(cards: Iterable[AgentCard], output_directory: Path) -> list[ClientModule]:
    """Return one module for each distinct card. It is named after the card, with a number if that name is taken."""
    sources = sorted({(card.name, generate_module(card, card.name)) for card in cards})
    module_names = assign_names((agent_name for agent_name, _ in sources), convert=to_module_name)
    used_names, modules = set(module_names.values()), list[ClientModule]()
    for agent_name, source in sources:
        name = module_names.pop(agent_name, None) or make_unique(to_module_name(agent_name), used_names)
        used_names.add(name)
        modules.append(ClientModule(agent_name, output_directory / f"{name}.py", source))
    return modules


def write_modules(modules: Sequence[ClientModule], output_directory: Path) -> list[Path]:
    """Write the modules that differ from their files, and return those paths. An empty directory becomes a package.

    Raises:
        DeputeError: A file is not a generated client of the same agent. Nothing was written.
        OSError: A file cannot be read or written.
    """
    changed_modules = [module for module in modules if _read_generated_source(module.path) != module.source]
    for module in changed_modules:
        if conflict := _describe_conflict(module):
            raise DeputeError(f"Nothing was written: {module.path} {conflict}. Move it, or use another --output.")
    output_directory.mkdir(parents=True, exist_ok=True)
    if not any(output_directory.iterdir()):
        (output_directory / "__init__.py").touch()
    for module in changed_modules:
        # An interrupted write must not leave a file without its header, which would never be overwritten.
        temporary_path = module.path.with_name(f".{module.path.name}.depute-tmp")
        temporary_path.write_text(module.source, encoding="utf-8", newline="\n")
        temporary_path.replace(module.path)
    return [module.path for module in changed_modules]


def describe_drift(module: ClientModule) -> list[str]:
    """Return how the file of `module` differs from it. Layout, comments and imports do not count."""
    if (stored_source := _read_generated_source(module.path)) == module.source:
        return []
    if conflict := _describe_conflict(module):
        return [f"the file {conflict}"]
    if stored_source is None:
        return ["the file is missing"]
    if not (stored := _index_statements(stored_source)):
        return ["the file is not a valid client module"]
    expected = _index_statements(module.source)
    return [
        f"{label} was {'added' if label not in stored else 'removed' if label not in expected else 'changed'}"
        for label in expected | stored
        if stored.get(label) != expected.get(label)
    ]


def find_orphaned_files(modules: Sequence[ClientModule], output_directory: Path) -> list[Path]:
    """Return the generated files in `output_directory` that belong to none of `modules`."""
    paths = set(output_directory.glob("*.py")) - {module.path for module in modules}
    return sorted(path for path in paths if _read_generated_source(path))


def _read_generated_source(path: Path) -> str | None:
    source = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    return source if source.startswith(_HEADER_PREFIX) else None


def _describe_conflict(module: ClientModule) -> str | None:
    if (source := _read_generated_source(module.path)) is None:
        return "was not written by `depute generate`" if module.path.exists(follow_symlinks=False) else None
    for statement in _parse_statements(source):
        for member in statement.body if isinstance(statement, ast.ClassDef) else ():
            match member:
                case ast.Assign([ast.Name("_default_agent")], ast.Constant(name)) if name != module.agent_name:
                    return f"is the client of the agent {name!r}, not of {module.agent_name!r}"
    return None


def _parse_statements(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except SyntaxError, ValueError:  # such as a merge conflict
        return []


def _index_statements(source: str) -> dict[str, list[str]]:
    """Group the module's syntax by the skill or type that it belongs to."""
    index: dict[str, list[str]] = {}
    label = "the module's preamble"
    for statement in _parse_statements(source):
        parts: list[tuple[str, ast.AST]]
        match statement:
            case ast.ImportFrom():
                continue  # they follow from the rest
            case ast.ClassDef(name, bases, body=body):
                label = f"class {name}"
                parts = [(_label_member(member) or label, member) for member in (*bases, *body)]
            case ast.TypeAlias(ast.Name(name)):
                parts = [(label := f"type {name}", statement)]
            case ast.Assign([ast.Name("SKILL_DIGESTS")], ast.Dict(keys, values)):
                entries = zip(keys, values, strict=True)
                parts = [(f"skill {key.value!s}", value) for key, value in entries if isinstance(key, ast.Constant)]
            case _:
                parts = [(label, statement)]
        for part_label, node in parts:
            index.setdefault(part_label, []).append(ast.dump(node))
    return index


def _label_member(member: ast.AST) -> str | None:
    return f"skill {member.name}" if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef) else None
