"""The code blocks of the manual's pages."""

import re
from typing import NamedTuple

from support.paths import ROOT

TUTORIAL = ROOT / "docs/tutorial.md"


class CodeBlock(NamedTuple):
    language: str
    title: str
    code: str


def read_code_blocks(page):
    pattern = r'^```(python|console)(?: title="(.+?)")?\n(.*?)^```'
    return [CodeBlock(*groups) for groups in re.findall(pattern, page.read_text(), re.M | re.S)]


def read_configuration(page, language):
    """Return the page's only code block in `language`."""
    [code] = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    return code


def save_titled_blocks(page, directory):
    """Save each block that has a title as the file of that name."""
    for block in read_code_blocks(page):
        if block.title:
            (directory / block.title).parent.mkdir(exist_ok=True)
            (directory / block.title).write_text(block.code)


def read_shell_commands(page):
    """Return each `$ command` of the page's console blocks, with the output that is shown below it."""
    sessions = "".join(block.code for block in read_code_blocks(page) if block.language == "console")
    return re.findall(r"^\$ (.+)\n((?:[^$].*\n)*)", sessions, re.M)
