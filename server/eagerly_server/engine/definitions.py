"""Definitions: ops that are bound to their attributes, a backend, a device and the context that issued them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from eagerly_core.execution import programs
from eagerly_core.ops import python
from eagerly_core.ops.op import Attributes, EffectKind, Kernel, Op
from eagerly_core.ops.table import OPS, checked_op
from eagerly_core.ops.variables import VariableCell
from eagerly_protos import worker_pb2 as pb
from eagerly_server.engine import costs, limits
from eagerly_server.engine.budgets import Budget
from eagerly_server.engine.host import EngineHost


class BoundOp:
    """An op that is ready to be called.

    Attributes:
        op: The row of the op table.
        attributes: The attributes, which are already bound to the kernel.
        kernel: Computes the result from the operands.
        overwrite: Computes the result in the memory of an operand that only the given list holds, or returns None.
        label: Names the op in errors and profiles.
        min_operands: The fewest operands that the op takes.
        max_operands: The most operands that the op takes.
    """

    def __init__(
        self, op: Op, attributes: Attributes, kernel: Kernel, overwrite: Callable[[list[Any]], Any] | None, label: str
    ) -> None:
        self.op = op
        self.attributes = attributes
        self.kernel = kernel
        self.overwrite = overwrite
        self.label = label
        self.min_operands, self.max_operands = op.operand_counts[0], op.operand_counts[-1]
        self._cheap_size = costs.cheap_size(op)
        self._cheap_shapes: set[costs.Shapes] = set()  # The operand shapes for which the op is known to be cheap.

    def call(self, operands: list[Any]) -> Any:
        """Run the kernel. The common numbers of operands are spelled out, which saves building a tuple."""
        if len(operands) == 1:
            return self.kernel(operands[0])
        if len(operands) == 2:
            return self.kernel(operands[0], operands[1])
        return self.kernel(*operands)

    def compute(self, operands: list[Any]) -> Any:
        """Run the kernel, reusing the memory of an operand if possible."""
        result = self.overwrite(operands) if self.overwrite else None
        return self.call(operands) if result is None else result

    def is_small(self, operands: list[Any]) -> bool:
        """Return whether the operands' sizes alone show that the op is cheap. See `costs.cheap_size`."""
        size_product = 1
        for operand in operands:
            if type(operand) is not int and type(operand) is not float:
                size = _size_of(operand)
                if not 0 < size <= self._cheap_size:
                    return False
                size_product *= size
                if size_product > self._cheap_size:
                    return False
        return size_product <= self._cheap_size

    def is_cheap(self, operands: list[Any]) -> bool:
        """Return whether an inline step may run the op on these operands."""
        if self.is_small(operands):
            return True
        shapes = tuple([getattr(operand, "shape", ()) for operand in operands])
        if shapes not in self._cheap_shapes:
            if not costs.is_cheap(self.op, self.attributes, shapes):
                return False
            if len(self._cheap_shapes) >= limits.KEPT_CHEAP_SHAPES:
                self._cheap_shapes.clear()
            self._cheap_shapes.add(shapes)
        return True


def _size_of(operand: Any) -> int:
    """Return the number of elements in a NumPy array or a scalar, or 0 for a torch tensor, whose `size` is a method."""
    size = getattr(operand, "size", 1)
    return size if type(size) is int else 0


class BoundOps:
    """The definitions of a context or of one function partition, by id.

    Attributes:
        all: Every definition.
        pure: The ops that the hot loop may run, because they have no side effects and overwrite no operand.
    """

    def __init__(self, host: EngineHost, budget: Budget | None) -> None:
        self._host = host
        self._budget = budget
        self.all: dict[int, BoundOp] = {}
        self.pure: dict[int, BoundOp] = {}

    def add(self, messages: Iterable[pb.Definition]) -> None:
        """Bind each message to a kernel. This may import the module of a custom op."""
        for message in messages:
            definition = self.all[message.id] = self._define(message)
            if not (definition.op.stateful or definition.overwrite):
                self.pure[message.id] = definition

    def remove(self, number: int) -> None:
        """Forget the definition with this id, if there is one. Parked ops keep their own reference to it."""
        self.all.pop(number, None)
        self.pure.pop(number, None)

    def _define(self, message: pb.Definition) -> BoundOp:
        attributes, backend, overwrite = programs.unpack_attributes(message.attributes), self._host.backend, None
        name = message.op[:1000]
        op = python.find(name, self._host.allows_python) if ":" in name else checked_op(name, attributes)
        if op.effect_kind in (EffectKind.PURE, EffectKind.VARIABLE_UPDATE):
            kernel = backend.kernel(op, attributes, message.device, message.widens)
            if message.reuses and not message.widens:
                overwrite = backend.overwriter(op, attributes)
        elif op.effect_kind is EffectKind.VARIABLE:
            kernel = self._lookup_kernel(attributes, message.device) if attributes else op.kernel
        else:
            kernel = functools.partial(op.kernel, self._host.kernel_context(message.context), **attributes)
        if self._budget:
            kernel = self._budget.guard(op, kernel, attributes)
        label = f"{op.name} {str(attributes['key'])[:100]!r}" if "key" in attributes else op.name
        return BoundOp(op, attributes, kernel, overwrite, label)

    def _lookup_kernel(self, attributes: Attributes, device: str) -> Kernel:
        """Return the kernel of a read with an index, which applies the backend's "gather" to the variable's array."""
        gather = self._host.backend.kernel(OPS["gather"], attributes, device, widens=False)
        if self._budget:
            gather = self._budget.guard(OPS["gather"], gather, attributes)
        return functools.partial(VariableCell.select, kernel=gather)
