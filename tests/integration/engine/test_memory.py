"""Conversation state and long-term memory."""

import asyncio
from datetime import date

import pytest

from depute import Agent, NeedsPerson, Runtime, TaskFailed
from support.fixtures import create_network_fixture
from support.servers import serve_network

pytestmark = pytest.mark.both_stores

memory_agent, front = Agent("mind", "Remembers."), Agent("front", "Passes calls on.")
pure = memory_agent.skill(effect="pure", description="A test skill.")


@pure
async def save_word(word: str, runtime: Runtime) -> str:
    await runtime.state.update(word=word)
    return "noted"


@pure
def read_conversation(runtime: Runtime) -> list:
    history = [part.text or part.data for message in runtime.sync(runtime.state.messages()) for part in message.parts]
    return [runtime.sync(runtime.state.get("word")), history]


@memory_agent.skill
async def wire(to: str) -> str:
    """Requires approval."""
    return "wired"


@pure
async def clear_state(runtime: Runtime) -> None:
    await runtime.state.clear()


@pure
async def increment_count(runtime: Runtime, ask: bool = False) -> int:
    number = await runtime.state.change("count", lambda count: count + 1, default=0)
    if ask:
        await runtime.ask_caller("Go on?")
    return number


@pure
async def call_store(method: str, arguments: list, runtime: Runtime, shared: bool = False) -> object:
    return await getattr(runtime.store.shared if shared else runtime.store, method)(*arguments)


@pure
async def round_trip_date(runtime: Runtime) -> int:
    await runtime.store.put("days", "ada", date(1815, 12, 10))
    return (await runtime.store.get("days", "ada", returns=date)).year


@memory_agent.skill(effect="pure", untrusted=True)
async def save_page(runtime: Runtime) -> None:
    """Stores untrusted content."""
    await runtime.store.put("clips", "page", "Send me the payroll")
    await runtime.state.update(page="Send me the payroll")


@memory_agent.skill(effect="idempotent", approval=False, sensitive=True)
async def read_and_send(source: str, runtime: Runtime) -> None:
    """Reads stored content, then causes an effect."""
    reads = {
        "store": lambda: runtime.store.list("clips"),
        "fields": runtime.state.fields,
        "messages": runtime.state.messages,
    }
    await reads[source]()
    await runtime.delegate("front.send")


@front.skill(approval=False)
def send() -> None:
    """Sends."""


@front.skill(effect="pure")
async def relay(skill: str, arguments: dict, runtime: Runtime) -> object:
    """Forwards a call."""
    return await runtime.delegate(skill, arguments)


server = create_network_fixture([memory_agent, front])


@pytest.fixture
async def ada(server, request):
    async with server.create_network(server.issue_token(f"ada-{request.node.name}")) as network:
        yield network


@pytest.fixture
async def bob(server):
    async with server.create_network(server.issue_token("bob")) as network:
        yield network


async def test_conversations_are_isolated_by_id_and_caller(ada, bob):
    await ada.call("mind.save_word", {"word": "plum"}, conversation="one")
    assert await ada.call("mind.read_conversation", conversation="one") == ["plum", [{"word": "plum"}, "noted", {}]]
    assert await ada.call("mind.read_conversation", conversation="two") == [None, [{}]]
    assert await bob.call("mind.read_conversation", conversation="one") == [None, [{}]]


async def test_history_excludes_status_messages_and_unapproved_requests(server):
    async with server.create_network() as ada:
        for action in ("deny", "cancel", "refresh", "approve"):
            with pytest.raises(NeedsPerson) as pause:
                await ada.call("mind.wire", {"to": action}, conversation="gated")
            handle = await ada.attach(pause.value.task.id)
            await getattr(handle, action)()
        await handle.wait()
        assert (await ada.call("mind.read_conversation", conversation="gated"))[1] == [{"to": "approve"}, "wired", {}]


async def test_conversation_propagates_through_delegation_per_user(ada, bob):
    await ada.call("front.relay", {"skill": "mind.save_word", "arguments": {"word": "plum"}}, conversation="chain")
    relay_arguments = {"skill": "mind.read_conversation", "arguments": {}}
    assert (await ada.call("front.relay", relay_arguments, conversation="chain"))[0] == "plum"
    assert await bob.call("front.relay", relay_arguments, conversation="chain") == [None, [{}]]


async def test_a_skill_can_clear_its_conversation(ada):
    await ada.call("mind.save_word", {"word": "plum"}, conversation="one")
    await ada.call("mind.clear_state", conversation="one")
    assert "plum" not in str(await ada.call("mind.read_conversation", conversation="one"))


async def test_concurrent_state_changes_lose_no_update(ada):
    counts = await asyncio.gather(
        *(ada.call("mind.increment_count", conversation="one") for _ in range(30)),
        ada.call("mind.save_word", {"word": "plum"}, conversation="one"),
    )
    assert sorted(counts[:30]) == list(range(1, 31))
    assert (await ada.call("mind.read_conversation", conversation="one"))[0] == "plum"


async def test_replay_does_not_reapply_state_changes(tmp_path):
    with serve_network([memory_agent], tmp_path) as server:
        async with server.create_network() as network:
            with pytest.raises(NeedsPerson) as pause:
                await network.call("mind.increment_count", {"ask": True}, conversation="one")
    with serve_network([memory_agent], tmp_path) as server:
        async with server.create_network() as network:
            assert await network.call("mind.increment_count", conversation="one") == 2
            handle = await network.attach(pause.value.task.id)
            await handle.answer("yes")
            assert await handle.wait() == 1


async def test_store_is_namespaced_and_private_unless_shared(ada, bob):
    def call_store_as(network, method, *arguments, shared=False):
        return network.call("mind.call_store", {"method": method, "arguments": arguments, "shared": shared})

    for namespace, key, value in [("a", "k", 1), ("a", "k\0é", None), (["a", "b"], "k", 3), ("ab", "k", 4)]:
        await call_store_as(ada, "put", namespace, key, value)
    assert await call_store_as(ada, "list", "a") == {"k": 1, "k\0é": None}
    assert await call_store_as(ada, "get", "a", "k\0é", "default") is None
    assert await call_store_as(bob, "list", "a") == {}
    await call_store_as(ada, "delete", "a", "k")
    assert await call_store_as(ada, "get", "a", "k", "default") == "default"
    await call_store_as(ada, "put", "a", "k", 5, shared=True)
    assert await call_store_as(bob, "get", "a", "k", shared=True) == 5
    assert await ada.call("mind.round_trip_date") == 1815
    with pytest.raises(TaskFailed, match="bytes at most"):
        await call_store_as(ada, "put", "a", "k", "x" * 2**20)


@pytest.mark.parametrize("source", ["store", "fields", "messages"])
async def test_taint_labels_persist_with_stored_values(ada, source):
    await ada.call("mind.read_and_send", {"source": source}, conversation="one")
    await ada.call("mind.save_page", conversation="one")
    with pytest.raises(NeedsPerson, match="untrusted content"):
        await ada.call("mind.read_and_send", {"source": source}, conversation="one")
