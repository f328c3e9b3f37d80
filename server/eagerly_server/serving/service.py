"""The worker's gRPC methods. A refusal travels as a call's last frame."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator

import grpc

from eagerly_core import errors
from eagerly_core.error_wire import encode_error
from eagerly_core.execution.conversations import Conversation, parse
from eagerly_core.network.protocol import check_protocol
from eagerly_core.text import printable
from eagerly_core.waiting import Deadline
from eagerly_protos.worker_pb2 import Description, Frame, Open, Welcome
from eagerly_server.serving.contexts import WorkerContext
from eagerly_server.serving.worker import Worker

MAX_CONTEXTS = 1024
KEPT_ENDINGS = 4096

_log = logging.getLogger("eagerly.worker")


class Service:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._lock = threading.Lock()
        self._contexts: dict[int, WorkerContext] = {}
        self._endings: dict[int, errors.EagerlyError] = {}
        self._is_stopping = False
        self._past_counters = Counter[str]()

    def stop(self, drain_s: float) -> None:
        with self._lock:
            self._is_stopping = True
        contexts, deadline = list(self._contexts.values()), Deadline(drain_s)
        for context in contexts:
            context.drain(deadline)
        for context in contexts:
            context.end(errors.UnavailableError("the worker was stopped"))

    def execute(self, requests: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            opening = _read_opening(requests)
            context = self._find(opening, client=call.peer())
            yield from self._converse(context, context.conversation, opening, requests, context.note_presence)
        except errors.EagerlyError as error:
            yield _refusal(error)

    def deliver(self, requests: Iterator[bytes], _: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            opening = _read_opening(requests)
            context = self._find(opening)
            yield from self._converse(context, context.inlet(opening), opening, requests, lambda _: None)
        except errors.EagerlyError as error:
            yield _refusal(error)

    def describe(self, _: bytes, __: grpc.ServicerContext) -> bytes:
        return self.description().SerializeToString()

    def figures(self) -> Counter[str]:
        """Counts since the start, and what is cached now."""
        with self._lock:
            return sum(
                (it.engine.counters() + it.engine.cached() for it in self._contexts.values()), self._past_counters
            )

    def description(self) -> Description:
        worker = self._worker
        cells = list(worker.variables.cells.copy().values())
        return Description(
            task=worker.task,
            contexts=[context.describe() for context in list(self._contexts.values())],
            variables=len(cells),
            variable_bytes=sum(cell.nbytes for cell in cells),
            memory_limit=worker.budget.limit_bytes if worker.budget else 0,
        )

    def _find(self, opening: Open, client: str | None = None) -> WorkerContext:
        """Only a client can create a context."""
        number = opening.context
        with self._lock:
            if opening.instance not in (0, self._worker.instance):
                raise errors.AbortedError("it restarted")
            if number in self._endings:
                raise errors.copy(self._endings[number])
            if number not in self._contexts:
                if client is None or opening.instance:
                    raise errors.AbortedError("it no longer has the context")
                self._check_room()
                context = WorkerContext(self._worker, opening.settings, client, lambda why: self._forget(number, why))
                self._contexts[number] = context
                _log.info("The context %016x began, for %s in the run %r", number, client, context.run[:100])
            return self._contexts[number]

    def _check_room(self) -> None:
        if self._is_stopping:
            raise errors.UnavailableError("the worker is stopping")
        if len(self._contexts) >= MAX_CONTEXTS:
            raise errors.ResourceExhaustedError(f"it is at its limit of {MAX_CONTEXTS:,} contexts. Close some")

    def _forget(self, number: int, why: errors.EagerlyError) -> None:
        _log.info("The context %016x ended: %s", number, printable(str(why)))
        with self._lock:
            self._past_counters += self._contexts.pop(number).engine.counters()
            self._endings[number] = why
            if len(self._endings) > KEPT_ENDINGS:
                del self._endings[next(iter(self._endings))]

    def _converse(
        self,
        context: WorkerContext,
        conversation: Conversation,
        opening: Open,
        requests: Iterator[bytes],
        note_presence: Callable[[bool], None],
    ) -> Iterator[bytes]:
        call, received = conversation.begin_call()
        note_presence(True)

        def read() -> None:
            try:
                for data in requests:
                    conversation.receive(call, data)
            except errors.EagerlyError as error:
                context.end(error)
            except grpc.RpcError:
                pass
            finally:
                if conversation.end_call(call):
                    note_presence(False)

        threading.Thread(target=read, name="eagerly-reader", daemon=True).start()
        worker = self._worker
        welcome = Welcome(task=worker.task, devices=worker.devices, instance=worker.instance, received=received)
        yield Frame(welcome=welcome).SerializeToString()
        yield from conversation.outgoing(call, opening.received)
        if context.ending:
            raise errors.copy(context.ending)


def _read_opening(requests: Iterator[bytes]) -> Open:
    try:
        opening = parse(next(requests, b"")).open
    except grpc.RpcError:
        raise errors.InvalidArgumentError("The call did not begin with `open`") from None
    check_protocol(opening.protocol)
    return opening


def _refusal(error: errors.EagerlyError) -> bytes:
    return Frame(refusal=encode_error(error)).SerializeToString()
