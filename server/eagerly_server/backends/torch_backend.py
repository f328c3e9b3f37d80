"""The torch backend, which adds GPU support. Its dtypes and errors are the same as the NumPy backend's.

Each op first tries torch's kernel. If torch has none, or raises an error, as it does for arithmetic on uint32 or a
slice with a negative step, the op's NumPy kernel runs on the CPU. So the user sees only NumPy's errors, apart from
running out of GPU memory.

Inferring an op's result and promoting its operands by NumPy's rules take longer than most small kernels do. So each op
does that once for each combination of operand dtypes and shapes, and keeps the outcome as a `_Plan`.
"""

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import dtypes, kernels
from eagerly_core.ops.op import Attributes, Kernel, Op
from eagerly_core.ops.specs import (
    ALL_DTYPE_NAMES,
    DTYPES,
    SCALAR_TYPES,
    Array,
    DType,
    Operand,
    Spec,
    TupleValue,
    category,
    is_bfloat16,
)
from eagerly_server.backends.base import Backend
from eagerly_server.backends.torch_kernels import CREATION_OPS, IN_PLACE_KERNELS, KERNELS

_TO_TORCH = {DTYPES[name]: getattr(torch, name) for name in ALL_DTYPE_NAMES}
_FROM_TORCH: dict[Any, Any] = {torch_dtype: dtype for dtype, torch_dtype in _TO_TORCH.items()}

_TORCH_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, OverflowError)

_KEPT_PLANS = 64  # For each op.

_log = logging.getLogger("eagerly.worker")


class _Plan(NamedTuple):
    """How an op runs on operands of certain dtypes and shapes.

    Attributes:
        result: The dtype and shape of the result.
        operand_dtypes: The dtype to which each operand is converted, or None for an operand that is left as it is. The
            whole list is None if torch cannot compute the op on these dtypes.
    """

    result: Spec
    operand_dtypes: list[DType | None] | None


class TorchBackend(Backend):
    """Holds arrays as torch tensors, on the CPU or on GPUs."""

    may_block = True

    def count_gpus(self) -> int:
        """Return the number of CUDA devices."""
        return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0

    def adopt(self, array: Array) -> Any:
        """Convert a NumPy array to a CPU tensor, copying it only if it is read-only or not contiguous."""
        usable = np.require(array, requirements=["C", "W"])
        if is_bfloat16(usable.dtype):  # torch cannot convert this dtype, so its bits cross as int16.
            return torch.from_numpy(usable.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(usable)

    def to_host(self, value: Any) -> Any:
        """Convert a torch tensor on any device to a NumPy array, and return any other value unchanged."""
        if not isinstance(value, torch.Tensor):
            return value
        plain = value.view(torch.int16) if value.dtype is torch.bfloat16 else value
        return plain.numpy(force=True).view(_FROM_TORCH[value.dtype])

    def describe(self, value: Any) -> Operand:
        """Return the NumPy dtype and the shape of a tensor, or the type of a Python scalar."""
        if isinstance(value, torch.Tensor):
            return Spec(_FROM_TORCH[value.dtype], tuple(value.shape))
        return super().describe(value)

    def copy(self, value: Any) -> Any:
        """Return a copy of a tensor on the same device."""
        return value.clone()

    def owners(self, value: Any) -> list[Any]:
        """Return the tensors that own the memory that a value keeps alive. For a view, that is its base."""
        if not isinstance(value, torch.Tensor):
            return super().owners(value)
        return [value if value._base is None else value._base]

    def overwriter(self, op: Op, attributes: Attributes) -> Callable[[list[Any]], Any] | None:
        """Return a function that updates part of a variable in place, or None for any other op.

        Overwriting the operands of other ops would gain little, because torch's allocator reuses memory.
        """
        in_place = IN_PLACE_KERNELS.get(op.name)
        if in_place is None:
            return None
        plan_for = self._planner(op, attributes)

        def overwrite(operands: list[Any]) -> Any:
            if not _is_first_exclusively_owned(operands):
                return None
            try:
                moved = self._prepare_operands(operands, plan_for(operands), operands[0].device)
                return in_place(*moved, **attributes)
            except _TORCH_ERRORS:  # The ordinary kernel falls back to NumPy, or reports the error.
                return None

        return overwrite

    def kernel(self, op: Op, attributes: Attributes, device: str, widens: bool) -> Kernel:
        """Return a function that computes the op on the device with torch, and falls back to NumPy."""
        # "pick" takes an item of a tuple and "measure" reads a shape, so their own kernels work on torch tensors too.
        if op.name in ("pick", "measure"):
            shape_options: Attributes = {"name_of": lambda dtype: str(dtype).removeprefix("torch.")}
            return functools.partial(op.kernel, **(shape_options if op.kernel is kernels.fetch_shape else attributes))
        target, plan_for = self._device(device), self._planner(op, attributes)
        numpy_kernel, torch_kernel = super().kernel(op, attributes, device, widens), KERNELS.get(op.name)
        options = {
            name: _TO_TORCH[DTYPES[value]] if name == "dtype" and value else value
            for name, value in attributes.items()
            if torch_kernel
        }
        if op.name in CREATION_OPS:
            options["device"] = target

        def kernel(*operands: Any) -> Any:
            if torch_kernel is not None:
                plan = plan_for(operands)
                try:
                    result = torch_kernel(*self._prepare_operands(operands, plan, target), **options)
                    return _conform_to_spec(result, plan.result)
                except torch.OutOfMemoryError as error:
                    raise MemoryError(str(error)) from None
                except _TORCH_ERRORS as error:
                    _log.debug("NumPy computes %s, since torch does not: %s", op.name, error)
            result = numpy_kernel(*map(self.to_host, operands))
            return (
                TupleValue(self._to_device(value, target) for value in result)
                if type(result) is TupleValue
                else self._to_device(result, target)
            )

        return kernel

    def _device(self, name: str) -> Any:
        """Return the torch device for a name such as "GPU:0". An empty name is the CPU."""
        devices = {f"GPU:{index}": f"cuda:{index}" for index in range(self.count_gpus())} | {"": "cpu"}
        if name not in devices:
            raise InvalidArgumentError(f"There is no device {name[:100]!r}")
        return torch.device(devices[name])

    def _to_device(self, value: Any, target: Any) -> Any:
        """Return a value as a tensor on the target device.

        Values are immutable, so a copy on another device is cached on its source tensor, and lives as long as that
        does.
        """
        tensor = value if isinstance(value, torch.Tensor) else self.adopt(value)
        if tensor.device == target:
            return tensor
        mirrors = vars(tensor).setdefault("mirrors", {})
        if target not in mirrors:
            mirrors[target] = tensor.to(target)
        return mirrors[target]

    def _planner(self, op: Op, attributes: Attributes) -> Callable[[Sequence[Any]], _Plan]:
        """Return a function from the op's operands to its plan, which remembers the most recent plans."""
        plans: dict[tuple[Any, ...], _Plan] = {}

        def plan_for(operands: Sequence[Any]) -> _Plan:
            # torch's own dtype and shape are several times cheaper to get than a `Spec` is.
            key = tuple([(x.dtype, x.shape) if type(x) is torch.Tensor else self.describe(x) for x in operands])
            if (plan := plans.get(key)) is None:
                described = list(map(self.describe, operands))
                result = op.infer(described, attributes)
                if len(plans) >= _KEPT_PLANS:
                    del plans[next(iter(plans))]
                plan = plans[key] = _Plan(result, _operand_dtypes(op, described, result))
            return plan

        return plan_for

    def _prepare_operands(self, operands: Sequence[Any], plan: _Plan, target: Any) -> list[Any]:
        """Move the operands to the device, and convert them to the plan's dtypes."""
        if plan.operand_dtypes is None:
            raise TypeError("torch has no exact way to mix uint64 with signed integers")
        prepared = []
        for operand, dtype in zip(operands, plan.operand_dtypes, strict=True):
            if type(operand) in SCALAR_TYPES:
                prepared.append(operand if dtype is None else self._to_device(np.asarray(operand, dtype), target))
            else:
                tensor = self._to_device(operand, target)
                prepared.append(tensor if dtype is None else tensor.to(_TO_TORCH[dtype]))
        return prepared


def _operand_dtypes(op: Op, operands: Sequence[Operand], result: Spec) -> list[DType | None] | None:
    """Promote the operands by NumPy's rules, which differ from torch's. Return the value of `_Plan.operand_dtypes`."""
    if op.dtype_rule in dtypes.NON_PROMOTING_RULES:
        return [None] * len(operands)
    conditions: list[DType | None] = [None] if op.name == "where" else []  # The condition of `where` stays boolean.
    values = operands[len(conditions) :]
    common = dtypes.promote(values)
    if category(common) not in "fc" and category(result.dtype) in "fc":
        common = result.dtype  # The operands are not floats but the result is, as when integers are divided.
    elif category(common) == "f" and all(category(dtypes.promote([value])) in "iu" for value in values):
        return None
    elif common.kind == "b" and result.dtype.kind != "b" and not result.parts:
        common = result.dtype  # The operands are boolean but the result is a number, as in a sum.
    return conditions + [None if isinstance(value, Spec) and value.dtype == common else common for value in values]


def _is_first_exclusively_owned(operands: list[Any]) -> bool:
    """Return whether nothing but the list can observe the first operand's memory, so that it is safe to overwrite."""
    # The argument of `getrefcount` is the second reference.
    if type(operands[0]) is not torch.Tensor or sys.getrefcount(operands[0]) != 2:
        return False
    tensor = operands[0]
    storage = tensor.untyped_storage()
    # torch has no public way to count a storage's views. If the private one disappears, updates make copies.
    count_users = getattr(torch._C, "_storage_Use_Count", None)
    return (
        count_users is not None
        and count_users(storage._cdata) == 2  # The tensor and `storage` are the only users.
        and storage.resizable()  # Memory that NumPy owns or has seen is not resizable.
        and tensor.is_contiguous()
        and "mirrors" not in vars(tensor)  # A cached copy on another device would become stale.
    )


def _conform_to_spec(result: Any, spec: Spec) -> Any:
    """Convert torch's result to the inferred dtype. A wrong shape raises ValueError, so that NumPy takes over."""
    if spec.parts:
        return TupleValue(_conform_to_spec(*pair) for pair in zip(result, spec.parts, strict=True))
    if result.shape != spec.shape and spec.is_known:
        raise ValueError(f"torch gives the shape {result.shape}")
    dtype = _TO_TORCH[spec.dtype]
    return result if result.dtype is dtype else result.to(dtype)
