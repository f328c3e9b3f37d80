"""What a worker holds for one client: an engine with its thread, and the way back."""

import functools
import threading
from collections.abc import Callable, Iterator

from eagerly_core import errors
from eagerly_core.execution.programs import CLIENT
from eagerly_core.execution.transfers import Delivery, Inbox, Key, frames_for
from eagerly_core.network.outbox import Outbox
from eagerly_core.network.security import Credentials
from eagerly_protos.worker_pb2 import Failure, Frame
from eagerly_server.engine.engine import Engine
from eagerly_server.serving.peers import Peers


class WorkerContext:
    def __init__(self, task: str, credentials: Credentials) -> None:
        self.outbox = Outbox()
        self.on_close: set[Callable[[], object]] = set()
        self.refusal: errors.EagerlyError | None = None
        self._peers = Peers(task, credentials, lambda broken: self.tell(Frame(broken_links=[broken])))
        self._engine: Engine | None = Engine(task, self)
        threading.Thread(target=self._work, args=(self._engine,), name="eagerly-engine", daemon=True).start()

    def read(self, source: int, frames: Iterator[Frame]) -> None:
        """Takes all that comes from the client or from a peer. It never waits for the engine."""
        inbox = Inbox(functools.partial(self._arrive, source))
        for frame in frames:
            engine = self._engine
            if engine is None:
                return
            # Tensors go first, so that the receives in the same frame need not park.
            inbox.take(frame.chunks)
            for notice in frame.abandons:
                engine.abandon(notice)
            for batch in frame.batches:
                for peer in batch.peers:
                    self._peers.introduce(peer)
                engine.submit(batch)

    def close(self, refusal: errors.EagerlyError | None = None) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            self.refusal = refusal
            engine.stop()
            self._peers.close()
            self.outbox.close()
            for action in list(self.on_close):
                action()

    def tell(self, frame: Frame) -> None:
        self.outbox.put(frame.SerializeToString())

    def send(self, peer: int, key: Key, value: Delivery) -> None:
        if peer == CLIENT:
            self.outbox.put(frames_for(key, value))
        else:
            self._peers.send(peer, frames_for(key, value))

    def report_failure(self, failure: Failure) -> None:
        self.tell(Frame(failures=[failure]))

    def report_finished(self, weight: int) -> None:
        self.tell(Frame(finished=weight))

    def _arrive(self, source: int, key: Key, value: Delivery) -> None:
        if engine := self._engine:
            engine.arrive(source, key, value)

    def _work(self, engine: Engine) -> None:
        try:
            engine.serve()
        except errors.EagerlyError as error:
            self.close(error)
        except Exception as error:
            self.close(errors.InvalidArgumentError(f"The client sent a malformed program ({error!r})"))
