"""Collective operations over the components of a tensor on a `ParallelDevice`.

A tensor on that device has one component on each of the underlying devices.

Collectives consist of ordinary ops and copies. Their data therefore travels directly between workers, they can be
traced and differentiated, and a failure in one component reaches every result with its original cause.

`all_reduce` chooses among three algorithms. A large tensor with three or more components uses a ring, which minimises
the bytes on each link. Otherwise, if there are few components, each device fetches all the others, which takes one
network hop. If there are many, the first device reduces them and copies the result back. In all three, every device
ends with the same bits.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from eagerly import xp
from eagerly.devices.parallel import ParallelDevice, map_components
from eagerly.runtime.scopes import Device, device, set_temporarily
from eagerly.runtime.state import CURRENT
from eagerly.tensors.tensor import Tensor, stored_handle, tensor_meta
from eagerly.xp.arguments import integer
from eagerly.xp.manipulation import slice_along_axis
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import category, is_half

RING_MIN_BYTES = 256 << 10
"""The smallest component for which `all_reduce` uses the ring algorithm."""
ALL_TO_ALL_MAX_COMPONENTS = 3
"""The largest number of components for which every device fetches all the other components."""

_COMBINERS: dict[str, Any] = {"sum": xp.add, "mean": xp.add, "prod": xp.multiply, "min": xp.minimum, "max": xp.maximum}


def all_reduce(t: Tensor, op: Literal["sum", "mean", "prod", "min", "max"] = "sum") -> Tensor:
    """Reduce the components of a parallel tensor elementwise, and give the result to every component.

    Args:
        t: A tensor on a `ParallelDevice`. Its components must have the same shape.
        op: The reduction: "sum", "mean", "prod", "min" or "max". The mean of integers or booleans is float64.

    Returns:
        A tensor on the same parallel device, whose components are identical bit for bit.

    Raises:
        InvalidArgumentError: `t` is not on a parallel device, its components differ in shape, or `op` is unknown.

    Example:
        ```python
        pair = eg.ParallelDevice(["/device:CPU:0", "/device:CPU:0"])
        total = eg.all_reduce(pair.pack([1, 2]))
        assert [int(component) for component in pair.unpack(total)] == [3, 3]
        ```
    """
    if op not in _COMBINERS:
        raise InvalidArgumentError(f"op is {op!r}. Use one of {', '.join(map(repr, _COMBINERS))}.")
    parallel, components = _unpack(t, "all_reduce")
    # The sum of 16-bit floats, booleans or integers could overflow, so their mean is taken in a wider dtype.
    if op == "mean" and (is_half(t.dtype) or category(t.dtype) in "biu"):
        with device(parallel):
            mean = all_reduce(xp.astype(t, xp.float32 if is_half(t.dtype) else xp.float64), op)
            return xp.astype(mean, t.dtype) if is_half(t.dtype) else mean
    if len({component.shape for component in components}) > 1:
        raise InvalidArgumentError(
            f"all_reduce needs one shape, but the components have {[component.shape for component in components]}."
        )

    def finish(total: Tensor) -> Tensor:
        return total / len(components) if op == "mean" else total

    def reduce(_component_index: int) -> Tensor:
        return finish(functools.reduce(_COMBINERS[op], map(_temporary_copy, components)))

    # Two devices that exchange whole components send no more than a ring would, and have no pieces to concatenate.
    if (
        len(components) > 2
        and components[0].size is not None
        and tensor_meta(components[0]).spec.size_bytes >= RING_MIN_BYTES
    ):
        with set_temporarily(CURRENT, CURRENT.get().without_custom_device):
            return parallel.wrap(_ring_all_reduce(parallel.devices, components, _COMBINERS[op], finish))
    if len(components) <= ALL_TO_ALL_MAX_COMPONENTS:
        return parallel.wrap(map_components(parallel, reduce))
    with parallel.devices[0]:
        total = reduce(0)
    return parallel.wrap(parallel.copy_in(total))


def all_gather(t: Tensor, axis: int = 0) -> Tensor:
    """Concatenate the components of a parallel tensor, and give the result to every component.

    Args:
        t: A tensor on a `ParallelDevice`. Scalar components are stacked into a vector.
        axis: The axis along which to concatenate.

    Returns:
        A tensor on the same parallel device, each of whose components holds the whole concatenation.

    Raises:
        InvalidArgumentError: `t` is not on a parallel device.
    """
    parallel, components = _unpack(t, "all_gather")
    join = xp.concat if components[0].ndim else xp.stack
    return parallel.wrap(map_components(parallel, lambda _: join(list(map(_temporary_copy, components)), axis=axis)))


def broadcast(t: Tensor, source: int = 0) -> Tensor:
    """Copy one component of a parallel tensor to every component.

    Args:
        t: A tensor on a `ParallelDevice`.
        source: The position of the component to copy, counted from 0.

    Returns:
        A tensor on the same parallel device, each of whose components equals the source component.

    Raises:
        InvalidArgumentError: `t` is not on a parallel device, or `source` is out of range.
    """
    parallel, components = _unpack(t, "broadcast")
    if not 0 <= integer(source, "source") < len(components):
        raise InvalidArgumentError(
            f"source is {source}, and the components are numbered from 0 to {len(components) - 1}."
        )
    return parallel.wrap(parallel.copy_in(components[source]))


def _unpack(t: Tensor, collective: str) -> tuple[ParallelDevice, list[Tensor]]:
    """Return a tensor's parallel device, and a new tensor for each of its components.

    A copy on another task is cached for as long as its source lives. With new tensors as the sources, the copies that a
    collective makes are freed when it finishes.
    """
    parallel = getattr(stored_handle(t), "owner", None) if isinstance(t, Tensor) else None
    if not isinstance(parallel, ParallelDevice):
        raise InvalidArgumentError(f"{collective} takes a tensor on a ParallelDevice. Make one with its .pack().")
    return parallel, parallel.unpack(t)


def _temporary_copy(component: Tensor) -> Tensor:
    """Copy a component to the current device without caching the copy.

    A copy on another task is cached for as long as its source lives. Here the source is a duplicate that is dropped at
    once, so nothing else refers to the copy, and the op that consumes it can overwrite it with the result.
    """
    return xp.asarray(copy.copy(component), copy=True)


def _ring_all_reduce(
    devices: Sequence[Device], components: list[Tensor], combine: Any, finish: Callable[[Tensor], Tensor]
) -> tuple[Tensor, ...]:
    """Reduce the components with the ring algorithm, and return the result on each device.

    With n devices, each component is cut into n pieces. In every step, each device receives one piece from its
    predecessor. The first n - 1 steps combine the pieces (reduce-scatter), and the last n - 1 steps distribute the
    results (all-gather). Each link therefore carries less than twice the size of one component.

    Args:
        devices: The devices, in the order of the ring.
        components: The tensor on each device.
        combine: The elementwise function that reduces two pieces to one.
        finish: A function to apply once to each fully reduced piece.
    """
    count, size, shape = len(components), components[0].size, components[0].shape
    spans = list(itertools.pairwise(size * rank // count for rank in range(count + 1)))
    pieces = []
    for component_device, component in zip(devices, components, strict=True):
        with component_device:
            flat = xp.reshape(component, -1)
            pieces.append([slice_along_axis(flat, 0, slice(*span)) for span in spans])
    for step, (rank, component_device) in itertools.product(range(1, 2 * count - 1), enumerate(devices)):
        piece = (rank - step) % count
        with component_device:
            arrived = _temporary_copy(pieces[rank - 1][piece])
            total = combine(arrived, pieces[rank][piece]) if step < count else arrived
            pieces[rank][piece] = finish(total) if step == count - 1 else total
    results = []
    for component_device, local_pieces in zip(devices, pieces, strict=True):
        with component_device:
            results.append(xp.reshape(xp.concat(local_pieces), shape))
    return tuple(results)
