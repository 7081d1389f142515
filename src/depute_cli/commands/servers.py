"""The `up`, `serve` and `broker` commands."""

import inspect
import logging
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from depute.auth.data_directory import BROKER_NAME
from depute.options import parse_duration
from depute.settings import Settings, load_settings
from depute_cli.exit_status import UsageError, report_errors
from depute_cli.project import AGENTS_DIRECTORY, require_agents_directory
from depute_cli.terminal import print_message

if TYPE_CHECKING:
    from fastapi import FastAPI

    from depute.server.serving import Listener
    from depute.server.worker import Worker


_SINGLE_AGENT_SETTINGS = ("broker", "grpc_port", "grpc_address")

WorkersOption = Annotated[
    int,
    typer.Option(
        min=1, metavar="N", envvar="DEPUTE_WORKERS", help="The number of processes. More than 1 requires --database."
    ),
]

commands = typer.Typer(rich_markup_mode=None)


def _describe_default(default: object) -> tuple[str | None, str]:
    """Return the metavar and the default's text for --help. Every float setting is a duration in seconds."""
    match default:
        case bool():
            return None, ""
        case float():
            seconds_by_unit = {unit: parse_duration(f"1{unit}") for unit in "dhms"}
            unit = next((unit for unit, seconds in seconds_by_unit.items() if default % seconds == 0), "s")
            return "TIME", f"{default / seconds_by_unit[unit]:g}{unit}"
        case tuple():
            return "URL", ""
        case int():
            return "N", str(default)
    return "VALUE", str(default or "")


def _add_settings_options[F: Callable[..., None]](*, exclude: tuple[str, ...] = ()) -> Callable[[F], F]:
    """Add an option for each field of `Settings`. The command receives the unvalidated values in `**options`."""

    def decorate(command: F) -> F:
        signature = inspect.signature(command)
        parameters = [
            parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD
        ]
        for name, field in Settings.model_fields.items():
            if name not in exclude:
                metavar, default = _describe_default(field.default)
                option = typer.Option(None, metavar=metavar, help=field.description, show_default=default or False)
                value_type: Any = list[str] if field.default == () else bool if field.annotation is bool else str
                annotation = value_type | None
                parameters.append(
                    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)
                )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate


@commands.command("up")
@_add_settings_options(exclude=_SINGLE_AGENT_SETTINGS)
def start_network(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The directory of agent files.")] = AGENTS_DIRECTORY,
    demo: Annotated[bool, typer.Option("--demo", help="Run the example agents. Requires the extra `demo`.")] = False,
    reload: Annotated[bool, typer.Option("--reload", help="Restart when a Python file in DIR changes.")] = False,
    workers: WorkersOption = 1,
    **options: Any,
) -> None:
    """Run a broker and every agent in a directory, on one port."""
    from depute_cli.examples import get_examples_directory, require_demo_extra

    if demo:
        require_demo_extra()
    directory = get_examples_directory() if demo else directory.expanduser()
    require_agents_directory(directory)
    if not reload:
        return _serve_network(directory, options, workers)
    if workers > 1:
        raise UsageError(f"--reload runs one process, so it cannot be combined with --workers {workers}.")

    import watchfiles

    settings = load_settings(**options)
    data_directory, is_python = settings.data.resolve(), watchfiles.PythonFilter()
    watchfiles.run_process(
        directory.resolve(),
        target=_serve_network,
        args=(directory, options),
        watch_filter=lambda change, path: is_python(change, path) and not Path(path).is_relative_to(data_directory),
        callback=lambda _: print_message("A file has changed. Restarting."),
        sigint_timeout=int(settings.drain) + 2,
    )
    return None


@report_errors()  # with --reload, this function is the entry point of a child process
def _serve_network(directory: Path, options: dict[str, Any], workers: int = 1) -> None:
    from depute_broker.network import create_network_app
    from depute_cli.loading import load_directory

    settings, listener, worker = _configure_server(options, workers)
    agents = load_directory(directory)
    app = create_network_app(agents, listener, **options)
    names = ", ".join(agent.name for agent in agents)
    console_hint = (
        f"Open the console: {app.state.sign_in.create_link(listener.url)} (signs you in once, within 15 minutes)"
    )
    banner = f"Depute is ready at {listener.url}, with {names}.\n{console_hint}\n{_format_cards_hint(settings)}"
    _run_server(app, listener, worker, banner)


@commands.command("serve")
@_add_settings_options()
def start_agent(
    file: Annotated[
        str, typer.Argument(metavar="FILE[:NAME]", help="The agent's file and, if it defines several, its name.")
    ],
    demo: Annotated[
        bool, typer.Option("--demo", help="FILE is the name of an example agent. Requires the extra `demo`.")
    ] = False,
    workers: WorkersOption = 1,
    **options: Any,
) -> None:
    """Run one agent, standalone or in a broker's network."""
    from depute_cli.examples import require_demo_extra
    from depute_cli.loading import get_example_path, load_agent_from_file

    if demo:
        require_demo_extra()
    settings, listener, worker = _configure_server(options, workers, can_join_broker=True)
    agent = load_agent_from_file(str(get_example_path(file)) if demo else file)
    # If a broker shares the data directory, a client command needs --url to address this server.
    url = listener.url if (settings.data / BROKER_NAME).is_dir() else None
    banner = f"{agent.name} is ready at {settings.public_url or listener.url}"
    banner += (
        f", in the network of {settings.broker}." if settings.broker else f".\n{_format_cards_hint(settings, url)}"
    )
    if url and not settings.broker:
        banner += "\nIt runs standalone. To join the network of this data directory, pass --broker URL."
    _run_server(agent.app(**options), listener, worker, banner)


@commands.command("broker")
@_add_settings_options(exclude=_SINGLE_AGENT_SETTINGS)
def start_broker(workers: WorkersOption = 1, **options: Any) -> None:
    """Run only the broker."""
    from depute_broker.app import create_broker_app

    settings, listener, worker = _configure_server(options, workers)
    hint = f"Add an agent with `depute serve FILE --broker {listener.url}`."
    _run_server(
        create_broker_app(settings, (), listener), listener, worker, f"The broker is ready at {listener.url}.\n{hint}"
    )


def _configure_server(
    options: dict[str, Any], worker_count: int, *, can_join_broker: bool = False
) -> tuple[Settings, Listener, Worker | None]:
    """Validate `options`, set up logging and the agents' environment variables, and bind the port.

    The paths in `options` are replaced by absolute ones.

    The parent of several workers does not return: it supervises them, and then exits.
    """
    from depute.server.serving import DEFAULT_PORT, Listener, run_until_signal
    from depute.server.supervisor import Supervisor, check_workers_supported
    from depute.server.worker import Worker
    from depute.telemetry.logs import log_to_stderr
    from depute_cli.loading import export_data_directory

    # The paths are absolute, because an agent file may change the working directory.
    paths = load_settings(**options).model_dump(include={"data", "tls_cert", "tls_key"}, exclude_none=True)
    options |= {name: path.absolute() for name, path in paths.items()}
    settings = load_settings(**options)
    log_to_stderr(settings.log_format, settings.log_level)
    export_data_directory(settings.data)
    if settings.database:  # an agent may store its own data there too
        os.environ["DEPUTE_DATABASE"] = settings.database.get_secret_value()
    if worker := Worker.from_environment():
        worker.start_watchdog(settings.drain)
        return settings, Listener(settings.host, 0, worker.listener_descriptor, settings), worker
    if worker_count > 1:
        check_workers_supported(worker_count, settings)
    default_port = 0 if can_join_broker and settings.broker else DEFAULT_PORT
    listener = Listener(settings.host, default_port if settings.port is None else settings.port, settings=settings)
    if worker_count == 1:
        return settings, listener, None
    # -P keeps the working directory off sys.path, as it is for the installed command.
    supervisor = Supervisor([sys.executable, "-P", "-m", "depute_cli", *sys.argv[1:]], worker_count, listener, settings)
    run_until_signal(supervisor.run(_select_banner_printer(settings)))
    raise typer.Exit


def _select_banner_printer(settings: Settings) -> Callable[[str], None]:
    return logging.getLogger("depute").info if settings.log_format == "json" else print_message


def _format_cards_hint(settings: Settings, url: str | None = None) -> str:
    is_default = settings.data == Settings.model_fields["data"].default.absolute()
    url_option = f" --url {url}" if url else ""
    data_option = "" if is_default else f" --data {shlex.quote(str(settings.data))}"
    return f"Try `depute cards{url_option}{data_option}` in another terminal. Ctrl-C stops the server."


def _run_server(app: FastAPI, listener: Listener, worker: Worker | None, banner: str) -> None:
    import asyncio

    from depute.server.serving import run_until_signal, serve_app

    async def serve_until_stopped() -> None:
        app.state.service.worker = worker
        async with serve_app(app, listener) as service:
            await service.wait_until_ready()
            if worker and worker.is_first_start and hasattr(app.state, "sign_in"):
                await app.state.sign_in.share_codes(service.storage)
            (worker.report_ready if worker else _select_banner_printer(service.settings))(banner)
            await asyncio.Event().wait()

    run_until_signal(serve_until_stopped(), worker.control_descriptor if worker else None)
