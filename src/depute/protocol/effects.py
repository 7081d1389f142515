"""What each declared `effect` permits. Code asks the policy, and does not compare effect names."""

from dataclasses import dataclass
from typing import Literal

Effect = Literal["pure", "idempotent", "consequential"]


@dataclass(frozen=True, slots=True)
class EffectPolicy:
    """The rules that follow from a skill's declared `effect`."""

    has_effect: bool
    """The skill may change something. It needs approval by default, its start is committed before it runs, an
    interruption leaves its outcome unknown, and its idempotency key outlives its task."""
    is_replayable: bool
    """The function may run again after a crash. Otherwise the task ends with an unknown outcome."""


_POLICIES: dict[str | None, EffectPolicy] = {
    "pure": EffectPolicy(has_effect=False, is_replayable=True),
    "idempotent": EffectPolicy(has_effect=True, is_replayable=True),
}
_STRICTEST_POLICY = EffectPolicy(has_effect=True, is_replayable=False)


def get_effect_policy(effect: str | None) -> EffectPolicy:
    """Return the policy of `effect`. An undeclared effect counts as consequential."""
    return _POLICIES.get(effect, _STRICTEST_POLICY)
