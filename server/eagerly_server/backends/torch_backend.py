"""The torch backend, for GPUs. Dtypes and errors stay those of the op table.

What torch lacks or refuses, such as arithmetic on uint32 or a slice that runs backwards, NumPy computes on the host.
"""

import functools
import logging
from collections.abc import Sequence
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
from eagerly_server.backends.torch_kernels import CREATION_OPS, KERNELS

_TO_TORCH = {DTYPES[name]: getattr(torch, name) for name in ALL_DTYPE_NAMES}
_FROM_TORCH: dict[Any, Any] = {torch_dtype: dtype for dtype, torch_dtype in _TO_TORCH.items()}

_log = logging.getLogger("eagerly.worker")


class TorchBackend(Backend):
    """Holds arrays as torch tensors, on the CPU or on GPUs."""

    may_block = True

    def count_gpus(self) -> int:
        return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0

    def adopt(self, array: Array) -> Any:
        usable = np.require(array, requirements=["C", "W"])
        if is_bfloat16(usable.dtype):
            return torch.from_numpy(usable.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(usable)

    def to_host(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        plain = value.view(torch.int16) if value.dtype is torch.bfloat16 else value
        return plain.numpy(force=True).view(_FROM_TORCH[value.dtype])

    def describe(self, value: Any) -> Operand:
        if isinstance(value, torch.Tensor):
            return Spec(_FROM_TORCH[value.dtype], tuple(value.shape))
        return super().describe(value)

    def copy(self, value: Any) -> Any:
        return value.clone()

    def owners(self, value: Any) -> list[Any]:
        if not isinstance(value, torch.Tensor):
            return super().owners(value)
        return [value if value._base is None else value._base]

    def overwriter(self, op: Op, attributes: Attributes) -> None:
        """torch's allocator recycles memory by itself."""

    def kernel(self, op: Op, attributes: Attributes, device: str, widens: bool) -> Kernel:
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
                except (RuntimeError, TypeError, ValueError, IndexError, OverflowError) as error:
                    _log.debug("NumPy computes %s, since torch does not: %s", op.name, error)
            result = numpy_kernel(*map(self.to_host, operands))
            return (
                TupleValue(self._to_device(value, target) for value in result)
                if type(result) is TupleValue
                else self._to_device(result, target)
            )

        return kernel

    def _device(self, name: str) -> Any:
        devices = {f"GPU:{index}": f"cuda:{index}" for index in range(self.count_gpus())} | {"": "cpu"}
        if name not in devices:
            raise InvalidArgumentError(f"There is no device {name[:100]!r}")
        return torch.device(devices[name])

    def _to_device(self, value: Any, target: Any) -> Any:
        """Values never change, so a copy on another device is kept for as long as its source."""
        tensor = value if isinstance(value, torch.Tensor) else self.adopt(value)
        if tensor.device == target:
            return tensor
        mirrors = vars(tensor).setdefault("mirrors", {})
        if target not in mirrors:
            mirrors[target] = tensor.to(target)
        return mirrors[target]

    def _prepare_operands(self, op: Op, operands: Sequence[Any], result: Spec, target: Any) -> list[Any]:
        """The operands on the device, promoted by NumPy's rules, which are not torch's."""
        moved = [operand if type(operand) in SCALAR_TYPES else self._to_device(operand, target) for operand in operands]
        if op.dtype_rule in dtypes.NON_PROMOTING_RULES:
            return moved
        conditions = moved[:1] if op.name == "where" else []
        values = moved[len(conditions) :]
        common = dtypes.promote(list(map(self.describe, values)))
        if category(common) not in "fc" and category(result.dtype) in "fc":
            common = result.dtype
        elif category(common) == "f" and all(
            category(dtypes.promote([self.describe(operand)])) in "iu" for operand in values
        ):
            raise TypeError("it has no exact way to mix uint64 with signed integers")
        elif common.kind == "b" and result.dtype.kind != "b" and not result.parts:
            common = result.dtype
        return conditions + [
            self._to_device(np.asarray(operand, common), target)
            if type(operand) in SCALAR_TYPES
            else operand.to(_TO_TORCH[common])
            for operand in values
        ]


def _conform_to_spec(result: Any, spec: Spec) -> Any:
    if spec.parts:
        return TupleValue(_conform_to_spec(*pair) for pair in zip(result, spec.parts, strict=True))
    if spec.is_known and result.shape != spec.shape:
        raise ValueError(f"it gives the shape {result.shape}")
    return result.to(_TO_TORCH[spec.dtype])
