"""A minimal JSON-RPC client, whose own overhead adds little to a measured latency."""

import json
from http.client import HTTPConnection
from typing import Any, Self
from urllib.parse import urlsplit

from bench.model import BenchmarkError, Endpoint


class JsonRpcClient:
    """A context manager that owns one keep-alive connection to `endpoint`."""

    def __init__(self, endpoint: Endpoint) -> None:
        url = urlsplit(endpoint.url)
        self._connection = HTTPConnection(url.netloc, timeout=60)
        self._path = url.path or "/"
        self._headers = {"content-type": "application/json"} | endpoint.headers

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def call_method(self, method: str, params: dict[str, Any]) -> Any:
        """Return the `result` of the response. Raises BenchmarkError if it is an error response."""
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        self._connection.request("POST", self._path, body.encode(), self._headers)
        response = json.load(self._connection.getresponse())
        if "error" in response:
            raise BenchmarkError(f"{method} failed: {response['error']}")
        return response["result"]
