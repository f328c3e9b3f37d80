"""Parses and formats network addresses of the form 'host:port'."""

import ipaddress
import re
from typing import NamedTuple

from eagerly_core.errors import InvalidArgumentError

_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")


class Address(NamedTuple):
    """A host name or IP address, and a port. An IPv6 host is stored without its brackets."""

    host: str
    port: int

    @staticmethod
    def parse(text: object, field: str = "address") -> "Address":
        """Parse 'host:port', or raise InvalidArgumentError. `field` names the source of the text in that error."""
        if not isinstance(text, str):
            raise InvalidArgumentError(f"{field} is {text!r}. Write a string of the form 'host:port'.")
        bare = text.strip().removeprefix("grpc://").removesuffix("/")
        match = _HOST_AND_PORT.fullmatch(bare)
        if match is None or int(match["port"]) > 65535 or (match["ipv6"] and _ip(match["ipv6"]) is None):
            raise InvalidArgumentError(f"{field} is {text!r}. {_advice(bare)}")
        return Address(match["ipv6"] or match["host"], int(match["port"]))

    @property
    def is_loopback(self) -> bool:
        """Whether the host is `localhost` or a loopback IP address. Names are not resolved."""
        ip = _ip(self.host)
        return self.host.lower() == "localhost" if ip is None else ip.is_loopback

    @property
    def is_wildcard(self) -> bool:
        """Whether the host is 0.0.0.0 or `::`, which stand for all of a machine's addresses."""
        ip = _ip(self.host)
        return ip is not None and ip.is_unspecified

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _advice(text: str) -> str:
    """Return a sentence that says how to correct a malformed address."""
    host, _, port = text.rpartition(":")
    if not text:
        return "It is empty: write 'host:port'."
    if "," in text:
        return f"It joins hosts with commas: give each task its own string, as in {re.split(' *, *', text)}."
    if "@" in text:
        return f"An address has no user name: write {text.rpartition('@')[2]!r}."
    if "://" in text:
        return f"Leave out the scheme: write {text.partition('://')[2]!r}."
    if ":" in host and "[" not in text:
        example = f"[{host}]:{port}" if _ip(host) else f"[{text}]:2222"
        return f"Put an IPv6 address in brackets, as in {example!r}."
    if port.isdecimal() and int(port) > 65535:
        return "A port is a number from 0 to 65535."
    return "Write it as 'host:port', as in '127.0.0.1:2222'."
