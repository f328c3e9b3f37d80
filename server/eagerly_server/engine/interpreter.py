"""The meaning of each instruction.

A kernel that raises produces a `Failure`, which takes the place of its result and spreads to the ops that use it. A
program that makes no sense raises an exception instead, which ends the engine.

An interpreter serves one *context*, which is one client's connection to the task. Instructions refer by id to values,
to *definitions*, which are ops with their attributes, and to *partitions*, which are this task's pieces of functions.
An op whose operands do not exist yet is *parked* as a job. An *inline* step runs on the I/O thread, so an action that
would be slow there returns `DEFERRED`, and is called again on another thread.
"""

import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from eagerly_core import errors
from eagerly_core.execution import programs
from eagerly_core.execution.programs import BRANCH, CALL, CANCEL_SCOPE, CLIENT, HEADER_WORDS, LOOP, RECEIVE, SEND, SYNC
from eagerly_core.execution.transfers import TransferKey, header_for, new_failure
from eagerly_core.ops.op import EffectKind
from eagerly_core.ops.variables import VariableCell
from eagerly_protos import worker_pb2 as pb
from eagerly_server.engine import control, limits
from eagerly_server.engine.budgets import Budget
from eagerly_server.engine.definitions import BoundOp, BoundOps
from eagerly_server.engine.events import BlockingOpFinished
from eagerly_server.engine.host import EngineHost
from eagerly_server.engine.jobs import DEFERRED, Promise, Scheduler, Tokens
from eagerly_server.engine.memory import MemoryCounter
from eagerly_server.engine.rendezvous import Rendezvous
from eagerly_server.engine.scopes import EffectOrder, ExecutionFrame, LoadedPartition, ValueScope
from eagerly_server.engine.timelines import Timeline

BlockingOp = Callable[[], BlockingOpFinished]
"""Runs a kernel that may wait, and returns the event to give to the engine. It touches none of the engine's state."""

# Looking up a member of an enum is slow enough to show in the cost of an op.
_PURE = EffectKind.PURE
_VARIABLE_UPDATE = EffectKind.VARIABLE_UPDATE
_VARIABLE_KINDS = (EffectKind.VARIABLE, EffectKind.VARIABLE_UPDATE)


class Interpreter:
    """Holds the state of a program, and executes one instruction at a time. Only the stepping thread changes it.

    Attributes:
        scope: The context's own scope, in which batches run.
        frames: The stack of frames: at most one batch, at most one call above it, and then any bodies.
        paused_loops: For each loop that has let other work run, a callback that continues it.
        is_inline: Whether the current step must defer costly work.
        running: The op that was started last in the current step, and when it started.
        blocking_ops: For each blocking op in progress, its definition, its start time and a callback for its outcome.
        timeline: The spans recorded so far, if the client is profiling.
    """

    def __init__(
        self,
        task: str,
        host: EngineHost,
        budget: Budget | None,
        start_blocking_op: Callable[[BlockingOp], object],
        clock: Callable[[], float],
    ) -> None:
        self._task, self.host, self._budget, self.clock = task, host, budget, clock
        self._start_blocking_op = start_blocking_op
        self._new_definitions = partial(BoundOps, host, budget)
        self.scheduler = Scheduler()
        self.rendezvous = Rendezvous(self.scheduler)
        self.scope = ValueScope(self._new_definitions(), {}, EffectOrder())
        self.frames: list[ExecutionFrame] = []
        self.paused_loops = deque[Callable[[], object]]()
        self.is_inline = False
        self.running: tuple[BoundOp, float] | None = None
        self.blocking_ops: dict[int, tuple[BoundOp, float, Callable[[Any, float], None]]] = {}
        self.timeline: Timeline | None = None
        self.ops = self.bytes_sent = self.bytes_received = self._partition_bytes = 0
        self._next_number = itertools.count().__next__
        self._cancelled: dict[int, pb.Failure] = {}
        self._built_in: dict[int, Callable[[ValueScope, int, int, list[int]], None]] = {
            SEND: self._send,
            RECEIVE: self._receive,
            SYNC: self._sync,
            CANCEL_SCOPE: self._set_tokens,
            CALL: partial(control.call, self),
            BRANCH: partial(control.branch, self),
            LOOP: partial(control.loop, self),
        }

    def define(self, batch: pb.Batch) -> None:
        """Add the batch's definitions and function partitions to the context's scope."""
        self.scope.definitions.add(batch.program.definitions)
        for message in batch.partitions:
            partition = self.scope.partitions[message.id] = LoadedPartition(message, self._new_definitions)
            self._partition_bytes += partition.size_bytes

    def check_limits(self) -> None:
        """Raise ResourceExhaustedError if the context holds too many tensors, definitions or functions."""
        if (
            len(self.scope.values) + len(self.scope.others) > limits.MAX_VALUES
            or len(self.scope.definitions.all) > limits.MAX_DEFINITIONS
            or self._partition_bytes > limits.MAX_PART_BYTES
        ):
            raise errors.ResourceExhaustedError(
                f"The context is past its limit of {limits.MAX_VALUES:,} tensors, {limits.MAX_DEFINITIONS:,} defined "
                f"ops or {limits.MAX_PART_BYTES >> 20} MiB of functions"
            )

    def clear(self) -> None:
        """Free every value now, because an idle worker might not collect reference cycles for hours."""
        self.scope = ValueScope(self._new_definitions(), {}, EffectOrder())
        for holder in (self.scheduler, self.rendezvous, self.frames, self.paused_loops, self.blocking_ops):
            holder.clear()

    def cancel(self, notice: pb.Cancel) -> None:
        """Fail the work that is parked under the notice's token, and any that is issued under it later."""
        self._cancelled[notice.token] = notice.failure
        if len(self._cancelled) > limits.KEPT_CANCELLATIONS:
            del self._cancelled[next(iter(self._cancelled))]
        self.rendezvous.cancel(notice.token)
        if self.scheduler.cancel(notice.token, notice.failure):
            self.host.report_failure(notice.failure)

    def cancellation(self, tokens: Tokens) -> pb.Failure | None:
        """Return, and report to the client, the failure of the first of these tokens that was cancelled, if any."""
        for token in tokens:
            if failure := self._cancelled.get(token):
                self.host.report_failure(failure)
                return failure
        return None

    def fail(self, label: str, error: Exception, location: int, communicates: bool = False) -> pb.Failure:
        """Turn an op's exception into a failure, and report it to the client.

        Only an op that `communicates`, with the coordinator or with storage, may fail with UnavailableError. From any
        other op, that error would suggest that this task is unreachable, so it becomes InternalError.
        """
        error_class = errors.class_like(error, errors.InternalError)
        if error_class is errors.UnavailableError and not communicates:
            error_class = errors.InternalError
        failure = new_failure(error_class(f"{label} failed on {self._task}: {error}"), location)
        failure.is_singular = isinstance(error, np.linalg.LinAlgError)
        self.host.report_failure(failure)
        return failure

    def release(self, scope: ValueScope, number: int) -> None:
        """Release an id that does not name an array: a promise, failure, variable, definition or partition."""
        if scope.others.pop(number, None) is None and scope is self.scope:
            scope.definitions.remove(number)
            if partition := scope.partitions.pop(number, None):
                self._partition_bytes -= partition.size_bytes

    def execute(self, frame: ExecutionFrame, start: int, end: int) -> bool:
        """Execute the instruction `frame.words[start:end]`. Return whether the frame must pause for other work."""
        scope, scheduler = frame.scope, self.scheduler
        words = frame.words
        code, location, result = words[start], words[start + 1] | scope.location, words[start + 2]
        operands = words[start + HEADER_WORDS : end]
        if code in self._built_in:
            self._built_in[code](scope, location, result, operands)
        else:
            definition = scope.definitions.all.get(code)
            if definition is None or len(operands) not in definition.op.operand_counts:
                raise errors.InvalidArgumentError(f"The code {code} names no op of {len(operands)} operands")
            values = [scope.look_up(number) for number in operands]
            # A negative word after the instruction releases an id. An operand that is released there is dropped from
            # the scope now, because the kernel can overwrite it only if nothing else refers to it.
            while definition.overwrite and end < len(words) and (released := -words[end]) > 0:
                if released in operands and scope.values.pop(released, None) is None:
                    scope.others.pop(released, None)
                end += 1
            outcome = self._issue(definition, location, values, scope)
            if result:
                scope.bind(result, outcome)
        return self.frames[-1] is not frame or scheduler.holds_too_much or bool(scheduler.ready)

    def _issue(self, definition: BoundOp, location: int, operands: list[Any], scope: ValueScope) -> Any:
        """Run or park an op, and return its outcome or a promise of it.

        An op with side effects also waits for the previous one, but does not inherit its failure.
        """
        scheduler, cost, tokens = self.scheduler, HEADER_WORDS + len(operands), scope.take_tokens()
        if definition.op.effect_kind is _PURE:
            return scheduler.run(partial(self._compute, definition, location), operands, cost, tokens)
        previous = scope.order.last
        if previous is None and not tokens and _are_variable_and_values(definition, operands):
            # With nothing to wait for, the op needs no job and no place in the chain of side effects.
            outcome = operands[0].run_if_free(partial(self._compute, definition, location, operands), DEFERRED)
            if outcome is not DEFERRED:
                return outcome
        if definition.op.effect_kind is EffectKind.BLOCKING:
            answer = Promise()
            begin = partial(self._begin_blocking_op, definition, location, tokens, answer)
            scheduler.run(begin, [previous, *operands], cost=0, tokens=tokens)
            # This job only passes the answer on. Cancelling it ends the wait while the kernel is still running.
            outcome = scheduler.run(list.pop, [answer], cost, tokens)
        else:
            outcome = scheduler.run(
                partial(self._apply_effect, definition, location, tokens), [previous, *operands], cost, tokens
            )
        # The next side effect waits for a job that does nothing, and not for the op's own promise. That promise would
        # keep the result alive, and a cancellation fulfils it early, which would let later side effects overtake
        # earlier ones.
        must_wait = tokens or type(outcome) is Promise
        scope.order.last = scheduler.run(list.clear, [previous, outcome], cost=0) if must_wait else None
        return outcome

    def _apply_effect(self, definition: BoundOp, location: int, tokens: Tokens, ready: list[Any]) -> Any:
        """Run an op with side effects. An inline step defers it if another context is using its variable."""
        operands = ready[1:]  # The first item only made the job wait for the previous side effect.
        if failure := self.cancellation(tokens):
            return failure
        if not (self.is_inline and operands and type(operands[0]) is VariableCell):
            return self._compute(definition, location, operands)
        return operands[0].run_if_free(partial(self._compute, definition, location, operands), otherwise=DEFERRED)

    def _compute(self, definition: BoundOp, location: int, operands: list[Any]) -> Any:
        """Run an op's kernel, unless an operand is a failure. Return the result, a failure or `DEFERRED`."""
        if self.is_inline and not definition.is_cheap(operands):
            return DEFERRED
        self.ops += 1
        types, effect_kind, began = [type(operand) for operand in operands], definition.op.effect_kind, self.clock()
        if pb.Failure in types:
            return operands[types.index(pb.Failure)]
        self.running = definition, began
        try:
            # A variable op takes a variable as its first operand. No other operand of any op may be a variable.
            takes_variable = effect_kind in _VARIABLE_KINDS
            if types.count(VariableCell) != takes_variable or (takes_variable and types[0] is not VariableCell):
                raise TypeError("it was given a variable for a value, or a value for a variable")
            if effect_kind is _VARIABLE_UPDATE:
                return _update_variable(definition, operands[0], operands[1:])
            return definition.compute(operands)
        except Exception as error:
            return self.fail(definition.label, error, location)
        finally:
            if self.timeline:
                self.timeline.add(pb.Span.OP, definition.label, began, self.clock(), location=location)

    def _begin_blocking_op(
        self, definition: BoundOp, location: int, tokens: Tokens, answer: Promise, ready: list[Any]
    ) -> Any:
        """Ask the driver to run a kernel that may wait, and arrange for its outcome to fulfil `answer`.

        `ready` holds the outcome of the previous side effect, which is ignored, and then the op's operands.
        """
        if self.is_inline:  # `Thread.start` blocks until the new thread is running.
            return DEFERRED
        self.ops += 1
        operands, number, began, clock = ready[1:], self._next_number(), self.clock(), self.clock
        failures = (operand for operand in operands if type(operand) is pb.Failure)
        if failure := self.cancellation(tokens) or next(failures, None):
            return self.scheduler.fulfil(answer, failure)

        def run_kernel() -> BlockingOpFinished:
            try:
                if VariableCell in map(type, operands):
                    raise TypeError("it was given a variable for a value")
                return BlockingOpFinished(number, definition.kernel(*operands), clock())
            except Exception as error:
                return BlockingOpFinished(number, error, clock())
            finally:
                operands.clear()  # Later ops can overwrite an array only if nothing else holds it.

        def finish(outcome: Any, ended: float) -> None:
            if isinstance(outcome, Exception):
                communicates = definition.op.name != "call"  # Other blocking ops use keys or files, not user code.
                outcome = self.cancellation(tokens) or self.fail(definition.label, outcome, location, communicates)
            if self.timeline:
                self.timeline.add(pb.Span.BLOCKING_OP, definition.label, began, ended, location=location)
            self.scheduler.fulfil(answer, outcome)

        self.blocking_ops[number] = definition, began, finish
        self._start_blocking_op(run_kernel)
        return None

    def _set_tokens(self, scope: ValueScope, _location: int, _result: int, operands: list[int]) -> None:
        scope.next_tokens = tuple(operands)

    def _send(self, scope: ValueScope, location: int, result: int, operands: list[int]) -> None:
        (peer, source), key = operands, scope.key(result)
        if source not in scope.values or self._deliver(peer, key, location, [scope.values[source]]) is DEFERRED:
            deliver = partial(self._deliver, peer, key, location)
            self.scheduler.run(deliver, [scope.look_up(source)], HEADER_WORDS, scope.tokens)

    def _deliver(self, peer: int, key: TransferKey, location: int, operands: list[Any]) -> Any:
        """Give a value or a failure to the host. The peer gets a failure if the value cannot be sent."""
        began, size_bytes = self.clock(), getattr(operands[0], "nbytes", 0)
        try:
            if size_bytes > limits.INLINE_BYTES and self.is_inline and not operands[0].flags.c_contiguous:
                return DEFERRED  # The host would have to copy it.
            self.host.send(peer, key, self.host.backend.to_host(operands[0]))
        except Exception as error:
            return self.host.send(peer, key, self.fail("A copy", error, location))
        self.bytes_sent += size_bytes
        if self.timeline:
            details = {"bytes": size_bytes, "peer": peer, "call": key[0], "transfer": key[1]}
            self.timeline.add(pb.Span.SEND, "send", began, self.clock(), **details)
        return None

    def _receive(self, scope: ValueScope, location: int, result: int, operands: list[int]) -> None:
        (peer, cost), key, began = operands, scope.key(result), self.clock()
        arrival = self.rendezvous.expect(peer, key, scope.tokens, began)
        accept = partial(self._accept, peer, key, location, began)
        scope.bind(result, self.scheduler.run(accept, [arrival], cost, scope.tokens))

    def _accept(self, peer: int, key: TransferKey, location: int, began: float, operands: list[Any]) -> Any:
        """Convert a received value to the backend's array type, and charge it to the memory limit."""
        (value,) = operands
        if type(value) is pb.Failure:
            self.host.report_failure(value)  # It may have arisen in transit, where nothing else reports it.
            return value
        self.bytes_received += value.nbytes
        if self.timeline:
            details = {"bytes": value.nbytes, "peer": peer, "call": key[0], "transfer": key[1]}
            self.timeline.add(pb.Span.RECEIVE, "receive", began, self.clock(), **details)
        try:
            adopted = self.host.backend.adopt(value)
            if self._budget is not None:
                self._budget.accept(value, adopted)
        except MemoryError as error:
            return self.fail("A copy", error, location)
        return adopted

    def _sync(self, _scope: ValueScope, _location: int, result: int, operands: list[int]) -> None:
        self.scheduler.after_all(lambda: self.scheduler.run(partial(self._send_stats, result), operands, cost=0))

    def _send_stats(self, number: int, operands: list[int]) -> Any:
        """Answer a SYNC. Its operands are what to report and, optionally, the context whose variables are meant."""
        wanted, context_number = [*operands, 0, 0][:2]  # A missing operand is 0.
        if self.is_inline and wanted != programs.NOTHING_MORE:
            return DEFERRED
        stats = pb.Stats(ops=self.ops, bytes_sent=self.bytes_sent, bytes_received=self.bytes_received)
        if wanted == programs.SIZES:
            values = self.scope.stored_values()
            stats.tensors, stats.bytes = len(values), MemoryCounter(self.host.backend).add(values)
        elif wanted == programs.VARIABLES:
            context = self.host.kernel_context(context_number)
            for (run, name), cell in context.variables.cells.copy().items():
                if run == context.run:
                    stats.variables[name].CopyFrom(header_for(cell.spec.dtype, cell.spec.shape))
        elif wanted == programs.START_TIMELINE:
            self.timeline, stats.now = Timeline(), self.clock()
        elif wanted == programs.END_TIMELINE and self.timeline:
            self.timeline.write_into(stats)
            self.timeline = None
        return self.host.send(CLIENT, (0, number), stats)  # The call id is 0, as a SYNC is outside any function.


def _are_variable_and_values(definition: BoundOp, operands: list[Any]) -> bool:
    """Return whether this is an op on a variable, and none of its operands is a promise."""
    if definition.op.effect_kind not in _VARIABLE_KINDS or type(operands[0]) is not VariableCell:
        return False
    return Promise not in [type(operand) for operand in operands]


def _update_variable(definition: BoundOp, cell: VariableCell, operands: list[Any]) -> None:
    """Give a variable its next value. Only a large one is worth the checks that writing in place needs."""
    cell.update(definition.compute if cell.nbytes >= limits.IN_PLACE_BYTES else definition.call, operands)
