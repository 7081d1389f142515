"""A server that responds with the request's headers."""

import json
import ssl
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.servers import run_http_server


class HeaderEchoHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"] or 0))
        self.server.request_count += 1
        body = json.dumps({name.lower(): value for name, value in self.headers.items()}).encode()
        self.send_response(200)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serve_header_echo(certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), HeaderEchoHandler) as server:
        if certificate:
            certificate.configure_cert(tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url, server.request_count = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}", 0
        with run_http_server(server):
            yield server
