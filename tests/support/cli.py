"""Runs the `depute` command, in this process or in a subprocess."""

import io
import os
import subprocess
import sys
from contextlib import chdir
from unittest.mock import patch

from depute_cli import main
from support.processes import build_cli_command, build_environment


def run_cli(*arguments, status=0, data=None, cwd=".", env=None, input="", in_process=True):
    """Run the command to completion and return a `CompletedProcess` with text output.

    Args:
        status: The expected exit status, or None if the caller checks it.
        data: The data directory, passed as DEPUTE_DATA.
        cwd: The working directory.
        env: Additional environment variables.
        input: The text on stdin.
        in_process: Pass False if the command imports agent files or starts a server, or if the test is about the
            process itself. A subprocess costs about a second.
    """
    environment = build_environment(COLUMNS="80") | ({"DEPUTE_DATA": str(data)} if data else {}) | (env or {})
    if in_process:
        completed = _call_main(["depute", *map(str, arguments)], cwd, environment, input)
    else:
        command = build_cli_command(*arguments)
        completed = subprocess.run(command, cwd=cwd, env=environment, input=input, capture_output=True, text=True)
    assert status in (None, completed.returncode), f"exit status {completed.returncode}: {completed.stderr}"
    return completed


def _call_main(argv, cwd, environment, input):
    stdin, stdout, stderr = (
        io.TextIOWrapper(io.BytesIO(content), "utf-8", write_through=True) for content in (input.encode(), b"", b"")
    )
    status = 0
    with (
        chdir(cwd),
        patch.dict(os.environ, environment) as variables,
        patch.multiple(sys, argv=argv, stdin=stdin, stdout=stdout, stderr=stderr),
        # The command tunes the garbage collector for a short-lived process.
        patch("gc.freeze"),
        patch("gc.set_threshold"),
    ):
        for name in variables.keys() - environment.keys():
            del variables[name]
        try:
            main()
        except SystemExit as error:
            status = error.code
    return subprocess.CompletedProcess(
        argv, status, *(stream.buffer.getvalue().decode() for stream in (stdout, stderr))
    )
