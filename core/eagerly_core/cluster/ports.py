"""Reserves ports for servers whose addresses must be known before they start.

A free port can be taken in two ways before its server binds it. The kernel may assign it to an outgoing connection, so
ports are chosen below the kernel's ephemeral range. Another process may also choose it, so a reservation binds the UDP
port of the same number. portpicker, with which every reservation checks a port, calls it free only if it can bind both
TCP and UDP. So other processes skip the port, while the TCP port stays free for the server.
"""

import random
import socket

from eagerly_core.errors import ResourceExhaustedError

PORTS = range(10_000, 16_000)


class PortReservation:
    """A free loopback port, which stays reserved until this object is closed or garbage-collected.

    Attributes:
        port: The port's number.
        address: The address, as '127.0.0.1:port'.
    """

    # `__del__` is a slot so that each instance can store a C function there as its finalizer. Ctrl-C could interrupt a
    # finalizer that is written in Python, and Python discards any exception that a finalizer raises.
    __slots__ = ("__del__", "_socket", "address", "port")

    def __init__(self) -> None:
        import portpicker

        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.__del__ = super(socket.socket, self._socket).close  # The base class's `close` is written in C.
        # A random start keeps processes from competing for one port. SystemRandom ignores any seed that they share.
        start = random.SystemRandom().randrange(len(PORTS))
        for port in (*PORTS[start:], *PORTS[:start]):
            if portpicker.is_port_free(port) and self._try_reserve(port):
                self.port, self.address = port, f"127.0.0.1:{port}"
                return
        raise ResourceExhaustedError(f"No port from {PORTS[0]} to {PORTS[-1]} is free.")

    def close(self) -> None:
        """Release the reservation."""
        self._socket.close()

    def _try_reserve(self, port: int) -> bool:
        try:
            self._socket.bind(("127.0.0.1", port))
        except OSError:
            return False
        return True
