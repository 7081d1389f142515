"""The `ask` command."""

import asyncio
from dataclasses import asdict
from typing import Annotated, Any

import typer

from depute.client.handle import Handle
from depute.client.network import Network
from depute.client.person import Person
from depute.errors import NeedsAnswer, UnknownSkill
from depute.options import MAX_TOKENS, MAX_TURNS
from depute.planning.delegator import ASSISTANT_SKILL, Usage
from depute.protocol.base import Json, to_data
from depute.protocol.delegation import Blocked, get_task_info
from depute.protocol.models import TERMINAL_STATES
from depute_cli.arguments import parse_answer, parse_context
from depute_cli.ask_trace import AskTrace
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.exit_status import EXIT_FAILED, EXIT_WAITING, UsageError
from depute_cli.options import ContextOption, JsonOption, OutputOption
from depute_cli.results import print_result
from depute_cli.schema import SchemaView, format_answer_syntax, format_usage
from depute_cli.skill_results import print_skill_results
from depute_cli.task_follower import TaskFollower, print_progress
from depute_cli.terminal import collapse_whitespace, format_json, is_interactive, print_message
from depute_cli.waits import fetch_pending_waits, print_response_commands, prompt_line

commands = typer.Typer(rich_markup_mode=None)


@commands.command("ask")
@add_connection_options
def run_request(
    connection: ConnectionOptions,
    words: Annotated[list[str], typer.Argument(metavar="TEXT", help="The request, in natural language.")],
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="PROVIDER:NAME", help="Run the planning loop locally, with this model."),
    ] = None,
    model_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The model's base URL, such as an OpenAI-compatible server.")
    ] = None,
    provider_tools: Annotated[
        str | None, typer.Option(metavar="NAMES", help="Comma-separated: web_search, web_fetch, code_execution.")
    ] = None,
    max_turns: Annotated[
        int | None, typer.Option(min=1, metavar="N", help=f"The maximum number of model turns. Default: {MAX_TURNS}.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help=f"The maximum number of tokens. Default: {MAX_TOKENS}.")
    ] = None,
    conversation: Annotated[
        str | None, typer.Option(metavar="ID", help="Requests with the same id share the assistant's history.")
    ] = None,
    context: ContextOption = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Keep running until another client answers or approves.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print each step as it happens.")] = False,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Run a natural-language request. Without --model, it uses the assistant agent, or else the chooser."""
    request, call_context = " ".join(words).strip(), parse_context(context or [])
    options = {
        "model_url": model_url,
        "provider_tools": provider_tools,
        "max_turns": max_turns,
        "max_tokens": max_tokens,
    }
    model_options: Json = {name: value for name, value in options.items() if value}
    if not request:
        raise UsageError("TEXT is empty. Describe the request in natural language.")
    if model_options and not model:
        option = next(iter(model_options)).replace("_", "-")
        raise UsageError(f"--{option} needs --model. Pass both, or neither to use the assistant's own settings.")

    async def send_request(network: Network) -> None:
        if not model and await _has_assistant(network):
            handle = await network.start(ASSISTANT_SKILL, request, context=call_context, conversation=conversation)
            return await _follow_assistant(TaskFollower(network, connection, handle, json, output, verbose))
        if conversation:
            raise UsageError(f"--conversation {conversation} requires the assistant agent. Run one, and omit --model.")
        user = _TerminalUser(network, connection, verbose=verbose, keeps_waiting=wait)
        trace = AskTrace(request=request, steps=[])
        try:
            answer = await network.ask(request, model=model or None, person=user, context=call_context, **model_options)
            trace.outcome = answer.outcome
            if json:
                value, usage = to_data(answer.value), asdict(answer.usage)
                document = {"id": trace.id, "outcome": answer.outcome, "value": value, "usage": usage}
                print(format_json(document | {"results": to_data(answer.results)}))
            if answer.outcome != "answered":
                print_message(answer.value, style="red")
            elif output or not json:
                await print_result(
                    network, answer.value, SchemaView(None), output, "ask again with --output DIR", quiet=json
                )
            if model and not json:
                print_skill_results(answer.results)
            if answer.outcome != "answered":
                raise typer.Exit(EXIT_FAILED)
        except NeedsAnswer as error:
            message = "The question was not answered." if is_interactive() else f"{error}\nAsk on a terminal."
            print_message(message, style="yellow")
            candidate_names = {skill.name for step in user.steps for skill in step.candidates or ()}
            if skill_name := next((word for word in str(error).split() if word in candidate_names), None):
                tool = await network.tool(skill_name)
                usage_line = format_usage(tool.name, SchemaView(tool.input_schema))
                print_message(f"To call it:  {connection.format_command('call')} {usage_line}")
            raise typer.Exit(EXIT_WAITING) from None
        finally:
            trace.steps = user.steps
            _save_trace(trace, connection)
        return None

    connection.run_with_network(send_request)


async def _has_assistant(network: Network) -> bool:
    try:
        return bool(await network.tool(ASSISTANT_SKILL))
    except UnknownSkill:
        return False


async def _follow_assistant(follower: TaskFollower) -> None:
    handle = follower.handle
    try:
        await follower.follow_to_result()
    finally:
        if handle.task.status.state in TERMINAL_STATES:
            steps = get_task_info(await handle.refresh()).steps or ()
            _print_model_usage(Usage.from_steps(steps), handle.id, follower.connection)


def _save_trace(trace: AskTrace, connection: ConnectionOptions) -> None:
    if not trace.steps:
        return
    try:
        trace.save(connection.data)
    except OSError as error:
        message = f"Cannot save the trace in {connection.data} ({error.strerror}). Pass a writable --data directory."
        print_message(message, style="yellow")
    _print_model_usage(Usage.from_steps(trace.steps), trace.id, connection)


def _print_model_usage(usage: Usage, trace_id: str, connection: ConnectionOptions) -> None:
    trace_command = connection.format_command("trace", trace_id)
    print_message(f"{usage if usage.turns else 'No model'}. Steps: {trace_command}", style="bright_black")


class _TerminalUser(Person):
    """Handles a local planning loop's progress, questions and approvals on the terminal."""

    def __init__(self, network: Network, connection: ConnectionOptions, *, verbose: bool, keeps_waiting: bool) -> None:
        super().__init__()
        self._network = network
        self._connection = connection
        self._verbose = verbose
        self._keeps_waiting = keeps_waiting
        self._prompt_lock = asyncio.Lock()

    def hear(self, line: str) -> None:
        if self._verbose:
            print_progress(line)

    def report_blocked(self, blocked: Blocked) -> None:
        print_message(collapse_whitespace(f"Task {blocked.task_id} is blocked. {blocked.reason}"), style="red")

    async def answer(self, question: str, schema: Json) -> Any:
        view = SchemaView(schema)
        while is_interactive() and (line := prompt_line(f"{question} [{format_answer_syntax(view)}]")):
            try:
                return parse_answer(line, view)
            except UsageError as error:
                print_message(str(error), style="red")
        return await super().answer(question, schema)

    async def attend(self, handle: Handle[Any]) -> None:
        follower = TaskFollower(self._network, self._connection, handle)
        async with self._prompt_lock:
            waits = await fetch_pending_waits(self._network, handle)
            unresolved = [wait for wait in waits if not (is_interactive() and await follower.prompt_for_response(wait))]
            if unresolved and self._keeps_waiting:
                print_response_commands(unresolved, handle.id, self._connection)
            elif unresolved:
                message = "The planning loop exits, and this task stays open. Pass --wait to keep the loop running."
                print_message(message, style="yellow")
                follower.exit_waiting(unresolved)
