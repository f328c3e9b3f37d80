"""A server's side of negotiating: whoever passes gRPC's checks gets a ticket for one connection to the direct port."""

import resource
import secrets
import socket
from typing import Generic, TypeVar

from eagerly_core.cluster.addresses import Address
from eagerly_protos.link_pb2 import Offer

T = TypeVar("T")

SERVICE = "eagerly.link.Link"
TICKET_BYTES = 32
BACKLOG = 4096


class Tickets(Generic[T]):
    def __init__(self, address: Address) -> None:
        """Listens on any free port of the host that gRPC has bound."""
        family, *_, place = socket.getaddrinfo(address.host, 0, type=socket.SOCK_STREAM)[0]
        is_dual = address.is_wildcard and family == socket.AF_INET6
        self.listener = socket.create_server(place[:2], family=family, backlog=BACKLOG, dualstack_ipv6=is_dual)
        self._ports = {"port": self.listener.getsockname()[1], "grpc_port": address.port}
        self._issued: dict[bytes, tuple[bytes, T]] = {}

    def has_room(self) -> bool:
        """A direct link takes a second descriptor, so the upper half of them is left to callers on gRPC."""
        try:
            with self.listener.dup() as lowest_free:
                return lowest_free.fileno() < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        except OSError:
            return False

    def issue(self, holder: T) -> Offer:
        offer = Offer(
            ticket=secrets.token_bytes(TICKET_BYTES), countersign=secrets.token_bytes(TICKET_BYTES), **self._ports
        )
        self._issued[offer.ticket] = offer.countersign, holder
        return offer

    def redeem(self, ticket: bytes) -> tuple[bytes, T] | None:
        """Its countersign and its holder, the first time."""
        return self._issued.pop(ticket, None)
