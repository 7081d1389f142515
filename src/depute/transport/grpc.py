"""The gRPC binding. It requires the `grpc` extra."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
import httpx
from google.protobuf.message import DecodeError

from depute.errors import DeputeError, Unreachable
from depute.protocol import errors
from depute.protocol.base import Json
from depute.protocol.protobuf import SERVICE, STATUS_KEY, decode_message, from_status, get_message_types, to_message
from depute.protocol.requests import VERSION, VERSION_HEADER
from depute.transport.bindings import Binding
from depute.transport.connection_errors import ConnectionSetupFailed
from depute.transport.connections import Headers
from depute.transport.outbound import get_tls_context, get_user_agent
from depute.transport.proxies import ForwardProxy, select_proxy

_ERRORS_BY_CODE: dict[str, type[DeputeError]] = {
    "UNAVAILABLE": Unreachable,
    "DEADLINE_EXCEEDED": Unreachable,
    "CANCELLED": Unreachable,
    "UNAUTHENTICATED": errors.Unauthenticated,
    "PERMISSION_DENIED": errors.Forbidden,
    "NOT_FOUND": errors.TaskNotFound,
    "INVALID_ARGUMENT": errors.InvalidParams,
    "FAILED_PRECONDITION": errors.UnsupportedOperation,
    "UNIMPLEMENTED": errors.MethodNotFound,
    "RESOURCE_EXHAUSTED": errors.TooLarge,
}
"""The errors for a gRPC status that has no A2A error details."""


class GrpcBinding(Binding):
    """A2A 1.0 over gRPC. An unauthenticated call is repeated once if the transport can renew its credentials."""

    async def call(self, operation: str, params: Json, headers: Headers, *, may_idle: bool = False) -> Any:
        """See `Binding.call`."""
        try:
            return await self._call_once(operation, params, headers, may_idle)
        except errors.Unauthenticated:
            if (renewed_headers := await self.http.transport.renew_credentials(self.interface.url, headers)) is None:
                raise
        return await self._call_once(operation, params, renewed_headers, may_idle)

    async def stream(
        self, operation: str, params: Json, headers: Headers, *, may_idle: bool = False
    ) -> AsyncGenerator[Any]:
        """See `Binding.stream`."""
        has_yielded = False
        try:
            async with aclosing(self._stream_once(operation, params, headers, may_idle)) as responses:
                async for response in responses:
                    has_yielded = True
                    yield response
            return
        except errors.Unauthenticated:
            if (
                has_yielded
                or (renewed_headers := await self.http.transport.renew_credentials(self.interface.url, headers)) is None
            ):
                raise
        async with aclosing(self._stream_once(operation, params, renewed_headers, may_idle)) as responses:
            async for response in responses:
                yield response

    async def _call_once(self, operation: str, params: Json, headers: Headers, may_idle: bool) -> Any:
        call = await self._start_call("unary_unary", operation, params, headers)
        with self._translate_errors(call):
            async with asyncio.timeout(None if may_idle else self.http.limits.idle):
                return self._parse_response(operation, await call)

    async def _stream_once(self, operation: str, params: Json, headers: Headers, may_idle: bool) -> AsyncGenerator[Any]:
        call = await self._start_call("unary_stream", operation, params, headers)
        with self._translate_errors(call):
            while True:
                async with asyncio.timeout(None if may_idle else self.http.limits.idle):
                    response = await call.read()
                if response is grpc.aio.EOF:
                    return
                yield self._parse_response(operation, response)

    def _parse_response(self, operation: str, response: bytes) -> Any:
        return decode_message(response, get_message_types(operation)[1], self.http.limits.reply_values)

    async def _start_call(self, call_type: str, operation: str, params: Json, headers: Headers) -> Any:
        request_type = get_message_types(operation)[0]
        request = to_message(params, request_type)
        method = getattr(await self._connect_channel(), call_type)(
            f"/{SERVICE.full_name}/{operation}", request_type.SerializeToString
        )
        return method(request, metadata=[*((k.lower(), v) for k, v in headers.items()), (VERSION_HEADER, VERSION)])

    async def _connect_channel(self) -> Any:
        """Connect before calling, to distinguish a call that was not sent from one whose response was lost."""
        url, channels = self.interface.url, self.http.transport.grpc_channels
        channel = channels.get(url) or channels.setdefault(url, self._create_channel())
        with suppress(TimeoutError):
            async with asyncio.timeout(self.http.limits.connect):
                while (state := channel.get_state(try_to_connect=True)).name in ("IDLE", "CONNECTING"):
                    await channel.wait_for_state_change(state)
        if channel.get_state().name != "READY":
            route = f"{url} through the proxy {proxy}" if (proxy := self._select_proxy()) else url
            # gRPC does not report why a channel failed.
            hint = " If its certificate is from a private CA, set SSL_CERT_FILE." if url.startswith("grpcs") else ""
            raise Unreachable(f"Cannot connect to {route}.{hint}", sent=False)
        return channel

    def _select_proxy(self) -> ForwardProxy | None:
        return select_proxy(httpx.URL(self.interface.url.replace("grpc", "http", 1)), self.http.transport.proxy_scope)

    def _create_channel(self) -> Any:
        scheme, _, address = self.interface.url.partition("://")
        if (proxy := self._select_proxy()) and proxy.url.scheme != "http":  # gRPC would connect directly
            raise ConnectionSetupFailed(f"gRPC cannot use the proxy {proxy}, because it supports only http:// proxies.")
        options = [
            ("grpc.max_receive_message_length", self.http.limits.reply_bytes),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.primary_user_agent", get_user_agent()),
            ("grpc.http_proxy", str(proxy.url)) if proxy else ("grpc.enable_http_proxy", 0),
        ]
        if scheme == "grpc":
            return grpc.aio.insecure_channel(f"dns:///{address}", options)
        get_tls_context()  # reports an unreadable SSL_CERT_FILE
        certificates = Path(path).read_bytes() if (path := os.environ.get("SSL_CERT_FILE")) else None
        return grpc.aio.secure_channel(f"dns:///{address}", grpc.ssl_channel_credentials(certificates), options)

    @contextmanager
    def _translate_errors(self, call: Any) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise self._convert_error(error) from None
        except TimeoutError:
            raise Unreachable(f"The connection to {self.interface.url} timed out (Limits.idle).") from None
        except (ValueError, errors.TooLarge) as error:
            raise errors.InvalidAgentResponse(f"Invalid response from {self.interface.url}: {error}") from None
        finally:
            call.cancel()

    def _convert_error(self, error: Any) -> DeputeError:
        with suppress(DecodeError):
            if status_bytes := (error.trailing_metadata() or {}).get(STATUS_KEY):
                a2a_error = from_status(status_bytes)
                if type(a2a_error) is not errors.ProtocolError:
                    return a2a_error
        name = error.code().name
        return _ERRORS_BY_CODE.get(name, errors.InternalError)(
            f"{self.interface.url} answered {name}: {error.details()}"
        )
