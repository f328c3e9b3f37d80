"""Serves one *stream*, which is one connection of an agent (a client of the coordinator).

The handler passes the agent's requests to the service, and writes the service's replies back.
"""

import contextlib

from google.protobuf.message import DecodeError

from eagerly_coordination.machine.effects import StreamId
from eagerly_coordination.serving.reply_queue import ReplyQueue
from eagerly_coordination.serving.service import CoordinatorService
from eagerly_core import errors
from eagerly_core.transport.comm import Comm, CommHandler
from eagerly_protos.coordination_pb2 import Hello, Requests


async def serve_agent(service: CoordinatorService, comm: Comm) -> None:
    """Serve a call of the `Attach` RPC until the agent disconnects or the service ends the stream."""
    with contextlib.closing(_AgentHandler(service, comm)) as handler, contextlib.suppress(errors.EagerlyError):
        await comm.run(handler)


class _AgentHandler(CommHandler):
    """Connects one `Comm` to the service. All methods run on the I/O thread, since only it flushes this comm."""

    def __init__(self, service: CoordinatorService, comm: Comm) -> None:
        self._service, self._comm = service, comm
        self._replies = ReplyQueue(comm.flush)
        self._stream: StreamId | None = None
        self._is_paused = False

    def frame_received(self, frame: bytes, payload_size: int) -> None:
        if self._replies.has_ended:
            return
        try:
            message = Requests.FromString(frame)
            if self._comm.is_read_only:
                self._receive_read_only(message)
            else:
                self._stream = self._stream or self._service.connect(message.hello, self._replies)
                self._service.receive(self._stream, message)
        except DecodeError:
            self._replies.end_with_error(
                errors.InvalidArgumentError("The coordinator cannot decode this agent's message.")
            )
        except errors.EagerlyError as error:
            self._replies.end_with_error(error)
        if self._replies.needs_backpressure:
            self._is_paused = True
            self._comm.set_reading(False)

    def next_frame(self) -> bytes:
        frame = self._replies.take()
        if not frame and self._replies.has_ended:
            self._comm.stop()
        elif self._is_paused and not self._replies.needs_backpressure:
            self._is_paused = False
            self._comm.set_reading(True)
        return frame

    def close(self) -> None:
        self._replies.close()
        if self._stream is not None:
            self._service.disconnect(self._stream, is_forced=self._comm.is_token_withdrawn)

    def _receive_read_only(self, message: Requests) -> None:
        if self._stream is None:
            self._stream = self._service.connect_read_only(message.hello, self._replies)
            self._read_only_hello = Hello(agent=message.hello.agent, run=message.hello.run)
        self._service.receive_read_only(self._stream, self._read_only_hello, message)
