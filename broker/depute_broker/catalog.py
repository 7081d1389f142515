"""The broker's AI Catalog."""

from depute.protocol.card import CARD_PATH
from depute.protocol.catalog import CARD_MEDIA_TYPE, CATALOG_VERSION, Catalog, CatalogEntry
from depute_broker.directory.registry import AgentRegistry


def build_catalog(registry: AgentRegistry, base_url: str) -> Catalog:
    """List the network's own agents under `base_url`. External and imported agents are not exported."""
    entries = [
        CatalogEntry(
            identifier=f"{base_url}/agents/{name}",
            type=CARD_MEDIA_TYPE,
            url=f"{base_url}/agents/{name}{CARD_PATH}",
            display_name=name,
            description=agent.registration.card.description,
        )
        for name, agent in sorted(registry.agents.items())
        if not agent.registration.is_external
    ]
    return Catalog(spec_version=CATALOG_VERSION, entries=entries)
