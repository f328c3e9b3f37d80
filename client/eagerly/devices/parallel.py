"""`ParallelDevice`, a custom device that runs every op on each of several devices."""

from __future__ import annotations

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
from eagerly.tensors.variable import Variable, variable_from_cell
from eagerly_core import errors
from eagerly_core.ops.specs import SCALAR_TYPES

_next_number = itertools.count().__next__


class ParallelDevice(CustomDevice):
    """A device that runs every op on each of several underlying devices, for data parallelism.

    A tensor on it has one *component* on each underlying device. An op runs here inside `device(parallel)`, or outside
    any device scope if one of its operands is here. An ordinary tensor that is an operand is copied to every component.
    Use `pack` to create a tensor with different components, and `unpack` to read them.

    Args:
        devices: The underlying devices, as names or custom devices. A device may appear more than once, and may itself
            be a parallel device.

    Attributes:
        devices: The underlying devices, in the order of the components.

    Raises:
        InvalidArgumentError: `devices` is empty or is a single string, or one of the devices does not exist.

    Example:
        ```python
        pair = eg.ParallelDevice(["/device:CPU:0", "/device:CPU:0"])
        doubled = pair.pack([1, 2]) * 2
        assert [int(component) for component in pair.unpack(doubled)] == [2, 4]
        ```
    """

    def __init__(self, devices: Iterable[str | CustomDevice]) -> None:
        self.devices: tuple[Device, ...] = () if isinstance(devices, str) else tuple(map(device, devices))
        if not self.devices:
            raise errors.InvalidArgumentError(f"A ParallelDevice takes a list of one or more devices, not {devices!r}.")
        for component_device in self.devices:
            with component_device:  # Entering the scope raises if the device does not exist.
                pass
        super().__init__(f"/job:localhost/replica:0/task:0/device:PARALLEL:{_next_number()}")

    def pack(self, tensors: Sequence[Any]) -> Tensor:
        """Combine one value for each underlying device into a tensor on this device.

        Args:
            tensors: The components, as tensors, arrays or numbers of one dtype. Each is copied to its device. If all of
                them are variables, they are not copied.

        Returns:
            A tensor on this device. If all components are variables, it is a variable that shares their storage.

        Raises:
            InvalidArgumentError: The number of components is wrong, or a component is already on this device.
            InvalidTypeError: The components have different dtypes.
        """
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
            # A cell is the tensor that refers to a variable itself, and not to one of its values.
            cells = tuple([storage_of(component) for component in components])
            meta = TensorMeta(common_spec(cells), device=None, is_resource=True)
            return variable_from_cell(Tensor(CustomHandle(meta, self, cells)))
        return self.wrap(map_components(self, lambda index: Tensor(dispatch(COPY, _as_array(components[index])))))

    def unpack(self, tensor: Tensor) -> list[Tensor]:
        """Return the components of a tensor on this device.

        A component whose task is lost raises that task's error when it is used. The other components are unaffected.

        Args:
            tensor: A tensor or a variable on this device.

        Returns:
            One tensor for each underlying device. For a variable, these are snapshots of its current values.

        Raises:
            InvalidArgumentError: The tensor is not on this device.
        """
        # Reading the whole variable would raise if any of its tasks were lost, so each component is read separately.
        if isinstance(tensor, Variable):
            return [_current_value(variable_from_cell(cell)) for cell in self.unwrap(storage_of(tensor))]
        return [_current_value(component) for component in self.unwrap(tensor)]

    def copy_in(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Copy a tensor to every underlying device.

        Args:
            tensor: A tensor that is not on this device.

        Returns:
            One copy for each underlying device.
        """
        return map_components(self, lambda _: Tensor(dispatch(COPY, tensor)))

    def copy_out(self, value: tuple[Tensor, ...]) -> Tensor:
        """Return the only component of a tensor. Use `unpack` for a tensor that has several.

        Args:
            value: The tensor's components.

        Returns:
            The component.

        Raises:
            UnimplementedError: There is more than one component.
        """
        if len(value) > 1:
            raise errors.UnimplementedError(
                f"A tensor on {self.name} has {len(value)} components, so it has no single value to read or use on "
                "another device. Call .unpack() on the parallel device."
            )
        return value[0]

    def execute(self, op: PendingOp, *inputs: Any) -> tuple[Any, ...]:
        """Run an op on each underlying device.

        If a task is lost, the op still runs on the others before the error is raised, so that their variables agree.

        Args:
            op: The op to run.
            *inputs: A tuple of components for each tensor operand. Python scalars are passed unchanged.

        Returns:
            The op's result on each underlying device.
        """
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
    with set_temporarily(CURRENT, CURRENT.get().without_custom_device):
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
    # No op produces this handle. Its task is lost, so any use of it raises that task's error.
    return Tensor(Handle(meta_of(handle.meta.spec, handle.meta.device), handle.stream))


def _is_lost(handle: Any) -> bool:
    return type(handle) is Handle and handle.stream.failure is not None


def _as_array(value: Any) -> Any:
    return np.asarray(value) if type(value) in SCALAR_TYPES else value
