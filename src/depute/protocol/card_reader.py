"""Parses a published Agent Card, in A2A 1.0, 0.3 or an older format, into a 1.0 card."""

import json
import re
from collections.abc import Container, Iterator
from itertools import count
from typing import Any
from urllib.parse import urljoin, urlsplit

from pydantic.alias_generators import to_camel

from depute.errors import DeputeError
from depute.protocol.base import Json
from depute.protocol.card import SCHEME_TYPES, AgentCapabilities, AgentCard, AgentExtension, AgentInterface, AgentSkill
from depute.protocol.compat.card_schemas import collect_schemas
from depute.protocol.errors import InvalidAgentResponse, TooLarge
from depute.protocol.json_limits import check_json_limits
from depute.protocol.tools import extract_tools

MAX_CARD_BYTES = 4 * 1024 * 1024
MAX_CARD_VALUES = 200_000
MAX_CARD_NESTING = 64
MAX_CARD_SKILLS = 2000

_BINDINGS = {"jsonrpc": "JSONRPC", "jsonrpc20": "JSONRPC", "grpc": "GRPC", "httpjson": "HTTP+JSON", "rest": "HTTP+JSON"}
_SCHEME_KEYS_BY_TYPE = {old.lower(): new for new, old in SCHEME_TYPES.items()}


class UnusableCard(DeputeError):
    """A document cannot be parsed as an Agent Card."""


def parse_card(document: Any, source: str = "This", *, fetched_from: str | None = None) -> AgentCard:
    """Parse `document` leniently. Only a name and a skill list are required.

    An optional field of the wrong type is treated as unset.

    Args:
        document: The card as JSON data.
        source: The subject of error messages, such as a URL or a file name.
        fetched_from: The URL of the card, against which interface URLs are resolved.

    Raises:
        UnusableCard: A required field is missing, an extension is invalid, or the card exceeds a size limit.
    """
    try:
        check_json_limits(json.dumps(document).encode(), MAX_CARD_VALUES, MAX_CARD_NESTING)
        card = _build_card(document, fetched_from)
        card.to_json()  # raises ValueError for a lone surrogate
        extract_tools(card)
    except (ValueError, InvalidAgentResponse, TooLarge) as error:
        raise UnusableCard(f"{source} is not a valid Agent Card: {str(error).rstrip('.')}.") from None
    except RecursionError:
        raise UnusableCard(f"{source} is not a valid Agent Card: it is nested too deeply.") from None
    return card


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Return `name`, or else the first of `name-2`, `name-3` and so on that is not in `used_names`."""
    candidates = (f"{name}-{number}" if number > 1 else name for number in count(1))
    return next(candidate for candidate in candidates if candidate not in used_names)


def _build_card(document: Any, fetched_from: str | None) -> AgentCard:
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    card = _normalize_keys(document)
    # ProtoJSON omits an empty list, so a valid 1.0 card may have no `skills` key.
    skill_entries = card.get("skills", [] if "supportedInterfaces" in card else None)
    if not isinstance(skill_entries, list):
        raise ValueError("it has no `skills` list")
    if len(skill_entries) > MAX_CARD_SKILLS:
        raise ValueError(f"it is over the limit of {MAX_CARD_SKILLS} skills")
    if not (name := _to_string(card.get("name"))):
        raise ValueError("it has no `name`")
    description = _to_string(card.get("description"))
    # An agent that lists no skills still accepts messages.
    skills = _parse_skills(skill_entries or [{"id": "message", "description": description}])
    input_modes = _to_string_list(card.get("defaultInputModes")) or ["text/plain"]
    capabilities = _normalize_keys(card.get("capabilities"))
    extensions = collect_schemas(list(_parse_extensions(capabilities.get("extensions"))), skills, input_modes)
    has_extended_card = capabilities.get("extendedAgentCard", card.get("supportsAuthenticatedExtendedCard"))
    return AgentCard(
        name=name,
        description=description,
        version=_to_string(card.get("version")),
        supported_interfaces=_parse_interfaces(card, fetched_from),
        capabilities=AgentCapabilities(
            streaming=_to_bool(capabilities.get("streaming")),
            push_notifications=_to_bool(capabilities.get("pushNotifications")),
            extended_agent_card=_to_bool(has_extended_card),
            extensions=extensions or None,
        ),
        default_input_modes=input_modes,
        default_output_modes=_to_string_list(card.get("defaultOutputModes")) or ["text/plain"],
        skills=[skill for skill, _ in skills],
        provider=_normalize_keys(card.get("provider")) or None,
        documentation_url=_to_string(card.get("documentationUrl")) or None,
        icon_url=_to_string(card.get("iconUrl")) or None,
        security_schemes=dict(_parse_security_schemes(card.get("securitySchemes"))) or None,
        security_requirements=_parse_security_requirements(card),
        signatures=_filter_objects(card.get("signatures")) or None,
    )


def _parse_skills(entries: list[Any]) -> list[tuple[AgentSkill, Json]]:
    """Return each skill together with the JSON fields that it was parsed from."""
    skills: dict[str, tuple[AgentSkill, Json]] = {}
    for number, entry in enumerate(entries, 1):
        fields = {"name": entry} if isinstance(entry, str) else _normalize_keys(entry)
        name = _to_string(fields.get("name"))
        if not (skill_id := _to_string(fields.get("id")) or re.sub(r"\s+", "_", name)):
            raise ValueError(f"skill {number} has neither an `id` nor a `name`")
        skill = AgentSkill(
            id=make_unique_name(f"{skill_id}-{number}", skills) if skill_id in skills else skill_id,
            name=name or skill_id,
            description=_to_string(fields.get("description")) or name or skill_id,
            tags=_to_string_list(fields.get("tags")),
            examples=_to_string_list(fields.get("examples")) or None,
            input_modes=_to_string_list(fields.get("inputModes")) or None,
            output_modes=_to_string_list(fields.get("outputModes")) or None,
            security_requirements=_parse_security_requirements(fields),
        )
        skills[skill.id] = skill, fields
    return list(skills.values())


def _parse_interfaces(card: Json, fetched_from: str | None) -> list[AgentInterface]:
    entries = [
        *_filter_objects(card.get("supportedInterfaces")),
        {"url": card.get("url"), "transport": card.get("preferredTransport")},
        *_filter_objects(card.get("additionalInterfaces")),
    ]
    if fetched_from and not any(_to_string(entry.get("url")) for entry in entries):
        entries = [{"url": fetched_from.partition("/.well-known/")[0]}]
    interfaces: dict[tuple[str, str, str], AgentInterface] = {}
    for entry in map(_normalize_keys, entries):
        if url := _to_string(entry.get("url")):
            binding = _to_string(entry.get("protocolBinding")) or _to_string(entry.get("transport")) or "JSONRPC"
            binding = _BINDINGS.get(re.sub(r"[\W_]", "", binding).lower(), binding)
            version = _to_string(entry.get("protocolVersion")) or _to_string(card.get("protocolVersion"))
            version = version or ("1.0" if entry.get("protocolBinding") == binding else "0.3")
            if fetched_from and binding != "GRPC":  # a gRPC address has no scheme
                url = _resolve_interface_url(url, fetched_from)
            tenant = _to_string(entry.get("tenant")) or None
            interface = AgentInterface(url=url, protocol_binding=binding, protocol_version=version, tenant=tenant)
            interfaces.setdefault((url, binding, version[:3]), interface)
    return list(interfaces.values())


def _resolve_interface_url(url: str, fetched_from: str) -> str:
    """Resolve a relative `url`, or one whose host is a wildcard bind address, against `fetched_from`."""
    parts, source = urlsplit(urljoin(fetched_from, url)), urlsplit(fetched_from)
    if parts.hostname in ("0.0.0.0", "::"):
        parts = parts._replace(scheme=source.scheme, netloc=source.netloc)
    return parts.geturl()


def _parse_extensions(entries: Any) -> Iterator[AgentExtension]:
    for entry in _filter_objects(entries):
        if uri := _to_string(entry.get("uri")):
            params = entry.get("params")
            yield AgentExtension(
                uri=uri,
                description=_to_string(entry.get("description")) or None,
                required=_to_bool(entry.get("required")),
                params=params if isinstance(params, dict) else None,
            )


def _parse_security_schemes(declared: Any) -> Iterator[tuple[str, Json]]:
    for name, definition in declared.items() if isinstance(declared, dict) else ():
        scheme = _normalize_keys(definition)
        if scheme_key := _SCHEME_KEYS_BY_TYPE.get(_to_string(scheme.pop("type", None)).lower()):
            yield name, {scheme_key: {"location" if key == "in" else key: value for key, value in scheme.items()}}
        elif supported := {key: _normalize_keys(value) for key, value in scheme.items() if key in SCHEME_TYPES}:
            yield name, supported


def _parse_security_requirements(fields: Json) -> list[Json] | None:
    legacy_requirements = [
        {"schemes": {name: {"list": _to_string_list(scopes)} for name, scopes in requirement.items()}}
        for requirement in _filter_objects(fields.get("security"))
    ]
    return _filter_objects(fields.get("securityRequirements")) or legacy_requirements or None


def _normalize_keys(value: Any) -> Json:
    if not isinstance(value, dict):
        return {}
    return {to_camel(key) if "_" in key else key: item for key, item in value.items() if item is not None}


def _filter_objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _to_string(value: Any) -> str:
    return str(value).strip() if type(value) in (str, int, float) else ""


def _to_string_list(value: Any) -> list[str]:
    return list(filter(None, map(_to_string, value if isinstance(value, list) else [value])))


def _to_bool(value: Any) -> bool | None:
    return value if isinstance(value, bool) else {"true": True, "false": False}.get(_to_string(value).lower())
