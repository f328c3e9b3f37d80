"""`Server`, the public class that configures, starts and stops a worker."""

from __future__ import annotations

import functools
import importlib
import os
import socket
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from eagerly_core import environment, execution
from eagerly_core.cluster import server_def as server_defs
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.server_def import ServerDef
from eagerly_core.cluster.spec import addresses, require_known_ports
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from eagerly_core.files.urls import PathOrUrl, Roots
from eagerly_core.network import forks, options
from eagerly_core.network.security import TLS, Credentials
from eagerly_core.network.tokens import Token
from eagerly_core.transport import io_loop
from eagerly_core.transport.describe import DESCRIBE
from eagerly_core.transport.listener import Listener
from eagerly_core.waiting import MAX_TIMEOUT_S
from eagerly_server.backends import open_backend
from eagerly_server.engine.budgets import Budget, parse_size
from eagerly_server.serving.registration import Registration
from eagerly_server.serving.service import WorkerServicer
from eagerly_server.serving.worker import Worker

if TYPE_CHECKING:
    from prometheus_client import Histogram

    from eagerly_core.network.web import HttpServer

MAX_STREAMS = 8192  # The limit on concurrent gRPC calls.
DRAIN_S = 10.0
_STOP_GRACE_S = 1.0


class Server:
    """A worker, which holds tensors and runs ops for clients.

    The constructor only checks the arguments. Call `start`, or use the server as a context manager. The worker then
    runs on background threads, and listens at its own task's address in the ServerDef.

    Args:
        server_def: The cluster, and which of its tasks this worker is.
        coordinator: The 'host:port' of a coordinator to register with, so that clients can find the worker and the ops
            of `eagerly.keys` can run on it. The default is EAGERLY_COORDINATOR, if that is set.
        run: The run, which is a namespace in the coordinator, to register in. The default is EAGERLY_RUN, or else
            "default".
        advertise: The 'host' or 'host:port' to register, if others reach the worker at a different address.
        http: The 'host:port' at which to serve /healthz and /metrics. By default there is no HTTP port.
        backend: The library that holds arrays and runs kernels, "numpy" or "torch". GPUs need "torch".
        imports: The names of modules to import, which define custom ops.
        data_roots: The folders and URLs under which the worker may read and write checkpoints. "*" allows any location.
            By default none is allowed.
        allow_python: Whether clients may run arbitrary Python code on the worker with `eagerly.call`. This requires a
            token or client certificates.
        tensorflow: Whether to also serve unmodified TensorFlow clients, on the same port. They present no token, so
            anyone who can reach the port can run TensorFlow's ops and use `data_roots`. This rules out TLS.
        memory_limit: A limit on the tensors of all clients together, in bytes or as a string such as "8GiB".
        token: The secret that callers must present, or the `pathlib.Path` of a file with one on each line, which is
            read again every second. The default comes from EAGERLY_TOKEN_FILE or EAGERLY_TOKEN, if one is set.
        read_only_token: A secret, or the `pathlib.Path` of a file of them, that opens only the status and the metrics.
        tls: The worker's certificate and key, and the CA that verifies its peers.
        insecure: Whether to allow listening beyond loopback without both TLS and authentication.
        direct: Whether to use the direct link, a socket that is faster than a gRPC stream. By default it is used unless
            EAGERLY_DIRECT is 0.

    Raises:
        InvalidArgumentError: An argument is invalid, a module cannot be imported, or the worker would be exposed
            without protection.
        FailedPreconditionError: The torch backend was chosen, but is not installed.

    Example:
        ```python
        import eagerly as eg

        cluster = eg.ClusterSpec.local({"worker": 1})
        with eg.Server(eg.ServerDef(cluster, "worker", 0)) as server:
            print(server.address)
        ```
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
        data_roots: Sequence[PathOrUrl] = (),
        allow_python: bool = False,
        tensorflow: bool = False,
        memory_limit: int | str | None = None,
        token: Token | None = None,
        read_only_token: Token | None = None,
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
        self._credentials = Credentials.resolve(token, tls, direct, read_only_token)
        if tensorflow:
            _check_tensorflow_exposure(self._address, self._credentials, insecure)
        self._credentials.check_exposure(self._address, insecure)
        self._http = self._credentials.checked_http(http, insecure)
        self._website: HttpServer | None = None
        if allow_python and not self._credentials.authenticates_clients:
            raise InvalidArgumentError(
                "allow_python lets clients run any code, so it needs a token or client certificates."
            )
        self._allows_python = bool(allow_python)
        locations = [data_roots] if isinstance(data_roots, str | os.PathLike) else list(data_roots)
        self._data_roots = Roots(locations)
        self._tensorflow_roots = Roots(locations, has_token=False) if tensorflow else None
        self._backend = open_backend(backend)
        _import_all([imports] if isinstance(imports, str) else imports)
        if self._coordinator is None:
            require_known_ports(server_def.cluster, server_defs.own_task(server_def))
        self._listener: Listener | None = None
        self._registration: Registration | None = None
        self._stopped = threading.Event()
        self._stopped.set()

    @property
    def address(self) -> str:
        """The 'host:port' at which the worker listens. After `start`, a port of 0 is replaced by the real port."""
        return str(self._address)

    @property
    def http_address(self) -> str | None:
        """The 'host:port' of the HTTP endpoint, or None if there is none. After `start`, it has the real port."""
        return None if self._http is None else str(self._http)

    def start(self) -> Self:
        """Start listening, and register with the coordinator if there is one.

        Returns:
            This server, which is ready for clients.

        Raises:
            FailedPreconditionError: The server is already running.
            InvalidArgumentError: A TLS file is unusable.
            UnavailableError: An address cannot be bound, or the coordinator cannot be reached.
        """
        if self._listener:
            raise FailedPreconditionError(f"{self._task} is already running, at {self.address}.")
        forks.claim_grpc()  # This raises in a child that was forked after its parent used gRPC.
        config = server_defs.config(self._server_def)
        if config.intra_op_parallelism_threads > 0:
            import threadpoolctl

            threadpoolctl.threadpool_limits(config.intra_op_parallelism_threads)
        batch_seconds = None if self._http is None else _batch_histogram()
        worker = Worker(
            task=self._task,
            devices=server_defs.device_names(config, self._backend.count_gpus()),
            credentials=self._credentials,
            coordinator=self._coordinator,
            operation_timeout_s=config.operation_timeout_in_ms / 1000,
            budget=None if self._limit_bytes is None else Budget(self._limit_bytes, self._backend),
            backend=self._backend,
            allows_python=self._allows_python,
            data_roots=self._data_roots,
            observe_batch_seconds=None if batch_seconds is None else batch_seconds.observe,
        )
        self._stopped.clear()
        try:
            io_loop.run(functools.partial(self._listen, worker))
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
        """Stop the worker. This does nothing if it is not running.

        The worker leaves the coordinator's registry, and gives the work that it has received up to 10 seconds to
        finish. It then disconnects every client, and frees that client's tensors.
        """
        registration, self._registration = self._registration, None
        if registration:
            registration.close()
        if not (self._stopped.is_set() or io_loop.is_gone()):
            io_loop.run(self._stop_listening)
        website, self._website = self._website, None
        if website and not io_loop.is_gone():
            website.close()
        self._stopped.set()

    def join(self, timeout: float | None = None) -> bool:
        """Block until the server has stopped.

        Args:
            timeout: The longest time to wait, in seconds. None means no limit.

        Returns:
            True if the server is not running, and False if the time ran out.
        """
        return self._stopped.wait(None if timeout is None else min(timeout, MAX_TIMEOUT_S))

    def reload_credentials(self) -> None:
        """Read the token files and TLS files now, and log what is in use to the logger "eagerly.credentials".

        A running server does this by itself every second, and then logs only changes. If a file is unusable, the
        previous credentials stay in use.
        """
        self._credentials.reload_and_log()
        if listener := self._listener:
            io_loop.run(listener.apply_tls)

    def __enter__(self) -> Self:
        return self if self._listener else self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def _listen(self, worker: Worker) -> None:
        tensorflow = None
        if self._tensorflow_roots is not None:
            from eagerly_server.tensorflow.service import TensorFlowWorkerService

            tensorflow = TensorFlowWorkerService(
                worker.task, worker.devices, worker.budget, self._tensorflow_roots, worker.operation_timeout_s
            )
        self._service = WorkerServicer(worker, [tensorflow] if tensorflow else [])
        self._listener = Listener(
            self._credentials,
            options.CLIENT_SILENCE_S,
            options.WORKER_SILENCE_S,
            MAX_STREAMS,
            read_only_methods=[DESCRIBE],
            open_service=tensorflow,
        )
        streams = {
            "Execute": functools.partial(self._service.serve, is_client=True),
            "Deliver": functools.partial(self._service.serve, is_client=False),
        }
        unary = {"Describe": self._service.describe}
        self._address = await self._listener.start(self._address, execution.SERVICE, streams, unary)

    async def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            await self._service.stop(DRAIN_S)
            await listener.stop(_STOP_GRACE_S)

    def _serve_http(self, address: Address, batch_seconds: Histogram) -> None:
        from eagerly_core.network.web import HttpServer
        from eagerly_server.serving import metrics

        self._website = HttpServer(
            address, self._credentials, lambda: "serving", lambda: metrics.collect(self._service, batch_seconds)
        )
        self._http = self._website.address

    def _advertised(self) -> Address:
        """Return the address to register. A wildcard host becomes this machine's name, and port 0 the bound port."""
        listed = {str(task): address for task, address in addresses(self._server_def.cluster).items()}[self._task]
        host, port = self._advertise or listed
        return Address(socket.gethostname() if Address(host, port).is_wildcard else host, port or self._address.port)


def _batch_histogram() -> Histogram:
    from eagerly_server.serving import metrics  # This import is slow, so only a worker that serves HTTP makes it.

    return metrics.batch_histogram()


def _check_tensorflow_exposure(address: Address, credentials: Credentials, insecure: bool) -> None:
    if credentials.tls is not None:
        raise InvalidArgumentError(
            "TensorFlow's clients cannot use TLS, so tensorflow=True (--tensorflow) cannot be combined with it. Serve "
            "them from a separate worker."
        )
    if not (address.is_loopback or insecure):
        raise InvalidArgumentError(
            f"Refusing to listen on {address}, beyond loopback, for TensorFlow's clients. They present no token, so "
            "anyone who can reach the port could use it. On a network that you trust, pass insecure=True (--insecure)."
        )


def _import_all(modules: Sequence[str]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise InvalidArgumentError(f"Cannot import {module!r}: {error}. Put it on this worker's path.") from error


def _parse_advertised(text: str | None) -> Address | None:
    """Parse the `advertise` argument. A host without a port gets port 0, which stands for the bound port."""
    if text is None:
        return None
    return Address.parse(f"{text}:0" if ":" not in text or text.endswith("]") else text, "advertise")
