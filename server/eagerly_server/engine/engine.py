"""The engine's state machine: it takes events, does a bounded amount of work, and says what it is waiting for.

The client sends instructions in *batches*. A *call* runs this task's piece of a traced function, and a *body* is a
branch or one iteration of a loop inside a call.

Instructions are *issued* in the client's order. One whose operands all exist runs at once. Any other is *parked* as a
job, and its result is a promise, so it delays only the ops that depend on it. Batches, calls and bodies are frames on
an explicit stack, and jobs whose operands have arrived wait in a queue. No progress is kept on Python's own stack, so a
step can end between any two instructions, and the next step can run on another thread.

A step repeats the first of these that is possible, until none is or its time is up:

1. Take an event. Events run no kernels, so a cancellation or a stop takes effect after the current kernel.
2. Run a ready job.
3. Issue more instructions of the top frame.
4. If there is no frame, begin the next batch. In the same turn, continue one `while_loop` that has paused to let
   other work run, so that batches and loops cannot starve each other.

Under *memory pressure*, when parked jobs hold too many bytes, item 3 applies only to bodies. This cannot deadlock: a
parked job depends only on earlier instructions, here or on other tasks, and events, jobs and bodies all continue.
Waiting inside the step for the pressure to end would deadlock, because the same thread may have to read arrivals.

An *inline* step runs on a thread that has other duties. It does the same work in the same order, but returns as soon as
the next piece is slow or could block. `costs.py` has the rule for ops.
"""

import contextvars
from collections import Counter, deque
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np

from eagerly_core.execution import programs
from eagerly_protos.worker_pb2 import Abandon, Cancel, Description
from eagerly_server.engine import control, limits
from eagerly_server.engine.budgets import Budget
from eagerly_server.engine.events import Arrival, BlockingOpFinished, EngineEvent, RunBatch
from eagerly_server.engine.host import EngineHost
from eagerly_server.engine.hot_loop import run_slice
from eagerly_server.engine.interpreter import BlockingOp, Interpreter
from eagerly_server.engine.memory import MemoryCounter
from eagerly_server.engine.scopes import ExecutionFrame


class Status(Enum):
    """Why a step ended, and therefore when to step again."""

    IDLE = auto()  # Nothing is queued or parked. Step after the next event.
    WAITING = auto()  # Parked jobs wait for an arrival or a blocking op. Step after the next event.
    MEMORY_PRESSURE = auto()  # As WAITING, and further instructions are held back until parked jobs have run.
    MORE_WORK = auto()  # The step's time is up. Step again.
    TOO_COSTLY = auto()  # The next piece of work cannot run inline. Step again, not inline.
    STOPPED = auto()  # The engine has taken `Stop`. Call `close`, and do not step again.


class Engine:
    """Runs one client's instructions on one task.

    Only one thread at a time may call `step` or `close`. Any thread may append to `inbox`, and may use the members
    that only report figures.

    Args:
        task: The task's name, for error messages.
        host: Receives the engine's output.
        start_blocking_op: Must have its argument called on another thread, and append the result to `inbox`.
        clock: Returns seconds. It decides when a step or a loop pauses, and never affects a result.
        budget: The worker's memory limit, if it has one.
        observe_batch_seconds: Called with the time that each batch took from its first instruction to its last.

    Attributes:
        inbox: The events that the engine has not taken yet.
        started_bytes: The total `size_bytes` of the batches that have left the queue.
    """

    def __init__(
        self,
        task: str,
        host: EngineHost,
        start_blocking_op: Callable[[BlockingOp], object],
        clock: Callable[[], float],
        budget: Budget | None = None,
        observe_batch_seconds: Callable[[float], None] | None = None,
    ) -> None:
        self.inbox = deque[EngineEvent]()
        self._interpreter = Interpreter(task, host, budget, start_blocking_op, clock)
        self._observe_batch_seconds = observe_batch_seconds
        self._batches = deque[RunBatch]()
        self.started_bytes = 0
        # Flow control counts work as a *cost*: about the number of 64-bit words in its instructions. These are the
        # total cost of the batches that have been issued, and the total last reported to the client as finished.
        self._issued = self._reported = 0
        self._current = 0, 0.0  # The total cost up to the end of the running batch, and when that batch began.
        # Kernels must not see the context variables, such as NumPy's error state, of the thread that runs them.
        self._in_own_context = contextvars.Context().run
        self._in_own_context(np.seterr, all="ignore")

    @property
    def ops(self) -> int:
        """The number of ops that have run."""
        return self._interpreter.ops

    @property
    def open_transfers(self) -> int:
        """The number of receives and arrivals that have not been matched."""
        return len(self._interpreter.rendezvous)

    def counters(self) -> Counter[str]:
        """Return the totals of ops run, and of bytes sent and received."""
        return Counter(ops=self.ops, sent=self._interpreter.bytes_sent, received=self._interpreter.bytes_received)

    def cached(self) -> Counter[str]:
        """Return the numbers of kernels and functions that the client has defined and not released."""
        scope = self._interpreter.scope
        return Counter(kernels=len(scope.definitions.all), functions=len(scope.partitions))

    def describe(self, memory: MemoryCounter) -> Description.Context:
        """Return what the engine holds, and the op that it is running or waiting for."""
        interpreter = self._interpreter
        values = interpreter.scope.stored_values()
        description = Description.Context(tensors=len(values), bytes=memory.add(values))
        if activity := interpreter.running or next(reversed(interpreter.blocking_ops.copy().values()), None):
            definition, began = activity[:2]
            description.op, description.op_age = definition.label, interpreter.clock() - began
        elif waiting_since := interpreter.rendezvous.waiting_since():
            description.op, description.op_age = "receive", interpreter.clock() - waiting_since
        return description

    def step(self, inline: bool = False) -> Status:
        """Work for about `limits.STEP_S`, or until the current slice of instructions ends if that takes longer.

        Args:
            inline: Whether to do only work that is cheap and cannot block.

        Raises:
            Exception: The program is malformed or exceeds a limit. Call `close`, and do not step again.
        """
        interpreter = self._interpreter
        if inline and interpreter.host.backend.may_block:
            return Status.TOO_COSTLY
        interpreter.is_inline = inline
        status = self._in_own_context(self._work)
        interpreter.running = None
        finished = self._issued - interpreter.scheduler.parked_cost
        if finished - self._reported >= programs.WINDOW // 4:
            self._reported = finished
            interpreter.host.report_finished(finished)
        return status

    def close(self) -> None:
        """Drop all values, events and unfinished work."""
        self._interpreter.clear()
        self._batches.clear()
        self.inbox.clear()

    def _work(self) -> Status:
        """Follow the order of priority in the module's docstring."""
        interpreter, inbox = self._interpreter, self.inbox
        scheduler, frames, paused_loops = interpreter.scheduler, interpreter.frames, interpreter.paused_loops
        clock = interpreter.clock
        deadline = clock() + limits.STEP_S
        while True:
            if inbox:
                if not self._take(inbox.popleft()):
                    return Status.STOPPED
            elif scheduler.ready:
                if not scheduler.run_next():
                    return Status.TOO_COSTLY
            elif frames and (not scheduler.holds_too_much or frames[-1].scope.frame_id):  # Only a body has a frame id.
                self._run(frames[-1])
            elif paused_loops or (self._batches and not frames):
                if self._batches and not frames and not self._begin_batch():
                    return Status.TOO_COSTLY
                if paused_loops:
                    paused_loops.popleft()()
            else:
                return Status.MEMORY_PRESSURE if frames else Status.WAITING if scheduler.parked else Status.IDLE
            if clock() > deadline:
                return Status.MORE_WORK

    def _take(self, event: EngineEvent) -> bool:
        """Apply an event. Return False if it is `Stop`."""
        if type(event) is RunBatch:
            self._batches.append(event)
        elif type(event) is Arrival:
            self._interpreter.rendezvous.arrive(event.source, event.key, event.value)
        elif type(event) is BlockingOpFinished:
            *_, finish = self._interpreter.blocking_ops.pop(event.number)
            finish(event.outcome, event.ended)
        elif type(event) is Abandon:
            self._interpreter.rendezvous.abandon(event)
        elif type(event) is Cancel:
            self._interpreter.cancel(event)
        else:
            return False
        return True

    def _run(self, frame: ExecutionFrame) -> None:
        """Issue a slice of the top frame, and pop the frame if it has ended or its call has been cancelled."""
        interpreter, scope, partition = self._interpreter, frame.scope, frame.partition
        # `scope.tokens` are the cancellation tokens under which the call was issued.
        if partition and scope.tokens and (failure := interpreter.cancellation(scope.tokens)):
            outputs = control.skip(interpreter, partition, scope, failure, frame.position)
        else:
            run_slice(interpreter, frame, self.inbox)
            if frame.position < len(frame.words) or interpreter.frames[-1] is not frame:
                return
            outputs = [scope.look_up(number) for number in partition.outputs] if partition else []
        interpreter.frames.pop()
        frame.on_exit(outputs)

    def _begin_batch(self) -> bool:
        """Push a frame for the next batch. Return False if the step is inline and decoding the batch may be slow."""
        interpreter, batch, size_bytes = self._interpreter, self._batches[0].batch, self._batches[0].size_bytes
        program, began = batch.program, interpreter.clock()
        if program.definitions or batch.partitions or size_bytes > limits.INLINE_BYTES:
            if interpreter.is_inline:  # Defining an op can import a module.
                return False
            interpreter.define(batch)
        self._batches.popleft()
        self.started_bytes += size_bytes
        if program.literals:  # These replace the literals of earlier batches, which parked jobs have already read.
            interpreter.scope.values.update(programs.unpack_literals(program))

        self._current = batch.issued, began
        words, no_partition = programs.unpack_words(program), None
        interpreter.frames.append(ExecutionFrame(interpreter.scope, words, no_partition, self._end_batch))
        return True

    def _end_batch(self, _outputs: list[Any]) -> None:
        self._interpreter.check_limits()
        self._issued, began = self._current
        if self._observe_batch_seconds:
            self._observe_batch_seconds(self._interpreter.clock() - began)
