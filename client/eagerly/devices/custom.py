"""CustomDevice: a device whose ops are Python on the client, which issues other ops."""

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
    """What `execute` is to do. Calling it on tensors and scalars runs it in the current scope."""

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self.name = operation.op.name
        self.attributes = MappingProxyType(operation.attributes)

    def __call__(self, *inputs: Any) -> Tensor | None:
        result = dispatch(self._operation, *inputs)
        return Tensor(result) if self._operation.op.has_result else None


class CustomDevice(DeviceHandler):
    """Subclass it, and use it through `device(...)`. As it stands, it passes everything through.

    A tensor on it wraps a *value* of your choice, best made of tensors in tuples, lists, dicts or dataclasses, which
    tapes and traced functions can follow. The hooks run in the scope around the device's own.
    """

    attracts_ops = True
    """Whether it takes an op that has an input on it, and is not placed there."""

    def __init__(self, name: str) -> None:
        """`name` is a full one, such as '/job:localhost/replica:0/task:0/device:CUSTOM:0'."""
        self._name, topology = DeviceName.parse(name), current_topology()
        if None in self._name:
            raise errors.InvalidArgumentError(
                f"A custom device needs a full name, such as '/job:localhost/replica:0/task:0/device:CUSTOM:0', "
                f"not {name!r}."
            )
        is_physical = any(device.answers_to(self._name) for device in topology.local + topology.remote)
        if is_physical or CUSTOM_DEVICES.setdefault(self._name, self) is not self:
            raise errors.AlreadyExistsError(f"There is a device {self.name} already. Choose another name, or close it.")

    @property
    def name(self) -> str:
        return str(self._name)

    def copy_in(self, tensor: Tensor) -> Any:
        """The value for a tensor that comes from elsewhere."""
        return Tensor(dispatch(COPY, tensor))

    def copy_out(self, value: Any) -> Tensor:
        """The tensor for a value that is read, or that an op elsewhere uses."""
        return as_tensor(value)

    def execute(self, op: PendingOp, *inputs: Any) -> Any:
        """The value of an op's result, from values and Python scalars. The op has `.name` and `.attributes`."""
        return op(*inputs)

    def wrap(self, value: Any) -> Tensor:
        """A tensor on this device, with the dtype and shape of the tensors or arrays in the value."""
        return Tensor(CustomHandle(TensorMeta(common_spec(value), None, False), self, value))

    def unwrap(self, tensor: Tensor) -> Any:
        handle = handle_of(tensor) if isinstance(tensor, Tensor) else None
        if type(handle) is not CustomHandle or handle.owner is not self:
            raise errors.InvalidArgumentError(f"This is not a tensor on {self.name}.")
        return handle.payload

    def close(self) -> None:
        """Frees its name."""
        if CUSTOM_DEVICES.get(self._name) is self:
            CUSTOM_DEVICES.discard(self._name)
            caches.clear_all()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _export(self, wrapped: CustomHandle) -> Tensor:
        with set_temporarily(CURRENT, CURRENT.get().physical):
            return self.copy_out(wrapped.payload)

    def _route(self, operation: Operation, operands: Sequence[Any], scope: Scope) -> Any:
        target = _target_of(operation, operands, scope)
        with set_temporarily(CURRENT, scope.physical):
            if target is None:
                return dispatch(
                    operation, *[export(operand) if type(operand) is CustomHandle else operand for operand in operands]
                )
            return target._run(operation, operands)

    def _run(self, operation: Operation, operands: Sequence[Any]) -> CustomHandle | None:
        values = [operand if type(operand) in SCALAR_TYPES else self._value_of(operand) for operand in operands]
        is_copy_in = operation is COPY and getattr(operands[0], "owner", None) is not self
        value = values[0] if is_copy_in else self.execute(PendingOp(operation), *values)
        if not operation.op.has_result:
            return None
        operand_specs: list[Any] = [
            type(operand) if type(operand) in SCALAR_TYPES else operand.meta.spec for operand in operands
        ]
        spec = _infer_spec(operation, *operand_specs)
        return CustomHandle(TensorMeta(spec or common_spec(value), None, operation.returns_resource), self, value)

    def _value_of(self, operand: Any) -> Any:
        if type(operand) is CustomHandle and operand.owner is self:
            return operand.payload
        return self.copy_in(Tensor(dispatch(COPY, operand) if type(operand) is HostArray else operand))


def common_spec(value: Any) -> Spec:
    leaves: list[Any] = []
    flatten(value, leaves, Mode.WHOLE)
    return _merge_specs(
        [tensor_meta(leaf).spec if isinstance(leaf, Tensor) else Spec(leaf.dtype, leaf.shape) for leaf in leaves]
    )


def _merge_specs(specs: Sequence[Spec]) -> Spec:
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
    """None where only the value can tell."""
    if not all(operand.is_known for operand in operands if isinstance(operand, Spec)):
        return None
    spec = operation.op.infer(operands, operation.attributes)
    return spec if spec.is_known else None


def _target_of(operation: Operation, operands: Sequence[Any], scope: Scope) -> Any:
    """The custom device that is to run the op, or None for a physical one."""
    owners = list(dict.fromkeys(operand.owner for operand in operands if type(operand) is CustomHandle))
    if operation.is_colocated:
        return getattr(operands[0], "owner", None)
    if scope.custom or scope.colocate_with or scope.request != DeviceName():
        return scope.custom
    if len(owners) > 1:
        raise errors.InvalidArgumentError(
            f"{operation.op.name} has inputs on both {owners[0].name} and {owners[1].name}. Place it on one of them."
        )
    if not getattr(owners[0], "attracts_ops", True):
        raise errors.InvalidArgumentError(
            f"{operation.op.name} has an input on {owners[0].name}, which takes only ops that are placed there."
        )
    return owners[0]
