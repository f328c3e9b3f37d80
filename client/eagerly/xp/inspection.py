"""What this namespace offers, for libraries that ask."""

from typing import Any

from eagerly.runtime.scopes import Device, device_at
from eagerly.runtime.state import CURRENT
from eagerly.runtime.topology import current_topology, topology_of
from eagerly.xp.dtypes import complex128, float64, int64, isdtype
from eagerly_core.ops.specs import DTYPES, MAX_DIMENSIONS, DType, is_half


class Info:
    """The standard's inspection API."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_DIMENSIONS}

    def default_device(self) -> Device:
        """Where a tensor would be made now."""
        scope = CURRENT.get()
        return device_at(topology_of(scope).candidates(scope.request)[0])

    def devices(self) -> tuple[Device, ...]:
        topology = current_topology()
        return tuple(device_at(device) for device in topology.local + topology.remote if not device.stream.failure)

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        return {"real floating": float64, "complex floating": complex128, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: str | None = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """The standard's own, as it requires, so without float16 and bfloat16."""
        return {
            name: dtype
            for name, dtype in DTYPES.items()
            if not is_half(dtype) and (kind is None or isdtype(dtype, kind))
        }


def __array_namespace_info__() -> Info:
    """The devices, dtypes and capabilities of this namespace."""
    return Info()
