"""A TCP relay on loopback, which can delay traffic, drop the server's replies and cut connections.

It also relays the direct link, by replacing the ports in each of the server's offers with its own.
"""

import contextlib
import re
import socket
import struct
import threading
import time
from queue import SimpleQueue

# This matches a serialised Offer (link.proto): the direct port, the ticket and nonce, and the gRPC port.
OFFER = re.compile(rb"\x0d(..)\0\0(\x12\x20.{32}\x1a\x20.{32})\x25..\0\0", re.DOTALL)


class Relay:
    def __init__(self, address, delay_s=0, offers=None):
        """Start relaying to `address`, with a delay of `delay_s` in each direction.

        `offers` maps the server's direct link port to the port that is offered to the client. By default, the client
        is offered a relayed port.
        """
        self.target = address
        self._delay_s = delay_s
        self._offers = offers or self._relay_port
        self._lock = threading.Lock()
        self._listeners, self._sockets = {}, []
        self._drops_replies = False
        self._is_down = False
        self.connections = self.direct_connections = self.bytes = self.direct_bytes = 0
        self.address = f"127.0.0.1:{self._relay_port(None)}"

    def lose_replies(self):
        """Drop everything that the server sends, until the next `cut`."""
        self._drops_replies = True

    def cut(self, *, stay_down=False):
        """Close every open connection. With `stay_down`, also refuse new connections until `accept_new`."""
        with self._lock:
            for connection in self._sockets:
                _shut_down(connection)
            self._sockets, self._drops_replies, self._is_down = [], False, stay_down

    def refuse_new(self):
        self._is_down = True

    def accept_new(self):
        self._is_down = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut(stay_down=True)
        for listener in list(self._listeners.values()):
            _shut_down(listener)
            listener.close()

    def _relay_port(self, direct_port):
        """Return the port that relays to `direct_port`, or to the target's gRPC port if `direct_port` is None."""
        with self._lock:
            if direct_port not in self._listeners:
                listener = self._listeners[direct_port] = socket.create_server(("127.0.0.1", 0))
                threading.Thread(target=self._accept, args=(listener, direct_port), daemon=True).start()
            return self._listeners[direct_port].getsockname()[1]

    def _rewrite(self, offer):
        port = self._offers(int.from_bytes(offer[1], "little"))
        return struct.pack("<BI68sBI", 0x0D, port, offer[2], 0x25, self._relay_port(None))

    def _accept(self, listener, direct_port):
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                with self._lock:
                    self._connect(client, direct_port)

    def _connect(self, client, direct_port):
        host, port = self.target.split(":")
        try:
            if self._is_down:
                raise ConnectionRefusedError
            server = socket.create_connection((host, direct_port or port))
        except OSError:
            client.close()
            return
        self.connections += not direct_port
        self.direct_connections += bool(direct_port)
        self._sockets += [client, server]
        for end in (client, server):  # This comes first, because a pump closes its source when the peer hangs up.
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for source, sink in ((client, server), (server, client)):
            threading.Thread(target=self._pump, args=(source, sink, source is server, direct_port), daemon=True).start()

    def _pump(self, source, sink, carries_replies, direct_port):
        queue, may_offer = SimpleQueue(), carries_replies and not direct_port
        threading.Thread(target=_deliver, args=(queue, sink), daemon=True).start()
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if may_offer:
                    data = OFFER.sub(self._rewrite, data)
                with self._lock:
                    self.bytes += len(data)
                    self.direct_bytes += len(data) * bool(direct_port)
                    is_lost = source not in self._sockets or (carries_replies and self._drops_replies)
                if not is_lost:
                    queue.put((time.monotonic() + self._delay_s, data))
        queue.put(None)


def _deliver(queue, sink):
    with contextlib.suppress(OSError):
        for due, data in iter(queue.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            sink.sendall(data)
    _shut_down(sink)


def _shut_down(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
