"""The worker's gRPC methods, and its table of contexts.

A *context* is what the worker holds for one client: its tensors, and the engine that runs its instructions.
"""

import asyncio
import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Protocol

from eagerly_core import errors
from eagerly_core.error_wire import encode_error
from eagerly_core.execution.sessions import decode
from eagerly_core.network.protocol import check_protocol
from eagerly_core.text import printable
from eagerly_core.transport import io_loop
from eagerly_core.transport.comm import Comm
from eagerly_core.transport.states import ConnectionFailedError
from eagerly_protos.worker_pb2 import Description, Frame, Open
from eagerly_server.engine.memory import MemoryCounter
from eagerly_server.serving.contexts import WorkerContext
from eagerly_server.serving.worker import Worker

MAX_CONTEXTS = 1024
MAX_END_REASONS = 4096
"""The number of ended contexts whose reason is remembered, so that a client that reconnects can be told why."""

_log = logging.getLogger("eagerly.worker")


class OtherContexts(Protocol):
    """The contexts of the clients of another protocol, which the worker reports and stops together with its own."""

    def counters(self) -> Counter[str]:
        """Return the same counts as `WorkerServicer.counters` does."""

    def describe(self, memory: MemoryCounter) -> Iterator[Description.Context]:
        """Yield what each context holds and is doing. This is called off the I/O thread."""

    def stop(self) -> None:
        """End every context."""


class WorkerServicer:
    """Serves the worker's protocol. The I/O thread owns it."""

    def __init__(self, worker: Worker, others: Sequence[OtherContexts]) -> None:
        self._worker, self._others = worker, others
        self._contexts: dict[int, WorkerContext] = {}
        self._end_reasons: dict[int, errors.EagerlyError] = {}
        self._is_stopping = False
        self._past_counters = Counter[str]()  # The totals of the contexts that have ended.

    async def serve(self, comm: Comm, *, is_client: bool) -> None:
        """Serve one call of `Execute`, from a client, or of `Deliver`, from a worker.

        If the call fails, its last frame carries the error as a `refusal`.
        """
        try:
            opening = decode(await comm.read()).open
            check_protocol(opening.protocol)
            context = self._find_context(opening, comm.peer if is_client else None)
            await (context.serve_client if is_client else context.serve_peer)(comm, opening)
        except ConnectionFailedError:
            pass
        except errors.EagerlyError as error:
            refusal = Frame(refusal=encode_error(error), refusing_instance=self._worker.instance)
            await comm.write(refusal.SerializeToString())

    async def describe(self, _request: bytes, _call: object) -> bytes:
        """Serve the `Describe` method."""
        return (await io_loop.run_blocking(self.description)).SerializeToString()

    async def stop(self, drain_s: float) -> None:
        """Refuse new contexts, give the existing ones `drain_s` seconds to finish their work, and end them."""
        self._is_stopping = True
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(context.drain() for context in self._contexts.values())), drain_s)
        for context in list(self._contexts.values()):
            context.end(errors.UnavailableError("the worker was stopped"))
        for other in self._others:
            other.stop()

    async def counters(self) -> Counter[str]:
        """Return the totals of ops and bytes since the worker started, and the current sizes of its caches."""
        engines = [context.engine for context in self._contexts.values()]
        current = [engine.counters() + engine.cached() for engine in engines]
        return sum([*current, *(other.counters() for other in self._others)], self._past_counters.copy())

    def description(self) -> Description:
        """Return what the worker holds and is doing. This visits every tensor, so call it off the I/O thread."""
        worker = self._worker
        cells = list(worker.variables.cells.copy().values())
        memory = MemoryCounter(worker.backend)
        variable_bytes = memory.add(cells)  # Named variables go first, so that no context is charged for them.
        contexts = [context.describe(memory) for context in list(self._contexts.values())]
        return Description(
            task=worker.task,
            contexts=contexts + [context for other in self._others for context in other.describe(memory)],
            variables=len(cells),
            variable_bytes=variable_bytes,
            memory_limit=worker.budget.limit_bytes if worker.budget else 0,
        )

    def _find_context(self, opening: Open, client: str | None) -> WorkerContext:
        """Return the context that a call names. A client's first call creates it.

        `client` is the caller's address, or None if the caller is another worker, which cannot create a context.
        """
        number = opening.context
        # `instance` is 0 in a first call. A call that resumes gives the id of the worker process that it last reached.
        if opening.instance not in (0, self._worker.instance):
            raise errors.AbortedError("it restarted")  # Clients of the first release recognise this exact text.
        if number in self._end_reasons:
            raise errors.copy(self._end_reasons[number])
        if number not in self._contexts:
            if client is None or opening.instance:
                raise errors.AbortedError("it no longer has the context")
            if self._is_stopping:
                raise errors.UnavailableError("the worker is stopping")
            if len(self._contexts) >= MAX_CONTEXTS:
                raise errors.ResourceExhaustedError(f"it is at its limit of {MAX_CONTEXTS:,} contexts. Close some")
            on_end = functools.partial(self._forget_context, number)
            self._contexts[number] = WorkerContext(self._worker, opening.settings, client, on_end)
            _log.info("The context %016x began, for %s in the run %r", number, client, opening.settings.run[:100])
        return self._contexts[number]

    def _forget_context(self, number: int, reason: errors.EagerlyError) -> None:
        """Remove an ended context, and keep its counters and the reason that it ended."""
        _log.info("The context %016x ended: %s", number, printable(str(reason)))
        self._past_counters += self._contexts.pop(number).engine.counters()
        self._end_reasons[number] = reason
        if len(self._end_reasons) > MAX_END_REASONS:
            del self._end_reasons[next(iter(self._end_reasons))]
