"""The token and TLS, and the rule for where a server may listen."""

import hmac
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from eagerly_core import environment
from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import InvalidArgumentError

PemFile = str | os.PathLike[str] | None


@dataclass(frozen=True)
class TLS:
    """Paths of PEM files. A server that is given `ca` demands client certificates signed by it."""

    ca: PemFile = None
    cert: PemFile = None
    key: PemFile = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("TLS needs cert and key together. Give both, or neither.")


@dataclass(frozen=True)
class Credentials:
    """What a process shows to its peers and asks of them."""

    token: str | None = field(repr=False)
    tls: TLS | None

    @staticmethod
    def resolve(token: str | None, tls: TLS | None) -> "Credentials":
        token = environment.token(token)
        if token is not None and not re.fullmatch(r"[!-~]{1,1024}", token):
            raise InvalidArgumentError("A token is 1 to 1,024 printable ASCII characters, with no spaces.")
        return Credentials(token, tls)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def admits(self, metadata: Iterable[tuple[str, str | bytes]]) -> bool:
        shown = str(dict(metadata).get("authorization", ""))
        return not self.token or hmac.compare_digest(shown.encode(), f"Bearer {self.token}".encode())

    def for_channel(self) -> grpc.ChannelCredentials | None:
        if self.tls is None:
            return None
        return grpc.ssl_channel_credentials(_read(self.tls.ca), _read(self.tls.key), _read(self.tls.cert))

    def for_server(self) -> grpc.ServerCredentials | None:
        if self.tls is None:
            return None
        key, cert, ca = _read(self.tls.key), _read(self.tls.cert), _read(self.tls.ca)
        if key is None or cert is None:
            raise InvalidArgumentError("A server's TLS needs cert and key (--tls-cert and --tls-key).")
        return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=ca is not None)

    def check_exposure(self, address: Address, insecure: bool) -> None:
        protected = self.tls is not None and bool(self.token or self.tls.ca)
        if not (address.is_loopback or protected or insecure):
            raise InvalidArgumentError(
                f"Refusing to listen on {address}, beyond loopback, without protection. Give TLS together with a "
                "token or a CA for client certificates. On a network that you trust, pass insecure=True (--insecure)."
            )


def _read(path: PemFile) -> bytes | None:
    try:
        return None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"Cannot read the TLS file {path}: {error.strerror}.") from None
