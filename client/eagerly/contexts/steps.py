"""Traces an executor's steps, and runs one step on one worker. `executor.py` decides which worker gets which step.

A *step* is a function with its arguments. It is issued in *stages*, for the reason that `stages.py` gives. After each
stage the client calls a *completion check*, which is a small function that gives one value on each
task, once that task has finished its part of the stage and has received the values that later stages need there. The
usual way to wait for a task, a SYNC instruction, would also wait for the unfinished steps of all other workers.

A *shared task* is any task of the step but its worker, such as a parameter server.
"""

import dataclasses
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly.contexts.stages import divide_into_stages
from eagerly.functions.calls import PlacedFunction
from eagerly.functions.function import MAX_PLACEMENTS, MAX_TRACES, TRACES_BEFORE_WARNING
from eagerly.functions.graph import Graph, Node, Symbol
from eagerly.functions.placing import Placer
from eagerly.functions.tracing import Trace, trace
from eagerly.runtime import caches
from eagerly.runtime.copies import ensure_on_device
from eagerly.runtime.dispatch import refuse_symbols, unshared
from eagerly.runtime.handles import Handle, HostArray, TensorMeta, meta_of
from eagerly.runtime.operations import Operation, operation
from eagerly.runtime.state import CURRENT, Scope
from eagerly.runtime.topology import PhysicalDevice, Topology
from eagerly.streams import failures
from eagerly.streams.locations import thread_tag
from eagerly.streams.stream import Stream
from eagerly.tensors.structures import flatten
from eagerly.tensors.tensor import Tensor, handle_of, stored_handle
from eagerly_core import errors
from eagerly_core.execution.programs import CLIENT, SEND
from eagerly_core.ops.specs import DTYPES, Scalar, Spec
from eagerly_core.trees import rebuild
from eagerly_protos.worker_pb2 import Failure

_FLAG = Spec(DTYPES["bool"], ())
_FULL = operation("full", shape=(), dtype="bool")
_VARIABLE = operation("variable", returns_resource=True, name=None, exist_ok=False)
_CHECK = operation("check", colocated=True)  # Gives a value once earlier side effects are done, if its variable exists.
_AFTER = operation("after")  # Returns its first operand once all operands exist, or the failure of any of them.


class Step:
    """A function with the values that its arguments had when it was submitted.

    Attributes:
        fn: The function, which may or may not be traced already.
        identity: Equal for two steps of the same function. Each look-up of a method gives a new object.
        structure: The containers and Python values among the arguments.
        operands: A handle for each tensor or variable among the arguments, and a copy of each NumPy array.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves: list[Any] = []
        instance = getattr(fn, "__self__", None)
        unbound = fn if instance is None else getattr(fn, "__func__", None) or getattr(fn, "__wrapped__", fn)
        self.fn = fn
        self.identity: Hashable = id(instance), id(unbound)
        self.structure: Hashable = flatten((args, kwargs), leaves)
        self.operands = [
            unshared(stored_handle(leaf)) if isinstance(leaf, Tensor) else HostArray(leaf) for leaf in leaves
        ]
        refuse_symbols(self.operands)


class TransferError(Exception):
    """A value was lost on its way between two tasks, so the step may succeed if it runs again.

    Attributes:
        error: The error to give to the user if the step does not run again.
    """

    def __init__(self, error: errors.EagerlyError) -> None:
        super().__init__(error)
        self.error = error


class StepRunner:
    """Runs steps, and caches their traces and stages. Each worker has one thread that calls `run`.

    `_trace_lock` guards `_traces` and `_signature_counts`. It is held while tracing, so that all workers share a trace.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._trace_lock = threading.Lock()
        # Each entry holds the function too, so that the `id()` in its key cannot be reused.
        self._traces: dict[Hashable, tuple[Trace, Callable[..., Any]]] = {}
        self._signature_counts = Counter[str]()
        self._staged: caches.Cache[Hashable, _StagedFunction] = caches.Cache(MAX_PLACEMENTS)

    def run(self, step: Step, worker: PhysicalDevice) -> Any:
        """Run a step on a worker, wait until all of its ops have finished, and return its result in local tensors.

        Raises:
            TransferError: A link between two tasks broke.
            Exception: Tracing or an op failed, or a task was lost.
        """
        metas = [operand.meta for operand in step.operands]
        key = step.identity, step.structure, worker, thread_tag(), *metas
        staged = self._staged.get(key)
        if staged is None or staged.trace.is_stale:
            epoch = caches.epoch()
            # In a context with `sync=True`, a call would wait for everything on its tasks, including other steps.
            scope = Scope(worker.address, dataclasses.replace(self._topology, is_sync=False), None, CURRENT.get())
            traced = self._trace(step, metas, scope)
            staged = self._staged.keep(key, _StagedFunction(step.fn, traced, metas, scope, worker.stream), epoch)
        staged.trace.bindings.check()
        arrays, client = staged.run(step.operands), self._topology.local[0]
        return rebuild(staged.trace.result, (Tensor(ensure_on_device(HostArray(array), client)) for array in arrays))

    def _trace(self, step: Step, metas: Sequence[TensorMeta], scope: Scope) -> Trace:
        """Return the trace for a step's signature, which is traced now unless a valid trace is cached."""
        signature = step.identity, step.structure, *[(meta.spec, meta.is_resource) for meta in metas]
        with self._trace_lock:
            traced, _ = self._traces.pop(signature, (None, None))  # Inserting it again marks it as recently used.
            if traced is None:
                self._count_signature(getattr(step.fn, "__qualname__", "A function"))
            # A trace is not reused if the function read a device's name, or if its captures have changed or been lost.
            if traced is None or traced.saw_devices or traced.is_stale or traced.is_orphaned:
                traced = trace(step.fn, None, step.structure, metas, scope)
            self._traces[signature] = traced, step.fn
            if len(self._traces) > MAX_TRACES:
                del self._traces[next(iter(self._traces))]
        if traced.changed_arguments:
            raise errors.InvalidArgumentError(
                f"The step {traced.graph.name} changes a tensor argument in place, which its caller would not see. "
                "Pass a Variable, or return the new value."
            )
        return traced

    def _count_signature(self, name: str) -> None:
        self._signature_counts[name] += 1
        if self._signature_counts[name] == TRACES_BEFORE_WARNING:
            warnings.warn(
                f"{name} has been traced {TRACES_BEFORE_WARNING} times by an executor, which is slow. Every new "
                "function object, shape, dtype or Python value is traced again: pass a changing number as an array.",
                RuntimeWarning,
                stacklevel=1,
            )


class _PlacedStage(PlacedFunction):
    """A placed function whose call does not raise if an output whose shape depends on data has failed.

    The completion check gets the same failure once the whole stage has finished. Raising it any earlier would leave the
    stage's other failures to the worker's next step, and would not retry a step whose link broke.
    """

    def _fetch_shape(self, output: Handle) -> None:
        try:
            super()._fetch_shape(output)
        except errors.EagerlyError:
            output.meta = meta_of(_FLAG, output.meta.device)  # Copying the failure to another task needs a known size.


class _Call(NamedTuple):
    """A stage or a check, with the symbols of its inputs and outputs."""

    function: PlacedFunction
    inputs: tuple[Symbol, ...]
    outputs: tuple[Symbol, ...]

    def issue(self, values: dict[Symbol, Any]) -> None:
        """Issue the call without waiting for it, and add the handles of its outputs to `values`."""
        values.update(zip(self.outputs, self.function.call([values[symbol] for symbol in self.inputs]), strict=True))


class _StagedFunction:
    """A trace that is divided into stages for one worker. Only the thread that created it may run it.

    Args:
        fn: The traced function, which is only kept alive.
        traced: The function's trace.
        metas: The dtype, shape and device of each tensor argument.
        scope: The worker's device scope.
        worker: The worker's stream.
    """

    def __init__(
        self, fn: Callable[..., Any], traced: Trace, metas: Sequence[TensorMeta], scope: Scope, worker: Stream
    ) -> None:
        self.trace, self._fn, self._scope, self._worker = traced, fn, scope, worker
        graph, placer = traced.graph, Placer(scope)
        captured = [handle_of(capture).meta for capture in traced.captures]
        placer.metas.update(zip(graph.inputs, [*metas, *captured], strict=True))
        placer.place_graph(graph, graph.outputs)
        self._placer = placer
        divided = divide_into_stages(graph, placer, worker, thread_tag())
        stages = [self._place(stage.graph) for stage in divided]
        # Each round is the calls to issue, and then the values to wait for. The first round has no stage. It waits for
        # any input that a shared task must get from some other task.
        remote_inputs = [symbol for symbol in graph.inputs if _is_remote(placer.metas[symbol])]
        check = self._completion_check(self._arrivals(remote_inputs, stages), tasks_with_effects=set())
        self._rounds = [([check], list(check.outputs))] if check.outputs else []
        for index, stage in enumerate(stages):
            awaited = {partition.device: list[Symbol]() for partition in stage.function.partitions}
            for symbol in stage.outputs:
                awaited.setdefault(placer.device_of(symbol), []).append(symbol)
            for device, symbols in self._arrivals(stage.outputs, stages[index + 1 :]).items():
                awaited.setdefault(device, []).extend(symbols)
            check = self._completion_check(awaited, divided[index].tasks_with_effects)
            results = [symbol for symbol in stage.outputs if symbol in graph.outputs]
            self._rounds.append(([stage, check], [*results, *check.outputs]))

    def run(self, operands: list[Any]) -> list[Any]:
        """Run the stages in order, and return the graph's outputs as NumPy arrays. A failure ends the step."""
        captured = [unshared(handle_of(capture)) for capture in self.trace.captures]
        values = dict(zip(self.trace.graph.inputs, [*operands, *captured], strict=True))
        fetched: dict[Symbol, Any] = {}
        for calls, awaited in self._rounds:
            for call in calls:
                call.issue(values)
            handles = [values[symbol] for symbol in awaited]
            requests = [(handle.stream, handle.stream.request(SEND, CLIENT, handle.id)) for handle in handles]
            outcomes = [stream.wait(waiter, f"the step {self.trace.graph.name}") for stream, waiter in requests]
            _raise_failures([outcome for outcome in outcomes if isinstance(outcome, Failure)])
            fetched.update(zip(awaited, outcomes, strict=True))
        return [np.asarray(fetched[symbol]) for symbol in self.trace.graph.outputs]

    def _place(self, graph: Graph) -> _Call:
        """Register a stage or a completion check with its tasks."""
        part = dataclasses.replace(self.trace, graph=graph, captures=[])
        metas = [self._placer.metas[symbol] for symbol in graph.inputs]
        return _Call(_PlacedStage(part, metas, self._scope), graph.inputs, graph.outputs)

    def _arrivals(self, symbols: Sequence[Symbol], stages: Sequence[_Call]) -> dict[PhysicalDevice, list[Symbol]]:
        """Return those of the symbols that each shared task must receive from another task for these stages."""
        arrivals: dict[PhysicalDevice, list[Symbol]] = {}
        candidates = set(symbols)
        for stage in stages:
            for partition in stage.function.partitions:
                for symbol in candidates.intersection(stage.inputs[index] for index in partition.inputs):
                    if partition.device.stream not in (self._worker, self._placer.device_of(symbol).stream):
                        arrivals.setdefault(partition.device, []).append(symbol)
        return arrivals

    def _completion_check(
        self, awaited: Mapping[PhysicalDevice, list[Symbol]], tasks_with_effects: set[Stream]
    ) -> _Call:
        """Return a function with one output for each device, which exists once the awaited values are there.

        The call copies each value to its device, and later stages reuse that copy. On the `tasks_with_effects`, the
        output also waits for the side effects that were issued before it.
        """
        nodes: list[Node] = []

        def add(op: Operation, device: PhysicalDevice, *operands: Symbol | Scalar) -> Symbol:
            result = Symbol(TensorMeta(_FLAG, device=None, is_resource=op.returns_resource))
            nodes.append(Node(op, operands, (result,), device.address, device.topology, None, thread_tag()))
            return result

        outputs = []
        for device, symbols in awaited.items():
            flag = add(_FULL, device, True)
            if device.stream in tasks_with_effects:
                # An update has no result to wait for. A task runs all ops on variables in the order in which they were
                # issued, so an op on a new variable, which does have a result, ends after the update.
                flag = add(_CHECK, device, add(_VARIABLE, device, flag))
            outputs.append(add(_AFTER, device, flag, *symbols) if symbols else flag)
        inputs = dict.fromkeys(symbol for symbols in awaited.values() for symbol in symbols)
        return self._place(Graph(tuple(inputs), tuple(nodes), tuple(outputs), self.trace.graph.name))


def _is_remote(meta: TensorMeta) -> bool:
    return meta.device is not None and meta.device.topology is not None


def _raise_failures(received: list[Failure]) -> None:
    """Raise the first of a stage's failures, if it has any, and mark them all as read so that `sync` ignores them.

    Args:
        received: The failures that arrived in place of values. An op without a result, such as an update, reports its
            failure separately, under this thread's tag.
    """
    found = [*received, *failures.unread_with_tag(thread_tag())]
    if not found:
        return
    first, *_ = [failures.read(failure) for failure in found]
    # The failure of an op has a source location, and that of a task or a link has none.
    if isinstance(first, errors.UnavailableError) and not found[0].location:
        raise TransferError(first)
    raise first
