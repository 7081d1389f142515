"""An in-process transport from a parent's `TaskService` to a child's."""

import asyncio
from contextvars import Context

from depute.auth.caller import Caller
from depute.protocol.directory import DirectoryEntry
from depute.protocol.requests import CancelTaskRequest, GetTaskRequest, SendMessageRequest, TaskRequest
from depute.remote.agent_client import AgentClient, AgentEndpoint
from depute.remote.directory import AgentDirectory
from depute.transport.bindings import Binding
from depute.transport.http import HttpClient
from depute.transport.limits import Limits

_PARENT = Caller("agent", "parent")
_HTTP = HttpClient(Limits())
"""It sends nothing: task watchers read its limits."""


class _InProcessBinding(Binding):
    def __init__(self, card, service, draw_latency):
        super().__init__(_HTTP, card.supported_interfaces[0])
        self._service, self._draw_latency = service, draw_latency

    async def call(self, operation, params, headers, *, may_idle=False):
        request_type, handle_request = {
            "SendMessage": (SendMessageRequest, self._service.send_message),
            "GetTask": (GetTaskRequest, self._service.get_task),
            "CancelTask": (CancelTaskRequest, self._service.cancel_task),
        }[operation]
        return (await self._send(handle_request, _PARENT, request_type.model_validate(params))).to_dict()

    async def stream(self, operation, params, headers, *, may_idle=False):
        stream = await self._send(self._service.subscribe, _PARENT, TaskRequest.model_validate(params))
        while not stream.is_done:
            for event in await self._send(stream.read_events):
                yield event.to_dict()

    async def _send(self, handle_request, *args):
        """The request is handled even if its sender is cancelled."""

        async def serve():
            await asyncio.sleep(self._draw_latency())
            return await handle_request(*args)

        request = asyncio.create_task(serve(), context=Context())
        request.add_done_callback(lambda _: request.cancelled() or request.exception())
        await asyncio.wait([request])
        await asyncio.sleep(self._draw_latency())
        return request.result()


class _InProcessEndpoint(AgentEndpoint):
    binding = None


async def _get_credentials(url):
    return {}


class InProcessDirectory(AgentDirectory):
    def __init__(self, card, service, draw_latency):
        super().__init__(_HTTP, lambda _: _get_credentials, "off")
        endpoint = _InProcessEndpoint(_HTTP, DirectoryEntry(name=card.name, card=card, up=True))
        endpoint.binding = _InProcessBinding(card, service, draw_latency)
        self.clients[card.name] = AgentClient(endpoint, _get_credentials)

    async def refresh(self, name=None):
        pass
