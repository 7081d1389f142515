"""The entry point of the planning loop: describe, decide, execute, observe."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from depute.errors import SetupError
from depute.planning.delegator import Answer, Delegator, HistoryEntry
from depute.planning.rule_based_loop import run_rule_based_loop
from depute.planning.text import to_text
from depute.protocol.errors import InvalidParams

if TYPE_CHECKING:
    from depute.planning.model import LanguageModel


def load_model(model: Any, **options: Any) -> LanguageModel:
    """Create a `LanguageModel`. Pydantic AI takes seconds to import, so it is imported here. Raises `SetupError`."""
    try:
        from depute.planning.model import LanguageModel

        return LanguageModel(model, **options)
    except ImportError as error:
        raise SetupError(f"`model` requires the extra `models`: pip install 'depute[models]'. ({error})") from None


async def run_loop(
    delegator: Delegator, request: str, model: LanguageModel | None, history: Sequence[HistoryEntry] = ()
) -> Answer:
    """Handle `request` with `model`, or with rules if it is None. Raises `InvalidParams` if `request` is blank."""
    if not (request := request.strip()):
        raise InvalidParams("`request` is blank. Describe the task in natural language.")
    if model is None:
        answer = await run_rule_based_loop(delegator, request)
    else:
        from depute.planning.model_loop import ModelLoop

        async with model.open_connection():
            answer = await ModelLoop(delegator, model).run_request(request, history)
    answer.history = [*history, ("person", request), ("assistant", to_text(answer.value))]
    return answer
