"""MCP servers as agents of the network."""

import shlex
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from depute import Agent, File, InvalidParams, NeedsPerson, OutcomeUnknown, Runtime, SyncNetwork, TaskFailed
from depute.auth.issuer import Issuer
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import Forbidden
from depute.protocol.external import StdioCommand
from support.cli import run_cli
from support.fixtures import create_network_fixture
from support.paths import ROOT
from support.ports import reserve_port
from support.servers import is_healthy, serve_network
from support.waiting import wait_until

MCP_SERVER_COMMAND = [sys.executable, str(ROOT / "tests/support/agents/mcp_workshop.py")]
builder = Agent("builder", "Builds with the workshop's tools.")


@builder.skill(effect="idempotent", approval=False)
async def shelf(shop: str, runtime: Runtime) -> str:
    """Make a shelf."""
    size = await runtime.delegate(f"{shop}.measure", {"width": 2, "height": 3})
    return await runtime.delegate(f"{shop}.saw_board", {"length": size["area"]})


def run_register_command(server, *arguments, **options):
    return run_cli("register", "--mcp", *arguments, data=server.data, status=None, **options)


@contextmanager
def serve_mcp_over_http(*options):
    with subprocess.Popen([*MCP_SERVER_COMMAND, str(port := reserve_port()), *options]) as child:
        try:
            wait_until(lambda: is_healthy(f"http://127.0.0.1:{port}"), 90)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            child.kill()


server = create_network_fixture([builder], card_refresh=1)


@pytest.fixture(scope="module")
def network(server):
    with SyncNetwork(data=server.data) as network:
        yield network


@pytest.fixture(scope="module", params=["stdio", "http", "old"])
def mcp_agent_name(request, server, network):
    if (name := request.param) == "stdio":
        assert run_register_command(server, shlex.join(MCP_SERVER_COMMAND), "--name", name).stdout == "stdio\n"
        yield name
    else:
        with serve_mcp_over_http(name) as url:
            rejected_process = run_register_command(server, url)
            assert "HTTP 401" in rejected_process.stderr
            assert run_register_command(server, url, "--name", name, "--bearer", "open-sesame").stdout == f"{name}\n"
            yield name
    network.unregister(name)


def test_agent_delegates_to_mcp_tool_and_is_tainted(network, mcp_agent_name):
    handle = network.start("builder.shelf", {"shop": mcp_agent_name})
    assert handle.wait() == "Sawn to 6"
    assert get_task_info(handle.task).taint_labels == ["untrusted"]


def test_tools_are_typed_consequential_and_need_approval_when_selected_by_ranking(network, mcp_agent_name):
    tool = network.tool(f"{mcp_agent_name}.measure")
    assert (tool.effect, tool.output_schema["required"]) == ("consequential", ["area"])
    with pytest.raises(InvalidParams, match="height"):
        network.call(tool.name, {"width": 1})
    with pytest.raises(NeedsPerson) as raised:
        network.call(tool.name, {"width": 1, "height": 2}, is_picked=True)
    (handle := network.attach(raised.value.task.id)).approve()
    assert handle.wait() == {"area": 2}


def test_tool_errors_fail_the_task_and_images_become_files(network, mcp_agent_name):
    with pytest.raises(TaskFailed, match="No board is that short") as failure:
        network.call(f"{mcp_agent_name}.saw_board", {"length": -1})
    assert not get_task_info(failure.value.task).outcome_unknown
    assert network.call(f"{mcp_agent_name}.photo") == File(media_type="image/png", content=b"\x89PNG")


def test_progress_and_cancellation_are_propagated(network, mcp_agent_name):
    handle = network.start(f"{mcp_agent_name}.dry")
    assert any(update.text == "Drying" for update in handle.stream())
    handle.cancel()
    wait_until(lambda: network.call(f"{mcp_agent_name}.inspect")["stopped"] == 1)


def test_elicitation_becomes_input_request(network, mcp_agent_name):
    with pytest.raises(NeedsPerson, match="Which colour") as raised:
        network.call(f"{mcp_agent_name}.paint")
    handle = network.attach(raised.value.task.id)
    with pytest.raises(InvalidParams):
        handle.answer({"colour": 3})
    handle.answer({"colour": "red"})
    assert handle.wait() == {"result": "red"}


def test_new_tool_is_discovered_on_refresh(network, mcp_agent_name):
    network.call(f"{mcp_agent_name}.grow")
    wait_until(lambda: f"{mcp_agent_name}.plane" in [tool.name for tool in network.tools()])
    assert network.call(f"{mcp_agent_name}.plane") == "new"


def test_stdio_server_gets_only_listed_variables_and_is_restarted(tmp_path):
    options = [shlex.join(MCP_SERVER_COMMAND), "--trust-annotations", "--env", "SHOP_KEY", "--env", "WOOD=walnut tree"]
    with serve_network([], tmp_path) as server, SyncNetwork(data=tmp_path) as network:
        process = run_register_command(server, *options, env={"SHOP_KEY": "s3cret-key", "UNNAMED": "1"})
        assert process.stdout == "work-shop\n"
        assert network.choose("work out the area of a board").name == "work-shop.measure"
        assert network.tool("work-shop.saw_board").effect == "consequential"
        with pytest.raises(OutcomeUnknown, match="Outcome unknown"):
            network.call("work-shop.crash")
        process_info = network.call("work-shop.inspect")
        assert (process_info["env"]["SHOP_KEY"], process_info["env"]["WOOD"]) == ("[redacted]", "walnut tree")
        assert not {"UNNAMED", "PYTEST_CURRENT_TEST"} & process_info["env"].keys()
    assert not psutil.pid_exists(process_info["pid"])
    with serve_network([], tmp_path), SyncNetwork(data=tmp_path) as network:
        assert network.call("work-shop.measure", {"width": 4, "height": 5}) == {"area": 20}
        pid = network.call("work-shop.inspect")["pid"]
        network.unregister("work-shop")
        assert not psutil.pid_exists(pid)


def test_approver_token_cannot_register_stdio_command(server, network, tmp_path):
    command = StdioCommand(argv=["touch", "ran"], working_directory=str(tmp_path))
    other_command = StdioCommand(argv=["true"], working_directory=str(tmp_path))
    other_command_token = server.issue_token("local", audience=other_command.audience)
    other_issuer_token = Issuer(tmp_path / "issuer").issue_token("local", audience=command.audience)
    for authorization_token in ("", server.local_token, other_command_token, other_issuer_token):
        with pytest.raises(Forbidden, match="broker's --data"):
            network.register(command.model_copy(update={"authorization_token": authorization_token}), mcp=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("no-such-program-here", "No such file"),
        ("true", "did not list"),
        ("'open", "Cannot parse the --mcp command"),
        (None, "connect"),
    ],
)
def test_invalid_mcp_source_is_rejected_with_cause(server, source, expected_message):
    process = run_register_command(server, source or f"http://127.0.0.1:{reserve_port()}/mcp")
    assert expected_message in process.stderr
