"""`SparseRows`, a tensor that is zero except in a few rows, such as the gradient of an embedding lookup.

It holds the row numbers and the rows as two ordinary tensors, its *parts*, so a task knows nothing of sparse tensors.
Code that can work on rows asks for them with `sparse_parts`. Everything else asks for the tensor's handle, which issues
the ops that build the dense value. Those ops are issued in the scope and under the gradient tapes in which the tensor
was created, so the result is the same as if it had been dense from the start.

Building the dense value does not discard the parts, so printing a gradient does not change what an optimiser does with
it. Only a write to the tensor discards them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from eagerly.runtime.dispatch import dispatch, resolve
from eagerly.runtime.handles import CustomHandle, TensorMeta, meta_of
from eagerly.runtime.operations import operation
from eagerly.runtime.scopes import colocated_scope, set_temporarily
from eagerly.runtime.state import CURRENT, TAPES
from eagerly.tensors.indices import normalise
from eagerly.tensors.tensor import Tensor, handle_of, overwrite, stored_handle, tensor_meta
from eagerly_core.ops.specs import DTYPE_NAMES, Shape, Spec, is_half

_MULTIPLY, _DIVIDE, _NEGATIVE = (operation(name, colocated=True) for name in ("multiply", "divide", "negative"))
_CONCAT = operation("concat", colocated=True, axis=0)


class SparseRows(Tensor):
    """A tensor whose value is zeros with `values[i]` added to the row `indices[i]`, for each `i`.

    It is on the device of `values`. It stays sparse when it is negated, multiplied by a scalar, divided by a Python
    number or added to another sparse tensor. Any other op uses its dense value.

    Args:
        indices: The row numbers, as a 1-D tensor of non-negative int64 values, which may repeat.
        values: One row for each index.
        shape: The shape of the dense value.
    """

    __slots__ = ("_body", "_dense", "_parts", "_scope", "_sparse_meta", "_tapes")

    def __init__(self, indices: Tensor, values: Tensor, shape: Shape) -> None:
        self._scope, self._tapes = CURRENT.get().without_custom_device, TAPES.get()
        self._body = _current_body(self._scope.trace)
        # These are handles, so that a later change in place to either argument does not change this tensor.
        self._parts: tuple[Any, Any] | None = resolve(indices, self._scope), resolve(values, self._scope)
        self._sparse_meta = meta_of(Spec(values.dtype, tuple(shape)), self._parts[1].meta.device)
        self._dense: Any = None

    def __neg__(self) -> Tensor:
        parts = self._parts_for_arithmetic()
        return SparseRows(parts[0], Tensor(dispatch(_NEGATIVE, parts[1])), self.shape) if parts else super().__neg__()

    def __mul__(self, other: Any) -> Tensor:
        if _is_scalar_factor(other) and (parts := self._parts_for_arithmetic()):
            return SparseRows(parts[0], Tensor(dispatch(_MULTIPLY, parts[1], other)), self.shape)
        return super().__mul__(other)

    def __rmul__(self, other: Any) -> Tensor:
        return self * other if _is_scalar_factor(other) else super().__rmul__(other)

    def __truediv__(self, other: Any) -> Tensor:
        if _is_finite_number(other) and other and (parts := self._parts_for_arithmetic()):
            return SparseRows(parts[0], Tensor(dispatch(_DIVIDE, parts[1], other)), self.shape)
        return super().__truediv__(other)

    def __add__(self, other: Any) -> Tensor:
        is_alike = isinstance(other, SparseRows) and other._sparse_meta.spec == self._sparse_meta.spec
        if is_alike and self._parts_for_arithmetic() and other._parts_for_arithmetic():
            return sum_sparse([self, other])
        return super().__add__(other)

    @property
    def _handle(self) -> Any:
        """The handle of the dense value, which is built at the first access."""
        if self._dense is not None:
            return self._dense
        dense = self._build_dense()
        if _current_body(self._scope.trace) is self._body:  # A value from an inner branch or loop cannot leave it.
            self._dense = dense
        return dense

    @_handle.setter
    def _handle(self, handle: Any) -> None:
        self._dense, self._parts = handle, None

    @property
    def _meta(self) -> TensorMeta:
        return self._sparse_meta if self._parts else self._dense.meta

    def _write(self, value: Tensor) -> None:
        # A plain tensor from the same function, branch or loop body checks that the write is allowed.
        overwrite(Tensor(self._parts[1] if self._parts else self._dense), value)
        self._handle = handle_of(value)

    def _build_dense(self) -> Any:
        """Issue the ops that compute the dense value, and return its handle."""
        assert self._parts is not None
        (indices, values), dtype = self._parts, DTYPE_NAMES[self.dtype]
        total_dtype = "float32" if is_half(self.dtype) else dtype  # A long sum loses accuracy in 16 bits.
        with set_temporarily(CURRENT, colocated_scope(values, self._scope)), set_temporarily(TAPES, self._tapes):
            zeros = dispatch(operation("full", shape=self.shape, dtype=total_dtype), 0)
            index = normalise(Tensor(indices), self.shape)
            dense = dispatch(operation("add_at", pattern=index.pattern), zeros, values, *index.operands)
            return dense if total_dtype == dtype else dispatch(operation("astype", dtype=dtype), dense)

    def _parts_for_arithmetic(self) -> tuple[Tensor, Tensor] | None:
        """Return the parts, or None if an operator must use the dense value.

        That is so if a tape watches the dense value, and would not see an op on the parts, and on a custom device.
        """
        if CURRENT.get().custom_device or any(tape.watches(self._dense) for tape in TAPES.get()):
            return None
        return sparse_parts(self)


def sparse_parts(tensor: Any) -> tuple[Tensor, Tensor] | None:
    """Return a sparse tensor's 1-D row numbers, which may repeat, and their rows. Return None for any other value."""
    if not isinstance(tensor, SparseRows) or tensor._parts is None:
        return None
    if CURRENT.get().trace is not tensor._scope.trace and tensor._scope.trace is None:
        # A trace that captured the parts would miss a later write to the tensor, so it must capture the tensor itself.
        return None
    return Tensor(tensor._parts[0]), Tensor(tensor._parts[1])


def sum_sparse(terms: Sequence[Tensor]) -> Tensor:
    """Add tensors of one dtype and shape that all have `sparse_parts`. The sum is on the device of the first."""
    if len(terms) == 1:
        return terms[0]
    indices, values = zip(*filter(None, map(sparse_parts, terms)), strict=True)
    return SparseRows(Tensor(dispatch(_CONCAT, *indices)), Tensor(dispatch(_CONCAT, *values)), terms[0].shape)


def _current_body(trace: Any) -> object:
    """Return the object that identifies the function, branch or loop body that a trace is recording, if any."""
    return getattr(trace, "body", None)


def _is_finite_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))


def _is_scalar_factor(value: Any) -> bool:
    """Return whether a value is a finite Python number, or a tensor with no axes that is not on a custom device."""
    if isinstance(value, Tensor):
        return not tensor_meta(value).spec.shape and type(stored_handle(value)) is not CustomHandle
    return _is_finite_number(value)
