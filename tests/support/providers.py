"""A fake model provider on loopback. It returns scripted responses in each HTTP format, and records requests."""

import json
import re
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.servers import run_http_server

API_KEYS = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"], "fake-key")
MODELS = {
    "chat": "openai:local",
    "responses": "openai-responses:gpt-6.1-sol",
    "anthropic": "anthropic:claude-sonnet-5-5",
    "gemini": "google:gemini-3-pro-preview",
}


@dataclass
class ScriptedResponse:
    """Every response reports 100 input tokens and 10 output tokens."""

    text: str = ""
    calls: dict = field(default_factory=dict)
    """The tool name and arguments, by call id."""
    refuses: bool = False
    status: int = 200
    error_message: str = "Not now."
    """The message of a response whose `status` is not 200."""
    gemini_finish_reason: str = "STOP"


def build_chat_response(response):
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for id, (name, arguments) in response.calls.items()
    ]
    message = {"role": "assistant", "content": response.text or None, "tool_calls": calls or None}
    message["refusal"] = "No." if response.refuses else None
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    return {
        "id": "c",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-6.1-sol",
        "choices": [choice],
        "usage": usage,
    }


def build_responses_api_response(response):
    output = [
        {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(arguments)}
        for id, (name, arguments) in response.calls.items()
    ]
    if not output:
        part = {"type": "output_text", "text": response.text, "annotations": []}
        content = [{"type": "refusal", "refusal": "No."} if response.refuses else part]
        output = [{"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}]
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    metadata = {"id": "r", "object": "response", "created_at": 1, "model": "gpt-6.1-sol", "status": "completed"}
    return metadata | {
        "output": output,
        "usage": usage,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }


def build_anthropic_response(response):
    content = [
        {"type": "tool_use", "id": id, "name": name, "input": arguments}
        for id, (name, arguments) in response.calls.items()
    ]
    reason = "refusal" if response.refuses else "tool_use" if content else "end_turn"
    content += [{"type": "text", "text": response.text}] if response.text else []
    metadata = {"id": "m", "type": "message", "role": "assistant", "model": "claude-sonnet-5-5"}
    return metadata | {"content": content, "stop_reason": reason, "usage": {"input_tokens": 100, "output_tokens": 10}}


def iter_anthropic_events(message):
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}, "usage": message["usage"]}
    yield {"type": "message_stop"}


def build_gemini_response(response):
    parts = [
        {"functionCall": {"id": id, "name": name, "args": arguments}, "thoughtSignature": "c2lnbmVk"}
        for id, (name, arguments) in response.calls.items()
    ]
    parts += [{"text": response.text}] if response.text else []
    finish_reason = "SAFETY" if response.refuses else response.gemini_finish_reason
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": finish_reason}
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "gemini-3-pro-preview"}


_BUILDER_BY_PATH_SUFFIX = {
    "/chat/completions": build_chat_response,
    "/responses": build_responses_api_response,
    "/messages": build_anthropic_response,
    ":generateContent": build_gemini_response,
}
_CALL_ID_KEY_BY_TYPE = {"tool": "tool_call_id", "function_call_output": "call_id", "tool_result": "tool_use_id"}


def iter_json_objects(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_json_objects(item)


def extract_tool_results(request):
    """Return the tool results in `request` as JSON text, by call id."""
    results = {}
    for item in iter_json_objects({key: value for key, value in request.items() if key != "tools"}):
        if "functionResponse" in item:
            results[item["functionResponse"]["id"]] = json.dumps(item["functionResponse"])
        elif key := _CALL_ID_KEY_BY_TYPE.get(item.get("type") or item.get("role")):
            results[item[key]] = json.dumps(item)
    return results


def find_rule_violation(path, request):
    """Return the error that users have reported from a provider for such a `request`, or None."""
    for item in iter_json_objects(request):
        result = item.get("functionResponse", {}).get("response")
        if item.get("role") == "tool":  # a gateway to Gemini parses the text of a tool message
            with suppress(ValueError):
                result = json.loads(item["content"])
        if any("$ref" in node for node in iter_json_objects(result)):
            return "The referenced name in function_response.response does not match to a display_name."
    if path.endswith(("/chat/completions", "/responses")):
        for node in iter_json_objects(request.get("tools")):
            for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
                try:
                    re.compile(pattern)
                except re.PatternError:
                    return f"Invalid schema for function: {pattern!r} is not a 'regex'."
                if re.search(r"\(\?<?[=!]", pattern):
                    return "Invalid JSON schema: regex lookaround is not supported."
    return None


class FakeProvider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.load_script()

    def load_script(self, *script):
        self.script, self.requests = list(script), []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        response = self.server.script.pop(0) if self.server.script else ScriptedResponse(status=400)
        if violation := find_rule_violation(self.path, request):
            response = ScriptedResponse(status=400, error_message=violation)
        [build_body] = [
            build_body
            for suffix, build_body in _BUILDER_BY_PATH_SUFFIX.items()
            if self.path.partition("?")[0].endswith(suffix)
        ]
        content_type, body = "application/json", json.dumps(build_body(response))
        if response.status != 200:
            body = json.dumps({"error": {"code": response.status, "type": "error", "message": response.error_message}})
        elif request.get("stream"):
            events = iter_anthropic_events(build_body(response))
            content_type, body = (
                "text/event-stream",
                "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events),
            )
        self.send_response(response.status)
        for name, value in {"content-type": content_type, "content-length": len(body), "retry-after-ms": 1}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def run_fake_provider():
    with run_http_server(FakeProvider()) as provider:
        yield provider
