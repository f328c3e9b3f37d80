"""The one rule for where an op runs, eagerly and in functions."""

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
    """Among the devices that the request allows: beside a variable, else the largest input, else the first.

    Between inputs of one size, a worker's wins, so that its data stays off the client.
    """
    by_priority = sorted(metas, key=lambda meta: (not meta.is_resource, -meta.spec.size_bytes, _is_local(meta)))
    input_devices = [
        meta.device for meta in (metas[:1] if operation.is_colocated else by_priority) if meta.device is not None
    ]
    if input_devices and (operation.is_colocated or request == DeviceName()):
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
    return meta.device is None or meta.device.topology is None
