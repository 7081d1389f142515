"""Derives an agent's name from the title that an external card or document declares."""

import re
import unicodedata

MAX_NAME_LENGTH = 56  # leaves room for a numeric suffix


def slugify_name(name: str) -> str:
    """Convert arbitrary text to a valid agent name."""
    words = re.findall(r"[a-z0-9_]+", unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower())
    return "-".join(words if words and words[0][0].isalpha() else ["agent", *words])[:MAX_NAME_LENGTH].rstrip("-")
