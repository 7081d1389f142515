"""Keeps the identity of objects that a step moves, as `sort` does, when a replay applies the step's changes.

The changes hold copies. Each move names a copy and the original, which takes the copy's content and position.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from depute.engine.replay.snapshots import Snapshot, assign_member, copy_content, get_member

type _Path = tuple[Any, ...]
type Origins = dict[int, tuple[str, _Path, Snapshot]]
"""The variable's name, the path and the snapshot of each container before the step, by id."""


def index_origins(snapshots: Mapping[str, Snapshot]) -> Origins:
    """Locate every container in `snapshots`, which are by variable name."""
    return {id(node.value): (name, path, node) for name, root in snapshots.items() for path, node in root.iter_nodes()}


def iter_moves(
    before: Snapshot | None, after: Snapshot, origins: Origins, digest: Callable[[Snapshot], str], path: _Path = ()
) -> Iterator[list[Any]]:
    """Yield the containers in `after` that existed before the step, and that the changes replace with a copy."""
    if before is None or before.value is not after.value:
        before = None
        if origin := origins.get(id(after.value)):
            yield [list(path), after.is_read, origin[0], list(origin[1]), digest(origin[2])]
    for key, nested in after.nested.items():
        yield from iter_moves(before.nested.get(key) if before else None, nested, origins, digest, (*path, key))


def iter_aliases(
    name: str, after: Snapshot, origins: Origins, first_locations: dict[int, list[Any]], path: _Path = ()
) -> Iterator[list[Any]]:
    """Yield the path of each further reference to a container that the step created, and the first one's location.

    Args:
        name: The variable of the snapshot `after`.
        first_locations: The variable's name and the path of each new container, by id. It is updated.
    """
    if location := first_locations.get(id(after.value)):
        yield [list(path), *location]
        return
    if after.is_read and id(after.value) not in origins and not isinstance(after.value, tuple | frozenset):
        first_locations[id(after.value)] = [name, list(path)]
    for key, nested in after.nested.items():
        yield from iter_aliases(name, nested, origins, first_locations, (*path, key))


def restore_moves(
    root: Any, moves: Iterable[list[Any]], snapshots: Mapping[str, Snapshot], digest: Callable[[Snapshot], str]
) -> Any:
    """Replace the copies in `root` with the originals in `snapshots`, and return `root` or its original."""
    replacements = []
    for path, is_read, name, origin_path, expected_digest in moves:
        with suppress(LookupError, AttributeError, TypeError):  # a parallel step's changes may be absent or present
            origin = snapshots[name]
            for key in origin_path:
                origin = origin.nested[key]
            if digest(origin) == expected_digest:
                replacements.append((path, is_read, origin.value, get_member(root, path)))
    for path, is_read, original, duplicate in replacements:
        if is_read:
            copy_content(duplicate, original)
        if path:
            assign_member(get_member(root, path[:-1]), path[-1], original)
        else:
            root = original
    return root
