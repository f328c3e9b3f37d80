"""The one rule for where an op runs, eagerly and in functions."""

import logging
from collections.abc import Sequence

from eagerly.runtime.handles import Kind
from eagerly.runtime.operations import Operation
from eagerly.runtime.topology import Place, Topology
from eagerly.streams import failures
from eagerly_core.cluster.names import DeviceName

_log = logging.getLogger("eagerly")


def choose_place(operation: Operation, kinds: Sequence[Kind], request: DeviceName, topology: Topology) -> Place:
    """Among the devices that the request allows: beside a variable, else the largest input, else the first.

    Between inputs of one size, a worker's wins, so that its data stays off the client.
    """
    by_pull = sorted(kinds, key=lambda kind: (not kind.is_anchored, -kind.spec.size_bytes, _is_local(kind)))
    homes = [kind.place for kind in (kinds[:1] if operation.is_pinned else by_pull) if kind.place is not None]
    if homes and (operation.is_pinned or request == DeviceName()):
        place = homes[0]
    else:
        allowed = topology.candidates(request, for_use=True)
        place = next((home for home in homes if home in allowed), allowed[0])
    if place.stream.loss:
        raise failures.read(place.stream.loss)
    if topology.logs_placement:
        _log.warning("%s runs on %s", operation.op.name, place.name)
    return place


def _is_local(kind: Kind) -> bool:
    return kind.place is None or kind.place.topology is None
