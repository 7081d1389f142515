"""The manual's examples and links. A block with a title is saved as a file, and any other Python block is run."""

import re
import shlex
import subprocess
import sys
import tomllib

import pytest

from support.manual import TUTORIAL, read_code_blocks, read_shell_commands, save_titled_blocks
from support.paths import ROOT
from support.ports import reserve_port
from support.processes import build_environment, run_server_process

README = ROOT / "README.md"
MANUAL_PAGES = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [README, ROOT / "CONTRIBUTING.md", *MANUAL_PAGES]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    for page in PAGES:
        if page != TUTORIAL:  # test_tutorial.py gives that page a project of its own
            save_titled_blocks(page, directory)
    for command, expected_output in read_shell_commands(ROOT / "docs/guides/typed-clients.md"):
        assert run_python(directory, "-m", "depute_cli", *shlex.split(command)[1:]) == expected_output
    with run_server_process("up", port=reserve_port(), cwd=directory):
        yield directory


def run_python(project, *arguments):
    process = subprocess.run(
        [sys.executable, *arguments], cwd=project, env=build_environment(), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(block.code, id=page.name)
        for page in PAGES
        for block in read_code_blocks(page)
        if block.language == "python" and not block.title and page.name != "tools.md"  # test_export.py runs that page
    ],
)
def test_a_python_example_runs(project, code):
    run_python(project, "-c", code)


def test_the_readme_call_prints_the_documented_output(project):
    _, (command, expected_output) = read_shell_commands(README)
    assert run_python(project, "-m", "depute_cli", *shlex.split(command)[1:]) == expected_output


def test_the_readme_agent_is_ten_lines_and_passes_lint(project):
    assert len([line for line in (project / "agents/shop.py").read_text().splitlines() if line]) == 10
    run_python(project, "-m", "depute_cli", "lint", "agents/shop.py")


def test_the_home_page_example_matches_the_readme():
    assert read_code_blocks(ROOT / "docs/index.md") == read_code_blocks(README)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target


def test_every_page_is_in_the_navigation():
    navigation = str(tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"])
    assert [page for page in MANUAL_PAGES if f"'{page.relative_to(ROOT / 'docs')}'" not in navigation] == []
