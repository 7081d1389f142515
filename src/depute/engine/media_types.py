"""Rejects a message with a part whose media type its skill does not accept (A2A section 3.1.1)."""

from depute.protocol.errors import ContentTypeNotSupported
from depute.protocol.models import Message, Part
from depute.skills.skill import MessageHandler, Skill


def check_media_types(message: Message, skill: Skill | None) -> None:
    """Raise ContentTypeNotSupported for the first part that `skill`, or without one a typed skill, cannot take."""
    for part in message.parts:
        if part.media_type and not _is_accepted(part, part.media_type.lower(), skill):
            file_types = skill.input_modes if isinstance(skill, MessageHandler) else ()
            expected = ", ".join(dict.fromkeys(["application/json", "text/plain", *file_types]))
            raise ContentTypeNotSupported(
                f"mediaType={part.media_type[:200]!r} is not supported for this part. Use one of: {expected}."
            )


def _is_accepted(part: Part, media_type: str, skill: Skill | None) -> bool:
    is_file = part.raw is not None or part.url is not None
    if not is_file and ("json" in media_type or media_type.startswith("text/")):
        return True
    if not isinstance(skill, MessageHandler):
        return is_file  # a `File` parameter takes any type, and `attach_files` rejects a file that has no parameter
    essence = media_type.partition(";")[0].strip()
    accepted = {"application/json", "text/plain", *skill.input_modes}
    return not accepted.isdisjoint({essence, f"{essence.partition('/')[0]}/*", "*/*"})
