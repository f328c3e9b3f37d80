"""Opens TCP sockets for the I/O loop."""

import asyncio
import ipaddress
import os
import resource
import socket
from typing import Any

from eagerly_core.cluster.addresses import Address
from eagerly_core.transport import io_loop

BACKLOG = 4096


def has_spare_descriptors(negotiating: int) -> bool:
    """Return whether the process has a file descriptor to spare for a direct link, the socket that replaces gRPC.

    The upper half of the process's descriptors is left to gRPC and to the user. The kernel hands out the lowest free
    descriptor, so opening a file shows how many are taken.

    Args:
        negotiating: The number of direct links that are being negotiated and will each need a descriptor too.
    """
    try:
        lowest_free = os.open(os.devnull, os.O_RDONLY)
    except OSError:
        return False
    os.close(lowest_free)
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return lowest_free + negotiating < soft_limit // 2


async def listen(address: Address) -> socket.socket:
    """Return a non-blocking socket that listens on any free port of the address's host."""
    family, *_, socket_address = (await _resolve(Address(address.host, port=0)))[0]
    is_dual = address.is_wildcard and family == socket.AF_INET6
    listener = socket.create_server(socket_address[:2], family=family, backlog=BACKLOG, dualstack_ipv6=is_dual)
    listener.setblocking(False)
    return listener


async def connect(address: Address, timeout_s: float) -> socket.socket:
    """Return a non-blocking socket that is connected to the first of the host's addresses that answers in time.

    Raises:
        OSError: No address could be reached. If any of them refused the connection, that is the error.
    """
    errors: list[OSError] = []
    for family, *_, socket_address in await _resolve(address):
        try:
            return await _connect_to(family, socket_address, timeout_s)
        except OSError as error:
            errors.append(error)
    raise max(errors, key=lambda error: isinstance(error, ConnectionRefusedError))


async def _connect_to(family: int, socket_address: Any, timeout_s: float) -> socket.socket:
    loop, connection = asyncio.get_running_loop(), socket.socket(family)
    try:
        connection.setblocking(False)
        async with asyncio.timeout(timeout_s):
            await loop.sock_connect(connection, socket_address)
    except TimeoutError:
        try:
            # On a busy loop, the timer can fire although the socket has connected. This raises only if it has not.
            connection.getpeername()
        except OSError:
            connection.close()
            raise TimeoutError("timed out") from None
    except BaseException:
        connection.close()
        raise
    return connection


async def _resolve(address: Address) -> list[Any]:
    def look_up() -> list[Any]:
        try:
            return socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise socket.gaierror(socket.EAI_NONAME, "The host name is not valid") from None

    try:
        ipaddress.ip_address(address.host)
    except ValueError:
        return await io_loop.run_blocking(look_up)
    return look_up()  # An IP address needs no DNS query, so this does not block.
