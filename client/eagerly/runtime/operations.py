"""An op with its attributes. Equal ones are one object while they are in use, so a cache key hashes quickly."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from eagerly_core.execution.programs import pack_attributes
from eagerly_core.ops.specs import SCALAR_TYPES, Spec
from eagerly_core.ops.table import OPS, Attributes, Op

MAX_OPERATIONS = 10_000


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    op: Op
    attributes: Attributes
    packed_attributes: str
    is_pinned: bool  # Runs where its first operand lives, whatever the scope.
    anchors: bool  # Its result stands for a variable.

    def infer(self, operands: Sequence[Any]) -> Spec:
        """The result's spec, from scalars and anything that has a kind."""
        return self.op.infer(
            [type(it) if type(it) in SCALAR_TYPES else it.kind.spec for it in operands], self.attributes
        )


@functools.lru_cache(MAX_OPERATIONS, typed=True)
def operation(name: str, /, *, pinned: bool = False, anchors: bool = False, **attributes: Any) -> Operation:
    """Attributes must be plain: None, bool, int, float, str, and tuples of None, int and such tuples."""
    return Operation(OPS[name], attributes, pack_attributes(attributes), pinned, anchors)


COPY = operation("identity")
