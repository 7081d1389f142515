"""Finds what a step changed inside a value, and repeats that in place.

Only the changed members are stored and assigned, so the skill's other references into the value stay valid.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from operator import is_
from typing import Any

from depute.engine.replay.objects import get_attributes

SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
_STRING_TYPE = frozenset({str})
_EMPTY: dict[Any, Any] = {}

type Change = dict[str, Any]
"""The `path` of a container, the members to `set` and to `remove` in it, and for a dict a new key `order`."""


class Snapshot:
    """The members of `value` at one time, and of each container inside it.

    Args:
        is_opaque: Whether a value's members are ignored.
        depth: How many levels of containers are read.
        visited_ids: The containers that were read already. One that occurs twice is read once.
    """

    __slots__ = ("is_read", "members", "nested", "value")

    def __init__(self, value: Any, is_opaque: Callable[[Any], bool], depth: int, visited_ids: set[int]) -> None:
        self.value = value
        self.members: dict[Any, Any] = _EMPTY
        self.nested: dict[Any, Snapshot] = _EMPTY
        self.is_read = depth > 0 and id(value) not in visited_ids and not is_opaque(value)
        if not self.is_read:
            return
        if not isinstance(value, (tuple, frozenset)):  # whether equal constants are one object is unspecified
            visited_ids.add(id(value))
        self.members = members = value.copy() if type(value) is dict else _copy_members(value)
        if not SCALAR_TYPES.issuperset(map(type, members.values())):
            self.nested = {
                key: Snapshot(member, is_opaque, depth - 1, visited_ids)
                for key, member in members.items()
                if type(member) not in SCALAR_TYPES
            }

    def describe(self, describe_leaf: Callable[[Any], Any]) -> Any:
        """Return JSON data that is equal, in every process, for snapshots with equal content."""
        if not self.is_read:
            return describe_leaf(self.value)
        if type(self.value) is dict and not self.nested and _STRING_TYPE.issuperset(map(type, self.members)):
            return self.members  # the usual row of a large table
        if isinstance(self.value, set | frozenset):
            return sorted(repr(describe_leaf(member)) for member in self.members)
        return {
            repr(key if type(key) in SCALAR_TYPES else describe_leaf(key)): (
                self.nested[key].describe(describe_leaf) if key in self.nested else member
            )
            for key, member in self.members.items()
        }

    def iter_nodes(self, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Snapshot]]:
        """Yield the path and the snapshot of each container that was read, outermost first."""
        if self.is_read:
            yield path, self
            for key, nested in self.nested.items():
                yield from nested.iter_nodes((*path, key))

    def differs_from(self, later: Snapshot) -> bool:
        """Whether `later` is of another object, or of this one after a change."""
        return self.value is not later.value or any(self.iter_changes(later))

    def iter_changes(self, later: Snapshot, path: tuple[Any, ...] = ()) -> Iterator[Change]:
        """Compare with a `later` snapshot of the same object."""
        if not (self.is_read and later.is_read):
            return
        old, new = self.members, later.members
        is_same = list(old) == list(new) and all(map(is_, old.values(), new.values(), strict=True))
        if not is_same and (change := self._build_change(new)):
            yield change | {"path": list(path)}
        for key, nested in self.nested.items():
            if key in later.nested and later.nested[key].value is nested.value:
                yield from nested.iter_changes(later.nested[key], (*path, key))

    def _build_change(self, new: Mapping[Any, Any]) -> Change | None:
        old = self.members
        assigned = [[key, member] for key, member in new.items() if key not in old or member is not old[key]]
        change: Change = {"set": assigned, "remove": [key for key in old if key not in new]}
        if isinstance(self.value, Mapping) and list(new) != [key for key in {**old, **new} if key in new]:
            change["order"] = list(new)
        return change if any(change.values()) else None


def _copy_members(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    return dict.fromkeys(value) if isinstance(value, set | frozenset) else get_attributes(value)


def apply_changes(root: Any, changes: Iterable[Change]) -> None:
    """Repeat in `root` the changes that `Snapshot.iter_changes` found in an equal value."""
    for change in changes:
        _apply_change(get_member(root, change["path"]), change)


def get_member(root: Any, path: Iterable[Any]) -> Any:
    """Return the value at `path`, a sequence of keys, indexes and attribute names."""
    for key in path:
        root = root[key] if isinstance(root, Mapping | list | tuple | deque) else getattr(root, key)
    return root


def assign_member(target: Any, key: Any, member: Any) -> None:
    """Set the key, index or attribute `key` of `target`, unless it is a tuple."""
    if not isinstance(target, tuple):
        _apply_change(target, {"set": [[key, member]], "remove": []})


def copy_content(source: Any, target: Any) -> None:
    """Give `target` the members of `source`, unless it is immutable."""
    if source is not target and not isinstance(target, tuple | frozenset):
        members = _copy_members(source)
        removed = [key for key in _copy_members(target) if key not in members]
        _apply_change(target, {"set": list(members.items()), "remove": removed, "order": list(members)})


def _apply_change(target: Any, change: Change) -> None:
    assigned, removed = change["set"], change["remove"]
    if isinstance(target, list | deque):
        while removed and len(target) > min(removed):
            target.pop()
        for index, member in assigned:
            if index < len(target):
                target[index] = member
            else:
                target.append(member)
    elif isinstance(target, set):
        target.difference_update(removed)
        target.update(member for member, _ in assigned)
    elif isinstance(target, MutableMapping):
        for key in removed:
            target.pop(key, None)
        for key, member in assigned:
            target[key] = member
        for key in change.get("order", ()):
            if key in target:
                target[key] = target.pop(key)
    else:
        for name in get_attributes(target).keys() & removed:
            try:
                delattr(target, name)
            except AttributeError, TypeError, ValueError:  # a frozen instance
                object.__delattr__(target, name)
        for name, member in assigned:
            assign_attribute(target, name, member)


def assign_attribute(target: Any, name: str, value: Any) -> None:
    try:
        setattr(target, name, value)
    except AttributeError, TypeError, ValueError:  # a frozen instance, which the step changed in the same way
        object.__setattr__(target, name, value)
