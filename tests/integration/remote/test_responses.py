"""The caller gets an external agent's whole answer and nothing else. The fakes reproduce real frameworks' responses."""

import json
import uuid
from contextlib import contextmanager

import pytest
from mcp import types
from pydantic import BaseModel

from depute import Agent, NeedsPerson, Runtime, SyncNetwork, TaskFailed
from depute.integrations.mcp.content import to_parts
from depute.protocol.compat.v03 import event_to_legacy, task_to_legacy
from depute.protocol.models import Task
from depute.remote.result_parts import get_parts_value
from depute.remote.results import get_task_result
from depute.testing import Script
from support.cli import run_cli
from support.external_agents import DROP_CONNECTION, run_fake_agent
from support.fixtures import create_network_fixture

caller = Agent("caller", "Delegates.")
ANSWER, WARNING, DATA = "The rate is 1.09.", "The export was truncated.", {"row_count": 2}
SCHEMA = {"type": "object", "properties": {"row_count": {"type": "integer"}}}


class Export(BaseModel):
    row_count: int


@caller.skill(effect="idempotent", approval=False)
async def forward(skill: str, runtime: Runtime) -> str:
    """Delegate, and return the result as JSON."""
    return json.dumps(await runtime.delegate(skill, {"message": "go"}))


@caller.skill(effect="pure")
async def write_progress(runtime: Runtime) -> str:
    """Report JSON progress."""
    runtime.write({"completed": 4711})
    return "done"


server = create_network_fixture([caller], patience=2)


@pytest.fixture(scope="module")
def broker(server):
    with SyncNetwork(data=server.data) as network:
        yield network


def create_message(*parts, role="AGENT", **fields):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"messageId": uuid.uuid4().hex, "role": f"ROLE_{role}", "parts": parts, **fields}


def create_artifact(artifact_id, *parts, **fields):
    return {"artifactId": artifact_id, "parts": create_message(*parts)["parts"], **fields}


def create_status(state, message=None):
    return {"state": f"TASK_STATE_{state}"} | ({"message": message} if message else {})


def create_task(*artifacts, state="COMPLETED", message=None, history=()):
    status = create_status(state, message)
    return {"id": "t1", "contextId": "c1", "status": status, "artifacts": list(artifacts), "history": list(history)}


def create_status_event(state, message=None):
    return {"statusUpdate": {"taskId": "t1", "contextId": "c1", "status": create_status(state, message)}}


def create_artifact_event(artifact, append=False):
    return {"artifactUpdate": {"taskId": "t1", "contextId": "c1", "artifact": artifact, "append": append}}


def create_langgraph_artifact():
    return create_artifact(uuid.uuid4().hex, ANSWER, name="Assistant Response")


REQUEST = create_message("go", role="USER")
COMPLETED = create_status_event("COMPLETED")
THOUGHT = {"text": "I should look it up.", "metadata": {"adk_thought": True}}
CALL = {"data": {"id": "1", "name": "get_rate", "args": {}}, "metadata": {"adk_type": "function_call"}}
RESPONSE = {"data": {"id": "1", "name": "get_rate", "response": DATA}, "metadata": {"adk_type": "function_response"}}
TOOL_RESULTS = {"data": {"toolResults": [{"toolCallId": "1", "content": "1.09"}]}}
EARLIER_TURN = [create_message("hi", role="USER", taskId="t0"), create_message("Earlier answer.", taskId="t0")]
ADK_ARTIFACTS = [
    create_artifact("a", THOUGHT, "Let me check.", CALL),
    create_artifact("b", RESPONSE),
    create_artifact("c", THOUGHT, ANSWER),
]
MIXED = create_artifact("a", WARNING, {"data": DATA})

# Each scenario is (stream events, the stored task, the expected result).
SCENARIOS = {
    "adk, final artifact": (
        [
            *(create_status_event("WORKING", create_message(part)) for part in (CALL, RESPONSE, "The rate", ANSWER)),
            create_artifact_event(ADK_ARTIFACTS[2]),
            COMPLETED,
        ],
        create_task(ADK_ARTIFACTS[2], history=[REQUEST, create_message(CALL), create_message(ANSWER)]),
        ANSWER,
    ),
    "adk, artifact per event": (
        [
            create_artifact_event(create_artifact("a", "Let me ")),
            *map(create_artifact_event, ADK_ARTIFACTS[:2]),
            create_artifact_event(create_artifact("c", THOUGHT)),
            create_artifact_event(create_artifact("c", "The rate"), append=True),
            create_artifact_event(ADK_ARTIFACTS[2]),
            COMPLETED,
        ],
        create_task(*ADK_ARTIFACTS),
        ANSWER,
    ),
    "adk, skip_summarization": (
        [create_artifact_event(create_artifact("b", RESPONSE)), COMPLETED],
        create_task(create_artifact("b", RESPONSE)),
        DATA,
    ),
    "langgraph, new artifact id after a lost connection": (
        [
            create_status_event("WORKING", create_message(TOOL_RESULTS)),
            create_artifact_event(create_langgraph_artifact()),
            DROP_CONNECTION,
        ],
        create_task(create_langgraph_artifact(), history=[*EARLIER_TURN, REQUEST, create_message(ANSWER)]),
        ANSWER,
    ),
    "agent framework, answer in a working status": (
        [*(create_status_event("WORKING", create_message(text)) for text in ("Let me check.", ANSWER)), COMPLETED],
        create_task(history=[REQUEST, create_message("Let me check."), create_message(ANSWER)]),
        ANSWER,
    ),
    "answer only in history": (
        [COMPLETED],
        create_task(history=[*EARLIER_TURN, REQUEST, create_message(ANSWER), create_message(TOOL_RESULTS)]),
        ANSWER,
    ),
    "echo and earlier turns": (
        [{"message": REQUEST}, create_status_event("WORKING", REQUEST), create_status_event("COMPLETED", REQUEST)],
        create_task(message=REQUEST, history=[create_message("Earlier answer."), REQUEST, *EARLIER_TURN]),
        None,
    ),
    "chunks, then a copy under a new id": (
        [
            create_artifact_event(create_artifact("a", "The rate")),
            create_artifact_event(create_artifact("a", " is 1.09."), append=True),
            create_artifact_event(create_artifact("b", ANSWER)),
            COMPLETED,
        ],
        create_task(create_artifact("a", "The rate", " is 1.09."), create_artifact("b", ANSWER)),
        ANSWER,
    ),
    "equal artifacts": (
        [*(create_artifact_event(create_artifact(name, "yes")) for name in "ab"), COMPLETED],
        create_task(*(create_artifact(name, "yes") for name in "ab")),
        ["yes", "yes"],
    ),
    "text beside data": ([create_artifact_event(MIXED), COMPLETED], create_task(MIXED), [WARNING, DATA]),
}


@contextmanager
def serve_fake_agent(stored, events=None, *, is_legacy=False, **card):
    """Serve an agent that streams `events` if there are any, and is otherwise polled for `stored`."""

    def get_task(request):
        has_history = json.loads(request.state.body)["params"].get("historyLength") != 0
        task = stored if has_history else stored | {"history": []}
        return task_to_legacy(task) if is_legacy else task

    submitted = {"task": create_task(state="SUBMITTED")}
    with run_fake_agent(capabilities={"streaming": bool(events)}, **card) as peer:
        if is_legacy:
            peer.card["supportedInterfaces"][0]["protocolVersion"] = "0.3"
            events = [event if event is DROP_CONNECTION else event_to_legacy(event) for event in events or ()]
            peer.script |= {"message/send": event_to_legacy(submitted), "message/stream": events}
        else:
            peer.script |= {"SendMessage": submitted, "SendStreamingMessage": events}
        peer.script["tasks/get" if is_legacy else "GetTask"] = get_task
        yield peer


@contextmanager
def start_direct_and_proxied(peer, broker, **options):
    """Yield a direct handle and one through the broker."""
    with SyncNetwork(peer.url) as network:
        skill = f"{broker.register(peer.url).name}.do"
        yield [network.start("do", {"message": "go"}, **options), broker.start(skill, {"message": "go"}, **options)]


@pytest.mark.parametrize("is_legacy", [False, True], ids=["1.0", "0.3"])
@pytest.mark.parametrize("is_streaming", [True, False], ids=["streamed", "polled"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_result_contains_only_the_complete_answer(scenario, is_streaming, is_legacy, broker):
    events, stored, expected = SCENARIOS[scenario]
    with serve_fake_agent(stored, events if is_streaming else None, is_legacy=is_legacy) as peer:
        with start_direct_and_proxied(peer, broker) as handles:
            assert [handle.wait() for handle in handles] == [expected, expected]
            for handle in handles:
                handle.refresh()
                assert (handle.result(), handle.get_accompanying_text()) == (expected, "")
        assert json.loads(broker.call("caller.forward", {"skill": f"{broker.register(peer.url).name}.do"})) == expected


@pytest.mark.parametrize(
    ("stored", "expected_text"),
    [
        (create_task(MIXED), WARNING),
        (create_task(create_artifact("a", WARNING), create_artifact("b", {"data": DATA})), WARNING),
        (create_task(create_artifact("a", {"data": DATA}), message=create_message(WARNING)), WARNING),
        (create_task(create_artifact("a", json.dumps(DATA), {"data": DATA})), ""),
        (create_task(create_artifact("a", THOUGHT, json.dumps(DATA))), ""),
    ],
)
def test_typed_caller_gets_value_and_accompanying_text(stored, expected_text, broker):
    with serve_fake_agent(stored) as peer, start_direct_and_proxied(peer, broker, returns=Export) as handles:
        for handle in handles:
            assert (handle.wait(), handle.get_accompanying_text()) == (Export(row_count=2), expected_text)


def test_accompanying_text_reaches_cli_and_tool_result(server, broker):
    skill = {"id": "do", "name": "Do", "inputSchema": {"type": "object"}, "outputSchema": SCHEMA}
    with serve_fake_agent(create_task(MIXED), name="exporter", skills=[skill]) as peer:
        broker.register(peer.url)
        assert broker.call("exporter.do") == DATA
        process = run_cli("call", "exporter.do", data=server.data)
        assert json.loads(process.stdout) == DATA
        assert WARNING in process.stderr
        tool_result = broker.execute({"name": "exporter__do", "arguments": {}}, person=Script(approve="exporter.do"))
        assert json.loads(tool_result["content"][0]["text"]) == {"text": WARNING, "result": DATA}
        assert tool_result["structuredContent"] == DATA


@pytest.mark.parametrize(("state", "error"), [("FAILED", TaskFailed), ("INPUT_REQUIRED", NeedsPerson)])
def test_data_part_in_status_message_is_included_in_reason(state, error, broker):
    stored = create_task(state=state, message=create_message(THOUGHT, "Stopped.", {"data": {"quota": 0}}))
    with serve_fake_agent(stored) as peer, start_direct_and_proxied(peer, broker) as handles:
        for handle in handles:
            with pytest.raises(error) as raised:
                handle.wait()
            assert 'Stopped.\n{"quota":0}' in raised.value.reason
            assert THOUGHT["text"] not in str(raised.value)


def test_langgraph_interrupt_is_input_request_and_excluded_from_result(broker):
    names = {"name": "Interrupt", "description": "Agent requires input to continue"}
    interrupt = create_artifact("i", {"data": {"id": "1", "value": "Which currency?"}}, **names)
    with (
        serve_fake_agent(create_task(interrupt, state="INPUT_REQUIRED")) as peer,
        start_direct_and_proxied(peer, broker) as handles,
    ):
        for handle in handles:
            with pytest.raises(NeedsPerson):
                handle.wait()
            assert [wait.text for wait in handle.waits] == ["Which currency?"]
        peer.script["SendMessage"] = {"task": create_task(create_langgraph_artifact())}
        for handle in handles:
            handle.answer("EUR")
            assert handle.wait() == ANSWER


def test_input_request_is_not_result_of_next_turn(broker):
    question = create_message("Which currency?")
    events = [create_status_event("WORKING", question), create_status_event("INPUT_REQUIRED")]
    stored = create_task(state="INPUT_REQUIRED", history=[REQUEST, question])
    with serve_fake_agent(stored, events) as peer, SyncNetwork(peer.url) as network:
        handle = network.start("do", {"message": "go"})
        with pytest.raises(NeedsPerson, match="Which currency"):
            handle.wait()
        history = [REQUEST, question, create_message("EUR", role="USER")]
        peer.script |= {"SendStreamingMessage": [COMPLETED], "GetTask": create_task(history=history)}
        handle.answer("EUR")
        assert handle.wait() is None


def test_result_journalled_without_shape_replays_as_data():
    assert get_task_result(Task.model_validate(create_task(MIXED)), None) == DATA


@pytest.mark.parametrize(
    ("data", "texts", "expected"),
    [
        (DATA, [json.dumps(DATA, indent=2)], DATA),
        ({"result": "red"}, ["red"], {"result": "red"}),
        ({"result": ["a", DATA]}, ["a", json.dumps(DATA)], {"result": ["a", DATA]}),
        (DATA, [WARNING], [DATA, WARNING]),
    ],
)
def test_mcp_text_is_kept_unless_it_duplicates_structured_content(data, texts, expected):
    result = types.CallToolResult(content=[types.TextContent(text=text) for text in texts], structured_content=data)
    assert get_parts_value(to_parts(result)) == expected


def test_json_progress_reaches_stream_and_cli(server, broker):
    updates = [update for update in broker.start("caller.write_progress").stream() if update.text]
    assert [(update.text, update.data) for update in updates] == [('{"completed":4711}', {"completed": 4711})]
    assert '{"completed":4711}' in run_cli("call", "caller.write_progress", data=server.data).stderr
