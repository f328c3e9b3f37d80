"""`CustomDevice`, the base class of devices that are implemented in Python on the client.

A tensor on a custom device holds a `CustomHandle`, which pairs the device with a value of the device's choice. When an
op is placed on such a device or has an operand on one, `dispatch` calls `_route`. That method converts the operands to
values, calls the subclass's `execute` and wraps the result. Traces and tapes see only the ordinary ops that the
subclass issues, so they need no knowledge of custom devices.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from eagerly.runtime import caches
from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.handles import CustomHandle, HostArray, TensorMeta
from eagerly.runtime.operations import COPY, MAX_OPERATIONS, Operation
from eagerly.runtime.scopes import set_temporarily
from eagerly.runtime.state import CURRENT, CUSTOM_DEVICES, DeviceHandler, Scope, export
from eagerly.runtime.topology import current_topology
from eagerly.tensors.structures import Mode, flatten
from eagerly.tensors.tensor import RAGGED, Tensor, handle_of, tensor_meta
from eagerly.xp.arguments import as_tensor
from eagerly_core import errors
from eagerly_core.cluster.names import DeviceName
from eagerly_core.ops.specs import SCALAR_TYPES, UNKNOWN, Operand, Spec


class PendingOp:
    """An op that `CustomDevice.execute` has been asked to run.

    Args:
        operation: The op together with its attributes.

    Attributes:
        name: The op's name, such as "add".
        attributes: A read-only mapping of the op's parameters that are not tensors, such as `axis`.
    """

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self.name = operation.op.name
        self.attributes = MappingProxyType(operation.attributes)

    def __call__(self, *inputs: Any) -> Tensor | None:
        """Run the op in the current device scope.

        Args:
            *inputs: The operands, as tensors and Python scalars.

        Returns:
            The result, or None if the op has no result.
        """
        result = dispatch(self._operation, *inputs)
        return Tensor(result) if self._operation.op.has_result else None


class CustomDevice(DeviceHandler):
    """The base class of devices that intercept ops on the client, for example to log or to replicate them.

    Override any of the hooks `copy_in`, `copy_out` and `execute`, and pass an instance to `device`. The default hooks
    run every op unchanged. Hooks run in the device scope that encloses the custom device, so their ops do not come back
    to it.

    A tensor on the device wraps a *value* of your choice. If the value consists of tensors, which may be nested in
    tuples, lists, dicts and dataclasses, then gradient tapes and traced functions work with it.

    Args:
        name: A full device name, such as "/job:localhost/replica:0/task:0/device:CUSTOM:0".

    Raises:
        AlreadyExistsError: Another device has that name.
        InvalidArgumentError: The name is malformed or partial.

    Example:
        ```python
        class Logging(eg.CustomDevice):
            def execute(self, op, *inputs):
                print(op.name)
                return op(*inputs)

        with eg.device(Logging("/job:localhost/replica:0/task:0/device:LOGGING:0")):
            total = xp.sum(xp.ones(3))
        ```
    """

    attracts_ops = True
    """Whether an op with an operand here, and no device scope, runs here. If false, such an op is an error."""

    def __init__(self, name: str) -> None:
        self._name, topology = DeviceName.parse(name), current_topology()
        if None in self._name:  # A `DeviceName` is a tuple, in which a missing field is None.
            raise errors.InvalidArgumentError(
                f"A custom device needs a full name, such as '/job:localhost/replica:0/task:0/device:CUSTOM:0', "
                f"not {name!r}."
            )
        is_physical = any(device.matches(self._name) for device in topology.local + topology.remote)
        if is_physical or CUSTOM_DEVICES.setdefault(self._name, self) is not self:
            raise errors.AlreadyExistsError(f"There is a device {self.name} already. Choose another name, or close it.")

    @property
    def name(self) -> str:
        """The device's full name."""
        return str(self._name)

    def copy_in(self, tensor: Tensor) -> Any:
        """Convert a tensor from another device to this device's representation. By default, copy the tensor.

        Args:
            tensor: A tensor that is copied to this device, or is an operand of an op that runs here.

        Returns:
            The value that represents the tensor on this device.
        """
        return Tensor(dispatch(COPY, tensor))

    def copy_out(self, value: Any) -> Tensor:
        """Convert a value on this device to an ordinary tensor. By default, the value is that tensor.

        Args:
            value: The value of a tensor that is being read, or is an operand of an op on another device.

        Returns:
            A tensor that is not on this device.
        """
        return as_tensor(value)

    def execute(self, op: PendingOp, *inputs: Any) -> Any:
        """Run an op on this device. By default, call `op(*inputs)`.

        In a traced function, this hook runs only during tracing.

        Args:
            op: The op. It has a `name` and `attributes`, and calling it with tensors runs it.
            *inputs: The value of each tensor operand. Python scalars are passed unchanged.

        Returns:
            The value that represents the op's result on this device.
        """
        return op(*inputs)

    def wrap(self, value: Any) -> Tensor:
        """Create a tensor on this device from a value, without calling `copy_in`.

        Args:
            value: A tensor or an array, or a nested structure of them.

        Returns:
            A tensor with the dtype and shape that the tensors in the value share. A length in which they differ is
            None.

        Raises:
            InvalidTypeError: The value holds no tensor or array, or holds several dtypes.
        """
        return Tensor(CustomHandle(TensorMeta(common_spec(value), device=None, is_resource=False), self, value))

    def unwrap(self, tensor: Tensor) -> Any:
        """Return the value that a tensor on this device wraps, without calling `copy_out`.

        Args:
            tensor: A tensor on this device.

        Returns:
            The value that `copy_in` or `execute` returned, or that was passed to `wrap`.

        Raises:
            InvalidArgumentError: The tensor is not on this device.
        """
        handle = handle_of(tensor) if isinstance(tensor, Tensor) else None
        if type(handle) is not CustomHandle or handle.owner is not self:
            raise errors.InvalidArgumentError(f"This is not a tensor on {self.name}.")
        return handle.payload

    def close(self) -> None:
        """Unregister the device, so that another device can use its name. Closing it again does nothing."""
        if CUSTOM_DEVICES.get(self._name) is self:
            CUSTOM_DEVICES.discard(self._name)
            caches.clear_all()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _export(self, wrapped: CustomHandle) -> Tensor:
        """Call `copy_out` for a handle on this device, outside the scope of any custom device."""
        with set_temporarily(CURRENT, CURRENT.get().without_custom_device):
            return self.copy_out(wrapped.payload)

    def _route(self, operation: Operation, operands: Sequence[Any], scope: Scope) -> Any:
        """Run an op that involves a custom device, and return the result's handle.

        The op may belong on this device, on another custom device or on a physical device.
        """
        target = _target_of(operation, operands, scope)
        with set_temporarily(CURRENT, scope.without_custom_device):
            if target is None:
                return dispatch(
                    operation, *[export(operand) if type(operand) is CustomHandle else operand for operand in operands]
                )
            return target._run(operation, operands)

    def _run(self, operation: Operation, operands: Sequence[Any]) -> CustomHandle | None:
        """Run an op on this device. A copy from another device needs only `copy_in`, so it skips `execute`."""
        values = [operand if type(operand) in SCALAR_TYPES else self._value_of(operand) for operand in operands]
        is_copy_in = operation is COPY and getattr(operands[0], "owner", None) is not self
        value = values[0] if is_copy_in else self.execute(PendingOp(operation), *values)
        if not operation.op.has_result:
            return None
        operand_specs: list[Any] = [
            type(operand) if type(operand) in SCALAR_TYPES else operand.meta.spec for operand in operands
        ]
        spec = _infer_spec(operation, *operand_specs)
        meta = TensorMeta(spec or common_spec(value), device=None, is_resource=operation.returns_resource)
        return CustomHandle(meta, self, value)

    def _value_of(self, operand: Any) -> Any:
        """Return the value for an operand, which is copied in if it is not on this device."""
        if type(operand) is CustomHandle and operand.owner is self:
            return operand.payload
        return self.copy_in(Tensor(dispatch(COPY, operand) if type(operand) is HostArray else operand))


def common_spec(value: Any) -> Spec:
    """Return the dtype and shape that describe all the tensors and arrays in a nested value."""
    leaves: list[Any] = []
    flatten(value, leaves, Mode.WHOLE)
    return _merge_specs(
        [tensor_meta(leaf).spec if isinstance(leaf, Tensor) else Spec(leaf.dtype, leaf.shape) for leaf in leaves]
    )


def _merge_specs(specs: Sequence[Spec]) -> Spec:
    """Merge shapes of one dtype. A length on which they differ is unknown, and different ranks give `RAGGED`."""
    if len({(spec.dtype, len(spec.parts)) for spec in specs}) != 1:
        raise errors.InvalidTypeError(
            f"A tensor has one dtype, and its value holds {', '.join(map(str, specs)) or 'no tensor'}."
        )
    if len({len(spec.shape) for spec in specs}) > 1 or any(spec.shape is RAGGED for spec in specs):
        return Spec(specs[0].dtype, RAGGED)
    shape = tuple(
        [
            column[0] if len(set(column)) == 1 else UNKNOWN
            for column in zip(*[spec.shape for spec in specs], strict=True)
        ]
    )
    return Spec(specs[0].dtype, shape, tuple(map(_merge_specs, zip(*[spec.parts for spec in specs], strict=True))))


@functools.lru_cache(MAX_OPERATIONS)
def _infer_spec(operation: Operation, *operands: Operand) -> Spec | None:
    """Infer the dtype and shape of an op's result, or return None if an operand or the result has an unknown length."""
    if not all(operand.is_known for operand in operands if isinstance(operand, Spec)):
        return None
    spec = operation.op.infer(operands, operation.attributes)
    return spec if spec.is_known else None


def _target_of(operation: Operation, operands: Sequence[Any], scope: Scope) -> Any:
    """Return the custom device that should run an op, or None if a physical device should run it."""
    owners = list(dict.fromkeys(operand.owner for operand in operands if type(operand) is CustomHandle))
    if operation.is_colocated:
        return getattr(operands[0], "owner", None)
    if scope.custom_device or scope.colocate_with or scope.request != DeviceName():  # A device scope is in effect.
        return scope.custom_device
    if len(owners) > 1:
        raise errors.InvalidArgumentError(
            f"{operation.op.name} has inputs on both {owners[0].name} and {owners[1].name}. Place it on one of them."
        )
    if not getattr(owners[0], "attracts_ops", True):
        raise errors.InvalidArgumentError(
            f"{operation.op.name} has an input on {owners[0].name}, which takes only ops that are placed there."
        )
    return owners[0]
