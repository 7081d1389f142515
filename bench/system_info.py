"""The hardware and software versions that a report records."""

import platform
import shutil
import sqlite3
import subprocess
from importlib.metadata import version
from pathlib import Path

import cpuinfo  # type: ignore[import-untyped]
import psutil  # type: ignore[import-untyped]

from bench import peers, wrk
from bench.model import BenchmarkError

_PACKAGES = ["depute", "a2a-sdk", "fasta2a", "fastapi", "starlette", "pydantic", "uvicorn", "uvloop", "httptools"]
_PACKAGES += ["asyncpg", "sqlalchemy", "dbos", "grpcio", "mcp"]


def get_versions() -> dict[str, str]:
    tools = {"Python": platform.python_version(), "SQLite": sqlite3.sqlite_version, "wrk": wrk.get_version()}
    if shutil.which("node"):
        tools["Node.js"] = subprocess.check_output(["node", "--version"], text=True).strip().removeprefix("v")
    return {name: version(name) for name in _PACKAGES} | peers.NPM_VERSIONS | peers.PYTHON_VERSIONS | tools


def describe_hardware(data_directory: Path) -> dict[str, str]:
    """Raises BenchmarkError if `data_directory` is on an in-memory file system."""
    return {
        "file system": _get_file_system_type(data_directory),
        "processor": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "logical cores": str(psutil.cpu_count()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.1f} GiB",
        "system": platform.platform(),
    }


def _get_file_system_type(directory: Path) -> str:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    file_system: str = next(mounts[path] for path in (directory, *directory.parents) if path in mounts)
    if file_system in {"tmpfs", "ramfs", "devtmpfs"}:
        raise BenchmarkError(f"--data={directory} is on {file_system}, where fsync is a no-op: use a disk")
    return file_system
