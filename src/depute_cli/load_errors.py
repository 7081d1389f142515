"""Formats an exception that an agent file raised during import."""

import re
import sys
from pathlib import Path
from traceback import TracebackException

from depute import agent_modules
from depute_cli.examples import INSTALL_COMMAND, get_examples_directory

_LOADER_FILENAMES = (str(Path(__file__).with_name("loading.py")), agent_modules.__file__, "<frozen importlib")


def format_load_error(error: Exception, path: Path) -> str:
    """Return the traceback without the loader's frames, and a hint for an import or encoding error."""
    traceback = TracebackException.from_exception(error)
    traceback.stack[:] = [frame for frame in traceback.stack if not frame.filename.startswith(_LOADER_FILENAMES)]
    hint = _get_import_hint(error, path.parent) if isinstance(error, ImportError) else ""
    if isinstance(error, SyntaxError) and re.search("null bytes|can't decode byte |Non-UTF-8", str(error)):
        hint = "Save the file as UTF-8."
    return f"{path} cannot be loaded.\n{''.join(traceback.format())}{hint}".rstrip()


def _get_import_hint(error: ImportError, directory: Path) -> str:
    name, absolute_directory = error.name or "", directory.absolute()
    if name == absolute_directory.name or "relative import" in str(error):
        return f"{directory} is not a package. Import a sibling module by its own name: `from prices import RYE`."
    if absolute_directory == get_examples_directory():
        return f"The example agents require the extra `demo`. Run: {INSTALL_COMMAND}"
    if not isinstance(error, ModuleNotFoundError):
        has_sibling = (absolute_directory / f"{name}.py").is_file()
        is_shadowed = has_sibling and Path(error.path or "").parent != absolute_directory
        return f"An installed module shadows {directory / name}.py. Rename that file." if is_shadowed else ""
    parent = absolute_directory.parent
    if name and ((parent / f"{name}.py").is_file() or (parent / name / "__init__.py").is_file()):
        return f"An agent file can import only sibling and installed modules. Move {name} into {directory}."
    return f"If the module name is correct, install its package for {sys.executable}."
