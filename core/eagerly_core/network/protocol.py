"""The version of the wire protocol, which a server checks at the start of each connection."""

from eagerly_core import VERSION
from eagerly_core.errors import FailedPreconditionError

PROTOCOL = 1


def check_protocol(peer_version: int) -> None:
    """Raise FailedPreconditionError if the peer uses another version of the protocol."""
    if peer_version != PROTOCOL:
        raise FailedPreconditionError(
            f"The caller speaks protocol version {peer_version}, and this server (eagerly {VERSION}) speaks version "
            f"{PROTOCOL}. Upgrade the older of the two."
        )
