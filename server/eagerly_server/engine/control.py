"""Calls, branches and loops. Each task that takes part runs its own share, and gets the condition like any value.

A share that cannot run, since its condition failed or its call was cancelled, still answers every transfer in it.
"""

from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution.programs import BRANCH, HEADER_WORDS, LOOP, RECEIVE, SEND
from eagerly_core.execution.transfers import Key
from eagerly_protos.worker_pb2 import Failure
from eagerly_server.engine.jobs import Promise, Scheduler, Tokens, settled
from eagerly_server.engine.receives import Receives
from eagerly_server.engine.scopes import Order, Part, Scope

SLICE_S = 0.002
"""How long a loop may keep the engine from its other work."""


class Runner(Protocol):
    scheduler: Scheduler
    receives: Receives

    def run(self, scope: Scope, words: list[int]) -> None: ...

    def send(self, peer: int, key: Key, value: Failure) -> None: ...

    def post(self, action: Callable[[], object]) -> None: ...

    def cancellation(self, tokens: Tokens) -> Failure | None: ...

    def is_true(self, condition: Any) -> bool: ...


def call(runner: Runner, scope: Scope, site: int, number: int, operands: list[int], tokens: Tokens) -> None:
    part = scope.parts.get(operands[0])
    if part is None or scope.call:
        raise InvalidArgumentError("A call names no part, or is itself inside a part")
    inner = Scope(part.definitions, part.bodies, scope.order)
    inner.call, inner.site, inner.tokens = number, site, tokens
    runner.receives.hold(number)
    if tokens and (failure := runner.cancellation(tokens)):
        outputs = _fail(runner, part, inner, failure)
    else:
        outputs = _enter(runner, part, inner, [scope.look_up(it) for it in operands[1 : 1 + len(part.inputs)]])
    runner.receives.let_go(number)
    for ours, value in zip(operands[1 + len(part.inputs) :], outputs, strict=True):
        scope.bind(ours, value)


class _Construct:
    """A branch or a loop that has been issued. What follows sees promises of its outputs and side effects."""

    def __init__(self, runner: Runner, scope: Scope, number: int, bodies: list[int], operands: list[int]) -> None:
        if not scope.call:
            raise InvalidArgumentError("A branch or a loop is outside a part")
        self._runner, self._scope, self._number = runner, scope, number
        self._bodies = [scope.parts[body] for body in bodies]
        self._input_ids, self._output_ids = (
            operands[: len(self._bodies[0].inputs)],
            operands[len(self._bodies[0].inputs) :],
        )
        self._inputs = [scope.look_up(it) for it in self._input_ids]
        self._outputs, self._effects = [Promise() for _ in self._output_ids], Promise()
        self._order = Order()
        runner.receives.hold(scope.call)
        if any(body.has_effects for body in self._bodies):
            self._order.last, scope.order.last = scope.order.last, self._effects

    def _publish(self) -> None:
        self._runner.scheduler.run(list.clear, [self._effects, *self._outputs], HEADER_WORDS)  # For a sync to wait for.
        for number, promise in zip(self._output_ids, self._outputs, strict=True):
            self._scope.bind(number, settled(promise))

    def _failure(self, condition: Any) -> Failure | None:
        return condition if type(condition) is Failure else self._runner.cancellation(self._scope.tokens)

    def _scope_of(self, body: Part, turn: int) -> Scope:
        return self._scope.for_body(body, self._order, self._number, turn)

    def _finish(self, outputs: list[Any]) -> None:
        self._inputs.clear()
        self._runner.receives.let_go(self._scope.call)
        for promise, value in zip([*self._outputs, self._effects], [*outputs, self._order.last], strict=True):
            self._runner.scheduler.forward(promise, value)


class _Branch(_Construct):
    def start(self, condition: Any) -> None:
        self._runner.scheduler.run(self._choose, [condition], 0, self._scope.tokens)
        self._publish()

    def _choose(self, ready: list[Any]) -> None:
        if failure := self._failure(ready[0]):
            outputs, _ = (_fail(self._runner, it, self._scope_of(it, 0), failure) for it in self._bodies)
        else:
            body = self._bodies[not self._runner.is_true(ready[0])]
            outputs = _enter(self._runner, body, self._scope_of(body, 0), self._inputs)
        self._finish(outputs)


class _Loop(_Construct):
    def start(self) -> None:
        self._turn, carried = 0, len(self._bodies[0].outputs)
        state, self._inputs = self._inputs[:carried], self._inputs[carried:]
        self._await(state)
        self._publish()

    def _await(self, state: list[Any]) -> None:
        """A turn begins when all of the last one is done here, so a loop never runs far ahead."""
        state.append(self._order.last)
        self._runner.scheduler.run(self._take_turns, state, 0, self._scope.tokens)

    def _take_turns(self, state: list[Any]) -> None:
        (body,), pause_at = self._bodies, monotonic() + SLICE_S
        state.pop()
        while True:
            scope = self._scope_of(body, self._turn)
            if failure := self._failure(state[0]):
                return self._finish(_fail(self._runner, body, scope, failure)[1:])
            if not self._runner.is_true(state[0]):
                return self._finish(state[1:])
            state += self._inputs
            state = _enter(self._runner, body, scope, state)
            self._turn += 1
            if Promise in map(type, [*state, settled(self._order.last)]) or monotonic() > pause_at:
                return self._runner.post(lambda: self._await(state))  # noqa: B023


def branch(runner: Runner, scope: Scope, _: int, number: int, operands: list[int]) -> None:
    _Branch(runner, scope, number, operands[:2], operands[3:]).start(scope.look_up(operands[2]))


def loop(runner: Runner, scope: Scope, _: int, number: int, operands: list[int]) -> None:
    _Loop(runner, scope, number, operands[:1], operands[1:]).start()


def _enter(runner: Runner, part: Part, scope: Scope, inputs: list[Any]) -> list[Any]:
    """It empties the list, so that the part may find that it has an input alone."""
    scope.values.update(part.literals)
    for number in reversed(part.inputs):
        scope.bind(number, settled(inputs.pop()))
    runner.run(scope, part.words)
    return [scope.look_up(number) for number in part.outputs]


def _fail(runner: Runner, part: Part, scope: Scope, failure: Failure) -> list[Any]:
    for code, result, operands in part.instructions():
        if code == SEND:
            runner.send(operands[0], scope.key(result), failure)
        elif code == RECEIVE:
            runner.receives.decline(scope.key(result))
        elif code in (BRANCH, LOOP):
            for body in (part.bodies[it] for it in operands[: 2 if code == BRANCH else 1]):
                _fail(runner, body, scope.for_body(body, scope.order, result, 0), failure)
    return [failure] * len(part.outputs)
