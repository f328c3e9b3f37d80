"""Server: a worker's options, start and stop."""

import functools
import importlib
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, NoReturn, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from eagerly_core import environment, execution
from eagerly_core.cluster import server_def as server_defs
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.server_def import ServerDef
from eagerly_core.cluster.spec import addresses, require_known_ports
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from eagerly_core.files.urls import Location, Roots
from eagerly_core.network import forks, options, serving, tickets
from eagerly_core.network.security import TLS, Credentials
from eagerly_core.waiting import MAX_TIMEOUT_S
from eagerly_server.backends import open_backend
from eagerly_server.engine.budgets import Budget, parse_size
from eagerly_server.serving.direct import DirectPort
from eagerly_server.serving.registration import Registration
from eagerly_server.serving.service import Service
from eagerly_server.serving.worker import Worker

if TYPE_CHECKING:
    from prometheus_client import Histogram

    from eagerly_core.network.web import Website

MAX_STREAMS = 8192
DRAIN_S = 10.0
_STOP_GRACE_S = 1.0


class Server:
    """A worker. It binds its own task's address in the ServerDef.

    With a `coordinator` it registers there, under the address `advertise` if others reach it by another name.
    `backend` is 'numpy' or 'torch'. `imports` names the modules that hold your ops. Checkpoints must lie under one
    of `data_roots`, where '*' is anywhere. `allow_python` lets clients run any code.
    `memory_limit`, in bytes or like '8GiB', bounds the tensors of all its clients together.
    """

    def __init__(
        self,
        server_def: ServerDef,
        *,
        coordinator: str | None = None,
        run: str | None = None,
        advertise: str | None = None,
        http: str | None = None,
        backend: str = "numpy",
        imports: Sequence[str] = (),
        data_roots: Sequence[Location] = (),
        allow_python: bool = False,
        memory_limit: int | str | None = None,
        token: str | None = None,
        tls: TLS | None = None,
        insecure: bool = False,
        direct: bool | None = None,
    ) -> None:
        if not isinstance(server_def, ServerDef):
            raise InvalidTypeError(
                f"server_def is {server_def!r}. Make one with ServerDef(...) or ServerDef.from_file."
            )
        self._server_def = server_def
        self._address = server_defs.listen_address(server_def)
        self._task = str(server_defs.own_task(server_def))
        self._advertise = _parse_advertised(advertise)
        self._coordinator = environment.coordinator(coordinator)
        self._run = run
        self._limit_bytes = None if memory_limit is None else parse_size(memory_limit)
        self._credentials = Credentials.resolve(token, tls, direct)
        self._credentials.check_exposure(self._address, insecure)
        self._http = self._credentials.checked_http(http, insecure)
        self._website: Website | None = None
        if allow_python and not self._credentials.knows_callers:
            raise InvalidArgumentError(
                "allow_python lets clients run any code, so it needs a token or client certificates."
            )
        self._allows_python = bool(allow_python)
        self._data_roots = Roots(data_roots)
        self._backend = open_backend(backend)
        _import_all([imports] if isinstance(imports, str) else imports)
        if self._coordinator is None:
            require_known_ports(server_def.cluster, server_defs.own_task(server_def))
        self._server: grpc.Server | None = None
        self._direct: DirectPort | None = None
        self._registration: Registration | None = None
        self._stopped = threading.Event()
        self._stopped.set()

    @property
    def address(self) -> str:
        """Where it listens. Once started, this has the real port."""
        return str(self._address)

    @property
    def http_address(self) -> str | None:
        return None if self._http is None else str(self._http)

    def start(self) -> Self:
        if self._server:
            raise FailedPreconditionError(f"{self._task} is already running, at {self.address}.")
        forks.claim_grpc()
        config = server_defs.config(self._server_def)
        if config.intra_op_parallelism_threads > 0:
            import threadpoolctl

            threadpoolctl.threadpool_limits(config.intra_op_parallelism_threads)
        batch_seconds = None if self._http is None else _batch_histogram()
        self._service = Service(
            Worker(
                self._task,
                server_defs.device_names(config, self._backend.count_gpus()),
                self._credentials,
                self._coordinator,
                config.operation_timeout_in_ms / 1000,
                None if self._limit_bytes is None else Budget(self._limit_bytes, self._backend),
                self._backend,
                self._allows_python,
                self._data_roots,
                None if batch_seconds is None else batch_seconds.observe,
            )
        )
        self._server = self._listen(self._service)
        self._stopped.clear()
        try:
            if self._http is not None and batch_seconds is not None:
                self._serve_http(self._http, batch_seconds)
            if self._coordinator is not None:
                address = str(self._advertised())
                self._registration = Registration(self._coordinator, self._run, self._task, address, self._credentials)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        """Leaves the registry, gives the work that it has received 10 s to finish, and drops every context."""
        server, self._server = self._server, None
        registration, self._registration = self._registration, None
        if registration:
            registration.close()
        if server and not forks.is_forked():
            self._service.stop(DRAIN_S)
            server.stop(_STOP_GRACE_S).wait()
            if self._direct is not None:
                self._direct.close()
        website, self._website = self._website, None
        if website and not forks.is_forked():
            website.close()
        self._stopped.set()

    def join(self, timeout: float | None = None) -> bool:
        """Waits until the server is stopped, and says whether it is."""
        return self._stopped.wait(None if timeout is None else min(timeout, MAX_TIMEOUT_S))

    def __enter__(self) -> Self:
        return self if self._server else self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _listen(self, service: Service) -> grpc.Server:
        server = grpc.server(
            _ThreadPerCall(),
            interceptors=[_TokenCheck(self._credentials)],
            options=options.for_server(options.CLIENT_SILENCE_S),
            maximum_concurrent_rpcs=MAX_STREAMS,
        )
        execute, deliver = (functools.partial(service.on_grpc, it) for it in (execution.EXECUTE, execution.DELIVER))
        serving.add_service(server, execution.SERVICE, Execute=execute, Deliver=deliver, Describe=service.describe)
        serving.add_reflection(server, execution.SERVICE)
        health_service = health.HealthServicer()
        health_service.set(execution.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
        self._address = serving.bind(server, self._address, self._credentials)
        if self._credentials.direct:
            self._direct = DirectPort(service, self._address, self._credentials)
            serving.add_service(server, tickets.SERVICE, Negotiate=self._direct.negotiate)
        server.start()
        return server

    def _serve_http(self, address: Address, batch_seconds: "Histogram") -> None:
        from eagerly_core.network.web import Website
        from eagerly_server.serving import metrics

        self._website = Website(
            address, self._credentials, lambda: "serving", lambda: metrics.collect(self._service, batch_seconds)
        )
        self._http = self._website.address

    def _advertised(self) -> Address:
        listed = {str(task): at for task, at in addresses(self._server_def.cluster).items()}[self._task]
        host, port = self._advertise or listed
        return Address(socket.gethostname() if Address(host, port).is_wildcard else host, port or self._address.port)


def _batch_histogram() -> "Histogram":
    from eagerly_server.serving import metrics  # This import is slow, so only a worker that serves HTTP makes it.

    return metrics.batch_histogram()


def _import_all(modules: Sequence[str]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise InvalidArgumentError(f"Cannot import {module!r}: {error}. Put it on this worker's path.") from error


def _parse_advertised(text: str | None) -> Address | None:
    """A host alone means the port that the server binds."""
    if text is None:
        return None
    return Address.parse(f"{text}:0" if ":" not in text or text.endswith("]") else text, "advertise")


class _ThreadPerCall(futures.ThreadPoolExecutor):
    """Our calls last as long as a client does. A pool would cap them, and its threads would hold up the exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        future: futures.Future[Any] = futures.Future()

        def run() -> None:
            try:
                fn(*args, **kwargs)
            finally:
                future.set_result(None)

        threading.Thread(target=run, name="eagerly-call", daemon=True).start()
        return future


class _TokenCheck(grpc.ServerInterceptor):
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Any], details: grpc.HandlerCallDetails
    ) -> Any:
        if serving.admits(self._credentials, details):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(_: object, call: grpc.ServicerContext) -> NoReturn:
    call.abort(grpc.StatusCode.UNAUTHENTICATED, serving.BAD_TOKEN)
