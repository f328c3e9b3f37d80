"""Links: a two-way stream of frames to a server. What a frame holds is not a link's concern."""

from collections.abc import Callable, Iterator
from typing import NoReturn, Protocol

import grpc

from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import EagerlyError, InternalError, UnavailableError, class_for
from eagerly_core.network import forks, options
from eagerly_core.network.security import Credentials

# The codes with which gRPC reports a server that stopped or a connection that was reset.
_BROKEN = {grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN}


class Link(Protocol):
    """A link pulls what it sends from an iterator, on a thread of its own, so a sender never blocks."""

    def run(self) -> NoReturn:
        """Has each frame that arrives handled, until the link ends or the handler raises. Raises the reason."""

    def close(self) -> None:
        """Breaks the link. Hold no lock that the handler takes. The owner must also end the outgoing iterator."""


class GrpcLink:
    """A streaming call on a channel of its own, which fails at once if nothing listens."""

    def __init__(
        self,
        address: Address,
        method: str,
        outgoing: Iterator[bytes],
        on_frame: Callable[[bytes], object],
        credentials: Credentials,
        silence_s: float,
    ) -> None:
        self._channel = _open_channel(address, credentials, silence_s)

        # As the deserialiser, the handler runs on the thread that polls the channel. That saves a hand-over
        # between threads, which is an eighth of a round trip.
        def handle(frame: bytes) -> Exception | bool:
            try:
                on_frame(frame)
            except Exception as error:
                return error
            return True

        start: grpc.StreamStreamMultiCallable[bytes, Exception | bool]
        start = self._channel.stream_stream(method, response_deserializer=handle)
        self._call = start(outgoing, metadata=credentials.metadata)

    def run(self) -> NoReturn:
        try:
            for outcome in self._call:
                if isinstance(outcome, Exception):
                    raise outcome
        except grpc.RpcError as error:
            raise _translate(error) from None
        except EagerlyError:
            raise
        except Exception as error:
            raise InternalError(f"a message from it could not be handled ({error!r})") from error
        finally:
            self.close()
            self._channel.close()
        raise UnavailableError("the server ended the stream")

    def close(self) -> None:
        self._call.cancel()


def call_once(address: Address, method: str, request: bytes, credentials: Credentials, timeout_s: float) -> bytes:
    with _open_channel(address, credentials, options.WORKER_SILENCE_S) as channel:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
        try:
            return call(request, timeout=timeout_s, metadata=credentials.metadata)
        except grpc.RpcError as error:
            raise _translate(error) from None


def _open_channel(address: Address, credentials: Credentials, silence_s: float) -> grpc.Channel:
    forks.claim_grpc()
    target, tls, settings = f"dns:///{address}", credentials.for_channel(), options.for_channel(silence_s)
    return grpc.secure_channel(target, tls, settings) if tls else grpc.insecure_channel(target, settings)


def _translate(error: grpc.RpcError) -> EagerlyError:
    error_class = UnavailableError if error.code() in _BROKEN else class_for(error.code().value[0])
    details = (error.details() or error.code().name).rstrip(".")
    if "Socket closed" in details and "failed to connect" in details:
        details += "; if that server uses TLS, check tls= and the client's certificate"
    return error_class(details.removeprefix("failed to connect to all addresses; last error: "))
