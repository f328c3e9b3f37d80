"""Builds the shell commands that the status page offers to copy."""

import shlex
import socket
from typing import NamedTuple

from eagerly_coordination.monitoring import text
from eagerly_core import environment
from eagerly_core.cluster.addresses import Address
from eagerly_core.network.security import Credentials


class Commands(NamedTuple):
    """The `eagerly` commands that reach one coordinator.

    Attributes:
        address: The address that agents connect to.
        variables: The environment variables that a command needs in order to authenticate.
    """

    address: str
    variables: list[str]

    @staticmethod
    def for_coordinator(address: Address, credentials: Credentials) -> "Commands":
        """Return the commands for the coordinator in this process, which listens on the address."""
        variables = [environment.TOKEN] if credentials.token else []
        if credentials.tls is not None:
            variables.append(environment.TLS_CA)
        if credentials.client_ca:
            variables += [environment.TLS_CERT, environment.TLS_KEY]
        return Commands(displayed_address(address), variables)

    def line(self, subcommand: str, run: str, *arguments: str) -> str | None:
        """Return the command line, or None if a name has a NUL character, which no argument of a process can hold."""
        # Without "--", an argument that starts with a hyphen would be read as a flag.
        separator = ["--"] if any(argument.startswith("-") for argument in arguments) else []
        words = ["--coordinator", self.address, "--run", run, *separator, *arguments]
        if any("\0" in word for word in words):
            return None
        return " ".join(["eagerly", subcommand, *map(_quoted, words)])


def displayed_address(address: Address) -> str:
    """Return a listening address as a user should type it, with this machine's name in place of a wildcard."""
    return str(Address(socket.gethostname(), address.port) if address.is_wildcard else address)


def _quoted(word: str) -> str:
    """Quote a word for a shell. Invisible characters become escapes inside $'...', which bash and zsh understand."""
    if all(kind != "escape" for kind, _ in text.segments(text.Name(word))):
        return shlex.quote(word)
    # Printable ASCII stays as it is, except for the backslash, the quote and "!", which a shell could interpret.
    escaped = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in "\\'!" else f"\\x{byte:02x}" for byte in word.encode()
    )
    return f"$'{''.join(escaped)}'"
