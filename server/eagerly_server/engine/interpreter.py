"""The meaning of each instruction. A program that makes no sense raises, which ends its context."""

import functools
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

import numpy as np

from eagerly_core import errors
from eagerly_core.execution import programs
from eagerly_core.execution.programs import BRANCH, CALL, CLIENT, HEADER_WORDS, LOOP, RECEIVE, SEND, SYNC, UNDER
from eagerly_core.execution.transfers import Delivery, Key, header_for, new_failure
from eagerly_core.ops.op import Subject
from eagerly_core.ops.variables import Cell
from eagerly_protos import worker_pb2 as pb
from eagerly_server.engine import control, limits
from eagerly_server.engine.budgets import Budget
from eagerly_server.engine.definitions import Definition, Definitions, Task
from eagerly_server.engine.jobs import Promise, Scheduler, Tokens
from eagerly_server.engine.memory import MemoryCounter
from eagerly_server.engine.receives import Receives
from eagerly_server.engine.scopes import Order, Part, Scope
from eagerly_server.engine.timelines import Timeline

Activity = tuple[Definition, float]
"""An op, and when it began."""


_NO_DEFINITIONS: dict[int, Definition] = {}


class Surroundings(Task, Protocol):
    """What the engine needs from outside. None of these methods may block."""

    def send(self, peer: int, key: Key, value: Delivery) -> None: ...

    def report_failure(self, failure: pb.Failure) -> None: ...

    def report_finished(self, weight: int) -> None: ...


class Loop(Protocol):
    def post(self, action: Callable[[], object]) -> None:
        """From any thread: has the engine's thread run the action."""

    def await_event(self) -> None:
        """Waits for one posted action, such as an arrival, and runs it."""


class StoppedError(Exception):
    """Ends a batch whose context has closed."""


class Interpreter:
    def __init__(self, task: str, surroundings: Surroundings, budget: Budget | None, loop: Loop) -> None:
        self._task = task
        self._surroundings = surroundings
        self._budget = budget
        self._loop = loop
        self.scheduler = Scheduler()
        self.receives = Receives(self.scheduler)
        self.scope = Scope(self._new_definitions(), {}, Order())
        self.running: Activity | None = None
        self.errand: Activity | None = None
        self.ops = self.bytes_sent = self.bytes_received = self._part_bytes = 0
        self._timeline: Timeline | None = None
        self._cancelled: dict[int, pb.Failure] = {}
        self._next_tokens: Tokens = ()
        self._is_stopped = False
        self._built_in: dict[int, Callable[[Scope, int, int, list[int]], None]] = {
            SEND: self._send,
            RECEIVE: self._receive,
            CALL: lambda scope, site, call, operands: control.call(
                self, scope, site, call, operands, self._take_tokens()
            ),
            SYNC: self._sync,
            BRANCH: functools.partial(control.branch, self),
            LOOP: functools.partial(control.loop, self),
            UNDER: self._note_tokens,
        }

    def run_batch(self, batch: pb.Batch) -> None:
        scope, program = self.scope, batch.program
        scope.definitions.add(program.definitions)
        for message in batch.parts:
            part = scope.parts[message.id] = Part(message, self._new_definitions)
            self._part_bytes += part.size_bytes
        if program.literals:  # They overwrite those of earlier batches, which parked jobs have already looked up.
            scope.values.update(programs.unpack_literals(program))
        self.run(scope, programs.unpack_words(program))
        if (
            len(scope.values) + len(scope.others) > limits.MAX_VALUES
            or len(scope.definitions.all) > limits.MAX_DEFINITIONS
            or self._part_bytes > limits.MAX_PART_BYTES
        ):
            raise errors.ResourceExhaustedError(
                f"The context is past its limit of {limits.MAX_VALUES:,} tensors, {limits.MAX_DEFINITIONS:,} defined "
                f"ops or {limits.MAX_PART_BYTES >> 20} MiB of functions"
            )

    def stop(self) -> None:
        """From any thread. Takes effect after the kernel that is running."""
        self._is_stopped = True
        # This sends the loop down its slow path, which looks at the flag.
        in_parts = [it for part in list(self.scope.parts.values()) for it in part.all_definitions()]
        for definitions in (self.scope.definitions, *in_parts):
            definitions.pure.clear()
            definitions.binary.clear()

    def clear(self) -> None:
        """Frees every value now. An idle worker might not collect cycles for hours."""
        self.scope = Scope(self._new_definitions(), {}, Order())
        self.scheduler.clear()
        self.receives.clear()

    def cancel(self, notice: pb.Cancel) -> None:
        """From any thread. It reaches a loop at its next turn."""
        self._cancelled[notice.token] = notice.failure
        if len(self._cancelled) > limits.KEPT_CANCELLATIONS:
            del self._cancelled[next(iter(self._cancelled))]
        self.post(functools.partial(self._cancel_parked, notice))

    def _cancel_parked(self, notice: pb.Cancel) -> None:
        self.receives.cancel(notice.token)
        if self.scheduler.cancel(notice.token, notice.failure):
            self._surroundings.report_failure(notice.failure)

    def cancellation(self, tokens: Tokens) -> pb.Failure | None:
        """The failure for what is about to run under these tokens, if any. It is reported, like any other."""
        for token in tokens:
            if failure := self._cancelled.get(token):
                self._surroundings.report_failure(failure)
                return failure
        return None

    def send(self, peer: int, key: Key, value: Delivery) -> None:
        self._surroundings.send(peer, key, value)

    def post(self, action: Callable[[], object]) -> None:
        self._loop.post(action)

    def is_true(self, condition: Any) -> bool:
        return bool(self._surroundings.backend.to_host(condition))

    def _new_definitions(self) -> Definitions:
        return Definitions(self._surroundings, self._budget)

    def run(self, scope: Scope, words: list[int]) -> None:
        """The hot loop. It assumes a pure op whose operands are all there, and leaves the rest to `_run_slowly`."""
        values, find_binary, find_pure = scope.values, scope.definitions.binary.get, scope.definitions.pure.get
        if self._timeline:
            find_binary = find_pure = _NO_DEFINITIONS.get
        at, end = 0, len(words)
        while at < end:
            code = words[at]
            if code < 0:
                at += 1
                if values.pop(-code, None) is None:
                    self._release(scope, -code)
                continue
            count = words[at + 3]
            start, at = at, at + HEADER_WORDS + count
            if count < 0 or at > end:
                raise errors.InvalidArgumentError("The program is cut short")
            try:
                if count == 2 and (definition := find_binary(code)):
                    self.running = definition, monotonic()
                    values[words[start + 2]] = definition.kernel(values[words[at - 2]], values[words[at - 1]])
                    self.ops += 1
                    continue
                if (definition := find_pure(code)) and count in definition.op.operand_counts:
                    self.running = definition, monotonic()
                    values[words[start + 2]] = definition.kernel(*[values[it] for it in words[at - count : at]])
                    self.ops += 1
                    continue
            except Exception:
                pass
            self._run_slowly(scope, words, start, at)

    def _run_slowly(self, scope: Scope, words: list[int], start: int, end: int) -> None:
        if self._is_stopped:
            raise StoppedError
        code, site, result, _, *operands = words[start:end]
        site |= scope.site
        if code in self._built_in:
            self._built_in[code](scope, site, result, operands)
            return
        definition = scope.definitions.all.get(code)
        if definition is None or len(operands) not in definition.op.operand_counts:
            raise errors.InvalidArgumentError(f"The code {code} names no op of {len(operands)} operands")
        values = [scope.look_up(it) for it in operands]
        weight = HEADER_WORDS + len(operands)
        # Operands that are released next are let go of first, so that the kernel may find that it has them alone.
        while definition.overwrite and end < len(words) and words[end] < 0:
            if -words[end] in operands and scope.values.pop(-words[end], None) is None:
                scope.others.pop(-words[end], None)
            end += 1
        tokens = scope.tokens or self._take_tokens()
        if definition.op.stateful:
            outcome = self._run_in_turn(definition, site, values, weight, scope.order, tokens)
        else:
            outcome = self.scheduler.run(functools.partial(self._compute, definition, site), values, weight, tokens)
        if result:
            scope.bind(result, outcome)
        # What is parked waits only for earlier instructions, so this cannot deadlock. A body may run out of turn.
        while self.scheduler.holds_too_much and not scope.salt:
            self.running = None
            self._loop.await_event()

    def _run_in_turn(
        self, definition: Definition, site: int, operands: list[Any], weight: int, order: Order, tokens: Tokens
    ) -> Any:
        """After the previous side effect, whose failure is not this one's concern."""
        previous, answer = order.last, Promise()

        def compute(ready: list[Any]) -> Any:
            return self.cancellation(tokens) or self._compute(definition, site, ready[1:])

        def run_errand(ready: list[Any]) -> None:
            self.errand = definition, monotonic()
            outcome = [self.cancellation(tokens) or self._outcome(definition, site, ready, tokens)]
            ready.clear()  # Before any later op looks for a buffer that nothing holds.
            self.errand = None
            self.post(lambda: self.scheduler.fulfil(answer, outcome.pop()))

        def start(ready: list[Any]) -> None:
            threading.Thread(target=run_errand, args=[ready[1:]], name="eagerly-errand", daemon=True).start()

        if definition.op.subject is Subject.ERRAND:
            self.ops += 1
            self.scheduler.run(start, [previous, *operands], 0, tokens)
            outcome = self.scheduler.run(list.pop, [answer], weight, tokens)
        else:
            outcome = self.scheduler.run(compute, [previous, *operands], weight, tokens)
        # Being cancelled must not let later side effects overtake earlier ones.
        last = self.scheduler.run(list.clear, [previous, outcome], 0) if tokens else outcome
        order.last = last if type(last) is Promise else None
        return outcome

    def _note_tokens(self, _: Scope, __: int, ___: int, operands: list[int]) -> None:
        self._next_tokens = tuple(operands)

    def _take_tokens(self) -> Tokens:
        tokens, self._next_tokens = self._next_tokens, ()
        return tokens

    def _compute(self, definition: Definition, site: int, operands: list[Any]) -> Any:
        if self._is_stopped:
            raise StoppedError
        self.running = definition, monotonic()
        self.ops += 1
        outcome = self._outcome(definition, site, operands)
        return outcome if definition.op.has_result else None

    def _outcome(self, definition: Definition, site: int, operands: list[Any], tokens: Tokens = ()) -> Any:
        types, subject = list(map(type, operands)), definition.op.subject
        if pb.Failure in types:
            return operands[types.index(pb.Failure)]
        began = monotonic()
        try:
            if Cell in types[1:] or (types[:1] == [Cell]) != (subject in (Subject.VARIABLE, Subject.CONTENT)):
                raise TypeError("it was given a variable for a value, or a value for a variable")
            if subject is Subject.CONTENT:
                return operands[0].update(definition.compute, operands[1:])
            return definition.compute(operands)
        except Exception as error:
            return self.cancellation(tokens) or self._fail(
                definition.label, error, site, communicates=subject is Subject.ERRAND and definition.op.name != "call"
            )
        finally:
            if timeline := self._timeline:
                timeline.add(
                    pb.Span.ERRAND if subject is Subject.ERRAND else pb.Span.OP, definition.label, began, site=site
                )

    def _fail(self, what: str, error: Exception, site: int, communicates: bool = False) -> pb.Failure:
        error_class = errors.class_like(error, errors.InternalError)
        if error_class is errors.UnavailableError and not communicates:  # It would read as if this task were.
            error_class = errors.InternalError
        failure = new_failure(error_class(f"{what} failed on {self._task}: {error}"), site)
        failure.is_singular = isinstance(error, np.linalg.LinAlgError)
        self._surroundings.report_failure(failure)
        return failure

    def _release(self, scope: Scope, number: int) -> None:
        if scope.others.pop(number, None) is None and scope is self.scope:
            scope.definitions.remove(number)
            if part := scope.parts.pop(number, None):
                self._part_bytes -= part.size_bytes

    def _send(self, scope: Scope, site: int, result: int, operands: list[int]) -> None:
        peer, source = operands
        if source in scope.values:
            self._deliver(peer, scope.key(result), site, [scope.values[source]])
        else:
            deliver = functools.partial(self._deliver, peer, scope.key(result), site)
            self.scheduler.run(deliver, [scope.look_up(source)], HEADER_WORDS, scope.tokens)

    def _deliver(self, peer: int, key: Key, site: int, operands: list[Any]) -> None:
        began, size_bytes = monotonic(), getattr(operands[0], "nbytes", 0)
        try:
            self._surroundings.send(peer, key, self._surroundings.backend.to_host(operands[0]))
        except Exception as error:
            self._surroundings.send(peer, key, self._fail("A copy", error, site))
        else:
            self.bytes_sent += size_bytes
            if self._timeline:
                self._timeline.add(
                    pb.Span.SEND, "send", began, bytes=size_bytes, peer=peer, call=key[0], transfer=key[1]
                )

    def _receive(self, scope: Scope, site: int, result: int, operands: list[int]) -> None:
        peer, weight = operands
        arrival = self.receives.expect(peer, key := scope.key(result), scope.tokens)
        accept = functools.partial(self._accept, peer, key, site, monotonic())
        scope.bind(result, self.scheduler.run(accept, [arrival], weight, scope.tokens))

    def _accept(self, peer: int, key: Key, site: int, began: float, operands: list[Any]) -> Any:
        (value,) = operands
        if type(value) is pb.Failure:
            self._surroundings.report_failure(value)  # It may have arisen on the way, where nobody reports.
            return value
        self.bytes_received += value.nbytes
        if self._timeline:
            self._timeline.add(
                pb.Span.RECEIVE, "receive", began, bytes=value.nbytes, peer=peer, call=key[0], transfer=key[1]
            )
        try:
            adopted = self._surroundings.backend.adopt(value)
            if self._budget is not None:
                self._budget.accept(value, adopted)
        except MemoryError as error:
            return self._fail("A copy", error, site)
        return adopted

    def _sync(self, scope: Scope, _: int, result: int, operands: list[int]) -> None:
        def answer() -> None:
            stats = pb.Stats(ops=self.ops, bytes_sent=self.bytes_sent, bytes_received=self.bytes_received)
            if operands == [programs.SIZES]:
                values = scope.stored_values()
                stats.tensors, stats.bytes = len(values), MemoryCounter(self._surroundings.backend).add(values)
            elif operands == [programs.VARIABLES]:
                for (run, name), cell in self._surroundings.variables.cells.copy().items():
                    if run == self._surroundings.run:
                        stats.variables[name].CopyFrom(header_for(cell.spec.dtype, cell.spec.shape))
            elif operands == [programs.START_TIMELINE]:
                self._timeline, stats.now = Timeline(), monotonic()
            elif operands == [programs.END_TIMELINE] and self._timeline:
                self._timeline.write_into(stats)
                self._timeline = None
            self._surroundings.send(CLIENT, (0, result), stats)

        self.scheduler.after_all(answer)
