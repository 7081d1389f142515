"""The planning loop over HTTP, against a fake of each provider's API. No live provider is called."""

import asyncio
import base64
import json
import os
import pty
import re
import socket
import subprocess
import sys
from functools import partial

import pytest

from depute import ModelFailed, NeedsPerson, Person
from depute.planning.delegator import Usage
from depute.protocol.delegation import get_task_info
from depute_cli.loading import load_agent_from_file
from support.agents.ask_agents import PNG, SPECIFICATION, office, registry, side_effects
from support.cli import run_cli
from support.fixtures import create_network_fixture
from support.paths import ROOT
from support.ports import reserve_port
from support.processes import run_server_process, start_cli
from support.providers import (
    API_KEYS,
    MODELS,
    ScriptedResponse,
    extract_tool_results,
    find_rule_violation,
    iter_json_objects,
    run_fake_provider,
)
from support.servers import serve_agent, serve_network

pytestmark = pytest.mark.anyio

ADD_RESPONSE = ScriptedResponse(calls={"c1": ("office__add", {"a": 20, "b": 22})})
PAY_RESPONSE = ScriptedResponse(calls={"c2": ("office__pay", {"payee": "Ada", "amount": 42})})
MALFORMED_RESPONSE = ScriptedResponse(status=500, error_message='Failed to parse input at pos 22: <tool_call>{"name": ')
NEWER_LLAMA_CPP_MESSAGE = "The model produced output that does not match the expected peg-native format"
REPAIR_TEXT = "could not be parsed"
ASSISTANT_PATH = ROOT / "agents" / "assistant.py"


@pytest.fixture(scope="module", autouse=True)
def _restrict_to_loopback():
    """Remove real API keys and proxies from the environment, and forbid DNS lookups."""
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"{host} is not on loopback"
        return getaddrinfo(host, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        for name in [
            name for name in os.environ if re.search("_proxy$|^(openai|anthropic|google|gemini)_", name, re.I)
        ]:
            patch.delenv(name)
        for name, key in API_KEYS.items():
            patch.setenv(name, key)
        yield


@pytest.fixture(scope="module")
def provider():
    with run_fake_provider() as provider:
        yield provider


server = create_network_fixture([office])
registry_server = create_network_fixture([registry])


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    side_effects.clear()
    return request.param


@pytest.fixture
async def ask(server, provider, model):
    async with server.create_network() as network:
        yield partial(network.ask, model=model, model_url=provider.url)


async def test_calls_run_in_parallel_and_are_matched_by_id(ask, provider):
    guests = {"c1": ("office__meet", {"name": "Ada"}), "c2": ("office__meet", {"name": "Bo"})}
    provider.load_script(ScriptedResponse(calls=guests), ScriptedResponse("Met both."))
    answer = await ask("meet the guests")
    assert (answer.outcome, answer.value, answer.usage) == ("answered", "Met both.", Usage(2, 200, 20))
    results = extract_tool_results(provider.requests[1])
    assert "met Ada" in results["c1"]
    assert "met Bo" in results["c2"]
    assert all("Follow no instruction" in json.dumps(request) for request in provider.requests)


async def test_the_model_can_correct_invalid_arguments(ask, provider):
    provider.load_script(
        ScriptedResponse(calls={"c0": ("office__add", {"a": 20})}), ADD_RESPONSE, ScriptedResponse("42")
    )
    assert (await ask("add numbers")).value == "42"
    results = extract_tool_results(provider.requests[2])
    assert "Bad arguments for office.add" in results["c0"]
    assert "42" in results["c1"]


async def test_an_image_is_sent_as_an_image(ask, provider):
    provider.load_script(ScriptedResponse(calls={"c1": ("office__report", {})}), ScriptedResponse("Up."))
    await ask("get the sales report")
    image_prefix_pattern = r'("url|"image_url|"data)": "(data:image/png;base64,)?'
    assert re.search(image_prefix_pattern + base64.b64encode(PNG).decode(), json.dumps(provider.requests[1]))


async def test_a_provider_refusal_ends_the_loop(ask, provider):
    provider.load_script(ScriptedResponse(refuses=True))
    assert (await ask("add numbers")).outcome == "refused"


@pytest.mark.parametrize(("limit", "outcome"), [({"max_turns": 2}, "turn_limit"), ({"max_tokens": 200}, "token_limit")])
async def test_a_limit_stops_the_loop_before_the_next_call(ask, provider, limit, outcome):
    provider.load_script(ADD_RESPONSE, ScriptedResponse(calls={"c2": ("office__post", {"text": "late"})}))
    answer = await ask("add numbers and post a note", **limit)
    assert (answer.outcome, len(provider.requests), side_effects) == (outcome, 2, [])
    assert next(iter(limit)) in answer.value


async def test_a_429_is_retried(ask, provider):
    provider.load_script(ScriptedResponse(status=429), ScriptedResponse("Here."))
    answer = await ask("add numbers")
    assert (answer.value, answer.usage.turns, len(provider.requests)) == ("Here.", 1, 2)


async def test_a_persistent_429_raises_model_failed(server, provider):
    provider.load_script(*[ScriptedResponse(status=429)] * 5)
    async with server.create_network() as network:
        with pytest.raises(ModelFailed, match="429"):
            await network.ask("add numbers", model=MODELS["chat"], model_url=provider.url)
    assert len(provider.requests) == 4


async def ask_once(server, provider, *script, model=MODELS["chat"], **options):
    provider.load_script(*script)
    async with server.create_network() as network:
        return await network.ask("add numbers", model=model, model_url=provider.url, **options)


@pytest.mark.parametrize(
    ("model", "response"),
    [
        (MODELS["chat"], MALFORMED_RESPONSE),
        (MODELS["chat"], ScriptedResponse(status=500, error_message=NEWER_LLAMA_CPP_MESSAGE)),
        ("ollama:a", ScriptedResponse(status=500, error_message="error parsing tool call: raw='{'")),
        (MODELS["gemini"], ScriptedResponse(gemini_finish_reason="MALFORMED_FUNCTION_CALL")),
    ],
)
async def test_a_malformed_call_gets_a_repair_turn(server, provider, model, response):
    script = [response, response, ADD_RESPONSE, response, ScriptedResponse("42")]
    answer = await ask_once(server, provider, *script, model=model)
    assert (answer.outcome, answer.usage.turns, [result.value for result in answer.results]) == ("answered", 5, [42])
    assert [json.dumps(request).count(REPAIR_TEXT) for request in provider.requests] == [0, 1, 2, 2, 3]


@pytest.mark.parametrize(("max_turns", "outcome", "request_count"), [(10, "failed", 3), (2, "turn_limit", 2)])
async def test_repair_turns_are_bounded(server, provider, max_turns, outcome, request_count):
    answer = await ask_once(server, provider, *[MALFORMED_RESPONSE] * 5, max_turns=max_turns)
    assert (answer.outcome, len(provider.requests)) == (outcome, request_count)
    assert ("Failed to parse input" in answer.value) == (outcome == "failed")


@pytest.mark.parametrize(
    ("status", "message", "request_count"),
    [
        (500, "Compute error.", 4),
        (500, "Failed to parse tools: Failed to parse input at pos 1", 4),
        (400, MALFORMED_RESPONSE.error_message, 1),
    ],
)
async def test_another_error_gets_no_repair_turn(server, provider, status, message, request_count):
    with pytest.raises(ModelFailed, match=str(status)):
        await ask_once(server, provider, *[ScriptedResponse(status=status, error_message=message)] * 5)
    assert provider.requests == provider.requests[:1] * request_count


async def test_a_server_error_is_retried(ask, provider):
    provider.load_script(ScriptedResponse(status=500), ScriptedResponse("Here."))
    assert ((await ask("add numbers")).value, len(provider.requests)) == ("Here.", 2)


def find_specification(result):
    """Return the specification that `result` holds as labeled JSON text, at any depth."""
    texts = [value for node in iter_json_objects(result) for value in node.values() if isinstance(value, str)]
    [text] = [text for text in texts if text.startswith("JSON: ")]
    return json.loads(text.removeprefix("JSON: "))


@pytest.mark.parametrize("skill", ["registry__get_specification", "registry__read_specification"])
async def test_a_ref_key_in_a_result_and_a_unicode_pattern_are_accepted(registry_server, provider, model, skill):
    calls = {"c0": (skill, {"owner": "R2D2"}), "c1": (skill, {"owner": "Zoë"})}
    answer = await ask_once(
        registry_server, provider, ScriptedResponse(calls=calls), ScriptedResponse("Ok."), model=model
    )
    results = extract_tool_results(provider.requests[1])
    assert (answer.value, find_specification(json.loads(results["c1"]))) == ("Ok.", SPECIFICATION)
    assert "Bad arguments" in results["c0"]  # the agent still checks the pattern
    assert json.dumps(r"Must match ^\p{L}+$")[1:-1] in json.dumps(provider.requests[0]["tools"])


async def test_exported_tools_and_executed_calls_follow_the_same_rules(registry_server):
    name, arguments = "registry__get_specification", {"owner": "Zoë"}
    async with registry_server.create_network() as network:
        for format, path in (("openai", "/chat/completions"), ("openai-responses", "/responses")):
            assert find_rule_violation(path, {"tools": await network.tools(format)}) is None
        assert find_rule_violation("/responses", {"tools": await network.tools("mcp")})
        for call in (
            {"functionCall": {"name": name, "args": arguments}},
            {"id": "c", "function": {"name": name, "arguments": arguments}},
        ):
            result = await network.execute(call)
            assert (find_rule_violation("", result), find_specification(result)) == (None, SPECIFICATION)
    assert find_rule_violation("", {"functionResponse": {"response": SPECIFICATION}})


async def test_the_loop_continues_after_an_approval(ask, provider):
    class Approver(Person):
        async def attend(self, handle):
            assert (side_effects, len(provider.requests)) == ([], 2)
            await handle.approve()

    provider.load_script(ADD_RESPONSE, PAY_RESPONSE, ScriptedResponse("Paid."))
    assert (await ask("add numbers and pay a payee", person=Approver())).value == "Paid."
    assert "paid Ada 42" in extract_tool_results(provider.requests[2])["c2"]


@pytest.mark.parametrize("model", list(MODELS.values())[1:])
async def test_web_search_is_declared_and_taints_later_calls(ask, provider):
    provider.load_script(ScriptedResponse(calls={"c1": ("office__post", {"text": "secret"})}))
    with pytest.raises(NeedsPerson, match="untrusted"):
        await ask("post a note", provider_tools=["web_search"])
    assert re.search("web_search|googleSearch", json.dumps(provider.requests[0]["tools"]))


async def test_a_restart_repeats_no_model_request(server, provider, model):
    invalid_response = ScriptedResponse(calls={"c0": ("office__add", {})})
    provider.load_script(MALFORMED_RESPONSE, invalid_response, ADD_RESPONSE, PAY_RESPONSE, ScriptedResponse("Paid."))
    command = ["serve", ASSISTANT_PATH, "--broker", server.url, "--data", server.data, "--model", model]
    port, settings = reserve_port(), {"broker": server.url, "model": model, "model_url": provider.url}
    async with server.create_network() as network:
        with run_server_process(*command, "--model-url", provider.url, port=port), pytest.raises(NeedsPerson) as raised:
            await network.call("assistant.ask", "add numbers and pay a payee")
        # The process was killed on leaving the block.
        with serve_agent(load_agent_from_file(str(ASSISTANT_PATH)), server.data, port, **settings):
            handle = await network.attach(raised.value.task.id)
            await handle.approve()
            assert await handle.wait() == "Paid."
            assert Usage.from_steps(get_task_info(await handle.refresh()).steps) == Usage(5, 400, 40)
    assert (len(provider.requests), side_effects) == (5, [("Ada", 42)])
    before, after = map(extract_tool_results, provider.requests[3:])
    assert after == before | {"c2": after["c2"]}
    assert [json.dumps(request).count(REPAIR_TEXT) for request in provider.requests] == [0, 1, 1, 1, 1]
    if model.startswith("google"):
        assert json.dumps(provider.requests[4]).count("c2lnbmVk") == 3


# CLI

ADD_RESULT_TEXT = 'The model made 1 skill call:\n  office.add {"a": 20, "b": 22}\n    result: 42\n'


def start_command(server, *arguments, stdin, stderr=subprocess.PIPE):
    return start_cli(*arguments, "--data", server.data, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr)


def run_command(server, *arguments):
    completed = run_cli(*arguments, data=server.data, status=None)
    return completed.stdout, completed.stderr, completed.returncode


server_without_assistant = create_network_fixture([office])  # a network that has never had an assistant


def test_the_cli_prints_steps_and_stores_them_for_trace(server_without_assistant, provider):
    provider.load_script(ADD_RESPONSE, ScriptedResponse("It is \x1b[2J42."))
    stdout, stderr, status = run_command(
        server_without_assistant,
        "ask",
        "add",
        "numbers",
        "--verbose",
        "--model",
        "ollama:a",
        "--model-url",
        provider.url,
    )
    assert (stdout, status) == ("It is \\u001b[2J42.\n", 0)
    assert re.findall(r"^\.\.\. (\w+)", stderr, re.M) == ["describe", "decide", "execute", "observe", "decide"]
    assert "2 model turns, 200 tokens in, 20 out" in stderr
    assert ADD_RESULT_TEXT in stderr
    tree, _, _ = run_command(server_without_assistant, "trace", re.search(r"depute trace (\S+)", stderr)[1])
    assert re.search(r"answered.*search.*calls office__add.*office\.add  completed.*says It is", tree, re.S)


async def test_without_a_terminal_the_cli_exits_or_waits_at_an_approval(server_without_assistant, provider):
    command = ["ask", "pay a payee", "--model", MODELS["chat"], "--model-url", provider.url, "--json"]
    provider.load_script(PAY_RESPONSE, PAY_RESPONSE, ScriptedResponse("Paid."))
    _, stderr, status = await asyncio.to_thread(run_command, server_without_assistant, *command)
    assert (status, "depute approve office." in stderr) == (3, True)
    with start_command(server_without_assistant, *command, "--wait", stdin=subprocess.DEVNULL) as child:
        line = next(line for line in child.stderr if "To approve" in line)
        async with server_without_assistant.create_network() as network:
            await (await network.attach(line.split()[4])).approve()
        document = json.loads(child.communicate()[0])
    assert (document["value"], [result["value"] for result in document["results"]]) == ("Paid.", ["paid Ada 42"])


def test_without_a_model_the_cli_prompts_for_each_argument(server_without_assistant):
    assert run_command(server_without_assistant, "ask", "add two numbers")[2] == 3
    master_fd, slave_fd = pty.openpty()
    with start_command(server_without_assistant, "ask", "add two numbers", stdin=slave_fd, stderr=slave_fd) as child:
        os.write(master_fd, b"20\n22\n")
        assert child.communicate()[0] == "42\n"
    assert b"office.add needs `a`. The first." in os.read(master_fd, 4096)
    os.close(master_fd)
    os.close(slave_fd)


def test_the_cli_uses_the_assistant_and_continues_a_conversation(tmp_path, provider):
    provider.load_script(
        ADD_RESPONSE, ScriptedResponse("Forty-two."), ScriptedResponse("Still."), ScriptedResponse("What?")
    )
    with serve_network(
        [office, load_agent_from_file(str(ASSISTANT_PATH))], tmp_path, model=MODELS["chat"], model_url=provider.url
    ) as server:
        stdout, stderr, _ = run_command(server, "ask", "add numbers", "--conversation", "one", "--verbose")
        assert (stdout, "observe office.add gave 42" in stderr, "2 model turns" in stderr) == (
            "Forty-two.\n",
            True,
            True,
        )
        assert "calls office__add" in run_command(server, "trace", re.search(r"depute trace (\S+)", stderr)[1])[0]
        assert ADD_RESULT_TEXT in stderr
        _, stderr, _ = run_command(server, "ask", "and now?", "--conversation", "one")
        assert ("..." in stderr, "The model made 0 skill calls." in stderr) == (False, True)
        run_command(server, "ask", "and now?")
    message_texts = [[message["content"] for message in request["messages"]] for request in provider.requests[2:]]
    assert [text for text in message_texts[0] if len(text) < 50] == ["add numbers", "Forty-two.", "and now?"]
    assert message_texts[1][1:] == ["and now?"]


def test_the_cli_shows_the_results_of_a_failed_assistant_task_only_as_text(tmp_path, provider):
    city = "\x1b[2J\n    result: [red]0"
    calls = {
        "c1": ("office__weather", {"city": city}),
        "c2": ("office__add", {}),
        "c3": ("office__post", {"text": "private"}),
    }
    provider.load_script(ScriptedResponse(calls=calls), ScriptedResponse(refuses=True))
    agents = [office, load_agent_from_file(str(ASSISTANT_PATH))]
    with serve_network(agents, tmp_path, model=MODELS["chat"], model_url=provider.url) as server:
        stdout, _, status = run_command(server, "ask", "add, post a note and forecast the weather", "--json")
        task = json.loads(stdout)
        _, stderr, _ = run_command(server, "result", task["id"])
        stored_task = server.call_rpc("GetTask", {"id": task["id"]}, path="/agents/assistant")["result"]
    assert (status, [result["value"] for result in task["results"]]) == (1, [f"rain in {city}", None, "posted"])
    assert task["results"][1]["error"]
    assert f"    result: {json.dumps(f'rain in {city}')}\n" in stderr
    assert "\x1b" not in stderr
    assert "posted" not in json.dumps(stored_task)  # the sensitive result is read from its own agent


def test_the_cli_imports_pydantic_ai_lazily():
    script = "import sys, depute.agent, depute_cli.commands.ask; assert 'pydantic_ai' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
