"""A forward proxy that records its requests, and connects every host name to loopback."""

import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from support.servers import run_http_server


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        data = b""
        while b"\r\n\r\n" not in data:
            if not (chunk := self.request.recv(65536)):
                return
            data += chunk
        head, _, rest = data.partition(b"\r\n\r\n")
        self.server.heads.append(head.decode())
        if self.server.refusal is not None:
            self.request.sendall(self.server.refusal)
            self.request.shutdown(socket.SHUT_WR)
            with suppress(OSError):  # closing with an unread body would reset the connection
                while self.request.recv(65536):
                    pass
            return
        method, target, _ = head.decode().split(" ", 2)
        port = urlsplit(target if "://" in target else f"//{target}").port
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            if method == "CONNECT":
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                head = re.sub(rb" http://[^/ ]+/?", b" /", head, count=1)
                if b"\r\nupgrade:" not in head.lower():  # only a connection's first request is rewritten
                    head += b"\r\nconnection: close"
                upstream.sendall(head + b"\r\n\r\n" + rest)
            threading.Thread(target=_copy_bytes, args=(self.request, upstream), daemon=True).start()
            _copy_bytes(upstream, self.request)


def _copy_bytes(source, destination):
    with suppress(OSError):
        while chunk := source.recv(65536):
            destination.sendall(chunk)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_WR)


@contextmanager
def run_forward_proxy():
    """Yield a proxy with a `url` and the `heads` of its requests. Set `refusal` to the bytes of a fixed response."""
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _ProxyHandler)
    server.daemon_threads, server.heads, server.refusal = True, [], None
    server.url = f"http://127.0.0.1:{server.server_address[1]}"
    with run_http_server(server):
        yield server
