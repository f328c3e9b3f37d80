"""The worker's two gRPC methods."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Iterator
from typing import NoReturn

import grpc
from google.protobuf.message import DecodeError

from eagerly_core import errors
from eagerly_core.execution.programs import CLIENT
from eagerly_core.network.protocol import check_protocol
from eagerly_core.network.security import Credentials
from eagerly_protos.worker_pb2 import Frame, Open, Welcome
from eagerly_server.serving.contexts import WorkerContext

MAX_STATUS_CHARACTERS = 1000

_log = logging.getLogger("eagerly.worker")


class Service:
    def __init__(self, welcome: Welcome, credentials: Credentials) -> None:
        self._welcome = welcome
        self._credentials = credentials
        self._contexts: dict[int, WorkerContext] = {}

    def stop(self) -> None:
        for context in list(self._contexts.values()):
            context.close(errors.UnavailableError("the worker was stopped"))

    def execute(self, requests: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        with _refusing(call):
            opening, frames = _opened(requests)
            number = opening.context
            context = WorkerContext(self._welcome.task, self._credentials)
            if self._contexts.setdefault(number, context) is not context:
                context.close()
                raise errors.AlreadyExistsError(f"The context {number:x} exists already")

        def serve_client() -> None:
            try:
                context.read(CLIENT, frames)
            except errors.EagerlyError as error:
                context.close(error)
            finally:
                context.close()
                del self._contexts[number]

        context.tell(Frame(welcome=self._welcome))
        threading.Thread(target=serve_client, name="eagerly-reader", daemon=True).start()
        yield from context.outbox
        if context.refusal:
            _refuse(call, context.refusal)

    def deliver(self, requests: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        with _refusing(call):
            opening, frames = _opened(requests)
            if context := self._contexts.get(opening.context):
                context.on_close.add(call.cancel)
                context.read(opening.source, frames)
                context.on_close.discard(call.cancel)
                return iter(())
            raise errors.AbortedError("it no longer has this client's context")


def _frames(requests: Iterator[bytes]) -> Iterator[Frame]:
    try:
        yield from map(Frame.FromString, requests)
    except grpc.RpcError:
        return
    except DecodeError:
        raise errors.InvalidArgumentError("The worker cannot decode a frame") from None


def _opened(requests: Iterator[bytes]) -> tuple[Open, Iterator[Frame]]:
    """How the stream opens, and all of its frames, since more may be merged into the first."""
    frames = _frames(requests)
    first = next(frames, Frame())
    check_protocol(first.open.protocol)
    return first.open, itertools.chain([first], frames)


@contextlib.contextmanager
def _refusing(call: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except errors.EagerlyError as error:
        _refuse(call, error)


def _refuse(call: grpc.ServicerContext, error: errors.EagerlyError) -> NoReturn:
    _log.info("Refused %s: %s", call.peer(), error)
    call.abort(error.code, str(error)[:MAX_STATUS_CHARACTERS])
