"""Coverage-guided fuzzing with atheris: `python -m fuzz.parsers TARGET [LIBFUZZER_OPTIONS]`."""

import asyncio
import json
import random
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlencode

import atheris
from pydantic_core import to_json

with atheris.instrument_imports(include=["depute", "depute_broker"]):
    from depute.engine.execution.a2a_proxy import create_a2a_proxy_skill
    from depute.engine.resolution.argument_resolver import ArgumentResolver
    from depute.errors import DeputeError
    from depute.protocol.card_reader import parse_card
    from depute.protocol.directory import DirectoryEntry
    from depute.protocol.errors import InvalidParams
    from depute.protocol.models import Message, Part, Role
    from depute.protocol.rest import ROUTES
    from depute.protocol.tools import extract_tools
    from depute.remote.agent_client import AgentClient, AgentEndpoint
    from depute.skills.export import Format, export
    from depute.transport.http import HttpClient
    from depute.transport.limits import Limits
    from depute.transport.negotiation import select_binding
    from depute_broker.external.proxy_card import define_proxy
    from fuzz import seeds
    from fuzz.error_log import ErrorCollector
    from fuzz.isolation import restrict_network
    from fuzz.target import agent


class InProcessServer:
    """Calls the real application and store through ASGI, so that they run on the thread that atheris traces."""

    def __init__(self, data_directory: Path) -> None:
        self._app = agent.app(
            data=data_directory, anonymous=True, wait_expiry=600, max_open_tasks=10**6, max_open_per_caller=10**6
        )
        self._loop, self._errors, self._task_id = asyncio.new_event_loop(), ErrorCollector(), b""
        self._lifespan = self._app.state.service.run()
        self._loop.run_until_complete(self._lifespan.__aenter__())
        self._call_count = 0

    def _get_waiting_task_id(self) -> bytes:
        """Create a new waiting task every 50 calls, because the fuzzer answers and cancels them."""
        if self._call_count % 50 == 0:
            request = {"message": {"messageId": str(self._call_count), "role": "ROLE_USER", "parts": [{"text": "?"}]}}
            self._task_id = json.loads(self._send_request("POST", "/message:send", to_json(request)))["task"][
                "id"
            ].encode()
        self._call_count += 1
        return self._task_id

    def _substitute_task_id(self, data: bytes) -> bytes:
        placeholder = seeds.TASK_ID_PLACEHOLDER.encode()
        return data.replace(placeholder, self._get_waiting_task_id()) if placeholder in data else data

    def fuzz_rpc(self, data: bytes) -> None:
        self._send_request("POST", "/", self._substitute_task_id(data))

    def fuzz_legacy(self, data: bytes) -> None:
        self._send_request("POST", "/", self._substitute_task_id(data), version=b"0.3")

    def fuzz_rest(self, data: bytes) -> None:
        """Send a JSON-RPC request as its HTTP+JSON equivalent, and any other input as the body of `message:send`."""
        try:
            request = json.loads(self._substitute_task_id(data))
            (path, methods), params = ROUTES[request["method"]], request["params"]
            path, query = path.format(**params), urlencode(params, errors="replace")
            path.encode()
        except ValueError, LookupError, TypeError, RecursionError:
            self._send_request("POST", "/message:send", data)
        else:
            self._send_request(methods[0], path, json.dumps(params).encode(), query.encode())

    def _send_request(self, method: str, path: str, body: bytes, query: bytes = b"", version: bytes = b"1.0") -> bytes:
        request_events = [{"type": "http.request", "body": body}]
        response_events: list[Any] = []

        async def receive_event() -> Any:
            return request_events.pop() if request_events else {"type": "http.disconnect"}

        async def send_event(event: Any) -> None:
            response_events.append(event)

        headers = [(b"a2a-version", version), (b"host", b"127.0.0.1"), (b"content-type", b"application/json")]
        scope = {"type": "http", "method": method, "path": path, "query_string": query, "headers": headers}
        scope |= {"scheme": "http", "server": ("127.0.0.1", 80)}
        self._loop.run_until_complete(asyncio.wait_for(self._app(scope, receive_event, send_event), 20))
        assert not self._errors.messages, self._errors.messages[0]
        assert all(event.get("status", 0) < 500 for event in response_events), response_events
        return b"".join(event.get("body", b"") for event in response_events)


def fuzz_dialogue(data: bytes) -> None:
    """Fuzz argument resolution. Form feeds in `data` separate the messages."""
    resolver = ArgumentResolver(agent.skills)
    for text in data.decode(errors="replace").split("\f")[:5]:
        resolver.add_message(Message(message_id="m", role=Role.USER, parts=[Part(text=text)]))
        if resolver.question is None:
            assert resolver.skill is not None
            resolver.skill.read_arguments(resolver.data)
            return


_HTTP_CLIENT = HttpClient(Limits())


def fuzz_card(data: bytes) -> None:
    """Process a card as the client and the broker do, without calling the agent."""
    try:
        document = json.loads(data)
    except ValueError, RecursionError:
        return
    try:
        card = parse_card(document, fetched_from="http://card.invalid/.well-known/agent-card.json")
    except DeputeError:
        return
    with suppress(DeputeError):
        select_binding(_HTTP_CLIENT, card)
    with suppress(DeputeError):
        export(extract_tools(card), get_args(Format)[len(data) % len(get_args(Format))])
    endpoint = AgentEndpoint(_HTTP_CLIENT, DirectoryEntry(name="external", card=card, up=True))
    create_skill = partial(create_a2a_proxy_skill, "external", AgentClient(endpoint, None), lambda value: value)
    description, tools = card.description or card.name, list(endpoint.tools.values())
    proxy_skills, published_card = define_proxy(
        "external", description, card.version, tools, create_skill, requires_approval=False
    )
    published_card.to_json()
    for skill in proxy_skills.values():
        with suppress(InvalidParams):
            skill.read_arguments({"a": "aa", "b": [{"a": 1}], "x": None})


def mutate_input(data: bytes, max_size: int, seed: int) -> bytes:
    rng = random.Random(seed)
    if rng.random() < 0.6:
        with suppress(ValueError, IndexError, RecursionError):
            return seeds.mutate_json(data, rng)[:max_size]
    return bytes(atheris.Mutate(data, max_size))


_SEEDS: dict[str, Sequence[object]] = {
    "rpc": seeds.RPC_REQUESTS,
    "legacy": seeds.LEGACY_REQUESTS,
    "rest": seeds.RPC_REQUESTS,
    "dialogue": seeds.CONVERSATIONS,
    "card": seeds.CARDS,
}


def main(target: str = "", *options: str) -> None:
    if target not in _SEEDS:
        sys.exit(f"TARGET is {target!r}: pass one of {', '.join(_SEEDS)}")
    restrict_network()
    directory = Path(tempfile.mkdtemp(prefix="depute-fuzz-"))
    (corpus := directory / "corpus").mkdir()
    for index, seed in enumerate(_SEEDS[target]):
        (corpus / str(index)).write_text(seed if isinstance(seed, str) else json.dumps(seed))
    functions: dict[str, Callable[[bytes], None]] = {"dialogue": fuzz_dialogue, "card": fuzz_card}
    test_one_input = functions.get(target) or getattr(InProcessServer(directory), f"fuzz_{target}")
    defaults = ["-max_len=16384", "-timeout=30", "-verbosity=0", "-print_final_stats=1"]
    has_input_file = any(not option.startswith("-") for option in options)  # libFuzzer runs such a file once
    arguments = [target, f"-artifact_prefix={directory}/", *defaults, *options]
    atheris.Setup(
        arguments if has_input_file else [*arguments, str(corpus)], test_one_input, custom_mutator=mutate_input
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
