"""The meaning of each instruction."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from eagerly_core import errors
from eagerly_core.execution import programs
from eagerly_core.execution.programs import CALL, CLIENT, HEADER_WORDS, RECEIVE, SEND, SYNC
from eagerly_core.execution.transfers import Delivery, Key, new_failure
from eagerly_protos import worker_pb2 as pb
from eagerly_server.engine.jobs import Promise, Scheduler
from eagerly_server.engine.receives import Receives
from eagerly_server.engine.scopes import Definition, Definitions, Part, Scope


class Surroundings(Protocol):
    """What the engine needs from outside. No method may block."""

    def send(self, peer: int, key: Key, value: Delivery) -> None: ...

    def report_failure(self, failure: pb.Failure) -> None: ...

    def report_finished(self, weight: int) -> None: ...


class StoppedError(Exception):
    """Ends a batch whose context has closed."""


class Interpreter:
    def __init__(self, task: str, surroundings: Surroundings) -> None:
        self._task = task
        self._surroundings = surroundings
        self.scheduler = Scheduler()
        self.receives = Receives(self.scheduler)
        self._scope = Scope(Definitions())
        self._parts: dict[int, Part] = {}
        self._last_effect: Any = None
        self._is_stopped = False
        self._ops = self._bytes_sent = self._bytes_received = 0
        self._built_in: dict[int, Callable[[Scope, int, int, list[int]], None]] = {
            SEND: self._send,
            RECEIVE: self._receive,
            CALL: self._call,
            SYNC: self._sync,
        }

    def run_batch(self, batch: pb.Batch) -> None:
        scope, program = self._scope, batch.program
        scope.definitions.add(program.definitions)
        for part in batch.parts:
            self._parts[part.id] = Part(part)
        if program.literals:  # They overwrite those of earlier batches, which parked jobs have already looked up.
            scope.values.update(programs.unpack_literals(program))
        self._run(scope, programs.unpack_words(program))

    def stop(self) -> None:
        """From any thread. Takes effect after the kernel that is running."""
        self._is_stopped = True
        self._scope.definitions.pure.clear()  # Sends the loop down its slow path, which looks at the flag.

    def clear(self) -> None:
        """Frees every value now. An idle worker might not collect cycles for hours."""
        self._scope, self._last_effect = Scope(Definitions()), None
        self.scheduler.clear()
        self.receives.clear()

    def _run(self, scope: Scope, words: list[int]) -> None:
        """The hot loop. It assumes a pure op whose operands are all there, and leaves the rest to `_run_slowly`."""
        values, kernels = scope.values, scope.definitions.pure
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
            if code in kernels:
                try:
                    if count == 2:
                        values[words[start + 2]] = kernels[code](values[words[at - 2]], values[words[at - 1]])
                    else:
                        values[words[start + 2]] = kernels[code](*[values[it] for it in words[at - count : at]])
                    self._ops += 1
                    continue
                except Exception:
                    pass
            self._run_slowly(scope, code, words[start + 1], words[start + 2], words[at - count : at])

    def _run_slowly(self, scope: Scope, code: int, site: int, result: int, operands: list[int]) -> None:
        if self._is_stopped:
            raise StoppedError
        if code in self._built_in:
            self._built_in[code](scope, site, result, operands)
            return
        definition = scope.definitions.all[code]
        values = [scope.look_up(it) for it in operands]
        weight = HEADER_WORDS + len(operands)
        if definition.op.stateful:
            action = functools.partial(self._compute_in_turn, definition, site)
            outcome = self._last_effect = self.scheduler.run(action, [self._last_effect, *values], weight)
            if type(outcome) is not Promise:
                self._last_effect = None
        else:
            outcome = self.scheduler.run(functools.partial(self._compute, definition, site), values, weight)
        if result:
            scope.bind(result, outcome)

    def _compute_in_turn(self, definition: Definition, site: int, _earlier_effect: Any, *operands: Any) -> Any:
        return self._compute(definition, site, *operands)

    def _compute(self, definition: Definition, site: int, *operands: Any) -> Any:
        for operand in operands:
            if type(operand) is pb.Failure:
                return operand
        if self._is_stopped:
            raise StoppedError
        try:
            self._ops += 1
            return definition.kernel(*operands)
        except Exception as error:
            return self._fail(definition.op.name, error, site)

    def _fail(self, what: str, error: Exception, site: int) -> pb.Failure:
        failure = new_failure(_error_class(error)(f"{what} failed on {self._task}: {error}"), site)
        self._surroundings.report_failure(failure)
        return failure

    def _release(self, scope: Scope, number: int) -> None:
        if scope.unready.pop(number, None) is None and scope is self._scope:
            scope.definitions.remove(number)
            self._parts.pop(number, None)

    def _send(self, scope: Scope, site: int, result: int, operands: list[int]) -> None:
        peer, source = operands
        if source in scope.values:
            self._deliver(peer, (scope.call, result), site, scope.values[source])
        else:
            deliver = functools.partial(self._deliver, peer, (scope.call, result), site)
            self.scheduler.run(deliver, [scope.look_up(source)], HEADER_WORDS)

    def _deliver(self, peer: int, key: Key, site: int, value: Any) -> None:
        try:
            self._surroundings.send(peer, key, value)
        except MemoryError as error:
            self._surroundings.send(peer, key, self._fail("A copy", error, site))
        else:
            self._bytes_sent += getattr(value, "nbytes", 0)

    def _receive(self, scope: Scope, _: int, result: int, operands: list[int]) -> None:
        peer, weight = operands
        scope.bind(
            result,
            self.scheduler.run(self._accept, [self.receives.expect(peer, (scope.call, result))], weight),
        )

    def _accept(self, value: Any) -> Any:
        if type(value) is pb.Failure:
            self._surroundings.report_failure(value)  # It may have arisen on the way, where nobody reports.
        else:
            self._bytes_received += value.nbytes
        return value

    def _call(self, scope: Scope, _: int, call: int, operands: list[int]) -> None:
        part = self._parts[operands[0]]
        inputs, outputs = operands[1 : 1 + len(part.inputs)], operands[1 + len(part.inputs) :]
        inner = Scope(part.definitions, call)
        inner.values.update(part.literals)
        for ours, theirs in zip(inputs, part.inputs, strict=True):
            inner.bind(theirs, scope.look_up(ours))
        self._run(inner, part.words)
        for ours, theirs in zip(outputs, part.outputs, strict=True):
            scope.bind(ours, inner.look_up(theirs))

    def _sync(self, scope: Scope, _: int, result: int, operands: list[int]) -> None:
        def answer() -> None:
            sizes = scope.sizes_bytes() if operands[0] else []
            stats = pb.Stats(
                tensors=len(sizes),
                bytes=sum(sizes),
                ops=self._ops,
                bytes_sent=self._bytes_sent,
                bytes_received=self._bytes_received,
            )
            self._surroundings.send(CLIENT, (0, result), stats)

        self.scheduler.after_all(answer)


def _error_class(error: Exception) -> type[errors.EagerlyError]:
    if isinstance(error, MemoryError):
        return errors.ResourceExhaustedError
    if isinstance(error, IndexError | OverflowError):
        return errors.OutOfRangeError
    if isinstance(error, ValueError | TypeError):
        return errors.InvalidArgumentError
    return errors.InternalError
