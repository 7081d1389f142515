"""Checks the hash chains in an export, in memory that grows only with the number of agents."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from depute.audit.files import END_ACTION, JSON_COLUMNS, InvalidExport, Row, build_erasure_marker, iter_rows
from depute.protocol.audit import CHAINED_FIELDS, INITIAL_HASH, AuditContent, compute_audit_hash

_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z")


@dataclass(slots=True)
class VerifiedChain:
    """The consecutive records of one agent in an export."""

    first: int
    last: int
    last_hash: str
    erased_count: int = 0


def verify_export(path: Path) -> tuple[dict[str, VerifiedChain], dict[str, Any]]:
    """Return each agent's chain in the export at `path`, and the details of its last row.

    Raises:
        InvalidExport: The file cannot be read, or a record was changed, removed, reordered or inserted.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return _verify_rows(iter_rows(file))
    except UnicodeDecodeError:
        raise InvalidExport("The file is not UTF-8 text. Save it as UTF-8 (CSV UTF-8 in Excel).") from None
    except OSError as error:
        raise InvalidExport(f"The file cannot be read ({error.strerror}).") from None


def _verify_rows(rows: Iterator[tuple[int, Row]]) -> tuple[dict[str, VerifiedChain], dict[str, Any]]:
    chains: dict[str, VerifiedChain] = {}
    position = "before its first record"
    for number, row in rows:
        if row.get("action") == END_ACTION:
            if following := next(rows, None):
                raise InvalidExport(
                    f"{_name_record(*following)} follows the {END_ACTION} row, so it was inserted or moved."
                )
            return chains, _verify_end(number, row, chains)
        _verify_hashes(number, row)
        _extend_chain(chains, number, row, rows)
        position = f"after record {row['sequence']} of {row['agent']} (line {number})"
    raise InvalidExport(f"The file is cut off {position}: the {END_ACTION} row is missing.")


def _name_record(number: int, row: Row) -> str:
    return f"Record {row.get('sequence', '?')} of {row.get('agent', '?')} (line {number})"


def _verify_hashes(number: int, row: Row) -> None:
    name = _name_record(number, row)
    if type(row.get("sequence")) is not int or not isinstance(row.get("agent"), str):
        raise InvalidExport(f"{name} was changed or inserted: it needs an agent and a plain integer as its sequence.")
    if compute_audit_hash([row.get(field, "") for field in CHAINED_FIELDS]) != row.get("hash"):
        if not _TIME.fullmatch(time := str(row.get("time", ""))):
            raise InvalidExport(f"{name} was changed: its time is {time!r}. A spreadsheet may have reformatted it.")
        raise InvalidExport(f"{name} was changed or inserted: its fields do not match its hash.{_suggest_cause(row)}")
    if row.get("salt") == build_erasure_marker(row["hash"]):
        is_intact = all(row.get(column) is None for column in JSON_COLUMNS)
    else:
        content = AuditContent(salt=str(row.get("salt")), arguments=row.get("arguments"), details=row.get("details"))
        is_intact = content.compute_hash() == row.get("content_hash")
    if not is_intact:
        raise InvalidExport(
            f"{name} was changed: its arguments or details do not match its content_hash.{_suggest_cause(row)}"
        )


def _suggest_cause(row: Row) -> str:
    is_decomposed = not unicodedata.is_normalized("NFC", json.dumps(row, ensure_ascii=False))
    return " An editor may have decomposed its accented letters (Unicode NFD)." if is_decomposed else ""


def _extend_chain(chains: dict[str, VerifiedChain], number: int, row: Row, rest: Iterator[tuple[int, Row]]) -> None:
    agent, sequence, name = row["agent"], row["sequence"], _name_record(number, row)
    if (chain := chains.get(agent)) is None:
        previous_hash = INITIAL_HASH if sequence == 1 else row.get("previous_hash", "")
        chain = chains[agent] = VerifiedChain(sequence, sequence - 1, previous_hash)
    if sequence <= chain.last:
        raise InvalidExport(f"{name} follows record {chain.last}, so it was inserted, repeated or moved.")
    if sequence > (expected := chain.last + 1):
        for later_number, later in rest:
            if (later.get("agent"), later.get("sequence")) == (agent, expected):
                raise InvalidExport(
                    f"{_name_record(later_number, later)} is out of order: it belongs in line {number}."
                )
        raise InvalidExport(
            f"Record {expected} of {agent} was removed: line {number} continues with record {sequence}."
        )
    if row.get("previous_hash") != chain.last_hash:
        raise InvalidExport(f"{name} does not follow from record {chain.last}, so one of the two was replaced.")
    chain.last, chain.last_hash = sequence, row["hash"]
    chain.erased_count += row["salt"].startswith("erased:")


def _verify_end(number: int, row: Row, chains: dict[str, VerifiedChain]) -> dict[str, Any]:
    details = row.get("details")
    is_intact = len(row) == len(("time", "action", "details", "hash")) and isinstance(details, dict)
    if not (is_intact and details and compute_audit_hash([row.get("time"), details]) == row.get("hash")):
        raise InvalidExport(f"The {END_ACTION} row (line {number}) was changed: it does not match its hash.")
    ranges = details.get("ranges", {})
    for agent in sorted({*ranges, *chains}):
        if agent not in ranges:
            raise InvalidExport(f"Record {chains[agent].first} of {agent} was inserted: the export had none of it.")
        (first, last, last_hash), chain = ranges[agent], chains.get(agent)
        if chain is None or chain.first > first or chain.last < last:
            missing = chain.last + 1 if chain and chain.first <= first else first
            raise InvalidExport(f"Record {missing} of {agent} was removed: the export had records {first} to {last}.")
        if chain.first < first or chain.last > last:
            extra = chain.first if chain.first < first else last + 1
            raise InvalidExport(f"Record {extra} of {agent} was inserted: the export had records {first} to {last}.")
        if chain.last_hash != last_hash:
            raise InvalidExport(
                f"Record {last} of {agent} has another hash than at the export, so records were replaced."
            )
    return dict(details)
