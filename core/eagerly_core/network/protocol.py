"""The version of the wire protocol, which peers compare when they meet."""

from eagerly_core import VERSION
from eagerly_core.errors import FailedPreconditionError

PROTOCOL = 1


def check_protocol(theirs: int) -> None:
    if theirs != PROTOCOL:
        raise FailedPreconditionError(
            f"The caller speaks protocol version {theirs}, and this server (eagerly {VERSION}) speaks version "
            f"{PROTOCOL}. Upgrade the older of the two."
        )
