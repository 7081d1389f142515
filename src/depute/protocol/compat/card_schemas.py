"""Moves an external card's schemas into the schema extension, and removes keywords that are unsafe to evaluate."""

from jsonschema_rs import Draft202012Validator, RegexOptions

from depute.protocol.base import Json
from depute.protocol.card import AgentExtension, AgentSkill
from depute.protocol.schemas import REFERENCE_KEYWORDS, measure_schema, transform_schema
from depute.protocol.tools import INLINE_SCHEMA_MARKER, SCHEMAS_URI

MAX_REFERENCES = 1000
MAX_INLINED_VALUES = 1_000_000
MAX_PATTERNS = 1000

_JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_MAX_PATTERN_LENGTH = 2000
_LINEAR_REGEX_OPTIONS = RegexOptions(size_limit=64 * 1024)


def collect_schemas(
    extensions: list[AgentExtension], skills: list[tuple[AgentSkill, Json]], default_modes: list[str]
) -> list[AgentExtension]:
    """Return `extensions` with every skill's schemas, sanitized, in the schema extension.

    `skills` pairs each skill with the JSON fields that it was parsed from. Raises ValueError if the schema extension is
    malformed or a schema exceeds a limit.
    """
    declared = next((extension for extension in extensions if extension.uri == SCHEMAS_URI), None)
    params = (declared and declared.params) or {}
    schemas, modes = params.get("schemas") or [], params.get("skills") or []
    if not all(
        isinstance(entries, list) and all(isinstance(item, dict) for item in entries) for entries in (schemas, modes)
    ):
        raise ValueError("`schemas` and `skills` in its schema extension must be lists of objects")
    schemas, modes = list(schemas), list(modes)
    typed_skill_ids = {str(entry.get("skillId")) for entry in modes}
    for index, (skill, fields) in enumerate(skills):
        accepts_json = any("json" in mode.lower() for mode in skill.input_modes or default_modes)
        media_type = "application/json" if accepts_json else "text/plain"
        candidates = {
            "canonicalInputMode": (f"{media_type}{INLINE_SCHEMA_MARKER}in-{index}", _extract_input_schema(fields)),
            "canonicalOutputMode": (f"application/json{INLINE_SCHEMA_MARKER}out-{index}", fields.get("outputSchema")),
        }
        if skill.id not in typed_skill_ids and (
            inline_schemas := {key: pair for key, pair in candidates.items() if isinstance(pair[1], dict)}
        ):
            schemas += [{"mediaType": mode, "schema": schema} for mode, schema in inline_schemas.values()]
            modes.append({"skillId": skill.id} | {key: mode for key, (mode, _) in inline_schemas.items()})
    if not schemas:
        return extensions
    sanitizer = _SchemaSanitizer()
    schemas = [
        entry | {"schema": sanitizer.sanitize(entry["schema"])} if isinstance(entry.get("schema"), dict) else entry
        for entry in schemas
    ]
    schema_extension = (declared or AgentExtension(uri=SCHEMAS_URI)).model_copy(
        update={"params": params | {"schemas": schemas, "skills": modes}}
    )
    return [schema_extension, *(extension for extension in extensions if extension.uri != SCHEMAS_URI)]


def _extract_input_schema(skill: Json) -> Json | None:
    declared = skill.get("inputSchema") or skill.get("parameters")
    if isinstance(declared, list):  # a list of objects with `name`, `type` and `required`
        parameters = {
            str(parameter["name"]): parameter
            for parameter in declared
            if isinstance(parameter, dict) and "name" in parameter
        }
        required = [name for name, parameter in parameters.items() if parameter.get("required") is True]
        properties = {name: _build_parameter_schema(parameter) for name, parameter in parameters.items()}
        return {"type": "object", "properties": properties, "required": required} if parameters else None
    if isinstance(declared, dict) and declared.get("type", "object") == "object":
        is_schema = declared.keys() & {"type", "properties", "$ref", "anyOf", "oneOf", "allOf"}
        return {"type": "object", **declared} if is_schema else None
    return None


def _build_parameter_schema(fields: Json) -> Json:
    schema = {"type": fields["type"]} if fields.get("type") in _JSON_TYPES else {}
    return schema | ({"description": fields["description"]} if isinstance(fields.get("description"), str) else {})


class _SchemaSanitizer:
    """Removes remote references and expensive patterns. The result accepts more, and the agent validates the rest."""

    def __init__(self) -> None:
        self._pattern_count = self._reference_count = 0

    def sanitize(self, schema: Json) -> Json:
        self._reference_count = 0
        sanitized: Json = transform_schema(schema, self._sanitize_node)
        if self._reference_count > MAX_REFERENCES:
            raise ValueError(f"a schema is over the limit of {MAX_REFERENCES} references")
        if measure_schema(sanitized).inlined_value_count > MAX_INLINED_VALUES:
            raise ValueError(f"with its references inlined, a schema is over the limit of {MAX_INLINED_VALUES} values")
        return sanitized

    def _sanitize_node(self, node: Json) -> Json:
        for key in REFERENCE_KEYWORDS:
            if isinstance(node.get(key), str) and not node[key].startswith("#"):
                node.setdefault("description", f"As defined in {node.pop(key)}, which was not fetched.")
            self._reference_count += isinstance(node.get(key), str)
        if isinstance(node.get("pattern"), str) and not self._is_linear_pattern(node["pattern"]):
            node["description"] = f"{node.get('description', '')} Must match {node.pop('pattern')}".strip()
        if isinstance(pattern_properties := node.get("patternProperties"), dict) and not all(
            map(self._is_linear_pattern, pattern_properties)
        ):
            del node["patternProperties"]
            node["additionalProperties"] = True
        return node

    def _is_linear_pattern(self, pattern: str) -> bool:
        self._pattern_count += 1
        return self._pattern_count <= MAX_PATTERNS and is_linear_pattern(pattern)


def is_linear_pattern(pattern: str) -> bool:
    """Whether `pattern` matches in linear time. With only a backtrack limit, a lookahead is still quadratic."""
    if len(pattern) > _MAX_PATTERN_LENGTH:
        return False
    try:
        Draft202012Validator({"pattern": pattern}, pattern_options=_LINEAR_REGEX_OPTIONS)
    except ValueError:
        return False
    return True
