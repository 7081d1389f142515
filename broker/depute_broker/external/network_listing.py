"""Lists the agents of another network, from a Depute broker's directory or from an AI Catalog."""

import re
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from pydantic import ValidationError

from depute.broker_api import CredentialsTransport, NotFound, fetch_card
from depute.errors import DeputeError, Unreachable
from depute.protocol.base import Json, Model
from depute.protocol.card import CARD_PATH
from depute.protocol.card_reader import UnusableCard
from depute.protocol.catalog import CARD_MEDIA_TYPE, CATALOG_MEDIA_TYPE, CATALOG_PATH, CatalogEntry
from depute.protocol.errors import InvalidAgentResponse, Unauthenticated, parse_response

MAX_IMPORTED_AGENTS = 1000
_MAX_LISTING_BYTES = 64 * 1024 * 1024
_MAX_CATALOG_DEPTH, _MAX_CATALOG_COUNT = 4, 100
_DIRECTORY_PATH = "/directory"
_SUPPORTED_CATALOG_VERSION = re.compile(r"0\.9|1\.\d+")


class ListedAgent(NamedTuple):
    """An agent as its network lists it."""

    key: str
    """Its name in a directory, or its identifier in a catalog."""
    card_url: str
    """The URL of its card, or of the catalog that embeds the card."""
    document: Any = None
    """The card, unless it must be fetched."""
    name: str | None = None
    is_up: bool = True


class Listing(NamedTuple):
    """The `agents` at `url`. `warnings` describe the entries that were left out."""

    url: str
    agents: list[ListedAgent]
    warnings: list[str]


class _DirectoryEntry(Model):
    """The card stays unparsed, so that an invalid one excludes only its agent."""

    name: str
    card: Json
    up: bool
    outside: bool = False


class _Directory(Model):
    revision: str
    agents: list[_DirectoryEntry]


class _UnparsedCatalog(Model):
    spec_version: str
    entries: list[Any]


async def discover_listing(credentials: CredentialsTransport, url: str) -> Listing:
    """Read `url` if it ends in `.json`, or else the directory or the catalog under it.

    The directory comes first, because only it says which agents are running.

    Raises:
        NotFound: There is no listing.
        DeputeError: The listing cannot be read.
    """
    errors: list[DeputeError] = []
    for candidate in [url] if urlsplit(url).path.endswith(".json") else [url + _DIRECTORY_PATH, url + CATALOG_PATH]:
        try:
            return await fetch_listing(credentials, candidate)
        except Unreachable:
            raise
        except NotFound, UnusableCard:
            continue
        except DeputeError as error:
            errors.append(error)
    raise errors[-1] if errors else NotFound(f"{url} is not a broker, and has no AI Catalog at {CATALOG_PATH}.")


async def fetch_listing(credentials: CredentialsTransport, url: str) -> Listing:
    """Read the directory or the catalog at `url`. Raises `DeputeError` unless all of it can be read."""
    document = await _fetch_document(credentials, url)
    if isinstance(document, dict) and "specVersion" in document:
        listing = await _CatalogReader(credentials).read_listing(url, document)
    elif isinstance(document, dict) and "revision" in document and url.endswith(_DIRECTORY_PATH):
        listing = _parse_directory(url, document, needs_signatures=bool(credentials.options.signing_keys))
    else:
        raise NotFound(f"{url.partition('?')[0]} is neither a broker's directory nor an AI Catalog.")
    if (count := len(listing.agents)) > MAX_IMPORTED_AGENTS:
        raise InvalidAgentResponse(f"The network has {count} agents, and at most {MAX_IMPORTED_AGENTS} are imported.")
    return listing


async def _fetch_document(credentials: CredentialsTransport, url: str) -> Any:
    headers = {**await credentials.get_headers(url), "accept": f"{CATALOG_MEDIA_TYPE}, application/json"}
    try:
        return (await fetch_card(credentials.http, url, headers, max_bytes=_MAX_LISTING_BYTES)).document
    except Unauthenticated:
        raise Unauthenticated(
            f"{url.partition('?')[0]} answered HTTP 401: the credentials are missing, invalid, expired or revoked. "
            "Register the network with a valid token in --bearer."
        ) from None


def _parse_directory(url: str, document: Json, *, needs_signatures: bool) -> Listing:
    """Only members are listed, so a network never exports what it imports. A directory's cards are unsigned."""
    base_url = url.removesuffix(_DIRECTORY_PATH)
    agents = [
        ListedAgent(
            key=entry.name,
            card_url=f"{base_url}/agents/{quote(entry.name, safe='')}{CARD_PATH}",
            document=None if needs_signatures else entry.card,
            name=entry.name,
            is_up=entry.up,
        )
        for entry in parse_response(_Directory, document).agents
        if not entry.outside
    ]
    return Listing(url, agents, [])


class _CatalogReader:
    """Collects the newest card of each identifier from a catalog and its nested catalogs."""

    def __init__(self, credentials: CredentialsTransport) -> None:
        self._credentials = credentials
        self._cards: list[tuple[CatalogEntry, str]] = []
        self._visited_urls: set[str] = set()
        self._warnings: list[str] = []

    async def read_listing(self, url: str, document: Json) -> Listing:
        self._visited_urls.add(url)
        await self._read_catalog(url, document, depth=1)
        agents = {
            entry.identifier: ListedAgent(entry.identifier, card_url, entry.data)
            for entry, card_url in sorted(self._cards, key=lambda card: _get_version_order(card[0]))
        }
        return Listing(url, list(agents.values()), self._warnings)

    async def _read_catalog(self, url: str, document: Any, depth: int) -> None:
        catalog = parse_response(_UnparsedCatalog, document)
        if not _SUPPORTED_CATALOG_VERSION.fullmatch(catalog.spec_version):
            raise InvalidAgentResponse(
                f"The AI Catalog has specVersion={catalog.spec_version[:20]!r}. Depute reads 0.9 and 1.x."
            )
        for number, fields in enumerate(catalog.entries, 1):
            try:
                entry = CatalogEntry.model_validate(fields)
                entry_url = urljoin(url, entry.url) if entry.url and entry.data is None else url
            except ValidationError, ValueError:
                self._warnings.append(f"Entry {number} of the AI Catalog is invalid, and is not imported.")
                continue
            media_type = entry.type.partition(";")[0].strip().lower()
            if media_type == CARD_MEDIA_TYPE:
                self._cards.append((entry, entry_url))
            elif media_type == CATALOG_MEDIA_TYPE and (entry.data is not None or entry_url not in self._visited_urls):
                await self._read_nested_catalog(entry, entry_url, depth + 1)

    async def _read_nested_catalog(self, entry: CatalogEntry, url: str, depth: int) -> None:
        subject = f"The nested catalog {entry.identifier[:200]} is not imported"
        if depth > _MAX_CATALOG_DEPTH or len(self._visited_urls) >= _MAX_CATALOG_COUNT:
            self._warnings.append(
                f"{subject}: the limits are {_MAX_CATALOG_DEPTH} levels and {_MAX_CATALOG_COUNT} URLs."
            )
        elif not self._credentials.is_allowed_url(url):
            self._warnings.append(f"{subject}: {describe_foreign_url(url)}")
        else:
            self._visited_urls.add(url)
            document = await _fetch_document(self._credentials, url) if entry.data is None else entry.data
            await self._read_catalog(url, document, depth)


def describe_foreign_url(url: str) -> str:
    """Return why a network's `url` at another origin is not requested."""
    return f"{url[:200]} is at another origin. To allow that origin, add --allow-origin."


def _get_version_order(entry: CatalogEntry) -> tuple[list[int], bool, str]:
    """By semantic version, with a release after its pre-releases, and then by `updatedAt`."""
    match = re.fullmatch(r"v?(\d{1,18}(?:\.\d{1,18})*)(-[^+]+)?(?:\+.+)?", entry.version or "")
    numbers = [int(number) for number in match[1].split(".")] if match else []
    return numbers, not (match and match[2]), entry.updated_at or ""
