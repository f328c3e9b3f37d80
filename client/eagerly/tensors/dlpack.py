"""Memory that a local tensor shares with another library. NumPy makes and reads the capsules."""

import ctypes
from typing import Any

import numpy as np

from eagerly.runtime.copies import fetch_without_copy, upload
from eagerly.runtime.handles import Handle, meta_of
from eagerly.runtime.topology import current_topology
from eagerly.streams import failures
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.interrupts import reraise_interrupt
from eagerly_core.ops.specs import DTYPES, Array, checked_spec, is_bfloat16
from eagerly_protos.worker_pb2 import Failure

CPU = (1, 0)

# NumPy knows no bfloat16, so that passes through it as uint16, with the capsule's type code changed.
_UINT_CODE, _BFLOAT_CODE = 1, 4
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_DTYPE_OFFSET = 20
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class CannotShareError(InvalidArgumentError, BufferError):
    """DLPack's consumers expect a BufferError."""


def to_capsule(array: Array, max_version: tuple[int, int] | None) -> Any:
    if not is_bfloat16(array.dtype):
        return array.__dlpack__(max_version=max_version)
    capsule = array.view(np.uint16).__dlpack__(max_version=max_version)
    _dtype_fields(capsule)[0] = _BFLOAT_CODE
    return capsule


def from_producer(producer: Any, copy: bool | None) -> Array:
    adapter = _ProducerAdapter(producer)
    try:
        array = np.from_dlpack(adapter, device="cpu", copy=False if copy is False else None)
    except (BufferError, RuntimeError, ValueError, TypeError) as error:
        reraise_interrupt(error)
        raise CannotShareError(f"Cannot take this {type(producer).__name__} through DLPack: {error}") from error
    return array.view(DTYPES["bfloat16"]) if adapter.was_bfloat16 else array


def adopt(array: Array) -> Handle:
    """A local value that is this very array."""
    device = current_topology().local[0]
    meta = meta_of(checked_spec(array.dtype, array.shape), device, is_shared=True)
    handle = upload(array.view(), meta, device)  # The engine never overwrites a view.
    handle.meta = meta
    return handle


def memory_of(handle: Handle) -> Array:
    outcome = fetch_without_copy(handle, None)
    if isinstance(outcome, Failure):
        raise failures.read(outcome)
    return outcome


class _ProducerAdapter:
    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        try:
            capsule = self._producer.__dlpack__(**options)
        except TypeError as error:  # The protocol's own way to find a producer from before version 1.
            reraise_interrupt(error)
            capsule = self._producer.__dlpack__()
        fields = _dtype_fields(capsule)
        self.was_bfloat16 = list(fields) == [_BFLOAT_CODE, 16]
        if self.was_bfloat16:
            fields[0] = _UINT_CODE
        return capsule


def _dtype_fields(capsule: Any) -> "ctypes.Array[ctypes.c_uint8]":
    """The type code and the bits."""
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError("its capsule has been used already")
    return (ctypes.c_uint8 * 2).from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name] + _DTYPE_OFFSET)
