"""Converts a question to an MCP elicitation form, which supports only primitive fields."""

from typing import Any

from depute.planning.text import to_text
from depute.protocol.base import Json
from depute.protocol.delegation import Wait
from depute.skills.export.portable import make_portable

_ANSWER_FIELD = "answer"
_SUPPORTED_KEYWORDS = {"type", "title", "description", "enum", "minimum", "maximum", "minLength", "maxLength"}


class ElicitationForm:
    """The form for `question`: a field for each property of a flat object, or else the single field `answer`."""

    def __init__(self, question: Wait) -> None:
        answer_schema = make_portable(question.answer_schema or {"type": "string"}, allow_refs=False).schema
        fields = {name: _to_primitive_schema(field) for name, field in answer_schema.get("properties", {}).items()}
        self._is_flat_object = bool(fields) and all(fields.values())
        required = answer_schema.get("required", [])
        if not self._is_flat_object:
            # The agent parses a text answer as JSON if the text itself does not match the schema.
            json_field = {"type": "string", "description": f"JSON that fits this schema: {to_text(answer_schema)}"}
            fields, required = {_ANSWER_FIELD: _to_primitive_schema(answer_schema) or json_field}, [_ANSWER_FIELD]
        self.schema: Json = {"type": "object", "properties": fields, "required": required}

    def extract_answer(self, content: Json | None) -> Any:
        """Return the answer in the submitted form `content`."""
        return (content or {}) if self._is_flat_object else (content or {}).get(_ANSWER_FIELD)


def _to_primitive_schema(schema: Json) -> Json | None:
    schema_type = schema.get("type")
    if schema_type not in ("string", "number", "integer", "boolean"):
        return None
    return {
        key: value
        for key, value in schema.items()
        if key in _SUPPORTED_KEYWORDS and (key != "enum" or schema_type == "string")
    }
