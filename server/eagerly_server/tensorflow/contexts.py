"""`EagerContext`, which holds one TensorFlow client's tensors and functions on this task, and runs its requests."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from eagerly_core import errors
from eagerly_core.cluster.names import DeviceName
from eagerly_core.files.urls import Roots
from eagerly_protos import tensorflow_eager_pb2 as pb
from eagerly_protos.tensorflow_graph_pb2 import FunctionDef
from eagerly_server.tensorflow import refusals
from eagerly_server.tensorflow.attributes import BoundKernel, bind
from eagerly_server.tensorflow.executor import run_function
from eagerly_server.tensorflow.graphs import ROLES, FunctionGraph, GraphCompiler, Role, refuse_xla
from eagerly_server.tensorflow.kernels.table import KernelEnvironment
from eagerly_server.tensorflow.peers import Peers, task_of
from eagerly_server.tensorflow.rendezvous import StepTables, TransferWatch, key_prefix
from eagerly_server.tensorflow.running import KernelRunner
from eagerly_server.tensorflow.tensors import decode_tensor, write_shape, write_tensor

MAX_HANDLES = 10_000_000
MAX_FUNCTION_BYTES = 1 << 30
MAX_CACHED_KERNELS = 4096

_RETURN_VALUES = -1  # An operation with this id gets its results in the response.
_RESOURCE = 20  # The number of a variable's handle in TensorFlow's DataType enum.
_CLIENTS_VARIABLE = object()


@dataclass(frozen=True)
class TaskResources:
    """What all of a task's TensorFlow contexts share.

    Attributes:
        task: The task's full name, such as "/job:ps/replica:0/task:0".
        data_roots: The locations that checkpoint ops may read and write.
        runner: Runs the kernels.
        steps: The rendezvous tables.
        watch: Enforces the deadline of transfers.
    """

    task: str
    data_roots: Roots
    runner: KernelRunner
    steps: StepTables
    watch: TransferWatch


@dataclass
class _RegisteredFunction:
    """A function, the functions that came with it, their total size, and its graph once it has been called."""

    registration: pb.QueueItem.RegisterFunction
    size_bytes: int
    graph: FunctionGraph | None = None


@dataclass(frozen=True)
class _Step:
    """Routes the transfers of one step. It implements `StepTransfers`."""

    step_id: int
    resources: TaskResources
    peers: Peers

    def send(self, key: str, value: Any) -> None:
        self.resources.steps.send(self.step_id, key, value)

    async def receive(self, key: str) -> Any:
        is_local = task_of(key) == self.resources.task  # A key begins with the sender's device.
        return await (self.resources.steps if is_local else self.peers).receive(self.step_id, key)


class EagerContext:
    """One client's state on this task. The I/O thread owns it.

    Attributes:
        id: The id that the client chose. The other tasks of the cluster use it too.
        client: The client's address.
        view_id: The number of times that the client has updated the context.
        keep_alive_s: How long the context may be idle before it expires.
        last_used: When a request last began or ended, by `time.monotonic`.
        peers: The other tasks.
        handles: The values, by the id of the op that made them and their position among its results.
        environment: What the context's kernels may use.
        running: For each request in progress, the name of its op or function, and when it began.
        counters: The context's totals, for the metrics.
    """

    def __init__(self, context_id: int, client: str, keep_alive_s: float, resources: TaskResources) -> None:
        self.id, self.client, self.keep_alive_s, self._resources = context_id, client, keep_alive_s, resources
        self.view_id, self.last_used = 0, time.monotonic()
        self.peers = Peers(resources.watch, resources.runner)
        self.handles: dict[tuple[int, int], Any] = {}
        self.environment = KernelEnvironment(resources.data_roots)
        self.running: dict[asyncio.Task[Any] | None, tuple[str, float]] = {}
        self.counters = Counter[str]()
        self._functions: dict[str, _RegisteredFunction] = {}
        self._function_bytes = 0
        self._end_reason: str | None = None
        self._kernels: dict[tuple[str, frozenset[tuple[str, bytes]]], BoundKernel] = {}
        # Single ops have no step of their own, and use the context's id as a signed number.
        self._own_step = _Step(context_id - 2**64 * (context_id >= 2**63), resources, self.peers)

    @property
    def cache_sizes(self) -> Counter[str]:
        """The numbers of bound kernels and of registered functions."""
        return Counter(kernels=len(self._kernels), functions=len(self._functions))

    def close(self, reason: str) -> None:
        """Cancel the requests in progress, and free everything."""
        self._end_reason = reason
        for task in filter(None, self.running):
            task.cancel()
        self._resources.steps.remove(self._own_step.step_id, reason)
        self._resources.steps.remove_context(self.id, reason)
        self.peers.close()
        for held in (self.handles, self._functions, self._kernels, self.environment.shared_variables):
            held.clear()

    async def run_item(self, item: pb.QueueItem, response: pb.Results) -> None:
        """Carry out one item of a queue, and fill in its response."""
        kind = item.WhichOneof("item")
        if kind == "operation":
            await self.run_operation(item.operation, (), response)
        elif kind == "handle_to_decref":  # This also comes for the result of an op that failed.
            self.handles.pop((item.handle_to_decref.op_id, item.handle_to_decref.output_num), None)
        elif kind == "send_tensor":
            self._store(item.send_tensor.op_id, (), list(map(self._decode, item.send_tensor.tensors)))
        elif kind == "register_function":
            self._register(item.register_function)
        elif kind == "remove_function":
            self._unregister(item.remove_function.name)
        elif kind == "cleanup_function":
            self._resources.steps.remove(item.cleanup_function.step_id, "its caller cleaned it up")
        elif kind != "sync":  # The items of a stream run one after another, so a sync has nothing to wait for.
            raise errors.UnimplementedError(f"eagerly does not support the request {kind or 'that TensorFlow sent'}.")

    async def run_operation(self, operation: pb.Operation, output_nums: Sequence[int], response: pb.Results) -> None:
        """Run an op or a function, and store its results under the operation's id and these or else their positions."""
        request = asyncio.current_task()
        self.running[request] = operation.name, time.monotonic()
        try:
            if operation.is_component_function:
                results = await self._run_component(operation)
            elif operation.is_function:
                results = await self._run_whole_function(operation)
                response.devices.extend([""] * len(results))
            else:
                results = await self._run_op(operation)
        except asyncio.CancelledError:
            if self._end_reason is None:
                raise
            # gRPC sends no status for a handler that ends as cancelled, so its caller would wait for ever.
            raise errors.AbortedError(f"The context ended on {self._resources.task}: {self._end_reason}.") from None
        finally:
            del self.running[request]
            self.last_used = time.monotonic()
        if operation.id == _RETURN_VALUES:
            for result in results:
                write_tensor(response.tensors.add(), result)
        else:
            self._store(operation.id, output_nums, results)
            for result in results:
                write_shape(response.shapes.add(), result)

    async def _run_op(self, operation: pb.Operation) -> list[Any]:
        role, runner = ROLES.get(operation.name), self._resources.runner
        inputs = list(map(self._input, operation.inputs))
        if role is Role.SEND:
            self._own_step.send(key_prefix(operation.attributes) + "0:0", inputs[0])
            return []
        if role is Role.RECEIVE:
            return [await self._own_step.receive(key_prefix(operation.attributes) + "0:0")]
        key = operation.name, frozenset(operation.attributes.items())
        kernel = self._kernels.get(key)
        if kernel is None:
            if len(self._kernels) >= MAX_CACHED_KERNELS:
                del self._kernels[next(iter(self._kernels))]
            kernel = self._kernels[key] = runner.within_limit(
                bind, operation.name, operation.attributes, self.environment
            )
        results = runner.try_inline(kernel, inputs)
        return await runner.run_on_thread(kernel, inputs) if results is None else results

    async def _run_component(self, operation: pb.Operation) -> list[Any]:
        """Run this task's part of a function. If it fails, so do the requests of the other parts for its values."""
        resources = self._resources
        with resources.steps.using(operation.step_id, self.id):
            try:
                graph, inputs = self._graph_of(operation.name), list(map(self._input, operation.inputs))
                return await run_function(
                    graph, inputs, resources.runner, _Step(operation.step_id, resources, self.peers)
                )
            except errors.EagerlyError as error:
                resources.steps.fail(operation.step_id, error)
                raise
            except BaseException as error:
                error_class = errors.InternalError if isinstance(error, Exception) else errors.CancelledError
                resources.steps.fail(operation.step_id, error_class(f"{operation.name} ended with {error!r}."))
                raise

    async def _run_whole_function(self, operation: pb.Operation) -> list[Any]:
        """Run a function that its caller has not split. Its arguments may be on other tasks."""
        refuse_xla(operation.attributes)
        remote = {
            position: source.handle
            for position, source in enumerate(operation.inputs)
            if source.HasField("handle")
            and task_of(source.handle.device) != self._resources.task
            and (source.handle.op_id, source.handle.output_num) not in self.handles
        }
        if variable := next((handle for handle in remote.values() if handle.dtype == _RESOURCE), None):
            raise refusals.splitting(operation.name[:200], f"uses a variable on {variable.device}")
        # Compiling comes second, because a missing kernel is not the reason to give for a step of a strategy's worker.
        graph, inputs = self._graph_of(operation.name), []
        own_device = f"{self._resources.task}/device:CPU:0"
        for position, source in enumerate(operation.inputs):
            is_remote = position in remote
            inputs.append(
                await self.peers.fetch(self.id, source.handle, own_device) if is_remote else self._input(source)
            )
        return await run_function(graph, inputs, self._resources.runner, self._own_step)

    def _input(self, source: pb.Operation.Input) -> Any:
        if source.HasField("tensor"):
            return self._decode(source.tensor)
        key = source.handle.op_id, source.handle.output_num
        if key not in self.handles:  # ParameterServerStrategy recognises a restarted ps by these words.
            raise errors.InvalidArgumentError(
                f"Unable to find the relevant tensor remote_handle: Op ID: {key[0]}, Output num: {key[1]}. The op that "
                f"should have made it failed, or {self._resources.task} has restarted since."
            )
        if self.handles[key] is _CLIENTS_VARIABLE:
            raise refusals.splitting("this one", "uses a variable on the client")
        return self.handles[key]

    def _decode(self, message: Any) -> Any:
        # The client sends its own variable's handle ahead of a function that uses it. If that were refused here, the
        # client would report another error, so the refusal waits for the call.
        if message.dtype == _RESOURCE:
            return _CLIENTS_VARIABLE
        array = self._resources.runner.within_limit(decode_tensor, message)
        self.counters["received"] += array.nbytes
        return array

    def _store(self, op_id: int, output_nums: Sequence[int], values: Sequence[Any]) -> None:
        if len(self.handles) + len(values) > MAX_HANDLES:
            raise errors.ResourceExhaustedError(f"The context is at its limit of {MAX_HANDLES:,} tensors.")
        for position, value in zip(output_nums or range(len(values)), values, strict=True):
            self.handles[op_id, position] = value

    def _register(self, registration: pb.QueueItem.RegisterFunction) -> None:
        name, size_bytes = registration.function.signature.name, registration.ByteSize()
        if (known := self._functions.get(name)) and known.registration == registration:
            return
        self._unregister(name)
        if self._function_bytes + size_bytes > MAX_FUNCTION_BYTES:
            raise errors.ResourceExhaustedError(
                f"The context is at its limit of {MAX_FUNCTION_BYTES >> 20} MiB of functions. Trace fewer functions."
            )
        self._functions[name] = _RegisteredFunction(registration, size_bytes)
        self._function_bytes += size_bytes

    def _unregister(self, name: str) -> None:
        if function := self._functions.pop(name, None):
            self._function_bytes -= function.size_bytes

    def _graph_of(self, name: str) -> FunctionGraph:
        """Return a registered function's graph, and compile it at its first call."""
        function = self._functions.get(name)
        if function is None:
            raise errors.NotFoundError(f"The function {name[:200]} is not registered on {self._resources.task}.")
        if function.graph is None:
            registration = function.registration
            library = {each.signature.name: each for each in (*registration.library.functions, registration.function)}

            def look_up(called: str) -> FunctionDef | None:
                registered = self._functions.get(called)
                return library.get(called) or (registered.registration.function if registered else None)

            compiler = GraphCompiler(look_up, self.environment, DeviceName.parse(self._resources.task))
            runner = self._resources.runner
            function.graph = runner.within_limit(compiler.compile, name, registration.is_component_function)
        return function.graph
