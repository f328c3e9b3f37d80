"""Asking a worker what it holds and does."""

from eagerly_core.cluster.addresses import Address
from eagerly_core.network.links import call_once
from eagerly_core.network.protocol import PROTOCOL
from eagerly_core.network.security import Credentials
from eagerly_protos.worker_pb2 import Description, Open

DESCRIBE = "/eagerly.worker.Worker/Describe"
DESCRIBE_S = 2.0


def describe(address: Address, credentials: Credentials) -> Description:
    request = Open(protocol=PROTOCOL).SerializeToString()
    return Description.FromString(call_once(address, DESCRIBE, request, credentials, DESCRIBE_S))
