"""A worker's direct port. Each connection has a thread, and lives as long as the gRPC call that negotiated it."""

import contextlib
import socket
import ssl
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import grpc

from eagerly_core.cluster.addresses import Address
from eagerly_core.execution import DELIVER, EXECUTE
from eagerly_core.network import tcp
from eagerly_core.network.links import INTRODUCTIONS_S, LAST_WORDS_S
from eagerly_core.network.options import WORKER_SILENCE_S
from eagerly_core.network.security import Credentials
from eagerly_core.network.tickets import TICKET_BYTES, Tickets
from eagerly_core.network.wires import Wire
from eagerly_protos.link_pb2 import Ask
from eagerly_server.serving.service import Service

MAX_STRANGERS = 256
"""Connections that have yet to show a ticket."""


@dataclass
class _Negotiation:
    method: str
    client: str
    wire: Wire | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def is_unanswered(self) -> bool:
        return self.wire is not None and tcp.is_unanswered(self.wire.socket, WORKER_SILENCE_S)


class DirectPort:
    def __init__(self, service: Service, address: Address, credentials: Credentials) -> None:
        self._service = service
        self._tls = credentials.for_ssl_server(ssl.CERT_REQUIRED)
        self._tickets = Tickets[_Negotiation](address)
        self._strangers = threading.Semaphore(MAX_STRANGERS)
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name="eagerly-direct", daemon=True).start()

    def negotiate(self, request: bytes, call: grpc.ServicerContext) -> Iterator[bytes]:
        negotiation = _Negotiation(Ask.FromString(request).method, call.peer())
        if negotiation.method not in (EXECUTE, DELIVER) or not self._tickets.has_room():
            return
        offer = self._tickets.issue(negotiation)
        try:
            if call.add_callback(negotiation.ended.set):
                yield offer.SerializeToString()
                while not (negotiation.ended.wait(WORKER_SILENCE_S / 2) or negotiation.is_unanswered):
                    pass
        finally:
            negotiation.ended.set()
            self._tickets.redeem(offer.ticket)
            if negotiation.wire is not None:
                negotiation.wire.shut()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._tickets.listener.shutdown(socket.SHUT_RDWR)
        self._tickets.listener.close()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._tickets.listener.accept()
            except OSError:  # It is closed, or out of descriptors.
                if self._closed.wait(0.1):
                    return
                continue
            if self._strangers.acquire(blocking=False):
                threading.Thread(target=self._serve, args=[connection], name="eagerly-call", daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(INTRODUCTIONS_S)
            tcp.tune(connection, WORKER_SILENCE_S)  # The kernel of a stopped client still answers.
            wire = Wire(connection, self._tls, None)
            redeemed = self._tickets.redeem(wire.read(TICKET_BYTES)[0])
        except OSError:
            redeemed = None
        self._strangers.release()
        if redeemed is None:
            connection.close()
            return
        countersign, negotiation = redeemed
        with contextlib.suppress(OSError), wire.held():
            negotiation.wire = wire
            if not negotiation.ended.is_set():
                wire.write(countersign)
                wire.trust()
                self._service.converse(negotiation.method, iter(wire), negotiation.client, wire.shut).pump(wire)
        negotiation.ended.wait(LAST_WORDS_S)
        negotiation.ended.set()
