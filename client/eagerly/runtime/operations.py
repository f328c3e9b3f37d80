"""An op with its attributes. Equal ones are one object while they are in use, so a cache key hashes quickly."""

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
"""Below this, a new buffer costs less than the search for one to overwrite."""


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    op: Op
    attributes: Attributes
    packed_attributes: str
    is_colocated: bool = False  # Runs where its first operand lives, whatever the scope.
    returns_resource: bool = False  # Its result stands for a variable.

    def __post_init__(self) -> None:
        limits.check_operation(self.op.name, self.attributes, self.packed_attributes)

    def infer(self, operands: Sequence[Any]) -> Spec:
        """The result's spec, from scalars and anything that has a kind."""
        limits.check_operand_count(self.op.name, len(operands))
        return self.op.infer(_operand_specs(operands), self.attributes)

    def definition(
        self, operands: Sequence[Any], result: Spec, device: PhysicalDevice, topology: Topology
    ) -> OpDefinition:
        """Return what defines this operation on a device, for operands like these, in the context of a topology."""
        op, device_name = self.op, "" if device.name.type == "CPU" else f"{device.name.type}:{device.name.number}"
        name, attributes = op.name, self.packed_attributes
        if name in SUBSTITUTES and device.stream.op_table_version < SUBSTITUTES[name][0]:
            name, attributes = SUBSTITUTES[name][1], pack_attributes(SUBSTITUTES[name][2])
        reuses = bool(op.is_elementwise or op.in_place) and (op.stateful or result.size_bytes >= REUSE_FROM_BYTES)
        context = topology.key if op.stateful and device.topology is None else 0  # The local task serves all contexts.
        return OpDefinition(name, attributes, device_name, reuses, op.widens(_operand_specs(operands)), context)


@functools.lru_cache(MAX_OPERATIONS, typed=True)
def operation(name: str, /, *, colocated: bool = False, returns_resource: bool = False, **attributes: Any) -> Operation:
    """Attributes must be plain: None, bool, int, float, str, and tuples of None, int and such tuples."""
    return Operation(OPS[name], attributes, pack_attributes(attributes), colocated, returns_resource)


def checked_operation(
    name: str, attributes: Attributes, colocated: bool = False, returns_resource: bool = False
) -> Operation:
    """For a name and attributes that a user's pass or a file gave."""
    packed = pack_attributes(dict(attributes))
    return Operation(
        CUSTOM_OPS.get(name) or checked_op(name, attributes),
        unpack_attributes(packed),
        packed,
        colocated,
        returns_resource,
    )


def _operand_specs(operands: Sequence[Any]) -> list[Operand]:
    return [type(operand) if type(operand) in SCALAR_TYPES else operand.meta.spec for operand in operands]


COPY = operation("identity")
ALIAS = operation("identity", colocated=True)
"""Gives another handle to a value, where it is."""
DEEP_COPY = operation("copy", colocated=True)
"""Gives a value whose memory nothing else has."""
FETCH_SHAPE = operation("measure", colocated=True, dtype="uint8")
