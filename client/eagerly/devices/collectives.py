"""Collectives over a parallel tensor's components.

They are made of ordinary ops and copies. So the bytes go straight between workers, they can be traced and
differentiated, and one component's failure reaches every result as the first cause.
"""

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
from eagerly.xp.manipulation import part_along
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import category, is_half

RING_MIN_BYTES = 256 << 10
ALL_TO_ALL_MAX_COMPONENTS = 3

_COMBINERS: dict[str, Any] = {"sum": xp.add, "mean": xp.add, "prod": xp.multiply, "min": xp.minimum, "max": xp.maximum}


def all_reduce(t: Tensor, op: Literal["sum", "mean", "prod", "min", "max"] = "sum") -> Tensor:
    """Gives every component the same reduction, bit for bit, of all of them."""
    if op not in _COMBINERS:
        raise InvalidArgumentError(f"op is {op!r}. Use one of {', '.join(map(repr, _COMBINERS))}.")
    parallel, components = _unpack(t, "all_reduce")
    if op == "mean" and (is_half(t.dtype) or category(t.dtype) in "biu"):  # Their sum could overflow.
        with device(parallel):
            mean = all_reduce(xp.astype(t, xp.float32 if is_half(t.dtype) else xp.float64), op)
            return xp.astype(mean, t.dtype) if is_half(t.dtype) else mean
    if len({component.shape for component in components}) > 1:
        raise InvalidArgumentError(
            f"all_reduce needs one shape, and the components have {[component.shape for component in components]}."
        )

    def finish(total: Tensor) -> Tensor:
        return total / len(components) if op == "mean" else total

    def reduce(_: int) -> Tensor:
        return finish(functools.reduce(_COMBINERS[op], map(_temporary_copy, components)))

    # Two components that simply swap send no more than a ring does, and have no pieces to join.
    if (
        len(components) > 2
        and components[0].size is not None
        and tensor_meta(components[0]).spec.size_bytes >= RING_MIN_BYTES
    ):
        with set_temporarily(CURRENT, CURRENT.get().physical):
            return parallel.wrap(_ring_all_reduce(parallel.devices, components, _COMBINERS[op], finish))
    if len(components) <= ALL_TO_ALL_MAX_COMPONENTS:
        return parallel.wrap(map_components(parallel, reduce))
    with parallel.devices[0]:
        total = reduce(0)
    return parallel.wrap(parallel.copy_in(total))


def all_gather(t: Tensor, axis: int = 0) -> Tensor:
    """Gives every component all of them, joined along an axis. Scalars become a vector."""
    parallel, components = _unpack(t, "all_gather")
    join = xp.concat if components[0].ndim else xp.stack
    return parallel.wrap(map_components(parallel, lambda _: join(list(map(_temporary_copy, components)), axis=axis)))


def broadcast(t: Tensor, source: int = 0) -> Tensor:
    """Gives every component the value of the one numbered `source`."""
    parallel, components = _unpack(t, "broadcast")
    if not 0 <= integer(source, "source") < len(components):
        raise InvalidArgumentError(
            f"source is {source}, and the components are numbered from 0 to {len(components) - 1}."
        )
    return parallel.wrap(parallel.copy_in(components[source]))


def _unpack(t: Tensor, collective: str) -> tuple[ParallelDevice, list[Tensor]]:
    """Fresh ones, so that the copies that other tasks get of them go when the collective is done."""
    parallel = getattr(stored_handle(t), "owner", None) if isinstance(t, Tensor) else None
    if not isinstance(parallel, ParallelDevice):
        raise InvalidArgumentError(f"{collective} takes a tensor on a ParallelDevice. Make one with its .pack().")
    return parallel, parallel.unpack(t)


def _temporary_copy(component: Tensor) -> Tensor:
    """The copy is of a twin that goes at once. So nothing keeps it as a mirror, and the next op may write over it."""
    return xp.asarray(copy.copy(component), copy=True)


def _ring_all_reduce(
    devices: Sequence[Device], components: list[Tensor], combine: Any, finish: Callable[[Tensor], Tensor]
) -> tuple[Tensor, ...]:
    """Each piece goes round once to be reduced, and once more to be shared. No link carries twice the tensor."""
    count, size, shape = len(components), components[0].size, components[0].shape
    spans = list(itertools.pairwise(size * rank // count for rank in range(count + 1)))
    pieces = []
    for component_device, component in zip(devices, components, strict=True):
        with component_device:
            flat = xp.reshape(component, -1)
            pieces.append([part_along(flat, 0, slice(*span)) for span in spans])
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
