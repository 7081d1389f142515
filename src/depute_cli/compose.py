"""Generates a project's compose.yaml, with a broker and one service for each agent."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path

_TEMPLATE_PATH = Path(__file__).with_name("compose.yaml.in")
# `null` and `true` are valid agent names, so a name is quoted where it is a whole YAML scalar.
_SERVICE_TEMPLATE = """\
  "{name}":
    <<: *agent
    command: {command}
    volumes: [{name}:/data/{name}]"""


def render_compose_file(paths_by_agent: Mapping[str, Path]) -> str:
    """Return the text of compose.yaml. `paths_by_agent` maps each agent's name to its Python file."""
    substitutions = {
        "@MOUNTS@": "\n".join(f"  - {name}:/data/{name}" for name in paths_by_agent),
        "@NAMES@": " ".join(paths_by_agent),
        "@VOLUMES@": "\n".join(f'  "{name}":' for name in paths_by_agent),
        "@SERVICES@": "\n\n".join(
            _SERVICE_TEMPLATE.format(name=name, command=_format_serve_command(name, path))
            for name, path in paths_by_agent.items()
        ),
    }
    text = _TEMPLATE_PATH.read_text(encoding="utf-8")
    for placeholder, value in substitutions.items():
        text = text.replace(placeholder, value)
    return text


def is_generated(content: bytes) -> bool:
    """Return whether a compose file starts with the template's header, which permits overwriting it."""
    return _TEMPLATE_PATH.read_bytes().splitlines()[0] in content.partition(b"\n")[0]


def _format_serve_command(name: str, path: Path) -> str:
    argv = ["depute", "serve", f"{path.as_posix()}:{name}", "--public-url", f"http://{name}:8000"]
    return json.dumps(shlex.join(argv).replace("$", "$$"), ensure_ascii=False)
