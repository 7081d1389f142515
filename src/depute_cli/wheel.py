"""Repackages the installed Depute as a wheel.

Depute is not on a package index, and an image build may not have access to the original source.
A starter project therefore vendors the wheel.
"""

import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

import depute
import depute_broker
import depute_cli
from depute_cli.examples import get_examples_directory


def build_wheel() -> tuple[str, bytes]:
    """Return the file name and content of a wheel of the installed Depute."""
    installed = distribution("depute")
    sources = {package.__name__: Path(package.__path__[0]) for package in (depute, depute_broker, depute_cli)}
    sources["depute_cli/example_agents"] = get_examples_directory()
    with TemporaryDirectory() as build_directory:
        root, ignore = Path(build_directory, "root"), shutil.ignore_patterns(".*", "__pycache__", "example_agents")
        for name, source in sources.items():
            shutil.copytree(source, root / name, ignore=ignore, copy_function=shutil.copyfile)
        (dist_info := root / f"depute-{installed.version}.dist-info").mkdir()
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            (dist_info / name).write_text(installed.read_text(name) or "", encoding="utf-8")
        command = [sys.executable, "-m", "wheel", "pack", str(root)]
        subprocess.run(command, cwd=build_directory, check=True, stdout=subprocess.PIPE)
        [wheel] = Path(build_directory).glob("*.whl")
        return wheel.name, wheel.read_bytes()
