"""Extracts the skill, the arguments and the call options from an A2A message."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from depute.errors import suggest_names
from depute.protocol.base import Json
from depute.protocol.delegation import DELEGATION_URI, CallOptions
from depute.protocol.errors import ContentTypeNotSupported, InvalidParams, ParseError, parse_params
from depute.protocol.files import File
from depute.protocol.json_limits import parse_json_text
from depute.protocol.models import NO_DATA, Message
from depute.skills.schema import InputParser
from depute.skills.skill import MessageHandler, Skill

SCHEDULE_METADATA_KEY = "urn:depute:schedule:v1"
"""In the metadata of the message that a schedule sends: the `time` of the tick and the schedule's `timezone`."""
_DEFAULT_OPTIONS = CallOptions()
_BOOLEAN_WORDS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_CODE_FENCE = re.compile(r"\A```\w*|```\Z")


def parse_call_options(metadata: Mapping[str, Any] | None) -> CallOptions:
    """Parse the delegation extension's options in `metadata`. Raises InvalidParams if they are malformed."""
    wire = metadata.get(DELEGATION_URI) if metadata else None
    return _DEFAULT_OPTIONS if wire is None else parse_params(CallOptions, wire)


def parse_scheduled_time(message: Message) -> datetime:
    """Return the tick of a `message` that a schedule has sent, in the schedule's time zone."""
    tick = (message.metadata or {})[SCHEDULE_METADATA_KEY]
    return datetime.fromisoformat(tick["time"]).astimezone(ZoneInfo(tick["timezone"]))


def parse_call(skills: Mapping[str, Skill], message: Message) -> tuple[Skill, Any] | None:
    """Return the skill that a message calls and its arguments as JSON data, or None if its text must be resolved."""
    data, skill = extract_data(message), get_named_skill(skills, message)
    if skill is None:
        handler = next((candidate for candidate in skills.values() if isinstance(candidate, MessageHandler)), None)
        matches = (
            find_matching_skills(skills.values(), data, message) if data is not NO_DATA or not message.text else []
        )
        if len(matches) == 1:
            skill = matches[0]
        elif handler or len(skills) == 1:
            skill = handler or next(iter(skills.values()))
        elif has_data(message):
            skill_names = " and ".join(candidate.name for candidate in matches) or "no skill"
            violation = f"The arguments fit {skill_names}. Name one of: {', '.join(skills)}"
            raise InvalidParams.from_violations("Bad call", {"message.metadata.skillId": violation})
        elif has_files(message) and not any(candidate.file_fields for candidate in skills.values()):
            raise ContentTypeNotSupported("No skill of this agent takes a file.")
        else:
            return None
    if isinstance(skill, MessageHandler):
        return skill, [part.to_dict() for part in message.parts]
    arguments = _build_arguments(skill, data, message)
    if has_data(message):
        return skill, arguments
    # A caller without data parts is asked for what is missing or wrong.
    is_complete = arguments is not NO_DATA and (data is not NO_DATA or not message.text)
    return (skill, arguments) if is_complete and skill.input.accepts(arguments) else None


def get_named_skill(skills: Mapping[str, Skill], message: Message) -> Skill | None:
    """Return the skill that `message` names, or None. Raises InvalidParams for an unknown `metadata.skillId`."""
    if (name := message.metadata.get("skillId") if message.metadata else None) is not None:
        if not isinstance(name, str) or name not in skills:
            violation = f"There is no skill {repr(name)[:200]}. {suggest_names(str(name), skills)}"
            raise InvalidParams.from_violations("Bad call", {"message.metadata.skillId": violation})
        return skills[name]
    modes = {part.media_type.partition(";")[0].strip().lower() for part in message.parts if part.media_type}
    return next((skill for skill in skills.values() if skill.input_mode in modes), None)


def extract_data(message: Message) -> Any:
    """The message's data part; else a JSON object that is a whole text part; else NO_DATA."""
    if not (matches := [part.data for part in message.parts if part.data is not NO_DATA]):
        texts = [_CODE_FENCE.sub("", (part.text or "").strip().lstrip("\ufeff")).strip() for part in message.parts]
        for text in (objects := [text for text in texts if text.startswith("{")]):
            with suppress(ParseError):
                matches.append(parse_json_text(text, text_count=len(objects)))
    return matches[0] if len(matches) == 1 else matches or NO_DATA


def find_matching_skills(skills: Collection[Skill], data: Any, message: Message) -> list[Skill]:
    """The skills whose schema takes the data together with the message's files."""
    matches = []
    for skill in skills:
        with suppress(ContentTypeNotSupported):
            arguments = _build_arguments(skill, data, message)
            if not isinstance(skill, MessageHandler) and arguments is not NO_DATA and skill.input.accepts(arguments):
                matches.append(skill)
    return matches


def _build_arguments(skill: Skill, data: Any, message: Message) -> Any:
    """Data that is not an object is returned unchanged, so that the schema rejects it."""
    if has_files(message) and (data is NO_DATA or isinstance(data, dict)):
        return attach_files(skill, data, message)
    return data


def has_data(message: Message) -> bool:
    """Whether `message` has a data part."""
    return any(part.data is not NO_DATA for part in message.parts)


def has_files(message: Message) -> bool:
    """Whether `message` has a file part, inline or by URL."""
    return any(part.raw is not None or part.url is not None for part in message.parts)


def attach_files(skill: Skill, data: Any, message: Message) -> Json:
    """File parts fill, in order, the file parameters that the data leaves open."""
    files = [File.from_part(part).to_dict() for part in message.parts if part.text is None and not part.has_data]
    arguments = dict(data) if isinstance(data, dict) else {}
    for name, is_list in skill.file_fields.items():
        if files and name not in arguments:
            arguments[name], files = (files, []) if is_list else (files[0], files[1:])
    if files:
        raise ContentTypeNotSupported(f"{skill.full_name} takes {'fewer files' if skill.file_fields else 'no file'}.")
    return arguments


def list_interpretations(text: str) -> list[Any]:
    """Return the values that text typed by a person may stand for, the most literal first."""
    interpretations: list[Any] = [text, text := text.strip(), _BOOLEAN_WORDS.get(text.lower(), text)]
    with suppress(ParseError):
        interpretations.append(parse_json_text(_CODE_FENCE.sub("", text)))
    return interpretations


def parse_answer(answer_type: InputParser, message: Message) -> Any:
    """An answer as JSON data. People type theirs, so text that is not the answer itself is read as a value."""
    for part in message.parts:
        if part.has_data:
            return part.data
        if part.text is None:
            return File.from_part(part).to_dict()
    interpretations = list_interpretations(message.text)
    return next(
        (interpretation for interpretation in interpretations if answer_type.accepts(interpretation)),
        interpretations[-1],
    )
