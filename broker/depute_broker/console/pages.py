"""Serves the console's static files with its content security policy."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.middleware.gzip import GZipMiddleware
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_SECURITY_HEADERS = {
    "content-security-policy": _CONTENT_SECURITY_POLICY,
    "cross-origin-opener-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class _SecuredStaticFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_SECURITY_HEADERS)
        return response


def add_static_routes(app: FastAPI) -> None:
    """Serve the console's page at /, and its assets under /console/static."""
    files = _SecuredStaticFiles(directory=Path(__file__).parent / "static")

    async def get_index_page(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    app.add_route("/", get_index_page)
    app.mount("/console/static", GZipMiddleware(files))
