"""Formats log records as text or JSON, with the id of their task."""

import logging

from opentelemetry import trace

from depute.telemetry.context import current_task

_DEPUTE_LOGGERS = ("depute", "depute_broker")
_VERBOSE_LOGGERS = ("anthropic", "asyncio", "bm25s", "httpcore", "httpx", "openai", "urllib3", "uvicorn", "watchfiles")
"""Below `warning`, these loggers record every request, some with its URL or body."""


def add_task(record: logging.LogRecord) -> bool:
    """A logging filter that adds the current task to `record`: `handler.addFilter(add_task)`.

    It sets `task_id`, `skill`, `trace_id` and `span_id`, each of which may be None, and always returns True.
    """
    header, span = current_task.get(), trace.get_current_span().get_span_context()
    fields = {
        "task_id": header and header.id,
        "skill": header and header.skill,
        "trace_id": trace.format_trace_id(span.trace_id) if span.is_valid else None,
        "span_id": trace.format_span_id(span.span_id) if span.is_valid else None,
    }
    for name, value in fields.items():
        vars(record).setdefault(name, value)
    return True


class _TextFormatter(logging.Formatter):
    """Indents continuation lines, so that logged text cannot forge another record."""

    def format(self, record: logging.LogRecord) -> str:
        task = f" [{task_id}]" if (task_id := vars(record).get("task_id")) else ""
        text = f"{self.formatTime(record)} {record.levelname} {record.name}{task}: {super().format(record)}"
        return "\n  | ".join(map(_escape_unprintable, text.split("\n")))


def _escape_unprintable(line: str) -> str:
    return line if line.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def _create_json_formatter() -> logging.Formatter:
    from pythonjsonlogger.json import JsonFormatter

    names = {"levelname": "level", "name": "logger", "exc_info": "exception"}
    return JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time")


def log_to_stderr(log_format: str, level: str | None) -> None:
    """Log to stderr as `text` or `json`. Without a `level`, Depute logs at `info` and other packages at `warning`."""
    handler = logging.StreamHandler()
    handler.addFilter(add_task)
    handler.setFormatter(_create_json_formatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for name in _DEPUTE_LOGGERS:
        logging.getLogger(name).setLevel((level or "info").upper())
    if level:
        (root := logging.getLogger()).setLevel(level.upper())
        for name in _VERBOSE_LOGGERS:
            logging.getLogger(name).setLevel(max(root.level, logging.WARNING))
