"""Calls to external agents: directly, through the broker, and by delegation."""

import json
from contextlib import ExitStack, contextmanager

import pytest
from starlette.responses import JSONResponse, Response

from depute import Agent, DeputeError, Limits, NeedsPerson, Runtime, SyncNetwork, TaskCanceled, TaskFailed, TaskRejected
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import InternalError, InvalidParams, Unauthenticated
from support.external_agents import (
    DROP_CONNECTION,
    build_artifact_update,
    build_error_response,
    build_fasta2a_app,
    build_sdk_app_factory,
    build_status_update,
    build_task,
    run_fake_agent,
    serve_asgi_app,
)
from support.servers import serve_agent, serve_network
from support.waiting import wait_until

boss = Agent("boss", "Delegates.")
STREAMING_CARD = {"capabilities": {"streaming": True}}
APP_FACTORIES = {
    "streaming": build_sdk_app_factory("streaming", streaming=True),
    "polled": build_sdk_app_factory("polled", streaming=False),
    "legacy": build_sdk_app_factory("legacy", streaming=True, version="0.3"),
    "rest": build_sdk_app_factory("rest", streaming=True, binding="HTTP+JSON"),
    "shouter": build_fasta2a_app,
}


@boss.skill(effect="idempotent", approval=False)
async def hand(skill: str, message: str, runtime: Runtime) -> str | None:
    """Hands a message on."""
    return await runtime.delegate(skill, {"message": message})


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with (
        serve_network([boss], tmp_path_factory.mktemp("data"), patience=2) as server,
        SyncNetwork(data=server.data) as network,
    ):
        yield network


@pytest.fixture(scope="module")
def urls():
    with ExitStack() as stack:
        yield {name: stack.enter_context(serve_asgi_app(create_app)) for name, create_app in APP_FACTORIES.items()}


@contextmanager
def open_route(url, route, broker, skill="do", **limits):
    """Yield a function that starts a task at `url` through `route`, given a message."""
    if route == "directly":
        with SyncNetwork(url, limits=Limits(**limits)) as network:
            yield lambda command, **options: network.start(skill, {"message": command}, **options)
        return
    name = f"{broker.register(url).name}.{skill}"
    if route == "relayed":
        yield lambda command, **options: broker.start(name, {"message": command}, **options)
    else:
        yield lambda command: broker.start("boss.hand", {"skill": name, "message": command})


@pytest.fixture(params=["directly", "relayed", "delegated"])
def route(request):
    return request.param


parametrize_direct_and_proxied = pytest.mark.parametrize("route", ["directly", "relayed"])


@pytest.fixture(params=["streaming", "polled", "legacy", "rest"])
def start_task(request, route, urls, broker):
    with open_route(urls[request.param], route, broker) as start_task:
        yield start_task


def test_result_is_read_from_artifacts_status_or_message(start_task):
    results = [start_task(command).wait() for command in ("spell", "hem", "greet", "nothing")]
    assert results == ["abc", "hem: hem", "hello", None]


@parametrize_direct_and_proxied
def test_unsuccessful_terminal_state_raises_with_reason(start_task):
    for command, error in (("fail", TaskFailed), ("reject", TaskRejected), ("cancel", TaskCanceled)):
        handle = start_task(command)
        with pytest.raises(error, match="no cloth") as raised:
            handle.wait()
        assert raised.value.task.id == handle.id
        assert not get_task_info(handle.task).outcome_unknown


@parametrize_direct_and_proxied
def test_chunks_are_delivered_exactly_once(start_task):
    handle = start_task("spell")
    assert "".join(update.chunk for update in handle.stream() if update.state is None) == "abc"
    assert [len(handle.refresh().artifacts), handle.result()] == [1, "abc"]


def test_answers_are_routed_to_the_paused_task(start_task):
    handle = start_task("order")
    for answer in ("unsure", "large"):
        with pytest.raises(NeedsPerson, match="which size"):
            handle.wait()
        handle.answer(answer)
    assert handle.wait() == "order: large"


@parametrize_direct_and_proxied
def test_external_auth_required_is_reported_and_cannot_be_approved(start_task):
    handle = start_task("log in")
    with pytest.raises(NeedsPerson, match="sign in first") as raised:
        handle.wait()
    assert raised.value.state.label == "auth-required"
    with pytest.raises(DeputeError, match="not a Depute approval"):
        handle.approve()
    handle.answer("done", handle.waits[0])
    assert handle.wait(for_people=True) == "log in: done"


@parametrize_direct_and_proxied
@pytest.mark.parametrize(("command", "expected_text"), [("sleep", "sleeping"), ("order", "which size?")])
def test_cancel_stops_working_and_paused_tasks(start_task, command, expected_text):
    handle = start_task(command)
    assert any(update.text == expected_text for update in handle.stream())
    assert handle.cancel().status.state.label == "canceled"


@parametrize_direct_and_proxied
def test_conversation_maps_to_one_remote_context(route, urls, broker):
    with open_route(urls["streaming"], route, broker) as start_task:
        first = start_task("context")
        assert (
            first.wait()
            == start_task("context", conversation=first.task.context_id).wait()
            != start_task("context").wait()
        )


def test_attach_to_paused_task_returns_immediately(urls):
    with SyncNetwork(urls["streaming"]) as network:
        with pytest.raises(NeedsPerson) as raised:
            network.call("do", {"message": "order"})
        assert [update.text for update in network.attach(raised.value.task.id).stream()] == ["which size?"]


def test_fasta2a_agent_is_callable(route, urls, broker):
    with open_route(urls["shouter"], route, broker, "message") as start_task:
        assert start_task("hi").wait() == "HI"
        with pytest.raises(TaskFailed):
            start_task("fail").wait()


@parametrize_direct_and_proxied
@pytest.mark.parametrize(
    "script",
    [
        pytest.param(
            {
                "SendStreamingMessage": [
                    {"task": build_task("WORKING")},
                    build_artifact_update("a", False),
                    DROP_CONNECTION,
                ]
            },
            id="dropped",
        ),
        pytest.param(
            {"SendStreamingMessage": [{"task": build_task("WORKING")}, build_artifact_update("a", False)]},
            id="ends early",
        ),
        pytest.param(
            {"SendStreamingMessage": [build_status_update("WORKING"), build_status_update("COMPLETED")]},
            id="leaves out the result",
        ),
        pytest.param({"SendStreamingMessage": [build_status_update("COMPLETED")]}, id="only an end"),
        pytest.param({"SendMessage": {"task": build_task("SUBMITTED")}}, id="does not stream after all"),
        pytest.param(
            {
                "SendStreamingMessage": [build_artifact_update("a", False), DROP_CONNECTION],
                "SubscribeToTask": [
                    {"task": build_task("WORKING", "ab")},
                    build_artifact_update("c"),
                    build_status_update("COMPLETED"),
                ],
            },
            id="resubscribed",
        ),
        pytest.param(
            {
                "SendStreamingMessage": [build_artifact_update("a", False), DROP_CONNECTION],
                "SubscribeToTask": [DROP_CONNECTION],
            },
            id="drops all",
        ),
    ],
)
def test_result_is_recovered_after_incomplete_stream(route, script, broker):
    with run_fake_agent(**STREAMING_CARD) as peer, open_route(peer.url, route, broker) as start_task:
        peer.script |= {"GetTask": build_task("COMPLETED", "abc"), **script}
        handle = start_task("go")
        assert "".join(update.chunk for update in handle.stream() if update.state is None) == "abc"
        assert handle.wait() == "abc"
        assert len(peer.get_requests("SendStreamingMessage")) == 1


@parametrize_direct_and_proxied
def test_resent_artifact_replaces_previous_version(route, broker):
    with run_fake_agent(**STREAMING_CARD) as peer, open_route(peer.url, route, broker) as start_task:
        peer.script["SendStreamingMessage"] = [
            build_artifact_update("draft", False),
            build_artifact_update("final", False),
            build_status_update("COMPLETED"),
        ]
        handle = start_task("go")
        assert [(update.chunk, update.replaces) for update in handle.stream() if update.chunk] == [
            ("draft", False),
            ("final", True),
        ]
        assert handle.wait() == "final"


@pytest.mark.parametrize(
    "events",
    [
        pytest.param(
            [0.3, build_artifact_update("abc", False), build_status_update("COMPLETED")], id="before the first event"
        ),
        pytest.param(
            [
                build_artifact_update("a", False),
                0.3,
                build_artifact_update("b"),
                0.3,
                build_artifact_update("c"),
                build_status_update("COMPLETED"),
            ],
            id="between events",
        ),
    ],
)
def test_idle_timeout_does_not_fail_working_task(events):
    with (
        run_fake_agent(**STREAMING_CARD) as peer,
        open_route(peer.url, "directly", None, idle=0.1, patience=0) as start_task,
    ):
        peer.script |= {"SendStreamingMessage": events, "GetTask": build_task("WORKING")}
        assert start_task("go").wait() == "abc"


def test_stalled_stream_falls_back_to_polling():
    with run_fake_agent(**STREAMING_CARD) as peer, open_route(peer.url, "directly", None, idle=0.1) as start_task:
        peer.script |= {
            "SendStreamingMessage": [build_status_update("WORKING"), 1000],
            "GetTask": build_task("FAILED", text="jammed"),
        }
        with pytest.raises(TaskFailed, match="jammed"):
            start_task("go").wait()


def test_stream_error_is_raised_without_retry():
    with run_fake_agent(**STREAMING_CARD) as peer, open_route(peer.url, "directly", None) as start_task:
        events = [build_status_update("WORKING"), {"error": {"code": -32603, "message": "jammed"}}]
        peer.script |= {"SendStreamingMessage": events, "GetTask": build_task("WORKING")}
        with pytest.raises(InternalError, match="jammed"):
            start_task("go").wait()


@parametrize_direct_and_proxied
@pytest.mark.parametrize(
    "response",
    [[DROP_CONNECTION], [], Response(status_code=503), Response(status_code=504)],
    ids=["dropped", "empty", "503", "504"],
)
def test_possibly_delivered_call_is_not_retried(route, response, broker):
    with run_fake_agent(**STREAMING_CARD) as peer, open_route(peer.url, route, broker) as start_task:
        peer.script["SendStreamingMessage"] = response
        with pytest.raises(DeputeError, match="Outcome unknown" if route == "relayed" else "not sent again|503"):
            start_task("go").wait()
        assert len(peer.get_requests("SendStreamingMessage")) == 1


@pytest.mark.parametrize(("route", "error"), [("directly", InvalidParams), ("relayed", TaskFailed)])
def test_rejection_message_is_preserved(route, error, broker):
    with run_fake_agent() as peer, open_route(peer.url, route, broker) as start_task:
        peer.script["SendMessage"] = build_error_response(-32602, "too short")
        with pytest.raises(error, match="too short") as raised:
            start_task("go").wait()
        assert "unknown" not in str(raised.value)


@pytest.mark.parametrize(
    ("remote_state", "state", "expected_outcome_unknown"),
    [("COMPLETED", "completed", None), ("WORKING", "failed", True)],
)
def test_rejected_cancellation_is_not_reported_as_canceled(remote_state, state, expected_outcome_unknown, broker):
    with run_fake_agent() as peer, open_route(peer.url, "relayed", broker) as start_task:
        peer.script |= {
            "SendMessage": {"task": build_task("WORKING")},
            "GetTask": lambda _: (
                build_task(remote_state, "abc") if peer.get_requests("CancelTask") else build_task("WORKING")
            ),
            "CancelTask": build_error_response(-32002, "too late"),
        }
        handle = start_task("go")
        wait_until(lambda: peer.get_requests("GetTask"))
        final_task = handle.cancel()
        assert (final_task.status.state.label, get_task_info(final_task).outcome_unknown) == (
            state,
            expected_outcome_unknown,
        )


def test_legacy_card_is_discovered_at_legacy_path(route, broker):
    with run_fake_agent() as peer:
        card = {"name": "old", "url": peer.url, "skills": [{"id": "do"}]}
        response = {"kind": "message", "messageId": "m", "role": "agent", "parts": [{"kind": "text", "text": "hi"}]}
        peer.script = {"/.well-known/agent.json": JSONResponse(card), "message/send": response}
        with open_route(peer.url, route, broker) as start_task:
            assert start_task("go").wait() == "hi"


def test_token_is_not_sent_to_other_origin(monkeypatch):
    with run_fake_agent() as first, run_fake_agent() as second:
        first.card, second.script["SendMessage"] = second.card, {"task": build_task("COMPLETED", "ok")}
        with SyncNetwork(first.url, token="for-the-first") as network:
            assert network.call("do", {"message": "go"}) == "ok"
        assert first.requests[0].headers["authorization"] == "Bearer for-the-first"
        monkeypatch.setenv("DEPUTE_URL", first.url)
        monkeypatch.setenv("DEPUTE_TOKEN", "for-the-first")
        with SyncNetwork(second.url) as network:
            network.cards()
        assert not any("authorization" in request.headers for request in second.requests)


def test_protected_card_error_mentions_credentials():
    with run_fake_agent() as peer, SyncNetwork(peer.url) as network:
        peer.script["/.well-known/agent-card.json"] = Response(status_code=401)
        with pytest.raises(Unauthenticated, match=r"401.*needs credentials"):
            network.cards()


def test_depute_agent_in_other_network_keeps_schemas_and_effects(broker, tmp_path):
    remote_agent = Agent("far", "Counts.")

    @remote_agent.skill(effect="pure")
    async def count(to: int, runtime: Runtime) -> list[int]:
        """Use to count sheep."""
        return list(range(await runtime.ask_caller("From?", int), to))

    with serve_agent(remote_agent, tmp_path) as server:
        broker.register(server.url, bearer=server.issue_token("guest"))
        handle = broker.start(broker.choose("count sheep"), {"to": 3})
        with pytest.raises(InvalidParams):
            handle.answer("some")
        handle.answer(1)
        assert handle.wait() == [1, 2]
        with pytest.raises(InvalidParams, match="to"):
            broker.call("far.count", {"to": "x"})


def test_external_conversations_are_isolated_per_user(tmp_path):
    with serve_network([boss], tmp_path) as server, SyncNetwork(data=tmp_path) as admin, run_fake_agent() as peer:
        peer.script["SendMessage"] = {"task": build_task("COMPLETED", "done")}
        arguments = {"skill": f"{admin.register(peer.url).name}.do", "message": "go"}
        for person in ("ada", "bob", "ada"):
            with SyncNetwork(server.url, token=server.issue_token(person)) as network:
                network.call("boss.hand", arguments, conversation="chat")
        sent_messages = [
            json.loads(request.state.body)["params"]["message"] for request in peer.get_requests("SendMessage")
        ]
        assert [message.get("contextId") for message in sent_messages] == [None, None, "c1"]
