"""Behaviour that the A2A compatibility kit (TCK) and third-party clients depend on."""

import pytest

from depute import Agent, File, Message
from depute.errors import DefinitionError
from support.agents.acts_agent import agent as acts
from support.agents.kit_agent import agent as kit
from support.fixtures import create_agent_fixture
from support.messages import build_send_params
from support.servers import HTTP

clock = Agent("clock", "Tells the time.")


@clock.skill(effect="pure")
def hour(offset: int = 0) -> str:
    """Use to get the hour in a time zone."""
    return f"{12 + offset}:00"


scale = Agent("scale", "Measures files.")


@scale.skill(effect="pure")
def measure(file: File) -> int:
    """Use to count the bytes of a file."""
    return len(file.content)


viewer = Agent("viewer", "Looks at images.")


@viewer.on_message(effect="pure", input_modes=["image/*"])
def view(message: Message) -> str:
    return "seen"


viewer_server = create_agent_fixture(viewer)
scale_server = create_agent_fixture(scale)
acts_server = create_agent_fixture(acts, anonymous=True)
clock_server = create_agent_fixture(clock)


kit_server = create_agent_fixture(kit)


def send_text(server, text, **fields):
    params = build_send_params(None, None, parts=[{"text": text}], metadata=None, **fields)
    return server.call_rpc("SendMessage", params)["result"]["task"]


@pytest.mark.parametrize(
    ("answers", "expected_result"),
    [(["9"], "21:00"), (["offset: 9"], "21:00"), (["Tokyo", "9"], "21:00"), (["{}"], "12:00")],
)
def test_free_text_requests_input_instead_of_using_defaults(clock_server, answers, expected_result):
    task = send_text(clock_server, "What time is it in Tokyo?")
    for answer in answers:
        assert task["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"
        assert "offset (integer, optional)" in task["status"]["message"]["parts"][0]["text"]
        task = send_text(clock_server, answer, taskId=task["id"])
    assert task["artifacts"][0]["parts"][0]["text"] == expected_result


def test_tck_task_requires_input_until_last_message(kit_server):
    task = send_text(kit_server, "Begin", messageId="tck-input-required-1")
    for text in ("TCK history message 1", "TCK history message 2", "Done"):
        assert task["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"
        task = send_text(kit_server, text, taskId=task["id"], messageId="tck-input-required-1")
    assert task["status"]["state"] == "TASK_STATE_COMPLETED"


@pytest.mark.parametrize(
    ("server_name", "skill", "part", "is_accepted"),
    [
        ("clock_server", "hour", {"data": {"offset": 1}, "mediaType": "application/json; charset=utf-8"}, True),
        ("clock_server", "hour", {"text": '{"offset": 1}', "mediaType": "Text/Markdown"}, True),
        ("clock_server", "hour", {"text": "<offset>1</offset>", "mediaType": "application/xml"}, False),
        ("clock_server", "hour", {"raw": "AA==", "mediaType": "image/png"}, False),
        ("clock_server", None, {"data": {"unknown": 1}, "mediaType": "application/x-unknown"}, False),
        ("scale_server", "measure", {"raw": "AA==", "mediaType": "application/x-unknown"}, True),
        ("viewer_server", None, {"raw": "AA==", "mediaType": "image/png"}, True),
        ("viewer_server", None, {"raw": "AA==", "mediaType": "audio/ogg"}, False),
    ],
)
def test_media_type_must_be_one_that_the_skill_accepts(request, server_name, skill, part, is_accepted):
    params = build_send_params(None, None, parts=[part], metadata=skill and {"skillId": skill})
    response = request.getfixturevalue(server_name).call_rpc("SendMessage", params)
    if is_accepted:
        assert response["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
    else:
        assert response["error"]["code"] == -32005


def test_answer_with_an_unsupported_media_type_is_rejected(kit_server):
    task = send_text(kit_server, "Begin", messageId="tck-input-required-2")
    params = build_send_params(None, None, parts=[{"text": "Done", "mediaType": "audio/ogg"}], taskId=task["id"])
    assert kit_server.call_rpc("SendMessage", params)["error"]["code"] == -32005


def test_card_lists_the_accepted_file_types():
    assert viewer.card().skills[0].input_modes == ["application/json", "text/plain", "image/*"]
    assert ["*/*" in agent.card().skills[0].input_modes for agent in (clock, scale)] == [False, True]


@pytest.mark.parametrize("input_modes", ["image/png", ["png"]])
def test_invalid_input_modes_are_rejected(input_modes):
    with pytest.raises(DefinitionError, match="`input_modes` must be"):
        Agent("other", "Looks at images.").on_message(view, input_modes=input_modes)


def test_queued_handler_streams_a_single_message(acts_server):
    params = build_send_params(None, None, parts=[{"text": "tck-message-response"}], metadata=None)
    assert [list(event) for event in acts_server.collect_events("SendStreamingMessage", params)] == [["message"]]


def test_anonymous_agent_has_no_extended_card(acts_server):
    assert "extendedAgentCard" not in HTTP.get(acts_server.url).json()["capabilities"]
    assert acts_server.call_rpc("GetExtendedAgentCard", {})["error"]["code"] == -32004
