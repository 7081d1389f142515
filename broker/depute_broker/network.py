"""A broker and its agents in one process."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastapi import FastAPI

from depute.broker_api import Agent, AgentService, IdentityMode, Listener
from depute.errors import DefinitionError
from depute.settings import load_settings
from depute_broker.app import create_broker_app


def create_network_app(
    agents: Iterable[Agent], listener: Listener, service_options: Mapping[str, Any] = {}, /, **options: Any
) -> FastAPI:
    """Return the application of a broker that hosts `agents`, to be served on `listener`.

    Args:
        service_options: Further arguments for each `AgentService`.
        options: The options of `depute up`.

    Raises:
        DefinitionError: Two agents have the same name.
    """
    settings = load_settings(**options)
    services: dict[str, AgentService] = {}
    for agent in agents:
        if agent.name in services:
            raise DefinitionError(f"Two agents are called {agent.name}. Rename one.")
        urls = {"broker": listener.url, "public_url": f"{listener.url}/agents/{agent.name}"}
        services[agent.name] = AgentService(
            agent.card(anonymous=settings.anonymous),
            agent.skills,
            settings.model_copy(update=urls),
            IdentityMode.HOSTED,
            config=agent.config,
            lifespan=agent.lifespan,
            schedules=agent.schedules,
            model=agent.model,
            in_process=listener.in_process,
            **service_options,
        )
    return create_broker_app(settings, services.values(), listener)
