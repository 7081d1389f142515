"""`depute audit verify` on altered exports, and on exports that an editor or a spreadsheet has saved."""

import csv
import io
import json
import re
import unicodedata

import pytest

from depute.audit.files import ExportWriter
from depute.protocol.audit import INITIAL_HASH, AuditContent, AuditRecord
from support.cli import run_cli

TEXTS = ["=1+1", "a;=cmd|' /C calc'!A0", "007", '-2,"x"\r\n@y\t+z', "Zoë 😀 \u2028 50%25 "]
both_formats = pytest.mark.parametrize("export_format", ["jsonl", "csv"])


def build_export(export_format, texts=TEXTS):
    """Return the lines of an export of two agents. Index 0 is the CSV header or blank, so record N of bank is at N."""
    writer = ExportWriter(file := io.StringIO(newline=""), export_format)
    for agent in ("bank", "desk"):
        previous_hash = INITIAL_HASH
        for sequence, text in enumerate(texts, 1):
            content = AuditContent(salt="salt:00", arguments={"memo": text, "amount": 1.0}, details={"comment": text})
            record = AuditRecord(
                agent=agent,
                sequence=sequence,
                time="2027-01-09T10:00:00.000000Z",
                action="approve",
                actor=f"person:{text}",
                content_hash=content.compute_hash(),
                previous_hash=previous_hash,
                content=None if sequence == 1 else content,
            )
            previous_hash = record.hash = record.compute_hash()
            writer.write_record(record)
    writer.write_end("2027-01-09T11:00:00Z", {})
    return ["\n"] * (export_format == "jsonl") + file.getvalue().splitlines(keepends=True)


def verify(tmp_path, content, status):
    (path := tmp_path / "export").write_bytes(content if isinstance(content, bytes) else "".join(content).encode())
    return run_cli("audit", "verify", path, status=status).stderr


def replace_in(lines, index, pattern, replacement):
    return [*lines[:index], re.sub(pattern, replacement, lines[index], count=1), *lines[index + 1 :]]


@both_formats
@pytest.mark.parametrize(
    ("alter", "expected_error"),
    [
        (lambda lines: replace_in(lines, 3, "approve", "deny"), "Record 3 of bank (line 4) was changed"),
        (
            lambda lines: replace_in(lines, 3, r": 1\.0", ": 9.0"),
            "Record 3 of bank (line 4) was changed: its arguments",
        ),
        (lambda lines: replace_in(lines, 3, r"T10:00:00\.0+Z", " 10:00"), "spreadsheet may have reformatted"),
        (lambda lines: lines[:1] + lines[2:], "Record 1 of bank was removed"),
        (lambda lines: lines[:3] + lines[4:], "Record 3 of bank was removed"),
        (lambda lines: lines[:5] + lines[6:], "Record 5 of bank was removed"),
        (lambda lines: lines[:6] + lines[11:], "Record 1 of desk was removed"),
        (lambda lines: [*lines[:2], lines[3], lines[2], *lines[4:]], "Record 2 of bank (line 4) is out of order"),
        (lambda lines: [*lines[:4], lines[3], *lines[4:]], "Record 3 of bank (line 5) follows record 3"),
        (lambda lines: [*lines, lines[2]], "Record 2 of bank (line 13) follows the end_of_export row"),
        (lambda lines: lines[:9], "cut off after record 3 of desk"),
        (lambda lines: lines[:-1], "cut off after record 5 of desk"),
        (lambda lines: replace_in(lines, 11, r"\[1, 5", "[1, 4"), "end_of_export row (line 12) was changed"),
    ],
)
def test_an_alteration_names_the_record(tmp_path, export_format, alter, expected_error):
    assert expected_error in verify(tmp_path, alter(build_export(export_format)), 1)


@both_formats
def test_a_record_with_recomputed_hashes_breaks_the_chain(tmp_path, export_format):
    lines, forged = build_export(export_format), build_export(export_format, [*TEXTS[:2], "other", *TEXTS[3:]])
    assert "Record 4 of bank (line 5) does not follow" in verify(tmp_path, forged[:4] + lines[4:], 1)
    assert "Record 5 of bank has another hash" in verify(tmp_path, forged[:6] + lines[6:], 1)


def test_emptied_content_and_a_repeated_key_are_changes(tmp_path):
    lines = build_export("jsonl")
    emptied = json.dumps(
        json.loads(lines[2]) | {"arguments": None, "details": None, "salt": json.loads(lines[1])["salt"]}
    )
    assert "Record 2 of bank" in verify(tmp_path, [*lines[:2], emptied + "\n", *lines[3:]], 1)
    assert "a key is repeated" in verify(tmp_path, replace_in(lines, 2, "^{", '{"actor": "person:eve", '), 1)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_cell_is_a_formula_or_a_number_and_a_spreadsheets_copy_verifies(tmp_path, delimiter):
    lines = build_export("csv")
    cells = [cell.lstrip(' "') for row in csv.reader(lines, delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    rows = list(csv.reader([lines[0].lstrip("\ufeff"), *lines[1:]]))
    assert all(re.match("$|[a-z{]", cell) for row in rows for cell in [row[0], *row[3:]])
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([*row, ""] for row in [*rows, [""] * 15])
    assert "intact: 10 records" in verify(tmp_path, [f"sep={delimiter}\r\n", saved.getvalue()], 0)


@both_formats
def test_an_editors_copy_verifies_or_the_error_names_the_cause(tmp_path, export_format):
    text = "".join(build_export(export_format)).lstrip("\ufeff").replace("\r\n", "\n")
    for variant in (text, "\ufeff" + text.replace("\n", "\r\n\r\n"), text.replace("\n", " \r").rstrip()):
        assert "intact: 10 records" in verify(tmp_path, [variant], 0)
    for content in (text.encode("utf-16"), text.encode("cp1252", errors="replace")):
        assert "Save it as UTF-8" in verify(tmp_path, content, 1)
    assert "Line 1 is no record or header" in verify(tmp_path, ["Audit of January\n", text], 1)
    assert "Unicode NFD" in verify(tmp_path, [unicodedata.normalize("NFD", text)], 1)
    assert "is empty" in verify(tmp_path, [], 1)
