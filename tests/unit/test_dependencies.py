"""The dependency lists in pyproject.toml match what the source imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DISTRIBUTIONS_BY_MODULE = packages_distributions()
# By uvicorn and zoneinfo, and as `python -m wheel`.
LOADED_INDIRECTLY = {"httptools", "tzdata", "uvloop", "websockets", "wheel"}


def get_declared_names(*extras):
    specifiers = [
        *PROJECT["dependencies"],
        *(spec for name in extras for spec in PROJECT["optional-dependencies"][name]),
    ]
    return {canonicalize_name(Requirement(specifier).name) for specifier in specifiers}


def find_imports(*directories):
    """Map each third-party module that `directories` import to the distributions that provide it."""
    modules = set()
    for path in (path for directory in directories for path in (ROOT / directory).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    return {
        module: set(map(canonicalize_name, DISTRIBUTIONS_BY_MODULE[module]))
        for module in modules - sys.stdlib_module_names
        if not module.startswith("depute") and module != "expenses_clients"
    }


def test_the_core_declares_what_it_imports_and_nothing_else():
    imports = find_imports("src", "broker")
    declared = get_declared_names(*PROJECT["optional-dependencies"].keys() - {"demo", "dev", "fuzz"})
    assert [module for module, names in imports.items() if not names & declared] == []
    assert get_declared_names().difference(*imports.values()) == LOADED_INDIRECTLY


def test_the_demo_extra_covers_the_example_agents():
    declared = get_declared_names("demo", "postgres")
    assert [module for module, names in find_imports("agents").items() if not names & declared] == []
