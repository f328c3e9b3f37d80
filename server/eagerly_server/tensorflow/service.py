"""TensorFlow's EagerService, the two methods of its WorkerService that eager clients use, and the table of contexts.

A *context* holds one client's tensors and functions on this task. The *I/O thread* runs the asyncio loop that serves
every request.
"""

import asyncio
import functools
import logging
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NoReturn

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from eagerly_core import errors
from eagerly_core.cluster.names import TaskName
from eagerly_core.files.urls import Roots
from eagerly_core.text import printable
from eagerly_core.transport import io_loop
from eagerly_core.transport.listener import OpenService
from eagerly_protos import tensorflow_eager_pb2 as pb
from eagerly_protos.worker_pb2 import Description
from eagerly_server.engine.budgets import Budget
from eagerly_server.engine.memory import MemoryCounter
from eagerly_server.tensorflow import refusals
from eagerly_server.tensorflow.contexts import EagerContext, TaskResources
from eagerly_server.tensorflow.peers import EAGER_SERVICE, WORKER_SERVICE
from eagerly_server.tensorflow.rendezvous import DEAD, DEFAULT_TIMEOUT_S, StepTables, TransferWatch, describe_key
from eagerly_server.tensorflow.running import KernelRunner
from eagerly_server.tensorflow.tensors import MAX_MESSAGE_BYTES, write_tensor
from eagerly_server.tensorflow.variables import ResourceVariable

MAX_CONTEXTS = 1024
DEFAULT_KEEP_ALIVE_S = 600.0
MAX_ERROR_BYTES = 2000  # An error travels in a header, where a byte can take three. Clients cap headers at 8 KiB.

_SWEEP_S = 1.0
_DEVICE_MEMORY_BYTES = 256 << 20  # TensorFlow's own CPU devices report this, and nothing enforces it.

_log = logging.getLogger("eagerly.worker")

_Call = grpc.aio.ServicerContext[Any, Any]


class TensorFlowWorkerService(OpenService):
    """Serves TensorFlow's clients. Create and use it on the I/O thread.

    Args:
        task: This task's name.
        devices: The task's devices, such as "CPU:0". Only the CPUs are offered.
        budget: The worker's memory limit, if it has one.
        data_roots: The locations that checkpoint ops may read and write.
        timeout_s: How long a transfer may wait, or 0 for the default.
    """

    prefix = "/tensorflow."
    max_message_bytes = MAX_MESSAGE_BYTES

    def __init__(
        self, task: str, devices: Sequence[str], budget: Budget | None, data_roots: Roots, timeout_s: float
    ) -> None:
        job, index = TaskName.parse(task)
        name = f"/job:{job}/replica:0/task:{index}"
        watch = TransferWatch(name, timeout_s or DEFAULT_TIMEOUT_S)
        self._resources = TaskResources(name, data_roots, KernelRunner(name, budget), StepTables(watch), watch)
        self._incarnation = secrets.randbits(64) | 1  # TensorFlow treats an incarnation of 0 as invalid.
        self._devices = [
            pb.DeviceAttributes(
                name=f"{name}/device:{device}",
                device_type="CPU",
                memory_limit=_DEVICE_MEMORY_BYTES,
                incarnation=self._incarnation,
            )
            for device in devices
            if device.startswith("CPU:")
        ]
        self._contexts: dict[int, EagerContext] = {}
        self._idle_streams: set[asyncio.Task[Any] | None] = set()  # The streams that are waiting for a request.
        self._is_stopped = False
        self._past_counters = Counter[str]()  # The totals of the contexts that have ended, and the bytes sent.
        self._handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            f"/{WORKER_SERVICE}/GetStatus": _unary(self._get_status, pb.Empty),
            f"/{WORKER_SERVICE}/RecvTensor": _unary(self._recv_tensor, pb.RecvTensorRequest),
            f"/{EAGER_SERVICE}/CreateContext": _unary(self._create_context, pb.CreateContextRequest),
            f"/{EAGER_SERVICE}/UpdateContext": _unary(self._update_context, pb.UpdateContextRequest),
            f"/{EAGER_SERVICE}/KeepAlive": _unary(self._keep_alive, pb.ContextRequest),
            f"/{EAGER_SERVICE}/WaitQueueDone": _unary(self._wait_queue_done, pb.ContextRequest),
            f"/{EAGER_SERVICE}/CloseContext": _unary(self._close_context, pb.CloseContextRequest),
            f"/{EAGER_SERVICE}/Enqueue": _unary(self._enqueue, pb.EnqueueRequest),
            f"/{EAGER_SERVICE}/RunComponentFunction": _unary(self._run_component, pb.RunComponentFunctionRequest),
            f"/{EAGER_SERVICE}/StreamingEnqueue": grpc.stream_stream_rpc_method_handler(self._stream),
        }
        self._sweeping = io_loop.spawn(self._sweep())

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        """Return the handler of a call, or None if the method is not one of TensorFlow's. gRPC calls this."""
        method = handler_call_details.method
        if method in self._handlers or not method.startswith(self.prefix):
            return self._handlers.get(method)
        return grpc.stream_stream_rpc_method_handler(functools.partial(_refuse, method))

    def stop(self) -> None:
        """End every context and every open call, so that the gRPC server has none to wait for."""
        self._is_stopped = True
        self._sweeping.cancel()
        for stream in filter(None, self._idle_streams):
            stream.cancel()
        for context in list(self._contexts.values()):
            self._end(context, "the worker was stopped")
        self._resources.steps.remove_all("the worker was stopped")

    def counters(self) -> Counter[str]:
        """Return the totals of ops and bytes since the worker started, and the current sizes of the caches."""
        current = (_counters_of(context) + context.cache_sizes for context in self._contexts.values())
        return sum(current, self._past_counters + Counter(ops=self._resources.runner.op_count))

    def describe(self, memory: MemoryCounter) -> Iterator[Description.Context]:
        """Yield what each context holds and is doing. This only reads copies, so any thread may call it."""
        for context in list(self._contexts.values()):
            values = [*context.handles.copy().values(), *context.environment.shared_variables.copy().values()]
            arrays = [value.array if isinstance(value, ResourceVariable) else value for value in values]
            now = time.monotonic()
            op, began = next(iter(context.running.copy().values()), ("", now))
            yield Description.Context(
                client=f"{context.client} (TensorFlow)",
                connected=True,
                tensors=len(values),
                bytes=memory.add(arrays),
                op=op,
                op_age=now - began,
            )

    async def _get_status(self, _request: pb.Empty, _call: _Call) -> Message:
        return pb.DeviceList(devices=self._devices)

    async def _create_context(self, request: pb.CreateContextRequest, call: _Call) -> Message:
        expected = f"/job:{request.server_def.job_name}/replica:0/task:{request.server_def.task_index}"
        if expected != self._resources.task:
            raise errors.InvalidArgumentError(
                f"The client's cluster lists this address as {expected[:200]}, but it is that of "
                f"{self._resources.task}."
            )
        for context in list(self._contexts.values()):
            if context.id == request.context_id or request.clear_existing_contexts:
                self._end(context, "a client replaced it")
        if len(self._contexts) >= MAX_CONTEXTS:
            raise errors.ResourceExhaustedError(f"This task is at its limit of {MAX_CONTEXTS:,} TensorFlow contexts.")
        keep_alive_s = request.keep_alive_secs if request.keep_alive_secs > 0 else DEFAULT_KEEP_ALIVE_S
        context = EagerContext(request.context_id, call.peer(), keep_alive_s, self._resources)
        context.view_id = request.context_view_id
        self._contexts[context.id] = context
        context.peers.update(request.server_def, list(request.cluster_devices))
        _log.info("The TensorFlow context %016x began, for %s", context.id, context.client)
        return pb.CreateContextResponse(devices=self._devices)

    async def _update_context(self, request: pb.UpdateContextRequest, _call: _Call) -> Message:
        context = self._find(request.context_id)
        context.view_id = request.context_view_id
        if request.server_def.cluster.job:
            context.peers.update(request.server_def, list(request.cluster_devices))
        return pb.DeviceList(devices=self._devices)

    async def _keep_alive(self, request: pb.ContextRequest, _call: _Call) -> Message:
        return pb.KeepAliveResponse(context_view_id=self._find(request.context_id).view_id)

    async def _wait_queue_done(self, request: pb.ContextRequest, _call: _Call) -> Message:
        # This only checks the context. An item has finished when it is answered, so no queue is left to wait for.
        self._find(request.context_id)
        return pb.Empty()

    async def _close_context(self, request: pb.CloseContextRequest, _call: _Call) -> Message:
        context = self._contexts.get(request.context_id)
        if context is not None and request.context_view_id >= context.view_id:  # An older request is a delayed one.
            self._end(context, "its client closed it")
        return pb.Empty()

    async def _enqueue(self, request: pb.EnqueueRequest, _call: _Call) -> Message:
        context = self._find(request.context_id)
        response = pb.EnqueueResponse()
        for item in request.items:
            await context.run_item(item, response.results.add())
        return response

    async def _stream(self, _requests: object, call: _Call) -> None:
        """Serve `StreamingEnqueue`. As in TensorFlow, the first error ends the stream, and the client opens another."""
        while (data := await self._next_request(call)) is not grpc.aio.EOF:
            await call.write(await _answer(self._enqueue, pb.EnqueueRequest, data, call))

    async def _next_request(self, call: _Call) -> Any:
        """Read from a stream, or end the stream if the worker stops. A client never ends its stream by itself."""
        stream = asyncio.current_task()
        self._idle_streams.add(stream)
        try:
            return await call.read()
        except asyncio.CancelledError:
            if not self._is_stopped:
                raise
            await _abort(call, errors.UnavailableError(f"{self._resources.task} was stopped."))
        finally:
            self._idle_streams.remove(stream)

    async def _run_component(self, request: pb.RunComponentFunctionRequest, _call: _Call) -> Message:
        response = pb.Results()
        await self._find(request.context_id).run_operation(request.operation, request.output_nums, response)
        return response

    async def _recv_tensor(self, request: pb.RecvTensorRequest, _call: _Call) -> Message:
        # The key's second field is the incarnation that the receiver expects the sender to have.
        if request.key.split(";")[1:2] != [f"{self._incarnation:016x}"]:
            raise errors.AbortedError(f"{self._resources.task} has restarted, and lost {describe_key(request.key)}.")
        value = await self._resources.steps.receive(request.step_id, request.key)
        response = pb.RecvTensorResponse(is_dead=value is DEAD)
        array = np.empty(0, np.float32) if value is DEAD else value
        write_tensor(response.tensor, array)
        self._past_counters["sent"] += array.nbytes
        return response

    def _find(self, context_id: int) -> EagerContext:
        context = self._contexts.get(context_id)
        if context is None:  # TensorFlow's clients recognise a restarted task by these words.
            raise errors.AbortedError(
                f"Unable to find a context_id matching the specified one ({context_id}). Perhaps "
                f"{self._resources.task} was restarted, or the context was idle for too long."
            )
        context.last_used = time.monotonic()
        return context

    def _end(self, context: EagerContext, reason: str) -> None:
        _log.info("The TensorFlow context %016x ended: %s", context.id, reason)
        self._past_counters += _counters_of(self._contexts.pop(context.id))
        context.close(reason)

    async def _sweep(self) -> None:
        """Enforce every deadline. A client that exits does not close its context, so the context has to expire."""
        while True:
            await asyncio.sleep(_SWEEP_S)
            self._resources.watch.check()
            self._resources.steps.remove_abandoned()
            for context in list(self._contexts.values()):
                if not context.running and time.monotonic() - context.last_used > context.keep_alive_s:
                    self._end(context, f"it was idle for {context.keep_alive_s:g} s")


def _counters_of(context: EagerContext) -> Counter[str]:
    return context.counters + Counter(received=context.peers.bytes_received)


def _unary(
    method: Callable[[Any, _Call], Awaitable[Message]], request_type: type[Message]
) -> "grpc.RpcMethodHandler[Any, Any]":
    return grpc.unary_unary_rpc_method_handler(functools.partial(_answer, method, request_type))


async def _answer(
    method: Callable[[Any, _Call], Awaitable[Message]], request_type: type[Message], data: bytes, call: _Call
) -> bytes:
    """Return a method's serialised response to a serialised request, or end the call with the method's error."""
    try:
        return (await method(request_type.FromString(data), call)).SerializeToString()
    except Exception as error:
        failure = _as_status(error)
        # The traceback's frames hold tensors, and often the error too. Only a garbage collection would free them.
        error.__traceback__ = error.__context__ = None
    return await _abort(call, failure)


def _as_status(error: Exception) -> errors.EagerlyError:
    """Return the error to send to a caller, for an exception that its request raised."""
    if isinstance(error, errors.EagerlyError):
        return errors.copy(error)
    if isinstance(error, DecodeError):
        return errors.InvalidArgumentError(f"The request is malformed: {error}")
    _log.debug("A request from TensorFlow failed", exc_info=error)
    return errors.class_like(error, errors.InternalError)(f"The request failed with {error!r}.")


async def _refuse(method: str, _requests: object, call: _Call) -> None:
    await _abort(call, refusals.unknown_method(method))


async def _abort(call: _Call, error: errors.EagerlyError) -> NoReturn:
    message = printable(str(error)[:MAX_ERROR_BYTES]).encode()[:MAX_ERROR_BYTES].decode(errors="ignore")
    if isinstance(error, errors.UnimplementedError):  # The client sometimes reports only that a handle is poisoned.
        _log.warning("Refused a request from TensorFlow: %s", message)
    await call.abort(error.code, message)
