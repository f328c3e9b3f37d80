"""ParallelDevice: one program, run on several devices."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from eagerly.devices.custom import CustomDevice, PendingOp, common_spec
from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.handles import CustomHandle, Handle, TensorMeta, meta_of
from eagerly.runtime.operations import COPY
from eagerly.runtime.scopes import Device, device, set_temporarily
from eagerly.runtime.state import CURRENT
from eagerly.tensors.tensor import Tensor, storage_of, stored_handle
from eagerly.tensors.variable import Variable, variable_over
from eagerly_core import errors
from eagerly_core.ops.specs import SCALAR_TYPES

_next_number = itertools.count().__next__


class ParallelDevice(CustomDevice):
    """A tensor on it has a component on each of its devices, and an op runs on all of them.

    An ordinary tensor is the same for every component. The devices may repeat, and may be parallel themselves.
    """

    def __init__(self, devices: Iterable[str | CustomDevice]) -> None:
        self.devices: tuple[Device, ...] = () if isinstance(devices, str) else tuple(map(device, devices))
        if not self.devices:
            raise errors.InvalidArgumentError(f"A ParallelDevice takes a list of one or more devices, not {devices!r}.")
        for component_device in self.devices:
            with component_device:  # Which raises if there is no such device.
                pass
        super().__init__(f"/job:localhost/replica:0/task:0/device:PARALLEL:{_next_number()}")

    def pack(self, tensors: Sequence[Any]) -> Tensor:
        """One tensor of these components, each copied to its device. Variables stay put, and give a variable."""
        components = list(tensors)
        if len(components) != len(self.devices):
            raise errors.InvalidArgumentError(
                f"{self.name} has {len(self.devices)} components, and pack got {len(components)}."
            )
        if any(
            isinstance(component, Tensor) and getattr(stored_handle(component), "owner", None) is self
            for component in components
        ):
            raise errors.InvalidArgumentError(f"A component cannot itself be on {self.name}. Unpack it first.")
        if all(isinstance(component, Variable) for component in components):
            cells = tuple([storage_of(component) for component in components])
            return variable_over(Tensor(CustomHandle(TensorMeta(common_spec(cells), None, True), self, cells)))
        return self.wrap(map_components(self, lambda index: Tensor(dispatch(COPY, _as_array(components[index])))))

    def unpack(self, tensor: Tensor) -> list[Tensor]:
        """Return the components of a tensor on this device. Those of a variable are its values as they are now.

        A component whose task is lost raises that task's error when it is used. The other components are unaffected.

        Args:
            tensor: A tensor or a variable on this device.

        Raises:
            InvalidArgumentError: The tensor is not on this device.
        """
        # Reading a parallel variable is an op on every task, so each component is read separately instead.
        if isinstance(tensor, Variable):
            return [_current_value(variable_over(cell)) for cell in self.unwrap(storage_of(tensor))]
        return [_current_value(component) for component in self.unwrap(tensor)]

    def copy_in(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return map_components(self, lambda _: Tensor(dispatch(COPY, tensor)))

    def copy_out(self, value: tuple[Tensor, ...]) -> Tensor:
        if len(value) > 1:
            raise errors.UnimplementedError(
                f"A tensor on {self.name} has {len(value)} components, so it has no one value to read or to use on "
                "another device. Call .unpack() on the parallel device."
            )
        return value[0]

    def execute(self, op: PendingOp, *inputs: Any) -> tuple[Any, ...]:
        """Run an op on each component. If a task is lost, the others still run it, so that their variables agree."""
        failures: list[errors.EagerlyError] = []

        def run_on(index: int) -> Any:
            try:
                return op(*[operand if type(operand) in SCALAR_TYPES else operand[index] for operand in inputs])
            except (errors.UnavailableError, errors.AbortedError) as error:
                failures.append(error)
                return None

        results = map_components(self, run_on)
        if failures:
            raise failures[0]
        return results


def map_components(parallel: ParallelDevice, action: Callable[[int], Any]) -> tuple[Any, ...]:
    """Call `action` with each component's index, in the scope of that component's device, and return the results."""
    results = []
    with set_temporarily(CURRENT, CURRENT.get().physical):
        for index, component_device in enumerate(parallel.devices):
            with component_device:
                results.append(action(index))
    return tuple(results)


def _current_value(component: Tensor) -> Tensor:
    """Return a new tensor with a component's value. If the component is lost, the new tensor is lost too."""
    handle = stored_handle(component)
    if type(handle) is CustomHandle and isinstance(handle.owner, ParallelDevice):
        return handle.owner.wrap(tuple(handle.owner.unpack(component)))
    if not _is_lost(handle):
        try:
            return component.read() if isinstance(component, Variable) else component.__copy__()
        except errors.EagerlyError:
            if not _is_lost(handle):
                raise
    return Tensor(Handle(meta_of(handle.meta.spec, handle.meta.device), handle.stream))


def _is_lost(handle: Any) -> bool:
    return type(handle) is Handle and handle.stream.failure is not None


def _as_array(value: Any) -> Any:
    return np.asarray(value) if type(value) in SCALAR_TYPES else value
