"""Follows a task: prints its progress, prompts for its answers and approvals, and prints its result."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import typer

from depute.client.handle import Handle
from depute.client.network import Network
from depute.errors import DeputeError, UnknownSkill
from depute.planning.delegator import ASSISTANT_SKILL
from depute.protocol.base import to_data
from depute.protocol.delegation import Blocked, Wait, get_task_info
from depute.protocol.errors import Forbidden, InvalidParams
from depute.protocol.models import TERMINAL_STATES, Task, TaskState
from depute.protocol.tools import Tool
from depute.remote.errors import TaskError
from depute.remote.sleeping import describe_long_sleep
from depute_cli.approvals import print_descendant_edits
from depute_cli.arguments import parse_answer
from depute_cli.blocked import describe_blocked, get_blocked
from depute_cli.connection import ConnectionOptions
from depute_cli.exit_status import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_WAITING, UsageError
from depute_cli.progress_bar import ProgressBar
from depute_cli.results import print_result
from depute_cli.schema import SchemaView
from depute_cli.skill_results import fetch_skill_results, print_skill_results
from depute_cli.terminal import collapse_whitespace, escape_controls, format_json, is_interactive, print_message
from depute_cli.trace import describe_compensation
from depute_cli.waits import fetch_pending_waits, print_response_commands, print_wait, prompt_line, prompt_yes_no


@dataclass(slots=True)
class TaskFollower:
    """Presents the task of `handle` on the terminal.

    Attributes:
        json: Print the whole task as JSON instead of its result.
        output_directory: Where to save the files in the result.
        shows_progress: Print progress messages on stderr.
    """

    network: Network
    connection: ConnectionOptions
    handle: Handle[Any]
    json: bool = False
    output_directory: Path | None = None
    shows_progress: bool = True
    _progress_bar: ProgressBar = field(default_factory=ProgressBar, init=False)
    _reported_blocked: Blocked | None = field(default=None, init=False)
    _has_reported_sleep: bool = field(default=False, init=False)

    def print_task_reference(self) -> None:
        """Print the task's id, or with `json` the task, for a command that exits before the task ends."""
        self._report_blocked()
        print(format_json(self.handle.task.to_dict()) if self.json else escape_controls(self.handle.id))

    async def wait_for_pending_waits(self) -> list[Wait]:
        """Wait, without output, until the task ends or needs input, and return its pending waits.

        Raises:
            DeputeError: The task is blocked and has no pending wait.
        """
        with self._report_interruption():
            async with aclosing(self.handle.stream()) as updates:
                while not get_blocked(self.handle.task) and (await anext(updates, None)) is not None:
                    pass
            waits = await fetch_pending_waits(self.network, self.handle)
        if not waits and (blocked := get_blocked(self.handle.task)):
            raise DeputeError(describe_blocked(self.handle.task, blocked))
        return waits

    async def follow_to_result(self, tool: Tool | None = None) -> None:
        """Print the task's result, or exit with the status that says why it has none. `tool` is the called skill."""
        handle = self.handle
        # A pipe gets the stored result instead, because a restarted skill can stream the same chunks again.
        prints_chunks = bool(tool and tool.streams and sys.stdout.isatty() and not self.json)
        prints_chunks = prints_chunks and bool(tool and SchemaView(tool.output_schema).types == {"string"})
        with self._report_interruption():
            while True:
                try:
                    await self._print_updates(prints_chunks=prints_chunks)
                finally:
                    self._progress_bar.end_line()
                if handle.task.status.state in TERMINAL_STATES:
                    break
                waits = await fetch_pending_waits(self.network, handle)
                if waits and not (is_interactive() and await self.prompt_for_response(waits[0])):
                    self.exit_waiting(waits)
        if prints_chunks:
            print()
        skill_results = None
        if get_task_info(handle.task).skill == ASSISTANT_SKILL:
            skill_results = await fetch_skill_results(self.network, get_task_info(await handle.refresh()).steps or ())
        if self.json:
            extra_fields = {} if skill_results is None else {"results": to_data(skill_results)}
            print(format_json(handle.task.to_dict() | extra_fields))
        else:
            await print_descendant_edits(self.network, handle.task)
        try:
            await self._print_outcome(tool, is_printed=self.json or prints_chunks)
        finally:
            if skill_results is not None and not self.json:
                print_skill_results(skill_results)

    async def _print_outcome(self, tool: Tool | None, *, is_printed: bool) -> None:
        """Print the ended task's result unless it `is_printed` already, or print its error and exit."""
        handle = self.handle
        try:
            value = handle.result()
        except TaskError as error:
            print_message(str(error), style="red")
            print_effects(handle.task)
            raise typer.Exit(EXIT_FAILED) from None
        if self.output_directory or not is_printed:
            tool = tool or await self._find_tool()
            schema = SchemaView(tool and tool.output_schema)
            save_hint = self.connection.format_command("result", handle.id, "--output", "DIR")
            await print_result(self.network, value, schema, self.output_directory, save_hint, quiet=is_printed)
        if not self.json and (accompanying_text := handle.get_accompanying_text()):
            print_message(accompanying_text)

    def exit_waiting(self, waits: list[Wait]) -> NoReturn:
        """Print the commands that resolve `waits`, and exit with `EXIT_WAITING`."""
        print_response_commands(waits, self.handle.id, self.connection)
        if any(wait.kind == "approval" and (wait.task_id != self.handle.id or not wait.digest) for wait in waits):
            print_message(f"And then:    {self.connection.format_command('result', self.handle.id)}")
        self.print_task_reference()
        raise typer.Exit(EXIT_WAITING)

    async def prompt_for_response(self, wait: Wait) -> bool:
        """Prompt for the answer or approval decision that `wait` needs, and return whether it was resolved."""
        if wait.kind == "approval" and wait.digest is None:  # an external agent has its own authorization procedure
            return False
        print_wait(wait)
        if wait.kind == "question":
            while line := prompt_line("Your answer [Enter to answer later]:"):
                try:
                    await self.handle.answer(parse_question_answer(line, wait), wait)
                    return True
                except (InvalidParams, UsageError) as error:
                    print_message(str(error), style="red")
            return False
        if (is_approved := prompt_yes_no("Approve?")) is None:
            return False
        try:
            if not is_approved:
                await self.handle.deny(wait)
            elif remaining := await self.handle.approve(wait):
                self.exit_waiting([remaining])
        except Forbidden as error:
            print_message(str(error), style="red")
            return False
        return True

    async def _print_updates(self, *, prints_chunks: bool) -> None:
        self._report_blocked()
        self._report_sleep()
        async for update in self.handle.stream():
            if update.text or update.state is None:
                self._progress_bar.end_line()
            blocked = self._report_blocked()
            if update.state is None and prints_chunks:
                if update.replaces:
                    print(flush=True)
                    print_message("The agent restarted its result. Discard the output above.", style="yellow")
                print(escape_controls(str(update.chunk)), end="", flush=True)
            elif update.state is TaskState.WORKING and update.text and self.shows_progress and not blocked:
                print_progress(update.text)
            self._report_sleep()
            if self.shows_progress and update.state:
                self._progress_bar.show_progress(get_task_info(self.handle.task).progress)
        self._report_blocked()

    def _report_sleep(self) -> None:
        """At the first long sleep, say that the task does not depend on this command."""
        if not self._has_reported_sleep and (description := describe_long_sleep(self.handle.task)):
            self._has_reported_sleep = True
            command = self.connection.format_command("result", self.handle.id)
            print_message(
                collapse_whitespace(f"{description} Ctrl-C does not cancel it. To follow it again: {command}")
            )

    def _report_blocked(self) -> Blocked | None:
        """Return why the task is blocked, and print it if it has changed since the last call."""
        task = self.handle.task
        blocked = get_blocked(task)
        if blocked and blocked != self._reported_blocked:
            print_message(describe_blocked(task, blocked), style="red")
        self._reported_blocked = blocked
        return blocked

    async def _find_tool(self) -> Tool | None:
        with suppress(UnknownSkill):
            return await self.network.tool(get_task_info(self.handle.task).skill or "")
        return None

    @contextmanager
    def _report_interruption(self) -> Iterator[None]:
        """On Ctrl-C or an error, say that the task was not canceled and how to follow it again."""
        task_id, format_command = self.handle.id, self.connection.format_command
        try:
            yield
        except asyncio.CancelledError, KeyboardInterrupt:
            print_message(f"\nThe task is still running.\nTo follow:   {format_command('result', task_id)}")
            print_message(f"To cancel:   {format_command('cancel', task_id)}")
            raise typer.Exit(EXIT_INTERRUPTED) from None
        except DeputeError as error:
            raise DeputeError(f"{error} The task may still be running: {format_command('result', task_id)}") from error


def parse_question_answer(answer: str | list[str], question: Wait) -> Any:
    """Parse `answer` with the schema of `question`, or as a string if it has none."""
    return parse_answer(answer, SchemaView(question.answer_schema or {"type": "string"}))


def print_progress(message: str) -> None:
    """Print a progress message as one line on stderr."""
    print_message(f"... {collapse_whitespace(message)}", style="bright_black")


def print_effects(task: Task) -> None:
    """Print the effects that `task` has or may have caused although it did not complete."""
    info = get_task_info(task)
    if info.outcome_unknown:
        print_message("The task's outcome is unknown. Check its effects before you retry it.", style="yellow")
    for effect in info.effects or ():
        outcome = "took effect" if effect.outcome == "completed" else "may have taken effect"
        print_message(collapse_whitespace(f"{effect.skill} {outcome} (task {effect.task_id})."), style="yellow")
    for compensation in info.compensations or ():
        text, style = describe_compensation(compensation)
        print_message(text, style=style)
