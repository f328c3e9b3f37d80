"""The rule that decides where an op runs. Eager ops and traced functions both use it."""

import logging
from collections.abc import Sequence

from eagerly.runtime.handles import TensorMeta
from eagerly.runtime.operations import Operation
from eagerly.runtime.topology import PhysicalDevice, Topology
from eagerly.streams import failures
from eagerly_core.cluster.names import DeviceName

_log = logging.getLogger("eagerly")


def choose_device(
    operation: Operation, metas: Sequence[TensorMeta], request: DeviceName, topology: Topology
) -> PhysicalDevice:
    """Return the device on which to run an op. Raises if that device's task is lost.

    A colocated op runs on the device of its first operand. Any other op runs on a device that the request allows. Among
    those, the device of a variable operand is preferred, then that of the largest operand, and then the first allowed
    device. Between operands of equal size, one on a worker wins, so that its data stays off the client.

    Args:
        operation: The op to place.
        metas: The dtype, shape and device of each operand that is not a Python scalar.
        request: The device name that the enclosing scopes ask for, which may be partial or empty.
        topology: The available devices, and the settings for choosing among them.
    """
    by_priority = sorted(metas, key=lambda meta: (not meta.is_resource, -meta.spec.size_bytes, _is_local(meta)))
    input_devices = [
        meta.device for meta in (metas[:1] if operation.is_colocated else by_priority) if meta.device is not None
    ]
    if input_devices and (operation.is_colocated or request == DeviceName()):  # An empty name requests nothing.
        device = input_devices[0]
    else:
        allowed = topology.candidates(request, for_use=True)
        device = next((candidate for candidate in input_devices if candidate in allowed), allowed[0])
    if device.stream.failure:
        raise failures.read(device.stream.failure)
    if topology.logs_placement:
        _log.warning("%s runs on %s", operation.op.name, device.name)
    return device


def _is_local(meta: TensorMeta) -> bool:
    """Return whether an operand is in this process: on no device yet, or on a local device, which has no topology."""
    return meta.device is None or meta.device.topology is None
