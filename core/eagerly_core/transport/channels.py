"""gRPC channels, which the calls of a process share, and the diagnosis of a channel that cannot connect."""

import asyncio
import contextlib
import functools
import ssl
from collections.abc import Iterator

import grpc

from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.network import options, tls_diagnosis
from eagerly_core.network.security import Credentials
from eagerly_core.network.tls_files import TlsContents
from eagerly_core.transport import io_loop, sockets
from eagerly_core.transport.states import ConnectionFailedError, FailureReason

_open_to_new_users: dict[tuple[str, Address, Credentials, TlsContents | None, float], "SharedChannel"] = {}


@functools.cache
def start_grpc() -> None:
    """Start gRPC's polling thread for good. Otherwise it would stop whenever the last channel or server closed."""
    grpc.aio.init_grpc_aio()


class SharedChannel:
    """A channel to one server, and so one TCP connection, however many calls use it."""

    def __init__(self, address: Address, credentials: Credentials, silence_s: float) -> None:
        start_grpc()
        tls = credentials.for_channel()
        target, settings = f"dns:///{address}", options.for_channel(silence_s)
        self.grpc = (
            grpc.aio.secure_channel(target, tls, settings) if tls else grpc.aio.insecure_channel(target, settings)
        )
        self.users = 0
        self._address, self._credentials = address, credentials
        self._diagnosis: asyncio.Task[ConnectionFailedError | None] | None = None
        self._ssl_context: ssl.SSLContext | None = None
        self._loading_ssl_context = asyncio.Lock()

    async def ssl_context(self) -> ssl.SSLContext | None:
        """Return the TLS settings for a direct link to the server, or None for plaintext.

        Parsing the system's root certificates takes tens of milliseconds, so it is done once, and off the I/O thread.
        """
        async with self._loading_ssl_context:
            if self._ssl_context is None and self._credentials.tls is not None:
                self._ssl_context = await io_loop.run_blocking(self._credentials.for_ssl_client)
        return self._ssl_context

    async def diagnose(self) -> ConnectionFailedError | None:
        """Find out why a call got no answer, or return None if the server accepts connections and TLS works.

        gRPC reports every such failure with one status code, so this probes the server with a socket of its own.
        """
        # All users of the channel share one probe, and each gets its own copy of the error to raise.
        self._diagnosis = self._diagnosis or io_loop.spawn(self._probe())
        failure = await asyncio.shield(self._diagnosis)
        return failure and ConnectionFailedError(str(failure), failure.reason)

    async def _probe(self) -> ConnectionFailedError | None:
        try:
            (await sockets.connect(self._address, tls_diagnosis.PROBE_TIMEOUT_S)).close()
            cause = await io_loop.run_blocking(lambda: tls_diagnosis.diagnose(self._address, self._credentials))
        except ConnectionRefusedError:
            return ConnectionFailedError("the connection was refused", FailureReason.REFUSED)
        except TimeoutError:
            return ConnectionFailedError("it does not answer", FailureReason.SILENT)
        except OSError as error:
            return ConnectionFailedError(error.strerror or str(error))
        return None if cause is None else ConnectionFailedError(cause, FailureReason.TLS)


@contextlib.contextmanager
def borrow(method: str, address: Address, credentials: Credentials, silence_s: float) -> Iterator[SharedChannel]:
    """Lend a channel for calls of one method, for the duration of a `with` block.

    A channel gets no new users once any user has left it, since that user may have left because of a failure. A new
    channel resolves the server's name afresh and inherits no back-off. A change of the TLS files also makes a new one.
    """
    try:
        tls_contents = credentials.tls.files.reload() if credentials.tls else None
        key = method, address, credentials, tls_contents, silence_s
        channel = _open_to_new_users.get(key) or SharedChannel(address, credentials, silence_s)
    except InvalidArgumentError as error:
        raise ConnectionFailedError(str(error).rstrip("."), FailureReason.TLS) from None
    _open_to_new_users[key] = channel
    channel.users += 1
    try:
        yield channel
    finally:
        channel.users -= 1
        if _open_to_new_users.get(key) is channel:
            del _open_to_new_users[key]
        if not channel.users:
            io_loop.spawn(channel.grpc.close())
