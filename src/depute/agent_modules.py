"""Imports agent files by path, in this process and in the worker processes that it starts."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_MODULE_PREFIX = "depute_agent_"
"""Keeps an agent's `calendar.py` from shadowing the standard module. Journals store the prefixed module name."""
_directories_by_package: dict[str, Path] = {}
"""The agent directory from which each package was imported. Unlike a file, a package is not executed again."""


def import_agent_file(path: Path) -> ModuleType:
    """Import the Python file at the absolute `path`, unless a file of the same name is already imported."""
    name = f"{_MODULE_PREFIX}{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        _install_importer(path.parent, {name: path})
        spec = ModuleSpec(name, loader := SourceFileLoader(name, str(path)), origin=str(path))
        spec.has_location = True
        sys.modules[name] = module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


@contextmanager
def isolate_agent_modules() -> Iterator[None]:
    """Hide the loaded agent modules inside the block, so that a file of the same name is imported again."""

    def remove_agent_modules() -> tuple[dict[str, ModuleType], list[_DirectoryImporter]]:
        names = [name for name, module in sys.modules.copy().items() if _is_agent_module(module)]
        importers = _list_importers()
        for importer in importers:
            sys.meta_path.remove(importer)
        sys.path[:] = [entry for entry in sys.path if not isinstance(entry, _PathEntry)]
        return {name: sys.modules.pop(name) for name in names}, importers

    modules, importers = remove_agent_modules()
    try:
        yield
    finally:
        remove_agent_modules()
        sys.modules.update(modules)
        for importer in importers:
            _install_importer(importer.directory, importer.paths)


def _is_agent_module(module: object) -> bool:
    return type(module) is ModuleType and module.__name__.startswith(_MODULE_PREFIX)


def _list_importers() -> list[_DirectoryImporter]:
    return [finder for finder in sys.meta_path if isinstance(finder, _DirectoryImporter)]


def _install_importer(directory: Path, paths: dict[str, Path]) -> _PathEntry:
    """Make the files in `directory` importable, add `paths` to its importer, and return its `sys.path` entry."""
    importer = next((other for other in _list_importers() if other.directory == directory), None)
    if importer is None:
        _unload_conflicting_packages(directory)
        sys.meta_path.append(importer := _DirectoryImporter(directory))
        sys.path.append(importer.path_entry)
    importer.paths |= paths
    return importer.path_entry


def _unload_conflicting_packages(directory: Path) -> None:
    """Forget each package, such as `clients`, that a hidden agent directory provided and that `directory` has too."""
    active_directories = {directory, *(importer.directory for importer in _list_importers())}
    for name, owner in list(_directories_by_package.items()):
        if owner not in active_directories and (directory / name).is_dir():
            del _directories_by_package[name]
            for module_name in [key for key in sys.modules.copy() if key.partition(".")[0] == name]:
                del sys.modules[module_name]


class _PathEntry(str):
    """A `sys.path` entry that names no directory, and installs its importer when it is unpickled.

    The `spawn` and `forkserver` start methods pickle `sys.path` for a worker, but not `sys.meta_path`. The agents'
    directory itself cannot be the entry, because its files do not have the names of their modules.
    """

    importer: _DirectoryImporter

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _install_importer, (self.importer.directory, self.importer.paths)


class _DirectoryImporter(MetaPathFinder, Loader):
    """Imports modules from `directory`, once each. It is last in `sys.meta_path`, so installed modules come first."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.paths: dict[str, Path] = {}
        """The imported files, by module name."""
        self.path_entry = _PathEntry(directory / "<agent modules>")
        self.path_entry.importer = self

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is not None:
            return None
        if name.startswith(_MODULE_PREFIX):
            known_paths = (importer.paths[name] for importer in _list_importers() if name in importer.paths)
            file = next(known_paths, self.directory / f"{name.removeprefix(_MODULE_PREFIX)}.py")
            return spec_from_file_location(name, file) if file.is_file() else None
        spec = PathFinder.find_spec(name, [str(self.directory)])
        is_file = spec and isinstance(spec.loader, SourceFileLoader) and spec.submodule_search_locations is None
        if spec and not is_file:
            _directories_by_package[name] = self.directory
        return ModuleSpec(name, self) if is_file else spec

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_agent_file(self.directory / f"{module.__name__}.py")
