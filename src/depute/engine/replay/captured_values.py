"""What a step depends on besides its plain arguments: its closure, its partial, its bound object and its defaults.

These values are part of the call's identity. A replay skips the step, so it also repeats the step's changes to them.
"""

import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import partial
from itertools import islice
from types import CellType, ModuleType
from typing import Any

from pydantic import BaseModel

from depute.engine.replay.buffers import BUFFER_TYPES, BufferSnapshot
from depute.engine.replay.moved_items import index_origins, iter_aliases, iter_moves, restore_moves
from depute.engine.replay.objects import VALUE_TYPES, ObjectEncoder, decode_object, get_attributes
from depute.engine.replay.restorable import (
    COLLECTION_TYPES,
    is_application_object,
    is_data_iterator,
    is_empty_record,
    is_session_attribute,
    is_storable,
    select_restorable_members,
)
from depute.engine.replay.shared_objects import (
    DIGEST_LENGTH,
    IMMUTABLE_TYPES,
    SharedObjects,
    compute_function_digest,
)
from depute.engine.replay.snapshots import (
    SCALAR_TYPES,
    Snapshot,
    apply_changes,
    assign_attribute,
    assign_member,
    get_member,
)
from depute.protocol.base import compute_digest, hash_text
from depute.skills.signature import Injected
from depute.skills.type_hints import iter_closure_values

_MAX_DATA_DEPTH = 12
_MAX_FUNCTION_DEPTH = 4
_MAX_ITEMS = 256
"""A longer collection is identified by its length and its first items. Changes are found in all of its items."""
_LEAF_TYPES = (str, int, float, bytes, Enum, type, *VALUE_TYPES)
_OPAQUE_TYPES = (*_LEAF_TYPES, Injected, ModuleType)


class _NotPlainError(Exception):
    """The value holds a resource, such as a socket or a lock, and not only data."""


@dataclass(slots=True)
class _Variable:
    value: Any
    """Before the step."""
    holder: Any = None
    """The closure cell or the object that refers to `value`, if it can be reassigned."""
    attribute: str = "cell_contents"
    is_restorable: bool = True
    is_beside_resource: bool = False
    """Whether `holder` also has an attribute that is not plain data."""
    digest: str = ""
    """Of `value`."""
    snapshot: Snapshot | None = None
    """Of `value`, if it is restorable."""

    def read(self) -> Any:
        return self.value if self.holder is None else getattr(self.holder, self.attribute, None)


@dataclass(slots=True)
class PinnedDigest:
    """The digest of a variable that running steps have captured, as the first of them found it.

    One of them may change the variable at any time, so its current value must not identify a parallel call.
    """

    digest: str
    step_count: int = 0


type PinnedDigests = dict[tuple[int, str], PinnedDigest]


class CapturedValues:
    """The inputs of one step call, read before it runs.

    Args:
        pinned_digests: Shared by the steps of one scope. Call `release_pins` when the step's result is delivered.
        watched_strings: Strings to look for among the inputs. `found_strings` has those that occur.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        shared: SharedObjects,
        pinned_digests: PinnedDigests,
        watched_strings: Collection[str] = (),
    ) -> None:
        self.digests: dict[str, str] = {}
        self.classes: list[type] = []
        """The classes in the closure, which may be defined inside the skill."""
        self.found_strings: set[str] = set()
        self.container_ids: set[int] = set()
        """The containers and closure cells that the step can change."""
        self.changed_ids: set[int] = set()
        """Those in which `collect_mutations` found a change."""
        self.iterators: list[object] = []
        """The iterators among the inputs, which a replay cannot advance."""
        self._shared = shared
        self._pinned_digests = pinned_digests
        self._pin_keys: list[tuple[int, str]] = []
        self._watched_strings = watched_strings
        self._variables: dict[str, _Variable] = {}
        self._objects: dict[str, tuple[Any, set[str]]] = {}
        """The restorable objects among the inputs, and the names of their attributes before the step."""
        self._buffers: dict[str, BufferSnapshot] = {}
        self._constants: list[str] = []
        self._add_value("function", _Variable(function), _MAX_FUNCTION_DEPTH)
        for name, value in arguments.items():
            if type(value) not in SCALAR_TYPES:  # the call's digest covers a scalar
                self._add_value(f"argument {name}", _Variable(value), _MAX_FUNCTION_DEPTH)
            elif value in watched_strings:
                self.found_strings.add(value)

    @property
    def key_suffix(self) -> str:
        """Distinguishes the journal keys, and so the idempotency keys, of calls whose immutable inputs differ."""
        return f".{compute_digest(self._constants)[:DIGEST_LENGTH]}" if self._constants else ""

    def release_pins(self) -> None:
        """Release this step's pinned digests. A digest is dropped once no step pins it."""
        for key in self._pin_keys:
            (pin := self._pinned_digests[key]).step_count -= 1
            if not pin.step_count:
                del self._pinned_digests[key]

    def take_snapshots(self) -> list[Snapshot]:
        """Read the current content of each value that the step can change."""
        return [self._take_snapshot(variable.read()) for variable in self._variables.values() if variable.snapshot]

    def count_members(self) -> int:
        """Return how many members the containers had before the step."""
        return sum(len(node.members) for root in self._get_snapshots().values() for _, node in root.iter_nodes())

    def _get_snapshots(self) -> dict[str, Snapshot]:
        return {name: variable.snapshot for name, variable in self._variables.items() if variable.snapshot}

    def collect_mutations(self) -> dict[str, Any] | None:
        """After the step: encode what it changed, and remove the changed values from `digests`."""
        mutations: dict[str, Any] = {}
        first_locations: dict[int, list[Any]] = {}
        for name, variable in self._variables.items():
            owner_attribute = (type(variable.holder), variable.attribute)
            if mutation := self._encode_mutation(name, variable, first_locations):
                mutations[name] = mutation
            is_changed = name in mutations or self._compute_variable_digest(variable.read()) != variable.digest
            if is_changed and variable.holder is not None and type(variable.holder) is not CellType:
                self._shared.changed_attributes.add(owner_attribute)
            if is_changed or owner_attribute in self._shared.changed_attributes:
                self.digests.pop(name, None)
        for name, (owner, known_names) in self._objects.items():
            if added := [pair for pair in get_attributes(owner).items() if pair[0] not in known_names]:
                added = select_restorable_members(owner, {"set": added}, self._is_plain)["set"]
            if added:
                mutations[name] = {"added": ObjectEncoder(is_size_limited=False).encode(dict(added))}
        for name, buffer in self._buffers.items():
            if change := buffer.find_change():
                mutations[name] = {"buffer": ObjectEncoder().encode(change)}
        return mutations or None

    def apply_mutations(self, mutations: Mapping[str, Any]) -> None:
        """In a replay: bring the values to the state in which the step left them."""
        for name, mutation in mutations.items():
            if "added" in mutation:
                if name in self._objects:
                    self._restore_attributes(self._objects[name][0], decode_object(mutation["added"], self.classes))
            elif "buffer" in mutation:
                if name in self._buffers:
                    self._buffers[name].apply_change(*decode_object(mutation["buffer"]))
            elif variable := self._variables.get(name):
                # If it is equal, another branch made the changes, and copies must not replace that branch's objects.
                if self._compute_snapshot_digest(self._take_snapshot(variable.read())) != mutation["after"]:
                    self._restore_variable(variable, mutation)
                    self._restore_aliases(variable, decode_object(mutation.get("aliases", []), self.classes))
                self.digests.pop(name, None)

    def _restore_aliases(self, variable: _Variable, aliases: Iterable[list[Any]]) -> None:
        for path, first_name, first_path in aliases:
            with suppress(LookupError, AttributeError, TypeError):  # a parallel step's changes may be absent or present
                first = get_member(self._variables[first_name].read(), first_path)
                if path:
                    assign_member(get_member(variable.read(), path[:-1]), path[-1], first)
                else:
                    assign_attribute(variable.holder, variable.attribute, first)

    def _restore_attributes(self, owner: Any, added: Mapping[str, Any]) -> None:
        present_names = get_attributes(owner).keys()
        for attribute, value in added.items():
            if attribute not in present_names:
                assign_attribute(owner, attribute, value)

    def _restore_variable(self, variable: _Variable, mutation: Mapping[str, Any]) -> None:
        restore_originals = partial(
            restore_moves,
            moves=decode_object(mutation.get("moves", []), self.classes),
            snapshots=self._get_snapshots(),
            digest=self._compute_snapshot_digest,
        )
        if "assign" in mutation:
            value = restore_originals(decode_object(mutation["assign"], self.classes))
            assign_attribute(variable.holder, variable.attribute, value)
            return
        # A parallel step's entry may already have restored a state in which a path does not exist.
        with suppress(LookupError, AttributeError, TypeError):
            apply_changes(variable.read(), decode_object(mutation["changes"], self.classes))
            restore_originals(variable.read())

    def _add_value(self, name: str, variable: _Variable, depth: int) -> None:
        value = variable.value
        if isinstance(value, (Injected, ModuleType)):
            return
        if isinstance(value, type):
            self.classes.append(value)
        if shared_digest := self._shared.get_digest(value):
            self.digests[name] = shared_digest
        elif inspect.isroutine(value) or isinstance(value, partial):
            if depth:
                self._add_function(name, value, depth - 1)
        elif isinstance(value, (*IMMUTABLE_TYPES, Enum, type, list, dict, set, deque)):
            self._add_variable(name, variable)
        elif isinstance(value, BUFFER_TYPES):
            self._buffers[name] = BufferSnapshot(value)
        elif is_data_iterator(value):
            self.iterators.append(value)
        else:
            self._add_object(name, value)

    def _add_object(self, name: str, value: Any) -> None:
        attributes, is_plain = get_attributes(value), self._is_plain(value)
        # A library's attributes may describe its connection, which a replay does not reopen.
        if is_restorable := is_plain or is_application_object(value):
            self._objects[name] = value, set(attributes)
        for attribute, member in attributes.items():
            is_data = is_plain or (is_restorable and not is_session_attribute(attribute))
            if is_plain or self._is_plain(member) or (is_data and not self._is_opaque(member)):
                self._add_variable(f"{name}.{attribute}", _Variable(member, value, attribute, is_data, not is_plain))
            elif is_data and (isinstance(member, BUFFER_TYPES) or is_data_iterator(member)):
                self._add_value(f"{name}.{attribute}", _Variable(member), 0)

    def _add_function(self, name: str, function: Any, depth: int) -> None:
        inputs: dict[str, _Variable] = {}
        if isinstance(function, partial):
            bound = {"<function>": function.func} | dict(enumerate(function.args)) | function.keywords
            inputs = {str(key): _Variable(value) for key, value in bound.items()}
        else:
            self.digests[name] = compute_function_digest(function)
            if (owner := getattr(function, "__self__", None)) is not None:
                inputs["<self>"] = _Variable(owner)
        if inspect.isfunction(function):
            defaults = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
            inputs |= {f"<default {key}>": _Variable(value) for key, value in defaults.items()}
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            inputs |= {key: _Variable(value, cells[key]) for key, value in iter_closure_values(function)}
        for key, variable in inputs.items():
            self._add_value(f"{name}.{key}", variable, depth)

    def _add_variable(self, name: str, variable: _Variable) -> None:
        value, holder = variable.value, variable.holder
        plain_digest = self._compute_digest(value)
        variable.digest, self._variables[name] = plain_digest or self._compute_mixed_digest(value), variable
        self.digests[name] = value_digest = self._pin_digest(variable)
        if variable.is_restorable:
            variable.snapshot = Snapshot(value, self._is_opaque, _MAX_DATA_DEPTH, visited_ids := set[int]())
            self.container_ids |= visited_ids if holder is None else {*visited_ids, id(holder)}
        is_record = holder is None or isinstance(holder, CellType | BaseModel) or is_dataclass(holder)
        if (
            isinstance(value, (*IMMUTABLE_TYPES, Enum))
            and is_record
            and plain_digest
            and not variable.is_beside_resource
        ):
            self._constants.append(value_digest)

    def _compute_variable_digest(self, value: Any) -> str:
        return self._compute_digest(value) or self._compute_mixed_digest(value)

    def _compute_mixed_digest(self, value: Any) -> str:
        """A collection that mixes data and resources is identified by its data."""
        items = value.values() if isinstance(value, dict) else value if isinstance(value, COLLECTION_TYPES) else ()
        return compute_digest([*map(self._compute_digest, islice(items, _MAX_ITEMS))])[:DIGEST_LENGTH]

    def _pin_digest(self, variable: _Variable) -> str:
        is_collection = isinstance(variable.value, list | dict | set | deque)
        if not is_collection and variable.holder is None:
            return variable.digest
        key = (id(variable.value), "") if is_collection else (id(variable.holder), variable.attribute)
        pin = self._pinned_digests.setdefault(key, PinnedDigest(variable.digest))
        pin.step_count += 1
        self._pin_keys.append(key)
        return pin.digest

    def _is_plain(self, value: Any) -> bool:
        return self._compute_digest(value) is not None

    def _compute_digest(self, value: Any) -> str | None:
        """None if `value` is not plain data."""
        try:
            return compute_digest(self._describe(value, _MAX_DATA_DEPTH))[:DIGEST_LENGTH]
        except _NotPlainError:
            return None

    def _describe(self, value: Any, depth: int) -> Any:
        if type(value) in SCALAR_TYPES:
            if value in self._watched_strings:
                self.found_strings.add(value)
            return value
        if isinstance(value, _LEAF_TYPES):
            if self._watched_strings and str(value) in self._watched_strings:  # such as a UUID made from a key
                self.found_strings.add(str(value))
            return [type(value).__name__, hash_text(value.hex()) if isinstance(value, bytes) else str(value)]
        if not depth or self._shared.get_digest(value):
            raise _NotPlainError
        if isinstance(value, Mapping):
            pairs = islice(value.items(), _MAX_ITEMS)
            return [
                len(value),
                {
                    compute_digest(self._describe(key, depth - 1)): self._describe(item, depth - 1)
                    for key, item in pairs
                },
            ]
        if isinstance(value, set | frozenset):  # their order differs between processes
            return (
                sorted(compute_digest(self._describe(item, depth - 1)) for item in value)
                if len(value) <= _MAX_ITEMS
                else len(value)
            )
        if isinstance(value, list | tuple | deque):
            return [len(value), *(self._describe(item, depth - 1) for item in islice(value, _MAX_ITEMS))]
        if callable(value) or not ((attributes := get_attributes(value)) or is_empty_record(value)):
            raise _NotPlainError
        return [type(value).__qualname__, {name: self._describe(item, depth - 1) for name, item in attributes.items()}]

    def _take_snapshot(self, value: Any) -> Snapshot:
        return Snapshot(value, self._is_opaque, _MAX_DATA_DEPTH, set())

    def _is_opaque(self, value: Any) -> bool:
        if type(value) is not dict and (value is None or callable(value) or isinstance(value, _OPAQUE_TYPES)):
            return True
        if self._shared.get_digest(value) is not None:
            return True
        return not (isinstance(value, COLLECTION_TYPES) or is_application_object(value) or self._is_plain(value))

    def _compute_snapshot_digest(self, snapshot: Snapshot) -> str:
        return compute_digest(snapshot.describe(self._compute_digest))[:DIGEST_LENGTH]

    def _encode_mutation(
        self, name: str, variable: _Variable, first_locations: dict[int, list[Any]]
    ) -> dict[str, Any] | None:
        """Return what the step did to `variable`, or None if its content is the same."""
        if (before := variable.snapshot) is None:
            return None
        after = self._take_snapshot(current := variable.read())
        changes = list(before.iter_changes(after)) if current is variable.value else []
        if current is variable.value and not changes:
            return None
        if (digest := self._compute_snapshot_digest(after)) == self._compute_snapshot_digest(before):
            return None
        if not (changes or isinstance(current, list) or is_storable(current)):
            return None  # the step opened a resource, which the skill can open again
        encode, origins = ObjectEncoder(is_size_limited=False).encode, index_origins(self._get_snapshots())
        targets = [get_member(current, change["path"]) for change in changes]
        self.changed_ids |= set(map(id, targets)) or {id(variable.holder)}
        changes = [
            select_restorable_members(target, change, self._is_plain)
            for target, change in zip(targets, changes, strict=True)
        ]
        references = {
            "moves": list(iter_moves(before, after, origins, self._compute_snapshot_digest)),
            "aliases": list(iter_aliases(name, after, origins, first_locations)),
        }
        mutation = {"after": digest} | {key: encode(items) for key, items in references.items() if items}
        return mutation | ({"changes": encode(changes)} if changes else {"assign": encode(current)})
