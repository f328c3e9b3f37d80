"""A trace that is placed and registered, so that calling it takes one instruction on each task."""

from collections.abc import Sequence
from typing import NamedTuple

from eagerly.functions.encoding import Encoder
from eagerly.functions.passes import prune
from eagerly.functions.placing import Placer
from eagerly.functions.splitting import TaskPartition, split
from eagerly.functions.tracing import Trace
from eagerly.runtime import limits
from eagerly.runtime.cancellation import cancel_scope_prefix
from eagerly.runtime.copies import ensure_on_device
from eagerly.runtime.dispatch import fetch_shape, sync_streams, unshared
from eagerly.runtime.handles import Handle, TensorMeta
from eagerly.runtime.state import Scope
from eagerly.runtime.topology import PhysicalDevice
from eagerly.streams.locations import thread_tag
from eagerly.streams.stream import RemoteRef, next_id
from eagerly.tensors.tensor import handle_of
from eagerly_core.execution.programs import CALL
from eagerly_core.interrupts import OptimisticLock, WeakValues

_alive: "WeakValues[int, PlacedFunction]" = WeakValues()
_call_order = OptimisticLock()
"""Engines need calls in the order of their ids, so a call takes its id and enters its streams under this lock."""


class _Registered(NamedTuple):
    device: PhysicalDevice
    remote_ref: RemoteRef
    cost: int
    inputs: list[int]  # Positions among the graph's inputs.
    outputs: list[TensorMeta]


def lay_out(trace: Trace, metas: Sequence[TensorMeta], scope: Scope) -> tuple[Placer, list[TaskPartition]]:
    graph, placer = trace.graph, Placer(scope)
    placer.metas.update(zip(graph.inputs, [*metas, *(handle_of(it).meta for it in trace.captures)], strict=True))
    placer.place_graph(graph, graph.outputs)
    return placer, split(prune(graph, is_placed=True), placer)


class PlacedFunction:
    def __init__(self, trace: Trace, metas: Sequence[TensorMeta], scope: Scope) -> None:
        self.trace = trace
        graph, (placer, parts) = trace.graph, lay_out(trace, metas, scope)
        values = [*graph.inputs, *(output for part in parts for output in part.outputs)]
        positions = {symbol: at for at, symbol in enumerate(values)}
        encoders = [Encoder(part, placer.topology) for part in parts]
        self._sizes_bytes = {
            part.device.stream: encoder.message.ByteSize() for part, encoder in zip(parts, encoders, strict=True)
        }
        others = _alive.values()
        for stream, size_bytes in self._sizes_bytes.items():
            registered_bytes = sum([other._sizes_bytes.get(stream, 0) for other in others])
            limits.check_part_size(graph.name, stream.label, size_bytes, registered_bytes)
        _alive.setdefault(id(self), self)
        self.parts = [
            _Registered(
                part.device,
                part.device.stream.register(encoder.message),
                encoder.cost,
                [positions[symbol] for symbol in part.inputs],
                [placer.metas[symbol] for symbol in part.outputs],
            )
            for part, encoder in zip(parts, encoders, strict=True)
        ]
        self._streams = [part.device.stream for part in parts]
        self._outputs = [positions[symbol] for symbol in graph.outputs]
        self._is_sync = placer.topology.is_sync
        self._unknown_shapes = {positions[symbol] for symbol in graph.outputs if not symbol.meta.spec.is_known}

    def call(self, arguments: list[Handle]) -> list[Handle]:
        values = arguments + [handle_of(capture) for capture in self.trace.captures]
        values = [unshared(it) if it.meta.is_shared else it for it in values]
        operands = []
        for part in self.parts:
            part.device.stream.wait_for_credit()
            outputs = [Handle(meta, part.device.stream) for meta in part.outputs]
            operands.append(
                [part.remote_ref, *[ensure_on_device(values[at], part.device) for at in part.inputs], *outputs]
            )
            values += outputs
        tag = thread_tag() if self._is_sync else 0
        under, is_issued = cancel_scope_prefix(self._streams), False
        while not is_issued:
            version, call = _call_order.begin(), next_id()
            effects = [
                part.device.stream.enqueueing((*under, CALL, tag, call, len(ids), *ids), part.cost)
                for part, ids in zip(self.parts, [[ref.id for ref in refs] for refs in operands], strict=True)
            ]
            is_issued = _call_order.commit(version, *effects)
        for stream in self._streams:
            stream.note_work()
        if self._is_sync:
            sync_streams(self._streams, tag)
        for at in self._unknown_shapes:
            fetch_shape(values[at])
        return [values[at] for at in self._outputs]
