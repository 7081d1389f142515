"""The `lint` command."""

import sys
from collections import Counter
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import Annotated, get_args

import typer

from depute.lint import Finding, Severity, UnknownCode, lint
from depute_cli.commands.card_sources import load_cards
from depute_cli.exit_status import EXIT_FAILED, UsageError
from depute_cli.options import DEFAULT_DATA_DIRECTORY, DataOption, JsonOption
from depute_cli.project import AGENTS_DIRECTORY, require_agents_directory
from depute_cli.terminal import build_text, collapse_whitespace, format_count, format_json, get_console, print_message

_SEVERITIES = get_args(Severity)
_STYLES_BY_SEVERITY = {"error": "red", "warning": "yellow", "note": "dim"}

commands = typer.Typer(rich_markup_mode=None)


@commands.command("lint")
def lint_skills(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE|DIR|URL", help="Agent files, cards, directories of either, agents or brokers."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="OLD", help="Baseline cards. Report the breaking changes since them.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="CODE[:AGENT.SKILL]", help="Suppress a code. May be repeated.")
    ] = None,
    fail_on: Annotated[Severity, typer.Option(help="The minimum severity that causes exit status 1.")] = "warning",
    json: JsonOption = False,
    data: DataOption = DEFAULT_DATA_DIRECTORY,
) -> None:
    """Check the skills' descriptions and schemas. Default: the agents in ./agents."""
    if not sources:
        require_agents_directory(AGENTS_DIRECTORY)
    sources = [source.strip() for source in sources or [str(AGENTS_DIRECTORY)]]
    with redirect_stdout(sys.stderr):  # an agent file may print during import
        cards = [card for source in sources for card in load_cards(source, data, is_baseline=False)]
        baseline = [] if against is None else load_cards(against.strip(), data, is_baseline=True)
    if not any("://" in source or Path(source).expanduser().is_dir() for source in sources):
        # Single files are a subset of a network, so a baseline agent that they omit has not been removed.
        names = {card.name for card in cards}
        baseline = [card for card in baseline if card.name in names] or baseline
    try:
        ignored_codes = [code for value in ignore or () for code in value.split(",") if code.strip()]
        findings = lint(cards, against=baseline, ignore=ignored_codes)
    except UnknownCode as error:
        raise UsageError(str(error)) from None
    if json:
        print(format_json([finding.to_dict() for finding in findings]))
    else:
        _print_findings(findings)
    counts = Counter(finding.severity for finding in findings)
    summary = ", ".join(format_count(counts[severity], severity) for severity in _SEVERITIES if counts[severity])
    print_message(f"{format_count(sum(len(card.skills) for card in cards), 'skill')}: {summary or 'no findings'}.")
    if any(counts[severity] for severity in _SEVERITIES[: _SEVERITIES.index(fail_on) + 1]):
        raise typer.Exit(EXIT_FAILED)


def _print_findings(findings: list[Finding]) -> None:
    for subject, group in groupby(findings, lambda finding: finding.subject):
        spans: list[str | tuple[str, str]] = [(collapse_whitespace(subject) or "All agents", "bold cyan")]
        printed_fixes = set()
        for finding in group:
            heading = (f"{finding.severity} {finding.code}", _STYLES_BY_SEVERITY[finding.severity])
            spans += ["\n  ", heading, f": {collapse_whitespace(finding.message)}"]
            if finding.fix not in printed_fixes:
                spans += ["\n    ", (f"Fix: {finding.fix}", "dim")]
            printed_fixes.add(finding.fix)
        get_console().print(build_text(*spans), soft_wrap=True)
