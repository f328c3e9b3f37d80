"""An agent that calls the service directly, for the JAX and TensorFlow protocols that `compat/` translates.

An agent is a client of the coordinator, and a *stream* is one connection of an agent. Each request has a number, which
its replies repeat. A reply with the number 0 concerns the stream itself: it accepts the agent, or ends the stream.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable
from typing import TypeVar

from eagerly_coordination.agent import requests
from eagerly_coordination.agent.requests import AgentRequest
from eagerly_coordination.serving.service import CoordinatorService
from eagerly_core import errors
from eagerly_core.error_wire import decode_error, encode_error
from eagerly_core.network.protocol import PROTOCOL
from eagerly_protos.coordination_pb2 import Hello, Reply, Request, Requests

T = TypeVar("T")

ID_PREFIX = "stock-"  # The start of the id of every in-process agent. These ids are stored, so it must not change.


class InProcessAgent:
    """An agent with a single stream, which never reconnects. Only the coordinator's event loop may use it.

    Args:
        service: The service to connect to.
        hello: The agent's run, task and jobs. The constructor fills in its id, attempt and protocol.
        on_end: Scheduled on the event loop once, after the agent has ended.

    Attributes:
        end_reason: The error that ended the agent, or None while it is connected.
    """

    def __init__(self, service: CoordinatorService, hello: Hello, on_end: Callable[[], object] = lambda: None) -> None:
        hello.protocol, hello.agent, hello.attempt = PROTOCOL, ID_PREFIX + secrets.token_hex(16), 1
        self.end_reason: errors.EagerlyError | None = None
        self._service = service
        self._on_end = on_end
        self._numbers = itertools.count(1)
        self._listeners: dict[int, Callable[[Reply], object]] = {}
        self._parts: dict[int, Reply] = {}  # The parts so far of each long reply, merged.
        # The coordinator keeps its reply to a write until it is acknowledged. The next request acknowledges these.
        self._received: list[int] = []
        self._stream = service.connect(hello, self)

    async def ask(self, agent_request: AgentRequest[T]) -> T:
        """Send a request and return its result. Cancelling this coroutine withdraws the request's wait."""
        reply_future = asyncio.get_running_loop().create_future()
        if agent_request.deadline is not None and agent_request.deadline.is_finite:
            agent_request.request.timeout = agent_request.deadline.remaining
        number = self.submit(
            agent_request.request, lambda reply: None if reply_future.done() else reply_future.set_result(reply)
        )
        try:
            reply: Reply = await reply_future
        except asyncio.CancelledError:
            with contextlib.suppress(errors.EagerlyError):
                self.submit(Request(end=number), listener=None)
            raise
        finally:
            self._listeners.pop(number, None)
        return agent_request.read(decode_error(reply.error) if reply.HasField("error") else reply)

    def submit(self, request: Request, listener: Callable[[Reply], object] | None) -> int:
        """Send a request and return its number. `listener` receives every reply, and must not call the service."""
        if self.end_reason:
            raise errors.copy(self.end_reason)
        request.number = next(self._numbers)
        if listener is not None:
            self._listeners[request.number] = listener
        received, self._received = self._received, []
        self._service.receive(self._stream, Requests(requests=[request], received=received))
        return request.number

    def leave(self) -> None:
        """Leave the run normally. This does nothing if the agent has already ended."""
        with contextlib.suppress(errors.EagerlyError):
            self.submit(requests.leave(), listener=None)

    def die(self, reason: errors.EagerlyError) -> None:
        """End the agent, and have the state machine declare it dead at once, without waiting for it to reconnect."""
        self._service.disconnect(self._stream, reason)
        self._end(reason)

    def put(self, reply: Reply, pushed: bool = False) -> None:
        """Receive a reply from the service, and pass it to its request's listener once it is complete."""
        if not reply.number:
            if reply.HasField("error"):
                self._end(decode_error(reply.error))
            return
        if earlier := self._parts.pop(reply.number, None):
            reply = Reply(number=reply.number, partial=reply.partial, events=[*earlier.events, *reply.events])
        if reply.remembered:
            self._received.append(reply.number)
        if reply.partial:
            self._parts[reply.number] = reply
        elif listener := self._listeners.get(reply.number):
            listener(reply)

    def _end(self, reason: errors.EagerlyError) -> None:
        """Fail all open requests. The disconnect is deferred, because the service may be in a call to `put`."""
        if self.end_reason is None:
            self.end_reason = reason
            for listener in list(self._listeners.values()):
                listener(Reply(error=encode_error(reason)))
            loop = asyncio.get_running_loop()
            loop.call_soon(self._service.disconnect, self._stream)
            loop.call_soon(self._on_end)
