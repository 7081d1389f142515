"""Argument resolution for text-only and file-only callers, and `on_message` handlers."""

import json
from collections.abc import AsyncIterator
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from depute import Agent, Artifact, Chunk, File, Message, Part, Runtime, SkillError, SyncNetwork, TaskRejected
from support.fixtures import create_agent_fixture
from support.messages import build_send_params
from support.servers import serve_agent

pytestmark = pytest.mark.both_stores

desk = Agent("desk", "A front desk.")
posted = []


@desk.skill(effect="pure")
def weather(city: str, days: int = 1) -> dict:
    """Use for the weather forecast in a city."""
    return {"asked": city, "days": days}


@desk.skill(effect="pure")
def book(room: str, night: date, guests: int) -> str:
    """Use to look for a free hotel room.

    Args:
        room: Its number.
    """
    return f"{room} {night} {guests}"


@desk.skill(approval=False)
def post(notice: str) -> None:
    """Use to pin a notice to the board."""
    posted.append(notice)


@desk.skill(effect="pure")
def weigh(files: list[File], unit: str = "bytes") -> str:
    """Use to measure uploads."""
    return f"{[len(file.content) for file in files]} {unit}"


@desk.skill(effect="pure", scopes=["vault"])
def vault(code: str) -> str:
    """Use to open the secret vault."""
    return "gold"


@desk.skill(effect="pure", deduplicate=False)
def tide(place: str) -> str:
    """Tells what changes by the minute."""
    return place


chat = Agent("chat", "Talks.")
chat.skill(book, effect="pure")


@chat.on_message
async def talk(message: Message, runtime: Runtime) -> AsyncIterator[Message | Artifact | Chunk]:
    if message.text == "report":
        yield Artifact(artifact_id="table", name="Table", parts=[Part(data=[1])])
        yield Chunk(Artifact(artifact_id="words", parts=[Part(text="a")]))
        yield Chunk(Artifact(artifact_id="words", parts=[Part(text="b")]), append=True, last=True)
    elif message.text == "ask":
        yield message.reply(await runtime.ask_caller("What?"))
    elif message.text == "no":
        raise SkillError("I will not.", state="rejected")
    else:
        yield message.reply(f"You said {message.text}")


server = create_agent_fixture(desk)


chat_server = create_agent_fixture(chat)


def build_text_params(*parts, **fields):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return build_send_params("", None, **{"parts": parts, "metadata": None} | fields)


def send_parts(server, *parts, reply_to=None, **fields):
    return server.call_rpc("SendMessage", build_text_params(*parts, taskId=reply_to and reply_to["id"], **fields))[
        "result"
    ]["task"]


def get_question(task):
    assert task["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"
    return task["status"]["message"]["parts"][0]["text"]


def get_result(task):
    return task["artifacts"][0]["parts"][0]["text"]


@pytest.mark.parametrize("text", ['{"city": "Oslo"}', '\ufeff {"city": "Oslo"}\r\n', '```json\n{"city": "Oslo"}\n```'])
def test_json_text_is_parsed_as_arguments_and_the_result_has_a_text_fallback(server, text):
    data, text_fallback = send_parts(server, text)["artifacts"][0]["parts"]
    assert data["data"] == json.loads(text_fallback["text"]) == {"asked": "Oslo", "days": 1}


def test_prose_is_routed_to_the_matching_skill_as_its_string_argument(server):
    text = "What is the weather forecast for Oslo?"
    assert send_parts(server, text)["artifacts"][0]["parts"][0]["data"]["asked"] == text


@pytest.mark.parametrize(
    "answer",
    [
        '{"room": "007", "night": "2025-01-02", "guests": 2}',
        "room: 007\r\nnight: 2025-01-02\r\nguests: 2",
        "- room: 007\n- night: 2025-01-02\n- guests: 2",
        "Room: 007\nNight: 2025-01-02\nGuests: 2",
        'room: "007", night: "2025-01-02", guests: 2',
        'Sure:\n```json\n{"room": "007", "night": "2025-01-02", "guests": 2}\n```',
        "room=007, night=2025-01-02 guests=2",
        {"data": {"room": "007", "night": "2025-01-02", "guests": 2.0}},
    ],
)
def test_missing_arguments_are_requested_and_the_answer_completes_the_task(server, answer):
    task = send_parts(server, "Is a hotel room free?")
    assert "room (string): Its number." in get_question(task) and "night (date as YYYY-MM-DD)" in get_question(task)
    done = send_parts(server, answer, reply_to=task)
    assert (done["id"], get_result(done)) == (task["id"], "007 2025-01-02 2")


@pytest.mark.parametrize("text", ['Look up {"city": "Oslo", "days": 3}, please', "city: Oslo, days: 3"])
def test_arguments_are_extracted_from_the_first_message(server, text):
    assert json.loads(send_parts(server, text)["artifacts"][0]["parts"][1]["text"]) == {"asked": "Oslo", "days": 3}


def test_json_embedded_in_prose_is_inferred_and_requires_approval(server):
    assert send_parts(server, 'Never send {"notice": "x"}')["status"]["state"] == "TASK_STATE_AUTH_REQUIRED"


@pytest.mark.parametrize("text", ['{"city": "Oslo",}', "{'city': 'Oslo'}", "{city: Oslo}"])
def test_capitalized_skill_name_or_invalid_json_is_not_used_as_an_argument(server, text):
    task = send_parts(server, "Weather.", reply_to=send_parts(server, "Hello"))
    assert "weather needs" in get_question(task)
    assert "not valid JSON" in get_question(send_parts(server, text, reply_to=task))


def test_argument_missing_from_json_text_is_requested(server):
    task = send_parts(server, '{"room": "1", "guests": 2}', metadata={"skillId": "book"})
    assert get_result(send_parts(server, "2025-01-02", reply_to=task)) == "1 2025-01-02 2"


def test_file_is_retained_across_skill_selection(server):
    for answer in ("weigh", "measure uploads"):
        assert (
            get_result(send_parts(server, answer, reply_to=send_parts(server, "Hello", {"raw": "YQ=="}))) == "[1] bytes"
        )


def test_non_object_data_with_a_file_is_rejected(server):
    parts = {"data": [1]}, {"raw": "YQ=="}
    assert server.call_rpc("SendMessage", build_text_params(*parts))["error"]["code"] == -32602
    assert "takes no file" in get_question(
        send_parts(server, *parts, reply_to=send_parts(server, "Is a hotel room free?"))
    )


def test_invalid_value_is_requested_again_across_a_restart(tmp_path):
    with serve_agent(desk, tmp_path) as server:
        task = send_parts(server, "Hello")
        assert "- book: Use to look" in get_question(task) and "vault" not in get_question(task)
        assert "book needs" in get_question(send_parts(server, "book", reply_to=task))
        repeated_question = get_question(send_parts(server, "room: 1, night: tomorrow, guests: 2", reply_to=task))
        assert "night: Write the date as YYYY-MM-DD" in repeated_question and "guests" not in repeated_question
    with serve_agent(desk, tmp_path) as server:
        assert get_result(send_parts(server, "2025-01-02", reply_to=task)) == "1 2025-01-02 2"


def test_inferred_call_with_an_effect_requires_approval(tmp_path):
    with serve_agent(desk, tmp_path) as server:
        task = send_parts(server, "Pin a notice to the board")
        assert task["status"]["state"] == "TASK_STATE_AUTH_REQUIRED"
        assert (
            send_parts(server, "Lunch is late", metadata={"skillId": "post"})["status"]["state"]
            == "TASK_STATE_COMPLETED"
        )
    with serve_agent(desk, tmp_path), SyncNetwork(data=tmp_path) as network:
        assert posted == ["Lunch is late"]
        handle = network.attach(task["id"])
        handle.approve()
        handle.wait()
        assert posted[1:] == ["Pin a notice to the board"]


def test_text_is_not_routed_to_a_skill_whose_scope_the_caller_lacks(server):
    assert "Which of these" in get_question(send_parts(server, "open the secret vault"))
    assert (
        server.call_rpc("SendMessage", build_text_params("1234", metadata={"skillId": "vault"}))["error"]["code"]
        == -32000
    )
    assert (
        get_result(
            server.call_rpc(
                "SendMessage",
                build_text_params("open the secret vault"),
                token=server.issue_token("ada", scopes=["vault"]),
            )["result"]["task"]
        )
        == "gold"
    )


def test_file_parts_fill_file_parameters(server):
    one, two = {"raw": "YQ=="}, {"raw": "YWI", "filename": "b.txt"}
    assert get_result(send_parts(server, one, two)) == "[1, 2] bytes"
    assert get_result(send_parts(server, {"data": {"unit": "B"}}, two)) == "[2] B"
    assert get_result(send_parts(server, "measure uploads", one)) == "[1] bytes"
    assert (
        server.call_rpc(
            "SendMessage", build_text_params({"data": {"city": "x"}}, one, metadata={"skillId": "weather"})
        )["error"]["code"]
        == -32005
    )


fragments = st.sampled_from(
    ["book", "room:", "night=", "guests: ", "2", "{", "}", '"city"', ":", "\n", " ", "hotel room", "[]"]
)


@given(st.lists(st.lists(fragments, max_size=6).map("".join), min_size=1, max_size=4))
def test_arbitrary_text_results_in_a_question_or_completion(server, messages):
    task = None
    for text in messages:
        task = send_parts(server, text, reply_to=task)
        if task["status"]["state"] != "TASK_STATE_INPUT_REQUIRED":
            assert task["status"]["state"] == "TASK_STATE_COMPLETED"
            break


def test_deduplicate_false_creates_a_task_per_duplicate_message(server):
    for skill, task_count in (("weather", 1), ("tide", 2)):
        sent = [send_parts(server, "Oslo", messageId="1", metadata={"skillId": skill}) for _ in range(2)]
        assert len({task["id"] for task in sent}) == task_count


def test_a_handler_replies_with_a_message(chat_server):
    response = chat_server.call_rpc("SendMessage", build_text_params("hi", contextId="c"))["result"]["message"]
    assert (response["parts"], response["role"], response["contextId"]) == (
        [{"text": "You said hi"}],
        "ROLE_AGENT",
        "c",
    )
    assert "taskId" not in response
    assert [list(event) for event in chat_server.collect_events("SendStreamingMessage", build_text_params("hi"))] == [
        ["message"]
    ]


def test_message_handler_yields_artifacts_and_chunks(chat_server):
    assert send_parts(chat_server, "report")["artifacts"] == [
        {"artifactId": "table", "name": "Table", "parts": [{"data": [1]}]},
        {"artifactId": "words", "parts": [{"text": "a"}, {"text": "b"}]},
    ]


def test_message_handler_can_ask_and_reject_and_typed_calls_bypass_it(chat_server):
    assert send_parts(chat_server, "this", reply_to=send_parts(chat_server, "ask"))["status"]["message"]["parts"] == [
        {"text": "this"}
    ]
    assert get_result(send_parts(chat_server, '{"room": "1", "night": "2025-01-02", "guests": 2}')) == "1 2025-01-02 2"
    with SyncNetwork(data=chat_server.data) as network:
        assert network.call("chat.talk", {"message": "hi"}) == network.start("chat.talk", "hi").wait() == "You said hi"
        with pytest.raises(TaskRejected, match="I will not"):
            network.call("chat.talk", "no")
