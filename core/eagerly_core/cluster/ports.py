"""Ports for servers whose addresses must be known before they start.

A picked port is usually lost in one of two ways. The kernel hands it to some outgoing connection, so we pick below
the range that kernels hand out. Or another picker takes it, so we hold the UDP port of the same number, which
portpicker checks too, and which leaves the TCP port free for any server.
"""

import random
import socket

from eagerly_core.errors import ResourceExhaustedError

PORTS = range(10_000, 16_000)


class PortReservation:
    """A loopback address that is ours until this is closed or dropped."""

    __slots__ = ("__del__", "_socket", "address", "port")

    def __init__(self) -> None:
        import portpicker

        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.__del__ = super(socket.socket, self._socket).close  # In C, so that it swallows no Ctrl-C.
        start = random.SystemRandom().randrange(len(PORTS))  # Tests seed the ordinary generator, all alike.
        for port in (*PORTS[start:], *PORTS[:start]):
            if portpicker.is_port_free(port) and self._try_reserve(port):
                self.port, self.address = port, f"127.0.0.1:{port}"
                return
        raise ResourceExhaustedError(f"No port from {PORTS[0]} to {PORTS[-1]} is free.")

    def close(self) -> None:
        self._socket.close()

    def _try_reserve(self, port: int) -> bool:
        try:
            self._socket.bind(("127.0.0.1", port))
        except OSError:
            return False
        return True
