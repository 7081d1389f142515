"""Splitting the command of `depute register --mcp`."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from depute_cli.command_line import split_command_line


@pytest.mark.parametrize("is_windows", [False, True])
@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        (r"C:\Python\python.exe D:\tools\new\server.py", [r"C:\Python\python.exe", r"D:\tools\new\server.py"]),
        (r'"C:\Program Files\node.exe" "C:\My Data\" -v', [r"C:\Program Files\node.exe", "C:\\My Data\\", "-v"]),
        (r"node 'C:\My Tools\server.js' ''", ["node", r"C:\My Tools\server.js", ""]),
        (r'serve --root="C:\My Data" --log=c:\logs', ["serve", r"--root=C:\My Data", r"--log=c:\logs"]),
        (r'serve \\nas\share "\\nas\my share" \\?\C:\x', ["serve", r"\\nas\share", r"\\nas\my share", r"\\?\C:\x"]),
        (r"serve C:\Users\O'Brien C:\Users\D'Arcy", ["serve", r"C:\Users\O'Brien", r"C:\Users\D'Arcy"]),
        (r".\run.cmd ..\data C:/data D:" + "\\", [r".\run.cmd", r"..\data", "C:/data", "D:\\"]),
        ("""serve '{"a": "b c"}'""", ["serve", '{"a": "b c"}']),
    ],
)
def test_windows_paths_keep_their_backslashes(command_line, expected, is_windows):
    assert split_command_line(command_line, is_windows=is_windows) == expected


def test_other_backslashes_are_escapes_except_on_windows():
    assert split_command_line(r"my\ server C:\\data", is_windows=False) == ["my server", r"C:\data"]
    assert split_command_line(r"venv\Scripts\python", is_windows=True) == [r"venv\Scripts\python"]


@given(st.lists(st.text("aC:\\ \t\n'\"=#$é"), min_size=1))
def test_posix_quoting_round_trips(arguments):
    assert split_command_line(shlex.join(arguments), is_windows=False) == arguments


def test_path_of_an_existing_file_needs_no_quotes(tmp_path):
    (program := tmp_path / "my server").touch()
    assert split_command_line(str(program)) == [str(program)]


@pytest.mark.parametrize("is_windows", [False, True])
@pytest.mark.parametrize("command_line", ["serve 'open", 'serve "open', r'serve "C:\open', r'serve C:\a"b'])
def test_unclosed_quote_is_rejected(command_line, is_windows):
    with pytest.raises(ValueError, match="word 2 has an unclosed quote"):
        split_command_line(command_line, is_windows=is_windows)
