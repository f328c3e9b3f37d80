"""The engine's queue, and the loop that works through it."""

import functools
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from eagerly_core.execution.programs import WINDOW
from eagerly_core.execution.transfers import Key
from eagerly_protos.worker_pb2 import Abandon, Batch
from eagerly_server.engine.interpreter import Interpreter, StoppedError, Surroundings


class Engine:
    """Any thread may call any method, and none but `serve` blocks."""

    def __init__(self, task: str, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._interpreter = Interpreter(task, surroundings)
        self._issued = self._reported = 0
        self.queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        """Putting None wakes the loop."""

    def submit(self, batch: Batch) -> None:
        self.queue.put(functools.partial(self._run, batch))

    def arrive(self, source: int, key: Key, value: Any) -> None:
        self.queue.put(functools.partial(self._interpreter.receives.arrive, source, key, value))

    def abandon(self, notice: Abandon) -> None:
        self.queue.put(functools.partial(self._interpreter.receives.abandon, notice))

    def stop(self) -> None:
        self._interpreter.stop()
        self.queue.put(_stop)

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
            while not self.queue.empty():
                self.queue.get()

    def _take_turn(self, pull: Callable[[], Batch | None] | None, every_s: float | None) -> None:
        try:
            action = self.queue.get(timeout=every_s)
        except Empty:
            action = None
        if action is not None:
            action()
        if pull is not None and (batch := pull()) is not None:
            self._run(batch)
        finished = self._issued - self._interpreter.scheduler.parked_weight
        if finished - self._reported >= WINDOW // 4:
            self._reported = finished
            self._surroundings.report_finished(finished)

    def _run(self, batch: Batch) -> None:
        self._interpreter.run_batch(batch)
        self._issued = batch.issued


def _stop() -> None:
    raise StoppedError
