"""The local task: the engine that workers use, on a thread of this process. It outlives every context."""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from eagerly.streams.stream import LOCK, RELEASE_EVERY_S, Stream, Waiter
from eagerly_core import environment
from eagerly_core.bells import Bell, uninterrupted
from eagerly_core.errors import FailedPreconditionError, InternalError
from eagerly_core.execution.programs import CLIENT
from eagerly_core.execution.transfers import Delivery, Key
from eagerly_core.files.urls import ANYWHERE, Roots
from eagerly_core.ops.kernel_context import KeyStore
from eagerly_core.ops.variables import NamedVariables
from eagerly_protos.worker_pb2 import Abandon, Cancel
from eagerly_server.backends.base import Backend
from eagerly_server.driver import Driver
from eagerly_server.engine.events import Arrival, RunBatch

_LABEL = "the local task"


@dataclass(eq=False)
class Tenant:
    """What an open context lends to the local task's key ops and named variables."""

    run: str
    operation_timeout_s: float
    keys: Callable[[], KeyStore]


class _LocalDriver(Driver):
    """The driver, with the members that remote streams and contexts use."""

    attend = Driver.run_inline

    @property
    def ops(self) -> int:
        return self.engine.ops

    @property
    def open_transfers(self) -> int:
        return self.engine.open_transfers

    def arrive(self, source: int, key: Key, value: Delivery) -> None:
        self.inbox.append(Arrival(source, key, value))


class LocalStream(Stream):
    def __init__(self) -> None:
        self.tenants: list[Tenant] = []
        self.variables, self.backend, self.allows_python = NamedVariables(), Backend(), True
        self.data_roots = Roots(ANYWHERE)
        self.engine = _LocalDriver(
            _LABEL, self, on_error=lambda error: self.lose(InternalError(f"The local task's engine stopped: {error!r}"))
        )
        super().__init__(_LABEL, CLIENT, Bell(RELEASE_EVERY_S))
        self._targets: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        threading.Thread(target=self._flush_periodically, name="eagerly-local", daemon=True).start()

    @property
    def run(self) -> str:
        return self._tenant().run

    @property
    def operation_timeout_s(self) -> float:
        return self._tenant().operation_timeout_s

    def kernel_context(self, _number: int) -> "LocalStream":
        return self

    def keys(self) -> KeyStore:
        return self._tenant().keys()

    def request(self, code: int, *operands: int) -> Waiter:
        if threading.current_thread() is self.engine.thread:
            raise FailedPreconditionError("An op's kernel cannot wait for a tensor. Compute with NumPy inside it")
        return super().request(code, *operands)

    def post(self, key: Key, value: Delivery) -> None:
        self.engine.arrive(CLIENT, key, value)
        self.ring()

    def hurry(self) -> None:
        uninterrupted(self._flush)

    def reaches(self, target: Stream) -> bool:
        self._targets[target.number] = target
        return True

    def abandon(self, notice: Abandon) -> None:
        self.engine.inbox.append(notice)
        self.engine.wake()

    def cancel(self, notice: Cancel) -> None:
        self.engine.inbox.append(notice)
        self.engine.wake()

    def send(self, peer: int, key: Key, value: Delivery) -> None:
        if peer == CLIENT:
            self.answer(key, value)
        elif target := self._targets.get(peer):
            target.post(key, value)
            target.hurry()

    def _tenant(self) -> Tenant:
        return next(reversed(self.tenants), None) or Tenant(environment.run(), math.inf, _no_coordinator)

    def _flush(self) -> None:
        with LOCK:
            if (frame := self.cut()) is not None:
                self.engine.inbox.append(RunBatch(frame.batches[0]))
        if self.engine.inbox:
            self.engine.wake()

    def _flush_periodically(self) -> None:
        while True:
            self.bell.wait()
            self._flush()


def _no_coordinator() -> KeyStore:
    raise FailedPreconditionError("no context is open. Connect to a coordinator's address first")


def local_stream() -> LocalStream:
    with LOCK:
        return _start()


_start = functools.cache(LocalStream)
