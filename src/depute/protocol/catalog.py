"""The AI Catalog, with which a host lists several Agent Cards, as in version 0.9 of its specification."""

from typing import Any

from depute.protocol.base import Model

CATALOG_PATH = "/.well-known/ai-catalog.json"
CATALOG_MEDIA_TYPE = "application/ai-catalog+json"
CARD_MEDIA_TYPE = "application/a2a-agent-card+json"
CATALOG_VERSION = "0.9"


class CatalogEntry(Model):
    """One artifact, such as a card or a nested catalog. It has either a `url` or inline `data`."""

    identifier: str
    type: str
    url: str | None = None
    data: Any = None
    display_name: str | None = None
    description: str | None = None
    version: str | None = None
    updated_at: str | None = None


class Catalog(Model):
    """The artifacts of one host."""

    spec_version: str
    entries: list[CatalogEntry]
