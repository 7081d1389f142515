"""Detects server errors in the log."""

import logging


class ErrorCollector(logging.Handler):
    """Collects the root logger's errors, because JSON-RPC and failed tasks report an exception with HTTP 200."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []
        logging.getLogger().addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(self.format(record))
