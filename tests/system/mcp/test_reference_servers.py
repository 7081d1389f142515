"""The official MCP reference servers as agents, over stdio. `make test-system` installs them."""

import base64
import gzip
import json
import shlex
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel

from depute import File, NeedsPerson, SyncNetwork, TaskFailed
from depute.protocol.external import StdioCommand
from support.fixtures import create_network_fixture
from support.waiting import wait_until

pytestmark = pytest.mark.system

PROGRAMS = Path(__file__).parent / "node_modules" / ".bin"
IMAGE = b"\x89PNG\r\n\x1a\n"
IMAGE_CONTENT = [{"type": "image", "data": base64.b64encode(IMAGE).decode(), "mimeType": "image/png"}]

EVERYTHING_CALLS = {
    "echo": ({"message": "hi"}, "Echo: hi"),
    "get-annotated-message": ({"messageType": "success", "includeImage": True}, "image/png"),
    "get-env": ({}, "PATH"),
    "get-resource-links": ({"count": 2}, "demo://resource/dynamic/text/2"),
    "get-resource-reference": ({}, "text/plain"),
    "get-structured-content": ({"location": "Chicago"}, "'temperature': 36"),
    "get-sum": ({"a": 1, "b": 2.5}, "is 3.5"),
    "get-tiny-image": ({}, "image/png"),
}
FILESYSTEM_CALLS = {  # in order
    "create_directory": ({"path": "notes"}, "created directory"),
    "write_file": ({"path": "draft.txt", "content": "größe 1\n"}, "wrote to draft.txt"),
    "edit_file": ({"path": "draft.txt", "edits": [{"oldText": "1", "newText": "2"}]}, "+größe 2"),
    "move_file": ({"source": "draft.txt", "destination": "notes/a.txt"}, "moved draft.txt"),
    "read_file": ({"path": "notes/a.txt"}, "größe 2"),
    "read_text_file": ({"path": "notes/a.txt", "head": 1}, "größe 2"),
    "read_multiple_files": ({"paths": ["notes/a.txt"]}, "größe 2"),
    "list_directory": ({"path": "."}, "[DIR] notes"),
    "list_directory_with_sizes": ({"path": "notes"}, "10 B"),
    "directory_tree": ({"path": "."}, '"a.txt"'),
    "search_files": ({"path": ".", "pattern": "*.png"}, "photo.png"),
    "get_file_info": ({"path": "photo.png"}, "size: 8"),
    "list_allowed_directories": ({}, "my files"),
}


class Media(BaseModel):
    content: list[dict]


server = create_network_fixture([])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mcp")
    (directory / "my files").mkdir()
    (directory / "my files" / "photo.png").write_bytes(IMAGE)
    return directory


@pytest.fixture(scope="module")
def network(server, directory):
    assert PROGRAMS.exists(), "Run `make tests/system/mcp/node_modules/.installed`."
    commands = {
        "everything": ["sh", "-c", f"exec {shlex.quote(str(PROGRAMS / 'mcp-server-everything'))} stdio 2>stderr.log"],
        "files": [str(PROGRAMS / "mcp-server-filesystem"), "my files"],
    }
    with SyncNetwork(data=server.data) as network:
        for name, argv in commands.items():
            # The gzip tool's default argument is a remote URL, which this variable makes it refuse.
            env = {"GZIP_ALLOWED_DOMAINS": "localhost"}
            command = StdioCommand(argv=argv, working_directory=str(directory), env=env)
            command.authorization_token = server.issue_token("local", audience=command.audience)
            assert network.register(command, mcp=True, name=name, trust_annotations=True).warnings == []
        yield network


def list_skills(network, agent):
    return {tool.skill for tool in network.tools() if tool.agent == agent}


def wait_for_question(handle):
    with pytest.raises(NeedsPerson):
        handle.wait()
    return handle.waits[0].text


def test_only_tools_for_declared_capabilities_are_offered(network):
    assert list_skills(network, "files") == {*FILESYSTEM_CALLS, "read_media_file"}
    assert list_skills(network, "everything") - EVERYTHING_CALLS.keys() == {
        "gzip-file-as-resource",
        "simulate-research-query",
        "toggle-simulated-logging",
        "toggle-subscriber-updates",
        "trigger-elicitation-request",
        "trigger-long-running-operation",
    }


@pytest.mark.parametrize("tool", EVERYTHING_CALLS)
def test_everything_tool_returns_its_result(network, tool):
    arguments, expected = EVERYTHING_CALLS[tool]
    assert expected in str(network.call(f"everything.{tool}", arguments))


@pytest.mark.parametrize("tool", ["toggle-simulated-logging", "toggle-subscriber-updates"])
def test_calls_share_the_state_of_one_process(network, tool):
    assert [network.call(f"everything.{tool}").split()[0] for _ in range(2)] == ["Started", "Stopped"]


def test_embedded_resource_becomes_a_file(network):
    arguments = {"name": "a.gz", "data": "data:text/plain,hello", "outputType": "resource"}
    file = network.call("everything.gzip-file-as-resource", arguments)
    assert (file.name, gzip.decompress(file.content)) == ("a.gz", b"hello")


def test_long_running_tool_completes(network):
    result = network.call("everything.trigger-long-running-operation", {"duration": 0.1, "steps": 2})
    assert result.startswith("Long running operation completed")


def test_elicitation_form_is_answered(network):
    handle = network.start("everything.trigger-elicitation-request")
    assert "Please provide" in wait_for_question(handle)
    handle.answer({"name": "Ada", "integer": 3, "untitledMultipleSelectEnum": ["Guitar"]})
    assert "Favorite Integer: 3" in handle.wait()


def test_concurrent_tasks_get_their_own_questions_and_one_is_canceled(network, directory):
    python, java, canceled = (
        network.start("everything.simulate-research-query", {"topic": topic, "ambiguous": True})
        for topic in ("python", "java", "canceled")
    )
    assert any((update.text or "").endswith("...") for update in canceled.stream())
    canceled.cancel()
    answers = [(python, "python", "snake"), (java, "java", "historical")]
    for handle, topic, answer in answers:
        assert f'"{topic}"' in wait_for_question(handle)
        handle.answer({"interpretation": answer})
    for handle, topic, answer in answers:
        assert f"Research Report: {topic} ({answer})" in handle.wait()
    wait_until(lambda: 'terminal status "cancelled"' in (directory / "stderr.log").read_text())


def test_filesystem_tools_read_and_write(network):
    for tool, (arguments, expected) in FILESYSTEM_CALLS.items():
        assert expected in network.call(f"files.{tool}", arguments)["content"], tool
    with pytest.raises(TaskFailed, match="outside allowed directories"):
        network.call("files.read_text_file", {"path": "../stderr.log"})


def test_media_file_is_returned_as_data_and_as_a_file(network):
    data, file = network.call("files.read_media_file", {"path": "photo.png"})
    assert (data, file) == ({"content": IMAGE_CONTENT}, File(media_type="image/png", content=IMAGE))
    assert network.call("files.read_media_file", {"path": "photo.png"}, returns=Media).content == IMAGE_CONTENT


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_media_file_passes_through_the_mcp_endpoint(server, network, mode):
    headers = {"authorization": f"Bearer {server.local_token}"}
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False, timeout=30) as http,
        Client(streamable_http_client(f"{server.url}/mcp", http_client=http), mode=mode) as client,
    ):
        result = await client.call_tool("files__read_media_file", {"path": "photo.png"})
    text, image = result.content
    assert result.structured_content == {"content": IMAGE_CONTENT}
    assert (json.loads(text.text)["content"][0]["data"], base64.b64decode(image.data)) == ("(attached)", IMAGE)
