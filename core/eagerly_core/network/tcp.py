"""Finding a direct link that a firewall has dropped. gRPC's pings speak only for its own connection."""

import math
import socket
import struct
import sys

from eagerly_core.network.options import ping_interval_s

_LINUX_INFO = struct.Struct("2xB53xI")  # From `tcp_info`: retransmissions in a row, and ms since an acknowledgement.
_MAX_PROBES = 127
_KEEP_IDLE = getattr(socket, "TCP_KEEPIDLE", None) or vars(socket)["TCP_KEEPALIVE"]  # Linux's name, or macOS's.


def tune(connection: socket.socket, silence_s: float) -> None:
    """The kernel then probes it while it is idle, which also keeps a firewall from forgetting it."""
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
    """For one that is not idle. TCP_USER_TIMEOUT would also cut off a process that is too busy to read."""
    if sys.platform != "linux":
        return False
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LINUX_INFO.size)
    except OSError:
        return True
    retransmissions, silent_ms = _LINUX_INFO.unpack(info)
    return bool(retransmissions and silent_ms / 1000 > silence_s + ping_interval_s(silence_s))
