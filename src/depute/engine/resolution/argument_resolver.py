"""Resolves a caller's text to a skill and its arguments, by asking for what is missing."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from depute.engine.messages import (
    attach_files,
    extract_data,
    find_matching_skills,
    get_named_skill,
    has_files,
    list_interpretations,
)
from depute.protocol.base import Json
from depute.protocol.errors import ContentTypeNotSupported, InvalidParams, ParseError
from depute.protocol.json_limits import parse_json_text
from depute.protocol.models import NO_DATA, Message, Part
from depute.protocol.tools import MESSAGE_SCHEMA, Tool, is_plain_text
from depute.ranking.chooser import Chooser
from depute.skills.skill import Skill

_MAX_RANKED_CHARACTERS = 2000
_MAX_PAIRS = 200
_MAX_CANDIDATES = 16


class ArgumentResolver:
    """Add the caller's messages in order. The call is resolved when `question` is None."""

    def __init__(self, skills: Mapping[str, Skill]) -> None:
        self.skill: Skill | None = None
        self.data: Json = {}
        self.is_skill_inferred = False
        """The caller did not name the skill."""
        self.are_arguments_inferred = False
        """A language model extracted some of the arguments from the caller's text."""
        self._skills = skills
        self._violations: dict[str, str] = {}
        self._first_message: Message | None = None
        self._files: list[Part] = []
        """The file parts that arrived before the skill was known."""
        self._has_unparsed_text = False
        """The request was text for a skill without required fields, whose defaults might not be what the text asks."""

    def add_message(self, message: Message) -> None:
        """Update the selected skill and its arguments from the caller's next `message`."""
        data, text = extract_data(message), message.text
        mentioned = self._find_skill_by_name(text)
        named = get_named_skill(self._skills, message) or mentioned
        by_name_alone = named is not None and named is mentioned
        if self.skill and by_name_alone and not self.is_skill_inferred:
            named, by_name_alone = None, False  # here the word is an answer
        is_first = self.skill is None or (named is not None and named is not self.skill)
        if named and (by_name_alone or get_named_skill(self._skills, message)):
            self._select_skill(named, is_skill_inferred=False)
        elif data is not NO_DATA and len(matching := find_matching_skills(self._skills.values(), data, message)) == 1:
            if self.skill is None or not _has_only_known_fields(self.skill, data):
                self._select_skill(matching[0], is_skill_inferred=False)
        elif self.skill is None and (inferred := self._infer_skill(message)):
            self._select_skill(inferred, is_skill_inferred=True)
        if self.skill is None:
            self._first_message = message
            self._files += _list_file_parts(message)
            return
        parts = message.parts
        if by_name_alone:
            earlier = extract_data(self._first_message) if self._first_message else NO_DATA
            parts = _list_file_parts(message) + ([] if earlier is NO_DATA else [Part(data=earlier)])
        if self.skill.file_fields:
            parts, self._files = [*self._files, *parts], []
        if parts:
            self._merge_arguments(
                self.skill, message.model_copy(update={"parts": parts}), is_first=is_first or by_name_alone
            )

    def list_model_candidates(self, message: Message) -> list[Tool]:
        """Return the skills to offer a language model for this message, or none if it can be parsed without one."""
        text, skill = message.text, get_named_skill(self._skills, message) or self.skill
        if not text.strip() or extract_data(message) is not NO_DATA or self._find_skill_by_name(text):
            return []
        if skill is None and len(self._skills) > 1:
            ranked = _get_chooser(tuple(self._skills.values())).rank(
                text[:_MAX_RANKED_CHARACTERS], limit=_MAX_CANDIDATES
            )
            return [_to_tool(self._skills[match.skill]) for match in ranked]
        skill = skill or next(iter(self._skills.values()))
        if _accepts_free_text(skill) or not _get_fields(skill) or _parse_pairs(text, skill):
            return []
        if skill is self.skill and len(asked := self._list_requested_fields(skill)) == 1:
            is_valid_value = asked[0] not in _list_violations(skill, {asked[0]: _parse_value(skill, asked[0], text)})
            return [] if is_valid_value else [_to_tool(skill)]
        return [_to_tool(skill)]

    def add_inference(self, message: Message, name: str | None, data: Json) -> None:
        """Use a language model's interpretation instead of the message's text."""
        named = get_named_skill(self._skills, message)
        self._files += _list_file_parts(message)
        if (skill := named or self._skills.get(name or "") or self.skill) is None:
            return
        self._select_skill(
            skill, is_skill_inferred=named is None and (skill is not self.skill or self.is_skill_inferred)
        )
        self.are_arguments_inferred = True
        given = {
            key: value for key, value in data.items() if key in _get_fields(skill) and key not in skill.file_fields
        }
        parts, self._files = [*(self._files if skill.file_fields else ()), Part(data=given)], []
        self._merge_arguments(skill, message.model_copy(update={"parts": parts}), is_first=False)
        self._has_unparsed_text = name is None and not (self.data or self._list_missing_fields(skill))

    @property
    def question(self) -> str | None:
        """The next question for the caller, or None once the skill and its arguments are resolved."""
        if self.skill is None:
            listed = [f"- {name}: {skill.description.splitlines()[0]}" for name, skill in self._skills.items()]
            return "\n".join(["Which of these do you want? Answer with its name.", *listed])
        missing = self._list_missing_fields(self.skill)
        if not (missing or self._violations or self._has_unparsed_text):
            return None
        fields = _get_fields(self.skill)
        lines = [f"{field or 'The arguments'}: {violation}." for field, violation in self._violations.items()]
        lines.append(f"{self.skill.name} needs:")
        for name, field in fields.items():
            if name not in self.data:
                kind = _describe_type(field, self.skill.input.schema) + ("" if name in missing else ", optional")
                lines.append(f"- {name} ({kind}): {field.get('description', '')}".rstrip(": "))
        example = json.dumps(dict.fromkeys(missing or fields, "..."))
        is_single_field = len(self._list_requested_fields(self.skill)) == 1
        answer_format = "with the value, or " if is_single_field else "with a line `name: value` for each, or "
        defaults = " Answer {} to take the defaults." * self._has_unparsed_text
        return "\n".join([*lines, f"Answer {answer_format}with JSON such as {example}.{defaults}"])

    def _select_skill(self, skill: Skill, *, is_skill_inferred: bool) -> None:
        if skill is not self.skill:
            self.data, self._violations, self._has_unparsed_text, self.are_arguments_inferred = {}, {}, False, False
        self.skill, self.is_skill_inferred = skill, is_skill_inferred

    def _find_skill_by_name(self, text: str) -> Skill | None:
        word = text.strip().strip("`.\"'*")
        matches = [
            item for item in self._skills.values() if word.lower() in (item.name.lower(), item.full_name.lower())
        ]
        return self._skills.get(word) or next(iter(matches), None)

    def _infer_skill(self, message: Message) -> Skill | None:
        """Return the best skill for `message`. A match by embedded JSON is inferred too: text may negate it."""
        if len(self._skills) == 1:
            return next(iter(self._skills.values()))
        if (embedded := _find_embedded_json(message.text)) and len(
            matching := find_matching_skills(self._skills.values(), embedded, message)
        ) == 1:
            return matching[0]
        matches = _get_chooser(tuple(self._skills.values())).rank(message.text[:_MAX_RANKED_CHARACTERS], limit=1)
        return self._skills[matches[0].skill] if matches and matches[0].fits and not matches[0].rival else None

    def _merge_arguments(self, skill: Skill, message: Message, *, is_first: bool) -> None:
        data, text, self._violations = extract_data(message), message.text, {}
        if accepts_free_text := _accepts_free_text(skill):
            if not (_has_only_known_fields(skill, data) or any(part.has_data for part in message.parts)):
                data = NO_DATA
        elif data is NO_DATA and (embedded := _find_embedded_json(text)) and _has_only_known_fields(skill, embedded):
            data = embedded
        if isinstance(data, dict):
            self.data |= data
        if has_files(message):
            try:
                self.data = attach_files(skill, self.data, message)
            except ContentTypeNotSupported as error:
                self._violations[""] = str(error).rstrip(".")
        missing = self._list_requested_fields(skill)
        if data is NO_DATA and text.strip():
            if not accepts_free_text and _is_broken_json(text, skill):
                self._violations[""] = "That is not valid JSON"
            elif not accepts_free_text and (pairs := _parse_pairs(text, skill)):
                self.data |= pairs
            elif is_first:
                self._has_unparsed_text = bool(_get_fields(skill)) and not missing
                if len(missing) == 1 and is_plain_text(_get_fields(skill).get(missing[0], {})):
                    self.data[missing[0]] = text
            elif len(missing) == 1:
                self.data[missing[0]] = _parse_value(skill, missing[0], text)
        elif data is not NO_DATA and not isinstance(data, dict) and len(missing) == 1:
            self.data[missing[0]] = data
        for field, violation in _list_violations(skill, self.data).items():
            if (name := re.split(r"[.\[]", field)[0]) in self.data or not field:
                self._violations[field] = violation
            self.data.pop(name, None)
        if self.data or data == {}:
            self._has_unparsed_text = False

    def _list_requested_fields(self, skill: Skill) -> list[str]:
        return list(_get_fields(skill)) if self._has_unparsed_text else self._list_missing_fields(skill)

    def _list_missing_fields(self, skill: Skill) -> list[str]:
        return [name for name in skill.input.schema.get("required", ()) if name not in self.data]


@lru_cache(maxsize=64)
def _get_chooser(skills: tuple[Skill, ...]) -> Chooser:
    # Lexical only: recovery adds the messages again, and must infer the same skill without embeddings too.
    # For the same reason it indexes what 0.1.0 did, without enum values and nested parameters.
    return Chooser((_remove_schema_details(_to_tool(skill)) for skill in skills), embeddings="off")


def _remove_schema_details(tool: Tool) -> Tool:
    if tool.input_schema == MESSAGE_SCHEMA:
        return tool
    properties = {
        name: {"description": field.get("description")} if isinstance(field, dict) else {}
        for name, field in tool.input_schema.get("properties", {}).items()
    }
    return replace(tool, input_schema={"properties": properties})


def _to_tool(skill: Skill) -> Tool:
    return Tool("", skill.name, skill.description, skill.input.schema, examples=(*skill.examples,), tags=(*skill.tags,))


def _accepts_free_text(skill: Skill) -> bool:
    """Such a skill, like an external one without a schema, interprets the text itself."""
    return _get_fields(skill).keys() == {"message"} and is_plain_text(_get_fields(skill)["message"])


def _get_fields(skill: Skill) -> dict[str, Json]:
    return {
        name: field if isinstance(field, dict) else {}
        for name, field in skill.input.schema.get("properties", {}).items()
    }


def _list_file_parts(message: Message) -> list[Part]:
    return [part for part in message.parts if part.text is None and not part.has_data]


def _has_only_known_fields(skill: Skill, data: Any) -> bool:
    return isinstance(data, dict) and data.keys() <= _get_fields(skill).keys()


def _find_embedded_json(text: str) -> Json:
    """Return the one JSON object in the text, or an empty one."""
    if "{" in text:
        with suppress(ParseError):
            return dict(parse_json_text(text[text.index("{") : text.rfind("}") + 1]))
    return {}


def _is_broken_json(text: str, skill: Skill) -> bool:
    """Whether text that did not parse was field_names as the arguments."""
    opening = re.match(r"""(?:```\w*\s*)?\{\s*["'\u201c]?(\w+)["'\u201d]?\s*:""", text.strip())
    return opening is not None and opening[1] in _get_fields(skill)


def _list_violations(skill: Skill, data: Json) -> dict[str, str]:
    try:
        skill.read_arguments(data)
    except InvalidParams as error:
        return error.violations
    return {}


def _parse_value(skill: Skill, name: str, text: str) -> Any:
    interpretations = list_interpretations(text.strip())
    if interpretations[0].startswith('"'):  # the quotes around a JSON string are no part of it
        interpretations.reverse()
    return next(
        (item for item in interpretations if name not in _list_violations(skill, {name: item})), interpretations[0]
    )


def _parse_pairs(text: str, skill: Skill) -> Json:
    """`name: value` or `name=value`, separated by lines, commas or spaces. The text must begin with one."""
    fields = _get_fields(skill)
    names = "|".join(map(re.escape, fields))
    pair = re.compile(rf"(?:^|[\s,;])((?ai:{names})) ?[:=]")
    if not (names and pair.match(text := text.strip().removeprefix("- "))):
        return {}
    rest = pair.split(text, _MAX_PAIRS)[1:]
    by_lower = {name.lower(): name for name in fields}
    field_names = [name if name in fields else by_lower[name.lower()] for name in rest[::2]]
    return {
        name: _parse_value(skill, name, value.removesuffix("\n-").strip(" \r\n,;"))
        for name, value in zip(field_names, rest[1::2], strict=True)
    }


def _describe_type(field: Json, schema: Json, depth: int = 0) -> str:
    """A field's type, in a few words."""
    field = schema.get("$defs", {}).get(field.get("$ref", "").rpartition("/")[2], field)
    if options := [item for item in field.get("anyOf", ()) if item.get("type") != "null"]:
        return _describe_type(options[0], schema, depth)
    if "enum" in field:
        return "one of " + ", ".join(map(str, field["enum"]))
    if field.get("type") == "array" and isinstance(field.get("items"), dict) and depth < 2:
        return f"list of {_describe_type(field['items'], schema, depth + 1)}"
    if "format" in field:
        return {"date": "date as YYYY-MM-DD", "a2a-file": "file"}.get(field["format"], str(field["format"]))
    if "properties" in field:
        return f"object with {', '.join(field['properties'])}"
    return str(field.get("type", "any value"))
