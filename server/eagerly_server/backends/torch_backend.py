"""The torch backend, which adds GPU support. Its dtypes and errors are the same as the NumPy backend's.

Each op first tries torch's kernel. If torch has none, or raises an error, as it does for arithmetic on uint32 or a
slice with a negative step, the op's NumPy kernel runs on the CPU. So the user sees only NumPy's errors, apart from
running out of GPU memory.
"""

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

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

_log = logging.getLogger("eagerly.worker")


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
        infer = self.inference(op, attributes)

        def overwrite(operands: list[Any]) -> Any:
            if not _is_first_exclusively_owned(operands):
                return None
            try:
                moved = self._prepare_operands(op, operands, infer(operands), operands[0].device)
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
        target, infer = self._device(device), self.inference(op, attributes)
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
                spec = infer(operands)
                try:
                    return _conform_to_spec(
                        torch_kernel(*self._prepare_operands(op, operands, spec, target), **options), spec
                    )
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

    def _prepare_operands(self, op: Op, operands: Sequence[Any], result: Spec, target: Any) -> list[Any]:
        """Move the operands to the device, and promote them by NumPy's rules, which differ from torch's."""
        moved = [operand if type(operand) in SCALAR_TYPES else self._to_device(operand, target) for operand in operands]
        if op.dtype_rule in dtypes.NON_PROMOTING_RULES:
            return moved
        conditions = moved[:1] if op.name == "where" else []  # The condition of `where` stays boolean.
        values = moved[len(conditions) :]
        common = dtypes.promote(list(map(self.describe, values)))
        if category(common) not in "fc" and category(result.dtype) in "fc":
            common = result.dtype  # The operands are not floats but the result is, as when integers are divided.
        elif category(common) == "f" and all(
            category(dtypes.promote([self.describe(operand)])) in "iu" for operand in values
        ):
            raise TypeError("torch has no exact way to mix uint64 with signed integers")
        elif common.kind == "b" and result.dtype.kind != "b" and not result.parts:
            common = result.dtype  # The operands are boolean but the result is a number, as in a sum.
        return conditions + [
            self._to_device(np.asarray(operand, common), target)
            if type(operand) in SCALAR_TYPES
            else operand.to(_TO_TORCH[common])
            for operand in values
        ]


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
    if spec.is_known and result.shape != spec.shape:
        raise ValueError(f"torch gives the shape {result.shape}")
    return result.to(_TO_TORCH[spec.dtype])
