"""ParallelDevice: one program, run on several devices."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from eagerly.devices.custom import CustomDevice, PendingOp, common_spec
from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.handles import Kind, Wrapped
from eagerly.runtime.operations import COPY
from eagerly.runtime.scopes import CURRENT, Device, device, setting
from eagerly.tensors.tensor import Tensor
from eagerly.tensors.variable import Variable, variable_over
from eagerly_core import errors
from eagerly_core.ops.specs import SCALAR_TYPES

_next_number = itertools.count().__next__


class ParallelDevice(CustomDevice):
    """A tensor on it has a component on each of its devices, and an op runs on all of them.

    An ordinary tensor is the same for every component. The devices may repeat, and may be parallel themselves.
    """

    def __init__(self, devices: Iterable[str | CustomDevice]) -> None:
        self.devices: tuple[Device, ...] = () if isinstance(devices, str) else tuple(map(device, devices))
        if not self.devices:
            raise errors.InvalidArgumentError(f"A ParallelDevice takes a list of one or more devices, not {devices!r}.")
        for each in self.devices:
            with each:  # Which raises if there is no such device.
                pass
        super().__init__(f"/job:localhost/replica:0/task:0/device:PARALLEL:{_next_number()}")

    def pack(self, tensors: Sequence[Any]) -> Tensor:
        """One tensor of these components, each copied to its device. Variables stay put, and give a variable."""
        parts = list(tensors)
        if len(parts) != len(self.devices):
            raise errors.InvalidArgumentError(
                f"{self.name} has {len(self.devices)} components, and pack got {len(parts)}."
            )
        if any(isinstance(it, Tensor) and getattr(it._stored._handle, "owner", None) is self for it in parts):
            raise errors.InvalidArgumentError(f"A component cannot itself be on {self.name}. Unpack it first.")
        if all(isinstance(it, Variable) for it in parts):
            cells = tuple([it._stored for it in parts])
            return variable_over(Tensor(Wrapped(Kind(common_spec(cells), None, True), self, cells)))
        return self.wrap(self._on_each(lambda at: Tensor(dispatch(COPY, _as_array(parts[at])))))

    def unpack(self, tensor: Tensor) -> list[Tensor]:
        """The components. Those of a variable are its values as they are now."""
        return [part.__copy__() for part in self.unwrap(tensor)]

    def copy_in(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return self._on_each(lambda _: Tensor(dispatch(COPY, tensor)))

    def copy_out(self, value: tuple[Tensor, ...]) -> Tensor:
        if len(value) > 1:
            raise errors.UnimplementedError(
                f"A tensor on {self.name} has {len(value)} components, so it has no one value to read or to use on "
                "another device. Call .unpack() on the parallel device."
            )
        return value[0]

    def execute(self, op: PendingOp, *inputs: Any) -> tuple[Any, ...]:
        return self._on_each(lambda at: op(*[it if type(it) in SCALAR_TYPES else it[at] for it in inputs]))

    def _on_each(self, action: Callable[[int], Any]) -> tuple[Any, ...]:
        results = []
        with setting(CURRENT, CURRENT.get().physical):
            for at, each in enumerate(self.devices):
                with each:
                    results.append(action(at))
        return tuple(results)


def _as_array(value: Any) -> Any:
    return np.asarray(value) if type(value) in SCALAR_TYPES else value
