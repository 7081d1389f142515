"""A broker synchronizes with its other replicas before it reports that no skill matches."""

from depute import Agent, SyncNetwork
from support.servers import serve_agent, serve_network


def test_agent_registered_at_one_replica_is_immediately_selectable_at_another(tmp_path, postgres):
    database = postgres.create_database()
    with (
        serve_network([], tmp_path / "one", database=database) as first_broker,
        serve_network([], tmp_path / "two", database=database) as second_broker,
        SyncNetwork(second_broker.url, token=second_broker.local_token) as network,
    ):
        # Use several agents, since periodic synchronization could propagate one of them in time by chance.
        for agent_name in ("apples", "bricks", "candles"):
            agent = Agent(agent_name, "Counts.")
            agent.skill(count, effect="pure", description=f"Use to count {agent_name}.")
            with serve_agent(agent, first_broker.data, broker=first_broker.url):
                assert network.choose(f"count {agent_name}").agent == agent_name


def test_a_choice_recorded_or_deleted_at_one_replica_applies_at_another(tmp_path, postgres):
    database, agent = postgres.create_database(), Agent("apples", "Counts.")
    agent.skill(count, effect="pure", description="Use to count apples.")
    with (
        serve_network([], tmp_path / "one", database=database) as first_broker,
        serve_network([], tmp_path / "two", database=database) as second_broker,
        serve_agent(agent, first_broker.data, broker=first_broker.url),
        SyncNetwork(first_broker.url, token=first_broker.local_token) as first_network,
        SyncNetwork(second_broker.url, token=second_broker.local_token) as second_network,
    ):
        first_network.record_choice("size of the harvest", "apples.count")
        assert second_network.choose("size of the harvest").name == "apples.count"
        assert first_network.delete_choices() == 1
        assert not second_network.rank("size of the harvest")[0].fits


async def count() -> int:
    return 1
