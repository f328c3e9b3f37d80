"""Asks a worker what it holds and what it is doing."""

from eagerly_core.cluster.addresses import Address
from eagerly_core.network.options import WORKER_SILENCE_S
from eagerly_core.network.protocol import PROTOCOL
from eagerly_core.network.security import Credentials
from eagerly_core.transport import io_loop
from eagerly_core.transport.connector import Connector
from eagerly_protos.worker_pb2 import Description, Open

DESCRIBE = "/eagerly.worker.Worker/Describe"
DESCRIBE_S = 2.0


def describe(address: Address, credentials: Credentials) -> Description:
    """Return the description of the worker at an address. Raises an `EagerlyError` if it does not answer in time."""
    connector, request = Connector(DESCRIBE, credentials, WORKER_SILENCE_S), Open(protocol=PROTOCOL).SerializeToString()
    return Description.FromString(io_loop.run(lambda: connector.call(address, request, DESCRIBE_S)))
