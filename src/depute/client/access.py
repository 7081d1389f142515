"""Resolves the server URL and the token of a client."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from depute.auth.data_directory import find_local_access
from depute.errors import SetupError
from depute.options import parse_url
from depute.transport.connections import Headers
from depute.transport.proxies import ProxyScope
from depute.transport.urls import is_same_origin


@dataclass(frozen=True, slots=True)
class ServerAccess:
    """A server's base `url`, and the bearer `token` for it, which is empty for an anonymous caller."""

    url: str
    token: str = field(repr=False)
    proxy_scope: ProxyScope = ProxyScope.ALL_HOSTS
    """A proxy receives no token for a server on this machine or on a private network."""

    @classmethod
    def resolve(cls, url: str | None, token: str | None, data: str | Path | None) -> Self:
        """Complete `url` and `token` from the environment, then from the data directory `data` of a local server.

        Raises:
            SetupError: No URL is available, or the URL or the token is malformed.
        """
        url, token = url or os.environ.get("DEPUTE_URL"), token or os.environ.get("DEPUTE_TOKEN")
        data_directory = Path(data or os.environ.get("DEPUTE_DATA") or ".depute").expanduser()
        try:
            url = url and parse_url(url)
        except ValueError as error:
            raise SetupError(f"{error}.") from None
        environment_url = os.environ.get("DEPUTE_URL", "").strip()
        if (
            url
            and environment_url
            and token == os.environ.get("DEPUTE_TOKEN")
            and not is_same_origin(url, environment_url)
        ):
            token = None  # it belongs to another server
        local = None if url and token else find_local_access(data_directory, url=url)
        if not (url := url or (local.url if local else None)):
            raise SetupError(
                f"No server has used {data_directory}. Start one with `depute up`, or pass a URL with --url."
            )
        token = re.sub(r"(?i)^bearer +", "", (token or (local.token if local else "")).strip())
        if not re.fullmatch(r"[ -~]*", token):
            raise SetupError(
                "The token contains a line break or a character that is not printable ASCII. Copy it again."
            )
        scope = ProxyScope.NO_HOSTS if local else ProxyScope.PUBLIC_HOSTS if token else ProxyScope.ALL_HOSTS
        return cls(url, token, scope)

    async def get_auth_headers(self, url: str) -> Headers:
        """Return the headers for `url`. The token is sent only to its own origin, whatever URL a card contains."""
        return {"authorization": f"Bearer {self.token}"} if self.token and is_same_origin(url, self.url) else {}
