"""Detects that a direct link's TCP connection is dead, for example because a firewall dropped it.

A direct link is a plain socket beside a gRPC connection, and gRPC's pings do not test it. So TCP keep-alive probes
cover an idle socket, and the kernel's retransmission counter covers a socket that has unacknowledged data.
"""

import math
import socket
import struct
import sys

from eagerly_core.network.options import ping_interval_s

# Two fields of Linux's `tcp_info`: the consecutive retransmissions, and the milliseconds since the last ACK.
_LINUX_INFO = struct.Struct("2xB53xI")
_MAX_PROBES = 127  # Linux refuses a higher TCP_KEEPCNT.
_KEEP_IDLE = getattr(socket, "TCP_KEEPIDLE", None) or vars(socket)["TCP_KEEPALIVE"]  # Linux's name, or macOS's.


def tune(connection: socket.socket, silence_s: float) -> None:
    """Disable Nagle's algorithm and enable keep-alive probes, which also keep a firewall's entry from expiring."""
    interval_s = math.ceil(ping_interval_s(silence_s))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in [
        (socket.TCP_NODELAY, 1),
        (_KEEP_IDLE, interval_s),
        (socket.TCP_KEEPINTVL, interval_s),
        (socket.TCP_KEEPCNT, math.ceil(min(silence_s / interval_s + 1, _MAX_PROBES))),
    ]:
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def is_unanswered(connection: socket.socket, silence_s: float) -> bool:
    """Return whether sent data has gone unacknowledged for longer than `silence_s`. This works only on Linux.

    TCP_USER_TIMEOUT is not used for this, because it would also disconnect a peer that is merely too busy to read.
    """
    if sys.platform != "linux":
        return False
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LINUX_INFO.size)
    except OSError:
        return True
    retransmissions, silent_ms = _LINUX_INFO.unpack(info)
    return bool(retransmissions and silent_ms / 1000 > silence_s + ping_interval_s(silence_s))
