"""Function calls, branches and loops.

A *partition* is the piece of a function, or of a branch or loop body, that runs on one task.
Each task runs its own partition, and receives the condition like any other value. A partition that cannot run, because
its condition failed or its call was cancelled, still sends the failure in place of every value that it would have sent,
so that no other task waits for it.

Nothing here executes a partition's instructions. Entering a partition pushes a frame on the engine's stack, and the
engine executes that frame. `eagerly_core.execution.programs` gives the operands of CALL, BRANCH and LOOP.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution.programs import BRANCH, HEADER_WORDS, LOOP, RECEIVE, SEND
from eagerly_protos.worker_pb2 import Failure
from eagerly_server.engine import limits
from eagerly_server.engine.host import EngineHost
from eagerly_server.engine.jobs import Promise, Scheduler, Tokens, settled
from eagerly_server.engine.rendezvous import Rendezvous
from eagerly_server.engine.scopes import EffectOrder, ExecutionFrame, LoadedPartition, ValueScope


class Runner(Protocol):
    """The members of `Interpreter` that control flow uses."""

    host: EngineHost
    clock: Callable[[], float]
    scheduler: Scheduler
    rendezvous: Rendezvous
    frames: list[ExecutionFrame]
    paused_loops: deque[Callable[[], object]]

    def cancellation(self, tokens: Tokens) -> Failure | None:
        """Return the failure of the first of these tokens that was cancelled, if any."""


def call(runner: Runner, scope: ValueScope, location: int, number: int, operands: list[int]) -> None:
    """Execute a CALL instruction. Its outputs are bound when the frame of the called partition exits."""
    partition = scope.partitions.get(operands[0])
    if partition is None or scope.call:
        raise InvalidArgumentError("A call names no partition, or is itself inside a partition")
    inner = ValueScope(partition.definitions, partition.bodies, scope.order)
    inner.call, inner.location, inner.tokens = number, location, scope.take_tokens()
    first_output = 1 + len(partition.inputs)  # The operands are the partition, its inputs, and the ids for its outputs.

    def bind_outputs(outputs: list[Any]) -> None:
        runner.rendezvous.release(number)
        for output_id, value in zip(operands[first_output:], outputs, strict=True):
            scope.bind(output_id, value)

    runner.rendezvous.hold(number)
    _enter(runner, partition, inner, list(map(scope.look_up, operands[1:first_output])), bind_outputs)


def branch(runner: Runner, scope: ValueScope, _location: int, number: int, operands: list[int]) -> None:
    """Execute a BRANCH instruction."""
    _Branch(runner, scope, number, bodies=operands[:2], operands=operands[3:]).start(scope.look_up(operands[2]))


def loop(runner: Runner, scope: ValueScope, _location: int, number: int, operands: list[int]) -> None:
    """Execute a LOOP instruction."""
    _Loop(runner, scope, number, bodies=operands[:1], operands=operands[1:]).start()


def skip(
    runner: Runner, partition: LoadedPartition, scope: ValueScope, failure: Failure, position: int = 0
) -> list[Any]:
    """Fail the partition's transfers from this position on, without running it. Return a failure for each output."""
    for code, result, operands in partition.instructions(position):
        if code == SEND:
            runner.host.send(operands[0], scope.key(result), failure)
        elif code == RECEIVE:
            runner.rendezvous.decline(scope.key(result))
        elif code in (BRANCH, LOOP):
            for body in map(partition.bodies.__getitem__, operands[: 2 if code == BRANCH else 1]):
                skip(runner, body, scope.for_body(body, scope.order, construct=result, iteration=0), failure)
    return [failure] * len(partition.outputs)


def _enter(
    runner: Runner,
    partition: LoadedPartition,
    scope: ValueScope,
    inputs: list[Any],
    on_exit: Callable[[list[Any]], None],
) -> None:
    """Push a frame for the partition. This empties `inputs`, so that a kernel can overwrite an unshared input."""
    scope.values.update(partition.literals)
    for number in reversed(partition.inputs):
        scope.bind(number, settled(inputs.pop()))
    runner.frames.append(ExecutionFrame(scope, partition.words, partition, on_exit))


class _Construct:
    """A branch or a loop that has been issued.

    The enclosing frame continues as soon as the construct finishes or has to wait. In the second case the instructions
    that follow see promises of its outputs, and their side effects wait for all of the construct's own.

    `bodies` names the body partitions. `operands` holds the ids of the inputs, followed by those of the outputs.
    """

    def __init__(self, runner: Runner, scope: ValueScope, number: int, bodies: list[int], operands: list[int]) -> None:
        if not scope.call:
            raise InvalidArgumentError("A branch or a loop is outside a partition")
        self._runner, self._scope, self._number = runner, scope, number
        self._bodies = [scope.partitions[body] for body in bodies]
        input_count = len(self._bodies[0].inputs)
        self._inputs, self._output_ids = list(map(scope.look_up, operands[:input_count])), operands[input_count:]
        self._outputs, self._effects = [Promise() for _ in self._output_ids], Promise()
        self._order, self._is_published = EffectOrder(), False
        runner.rendezvous.hold(scope.call)
        if any(body.has_effects for body in self._bodies):
            # The bodies' side effects follow the earlier ones, and later ones wait for the promise `_effects`.
            self._order.last, scope.order.last = scope.order.last, self._effects

    def _when_ready(self, action: Callable[[list[Any]], None], operands: list[Any]) -> None:
        if type(self._runner.scheduler.run(action, operands, cost=0, tokens=self._scope.tokens)) is Promise:
            self._publish()

    def _publish(self) -> None:
        """Bind the outputs in the enclosing scope, once, before its frame continues."""
        if not self._is_published:
            self._is_published = True
            # This job does nothing. While it waits for the construct, a SYNC waits too and the engine is not idle.
            self._runner.scheduler.run(list.clear, [self._effects, *self._outputs], cost=HEADER_WORDS)
            for number, promise in zip(self._output_ids, self._outputs, strict=True):
                self._scope.bind(number, settled(promise))

    def _failure(self, condition: Any) -> Failure | None:
        return condition if type(condition) is Failure else self._runner.cancellation(self._scope.tokens)

    def _is_true(self, condition: Any) -> bool:
        return bool(self._runner.host.backend.to_host(condition))

    def _scope_of(self, body: LoadedPartition, iteration: int = 0) -> ValueScope:
        return self._scope.for_body(body, self._order, self._number, iteration)

    def _finish(self, outputs: list[Any]) -> None:
        self._inputs.clear()
        self._runner.rendezvous.release(self._scope.call)
        for promise, value in zip([*self._outputs, self._effects], [*outputs, self._order.last], strict=True):
            self._runner.scheduler.forward(promise, value)
        self._publish()


class _Branch(_Construct):
    """Runs one of two bodies, once the condition exists."""

    def start(self, condition: Any) -> None:
        self._when_ready(self._choose, [condition])

    def _choose(self, ready: list[Any]) -> None:
        if failure := self._failure(ready[0]):
            # Both bodies are skipped. They have the same number of outputs, so either list of failures will do.
            outputs, _ = (skip(self._runner, body, self._scope_of(body), failure) for body in self._bodies)
            self._finish(outputs)
        else:
            body = self._bodies[0 if self._is_true(ready[0]) else 1]
            _enter(self._runner, body, self._scope_of(body), self._inputs, self._finish)


class _Loop(_Construct):
    """Runs a body while its condition holds. The state is the condition, followed by the loop's variables.

    An iteration begins only when the state and side effects of the previous one exist, so a loop never runs far ahead.
    """

    def start(self) -> None:
        self._iteration, state_length = 0, len(self._bodies[0].outputs)
        state, self._inputs = self._inputs[:state_length], self._inputs[state_length:]
        self._await_state(state)

    def _await_state(self, state: list[Any]) -> None:
        state.append(self._order.last)  # This makes the job wait for the side effects too. `_resume` removes it.
        self._when_ready(self._resume, state)

    def _resume(self, state: list[Any]) -> None:
        state.pop()
        self._pause_at = self._runner.clock() + limits.STEP_S
        self._begin_iteration(state)

    def _begin_iteration(self, state: list[Any]) -> None:
        (body,) = self._bodies
        scope = self._scope_of(body, self._iteration)
        if failure := self._failure(state[0]):
            self._finish(skip(self._runner, body, scope, failure)[1:])
        elif self._is_true(state[0]):
            state += self._inputs
            _enter(self._runner, body, scope, state, self._end_iteration)
        else:
            self._finish(state[1:])

    def _end_iteration(self, state: list[Any]) -> None:
        self._iteration += 1
        if Promise in map(type, [*state, settled(self._order.last)]) or self._runner.clock() > self._pause_at:
            self._runner.paused_loops.append(lambda: self._await_state(state))
            self._publish()
        else:
            self._begin_iteration(state)
