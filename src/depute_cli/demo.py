"""Runs one expense claim through the example agents, and explains each stage."""

import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.padding import Padding
from rich.rule import Rule
from rich.table import Table

from depute.client.handle import Handle
from depute.client.network import Network
from depute.protocol.base import Json
from depute.protocol.delegation import get_task_info
from depute.protocol.models import TERMINAL_STATES, TaskState
from depute.protocol.tools import Tool
from depute.remote.task_tree import TaskNode
from depute.server.serving import Listener, run_until_signal, serve_app
from depute_broker.network import create_network_app
from depute_cli.card_table import format_effect
from depute_cli.examples import INSTALL_COMMAND, find_missing_requirements, get_examples_directory, provide_demo_extra
from depute_cli.loading import export_data_directory, load_directory
from depute_cli.schema import SchemaView
from depute_cli.terminal import build_text, get_console, print_message
from depute_cli.trace import build_task_tree, format_candidates, iter_nodes
from depute_cli.waits import fetch_pending_waits

_SKILL = "expenses.reimburse"
# The settings of Depute and of the example agents. Without MAILER_*, mail is stored in a Maildir and not sent.
_IGNORED_VARIABLE_PREFIXES = ("DEPUTE_", "MAILER_", "LIBRARY_", "CURRENCY_")
_PRESERVED_VARIABLE = "DEPUTE_EMBEDDINGS"  # controls whether the demo may download the embedding model
_MAX_WIDTH = 80


def run_demo() -> None:
    """Run the demo in a temporary data directory, ignoring the user's settings."""
    for name in list(os.environ):
        if name.upper().startswith(_IGNORED_VARIABLE_PREFIXES) and name != _PRESERVED_VARIABLE:
            del os.environ[name]
    get_console().width = min(get_console().width, _MAX_WIDTH)
    hints = {INSTALL_COMMAND: "install the example agents' packages"} if find_missing_requirements() else {}
    hints |= {"depute up --demo": "keep this network running", "depute init my-agents": "start your own project"}
    with provide_demo_extra(), tempfile.TemporaryDirectory(prefix="depute-demo-") as directory:
        print_message("Starting a broker and the example agents in a temporary directory...")
        data_directory, listener = Path(directory), Listener("127.0.0.1", 0)
        export_data_directory(data_directory)
        app = create_network_app(load_directory(get_examples_directory()), listener, data=data_directory)

        async def serve_and_submit() -> None:
            async with serve_app(app, listener) as service, Network(listener.url, data=data_directory) as network:
                await service.wait_until_ready()
                await _submit_claim(network, json.loads((get_examples_directory() / "claim.json").read_bytes()))
                _print_heading("next", "The demo's data is deleted on exit. Next steps:")
                rows = ((build_text((command, "bold")), hint) for command, hint in hints.items())
                _print_block(_build_grid(rows), is_last=True)

        run_until_signal(serve_and_submit())


async def _submit_claim(network: Network, claim: Json) -> None:
    _print_heading("1 describe", f"Each agent publishes its skills as typed tools, at {network.url}.")
    tools = await network.tools()
    _print_block(_build_grid((build_text((tool.name, "bold cyan")), _summarize_tool(tool)) for tool in tools))

    _print_heading("2 decide", f"{claim['claimant']}'s claim {claim['claim_id']} goes to {_SKILL}.")
    _print_block(
        _build_grid(
            (build_text(item["description"]), build_text(f"{item['amount']:>8} {item['currency']}"), item["spent_on"])
            for item in claim["items"]
        )
    )
    handle = await network.start(_SKILL, claim)
    progress = await _collect_progress(handle)
    _print_block(build_text("It calls skills with effects by name, and chooses pure skills by description:"))
    choices = [step for step in get_task_info(await handle.refresh()).steps or () if step.kind == "choose"]
    _print_block(_build_grid((build_text(f'"{step.name}"\n  -> ') + format_candidates(step),) for step in choices))
    if reason := (await network.rank(choices[0].name))[0].words_alone:
        _print_block(build_text((f"Lexical ranking only: {reason}.", "dim")))

    _print_heading("3 execute", "The agents call each other over HTTP. The payment waits for approval.")
    await _approve_until_terminal(network, handle, progress)

    result = handle.result()
    _print_heading("4 observe", "The caller gets a typed result, and can trace every delegation.")
    _print_block(_build_result_table(result))
    root = await network.tree(handle.id)
    _print_block(build_task_tree(root, detailed=False))
    _print_block(build_text(_summarize_tree(root)))


async def _collect_progress(handle: Handle[Any]) -> list[str]:
    return [update.text async for update in handle.stream() if update.state is TaskState.WORKING]


async def _approve_until_terminal(network: Network, handle: Handle[Any], progress: list[str]) -> None:
    while True:
        _print_block(build_text("\n".join(filter(None, progress))))
        if handle.task.status.state in TERMINAL_STATES:
            return
        for approval in await fetch_pending_waits(network, handle):
            _print_block(build_text((f"{approval.skill} needs a person's approval of these arguments:", "yellow")))
            arguments = approval.arguments.items()
            _print_block(
                _build_grid((build_text("  ", (name, "dim")), build_text(str(value))) for name, value in arguments)
            )
            await handle.approve(approval)
            _print_block(build_text(("The demo approves it as the local user, as `depute approve` would.", "green")))
        progress = await _collect_progress(handle)


def _build_result_table(result: Json) -> Table:
    currency = result["currency"]
    mail_status = "stored in a Maildir, and not sent" if result["mailed"] else str(result["mail_problem"])
    rows = [
        (line["description"], f"{line['amount']:>8} {currency}", f"rate of {line['rate_date']}")
        for line in result["lines"]
    ]
    total = build_text((f"{result['total']:>8} {currency}", "bold green"))
    return _build_grid(
        [
            *(map(build_text, row) for row in rows),
            (build_text(("Total", "bold")), total, build_text(f"due on {result['pay_on']}")),
            ("Mail", "", build_text(mail_status)),
        ]
    )


def _summarize_tree(root: TaskNode) -> str:
    skills = [get_task_info(node.task).skill or "" for node in iter_nodes(root) if node.task]
    return f"{len(skills)} tasks ran on {len({skill.partition('.')[0] for skill in skills})} agents."


def _summarize_tool(tool: Tool) -> RenderableType:
    parameters = f"({', '.join(SchemaView(tool.input_schema).field_names)})"
    return build_text(parameters, "  " if tool.effect == "pure" else "\n", format_effect(tool))


def _print_heading(title: str, introduction: str) -> None:
    get_console().print(Rule(build_text((title, "bold")), align="left", style="dim"))
    _print_block(build_text(introduction))


def _build_grid(rows: Iterable[Iterable[RenderableType]]) -> Table:
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*row)
    return table


def _print_block(content: RenderableType, *, is_last: bool = False) -> None:
    get_console().print(Padding(content, (0, 0, 0, 2), expand=False))
    if not is_last:
        get_console().print()
