"""Generates and imports typed clients."""

import importlib.util
import sys
from uuid import uuid4

from depute.codegen.module import generate_module


def import_client(card, directory):
    """Write the client module of `card` to `directory` under a unique name, and import it."""
    path = directory / f"client_{uuid4().hex}.py"
    path.write_text(generate_module(card, card.name), encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
