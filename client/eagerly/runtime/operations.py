"""Operations: an op from the op table together with values for its attributes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from eagerly.runtime import limits
from eagerly.runtime.topology import PhysicalDevice, Topology
from eagerly.streams.stream import OpDefinition
from eagerly_core.execution.programs import pack_attributes, unpack_attributes
from eagerly_core.ops.op import Attributes, Op
from eagerly_core.ops.python import CUSTOM_OPS
from eagerly_core.ops.specs import SCALAR_TYPES, Operand, Spec
from eagerly_core.ops.table import OPS, SUBSTITUTES, checked_op

MAX_OPERATIONS = 10_000
REUSE_FROM_BYTES = 128 << 10
"""The smallest result that may overwrite an operand. Below this size, allocating costs less than checking for reuse."""


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    """An op with its attributes, such as `sum` with `axis=0`.

    Operations hash by identity, which makes them cheap cache keys. `operation()` returns the same object for equal
    arguments.

    Attributes:
        op: The row of the op table.
        attributes: The attributes as Python values.
        packed_attributes: The attributes as JSON, in which form they are sent to a task.
        is_colocated: Whether the op runs on the device of its first operand, whatever the device scope asks for.
        returns_resource: Whether the result belongs to a variable. See `TensorMeta.is_resource`.
    """

    op: Op
    attributes: Attributes
    packed_attributes: str
    is_colocated: bool = False
    returns_resource: bool = False

    def __post_init__(self) -> None:
        limits.check_operation(self.op.name, self.attributes, self.packed_attributes)

    def infer(self, operands: Sequence[Any]) -> Spec:
        """Return the result's dtype and shape. Each operand is a Python scalar or has a `meta` attribute."""
        limits.check_operand_count(self.op.name, len(operands))
        return self.op.infer(_operand_specs(operands), self.attributes)

    def definition(
        self, operands: Sequence[Any], result: Spec, device: PhysicalDevice, topology: Topology
    ) -> OpDefinition:
        """Return the definition that a device's task needs in order to run this operation.

        A worker with an older op table gets a substitute for an op that it lacks.

        Args:
            operands: The operands, of which only the dtypes and shapes matter.
            result: The dtype and shape of the result.
            device: The device that runs the op.
            topology: The devices and settings of the context, or connection to a cluster, that issues the op.
        """
        op, device_name = self.op, "" if device.name.type == "CPU" else f"{device.name.type}:{device.name.number}"
        name, attributes = op.name, self.packed_attributes
        if name in SUBSTITUTES:
            added_in_version, substitute, substitute_attributes = SUBSTITUTES[name]
            if device.stream.op_table_version < added_in_version:
                name, attributes = substitute, pack_attributes(substitute_attributes)
        # `reuses` allows the task to write the result into the memory of an operand.
        reuses = bool(op.is_elementwise or op.in_place) and (op.stateful or result.size_bytes >= REUSE_FROM_BYTES)
        # A local device has no topology and serves all contexts, so a stateful op must say whose state it uses.
        context = topology.key if op.stateful and device.topology is None else 0
        return OpDefinition(name, attributes, device_name, reuses, op.widens(_operand_specs(operands)), context)


@functools.lru_cache(MAX_OPERATIONS, typed=True)
def operation(name: str, /, *, colocated: bool = False, returns_resource: bool = False, **attributes: Any) -> Operation:
    """Return the cached `Operation` for an op's name and attributes, which are trusted to be valid.

    Each attribute must be None, a bool, an int, a float, a str, or a possibly nested tuple of None and ints.
    """
    return Operation(OPS[name], attributes, pack_attributes(attributes), colocated, returns_resource)


def checked_operation(
    name: str, attributes: Attributes, colocated: bool = False, returns_resource: bool = False
) -> Operation:
    """Return an `Operation` after validating a name and attributes that came from a user's graph pass or a file."""
    packed = pack_attributes(dict(attributes))
    return Operation(
        CUSTOM_OPS.get(name) or checked_op(name, attributes),
        unpack_attributes(packed),
        packed,
        colocated,
        returns_resource,
    )


def _operand_specs(operands: Sequence[Any]) -> list[Operand]:
    """Describe operands for the op table: a scalar by its Python type, and anything else by its dtype and shape."""
    return [type(operand) if type(operand) in SCALAR_TYPES else operand.meta.spec for operand in operands]


COPY = operation("identity")
"""Copies a value to the device of the current scope."""
ALIAS = operation("identity", colocated=True)
"""Returns another handle to a value, on the same device."""
DEEP_COPY = operation("copy", colocated=True)
"""Returns a copy on the same device that shares its memory with nothing."""
FETCH_SHAPE = operation("measure", colocated=True, dtype="uint8")
"""Returns a value's dtype and shape as the bytes of a JSON text."""
