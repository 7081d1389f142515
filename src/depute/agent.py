"""The `Agent` class, which publishes functions as skills."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from pydantic import BaseModel

from depute.auth.data_directory import BROKER_NAME
from depute.errors import DefinitionError
from depute.protocol.card import AgentCard
from depute.protocol.delegation import AGENT_NAME_PATTERN
from depute.protocol.errors import InvalidParams
from depute.protocol.schedules import MissedTickPolicy, OverlapPolicy
from depute.remote.messages import to_json_data
from depute.skills.approval_policy import ApprovalPolicy
from depute.skills.callables import unwrap_callable
from depute.skills.card import build_card
from depute.skills.lifespan import Lifespan, validate_lifespan
from depute.skills.schedule import Schedule, find_scheduled_skill
from depute.skills.skill import MessageHandler, Skill, SkillOptions

if TYPE_CHECKING:
    from fastapi import FastAPI
    from langchain_core.tools import BaseTool
    from pydantic_ai.models import Model

type _Function = Callable[..., Any] | BaseTool


class Agent:
    """A named set of skills that is served over A2A. Add skills with `@agent.skill`.

    Args:
        name: Up to 63 lowercase letters, digits, `_` and `-`, starting with a letter. `broker` is reserved.
        description: What the agent does. It is published on the Agent Card.
        version: The version on the Agent Card.
        config: Any object, which skills receive as `runtime.config`.
        lifespan: A function without parameters that returns a context manager, async or sync. It is entered before
            any task runs and exited after the drain. Skills receive its value as `runtime.resources`.
        model: The language model, as `PROVIDER:NAME` or a Pydantic AI model. It overrides the `model` setting.

    Raises:
        DefinitionError: `name` or `lifespan` is invalid, or `description` is empty.
    """

    def __init__(
        self,
        name: str,
        description: str,
        *,
        version: str = "1.0.0",
        config: Any = None,
        lifespan: Lifespan | None = None,
        model: "str | Model | None" = None,  # noqa: UP037 (unquoted, it would break `inspect.signature`)
    ) -> None:
        if not re.fullmatch(AGENT_NAME_PATTERN, name) or name == BROKER_NAME:
            raise DefinitionError(
                f"The agent name {name!r} is invalid. It is used in URLs, paths and task ids, so use up to 63 "
                f"lowercase letters, digits, `_` and `-`, starting with a letter. {BROKER_NAME!r} is reserved."
            )
        if not description.strip():
            raise DefinitionError(f"The description of agent {name} is empty. Pass one: it is published on the card.")
        if lifespan is not None:
            validate_lifespan(name, lifespan)
        self.name = name
        self.description = description
        self.version = version
        self.config = config
        self.lifespan = lifespan
        self.model = model
        self.skills: dict[str, Skill] = {}
        self.schedules: dict[str, Schedule] = {}

    @classmethod
    def from_openapi(
        cls,
        document: str | PathLike[str] | bytes | Mapping[str, Any],
        *,
        base_url: str | None = None,
        name: str | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        approval: bool | Callable[..., Any] | ApprovalPolicy = True,
        **options: Any,
    ) -> Self:
        """Build an agent with a skill for each operation of a REST service.

        GET and HEAD are pure, and every other method is consequential. An operation that cannot be used is skipped, and
        logged with the reason. The agent's lifespan holds its HTTP client.

        Args:
            document: An OpenAPI 3 document: its URL, its path, its JSON or YAML, or its parsed data.
            base_url: The URL of the service. The default is the document's first server.
            name: The agent's name. The default is derived from the document's title.
            include: Selects operations by patterns for their name, `METHOD /path` or `tag:NAME`. The default is all.
            exclude: Patterns of the operations to omit.
            approval: The `approval` option of each consequential skill.
            **options: `ungated`, `timeout` in seconds, `server_variables`, `allow_origins`, and credentials as for
                `Network.register`: `bearer`, `basic`, `api_key`, `credentials`, `client_id`, `client_secret` and so on.

        Raises:
            DefinitionError: The document cannot be read or has no usable operation, or an option is invalid.
        """
        # Imported here, so that an agent without a REST service does not load the engine to build its card.
        from depute.openapi.standalone import load_agent_parts

        options |= {"base_url": base_url, "name": name, "include": include, "exclude": exclude}
        name, service, lifespan, skills = load_agent_parts(document, approval, options)
        agent = cls(name, service.description, version=service.version, lifespan=lifespan)
        agent.skills.update(skills)
        return agent

    @overload
    def skill[F: _Function](self, function: F, /, **options: Unpack[SkillOptions]) -> F: ...

    @overload
    def skill[F: _Function](self, /, **options: Unpack[SkillOptions]) -> Callable[[F], F]: ...

    def skill(self, function: Any = None, /, **options: Unpack[SkillOptions]) -> Any:
        """Publish a function or a LangChain tool as a skill: `@agent.skill` or `@agent.skill(effect="pure")`.

        The signature defines the schemas, and the docstring is the description. An async function runs on the server's
        event loop, and a sync function in a thread. A generator streams its result. The agent supplies a parameter that
        is annotated `Runtime`.

        Args:
            function: The callable to publish. If it is omitted, a decorator is returned.
            **options: See `SkillOptions`.

        Returns:
            `function`, unchanged.

        Raises:
            DefinitionError: The function or an option is invalid, or the agent already has a skill of this name.
        """
        return self._create_decorator(Skill, function, options)

    @overload
    def on_message[F: _Function](self, function: F, /, **options: Unpack[SkillOptions]) -> F: ...

    @overload
    def on_message[F: _Function](self, /, **options: Unpack[SkillOptions]) -> Callable[[F], F]: ...

    def on_message(self, function: Any = None, /, **options: Unpack[SkillOptions]) -> Any:
        """Register the handler of every message that is not a call of a typed skill.

        Args:
            function: A callable that takes the `Message`, and optionally a `Runtime`. If it is omitted, a decorator is
                returned.
            **options: See `SkillOptions`. `approval` defaults to False.

        Returns:
            `function`, unchanged.

        Raises:
            DefinitionError: The function or an option is invalid, or the agent already has a message handler.
        """
        if any(isinstance(skill, MessageHandler) for skill in self.skills.values()):
            raise DefinitionError(f"{self.name} already has a message handler. An agent can have only one.")
        return self._create_decorator(MessageHandler, function, {"approval": False, **options})

    def _create_decorator(
        self, skill_class: type[Skill], function: Callable[..., Any] | None, options: SkillOptions
    ) -> Any:
        def register_skill(function: Any) -> Any:
            original, defaults = function, SkillOptions()
            # A LangChain tool can exist only if LangChain is already imported, so this check never imports it.
            if isinstance(function, getattr(sys.modules.get("langchain_core.tools"), "BaseTool", ())):
                from depute.integrations.langchain.skill import adapt_tool

                function, defaults = adapt_tool(function)
            if not callable(function):
                raise DefinitionError(f"Pass skill options by keyword, as in @agent.skill(name={function!r}).")
            innermost = unwrap_callable(function)
            if skill_class is MessageHandler and not innermost.__doc__:
                defaults["description"] = self.description
            skill = skill_class(self.name, function, defaults | options)
            if any(skill.input_mode == other.input_mode for other in self.skills.values()):
                raise DefinitionError(f"{self.name} already has a skill {skill.name}. Pass a different `name=`.")
            self.skills[skill.name] = skill
            return original

        return register_skill if function is None else register_skill(function)

    def add_schedule(
        self,
        skill: str | Callable[..., Any],
        *,
        cron: str,
        timezone: str = "UTC",
        arguments: Mapping[str, Any] | BaseModel | None = None,
        context: Mapping[str, Any] | BaseModel | None = None,
        name: str | None = None,
        overlap: OverlapPolicy = "skip",
        missed: MissedTickPolicy = "latest",
    ) -> None:
        """Start one task of a skill at each tick of a cron expression, across replicas and restarts.

        Args:
            skill: One of this agent's skills: its name or its function.
            cron: Five fields (minute, hour, day, month, weekday), or six with leading seconds.
            timezone: The IANA time zone in which `cron` is read, such as `Europe/Berlin`.
            arguments: The arguments of every task.
            context: The `runtime.context` of every task.
            name: Identifies the schedule, its state and its private store. The default is the skill's name.
            overlap: While the previous task is open, a tick is dropped (`skip`), waits for that task to end
                (`wait`), or starts (`allow`).
            missed: Of the ticks that could not start on time, the `latest` starts, or none (`skip`), or `all`.

        Raises:
            DefinitionError: An option is invalid, the skill rejects `arguments` or `context`, or `name` is in use.
        """
        target = find_scheduled_skill(self.name, self.skills, skill)
        name = target.name if name is None else name
        if name in self.schedules:
            raise DefinitionError(f"{self.name} already has a schedule {name}. Pass a different `name=`.")
        try:
            data = to_json_data({} if arguments is None else arguments, f"The arguments of the schedule {name}")
            context_data = to_json_data(context, f"The context of the schedule {name}")
        except InvalidParams as error:
            raise DefinitionError(str(error)) from None
        self.schedules[name] = Schedule(
            name=name,
            skill=target,
            cron=cron,
            timezone=timezone,
            arguments=data,
            context=context_data,
            overlap=overlap,
            missed=missed,
        )

    def card(self, url: str = "http://127.0.0.1:8000", *, anonymous: bool = False) -> AgentCard:
        """Build the Agent Card, without starting a server.

        Args:
            url: The base URL of the card's interfaces.
            anonymous: Whether the card declares that no token is required.

        Raises:
            DefinitionError: The agent has no skills.
        """
        if not self.skills:
            raise DefinitionError(f"{self.name} has no skills. Add one with @agent.skill.")
        return build_card(self.name, self.description, self.version, self.skills.values(), url, anonymous=anonymous)

    def app(self, **options: Any) -> "FastAPI":  # noqa: UP037 (unquoted, it would break `inspect.signature`)
        """Build a FastAPI application that serves the agent.

        Args:
            **options: Any option of `depute serve`, such as `data` or `anonymous`.

        Raises:
            DefinitionError: The agent has no skills.
            SetupError: An option is invalid.
        """
        # Imported here, so that reading an agent's card does not load a web framework.
        from depute.server.agent_service import AgentService, IdentityMode
        from depute.server.app import create_agent_app
        from depute.server.mounting import install_lifespan_hook
        from depute.settings import load_settings

        settings = load_settings(**options)
        card = self.card(anonymous=settings.anonymous)
        mode = IdentityMode.MEMBER if settings.broker else IdentityMode.STANDALONE
        service = AgentService(
            card,
            self.skills,
            settings,
            mode,
            config=self.config,
            lifespan=self.lifespan,
            schedules=self.schedules,
            model=self.model,
        )
        install_lifespan_hook()
        return create_agent_app(service)
