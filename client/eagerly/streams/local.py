"""The local task: the engine that workers use, running in the client's process. It outlives every context.

A *context* is one connection to a cluster, which `connect` returns. A *stream* is the ordered queue of instructions for
one task. An `Effect` is a prepared change that the caller applies later, atomically with others.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from eagerly.streams.stream import Stream
from eagerly_core import environment
from eagerly_core.errors import EagerlyError, FailedPreconditionError, InternalError
from eagerly_core.execution.programs import CLIENT
from eagerly_core.execution.transfers import Delivery, TransferKey
from eagerly_core.files.urls import ANYWHERE, Roots
from eagerly_core.interrupts import Effect, WeakValues
from eagerly_core.ops.kernel_context import KeyStore
from eagerly_core.ops.variables import NamedVariables
from eagerly_core.transport import io_loop
from eagerly_protos.worker_pb2 import Abandon, Cancel, Frame
from eagerly_server.backends.base import Backend
from eagerly_server.driver import Driver
from eagerly_server.engine.events import Arrival, EngineEvent, RunBatch

_LABEL = "the local task"
_BACKEND = Backend()


@dataclass(frozen=True)
class ContextBinding:
    """Implements `KernelContext` for the local ops of one context.

    Attributes:
        run: The context's run, which is the namespace of its keys and named variables.
        operation_timeout_s: The longest time that an op may wait for a key.
        keys: Returns the client of the context's coordinator, through which ops read and write keys.
    """

    run: str
    operation_timeout_s: float
    keys: Callable[[], KeyStore]

    backend = _BACKEND
    allows_python = True
    data_roots = Roots(ANYWHERE)
    variables = NamedVariables()


class LocalStream(Stream):
    """The local task's stream, which is also its engine's `EngineHost`.

    Attributes:
        engine: The engine. Other modules only read its counters.
        bindings: The binding of each open context, keyed by the number that its ops carry in `Definition.context`.
    """

    backend = _BACKEND
    allows_python = True

    def __init__(self) -> None:
        super().__init__(_LABEL, CLIENT)
        self.bindings: dict[int, ContextBinding] = {}
        self._targets = WeakValues[int, Stream]()  # The workers that the engine may send to, keyed by number.
        self._driver = Driver(_LABEL, self, on_error=self._report_engine_error)
        self.engine = self._driver.engine
        self._start()

    def receive(self, source: int, key: TransferKey, value: Delivery) -> None:
        """Give the engine a value from a worker. Call this on the I/O thread."""
        self._driver.inbox.append(Arrival(source, key, value))
        self.flush()

    def delivery_effect(self, key: TransferKey, value: Delivery) -> Effect:
        """Return the effect that puts a value from a user's thread into the engine's inbox."""
        return partial(self._driver.inbox.append, Arrival(CLIENT, key, value))

    def reaches(self, target: Stream) -> bool:
        """Return True, because the local task can send to every worker. Remember the target for `send`."""
        self._targets.setdefault(target.number, target)
        return True

    def abandon(self, notice: Abandon) -> None:
        """Tell the engine that some transfers will never arrive."""
        self._post(notice)

    def cancel(self, notice: Cancel) -> None:
        """Tell the engine that a cancellation token was cancelled."""
        self._post(notice)

    def kernel_context(self, number: int, /) -> ContextBinding:
        """Return the binding of the context with this number, or one with no coordinator if no such context is open."""
        binding = self.bindings.get(number)
        return binding or ContextBinding(environment.run(), operation_timeout_s=math.inf, keys=_refuse_keys)

    def send(self, peer: int, key: TransferKey, value: Delivery) -> None:
        """Pass a value from the engine to the thread that is waiting for it, or to a worker."""
        if peer == CLIENT:
            self.answer(key, value)
        elif (target := self._targets.get(peer)) is not None and target.failure is None:
            target.delivery_effect(key, value)()
            target.flush()

    def _send_batch(self) -> None:
        self.take_batches(self._queue_batch_effect)
        if not self._driver.inbox:
            return
        if io_loop.is_current():  # A user's thread must not step the engine, because Ctrl-C could interrupt the step.
            self._driver.run_inline()
        else:
            self._driver.wake()

    def _queue_batch_effect(self, frame: Frame) -> Effect:
        return partial(self._driver.inbox.append, RunBatch(frame.batches[0]))

    def _post(self, event: EngineEvent) -> None:
        self._driver.inbox.append(event)
        self._driver.wake()

    def _forbid_deadlock(self) -> None:
        super()._forbid_deadlock()
        if threading.get_ident() == self._driver.thread.ident:
            raise FailedPreconditionError("An op's kernel cannot wait for a tensor. Compute with NumPy inside it")

    def _report_engine_error(self, error: EagerlyError) -> None:
        io_loop.call_soon(partial(self.lose, InternalError(f"The local task's engine stopped: {error!r}")))


def _refuse_keys() -> KeyStore:
    """Raise the error for a key op that was issued without an open context."""
    raise FailedPreconditionError("no context is open. Connect to a coordinator's address first")


_instance: list[LocalStream] = []  # Holds the one stream, once it has started.
_start_lock = threading.RLock()  # Guards the creation of the stream. Only users' threads take this lock.


def local_stream() -> LocalStream:
    """Return the process's local task, which starts at the first call."""
    if not _instance:
        with _start_lock:
            if not _instance:
                _instance.append(LocalStream())
    return _instance[0]
