"""The token and TLS, and the rule for where a server may listen."""

import codecs
import hmac
import os
import re
import ssl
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
    direct: bool = True  # Whether it offers, and takes, the direct link.
    lent_ca: bytes = b""  # Checks servers in place of a `ca` of our own.

    @staticmethod
    def resolve(token: str | None, tls: TLS | None, direct: bool | None = None) -> "Credentials":
        token = environment.token(token)
        if token is not None and not re.fullmatch(r"[!-~]{1,1024}", token):
            raise InvalidArgumentError("A token is 1 to 1,024 printable ASCII characters, with no spaces.")
        if not isinstance(tls, TLS | None):
            raise InvalidArgumentError(f"tls is {tls!r}. Give eagerly.TLS(ca=..., cert=..., key=...), or None.")
        return Credentials(token, tls, environment.direct(direct))

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    @property
    def knows_callers(self) -> bool:
        return bool(self.token or (self.tls and self.tls.ca))

    def admits(self, metadata: Iterable[tuple[str, str | bytes]]) -> bool:
        shown = str(dict(metadata).get("authorization", ""))
        return not self.token or hmac.compare_digest(shown.encode(), f"Bearer {self.token}".encode())

    def for_channel(self) -> grpc.ChannelCredentials | None:
        if self.tls is None:
            return None
        roots, cert = self._roots(self.tls), _read(self.tls.cert)
        _check_pair(self.tls)
        return grpc.ssl_channel_credentials(roots or None, _read(self.tls.key), cert)

    def for_ssl_client(self) -> ssl.SSLContext | None:
        """As `for_channel`, for a plain socket."""
        if self.tls is None:
            return None
        context = ssl.create_default_context(cadata=self._roots(self.tls).decode("ascii", "ignore") or None)
        if self.tls.cert is not None:
            context.load_cert_chain(self.tls.cert, self.tls.key)
        return context

    def _roots(self, tls: TLS) -> bytes:
        roots, cert = self.trusted_ca(), _read(tls.cert)
        if cert and not roots:  # Its peers may share its self-signed certificate.
            return cert + b"\n" + (_read(ssl.get_default_verify_paths().cafile) or b"")
        return roots

    def trusted_ca(self) -> bytes:
        return (self.tls and _read(self.tls.ca)) or self.lent_ca

    def for_server(self) -> grpc.ServerCredentials | None:
        if self.tls is None:
            return None
        key, cert, ca = _read(self.tls.key), _read(self.tls.cert), _read(self.tls.ca)
        if key is None or cert is None:
            raise InvalidArgumentError("A server's TLS needs cert and key (--tls-cert and --tls-key).")
        return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=ca is not None)

    def for_ssl_server(self, demand: ssl.VerifyMode) -> ssl.SSLContext | None:
        """As `for_server`, for a plain socket. `demand` applies if there is a CA for clients."""
        if self.tls is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.tls.cert or "", self.tls.key)
        if ca := _read(self.tls.ca):
            context.load_verify_locations(cadata=ca.decode("ascii", "ignore"))
            context.verify_mode = demand
        return context

    def checked_http(self, text: str | None, insecure: bool) -> Address | None:
        address = None if text is None else Address.parse(text, "http")
        if address is not None:
            self.check_exposure(address, insecure)
        return address

    def check_exposure(self, address: Address, insecure: bool) -> None:
        protected = self.tls is not None and self.knows_callers
        if not (address.is_loopback or protected or insecure):
            raise InvalidArgumentError(
                f"Refusing to listen on {address}, beyond loopback, without protection. Give TLS together with a "
                "token or a CA for client certificates. On a network that you trust, pass insecure=True (--insecure)."
            )


def _check_pair(tls: TLS) -> None:
    try:
        if tls.cert is not None:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise InvalidArgumentError(
            f"The TLS key {tls.key} does not go with the certificate {tls.cert}: {error}."
        ) from None


def _read(path: PemFile) -> bytes | None:
    try:
        pem = None if path is None else Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InvalidArgumentError(f"Cannot read the TLS file {path}: {error.strerror}.") from None
    if pem is not None and b"-----BEGIN " not in pem:
        raise InvalidArgumentError(f"The TLS file {path} is not PEM. Give the file that has a '-----BEGIN' line.")
    return pem
