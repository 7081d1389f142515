"""Loads catalogs and labeled requests, and samples smaller networks from them."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from depute.protocol.tools import MESSAGE_SCHEMA, Tool

_CATALOG_PATH = Path(__file__).with_name("catalog.txt")
_NAME_PREFIXES = ("acme", "atlas", "falcon", "harbor", "juniper", "nimbus", "orion", "platform", "team-blue", "zephyr")
_NAME_SUFFIXES = ("agent", "api", "bot", "gateway", "hub", "mcp", "prod", "service", "tools", "worker")


class Request(NamedTuple):
    text: str
    expected: frozenset[str]
    """The ids of the right skills. It is empty if no skill is right."""
    candidates: tuple[str, ...] = ()
    """If not empty, the only skills to rank."""


@dataclass(frozen=True, slots=True)
class Dataset:
    tools: dict[str, Tool]
    """By id."""
    requests: list[Request]
    examples: dict[str, list[str]] = field(default_factory=dict)
    """Further requests for each skill id."""

    def select_half(self, *, is_held_out: bool) -> Dataset:
        """Return the dataset with the first half of its requests, which is for tuning, or with the second."""
        middle = len(self.requests) // 2
        return Dataset(self.tools, self.requests[middle:] if is_held_out else self.requests[:middle], self.examples)

    def list_expected_names(self, request: Request) -> list[str]:
        return [self.tools[tool_id].name for tool_id in request.expected if tool_id in self.tools]


def create_agent_name(number: int) -> str:
    """Return a plausible name that says nothing about the agent's skills, such as `orion-hub`."""
    series, digits = divmod(number, 100)
    return f"{_NAME_PREFIXES[digits % 10]}-{_NAME_SUFFIXES[digits // 10]}{f'-{series + 1}' if series else ''}"


def _assign_agents(skills: list[dict[str, Any]]) -> dict[str, Tool]:
    """Give each agent about four random skills, whose names differ."""
    generator, tools, names = random.Random(0), {}, set()
    for skill in skills:
        while ((agent := create_agent_name(generator.randrange(len(skills) // 4))), skill["name"]) in names:
            pass
        names.add((agent, skill["name"]))
        tools[skill["id"]] = Tool(agent, skill["name"], skill["description"], skill["input_schema"] or MESSAGE_SCHEMA)
    return tools


def _read_jsonl(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def load_dataset(directory: Path) -> Dataset:
    """Read one set of the routing data. Its requests are shuffled with a fixed seed."""
    rows = _read_jsonl(directory / "queries.jsonl")
    random.Random(0).shuffle(rows)
    examples = _read_jsonl(path) if (path := directory / "examples.jsonl").exists() else []
    return Dataset(
        _assign_agents(_read_jsonl(directory / "skills.jsonl")),
        [Request(row["query"], frozenset(row["expected"]), tuple(row.get("candidates", ()))) for row in rows],
        {row["id"]: row["examples"] for row in examples},
    )


def load_calibration_dataset() -> Dataset:
    """Read the model-labelled catalog in this directory."""
    skills, requests = [], []
    for line in _CATALOG_PATH.read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            signature, description, *texts = line.split(" | ")
            name, _, parameters = signature.removesuffix(")").partition("(")
            schema = {"type": "object", "properties": {key: {} for key in parameters.split(", ") if key}}
            skills.append({"id": name, "name": name, "description": description, "input_schema": schema})
            requests += [Request(text, frozenset([name])) for text in texts]
    return Dataset(_assign_agents(skills), requests)


def sample_networks(dataset: Dataset, size: int, request_count: int) -> Iterator[Dataset]:
    """Yield random networks of up to `size` skills, until they have `request_count` requests in all.

    Half of each network's requests have a right skill in it. The others have none, or one that was left out.
    """
    generator = random.Random(size)
    while request_count > 0:
        ids = generator.sample(list(dataset.tools), min(size, len(dataset.tools)))
        answerable = [request for request in dataset.requests if not request.expected.isdisjoint(ids)]
        unanswerable = [request for request in dataset.requests if request.expected.isdisjoint(ids)]
        count = min(len(answerable), len(unanswerable))
        requests = generator.sample(answerable, count) + generator.sample(unanswerable, count)
        request_count -= len(requests)
        yield Dataset({tool_id: dataset.tools[tool_id] for tool_id in ids}, requests)
