"""Agent Card discovery."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx

from depute.errors import DeputeError
from depute.protocol.card import CARD_PATH, LEGACY_CARD_PATH, AgentCard
from depute.protocol.card_reader import MAX_CARD_BYTES, UnusableCard, parse_card
from depute.protocol.errors import AgentNotFound, Forbidden, Unauthenticated, Unavailable, parse_error
from depute.transport.connections import Headers
from depute.transport.http import HttpClient, NotFound


@dataclass(frozen=True, slots=True)
class FetchedCard:
    """A card's JSON `document`, with the `url` and the `etag` of its response."""

    url: str
    document: Any
    """The unmodified JSON, which is what a signature covers."""
    etag: str | None

    def parse(self) -> AgentCard:
        """Return the validated card.

        Raises:
            UnusableCard: The document is not a valid Agent Card.
        """
        return parse_card(self.document, self.url.partition("?")[0], fetched_from=self.url)


async def discover_card(http: HttpClient, url: str, headers: Headers) -> FetchedCard:
    """Fetch the card at `url` if it ends in `.json`, or else at the well-known paths under it.

    The exceptions are those of `fetch_card`.
    """
    if urlsplit(url).path.endswith(".json"):
        return await fetch_card(http, url, headers)
    with suppress(NotFound):
        return await fetch_card(http, url + CARD_PATH, headers)
    with suppress(NotFound):
        return await fetch_card(http, url + LEGACY_CARD_PATH, headers)
    raise NotFound(f"{url} has no card at {CARD_PATH} or {LEGACY_CARD_PATH}.")


async def fetch_card(
    http: HttpClient, url: str, headers: Headers, cached: FetchedCard | None = None, *, max_bytes: int = MAX_CARD_BYTES
) -> FetchedCard:
    """Fetch the card at `url`. Return `cached` if the server reports that it has not changed.

    Raises:
        NotFound: There is no card at `url`.
        UnusableCard: The response is a redirect or is not JSON.
        ProtocolError: The server rejected the credentials in `headers`, or is unavailable.
        Unreachable: The connection failed.
    """
    if cached and cached.etag and cached.etag.isascii():
        headers = {**headers, "if-none-match": cached.etag}
    response = await http.transport.open("GET", url, {"accept": "application/json", **headers})
    body = await http.read_body(response, max_bytes)
    if cached and response.status_code == 304:
        return cached
    redacted_url = url.partition("?")[0]  # the query may contain an API key
    if response.status_code != 200:
        raise _to_card_error(redacted_url, response, body)
    try:
        return FetchedCard(url, json.loads(body), response.headers.get("etag"))
    except (ValueError, RecursionError) as error:
        raise UnusableCard(f"{redacted_url} is not an Agent Card: it is not JSON ({error}).") from None


def _to_card_error(redacted_url: str, response: httpx.Response, body: bytes) -> DeputeError:
    status = response.status_code
    text = f"{redacted_url} answered HTTP {status} {response.reason_phrase}."
    if status in (401, 403):
        return (Unauthenticated if status == 401 else Forbidden)(f"{text} The card needs credentials that it accepts.")
    if response.has_redirect_location:
        return UnusableCard(f"{text} It redirects to {response.headers['location']}; use that URL.")
    with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        if isinstance(error := parse_error(json.loads(body)["error"]), AgentNotFound):  # a broker's error
            return error
    return NotFound(text) if status in (404, 405, 410) else Unavailable(text) if status >= 429 else UnusableCard(text)
