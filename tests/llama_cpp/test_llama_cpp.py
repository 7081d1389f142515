"""The exported tools and the planning loop against a real llama.cpp server. Run these with `make test-llama`.

No test depends on the model's judgment: where one needs a call, the server's grammar forces it.
"""

import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from jsonschema_rs import Draft202012Validator
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.openai import OpenAIProvider

from depute import Person
from depute.protocol.tools import extract_tools
from depute.skills.export import export
from depute_cli.loading import load_directory
from support.fixtures import create_network_fixture
from support.grammar_schemas import MISREAD_SCHEMAS, PROBLEM_SCHEMAS, REJECTED_SCHEMAS, create_argument_tool
from support.paths import ROOT
from support.ports import reserve_port
from support.waiting import wait_until

pytestmark = [pytest.mark.llama_cpp, pytest.mark.anyio, pytest.mark.timeout(300)]

PATH_BY_FORMAT = {"openai": "/chat/completions", "openai-responses": "/responses", "anthropic": "/messages"}
GRAMMAR_ERROR = re.compile(r"(?:error parsing grammar|unsupported grammar).*")
PROMPT = [{"role": "user", "content": "Call the tool."}]
# The server continues a final assistant message. After this prefix, the grammar allows nothing but one call.
CALL_PREFIX = "<tool_call>"
SINGLE_CALL_OPTIONS = {"tool_choice": "required", "parallel_tool_calls": False}

network_server = create_network_fixture(lambda: load_directory(ROOT / "agents"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """An HTTP client of a llama.cpp server that uses one thread and greedy sampling. `log_path` is its log."""
    port, log_path = reserve_port(), tmp_path_factory.mktemp("llama") / "server.log"
    command = [
        *("nice", "-n", "10", os.environ["LLAMA_SERVER"], "--model", os.environ["LLAMA_GGUF"]),
        *("--host", "127.0.0.1", "--port", str(port), "--offline", "--no-webui", "--no-warmup"),
        *("--threads", "1", "--parallel", "1", "--ctx-size", "4096", "--temp", "0", "--n-predict", "100"),
        *("--jinja", "--chat-template-file", Path(__file__).with_name("chat_template.jinja")),
    ]
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"MKL_NUM_THREADS": "1"}) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=200, trust_env=False) as client,
    ):

        def is_ready():
            assert process.poll() is None, log_path.read_text()
            try:
                return client.get("/health").is_success
            except httpx.TransportError:
                return False

        try:
            wait_until(is_ready)
            client.log_path = log_path
            yield client
        finally:
            process.kill()


def find_grammar_error(llama, tools, format="openai"):
    """Request one token with `tools`, which the prompt omits, and return the server's error or None.

    The server only logs a grammar that it cannot parse, and then samples without one.
    """
    log_offset = llama.log_path.stat().st_size
    body = {"tools": tools, "max_tokens": 1, "chat_template_kwargs": {"omit_tools": True}}
    prompt = {"input": PROMPT, "max_output_tokens": 1} if format == "openai-responses" else {"messages": PROMPT}
    response = llama.post(PATH_BY_FORMAT[format], json=body | prompt)
    return response.text if response.is_error else read_grammar_errors(llama, log_offset)


def read_grammar_errors(llama, log_offset):
    return GRAMMAR_ERROR.findall(llama.log_path.read_bytes()[log_offset:].decode(errors="replace")) or None


def declare_unconverted(tool):
    return [{"type": "function", "function": {"name": "tool", "parameters": tool.input_schema}}]


@pytest.mark.parametrize("format", PATH_BY_FORMAT)
def test_every_shipped_tool_is_accepted(llama, format):
    tools = [tool for agent in load_directory(ROOT / "agents") for tool in extract_tools(agent.card("http://a.test"))]
    assert any(find_grammar_error(llama, declare_unconverted(tool)) for tool in tools)
    assert find_grammar_error(llama, export(tools, format), format) is None


@pytest.mark.parametrize("name", REJECTED_SCHEMAS)
def test_the_server_rejects_the_unconverted_schema(llama, name):
    assert find_grammar_error(llama, declare_unconverted(create_argument_tool(name, REJECTED_SCHEMAS[name])))


@pytest.mark.parametrize("format", PATH_BY_FORMAT)
def test_the_exports_of_problem_schemas_are_accepted(llama, format):
    largest_kept = {"type": "array", "maxItems": 1000, "items": {"type": "string", "pattern": "^(a{1,999})+$"}}
    tools = [create_argument_tool(*entry) for entry in (PROBLEM_SCHEMAS | {"largest_kept": largest_kept}).items()]
    assert find_grammar_error(llama, export(tools, format), format) is None


@pytest.mark.parametrize("name", ["digit_escape", "slash_escape", "optional_escape", "all_of"])
def test_a_rewritten_schema_still_forces_valid_arguments(llama, name):
    tool = create_argument_tool(name, PROBLEM_SCHEMAS[name])
    body = {"messages": [*PROMPT, {"role": "assistant", "content": CALL_PREFIX}], "tools": export([tool], "openai")}
    [choice] = llama.post("/chat/completions", json=body | SINGLE_CALL_OPTIONS).json()["choices"]
    [call] = choice["message"]["tool_calls"]
    Draft202012Validator(tool.input_schema).validate(json.loads(call["function"]["arguments"]))


class ForcedCallModel(WrapperModel):
    """Sends each request to the server, and makes the first ones call `clock.now` with the schemas in `schemas`."""

    def __init__(self, llama, *schemas):
        super().__init__(OpenAIChatModel("local", provider=OpenAIProvider(str(llama.base_url), api_key="unused")))
        self.schemas, self.request_count = list(schemas), 0

    async def request(self, messages, model_settings, parameters):
        self.request_count += 1
        if not self.schemas:
            return await super().request(messages, model_settings | {"max_tokens": 8}, parameters)
        [tool] = [tool for tool in parameters.function_tools if tool.name == "clock__now"]
        tools = [replace(tool, parameters_json_schema=self.schemas.pop(0))]
        settings = model_settings | {"extra_body": SINGLE_CALL_OPTIONS}
        messages = [*messages, ModelResponse([TextPart(CALL_PREFIX)])]
        return await super().request(messages, settings, replace(parameters, function_tools=tools))


def create_zone_schema(zone_schema):
    return {"type": "object", "properties": {"zone": zone_schema}, "required": ["zone"]}


VALID_CALL_SCHEMA = create_zone_schema({"enum": ["Asia/Tokyo"]})
MALFORMED_CALL_SCHEMA = create_zone_schema(MISREAD_SCHEMAS["quote"])  # forces a quote without an escape


async def test_a_call_is_executed_and_its_result_returns_to_the_model(llama, network_server):
    log_offset = llama.log_path.stat().st_size
    async with network_server.create_network() as network:
        answer = await network.ask("What time is it?", model=ForcedCallModel(llama, VALID_CALL_SCHEMA), max_turns=2)
    [result] = answer.results
    assert (result.skill, result.arguments, result.error) == ("clock.now", {"zone": "Asia/Tokyo"}, None)
    assert "+09:00" in json.dumps(result.value)
    assert answer.usage.turns == 2  # the second turn declares all the offered tools
    assert read_grammar_errors(llama, log_offset) is None


async def test_a_malformed_call_gets_a_repair_turn(llama, network_server):
    model, person = ForcedCallModel(llama, MALFORMED_CALL_SCHEMA, VALID_CALL_SCHEMA), Person()
    async with network_server.create_network() as network:
        answer = await network.ask("What time is it?", model=model, person=person, max_turns=3)
    summaries = [step.said for step in person.steps if step.kind == "model"]
    assert (summaries[:2], model.request_count) == (["makes a malformed call", "calls clock__now"], 3)
    assert [(result.skill, result.error) for result in answer.results] == [("clock.now", None)]
