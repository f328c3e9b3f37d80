"""The replies that wait to be written to one agent's stream."""

import asyncio
from collections import deque

from eagerly_coordination import limits
from eagerly_core.error_wire import encode_error
from eagerly_core.errors import EagerlyError, UnavailableError
from eagerly_protos.coordination_pb2 import Replies, Reply


class Outlet:
    def __init__(self) -> None:
        self._waiting: deque[tuple[bytes, bool]] = deque()
        self._pushed_bytes = 0
        self._ended = False
        self._wanted = asyncio.Event()
        self._emptied = asyncio.Event()

    def put(self, reply: Reply, pushed: bool = False) -> None:
        if self._ended:
            return
        data = Replies(replies=[reply]).SerializeToString()
        self._waiting.append((data, pushed))
        self._ended = reply.number == 0 and reply.HasField("error")
        self._wanted.set()
        if pushed:
            self._pushed_bytes += len(data)
            if self._pushed_bytes > limits.MAX_UNSENT_EVENT_BYTES:
                # The agent will reconnect, ask again for what is dropped here, and learn of any gap.
                self._waiting.clear()
                self.hang_up(UnavailableError("this agent fell too far behind its watches"))

    def hang_up(self, error: EagerlyError) -> None:
        self.put(Reply(error=encode_error(error)))

    def close(self) -> None:
        self._ended = True
        self._wanted.set()

    async def take(self) -> bytes | None:
        """The next message, merged from all that waits, or None once the stream is over."""
        while not self._waiting:
            if self._ended:
                return None
            self._wanted.clear()
            await self._wanted.wait()
        parts, size = [], 0
        while self._waiting and size < limits.PART_BYTES:
            data, pushed = self._waiting.popleft()
            parts.append(data)
            size += len(data)
            self._pushed_bytes -= len(data) * pushed
        self._emptied.set()
        return b"".join(parts)

    async def room(self) -> None:
        """Holds back an agent that asks for more than it reads."""
        while len(self._waiting) > limits.MAX_WAITS_PER_AGENT:
            self._emptied.clear()
            await self._emptied.wait()
