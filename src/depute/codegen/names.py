"""Converts the names in a card to Python identifiers."""

import keyword
import unicodedata
from collections.abc import Callable, Container, Iterable
from itertools import count

_MAX_NAME_LENGTH = 80


def _split_words(text: str) -> list[str]:
    # Python compares identifiers in NFKC, so two names that differ only before it would be one name.
    characters = (character if f"a{character}".isidentifier() else "_" for character in _normalize(text))
    return [word for word in "".join(characters).split("_") if word]


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def to_member_name(text: str) -> str:
    """Return `text` as the name of a method, parameter or field. It never begins with an underscore."""
    if text.isidentifier() and text == _normalize(text) and not text.startswith("_"):
        return text
    name = _normalize("_".join(_split_words(text)))[:_MAX_NAME_LENGTH]
    return name if name.isidentifier() else _normalize(f"n_{name}") if name else "unnamed"


def to_class_name(text: str) -> str:
    """Return `text` in CapWords."""
    name = _normalize("".join(word[0].upper() + word[1:] for word in _split_words(text)))[:_MAX_NAME_LENGTH]
    return name if name.isidentifier() else _normalize(f"Model{name}")


def to_module_name(text: str) -> str:
    """Return `text` in lower case, since some file systems ignore case, and short enough for a file name."""
    return to_member_name(text.lower())[:60]


def make_unique(name: str, used_names: Container[str], separator: str = "_") -> str:
    """Return `name`, with an underscore if it is a keyword, and with a number if it is in `used_names`."""
    first_choice = f"{name}_" if keyword.iskeyword(name) else name
    if first_choice not in used_names:
        return first_choice
    return next(candidate for number in count(2) if (candidate := f"{name}{separator}{number}") not in used_names)


def assign_names(
    keys: Iterable[str], reserved_names: Container[str] = (), convert: Callable[[str], str] = to_member_name
) -> dict[str, str]:
    """Map each of `keys` to a distinct identifier. A key that is usable as it is always keeps its spelling."""
    preferred_names = {key: convert(key) for key in keys}
    for key, name in preferred_names.items():
        if name in reserved_names or keyword.iskeyword(name):
            preferred_names[key] = f"{name}_"
    names = {key: name for key, name in preferred_names.items() if key == name}
    used_names = set(names)
    for key in sorted(preferred_names.keys() - names.keys()):
        names[key] = make_unique(preferred_names[key], used_names)
        used_names.add(names[key])
    return names
