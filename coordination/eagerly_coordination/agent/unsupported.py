"""The error that a client raises when the coordinator is too old to know one of its requests."""

from eagerly_core.errors import UnimplementedError
from eagerly_protos.coordination_pb2 import Request

_FEATURES = {
    "transaction": "transactions",
    "preempt": "preemption",
    "report_step": "preemption",
    "get_stacks": "`eagerly stack`",
    "insert_with_ttl": "keys with a ttl",
    "list_page": "listing keys with `limit` or `after`",
    "put": "work queues",
    "take": "work queues",
    "settle": "work queues",
    "queue_length": "work queues",
    "history": "`eagerly events`",
}
"""The name that users know for each command that was added after the first release."""


def unsupported_error(request: Request) -> UnimplementedError:
    """Return an error that names the request's feature. The coordinator cannot name it, because it does not know it."""
    command = request.WhichOneof("command") or ""
    feature = _FEATURES.get(command, f"the request {command!r}")
    return UnimplementedError(
        f"This coordinator does not support {feature}, because it is older than this client. Upgrade eagerly on the "
        "coordinator's machine, and restart the coordinator."
    )
