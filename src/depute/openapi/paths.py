"""Path templates: their variables, and the paths that they match."""

import re
from collections import defaultdict
from collections.abc import Iterable

PATH_VARIABLE = re.compile(r"\{([^{}/]+)\}")


def list_path_variables(template: str) -> list[str]:
    """Return the names of the variables in `template`."""
    return [name.strip() for name in PATH_VARIABLE.findall(template)]


def matches_template(path: str, template: str) -> bool:
    """Return whether a router would send the decoded `path` to `template`. Many routers ignore case."""
    segments, patterns = path.lower().split("/"), template.lower().split("/")
    return len(segments) == len(patterns) and all(map(_matches_segment, segments, patterns, strict=True))


def _matches_segment(segment: str, pattern: str) -> bool:
    """A regular expression would backtrack on a segment with several variables."""
    prefix, *literals = PATH_VARIABLE.split(pattern)[::2] if "{" in pattern else [pattern]
    if not literals or not segment.startswith(prefix):
        return segment == pattern
    offset = len(prefix)
    for literal in literals[:-1]:
        if (index := segment.find(literal, offset + 1)) < 0:
            return False
        offset = index + len(literal)
    return len(segment) > offset + len(literals[-1]) and segment.endswith(literals[-1])


def find_shadowing_paths(templates: Iterable[str]) -> dict[str, list[str]]:
    """Map each template to the more specific ones that it also matches, as `/users/{id}` does `/users/me`."""
    groups: dict[int, list[tuple[str, str, int]]] = defaultdict(list)
    for template in dict.fromkeys(templates):
        literal_length = len(PATH_VARIABLE.sub("", template))
        groups[template.count("/")].append((template, PATH_VARIABLE.sub("\0", template), literal_length))
    return {
        template: [
            other
            for other, example, other_length in group
            if other_length > length
            and other.startswith(template[: template.index("{")])
            and matches_template(example, template)
        ]
        for group in groups.values()
        for template, _, length in group
        if "{" in template
    }
