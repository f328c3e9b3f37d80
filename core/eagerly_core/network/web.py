"""A server's HTTP endpoint. /healthz is open to everyone, and /metrics and the status page need authentication.

Importing this module loads prometheus_client, which takes tens of milliseconds, so only a server with an HTTP port
imports it.
"""

import base64
import contextlib
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import prometheus_client
from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from eagerly_core import VERSION, errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.network.security import Credentials
from eagerly_core.network.server_tls import SocketTls

MAX_CONNECTIONS = 64
REQUEST_TIMEOUT_S = 10.0
BUCKETS_S = (0.0001, 0.0004, 0.0016, 0.0064, 0.0256, 0.1024, 0.4096, 1.6384, 6.5536, 26.2144, 104.858, 419.43, 1677.72)
"""The upper bounds of every histogram's buckets. Users' queries name them as `le` labels, so they must not change."""

_TEXT = "text/plain; charset=utf-8"
_HEADERS = {
    # A page can load only this server's own script and style sheet, and can send requests only to this server.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; form-action 'self'; "
        "base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class HttpServer:
    """An HTTP server, which starts at once and runs until `close`.

    Each request has a thread of its own, so the three callbacks must be safe to call from any thread.

    Args:
        address: Where to listen. Port 0 picks a free port, which the attribute `address` then holds.
        credentials: The token and the TLS settings.
        health: Returns the text of /healthz. If it raises an `EagerlyError`, the response is a 503.
        metrics: Returns the current metrics.
        page: If the server has a status page, this takes a path and its query parameters. It returns the media type and
            the content of that resource, or None if there is none.
    """

    def __init__(
        self,
        address: Address,
        credentials: Credentials,
        health: Callable[[], str],
        metrics: Callable[[], Iterable[Metric]],
        page: Callable[[str, Mapping[str, str]], tuple[str, str] | None] | None = None,
    ) -> None:
        self._credentials, self._health, self._metrics, self._page = credentials, health, metrics, page
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        prometheus_client.ProcessCollector(registry=self._registry)
        try:
            self._server = _Server(
                address, self, SocketTls(credentials.tls, ssl.CERT_OPTIONAL) if credentials.tls else None
            )
        except OSError as error:
            raise errors.UnavailableError(
                f"Cannot serve HTTP on {address}: {error.strerror}. Choose another address."
            ) from None
        self.address = Address(address.host, self._server.server_address[1])
        threading.Thread(
            target=self._server.serve_forever, kwargs={"poll_interval": 0.05}, name="eagerly-http", daemon=True
        ).start()

    def close(self) -> None:
        """Stop serving and release the port."""
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterable[Metric]:
        """Return the server's metrics and its version. The Prometheus registry calls this at each scrape."""
        build = GaugeMetricFamily("eagerly_build_info", "The version that is running.", labels=["version"])
        build.add_metric([VERSION], 1)
        return [build, *self._metrics()]

    def answer(self, target: str, authorization: str, has_certificate: bool) -> tuple[HTTPStatus, str, bytes]:
        """Return the status, content type and body of the response to a GET request for `target`."""
        url = urlsplit(target)
        if url.path == "/healthz":
            return HTTPStatus.OK, _TEXT, f"{self._health()}\n".encode()
        if not self._admits(_as_bearer(authorization)) or (self._credentials.client_ca and not has_certificate):
            return HTTPStatus.UNAUTHORIZED, _TEXT, b"Give the token as the password, and any client certificate.\n"
        if url.path == "/metrics":
            return (
                HTTPStatus.OK,
                "text/plain; version=0.0.4; charset=utf-8",
                prometheus_client.generate_latest(self._registry),
            )
        if self._page is not None and (resource := self._page(url.path, dict(parse_qsl(url.query)))):
            media_type, content = resource
            return HTTPStatus.OK, f"{media_type}; charset=utf-8", content.encode()
        return HTTPStatus.NOT_FOUND, _TEXT, b"Try /healthz or /metrics.\n"

    def _admits(self, authorization: str) -> bool:
        """Return whether a token has any access. A read-only one is enough, so no page may show a key's value."""
        if self._credentials.access(authorization) is None:
            self._credentials.reload_tokens()  # The caller may have read a new token first.
        return self._credentials.access(authorization) is not None


def metric_family(
    metric_class: Any, name: str, help_text: str, value: float | Mapping[str, float], label: str = ""
) -> Metric:
    """Return a counter or gauge family. If `value` is a mapping, each key is a value of `label` and gets a sample."""
    metric = metric_class(name, help_text, labels=[label] if label else [])
    for label_value, sample in value.items() if isinstance(value, Mapping) else [("", value)]:
        metric.add_metric([label_value] if label else [], sample)
    return metric  # type: ignore[no-any-return]


def histogram(name: str, help_text: str, *labels: str) -> prometheus_client.Histogram:
    """Return a histogram of seconds. It is in no global registry, so each server in a process can have its own."""
    return prometheus_client.Histogram(name, help_text, labels, registry=None, buckets=BUCKETS_S)


def _as_bearer(authorization: str) -> str:
    """Convert a browser's Basic authorization header to a Bearer header, taking the password as the token."""
    if authorization.startswith("Basic "):
        with contextlib.suppress(ValueError):
            return "Bearer " + base64.b64decode(authorization.removeprefix("Basic ")).decode().partition(":")[2]
    return authorization


class _Server(socketserver.ThreadingTCPServer):
    """A threaded TCP server that limits its connections, and does each TLS handshake on the request's thread."""

    allow_reuse_address = daemon_threads = True
    block_on_close = False

    def __init__(self, address: Address, website: HttpServer, tls: SocketTls | None) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self.website, self._tls, self._connection_slots = website, tls, threading.Semaphore(MAX_CONNECTIONS)
        super().__init__((address.host, address.port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._connection_slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(REQUEST_TIMEOUT_S)
            with (
                contextlib.suppress(OSError),
                self._tls.context().wrap_socket(request, server_side=True) if self._tls else request as connection,
            ):
                _Handler(connection, client_address, self)
        finally:
            self._connection_slots.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        has_certificate = isinstance(self.request, ssl.SSLSocket) and bool(self.request.getpeercert())
        try:
            status, content_type, body = self.server.website.answer(
                self.path, self.headers.get("Authorization", ""), has_certificate
            )
        except errors.EagerlyError as error:
            status, content_type, body = HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{error}\n".encode()
        self.send_response(status)
        challenge = {"WWW-Authenticate": 'Basic realm="eagerly"'} if status is HTTPStatus.UNAUTHORIZED else {}
        for name, value in {
            **_HEADERS,
            **challenge,
            "Content-Type": content_type,
            "Content-Length": str(len(body)),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Do not log requests."""
