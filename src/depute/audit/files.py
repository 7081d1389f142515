"""The rows of an export, in JSON Lines and in CSV. Both formats have the same columns."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import IO, Any, Literal
from urllib.parse import quote, unquote

from depute.errors import DeputeError
from depute.protocol.audit import AuditRecord, compute_audit_hash

type ExportFormat = Literal["jsonl", "csv"]
type Row = dict[str, Any]

COLUMNS = (
    *("agent", "sequence", "time", "action", "actor", "task_id", "skill", "requester", "outcome"),
    *("arguments", "details", "salt", "content_hash", "previous_hash", "hash"),
)
JSON_COLUMNS = ("arguments", "details")
END_ACTION = "end_of_export"
"""The action of the last row, whose `details` list the records in the file."""

_CONTROLS = r"\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_UNSAFE_IN_JSON = re.compile(f"[{_CONTROLS}]")
# A spreadsheet that expects semicolons splits a quoted cell at them too, which could begin a formula.
_UNSAFE_IN_JSON_CELL = re.compile(rf'[{_CONTROLS}]|;(?=[\s"]*[-=+@])')
_UNSAFE_IN_TEXT_CELL = re.compile(rf"[%;{_CONTROLS}]|^[^A-Za-z0-9]|\s$")
_PREAMBLE = re.compile(r'[\s,;"]*|sep=.\s*')
"""An empty row, or the line that tells Excel the separator."""
_MAX_SPREADSHEET_CELL_LENGTH = 32_767


class InvalidExport(DeputeError):
    """An export has been altered, or cannot be read."""


def build_erasure_marker(record_hash: str) -> str:
    """Return the `salt` of a record without content, by which an emptied cell differs from an erasure."""
    return "erased:" + compute_audit_hash(["erased", record_hash])[-32:]


def build_row(record: AuditRecord) -> Row:
    """Flatten `record` into `COLUMNS`."""
    content = dict(record.content or {"salt": build_erasure_marker(record.hash)})
    return {name: content.get(name, getattr(record, name, None)) for name in COLUMNS}


def _format_json(value: Any, unsafe: re.Pattern[str]) -> str:
    return unsafe.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def _format_cell(name: str, value: Any) -> str:
    """No cell begins with users' text: a name follows its kind, as in `person:ada`, and all else is a JSON object."""
    if name in JSON_COLUMNS:
        return "" if value is None else _format_json(value, _UNSAFE_IN_JSON_CELL)
    return _UNSAFE_IN_TEXT_CELL.sub(_percent_encode, "" if value is None else str(value))


def _percent_encode(match: re.Match[str]) -> str:
    return "%2D" if match[0] == "-" else quote(match[0], safe="", errors="surrogatepass")


class ExportWriter:
    """Writes rows to `file`, which must be UTF-8 and must not translate line endings."""

    def __init__(self, file: IO[str], export_format: ExportFormat) -> None:
        self._file = file
        self._csv = csv.writer(file) if export_format == "csv" else None
        self._ranges: dict[str, list[Any]] = {}
        self.record_count = 0
        if self._csv:
            file.write("\ufeff")  # without it, Excel assumes a legacy code page
            self._csv.writerow(COLUMNS)

    def write_record(self, record: AuditRecord) -> None:
        """Append `record`."""
        first = self._ranges.get(record.agent, [record.sequence])[0]
        self._ranges[record.agent] = [first, record.sequence, record.hash]
        self.record_count += 1
        self._write_row(build_row(record))

    def write_end(self, time: str, selection: dict[str, Any]) -> None:
        """Append the row that lists each agent's first number, last number and last hash, and the `selection`."""
        details = selection | {"ranges": self._ranges}
        row_hash = compute_audit_hash([time, details])
        self._write_row({"time": time, "action": END_ACTION, "details": details, "hash": row_hash})

    def _write_row(self, row: Row) -> None:
        if self._csv:
            self._csv.writerow([_format_cell(name, row.get(name)) for name in COLUMNS])
        else:
            self._file.write(_format_json(row, _UNSAFE_IN_JSON) + "\n")


def iter_rows(file: IO[str]) -> Iterator[tuple[int, Row]]:
    """Yield the line number and the content of each row that is not blank. Raises InvalidExport."""
    lines = enumerate(file, 1)
    number, line = next(((number, line) for number, line in lines if not _PREAMBLE.fullmatch(line)), (0, ""))
    if not line:
        raise InvalidExport("The file is empty.")
    if line.lstrip().startswith("{"):
        return _iter_json_rows(chain([(number, line)], lines))
    return _iter_csv_rows(number, line, file)


def _iter_json_rows(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Row]]:
    for number, line in lines:
        if line.strip():
            row = _parse_json(line, f"Line {number}")
            if not isinstance(row, dict) or set(row) - set(COLUMNS):
                raise InvalidExport(f"Line {number} is not an audit record, or has a field that was added.")
            yield number, row


def _iter_csv_rows(header_number: int, header_line: str, file: IO[str]) -> Iterator[tuple[int, Row]]:
    # A spreadsheet saves with its locale's list separator. The column names contain none of these.
    delimiter = max(",;\t|", key=header_line.count)
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(chain([header_line], file), delimiter=delimiter, skipinitialspace=True)
    names = [name.strip().lower() for name in next(reader)]
    if missing := [name for name in COLUMNS if names.count(name) != 1]:
        cause = f"lacks or repeats the column {missing[0]}" if missing != list(COLUMNS) else "is no record or header"
        raise InvalidExport(f"Line {header_number} {cause}. An export begins with a JSON record or its CSV header.")
    for cells in reader:
        number = header_number + reader.line_num - 1
        row = {}
        for name, cell in zip_longest(names, (cell.strip() for cell in cells), fillvalue=""):
            if cell and name not in COLUMNS:
                raise InvalidExport(f"Line {number} has a value in the added column {name!r}. Delete that column.")
            if cell:
                row[name] = _parse_cell(name, cell, number)
        if row:
            yield number, row


def _parse_cell(name: str, cell: str, number: int) -> Any:
    if name not in JSON_COLUMNS:
        return int(cell) if name == "sequence" and re.fullmatch("[0-9]{1,19}", cell) else unquote(cell)
    location = f"The column {name} in line {number}"
    if len(cell) == _MAX_SPREADSHEET_CELL_LENGTH and not cell.endswith("}"):
        raise InvalidExport(f"{location} was cut to a spreadsheet's 32,767 characters. Verify the original export.")
    return _parse_json(cell, location)


def _parse_json(text: str, location: str) -> Any:
    def build_object(pairs: list[tuple[str, Any]]) -> Row:
        if len(result := dict(pairs)) < len(pairs):  # only the last value would be verified
            raise ValueError("a key is repeated")
        return result

    try:
        return json.loads(text, object_pairs_hook=build_object)
    except (ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise InvalidExport(f"{location} is not valid JSON ({cause}), so it was changed, wrapped or cut off.") from None
