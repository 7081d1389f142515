"""Enters and exits the context manager of `Agent(lifespan=...)`."""

import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from traceback import format_exception
from typing import Any

from depute.errors import SetupError
from depute.skills.lifespan import Lifespan

logger = logging.getLogger("depute.server")


@asynccontextmanager
async def enter_lifespan(agent_name: str, lifespan: Lifespan | None) -> AsyncIterator[Any]:
    """Yield the value of `lifespan`, or None without one. Raises SetupError if it cannot be entered."""
    stack, value = AsyncExitStack(), None
    try:
        if lifespan is not None:
            manager = lifespan()
            if isinstance(manager, AbstractAsyncContextManager):
                value = await stack.enter_async_context(manager)
            else:
                value = stack.enter_context(manager)
    except Exception as error:
        details = "".join(format_exception(error)).rstrip()
        raise SetupError(f"Agent {agent_name} cannot start, because its lifespan failed.\n{details}") from error
    try:
        yield value
    finally:
        # A signal stops the server with a CancelledError. Passing it on would skip the code after a bare `yield`.
        try:
            await stack.aclose()
        except Exception:
            logger.exception("The lifespan of agent %s failed on exit", agent_name)
