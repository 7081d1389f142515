"""The extra fields that let a 0.3 client parse a 1.0 card. No key has a different meaning in the two versions."""

from typing import Any

from depute.protocol.base import Json
from depute.protocol.card import SCHEME_TYPES
from depute.protocol.requests import LEGACY_VERSION, strip_patch_version

_LEGACY_CARD_FIELDS = {"url", "preferredTransport", "protocolVersion", "additionalInterfaces", "security"}
_LEGACY_CARD_FIELDS |= {"supportsAuthenticatedExtendedCard"}


def add_legacy_fields(card: Json) -> Json:
    """Return `card` with its 0.3 fields, or unchanged if it has no 0.3 interface."""
    legacy_interfaces = [
        interface
        for interface in card["supportedInterfaces"]
        if strip_patch_version(interface["protocolVersion"]) == LEGACY_VERSION
    ]
    if not legacy_interfaces:
        return card
    card = _add_legacy_security(card) | {
        "url": legacy_interfaces[0]["url"],
        "preferredTransport": legacy_interfaces[0]["protocolBinding"],
        "protocolVersion": f"{LEGACY_VERSION}.0",
        "skills": [_add_legacy_security(skill) for skill in card["skills"]],
    }
    if card["capabilities"].get("extendedAgentCard"):
        card["supportsAuthenticatedExtendedCard"] = True
    if schemes := card.get("securitySchemes"):
        card["securitySchemes"] = {name: _add_legacy_scheme_type(scheme) for name, scheme in schemes.items()}
    return card


def remove_legacy_fields(card: Json) -> Json:
    """Return `card` without its 0.3 fields.

    Any JSON object is accepted, since signature verification precedes parsing.
    """
    card = dict(_omit_keys(card, _LEGACY_CARD_FIELDS))
    if isinstance(skills := card.get("skills"), list):
        card["skills"] = [_omit_keys(skill, {"security"}) for skill in skills]
    if isinstance(schemes := card.get("securitySchemes"), dict):
        card["securitySchemes"] = {
            name: _omit_keys(scheme, scheme.keys() - SCHEME_TYPES) if isinstance(scheme, dict) else scheme
            for name, scheme in schemes.items()
        }
    return card


def _omit_keys(value: Any, keys: set[str]) -> Any:
    return {key: item for key, item in value.items() if key not in keys} if isinstance(value, dict) else value


def _add_legacy_security(card_or_skill: Json) -> Json:
    security = [
        {name: scopes.get("list", []) for name, scopes in requirement.get("schemes", {}).items()}
        for requirement in card_or_skill.get("securityRequirements", ())
    ]
    return card_or_skill | {"security": security} if security else card_or_skill


def _add_legacy_scheme_type(scheme: Json) -> Json:
    for scheme_key, scheme_type in SCHEME_TYPES.items():
        if scheme_key in scheme:
            fields = {"in" if key == "location" else key: value for key, value in scheme[scheme_key].items()}
            return scheme | fields | {"type": scheme_type}
    return scheme
