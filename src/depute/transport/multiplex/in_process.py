"""Requests to a server on the same event loop. Only bytes cross, so the two sides share no object."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import unquote, urlsplit

from depute.transport.multiplex.asgi_call import HTTP_SCOPE, AsgiApp, AsgiCall
from depute.transport.multiplex.exchange import Exchange


class InProcessServer:
    """The application that this process serves at `url`, which has no path."""

    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        self.url = url
        # With TLS it serves the broker's routes too, since this process may not trust or resolve its own certificate.
        self._prefix = f"{url}/" if address.scheme == "https" else f"{url}/agents/"
        self._host_header = (b"host", address.netloc.encode())
        self._scope = HTTP_SCOPE | {
            "scheme": address.scheme,
            "root_path": "",
            "server": (address.hostname, address.port),
        }
        self._app: AsgiApp | None = None
        self._calls: dict[asyncio.Task[None], AsgiCall] = {}

    @asynccontextmanager
    async def serve(self, app: AsgiApp, grace_seconds: float) -> AsyncIterator[None]:
        """Accept requests for the duration of the block. Open ones then have `grace_seconds` to finish."""
        self._app = app
        try:
            yield
        finally:
            self._app = None
            if self._calls:
                await asyncio.wait(self._calls, timeout=grace_seconds)
            for task, call in list(self._calls.items()):
                call.reset()
                task.cancel()

    def start_exchange(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes, read_timeout: float | None
    ) -> Exchange | None:
        """Start a request, or return None unless `url` is served here at present."""
        if not (self._app and url.startswith(self._prefix)):
            return None
        path, _, query = url.removeprefix(self.url).partition("?")
        raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        raw_headers += (self._host_header, (b"content-length", b"%d" % len(body)))
        request = {"method": method, "path": unquote(path), "query_string": query.encode(), "headers": raw_headers}
        call = AsgiCall(body)
        exchange = Exchange(url, read_timeout, call.receive_control)
        self._calls[task := call.start(self._app, {**self._scope, **request}, exchange.receive_record)] = call
        task.add_done_callback(self._calls.pop)
        return exchange
