"""The array API standard's inspection API, through which libraries such as SciPy learn what `xp` supports."""

from __future__ import annotations

from typing import Any

from eagerly.runtime.scopes import Device, device_at
from eagerly.runtime.state import CURRENT
from eagerly.runtime.topology import current_topology, topology_of
from eagerly.xp.dtypes import complex128, float64, int64, isdtype
from eagerly_core.ops.specs import DTYPES, MAX_DIMENSIONS, DType, is_half


class Info:
    """Describes the capabilities, devices and dtypes of `eagerly.xp`. `xp.__array_namespace_info__()` returns one."""

    def capabilities(self) -> dict[str, Any]:
        """Return which optional features of the standard are supported, and the maximum number of dimensions."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_DIMENSIONS}

    def default_device(self) -> Device:
        """Return the device on which a new tensor would be created in the current scope."""
        scope = CURRENT.get()
        return device_at(topology_of(scope).candidates(scope.request)[0])

    def devices(self) -> tuple[Device, ...]:
        """Return the local devices and those of the connected cluster, except workers whose connection has failed."""
        topology = current_topology()
        return tuple(device_at(device) for device in topology.local + topology.remote if not device.stream.failure)

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """Get the default dtypes.

        Args:
            device: Ignored, because all devices have the same defaults.

        Returns:
            The dtypes for the keys `"real floating"`, `"complex floating"`, `"integral"` and `"indexing"`.
        """
        return {"real floating": float64, "complex floating": complex128, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: str | None = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """List the supported dtypes that the standard defines, which excludes `float16` and `bfloat16`.

        Args:
            device: Ignored, because all devices support the same dtypes.
            kind: A category or a tuple of categories, as for `xp.isdtype`. By default, all dtypes are listed.

        Returns:
            The dtypes by name.
        """
        return {
            name: dtype
            for name, dtype in DTYPES.items()
            if not is_half(dtype) and (kind is None or isdtype(dtype, kind))
        }


def __array_namespace_info__() -> Info:
    """Return an object that describes the capabilities, devices and dtypes of this namespace."""
    return Info()
