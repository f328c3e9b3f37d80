"""A TCP relay on loopback, which can delay traffic, swallow what the server sends and cut connections."""

import contextlib
import socket
import threading
import time
from queue import SimpleQueue


class Relay:
    def __init__(self, address, delay_s=0):
        self.target = address
        self._delay_s = delay_s
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._sockets = []
        self._is_deaf = False
        self._is_down = False
        self.connections = self.bytes = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_replies(self):
        """Until the next cut."""
        self._is_deaf = True

    def cut(self, *, stay_down=False):
        with self._lock:
            for each in self._sockets:
                _shut(each)
            self._sockets, self._is_deaf, self._is_down = [], False, stay_down

    def refuse_new(self):
        self._is_down = True

    def mend(self):
        self._is_down = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self.cut(stay_down=True)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                with self._lock:
                    self._connect(near)

    def _connect(self, near):
        try:
            if self._is_down:
                raise ConnectionRefusedError
            far = socket.create_connection(self.target.split(":"))
        except OSError:
            near.close()
            return
        self.connections += 1
        self._sockets += [near, far]
        for source, sink in ((near, far), (far, near)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=(source, sink, source is far), daemon=True).start()

    def _pump(self, source, sink, carries_replies):
        line = SimpleQueue()
        threading.Thread(target=_deliver, args=(line, sink), daemon=True).start()
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                with self._lock:
                    self.bytes += len(data)
                    is_lost = source not in self._sockets or (carries_replies and self._is_deaf)
                if not is_lost:
                    line.put((time.monotonic() + self._delay_s, data))
        line.put(None)


def _deliver(line, sink):
    with contextlib.suppress(OSError):
        for due, data in iter(line.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            sink.sendall(data)
    _shut(sink)


def _shut(each):
    with contextlib.suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)
