"""Links: a two-way stream of frames to a server, as a gRPC call or over a socket that was negotiated by one."""

import contextlib
import hmac
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import grpc

from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import EagerlyError, InternalError, InvalidArgumentError, UnavailableError, class_for
from eagerly_core.network import forks, options, tcp
from eagerly_core.network.outbox import Sender
from eagerly_core.network.security import Credentials
from eagerly_core.network.tls_diagnosis import TlsError, diagnose
from eagerly_core.network.wires import Payload, Wire
from eagerly_protos.link_pb2 import Ask, Offer

NEGOTIATE = "/eagerly.link.Link/Negotiate"
CONNECT_S = 0.5
INTRODUCTIONS_S = 5.0
LAST_WORDS_S = 1.0
"""A server ends the negotiating call so long after its socket, in case the caller has not noticed."""
RETRY_DIRECT_AFTER_S = 600.0
MAX_OUT_OF_REACH = 10_000

# The codes with which gRPC reports a server that stopped or a connection that was reset.
_BROKEN = {grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN}

_out_of_reach: dict[Address, float] = {}
_log = logging.getLogger("eagerly")


class Link:
    """It has a channel of its own, and fails at once if nothing listens. It sends on a thread of its own."""

    def __init__(
        self,
        address: Address,
        method: str,
        sender: Sender,
        on_frame: Callable[[bytes, Payload | None], object],
        credentials: Credentials,
        silence_s: float,
    ) -> None:
        self._address, self._method, self._credentials = address, method, credentials
        self._sender, self._on_frame, self._silence_s = sender, on_frame, silence_s
        self._call: Any = None
        self._is_closed = False
        self._was_answered = False

    def run(self) -> NoReturn:
        """Has each frame that arrives handled, until the link ends or the handler raises. Raises the reason.

        The reason is a `TlsError` if TLS kept the link from opening.
        """
        try:
            self._channel = _open_channel(self._address, self._credentials, self._silence_s)
        except InvalidArgumentError as error:  # The TLS files may be in the middle of being replaced.
            raise TlsError(str(error).rstrip(".")) from None
        try:
            wire = self._negotiate() if self._credentials.direct else None
            self._run_on_grpc() if wire is None else self._run_on(wire)
        except grpc.RpcError as error:
            if self._was_answered or self._is_closed:
                raise _translate(error) from None
            raise _explain_failed_attempt(error, self._address, self._credentials) from None
        except EagerlyError:
            raise
        except Exception as error:
            raise InternalError(f"a message from it could not be handled ({error!r})") from error
        finally:
            self.close()
            self._channel.close()
        raise UnavailableError("the server ended the stream")

    def close(self) -> None:
        """Breaks the link. Hold no lock that the handler takes. The owner must also end the sender."""
        self._is_closed = True
        if self._call is not None:
            self._call.cancel()

    def _begin(self, start: Callable[..., Any], request: Any) -> Any:
        self._call = start(request, metadata=self._credentials.metadata)
        if self._is_closed:
            self._call.cancel()
        return self._call

    def _negotiate(self) -> Wire | None:
        start = self._channel.unary_stream(NEGOTIATE, Ask.SerializeToString, Offer.FromString)
        try:
            offer = next(self._begin(start, Ask(method=self._method)), Offer())
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                return None
            raise
        self._was_answered = True
        place = Address(self._address.host, offer.port)
        if offer.grpc_port == self._address.port and time.monotonic() >= _out_of_reach.get(place, 0):
            try:
                return _connect(place, offer, self._credentials, self._silence_s)
            except (OSError, InvalidArgumentError) as error:
                # A firewall in front of the direct port is normal. A certificate that only gRPC accepts is not.
                level = logging.WARNING if isinstance(error, ssl.SSLCertVerificationError) else logging.DEBUG
                _log.log(level, "Keeping to gRPC, since the direct link to %s failed: %s", place, error)
                if len(_out_of_reach) >= MAX_OUT_OF_REACH:
                    _out_of_reach.clear()
                _out_of_reach[place] = time.monotonic() + RETRY_DIRECT_AFTER_S
        self._call.cancel()
        return None

    def _run_on(self, wire: Wire) -> None:
        with wire.held():
            self._call.add_done_callback(lambda _: wire.shut())
            threading.Thread(target=self._sender.pump, args=[wire], name="eagerly-sender", daemon=True).start()
            try:
                for frame, payload in wire:
                    self._on_frame(frame, payload)
            except OSError as error:
                if isinstance(error, EagerlyError):
                    raise
        if self._call.done():
            next(self._call, None)  # Which raises what gRPC knows of the reason.

    def _run_on_grpc(self) -> None:
        # As the deserialiser, the handler runs on the thread that polls the channel. That saves a hand-over
        # between threads, which is an eighth of a round trip.
        def handle(frame: bytes) -> Exception | bool:
            self._was_answered = True
            try:
                self._on_frame(frame, None)
            except Exception as error:
                return error
            return True

        for outcome in self._begin(
            self._channel.stream_stream(self._method, response_deserializer=handle), iter(self._sender)
        ):
            if isinstance(outcome, Exception):
                raise outcome


def _connect(place: Address, offer: Offer, credentials: Credentials, silence_s: float) -> Wire:
    with contextlib.ExitStack() as unless_introduced:
        connection = unless_introduced.enter_context(socket.create_connection(place, CONNECT_S))
        connection.settimeout(INTRODUCTIONS_S)
        tcp.tune(connection, silence_s)
        wire = Wire(connection, credentials.for_ssl_client(), place.host)
        wire.write(offer.ticket)
        if not hmac.compare_digest(wire.read(len(offer.countersign))[0], offer.countersign):
            raise ConnectionRefusedError("another server has that port")
        wire.trust()
        unless_introduced.pop_all()
        return wire


def call_once(address: Address, method: str, request: bytes, credentials: Credentials, timeout_s: float) -> bytes:
    with _open_channel(address, credentials, options.WORKER_SILENCE_S) as channel:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
        try:
            return call(request, timeout=timeout_s, metadata=credentials.metadata)
        except grpc.RpcError as error:
            raise _explain_failed_attempt(error, address, credentials) from None


def _open_channel(address: Address, credentials: Credentials, silence_s: float) -> grpc.Channel:
    forks.claim_grpc()
    target, tls, settings = f"dns:///{address}", credentials.for_channel(), options.for_channel(silence_s)
    return grpc.secure_channel(target, tls, settings) if tls else grpc.insecure_channel(target, settings)


def _explain_failed_attempt(error: grpc.RpcError, address: Address, credentials: Credentials) -> EagerlyError:
    """Translate the error of a call that the server never answered, which may be due to a failed TLS handshake."""
    tls_error = diagnose(address, credentials) if error.code() == grpc.StatusCode.UNAVAILABLE else None
    return tls_error or _translate(error)


def _translate(error: grpc.RpcError) -> EagerlyError:
    error_class = UnavailableError if error.code() in _BROKEN else class_for(error.code().value[0])
    details = (error.details() or error.code().name).rstrip(".")
    return error_class(details.removeprefix("failed to connect to all addresses; last error: "))
