"""The engine's queue, and the loop that works through it."""

import functools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from eagerly_core.errors import ResourceExhaustedError
from eagerly_core.execution.programs import WINDOW
from eagerly_core.execution.transfers import Key
from eagerly_core.tallies import Tally
from eagerly_protos.worker_pb2 import Abandon, Batch, Cancel, Description
from eagerly_server.engine import limits
from eagerly_server.engine.budgets import Budget
from eagerly_server.engine.interpreter import Interpreter, StoppedError, Surroundings


class Engine:
    """Any thread may call any method, and none but `serve`, `await_event` and `drain` blocks."""

    def __init__(
        self, task: str, surroundings: Surroundings, budget: Budget | None = None, batch_times: Tally | None = None
    ) -> None:
        self.queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        """Putting None wakes the loop."""
        self._surroundings = surroundings
        self._batch_times = batch_times or Tally()
        self._interpreter = Interpreter(task, surroundings, budget, self)
        self._batches = deque[tuple[Batch, int]]()
        self._issued = self._reported = self._submitted_bytes = self._started_bytes = 0
        self._idle: threading.Event | None = None

    @property
    def ops(self) -> int:
        return self._interpreter.ops

    @property
    def open_transfers(self) -> int:
        return len(self._interpreter.receives)

    def counters(self) -> Counter[str]:
        it = self._interpreter
        return Counter(ops=it.ops, sent=it.bytes_sent, received=it.bytes_received)

    def cached(self) -> Counter[str]:
        return Counter(
            kernels=len(self._interpreter.scope.definitions.all), functions=len(self._interpreter.scope.parts)
        )

    def submit(self, batch: Batch, size_bytes: int) -> None:
        """From one thread at a time."""
        self._submitted_bytes += size_bytes
        if self._submitted_bytes - self._started_bytes > limits.MAX_QUEUED_BYTES:
            raise ResourceExhaustedError("The client has sent far more than its credit")
        self._batches.append((batch, size_bytes))
        self.queue.put(None)

    def post(self, action: Callable[[], object]) -> None:
        self.queue.put(action)

    def await_event(self) -> None:
        while (action := self.queue.get()) is None:
            pass
        self.queue.put(None)  # In place of those, which may have announced batches.
        action()

    def arrive(self, source: int, key: Key, value: Any) -> None:
        self.queue.put(functools.partial(self._interpreter.receives.arrive, source, key, value))

    def abandon(self, notice: Abandon) -> None:
        self.queue.put(functools.partial(self._interpreter.receives.abandon, notice))

    def cancel(self, notice: Cancel) -> None:
        self._interpreter.cancel(notice)

    def drain(self, timeout_s: float) -> None:
        """Waits until nothing is queued or parked."""
        self._idle = threading.Event()
        self.queue.put(None)
        self._idle.wait(timeout_s)

    def stop(self) -> None:
        self._interpreter.stop()
        self.queue.put(_stop)
        if self._idle is not None:
            self._idle.set()

    def describe(self) -> Description.Context:
        interpreter = self._interpreter
        sizes = interpreter.scope.sizes_bytes()
        description = Description.Context(tensors=len(sizes), bytes=sum(sizes))
        if activity := interpreter.running or interpreter.errand:
            description.op, description.op_age = activity[0].label, time.monotonic() - activity[1]
        elif waiting_since := interpreter.receives.waiting_since():
            description.op, description.op_age = "receive", time.monotonic() - waiting_since
        return description

    def serve(self, pull: Callable[[], Batch | None] | None = None, every_s: float | None = None) -> None:
        """Runs until stopped, and raises if a program is malformed.

        `pull` is asked for a batch whenever the loop wakes, and at least every `every_s` seconds.
        """
        try:
            with np.errstate(all="ignore"):
                while True:
                    self._take_turn(pull, every_s)
        except StoppedError:
            pass
        finally:
            self._interpreter.clear()
            self._batches.clear()
            while not self.queue.empty():
                self.queue.get()

    def _take_turn(self, pull: Callable[[], Batch | None] | None, every_s: float | None) -> None:
        try:
            action = self.queue.get(not self._batches, every_s)
        except Empty:
            action = None
        if action is not None:
            action()
        elif self._batches:
            self._run(*self._batches.popleft())
        if pull is not None and (batch := pull()) is not None:
            self._run(batch, 0)
        self._interpreter.running = None
        scheduler = self._interpreter.scheduler
        finished = self._issued - scheduler.parked_weight
        if finished - self._reported >= WINDOW // 4:
            self._reported = finished
            self._surroundings.report_finished(finished)
        if self._idle is not None and scheduler.is_idle and self.queue.empty() and not self._batches:
            self._idle.set()

    def _run(self, batch: Batch, size_bytes: int) -> None:
        self._started_bytes += size_bytes
        began = time.monotonic()
        self._interpreter.run_batch(batch)
        self._batch_times.add(time.monotonic() - began)
        self._issued = batch.issued


def _stop() -> None:
    raise StoppedError
