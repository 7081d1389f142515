"""The installed package works outside the source checkout."""

import subprocess
import sys
from functools import cache

import pytest

from support.paths import ROOT
from support.processes import build_environment

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

CONSTRAINTS = ROOT / "constraints.txt"
LIST_TOP_LEVEL_MODULES_SCRIPT = (
    "import importlib.metadata as m; print(*(k for k, v in m.packages_distributions().items() if 'depute' in v))"
)


def run_command(*command, cwd):
    process = subprocess.run(command, cwd=cwd, env=build_environment(), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_uv(*arguments, cwd):
    return run_command(sys.executable, "-m", "uv", *arguments, "--build-constraints", CONSTRAINTS, cwd=cwd)


def build_wheel(directory):
    """Build the wheel from the source distribution, which tests both."""
    run_uv("build", ROOT, "--python", sys.executable, "--out-dir", directory / "dist", cwd=directory)
    return next(directory.glob("dist/*.whl"))


def get_git_url(directory):
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module")
def install_depute(tmp_path_factory):
    """A function that installs Depute in a new virtual environment and returns its Python executable."""

    @cache
    def install(source, version):
        directory = tmp_path_factory.mktemp("install")
        run_command(sys.executable, "-m", "uv", "venv", "--python", version, "venv", cwd=directory)
        python = directory / "venv/bin/python"
        run_uv("pip", "install", "--python", python, "--constraints", CONSTRAINTS, source(directory), cwd=directory)
        return python

    return install


@pytest.mark.parametrize(("source", "version"), [(build_wheel, "3.15"), (get_git_url, "3.14")])
def test_installed_package_runs_demo_and_has_only_depute_top_level_modules(install_depute, source, version, tmp_path):
    python = install_depute(source, version)

    output = run_command(python.with_name("depute"), "demo", cwd=tmp_path)

    for agent in ("assistant", "expenses", "currency", "clock", "library", "ledger", "mailer"):
        assert f"{agent}." in output
    assert set(run_command(python, "-c", LIST_TOP_LEVEL_MODULES_SCRIPT, cwd=tmp_path).split()) == {
        "depute",
        "depute_broker",
        "depute_cli",
    }
    # `depute demo` does not install its dependencies in the environment, so a server still requires the extra.
    command = [python.with_name("depute"), "up", "--demo", "--port", "0"]
    server = subprocess.run(command, cwd=tmp_path, env=build_environment(), capture_output=True, text=True, timeout=60)
    assert server.returncode == 1 and "holidays" in server.stderr and "pip install 'depute[demo]'" in server.stderr


LAZY_IMPORT_AGENT_SOURCE = '''
lazy from decimal import Decimal
lazy from depute import Agent, Runtime

agent = Agent("shop", "Sells things.")

def half(price: Decimal) -> Decimal:
    return price / 2

@agent.skill(effect="pure")
async def discount(price: Decimal, runtime: Runtime) -> "Decimal":
    """Halves a price."""
    return await runtime.step(half, price)
'''


CLIENT_SCRIPT = """
import asyncio
from depute.testing import running

async def main():
    async with running("shop.py") as network:
        print(await network.call("shop.discount", {"price": "3.00"}))

asyncio.run(main())
"""


def test_annotations_support_lazy_imports(install_depute, tmp_path):
    (tmp_path / "shop.py").write_text(LAZY_IMPORT_AGENT_SOURCE)
    assert run_command(install_depute(build_wheel, "3.15"), "-c", CLIENT_SCRIPT, cwd=tmp_path) == "1.50\n"
