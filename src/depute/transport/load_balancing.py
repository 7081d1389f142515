"""Client-side load balancing across the replicas of one agent."""

import random
import time

import httpx

from depute.errors import Unreachable
from depute.transport.connections import Headers, HttpTransport, TransportWrapper
from depute.transport.multiplex.exchange import Exchange

_EJECTION_SECONDS = 10.0
"""For how long an address that failed is tried last."""


class LoadBalancingTransport(TransportWrapper):
    """Sends each request to a random replica.

    Args:
        inner: The transport that sends the requests.
        addresses: The base URLs of the replicas. Request URLs must start with the first.
    """

    def __init__(self, inner: HttpTransport, addresses: list[str]) -> None:
        super().__init__(inner)
        self._addresses = addresses
        self._ejected_until = dict.fromkeys(addresses, 0.0)

    async def open(
        self, method: str, url: str, headers: Headers, body: bytes | None = None, *, may_idle: bool = False
    ) -> httpx.Response:
        """See `HttpTransport.open`. A request that was certainly not delivered fails over to the next replica."""
        path, untried = url.removeprefix(self._addresses[0]), self._sort_addresses()
        while True:
            address = untried.pop(0)
            try:
                return await self._inner.open(method, address + path, headers, body, may_idle=may_idle)
            except Unreachable as error:
                self._ejected_until[address] = time.monotonic() + _EJECTION_SECONDS
                if error.sent or not untried:  # only the caller knows whether the request is idempotent
                    raise

    async def open_exchange(self, url: str, headers: Headers, body: bytes, *, may_idle: bool) -> Exchange | None:
        """See `HttpTransport.open_exchange`. Each call selects its own replica."""
        path, address = url.removeprefix(self._addresses[0]), self._sort_addresses()[0]
        try:
            return await self._inner.open_exchange(address + path, headers, body, may_idle=may_idle)
        except Unreachable:
            self._ejected_until[address] = time.monotonic() + _EJECTION_SECONDS
            raise

    def _sort_addresses(self) -> list[str]:
        now = time.monotonic()
        return sorted(self._addresses, key=lambda address: (max(self._ejected_until[address], now), random.random()))
