"""The library's interface to the broker. It is not a public API.

Apart from this module, `depute_broker` may import only the wire models, the errors, the settings and the optional MCP
integration. An import-linter contract checks that, so a library name that is not listed here can change freely.
"""

from depute.agent import Agent
from depute.auth.agent_identity import enroll_agents
from depute.auth.approvers import find_held_scopes, get_person_key, is_requester, may_decide
from depute.auth.caller import SCHEDULE_PREFIX, Caller, VerifiedToken
from depute.auth.card_signature import JWKS_PATH, verify_card
from depute.auth.cross_origin import is_allowed_origin, reject_cross_origin_request
from depute.auth.data_directory import BROKER_NAME, read_private_file, write_private_file
from depute.auth.issuer import Issuer
from depute.auth.oidc import add_oidc_security_scheme
from depute.auth.signing import ISSUER_AUDIENCE, get_agent_audience, read_agent_certificate
from depute.auth.verifier import Verifier
from depute.byte_budget import SMALL_MESSAGE_BYTES, get_current_request
from depute.client.network import Network
from depute.concurrency import run_periodically
from depute.engine.execution.a2a_proxy import ProxiedCall, create_a2a_proxy_skill
from depute.engine.execution.network_proxy import NetworkCall
from depute.engine.execution.proxy import McpProxyExecutor, ProxySkill
from depute.lint import lint
from depute.load_meter import LoadMeter
from depute.openapi.description import ServiceDescription
from depute.openapi.loading import compile_service, fetch_document, load_service
from depute.openapi.skill import create_operation_skills
from depute.ranking.async_chooser import AsyncChooser
from depute.ranking.history import ChoiceHistory, build_recorded_choice
from depute.remote.agent_client import AgentClient, AgentEndpoint
from depute.remote.directory import AgentDirectory
from depute.remote.task_search import fetch_full_tasks, scan_task_list, search_agent
from depute.remote.task_tree import TaskNode, fetch_task_tree
from depute.retry import TRANSIENT_ERRORS
from depute.search.criteria import (
    Clause,
    Criteria,
    Facet,
    build_criteria,
    build_visibility_clauses,
    get_facets,
    get_terms,
)
from depute.search.pages import build_page, merge_pages
from depute.search.requests import parse_search_request
from depute.search.terms import Term, TermQuery
from depute.server.agent_service import AgentService, IdentityMode
from depute.server.app import create_agent_app, create_base_app
from depute.server.cards import build_cacheable_response, build_card_response, build_jwks_response, get_base_url
from depute.server.issuer_keys import LOCAL_USER, load_issuer, write_local_access
from depute.server.memory_limits import MemoryLimitMiddleware
from depute.server.oidc_keys import open_oidc_provider
from depute.server.requests import read_body, read_model
from depute.server.responses import JSON_MEDIA_TYPE, build_error_response, build_model_response
from depute.server.service import ListenerUrls, Service
from depute.server.serving import Listener
from depute.skills.export import Format, export
from depute.skills.skill import Skill, SkillOptions
from depute.storage.factory import create_postgres_pool, open_storage
from depute.storage.interfaces import ConditionalWrite, Job, Storage
from depute.storage.queries import StatementBuilder, encode_identifier
from depute.storage.sqlite.database import SqliteDatabase
from depute.storage.sqlite.erasure import Eraser as SqliteEraser
from depute.telemetry import spans, tracing
from depute.telemetry.metrics import MetricCounters, MetricsSnapshot
from depute.transport.connection_errors import ConnectionSetupFailed
from depute.transport.connections import ConnectionPool, Headers, TransportWrapper
from depute.transport.credentials import CredentialsTransport
from depute.transport.discovery import FetchedCard, discover_card, fetch_card
from depute.transport.http import HttpClient, NotFound
from depute.transport.limits import Limits
from depute.transport.load_balancing import LoadBalancingTransport
from depute.transport.multiplex.exchange import Exchange
from depute.transport.negotiation import select_binding
from depute.transport.notice_targets import load_notice_targets
from depute.transport.proxies import ProxyScope
from depute.transport.urls import is_same_origin

__all__ = [
    "BROKER_NAME",
    "ISSUER_AUDIENCE",
    "JSON_MEDIA_TYPE",
    "JWKS_PATH",
    "LOCAL_USER",
    "SCHEDULE_PREFIX",
    "SMALL_MESSAGE_BYTES",
    "TRANSIENT_ERRORS",
    "Agent",
    "AgentClient",
    "AgentDirectory",
    "AgentEndpoint",
    "AgentService",
    "AsyncChooser",
    "Caller",
    "ChoiceHistory",
    "Clause",
    "ConditionalWrite",
    "ConnectionPool",
    "ConnectionSetupFailed",
    "CredentialsTransport",
    "Criteria",
    "Exchange",
    "Facet",
    "FetchedCard",
    "Format",
    "Headers",
    "HttpClient",
    "IdentityMode",
    "Issuer",
    "Job",
    "Limits",
    "Listener",
    "ListenerUrls",
    "LoadBalancingTransport",
    "LoadMeter",
    "McpProxyExecutor",
    "MemoryLimitMiddleware",
    "MetricCounters",
    "MetricsSnapshot",
    "Network",
    "NetworkCall",
    "NotFound",
    "ProxiedCall",
    "ProxyScope",
    "ProxySkill",
    "Service",
    "ServiceDescription",
    "Skill",
    "SkillOptions",
    "SqliteDatabase",
    "SqliteEraser",
    "StatementBuilder",
    "Storage",
    "TaskNode",
    "Term",
    "TermQuery",
    "TransportWrapper",
    "VerifiedToken",
    "Verifier",
    "add_oidc_security_scheme",
    "build_cacheable_response",
    "build_card_response",
    "build_criteria",
    "build_error_response",
    "build_jwks_response",
    "build_model_response",
    "build_page",
    "build_recorded_choice",
    "build_visibility_clauses",
    "compile_service",
    "create_a2a_proxy_skill",
    "create_agent_app",
    "create_base_app",
    "create_operation_skills",
    "create_postgres_pool",
    "discover_card",
    "encode_identifier",
    "enroll_agents",
    "export",
    "fetch_card",
    "fetch_document",
    "fetch_full_tasks",
    "fetch_task_tree",
    "find_held_scopes",
    "get_agent_audience",
    "get_base_url",
    "get_current_request",
    "get_facets",
    "get_person_key",
    "get_terms",
    "is_allowed_origin",
    "is_requester",
    "is_same_origin",
    "lint",
    "load_issuer",
    "load_notice_targets",
    "load_service",
    "may_decide",
    "merge_pages",
    "open_oidc_provider",
    "open_storage",
    "parse_search_request",
    "read_agent_certificate",
    "read_body",
    "read_model",
    "read_private_file",
    "reject_cross_origin_request",
    "run_periodically",
    "scan_task_list",
    "search_agent",
    "select_binding",
    "spans",
    "tracing",
    "verify_card",
    "write_local_access",
    "write_private_file",
]
