"""The parts of an agent that `Agent.from_openapi` builds. It needs no broker."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from depute.client.openapi_request import OpenApiSource, build_openapi_request
from depute.errors import DefinitionError
from depute.openapi.description import ServiceDescription
from depute.openapi.loading import LoadedService, load_service
from depute.openapi.skill import create_operation_skills
from depute.protocol.errors import InvalidParams
from depute.protocol.external import ExternalAgentRequest
from depute.protocol.names import slugify_name
from depute.skills.lifespan import Lifespan
from depute.skills.skill import Skill
from depute.transport.credentials import CredentialsTransport
from depute.transport.http import HttpClient
from depute.transport.limits import Limits

logger = logging.getLogger("depute.openapi")


class AgentParts(NamedTuple):
    """The arguments of an `Agent`, and its skills."""

    name: str
    service: ServiceDescription
    lifespan: Lifespan
    skills: dict[str, Skill]


def load_agent_parts(source: OpenApiSource, approval: Any, options: Mapping[str, Any]) -> AgentParts:
    """Load the document `source`, and log its warnings. Raises DefinitionError."""
    try:
        request = build_openapi_request(source, options)
    except InvalidParams as error:
        raise DefinitionError(str(error)) from None
    # An agent's file may be imported while an event loop runs on this thread.
    with ThreadPoolExecutor(1) as executor:
        service, request = executor.submit(asyncio.run, _load_with_new_client(request)).result()
    name = request.name or slugify_name(service.title)
    for warning in service.warnings:
        logger.warning("Agent %s: %s", name, warning)

    @asynccontextmanager
    async def open_credentials() -> AsyncIterator[CredentialsTransport]:
        async with _open_client() as http:
            yield CredentialsTransport(http, request, service.base_url)

    skills = create_operation_skills(name, service, lambda context: context.resources.lifespan_value, approval)
    return AgentParts(name, service, open_credentials, skills)


async def _load_with_new_client(request: ExternalAgentRequest) -> LoadedService:
    async with _open_client() as http:
        return await load_service(http, request)


@asynccontextmanager
async def _open_client() -> AsyncIterator[HttpClient]:
    http = HttpClient(Limits())
    try:
        yield http
    finally:
        await http.close()
