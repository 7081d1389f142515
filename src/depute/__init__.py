"""Depute: typed, durable agents that delegate work to each other over A2A."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from depute.agent import Agent as Agent
    from depute.client.handle import Handle as Handle
    from depute.client.network import Network as Network
    from depute.client.person import Person as Person
    from depute.client.sync import SyncNetwork as SyncNetwork
    from depute.engine.runtime import Runtime as Runtime
    from depute.errors import DefinitionError as DefinitionError
    from depute.errors import DeputeError as DeputeError
    from depute.errors import ModelFailed as ModelFailed
    from depute.errors import NeedsAnswer as NeedsAnswer
    from depute.errors import NoChoice as NoChoice
    from depute.errors import SkillError as SkillError
    from depute.errors import TooClose as TooClose
    from depute.errors import UnknownSkill as UnknownSkill
    from depute.errors import Unreachable as Unreachable
    from depute.planning.delegator import Answer as Answer
    from depute.planning.delegator import SkillResult as SkillResult
    from depute.protocol.errors import InvalidParams as InvalidParams
    from depute.protocol.errors import ProtocolError as ProtocolError
    from depute.protocol.files import File as File
    from depute.protocol.models import Artifact as Artifact
    from depute.protocol.models import Chunk as Chunk
    from depute.protocol.models import Message as Message
    from depute.protocol.models import Part as Part
    from depute.ranking.chooser import Chooser as Chooser
    from depute.remote.approved_result import WithApproval as WithApproval
    from depute.remote.errors import NeedsPerson as NeedsPerson
    from depute.remote.errors import OutcomeUnknown as OutcomeUnknown
    from depute.remote.errors import ResultDeleted as ResultDeleted
    from depute.remote.errors import TaskCanceled as TaskCanceled
    from depute.remote.errors import TaskError as TaskError
    from depute.remote.errors import TaskFailed as TaskFailed
    from depute.remote.errors import TaskRejected as TaskRejected
    from depute.retry import RetryPolicy as RetryPolicy
    from depute.skills.approval_policy import ApprovalPolicy as ApprovalPolicy
    from depute.transport.limits import Limits as Limits

# Loaded on first use, so that a script that only calls agents does not pay for importing the server.
_EXPORTS = {
    "agent": ["Agent"],
    "client.person": ["Person"],
    "client.handle": ["Handle"],
    "transport.limits": ["Limits"],
    "client.network": ["Network"],
    "remote.errors": [
        "NeedsPerson",
        "OutcomeUnknown",
        "ResultDeleted",
        "TaskCanceled",
        "TaskError",
        "TaskFailed",
        "TaskRejected",
    ],
    "remote.approved_result": ["WithApproval"],
    "skills.approval_policy": ["ApprovalPolicy"],
    "client.sync": ["SyncNetwork"],
    "ranking.chooser": ["Chooser"],
    "planning.delegator": ["Answer", "SkillResult"],
    "errors": [
        "DefinitionError",
        "DeputeError",
        "ModelFailed",
        "NeedsAnswer",
        "NoChoice",
        "SkillError",
        "TooClose",
        "UnknownSkill",
        "Unreachable",
    ],
    "protocol.errors": ["InvalidParams", "ProtocolError"],
    "protocol.files": ["File"],
    "protocol.models": ["Artifact", "Chunk", "Message", "Part"],
    "retry": ["RetryPolicy"],
    "engine.runtime": ["Runtime"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'depute' has no attribute {name!r}")
        return getattr(import_module(f"depute.{_HOMES[name]}"), name)
