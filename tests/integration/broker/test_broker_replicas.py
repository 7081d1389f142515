"""Several brokers on one database, and several replicas of one agent."""

from contextlib import ExitStack, contextmanager

import pytest

from depute import Agent, DeputeError, Runtime, SyncNetwork
from depute.auth.agent_identity import AgentIdentity
from depute.auth.signing import ISSUER_AUDIENCE
from depute.transport.limits import Limits
from support.external_agents import build_task, run_fake_agent
from support.ports import reserve_port
from support.postgres import Postgres
from support.processes import run_server_process
from support.servers import HTTP, Server, serve_agent, serve_network
from support.waiting import wait_until

SECRET = "s3cret-value"
MESSAGE_ARGUMENTS = {"message": "go"}

maths, boss = Agent("maths", "Calculates."), Agent("boss", "Delegates.")


@maths.skill(effect="pure")
async def square(number: int) -> int:
    """Use to square a whole number."""
    return number * number


@boss.skill(effect="pure")
async def work(runtime: Runtime) -> int:
    """Has it done."""
    return await runtime.delegate("maths.square", {"number": 3})


def connect_without_retries(server):
    return SyncNetwork(server.url, token=server.local_token, limits=Limits(patience=0))


def request_directory_as_agent(broker, name, method, path, body=None):
    headers = {"authorization": f"Bearer {AgentIdentity(broker.data, name).get_token(ISSUER_AUDIENCE)}"}
    return HTTP.request(method, f"{broker.url}/directory{path}", json=body, headers=headers).raise_for_status().json()


def send_replica_event(broker, event_name, replica, address):
    """Send a heartbeat or a deregistration as a replica of the maths agent."""
    return request_directory_as_agent(
        broker, "maths", "POST", f"/maths/{event_name}", {"replica": replica, "address": address}
    )


def register_maths_agent(broker, address):
    request_directory_as_agent(broker, "maths", "PUT", "/maths", {"address": address, "card": maths.card().to_dict()})


def get_converged_liveness(*brokers):
    """Return each agent's liveness, or None if the brokers' directory revisions differ."""
    directories = [HTTP.get(f"{broker.url}/directory").json() for broker in brokers]
    if len({directory["revision"] for directory in directories}) == 1:
        [states] = {tuple((entry["name"], entry["up"]) for entry in directory["agents"]) for directory in directories}
        return dict(states)
    return None


def create_unreachable_url():
    return f"http://127.0.0.1:{reserve_port()}"


@contextmanager
def serve_two_brokers(database, base_directory):
    """Serve two brokers with separate data directories, as on two machines."""
    with (
        serve_network([], base_directory / "one", database=database) as first_broker,
        serve_network([], base_directory / "two", database=database) as second_broker,
    ):
        yield first_broker, second_broker


def test_deregistration_removes_only_one_replica(tmp_path):
    with serve_network([], tmp_path) as broker:
        register_maths_agent(broker, shared_address := create_unreachable_url())
        revisions = {send_replica_event(broker, "heartbeat", replica, shared_address)["revision"] for replica in "ab"}
        assert revisions == {send_replica_event(broker, "leave", "a", shared_address)["revision"]}
        assert get_converged_liveness(broker) == {"maths": True}
        send_replica_event(broker, "leave", "b", shared_address)
        send_replica_event(
            broker, "heartbeat", "b", shared_address
        )  # a delayed heartbeat that arrives after the deregistration
        assert get_converged_liveness(broker) == {"maths": False}


def test_callers_and_gateway_fail_over_from_unreachable_replicas(tmp_path):
    with serve_network([], tmp_path) as broker, serve_agent(maths, tmp_path, broker=broker.url):
        for replica in range(20):
            send_replica_event(broker, "heartbeat", str(replica), create_unreachable_url())
        with serve_agent(boss, tmp_path, broker=broker.url, patience=0.001), connect_without_retries(broker) as network:
            assert [network.call("maths.square", {"number": 2}) for _ in range(5)] == [4] * 5
            assert [network.call("boss.work") for _ in range(5)] == [9] * 5
        assert "addresses" not in HTTP.get(f"{broker.url}/directory").json()


@pytest.mark.system
def test_broker_replicas_share_keys_directory_and_liveness(postgres, tmp_path):
    database = postgres.create_database()
    with (
        serve_two_brokers(database, tmp_path) as (first_broker, second_broker),
        connect_without_retries(second_broker) as network,
    ):
        with serve_agent(maths, first_broker.data, broker=first_broker.url, database=database):
            with SyncNetwork(
                second_broker.url, token=first_broker.issue_token("ada"), limits=Limits(patience=0)
            ) as ada:
                assert ada.call("maths.square", {"number": 2}) == 4
            send_replica_event(second_broker, "heartbeat", "silent", expiring_address := create_unreachable_url())
            with serve_agent(maths, second_broker.data, broker=second_broker.url, database=database) as second:
                wait_until(lambda: second.url in str(request_directory_as_agent(first_broker, "boss", "GET", "")))
            wait_until(lambda: expiring_address not in str(request_directory_as_agent(first_broker, "boss", "GET", "")))
            assert wait_until(lambda: get_converged_liveness(first_broker, second_broker)) == {"maths": True}
            assert network.call("maths.square", {"number": 3}) == 9
        wait_until(lambda: get_converged_liveness(first_broker, second_broker) == {"maths": False})

        send_replica_event(first_broker, "heartbeat", "wanderer", expiring_address)
        send_replica_event(second_broker, "leave", "wanderer", expiring_address)
        wait_until(
            lambda: get_converged_liveness(first_broker, second_broker) == {"maths": False}, 8
        )  # shorter than the heartbeat timeout


@pytest.mark.system
def test_gateway_and_directory_survive_database_outage(tmp_path):
    with (
        Postgres() as server,
        serve_two_brokers(server.create_database(), tmp_path) as (first_broker, second_broker),
        ExitStack() as stack,
    ):
        stack.enter_context(serve_agent(maths, first_broker.data, broker=first_broker.url))
        wait_until(lambda: get_converged_liveness(first_broker, second_broker) == {"maths": True})
        server.stop()
        # The expiry of this replica proves that the outage has lasted longer than the heartbeat timeout.
        send_replica_event(second_broker, "heartbeat", "silent", expiring_address := create_unreachable_url())
        wait_until(lambda: expiring_address not in str(request_directory_as_agent(second_broker, "boss", "GET", "")))
        with connect_without_retries(second_broker) as network:
            assert network.call(network.choose("square a number"), {"number": 2}) == 4
        server.start()
        stack.enter_context(serve_agent(boss, second_broker.data, broker=second_broker.url))
        wait_until(lambda: get_converged_liveness(first_broker, second_broker) == {"maths": True, "boss": True})


@pytest.mark.system
def test_external_agent_is_replicated_and_secret_is_not_logged_or_stored_in_plaintext(tmp_path):
    with Postgres(log_statement="all") as server, run_fake_agent() as peer:
        peer.script["SendMessage"] = {"task": build_task("COMPLETED", "theirs")}
        database = server.create_database()
        with (
            serve_two_brokers(database, tmp_path) as (first_broker, second_broker),
            connect_without_retries(first_broker) as first,
            connect_without_retries(second_broker) as second,
        ):
            first.register(peer.url, bearer=SECRET)
            assert [network.call("peer.do", MESSAGE_ARGUMENTS, key="k") for network in (second, first)] == [
                "theirs"
            ] * 2
            assert [request.headers["authorization"] for request in peer.get_requests("SendMessage")] == [
                f"Bearer {SECRET}"
            ]

            first.register(peer.url, bearer=SECRET + "2", gate=True)
            pending_handle = first.start("peer.do", MESSAGE_ARGUMENTS)
            with pytest.raises(DeputeError, match=pending_handle.id):
                second.unregister("peer")
            pending_handle.cancel()
            stored = server.run_sql("SELECT value FROM depute_broker.documents", database)
            stored += (server.directory / "log").read_text()
            assert peer.url.encode().hex() in stored
            assert SECRET not in stored
            assert SECRET.encode().hex() not in stored
            second.unregister("peer")
            wait_until(lambda: get_converged_liveness(first_broker, second_broker) == {})


@pytest.mark.system
def test_proxy_tasks_and_liveness_fail_over_after_broker_crash(postgres, tmp_path):
    database, port = postgres.create_database(), reserve_port()
    with run_fake_agent() as peer, serve_network([], tmp_path / "two", database=database) as second_broker:
        peer.script |= {"SendMessage": {"task": build_task("WORKING")}, "GetTask": build_task("WORKING")}
        with run_server_process("broker", "--data", tmp_path / "one", "--database", database, port=port):
            first_broker = Server(f"http://127.0.0.1:{port}", tmp_path / "one", "broker")
            with connect_without_retries(first_broker) as network:
                handle = network.start(f"{network.register(peer.url).name}.do", MESSAGE_ARGUMENTS)
                wait_until(lambda: len(peer.get_requests("GetTask")) > 2)
            register_maths_agent(first_broker, address := create_unreachable_url())
            send_replica_event(first_broker, "heartbeat", "a", address)
            wait_until(lambda: get_converged_liveness(second_broker) == {"maths": True, "peer": True})
        poll_count = len(peer.get_requests("GetTask"))
        peer.script["GetTask"] = build_task("COMPLETED", "theirs")
        wait_until(lambda: get_converged_liveness(second_broker) == {"maths": False, "peer": True})
        wait_until(
            lambda: len(peer.get_requests("GetTask")) > poll_count, 60
        )  # the proxy resumes without a client request
        with connect_without_retries(second_broker) as network:
            assert network.attach(handle.id).wait() == "theirs"
        assert len(peer.get_requests("SendMessage")) == 1
