"""Registers a traced function's partitions with their tasks, and issues calls to them.

A *partition* is the part of a function that runs on one task. A *stream* is the ordered queue of instructions from this
client to one task. A *handle* is the client's reference to a value on a task.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from eagerly.functions.encoding import Encoder
from eagerly.functions.lengths import infer_call
from eagerly.functions.placing import Placer, simplify_placed
from eagerly.functions.splitting import TaskPartition, split
from eagerly.functions.tracing import Trace
from eagerly.runtime import limits
from eagerly.runtime.cancellation import token_instruction
from eagerly.runtime.copies import ensure_on_device
from eagerly.runtime.dispatch import fetch_shape, sync_streams, unshared
from eagerly.runtime.handles import Handle, TensorMeta, meta_of
from eagerly.runtime.state import Scope
from eagerly.runtime.topology import PhysicalDevice
from eagerly.streams.buffer import RemoteRef, next_id
from eagerly.streams.locations import thread_tag
from eagerly.tensors.tensor import handle_of
from eagerly_core.execution.programs import CALL
from eagerly_core.interrupts import OptimisticLock, WeakValues
from eagerly_core.ops.specs import Spec

MAX_CALL_SHAPES = 1024
"""The number of combinations of argument shapes for which a function with unknown lengths keeps the results' shapes."""

_live_functions: "WeakValues[int, PlacedFunction]" = WeakValues()
"""Every live placed function, so that the total size of the partitions on a task can be limited."""
_call_order_lock = OptimisticLock()
"""Makes taking a call id and enqueueing the call one atomic step, because a task needs calls in order of id."""


class _RegisteredPartition(NamedTuple):
    """A partition that a task has been given.

    Attributes:
        device: A device of the task that runs the partition.
        remote_ref: The partition's id on the task. Dropping this reference releases the partition.
        cost: What one call counts against the stream's limit on unfinished work, measured in instruction words.
        inputs: The position of each of the partition's inputs among the graph's inputs.
        outputs: The dtype, shape and device of each of the partition's outputs.
    """

    device: PhysicalDevice
    remote_ref: RemoteRef
    cost: int
    inputs: list[int]
    outputs: list[TensorMeta]


def place_and_split(trace: Trace, metas: Sequence[TensorMeta], scope: Scope) -> tuple[Placer, list[TaskPartition]]:
    """Assign a device to each op of a trace, and return the placement and one partition for each task.

    Args:
        trace: The traced function.
        metas: The dtype, shape and device of each tensor argument.
        scope: The device scope of the call.
    """
    graph, placer = trace.graph, Placer(scope)
    placer.metas.update(
        zip(graph.inputs, [*metas, *(handle_of(capture).meta for capture in trace.captures)], strict=True)
    )
    placer.place_graph(graph, graph.outputs)
    return placer, split(simplify_placed(graph, placer), placer)


class PlacedFunction:
    """A trace that is placed for one scope and one set of argument devices, and registered with its tasks.

    An instance does not change after it is constructed, so any thread may call it. Its partitions are released on their
    tasks when it is garbage collected.

    Args:
        trace: The traced function.
        metas: The dtype, shape and device of each tensor argument.
        scope: The device scope of the call.

    Attributes:
        infer_call: `lengths.infer_call` for this trace, with a cache.
    """

    def __init__(self, trace: Trace, metas: Sequence[TensorMeta], scope: Scope) -> None:
        self.trace = trace
        self.infer_call = functools.lru_cache(MAX_CALL_SHAPES)(functools.partial(infer_call, trace))
        graph, (placer, partitions) = trace.graph, place_and_split(trace, metas, scope)
        # `call` builds a list of handles in this same order, so that it can find each value by its position.
        values = [*graph.inputs, *(output for partition in partitions for output in partition.outputs)]
        positions = {symbol: index for index, symbol in enumerate(values)}
        encoders = [Encoder(partition, placer.topology) for partition in partitions]
        self._sizes_bytes = {
            partition.device.stream: encoder.message.ByteSize()
            for partition, encoder in zip(partitions, encoders, strict=True)
        }
        others = _live_functions.values()
        for stream, size_bytes in self._sizes_bytes.items():
            registered_bytes = sum([other._sizes_bytes.get(stream, 0) for other in others])
            limits.check_partition_size(graph.name, stream.label, size_bytes, registered_bytes)
        _live_functions.setdefault(id(self), self)
        self.partitions = [
            _RegisteredPartition(
                partition.device,
                partition.device.stream.register(encoder.message),
                encoder.cost,
                [positions[symbol] for symbol in partition.inputs],
                [placer.metas[symbol] for symbol in partition.outputs],
            )
            for partition, encoder in zip(partitions, encoders, strict=True)
        ]
        self._streams = [partition.device.stream for partition in partitions]
        self._outputs = [positions[symbol] for symbol in graph.outputs]
        self._is_sync = placer.topology.is_sync
        self._unknown_shapes = [index for index, symbol in enumerate(graph.outputs) if not symbol.meta.spec.is_known]

    def call(self, arguments: list[Handle], output_specs: Sequence[Spec] = ()) -> list[Handle]:
        """Enqueue one call instruction on each task, and return the handles of the graph's outputs.

        Arguments and captured tensors are first copied to the tasks that use them. This method waits for the call to
        finish only if the context (the cluster connection) is synchronous, or if an output's shape depends on data.

        Args:
            arguments: The handles of the tensor arguments.
            output_specs: The outputs' dtypes and shapes in this call, if the arguments have lengths that the trace
                lacks.
        """
        # Copy any tensor whose memory another library shares, since that library could change it during the call.
        values = [
            unshared(handle) if handle.meta.is_shared else handle
            for handle in (*arguments, *map(handle_of, self.trace.captures))
        ]
        copies = []  # An input must not be released before the call is in its stream.
        operands = []
        for device, remote_ref, cost, inputs, outputs in self.partitions:
            stream, ids = device.stream, [remote_ref.id]
            stream.wait_for_credit()
            for index in inputs:
                handle = values[index]
                if type(handle) is not Handle or handle.stream is not stream:
                    copies.append(handle := ensure_on_device(handle, device))
                ids.append(handle.id)
            for meta in outputs:
                values.append(handle := Handle(meta, stream))
                ids.append(handle.id)
            operands.append((stream, ids, cost))
        # A synchronous call is tagged with its thread, so that it raises only this thread's failures.
        tag = thread_tag() if self._is_sync else 0
        cancel_prefix, is_issued = token_instruction(self._streams), False
        while not is_issued:  # The commit fails if another call was enqueued after `begin`.
            version, call_id = _call_order_lock.begin(), next_id()
            # An effect is a deferred append to a stream. `commit` applies all of them, or none.
            effects = [
                stream.enqueue_effect((*cancel_prefix, CALL, tag, call_id, len(ids), *ids), cost)
                for stream, ids, cost in operands
            ]
            is_issued = _call_order_lock.commit(version, *effects)
        for stream in self._streams:
            stream.note_work()
        if self._is_sync:
            sync_streams(self._streams, tag)
        results = [values[index] for index in self._outputs]
        for index in self._unknown_shapes:
            if output_specs and output_specs[index].is_known:
                results[index].meta = meta_of(output_specs[index], results[index].meta.device)
            else:
                self._fetch_shape(results[index])
        return results

    def _fetch_shape(self, output: Handle) -> None:
        """Wait for an output whose shape depends on data, and store that shape. Raises if the output failed."""
        fetch_shape(output)
