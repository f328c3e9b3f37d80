"""The worker's methods. A refusal travels as a call's last frame."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator

import grpc

from eagerly_core import errors
from eagerly_core.error_wire import encode_error
from eagerly_core.execution import EXECUTE
from eagerly_core.execution.conversations import Conversation, parse
from eagerly_core.network.outbox import Bulk, Outbox, Sender
from eagerly_core.network.protocol import check_protocol
from eagerly_core.network.wires import Frames
from eagerly_core.text import printable
from eagerly_core.waiting import Deadline
from eagerly_protos.worker_pb2 import Description, Frame, Open, Welcome
from eagerly_server.engine.memory import MemoryCounter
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

    def converse(self, method: str, frames: Frames, client: str, hang_up: Callable[[], object] = bool) -> Sender:
        """One call of Execute or Deliver, on either kind of link."""
        try:
            opening = _read_opening(frames)
            context = self._find(opening, client if method == EXECUTE else None)
            conversation = context.conversation if method == EXECUTE else context.inlet(opening)
        except errors.EagerlyError as error:
            frames.close()
            last_words = [_refusal(error)]
            return Sender(Outbox(), lambda _: last_words.pop() if last_words else None)
        return self._begin_call(context, conversation, opening, frames, hang_up)

    def on_grpc(self, method: str, requests: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        yield from self.converse(method, ((request, None) for request in requests), call.peer())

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
        memory = MemoryCounter(worker.backend)
        variable_bytes = memory.add(cells)  # Named variables go first, so that no context is charged for them.
        return Description(
            task=worker.task,
            contexts=[context.describe(memory) for context in list(self._contexts.values())],
            variables=len(cells),
            variable_bytes=variable_bytes,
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

    def _begin_call(
        self,
        context: WorkerContext,
        conversation: Conversation,
        opening: Open,
        frames: Frames,
        hang_up: Callable[[], object],
    ) -> Sender:
        (call, received), worker = conversation.begin_call(hang_up), self._worker
        note_presence = context.note_presence if conversation is context.conversation else bool
        note_presence(True)
        conversation.resume(call, opening.received)
        welcome = Welcome(task=worker.task, devices=worker.devices, instance=worker.instance, received=received)
        first_words, is_over = [Frame(welcome=welcome).SerializeToString()], False

        def read() -> None:
            try:
                for data, payload in frames:
                    conversation.receive(call, data, payload)
            except errors.EagerlyError as error:
                context.end(error)
            except (grpc.RpcError, OSError):
                pass
            finally:
                frames.close()
                if conversation.end_call(call):
                    note_presence(False)

        def take(only_small: bool) -> bytes | Bulk | None:
            nonlocal is_over
            if first_words or is_over:
                return None if is_over or only_small else first_words.pop()
            try:
                frame, why = conversation.take(call, only_small), context.ending
            except errors.EagerlyError as error:
                frame, why = None, error
            is_over = frame is None and not only_small
            return _refusal(why) if is_over and why else frame

        threading.Thread(target=read, name="eagerly-reader", daemon=True).start()
        return Sender(conversation.outbox, take)


def _read_opening(frames: Frames) -> Open:
    try:
        opening = parse(next(frames, (b"", None))[0]).open
    except (grpc.RpcError, OSError):
        raise errors.InvalidArgumentError("The call did not begin with `open`") from None
    check_protocol(opening.protocol)
    return opening


def _refusal(error: errors.EagerlyError) -> bytes:
    return Frame(refusal=encode_error(error)).SerializeToString()
