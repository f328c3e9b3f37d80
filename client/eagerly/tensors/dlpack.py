"""Sharing a local tensor's memory with other array libraries through the DLPack protocol.

In DLPack, a producer returns a `PyCapsule` that points to a C struct describing its array, and a consumer wraps that
memory. NumPy creates and reads the capsules here. NumPy's DLPack code does not support bfloat16, so such an array
passes through NumPy as uint16, and this module patches the type code in the capsule's struct.
"""

import ctypes
from typing import Any

import numpy as np

from eagerly.runtime.copies import fetch_without_copy, upload
from eagerly.runtime.handles import Handle, meta_of
from eagerly.runtime.topology import current_topology
from eagerly.streams import failures
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.specs import DTYPES, Array, checked_spec, is_bfloat16
from eagerly_protos.worker_pb2 import Failure

CPU = (1, 0)
"""DLPack's device type and device number for host memory."""

# These constants come from dlpack.h.
_UINT_CODE, _BFLOAT_CODE = 1, 4
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # The byte offset of the DLTensor, by capsule name.
_DTYPE_OFFSET = 20  # The byte offset of the dtype within the DLTensor.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class CannotShareError(InvalidArgumentError, BufferError):
    """Memory cannot be shared as requested. This is also a `BufferError`, which DLPack consumers expect."""


def to_capsule(array: Array, max_version: tuple[int, int] | None) -> Any:
    """Export an array as a DLPack capsule. `max_version` is the newest DLPack version that the consumer supports."""
    if not is_bfloat16(array.dtype):
        return array.__dlpack__(max_version=max_version)
    capsule = array.view(np.uint16).__dlpack__(max_version=max_version)
    _dtype_fields(capsule)[0] = _BFLOAT_CODE
    return capsule


def from_producer(producer: Any, copy: bool | None) -> Array:
    """Return a NumPy array for another library's array. With `copy=False`, raise if that would need a copy."""
    adapter = _ProducerAdapter(producer)
    try:
        array = np.from_dlpack(adapter, device="cpu", copy=False if copy is False else None)
    except (BufferError, RuntimeError, ValueError, TypeError) as error:
        reraise_if_from_signal_handler(error)
        raise CannotShareError(f"Cannot take this {type(producer).__name__} through DLPack: {error}") from error
    return array.view(DTYPES["bfloat16"]) if adapter.was_bfloat16 else array


def adopt(array: Array) -> Handle:
    """Register an array as a value on the local task without copying it, and return a handle marked as shared."""
    device = current_topology().local[0]
    meta = meta_of(checked_spec(array.dtype, array.shape), device, is_shared=True)
    # A task may overwrite an operand with a result, but never a view. So a view protects the other library's data.
    handle = upload(array.view(), meta, device)
    handle.meta = meta  # `upload` does not carry `is_shared` over.
    return handle


def memory_of(handle: Handle) -> Array:
    """Wait for a local value, and return the task's own array without copying it. Raise the error of a failed op."""
    outcome = fetch_without_copy(handle, timeout=None)
    if isinstance(outcome, Failure):
        raise failures.read(outcome)
    return outcome


class _ProducerAdapter:
    """Wraps a DLPack producer so that NumPy sees a bfloat16 array as uint16."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        try:
            capsule = self._producer.__dlpack__(**options)
        except TypeError as error:  # A producer older than DLPack 1.0 rejects the keyword arguments.
            reraise_if_from_signal_handler(error)
            capsule = self._producer.__dlpack__()
        fields = _dtype_fields(capsule)
        self.was_bfloat16 = list(fields) == [_BFLOAT_CODE, 16]
        if self.was_bfloat16:
            fields[0] = _UINT_CODE
        return capsule


def _dtype_fields(capsule: Any) -> "ctypes.Array[ctypes.c_uint8]":
    """Return a writable view of two bytes in the capsule's struct: the dtype's type code and its width in bits."""
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError("its capsule has been used already")
    return (ctypes.c_uint8 * 2).from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name] + _DTYPE_OFFSET)
